"""Runs the linear layers and convolutions of a PyTorch model on Kiln, for inference on the CPU."""

import ctypes
import dataclasses
from pathlib import Path

import torch
from torch.utils.dlpack import to_dlpack

from . import _kiln
from ._torch_layers import Conv2d, Layer, Linear, context_for

__all__ = ["Conv2d", "Linear", "Report", "convert"]

_FLOATS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
_WIDER = {"q4_0": "q8_0", "nbits4": "nbits8"}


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

    `weights` is a type that kiln.pack takes. Convolutions are always f32, and a layer whose K is
    not whole blocks keeps its own float type. Each original weight is freed once it is packed,
    unless something else holds it, as an embedding holds a tied output head's. The layers run on
    PyTorch's threads. If a layer fails, those before it stay converted and the model still works.

    `head` is the type for an output head that is tied to an embedding. By default it is `weights`,
    but with 8 bits in place of 4: GPT-2, for one, writes nonsense with a 4-bit head.
    """
    # Refuses a wrong type before anything has changed. K = 256 is whole blocks of any type.
    weights = _pack(torch.zeros(256, 1), weights).type
    head = _pack(torch.zeros(256, 1), head or _WIDER.get(weights, weights)).type
    tables = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    checkpoints = _mappings_of(model)
    report = Report()
    packed: dict[tuple[int, bool], _kiln.PackedWeights] = {}
    for name, module in model.named_modules():
        if isinstance(module, Layer) or not _has_matrices(module):
            continue
        if reason := _reason_to_leave(module):
            report.left_alone[name] = reason
            continue
        if isinstance(module, torch.nn.Conv2d):
            report.packed_bytes += _convert_conv(module).packed.nbytes
            report.converted[name] = "f32"
            continue
        stored_kxn = _is_conv1d(module)
        # Tied layers stay tied. An id is not reused here: every weight predates this loop.
        key = (id(module.weight), stored_kxn)
        if key not in packed:
            kind = head if id(module.weight) in tables else weights
            packed[key] = _pack_linear(name, module.weight if stored_kxn else module.weight.T, kind)
            report.packed_bytes += packed[key].nbytes
        _become(module, Linear, packed=packed[key], stored_kxn=stored_kxn)
        report.converted[name] = packed[key].type
    if report.converted:
        _copy_out_of(checkpoints, model)
    report.unpacked_bytes = sum(parameter.nbytes for parameter in model.parameters())
    # glibc keeps freed memory that lies below anything still in use, until it is told not to.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    return report


def _plain_tensors(model: torch.nn.Module) -> list[torch.Tensor]:
    return [
        tensor
        for tensor in (*model.parameters(), *model.buffers())
        if type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.layout == torch.strided
    ]


def _mappings_of(model: torch.nn.Module) -> list[range]:
    """The addresses of the private file mappings that the model's tensors lie in."""
    maps = Path("/proc/self/maps")
    addresses = [tensor.data_ptr() for tensor in _plain_tensors(model)]
    files = [
        range(*(int(end, 16) for end in fields[0].split(b"-")))
        for fields in map(bytes.split, maps.read_bytes().splitlines() if maps.exists() else [])
        if fields[1].endswith(b"p") and fields[4] != b"0"
    ]
    return [file for file in files if any(address in file for address in addresses)]


def _copy_out_of(mappings: list[range], model: torch.nn.Module) -> None:
    """One bias in a mapped checkpoint would keep it mapped, and every weight in it resident."""
    copies: dict[tuple[object, ...], torch.Tensor] = {}  # So that equal views stay one.
    for tensor in _plain_tensors(model):
        if any(tensor.data_ptr() in mapping for mapping in mappings):
            view = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            with torch.inference_mode(tensor.is_inference()):
                if view not in copies:
                    copies[view] = tensor.detach().clone()
                tensor.data = copies[view]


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
    if not module.weight.is_cpu or module.weight.dtype not in _FLOATS or module.weight.is_sparse:
        return f"its weight is {module.weight.dtype} on {module.weight.device}"
    return None


def _pack(w: torch.Tensor, weights: str) -> _kiln.PackedWeights:
    return _kiln.pack(context_for(torch.get_num_threads()), to_dlpack(w), weights, 32)


def _pack_linear(name: str, w: torch.Tensor, weights: str) -> _kiln.PackedWeights:
    try:
        _pack(w[:, :0], weights)  # No columns, so only K can be at fault.
    except ValueError:
        weights = _FLOATS[w.dtype]
    try:
        return _pack(w, weights)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _convert_conv(module: torch.nn.Module) -> Conv2d:
    weight = module.weight
    # Planned on a twin, so that a failure leaves the module as it was.
    twin = Conv2d.__new__(Conv2d)
    twin.__dict__.update(vars(module))
    twin.plan(weight)
    channels_last = weight.stride(1) == 1 and not weight.is_contiguous()
    _become(
        module,
        Conv2d,
        packed=twin.packed,
        _threads=twin._threads,
        weight_is_channels_last=channels_last,
    )
    return twin


def _become(module: torch.nn.Module, kind: type[Layer], **attributes: object) -> None:
    # The object stays the same, so its hooks and every reference to it go on working.
    weight = module._parameters.pop("weight")
    vars(module).update(attributes, weight_shape=weight.shape, weight_dtype=weight.dtype)
    module.__class__ = kind
