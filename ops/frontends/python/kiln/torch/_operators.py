"""Kiln's operations as PyTorch's operators, torch.ops.kiln.*, for compilers and tracers.

Eager calls don't come this way: dispatching to Python takes longer than a small layer does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _kiln
from ._elementwise import run_activation
from ._embedding import look_up
from ._experts import run_experts
from ._filter import (
    Geometry,
    Steps,
    empty_images,
    output_shape,
    plan_filter,
    run_plan,
)
from ._layer import LAYERS, NO_BACKWARD
from ._linear import linear

_library = torch.library.Library("kiln", "DEF")


def _note_inputs(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.forms = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]


def _backward(ctx: Any, gradient: Tensor) -> Any:
    """A compiler traces this along with the forward pass, so it must fail only when it runs."""
    return tuple(
        torch.ops.kiln.no_gradient(gradient, *form) if is_needed else None
        for form, is_needed in zip(ctx.forms, ctx.needs_input_grad, strict=False)
    )


def _define(schema: str, run: Callable[..., Tensor], fake: Callable[..., Tensor]) -> None:
    name = _library.define(f"{schema} -> Tensor", tags=[torch.Tag.needs_fixed_stride_order])
    _library.impl(name, run, "CPU")
    torch.library.register_fake(f"kiln::{name}", fake, lib=_library)
    torch.library.register_autograd(
        f"kiln::{name}", _backward, setup_context=_note_inputs, lib=_library
    )


def _no_gradient(*arguments: Any) -> Tensor:
    raise RuntimeError(NO_BACKWARD)


_define(
    "no_gradient(Tensor gradient, SymInt[] shape, ScalarType dtype)",
    _no_gradient,
    lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype),
)


# `packed` is a matrix's packed bytes. `format` is K, N and then the numbers that a packed-weight
# file has for the type, the type of the scales, the zero points and the block size.


def _matrix(packed: Tensor, format: list[int]) -> _kiln.PackedWeights:
    is_aligned = packed.data_ptr() % 16 == 0
    return _kiln.wrap_panels(packed if is_aligned else packed.clone(), format)


def _fake_linear(x: Tensor, packed: Tensor, format: list[int], bias: Any, columns: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], format[1] if columns is None else columns[1] - columns[0]))


_define(
    "linear(Tensor x, Tensor packed, int[] format, Tensor? bias, int[]? columns)",
    lambda x, packed, format, bias, columns: linear(x, _matrix(packed, format), bias, columns),
    _fake_linear,
)
_define(
    "embedding(Tensor ids, Tensor packed, int[] format, ScalarType dtype)",
    lambda ids, packed, format, dtype: look_up(ids, _matrix(packed, format), dtype),
    lambda ids, packed, format, dtype: ids.new_empty((*ids.shape, format[0]), dtype=dtype),
)
_define(
    "experts(Tensor x, Tensor packed, int[] format, int count, Tensor ids)",
    lambda x, packed, format, count, ids: run_experts(x, _matrix(packed, format), count, ids),
    lambda x, packed, format, count, ids: x.new_empty((*ids.shape, format[1] // count)),
)


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    geometry = Geometry(*options[:-1])
    plan = plan_filter(weight, geometry, Steps(adds_bias=bias is not None))
    return run_plan(plan, x, bias, options[-1])


def _fake_conv(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    shape = output_shape(x.shape, weight.shape, Geometry(*options[:-1]))
    return empty_images(x, shape, options[-1])


_define(
    "conv(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] dilation, int[] pad_before, "
    "int[] pad_after, int[]? output_padding, int groups, bool fast_math, bool channels_last)",
    _conv,
    _fake_conv,
)


def _fake_attention(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    batch = torch.broadcast_shapes(q.shape[:1], k.shape[:1])[0]
    return q.new_empty((batch, q.shape[2], q.shape[1], v.shape[3]))


_define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, float scale, bool causal, "
    "float soft_cap, Tensor? sinks)",
    lambda *arguments: _kiln.torch_attention(*arguments),
    _fake_attention,
)
_define("activation(Tensor x, str name)", run_activation, lambda x, name: torch.empty_like(x))
_define(
    "rms_norm(Tensor x, Tensor weight, float epsilon, float offset)",
    lambda x, weight, *rest: _kiln.torch_rms_norm(x.contiguous(), weight.contiguous(), *rest),
    lambda x, *rest: x.new_empty(x.shape),
)


# These two are for torch.compile alone. `key` names a layer of this process.


def _layer(key: Tensor, x: Tensor, bias: Any, ids: Any, numbers: Any, cast: Any, *form: Any) -> Any:
    y = LAYERS[int(key)]._compute(x, bias, numbers if ids is None else ids, cast)
    # A compiler may have given x another layout than the one that it traced.
    return y if y.stride() == tuple(form[1]) else _empty(x, *form).copy_(y)


def _empty(like: Tensor, shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    return like.new_empty_strided(shape, strides, dtype=dtype)


_define(
    "layer(Tensor key, Tensor x, Tensor? bias, Tensor? ids, int[]? numbers, ScalarType? cast, "
    "SymInt[] shape, SymInt[] strides, ScalarType dtype)",
    _layer,
    lambda key, x, *rest: _empty(x, *rest[-3:]),
)
_define(
    "layer_weight(Tensor key, int[] shape, ScalarType dtype)",
    lambda key, shape, dtype: LAYERS[int(key)]._unpack(),
    lambda key, shape, dtype: key.new_empty(shape, dtype=dtype),
)
