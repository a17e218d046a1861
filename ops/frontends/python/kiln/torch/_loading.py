"""Fills a model from a file that `save` wrote. Whatever can fail comes before the first change."""

import collections
import dataclasses
import io
import json
import os
from typing import Any

import torch
from torch import Tensor, nn

from .. import _arguments, _kiln
from . import _architecture, _transformers
from ._classes import ROLES, Role, assume, class_for, resign, stock_class
from ._conv import Convolution
from ._filter import Filter
from ._multihead import turn_off_fused_encoders
from ._originals import Original
from ._packing import install
from ._saving import MANIFEST, MANIFEST_VERSION
from ._weight import Weight


class _Refusal(ValueError):
    """Its message follows the file's name."""


@dataclasses.dataclass
class _Contents:
    """What one module is to get."""

    record: dict[str, Any]
    role: Any
    detail: Any
    weights: dict[str, Weight]
    tensors: dict[str, dict[str, Tensor]]
    extra_state: list[object]


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise _Refusal(f"has tensors of {name}, which this PyTorch lacks.")
    return dtype


def _role(name: str) -> Any:
    if name not in ROLES:
        raise _Refusal(f"needs a newer Kiln: it has a module of the kind {name!r}.")
    return ROLES[name]


class _Reader:
    def __init__(self, file: _kiln.File) -> None:
        self._file = file
        try:
            text = file.attachment(MANIFEST).tobytes()
        except FileNotFoundError:
            raise _Refusal("holds only matrices. kiln.torch.save writes a whole model.") from None
        self.manifest = json.loads(text)
        if self.manifest["version"] > MANIFEST_VERSION:
            raise _Refusal(f"needs a newer Kiln: its model has version {self.manifest['version']}.")
        self._read: dict[str, Any] = {}

    def tensor(self, name: str) -> Tensor:
        if name not in self._read:
            form = self.manifest["tensors"][name]
            dtype, shape, order = _dtype(form["dtype"]), form["shape"], form["order"]
            if len(data := self._file.attachment(name)):
                tensor = torch.frombuffer(data, dtype=dtype).view([shape[axis] for axis in order])
                if order != sorted(order):
                    tensor = tensor.permute([order.index(axis) for axis in range(len(order))])
            else:
                tensor = torch.empty(0, dtype=dtype, device="cpu").view(shape)
            if form["is_parameter"]:
                self._read[name] = nn.Parameter(tensor, form["requires_grad"])
            else:
                self._read[name] = tensor.detach().requires_grad_(form["requires_grad"])
        return self._read[name]

    def _weight(self, record: dict[str, Any], shape: list[int]) -> Weight:
        role, entry = _role(record["role"]), record["entry"]
        if issubclass(role, Convolution):
            packed: Any = Filter(self.tensor(entry))
        else:
            packed = self._read.get(entry) or self._read.setdefault(
                entry, self._file.weights(entry)
            )
        if "tied_to" in record:
            self.tensor(record["tied_to"])
        settings = {name: record["settings"][name] for name in role._SETTINGS}
        return Weight(role, packed, torch.Size(shape), _dtype(record["dtype"]), settings)

    def contents(self, record: dict[str, Any], module: nn.Module) -> _Contents:
        role = _role(record["role"]) if "role" in record else None
        detail = _tuples(record.get("detail"))
        if role is not None:
            class_for(stock_class(module), role, detail)
        weights = {
            name: self._weight(weight, record["shapes"][name])
            for name, weight in record.get("weights", {}).items()
        }
        tensors = {
            field: {name: self.tensor(entry) for name, entry in record.get(field, {}).items()}
            for field in ("parameters", "buffers", "loose")
        }
        extra_state = []
        if "extra_state" in record:
            stream = io.BytesIO(self._file.attachment(record["extra_state"]).tobytes())
            extra_state.append(torch.load(stream, "cpu", weights_only=True))
        return _Contents(record, role, detail, weights, tensors, extra_state)


def _check_fit(name: str, record: dict[str, Any], module: nn.Module) -> None:
    if difference := _architecture.difference(name, record, module):
        raise _Refusal(f"is for another architecture: {difference}.")
    unsaved = [
        (key, t) for key, t in module._buffers.items() if key not in record.get("buffers", ())
    ]
    loose = _architecture.loose_tensors(module)
    unsaved += [(key, t) for key, t in loose.items() if key not in record.get("loose", ())]
    for key, tensor in unsaved:
        if tensor is not None and tensor.is_meta:
            path = f"{name}.{key}".lstrip(".")
            raise _Refusal(
                f"is for another architecture: {path} is in the model, but not in the file."
            )


def _match(stored: dict[str, Any], model: nn.Module) -> dict[nn.Module, dict[str, Any]]:
    """Each module's record."""
    modules = dict(model.named_modules(remove_duplicate=False))
    records: dict[nn.Module, dict[str, Any]] = {}
    for name in {**stored, **modules}:
        if name not in modules or name not in stored:
            has, lacks = ("file", "model") if name in stored else ("model", "file")
            raise _Refusal(
                f"is for another architecture: {name} is in the {has}, but not in the {lacks}."
            )
        record = stored[stored[name].get("same_as", name)]
        if modules[name] not in records:
            _check_fit(name, record, modules[name])
        elif (first := records[modules[name]]) is not record and first != record:
            raise _Refusal(
                f"is for another architecture: {name} is shared here, but not in the file."
            )
        records[modules[name]] = record
    return records


def _fill(module: Any, contents: _Contents) -> list[Any]:
    """Returns the layers that hold its packed weights."""
    record, own = contents.record, vars(module)
    if isinstance(module, Role):
        resign(module)
    if loose := contents.tensors["loose"]:
        _architecture.replace_loose_tensors(module, loose.get)
    own.update((name, loose[name]) for name in loose if name in own and own[name] is None)
    module._parameters.update(contents.tensors["parameters"])
    buffers = contents.tensors["buffers"]
    module._buffers.update((name, buffers[name]) for name in buffers if name in module._buffers)
    own["training"] = record["training"]
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()
    if "attention" in record or _transformers.replaced_attention(module):
        _transformers.set_attention(module, on_kiln="attention" in record)
    layers = []
    if contents.weights:
        layers = install(module, contents.role, contents.weights, record["order"])
    elif contents.role is not None:
        assume(module, contents.role, contents.detail)
    for state in contents.extra_state:
        module.set_extra_state(state)
    return layers


def load(model: nn.Module, path: _arguments.Path, *, verify: bool = True) -> nn.Module:
    """Makes `model` the one that `save` wrote, converted as that was, and returns it.

    Build it under `torch.device("meta")`, and it never holds float copies of its weights. They are
    mapped from the file, which must not be changed in place meanwhile. `verify` reads them once, to
    check their checksums. A damaged file, or one for another architecture, raises ValueError and
    leaves the model as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(_arguments.complaint("model", model, "a torch.nn.Module"))
    file = _kiln.File(_arguments.path("path", path), _arguments.flag("verify", verify))
    # The tensors must not take on the caller's default device or inference mode.
    with torch._C.DisableTorchFunction(), torch.inference_mode(False), torch.no_grad():
        try:
            reader = _Reader(file)
            records = _match(reader.manifest["modules"], model)
            contents = {module: reader.contents(records[module], module) for module in records}
        except _Refusal as refusal:
            raise ValueError(f"{os.fsdecode(path)} {refusal}") from None
        except (LookupError, TypeError, RuntimeError, FileNotFoundError) as error:
            raise ValueError(f"{os.fsdecode(path)} is damaged: its manifest is wrong.") from error
        twins: dict[str, list[Any]] = collections.defaultdict(list)
        ties = []
        for module, each in contents.items():
            stored = each.record.get("weights", {}).values()
            for layer, weight in zip(_fill(module, each), stored, strict=True):
                if "twins" in weight:
                    layer._twins = twins[weight["twins"]]
                    layer._twins.append(layer)
                if "tied_to" in weight:
                    ties.append((layer, Original.of(reader.tensor(weight["tied_to"]))))
        for layer, original in ties:
            original.is_tied = True
            original.note_file_mapping()
            layer._hold_original(original)
        if any(each.weights for each in contents.values()):
            for module in contents:
                turn_off_fused_encoders(module)
    return model
