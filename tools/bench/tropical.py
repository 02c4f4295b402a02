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


def run(report: Report, rounds: int) -> None:
    os.environ["RAYON_NUM_THREADS"] = "1"
    import tropical_gemm

    report.describe("versions", {PEER: version(PEER)})
    shape = (SIZE, SIZE)
    a, b = np.random.default_rng(0).standard_normal((2, *shape), dtype=np.float32)
    c: Any = np.empty(shape, np.float32)
    where: Any = np.empty(shape, np.int64)
    buffers = [Buffer(x.ctypes.data, "f32", shape) for x in (a, b, c)]
    buffers.append(Buffer(where.ctypes.data, "i64", shape))
    terms = a[:CHECKED_ROWS, :, None] + b

    calls: dict[str, Call] = {}
    for suffix, argmax in (("", 0), (" with argmax", 1)):
        case = Case("tropical_matmul", (shape, shape), settings={"argmax": argmax})
        ours = calls["Warpfold" + suffix] = Kernel(case, buffers[: 3 + argmax], "cpu", 1)
        peer = tropical_gemm.maxplus_matmul_with_argmax if argmax else tropical_gemm.maxplus_matmul
        theirs = calls[PEER + suffix] = functools.partial(peer, a, b)
        c.fill(np.nan)
        ours()
        expected = theirs()
        pairs = [(c[:CHECKED_ROWS], terms.max(1)), (c.ravel(), expected[0] if argmax else expected)]
        if argmax:
            pairs += [(where[:CHECKED_ROWS], terms.argmax(1)), (where.ravel(), expected[1])]
        if not all(np.array_equal(*pair) for pair in pairs):
            report.fail(f"Warpfold disagrees with NumPy or {PEER} on {case}")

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
