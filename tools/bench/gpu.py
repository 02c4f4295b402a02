"""Bandwidth on an NVIDIA GPU beside PyTorch, torch.compile, Triton and a device copy.

With the target `cpu` it rehearses the same steps on small inputs, and reports no times.
"""

import dataclasses
import functools
import os
import statistics
from collections.abc import Callable

import torch

from . import timing
from .cases import Case
from .native import Kernel
from .peers import Problem, bind_torch
from .report import Report, Row, Table
from .timing import Call

COPY = "copy"
CALLS_A_TURN = 10
REHEARSAL_ROWS = 32


def gpu_seconds(call: Call) -> float:
    """The mean of calls queued back to back, by events on the default stream."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(2):
        call()  # Also keeps the device busy while the timed calls are queued.
    start.record()
    for _ in range(CALLS_A_TURN):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / CALLS_A_TURN


def bind_compiled(problem: Problem) -> Call:
    """It returns a tensor from PyTorch's caching allocator: `out=` would cost it a copy."""
    torch.compiler.reset()  # Past a few shapes it would quietly stop compiling.
    function, settings = problem.operator.torch, problem.case.settings
    compiled = torch.compile(lambda *x: function(*x, **settings), dynamic=False, fullgraph=True)
    return lambda: compiled(*problem.inputs)


def bind_triton(problem: Problem) -> Call:
    from .triton_kernels import LAUNCHES

    return functools.partial(LAUNCHES[problem.case.operator](problem.case), *problem.tensors)


def bind_warpfold(target: str, problem: Problem) -> Call:
    return Kernel(problem.case, problem.buffers, target, 0)


PEERS: dict[str, Callable[[Problem], Call]] = {
    "PyTorch": bind_torch,
    "torch.compile": bind_compiled,
    "Triton": bind_triton,
}


def measure(report: Report, case: Case, targets: list[str], device: str, rounds: int) -> Row:
    """One candidate's failure must not cost the others their figures."""
    problem = Problem(case, device)
    calls: dict[str, Call] = {COPY: lambda: problem.output.copy_(problem.inputs[0])}
    errors = {}
    binders = {target: functools.partial(bind_warpfold, target) for target in targets} | PEERS
    for name, bind in binders.items():
        complain = report.fail if name in targets else report.leave_out
        try:
            call = bind(problem)
            errors[name] = problem.error(call)
        except Exception as error:
            complain(f"{name} on {case}: {type(error).__name__}: {str(error)[:500]}")
            continue
        if errors[name] <= 1:
            calls[name] = call
        else:
            complain(f"{name} is {errors[name]:.3g} times the tolerance off on {case}")

    times = timing.interleave(calls, rounds, timing.cpu_seconds if device == "cpu" else gpu_seconds)
    moved = sum(tensor.nbytes for tensor in problem.tensors)
    peers = [name for name in PEERS if name in calls]
    ours = [name for name in targets if name in calls]
    return {
        "error_over_tolerance": errors,
        "gb_per_s": {name: moved / statistics.median(t) / 1e9 for name, t in times.items()},
        "share_of_copy": {name: timing.speedup(times, name, [COPY]) for name in ours},
        "speedup": {name: timing.speedup(times, name, peers) for name in ours if peers},
    }


def run(
    report: Report, cases: list[tuple[Case, float]], targets: list[str] | None, rounds: int
) -> None:
    targets = targets or ["cuda", "nvptx"]
    device = "cpu" if targets == ["cpu"] else "cuda"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    elif torch.cuda.is_available():
        report.describe("machine", {"gpu": torch.cuda.get_device_name()})
    else:
        raise RuntimeError("PyTorch finds no NVIDIA GPU. `--target cpu` rehearses without one")
    report.describe("versions", {"PyTorch": torch.__version__})

    names = [*targets, *PEERS, COPY]
    table = Table("rehearsal" if device == "cpu" else "GB/s", names, width=15)
    measured = []
    for case, least_share in cases:
        if device == "cpu":
            shapes = tuple((REHEARSAL_ROWS, *shape[1:]) for shape in case.shapes)
            row = measure(report, dataclasses.replace(case, shapes=shapes), targets, device, 1)
            cells = dict.fromkeys(row["gb_per_s"], "ran")
            row = {"error_over_tolerance": row["error_over_tolerance"]}
        else:
            row = measure(report, case, targets, device, rounds)
            cells = {name: f"{speed:.0f}" for name, speed in row["gb_per_s"].items()}
            measured.append((case, least_share, row))
        report.add("rehearsal" if device == "cpu" else "gpu", {"case": str(case)} | row)
        table.row(str(case), [cells.get(name, "-") for name in names])

    for case, least_share, row in measured:
        for target, share in row["share_of_copy"].items():
            if least_share:
                report.bar(f"{case} on {target}, share of a copy", share, least_share)
        for target, speedup in row["speedup"].items():
            report.bar(f"{case} on {target}, over the best peer", speedup, 1)
