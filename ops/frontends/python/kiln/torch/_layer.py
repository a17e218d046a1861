"""A module with one packed weight, and the three ways in which a call of it can go.

- Eagerly, it calls the native module.
- Under torch.compile it calls the operator kiln::layer, which finds the layer again when the graph
  runs. So compiled code follows later changes to the weight, and holds no copy of it.
- Under torch.export or any other tracer, the graph must stand alone. The weight becomes a constant
  tensor, for an operator such as kiln::linear.
"""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor, float64
from torch.utils._python_dispatch import _disable_current_modes

from .._arguments import complaint
from ._classes import assume
from ._native import autocast_type, has_tangent, is_dynamo_compiling, is_recorded
from ._read_only import ReadOnlyWeight
from ._weight import Weight, WeightKeeper

NO_BACKWARD = "Kiln's layers are for inference, and have no backward pass."

# What else a call brings: experts' ids, a range of columns, or the padding of the output.
Selection: TypeAlias = Tensor | list[int] | None

LAYERS: "weakref.WeakValueDictionary[int, Layer]" = weakref.WeakValueDictionary()


class _NoGradient(torch.autograd.Function):
    """Makes a backward pass fail, where it would otherwise leave this layer's part out."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        return compute(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        raise RuntimeError(NO_BACKWARD)


def _constant_weight(serial: int, cast: torch.dtype | None) -> Tensor:
    layer = LAYERS[serial]
    with _disable_current_modes(), torch.inference_mode(False):
        weight = layer._weight_as(cast)
        return weight if cast is float64 else layer._as_constant(weight)


# What torch.compiler.assume_constant_result does, without the seconds that it spends on imports.
vars(_constant_weight)["_dynamo_marked_constant"] = True


class Layer(WeightKeeper):
    """Has the attributes of the module that it was, but holds its weight in packed form."""

    _kiln_attributes: ClassVar[tuple[str, ...]] = (
        *("_weight_shape", "_weight_dtype", "_original", "_original_stamp", "_twins"),
        *("_cast_weight", "_serial", "_key"),
    )

    bias: torch.nn.Parameter | None
    # Its place in LAYERS. As a tensor it is an input of compiled code, which so suits any layer.
    _serial: int
    _key: Tensor

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("Make a layer with torch.nn, and then call kiln.torch.convert on it.")

    @classmethod
    def _take_over(cls, module: Any, weight: Weight) -> None:
        module._parameters.pop("weight", None)
        vars(module).update(weight.settings, _weight_shape=weight.shape, _weight_dtype=weight.dtype)
        assume(module, cls)
        module._set_packed_weight(weight.packed)
        module._register()

    def _register(self) -> None:
        LAYERS[id(self)] = self
        with torch.inference_mode(False):
            self.__dict__.update(_serial=id(self), _key=torch.full((1,), id(self), device="cpu"))

    def _packed_layers(self) -> dict[str, "Layer"]:
        return {"weight": self}

    # Each kind of layer has these five.

    def _run(self, x: Tensor, packed: Any, bias: Tensor | None, selection: Any) -> Tensor:
        raise NotImplementedError

    def _run_stock(self, x: Tensor, weight: Tensor, bias: Tensor | None, selection: Any) -> Tensor:
        raise NotImplementedError

    def _as_constant(self, packed: Any) -> Tensor:
        raise NotImplementedError

    def _run_operator(
        self, x: Tensor, constant: Tensor, bias: Tensor | None, selection: Any, cast: Any
    ) -> Tensor:
        raise NotImplementedError

    def _empty_result(self, x: Tensor, selection: Any) -> Tensor:
        raise NotImplementedError

    def forward(self, input: Tensor) -> Tensor:
        return self._call(input, self.bias)

    def _check_input(self, x: Tensor) -> None:
        if not x.is_cpu or not x.dtype.is_floating_point:
            raise TypeError(f"Kiln's layers take floats on the CPU, not {x.dtype} on {x.device}.")

    def _autocast_type(self) -> torch.dtype | None:
        return autocast_type()

    def _call(self, x: Tensor, bias: Tensor | None, selection: Selection = None) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(complaint("input", x, "a torch.Tensor"))
        self._check_input(x)
        if has_tangent(x, bias):
            raise RuntimeError("Kiln's layers are for inference, and take no forward-mode tangent.")
        cast = float64 if self._weight_dtype is float64 else self._autocast_type()
        if cast is not None and cast is not float64:
            x = x if x.dtype is float64 else x.to(cast)
            bias = None if bias is None else bias.to(cast)
        if is_recorded():
            return self._record(x, None if bias is None else bias.detach(), selection, cast)
        # The trace would hold only the allocation of the output, and so return garbage.
        if torch._C._is_tracing():
            raise RuntimeError("Kiln's layers cannot be traced for TorchScript. Use torch.export.")
        if x.requires_grad and torch.is_grad_enabled():
            return _NoGradient.apply(x, lambda x: self._compute(x, bias, selection, cast))
        return self._compute(x, bias, selection, cast)

    def _compute(self, x: Tensor, bias: Tensor | None, selection: Selection, cast: Any) -> Tensor:
        weight = self._weight_as(cast)
        if self._weight_dtype is not float64:
            return self._run(x, weight, bias, selection)
        with torch.no_grad():  # Kiln has no such product.
            return self._run_stock(x, self._weight_as(float64), bias, selection)

    def _record(self, x: Tensor, bias: Tensor | None, selection: Selection, cast: Any) -> Tensor:
        if is_dynamo_compiling() and not torch.compiler.is_exporting():
            like = self._empty_result(x, selection)
            ids, numbers = (selection, None) if isinstance(selection, Tensor) else (None, selection)
            return torch.ops.kiln.layer(
                self._key, x, bias, ids, numbers, cast, like.shape, like.stride(), like.dtype
            )
        constant = _constant_weight(self._serial, cast)
        if cast is float64:
            return self._run_stock(x, constant, bias, selection)
        return self._run_operator(x, constant, bias, selection, cast)

    @property
    def weight(self) -> Tensor:
        if is_dynamo_compiling():  # Models mostly want its type, and then this is dead code.
            return torch.ops.kiln.layer_weight(self._key, self._weight_shape, self._weight_dtype)
        # A tied table may have been resized since the last call.
        shape = self._weight_shape if self._original is None else self._original.tensor.shape
        return ReadOnlyWeight(self, shape, dtype=self._weight_dtype)

    def _values(self) -> Tensor:
        with _disable_current_modes():
            return self._unpack()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_serial"], state["_key"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()
