"""Knows for certain whether a parameter has changed since it was packed.

A tensor's version is not enough: a write through `.data` or NumPy does not raise it. So the storage
is marked copy-on-write, with nothing to share it. PyTorch clears that mark, at no cost, whenever
it gives out a pointer that could be written through. The contents are then compared by a digest.
"""

import ctypes
import hashlib
import itertools
import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

# Comparing costs time, and packing more. Past this, a tensor is read where it lies.
MOST_TROUBLE = 8
TROUBLE_OF_A_CHANGE = 4

_serials = itertools.count()
_lock = threading.Lock()
_markings = 0


class Contents:
    """Lives for as long as a storage is known to hold the same bytes."""

    def __init__(self, digest: bytes) -> None:
        self.digest = digest
        self.serial = next(_serials)


@dataclass
class _Watch:
    contents: Contents | None = None  # None once it cannot be vouched for.
    trouble: int = 0


_watches: weakref.WeakKeyDictionary[torch.UntypedStorage, _Watch] = weakref.WeakKeyDictionary()


def _is_private(x: torch.Tensor, storage: torch.UntypedStorage) -> bool:
    """Whether no array, file, process or other tensor can reach the memory unseen."""
    # The storage's own Python object counts as a user, and so would a DLPack capsule.
    alone = torch._C._storage_Use_Count(storage._cdata) == 2 and x._use_count() == 1
    return bool(alone and storage.resizable() and not storage.is_shared())


def _digest(storage: torch.UntypedStorage) -> bytes:
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return hashlib.sha256(memory).digest()


def mark(tensors: Iterable[torch.Tensor]) -> None:
    """For tensors that have only been read since contents_of() vouched for them."""
    global _markings
    for x in tensors:
        _markings += 1
        torch._lazy_clone(x.detach())


def glance(tensors: Sequence[torch.Tensor]) -> object:
    """Far quicker than contents_of(). Equal glances that are not None mean no change."""
    if not all(map(torch._C._is_cow_tensor, tensors)):
        return None
    return _markings, list(map(torch.Tensor.const_data_ptr, tensors))


def _inspect(x: torch.Tensor, storage: torch.UntypedStorage) -> Contents | None:
    is_new = storage not in _watches
    watch = _watches.setdefault(storage, _Watch())
    old, watch.contents = watch.contents, None
    if (old is None and not is_new) or not _is_private(x, storage):
        return None
    digest = _digest(storage)
    if old is not None:
        watch.trouble += 1 if old.digest == digest else TROUBLE_OF_A_CHANGE
    if watch.trouble >= MOST_TROUBLE:
        return None
    try:
        mark([x])
    except RuntimeError:
        return None  # Its allocator is not PyTorch's own.
    watch.contents = old if old and old.digest == digest else Contents(digest)
    return watch.contents


def contents_of(x: torch.Tensor) -> Contents | None:
    """The same object for as long as a CPU tensor is unchanged, or None if that is not known."""
    storage = x.untyped_storage()
    watch = _watches.get(storage)
    if watch is not None and (watch.contents is None or torch._C._is_cow_tensor(x)):
        return watch.contents
    with _lock:
        return _inspect(x, storage)
