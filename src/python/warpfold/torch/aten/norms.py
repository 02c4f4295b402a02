"""Variances and normalisations. Their statistics are f32 or f64."""

from collections.abc import Sequence
from typing import Any

from ... import _core as wf
from .reductions import Dims, rows_of
from .table import Body, Call, Index, Rows, constants, converter, need, sum_each, wide, wide_type


class _Moments:
    """Each row's mean and variance, kept accurate where the mean is far larger than the deviation.

    One float cannot hold such a mean closely enough, so it is an origin and a small offset.
    """

    def __init__(self, c: Call, x: wf.Tensor, rows: Rows) -> None:
        self.x, self.rows = x, rows
        self.origin = c.stage(
            rows.shape, lambda row: rows.average(rows.sum(row, lambda at: wide(x[at])))
        )

        def rest(row: Index) -> list[wf.Expr]:
            at, axes = rows.along(row)
            distance = wide(x[at]) - self.origin[row]
            offset, square = map(rows.average, sum_each([distance, distance * distance], axes))
            return [offset, wf.max(wf.fma(-offset, offset, square), 0)]

        self.offset, self.variance = c.stage(rows.shape, rest)

    def mean(self, row: Index) -> wf.Expr:
        origin, offset = self.origin[row], self.offset[row]
        return wf.select(wf.is_nan(offset), origin, origin + offset)  # The origin may be infinite.

    def centred(self, i: Index) -> Any:
        row = self.rows.row_of(i)
        return wide(self.x[i]) - self.origin[row] - self.offset[row]

    def corrected_variance(self, row: Index, correction: Any) -> Any:
        count = wf.cast(self.variance.dtype, self.rows.length)
        return self.variance[row] * (count / wf.max(count - correction, 0))


def _gain(c: Call, variance: wf.Tensor, eps: Any) -> Any:
    dtype = wide_type(variance.dtype)
    return c.stage(variance.shape, lambda i: 1 / wf.sqrt(wide(variance[i]) + wf.cast(dtype, eps)))


def _scaled(value: wf.Expr, factor: Any, at: Index) -> wf.Expr:
    return value if factor is None else value * wf.cast(value.dtype, factor[at])


def _shifted(value: wf.Expr, term: Any, at: Index) -> wf.Expr:
    return value if term is None else value + wf.cast(value.dtype, term[at])


@converter("var.correction var_mean.correction")
def _var(
    c: Call, x: wf.Tensor, dims: Dims = None, *, correction: Any = None, **_: Any
) -> list[wf.Tensor]:
    rows = rows_of(x, dims)
    moments = _Moments(c, x, rows)
    lost = 1 if correction is None else correction
    bodies: list[Body] = [
        lambda i: moments.corrected_variance(rows.row_of(i), lost),
        lambda i: moments.mean(rows.row_of(i)),
    ]
    return [c.result(bodies[which], which) for which in range(len(c.results))]


@converter("native_layer_norm")
def _layer_norm(
    c: Call, x: wf.Tensor, over: Sequence[Any], weight: Any, bias: Any, eps: float
) -> list[wf.Tensor]:
    first = x.rank - len(over)
    rows = Rows(x.shape, range(first, x.rank))
    need(not c.layout_of(0).is_empty, "its rows are empty")
    moments = _Moments(c, x, rows)
    gain = _gain(c, moments.variance, eps)

    def element(i: Index) -> wf.Expr:
        normal = moments.centred(i) * gain[i[:first]]
        return _shifted(_scaled(normal, weight, i[first:]), bias, i[first:])

    return [
        c.result(element),
        c.result(lambda i: moments.mean(i[:first]), 1),
        c.result(lambda i: gain[i[:first]], 2),
    ]


def _wanted(c: Call, mask: Sequence[bool], bodies: Sequence[Body]) -> list[wf.Tensor | None]:
    return [c.result(body, k) if mask[k] else None for k, body in enumerate(bodies)]


def _sums(c: Call, rows: Rows, gradient: Body, normal: Body) -> Any:
    """For each row, the sums of a gradient and of its product with the normalised input."""

    def both(row: Index) -> list[wf.Expr]:
        at, axes = rows.along(row)
        return sum_each([gradient(at), gradient(at) * normal(at)], axes)

    return c.stage(rows.shape, both)


@converter("native_layer_norm_backward", ignores=(6,))
def _layer_norm_backward(
    c: Call,
    dy: wf.Tensor,
    x: wf.Tensor,
    over: Sequence[Any],
    mean: wf.Tensor,
    gain: wf.Tensor,
    weight: Any,
    _: None,
    mask: Sequence[bool],
) -> list[wf.Tensor | None]:
    first = x.rank - len(over)
    rows, columns = Rows(x.shape, range(first, x.rank)), Rows(x.shape, range(first))

    def of_row(statistic: wf.Tensor, i: Index) -> wf.Expr:
        return wide(statistic[[*i[:first], *[0] * len(over)]])

    def normal(i: Index) -> wf.Expr:
        return (wide(x[i]) - of_row(mean, i)) * of_row(gain, i)

    def weighed(i: Index) -> wf.Expr:
        return _scaled(wide(dy[i]), weight, i[first:])

    plain, along = _sums(c, rows, weighed, normal)
    dbias, dweight = _sums(c, columns, lambda i: wide(dy[i]), normal)

    def dx(i: Index) -> wf.Expr:
        common = rows.average(plain[i[:first]]) + normal(i) * rows.average(along[i[:first]])
        return (weighed(i) - common) * of_row(gain, i)

    return _wanted(c, mask, [dx, dweight.__getitem__, dbias.__getitem__])


def _channels(x: wf.Tensor) -> Rows:
    return Rows(x.shape, [0, *range(2, x.rank)])


def _by_channel(c: Call, centred: Body, gain: wf.Tensor, weight: Any, bias: Any) -> wf.Tensor:
    scale = c.stage(gain.shape, lambda i: _scaled(gain[i], weight, i))
    return c.result(lambda i: _shifted(centred(i) * scale[i[1]], bias, i[1:2]))


@converter("_native_batch_norm_legit_no_training")
def _fixed_batch_norm(
    c: Call, x: wf.Tensor, weight: Any, bias: Any, mean: Any, variance: Any, _: Any, eps: float
) -> list[wf.Tensor]:
    gain = _gain(c, variance, eps)
    y = _by_channel(c, lambda i: wide(x[i]) - wide(mean[i[1]]), gain, weight, bias)
    return [y, c.result(mean.__getitem__, 1), c.result(gain.__getitem__, 2)]


@converter("_native_batch_norm_legit_functional")
def _batch_norm(
    c: Call,
    x: wf.Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> list[wf.Tensor]:
    if not training:
        need(mean is not None, "it has no statistics")
        return [*_fixed_batch_norm(c, x, weight, bias, mean, variance, None, eps), mean, variance]
    moments = _Moments(c, x, _channels(x))
    gain = _gain(c, moments.variance, eps)
    results = [
        _by_channel(c, moments.centred, gain, weight, bias),
        c.result(moments.mean, 1),
        c.result(gain.__getitem__, 2),
    ]

    def updated(running: wf.Tensor, current: Body, which: int) -> wf.Tensor:
        return c.result(lambda i: current(i) * momentum + wide(running[i]) * (1 - momentum), which)

    if mean is not None:
        results.append(updated(mean, moments.mean, 3))
        results.append(updated(variance, lambda i: moments.corrected_variance(i, 1), 4))
    return results


@converter("_native_batch_norm_legit.no_stats")
def _batch_norm_alone(c: Call, x: wf.Tensor, weight: Any, bias: Any, *rest: Any) -> list[wf.Tensor]:
    return _batch_norm(c, x, weight, bias, None, None, *rest)


@converter("native_batch_norm_backward")
def _batch_norm_backward(
    c: Call,
    dy: wf.Tensor,
    x: wf.Tensor,
    weight: Any,
    running_mean: Any,
    running_variance: Any,
    saved_mean: Any,
    saved_gain: Any,
    training: bool,
    eps: float,
    mask: Sequence[bool],
) -> list[wf.Tensor | None]:
    rows = _channels(x)
    mean = saved_mean if training else running_mean
    gain = saved_gain if training else _gain(c, running_variance, eps)

    def normal(i: Index) -> wf.Expr:
        return (wide(x[i]) - wide(mean[i[1]])) * wide(gain[i[1]])

    dbias, dweight = _sums(c, rows, lambda i: wide(dy[i]), normal)

    def dx(i: Index) -> wf.Expr:
        value = wide(dy[i])
        if training:
            value -= rows.average(dbias[i[1]]) + normal(i) * rows.average(dweight[i[1]])
        return value * _scaled(wide(gain[i[1]]), weight, i[1:2])

    return _wanted(c, mask, [dx, dweight.__getitem__, dbias.__getitem__])


@converter("native_group_norm")
def _group_norm(c: Call, x: wf.Tensor, weight: Any, bias: Any, *rest: Any) -> list[wf.Tensor]:
    batch, channels, _, groups, eps = rest
    need(not c.layout_of(0).is_empty, "its groups are empty")
    width = constants([channels])[0] // groups
    grouped = c.reshaped(x, [batch, groups, width, *c.shape[2:]])
    moments = _Moments(c, grouped, Rows(grouped.shape, range(2, grouped.rank)))
    gain = _gain(c, moments.variance, eps)

    def element(i: Index) -> wf.Expr:
        channel = [i[1] * width + i[2]]
        value = _shifted(_scaled(moments.centred(i) * gain[i[:2]], weight, channel), bias, channel)
        return wf.cast(c.dtype, value)

    y = c.reshaped(c.stage(grouped.shape, element), c.shape)
    return [y, c.result(moments.mean, 1), c.result(gain.__getitem__, 2)]
