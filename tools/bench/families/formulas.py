"""Fused formulas that are not in the library. library/formulas.cpp has their definitions."""

from collections.abc import Callable

from torch import Tensor

from .. import peers
from ..cases import SQUARE, TALL, WIDE, Case, SpeedBar
from ..problem import Operator
from . import Family, GpuCase


def cosine_similarity(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1) / ((a * a).sum(-1) * (b * b).sum(-1)).sqrt()


def softmax_entropy(x: Tensor) -> Tensor:
    z = x - x.amax(-1, keepdim=True)
    e = z.exp()
    total = e.sum(-1)
    return total.log() - (e * z).sum(-1) / total


def scaled_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    h = gate / (1 + (-gate).exp()) * up
    return h * (127 / h.abs().amax(-1, keepdim=True))


INPUTS: dict[Callable[..., Tensor], int] = {
    cosine_similarity: 2,
    softmax_entropy: 1,
    scaled_swiglu: 2,
}


def cases(*shapes: tuple[int, int]) -> list[Case]:
    return [Case(f.__name__, (shape,) * count) for f, count in INPUTS.items() for shape in shapes]


FAMILY = Family(
    operators={f.__name__: Operator(f, peers.compiled(f), smallest=None) for f in INPUTS},
    cpu=[SpeedBar("fused formulas", cases(WIDE, TALL, SQUARE), mean=1, each=1)],
    gpu=[GpuCase(case) for case in cases((32768, 4096))],
    run_time_sizes=cases((1048, 1000)),
)
