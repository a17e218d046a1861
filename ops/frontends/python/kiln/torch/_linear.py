"""Layers whose weight is one packed matrix."""

import weakref
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .. import _kiln
from ._layer import LAYERS, Layer
from ._native import FLOATS, is_dynamo_compiling, is_plain_call, pack_matrix

PANEL_COLUMNS = 16

# By the address of their memory, so that tied layers export one constant.
_constants: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def constant_format(serial: int, cast: torch.dtype | None) -> tuple[int, ...]:
    with _disable_current_modes():
        return tuple(_kiln.format_of(LAYERS[serial]._weight_as(cast)))


vars(constant_format)["_dynamo_marked_constant"] = True


class Matrix(Layer):
    _SETTINGS = ("_stored_kxn", "_asked_type")
    _kiln_attributes: ClassVar[tuple[str, ...]] = (*Layer._kiln_attributes, *_SETTINGS, "packed")

    packed: _kiln.PackedWeights
    _stored_kxn: bool
    _asked_type: str | None = None  # What convert made it, once `packed` may have another type.

    @staticmethod
    def _as_kxn(weight: Tensor, stored_kxn: bool) -> Tensor:
        return weight if stored_kxn else weight.T

    def _pack(self, weight: Tensor) -> _kiln.PackedWeights:
        kind = self._asked_type or self.packed.type
        if not self._is_quantised() and weight.dtype is not torch.float32:
            kind = FLOATS[weight.dtype]  # Which loses nothing, and is no larger.
        return pack_matrix(self._as_kxn(weight, self._stored_kxn), kind)

    def _packed_weight(self) -> _kiln.PackedWeights:
        return self.packed

    def _set_packed_weight(self, packed: _kiln.PackedWeights) -> None:
        asked = self._asked_type or vars(self).get("packed", packed).type
        self.__dict__.update(_asked_type=asked, packed=packed)

    def _packing(self) -> object:
        return self._stored_kxn, self._asked_type or self.packed.type

    def _is_quantised(self) -> bool:
        return self.packed.type not in FLOATS.values()

    def _stored_values(self) -> Tensor:
        w = torch.from_numpy(self.packed.unpack())
        return w if self._stored_kxn else w.T

    def _as_constant(self, packed: _kiln.PackedWeights) -> Tensor:
        panels = _kiln.panels_of(packed)
        address = panels.ctypes.data
        if (constant := _constants.get(address)) is None:
            constant = _constants[address] = torch.from_numpy(panels)
        return constant

    def extra_repr(self) -> str:
        return repr(self.packed)


def linear(x: Tensor, packed: _kiln.PackedWeights, bias: Tensor | None, columns: Any) -> Tensor:
    if columns is not None:
        packed = _kiln.columns_of(packed, *columns)
    return _kiln.torch_linear(x, packed, bias, None)


class Linear(Matrix, role="linear"):
    """What a torch.nn.Linear or a transformers Conv1D becomes. `packed` holds its weights, KxN."""

    __module__ = "kiln.torch"  # Saved models name the class, so they must not name this module.
    _kiln_replaces = torch.nn.Linear  # It can't derive from this, which a Conv1D is not.
    __repr__ = torch.nn.Module.__repr__  # Conv1D's would hide the packed weight.

    def forward(self, input: Tensor) -> Tensor:
        if is_dynamo_compiling() or not is_plain_call(input):
            return self._call(input, self.bias)
        return self._run_plain(input, None)

    def _run_plain(self, x: Tensor, activation: str | None) -> Tensor:
        own = self.__dict__  # Looking up a Module's attributes is slow.
        if own.get("_original") is not None:
            self._follow_original()
        try:
            bias = own["_parameters"]["bias"]
        except KeyError:  # Pruning makes it a plain attribute.
            bias = self.bias
        if own["_weight_dtype"] is torch.float64:
            return self._call(x, bias)
        return _kiln.torch_linear(x, own["packed"], bias, activation)

    def _call_columns(self, x: Tensor, bias: Tensor | None, begin: int, end: int) -> Tensor:
        """Computes only some of the outputs. `bias` is for all of them."""
        first = begin - begin % PANEL_COLUMNS
        last = min(end + -end % PANEL_COLUMNS, self._outputs())
        y = self._call(x, None if bias is None else bias[first:last], [first, last])
        return y[..., begin - first : end - first]

    def _outputs(self) -> int:
        return int(self._weight_shape[1 if self._stored_kxn else 0])

    def _run(self, x: Tensor, packed: Any, bias: Tensor | None, selection: Any) -> Tensor:
        if x.is_nested:
            parts = [linear(part, packed, bias, selection) for part in x.unbind()]
            return torch.nested.as_nested_tensor(parts, layout=x.layout)
        return linear(x, packed, bias, selection)

    def _run_stock(self, x: Tensor, weight: Tensor, bias: Tensor | None, selection: Any) -> Tensor:
        rows = weight.T if self._stored_kxn else weight
        return torch.nn.functional.linear(x, rows[slice(*selection or [None])], bias)

    def _run_operator(
        self, x: Tensor, constant: Tensor, bias: Tensor | None, selection: Any, cast: Any
    ) -> Tensor:
        format = constant_format(self._serial, cast)
        return torch.ops.kiln.linear(x, constant, format, bias, selection)

    def _empty_result(self, x: Tensor, selection: Any) -> Tensor:
        outputs = self._outputs() if selection is None else selection[1] - selection[0]
        return x.new_empty((*x.shape[:-1], outputs))
