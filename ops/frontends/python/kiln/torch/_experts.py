"""Mixtures of experts whose matrices are stacked in one parameter, as transformers holds them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import _kiln
from ._holder import Composite
from ._linear import PANEL_COLUMNS, Matrix, constant_format


def run_experts(x: Tensor, packed: _kiln.PackedWeights, count: int, ids: Tensor) -> Tensor:
    # An id past 2^31 must not wrap to an expert's.
    return _kiln.torch_experts(x.contiguous(), packed, count, ids.clamp(-2, count).to(torch.int32))


class _Stack(Matrix, role="stack"):
    """A weight [experts, N, K] or [experts, K, N]. `packed` has the experts side by side, each
    padded to whole panels. A call takes a row for each token, or for each of its experts."""

    __module__ = "kiln.torch"
    _kiln_replaces = torch.nn.Module

    @staticmethod
    def _as_kxn(weight: Tensor, stored_kxn: bool) -> Tensor:
        rows = weight.detach().mT if stored_kxn else weight.detach()
        if padding := -rows.shape[1] % PANEL_COLUMNS:
            rows = functional.pad(rows, (0, 0, 0, padding))
        return rows.flatten(0, 1).T

    def _outputs(self) -> int:
        return int(self._weight_shape[2 if self._stored_kxn else 1])

    def _packing(self) -> object:
        return "stack", super()._packing()

    def _stored_values(self) -> Tensor:
        rows = torch.from_numpy(self.packed.unpack()).T.unflatten(0, (self._weight_shape[0], -1))
        rows = rows[:, : self._outputs()]
        return rows.mT if self._stored_kxn else rows

    def _multiply(self, x: Tensor, ids: Tensor, biases: Tensor | None) -> Tensor:
        """[tokens, slots, N], for ids [tokens, slots]."""
        y = self._call(x, None, ids)[..., : self._outputs()]
        return y if biases is None else y + biases[ids].to(y.dtype)

    def _run(self, x: Tensor, packed: Any, bias: Tensor | None, selection: Any) -> Tensor:
        return run_experts(x, packed, self._weight_shape[0], selection)

    def _run_stock(self, x: Tensor, weight: Tensor, bias: Tensor | None, selection: Any) -> Tensor:
        y = self._empty_result(x, selection).zero_()
        rows = x.unflatten(0, (len(selection), -1)).expand(*selection.shape, -1)
        for expert, matrix in enumerate(weight if self._stored_kxn else weight.mT):
            is_routed = selection == expert
            y[..., : self._outputs()][is_routed] = rows[is_routed] @ matrix
        return y

    def _run_operator(
        self, x: Tensor, constant: Tensor, bias: Tensor | None, selection: Any, cast: Any
    ) -> Tensor:
        format = constant_format(self._serial, cast)
        return torch.ops.kiln.experts(x, constant, format, self._weight_shape[0], selection)

    def _empty_result(self, x: Tensor, selection: Any) -> Tensor:
        outputs = self._outputs()
        return x.new_empty((*selection.shape, outputs + -outputs % PANEL_COLUMNS))


class Experts(Composite, role="experts"):
    """For a class that has transformers' decorator use_experts_implementation."""

    @staticmethod
    def _matrices_of(module: Any) -> dict[str, bool] | None:
        """The names of the stacks, and whether each is KxN. None for a module of another kind."""
        code = getattr(type(module).forward, "__code__", None)
        if "experts_interface" not in getattr(code, "co_freevars", ()):
            return None
        if getattr(module, "_is_expert_parallel", False):
            return None
        up = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
        return dict.fromkeys((up, "down_proj"), bool(module.is_transposed))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        (up_name, up), (_, down) = self._kiln_parts.items()
        biases = self._parameters
        rows = up._multiply(hidden_states, top_k_index, biases.get(f"{up_name}_bias")).flatten(0, 1)
        rows = self.act_fn(rows) if up_name == "up_proj" else self._apply_gate(rows)
        y = down._multiply(rows, top_k_index, biases.get("down_proj_bias"))
        if getattr(self, "has_post_expert_norm", False):
            y = self._apply_post_expert_norm(y.flatten(0, 1), top_k_index.flatten()).view_as(y)
        return (y * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


class DenseExperts(Composite, role="dense_experts"):
    """Llama 4's, where every expert has an equal stretch of the rows."""

    @staticmethod
    def _matrices_of(module: Any) -> dict[str, bool] | None:
        kind = type(module)
        if kind.__name__ != "Llama4TextExperts" or not kind.__module__.startswith("transformers."):
            return None
        return {"gate_up_proj": True, "down_proj": True}

    def forward(self, hidden_states: Tensor) -> Tensor:
        up, down = self._kiln_parts.values()
        count = up._weight_shape[0]
        rows = hidden_states.reshape(-1, self.hidden_size)
        ids = torch.arange(count, device=rows.device).repeat_interleave(len(rows) // count)[:, None]
        gate, value = up._multiply(rows, ids, None)[:, 0].chunk(2, dim=-1)
        return down._multiply(value * self.act_fn(gate), ids, None)[:, 0]
