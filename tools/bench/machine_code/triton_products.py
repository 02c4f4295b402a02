"""Products in Triton, as its users write them, with every size known and no bounds to test."""

from typing import Any

import triton
import triton.language as tl

from ..cases import Case
from .triton_kernels import Launch

ROWS_OF_GROUP = tl.constexpr(8)


@triton.jit
def tile_of_block(n: tl.constexpr, rows: tl.constexpr, columns: tl.constexpr) -> Any:
    """Blocks that run at once share their operands in the cache."""
    group = ROWS_OF_GROUP * (n // columns)
    block = tl.program_id(0)
    down = block // group * ROWS_OF_GROUP + block % ROWS_OF_GROUP
    return down * rows, block % group // ROWS_OF_GROUP * columns


@triton.jit
def product(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    n: tl.constexpr,
    k: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    top, left = tile_of_block(n, rows, columns)
    i = top + tl.arange(0, rows)[:, None]
    j = left + tl.arange(0, columns)[None, :]
    a += i * k + tl.arange(0, depth)[None, :]
    b += tl.arange(0, depth)[:, None] * n + j
    total = tl.zeros((rows, columns), tl.float32)
    for _ in range(k // depth):
        total = tl.dot(tl.load(a), tl.load(b), total)
        a += depth
        b += depth * n
    tl.store(c + i * n + j, total)


@triton.jit
def product_of_maps(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    c: tl.tensor,
    n: tl.constexpr,
    k: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    top, left = tile_of_block(n, rows, columns)
    total = tl.zeros((rows, columns), tl.float32)
    for start in range(0, k, depth):
        total = tl.dot(a.load([top, start]), b.load([start, left]), total)
    i = top + tl.arange(0, rows)[:, None]
    tl.store(c + i * n + left + tl.arange(0, columns)[None, :], total)


def launch_product(
    case: Case, tile: tuple[int, int, int], warps: int, stages: int, *, maps: bool = False
) -> Launch:
    (m, k), (_, n) = case.shapes
    rows, columns, depth = tile
    if m % (rows * ROWS_OF_GROUP.value) or n % columns or k % depth:
        raise ValueError(f"the tiles do not divide {case}")
    constants = {"n": n, "k": k, "rows": rows, "columns": columns, "depth": depth}
    boxes = {"a": (rows, depth), "b": (depth, columns)} if maps else {}
    kernel = product_of_maps if maps else product
    return Launch(kernel, m // rows * (n // columns), warps, constants, stages, boxes)


def product_launches(case: Case, arch: str) -> dict[str, Launch]:
    """The usual choices for a large product on the chip, by name."""
    if arch == "gfx942":
        return {
            "256x256x64": launch_product(case, (256, 256, 64), 8, 2),
            "128x128x64": launch_product(case, (128, 128, 64), 4, 2),
        }
    launches = {"128x256x64": launch_product(case, (128, 256, 64), 8, 3)}
    if arch == "sm_90":
        launches["128x256x64 TMA"] = launch_product(case, (128, 256, 64), 8, 3, maps=True)
    return launches
