"""Networks in int8, bf16 and f32 on the CPU, beside the peers that have each precision."""

import functools
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import timing
from ..report import Report, Row
from . import networks, peak_memory
from .networks import MIB, OPENVINO, OURS, THEIRS

MINILM = "Xenova/all-MiniLM-L6-v2"
CALIBRATION_IMAGES = 2
# Rounding moves a deep network's outputs, so ours may be this many times as far off as a peer's.
SLACK = 2


def from_hub(name: str, _: Path) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(MINILM, f"onnx/{name}.onnx"))


def quantized(name: str, folder: Path) -> Path:
    """By ONNX Runtime's quantiser: QDQ, u8 activations, and i8 weights with a scale a filter."""
    import numpy as np
    from onnxruntime import quantization

    path = folder / f"{name}.int8.onnx"
    if path.exists():
        return path
    shape = (1, 3, networks.USUAL_SIDE, networks.USUAL_SIDE)
    images = (
        {"image": np.random.default_rng(seed).standard_normal(shape, np.float32)}
        for seed in range(CALIBRATION_IMAGES)
    )

    class Noise(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Any] | None:
            return next(images, None)

    quantization.quantize_static(
        networks.exported(name, folder),
        path,
        Noise(),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    return path


@dataclass(frozen=True)
class Precision:
    target: str
    peers: list[str]
    files: dict[str, Callable[[Path], Path]]
    least: float  # Speedup.
    mean: float | None = None


FLOAT_MINILM = functools.partial(from_hub, "model")
VIT = functools.partial(networks.exported, "vit-base-patch16-224")
PRECISIONS = {
    "int8": Precision(
        "cpu",
        [THEIRS, OPENVINO],
        {
            "MiniLM": functools.partial(from_hub, "model_quantized"),
            "ResNet-18": functools.partial(quantized, "resnet18"),
            "ResNet-50": functools.partial(quantized, "resnet50"),
            "MobileNet-v2": functools.partial(quantized, "mobilenet_v2"),
        },
        least=1,
        mean=1.2,
    ),
    "bf16": Precision(
        "cpu,math=bf16",
        [OPENVINO],
        {
            "ViT": VIT,
            "MiniLM": FLOAT_MINILM,
            "ResNet-50": functools.partial(networks.exported, "resnet50"),
        },
        least=1.05,
    ),
    "f32": Precision(
        "cpu",
        [THEIRS, OPENVINO],
        {
            "ViT": VIT,
            "MiniLM": FLOAT_MINILM,
            "Whisper's encoder": functools.partial(networks.exported, "whisper-tiny-encoder"),
        },
        least=1.15,
    ),
}


def as_written(path: Path) -> tuple[dict[str, Any], Any]:
    """Inputs, and the first output when ONNX Runtime fuses nothing."""
    import numpy as np

    session = networks.session_for(path, 0, optimized=False)
    inputs = networks.inputs_for(session)
    if "input_ids" in inputs:
        tokens = np.random.default_rng(0).integers(1000, 30000, inputs["input_ids"].shape)
        inputs["input_ids"] = tokens
    return inputs, session.run(None, inputs)[0]


def measure(name: str, path: Path, thread_counts: list[int], rounds: int) -> Row:
    import numpy as np

    precision = PRECISIONS[name]
    inputs, expected = as_written(path)
    model = networks.model_for(path, inputs, precision.target)
    row: Row = {"median_ms": {}, "speedup": {}}
    for threads in thread_counts:
        hint = "bf16" if name == "bf16" else "f32"
        peers: dict[str, Callable[[], Any]] = {
            OPENVINO: networks.openvino_call(path, inputs, threads, hint)
        }
        if THEIRS in precision.peers:
            peers[THEIRS] = functools.partial(networks.session_for(path, threads).run, None, inputs)
        worst = max(np.abs(peer()[0] - expected).max() for peer in peers.values())
        allowed = max(SLACK * worst / np.abs(expected).max(), networks.TOLERANCE)
        model(threads)
        row["error"] = model.error(0, expected)
        if not row["error"] <= allowed:
            raise RuntimeError(f"it is off by {row['error']:.1e} of the largest output")
        calls: dict[str, timing.Call] = {OURS: functools.partial(model, threads), **peers}
        times = timing.interleave(calls, rounds, timing.cpu_seconds, precision.peers)
        row["median_ms"][threads] = {who: 1e3 * statistics.median(t) for who, t in times.items()}
        row["speedup"][threads] = timing.speedup(times, OURS, precision.peers)
    # Our first process may have to compile. The second finds its kernels in the cache.
    row["peak_bytes"] = [
        peak_memory.measure(path, inputs, max(thread_counts), engine)
        for engine in (precision.target, precision.target, peak_memory.ONNX_RUNTIME)
    ][1:]
    return row


def judge(report: Report, rows: list[Row], thread_counts: list[int]) -> None:
    for name, precision in PRECISIONS.items():
        for threads in thread_counts:
            speedups = [row["speedup"][threads] for row in rows if row["precision"] == name]
            label = f"{name} on {threads} thread{'s' * (threads > 1)}"
            if speedups and precision.mean is not None:
                mean = statistics.geometric_mean(speedups)
                report.bar(f"{label}, geometric mean", mean, precision.mean)
            if speedups:
                report.bar(f"{label}, least", min(speedups), precision.least)
    shares = [ours / theirs for ours, theirs in (row["peak_bytes"] for row in rows)]
    if shares:
        report.bar(f"peak memory over {THEIRS}'s, most", max(shares), 1, at_most=True)


def run(report: Report, folder: Path, only: str, thread_counts: list[int], rounds: int) -> None:
    import warpfold

    level = warpfold.Target("cpu").name
    report.describe("machine", {"instructions": level})
    networks.describe_peers(report)
    table = report.table("ms", ["threads", OURS, THEIRS, OPENVINO, "speedup"], on_page=True)
    rows = []
    for name, precision in PRECISIONS.items():
        if name == "bf16" and "bf16" not in level:
            report.leave_out("bf16, as this processor has no instructions for it")
            continue
        for network, find in precision.files.items():
            label = f"{name} {network}"
            if not re.search(only, label):
                continue
            try:
                row = measure(name, find(folder), thread_counts, rounds)
            except Exception as error:  # One file's failure must not cost the others their figures.
                report.fail(f"{label}: {error}")
                continue
            rows.append({"precision": name, "network": label, **row})
            report.add("precision", rows[-1])
            for threads, ms in row["median_ms"].items():
                times = [f"{ms[who]:.2f}" if who in ms else "" for who in (OURS, THEIRS, OPENVINO)]
                table.row(label, [str(threads), *times, f"{row['speedup'][threads]:.2f}"])
    table = report.table("Peak MiB", [OURS, THEIRS], on_page=True)
    for row in rows:
        table.row(row["network"], [f"{size / MIB:.0f}" for size in row["peak_bytes"]])
    print()
    judge(report, rows, thread_counts)
