"""Gradients that are derived from plain definitions, against PyTorch's autograd in f64."""

import math

import pytest
import torch
from torch.nn import functional

import warpfold as wf

TYPES = {torch.float32: wf.f32, torch.float16: wf.f16, torch.bfloat16: wf.bf16, torch.int64: wf.i64}
# Of the largest element.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def compare(define, reference, *inputs, only=None):
    """`only` is the position of the one input whose gradient is wanted."""
    given = [wf.placeholder(f"x{i}", x.shape, TYPES[x.dtype]) for i, x in enumerate(inputs)]
    wanted = [i for i, x in enumerate(inputs) if x.is_floating_point()]
    y = define(*given)
    dy = wf.placeholder("dy", y.shape, y.dtype)
    gradients = wf.gradients([y], [given[i] for i in wanted], [dy])
    if only is not None:
        wanted, gradients = [wanted[only]], [gradients[only]]

    exact = [x.double().requires_grad_() if x.is_floating_point() else x for x in inputs]
    result = reference(*exact)
    cotangent = torch.randn(result.shape).to(inputs[0].dtype)
    expected = torch.autograd.grad(result, [exact[i] for i in wanted], cotangent.double())
    actual = [torch.full_like(inputs[i], math.nan) for i in wanted]
    wf.compile([*given, dy, *gradients])(*inputs, cotangent, *actual)
    for ours, theirs in zip(actual, expected, strict=True):
        slack = TOLERANCES[ours.dtype] * theirs.abs().max().item()
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=slack)


def exponentials(x):
    """The maxima along the last axis, the exponentials below them and their sums, in f32."""
    k, rows = wf.reduce_axis("k", x.shape[-1]), x.shape[:-1]
    peak = wf.compute("peak", rows, lambda *i: wf.reduce_max(wf.cast(wf.f32, x[[*i, k]]), k))
    e = wf.compute("e", x.shape, lambda *i: wf.exp(x[list(i)] - peak[list(i[:-1])]))
    return peak, e, wf.compute("total", rows, lambda *i: wf.reduce_sum(e[[*i, k]], k))


def softmax(x, dtype=None):
    _, e, total = exponentials(x)
    return wf.compute(
        "p", x.shape, lambda *i: wf.cast(dtype or x.dtype, e[list(i)] / total[list(i[:-1])])
    )


def layer_norm(x, scale, bias):
    rows, n = x.shape
    k = wf.reduce_axis("k", n)
    mean = wf.compute("mean", [rows], lambda i: wf.reduce_sum(wf.cast(wf.f32, x[i, k]), k) / n)
    d = wf.compute("d", x.shape, lambda i, j: x[i, j] - mean[i])
    var = wf.compute("var", [rows], lambda i: wf.reduce_sum(d[i, k] * d[i, k], k) / n)
    return wf.compute(
        "y",
        x.shape,
        lambda i, j: wf.cast(x.dtype, d[i, j] / wf.sqrt(var[i] + 1e-5) * scale[j] + bias[j]),
    )


def torch_layer_norm(x, scale, bias):
    return functional.layer_norm(x, scale.shape, scale, bias)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_softmax_and_layer_norm(dtype):
    x, (scale, bias) = torch.randn(37, 300).to(dtype), torch.randn(2, 300).to(dtype)
    compare(softmax, lambda x: x.softmax(-1), x)
    compare(layer_norm, torch_layer_norm, x, scale, bias)


@pytest.mark.parametrize("only", [1, 2])
def test_one_of_two_gradients_that_share_a_stage(only):
    compare(layer_norm, torch_layer_norm, torch.randn(37, 300), *torch.randn(2, 300), only=only)


def test_a_linear_layer_with_cross_entropy():
    def define(x, w, labels):
        k = wf.reduce_axis("k", x.shape[1])
        logits = wf.compute("logits", [20, 500], lambda i, j: wf.reduce_sum(x[i, k] * w[j, k], k))
        peak, _, total = exponentials(logits)

        def loss(i):
            value = peak[i] - logits[i, labels[i]] + wf.log(total[i])
            return wf.select(labels[i] == -100, 0, value)

        return wf.compute("loss", [20], loss)

    def reference(x, w, labels):
        return functional.cross_entropy(x @ w.T, labels, reduction="none")

    labels = torch.randint(500, (20,))
    labels[3] = -100
    compare(define, reference, torch.randn(20, 24), torch.randn(500, 24), labels)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_causal_soft_capped_attention_with_grouped_queries(dtype):
    def define(q, k, v):
        d, key = wf.reduce_axis("d", 16), wf.reduce_axis("key", 40)

        def score(h, i, j):
            product = wf.cast(wf.f32, wf.reduce_sum(q[h, i, d] * k[h // 2, j, d], d))
            return wf.select(j <= i, 5 * wf.tanh(product / 20), -math.inf)

        p = softmax(wf.compute("scores", [4, 40, 40], score), q.dtype)
        return wf.compute(
            "o", q.shape, lambda h, i, c: wf.reduce_sum(p[h, i, key] * v[h // 2, key, c], key)
        )

    def reference(q, k, v):
        scores = 5 * torch.tanh(q @ k.repeat_interleave(2, 0).mT / 20)
        hidden = torch.ones(40, 40).triu(1).bool()
        return scores.masked_fill(hidden, -math.inf).softmax(-1) @ v.repeat_interleave(2, 0)

    compare(
        define, reference, torch.randn(4, 40, 16).to(dtype), *torch.randn(2, 2, 40, 16).to(dtype)
    )


def window(x, size, stride, dilation, fill):
    """The result's side, the taps, and the element of `x` that they fall on. It is padded by 1."""
    side = x.shape[2]
    r, s = wf.reduce_axis("r", size), wf.reduce_axis("s", size)

    def element(n, c, i, j):
        row, column = i * stride + r * dilation - 1, j * stride + s * dilation - 1
        inside = (row >= 0) & (row < side) & (column >= 0) & (column < side)
        return wf.select(inside, x[n, c, row, column], fill)

    return (side + 1 - (size - 1) * dilation) // stride + 1, [r, s], element


@pytest.mark.parametrize(
    ("stride", "dilation", "groups"), [(1, 1, 1), (2, 1, 1), (1, 2, 2), (3, 2, 4), (2, 1, 8)]
)
def test_convolution(stride, dilation, groups):
    def define(x, w):
        side, taps, element = window(x, 3, stride, dilation, 0)
        c = wf.reduce_axis("c", 8 // groups)

        def body(n, f, i, j):
            channel = f // (16 // groups) * (8 // groups) + c
            return wf.reduce_sum(element(n, channel, i, j) * w[[f, c, *taps]], [c, *taps])

        return wf.compute("y", [2, 16, side, side], body)

    def reference(x, w):
        return functional.conv2d(x, w, None, stride, 1, dilation, groups)

    compare(define, reference, torch.randn(2, 8, 13, 13), torch.randn(16, 8 // groups, 3, 3))


@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 2), (3, 1)])
def test_pooling(size, stride):
    def pool(x, fill, combine):
        side, taps, element = window(x, size, stride, 1, fill)
        return wf.compute("y", [2, 3, side, side], lambda *i: combine(element(*i), taps))

    x = torch.randn(2, 3, 11, 11)
    compare(
        lambda x: pool(x, -math.inf, wf.reduce_max),
        lambda x: functional.max_pool2d(x, size, stride, 1),
        x,
    )
    compare(
        lambda x: pool(x, 0, lambda value, taps: wf.reduce_sum(value, taps) / size**2),
        lambda x: functional.avg_pool2d(x, size, stride, 1),
        x,
    )


@pytest.mark.parametrize(
    ("kind", "whole", "running"),
    [
        ("sum", torch.sum, torch.cumsum),
        ("prod", torch.prod, torch.cumprod),
        ("max", torch.amax, lambda x, axis: x.cummax(axis).values),
        ("min", torch.amin, lambda x, axis: x.cummin(axis).values),
    ],
)
def test_reductions_and_scans_with_ties_and_zeros(kind, whole, running):
    x = torch.randint(-2, 3, (40, 6)).float()
    reducer, k = getattr(wf.Reducer, kind)(wf.f32), wf.reduce_axis("k", 6)
    compare(
        lambda x: wf.compute("y", [40], lambda i: wf.reduce(reducer, [x[i, k]], k)[0]),
        lambda x: whole(x, 1),
        x,
    )
    compare(
        lambda x: wf.compute("y", x.shape, lambda i, j: wf.scan(reducer, [x[i, j]], j)[0]),
        lambda x: running(x, 1),
        x,
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (wf.max, torch.maximum),
        (wf.min, torch.minimum),
        (wf.max_number, torch.fmax),
        (wf.min_number, torch.fmin),
        (lambda a, b: wf.pow(abs(a), abs(b)), lambda a, b: a.abs() ** b.abs()),
    ],
)
def test_operations_at_ties_and_zeros(ours, theirs):
    a, b = torch.randint(-2, 3, (2, 100)).float()
    compare(lambda a, b: wf.compute("y", [100], lambda i: ours(a[i], b[i])), theirs, a, b)


def test_message_passing():
    def define(x, weight, source, to):
        e = wf.reduce_axis("e", 200)
        return wf.compute(
            "y", x.shape, lambda n, f: wf.scatter_sum(x[source[e], f] * weight[e], e, [(n, to[e])])
        )

    def reference(x, weight, source, to):
        return torch.zeros_like(x).index_add(0, to, x[source] * weight[:, None])

    compare(define, reference, torch.randn(30, 20), torch.randn(200), *torch.randint(30, (2, 200)))
