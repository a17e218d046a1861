"""Runs the linear layers and convolutions of a PyTorch model on Kiln, for inference on the CPU."""

import collections
import contextlib
import dataclasses

import torch

from . import _kiln, _torch_memory
from ._arguments import complaint, weight_type
from ._torch_layers import FLOATS, Conv2d, Layer, Linear, pack_matrix
from ._torch_originals import Original

__all__ = ["Conv2d", "Linear", "Report", "convert"]


@dataclasses.dataclass
class Report:
    """What convert did. The keys are names of modules."""

    converted: dict[str, str] = dataclasses.field(default_factory=dict)  # To which weight type.
    left_alone: dict[str, str] = dataclasses.field(default_factory=dict)  # And why.
    packed_bytes: int = 0
    unpacked_bytes: int = 0  # The parameters that remain, such as embeddings, norms and biases.

    def __str__(self) -> str:
        types = list(self.converted.values())
        counts = ", ".join(f"{types.count(name)} to {name}" for name in sorted(set(types)))
        return "\n".join(
            [
                f"Converted layers: {counts or 'none'}. "
                f"{self.packed_bytes / 2**20:.1f} MiB are packed, "
                f"and {self.unpacked_bytes / 2**20:.1f} MiB of other parameters remain.",
                *(
                    f"Left {name or 'the model'} alone: {why}."
                    for name, why in self.left_alone.items()
                ),
            ]
        )


def convert(model: torch.nn.Module, weights: str = "f32", *, head: str | None = None) -> Report:
    """Turns each Linear, transformers Conv1D and Conv2d of `model` into Kiln's, in place.

    `weights` is a type that kiln.pack takes for floats. Convolutions are always f32, and a layer
    whose K is not whole blocks keeps its own float type. Each original weight is freed once it is
    packed, unless something else holds it, as an embedding holds a tied output head's. Then writes
    to it still reach the layer. The layers run on PyTorch's threads. If a layer fails, those before
    it stay converted and the model still works. No other thread may use the model meanwhile.

    `head` is the type for output heads, tied to an embedding or not. By default it is `weights` if
    that has 8 bits or more, and otherwise an 8-bit type: GPT-2, for one, suffers even from 6 bits.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(complaint("model", model, "a torch.nn.Module"))
    weights = _type_for_floats("weights", weights)
    head = _kiln.head_type_for(weights) if head is None else _type_for_floats("head", head)
    checkpoints = _torch_memory.mappings_of(model)
    report = Report()
    layers: dict[str, torch.nn.Module] = {}
    for name, module in model.named_modules():
        if isinstance(module, Layer) or not _has_matrices(module):
            continue
        if reason := _reason_to_leave(module):
            report.left_alone[name] = reason
        else:
            layers[name] = module
    heads = _head_weights(model)
    tied = _tied_weights(model, layers)
    originals: dict[int, Original] = {}
    # An id is not reused here: every weight predates this loop.
    packed: dict[tuple[int, bool], _kiln.PackedWeights] = {}
    twins: dict[int, list[Layer]] = collections.defaultdict(list)
    try:
        for name, module in layers.items():
            weight_id = id(module.weight)
            originals[weight_id] = Original.of(module.weight)
            originals[weight_id].is_tied |= weight_id in tied
            if isinstance(module, torch.nn.Conv2d):
                report.packed_bytes += Conv2d._take_over(module)
                report.converted[name] = "f32"
            else:
                stored_kxn = _is_conv1d(module)
                key = (weight_id, stored_kxn)  # Tied layers stay tied.
                if key not in packed:
                    kind = head if weight_id in heads else weights
                    packed[key] = _pack_linear(name, module.weight, stored_kxn, kind)
                    report.packed_bytes += packed[key].nbytes
                Linear._take_over(module, packed[key], stored_kxn)
                report.converted[name] = packed[key].type
            twins[weight_id].append(module)
            if not originals[weight_id].is_reachable():
                del originals[weight_id]
        if report.converted:
            held = (original.tensor for original in originals.values())
            _torch_memory.copy_out_of(checkpoints, [*_torch_memory.tensors_of(model), *held])
    finally:
        for original in originals.values():
            if _torch_memory.lies_in(checkpoints, original.tensor):
                original.note_file_mapping()
        for weight_id, group in twins.items():
            for layer in group:
                layer._twins = group if len(group) > 1 else ()
                layer._hold_original(originals.get(weight_id))
    report.unpacked_bytes = sum(parameter.nbytes for parameter in model.parameters())
    _torch_memory.trim_heap()
    return report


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
    for group in _torch_memory.overlapping(_torch_memory.tensors_of(model)):
        if not ids.isdisjoint(map(id, group)):
            ids.update(map(id, group))
    return ids


def _names_head(name: str) -> bool:
    return _kiln.is_output_head(name) or _kiln.is_token_table(name)


def _tied_weights(model: torch.nn.Module, layers: dict[str, torch.nn.Module]) -> set[int]:
    """The ids of the weights of `layers` whose memory another tensor or module has too."""
    converted = set(layers.values())
    shared = {
        id(tensor)
        for module in model.modules()
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if name != "weight" or module not in converted
    }
    for group in _torch_memory.overlapping(_torch_memory.tensors_of(model)):
        if len(group) > 1:
            shared.update(map(id, group))
    return shared & {id(layer.weight) for layer in converted}


def _type_for_floats(name: str, value: str) -> str:
    if (kind := weight_type(name, value)) == "int8":
        raise ValueError(complaint(name, value, 'a type that holds floats, such as "q8_0"'))
    return kind


def _is_conv1d(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def _has_matrices(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear | torch.nn.Conv2d) or any(
        parameter.dim() > 1 for parameter in module.parameters(recurse=False)
    )


def _reason_to_leave(module: torch.nn.Module) -> str | None:
    kind = type(module).__name__
    if type(module) not in (torch.nn.Linear, torch.nn.Conv2d) and not _is_conv1d(module):
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
            return f"{kind} is a subclass, which may compute something else"
        return f"Kiln has no {kind}"
    if "forward" in vars(module):
        return "its forward was replaced"
    if any(
        type(p) is not torch.nn.Parameter for p in (module.weight, module.bias) if p is not None
    ):
        return "its weight or bias is not a plain parameter"
    if not module.weight.is_cpu or module.weight.dtype not in FLOATS or module.weight.is_sparse:
        return f"its weight is {module.weight.dtype} on {module.weight.device}"
    return None


def _pack_linear(
    name: str, weight: torch.Tensor, stored_kxn: bool, kind: str
) -> _kiln.PackedWeights:
    w = weight if stored_kxn else weight.T
    try:
        pack_matrix(w[:, :0], kind)  # No columns, so only K can be at fault.
    except ValueError:
        kind = FLOATS[w.dtype]
    try:
        return pack_matrix(w, kind)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
