"""Races Kiln's attention with PyTorch's, and holds decoding against the machine's limits.

Prints Markdown tables. The arguments are the numbers of threads.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from tables import markdown

import kiln

PROGRAM = Path(__file__).parents[2] / "build/kiln"
HEADS = 8
PREFILLS = [(tokens, depth) for depth in (64, 128) for tokens in (1000, 2048, 4000)]
DECODES = [f"1x4096x{heads}" for heads in ("64-h8", "128-h8", "64-h32kv8", "128-h32kv8")]
ROUNDS = 7


def seconds(call: Callable[[], object]) -> float:
    time.sleep(0.02)  # Until the other library's threads sleep.
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def prefill(tokens: int, depth: int, threads: int) -> str:
    torch.set_num_threads(threads)
    q, k, v = torch.randn(3, 1, HEADS, tokens, depth)

    def theirs() -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    def ours() -> torch.Tensor:
        return torch.as_tensor(kiln.attention(q, k, v, causal=True, threads=threads))

    torch.testing.assert_close(ours(), theirs())
    rounds = [(seconds(ours), seconds(theirs)) for _ in range(ROUNDS)]
    rate = 2e-9 * HEADS * tokens * (tokens + 1) * depth / median(own for own, _ in rounds)
    return f"{median(peer / own for own, peer in rounds):.2f}x ({rate:.0f})"


def decoding(shapes: list[str], threads: int) -> list[str]:
    with tempfile.NamedTemporaryFile() as saved:
        options = ["--type=f16", "--cold", f"--threads={threads}", f"--json={saved.name}"]
        subprocess.run([PROGRAM, "bench", *shapes, *options], check=True, capture_output=True)
        results = json.loads(Path(saved.name).read_text())["results"]
    return [f"{result['outcome']['share_of_limit']:.0%}" for result in results]


def main() -> None:
    counts = [int(argument) for argument in sys.argv[1:]] or [len(os.sched_getaffinity(0))]
    titles = [f"{count} thread{'s' * (count > 1)}" for count in counts]
    rows = [[*map(str, case), *(prefill(*case, count) for count in counts)] for case in PREFILLS]
    print(f"Causal prefill of {HEADS} heads in f32, against PyTorch {torch.__version__}'s")
    print("`scaled_dot_product_attention`, with Kiln's GOP/s:\n")
    print(markdown(["Tokens", "Depth", *titles], rows))
    shapes = [shape + layout for shape in DECODES for layout in ("", "i")]
    columns = [[f"`{shape}`" for shape in shapes], *(decoding(shapes, count) for count in counts)]
    print("Decoding over an f16 cache from DRAM, as a share of the limit:\n")
    print(markdown(["Case", *titles], [list(row) for row in zip(*columns, strict=True)]), end="")


if __name__ == "__main__":
    main()
