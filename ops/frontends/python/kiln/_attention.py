"""Fused attention."""

import numbers
from typing import Any, Literal, TypeAlias

import numpy as np

from . import _kiln
from ._arguments import Array, complaint, flag, indices, integer, positive_number, weight_type
from ._contexts import context

CacheType: TypeAlias = Literal["q8_0", "q4_0"]


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    mask: Array | None = None,
    key_rows: Array | None = None,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    k_type: CacheType | None = None,
    v_type: CacheType | None = None,
    out: Array | None = None,
    threads: int | None = None,
) -> Array:
    """Returns softmax(scale * q @ k.T + mask) @ v for each head, in `out` or else with q's type.

    The arrays are [..., heads, tokens, depth]. Query head h reads key-value head
    h // (heads // key-value heads). `scale` defaults to 1 / sqrt(depth).

    `mask` broadcasts to [..., heads, queries, keys]. It is boolean, where True keeps a key, or is
    added to the scores, where minus infinity or the type's lowest finite value masks one. `causal`
    masks the keys after a query, and `window` those that far from it or farther; the last query has
    the position of the last key.

    `key_rows`, [..., keys], is for a cache that is paged or shared: key i is that row of `k` and
    `v`, and a negative entry masks it.

    A query's output depends only on that query and on the sequence of its unmasked keys and values.
    With none it is zero.

    With `soft_cap`, a score s becomes soft_cap * tanh(s / soft_cap). `alibi_slopes` and `sinks`
    have a value for each query head. A slope multiplies an additive mask, or without one minus the
    distance to each key. A sink is the score of one more key, whose value is zero. With `k_type` or
    `v_type`, that array is uint8, and its last axis holds ggml's blocks.
    """
    if scale is not None and (isinstance(scale, bool) or not isinstance(scale, numbers.Real)):
        raise TypeError(complaint("scale", scale, "a number or None"))
    if scale is not None and not abs(scale) <= float(np.finfo(np.float32).max):
        raise ValueError(complaint("scale", scale, "a finite float32"))
    options = _kiln.AttentionOptions(
        None if scale is None else float(scale),
        flag("causal", causal),
        0 if window is None else integer("window", window, 1, 2**31 - 1),
        0 if soft_cap is None else positive_number("soft_cap", soft_cap),
        "auto" if k_type is None else weight_type("k_type", k_type),
        "auto" if v_type is None else weight_type("v_type", v_type),
    )

    def allocate_bf16(shape: list[int]) -> Array:
        if isinstance(q, np.ndarray):
            return np.empty(shape, q.dtype)
        if not hasattr(q, "new_empty"):
            raise TypeError(
                "q is bfloat16, which NumPy lacks. Pass an array for the result as out."
            )
        return q.new_empty(shape)

    mask, slopes, sinks = map(_in_single_precision, (mask, alibi_slopes, sinks))
    rows = None if key_rows is None else indices("key_rows", key_rows)
    return _kiln.attention(
        context(threads), q, k, v, mask, rows, slopes, sinks, options, out, allocate_bf16
    )


def _in_single_precision(array: Any) -> Any:
    """NumPy makes masks and slopes in float64 unless it is told otherwise."""
    if isinstance(array, (list, tuple)):
        array = np.asarray(array)
    if not isinstance(array, np.ndarray) or array.dtype != np.float64:
        return array
    # A mask that broadcasts stays as small as it is.
    distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    with np.errstate(over="ignore"):  # The lowest float64 becomes minus infinity.
        return np.broadcast_to(np.asarray(distinct, np.float32), array.shape)
