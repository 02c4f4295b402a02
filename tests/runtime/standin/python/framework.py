"""A small library of GPU tensors on the stand-in drivers, which behaves as PyTorch does.

It has a current stream, DLPack's C exchange table, graphs, and an allocator that hands freed memory
straight to the next request on the same stream.
"""

import contextlib
import copy
import ctypes
from collections import defaultdict
from ctypes import (
    CFUNCTYPE,
    POINTER,
    PYFUNCTYPE,
    Structure,
    byref,
    c_char_p,
    c_int,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint16,
    c_uint64,
    c_void_p,
    py_object,
    pythonapi,
)

import numpy as np

DRIVER = ctypes.CDLL("libcuda.so.1")
DEVICE_TYPES = {"cuda": 2, "rocm": 10}
TYPE_KINDS = "iuf"  # In the order of DLPack's codes.
GPUS = {}  # By DLPack's device type and index.
SOURCES = []  # Of copies, which may still be queued.


def structure(**fields):
    return type("Struct", (Structure,), {"_fields_": list(fields.items())})


Counts = structure(allocations=c_int, modules=c_int, streams=c_int, events=c_int, stale_uses=c_int)
Totals = structure(allocations=c_int, waits=c_int)


def counts():
    DRIVER.standin_counts(byref(result := Counts()))
    return result


@contextlib.contextmanager
def only_queueing():
    """Fails if the driver is asked for memory or made to wait."""
    DRIVER.standin_totals(byref(before := Totals()))
    yield
    DRIVER.standin_totals(byref(after := Totals()))
    assert (after.allocations - before.allocations, after.waits - before.waits) == (0, 0)


class Gpu:
    def __init__(self, kind, index):
        self.kind, self.index, self.place = kind, index, (DEVICE_TYPES[kind], index)
        GPUS[self.place] = self
        if kind == "cuda":
            handle, self.context = c_int(), c_void_p()
            DRIVER.cuInit(0)
            DRIVER.cuDeviceGet(byref(handle), index)
            DRIVER.cuDevicePrimaryCtxRetain(byref(self.context), handle)
        self.current = None
        self.next = self.create("cuMemAlloc_v2", "hipMalloc", c_size_t(1 << 30))
        self.pool = None  # A graph has one of its own.
        self.free = defaultdict(list)
        self.blocks_in_use = 0

    def call(self, cuda, hip, *arguments):
        if self.kind == "cuda":
            DRIVER.cuCtxPushCurrent_v2(self.context)
            status = getattr(DRIVER, cuda)(*arguments)
            DRIVER.cuCtxPopCurrent_v2(byref(c_void_p()))
        else:
            DRIVER.hipSetDevice(self.index)
            status = getattr(DRIVER, hip)(*arguments)
            DRIVER.hipSetDevice(0)
        assert status == 0, f"{cuda} or {hip} failed with {status}"

    def do(self, verb, *arguments):
        self.call("cu" + verb, "hip" + verb, *arguments)

    def create(self, cuda, hip, *arguments):
        handle = c_void_p()
        self.call(cuda, hip, byref(handle), *arguments)
        return handle.value

    def new_stream(self):
        return self.create("cuStreamCreate", "hipStreamCreateWithFlags", 1)

    def copy(self, to, source, size):
        kind = [] if self.kind == "cuda" else [4]  # hipMemcpyDefault
        addresses = c_void_p(to), c_void_p(source)
        self.do("MemcpyAsync", *addresses, c_size_t(size), *kind, c_void_p(self.current))

    def wait(self):
        """For the current stream. The others run only as far as it depends on them."""
        self.do("StreamSynchronize", c_void_p(self.current))

    @contextlib.contextmanager
    def on(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def capture(self, call, stream=None):
        """Returns what replays the graph and waits for it, and the call's result."""
        self.call("cuCtxSynchronize", "hipDeviceSynchronize")
        own, graph = stream or self.new_stream(), c_void_p()
        self.call("cuStreamBeginCapture_v2", "hipStreamBeginCapture", c_void_p(own), 0)
        self.pool = object()
        try:
            with self.on(self.current if stream else own):
                result = call()
        finally:
            self.pool = None
            self.do("StreamEndCapture", c_void_p(own), byref(graph))
        names = "cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags"
        runnable = self.create(*names, graph, c_uint64(0))

        def replay():
            self.do("GraphLaunch", c_void_p(runnable), c_void_p(own))
            self.do("StreamSynchronize", c_void_p(own))

        return replay, result

    def tensor(self, values):
        """A copy of a NumPy array, with the same strides."""
        result = Tensor(self, values.shape, values.dtype)
        result.strides = np.empty_like(values).strides
        result.assign(values)
        self.wait()
        return result


class Block:
    def __init__(self, gpu, size):
        self.gpu, self.spare = gpu, gpu.free[gpu.pool, gpu.current, size]
        gpu.blocks_in_use += 1
        self.address = self.spare.pop() if self.spare else gpu.next
        gpu.next += (size // 512 + 1) * 512 if self.address == gpu.next else 0

    def __del__(self):
        self.gpu.blocks_in_use -= 1
        self.spare.append(self.address)


Deleter = CFUNCTYPE(None, c_void_p)
DLTensor = structure(
    data=c_void_p,
    device_type=c_int,
    device_id=c_int,
    ndim=c_int,
    code=c_uint8,
    bits=c_uint8,
    lanes=c_uint16,
    shape=POINTER(c_int64),
    strides=POINTER(c_int64),
    byte_offset=c_uint64,
)
Managed = structure(
    major=c_int, minor=c_int, context=c_void_p, deleter=Deleter, flags=c_uint64, tensor=DLTensor
)
LENT = {}
give_back = Deleter(LENT.pop)
new_capsule = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", pythonapi))


class Adopted:
    def __init__(self, address):
        self.address = address

    def __del__(self):
        Managed.from_address(self.address).deleter(self.address)


class Tensor:
    def __init__(self, gpu, shape, dtype, owner=None, address=None):
        like = np.empty(shape, dtype)
        self.gpu, self.shape, self.dtype, self.strides = gpu, like.shape, like.dtype, like.strides
        self.owner = owner or Block(gpu, like.nbytes + 16)
        self.address = address if owner else self.owner.address

    def host_array(self):
        return np.ndarray(self.shape, self.dtype, strides=self.strides)

    def assign(self, values):
        """Queues the copy."""
        source = self.host_array()
        source[...] = values
        SOURCES.append(source)
        self.gpu.copy(self.address, source.ctypes.data, source.nbytes)

    def numpy(self):
        values = self.host_array()
        self.gpu.copy(values.ctypes.data, self.address, values.nbytes)
        self.gpu.wait()
        return values

    def misaligned(self):
        moved = copy.copy(self)
        moved.address += self.dtype.itemsize
        moved.assign(self.numpy())
        return moved

    def lend(self):
        size, numbers = self.dtype.itemsize, c_int64 * len(self.shape)
        kind = TYPE_KINDS.index(self.dtype.kind), 8 * size, 1
        layout = numbers(*self.shape), numbers(*(stride // size for stride in self.strides))
        tensor = DLTensor(self.address, *self.gpu.place, len(self.shape), *kind, *layout)
        managed = Managed(1, 0, None, give_back, 0, tensor)
        LENT[ctypes.addressof(managed)] = managed, layout, self
        return ctypes.addressof(managed)


class Foreign:
    """A tensor of a library that has no exchange table."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack_device__(self):
        return self.tensor.gpu.place

    def __dlpack__(self, **_):
        return new_capsule(self.tensor.lend(), b"dltensor_versioned", None)


def tensor_like(like, owner=None):
    gpu, dtype = (
        GPUS[like.device_type, like.device_id],
        f"{TYPE_KINDS[like.code]}{like.bits // 8}",
    )
    return Tensor(gpu, like.shape[: like.ndim], dtype, owner, like.data)


Out = POINTER(c_void_p)


@CFUNCTYPE(c_int, POINTER(DLTensor), Out, c_void_p, c_void_p)
def allocate(like, out, *_):
    out[0] = tensor_like(like.contents).lend()
    return 0


@CFUNCTYPE(c_int, py_object, Out)
def from_object(tensor, out):
    out[0] = tensor.lend()
    return 0


@CFUNCTYPE(c_int, c_void_p, Out)
def to_object(address, out):
    tensor = tensor_like(Managed.from_address(address).tensor, Adopted(address))
    pythonapi.Py_IncRef(py_object(tensor))
    out[0] = id(tensor)
    return 0


@CFUNCTYPE(c_int, c_int, c_int, Out)
def current_stream(device_type, index, out):
    out[0] = GPUS[device_type, index].current
    return 0


VERSION_1_3 = 1 | 3 << 32
FUNCTIONS = allocate, from_object, to_object, None, current_stream
TABLE = (c_void_p * 7)(VERSION_1_3, None, *(ctypes.cast(f, c_void_p) for f in FUNCTIONS))
TABLE_NAME = b"dlpack_exchange_api"  # A capsule does not copy its name.
Tensor.__dlpack_c_exchange_api__ = new_capsule(TABLE, TABLE_NAME, None)
