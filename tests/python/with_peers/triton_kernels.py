"""Kernels as people write them in Triton, to try the checker on its code."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def softmax(y, x, stride, columns, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * stride + at, at < columns, other=-float("inf")).to(tl.float32)
    powers = tl.exp(values - tl.max(values))
    tl.store(y + row * columns + at, powers / tl.sum(powers), at < columns)


@triton.jit
def persistent_softmax(y, x, rows, columns, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=3):
        values = tl.load(x + row * columns + at, at < columns, other=-float("inf"))
        powers = tl.exp(values - tl.max(values))
        tl.store(y + row * columns + at, powers / tl.sum(powers), at < columns)


@triton.jit
def layer_norm(y, x, scale, bias, columns, epsilon, BLOCK: tl.constexpr):
    x += tl.program_id(0) * columns
    y += tl.program_id(0) * columns
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        sums += tl.load(x + at, at < columns, other=0.0)
    mean = tl.sum(sums) / columns
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        centred = tl.where(at < columns, tl.load(x + at, at < columns) - mean, 0.0)
        squares += centred * centred
    factor = 1 / tl.sqrt(tl.sum(squares) / columns + epsilon)
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        result = (tl.load(x + at, at < columns) - mean) * factor * tl.load(scale + at, at < columns)
        if bias is not None:
            result += tl.load(bias + at, at < columns)
        tl.store(y + at, result, at < columns)


@triton.jit
def layer_norm_backward(dx, dscale, locks, dy, x, scale, columns, BLOCK: tl.constexpr):
    """Each row adds its part of the scale's gradient to one of two sums, under that sum's lock."""
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    inside = at < columns
    values = tl.load(x + row * columns + at, inside, other=0.0)
    gradient = tl.load(dy + row * columns + at, inside, other=0.0)
    centred = tl.where(inside, values - tl.sum(values) / columns, 0.0)
    factor = tl.rsqrt(tl.sum(centred * centred) / columns)
    normal = centred * factor
    scaled = gradient * tl.load(scale + at, inside, other=0.0)
    along = (normal * tl.sum(normal * scaled) + tl.sum(scaled)) / columns
    tl.store(dx + row * columns + at, (scaled - along) * factor, inside)

    group = row % 2
    if locks is not None:
        while tl.atomic_cas(locks + group, 0, 1) == 1:
            pass
    sums = dscale + group * columns + at
    tl.store(sums, tl.load(sums, inside) + gradient * normal, inside)
    if locks is not None:
        tl.debug_barrier()
        tl.atomic_xchg(locks + group, 0)


@triton.jit
def cumsum(y, x, columns, BLOCK: tl.constexpr):
    at = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < columns
    tl.store(y + at, tl.cumsum(tl.load(x + at, inside, other=0)), inside)


@triton.jit
def histogram(counts, x, BINS: tl.constexpr, BLOCK: tl.constexpr):
    values = tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.atomic_add(counts + tl.arange(0, BINS), tl.histogram(values, BINS))


@triton.jit
def scatter(sums, peaks, ids, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    places, values = tl.load(ids + at, at < n), tl.load(x + at, at < n)
    tl.atomic_add(sums + places, values, at < n, sem="relaxed")
    tl.atomic_max(peaks + places, values, at < n)


@triton.jit
def transpose(y, x, rows, columns, TILE: tl.constexpr):
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)
    j = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = (i[:, None] < rows) & (j[None, :] < columns)
    tile = tl.load(x + i[:, None] * columns + j[None, :], inside)
    tl.store(y + j[:, None] * rows + i[None, :], tl.trans(tile), tl.trans(inside))


@triton.jit
def argmax(y, x, columns, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * columns + at, at < columns, other=-float("inf"))
    tl.store(y + row, tl.argmax(values, 0))


@triton.jit
def sort(x, BLOCK: tl.constexpr):
    at = x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(at, tl.sort(tl.load(at)))


@triton.jit
def dropout(y, x, n, p, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    keep = tl.rand(seed, at) > p
    tl.store(y + at, tl.where(keep, tl.load(x + at, at < n) / (1 - p), 0.0), at < n)


@triton.jit
def activation(y, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + at, at < n).to(tl.float32)
    result = tl.erf(v) + libdevice.tanh(v) + tl.sigmoid(v) + tl.sin(v) + tl.log(1 + v * v)
    tl.store(y + at, result, at < n)


@triton.jit
def product(
    c, a, b, m, n, k, a_row, a_step, b_step, b_column, SIDE: tl.constexpr, DEPTH: tl.constexpr
):
    i = tl.program_id(0) * SIDE + tl.arange(0, SIDE)[:, None]
    j = tl.program_id(1) * SIDE + tl.arange(0, SIDE)[None, :]
    sums = tl.zeros([SIDE, SIDE], c.dtype.element_ty)
    for first in range(0, k, DEPTH):
        at = first + tl.arange(0, DEPTH)
        left = tl.load(a + i * a_row + at[None, :] * a_step, (i < m) & (at[None, :] < k), 0.0)
        right = tl.load(b + at[:, None] * b_step + j * b_column, (at[:, None] < k) & (j < n), 0.0)
        sums = tl.dot(left, right, sums, out_dtype=c.dtype.element_ty)
    tl.store(c + i * n + j, sums, (i < m) & (j < n))


@triton.jit
def causal_attention(y, q, k, v, scale, WIDTH: tl.constexpr, TILE: tl.constexpr):
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)
    d = tl.arange(0, WIDTH)[None, :]
    queries = tl.load(q + i[:, None] * WIDTH + d)
    peak, total = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.float32)
    sums = tl.zeros([TILE, WIDTH], tl.float32)
    for first in range(0, (tl.program_id(0) + 1) * TILE, TILE):
        j = first + tl.arange(0, TILE)
        scores = tl.dot(queries, tl.trans(tl.load(k + j[:, None] * WIDTH + d))) * scale
        scores = tl.where(j[None, :] <= i[:, None], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        values = tl.load(v + j[:, None] * WIDTH + d)
        sums = tl.dot(shares.to(values.dtype), values, sums * decay[:, None])
        peak, total = higher, total * decay + tl.sum(shares, 1)
    tl.store(y + i[:, None] * WIDTH + d, sums / total[:, None])


@triton.jit
def product_of_descriptors(c, a, b, k, SIDE: tl.constexpr, DEPTH: tl.constexpr):
    top, left = tl.program_id(0) * SIDE, tl.program_id(1) * SIDE
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, k, DEPTH):
        total = tl.dot(a.load([top, start]), b.load([start, left]), total)
    c.store([top, left], total)
