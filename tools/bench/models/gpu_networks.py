"""The built-in networks on an NVIDIA GPU beside PyTorch, with the same weights.

A rehearsal takes the same steps with PyTorch on the CPU, and reports no times.
"""

import functools
import re
import statistics
from typing import Any

import torch
from torch.nn import functional

from .. import timing
from ..gpu import gpu_seconds
from ..peers import PYTORCH
from ..problem import TYPES, buffer_of
from ..report import Report
from ..timing import Call
from .native_models import Model, layers

NETWORKS = (
    "resnet-18",
    "resnet-34",
    "resnet-50",
    "vgg-16",
    "vgg-19",
    "densenet-121",
    "inception_v3",
    "mobilenet",
    "squeezenet_v1.0",
    "squeezenet_v1.1",
)
# Each network, with its batch and its type.
CASES = [(name, 1, "f32") for name in NETWORKS] + [("resnet-50", n, "f16") for n in (1, 32)]
TOLERANCES = {"f32": 1e-3, "f16": 5e-2}  # Of the largest probability.


def apply(layer: dict[str, Any], inputs: list[Any]) -> Any:
    x, weights = inputs[0], layer["weights"]
    window = layer["window"], layer["stride"], layer["padding"]
    match layer["kind"]:
        case "conv":
            return functional.conv2d(
                x,
                *weights,
                stride=layer["stride"],
                padding=layer["padding"],
                groups=layer["groups"],
            )
        case "norm":
            return functional.batch_norm(x, *weights)
        case "relu":
            return x.relu()
        case "max_pool":
            return functional.max_pool2d(x, *window, ceil_mode=layer["ceil_mode"])
        case "avg_pool":
            return functional.avg_pool2d(x, *window)
        case "add":
            return x + inputs[1]
        case "concat":
            return torch.cat(inputs, 1)
        case "mean":
            return x.mean((2, 3))
        case "dense":
            return functional.linear(x.flatten(1), *weights)
        case _:
            return x.softmax(1)


@torch.inference_mode()  # type: ignore[untyped-decorator]
def forward(network: list[dict[str, Any]], image: Any) -> Any:
    values = [image]
    for layer in network[1:]:
        values.append(apply(layer, [values[i] for i in layer["inputs"]]))
    return values[-1]


def candidates(
    report: Report, case: tuple[str, int, str], targets: list[str], device: str
) -> dict[str, Call]:
    """Those whose answer is PyTorch's in f32."""
    name, batch, dtype = case
    network = layers(name)
    for layer in network:
        layer["weights"] = [torch.from_numpy(array).to(device) for array in layer["weights"]]
    side = network[0]["side"]
    image = torch.randn(batch, 3, side, side, generator=torch.Generator().manual_seed(0)).to(device)
    expected = forward(network, image).cpu().numpy()
    image = image.to(TYPES[dtype])
    # cuDNN's kernels for matrix units want the channels last.
    layout = torch.contiguous_format if dtype == "f32" else torch.channels_last
    for layer in network:
        weights = (w.to(image.dtype) for w in layer["weights"])
        layer["weights"] = [
            w.contiguous(memory_format=layout) if w.dim() == image.dim() else w for w in weights
        ]
    theirs = image.contiguous(memory_format=layout)
    calls: dict[str, Call] = {PYTORCH: functools.partial(forward, network, theirs)}
    for target in targets:
        try:
            model = Model(name, [buffer_of(image)], target)
            model()
            if not (error := model.error(0, expected)) <= TOLERANCES[dtype]:
                raise RuntimeError(f"it is off by {error:.1e} of the largest output")
            calls[target] = functools.partial(lambda run, _kept: run(), model, image)
        except RuntimeError as problem:
            report.fail(f"{name} on {target}: {problem}")
    return calls


def run(report: Report, only: str, targets: list[str] | None, rounds: int, rehearse: bool) -> None:
    targets = targets or ["nvptx"]
    device = "cpu" if rehearse else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("PyTorch finds no NVIDIA GPU. --rehearse needs none")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    report.describe("versions", {PYTORCH: torch.__version__})

    names = [*targets, PYTORCH]
    table = report.table("rehearsal" if device == "cpu" else "ms", names, width=15)
    for case in CASES:
        name = "{} batch={} {}".format(*case)
        if not re.search(only, name):
            continue
        calls = candidates(report, case, targets, device)
        if device == "cpu":
            report.add("rehearsal", {"case": name, "agree": list(calls)})
            table.row(name, ["agrees" if each in calls else "-" for each in names])
            continue
        times = timing.interleave(calls, rounds, gpu_seconds)
        medians = {each: 1e3 * statistics.median(t) for each, t in times.items()}
        report.add("gpu_networks", {"case": name, "median_ms": medians})
        table.row(name, [f"{medians[each]:.2f}" if each in medians else "-" for each in names])
        for target in targets if case[2] == "f16" else []:
            if target in calls:
                report.bar(
                    f"{name} on {target}, over PyTorch", medians[PYTORCH] / medians[target], 1
                )
