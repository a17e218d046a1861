"""Replaces a model's matrices with packed ones, and lets go of the originals."""

import collections
import contextlib
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _kiln
from . import _memory
from ._classes import assume
from ._conv import Convolution
from ._experts import _Stack
from ._layer import Layer
from ._native import FLOATS, pack_matrix
from ._originals import Original
from ._report import Report
from ._selection import Choice
from ._weight import Weight


def install(
    module: Any, role: Any, weights: dict[str, Weight], order: Sequence[str]
) -> list[Layer]:
    """Converts a stock module. Returns the layer that holds each of the weights."""
    if issubclass(role, Layer):
        role._take_over(module, weights["weight"])
        return [module]
    parts = {}
    for name, weight in weights.items():
        parts[name] = object.__new__(weight.role._kiln_replaces)
        nn.Module.__init__(parts[name])
        weight.role._take_over(parts[name], weight)
        module._parameters.pop(name, None)
    vars(module).update(_kiln_parts=parts, _kiln_order=tuple(order))
    assume(module, role)
    return list(parts.values())


def _pack_matrix(name: str, w: Tensor, kind: str) -> _kiln.PackedWeights:
    try:
        pack_matrix(w[:, :0], kind)  # No columns, so only K can be at fault.
    except ValueError:
        kind = FLOATS[w.dtype]
    try:
        return pack_matrix(w, kind)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


class Packer:
    """Knows weights by their ids, none of which is reused: every weight predates it."""

    def __init__(self, model: nn.Module, weights: str, head: str, fast_math: bool) -> None:
        self._model, self._fast_math = model, fast_math
        self._types = collections.defaultdict(
            lambda: weights, dict.fromkeys(_head_weights(model), head)
        )
        self._originals: dict[int, Original] = {}
        self._packed: dict[object, _kiln.PackedWeights] = {}
        self._twins: dict[int, list[Layer]] = collections.defaultdict(list)

    def convert(self, choices: dict[str, tuple[nn.Module, Choice]], report: Report) -> None:
        checkpoints = _memory.mappings_of(self._model)
        places = {(module, name) for module, choice in choices.values() for name in choice.matrices}
        shared = _shared_tensors(self._model, places)
        try:
            for name, (module, choice) in choices.items():
                self._convert_module(name, module, choice, shared, report)
            if choices:
                held = (original.tensor for original in self._originals.values())
                _memory.copy_out_of(checkpoints, [*_memory.tensors_of(self._model), *held])
        finally:
            for original in self._originals.values():
                if _memory.lies_in(checkpoints, original.tensor):
                    original.note_file_mapping()
            for weight_id, group in self._twins.items():
                for layer in group:
                    layer._twins = group if len(group) > 1 else ()
                group[0]._hold_original(self._originals.get(weight_id))

    def _convert_module(
        self, name: str, module: Any, choice: Choice, shared: set[int], report: Report
    ) -> None:
        ids = [id(module._parameters[key]) for key in choice.matrices]
        weights = {key: self._weight(name, module, choice, key, report) for key in choice.matrices}
        for key, weight_id in zip(choice.matrices, ids, strict=True):
            self._originals[weight_id] = Original.of(module._parameters[key])
            self._originals[weight_id].is_tied |= weight_id in shared
        layers = install(module, choice.role, weights, list(module._parameters))
        for weight_id, layer in zip(ids, layers, strict=True):
            self._twins[weight_id].append(layer)
        for weight_id in set(ids):
            if not self._originals[weight_id].is_reachable():
                del self._originals[weight_id]
        types = {getattr(weight.packed, "type", "f32") for weight in weights.values()}
        if isinstance(module, nn.Embedding):
            report.also_taken[name] = "tied embedding"
        else:
            report.converted[name] = " and ".join(sorted(types))

    def _weight(self, name: str, module: Any, choice: Choice, key: str, report: Report) -> Weight:
        role, tensor, stored_kxn = choice.holder_role, module._parameters[key], choice.matrices[key]
        if issubclass(role, Convolution):
            weight: Weight = role._weight_for(module, self._fast_math)
            report.packed_bytes += weight.packed.nbytes()
            return weight
        packing = (id(tensor), stored_kxn, role is _Stack)  # Tied layers stay tied.
        if packing not in self._packed:
            with torch.no_grad():
                matrix = role._as_kxn(tensor, stored_kxn)
            self._packed[packing] = _pack_matrix(name, matrix, self._types[id(tensor)])
            report.packed_bytes += self._packed[packing].nbytes
        settings = {"_stored_kxn": stored_kxn}
        return Weight(role, self._packed[packing], tensor.shape, tensor.dtype, settings)


def _head_weights(model: torch.nn.Module) -> set[int]:
    """The ids of the weights of output heads, and of the tables that may serve as heads."""
    modules = []
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            modules.append(module)
        if callable(get_head := getattr(module, "get_output_embeddings", None)):
            with contextlib.suppress(NotImplementedError, AttributeError):
                if isinstance(declared := get_head(), torch.nn.Module):
                    modules += declared.modules()
    ids = {id(module._parameters.get("weight")) for module in modules}
    named = model.named_parameters(remove_duplicate=False)
    ids |= {id(parameter) for name, parameter in named if _names_head(name)}
    for group in _memory.overlapping(_memory.tensors_of(model)):
        if not ids.isdisjoint(map(id, group)):
            ids.update(map(id, group))
    return ids


def _names_head(name: str) -> bool:
    return _kiln.is_output_head(name) or _kiln.is_token_table(name)


def _shared_tensors(
    model: torch.nn.Module, packed: Collection[tuple[torch.nn.Module, str]]
) -> set[int]:
    """The ids of the tensors whose memory the model will still use once these have been packed."""
    shared = {
        id(tensor)
        for module in model.modules()
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if (module, name) not in packed
    }
    for group in _memory.overlapping(_memory.tensors_of(model)):
        if len(group) > 1:
            shared.update(map(id, group))
    return shared
