"""Causal attention in Triton, as its users write it, with every size known when compiling."""

from typing import Any

import triton
import triton.language as tl

from ..cases import Case
from .triton_kernels import Launch

LOG2_E = 1.4426950408889634


@triton.jit
def take_keys(
    state: tl.tuple,
    tiles: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    keys: tl.constexpr,
    width: tl.constexpr,
    scale: tl.constexpr,
    cut: tl.constexpr,
) -> Any:
    """Only the tiles that the diagonal cuts are masked."""
    peak, total, sums = state
    queries, position, k, v = tiles
    offsets = tl.arange(0, keys)[:, None] * width + tl.arange(0, width)[None, :]
    for first in range(begin, end, keys):
        scores = tl.dot(queries, tl.trans(tl.load(k + first * width + offsets)))
        if cut:
            seen = first + tl.arange(0, keys)[None, :] <= position[:, None]
            scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - higher[:, None])
        decay = tl.exp2(peak - higher)
        total = total * decay + tl.sum(weights, 1)
        sums = tl.dot(
            weights.to(queries.dtype), tl.load(v + first * width + offsets), sums * decay[:, None]
        )
        peak = higher
    return peak, total, sums


@triton.jit
def causal_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    y: tl.tensor,
    length: tl.constexpr,
    width: tl.constexpr,
    rows: tl.constexpr,
    keys: tl.constexpr,
    scale: tl.constexpr,
) -> None:
    head = tl.program_id(0) // (length // rows) * (length * width)
    top = tl.program_id(0) % (length // rows) * rows
    position = top + tl.arange(0, rows)
    own = head + position[:, None] * width + tl.arange(0, width)[None, :]
    tiles = (tl.load(q + own), position, k + head, v + head)
    state = (
        tl.full((rows,), -float("inf"), tl.float32),
        tl.zeros((rows,), tl.float32),
        tl.zeros((rows, width), tl.float32),
    )
    state = take_keys(state, tiles, 0, top, keys, width, scale, cut=False)
    _, total, sums = take_keys(state, tiles, top, top + rows, keys, width, scale, cut=True)
    tl.store(y + own, sums / total[:, None])


def launch_attention(case: Case, rows: int, keys: int, warps: int, stages: int) -> Launch:
    batch, heads, length, width = case.shapes[0]
    if length % rows or len(set(case.shapes)) > 1 or case.settings != {"causal": 1}:
        raise ValueError(f"the kernel does not serve {case}")
    sizes = {"length": length, "width": width, "rows": rows, "keys": keys}
    constants = sizes | {"scale": LOG2_E * width**-0.5}
    return Launch(causal_attention, batch * heads * length // rows, warps, constants, stages)


def attention_launches(case: Case, arch: str) -> dict[str, Launch]:
    """The usual choices for the chip, by name."""
    if arch == "gfx942":
        return {"128x64": launch_attention(case, 128, 64, 4, 1)}
    launches = {"128x64": launch_attention(case, 128, 64, 8, 3)}
    if arch == "sm_90":
        launches["128x128"] = launch_attention(case, 128, 128, 8, 3)
    return launches
