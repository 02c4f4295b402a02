"""Reductions, scans, softmax, sorting and the likelihood loss."""

from collections.abc import Callable, Sequence
from typing import Any

from ... import _core as wf
from ..._compiling import operator
from .table import (
    Call,
    Index,
    Rows,
    axis_of,
    constants,
    converter,
    flattened,
    need,
    position,
    reduce_axes,
    shape_of,
    sum_over,
    wide,
    wide_type,
)

Dims = int | Sequence[int] | None
NO_REDUCTION, MEAN = 0, 1


def rows_of(x: wf.Tensor, dims: Dims) -> Rows:
    """None, or an empty list, stands for every axis."""
    return Rows(x.shape, [dims] if isinstance(dims, int) else dims or range(x.rank))


def _reduction(reduce: Callable[..., wf.Expr]) -> Callable[..., wf.Tensor]:
    def convert(c: Call, x: wf.Tensor, dims: Dims = None, *_: Any, **__: Any) -> wf.Tensor:
        rows = rows_of(x, dims)

        def element(i: Index) -> wf.Expr:
            at, axes = rows.along(i)
            value = wf.cast(c.dtype, x[at])
            # A sum of bools is true if any is, however many there are.
            value = wf.cast(wf.i64, value) if c.dtype == wf.boolean else wide(value)
            return reduce(value, axes) if axes else value

        return c.result(element)

    return convert


converter("sum sum.dim_IntList")(_reduction(wf.reduce_sum))
converter("prod prod.dim_int")(_reduction(wf.reduce_prod))
converter("amax max")(_reduction(wf.reduce_max))
converter("amin min")(_reduction(wf.reduce_min))


@converter("any any.dim any.dims")
def _any(c: Call, x: wf.Tensor, dims: Dims = None, *_: Any) -> wf.Tensor:
    rows = rows_of(x, dims) if dims is None or isinstance(dims, int) else Rows(x.shape, dims)

    def element(i: Index) -> wf.Expr:
        at, axes = rows.along(i)
        truth = wf.cast(wf.u8, wf.cast(wf.boolean, x[at]))
        return wf.reduce_max(truth, axes) if axes else truth

    return c.result(element)


@converter("mean mean.dim")
def _mean(c: Call, x: wf.Tensor, dims: Dims = None, *_: Any, **__: Any) -> wf.Tensor:
    rows, dtype = rows_of(x, dims), wide_type(c.dtype)
    return c.result(lambda i: rows.average(rows.sum(i, lambda at: wf.cast(dtype, x[at]))))


def _best(reducer: Callable[[wf.DType], wf.Reducer], with_values: bool) -> Callable[..., Any]:
    def convert(c: Call, x: wf.Tensor, dim: int | None = None, *_: Any) -> Any:
        rows = rows_of(x, dim)

        def element(i: Index) -> list[wf.Expr]:
            at, axes = rows.along(i)
            place = flattened(axes, [rows.whole[d] for d in rows.dims])
            pair = [wide(x[at]), wf.cast(wf.i64, place)]
            value, where = wf.reduce(reducer(pair[0].dtype), pair, axes) if axes else pair
            return [wf.cast(x.dtype, value), where]

        both = c.stage(c.shape, element)
        return both if with_values else both[1]

    return convert


converter("max.dim")(_best(wf.Reducer.argmax, True))
converter("min.dim")(_best(wf.Reducer.argmin, True))
converter("argmax")(_best(wf.Reducer.argmax, False))
converter("argmin")(_best(wf.Reducer.argmin, False))


def _scan(reducer: Callable[[wf.DType], wf.Reducer]) -> Callable[..., wf.Tensor]:
    def convert(c: Call, x: wf.Tensor, dim: int, **_: Any) -> wf.Tensor:
        need(c.dtype != wf.boolean, "its result holds bools")
        # As in eager mode. A running sum in f32 is several percent off after ten million terms.
        in_f64 = c.dtype == wf.f32 and c.layout_of(0).device.type == "cpu"

        def element(i: Any) -> wf.Expr:
            value = wf.cast(wf.f64 if in_f64 else wide_type(c.dtype), wf.cast(c.dtype, x[i]))
            return wf.scan(reducer(value.dtype), [value], i[dim])[0] if x.rank else value

        return c.result(element)

    return convert


converter("cumsum")(_scan(wf.Reducer.sum))
converter("cumprod")(_scan(wf.Reducer.prod))


def _softmax(logarithm: bool) -> Callable[..., wf.Tensor]:
    def convert(c: Call, x: wf.Tensor, dim: int, *_: Any) -> wf.Tensor:
        rows = x if x.dtype == c.dtype else c.result(lambda i: x[i])
        layer = c.builder.log_softmax if logarithm else c.builder.softmax
        return c.reshaped(layer(c.reshaped(rows, c.shape or [1]), dim), c.shape)

    return convert


converter("_softmax")(_softmax(False))
converter("_log_softmax")(_softmax(True))


def shift_for(top: wf.Expr) -> wf.Expr:
    """What to subtract from scores with this maximum, so that a row of -inf gives zeros."""
    return wf.select(top > wf.lowest(top.dtype), top, 0)


@converter("_safe_softmax")
def _safe_softmax(c: Call, x: wf.Tensor, dim: int, *_: Any) -> wf.Tensor:
    rows, dtype = Rows(x.shape, [dim]), wide_type(c.dtype)

    def score(at: Index) -> wf.Expr:
        return wide(wf.cast(c.dtype, x[at]))

    def shift(row: Index) -> wf.Expr:
        at, axes = rows.along(row)
        top = wf.reduce(wf.Reducer.max_number(dtype), [score(at)], axes)[0] if axes else score(at)
        return shift_for(top)

    peak = c.stage(rows.shape, shift)
    e = c.stage(c.shape, lambda i: wf.fast_exp(score(i) - peak[rows.row_of(i)]))

    def inverse_total(row: Index) -> wf.Expr:
        total = rows.sum(row, e.__getitem__)
        return 1 / wf.select(total == 0, 1, total)

    gain = c.stage(rows.shape, inverse_total)
    return c.result(lambda i: e[i] * gain[rows.row_of(i)])


@converter("_softmax_backward_data")
def _softmax_backward(c: Call, dy: wf.Tensor, y: wf.Tensor, dim: int, _: Any) -> wf.Tensor:
    rows = Rows(y.shape, [dim])
    total = c.stage(rows.shape, lambda row: rows.sum(row, lambda at: wide(dy[at]) * wide(y[at])))
    return c.result(lambda i: wide(y[i]) * (wide(dy[i]) - total[rows.row_of(i)]))


@converter("_log_softmax_backward_data")
def _log_softmax_backward(c: Call, dy: wf.Tensor, y: wf.Tensor, dim: int, _: Any) -> wf.Tensor:
    rows = Rows(y.shape, [dim])
    total = c.stage(rows.shape, lambda row: rows.sum(row, lambda at: wide(dy[at])))
    return c.result(lambda i: wide(dy[i]) - wf.exp(wide(y[i])) * total[rows.row_of(i)])


def _from_library(c: Call, name: str, x: wf.Tensor, dim: int, **settings: Any) -> list[wf.Tensor]:
    """Sorting and selection have schedules of their own."""
    need(x.rank and x.dtype != wf.boolean, "its input is a scalar, or holds bools")
    axis = axis_of(dim, x.rank)
    constants([shape_of(x)[axis], *settings.values()])
    results = [wf.placeholder(c.name, c.shape, c.type_of(which)) for which in range(2)]
    c.builder.call(
        c.name,
        lambda target: operator(name, [x.shape], x.dtype, target, axis=axis, **settings),
        [x],
        results,
    )
    return results


@converter("sort sort.stable")
def _sort(
    c: Call, x: wf.Tensor, dim: int = -1, descending: bool = False, **_: Any
) -> list[wf.Tensor]:
    return _from_library(c, "sort", x, dim, descending=descending)


@converter("topk")
def _topk(
    c: Call, x: wf.Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any
) -> list[wf.Tensor]:
    return _from_library(c, "topk", x, dim, k=k, largest=largest)


class _Labels:
    """The targets of a likelihood loss, with the weight of each."""

    def __init__(self, x: wf.Tensor, target: wf.Tensor, weight: Any, ignored: Any) -> None:
        self.target, self.weight, self.ignored = target, weight, ignored
        self.shape = shape_of(x)[:-1]
        self.dtype = wide_type(x.dtype)

    def at(self, row: Index) -> wf.Expr:
        return position(self.target[row or [0] * self.target.rank])

    def weighed(self, row: Index, value: Any) -> wf.Expr:
        value = wf.cast(self.dtype, value)
        value = value if self.weight is None else value * wide(self.weight[self.at(row)])
        return wf.select(self.at(row) == self.ignored, 0, value)


@converter("nll_loss_forward")
def _nll_loss(
    c: Call, x: wf.Tensor, target: wf.Tensor, weight: Any, reduction: int, ignored: Any
) -> list[wf.Tensor]:
    labels = _Labels(x, target, weight, ignored)
    losses = c.stage(labels.shape, lambda row: labels.weighed(row, -x[[*row, labels.at(row)]]))
    if reduction == NO_REDUCTION and x.rank == 2:
        return [c.result(losses.__getitem__), c.result(lambda _: 0, 1)]
    row = reduce_axes(labels.shape)
    total = c.stage([], lambda _: sum_over(labels.weighed(row, 1), row))
    loss = c.result(lambda i: sum_over(losses[row], row) / (total[i] if reduction == MEAN else 1))
    return [loss, c.result(total.__getitem__, 1)]


@converter("nll_loss_backward")
def _nll_loss_backward(
    c: Call,
    dy: wf.Tensor,
    x: wf.Tensor,
    target: wf.Tensor,
    weight: Any,
    reduction: int,
    ignored: Any,
    total: wf.Tensor,
) -> wf.Tensor:
    labels = _Labels(x, target, weight, ignored)

    def slope(row: Index) -> wf.Expr:
        value = -wide(dy[row if reduction == NO_REDUCTION and row else [0] * dy.rank])
        return labels.weighed(row, value / wide(total[()]) if reduction == MEAN else value)

    slopes = c.stage(labels.shape, slope)
    return c.result(lambda i: wf.select(i[-1] == labels.at(i[:-1]), slopes[i[:-1]], 0))
