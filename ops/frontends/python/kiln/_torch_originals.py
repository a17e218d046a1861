"""Notices writes to the original of a packed weight, for as long as anything else can reach it.

A checksum settles whether the values changed. It reads them all, so two cheaper signs come first.
A tensor's version is not one of them: it misses writes through `.data` and NumPy.

PyTorch clears a storage's copy-on-write mark whenever it hands out the memory for writing. With no
clone left alive that copies nothing, so the mark serves as a dirty bit, unless an array that was
handed the memory earlier is still alive. Memory that PyTorch did not allocate takes no mark. But
in a private mapping of a file, Linux tells whether any page has been written.
"""

import contextlib
import mmap
import os
import sys
import weakref

import numpy as np
import torch

from . import _kiln
from ._torch_memory import addresses_of, drop_pages, tensors_on


class _Storage:
    """What the originals that lie in one storage know of it."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.originals: weakref.WeakSet[Original] = weakref.WeakSet()
        self.epoch = 0  # Counts the times that it may have been written.
        self.is_marked = False
        self.is_lent = not storage.resizable()  # Which numpy() makes it.

    @staticmethod
    def of(tensor: torch.Tensor) -> "_Storage":
        storage = tensor.untyped_storage()
        notes = vars(storage)
        if "_kiln" not in notes:
            notes["_kiln"] = _Storage(storage)
        known: _Storage = notes["_kiln"]
        return known

    def update(self, tensor: torch.Tensor) -> None:
        if self.is_marked and not self.is_lent and torch._C._is_cow_tensor(tensor):
            return
        self.epoch += 1
        has_aliases = (
            tensors_on(tensor.untyped_storage()) > len(self.originals) or tensor._use_count() > 1
        )
        self.is_lent = has_aliases and (self.is_lent or self.is_marked)
        self.is_marked = False
        with contextlib.suppress(RuntimeError):
            tensor.detach()._lazy_clone()
            self.is_marked = True


def _has_written_pages(span: range) -> bool:
    """Whether any page of a private file mapping has been copied. True if Linux won't tell."""
    first, end = span.start // mmap.PAGESIZE, -(-span.stop // mmap.PAGESIZE)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            entries = os.pread(file.fileno(), 8 * (end - first), 8 * first)
    except OSError:
        return True
    # From the top, the bits mean present, swapped out, and belonging to the file.
    states = np.frombuffer(entries, np.uint64) >> np.uint64(61)
    return len(states) < end - first or bool(((states != 0) & (states != 0b101)).any())


def _checksum(tensor: torch.Tensor) -> int:
    span, offset = addresses_of(tensor), tensor.storage_offset() * tensor.element_size()
    if not tensor.is_cpu or (span and offset + len(span) > tensor.untyped_storage().nbytes()):
        raise RuntimeError("The memory of a converted layer's original weight was freed or moved.")
    return _kiln.checksum(span.start, len(span))


class Original:
    """A weight as it was before conversion. Layers that had the same one share this."""

    def __init__(self, tensor: torch.nn.Parameter) -> None:
        self.tensor = tensor
        self.is_tied = False  # Whether another tensor or module of the model has its memory.
        self._storage = _Storage.of(tensor)
        self._storage.originals.add(self)
        self._mapped_at: range | None = None
        self._seen: object = None
        self._stamp: object = None

    @staticmethod
    def of(tensor: torch.nn.Parameter) -> "Original":
        return _originals.get(id(tensor)) or _originals.setdefault(id(tensor), Original(tensor))

    def note_file_mapping(self) -> None:
        """Says that it lies in a private mapping of a file. No other thread may be writing it."""
        self._mapped_at = addresses_of(self.tensor)
        self.stamp()
        if self._mapped_at is not None:  # Absent pages take no memory, and are quicker to check.
            drop_pages(self._mapped_at)

    def is_held_elsewhere(self) -> bool:
        """Whether the parameter itself is, as by an optimizer."""
        own_references = 2  # The attribute, and the argument.
        return sys.getrefcount(self.tensor) > own_references or self.tensor._use_count() > 1

    def is_reachable(self) -> bool:
        """Whether anything but converted layers has it, or a view of it."""
        if self.is_tied or self.is_held_elsewhere():
            return True
        return tensors_on(self.tensor.untyped_storage()) > len(self._storage.originals)

    def stamp(self) -> object:
        """Differs from an earlier stamp if the values do."""
        tensor = self.tensor
        storage = _Storage.of(tensor)
        if storage is not self._storage:  # It has been given other memory.
            self._storage.originals.discard(self)
            storage.originals.add(self)
            self._storage, self._mapped_at = storage, None
        form = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg())
        if self._mapped_at is not None and (
            self._mapped_at != addresses_of(tensor) or _has_written_pages(self._mapped_at)
        ):
            self._mapped_at = self._seen = None
        if self._mapped_at is None:
            storage.update(tensor)
        epoch = storage.epoch if self._mapped_at is None else None
        seen = (storage, epoch, tensor.storage_offset(), form)
        if seen != self._seen:
            self._stamp = (_checksum(tensor), form)
            self._seen = seen
        return self._stamp


_originals: weakref.WeakValueDictionary[int, Original] = weakref.WeakValueDictionary()
