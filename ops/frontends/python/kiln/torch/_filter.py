"""A convolution's geometry, and its packed filter."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _kiln
from ._native import capsule, current_context


class Geometry(NamedTuple):
    stride: Sequence[int]
    dilation: Sequence[int]
    pad_before: Sequence[int]
    pad_after: Sequence[int]
    output_padding: Sequence[int] | None  # None unless the convolution is transposed.
    groups: int
    fast_math: bool


class Steps(NamedTuple):
    """What may differ between the calls of one layer, and a plan has built in."""

    adds_bias: bool = False  # One that each call brings. It comes last of all.
    activation: str | None = None
    is_normalised: bool = False  # By a scale and a shift for each channel.
    output_padding: tuple[int, ...] | None = None  # If the call has its own.


def plan_filter(
    weight: Tensor, geometry: Geometry, steps: Steps, scale: Any = None, shift: Any = None
) -> Any:
    stride, dilation = ([*values, 1, 1][:3] for values in (geometry.stride, geometry.dilation))
    before, after = ([*values, 0, 0][:3] for values in (geometry.pad_before, geometry.pad_after))
    figures = (True, stride, dilation, before, after, geometry.groups)
    context, built_in = current_context(), (scale, shift, steps.activation, 0, 0)
    if geometry.output_padding is None:
        plain = _kiln.ConvGeometry(*figures, geometry.fast_math)
        return _kiln.ConvLayer(context, capsule(weight), plain, built_in, steps.adds_bias)
    padding = [*(steps.output_padding or geometry.output_padding), 0, 0][:3]
    transposed = _kiln.ConvTransposeGeometry(*figures, padding)
    return _kiln.ConvTransposeLayer(context, capsule(weight), transposed, built_in, steps.adds_bias)


class Filter:
    """Packs itself again if it meets other threads or steps.

    It may start as plain values, such as those of a mapped file, and is then packed at first use.
    """

    def __init__(self, values: Tensor) -> None:
        self._values: Tensor | None = values
        self._plans: dict[Steps, tuple[object, Any]] = {}
        self._has_run = False

    def values(self) -> Tensor:
        """In f32, and the caller's own."""
        if (values := self._values) is not None:
            return values.to(torch.float32, copy=True)
        return torch.from_numpy(next(iter(self._plans.values()))[1].unpack())

    def nbytes(self) -> int:
        return sum(plan.nbytes for _, plan in self._plans.values())

    def plan(
        self,
        geometry: Callable[[], Geometry],
        steps: Steps,
        stamp: object = None,
        scale_and_shift: Callable[[], tuple[Any, Any]] = lambda: (None, None),
        is_for_a_call: bool = True,
    ) -> Any:
        """`stamp` differs from an earlier one if `scale_and_shift` would."""
        key = (current_context(), stamp)
        known = self._plans.get(steps)
        if known is None or known[0] != key:
            values = self._values
            source = self.values() if values is None else values
            known = (key, plan_filter(source, geometry(), steps, *scale_and_shift()))
            # A layer that is called both alone and fused keeps a plan for each.
            self._plans = {**(self._plans if self._has_run else {}), steps: known}
            self._values = None
        self._has_run |= is_for_a_call
        return known[1]


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() > 3 and tensor.stride(1) == 1 and not tensor.is_contiguous()


def empty_images(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    if not channels_last:
        return like.new_empty(shape)
    strides = [1] * len(shape)
    step = shape[1]
    for axis in (*range(len(shape) - 1, 1, -1), 0):
        strides[axis], step = step, step * shape[axis]
    return like.new_empty_strided(shape, strides)


def output_shape(images: Sequence[int], weight: Sequence[int], geometry: Geometry) -> list[int]:
    extra = geometry.output_padding
    shape = [images[0], weight[0] if extra is None else weight[1] * geometry.groups]
    for axis, stride in enumerate(geometry.stride):
        padding = geometry.pad_before[axis] + geometry.pad_after[axis]
        reach = (weight[axis + 2] - 1) * geometry.dilation[axis] + 1
        if extra is None:
            shape.append((images[axis + 2] + padding - reach) // stride + 1)
        else:
            shape.append((images[axis + 2] - 1) * stride + reach - padding + extra[axis])
    return shape


def run_plan(plan: Any, x: Tensor, bias: Tensor | None, channels_last: bool) -> Tensor:
    results = []

    def allocate(shape: list[int]) -> object:
        results.append(empty_images(x, shape, channels_last))
        return capsule(results[0])

    plan.run(capsule(x), capsule(bias), None, allocate)
    return results[0]
