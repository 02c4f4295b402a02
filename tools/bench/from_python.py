"""Softmax as a Python program calls it, beside ONNX Runtime and PyTorch.

The arrays are NumPy's own, the allocator is left as it is, and nothing is subtracted from a time.
"""

import statistics
from importlib.metadata import version
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper

from . import timing
from .cases import Case
from .cpu import OURS, PEER_TOLERANCE
from .families import problem_for
from .families.softmax import BAR
from .native import import_warpfold
from .peers import ONNX_RUNTIME, OPSET, PYTORCH
from .report import Report
from .timing import Call

PEERS = [ONNX_RUNTIME, PYTORCH]


def session_for(x: Any, axis: int, threads: int) -> Any:
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape)] for name in "xy")
    graph = helper.make_graph([helper.make_node("Softmax", ["x"], ["y"], axis=axis)], "case", *ends)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", OPSET)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def candidates(case: Case, x: Any, y: Any, threads: int) -> dict[str, dict[str, Call]]:
    """Calls that return a new result, and calls that write to `y`."""
    wf = import_warpfold()
    wf.set_threads(threads)
    torch.set_num_threads(threads)
    axis = int(case.settings.get("axis", -1))
    kernel = wf.compile(wf.operator(case.operator, case.shapes, axis=axis))
    session = session_for(x, axis, threads)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    source, result = torch.from_numpy(x), torch.from_numpy(y)
    return {
        "new": {
            OURS: lambda: wf.ops.softmax(x, axis),
            ONNX_RUNTIME: lambda: session.run(None, {"x": x})[0],
            PYTORCH: lambda: torch.softmax(source, axis),
        },
        "given": {
            OURS: lambda: kernel(x, y),
            ONNX_RUNTIME: lambda: session.run_with_iobinding(binding),
            PYTORCH: lambda: torch.softmax(source, axis, out=result),
        },
    }


def run(report: Report, cases: list[Case], thread_counts: list[int], rounds: int) -> None:
    report.describe("versions", {ONNX_RUNTIME: version("onnxruntime"), PYTORCH: version("torch")})
    table = report.table("microseconds", ["result", "threads", OURS, *PEERS, "speedup"])
    speedups: dict[str, list[float]] = {}
    for case in cases:
        problem = problem_for(case)
        x = problem.inputs[0].numpy().copy()
        y = np.empty_like(x)
        for threads in thread_counts:
            for form, calls in candidates(case, x, y, threads).items():
                for name, call in calls.items():
                    y.fill(np.nan)
                    returned = call()
                    error = problem.error_of([np.asarray(returned) if form == "new" else y])
                    if error > (1 if name == OURS else PEER_TOLERANCE):
                        report.fail(f"{name} is {error:.3g} times the tolerance off on {case}")
                del returned
                times = timing.interleave(calls, rounds, timing.cpu_seconds, PEERS)
                speedup = timing.speedup(times, OURS, PEERS)
                speedups.setdefault(f"{form} result, threads={threads}", []).append(speedup)
                medians = {name: 1e6 * statistics.median(each) for name, each in times.items()}
                row = {"case": str(case), "result": form, "threads": threads, "speedup": speedup}
                report.add("from_python", row | {"median_us": medians})
                cells = [f"{us:.1f}" for us in medians.values()]
                table.row(str(case), [form, str(threads), *cells, f"{speedup:.2f}"])
    print()
    for name, values in speedups.items():
        report.bar(f"softmax from Python, {name}, lowest", min(values), BAR)
