"""Warpfold as built: the program, and kernels called through library/native.cpp."""

import ctypes
import importlib
import os
import subprocess
import sys
import weakref
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from .cases import Case, Shape, shape_text

BUILD = Path(os.environ.get("WARPFOLD_BUILD", Path(__file__).parents[2] / "build"))


def program(*arguments: str, **environment: str) -> str:
    """What the warpfold program prints."""
    done = subprocess.run(
        [BUILD / "bin/warpfold", *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode != 0:
        raise RuntimeError(done.stderr.strip() or f"warpfold ended with {done.returncode}")
    return done.stdout


def import_warpfold() -> Any:
    sys.path.insert(0, str(BUILD / "python"))
    return importlib.import_module("warpfold")


class Buffer(NamedTuple):
    address: int
    dtype: str
    shape: Shape
    on_host: bool = True


class BufferDescription(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("type", c_char_p), ("shape", c_char_p), ("on_host", c_int))


def describe(buffers: Sequence[Buffer]) -> ctypes.Array[BufferDescription]:
    fields = [
        (b.address, b.dtype.encode(), shape_text(b.shape).encode(), b.on_host) for b in buffers
    ]
    return (BufferDescription * len(fields))(*(BufferDescription(*each) for each in fields))


class CallDescription(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("target", c_char_p),
        ("settings", POINTER(c_char_p)),
        ("buffers", POINTER(BufferDescription)),
        ("setting_count", c_int),
        ("input_count", c_int),
        ("buffer_count", c_int),
        ("threads", c_int),
        ("run_time_sizes", c_int),
    )


def describe_call(
    case: Case, buffers: Sequence[Buffer], target: str, threads: int, run_time_sizes: bool
) -> CallDescription:
    settings = [text.encode() for text in case.setting_texts()]
    return CallDescription(
        case.operator.encode(),
        target.encode(),
        (c_char_p * len(settings))(*settings),
        describe(buffers),
        len(settings),
        len(case.shapes),
        len(buffers),
        threads,
        run_time_sizes,
    )


@cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(BUILD / "lib/libwarpfold_bench.so"))
    loaded.warpfold_bench_bind.restype = c_char_p
    loaded.warpfold_bench_call.restype = c_char_p
    loaded.warpfold_bench_workspace.restype = ctypes.c_size_t
    return loaded


def moved_bytes(case: Case, buffers: Sequence[Buffer], target: str) -> int:
    """Runs a case in the emulator, and counts the bytes of global memory read and written."""
    call, count = describe_call(case, buffers, target, 0, False), ctypes.c_int64()
    function = library().warpfold_bench_count_bytes
    function.restype = c_char_p
    if error := function(ctypes.byref(call), ctypes.byref(count)):
        raise RuntimeError(error.decode())
    return count.value


class Kernel:
    """A case's kernel, bound to its inputs and then its outputs, which must outlive it."""

    def __init__(
        self,
        case: Case,
        buffers: Sequence[Buffer],
        target: str,
        threads: int,
        *,
        run_time_sizes: bool = False,
    ) -> None:
        call = describe_call(case, buffers, target, threads, run_time_sizes)
        self._bound = c_void_p()
        if error := library().warpfold_bench_bind(ctypes.byref(call), ctypes.byref(self._bound)):
            raise RuntimeError(error.decode())
        self._call = library().warpfold_bench_call
        weakref.finalize(self, library().warpfold_bench_release, self._bound)

    def __call__(self, calls: int = 1) -> None:
        if error := self._call(self._bound, calls):
            raise RuntimeError(error.decode())

    def workspace_bytes(self) -> int:
        """Of the last call."""
        return int(library().warpfold_bench_workspace(self._bound))
