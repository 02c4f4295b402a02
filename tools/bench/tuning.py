"""What a minute of tuning gains, timed apart from the tuner's own races."""

import json
import os
import statistics
import tempfile
from unittest import mock

from . import timing
from .cases import Case, softmax
from .cpu import checked_errors
from .families import problem_for
from .native import Kernel, program
from .report import Report
from .timing import Call

CASES = [
    Case("matmul", ((200, 300), (300, 500))),
    softmax(16384, 50),
    Case("sum", ((3000, 700),), settings={"axis": 0}),
]
# Two equal kernels differ by this much.
NOISE = 0.98


def run(report: Report, cases: list[Case], rounds: int, seconds: float) -> None:
    table = report.table(
        "microseconds on one thread", ["default", "tuned", "speedup", "candidates", "seconds"]
    )
    speedups = []
    for case in cases:
        problem = problem_for(case)
        calls: dict[str, Call] = {}
        with tempfile.TemporaryDirectory() as folder:
            records = f"{folder}/tuning.txt"
            options = ["--threads=1", f"--seconds={seconds}", "--json"]
            found = json.loads(
                program("tune", *case.arguments(), *options, WARPFOLD_TUNING=records)
            )
            for name, file in (("default", ""), ("tuned", records)):
                with mock.patch.dict(os.environ, WARPFOLD_TUNING=file):
                    calls[name] = Kernel(case, problem.buffers, "cpu", 1)
        checked_errors(report, problem, calls, list(calls))
        times = timing.interleave(calls, 3 * rounds, timing.cpu_seconds)
        speedups.append(timing.speedup(times, "tuned", ["default"]))
        medians = {name: 1e6 * statistics.median(values) for name, values in times.items()}
        report.add(
            "tuning",
            {"case": str(case), "median_us": medians, "speedup": speedups[-1], "tuner": found},
        )
        cells = [*(f"{us:.1f}" for us in medians.values()), f"{speedups[-1]:.2f}"]
        table.row(str(case), [*cells, str(found["candidates"]), f"{found['seconds']:.0f}"])
    if speedups:
        report.bar("tuned over default, lowest", min(speedups), NOISE)
