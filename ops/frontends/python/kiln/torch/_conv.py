"""What PyTorch's convolutions become."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, float64
from torch.nn import functional

from .. import _kiln
from ._filter import (
    Filter,
    Geometry,
    Steps,
    empty_images,
    is_channels_last,
    output_shape,
    run_plan,
)
from ._layer import Layer
from ._weight import Weight

# The attributes that a plan has built in.
_GEOMETRY = ("stride", "dilation", "padding", "padding_mode", "output_padding", "groups")


def _for_each_axis(name: str, value: Any, axes: int) -> list[int]:
    figures = list(value) if isinstance(value, Sequence) else [value]
    if len(figures) not in (1, axes):
        raise ValueError(f"{name} is {value}, but the filter has {axes} spatial axes.")
    return figures * (axes // len(figures))


def _geometry_of(conv: Any, weight_shape: Sequence[int], fast_math: bool) -> Geometry:
    """From the attributes as they are now. Models change them after building a layer."""
    taps, axes = weight_shape[2:], len(weight_shape) - 2
    stride = _for_each_axis("stride", conv.stride, axes)
    dilation = _for_each_axis("dilation", conv.dilation, axes)
    if conv.padding_mode != "zeros" or conv.padding == "valid":
        before = after = [0] * axes
    elif conv.padding == "same":
        totals = [dilation[axis] * (taps[axis] - 1) for axis in range(axes)]
        before, after = [total // 2 for total in totals], [(total + 1) // 2 for total in totals]
    else:
        before = after = _for_each_axis("padding", conv.padding, axes)
    extra = _for_each_axis("output_padding", conv.output_padding, axes) if conv.transposed else None
    return Geometry(stride, dilation, before, after, extra, conv.groups, fast_math)


def _packed_filter(conv: Any, weight: Tensor, fast_math: bool) -> Filter:
    packed, steps = Filter(weight), Steps(adds_bias=conv.bias is not None)
    packed.plan(lambda: _geometry_of(conv, weight.shape, fast_math), steps, is_for_a_call=False)
    return packed


class Convolution(Layer):
    _SETTINGS = ("_weight_is_channels_last", "_fast_math")
    _kiln_attributes = (*Layer._kiln_attributes, *_SETTINGS, "_filter")
    _STOCK_FUNCTION: ClassVar[Any]

    _filter: Filter
    _weight_is_channels_last: bool
    _fast_math = False

    @classmethod
    def _weight_for(cls, module: Any, fast_math: bool) -> Weight:
        weight = module.weight
        settings = {"_weight_is_channels_last": is_channels_last(weight), "_fast_math": fast_math}
        packed = _packed_filter(module, weight, fast_math)
        return Weight(cls, packed, weight.shape, weight.dtype, settings)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _GEOMETRY and value != getattr(self, name):
            self._set_packed_weight(Filter(self._stored_values()))
        super().__setattr__(name, value)

    def _geometry(self, output_padding: list[int] | None = None) -> Geometry:
        geometry = _geometry_of(self, self._weight_shape, self._fast_math)
        return geometry._replace(output_padding=output_padding) if output_padding else geometry

    def _pack(self, weight: Tensor) -> Filter:
        return _packed_filter(self, weight, self._fast_math)

    def _packed_weight(self) -> Filter:
        return self._filter

    def _set_packed_weight(self, packed: Filter) -> None:
        self.__dict__["_filter"] = packed

    def _stored_values(self) -> Tensor:
        return self._filter.values()

    def _cast(self, fn: Callable[[Tensor], Tensor]) -> None:
        super()._cast(fn)
        shape = [min(extent, 2) for extent in self._weight_shape]
        sample = empty_images(torch.empty(0, device="cpu"), shape, self._weight_is_channels_last)
        self._weight_is_channels_last = is_channels_last(fn(sample))

    def _call(self, x: Tensor, bias: Tensor | None, selection: Any = None) -> Tensor:
        if isinstance(x, Tensor) and x.dim() == len(self._weight_shape) - 1:
            return super()._call(x[None], bias, selection)[0]
        return super()._call(x, bias, selection)

    def _padded(self, x: Tensor) -> Tensor:
        if self.padding_mode == "zeros":
            return x
        # Autocast would have it return f32.
        return functional.pad(x, self._reversed_padding_repeated_twice, self.padding_mode).to(
            x.dtype
        )

    def _gives_channels_last(self, x: Tensor) -> bool:
        """PyTorch's rule for the result's layout. Later code may depend on it, as view does."""
        return self._weight_is_channels_last or is_channels_last(x)

    def _run_plan(self, plan: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        x = self._padded(x)
        return run_plan(plan, x, bias, self._gives_channels_last(x))

    def _run(self, x: Tensor, packed: Any, bias: Tensor | None, selection: Any) -> Tensor:
        steps = Steps(bias is not None, output_padding=selection and tuple(selection))
        return self._run_plan(packed.plan(self._geometry, steps), x, bias)

    def _run_fused(self, x: Tensor, norm: Any, activation: str | None) -> Tensor:
        """Also applies `norm`, a batch normalisation's statistics, and the activation."""
        packed, bias = self._weight_as(None), self.bias
        tensors = (bias,) if norm is None else (bias, *norm.tensors)
        stamp = (_kiln.torch_checksum(*tensors), bias is None, norm and norm.epsilon)
        steps = Steps(False, activation, norm is not None)

        def scale_and_shift() -> tuple[Any, Any]:
            return (None, bias) if norm is None else norm.scale_and_shift(bias)

        return self._run_plan(packed.plan(self._geometry, steps, stamp, scale_and_shift), x, None)

    def _run_stock(self, x: Tensor, weight: Tensor, bias: Tensor | None, selection: Any) -> Tensor:
        weight = empty_images(weight, weight.shape, self._weight_is_channels_last).copy_(weight)
        padding = self.padding if self.padding_mode == "zeros" else 0
        options = {"dilation": self.dilation, "groups": self.groups}
        if self.transposed:
            options["output_padding"] = selection or self.output_padding
        run = type(self)._STOCK_FUNCTION
        return run(self._padded(x), weight, bias, self.stride, padding, **options)

    def _as_constant(self, packed: Filter) -> Tensor:
        return packed.values()

    def _run_operator(
        self, x: Tensor, constant: Tensor, bias: Tensor | None, selection: Any, cast: Any
    ) -> Tensor:
        x = self._padded(x)
        return torch.ops.kiln.conv(
            x, constant, bias, *self._geometry(selection), self._gives_channels_last(x)
        )

    def _empty_result(self, x: Tensor, selection: Any) -> Tensor:
        x = self._padded(x)
        shape = output_shape(x.shape, self._weight_shape, self._geometry(selection))
        return empty_images(x, shape, self._gives_channels_last(x))

    def extra_repr(self) -> str:
        return f"filter={tuple(self._weight_shape)}, stride={self.stride}, groups={self.groups}"

    def _plain_filter(self) -> Tensor:
        """The filter's values, as files hold them."""
        values = self._stored_values()
        return values if self._weight_dtype is float64 else values.to(self._weight_dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_filter": self._plain_filter()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_filter": Filter(state["_filter"])})


class TransposedConvolution(Convolution):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if output_size is None:
            return self._call(input, self.bias)
        axes = len(self.stride)
        padding = self._output_padding(
            input, output_size, self.stride, self.padding, self.kernel_size, axes, self.dilation
        )
        return self._call(input, self.bias, list(padding))


# Saved models name these classes, so they must not name this module.


class Conv1d(Convolution, torch.nn.Conv1d, role="conv1d"):
    __module__ = "kiln.torch"
    _kiln_replaces = torch.nn.Conv1d
    _STOCK_FUNCTION = functional.conv1d


class Conv2d(Convolution, torch.nn.Conv2d, role="conv2d"):
    __module__ = "kiln.torch"
    _kiln_replaces = torch.nn.Conv2d
    _STOCK_FUNCTION = functional.conv2d


class Conv3d(Convolution, torch.nn.Conv3d, role="conv3d"):
    __module__ = "kiln.torch"
    _kiln_replaces = torch.nn.Conv3d
    _STOCK_FUNCTION = functional.conv3d


class ConvTranspose1d(TransposedConvolution, torch.nn.ConvTranspose1d, role="conv_transpose1d"):
    __module__ = "kiln.torch"
    _kiln_replaces = torch.nn.ConvTranspose1d
    _STOCK_FUNCTION = functional.conv_transpose1d


class ConvTranspose2d(TransposedConvolution, torch.nn.ConvTranspose2d, role="conv_transpose2d"):
    __module__ = "kiln.torch"
    _kiln_replaces = torch.nn.ConvTranspose2d
    _STOCK_FUNCTION = functional.conv_transpose2d


class ConvTranspose3d(TransposedConvolution, torch.nn.ConvTranspose3d, role="conv_transpose3d"):
    __module__ = "kiln.torch"
    _kiln_replaces = torch.nn.ConvTranspose3d
    _STOCK_FUNCTION = functional.conv_transpose3d


CONVOLUTIONS = (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
