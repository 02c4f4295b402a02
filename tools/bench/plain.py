"""Plain definitions beside the library's operators: CPU speed, and bytes moved on GPUs.

library/plain.cpp has the definitions.
"""

import dataclasses
import functools
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from . import timing
from .cases import Case, Shape
from .native import Buffer, Kernel, moved_bytes
from .problem import Operator, Problem
from .report import Report

SPEED_BAR = 0.95
BYTES_BAR = 1.05
GPU_TARGETS = ["nvptx:sm_90", "rocm:gfx942"]
PLAIN, LIBRARY = "plain", "library"


@dataclass(frozen=True)
class Pair:
    """Two ways to one result, from the same memory. Neither packs an operand ahead of the call."""

    name: str
    plain: Case
    library: Case
    reference: Callable[..., Tensor]  # Takes the inputs of `plain`.

    def __str__(self) -> str:
        return str(Case(self.name, self.plain.shapes, self.plain.dtype))

    def problem(self) -> Problem:
        return Problem(self.plain, Operator(lambda *inputs, **_: self.reference(*inputs), {}))

    def sides(self, problem: Problem) -> dict[str, tuple[Case, list[Buffer]]]:
        *inputs, output = problem.buffers
        views = [x._replace(shape=s) for x, s in zip(inputs, self.library.shapes, strict=True)]
        return {PLAIN: (self.plain, problem.buffers), LIBRARY: (self.library, [*views, output])}


def alike(name: str, case: Case, reference: Callable[..., Tensor]) -> Pair:
    return Pair(name, dataclasses.replace(case, operator=f"plain_{case.operator}"), case, reference)


def matmul(m: int, k: int, n: int, layout: str = "nn", dtype: str = "f32") -> Pair:
    """`layout` has a t for each operand that is stored transposed."""
    transpose_a, transpose_b = (letter == "t" for letter in layout)
    shapes = ((k, m) if transpose_a else (m, k), (n, k) if transpose_b else (k, n))
    settings: dict[str, int | str] = {
        "transpose_a": int(transpose_a),
        "transpose_b": int(transpose_b),
    }
    return alike(
        f"matmul {layout}",
        Case("matmul", shapes, dtype, settings),
        lambda a, b: (a.T if transpose_a else a) @ (b.T if transpose_b else b),
    )


def einsum(m: int, depths: tuple[int, int], n: int) -> Pair:
    k = depths[0] * depths[1]
    return Pair(
        "einsum ikl,jkl",
        Case("plain_einsum", ((m, *depths), (n, *depths))),
        Case("matmul", ((m, k), (n, k)), settings={"transpose_b": 1}),
        functools.partial(torch.einsum, "ikl,jkl->ij"),
    )


def min_plus(m: int, k: int, n: int) -> Pair:
    shapes = ((m, k), (k, n))
    return Pair(
        "min-plus",
        Case("plain_min_plus", shapes),
        Case("tropical_matmul", shapes, settings={"semiring": "min_plus"}),
        lambda a, b: torch.stack([(row[:, None] + b).amin(0) for row in a]),
    )


def bias_gelu(m: int, k: int, n: int) -> Pair:
    case = Case("matmul_bias_gelu", ((m, k), (k, n), (n,)))
    return alike("matmul, bias, GELU", case, lambda a, b, bias: functional.gelu(a @ b + bias))


def conv(kind: str, layout: str, size: int, channels: int, filters: int) -> Pair:
    """Of 3x3 taps. `kind` is dense, strided or depthwise."""
    stride = 2 if kind == "strided" else 1
    groups = channels if kind == "depthwise" else 1
    image = (1, size, size, channels) if layout == "nhwc" else (1, channels, size, size)
    shapes: tuple[Shape, ...] = (image, (filters, channels // groups, 3, 3))
    window: dict[str, int | str] = {"stride": stride, "pad": 1, "groups": groups}

    def reference(x: Tensor, weights: Tensor) -> Tensor:
        x = x.permute(0, 3, 1, 2) if layout == "nhwc" else x
        y = functional.conv2d(x, weights, None, stride, 1, 1, groups)
        return y.permute(0, 2, 3, 1) if layout == "nhwc" else y

    return Pair(
        f"{kind} conv {layout}",
        Case("plain_conv2d", shapes, settings=window | {"layout": layout}),
        Case("conv2d", shapes, settings=window | {"input": layout, "output": layout}),
        reference,
    )


def softmax(rows: int, columns: int) -> Pair:
    return alike("softmax", Case("softmax", ((rows, columns),)), lambda x: x.softmax(-1))


def layer_norm(rows: int, columns: int) -> Pair:
    return alike(
        "layer norm",
        Case("layer_norm", ((rows, columns), (columns,), (columns,))),
        lambda x, scale, bias: functional.layer_norm(x, scale.shape, scale, bias),
    )


def as_library(pair: Pair) -> Pair:
    """With the definition written in the library's cheaper operations."""
    plain = replace(pair.plain, settings={"as_library": 1})
    return replace(pair, name=f"{pair.name}, the library's operations", plain=plain)


PRODUCT_LAYOUTS = ("nn", "nt", "tn", "tt")
IMAGE_LAYOUTS = ("nchw", "nhwc")

TIMED = [
    *(matmul(512, 768, 1024, layout) for layout in PRODUCT_LAYOUTS),
    matmul(512, 768, 1024, dtype="f16"),
    einsum(512, (12, 64), 1024),
    min_plus(512, 512, 512),
    as_library(min_plus(512, 512, 512)),
    bias_gelu(128, 768, 3072),
    *(conv("dense", layout, 56, 64, 64) for layout in IMAGE_LAYOUTS),
    *(conv("strided", layout, 56, 64, 128) for layout in IMAGE_LAYOUTS),
    *(conv("depthwise", layout, 56, 144, 144) for layout in IMAGE_LAYOUTS),
    softmax(4096, 1024),
    as_library(softmax(4096, 1024)),
    layer_norm(4096, 1024),
]
# Smaller, for the emulator, but still several tiles along each axis.
COUNTED = [
    *(matmul(256, 64, 256, layout) for layout in PRODUCT_LAYOUTS),
    matmul(256, 64, 256, dtype="f16"),
    einsum(256, (4, 16), 256),
    min_plus(256, 64, 256),
    bias_gelu(256, 64, 256),
    *(conv("dense", layout, 16, 16, 128) for layout in IMAGE_LAYOUTS),
    *(conv("strided", layout, 32, 16, 128) for layout in IMAGE_LAYOUTS),
    *(conv("depthwise", layout, 28, 64, 64) for layout in IMAGE_LAYOUTS),
    softmax(256, 1024),
    layer_norm(256, 1024),
]


def chosen(pairs: list[Pair], only: str) -> list[Pair]:
    return [pair for pair in pairs if re.search(only, str(pair))]


def speed(report: Report, pairs: list[Pair], thread_counts: list[int], rounds: int) -> None:
    table = report.table("microseconds", ["threads", PLAIN, LIBRARY, "speed"])
    speeds = []
    for pair in pairs:
        problem = pair.problem()
        for threads in thread_counts:
            sides = pair.sides(problem)
            calls = {name: Kernel(*side, "cpu", threads) for name, side in sides.items()}
            for name, call in calls.items():
                problem.require_right(call, f"the {name} side of {pair}")
            batch = functools.partial(timing.interleave, calls, rounds, timing.pinned_seconds)
            times = timing.until_clear(batch, PLAIN, LIBRARY, SPEED_BAR)
            speeds.append(timing.speedup(times, PLAIN, [LIBRARY]))
            medians = {name: 1e6 * statistics.median(values) for name, values in times.items()}
            row = {"case": str(pair), "threads": threads, "median_us": medians, "speed": speeds[-1]}
            report.add("plain", row)
            cells = [f"{us:.1f}" for us in medians.values()]
            table.row(str(pair), [str(threads), *cells, f"{speeds[-1]:.2f}"])
    report.bar("plain over the library's CPU speed, lowest", min(speeds), SPEED_BAR)


def checked_bytes(problem: Problem, case: Case, buffers: list[Buffer], target: str) -> int:
    counts = []
    problem.require_right(
        lambda: counts.append(moved_bytes(case, buffers, target)), f"{case} on {target}"
    )
    return counts[0]


def traffic(report: Report, pairs: list[Pair], target: str) -> None:
    table = report.table(f"bytes of global memory on {target}", [PLAIN, LIBRARY, "ratio"])
    ratios = []
    for pair in pairs:
        problem = pair.problem()
        sides = pair.sides(problem)
        moved = {name: checked_bytes(problem, *side, target) for name, side in sides.items()}
        ratios.append(moved[PLAIN] / moved[LIBRARY])
        report.add("plain_bytes", {"case": str(pair), "target": target} | moved)
        table.row(str(pair), [*(f"{count:,}" for count in moved.values()), f"{ratios[-1]:.2f}"])
    name = f"plain over the library's bytes on {target}, highest"
    report.bar(name, max(ratios), BYTES_BAR, at_most=True)


def run(
    report: Report, only: str, targets: list[str] | None, thread_counts: list[int], rounds: int
) -> None:
    for target in targets or ["cpu", *GPU_TARGETS]:
        if pairs := chosen(TIMED if target == "cpu" else COUNTED, only):
            if target == "cpu":
                speed(report, pairs, thread_counts, rounds)
            else:
                traffic(report, pairs, target)
