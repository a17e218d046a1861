"""Gives the system back the memory of weights that have been packed."""

import collections
import ctypes
import mmap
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


def addresses_of(tensor: torch.Tensor) -> range:
    """The bytes that it spans. Unlike data_ptr(), asking does not count as a write."""
    size = tensor.element_size()
    start = torch._C._data_address(tensor) + tensor.storage_offset() * size
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start, start + (last + 1) * size if tensor.numel() else start)


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors use it. A NumPy array that shares its memory holds one."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def overlapping(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Groups those that span the same bytes. Unrelated tensors may lie in one storage."""
    groups: list[list[torch.Tensor]] = []
    end = 0
    for tensor in sorted((t for t in tensors if t.numel()), key=lambda t: addresses_of(t).start):
        span = addresses_of(tensor)
        if span.start >= end:
            groups.append([])
        groups[-1].append(tensor)
        end = max(end, span.stop)
    return groups


def mappings_of(model: torch.nn.Module) -> list[range]:
    """The addresses of the private file mappings that the model's tensors lie in."""
    maps = Path("/proc/self/maps")
    addresses = [addresses_of(tensor).start for tensor in tensors_of(model)]
    files = [
        range(*(int(end, 16) for end in fields[0].split(b"-")))
        for fields in map(bytes.split, maps.read_bytes().splitlines() if maps.exists() else [])
        if fields[1].endswith(b"p") and fields[4] != b"0"
    ]
    return [file for file in files if any(address in file for address in addresses)]


def lies_in(mappings: list[range], tensor: torch.Tensor) -> bool:
    start = addresses_of(tensor).start
    return any(start in mapping for mapping in mappings)


def copy_out_of(mappings: list[range], tensors: Iterable[torch.Tensor]) -> None:
    """One bias in a mapped checkpoint would keep it mapped, and every weight in it resident.

    Memory that other tensors or arrays use too stays, so that writes through them still arrive.
    """
    by_storage = collections.defaultdict(list)
    for tensor in {id(t): t for t in tensors if lies_in(mappings, t)}.values():
        by_storage[tensor.untyped_storage()].append(tensor)
    copies: dict[tuple[object, ...], torch.Tensor] = {}  # So that equal views stay one.
    for storage, own in by_storage.items():
        if tensors_on(storage) > len(own):
            continue
        for tensor in own:
            view = (addresses_of(tensor), tensor.dtype, tensor.shape, tensor.stride())
            with torch.inference_mode(tensor.is_inference()):
                if view not in copies:
                    copies[view] = tensor.detach().clone()
                tensor.data = copies[view]


def drop_pages(span: range) -> None:
    """For unwritten bytes of a mapped file, which are read from it again if they are needed."""
    start = span.start + -span.start % mmap.PAGESIZE
    size = max(0, span.stop - start) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """glibc keeps freed memory that lies below anything still in use, until it is told not to."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
