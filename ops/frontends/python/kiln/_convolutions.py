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
    fast_math: bool = False,
    out: Array | None = None,
    threads: int | None = None,
) -> Array:
    """Cross-correlates images `a`, [N, spatial..., C], with a filter [O, spatial..., C / groups].

    With `channels_first`, C is the second axis of both and of the result, as in PyTorch. There are
    one to three spatial axes. A sequence has an entry for each, and one of `padding` may be a pair
    (before, after). A vector for `scale` or `bias` is per output channel. The rest is as in matmul.
    `fast_math` lets a 3x3 filter of floats at stride 1 use Winograd's method, which is faster and
    rounds differently.
    """
    figures = _figures("a", a, stride, padding, dilation, groups, channels_first)
    geometry = _kiln.ConvGeometry(*figures, flag("fast_math", fast_math))
    steps = (scale, bias, activation, a_zero_point, w_zero_point)
    return _kiln.conv(context(threads), a, w, geometry, steps, out)


class ConvPlan:
    """A packed filter with its options, for images of any size.

    It comes from `plan_conv` or `plan_conv_transpose`.
    """

    def __init__(self, layer: _kiln.ConvLayer | _kiln.ConvTransposeLayer) -> None:
        self._layer = layer

    def run(self, a: Array, *, out: Array | None = None) -> Array:
        """Returns what one call would for these images, in `out` or else in a new NumPy array."""
        return self._layer.run(a, None, out, None)

    def unpack(self) -> Array:
        """The filter's exact values, as a new f32 array of its shape."""
        return self._layer.unpack()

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
    fast_math: bool = False,
    threads: int | None = None,
) -> ConvPlan:
    """Packs a filter once, where `conv` does so in each call. It copies every array's values."""
    figures = _figures("w", w, stride, padding, dilation, groups, channels_first)
    geometry = _kiln.ConvGeometry(*figures, flag("fast_math", fast_math))
    steps = (scale, bias, activation, a_zero_point, w_zero_point)
    return ConvPlan(_kiln.ConvLayer(context(threads), w, geometry, steps, False))


def conv_transpose(
    a: Array,
    w: Array,
    *,
    scale: Array | float | None = None,
    bias: Array | float | None = None,
    activation: Activation | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int | tuple[int, int]] = 0,
    output_padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    channels_first: bool = False,
    a_zero_point: int = 0,
    w_zero_point: Array | int = 0,
    out: Array | None = None,
    threads: int | None = None,
) -> Array:
    """The transposed convolution of images `a` with a filter [C, spatial..., O / groups].

    With `channels_first`, the filter is [C, O / groups, spatial...], as in PyTorch and ONNX.
    `padding` is cut off the result, and `output_padding` lengthens its end. The rest is as in conv.
    """
    figures = _figures("a", a, stride, padding, dilation, groups, channels_first)
    geometry = _kiln.ConvTransposeGeometry(
        *figures, _each_axis("a", a, "output_padding", output_padding, 0)
    )
    steps = (scale, bias, activation, a_zero_point, w_zero_point)
    return _kiln.conv_transpose(context(threads), a, w, geometry, steps, out)


def plan_conv_transpose(
    w: Array,
    *,
    scale: Array | float | None = None,
    bias: Array | float | None = None,
    activation: Activation | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int | tuple[int, int]] = 0,
    output_padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    channels_first: bool = False,
    a_zero_point: int = 0,
    w_zero_point: Array | int = 0,
    threads: int | None = None,
) -> ConvPlan:
    """Packs a filter once, where `conv_transpose` does so in each call."""
    figures = _figures("w", w, stride, padding, dilation, groups, channels_first)
    geometry = _kiln.ConvTransposeGeometry(
        *figures, _each_axis("w", w, "output_padding", output_padding, 0)
    )
    steps = (scale, bias, activation, a_zero_point, w_zero_point)
    return ConvPlan(_kiln.ConvTransposeLayer(context(threads), w, geometry, steps, False))


def _figures(
    name: str, array: Array, stride: Any, padding: Any, dilation: Any, groups: Any, first: Any
) -> tuple[bool, list[int], list[int], list[int], list[int], int]:
    """The arguments that both kinds of native geometry start with."""
    pairs = [_padding_pair(entry) for entry in _three_entries(name, array, "padding", padding)]
    return (
        flag("channels_first", first),
        _each_axis(name, array, "stride", stride, 1),
        _each_axis(name, array, "dilation", dilation, 1),
        [before for before, _ in pairs],
        [after for _, after in pairs],
        integer("groups", groups, 1, _LARGEST_FIGURE),
    )


def _each_axis(name: str, array: Array, option: str, values: Any, least: int) -> list[int]:
    return [_figure(option, entry, least) for entry in _three_entries(name, array, option, values)]


def _three_entries(name: str, array: Array, option: str, values: Any) -> list[Any]:
    """The native call takes three, and ignores those past the last spatial axis.

    `array`, the images or the filter, is read only if a sequence must be held against it.
    """
    if not _is_sequence(values):
        return [values] * 3
    axes = _kiln.rank_of(name, array) - 2
    if len(values) != axes and 1 <= axes <= 3:  # The native call refuses other ranks.
        raise ValueError(f"{option} has {len(values)} entries, but {name} has {axes} spatial axes.")
    return [*values, 1, 1, 1][:3]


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
