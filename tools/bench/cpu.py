"""CPU speed beside the peers, in one process and on the same buffers."""

import collections
import ctypes
import statistics
from collections.abc import Callable
from importlib.metadata import version

import torch

from . import timing
from .cases import Case, SpeedBar
from .families import problem_for
from .problem import Problem
from .report import Report, Row
from .timing import Call

OURS = "Warpfold"
# Some peers sum long rows in one f32 chain.
PEER_TOLERANCE = 50
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Then a peer that allocates its result does not fault its pages in again on every call."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def candidates(problem: Problem, threads: int) -> dict[str, Call]:
    torch.set_num_threads(threads)
    calls = {name: bind(problem, threads) for name, bind in problem.operator.peers.items()}
    ours = problem.operator.ours(problem, threads, "cpu")
    return {OURS: ours} | {name: call for name, call in calls.items() if call}


def call_overheads(problem: Problem) -> dict[str, float]:
    """What each candidate takes for next to no work: Python's cost and its own dispatch."""
    if problem.operator.smallest is None:
        return {}
    smallest = problem_for(problem.operator.smallest(problem.case))
    times = timing.interleave(candidates(smallest, 1), 2, timing.cpu_seconds)
    return {name: min(values) for name, values in times.items()}


def checked_errors(
    report: Report, problem: Problem, calls: dict[str, Call], ours: list[str]
) -> Row:
    errors = {name: problem.error(call) for name, call in calls.items()}
    for name, error in errors.items():
        if error > (1 if name in ours else PEER_TOLERANCE):
            complain = report.fail if name in ours else report.leave_out
            complain(f"{name} is {error:.3g} times the tolerance off on {problem.case}")
    return errors


def measure(
    report: Report, problem: Problem, threads: int, overheads: dict[str, float], rounds: int
) -> Row:
    calls = candidates(problem, threads)
    errors = checked_errors(report, problem, calls, [OURS])
    calls = {name: c for name, c in calls.items() if name == OURS or errors[name] <= PEER_TOLERANCE}
    names = {call: name for name, call in calls.items()}
    peers = [name for name in calls if name != OURS]

    if not peers:
        raise RuntimeError(f"no peer agrees with the reference on {problem.case}")

    def microseconds(call: Call) -> float:
        return 1e6 * (timing.cpu_seconds(call) - overheads.get(names[call], 0))

    times = timing.interleave(calls, rounds, microseconds, peers)
    return {
        "median_us": {name: statistics.median(values) for name, values in times.items()},
        "rounds_us": times,
        "overhead_us": {name: 1e6 * value for name, value in overheads.items()},
        "error_over_tolerance": errors,
        "speedup": timing.speedup(times, OURS, peers),
    }


def judge(report: Report, bar: SpeedBar, name: str, rows: list[Row]) -> None:
    speedups = [row["speedup"] for row in rows]
    if bar.summed:
        # A peer is given its best time for the rounds that it was spared.
        turns = [row["rounds_us"] for row in rows]
        totals = {
            who: [
                sum(times[who][i] if i < len(times[who]) else min(times[who]) for times in turns)
                for i in range(len(turns[0][OURS]))
            ]
            for who in turns[0]
            if all(who in times for times in turns)
        }
        ratio = timing.speedup(totals, OURS, [who for who in totals if who != OURS])
        report.bar(f"{name}, summed", ratio, bar.mean)
    else:
        report.bar(f"{name}, geometric mean", statistics.geometric_mean(speedups), bar.mean)
    if bar.each:
        report.bar(f"{name}, lowest", min(speedups), bar.each)


def run(
    report: Report,
    bars: list[SpeedBar],
    chosen: Callable[[Case], bool],
    thread_counts: list[int],
    rounds: int,
) -> None:
    packages = {"ONNX Runtime": "onnxruntime", "PyTorch": "torch", "NumPy": "numpy"}
    report.describe("versions", {name: version(package) for name, package in packages.items()})
    keep_freed_memory()
    print("\nThe case, threads, the speedup over the fastest peer, and times in microseconds")
    rows: dict[tuple[str, int], Row] = {}
    overheads: dict[str, dict[str, float]] = {}
    for case in {str(c): c for bar in bars for c in bar.cases if chosen(c)}.values():
        problem = problem_for(case)
        kind = " ".join([case.operator, *case.setting_texts()])
        if kind not in overheads:
            overheads[kind] = call_overheads(problem)
        for threads in thread_counts:
            row = rows[str(case), threads] = measure(
                report, problem, threads, overheads[kind], rounds
            )
            report.add("cpu", {"case": str(case), "threads": threads} | row)
            times = ", ".join(f"{name} {value:.1f}" for name, value in row["median_us"].items())
            print(f"{case!s:52} {threads} {row['speedup']:6.2f}  {times}", flush=True)

    print()
    groups: dict[str, list[Case]] = collections.defaultdict(list)
    for bar in bars:
        groups[bar.name] += bar.cases
    for bar in {bar.name: bar for bar in bars}.values():
        for threads in thread_counts if all(map(chosen, groups[bar.name])) else []:
            measured = [rows[str(case), threads] for case in groups[bar.name]]
            judge(report, bar, f"{bar.name}, threads={threads}", measured)
