"""Gives the system back the memory of weights that have been packed."""

import ctypes
from collections.abc import Iterable
from pathlib import Path

import torch


def tensors_of(model: torch.nn.Module) -> list[torch.Tensor]:
    return [
        tensor
        for tensor in (*model.parameters(), *model.buffers())
        if type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.layout == torch.strided
    ]


def overlapping(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Groups those that span the same bytes. Unrelated tensors may lie in one storage."""
    groups: list[list[torch.Tensor]] = []
    end = 0
    for tensor in sorted((t for t in tensors if t.numel()), key=torch.Tensor.data_ptr):
        if tensor.data_ptr() >= end:
            groups.append([])
        groups[-1].append(tensor)
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        end = max(end, tensor.data_ptr() + (last + 1) * tensor.element_size())
    return groups


def mappings_of(model: torch.nn.Module) -> list[range]:
    """The addresses of the private file mappings that the model's tensors lie in."""
    maps = Path("/proc/self/maps")
    addresses = [tensor.data_ptr() for tensor in tensors_of(model)]
    files = [
        range(*(int(end, 16) for end in fields[0].split(b"-")))
        for fields in map(bytes.split, maps.read_bytes().splitlines() if maps.exists() else [])
        if fields[1].endswith(b"p") and fields[4] != b"0"
    ]
    return [file for file in files if any(address in file for address in addresses)]


def copy_out_of(mappings: list[range], tensors: Iterable[torch.Tensor]) -> None:
    """One bias in a mapped checkpoint would keep it mapped, and every weight in it resident."""
    copies: dict[tuple[object, ...], torch.Tensor] = {}  # So that equal views stay one.
    for tensor in tensors:
        if any(tensor.data_ptr() in mapping for mapping in mappings):
            view = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            with torch.inference_mode(tensor.is_inference()):
                if view not in copies:
                    copies[view] = tensor.detach().clone()
                tensor.data = copies[view]


def trim_heap() -> None:
    """glibc keeps freed memory that lies below anything still in use, until it is told not to."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
