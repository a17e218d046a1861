"""Runs inner loops through llvm-mca's models of other CPUs.

For f32 it prints each loop's share of the model's FMA throughput. For block-quantised weights it
prints the cycles in which one row multiplies 32 depths of 16 columns, beside those of ggml's loop.
The models assume that every load hits L1, so this compares loops for a CPU that cannot be timed,
and predicts no speed.
"""

import argparse
import math
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import ggml_loops
from loops import Listing, cycles, disassemble_bytes, inner_loop, output_of, trace
from tables import markdown

KERNELS = Path(__file__).parents[2] / "build/kiln_kernels"
SHAPES = ["2048x2048x2048", "128x768x768", "64x64x64", "16x4096x4096", "4x4096x4096"]
TYPES = ["f32", "q4_0", "q8_0", "iq4_nl", "q4_k", "q5_k", "q6_k"]
ROWS = [1, 128]
GGML_TILE_ROWS = 16  # With fewer, ggml runs other loops.
# The multiplications that cycles are given for.
BLOCK = 32 * 16


@dataclass(frozen=True)
class Model:
    cpu: str
    isa: str
    triple: str
    fma: str  # With a place for the accumulator's number.
    ggml_isa: str


ZMM = ("x86_64", "vfmadd231ps %zmm30, %zmm31, %zmm{}", "avx512vnni")
NEON = ("aarch64", "fmla v{}.4s, v30.4s, v31.s[0]")
ACCUMULATORS = 24
MODELS = [
    Model("neoverse-n1", "dotprod", *NEON, "dotprod"),
    Model("neoverse-v2", "i8mm", *NEON, "i8mm"),
    Model("icelake-server", "avx512vnni", *ZMM),
    Model("sapphirerapids", "amx", *ZMM),
    Model("znver4", "avx512vnni", *ZMM),
]

# The byte multiplications of an instruction.
PRODUCTS = {
    r"(vpdpbusd|vpmaddubsw)\s.*%zmm\d+$": 64,
    r"(vpdpbusd|vpmaddubsw)\s.*%ymm\d+$": 32,
    r"smmla": 32,
    r"sdot": 16,
}

# By ISA, with a place for the accumulator's number.
BYTE_PRODUCTS = {
    "avx512vnni": "vpdpbusd %zmm30, %zmm31, %zmm{}",
    "dotprod": "sdot v{}.4s, v30.16b, v31.4b[0]",
    "i8mm": "smmla v{}.4s, v30.16b, v31.16b",
}

# llvm-mca does not model AMX. These stand in for its instructions, at the rates that Intel gives: a
# tile is loaded in 8 cycles and stored in 16. A multiplication's 16 cycles overlap those.
TILE_STAND_INS = {
    "tileloadd": ["vmovups (%rsp), %zmm15"] * 16,
    "tilestored": ["vmovups %zmm14, (%rsp)"] * 16,
    "tdpbuud": [],
}
TILE_BATCH = 4  # The blocks that are multiplied together.


@dataclass(frozen=True)
class Kernel:
    product: str
    key: str
    listing: Listing
    turn_depth: int
    span_depth: int

    @property
    def tile(self) -> str:
        return self.key.split()[1]


def kernels_of(model: Model, isa: str, weights: str, shapes: list[str]) -> list[Kernel]:
    lines = output_of(str(KERNELS), isa, weights, *shapes).decode().splitlines()
    return [
        Kernel(
            product, key, disassemble_bytes(bytes.fromhex(code), model.triple), int(turn), int(span)
        )
        for product, key, code, turn, span in (line.split("\t") for line in lines)
    ]


def show(title: str, loop: Listing, verbose: bool) -> None:
    if verbose:
        print(title, *loop.values(), sep="\n    ", file=sys.stderr)


def count_fmas(instructions: list[str]) -> int:
    return sum(one.startswith(("vfmadd", "fmla")) for one in instructions)


def fmas_per_cycle(loop: list[str], model: Model) -> float:
    return count_fmas(loop) / cycles(loop, model.triple, model.cpu)


def f32_cells(model: Model, shapes: list[str], verbose: bool) -> dict[str, str]:
    """By product, the share of the throughput of independent multiply-adds, and the tile."""
    peak = fmas_per_cycle([model.fma.format(i) for i in range(ACCUMULATORS)] * 8, model)
    cells = {}
    for kernel in kernels_of(model, model.isa, "f32", shapes):
        loop = inner_loop(kernel.listing, count_fmas)
        show(f"{model.cpu}, {kernel.product}: {kernel.key}", loop, verbose)
        share = fmas_per_cycle(list(loop.values()), model) / peak
        cells[kernel.product] = f"{share:.0%} ({kernel.tile})"
    return cells


def kiln_cycles(model: Model, isa: str, weights: str, rows: int, verbose: bool) -> float:
    """With the rows' share of a strip's decoder."""
    total = 0.0
    for kernel in kernels_of(model, isa, weights, [f"{rows}x4096x4096"]):
        loop = inner_loop(kernel.listing, len)
        show(f"{model.cpu}, {weights}: {kernel.key}", loop, verbose)
        span_turns = kernel.span_depth // kernel.turn_depth
        turns = math.lcm(span_turns, TILE_BATCH)

        def period(stretch: list[str], span_turns: int = span_turns) -> int:
            return TILE_BATCH if any(one.startswith("tdp") for one in stretch) else span_turns

        instructions = [
            stand_in
            for one in trace(loop, turns, period)
            for stand_in in TILE_STAND_INS.get(one.split()[0], [one])
        ]
        tile_rows, columns = map(int, kernel.tile.split("x"))
        products = (tile_rows or rows) * columns * turns * kernel.turn_depth
        total += cycles(instructions, model.triple, model.cpu) * BLOCK / products
    return total


def count_products(instructions: list[str]) -> int:
    return sum(
        count
        for one in instructions
        for pattern, count in PRODUCTS.items()
        if re.match(pattern, one)
    )


def product_cycles(model: Model, isa: str) -> float:
    """Of the vector multiplications, with nothing to wait for."""
    instructions = [BYTE_PRODUCTS[isa].format(i) for i in range(ACCUMULATORS)] * 8
    return cycles(instructions, model.triple, model.cpu) * BLOCK / count_products(instructions)


def ggml_cycles(model: Model, weights: str, rows: int, verbose: bool) -> float | None:
    pair = ggml_loops.LOOPS[model.ggml_isa].get(weights)
    if pair is None or 1 < rows < GGML_TILE_ROWS:
        return None
    wanted = pair[rows > 1]
    loop = inner_loop(ggml_loops.listing_of(model.ggml_isa, wanted), count_products)
    show(f"{model.cpu}, {weights}: ggml's {wanted.name}", loop, verbose)
    instructions = list(loop.values())
    return cycles(instructions, model.triple, model.cpu) * BLOCK / count_products(instructions)


def block_cell(model: Model, weights: str, rows: int, verbose: bool) -> str:
    kiln = kiln_cycles(model, model.isa, weights, rows, verbose)
    ggml = ggml_cycles(model, weights, rows, verbose)
    return f"{kiln:.1f}" if ggml is None else f"{kiln:.1f} / {ggml:.1f} ({ggml / kiln:.2f}x)"


def lesser_cell(model: Model, lesser: str, weights: str, rows: int) -> str:
    return f"{kiln_cycles(model, lesser, weights, rows, verbose=False):.1f}"


def print_tables(arguments: argparse.Namespace) -> None:
    models = [model for model in MODELS if model.cpu in arguments.cpu]
    names = [f"`{model.cpu}`" for model in models]
    if "f32" in arguments.type:
        columns = [f32_cells(model, arguments.shapes, arguments.verbose) for model in models]
        table = [[product, *(column[product] for column in columns)] for product in columns[0]]
        print(markdown(["Product", *names], table))
    block_types = [weights for weights in arguments.type if weights != "f32"]
    for rows in arguments.rows if block_types else []:
        # What the matrix instructions gain.
        lesser = [
            (model, isa)
            for model in models
            if rows > 1 and (isa := {"i8mm": "dotprod", "amx": "avx512vnni"}.get(model.isa))
        ]
        table = [
            [
                f"`{weights}`",
                *(block_cell(model, weights, rows, arguments.verbose) for model in models),
                *(lesser_cell(model, isa, weights, rows) for model, isa in lesser),
            ]
            for weights in block_types
        ]
        table.append(
            [
                "Products alone",
                *(f"{product_cycles(model, model.ggml_isa):.1f}" for model in models),
                *(f"{product_cycles(model, isa):.1f}" for model, isa in lesser),
            ]
        )
        headings = [f"`{model.cpu}` with only `{isa}`" for model, isa in lesser]
        print(markdown([f"M = {rows}", *names, *headings], table))


def main() -> None:
    cpus = [model.cpu for model in MODELS]
    parser = argparse.ArgumentParser("./dev model", description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, metavar="MxNxK", help="for f32")
    parser.add_argument("--type", nargs="+", default=TYPES, help="f32, or block-quantised types")
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS, help="for the latter")
    parser.add_argument("--cpu", nargs="+", default=cpus, choices=cpus)
    parser.add_argument("--verbose", action="store_true", help="list the loops")
    try:
        print_tables(parser.parse_args())
    except subprocess.CalledProcessError as error:
        raise SystemExit(f"{error.cmd[0]} failed.") from error


if __name__ == "__main__":
    main()
