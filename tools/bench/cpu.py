"""CPU speed beside ONNX Runtime, PyTorch and oneDNN, in one process and on the same buffers."""

import dataclasses
import statistics
from importlib.metadata import version

import torch

from . import timing
from .cases import CPU_BARS, Case
from .native import Kernel
from .onednn import OneDnn
from .peers import Problem, bind_onnx_runtime, bind_torch
from .report import Report, Row, Table
from .timing import Call

OURS = "Warpfold"
NAMES = [OURS, "ONNX Runtime", "PyTorch", "oneDNN"]


def candidates(problem: Problem, threads: int, onednn: OneDnn | None) -> dict[str, Call]:
    torch.set_num_threads(threads)
    calls: list[Call | None] = [
        Kernel(problem.case, problem.buffers, "cpu", threads),
        bind_onnx_runtime(problem, threads),
        bind_torch(problem),
        onednn.bind(problem.case, problem.buffers, threads) if onednn else None,
    ]
    return {name: call for name, call in zip(NAMES, calls, strict=True) if call}


def call_overheads(case: Case, onednn: OneDnn | None) -> dict[str, float]:
    """What each candidate takes for one element: Python's cost and its own dispatch."""
    ones = tuple((1,) * len(shape) for shape in case.shapes)
    problem = Problem(dataclasses.replace(case, shapes=ones))
    times = timing.interleave(candidates(problem, 1, onednn), 3, timing.cpu_seconds)
    return {name: min(values) for name, values in times.items()}


def measure(
    problem: Problem, calls: dict[str, Call], overheads: dict[str, float], rounds: int
) -> Row:
    errors = {name: problem.error(call) for name, call in calls.items()}
    times = {
        name: [value - overheads[name] for value in values]
        for name, values in timing.interleave(calls, rounds, timing.cpu_seconds).items()
    }
    return {
        "median_us": {name: 1e6 * statistics.median(values) for name, values in times.items()},
        "rounds_us": {name: [1e6 * value for value in values] for name, values in times.items()},
        "overhead_us": {name: 1e6 * value for name, value in overheads.items()},
        "error_over_tolerance": errors,
        "speedup": timing.speedup(times, OURS, [name for name in calls if name != OURS]),
    }


def run(
    report: Report, cases: list[Case], thread_counts: list[int], rounds: int, onednn: OneDnn | None
) -> None:
    versions = {"ONNX Runtime": version("onnxruntime"), "PyTorch": version("torch")}
    report.describe("versions", versions | ({"oneDNN": onednn.version} if onednn else {}))
    table = Table("microseconds", ["threads", *NAMES, "speedup"])
    speedups: dict[tuple[str, int], float] = {}
    overheads: dict[str, dict[str, float]] = {}
    for case in cases:
        kind = " ".join([case.operator, *case.setting_texts()])
        if kind not in overheads:
            overheads[kind] = call_overheads(case, onednn)
        problem = Problem(case)
        for threads in thread_counts:
            row = measure(problem, candidates(problem, threads, onednn), overheads[kind], rounds)
            report.add("cpu", {"case": str(case), "threads": threads} | row)
            speedups[str(case), threads] = row["speedup"]
            medians = row["median_us"]
            cells = [f"{medians[name]:.1f}" if name in medians else "-" for name in NAMES]
            table.row(str(case), [str(threads), *cells, f"{row['speedup']:.2f}"])
            for name, error in row["error_over_tolerance"].items():
                if error > 1:
                    report.fail(f"{name} is {error:.3g} times the tolerance off on {case}")

    print()
    for bar in CPU_BARS:
        for threads in thread_counts:
            if all(case in cases for case in bar.cases):
                values = [speedups[str(case), threads] for case in bar.cases]
                name = f"{bar.name}, threads={threads}"
                report.bar(f"{name}, geometric mean", statistics.geometric_mean(values), bar.mean)
                report.bar(f"{name}, lowest", min(values), bar.each)
