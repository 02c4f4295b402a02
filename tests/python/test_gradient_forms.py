"""The forms that gradients take: what they read, and how they are tiled."""

import numpy as np
import pytest

import warpfold as wf

X = wf.placeholder("x", [3, 5], wf.f64)
K = wf.reduce_axis("k", 5)
PEAK = wf.compute("peak", [3], lambda i: wf.reduce_max(X[i, K], K))
SHIFTED = wf.compute("shifted", X.shape, lambda i, j: X[i, j] - PEAK[i])
E = wf.compute("e", X.shape, lambda i, j: wf.exp(SHIFTED[i, j]))
TOTAL = wf.compute("total", [3], lambda i: wf.reduce_sum(E[i, K], K))
LOG_SUM = wf.compute(
    "log_sum", [3], lambda i: PEAK[i] + wf.log(wf.reduce_sum(wf.exp(X[i, K] - PEAK[i]), K))
)
NUMBERS = np.random.default_rng(0).normal(size=(2, 3, 5))


def backward(formula):
    y = wf.compute("y", X.shape, formula)
    saved, dy = (wf.placeholder(name, X.shape, wf.f64) for name in ("saved", "dy"))
    return [saved, dy, *wf.gradients([y], [X], [dy], saved=[(y, saved)])]


@pytest.mark.parametrize(
    "formula",
    [
        lambda i, j: X[i, j] - PEAK[i] - wf.log(TOTAL[i]),
        lambda i, j: SHIFTED[i, j] - wf.log(TOTAL[i]),
        lambda i, j: X[i, j] - LOG_SUM[i],
    ],
)
def test_log_softmax_needs_only_its_output(formula):
    x, dy = NUMBERS
    shares = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    dx = wf.compile(backward(formula))(np.log(shares), dy)
    np.testing.assert_allclose(dx, dy - shares * dy.sum(1, keepdims=True), atol=1e-12)


def test_an_output_that_is_only_like_log_softmax_is_not_taken_for_it():
    x, dy = NUMBERS
    shares = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    kernel = wf.compile([X, *backward(lambda i, j: X[i, j] - LOG_SUM[i] + 1)])
    dx = kernel(x, np.log(shares) + 1, dy)
    np.testing.assert_allclose(dx, dy - shares * dy.sum(1, keepdims=True), atol=1e-12)


@pytest.mark.parametrize(("height", "width"), [(16, 18), (3, 700)])
def test_the_gradient_of_a_convolutions_weights_gets_register_tiles(height, width):
    x, w = wf.placeholder("x", [2, 3, height, width]), wf.placeholder("w", [17, 3, 3, 3])
    taps = c, r, s = [wf.reduce_axis(name, 3) for name in "crs"]
    y = wf.compute(
        "y",
        [2, 17, height - 2, width - 2],
        lambda n, f, i, j: wf.reduce_sum(x[n, c, i + r, j + s] * w[f, c, r, s], taps),
    )
    dy = wf.placeholder("dy", y.shape)
    op = wf.auto_schedule([x, dy, *wf.gradients([y], [w], [dy])], "cpu")
    assert "panels" in str(op.variants[0].schedule)
    assert wf.check(op, "cpu").ok


@pytest.mark.parametrize("size", [1e-16, 1e16])
def test_the_gradient_of_rms_norm_holds_where_the_cube_of_its_gain_is_no_f32(size):
    x, dy = NUMBERS.astype(np.float32)
    scale = np.ones(5, np.float32)
    kernel = wf.compile(wf.operator("rms_norm_backward", [x.shape], eps=0))
    dx, _ = kernel(x * np.float32(size), scale, dy)
    np.testing.assert_allclose(np.asarray(dx) * size, kernel(x, scale, dy)[0], atol=1e-5)
