"""Exports networks from PyTorch to ONNX, and compares Warpfold's results with ONNX Runtime's.

    python tools/export_onnx.py export  FOLDER [NAME ...] [--exporter dynamo torchscript]
    python tools/export_onnx.py compare FOLDER [NAME ...] [--program build/bin/warpfold]

The pretrained models come from Hugging Face; the others have seeded weights. Without names it
takes them all, and `export` leaves a file that is already there. It needs torch, torchvision, timm,
transformers, onnx, onnxscript, onnxruntime and scikit-image.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

TOLERANCE = 1e-3  # Of the largest output.
EXPORTERS = ("dynamo", "torchscript")
SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# ImageNet's tabby, tiger, Persian, Siamese and Egyptian cats, and its espresso.
PHOTO_CLASSES = {"chelsea": range(281, 286), "coffee": range(967, 968)}
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass
class Case:
    label: str
    inputs: list[Any]
    classes: range | None = None  # The largest output must be one of these.


@dataclass
class Network:
    make: Callable[[], Any]
    cases: Callable[[], Iterator[Case]]  # The first is also traced.
    sizes: dict[str, dict[int, str]]  # Each input's name and its symbolic axes.


def photos(mean: tuple[float, ...], std: tuple[float, ...]) -> Iterator[Case]:
    import numpy as np
    from skimage import data, transform

    batch = []
    for name in PHOTO_CLASSES:
        photo = getattr(data, name)()
        side = min(photo.shape[:2])
        top, left = ((size - side) // 2 for size in photo.shape[:2])
        square = transform.resize(photo[top : top + side, left : left + side], (224, 224))
        batch.append(((square - mean) / std).transpose(2, 0, 1).astype(np.float32))
    yield Case("two photos", [np.stack(batch)])
    for (name, classes), image in zip(PHOTO_CLASSES.items(), batch, strict=True):
        yield Case(name, [np.stack([image])], classes)


def noise(side: int) -> Iterator[Case]:
    import numpy as np

    yield Case("noise", [np.random.default_rng(0).standard_normal((1, 3, side, side), np.float32)])


def sentences() -> Iterator[Case]:
    import numpy as np

    random = np.random.default_rng(0)
    for batch, length in ((2, 16), (1, 1), (1, 7), (3, 50), (1, 128)):
        tokens = random.integers(1000, 30000, (batch, length))
        mask = np.ones_like(tokens)
        mask[1:, length // 2 :] = 0
        yield Case(f"{batch} of length {length}", [tokens, mask, np.zeros_like(tokens)])


def graphs() -> Iterator[Case]:
    import numpy as np

    random = np.random.default_rng(0)
    for nodes, edges in ((9, 30), (1, 1), (200, 1500), (5, 0), (0, 0)):
        features = random.standard_normal((nodes, 16), np.float32)
        ends = random.integers(0, max(nodes, 1), (2, edges))
        yield Case(f"{nodes} nodes, {edges} edges", [features, ends])


def from_timm(name: str) -> Any:
    import timm

    return timm.create_model(f"hf-hub:timm/{name}", pretrained=True)


def from_transformers(kind: str, name: str, *inputs: str) -> Any:
    import torch
    import transformers

    class FirstOutput(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = getattr(transformers, kind).from_pretrained(name)

        def forward(self, *values: Any) -> Any:
            return self.model(**dict(zip(inputs, values, strict=True)))[0]

    return FirstOutput()


def from_torchvision(name: str, side: int, **options: Any) -> Any:
    import torch
    import torchvision

    model = torchvision.models.get_model(name, **options)
    # Fresh weights let the signal die out, and equal ones would be stored only once.
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            torch.nn.init.kaiming_normal_(layer.weight)
        if isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(layer.weight, 0.5, 1.5)
            layer.momentum = 1.0
        if getattr(layer, "bias", None) is not None:
            torch.nn.init.normal_(layer.bias, std=0.1)
    if any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules()):
        with torch.no_grad():
            model(torch.randn(2, 3, side, side))
    return model


def speech_encoder() -> Any:
    import transformers

    return transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder


def spectrograms() -> Iterator[Case]:
    import numpy as np

    yield Case("noise", [np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32)])


def message_passing() -> Any:
    import torch

    class MessagePassing(torch.nn.Module):  # type: ignore[misc]
        """Two rounds in which each node averages the messages along its edges, less self-loops."""

        def __init__(self) -> None:
            super().__init__()
            self.messages = torch.nn.ModuleList(torch.nn.Linear(32, 16) for _ in range(2))
            self.updates = torch.nn.ModuleList(torch.nn.Linear(32, 16) for _ in range(2))

        def forward(self, x: Any, edges: Any) -> Any:
            source, target = edges[:, torch.nonzero(edges[0] != edges[1])[:, 0]].unbind(0)
            for message, update in zip(self.messages, self.updates, strict=True):
                sent = torch.relu(message(torch.cat([x[source], x[target]], 1)))
                slots = target[:, None].expand(-1, 16)
                total = torch.zeros_like(x).scatter_add(0, slots, sent)
                count = torch.zeros_like(x).scatter_add(0, slots, torch.ones_like(sent))
                x = torch.tanh(update(torch.cat([x, total / count.clamp(min=1)], 1)))
            return torch.softmax(x, 1)

    return MessagePassing()


def seeded(name: str, side: int = 224, **options: Any) -> Network:
    return Network(
        partial(from_torchvision, name, side, **options), partial(noise, side), {"image": {}}
    )


def pretrained_resnet(name: str) -> Network:
    cases = partial(photos, IMAGENET_MEAN, IMAGENET_STD)
    return Network(partial(from_timm, name), cases, {"image": {0: "batch"}})


TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
NETWORKS = {
    "resnet18.a1_in1k": pretrained_resnet("resnet18.a1_in1k"),
    "resnet50.a1_in1k": pretrained_resnet("resnet50.a1_in1k"),
    "vit-base-patch16-224": Network(
        partial(
            from_transformers,
            "AutoModelForImageClassification",
            "google/vit-base-patch16-224",
            "pixel_values",
        ),
        partial(photos, (0.5,) * 3, (0.5,) * 3),
        {"image": {0: "batch"}},
    ),
    "all-MiniLM-L6-v2": Network(
        partial(from_transformers, "AutoModel", SENTENCE_MODEL, *TOKEN_INPUTS),
        sentences,
        {name: {0: "batch", 1: "length"} for name in TOKEN_INPUTS},
    ),
    "whisper-tiny-encoder": Network(speech_encoder, spectrograms, {"features": {}}),
    "message-passing": Network(message_passing, graphs, {"x": {0: "nodes"}, "ends": {1: "edges"}}),
    "resnet18": seeded("resnet18"),
    "resnet50": seeded("resnet50"),
    "mobilenet_v2": seeded("mobilenet_v2"),
    "vgg16": seeded("vgg16", init_weights=False),
    "squeezenet1_1": seeded("squeezenet1_1"),
    "densenet121": seeded("densenet121"),
    "inception_v3": seeded("inception_v3", 299, aux_logits=False, init_weights=False),
}


def file_of(folder: Path, name: str, exporter: str) -> Path:
    return folder / f"{name}.{exporter}.onnx"


def export(name: str, exporters: list[str], folder: Path) -> None:
    import torch

    missing = [exporter for exporter in exporters if not file_of(folder, name, exporter).exists()]
    if not missing:
        return
    torch.manual_seed(0)
    network = NETWORKS[name]
    model = network.make().eval()
    example = tuple(torch.from_numpy(array) for array in next(network.cases()).inputs)
    for exporter in missing:
        options: dict[str, Any] = {"dynamo": exporter == "dynamo"}
        if exporter == "torchscript":
            options["dynamic_axes"] = network.sizes
        elif any(network.sizes.values()):
            options["dynamic_shapes"] = torch.export.ShapesCollection()
            for tensor, axes in zip(example, network.sizes.values(), strict=True):
                sizes = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
                options["dynamic_shapes"][tensor] = sizes
            options["dynamic_shapes"] = options["dynamic_shapes"].dynamic_shapes(model, example)
        path = file_of(folder, name, exporter)
        torch.onnx.export(
            model, example, path, input_names=list(network.sizes), verbose=False, **options
        )
        print(path, flush=True)


def run_warpfold(program: list[str], path: Path, inputs: list[Any]) -> Any:
    import numpy as np

    with tempfile.TemporaryDirectory() as scratch:
        command = [program[0], "run", str(path), *program[1:], "-o", f"{scratch}/out.npy"]
        for i, array in enumerate(inputs):
            np.save(f"{scratch}/{i}.npy", array)
            command += ["-i", f"{scratch}/{i}.npy"]
        failed = subprocess.run(command, check=False).returncode != 0
        return None if failed else np.load(f"{scratch}/out.npy")


def compare(name: str, path: Path, program: list[str]) -> bool:
    import numpy as np
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    peer = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    passed = True
    for case in NETWORKS[name].cases():
        expected = peer.run(None, dict(zip(NETWORKS[name].sizes, case.inputs, strict=True)))[0]
        actual = run_warpfold(program, path, case.inputs)
        error = float("inf")
        if actual is not None and actual.shape == expected.shape:
            largest = np.abs(expected).max(initial=1e-30)
            error = float(np.abs(actual - expected).max(initial=0) / largest)
        ok = error <= TOLERANCE
        line = f"{path.name}, {case.label}: error {error:.1e}"
        if ok and case.classes is not None:
            ok &= int(actual.argmax()) in case.classes
            line += f", class {actual.argmax()}"
        print(line if ok else f"{line}  FAILED", flush=True)
        passed &= ok
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["export", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NETWORKS))
    parser.add_argument("--exporter", nargs="+", choices=EXPORTERS, default=EXPORTERS)
    parser.add_argument("--program", default="build/bin/warpfold")
    parser.add_argument("--target", default="cpu")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NETWORKS):
        parser.error(f"there is no network {', '.join(sorted(unknown))}")
    names = options.names or list(NETWORKS)

    if options.action == "export":
        options.folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            export(name, options.exporter, options.folder)
        return 0
    results = [
        compare(name, path, [options.program, "--target", options.target])
        for name in names
        for exporter in options.exporter
        if (path := file_of(options.folder, name, exporter)).exists()
    ]
    if not results:
        parser.error(f"{options.folder} has none of these networks. Export them first")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
