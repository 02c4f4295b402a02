"""Attention's variants as plain definitions, beside PyTorch's fused attention and FlexAttention."""

import functools
import math
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from . import timing
from .native import import_warpfold
from .report import Report

wf = import_warpfold()

HEADS, LENGTH, WIDTH = 4, 2048, 64
WINDOW, CAP, RAGGED_LENGTH = 256, 30.0, 1500
TOLERANCE = 1e-4  # Of the largest element.
OURS, FUSED, FLEX = "Warpfold", "PyTorch", "FlexAttention"
UNSAVED = "backward, nothing saved"  # Ours then does the forward pass again, so it has no bar.
BARS = {"forward": {FUSED: 1.15, FLEX: 1.0}, "backward": {FUSED: 1.0}}


@dataclass(frozen=True)
class Variant:
    """Its functions take Warpfold's expressions or PyTorch's tensors, and `lib` is that module."""

    name: str
    seen: Callable[[Any, Any], Any] | None = None  # Of a query and a key.
    change: Callable[..., Any] = lambda _lib, score, _h, _i, _j: score
    group: int = 1  # Heads of q for each of k.

    @property
    def is_fused(self) -> bool:
        """Whether scaled_dot_product_attention has it, with no mask in memory."""
        return self.seen in (None, causal) and self.change is Variant.change


def causal(i: Any, j: Any) -> Any:
    return j <= i


VARIANTS = [
    Variant("plain"),
    Variant("causal", causal),
    Variant("grouped", causal, group=4),
    Variant("window", lambda i, j: (j <= i) & (i - j < WINDOW)),
    Variant("soft cap", causal, lambda lib, score, _h, _i, _j: lib.tanh(score / CAP) * CAP),
    Variant("ALiBi", causal, lambda lib, score, h, i, j: score + lib.exp2(-2.0 * h - 2) * (j - i)),
    Variant("ragged", lambda _i, j: j < RAGGED_LENGTH),
]


def define(variant: Variant, q: Any, k: Any, v: Any) -> list[Any]:
    """The result, and each row's peak and total."""
    d, n = wf.reduce_axis("d", WIDTH), wf.reduce_axis("n", LENGTH)

    def score(b: Any, h: Any, i: Any, j: Any) -> Any:
        dot = wf.reduce_sum(q[b, h, i, d] * k[b, h // variant.group, j, d], d)
        value = variant.change(wf, dot * WIDTH**-0.5, wf.cast(wf.f32, h), i, j)
        return wf.select(variant.seen(i, j), value, -math.inf) if variant.seen else value

    def attend(b: Any, h: Any, i: Any, c: Any) -> Any:
        return wf.reduce_sum(e[b, h, i, n] * v[b, h // variant.group, n, c], n) / total[b, h, i]

    s = wf.compute("s", [1, HEADS, LENGTH, LENGTH], score)
    peak = wf.compute("peak", s.shape[:3], lambda b, h, i: wf.reduce_max(s[b, h, i, n], n))
    e = wf.compute("e", s.shape, lambda b, h, i, j: wf.exp(s[b, h, i, j] - peak[b, h, i]))
    total = wf.compute("total", peak.shape, lambda b, h, i: wf.reduce_sum(e[b, h, i, n], n))
    return [wf.compute("y", q.shape, attend), peak, total]


def reference(variant: Variant, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (x.repeat_interleave(variant.group, 1) for x in (k, v))
    h, j = torch.arange(HEADS)[:, None, None], torch.arange(LENGTH)
    scores = variant.change(torch, q @ k.mT * WIDTH**-0.5, h, j[:, None], j)
    if variant.seen:
        scores = scores.where(variant.seen(j[:, None], j), -math.inf)
    return scores.softmax(-1) @ v


def bind_flex(variant: Variant, inputs: list[Tensor]) -> timing.Call:
    torch.compiler.reset()
    seen = variant.seen
    mask = seen and create_block_mask(lambda _b, _h, i, j: seen(i, j), 1, 1, LENGTH, LENGTH, "cpu")
    return functools.partial(
        torch.compile(flex_attention, dynamic=False),
        *inputs,
        score_mod=lambda score, _b, h, i, j: variant.change(torch, score, h, i, j),
        block_mask=mask,
        enable_gqa=variant.group > 1,
    )


def contests(variant: Variant) -> dict[str, tuple[dict[str, timing.Call], list[Tensor]]]:
    """For each pass, the candidates and the right results. Each candidate allocates its own."""
    shapes = [(1, heads, LENGTH, WIDTH) for heads in (HEADS, *[HEADS // variant.group] * 2, HEADS)]
    *inputs, dy = (torch.randn(shape) for shape in shapes)
    exact = [x.double().requires_grad_() for x in inputs]
    y = reference(variant, *exact)

    *given, cotangent = (wf.placeholder(f"x{i}", shape) for i, shape in enumerate(shapes))
    stages = define(variant, *given)
    result = stages[0]
    forward: dict[str, timing.Call] = {
        OURS: functools.partial(wf.compile([*given, result]), *inputs),
        FLEX: bind_flex(variant, inputs),
    }
    if not variant.is_fused:
        return {"forward": (forward, [y.detach()])}

    fused = functools.partial(
        scaled_dot_product_attention, is_causal=bool(variant.seen), enable_gqa=variant.group > 1
    )
    forward[FUSED] = functools.partial(fused, *inputs)
    # PyTorch's backward pass reads its forward result and each row's logsumexp. Ours gets the like.
    kept = [wf.placeholder(f"saved_{stage.name}", stage.shape) for stage in stages]
    saved = wf.compile([*given, *stages])(*inputs)
    slopes = wf.gradients([result], given, [cotangent], list(zip(stages, kept, strict=True)))
    unaided = wf.gradients([result], given, [cotangent])
    leaves = [x.clone().requires_grad_() for x in inputs]
    backward: dict[str, timing.Call] = {
        OURS: functools.partial(
            wf.compile([*given, *kept, cotangent, *slopes]), *inputs, *saved, dy
        ),
        FUSED: functools.partial(
            torch.autograd.grad, fused(*leaves), leaves, dy, retain_graph=True
        ),
    }
    expected = list(torch.autograd.grad(y, exact, dy.double()))
    again = functools.partial(wf.compile([*given, cotangent, *unaided]), *inputs, dy)
    return {
        "forward": (forward, [y.detach()]),
        "backward": (backward, expected),
        UNSAVED: ({**backward, OURS: again}, expected),
    }


def require_right(got: Any, expected: list[Tensor], what: str) -> None:
    for result, right in zip([got] if isinstance(got, Tensor) else got, expected, strict=True):
        if not (result - right).abs().max() <= TOLERANCE * right.abs().max():
            raise RuntimeError(f"{what} is wrong")


def run(report: Report, only: str, thread_counts: list[int], rounds: int) -> None:
    torch.manual_seed(0)
    table = report.table("milliseconds", ["threads", OURS, FUSED, FLEX], width=15)
    speedups: dict[tuple[str, str], list[float]] = {}
    for threads in thread_counts:
        torch.set_num_threads(threads)
        wf.set_threads(threads)
        for variant in (each for each in VARIANTS if re.search(only, each.name)):
            for direction, (calls, expected) in contests(variant).items():
                case = f"{variant.name}, {direction}"
                for name, call in calls.items():
                    require_right(call(), expected, f"{name} on {case}")
                times = timing.interleave(calls, rounds, timing.cpu_seconds)
                medians = {name: 1e3 * statistics.median(t) for name, t in times.items()}
                report.add("attention", {"case": case, "threads": threads, "median_ms": medians})
                cells = [f"{medians[n]:.1f}" if n in calls else "-" for n in (OURS, FUSED, FLEX)]
                table.row(case, [str(threads), *cells])
                for peer in BARS.get(direction, {}).keys() & calls.keys():
                    speedup = timing.speedup(times, OURS, [peer])
                    speedups.setdefault((direction, peer), []).append(speedup)
    print()
    for (direction, peer), values in sorted(speedups.items()):
        report.bar(f"{direction}, over {peer}, lowest", min(values), BARS[direction][peer])
