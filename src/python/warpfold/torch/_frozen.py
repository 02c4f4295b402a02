"""Knows for certain whether a parameter has changed since it was packed.

A tensor's version is not enough: a write through `.data` or NumPy does not raise it. So the storage
is marked copy-on-write, with nothing to share it. PyTorch clears that mark, at no cost, whenever
it gives out a pointer that could be written through. The contents are then compared by a digest.
"""

import ctypes
import hashlib
import itertools
import re
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from .. import _core as wf

# Comparing costs time, and packing more. Past this, a tensor is read where it lies.
MOST_TROUBLE = 8
TROUBLE_OF_A_CHANGE = 4
# An older PyTorch cannot lend a tensor without clearing its mark.
CAN_WATCH = hasattr(torch._C, "_const_dlpack_exchange_api")
# A line of /proc/self/maps, for a file that is mapped privately from its first byte.
_PRIVATE_FILE = re.compile(rb"^(\w+)-(\w+) r..p 0+ \S+ [1-9]", re.MULTILINE)

_serials = itertools.count()
_lock = threading.Lock()
_markings = 0


class Contents:
    """Lives for as long as a storage is known to hold the same bytes."""

    def __init__(self, digest: bytes) -> None:
        self.digest = digest
        self.serial = next(_serials)
        # The packed weights of the models in which this is the largest tensor.
        self.shared = wf._SharedWeights()


@dataclass
class _Watch:
    contents: Contents | None = None  # None once it cannot be vouched for.
    trouble: int = 0
    mapped: torch.UntypedStorage | None = None  # Where it lay, as a thread may still read there.


_watches: weakref.WeakKeyDictionary[torch.UntypedStorage, _Watch] = weakref.WeakKeyDictionary()


class _ReadOnly(torch.Tensor):  # type: ignore[misc]
    __torch_function__ = torch._C._disabled_torch_function_impl
    if CAN_WATCH:
        __dlpack_c_exchange_api__ = torch._C._const_dlpack_exchange_api()


def for_reading(x: torch.Tensor) -> torch.Tensor:
    """A view of a CPU tensor that Warpfold can borrow without clearing its mark."""
    return x.as_subclass(_ReadOnly) if torch._C._is_cow_tensor(x) else x


def _is_alone(x: torch.Tensor, storage: torch.UntypedStorage) -> bool:
    """Whether no other tensor has the storage. An array or a DLPack capsule would keep one."""
    # The storage's own Python object counts as a user.
    return bool(torch._C._storage_Use_Count(storage._cdata) == 2 and x._use_count() == 1)


def _is_in_checkpoint(address: int) -> bool:
    """Whether it is in a private mapping of a file from safetensors or torch.save.

    Their loaders map a file only to put off reading it, so nobody relies on where a tensor lies.
    """
    for start, end in _PRIVATE_FILE.findall(Path("/proc/self/maps").read_bytes()):
        if int(start, 16) <= address < int(end, 16):
            header = ctypes.string_at(int(start, 16), 10)
            return header.endswith(b'\0{"') or header.startswith(b"PK\3\4")
    return False


def _mark(x: torch.Tensor) -> bool:
    """False if the memory is not from PyTorch's allocator, and so others may write it unseen."""
    global _markings
    _markings += 1
    try:
        torch._lazy_clone(x.detach())
    except RuntimeError:
        return False
    return True


def _digest(x: torch.Tensor, storage: torch.UntypedStorage) -> bytes:
    start = x.const_data_ptr() - x.storage_offset() * x.itemsize
    return hashlib.sha256((ctypes.c_char * storage.nbytes()).from_address(start)).digest()


def glance(tensors: Sequence[torch.Tensor]) -> object:
    """Far quicker than contents_of(). Equal glances that are not None mean no change."""
    if not all(map(torch._C._is_cow_tensor, tensors)):
        return None
    return _markings, [x.const_data_ptr() for x in tensors]


def _inspect(x: torch.Tensor, storage: torch.UntypedStorage) -> Contents | None:
    is_new = storage not in _watches
    watch = _watches.setdefault(storage, _Watch())
    old, watch.contents = watch.contents, None
    if (old is None and not is_new) or not x.numel() or not _is_alone(x, storage):
        return None
    if not _mark(x):
        if not _is_in_checkpoint(storage.data_ptr()):
            return None
        watch.mapped = storage.clone()
        storage._swap_data_ptr_(watch.mapped)
        if not _mark(x):
            return None
    digest = _digest(x, storage)
    if old is not None:
        watch.trouble += 1 if old.digest == digest else TROUBLE_OF_A_CHANGE
    if watch.trouble < MOST_TROUBLE:
        watch.contents = old if old and old.digest == digest else Contents(digest)
    return watch.contents


def contents_of(x: torch.Tensor) -> Contents | None:
    """The same object for as long as a CPU tensor is unchanged, or None if that is not known."""
    storage = x.untyped_storage()
    with _lock:
        watch = _watches.get(storage)
        if watch is not None and (watch.contents is None or torch._C._is_cow_tensor(x)):
            return watch.contents
        return _inspect(x, storage)
