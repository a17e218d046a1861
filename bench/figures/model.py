"""Runs the inner loops of generated f32 kernels through llvm-mca's models of other CPUs.

Prints each loop's share of the model's FMA throughput. The models assume that every load hits
L1, so this finds stalls in a loop for a CPU that cannot be timed, and predicts no speed.
"""

import argparse
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tables import markdown

KERNELS = Path(__file__).parents[2] / "build/kiln_f32_kernels"
ITERATIONS = 200
SHAPES = ["2048x2048x2048", "128x768x768", "64x64x64", "16x4096x4096", "4x4096x4096"]


@dataclass(frozen=True)
class Model:
    cpu: str
    isa: str
    triple: str
    fma: str  # With a place for the accumulator's number.
    accumulators: int


ZMM = ("avx512", "x86_64", "vfmadd231ps %zmm30, %zmm31, %zmm{}", 24)
NEON = ("neon", "aarch64", "fmla v{}.4s, v30.4s, v31.s[0]", 24)
MODELS = [
    Model("icelake-server", *ZMM),
    Model("sapphirerapids", *ZMM),
    Model("znver4", *ZMM),
    Model("neoverse-n1", *NEON),
    Model("neoverse-v2", *NEON),
]


def output_of(*command: str, given: bytes = b"") -> bytes:
    return subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True).stdout


def count_fmas(instructions: list[str]) -> int:
    return sum(one.startswith(("vfmadd", "fmla")) for one in instructions)


def inner_loop(code: bytes, model: Model) -> list[str]:
    """Of the loops that hold no other, the one with the most multiply-adds."""
    source = f".byte {','.join(map(str, code))}\n"
    if model.triple == "aarch64":  # Bytes would be marked as data.
        words = (code[at : at + 4] for at in range(0, len(code), 4))
        source = "".join(f".inst {int.from_bytes(word, 'little')}\n" for word in words)
    binary = output_of(
        "llvm-mc-19", f"--triple={model.triple}", "--filetype=obj", given=source.encode()
    )
    listing = output_of("llvm-objdump-19", "-d", "--no-show-raw-insn", "-", given=binary).decode()
    lines = {int(at, 16): text for at, text in re.findall(r"(?m)^ *([0-9a-f]+):\s+(.*)$", listing)}
    spans = [
        (int(branch[1], 16), at)
        for at, text in lines.items()
        if (branch := re.search(r"0x([0-9a-f]+) <", text)) and int(branch[1], 16) < at
        if text.startswith(("j", "b", "cb", "tb"))
    ]
    loops = [
        [re.sub(r"0x[0-9a-f]+ <.*", "top", text) for at, text in lines.items() if top <= at <= end]
        for top, end in spans
        if not any(top <= inner and inner_end < end for inner, inner_end in spans)
    ]
    return max(loops, key=count_fmas)


def fmas_per_cycle(loop: list[str], model: Model) -> float:
    report = output_of(
        "llvm-mca-19",
        f"--mtriple={model.triple}",
        f"--mcpu={model.cpu}",
        f"--iterations={ITERATIONS}",
        given="\n".join(["top:", *loop, ""]).encode(),
    )
    cycles = re.findall(rb"Total Cycles: +(\d+)", report)[0]
    return count_fmas(loop) * ITERATIONS / int(cycles)


def shares(model: Model, shapes: list[str], verbose: bool) -> dict[str, tuple[str, float]]:
    """By product, the tile and its share of the throughput of independent multiply-adds."""
    peak = fmas_per_cycle([model.fma.format(i) for i in range(model.accumulators)] * 8, model)
    found = {}
    for line in output_of(str(KERNELS), model.isa, *shapes).decode().splitlines():
        product, key, code = line.split("\t")
        loop = inner_loop(bytes.fromhex(code), model)
        found[product] = (key.split()[1], fmas_per_cycle(loop, model) / peak)
        if verbose:
            print(f"{model.cpu}, {product}: {key}", *loop, sep="\n    ", file=sys.stderr)
    return found


def main() -> None:
    parser = argparse.ArgumentParser("./dev model", description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, metavar="MxNxK")
    parser.add_argument("--verbose", action="store_true", help="list the loops")
    arguments = parser.parse_args()
    try:
        columns = [shares(model, arguments.shapes, arguments.verbose) for model in MODELS]
    except subprocess.CalledProcessError as error:
        raise SystemExit(f"{error.cmd[0]} failed.") from error

    def cell(tile: str, share: float) -> str:
        return f"{share:.0%} ({tile})"

    rows = [[product, *(cell(*column[product]) for column in columns)] for product in columns[0]]
    print(markdown(["Product", *(f"`{model.cpu}`" for model in MODELS)], rows), end="")


if __name__ == "__main__":
    main()
