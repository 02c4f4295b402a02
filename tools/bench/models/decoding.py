"""SmolLM2 on the CPU beside ONNX Runtime and OpenVINO: steps, prompts, answers and peak memory."""

import functools
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .. import timing
from ..report import Report
from .decoders import OnnxRuntime, OpenVino, Ours, generate
from .networks import OPENVINO, OURS, THEIRS, import_openvino

TOOLS = Path(__file__).parents[2]
PRECISIONS = ("f32", "int4")
CACHED, PROMPT = (128, 2048), 512
# Of the largest logit. In int4, a last bit may round an activation to another byte.
TOLERANCE = {"f32": 1e-3, "int4": 0.15}
STEPS_OF_TURN = 4
GENERATED = 64


def exported(folder: Path) -> Path:
    if not all((folder / f"{precision}.onnx").exists() for precision in PRECISIONS):
        command = [sys.executable, str(TOOLS / "export_decoder.py"), str(folder)]
        if subprocess.run(command, check=False).returncode != 0:
            raise RuntimeError("tools/export_decoder.py could not export the model")
    return folder


def text_tokens(folder: Path) -> Any:
    from tokenizers import Tokenizer

    text = "\n".join(
        (TOOLS.parent / f"docs/{x}.md").read_text() for x in ("architecture", "models")
    )
    return np.array(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids)


def read(runtime: Any, ids: Any) -> None:
    for start in range(0, len(ids), PROMPT):
        runtime(ids[start : start + PROMPT], start)


def stepper(runtime: Any, ids: Any, cached: int) -> timing.Call:
    """Each step has another length than the last, as in real decoding.

    OpenVINO's stay at one, since it would wait for this benchmark to copy its pasts.
    """
    places = itertools.cycle(range(cached, cached + (1 if isinstance(runtime, OpenVino) else 8)))

    def step() -> Any:
        start = next(places)
        return runtime(ids[start : start + 1], start)

    return step


def turn(count: int) -> Callable[[timing.Call], float]:
    def seconds(call: timing.Call) -> float:
        timing.wait_for_pools_to_sleep()
        if count > 1:
            call()
        return statistics.median(timing.call_times(call, 0, count))

    return seconds


def perplexity(runtime: Any, ids: Any) -> float:
    losses = []
    for start in range(0, len(ids) - 1, PROMPT):
        logits = runtime(ids[start : start + PROMPT], start)
        shifted = logits - logits.max(-1, keepdims=True)
        chosen = shifted[np.arange(PROMPT), ids[start + 1 : start + PROMPT + 1]]
        losses.append(np.log(np.exp(shifted).sum(-1)) - chosen)
    return float(np.exp(np.mean(losses)))


class Comparison:
    def __init__(self, report: Report, path: Path, rounds: int, *, quick: bool) -> None:
        self.report, self.path, self.rounds, self.quick = report, path, rounds, quick
        self.precision = path.stem
        self.ids = text_tokens(path.parent)
        self.ours = Ours(path, 0)
        self.rows: list[tuple[str, list[str]]] = []
        self.bars: list[tuple[str, float, float, bool]] = []

    def race(self, label: str, calls: dict[str, timing.Call], count: int, bar: float) -> None:
        peers = [name for name in calls if name != OURS]
        results = {name: np.array(call()) for name, call in calls.items()}
        for name in peers:
            error = np.abs(results[OURS] - results[name]).max() / np.abs(results[name]).max()
            if not error <= TOLERANCE[self.precision]:
                raise RuntimeError(f"{label}: the logits are {error:.1e} from those of {name}")
        times = timing.interleave(calls, self.rounds, turn(count), peers)
        speedup = timing.speedup(times, OURS, peers)
        cells = [
            f"{1e3 * statistics.median(times[name]):.2f}" if name in times else "-"
            for name in (OURS, THEIRS, OPENVINO)
        ]
        self.rows.append((label, [*cells, f"{speedup:.2f}"]))
        self.bars.append((label, speedup, bar, False))

    def time(self, thread_counts: list[int], only: str) -> None:
        """The quick form takes the long cache from a peer, where it would take seconds to fill."""
        cache = None
        for threads in thread_counts:
            theirs = OnnxRuntime(self.path, threads)
            runtimes: dict[str, Any] = {OURS: self.ours, THEIRS: theirs}
            self.ours.threads = threads
            if cache is None:
                read(theirs, self.ids[: max(CACHED)])
                read(self.ours, self.ids[: 1 if self.quick else max(CACHED)])
                cache = theirs.cache
                for name, rows in cache.items() if self.quick else ():
                    self.ours.state.set(name, rows)
            for name, rows in cache.items():
                theirs.cache[name][:, :, : max(CACHED)] = rows[:, :, : max(CACHED)]
            if not self.quick:
                try:
                    runtimes[OPENVINO] = OpenVino(self.path, threads, cache)
                except RuntimeError as error:
                    self.report.leave_out(f"{OPENVINO}, which cannot run {self.path.name}: {error}")
            prefix = f"{self.precision}, {threads} thread{'s' * (threads > 1)}"
            for cached in CACHED:
                if re.search(only, label := f"{prefix}, step at {cached}"):
                    steps = {name: stepper(x, self.ids, cached) for name, x in runtimes.items()}
                    self.race(label, steps, STEPS_OF_TURN, 1.3)
            if re.search(only, label := f"{prefix}, prompt of {PROMPT}"):
                prompt = self.ids[:PROMPT]
                reads: dict[str, timing.Call] = {
                    name: functools.partial(x, prompt, 0) for name, x in runtimes.items()
                }
                self.race(label, reads, 1, 1.1)

    def check_history(self) -> None:
        """A model that has run long prompts and caches, beside one that has only ever stepped."""
        fresh = Ours(self.path, self.ours.threads)
        for start in range(CACHED[0]):
            fresh(self.ids[start : start + 1], start)
        calls = {
            "used": stepper(self.ours, self.ids, CACHED[0]),
            "fresh": stepper(fresh, self.ids, CACHED[0]),
        }
        times = timing.interleave(calls, 2 * self.rounds, turn(STEPS_OF_TURN))
        ratio = timing.speedup(times, "used", ["fresh"])
        name = f"{self.precision}, a step after long runs and after none, slower over faster"
        self.bars.append((name, max(ratio, 1 / ratio), 1.05, True))

    def check_answers(self) -> None:
        both = self.ours, OnnxRuntime(self.path, self.ours.threads)
        if self.precision == "f32":
            ours, theirs = (generate(x, self.ids[:32], GENERATED) for x in both)
            if ours != theirs:
                self.report.fail(f"f32 generates {ours}, but {THEIRS} {theirs}")
            same = sum(a == b for a, b in zip(ours, theirs, strict=True))
            self.bars.append((f"f32, tokens that are {THEIRS}'s", same, GENERATED, False))
            return
        own, other = (perplexity(x, self.ids[: max(CACHED) + 1]) for x in both)
        name = f"int4, perplexity of {own:.2f} from {THEIRS}'s {other:.2f}, in percent"
        self.bars.append((name, 100 * abs(own / other - 1), 2, True))


def peak_mib(name: str, path: Path, threads: int, prompt: int, cache: str) -> float:
    """From opening the file to decoding, in a process of its own."""
    command = [
        sys.executable,
        "-m",
        "bench.models.decoders",
        name,
        str(path),
        str(threads),
        str(prompt),
    ]
    environment = os.environ | {"WARPFOLD_CACHE_DIR": cache}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(f"{name} could not run {path.name}: {done.stderr[-500:]}")
    return int(done.stdout) / 1024


def measure_memory(report: Report, paths: list[Path], threads: int) -> None:
    table = report.table("Peak resident MiB", [OURS, "compiling", THEIRS], on_page=True)
    shares = []
    for path, prompt in itertools.product(paths, (16, PROMPT)):
        with tempfile.TemporaryDirectory() as cache:
            cold, warm, theirs = (
                peak_mib(name, path, threads, prompt, cache) for name in (OURS, OURS, THEIRS)
            )
        table.row(f"{path.stem}, prompt of {prompt}", [f"{x:.0f}" for x in (warm, cold, theirs)])
        shares.append(max(cold, warm) / theirs)
    report.bar(f"peak memory over {THEIRS}'s, most", max(shares), 1, at_most=True)


def run(
    report: Report, models: Path, only: str, thread_counts: list[int], rounds: int, *, quick: bool
) -> None:
    import onnxruntime

    report.describe("versions", {THEIRS: onnxruntime.__version__})
    if quick:
        report.leave_out(f"{OPENVINO}, the answers and the memory, by --quick")
    else:
        report.describe("versions", {OPENVINO: import_openvino().__version__.partition("-")[0]})
    folder = exported(models / "smollm2")
    named = [precision for precision in PRECISIONS if precision in only]
    paths = [folder / f"{precision}.onnx" for precision in named or PRECISIONS]
    table = report.table("ms", [OURS, THEIRS, OPENVINO, "speedup"], on_page=True)
    bars = []
    for path in paths:
        comparison = Comparison(report, path, min(rounds, 3) if quick else rounds, quick=quick)
        comparison.time(thread_counts, only)
        for label, cells in comparison.rows:
            table.row(label, cells)
        if not quick:
            comparison.check_history()
            comparison.check_answers()
        bars += comparison.bars
    print()
    for name, value, limit, at_most in bars:
        report.bar(name, value, limit, at_most=at_most)
    if not quick:
        measure_memory(report, paths, max(thread_counts))
