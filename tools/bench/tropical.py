"""Max-plus products on one thread, beside the core's peak and the tropical-gemm package."""

import ctypes
import functools
import os
import statistics
from importlib.metadata import version
from typing import Any

import numpy as np

from . import timing
from .cases import Case
from .native import Buffer, Kernel, library
from .report import Report
from .timing import Call

SIZE = 1024
SHAPE = (SIZE, SIZE)
OPERATIONS = 2 * SIZE**3
PEAK_BAR = 0.7
PEAK_ROUNDS = 2_000_000
CHECKED_ROWS = 8
PEER = "tropical-gemm"
PEAKS = ("peak with add", "peak with fma")


def peak_call(as_fma: bool) -> tuple[Call, int]:
    """A call, and the operations that it does."""
    function = library().warpfold_bench_peak
    function.restype = ctypes.c_int64
    call = functools.partial(function, as_fma, ctypes.c_int64(PEAK_ROUNDS))
    return call, int(call())


def case_for(argmax: bool) -> Case:
    return Case("tropical_matmul", (SHAPE, SHAPE), settings={"argmax": int(argmax)})


class Product:
    """The operands and the results, which must outlive the kernels that are bound to them."""

    def __init__(self) -> None:
        self.a, self.b = np.random.default_rng(0).standard_normal((2, *SHAPE), dtype=np.float32)
        self.c: Any = np.full(SHAPE, np.nan, np.float32)
        self.where: Any = np.full(SHAPE, -1, np.int64)

    def bind(self, argmax: bool, threads: int) -> Call:
        """Runs the kernel once, and compares some rows of its results with NumPy's."""
        buffers = [Buffer(x.ctypes.data, "f32", SHAPE) for x in (self.a, self.b, self.c)]
        if argmax:
            buffers.append(Buffer(self.where.ctypes.data, "i64", SHAPE))
        kernel = Kernel(case_for(argmax), buffers, "cpu", threads)
        self.c.fill(np.nan)
        kernel()
        rows = np.linspace(0, SIZE - 1, CHECKED_ROWS, dtype=int)
        terms = self.a[rows, :, None] + self.b
        if not np.array_equal(self.c[rows], terms.max(1)) or (
            argmax and not np.array_equal(self.where[rows], terms.argmax(1))
        ):
            raise RuntimeError(f"Warpfold disagrees with NumPy on {case_for(argmax)}")
        return kernel


def run(report: Report, rounds: int) -> None:
    os.environ["RAYON_NUM_THREADS"] = "1"
    import tropical_gemm

    report.describe("versions", {PEER: version(PEER)})
    product = Product()
    calls: dict[str, Call] = {}
    for suffix, argmax in (("", False), (" with argmax", True)):
        calls["Warpfold" + suffix] = product.bind(argmax, 1)
        peer = tropical_gemm.maxplus_matmul_with_argmax if argmax else tropical_gemm.maxplus_matmul
        theirs = calls[PEER + suffix] = functools.partial(peer, product.a, product.b)
        pairs = zip((product.c, product.where), theirs() if argmax else [theirs()], strict=False)
        if not all(np.array_equal(ours.ravel(), expected) for ours, expected in pairs):
            report.fail(f"Warpfold disagrees with {PEER} on {case_for(argmax)}")

    work = dict.fromkeys(calls, OPERATIONS)
    for as_fma, name in enumerate(PEAKS):
        call, operations = peak_call(bool(as_fma))
        if operations:
            calls[name], work[name] = call, operations

    times = timing.interleave(calls, rounds, lambda call: timing.call_times(call, 0, 1)[0])
    each = {name: [seconds / work[name] for seconds in times[name]] for name in calls}
    speeds = {name: 1e-9 / statistics.median(values) for name, values in each.items()}
    report.add("tropical", {"gop_per_s": speeds})
    table = report.table(f"max-plus f32 {SIZE},{SIZE}", ["Gop/s"])
    for name, speed in speeds.items():
        table.row(name, [f"{speed:.1f}"])

    print()
    if PEAKS[0] in calls:
        share = timing.speedup(each, "Warpfold", list(PEAKS))
        report.bar("max-plus, share of the core's peak", share, PEAK_BAR)
    else:
        report.leave_out("the core's peak, which is measured on x86-64 with AVX2 and FMA")
    for suffix in ("", " with argmax"):
        speedup = timing.speedup(each, "Warpfold" + suffix, [PEER + suffix])
        report.bar(f"max-plus{suffix}, over {PEER}", speedup, 1)
