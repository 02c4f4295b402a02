"""Gathers and scatters. An index out of range is an error when the kernel runs."""

from collections.abc import Callable, Sequence
from typing import Any

from ... import _core as wf
from .._values import Size
from .table import (
    Call,
    Index,
    axis_of,
    converter,
    need,
    position,
    reduce_axes,
    replaced,
    same,
    shape_of,
    spread,
    wide,
)

Indices = Sequence[wf.Tensor | None]


@converter("embedding")
def _embedding(c: Call, table: wf.Tensor, indices: wf.Tensor, *_: Any) -> wf.Tensor:
    return c.result(lambda i: table[position(indices[i[:-1]]), i[-1]])


def _with_an_axis(c: Call, x: Any) -> Any:
    return c.reshaped(x, [1]) if isinstance(x, wf.Tensor) and not x.rank else x


@converter("index_select")
def _index_select(c: Call, x: wf.Tensor, dim: int, indices: wf.Tensor) -> wf.Tensor:
    x, indices = _with_an_axis(c, x), _with_an_axis(c, indices)
    d = axis_of(dim, x.rank)
    return c.result(lambda i: x[replaced(i or [0], d, position(indices[i[d] if i else 0]))])


@converter("gather")
def _gather(c: Call, x: wf.Tensor, dim: int, indices: wf.Tensor, **_: Any) -> wf.Tensor:
    x = _with_an_axis(c, x)
    d = axis_of(dim, x.rank)
    return c.result(lambda i: x[replaced(i or [0], d, position(indices[i]))])


class _Subscript:
    """x[indices], where each of them is a tensor of integers, or None for a whole axis."""

    def __init__(self, x: wf.Tensor, indices: Indices) -> None:
        self.whole = shape_of(x)
        self.given = {d: each for d, each in enumerate(indices) if each is not None}
        is_mask = any(each.dtype in (wf.boolean, wf.u8) for each in self.given.values())
        need(not is_mask, "the size of what a mask selects depends on its values")
        rank = max(each.rank for each in self.given.values())
        self.picked: list[Size] = [1] * rank  # The shape that they broadcast to.
        for each in self.given.values():
            for d, size in enumerate(shape_of(each), rank - each.rank):
                self.picked[d] = self.picked[d] if same(size, 1) else size
        self.others = [d for d in range(x.rank) if d not in self.given]
        adjacent = max(self.given) - min(self.given) < len(self.given)
        self.first = min(self.given) if adjacent else 0

    def joined(self, others: Index, picked: Index) -> list[Size]:
        """An index or a shape of the selection."""
        return [*others[: self.first], *picked, *others[self.first :]]

    def place(self, d: int, picked: Index) -> wf.Expr:
        at = position(spread(self.given[d], picked, self.picked))
        return wf.select(at < 0, at + self.whole[d], at)


@converter("index.Tensor")
def _index(c: Call, x: wf.Tensor, indices: Indices) -> wf.Tensor:
    s = _Subscript(x, indices)
    end = s.first + len(s.picked)

    def element(i: Index) -> wf.Expr:
        others = iter([*i[: s.first], *i[end:]])
        return x[
            [s.place(d, i[s.first : end]) if d in s.given else next(others) for d in range(x.rank)]
        ]

    return c.result(element)


def _update(old: wf.Expr, new: Any, axes: Sequence[wf.Var], to: Any, adds: bool) -> wf.Expr:
    """An element of a scatter: the last update that is sent to it, or it plus them all."""
    new = wf.cast(old.dtype, new)
    axes = axes or reduce_axes([1])
    if not adds:
        present = wf.Expr(True)
        last = wf.Reducer.last(old.dtype)
        return wf.scatter(last, [new, present], axes, to, initial=[old, present])[0]
    need(old.dtype != wf.boolean, "it adds bools")
    total = wf.Reducer.sum(wide(old).dtype)
    return wf.scatter(total, [wide(new)], axes, to, initial=[wide(old)])[0]


@converter("index_put")
def _index_put(
    c: Call, x: wf.Tensor, indices: Indices, values: wf.Tensor, accumulate: bool = False
) -> wf.Tensor:
    mask = indices[0]
    if len(indices) == 1 and mask and mask.dtype == wf.boolean and not values.rank:
        need(not accumulate, "it adds through a mask")
        return c.result(lambda i: wf.select(mask[i[: mask.rank]], values[()], x[i]))
    s = _Subscript(x, indices)
    shape = s.joined([s.whole[d] for d in s.others], s.picked)
    if values.rank > len(shape):
        values = c.reshaped(values, shape_of(values)[values.rank - len(shape) :])

    def element(i: Index) -> wf.Expr:
        axes = reduce_axes(s.picked)
        new = spread(values, s.joined([i[d] for d in s.others], axes), shape)
        return _update(x[i], new, axes, [(i[d], s.place(d, axes)) for d in s.given], accumulate)

    return c.result(element)


def _scatter(adds: bool) -> Callable[..., wf.Tensor]:
    def convert(c: Call, x: wf.Tensor, dim: int, indices: wf.Tensor, source: Any) -> wf.Tensor:
        if any(same(size, 0) for size in indices.shape):
            return x
        x, indices, source = (_with_an_axis(c, each) for each in (x, indices, source))
        along, sizes = axis_of(dim, x.rank), shape_of(indices)
        # Along an axis that the indices cover whole, each element looks only at its own updates.
        sent = [d for d in range(x.rank) if d == along or not same(sizes[d], x.shape[d])]

        def element(i: Index) -> wf.Expr:
            axes = dict(zip(sent, reduce_axes(sizes[d] for d in sent), strict=True))
            at = [axes.get(d, j) for d, j in enumerate(i)]
            to = [(i[d], position(indices[at]) if d == along else at[d]) for d in sent]
            new = source[at] if isinstance(source, wf.Tensor) else source
            return wf.cast(c.dtype, _update(x[i], new, list(axes.values()), to, adds))

        return c.reshaped(c.stage(x.shape, element), c.shape)

    return convert


converter("scatter.src scatter.value")(_scatter(False))
converter("scatter_add")(_scatter(True))


@converter("embedding_dense_backward")
def _embedding_backward(
    c: Call, dy: wf.Tensor, indices: wf.Tensor, _: Any, padding: Size, by_frequency: bool
) -> wf.Tensor:
    need(not by_frequency, "it scales by frequency")

    def element(i: Index) -> wf.Expr:
        axes = reduce_axes(shape_of(indices) or [1])
        at = axes[: indices.rank]
        row, term = position(indices[at]), wide(dy[[*at, i[1]]])
        kept = True if same(padding, -1) else row != padding
        return wf.scatter(wf.Reducer.sum(term.dtype), [term], axes, [(i[0], row)], where=kept)[0]

    return c.result(element)
