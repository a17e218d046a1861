"""Checks that SmolLM2's perplexity through Kiln is within 1% of stock llama.cpp's."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import smollm2
from installation import LLAMA, environment

TEXT = LLAMA / "source/vendor/llama.cpp/CONTRIBUTING.md"


def perplexity(model: Path, chunks: int, with_kiln: bool) -> float:
    command = [str(LLAMA / "bin/llama-perplexity"), "-m", str(model), "-f", str(TEXT)]
    command += ["-c", "512", "-b", "512", "--chunks", str(chunks), "--no-warmup"]
    result = subprocess.run(
        command, env=environment(with_kiln), capture_output=True, text=True, errors="replace"
    )
    log = result.stdout + result.stderr
    estimate = re.search(r"Final estimate: PPL = ([0-9.]+)", log)
    if not estimate or ("kiln: took" in log) != with_kiln:
        raise SystemExit(f"{log[-2000:]}\nThis did not run as it should: {' '.join(command)}")
    return float(estimate[1])


def main() -> int:
    parser = argparse.ArgumentParser("./dev test-llama --perplexity", description=__doc__)
    parser.add_argument("file_types", nargs="*", default=["F16", "Q8_0", "Q4_0", "Q4_K_M"])
    parser.add_argument("--chunks", type=int, default=4, help="of 512 tokens (default: 4)")
    arguments = parser.parse_args()
    worst = 0.0
    for file_type in arguments.file_types:
        model = smollm2.model(file_type)
        stock, kiln = (perplexity(model, arguments.chunks, each) for each in (False, True))
        print(
            f"{file_type}: stock {stock:.3f}, Kiln {kiln:.3f} ({kiln / stock - 1:+.2%})", flush=True
        )
        worst = max(worst, abs(kiln / stock - 1))
    return 0 if worst < 0.01 else 1


if __name__ == "__main__":
    sys.exit(main())
