"""Gradients that are derived from plain definitions, beside hand-written backward passes.

Those of layer norm and cross entropy are the library's. The library derives the others, so their
formulas are here. Softmax and log-softmax are given the forward pass's output on both sides, and
are also timed with their forward passes.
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


def softmax_by_hand(shape: tuple[int, int]) -> list[Any]:
    y, dy = wf.placeholder("y", shape), wf.placeholder("dy", shape)
    total = row_sums("total", y, lambda i, j: dy[i, j] * y[i, j])
    return [y, dy, wf.compute("dx", shape, lambda i, j: y[i, j] * (dy[i, j] - total[i]))]


def log_softmax_by_hand(shape: tuple[int, int]) -> list[Any]:
    y, dy = wf.placeholder("y", shape), wf.placeholder("dy", shape)
    total = row_sums("total", y, lambda i, j: dy[i, j])
    return [y, dy, wf.compute("dx", shape, lambda i, j: dy[i, j] - wf.fast_exp(y[i, j]) * total[i])]


def rms_norm_by_hand(shape: tuple[int, int]) -> list[Any]:
    """With n the normalised values and g = dy * scale, dx = gain * (g - n * mean(g * n))."""
    rows, columns = shape
    x, dy = wf.placeholder("x", shape), wf.placeholder("dy", shape)
    scale = wf.placeholder("scale", [columns])
    k, r = wf.reduce_axis("k", columns), wf.reduce_axis("r", rows)
    zero = wf.cast(wf.f32, 0)
    both = wf.Reducer([zero, zero], lambda a, b: [a[0] + b[0], a[1] + b[1]], wf.Symmetry.bitwise)
    squares, products = wf.compute(
        "sums",
        [rows],
        lambda i: wf.reduce(both, [x[i, k] * x[i, k], dy[i, k] * scale[k] * x[i, k]], k),
    )

    def means(i: Any) -> list[Any]:
        own = wf.rsqrt(squares[i] / columns + EPSILON)
        return [own, products[i] / columns * own]

    gain, slope = wf.compute("means", [rows], means)
    dx = wf.compute(
        "dx", shape, lambda i, j: (dy[i, j] * scale[j] - x[i, j] * gain[i] * slope[i]) * gain[i]
    )
    dscale = wf.compute(
        "dscale", [columns], lambda j: wf.reduce_sum(dy[r, j] * (x[r, j] * gain[r]), r)
    )
    return [x, scale, dy, dx, dscale]


@dataclass(frozen=True)
class Subject:
    """The library's operator is named after `define`. Both functions take the same inputs."""

    define: Callable[..., Any]
    reference: Callable[..., Tensor]
    factors: int = 0  # Inputs with an element for each column.
    takes_output: bool = False  # Whether the hand-written pass starts from the forward result.
    by_hand: Callable[[tuple[int, int]], list[Any]] | None = None  # Unless the library has one.

    @property
    def name(self) -> str:
        return self.define.__name__

    def inputs(self, rows: int, columns: int) -> list[Tensor]:
        labels = [torch.randint(columns, (rows,))] if self.define is cross_entropy else []
        return [torch.randn(rows, columns), *torch.randn(self.factors, columns), *labels]


SUBJECTS = [
    Subject(softmax, lambda x: x.softmax(-1), takes_output=True, by_hand=softmax_by_hand),
    Subject(
        log_softmax, lambda x: x.log_softmax(-1), takes_output=True, by_hand=log_softmax_by_hand
    ),
    Subject(layer_norm, lambda x, s, b: functional.layer_norm(x, s.shape, s, b, EPSILON), 2),
    Subject(
        rms_norm,
        lambda x, s: functional.rms_norm(x, s.shape, s, EPSILON),
        1,
        by_hand=rms_norm_by_hand,
    ),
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
    slopes = wf.gradients([y], floats, [dy], [(y, kept) for kept in saved])
    return wf.compile([*given, *saved, dy, *slopes])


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
        self.backward = wf.compile(
            subject.by_hand(shape)
            if subject.by_hand
            else wf.operator(f"{subject.name}_backward", [shape])
        )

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
