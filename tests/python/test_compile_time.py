"""Programs that could compile in more than linear time. pytest's --durations shows theirs."""

import numpy as np
import pytest

import warpfold as wf


def select(condition, a, b):
    return (wf.select if isinstance(condition, wf.Expr) else np.where)(condition, a, b)


@pytest.mark.parametrize(
    ("stages", "step"),
    [
        (4000, lambda y, _: y * 0.999 + 0.001),
        (300, lambda y, x: select(x > 0.5, y * 0.5, y + 0.25)),
        (60, lambda y, x: select(x > 0.5, y, 0.0) + select(x < 0.25, y * 0.5, 1.0)),
    ],
    ids=["affine", "both branches", "two selects"],
)
def test_a_long_chain_of_stages(stages, step):
    expected = values = np.linspace(0, 1, 100, dtype=np.float32)
    y = x = wf.placeholder("x", [100])
    for _ in range(stages):
        y = wf.compute("y", [100], lambda i, y=y: step(y[i], x[i]))
        expected = step(expected, values)
    np.testing.assert_allclose(wf.compile([x, y])(values), expected, rtol=1e-4)


def test_a_chain_of_selects_in_one_stage():
    def halved(x, test):
        for n in range(40):
            x = select(test > n, x * 0.5, x + 1)
        return x

    values = np.arange(50, dtype=np.float32)
    x, t = wf.placeholder("x", [50]), wf.placeholder("t", [50])
    y = wf.compute("y", [50], lambda i: halved(x[i], t[i]))
    np.testing.assert_allclose(wf.compile([x, t, y])(values, values), halved(values, values), 1e-6)


@pytest.mark.parametrize("step", [1, 3], ids=["dense", "one channel"])
def test_a_guarded_window_of_bytes_with_run_time_sizes(step):
    h, w = wf.Var("h"), wf.Var("w")
    x = wf.placeholder("x", [h, w], wf.u8)

    def greatest(i, j):
        best = x[i, j]
        for a in (i - 1, i, i + 1):
            for b in (j - 1, j, j + 1):
                best = wf.max(best, wf.select((a >= 0) & (a < h) & (b >= 0) & (b < w), x[a, b], 0))
        return best

    image = np.random.default_rng(0).integers(0, 256, (5, 700, step), np.uint8)[..., 0]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, 1), (3, 3))
    y = wf.compile([x, wf.compute("y", [h, w], greatest)])(image)
    np.testing.assert_array_equal(y, windows.max(axis=(2, 3)))
