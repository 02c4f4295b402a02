"""Checks Triton's kernels with no GPU: `check(kernel, "cuda:sm_90")[grid](*args, **meta)`."""

import contextlib
import copy
import re
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import Autotuner, Heuristics, JITFunction, driver
from triton.runtime.jit import TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from . import _core
from ._checking import memory, sizes
from ._core import CheckReport, InputError, Target

__all__ = ["Checker", "check"]

# The struct module's format for each of Triton's types of scalar.
_FORMATS = {
    **dict(zip(["i1", "i8", "i16", "i32", "i64"], "?bhiq", strict=True)),
    **dict(zip(["u1", "u8", "u16", "u32", "u64"], "?BHIQ", strict=True)),
}
_FLOATS = {"fp16": np.float16, "fp32": np.float32, "f32": np.float32, "fp64": np.float64}


def _gpu_target(name: str) -> Any:
    # The name is read here, since checking needs none of Warpfold's back ends to be built.
    if nvidia := re.fullmatch(r"(?:cuda|nvptx):sm_(\d+)[af]?(?:,warp=32)?", name):
        return GPUTarget("cuda", int(nvidia[1]), 32)
    if amd := re.fullmatch(r"rocm:(gfx(9|1\d)\w\w)(?:,warp=(\d+))?", name):
        lanes = 64 if amd[2] == "9" else 32
        if int(amd[3] or lanes) != lanes:
            raise InputError(f"Triton compiles for {amd[1]} with {lanes} lanes. Leave out warp=")
        return GPUTarget("hip", amd[1], lanes)
    raise InputError(
        f"Triton does not compile for '{name}'. Name a chip, as in cuda:sm_90 or rocm:gfx942"
    )


class _AbsentDevice:
    """What Triton asks of its driver in order to compile."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> str:
        # A kernel keeps a cache under each device, apart from those of real ones.
        return f"warpfold:{self.target.arch}"

    def get_current_stream(self, _device: str) -> None:
        return None


class _DriverOfThread:
    """One driver for the thread that makes this, and the usual one for the others."""

    def __init__(self, own: Any, usual: Any) -> None:
        self._thread, self._own, self._usual = threading.get_ident(), own, usual

    def __getattr__(self, name: str) -> Any:
        own = threading.get_ident() == self._thread
        return getattr(self._own if own else self._usual or driver.default, name)


_driver_lock = threading.RLock()


@contextlib.contextmanager
def _compiling_for(target: Any) -> Iterator[None]:
    """Triton's launcher, and kernels that read tl.target_info, ask its one driver for the chip."""
    with _driver_lock:
        usual = driver._active
        driver.set_active(_DriverOfThread(_AbsentDevice(target), usual))
        try:
            yield
        finally:
            driver.set_active(usual)


class _Pointer:
    """What Triton asks of a tensor in order to specialise a kernel, for a NumPy array."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.dtype = array.dtype.name

    def data_ptr(self) -> int:
        return int(self.array.ctypes.data)

    def ptr_range(self) -> int:
        return sum(n * abs(s) for n, s in zip(self.array.shape, self.array.strides, strict=True))


def _for_triton(value: Any) -> Any:
    if isinstance(value, tuple):
        items = [_for_triton(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, np.generic):
        return value.item()
    return _Pointer(value) if isinstance(value, np.ndarray) else value


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from _tensors(item)
    elif isinstance(value, TensorWrapper | TensorDescriptor):
        yield from _tensors(value.base)
    elif hasattr(value, "__dlpack__"):
        yield memory(value)


def _descriptor(name: str, value: Any, tensor_map: Any) -> Iterator[tuple[str, Any]]:
    """A chip that cannot copy tiles gets the descriptor's fields in place of a map."""
    sizes = [(f"{name}.shape", struct.pack("<i", size)) for size in value.shape]
    strides = [(f"{name}.strides", struct.pack("<q", stride)) for stride in value.strides]
    if tensor_map is None:
        yield name, memory(value.base)
        yield from [(f"{name}.shape", struct.pack("<q", size)) for size in value.shape] + strides
        yield f"{name}.padding", struct.pack("?", value.padding == "nan")
        yield f"{name}.rounding", struct.pack("?", value.round_f32_to_tf32)
    elif value.padding == "nan" or value.round_f32_to_tf32 or tensor_map.get("fp4_padded"):
        raise InputError(f"the checker copies tiles unchanged and pads with zeros, unlike {name}")
    else:
        view = memory(value.base.as_strided(tuple(value.shape), tuple(value.strides)))
        swizzle_bytes = (0, 32, 64, 128)[tensor_map["swizzle"]]
        yield name, (view, tensor_map["block_size"], swizzle_bytes)
    yield from sizes + strides


def _parameters(name: str, kind: Any, value: Any, maps: Iterator[Any]) -> Iterator[tuple[str, Any]]:
    """What the machine code gets for one argument, whose type in Triton's signature is `kind`."""
    if isinstance(kind, tuple):
        for i, (item_kind, item) in enumerate(zip(kind, value, strict=True)):
            yield from _parameters(f"{name}.{i}", item_kind, item, maps)
    elif kind == "constexpr":
        return
    elif kind.startswith("*"):
        yield name, bytes(8) if value is None else next(_tensors(value), value)
    elif kind.startswith("tensordesc"):
        yield from _descriptor(name, value, next(maps, None))
    elif kind in _FORMATS:
        yield name, struct.pack("<" + _FORMATS[kind], value)
    elif kind in _FLOATS:
        with np.errstate(over="ignore"):
            bits = _FLOATS[kind](value).tobytes()
        yield name, bits
    elif kind == "bf16":
        # Triton's launcher truncates.
        yield name, np.float32(value).tobytes()[2:]
    else:
        raise InputError(f"{name} is a {kind}, which the checker cannot pass. Pass its tensor")


def _restorer(values: tuple[Any, ...]) -> Callable[[], None]:
    """A function that puts back what the tensors among `values` hold now."""
    saved = [
        (tensor, tensor.copy() if isinstance(tensor, np.ndarray) else tensor.clone())
        for tensor in _tensors(values)
    ]

    def restore() -> None:
        for tensor, before in saved:
            if _writable(tensor):
                tensor[...] = before

    return restore


def _writable(tensor: Any) -> bool:
    if isinstance(tensor, np.ndarray):
        return bool(tensor.flags.writeable)
    return all(s != 0 or n < 2 for n, s in zip(tensor.shape, tensor.stride(), strict=True))


class Checker:
    """Stands for a kernel in a launch, which then returns a CheckReport."""

    def __init__(self, kernel: Any, target: Target | str, seed: int) -> None:
        inner = kernel
        while isinstance(inner, Autotuner | Heuristics):
            inner = inner.fn
        if not isinstance(inner, JITFunction):
            raise TypeError(
                f"{inner!r} is not a kernel that Triton compiles. Pass a function under "
                "@triton.jit, with TRITON_INTERPRET unset"
            )
        self._kernel = kernel
        self._name = target.name if isinstance(target, Target) else target
        self._target = _gpu_target(self._name)
        self._seed = seed

    def __getitem__(self, grid: Any) -> Callable[..., CheckReport]:
        return lambda *args, **meta: self._launch(self._kernel, grid, args, meta, "")

    def __call__(self, *_args: Any, **_meta: Any) -> None:
        raise TypeError("a launch needs its grid: check(kernel, target)[grid](...)")

    def _launch(
        self, kernel: Any, grid: Any, args: tuple[Any, ...], meta: dict[str, Any], note: str
    ) -> CheckReport:
        if isinstance(kernel, Autotuner):
            return self._launch_each(kernel, grid, args, meta)
        if isinstance(kernel, Heuristics):
            named = dict(zip(kernel.arg_names, args, strict=False))
            for key, heuristic in kernel.values.items():
                meta = {**meta, key: heuristic({**named, **meta})}
            return self._launch(kernel.fn, grid, args, meta, note)

        with _compiling_for(self._target):
            options = {key: _for_triton(value) for key, value in meta.items()}
            compiled = kernel.run(*_for_triton(args), grid=grid, warmup=True, **options)
        bound = kernel.signature.bind(*args, **{k: meta[k] for k in kernel.arg_names if k in meta})
        bound.apply_defaults()
        report = self._run(compiled, grid, dict(bound.arguments))
        _core._relabel(report, self._name, note)
        return report

    def _launch_each(
        self, tuner: Any, grid: Any, args: tuple[Any, ...], meta: dict[str, Any]
    ) -> CheckReport:
        """A GPU may choose any configuration, so each runs, on the same values, until one fails."""
        tuner = copy.copy(tuner)
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        tensors = (*args, *meta.values())
        reset = _restorer(tensors)
        report, refusal = None, None
        for config in tuner.prune_configs(meta) if len(tuner.configs) > 1 else tuner.configs:
            chosen = dict(**meta, **config.all_kwargs())
            undo = _restorer(tensors)
            reset()
            if config.pre_hook is not None:
                config.pre_hook({**tuner.nargs, **chosen})
            note = ", ".join(f"{key}={value}" for key, value in config.all_kwargs().items())
            try:
                report = self._launch(tuner.fn, grid, args, chosen, f" (with {note})")
            except CompileTimeAssertionFailure as error:
                # Triton's tuner also passes over a configuration that tl.static_assert refuses.
                refusal = error
                undo()
                continue
            if not report.ok:
                break
        if report is None:
            raise InputError("the kernel refuses every configuration of its tuner") from refusal
        return report

    def _run(self, compiled: Any, grid: Any, arguments: dict[str, Any]) -> CheckReport:
        metadata = compiled.metadata
        if metadata.num_ctas != 1:
            raise InputError("the checker does not run clusters of blocks. Pass num_ctas=1")
        blocks = sizes("grid", grid(arguments) if callable(grid) else grid)
        if 0 in blocks:
            return _core._empty_launch()
        maps = iter(getattr(metadata, "tensordesc_meta", None) or [])
        parameters = [
            parameter
            for name, kind in compiled.src.signature.items()
            for parameter in _parameters(name, kind, arguments[name], maps)
        ]
        # Every kernel ends with two hidden pointers, each to some bytes for each block.
        for name in ("global_scratch", "profile_scratch"):
            size = getattr(metadata, f"{name}_size", 0) * int(np.prod(blocks))
            parameters.append((name, np.zeros(size, np.uint8) if size else bytes(8)))
        nvidia = self._target.backend == "cuda"
        return _core._check_kernel(
            compiled.asm["ptx"].encode() if nvidia else compiled.asm["hsaco"],
            None,
            blocks,
            [metadata.num_warps * self._target.warp_size],
            parameters,
            metadata.shared,
            metadata.name,
            self._seed,
        )


def check(kernel: Any, target: Target | str, *, seed: int = 0) -> Checker:
    """Lets a @triton.jit kernel be launched in the emulator: `check(kernel, target)[grid](...)`.

    The launch takes Triton's arguments, with tensors on the CPU, which it updates in place. It
    returns a CheckReport.
    """
    return Checker(kernel, target, seed)
