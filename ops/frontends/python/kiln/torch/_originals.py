"""Notices writes to the original of a packed weight, for as long as anything else can reach it.

A checksum settles whether the values changed. It reads them all, so two cheaper signs come first.
A tensor's version is not one of them: it misses writes through `.data` and NumPy.

PyTorch clears a storage's copy-on-write mark whenever it hands out the memory for writing. With no
clone left alive that copies nothing, so the mark serves as a dirty bit, unless an array that was
handed the memory earlier is still alive. Memory that PyTorch did not allocate takes no mark. But
in a private mapping of a file, Linux tells whether any page has been written, and none has
been unless the process has had a page fault.
"""

import contextlib
import mmap
import os
import resource
import sys
import weakref

import torch

from .. import _kiln
from ._memory import addresses_of, drop_pages, tensors_on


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


# From the top, the bits of a page's entry mean present, swapped out, and belonging to the file.
_TOP_BYTES_OF_CLEAN_PAGES = bytes(top for top in range(256) if top >> 5 in (0, 0b101))


def _has_written_pages(span: range) -> bool:
    """Whether any page of a private file mapping has been copied. True if Linux won't tell."""
    first, end = span.start // mmap.PAGESIZE, -(-span.stop // mmap.PAGESIZE)
    try:
        file = os.open("/proc/self/pagemap", os.O_RDONLY)
        try:
            tops = os.pread(file, 8 * (end - first), 8 * first)[7::8]
        finally:
            os.close(file)
    except OSError:
        return True
    return len(tops) < end - first or bool(tops.translate(None, _TOP_BYTES_OF_CLEAN_PAGES))


def _page_faults() -> tuple[int, int]:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt, usage.ru_majflt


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
        self._answer: tuple[object, bool] = (None, True)
        self._signs_of_answer: object = None
        self._faults_of_answer: object = None

    @staticmethod
    def of(tensor: torch.nn.Parameter) -> "Original":
        return _originals.get(id(tensor)) or _originals.setdefault(id(tensor), Original(tensor))

    def note_file_mapping(self) -> None:
        """Says that it lies in a private mapping of a file. No other thread may be writing it."""
        self._mapped_at = addresses_of(self.tensor)
        self._signs_of_answer = None
        self._take_stamp()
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

    def poll(self) -> tuple[object, bool]:
        """A stamp, which differs from an earlier one if the values do, and is_reachable().

        Every call of a layer asks, so the answer is kept for as long as nothing can have changed.
        """
        if self._signs_of_answer == self._signs():
            if self._mapped_at is None or (faults := _page_faults()) == self._faults_of_answer:
                return self._answer
            if not _has_written_pages(self._mapped_at):
                self._faults_of_answer = faults
                return self._answer
        self._signs_of_answer, self._faults_of_answer = None, _page_faults()
        # Asked first, so that a write just before the last reference goes is still seen.
        is_reachable = self.is_reachable()
        self._answer = (self._take_stamp(), is_reachable)
        is_watched = self._storage.is_marked and not self._storage.is_lent
        if is_reachable and (is_watched or self._mapped_at is not None) and self.is_reachable():
            self._signs_of_answer = self._signs()
        return self._answer

    def _signs(self) -> tuple[object, ...]:
        tensor = self.tensor
        storage = tensor.untyped_storage()
        return (
            storage.__dict__.get("_kiln"),
            self._storage.epoch,
            torch._C._data_address(tensor) if self._mapped_at else torch._C._is_cow_tensor(tensor),
            (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_neg()),
            (self.is_tied, sys.getrefcount(tensor), tensor._use_count()),
            torch._C._storage_Use_Count(storage._cdata),
        )

    def _take_stamp(self) -> object:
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


def _forget_page_faults() -> None:
    for original in _originals.values():
        original._faults_of_answer = None


# A child's count starts again from zero.
os.register_at_fork(after_in_child=_forget_page_faults)
