"""oneDNN 3 through its C interface. The constants are those of dnnl_types.h."""

import ctypes
import os
from collections.abc import Callable
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from functools import cache

from .cases import Case
from .native import BUILD, Buffer

ENGINE_CPU = 1
STREAM_IN_ORDER = 1
TYPE_F32 = 3
FORWARD_INFERENCE = 96
ARG_SRC = 1
ARG_DST = 17
SOFTMAX_ALGORITHMS = {"softmax": 0x30000, "log_softmax": 0x30001}

PATH = os.environ.get("WARPFOLD_ONEDNN", str(BUILD / "onednn/lib/libdnnl.so.3"))


class ExecutionArgument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


class OneDnn:
    def __init__(self) -> None:
        self._library = ctypes.CDLL(PATH)
        self._library.dnnl_version.restype = ctypes.POINTER(c_int)
        self.version = ".".join(map(str, self._library.dnnl_version()[:3]))
        self._engine = self._create("engine_create", ENGINE_CPU, c_size_t(0))
        self._stream = self._create("stream_create", self._engine, STREAM_IN_ORDER)

    def _create(self, function: str, *arguments: object) -> c_void_p:
        handle = c_void_p()
        if status := self._library["dnnl_" + function](byref(handle), *arguments):
            raise RuntimeError(f"dnnl_{function} failed with status {status}")
        return handle

    def _layout(self, buffer: Buffer) -> c_void_p:
        sizes = (c_int64 * 12)(*buffer.shape)
        rank = len(buffer.shape)
        return self._create("memory_desc_create_with_strides", rank, sizes, TYPE_F32, None)

    def bind(self, case: Case, buffers: list[Buffer], threads: int) -> Callable[[], object] | None:
        if case.operator not in SOFTMAX_ALGORITHMS or case.dtype != "f32":
            return None
        self._library.omp_set_num_threads(threads)
        layouts = [self._layout(buffer) for buffer in buffers]
        description = self._create(
            "softmax_forward_primitive_desc_create",
            self._engine,
            FORWARD_INFERENCE,
            SOFTMAX_ALGORITHMS[case.operator],
            *layouts,
            int(case.settings.get("axis", -1)) % len(case.shapes[0]),
            None,
        )
        primitive = self._create("primitive_create", description)
        source, destination = (
            self._create("memory_create", layout, self._engine, c_void_p(buffer.address))
            for layout, buffer in zip(layouts, buffers, strict=True)
        )
        arguments = (ExecutionArgument * 2)(
            ExecutionArgument(ARG_SRC, source), ExecutionArgument(ARG_DST, destination)
        )
        execute, stream = self._library.dnnl_primitive_execute, self._stream
        # The OpenMP build runs in the calling thread, so there is no stream to wait for.
        return lambda: execute(primitive, stream, 2, arguments)


@cache
def load() -> OneDnn | None:
    """Call it before importing PyTorch: it brings a newer libstdc++, which has to load first."""
    return OneDnn() if os.path.exists(PATH) else None
