"""Matrix products and convolutions on kernels generated for the CPU at hand.

Arrays are NumPy's, or any others on the CPU that speak DLPack. They are read in place, at any
strides. Every function may be called from many threads at once, and releases the GIL while it
works. A wrong argument raises ValueError or TypeError before anything is written.
"""

import importlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from . import _kiln
from ._contexts import Recorded, record
from ._contexts import context as _context
from ._kiln import PackedWeights

__all__ = [
    "PackedWeights",
    "TuneResult",
    "conv",
    "info",
    "load",
    "matmul",
    "matmul_groups",
    "pack",
    "pack_blocks",
    "pack_nbits",
    "record",
    "save",
    "tune",
]
__version__ = _kiln.version

_Array: TypeAlias = Any
_Activation: TypeAlias = Literal["relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"]
_Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def matmul(
    a: _Array,
    w: _Array | PackedWeights,
    *,
    bias: _Array | float | None = None,
    activation: _Activation | None = None,
    a_zero_point: _Array | int = 0,
    w_zero_point: _Array | int = 0,
    quantize_activations: bool | None = None,
    fast_math: bool = False,
    out: _Array | None = None,
    threads: int | None = None,
) -> _Array:
    """Returns activation(a @ w + bias), in `out` or else in a new NumPy array.

    `w` is KxN; pass `w.T` for weights stored NxK. Vectors and batches work as in numpy.matmul.
    Two 8-bit integer operands give the exact int32 sum of (a - a_zero_point) * (w - w_zero_point),
    where a zero point is a number, or [M, 1] for `a` and [N] for `w`. Any float gives float32.
    Against block-quantised weights `a` is quantised too, unless `quantize_activations` is False.
    `fast_math` lets bf16 weights use the CPU's bf16 instructions, whose bits vary with the CPU.
    """
    steps = (bias, activation, a_zero_point, w_zero_point)
    return _kiln.matmul(_context(threads), a, w, steps, quantize_activations, fast_math, out)


def matmul_groups(
    groups: Iterable[tuple[_Array, PackedWeights]],
    *,
    activation: _Activation | None = None,
    threads: int | None = None,
) -> list[_Array]:
    """Returns matmul(a, w) for each pair, from one dispatch to the threads.

    It suits a mixture of experts: each matrix `a` has its own number of rows, which may be none.
    """
    pairs = [(a, w) for a, w in groups]
    return _kiln.matmul_groups(_context(threads), pairs, (None, activation, 0, 0))


def conv(
    x: _Array,
    w: _Array,
    *,
    bias: _Array | float | None = None,
    activation: _Activation | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int | tuple[int, int]] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    channels_first: bool = False,
    a_zero_point: int = 0,
    w_zero_point: _Array | int = 0,
    out: _Array | None = None,
    threads: int | None = None,
) -> _Array:
    """Cross-correlates images [N, spatial..., C] with a filter [O, spatial..., C / groups].

    With `channels_first`, C is the second axis of both and of the result, as in PyTorch. There are
    one to three spatial axes. A sequence has an entry for each, and one of `padding` may be a pair
    (before, after). The rest is as in matmul.
    """
    # The native call refuses what is no array, or has too few or too many axes.
    axes = len(getattr(x, "shape", ())) - 2

    def per_axis(name: str, value: Any) -> list[Any]:
        if isinstance(value, str):
            raise TypeError(f"{name} is {value!r}. Use an integer, or one for each spatial axis.")
        if not hasattr(value, "__len__"):
            return [value] * 3
        if len(value) != axes and 1 <= axes <= 3:
            raise ValueError(f"{name} has {len(value)} entries, but x has {axes} spatial axes.")
        return [*value, 1, 1, 1][:3]

    pairs = [pad if hasattr(pad, "__len__") else (pad, pad) for pad in per_axis("padding", padding)]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"padding is {padding!r}. An entry is an integer or (before, after).")
    before, after = zip(*pairs, strict=True)
    geometry = _kiln.ConvGeometry(
        channels_first,
        per_axis("stride", stride),
        per_axis("dilation", dilation),
        before,
        after,
        groups,
    )
    steps = (bias, activation, a_zero_point, w_zero_point)
    return _kiln.conv(_context(threads), x, w, geometry, steps, out)


def pack(w: _Array, type: str | None = None, *, block_size: int = 32) -> PackedWeights:
    """Packs a copy of the KxN array `w`, rounding or quantising it if the type asks.

    `type` is "f32", "f16", "bf16", "q8_0", "q4_0", "q6_k", "q4_k", "nbits8" or "nbits4", and by
    default that of `w`. `block_size` is for the last two. "int8" keeps 8-bit integers as they are,
    and takes no floats. ggml's own "q6_k" and "q4_k", through pack_blocks, are more accurate.
    """
    if not isinstance(type, str | None):
        raise TypeError(f'type is {type!r}. Use a name such as "f16" or "q4_0", or None.')
    if block_size != 32 and type not in ("nbits8", "nbits4"):
        raise ValueError(f'block_size is {block_size}, but only "nbits8" and "nbits4" take one.')
    return _kiln.pack(_context(None), w, "auto" if type is None else type, block_size)


def pack_blocks(data: _Array | bytes, type: str, n: int, k: int) -> PackedWeights:
    """Packs, without loss, a GGUF tensor's bytes: N rows of "q4_0", "q8_0", "q4_k" or "q6_k"."""
    return _kiln.pack_blocks(_context(None), data, type, n, k)


def pack_nbits(
    codes: _Array | bytes,
    scales: _Array,
    zero_points: _Array | bytes | None = None,
    *,
    n: int,
    k: int,
    bits: int = 4,
    block_size: int = 32,
) -> PackedWeights:
    """Packs, without loss, the inputs B, scales and zero_points of ONNX Runtime's MatMulNBits."""
    if bits not in (4, 8):
        raise ValueError(f"bits is {bits!r}. Use 4 or 8.")
    return _kiln.pack_nbits(
        _context(None), codes, scales, zero_points, f"nbits{bits}", block_size, n, k
    )


def save(path: _Path, weights: Mapping[str, PackedWeights]) -> None:
    """Writes a file of packed weights. It appears whole, or any earlier one stays as it was."""
    if not hasattr(weights, "items"):
        raise TypeError("weights must map names to the results of kiln.pack, as a dict does.")
    for name, packed in weights.items():
        if not isinstance(name, str) or not isinstance(packed, PackedWeights):
            raise TypeError(f"The entry {name!r} must map a str to the result of kiln.pack.")
    entries = {name.encode(errors="surrogateescape"): packed for name, packed in weights.items()}
    _kiln.save(_encode_path(path), entries)


def load(
    path: _Path, *, share: int = 0, shares: int = 1, verify: bool = False
) -> dict[str, PackedWeights]:
    """Maps a file of packed weights, read-only, for as long as any of them lives.

    With `shares`, each matrix is cut into that many nearly equal ranges of columns, and only range
    `share` is mapped. `verify` reads all the weights, to check their checksums. A truncated,
    damaged or newer file raises ValueError.
    """
    if not 0 <= share < shares:
        raise ValueError(f"There is no share {share} of {shares}. Shares count from 0.")
    entries = _kiln.load(_encode_path(path), share, shares, verify)
    return {name.decode(errors="surrogateescape"): packed for name, packed in entries.items()}


class TuneResult(NamedTuple):
    problem: str
    candidates: int  # That were timed. Zero if the time did not allow any.
    default_seconds: float  # Equal to the next, unless a candidate won beyond the noise.
    tuned_seconds: float
    choice: str


def tune(
    problems: Iterable[Recorded | tuple[int, int, int, str]],
    *,
    seconds: float = 10,
    cold: bool = False,
    file: _Path | None = None,
    threads: int | None = None,
    progress: Callable[[float], object] | None = None,
) -> list[TuneResult]:
    """Searches for faster ways to run the problems, and uses them from now on. No result changes.

    A problem comes from `record`, or is (M, N, K, type) for matmul on packed weights.
    `cold` says that the weights come from DRAM in real use. The results are merged into `file`,
    which KILN_TUNING loads. `progress` is called often, with a fraction from 0 to 1.
    """
    by_context: dict[_kiln.Context, list[_kiln.TuningProblem]] = {}
    for given in problems:
        if not isinstance(given, Recorded):
            if not isinstance(given, Sequence) or len(given) != 4:
                raise TypeError(
                    f"A problem is (M, N, K, type) or comes from record, not {given!r}."
                )
            given = Recorded(_kiln.layer_problem(*given), _context(threads))
        by_context.setdefault(given.context, []).append(given.problem)
    total = sum(map(len, by_context.values()))
    path = b"" if file is None else _encode_path(file)
    results: list[TuneResult] = []
    for context, some in by_context.items():

        def report(done: float, first: int = len(results), count: int = len(some)) -> None:
            if progress is not None:
                progress((first + done * count) / total)

        rows = _kiln.tune(context, some, seconds * len(some) / total, bool(cold), path, report)
        results += [TuneResult(*row) for row in rows]
    return results


def info() -> dict[str, Any]:
    """The version, CPU, ISA, default thread count and generated code."""
    return _context(None).info()


def _encode_path(path: _Path) -> bytes:
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise ValueError(f"The path {path!r} holds a zero byte.")
    return encoded


def __getattr__(name: str) -> Any:
    # PyTorch is optional and slow to import, so kiln.torch waits until it is used.
    if name == "torch":
        return importlib.import_module(".torch", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
