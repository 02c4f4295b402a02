"""Bandwidth on an NVIDIA GPU beside PyTorch, torch.compile, Triton and a device copy.

A rehearsal takes the same steps on small inputs with the peers on the CPU, and reports no times.
"""

import functools
import os
import statistics
from collections.abc import Callable

import torch

from . import peers, timing
from .cases import Case
from .cpu import PEER_TOLERANCE
from .families import GpuCase, problem_for
from .peers import GPU_PEERS as PEERS
from .report import Report, Row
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


def measure(report: Report, case: Case, targets: list[str], device: str, rounds: int) -> Row:
    """One candidate's failure must not cost the others their figures."""
    problem = problem_for(case, device)
    problem.on_gpu = True
    operator = problem.operator
    largest = max(problem.tensors, key=lambda tensor: tensor.nbytes)
    spare = torch.empty_like(largest)
    calls: dict[str, Call] = {COPY: lambda: spare.copy_(largest)}
    errors = {}
    theirs = {**peers.compiled(operator.reference), **operator.peers}
    binders: dict[str, Callable[[], Call | None]] = {
        target: functools.partial(operator.ours, problem, 0, target) for target in targets
    }
    binders |= {
        name: functools.partial(theirs[name], problem, 0) for name in PEERS if name in theirs
    }
    for name, bind in binders.items():
        complain = report.fail if name in targets else report.leave_out
        try:
            if (call := bind()) is None:
                continue
            errors[name] = problem.error(call)
        except Exception as error:
            complain(f"{name} on {case}: {type(error).__name__}: {str(error)[:500]}")
            continue
        if errors[name] <= (1 if name in targets else PEER_TOLERANCE):
            calls[name] = call
        else:
            complain(f"{name} is {errors[name]:.3g} times the tolerance off on {case}")

    times = timing.interleave(calls, rounds, timing.cpu_seconds if device == "cpu" else gpu_seconds)
    moved = dict.fromkeys(calls, sum(tensor.nbytes for tensor in problem.tensors))
    moved[COPY] = 2 * largest.nbytes
    others = [name for name in PEERS if name in calls]
    ours = [name for name in targets if name in calls]
    return {
        "error_over_tolerance": errors,
        "median_ms": {name: 1e3 * statistics.median(t) for name, t in times.items()},
        "gb_per_s": {name: moved[name] / statistics.median(t) / 1e9 for name, t in times.items()},
        "share_of_copy": {
            name: timing.speedup(times, name, [COPY]) * moved[name] / moved[COPY] for name in ours
        },
        "speedup": {name: timing.speedup(times, name, others) for name in ours if others},
        "over_triton": {
            name: timing.speedup(times, name, ["Triton"]) for name in ours if "Triton" in calls
        },
    }


def run(
    report: Report, cases: list[GpuCase], targets: list[str] | None, rounds: int, rehearse: bool
) -> None:
    targets = targets or ["cuda", "nvptx"]
    device = "cpu" if rehearse else "cuda"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    elif torch.cuda.is_available():
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        report.describe("machine", {"gpu": torch.cuda.get_device_name()})
    else:
        raise RuntimeError("PyTorch finds no NVIDIA GPU. --rehearse needs none")
    report.describe("versions", {"PyTorch": torch.__version__})

    names = [*targets, *PEERS, COPY]
    table = report.table("rehearsal" if device == "cpu" else "GB/s", names, width=15)
    measured = []
    for wanted in cases:
        case = wanted.case
        if device == "cpu":
            rows = min(REHEARSAL_ROWS, case.shapes[0][0])
            row = measure(report, wanted.rehearsal or case.with_rows(rows), targets, device, 1)
            cells = dict.fromkeys(row["gb_per_s"], "ran")
            row = {"error_over_tolerance": row["error_over_tolerance"]}
        else:
            row = measure(report, case, targets, device, rounds)
            cells = {name: f"{speed:.0f}" for name, speed in row["gb_per_s"].items()}
            measured.append((wanted, row))
        report.add("rehearsal" if device == "cpu" else "gpu", {"case": str(case)} | row)
        table.row(str(case), [cells.get(name, "-") for name in names])

    for wanted, row in measured:
        for target, share in row["share_of_copy"].items():
            if wanted.share_of_copy:
                report.bar(
                    f"{wanted.case} on {target}, share of a copy", share, wanted.share_of_copy
                )
        for target, speedup in row["speedup"].items():
            report.bar(
                f"{wanted.case} on {target}, over the best peer", speedup, wanted.share_of_peer
            )
        for target, speedup in row["over_triton"].items():
            if wanted.share_of_triton:
                report.bar(
                    f"{wanted.case} on {target}, over Triton", speedup, wanted.share_of_triton
                )
