"""Attention."""

import torch

from .. import peers
from ..cases import Case, Shape, SpeedBar
from ..problem import TYPES, Operator
from . import Family, GpuCase


def in_torch(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: int = 0) -> torch.Tensor:
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=bool(causal), enable_gqa=q.shape[1] != k.shape[1]
    )


def unit_inputs(case: Case, device: str) -> list[torch.Tensor]:
    return [torch.randn(shape, dtype=TYPES[case.dtype], device=device) for shape in case.shapes]


def attention(q: Shape, shared_heads: int = 0, dtype: str = "f32", **settings: int | str) -> Case:
    k = (q[0], shared_heads or q[1], *q[2:])
    return Case("attention", (q, k, k), dtype, settings)


DECODING = Case("attention", ((1, 16, 1, 64), (1, 16, 2048, 64), (1, 16, 2048, 64)))
CASES = [
    attention((1, 4, 2048, 64)),
    attention((1, 4, 2048, 64), causal=1),
    attention((1, 4, 2048, 128), shared_heads=1, causal=1),
]

FAMILY = Family(
    operators={"attention": Operator(in_torch, peers.pytorch(in_torch, out=False), unit_inputs)},
    cpu=[
        SpeedBar("attention", CASES, mean=1, each=1),
        SpeedBar("attention, one query", [DECODING], mean=1),
    ],
    # Timed and checked, with no bar: the peers use matrix units.
    gpu=[GpuCase(attention((4, 16, 2048, 64), causal=1), share_of_peer=0)],
)
