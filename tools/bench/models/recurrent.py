"""Models with loops on the CPU: recurrent layers and speech beside ONNX Runtime, and branches."""

import functools
import io
import itertools
import os
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import torch

import warpfold as wf

from .. import timing
from ..report import Report
from . import networks

OURS, THEIRS = "Warpfold", "ONNX Runtime"
BAR = 1.2
TOLERANCE = 1e-3  # Of the largest output.
# The directions, the hidden size, which is also the input's, the batch and the length.
LAYERS = [
    (2, 128, 1, 100),
    (2, 256, 1, 100),
    (2, 256, 16, 100),
    (2, 512, 4, 50),
    (2, 1024, 1, 20),
    (1, 256, 1, 100),
    (1, 256, 8, 100),
]
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHONEMES = [30, 120]
MOST_BRANCH_MICROSECONDS = 10
MOST_TENFOLD = 12  # "About ten times".
MOST_SYMBOLIC_COMPILE = 2

Inputs = dict[str, Any]
RANDOM = np.random.default_rng(0)


def normal(*shape: int) -> Any:
    return RANDOM.standard_normal(shape, np.float32)


def exported(module: torch.nn.Module, example: Any, axes: dict[int, str], path: Path) -> Path:
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            (torch.from_numpy(example),),
            file,
            input_names=["x"],
            dynamic_axes={"x": axes},
            dynamo=False,
        )
    path.write_bytes(file.getvalue())
    return path


def two_layers(kind: str, hidden: int, folder: Path, directions: int = 2) -> Path:
    torch.manual_seed(0)
    layers = getattr(torch.nn, kind)(hidden, hidden, 2, bidirectional=directions == 2)
    return exported(layers, normal(2, 1, hidden), {0: "length", 1: "batch"}, folder / "layers.onnx")


def speech(phonemes: int) -> Inputs:
    """The scales are those of the noise, the length and the durations' noise."""
    return {
        "input": np.random.default_rng(0).integers(3, 100, (1, phonemes)),
        "input_lengths": np.array([phonemes]),
        "scales": np.float32([0, 1, 0]),
    }


def medians(calls: dict[str, timing.Call], rounds: int) -> list[float]:
    times = timing.interleave(calls, rounds, timing.cpu_seconds)
    return [statistics.median(times[name]) for name in calls]


def beside_runtime(report: Report, only: str, threads: list[int], rounds: int) -> None:
    table = report.table("Milliseconds", ["threads", OURS, THEIRS, "speedup"])
    speedups: dict[str, list[float]] = {}

    def compare(family: str, name: str, path: Path, model: wf.Model, inputs: Inputs) -> None:
        for count in threads:
            session = networks.session_for(path, count)
            calls = {
                OURS: functools.partial(model.run, inputs, threads=count),
                THEIRS: functools.partial(session.run, None, inputs),
            }
            for ours, theirs in zip(calls[OURS](), calls[THEIRS](), strict=True):
                if ours.shape != theirs.shape or not (
                    abs(ours - theirs).max() <= TOLERANCE * abs(theirs).max()
                ):
                    raise RuntimeError(f"{name} differs from {THEIRS}")
            times = timing.interleave(calls, rounds, timing.cpu_seconds)
            speedup = timing.speedup(times, OURS, [THEIRS])
            speedups.setdefault(f"{family} on {count} threads", []).append(speedup)
            cells = [f"{1e3 * statistics.median(times[each]):.2f}" for each in calls]
            table.row(name, [str(count), *cells, f"{speedup:.2f}"])

    with tempfile.TemporaryDirectory() as folder:
        for kind, (directions, hidden, batch, length) in itertools.product(["LSTM", "GRU"], LAYERS):
            family = f"bidirectional {kind}" if directions == 2 else f"forward {kind}"
            name = f"{family} {hidden}, batch {batch}, length {length}"
            if re.search(only, name):
                path = two_layers(kind, hidden, Path(folder), directions)
                compare(family, name, path, wf.Model(path), {"x": normal(length, batch, hidden)})
    if re.search(only, "piper"):
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download(*VOICE))
        model = wf.Model(path)
        for phonemes in PHONEMES:
            compare("piper", f"piper, {phonemes} phonemes", path, model, speech(phonemes))
    for name, values in speedups.items():
        report.bar(f"{name}, least speedup", min(values), BAR)


def branch_cost(report: Report, rounds: int) -> None:
    """A whole call from Python, whose inputs take each side in turn."""
    text = """<ir_version: 8, opset_import: ["" : 17]>
        g (float[16] x) => (float[16] y) {
            total = ReduceSum<keepdims = 0>(x)
            zero = Constant<value_float = 0.0>()
            positive = Greater(total, zero)
            y = If (positive) <then_branch = a () => (float[16] t) { t = Add(x, x) },
                               else_branch = b () => (float[16] e) { e = Neg(x) }>
        }"""
    model = wf.Model.from_files({"if.onnx": onnx.parser.parse_model(text).SerializeToString()})
    sides: list[Inputs] = [{"x": np.full(16, sign, np.float32)} for sign in (1, -1)]
    inputs = itertools.cycle(sides)
    if [model.run(next(inputs))[0][0] for _ in range(2)] != [2, 1]:
        raise RuntimeError("the branch takes the wrong side")
    (seconds,) = medians({OURS: lambda: model.run(next(inputs))}, rounds)
    name = "a run of a model with a branch, microseconds"
    report.bar(name, 1e6 * seconds, MOST_BRANCH_MICROSECONDS, at_most=True)


def scaling(report: Report, rounds: int) -> None:
    table = report.table("One thread, ms", ["length 100", "length 1000", "ratio"])

    def scan(name: str, shapes: Callable[[Any], list[list[Any]]]) -> None:
        kernel = wf.compile(wf.operator(name, shapes(wf.Var("length"))))
        calls: dict[str, timing.Call] = {}
        for length in (100, 1000):
            # Mamba's A is negative, and the other inputs lie from 0 to 1.
            inputs = [RANDOM.random(shape, np.float32) for shape in shapes(length)]
            if name == "selective_scan":
                inputs[2] = -inputs[2]
            arguments = [*inputs, *kernel(*inputs)]
            calls[str(length)] = functools.partial(kernel, *arguments, threads=1)
        add_row(name, calls)

    def add_row(name: str, calls: dict[str, timing.Call]) -> None:
        short, long = medians(calls, rounds)
        ratios.append(long / short)
        table.row(name, [f"{1e3 * short:.2f}", f"{1e3 * long:.2f}", f"{long / short:.1f}"])

    ratios: list[float] = []
    scan("selective_scan", lambda n: [*[[1, 768, n]] * 2, [768, 16], *[[1, 16, n]] * 2, [768]])
    scan("wkv6", lambda n: [*[[1, 8, n, 64]] * 4, [8, 64]])
    scan("rg_lru", lambda n: [[1, n, 1024]] * 2)
    with tempfile.TemporaryDirectory() as folder:
        model = wf.Model(two_layers("LSTM", 128, Path(folder)))
    runs = {
        str(n): functools.partial(model.run, {"x": normal(n, 1, 128)}, threads=1)
        for n in (100, 1000)
    }
    add_row("LSTM hidden 128", dict(runs))
    report.bar("time for ten times the length", max(ratios), MOST_TENFOLD, at_most=True)


def symbolic_compile(report: Report) -> None:
    """The first run of ResNet-18, with no kernel cache: the faster of two turns."""
    from torchvision.models import resnet18

    def first_run(path: Path) -> float:
        model = wf.Model(path)
        start = time.perf_counter()
        model.run({"x": image})
        return time.perf_counter() - start

    image = normal(1, 3, 224, 224)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, WARPFOLD_CACHE_MB="0"),
    ):
        paths = [
            exported(resnet18(), image, axes, Path(folder, f"{len(axes)}.onnx"))
            for axes in ({}, {2: "height", 3: "width"}, {0: "batch", 2: "height", 3: "width"})
        ]
        turns = [[first_run(path) for path in paths] for _ in range(2)]
    seconds = list(map(min, *turns))
    table = report.table("Seconds to compile", ["fixed", "image", "and batch"])
    table.row("ResNet-18, by which sizes are symbolic", [f"{each:.2f}" for each in seconds])
    ratio = max(seconds[1:]) / seconds[0]
    report.bar("compile time with symbolic sizes", ratio, MOST_SYMBOLIC_COMPILE, at_most=True)


def run(report: Report, only: str, threads: list[int], rounds: int) -> None:
    beside_runtime(report, only, threads, rounds)
    if re.search(only, "branch"):
        branch_cost(report, rounds)
    if re.search(only, "scaling"):
        scaling(report, rounds)
    if re.search(only, "compile"):
        symbolic_compile(report)
