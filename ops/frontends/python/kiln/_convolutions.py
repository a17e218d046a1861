"""Convolutions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _kiln
from ._arguments import Array, complaint, flag, integer
from ._contexts import context
from ._products import Activation

_LARGEST_FIGURE = 2**20


def conv(
    a: Array,
    w: Array,
    *,
    scale: Array | float | None = None,
    bias: Array | float | None = None,
    activation: Activation | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int | tuple[int, int]] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    channels_first: bool = False,
    a_zero_point: int = 0,
    w_zero_point: Array | int = 0,
    out: Array | None = None,
    threads: int | None = None,
) -> Array:
    """Cross-correlates images `a`, [N, spatial..., C], with a filter [O, spatial..., C / groups].

    With `channels_first`, C is the second axis of both and of the result, as in PyTorch. There are
    one to three spatial axes. A sequence has an entry for each, and one of `padding` may be a pair
    (before, after). A vector for `scale` or `bias` is per output channel. The rest is as in matmul.
    """
    geometry = _geometry("a", a, stride, padding, dilation, groups, channels_first)
    steps = (scale, bias, activation, a_zero_point, w_zero_point)
    return _kiln.conv(context(threads), a, w, geometry, steps, out)


class ConvPlan:
    """A packed filter with its options, for images of any size. It comes from `plan_conv`."""

    def __init__(self, layer: _kiln.ConvLayer) -> None:
        self._layer = layer

    def run(self, a: Array, *, out: Array | None = None) -> Array:
        """Returns what `conv` would for these images, in `out` or else in a new NumPy array."""
        return self._layer.run(a, None, out, None)

    @property
    def nbytes(self) -> int:
        """The memory that the packed filter takes."""
        return self._layer.nbytes


def plan_conv(
    w: Array,
    *,
    scale: Array | float | None = None,
    bias: Array | float | None = None,
    activation: Activation | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int | tuple[int, int]] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    channels_first: bool = False,
    a_zero_point: int = 0,
    w_zero_point: Array | int = 0,
    threads: int | None = None,
) -> ConvPlan:
    """Packs a filter once, where `conv` does so in each call. It copies every array's values."""
    geometry = _geometry("w", w, stride, padding, dilation, groups, channels_first)
    steps = (scale, bias, activation, a_zero_point, w_zero_point)
    return ConvPlan(_kiln.ConvLayer(context(threads), w, geometry, steps, False))


def _geometry(
    name: str, array: Array, stride: Any, padding: Any, dilation: Any, groups: Any, first: Any
) -> _kiln.ConvGeometry:
    """`array`, the images or the filter, is read only if a sequence must be held against it."""

    def three_entries(option: str, values: Any) -> list[Any]:
        """The native call takes three, and ignores those past the last spatial axis."""
        if not _is_sequence(values):
            return [values] * 3
        axes = _kiln.rank_of(name, array) - 2
        if len(values) != axes and 1 <= axes <= 3:  # The native call refuses other ranks.
            raise ValueError(
                f"{option} has {len(values)} entries, but {name} has {axes} spatial axes."
            )
        return [*values, 1, 1, 1][:3]

    pairs = [_padding_pair(entry) for entry in three_entries("padding", padding)]
    return _kiln.ConvGeometry(
        flag("channels_first", first),
        [_figure("stride", entry, 1) for entry in three_entries("stride", stride)],
        [_figure("dilation", entry, 1) for entry in three_entries("dilation", dilation)],
        [before for before, _ in pairs],
        [after for _, after in pairs],
        integer("groups", groups, 1, _LARGEST_FIGURE),
    )


def _is_sequence(value: Any) -> bool:
    if isinstance(value, (int, str, bytes)):
        return False
    return isinstance(value, (tuple, Sequence)) or (
        isinstance(value, np.ndarray) and value.ndim > 0
    )


def _figure(name: str, value: Any, least: int) -> int:
    return integer(name, value, least, _LARGEST_FIGURE, ", for all spatial axes or for each")


def _padding_pair(entry: Any) -> tuple[int, int]:
    pair = entry if _is_sequence(entry) else (entry, entry)
    if len(pair) != 2:
        raise ValueError(complaint("An entry of padding", entry, "an integer or (before, after)"))
    return _figure("padding", pair[0], 0), _figure("padding", pair[1], 0)
