"""Gradients that are derived from plain definitions, beside the hand-written backward operators.

The hand-written backward passes of softmax and log-softmax are given the forward pass's output,
and so are the derived ones. That of log-softmax still starts from the input, so both are also timed
with their forward passes.
"""

import functools
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import timing
from .native import import_warpfold
from .report import Report

wf = import_warpfold()

BAR = 0.95
SHAPES = [(4096, 1024), (256, 8192)]
EPSILON = 1e-5
TOLERANCE = 1e-4  # Of the largest element.
DERIVED, WRITTEN = "derived", "hand-written"


def row_sums(name: str, x: Any, term: Callable[[Any, Any], Any]) -> Any:
    k = wf.reduce_axis("k", x.shape[1])
    return wf.compute(name, x.shape[:1], lambda i: wf.reduce_sum(term(i, k), k))


def exponentials(x: Any) -> tuple[Any, Any, Any]:
    """Each row's maximum, the exponentials below it and their sum, in the library's operations."""
    k = wf.reduce_axis("k", x.shape[1])
    greatest = wf.Reducer.max_number(x.dtype)
    peak = wf.compute("peak", x.shape[:1], lambda i: wf.reduce(greatest, [x[i, k]], k)[0])
    e = wf.compute("e", x.shape, lambda i, j: wf.fast_exp(x[i, j] - peak[i]))
    return peak, e, row_sums("total", x, lambda i, j: e[i, j])


def softmax(x: Any) -> Any:
    _, e, total = exponentials(x)
    return wf.compute("y", x.shape, lambda i, j: e[i, j] / total[i])


def log_softmax(x: Any) -> Any:
    peak, _, total = exponentials(x)
    return wf.compute("y", x.shape, lambda i, j: x[i, j] - peak[i] - wf.log(total[i]))


def cross_entropy(x: Any, labels: Any) -> Any:
    peak, _, total = exponentials(x)
    return wf.compute("loss", labels.shape, lambda i: peak[i] - x[i, labels[i]] + wf.log(total[i]))


def rms_norm(x: Any, scale: Any) -> Any:
    squares = row_sums("squares", x, lambda i, j: x[i, j] * x[i, j])
    gain = wf.compute("gain", squares.shape, lambda i: wf.rsqrt(squares[i] / x.shape[1] + EPSILON))
    return wf.compute("y", x.shape, lambda i, j: x[i, j] * gain[i] * scale[j])


def layer_norm(x: Any, scale: Any, bias: Any) -> Any:
    total = row_sums("total", x, lambda i, j: x[i, j])
    mean = wf.compute("mean", total.shape, lambda i: total[i] / x.shape[1])
    centred = wf.compute("centred", x.shape, lambda i, j: x[i, j] - mean[i])
    normal = rms_norm(centred, scale)
    return wf.compute("shifted", x.shape, lambda i, j: normal[i, j] + bias[j])


@dataclass(frozen=True)
class Subject:
    """The library's operator is named after `define`. Both functions take the same inputs."""

    define: Callable[..., Any]
    reference: Callable[..., Tensor]
    factors: int = 0  # Inputs with an element for each column.
    takes_output: bool = False  # Whether the hand-written pass starts from the forward result.

    @property
    def name(self) -> str:
        return self.define.__name__

    def inputs(self, rows: int, columns: int) -> list[Tensor]:
        labels = [torch.randint(columns, (rows,))] if self.define is cross_entropy else []
        return [torch.randn(rows, columns), *torch.randn(self.factors, columns), *labels]


SUBJECTS = [
    Subject(softmax, lambda x: x.softmax(-1), takes_output=True),
    Subject(log_softmax, lambda x: x.log_softmax(-1), takes_output=True),
    Subject(layer_norm, lambda x, s, b: functional.layer_norm(x, s.shape, s, b, EPSILON), 2),
    Subject(rms_norm, lambda x, s: functional.rms_norm(x, s.shape, s, EPSILON), 1),
    Subject(cross_entropy, functools.partial(functional.cross_entropy, reduction="none")),
]


def derived_kernel(subject: Subject, inputs: list[Tensor], *, saves: bool) -> Any:
    """If it `saves`, it takes the forward result after the inputs."""
    given = [
        wf.placeholder(f"x{i}", x.shape, wf.f32 if x.is_floating_point() else wf.i64)
        for i, x in enumerate(inputs)
    ]
    y = subject.define(*given)
    dy = wf.placeholder("dy", y.shape)
    saved = [wf.placeholder("saved", y.shape)] if saves else []
    floats = [x for x in given if x.dtype == wf.f32]
    return wf.compile([*given, *saved, dy, *wf.gradients([y], floats, [dy], saved)])


class Contest:
    """Both sides read the same inputs and write the same results."""

    def __init__(self, subject: Subject, shape: tuple[int, int]) -> None:
        self.subject = subject
        self.inputs = subject.inputs(*shape)
        exact = [x.double().requires_grad_() if x.is_floating_point() else x for x in self.inputs]
        y = subject.reference(*exact)
        self.y, self.dy = y.detach().float(), torch.randn(y.shape)
        floats = [x for x in exact if x.requires_grad]
        self.expected = torch.autograd.grad(y, floats, self.dy.double())
        self.results = [torch.empty(x.shape) for x in floats]
        self.derived = {
            saves: derived_kernel(subject, self.inputs, saves=saves)
            for saves in (False, subject.takes_output)
        }
        self.forward = wf.compile(wf.operator(subject.name, [shape]))
        self.backward = wf.compile(wf.operator(f"{subject.name}_backward", [shape]))

    def calls(self, threads: int, *, with_forward: bool) -> dict[str, timing.Call]:
        given = [self.y] if self.subject.takes_output else self.inputs[:2]

        def written() -> None:
            if with_forward:
                self.forward(self.inputs[0], self.y, threads=threads)
            self.backward(*given, self.dy, *self.results, threads=threads)

        saves = self.subject.takes_output and not with_forward
        arguments = [*self.inputs, *[self.y] * saves, self.dy, *self.results]
        return {DERIVED: lambda: self.derived[saves](*arguments, threads=threads), WRITTEN: written}

    def require_right(self, call: timing.Call, what: str) -> None:
        for result in self.results:
            result.fill_(torch.nan)
        call()
        for result, expected in zip(self.results, self.expected, strict=True):
            if not (result - expected).abs().max() <= TOLERANCE * expected.abs().max():
                raise RuntimeError(f"{what} is wrong")


def run(report: Report, only: str, thread_counts: list[int], rounds: int) -> None:
    torch.manual_seed(0)
    table = report.table("microseconds", ["threads", DERIVED, WRITTEN, "speed"])
    speeds: dict[str, list[float]] = {}

    def measure(contest: Contest, case: str, threads: int, *, with_forward: bool) -> float:
        calls = contest.calls(threads, with_forward=with_forward)
        for name, call in calls.items():
            contest.require_right(call, f"the {name} gradient of {case}")
        batch = functools.partial(timing.interleave, calls, rounds, timing.pinned_seconds)
        times = timing.until_clear(batch, DERIVED, WRITTEN, BAR)
        speed = timing.speedup(times, DERIVED, [WRITTEN])
        medians = {name: 1e6 * statistics.median(values) for name, values in times.items()}
        row = {"case": case, "threads": threads, "median_us": medians, "speed": speed}
        report.add("gradients", row)
        table.row(case, [str(threads), *(f"{us:.1f}" for us in medians.values()), f"{speed:.2f}"])
        return speed

    for subject in SUBJECTS:
        for shape in SHAPES:
            case = f"{subject.name} {shape[0]},{shape[1]}"
            if not re.search(only, case):
                continue
            contest = Contest(subject, shape)
            for threads in thread_counts:
                speed = measure(contest, case, threads, with_forward=False)
                speeds.setdefault(subject.name, []).append(speed)
                if subject.takes_output:
                    measure(contest, f"{case}, with the forward pass", threads, with_forward=True)
    print()
    for name, values in speeds.items():
        report.bar(f"derived over hand-written gradient of {name}, lowest", min(values), BAR)
