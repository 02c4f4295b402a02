"""Whole ONNX files on the CPU beside ONNX Runtime and OpenVINO: time, memory and loading."""

import ctypes
import functools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .. import timing
from ..native import Buffer, program
from ..report import Report, Row
from .native_models import Model

OURS, FAST, THEIRS, OPENVINO = "Warpfold", "math=fast", "ONNX Runtime", "OpenVINO"
TARGETS = {OURS: "cpu", FAST: "cpu,math=fast"}
PEERS = [THEIRS, OPENVINO]
NETWORKS = (
    "resnet18",
    "resnet50",
    "mobilenet_v2",
    "vgg16",
    "squeezenet1_1",
    "densenet121",
    "inception_v3",
)
TOLERANCE = 1e-3  # Of the largest output.
MIB = 1 << 20
# ONNX Runtime's names, with ours and NumPy's.
TYPES = {
    "tensor(float)": ("f32", "float32"),
    "tensor(float16)": ("f16", "float16"),
    "tensor(double)": ("f64", "float64"),
    "tensor(int64)": ("i64", "int64"),
    "tensor(int32)": ("i32", "int32"),
    "tensor(uint8)": ("u8", "uint8"),
    "tensor(bool)": ("bool", "bool"),
}
USUAL_SIDE, USUAL_LENGTH = 224, 128
SAMPLE_SECONDS, SAMPLED_SECONDS = 1e-4, 0.2


def exported(name: str, folder: Path) -> Path:
    """Exports it if the folder lacks it."""
    path = folder / f"{name}.torchscript.onnx"
    script = Path(__file__).parents[2] / "export_onnx.py"
    command = [
        sys.executable,
        str(script),
        "export",
        str(folder),
        name,
        "--exporter",
        "torchscript",
    ]
    if not path.exists() and subprocess.run(command, check=False).returncode != 0:
        raise RuntimeError(f"{script} could not export {name}")
    return path


def standard_files(folder: Path, only: str) -> list[Path]:
    return [exported(name, folder) for name in NETWORKS if re.search(only, name)]


def session_for(path: Path, threads: int, *, arena: bool = True, optimized: bool = True) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = arena
    options.log_severity_level = 3
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def import_openvino() -> Any:
    """Without its telemetry package, which would report the import over the network."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


def openvino_call(
    path: Path, inputs: dict[str, Any], threads: int, precision: str = "f32"
) -> Callable[[], Any]:
    """Left to itself it would choose bf16 on some processors. Like ours, it knows the shapes."""
    core = import_openvino().Core()
    model = core.read_model(path)
    model.reshape({name: list(x.shape) for name, x in inputs.items()})
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        # It would pin the calling thread, which the other candidates share.
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return functools.partial(request.infer, inputs, share_inputs=True, share_outputs=True)


def inputs_for(session: Any) -> dict[str, Any]:
    """Noise, or ones for integers. A symbolic first size is 1, and others are the usual ones."""
    import numpy as np

    random = np.random.default_rng(0)
    inputs = {}
    for port in session.get_inputs():
        if port.type not in TYPES:
            raise RuntimeError(f"the input {port.name} is a {port.type}")
        usual = USUAL_SIDE if len(port.shape) == 4 else USUAL_LENGTH
        shape = [n if isinstance(n, int) else usual if d else 1 for d, n in enumerate(port.shape)]
        dtype = np.dtype(TYPES[port.type][1])
        values = random.standard_normal(shape) if dtype.kind == "f" else np.ones(shape)
        inputs[port.name] = np.asarray(values, dtype)
    return inputs


def model_for(path: Path, inputs: dict[str, Any], target: str) -> Model:
    ours = {theirs: name for name, theirs in TYPES.values()}
    buffers = [Buffer(x.ctypes.data, ours[x.dtype.name], x.shape) for x in inputs.values()]
    return Model(str(path), buffers, target)


class HeapUse(ctypes.Structure):
    """The C library's mallinfo2."""

    _fields_ = (
        ("before_mapped", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("before_used", ctypes.c_size_t * 2),
        ("used", ctypes.c_size_t),
        ("after_used", ctypes.c_size_t * 2),
    )


def allocated() -> int:
    measure_heap = ctypes.CDLL(None).mallinfo2
    measure_heap.restype = HeapUse
    heap = measure_heap()
    return int(heap.mapped + heap.used)


def our_bytes(model: Model, threads: int) -> dict[str, int]:
    """The arena, and for each thread the scratch memory that a new thread takes for a run."""

    def scratch() -> int:
        before = allocated()
        model(1)
        return allocated() - before

    weights, arena = model.memory()
    with ThreadPoolExecutor(1) as thread:
        return {
            "weights": weights,
            "activations": arena + threads * thread.submit(scratch).result(),
        }


def their_bytes(path: Path, inputs: dict[str, Any], threads: int) -> dict[str, int]:
    """At the height of a repeated run. The arena is off, so that it holds only what it asks for."""
    start = allocated()
    session = session_for(path, threads, arena=False)
    outputs = sum(output.nbytes for output in session.run(None, inputs))
    loaded = peak = allocated()

    def run_often() -> None:
        """One run of a small network may pass between two samples."""
        end = time.monotonic() + SAMPLED_SECONDS
        while time.monotonic() < end:
            session.run(None, inputs)

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(run_often)
        while not running.done():
            peak = max(peak, allocated())
            time.sleep(SAMPLE_SECONDS)
    return {"weights": loaded - start, "activations": max(peak - loaded - outputs, 0)}


def measure(path: Path, thread_counts: list[int], rounds: int) -> Row:
    row: Row = {"file": str(path), "median_ms": {}, "speedup": {}, "fast_speedup": {}, "error": {}}
    models: dict[str, Model] = {}
    for threads in thread_counts:
        session = session_for(path, threads)
        if not models:
            inputs = inputs_for(session)
            models = {name: model_for(path, inputs, target) for name, target in TARGETS.items()}
        calls: dict[str, timing.Call] = {
            name: functools.partial(model, threads) for name, model in models.items()
        }
        calls[THEIRS] = theirs = functools.partial(session.run, None, inputs)
        calls[OPENVINO] = openvino = openvino_call(path, inputs, threads)
        expected = [*enumerate(theirs()), *enumerate(openvino().to_tuple())]
        for name, model in models.items():
            model(threads)
            row["error"][name] = error = max(model.error(*pair) for pair in expected)
            if not error <= TOLERANCE:
                raise RuntimeError(f"{name} is off by {error:.1e} of the largest output")
        times = timing.interleave(calls, rounds, timing.cpu_seconds)
        row["median_ms"][threads] = {name: 1e3 * statistics.median(t) for name, t in times.items()}
        row["speedup"][threads] = timing.speedup(times, OURS, PEERS)
        row["fast_speedup"][threads] = timing.speedup(times, FAST, PEERS)
    most = max(thread_counts)
    row["bytes"] = {OURS: our_bytes(models[OURS], most), THEIRS: their_bytes(path, inputs, most)}
    return row


def load_times(report: Report, path: Path) -> None:
    """From the file to a model that is ready to run, in a new process each time."""
    with tempfile.TemporaryDirectory() as cache:
        arguments = ("imagenet", "--onnx", str(path), "--repeat", "1", "--json")
        cold, *cached = (
            json.loads(program(*arguments, WARPFOLD_CACHE_DIR=cache))["compile_ms"] / 1e3
            for _ in range(4)
        )
    report.bar(f"{path.name}, seconds to compile cold", cold, 10, at_most=True)
    report.bar(f"{path.name}, seconds to load", statistics.median(cached), 0.5, at_most=True)


def describe_peers(report: Report) -> None:
    import onnxruntime

    openvino_version = import_openvino().__version__.partition("-")[0]
    report.describe("versions", {THEIRS: onnxruntime.__version__, OPENVINO: openvino_version})


def run(report: Report, files: list[Path], thread_counts: list[int], rounds: int) -> None:
    describe_peers(report)
    table = report.table("ms", ["threads", *TARGETS, *PEERS, "speedup", "with fast"])
    rows = []
    for path in files:
        try:
            row = measure(path, thread_counts, rounds)
        except Exception as error:  # One file's failure must not cost the others their figures.
            report.fail(f"{path.name}: {error}")
            continue
        report.add("networks", row)
        rows.append(row)
        for threads, speedup in row["speedup"].items():
            times = [f"{ms:.2f}" for ms in row["median_ms"][threads].values()]
            fast = row["fast_speedup"][threads]
            table.row(path.name, [str(threads), *times, f"{speedup:.2f}", f"{fast:.2f}"])
    if not rows:
        return

    table = report.table("MiB", ["activations", THEIRS, "weights", THEIRS])
    for row in rows:
        sizes = [
            row["bytes"][e][part] for part in ("activations", "weights") for e in (OURS, THEIRS)
        ]
        table.row(Path(row["file"]).name, [f"{size / MIB:.1f}" for size in sizes])
    print()
    for threads in thread_counts:
        speedups = [row["speedup"][threads] for row in rows]
        name = f"networks on {threads} thread{'s' * (threads > 1)}"
        report.bar(f"{name}, geometric mean", statistics.geometric_mean(speedups), 1.05)
        report.bar(f"{name}, least", min(speedups), 0.95)
        fast = statistics.geometric_mean(row["fast_speedup"][threads] for row in rows)
        report.bar(f"{name} with {FAST}, geometric mean", fast, 1.35)
    shares = [
        row["bytes"][OURS]["activations"] / max(row["bytes"][THEIRS]["activations"], 1)
        for row in rows
    ]
    report.bar(f"activation memory over {THEIRS}'s, most", max(shares), 1, at_most=True)
    for path in files:
        if path.name.startswith("resnet50"):
            load_times(report, path)
