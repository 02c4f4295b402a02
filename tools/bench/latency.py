"""What a user waits for: a cold compile, and one call of a compiled kernel."""

import ctypes
import math
import multiprocessing
import os
import statistics
import tempfile
import time
from importlib.metadata import version

from . import timing
from .cases import CALL_BAR_NS, CALL_CASE, COMPILE_BAR, COMPILE_CASE, COMPILE_TARGET
from .native import Buffer, Kernel, program
from .report import Report


def our_cold_compile() -> float:
    """The whole process, with an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        options = [f"--target={COMPILE_TARGET}", "--emit=binary", "-o", f"{folder}/kernel"]
        start = time.perf_counter()
        program("compile", *COMPILE_CASE.arguments(), *options, WARPFOLD_CACHE_DIR=folder)
        return time.perf_counter() - start


def triton_compile_into(cache: str) -> float:
    os.environ["TRITON_CACHE_DIR"] = cache
    from .machine_code.triton_kernels import compile_seconds

    return compile_seconds(COMPILE_CASE, COMPILE_TARGET.partition(":")[2])


def triton_first_compile() -> float:
    """In a new process with an empty cache, but without starting Python and importing Triton."""
    with (
        tempfile.TemporaryDirectory() as cache,
        multiprocessing.get_context("spawn").Pool(1) as new,
    ):
        return new.apply(triton_compile_into, (cache,))


def cold_compile(report: Report, rounds: int) -> None:
    report.describe("versions", {"Triton": version("triton")})
    pairs = [(our_cold_compile(), triton_first_compile()) for _ in range(rounds)]
    ours, theirs = (1e3 * statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"{COMPILE_CASE} for {COMPILE_TARGET}: Warpfold {ours:.0f} ms, Triton {theirs:.0f} ms")
    report.add("compile", {"case": str(COMPILE_CASE), "warpfold_ms": ours, "triton_ms": theirs})
    report.bar("cold compile over Triton's first", ours / theirs, COMPILE_BAR, at_most=True)


def call_cost(report: Report) -> None:
    """A loop in C++ over a kernel with almost nothing to do, with the default options."""
    calls = 10_000
    shape = CALL_CASE.shapes[0]
    size, alignment = 4 * math.prod(shape), 256
    memory = ctypes.create_string_buffer(2 * (size + alignment) + alignment)
    x = ctypes.addressof(memory) + -ctypes.addressof(memory) % alignment
    y = x + size + -size % alignment
    kernel = Kernel(CALL_CASE, [Buffer(x, "f32", shape), Buffer(y, "f32", shape)], "cpu", 0)
    kernel()
    nanoseconds = 1e9 * statistics.median(timing.call_times(lambda: kernel(calls), 0.2, 9)) / calls
    report.add("call", {"case": str(CALL_CASE), "nanoseconds": nanoseconds})
    report.bar(f"nanoseconds to call {CALL_CASE}", nanoseconds, CALL_BAR_NS, at_most=True)
