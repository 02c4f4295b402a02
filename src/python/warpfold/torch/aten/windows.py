"""Convolutions and pools."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ... import _core as wf
from .._values import Size
from .table import (
    Body,
    Call,
    Index,
    Rows,
    constants,
    converter,
    flattened,
    need,
    product,
    reduce_axes,
    shape_of,
    wide,
    wide_type,
)

Setting = Sequence[int] | int


def _each(setting: Setting, rank: int) -> list[int]:
    """One number stands for all the spatial axes."""
    values = constants([setting] if isinstance(setting, int) else setting)
    return values * rank if len(values) == 1 else values


@dataclass
class _Window:
    taps: list[int]
    strides: list[int]
    pads: list[int]
    dilations: list[int]

    @classmethod
    def of(cls, taps: list[int], strides: Setting, pads: Setting, dilations: Setting) -> "_Window":
        return cls(taps, *(_each(x, len(taps)) for x in (strides or taps, pads, dilations)))

    @property
    def settings(self) -> dict[str, Any]:
        pads = {"pads_before": self.pads, "pads_after": self.pads}
        return {"strides": self.strides, "dilations": self.dilations, **pads}

    @property
    def reaches(self) -> list[int]:
        """From the first tap to the last."""
        return [(n - 1) * step for n, step in zip(self.taps, self.dilations, strict=True)]

    def pixel(self, output: Index, taps: Index, image: Index) -> tuple[list[Size], wf.Expr]:
        """Where some taps of an output's window fall, and whether that is in the image."""
        places, inside = [], wf.Expr(True)
        for d, size in enumerate(image):
            at = output[d] * self.strides[d] + taps[d] * self.dilations[d] - self.pads[d]
            places.append(at)
            inside = inside & (at >= 0) & (at < size)
        return places, inside


def _add_bias(c: Call, y: wf.Tensor, bias: Any) -> wf.Tensor:
    return c.result(lambda i: y[i] if bias is None else y[i] + wide(bias[i[1]]))


def _conv(
    c: Call, x: wf.Tensor, weights: wf.Tensor, window: _Window, groups: int, extra: Any = None
) -> wf.Tensor:
    """With `extra`, the padding of its output, it is transposed. Sums of halves stay in f32."""
    if x.rank == 3:  # The fast schedules are for two spatial axes.
        x, weights = (c.reshaped(t, [*t.shape[:2], 1, t.shape[2]]) for t in (x, weights))
        flat = [1, *window.taps], [1, *window.strides], [0, *window.pads], [1, *window.dilations]
        y = _conv(c, x, weights, _Window(*flat), groups, extra and [0, *extra])
        return c.reshaped(y, [*y.shape[:2], y.shape[3]])
    settings = {"groups": groups, "result": wide_type(x.dtype), **window.settings}
    if extra is None:
        return c.builder.conv(x, weights, **settings)
    return c.builder.conv_transpose(x, weights, output_padding=extra, **settings)


@converter("convolution")
def _convolution(c: Call, x: wf.Tensor, weights: wf.Tensor, bias: Any, *rest: Any) -> wf.Tensor:
    strides, pads, dilations, transposed, extra, groups = rest
    need(c.dtype.is_float, "it holds integers")
    window = _Window.of(constants(shape_of(weights)[2:]), strides, pads, dilations)
    extra = _each(extra, x.rank - 2) if transposed else None
    return _add_bias(c, _conv(c, x, weights, window, constants([groups])[0], extra), bias)


def _image_gradient(
    c: Call, dy: wf.Tensor, weights: wf.Tensor, window: _Window, groups: int, image: Index
) -> wf.Tensor:
    filters, channels = constants(shape_of(weights)[:2])
    pads = [reach - pad for reach, pad in zip(window.reaches, window.pads, strict=True)]
    if max(window.strides) == 1 and min(pads) >= 0:
        # It is a convolution too, by the filters turned round.
        width = filters // groups

        def turned(i: Index) -> wf.Expr:
            taps = [n - 1 - tap for n, tap in zip(window.taps, i[2:], strict=True)]
            return weights[[i[0] // channels * width + i[1], i[0] % channels, *taps]]

        flipped = c.stage([channels * groups, width, *window.taps], turned)
        back = _Window(window.taps, window.strides, pads, window.dilations)
        return _conv(c, dy, flipped, back, groups)
    # The last rows of the image may lie in no window. They are padded for, and cropped if need be.
    spans = zip(image, shape_of(dy)[2:], window.strides, window.reaches, window.pads, strict=True)
    missed = [n - ((m - 1) * stride + reach + 1 - 2 * pad) for n, m, stride, reach, pad in spans]
    extra = [n if isinstance(n, int) else window.strides[d] - 1 for d, n in enumerate(missed)]
    return _conv(c, dy, weights, window, groups, extra)


def _weight_gradient(c: Call, dy: wf.Tensor, x: wf.Tensor, window: _Window, groups: int) -> Any:
    """A product of the gradient's pixels with the patches of the image that they came from."""
    batch, filters, *outputs = shape_of(dy)
    width, channels = filters // groups, shape_of(x)[1] // groups
    depth, taps = product([batch, *outputs]), product(window.taps)

    def patch(i: Index) -> wf.Expr:
        n, *output = i[1 : x.rank]
        pixel, inside = window.pixel(output, i[x.rank : -1], shape_of(x)[2:])
        return wf.select(inside, x[[n, i[0] * channels + i[-1], *pixel]], wf.cast(x.dtype, 0))

    patches = c.stage([groups, batch, *outputs, *window.taps, channels], patch)
    grouped = c.reshaped(dy, [batch, groups, width, *outputs])
    pixels = c.permuted(grouped, [1, 0, *range(3, grouped.rank), 2])
    sums = c.builder.matmul(
        c.permuted(c.reshaped(pixels, [groups, depth, width]), [0, 2, 1]),
        c.reshaped(patches, [groups, depth, taps * channels]),
    )
    shape: list[Size] = [filters, *window.taps, channels]
    by_tap = c.reshaped(sums, shape)
    return c.permuted(by_tap, [0, x.rank - 1, *range(1, x.rank - 1)])


@converter("convolution_backward")
def _convolution_backward(
    c: Call, dy: wf.Tensor, x: wf.Tensor, weights: wf.Tensor, _: Any, *rest: Any
) -> list[wf.Tensor | None]:
    strides, pads, dilations, transposed, _, groups, mask = rest
    need(not c.arguments[0].is_empty and not c.arguments[1].is_empty, "a tensor is empty")
    window = _Window.of(constants(shape_of(weights)[2:]), strides, pads, dilations)
    constants([groups])
    dx = dweights = dbias = None
    if mask[0]:
        if transposed:
            sums = _conv(c, dy, weights, window, groups)
        else:
            sums = _image_gradient(c, dy, weights, window, groups, shape_of(x)[2:])
        dx = c.result(sums.__getitem__)
    if mask[1]:
        dweights = _weight_gradient(c, *((x, dy) if transposed else (dy, x)), window, groups)
    if mask[2]:
        rows = Rows(dy.shape, [0, *range(2, dy.rank)])
        dbias = c.result(lambda i: rows.sum(i, lambda at: wide(dy[at])), 2)
    return [dx, dweights, dbias]


def _pooled(c: Call, x: wf.Tensor, layer: Any, window: _Window, **edges: bool) -> wf.Tensor:
    """A pool's input may lack the axis of the batch."""
    images = c.reshaped(x, [1, *x.shape]) if x.rank == 3 else x
    y = layer(images, window.taps, **edges, **window.settings)
    return c.reshaped(y, y.shape[-x.rank :])


@converter("max_pool2d_with_indices")
def _max_pool(
    c: Call,
    x: wf.Tensor,
    size: Setting,
    strides: Setting = (),
    pads: Setting = 0,
    dilations: Setting = 1,
    ceil_mode: bool = False,
) -> Any:
    window, image = _Window.of(_each(size, 2), strides, pads, dilations), shape_of(x)[-2:]
    if not c.used[1]:
        return [_pooled(c, x, c.builder.max_pool, window, ceil_mode=ceil_mode), None]

    def best(i: Index) -> list[wf.Expr]:
        taps, dtype = reduce_axes(window.taps), wide_type(x.dtype)
        pixel, inside = window.pixel(i[-2:], taps, image)
        value = wf.select(inside, wide(x[[*i[:-2], *pixel]]), wf.lowest(dtype))
        place = wf.select(inside, wf.cast(wf.i64, flattened(pixel, image)), wf.highest(wf.i64))
        value, place = wf.reduce(wf.Reducer.argmax(dtype), [value, place], taps)
        return [wf.cast(x.dtype, value), place]

    return c.stage(c.shape, best)


@converter("max_pool2d_with_indices_backward", ignores=(1,))
def _max_pool_backward(c: Call, dy: wf.Tensor, _: None, size: Setting, *rest: Any) -> wf.Tensor:
    strides, pads, dilations, _, places = rest
    window = _Window.of(_each(size, 2), strides, pads, dilations)

    def element(i: Index) -> wf.Expr:
        """The sum over the windows that may hold a pixel, of those that chose it."""
        back = reduce_axes(r // s + 1 for r, s in zip(window.reaches, window.strides, strict=True))
        at, inside = list(i[:-2]), wf.Expr(True)
        for d, outputs in enumerate(shape_of(dy)[-2:]):
            at.append((i[d - 2] + window.pads[d]) // window.strides[d] - back[d])
            inside = inside & (at[-1] >= 0) & (at[-1] < outputs)
        chosen = wf.select(places[at] == flattened(i[-2:], c.shape[-2:]), wide(dy[at]), 0)
        return wf.reduce_sum(wf.select(inside, chosen, 0), back)

    return c.result(element)


def _average(x: wf.Tensor, window: _Window, count_padding: bool, divisor: int | None) -> Body:
    image = shape_of(x)[-2:]

    def element(i: Index) -> wf.Expr:
        taps = reduce_axes(window.taps)
        pixel, inside = window.pixel(i[-2:], taps, image)
        count: Size = 1
        for d, size in enumerate(image):
            first = i[d - 2] * window.strides[d] - window.pads[d]
            edge = window.pads[d] if count_padding else 0
            count *= wf.min(first + window.taps[d], size + edge) - wf.max(first, -edge)
        total = wf.reduce_sum(wf.select(inside, wide(x[[*i[:-2], *pixel]]), 0), taps)
        return total / wf.cast(total.dtype, divisor or count)

    return element


@converter("avg_pool2d")
def _avg_pool(
    c: Call,
    x: wf.Tensor,
    size: Setting,
    strides: Setting = (),
    pads: Setting = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> wf.Tensor:
    need(c.dtype.is_float, "it holds integers")
    window = _Window.of(_each(size, 2), strides, pads, 1)
    if divisor is not None:
        return c.result(_average(x, window, count_padding, divisor))
    edges = {"ceil_mode": ceil_mode, "count_padding": count_padding}
    return _pooled(c, x, c.builder.avg_pool, window, **edges)


def _gradient(c: Call, dy: wf.Tensor, forward: Any) -> wf.Tensor:
    """Of a linear operator, which `forward` gives the body of for an input."""
    x = wf.placeholder(c.name, c.shape, wide_type(c.dtype))
    cotangent = c.stage(dy.shape, lambda i: wide(dy[i]))
    [dx] = wf.gradients([c.stage(dy.shape, forward(x))], [x], [cotangent])
    return c.result(dx.__getitem__)


@converter("avg_pool2d_backward", ignores=(1,))
def _avg_pool_backward(c: Call, dy: wf.Tensor, _: None, size: Setting, *rest: Any) -> wf.Tensor:
    strides, pads, _, count_padding, divisor = rest
    window = _Window.of(_each(size, 2), strides, pads, 1)
    return _gradient(c, dy, lambda x: _average(x, window, count_padding, divisor))


def _adaptive_average(x: wf.Tensor, outputs: Index) -> Body:
    sizes = list(zip(constants(shape_of(x)[-2:]), constants(outputs), strict=True))
    need(all(n and m for n, m in sizes), "an image is empty")

    def element(i: Index) -> wf.Expr:
        taps = reduce_axes(n // m if n % m == 0 else min(n // m + 2, n) for n, m in sizes)
        pixel, inside = [], wf.Expr(True)
        count: Size = 1
        for j, tap, (n, m) in zip(i[-2:], taps, sizes, strict=True):
            first, end = j * n // m, ((j + 1) * n + m - 1) // m
            pixel.append(first + tap)
            inside, count = inside & (first + tap < end), count * (end - first)
        total = wf.reduce_sum(wf.select(inside, wide(x[[*i[:-2], *pixel]]), 0), taps)
        return total / wf.cast(total.dtype, count)

    return element


@converter("_adaptive_avg_pool2d")
def _adaptive_avg_pool(c: Call, x: wf.Tensor, _: Any) -> wf.Tensor:
    return c.result(_adaptive_average(x, c.shape[-2:]))


@converter("_adaptive_avg_pool2d_backward", ignores=(1,))
def _adaptive_avg_pool_backward(c: Call, dy: wf.Tensor, _: None) -> wf.Tensor:
    return _gradient(c, dy, lambda x: _adaptive_average(x, shape_of(dy)[-2:]))
