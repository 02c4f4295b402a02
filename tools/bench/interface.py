"""What the interfaces cost: a call from Python, and including the C++ header."""

import functools
import statistics
import subprocess
import time
from pathlib import Path

import torch

from . import timing
from .cases import CALL_CASE
from .native import Kernel, import_warpfold
from .problem import buffer_of
from .report import Report
from .timing import Call

PYTHON_BAR_US = 5
HEADER_BAR_SECONDS = 3
CALLS = 2000
COMPILERS = ["clang++-22", "g++"]


def python_call(report: Report, rounds: int) -> None:
    """Each form of call, less the same kernel's call from C++."""
    wf = import_warpfold()
    x, y = torch.zeros(CALL_CASE.shapes[0]), torch.zeros(CALL_CASE.shapes[0])
    kernel = wf.compile(wf.operator(CALL_CASE.operator, CALL_CASE.shapes))
    native = Kernel(CALL_CASE, [buffer_of(x), buffer_of(y)], "cpu", 0)

    def repeat(function: Call) -> None:
        for _ in range(CALLS):
            function()

    calls: dict[str, Call] = {"C++": lambda: native(CALLS)}
    for library, (a, b) in {"NumPy": (x.numpy(), y.numpy()), "PyTorch": (x, y)}.items():
        calls[f"kernel(x, y) on {library}"] = functools.partial(
            repeat, functools.partial(kernel, a, b)
        )
        calls[f"ops.softmax(x) on {library}"] = functools.partial(
            repeat, functools.partial(wf.ops.softmax, a)
        )
    times = timing.interleave(calls, rounds, timing.cpu_seconds)
    micros = {name: 1e6 * statistics.median(values) / CALLS for name, values in times.items()}
    report.add("python", micros)
    for name in list(micros)[1:]:
        report.bar(
            f"microseconds over C++ for {name}",
            micros[name] - micros["C++"],
            PYTHON_BAR_US,
            at_most=True,
        )


def header(report: Report) -> None:
    source = "#include <warpfold/warpfold.h>\nint main() {}\n"
    include = Path(__file__).parents[2] / "include"
    for compiler in COMPILERS:
        command = [compiler, "-std=c++20", "-O2", f"-I{include}", "-c", "-xc++", "-", "-o/dev/null"]
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            subprocess.run(command, input=source, text=True, check=True)
            seconds.append(time.perf_counter() - start)
        name = f"seconds for {compiler} to compile warpfold.h"
        report.bar(name, statistics.median(seconds), HEADER_BAR_SECONDS, at_most=True)
