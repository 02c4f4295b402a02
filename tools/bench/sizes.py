"""Warpfold against itself on one thread: run-time sizes, and ten times the data."""

import statistics

import torch

from . import timing
from .cases import RUN_TIME_SIZES_BAR, Case
from .cpu import checked_errors
from .families import problem_for
from .native import Kernel
from .report import Report
from .timing import Call

GROWTH = 10
# Even from cold, small data finds more of itself in cache.
MOST_GROWTH = 15
LARGER_THAN_CACHES = 256 << 20


def run_time_sizes(report: Report, cases: list[Case], rounds: int) -> None:
    table = report.table("microseconds", ["static", "run-time", "ratio"])
    ratios = []
    for case in cases:
        problem = problem_for(case)
        calls: dict[str, Call] = {
            name: Kernel(case, problem.buffers, "cpu", 1, run_time_sizes=name != "static")
            for name in ("static", "run-time")
        }
        checked_errors(report, problem, calls, list(calls))
        times = timing.interleave(calls, rounds, timing.cpu_seconds)
        ratios.append(timing.speedup(times, "static", ["run-time"]))
        medians = {name: 1e6 * statistics.median(values) for name, values in times.items()}
        report.add("sizes", {"case": str(case), "median_us": medians, "ratio": ratios[-1]})
        table.row(str(case), [*(f"{us:.1f}" for us in medians.values()), f"{ratios[-1]:.2f}"])
    if ratios:
        report.bar(
            "run-time over static sizes, highest", max(ratios), RUN_TIME_SIZES_BAR, at_most=True
        )


def scaling(report: Report, cases: list[Case], rounds: int) -> None:
    table = report.table(f"{GROWTH} times the rows", ["time ratio", "data bytes", "workspace"])
    ratios = []
    ballast = torch.ones(LARGER_THAN_CACHES // 4)

    def cold_seconds(call: Call) -> float:
        ballast.sum()
        timing.wait_for_pools_to_sleep()
        return timing.call_times(call, 0)[0]

    for case in cases:
        small, large = problem_for(case), problem_for(case.with_rows(GROWTH * case.shapes[0][0]))
        kernels = {
            str(each.case): Kernel(each.case, each.buffers, "cpu", 1) for each in (small, large)
        }
        for each in (small, large):
            name = str(each.case)
            checked_errors(report, each, {name: kernels[name]}, [name])
        times = timing.interleave(kernels, rounds, cold_seconds)
        ratios.append(timing.speedup(times, str(small.case), [str(large.case)]))
        data = sum(tensor.nbytes for tensor in large.tensors)
        workspace = kernels[str(large.case)].workspace_bytes()
        report.add(
            "scaling",
            {
                "case": str(case),
                "ratio": ratios[-1],
                "data_bytes": data,
                "workspace_bytes": workspace,
            },
        )
        table.row(str(case), [f"{ratios[-1]:.1f}", str(data), str(workspace)])
    if ratios:
        report.bar(
            f"time for {GROWTH} times the data, highest", max(ratios), MOST_GROWTH, at_most=True
        )
