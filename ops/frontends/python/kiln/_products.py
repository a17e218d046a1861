"""Matrix products."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

from . import _kiln
from ._arguments import Array, complaint, flag, indices, iterator, packed_weights
from ._contexts import context
from ._kiln import PackedWeights

Activation: TypeAlias = Literal[
    "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "hard_swish"
]


def matmul(
    a: Array,
    w: Array | PackedWeights,
    *,
    scale: Array | float | None = None,
    bias: Array | float | None = None,
    activation: Activation | None = None,
    a_zero_point: Array | int = 0,
    w_zero_point: Array | int = 0,
    quantize_activations: bool | None = None,
    fast_math: bool = False,
    out: Array | None = None,
    threads: int | None = None,
) -> Array:
    """Returns activation(a @ w * scale + bias), in `out` or else in a new NumPy array.

    `w` is KxN; pass `w.T` for weights stored NxK. Vectors and batches work as in numpy.matmul.
    `scale` and `bias` are numbers, or broadcast against the result. `out` may be `bias` itself, but
    shares nothing with `a` or `w`.

    Two 8-bit integer operands give the exact int32 sum of (a - a_zero_point) * (w - w_zero_point),
    where a zero point is a number, or [M, 1] for `a` and [N] for `w`. Any float operand, or a
    `scale`, gives float32.

    `quantize_activations` says whether a float `a` is rounded to 8 bits to meet quantised weights.
    By default it is for block-quantised weights, and is not for int8 ones. `fast_math` lets bf16
    weights use the CPU's bf16 instructions, whose bits vary with the CPU.
    """
    if quantize_activations is not None:
        quantize_activations = flag("quantize_activations", quantize_activations)
    steps = (scale, bias, activation, a_zero_point, w_zero_point)
    return _kiln.matmul(
        context(threads), a, w, steps, quantize_activations, flag("fast_math", fast_math), out
    )


def matmul_groups(
    groups: Iterable[tuple[Array, PackedWeights]],
    *,
    scale: Sequence[Array | float | None] | None = None,
    bias: Sequence[Array | float | None] | None = None,
    activation: Activation | None = None,
    out: Sequence[Array | None] | None = None,
    threads: int | None = None,
) -> list[Array]:
    """Returns matmul(a, w) for each pair, from one dispatch to the threads.

    Each `a` is a vector, or a matrix with any number of rows.
    `scale`, `bias` and `out` are lists with an entry for each pair. No `out` may share memory with
    another, or with another pair's `a`.
    """
    pairs = list(iterator("groups", groups, "pairs (array, PackedWeights)"))
    for index, pair in enumerate(pairs):
        if not (
            isinstance(pair, (tuple, list))
            and len(pair) == 2
            and isinstance(pair[1], PackedWeights)
        ):
            raise TypeError(f"groups[{index}] must pair an array with the result of kiln.pack.")
    scales, biases, outs = (
        _for_each_group(name, value, len(pairs))
        for name, value in (("scale", scale), ("bias", bias), ("out", out))
    )
    entries: list[Any] = [
        (a, w, (scales[i], biases[i], activation, 0, 0), outs[i]) for i, (a, w) in enumerate(pairs)
    ]
    return _kiln.matmul_groups(context(threads), entries)


def matmul_experts(
    a: Array,
    experts: Iterable[PackedWeights],
    ids: Array,
    *,
    quantize_activations: bool | None = None,
    fast_math: bool = False,
    out: Array | None = None,
    threads: int | None = None,
) -> Array:
    """A layer of a mixture of experts: result[token, slot] = a[token] @ experts[ids[token, slot]].

    `ids` is [tokens, slots], and -1 gives a row of zeros. `a` is [tokens, K] or, if each slot has
    its own input, [tokens, slots, K]. The experts hold floats or blocks, of one type and shape.
    Each row has the bits that matmul would give it, and the options are matmul's.
    """
    given = iterator("experts", experts, "PackedWeights")
    weights = [packed_weights(f"experts[{index}]", one) for index, one in enumerate(given)]
    if not weights:
        raise ValueError("experts is empty, but must hold at least one.")
    quantize = quantize_activations is None or flag("quantize_activations", quantize_activations)
    routes, fast_math = indices("ids", ids), flag("fast_math", fast_math)
    return _kiln.matmul_experts(context(threads), a, weights, routes, quantize, fast_math, out)


def _for_each_group(name: str, values: Any, groups: int) -> list[Any]:
    if values is None:
        return [None] * groups
    # An array could as well be meant for every group.
    if not isinstance(values, (list, tuple)):
        raise TypeError(complaint(name, values, "a list with an entry for each group, or None"))
    if len(values) != groups:
        raise ValueError(
            f"{name} has {len(values)} entries, but must have {groups}: one for each group."
        )
    return list(values)
