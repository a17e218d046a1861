"""Compiles ggml's loops for block-quantised weights from its source, for llvm-mca.

Loops of a fixed length are unrolled whole, where the compiler can, so that the innermost one
holds as much of a block's work as possible.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from loops import Listing, disassemble, output_of

ROOT = Path(__file__).parents[2]
GGML = ROOT / ".deps/llama/source/vendor/llama.cpp/ggml"
OBJECTS = ROOT / "build/model"

# By the ISA of Kiln's that ggml is set beside: the compiler and its target.
COMPILERS = {
    "avx512vnni": ("x86_64-linux-gnu-gcc", "-march=icelake-server"),
    "dotprod": ("aarch64-linux-gnu-gcc", "-mcpu=neoverse-n1"),
    "i8mm": ("aarch64-linux-gnu-gcc", "-march=armv8.6-a+i8mm+dotprod+fp16"),
}
OPTIONS = [
    *("-O3", "-DNDEBUG", "-D_GNU_SOURCE", "-w", "-fwhole-program"),
    *("--param=max-completely-peel-times=64", "--param=max-completely-peeled-insns=100000"),
    "--param=max-peel-branches=1000",
    *(f"-I{GGML / folder}" for folder in ("include", "src", "src/ggml-cpu")),
]


@dataclass(frozen=True)
class Loop:
    source: str  # Under ggml-cpu.
    name: str
    call: str  # In a function with the arguments of PROBE.


PROBE = """
#ifdef __cplusplus
extern "C"
#endif
__attribute__((externally_visible, flatten))
void probe_{index}(int n, float* s, size_t stride, const void* x, const void* y, int rows,
                   int cols) {{
  {call};
}}
"""


def repacked(arch: str, name: str) -> tuple[Loop, Loop]:
    one_row, many_rows = (
        Loop(f"arch/{arch}/repack.cpp", function, f"{function}(n, s, stride, x, y, rows, cols)")
        for function in (f"ggml_gemv_{name}", f"ggml_gemm_{name}")
    )
    return one_row, many_rows


def dot(name: str) -> Loop:
    function = f"ggml_vec_dot_{name}"
    return Loop("arch/x86/quants.c", function, f"{function}(n, s, 0, x, 0, y, 0, 1)")


def tiled(parameters: str) -> Loop:
    """ggml unpacks the weights beforehand, and that is left out."""
    function = "tiled_run_micro_vnni_8x16"
    call = (
        f"for (int i = 0; i < n; ++i) {function}<{parameters}, 1>(((const tiled_tile_src0*)x)[i], "
        "((const tiled_tile_src1*)y)[i], 0, 0, 1, 0, s + i * stride, 16)"
    )
    return Loop("tiled/tiled-kernel.cpp", function, call)


def arm_loops(group: int) -> dict[str, tuple[Loop, Loop]]:
    """`group` depths of a column lie together."""
    return {
        "q4_0": repacked("arm", f"q4_0_4x{group}_q8_0"),
        "q8_0": repacked("arm", f"q8_0_4x{group}_q8_0"),
        "iq4_nl": repacked("arm", "iq4_nl_4x4_q8_0"),
        **{f"q{bits}_k": repacked("arm", f"q{bits}_K_8x{group}_q8_K") for bits in (4, 5, 6)},
    }


TINY_BLAS = Loop(
    "llamafile/sgemm.cpp",
    "tinyBLAS_Q0_AVX",
    "tinyBLAS_Q0_AVX<block_q8_0, block_q8_0, float> blas{n, (const block_q8_0*)x, n, "
    "(const block_q8_0*)y, n, s, rows, 0, 1}; blas.gemm4xN<4>(0, rows, 0, cols)",
)

# By ISA and type, what ggml runs for one row and for many.
LOOPS = {
    "dotprod": arm_loops(4),
    "i8mm": arm_loops(8),
    "avx512vnni": {
        "q4_0": repacked("x86", "q4_0_8x8_q8_0"),
        "q8_0": (dot("q8_0_q8_0"), TINY_BLAS),
        "iq4_nl": repacked("x86", "iq4_nl_8x8_q8_0"),
        "q4_k": repacked("x86", "q4_K_8x8_q8_K"),
        "q5_k": (dot("q5_K_q8_K"), tiled("32, true, 0")),
        "q6_k": (dot("q6_K_q8_K"), tiled("16, false, 32")),
    },
}


def listing_of(isa: str, loop: Loop) -> Listing:
    """Each source is compiled once, with all its loops, and kept in the build folder."""
    siblings = [one for pair in LOOPS[isa].values() for one in pair if one.source == loop.source]
    source = GGML / "src/ggml-cpu" / loop.source
    text = f'#include "{source}"\n' + "".join(
        PROBE.format(index=index, call=one.call) for index, one in enumerate(siblings)
    )
    command = [*COMPILERS[isa], *OPTIONS, "-x", "c" if source.suffix == ".c" else "c++"]
    if loop == TINY_BLAS:  # Its loop is in a private function.
        command.append("-fno-access-control")
    digest = hashlib.sha256(repr((command, text, source.read_bytes())).encode()).hexdigest()
    compiled = OBJECTS / f"{digest[:16]}.o"
    if not compiled.exists():
        OBJECTS.mkdir(exist_ok=True)
        partial = compiled.with_suffix(".partial")
        output_of(*command, "-c", "-", "-o", str(partial), given=text.encode())
        partial.rename(compiled)
    # A lone loop may be in a function that refuses to be inlined.
    part = f"--disassemble-symbols=probe_{siblings.index(loop)}" if siblings[1:] else "-j.text"
    return disassemble(compiled.read_bytes(), part)
