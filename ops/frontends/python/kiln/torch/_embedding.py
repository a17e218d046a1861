"""An embedding that is tied to a linear layer, and looks its rows up in that layer's matrix."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from .. import _kiln
from .._arguments import complaint
from ._classes import resign
from ._linear import Matrix, constant_format
from ._native import is_dynamo_compiling, is_recorded
from ._originals import Original

_METADATA = {
    *(
        getattr(Tensor, name).__get__
        for name in ("dtype", "device", "shape", "ndim", "layout", "is_cpu", "is_cuda", "is_meta")
    ),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.element_size, Tensor.__len__),
    Tensor.is_floating_point,
}


class _Table(Tensor):
    """Stands for the table. Asked for more than its shape or type, it becomes a real parameter."""

    _source: "Embedding"
    _is_param = True  # For Module.get_parameter.

    @staticmethod
    def __new__(cls, source: "Embedding") -> "_Table":
        table: _Table = Tensor._make_wrapper_subclass(
            cls, source._weight_shape, dtype=source._weight_dtype, device="cpu"
        )
        table._source = source
        return table

    def _values_for_kiln(self, for_writing: bool = False) -> Tensor:
        return self._source._parameter()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _METADATA:
            return cls.__torch_dispatch__(func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls._values_for_kiln, (args, kwargs or {}))
        return func(*args, **kwargs)


def look_up(ids: Tensor, packed: _kiln.PackedWeights, dtype: torch.dtype) -> Tensor:
    depth, rows = packed.shape
    result = ids.new_empty((*ids.shape, depth), dtype=dtype)
    # An id past 2^31 must not wrap into the table.
    narrow = ids.reshape(-1).clamp(-1, rows).to(torch.int32)
    _kiln.torch_look_up(narrow, packed, result.view(len(narrow), depth))
    return result


class Embedding(Matrix, torch.nn.Embedding, role="embedding"):
    """What a tied torch.nn.Embedding becomes. `packed` is that of the layer that it is tied to."""

    __module__ = "kiln.torch"
    _kiln_replaces = torch.nn.Embedding
    _kiln_attributes = (*Matrix._kiln_attributes, "_lent")

    # The parameter that `weight` has lately given out. It stays until a whole call has gone by
    # without anyone asking, since a model that reads it in every call must not unpack it each time.
    _lent: tuple[torch.nn.Parameter, ...] = ()

    @classmethod
    def _kiln_bases(cls, stock: type) -> tuple[type, ...]:
        return stock, cls  # A subclass may scale what super().forward gives it.

    def forward(self, input: Tensor) -> Tensor:
        if not is_recorded() and self._lent:
            self._lent = self._lent[1:]
        return self._call(input, None)

    def _check_input(self, x: Tensor) -> None:
        if not x.is_cpu or x.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"An embedding takes ids on the CPU, not {x.dtype} on {x.device}.")

    def _autocast_type(self) -> None:
        return None

    @property
    def weight(self) -> Tensor:
        if is_dynamo_compiling():
            return super().weight
        return _Table(self) if self._original is None else self._parameter()

    def _parameter(self) -> torch.nn.Parameter:
        """The table as an ordinary parameter. Writes to it reach every layer that shares it."""
        original = self._original
        if original is None:
            with torch.inference_mode(False), _disable_current_modes():
                original = Original.of(torch.nn.Parameter(self._unpack(), requires_grad=False))
                self._hold_original(original)
        self._lent = (original.tensor,) * 2
        return original.tensor

    def _assign(self, value: object) -> None:
        """Another table unties it, as it would a stock embedding."""
        if self._is_own_weight(value):
            return
        if not isinstance(value, torch.nn.Parameter):
            raise TypeError(complaint("weight", value, "a torch.nn.Parameter"))
        others = [layer for layer in self._twins if layer is not self]
        for layer in others:
            layer._twins = others if len(others) > 1 else ()
        resign(self)
        self.weight = value  # type: ignore[misc]

    def _run(self, x: Tensor, packed: Any, bias: Tensor | None, selection: Any) -> Tensor:
        return look_up(x, packed, self._weight_dtype)

    def _run_stock(self, x: Tensor, weight: Tensor, bias: Tensor | None, selection: Any) -> Tensor:
        return torch.nn.functional.embedding(x, weight)

    def _run_operator(
        self, x: Tensor, constant: Tensor, bias: Tensor | None, selection: Any, cast: Any
    ) -> Tensor:
        format = constant_format(self._serial, cast)
        return torch.ops.kiln.embedding(x, constant, format, self._weight_dtype)

    def _empty_result(self, x: Tensor, selection: Any) -> Tensor:
        return x.new_empty((*x.shape, self._weight_shape[1]), dtype=self._weight_dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_lent": ()}
