"""Operators that make tensors, copy them or look at them another way."""

from collections.abc import Sequence
from typing import Any

from ... import _core as wf
from .._values import Size, Unsupported
from .table import (
    Call,
    Index,
    axis_of,
    constants,
    converter,
    inverse,
    need,
    plain,
    product,
    replaced,
    same,
    same_shape,
    shape_of,
    spread,
    unflattened,
)


@converter("empty.memory_format empty_strided empty_permuted", is_free=True)
@converter("empty_like new_empty new_empty_strided", is_free=True, ignores=(0,))
@converter("zeros")
@converter("zeros_like new_zeros", ignores=(0,))
def _zeros(c: Call, *_: Any, **__: Any) -> wf.Tensor:
    return c.result(lambda i: 0)


@converter("ones")
@converter("ones_like new_ones", ignores=(0,))
def _ones(c: Call, *_: Any, **__: Any) -> wf.Tensor:
    return c.result(lambda i: 1)


@converter("full scalar_tensor")
@converter("full_like new_full fill.Scalar", ignores=(0,))
def _full(c: Call, *arguments: Any, **_: Any) -> wf.Tensor:
    return c.result(lambda i: arguments[-1])


@converter("arange.start arange.start_step")
def _arange(c: Call, start: Any, end: Any, step: Any = 1, **_: Any) -> wf.Tensor:
    is_whole = not any(
        x.dtype.is_float if isinstance(x, wf.Expr) else isinstance(x, float) for x in (start, step)
    )
    if is_whole:
        return c.result(lambda i: start + i[0] * step)
    need(c.dtype.is_float, "a range of integers has a start or a step that is not one")
    return c.result(lambda i: wf.cast(wf.f64, i[0]) * step + start)


@converter("arange")
def _count(c: Call, *_: Any, **__: Any) -> wf.Tensor:
    return c.result(lambda i: i[0])


@converter("prims::iota")
def _iota(c: Call, length: Size, *, start: Size, step: Size, **_: Any) -> wf.Tensor:
    return c.result(lambda i: start + i[0] * step)


@converter("alias detach expand", is_free=True)
@converter("clone _to_copy lift_fresh_copy prims::convert_element_type")
def _same_values(c: Call, x: wf.Tensor, *_: Any, **options: Any) -> wf.Tensor:
    need(not options.get("pin_memory"), "its result is pinned")
    if x.dtype == c.dtype and same_shape(x.shape, c.shape):
        return x
    # PyTorch wraps a float that a narrow integer cannot hold, where a cast would saturate.
    between = wf.i64 if x.dtype.is_float and c.dtype.is_integer and c.dtype.bytes < 4 else c.dtype
    return c.result(lambda i: wf.cast(between, spread(x, i, c.shape)))


@converter("copy fill.Tensor", ignores=(0,))
def _copy(c: Call, _: None, source: wf.Tensor, *__: Any) -> wf.Tensor:
    return _same_values(c, source)


@converter("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims", is_free=True)
def _view(c: Call, x: wf.Tensor, *_: Any) -> wf.Tensor:
    return c.reshaped(x, c.shape)


@converter("permute", is_free=True)
def _permute(c: Call, x: wf.Tensor, dims: Sequence[int]) -> wf.Tensor:
    return c.permuted(x, [axis_of(d, x.rank) for d in dims])


@converter("t transpose.int", is_free=True)
def _transpose(c: Call, x: wf.Tensor, first: int = 0, second: int = -1) -> wf.Tensor:
    a, b = axis_of(first, x.rank), axis_of(second, x.rank)
    return c.permuted(x, [b if d == a else a if d == b else d for d in range(x.rank)])


def _in_storage_order(c: Call, x: wf.Tensor, offset: Size | None) -> wf.Tensor:
    layout = c.arguments[0]
    is_known = layout.is_dense and (offset is None or not layout.is_borrowed)
    need(is_known, "it may reach storage outside its input")
    return c.permuted(x, layout.order)


def _filling_order(
    shape: Index, strides: Index, offset: Size | None, count: Size
) -> list[int] | None:
    """A view's axes, outermost first, if it is dense and has all `count` elements of a storage."""
    order = [d for d, size in enumerate(shape) if same(size, 1)]
    step: Size = 1
    while later := [d for d in range(len(shape)) if d not in order and same(strides[d], step)]:
        order.insert(0, later[0])
        step = shape[later[0]] * step
    starts = offset is None or same(offset, 0)
    return order if starts and len(order) == len(shape) and same(step, count) else None


@converter("as_strided", is_free=True)
def _as_strided(
    c: Call, x: wf.Tensor, _: Any, strides: Index, offset: Size | None = None
) -> wf.Tensor:
    stored = _in_storage_order(c, x, offset)
    count = product(shape_of(stored))
    if (order := _filling_order(c.shape, strides, offset, count)) is not None:
        return c.permuted(c.reshaped(stored, [c.shape[d] for d in order]), inverse(order))
    [first, count] = constants([0 if offset is None else offset, count])
    reach = sum((n - 1) * step for n, step in map(constants, zip(c.shape, strides, strict=True)))
    need(first + reach < count, "it may reach storage outside its input")

    def element(i: Index) -> wf.Expr:
        place = first + sum(j * step for j, step in zip(i, strides, strict=True))
        return stored[unflattened(place, shape_of(stored))]

    return c.result(element)


@converter("as_strided_scatter")
def _as_strided_scatter(
    c: Call, x: wf.Tensor, source: wf.Tensor, _: Any, strides: Index, offset: Size | None = None
) -> wf.Tensor:
    shape = shape_of(_in_storage_order(c, x, offset))
    order = _filling_order(shape_of(source), strides, offset, product(shape))
    if order is None:
        raise Unsupported("it replaces only part of its input")
    stored = c.reshaped(c.permuted(source, order), shape)
    return c.permuted(stored, inverse(c.arguments[0].order))


def _from_start(place: Size | None, size: Size, otherwise: Size) -> Size:
    """A slice's bound, which counts from the end if it is negative."""
    if place is None:
        return otherwise
    if isinstance(place, int):
        return place if place >= 0 else plain(wf.max(size + place, 0))
    return wf.select(place < 0, wf.max(size + place, 0), place)


@converter("slice.Tensor", is_free=True)
def _slice(
    c: Call, x: wf.Tensor, dim: int = 0, start: Size | None = None, end: Any = None, step: Size = 1
) -> wf.Tensor:
    if same_shape(x.shape, c.shape):
        return x
    d = axis_of(dim, x.rank)
    first = _from_start(start, shape_of(x)[d], 0)
    return c.result(lambda i: x[replaced(i, d, first + i[d] * step)])


@converter("select.int", is_free=True)
def _select(c: Call, x: wf.Tensor, dim: int, index: Size) -> wf.Tensor:
    d = axis_of(dim, x.rank)
    at = _from_start(index, shape_of(x)[d], 0)
    return c.result(lambda i: x[[*i[:d], at, *i[d:]]])


@converter("split.Tensor split_with_sizes", is_free=True)
def _split(c: Call, x: wf.Tensor, _: Any, dim: int = 0) -> list[wf.Tensor]:
    d = axis_of(dim, x.rank)

    def part(which: int) -> wf.Tensor:
        first = sum(shape[d] for shape in c.shapes[:which])
        return c.result(lambda i: x[replaced(i, d, first + i[d])], which)

    return [part(which) for which in range(len(c.shapes))]


@converter("diagonal", is_free=True)
def _diagonal(c: Call, x: wf.Tensor, offset: int = 0, first: int = 0, second: int = 1) -> wf.Tensor:
    shifts = {axis_of(first, x.rank): max(-offset, 0), axis_of(second, x.rank): max(offset, 0)}

    def element(i: Index) -> wf.Expr:
        rest = iter(i)
        return x[[i[-1] + shifts[d] if d in shifts else next(rest) for d in range(x.rank)]]

    return c.result(element)


@converter("unfold", is_free=True)
def _unfold(c: Call, x: wf.Tensor, dim: int, size: int, step: int) -> wf.Tensor:
    if not x.rank:
        return c.reshaped(x, c.shape)
    d = axis_of(dim, x.rank)
    return c.result(lambda i: x[replaced(i[:-1], d, i[d] * step + i[-1])])


@converter("flip")
def _flip(c: Call, x: wf.Tensor, dims: Sequence[int]) -> wf.Tensor:
    flipped = {axis_of(d, x.rank) for d in dims}
    return c.result(
        lambda i: x[[c.shape[d] - 1 - j if d in flipped else j for d, j in enumerate(i)]]
    )


@converter("repeat")
def _repeat(c: Call, x: wf.Tensor, _: Any) -> wf.Tensor:
    first = len(c.shape) - x.rank
    return c.result(lambda i: x[[j % n for j, n in zip(i[first:], shape_of(x), strict=True)]])


@converter("cat")
def _cat(c: Call, tensors: Sequence[wf.Tensor], dim: int = 0) -> wf.Tensor:
    d = axis_of(dim, len(c.shape))
    # An empty vector may stand beside tensors of any rank.
    parts = [x for x in tensors if x.rank == len(c.shape) and not same(x.shape[d], 0)]
    if len(parts) == 1:
        return _same_values(c, parts[0])
    need(len(parts) <= 256, "it joins over 256 tensors")

    def element(i: Index) -> wf.Expr:
        starts = [sum(shape_of(x)[d] for x in parts[:k]) for k in range(len(parts))]
        values = [
            wf.cast(c.dtype, x[replaced(i, d, i[d] - start)])
            for x, start in zip(parts, starts, strict=True)
        ]
        value = values[-1]
        for earlier, end in zip(values[-2::-1], starts[:0:-1], strict=True):
            value = wf.select(i[d] < end, earlier, value)
        return value

    return c.result(element)


@converter("constant_pad_nd")
def _pad(c: Call, x: wf.Tensor, pads: Sequence[Size], value: Any = 0) -> wf.Tensor:
    def element(i: Index) -> wf.Expr:
        index, inside = list(i), wf.Expr(True)
        for k in range(len(pads) // 2):
            d = x.rank - 1 - k
            index[d] = i[d] - pads[2 * k]
            if not same(pads[2 * k], 0) or not same(pads[2 * k + 1], 0):
                inside &= (index[d] >= 0) & (index[d] < x.shape[d])
        return wf.select(inside, x[index], wf.cast(c.dtype, value))

    return c.result(element)


@converter("slice_scatter")
def _slice_scatter(
    c: Call,
    x: wf.Tensor,
    source: wf.Tensor,
    dim: int = 0,
    start: Size | None = None,
    end: Any = None,
    step: Size = 1,
) -> wf.Tensor:
    d = axis_of(dim, x.rank)
    length = shape_of(source)[d]
    if same(length, 0) or same(length, c.shape[d]):
        return _same_values(c, x if same(length, 0) else source)
    first = _from_start(start, c.shape[d], 0)

    def element(i: Index) -> wf.Expr:
        offset = i[d] - first
        inside = (offset >= 0) & (offset < length * step) & (offset % step == 0)
        return wf.select(inside, wf.cast(c.dtype, source[replaced(i, d, offset // step)]), x[i])

    return c.result(element)


@converter("select_scatter")
def _select_scatter(c: Call, x: wf.Tensor, source: wf.Tensor, dim: int, index: Size) -> wf.Tensor:
    d = axis_of(dim, x.rank)
    at = _from_start(index, c.shape[d], 0)
    return c.result(
        lambda i: wf.select(i[d] == at, wf.cast(c.dtype, source[[*i[:d], *i[d + 1 :]]]), x[i])
    )
