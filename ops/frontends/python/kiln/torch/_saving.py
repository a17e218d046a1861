"""Writes a whole model to one packed-weight file.

Packed matrices are the file's weights, and every other tensor is an attachment. One more, the
manifest, says in JSON what each module is and which of these it has. docs/frontends/pytorch.md
gives its fields.
"""

import io
import json
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import _arguments, _kiln
from . import _architecture, _transformers
from ._classes import Role
from ._conv import Convolution
from ._holder import Holder

MANIFEST = "kiln.torch"
MANIFEST_VERSION = 1


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class _Writer:
    def __init__(self) -> None:
        self.entries: dict[str, Any] = {}
        self.tensors: dict[str, Any] = {}
        # By their ids, what has been stored. Holding each keeps its id from being reused.
        self._stored: dict[int, tuple[str, object]] = {}
        self.originals: list[tuple[dict[str, Any], Tensor]] = []

    def name_of(self, value: object) -> str | None:
        return self._stored.get(id(value), (None,))[0]

    def _add(self, name: str, value: object, data: Any) -> str:
        name = name.encode(errors="backslashreplace").decode().replace("\0", "")[-1000:]
        while name in self.entries or name == MANIFEST:
            name += "'"
        self.entries[name], self._stored[id(value)] = data, (name, value)
        return name

    def tensor(self, name: str, tensor: Tensor) -> str:
        if known := self.name_of(tensor):
            return known
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            raise ValueError(
                f"{name} is a {type(tensor).__name__}, {tensor.layout}, and not dense."
            )
        if tensor.is_meta or tensor.is_quantized:
            raise ValueError(
                f"{name} is {tensor.dtype} on {tensor.device}, which has no values to save."
            )
        values = tensor.detach().cpu().resolve_conj().resolve_neg()
        # Its axes keep their order in memory, on which PyTorch's choice of kernels depends.
        order = sorted(range(values.dim()), key=lambda axis: -values.stride(axis))
        flat = values.permute(order).contiguous().view(-1)
        name = self._add(name, tensor, flat.as_strided(flat.shape, (1,)).view(torch.uint8))
        self.tensors[name] = {
            "dtype": _type_name(values.dtype),
            "shape": [*values.shape],
            "order": order,
            "is_parameter": isinstance(tensor, nn.Parameter),
            "requires_grad": tensor.requires_grad and tensor.is_leaf,
        }
        return name

    def weight(self, name: str, layer: Any) -> dict[str, Any]:
        weight = layer._as_weight()
        if weight.dtype is torch.float64:
            raise ValueError(f"{name} is float64, which Kiln does not pack. Call model.float().")
        if isinstance(layer, Convolution):
            entry = self.tensor(name, layer._plain_filter())
        else:
            entry = self.name_of(weight.packed) or self._add(name, weight.packed, weight.packed)
        record = {
            "role": weight.role._kiln_role,
            "entry": entry,
            "dtype": _type_name(weight.dtype),
            "settings": weight.settings,
        }
        if layer._twins:
            first = layer._twins[0]
            record["twins"] = self._stored.setdefault(id(first), (name, first))[0]
        if layer._original is not None:
            self.originals.append((record, layer._original.tensor))
        return record

    def module(self, name: str, module: Any) -> dict[str, Any]:
        prefix = f"{name}." if name else ""
        record = {**_architecture.describe(module), "training": module.training}
        held = {
            "parameters": module._parameters,
            "buffers": module._buffers,
            "loose": _architecture.loose_tensors(module),
        }
        for field, tensors in held.items():
            if names := {
                k: self.tensor(prefix + k, t) for k, t in tensors.items() if t is not None
            }:
                record[field] = names
        if isinstance(module, Role):
            record |= {"role": module._kiln_role, "detail": module._kiln_detail}
        if isinstance(module, Holder):
            layers = module._packed_layers()
            record["weights"] = {key: self.weight(prefix + key, layers[key]) for key in layers}
            record["order"] = module._state_order()
        if replaced := _transformers.replaced_attention(module):
            record["attention"] = replaced
            del record["settings"][_architecture.ATTENTION_SETTING]  # Kiln's runs in its place.
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            state = io.BytesIO()
            torch.save(module.get_extra_state(), state)
            data = np.frombuffer(state.getvalue(), np.uint8)
            record["extra_state"] = self._add(prefix + "_extra_state", state, data)
        return record


def save(model: nn.Module, path: _arguments.Path) -> None:
    """Writes all of a model's tensors to one file, with converted layers' weights still packed.

    The file appears whole, or any earlier one stays as it was. It holds no code: `load` needs a
    model of the same architecture to fill.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(_arguments.complaint("model", model, "a torch.nn.Module"))
    encoded = _arguments.path("path", path)
    writer = _Writer()
    modules: dict[str, Any] = {}
    first_names: dict[nn.Module, str] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        first = first_names.setdefault(module, name)
        modules[name] = writer.module(name, module) if first == name else {"same_as": first}
    for record, original in writer.originals:
        if tied := writer.name_of(original):
            record["tied_to"] = tied
    manifest = {"version": MANIFEST_VERSION, "modules": modules, "tensors": writer.tensors}
    text = np.frombuffer(json.dumps(manifest, separators=(",", ":")).encode(), np.uint8)
    entries = {**writer.entries, MANIFEST: text}
    _kiln.save(encoded, {name.encode(): data for name, data in entries.items()})
