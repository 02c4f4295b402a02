"""Attention."""

import torch

from .. import peers
from ..cases import Case, Shape, SpeedBar
from ..problem import TYPES, Operator
from . import Family, GpuCase


def in_torch(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *table: torch.Tensor,
    causal: int = 0,
    paged: int = 0,
) -> torch.Tensor:
    if paged:
        k, v = (cache[table[0].long()].transpose(1, 2).flatten(2, 3) for cache in (k, v))
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=bool(causal), enable_gqa=q.shape[1] != k.shape[1]
    )


def unit_inputs(case: Case, device: str) -> list[torch.Tensor]:
    """A fourth is a page table, which names each page once."""
    inputs = [torch.randn(s, dtype=TYPES[case.dtype], device=device) for s in case.shapes[:3]]
    pages = torch.randperm(case.shapes[1][0], dtype=torch.int32, device=device)
    return inputs + [pages.view(shape) for shape in case.shapes[3:]]


def paged_decoding(batch: int, heads: int, keys: int) -> Case:
    page = 16
    cache = (batch * keys // page, heads, page, 128)
    shapes = ((batch, heads, 1, 128), cache, cache, (batch, keys // page))
    return Case("attention", shapes, "f16", {"paged": 1})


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
        SpeedBar("attention", CASES, mean=1.15, each=1.15),
        SpeedBar("attention, one query", [DECODING], mean=1),
    ],
    gpu=[
        *(
            GpuCase(
                attention((4, 16, 4096, 128), dtype="f16", causal=causal),
                share_of_peer=0.9,
                rehearsal=attention((1, 1, 128, 128), dtype="f16", causal=causal),
            )
            for causal in (0, 1)
        ),
        GpuCase(
            paged_decoding(16, 16, 4096), share_of_copy=0.8, rehearsal=paged_decoding(2, 2, 64)
        ),
    ],
)
