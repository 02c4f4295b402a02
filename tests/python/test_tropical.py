"""A large min-plus product compares in a quicker way, unless that could change its result."""

import numpy as np
import pytest

import warpfold as wf

SIZE = 40


@pytest.fixture(scope="module")
def min_plus():
    a, b = (wf.placeholder(name, [SIZE, SIZE], wf.f32) for name in "ab")
    k = wf.reduce_axis("k", SIZE)
    c = wf.compute("c", a.shape, lambda i, j: wf.reduce_min(a[i, k] + b[k, j], k))
    return wf.compile([a, b, c], "cpu")


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        (-5, 1, -4),
        (np.inf, np.inf, 0.0),
        (np.nan, 1, np.nan),
        (1, np.nan, np.nan),
        (np.inf, -np.inf, np.nan),
        (-np.inf, np.inf, np.nan),
        (-0.0, -0.0, -0.0),
    ],
)
def test_special_values(min_plus, left, right, expected):
    a, b = np.zeros((2, SIZE, SIZE), np.float32)
    a[3, 20], b[20, 7] = left, right
    result = min_plus(a, b)
    assert repr(result[3, 7]) == repr(np.float32(expected))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(result, (a[:, :, None] + b).min(1))
