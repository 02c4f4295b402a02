"""NumPy's answers."""

import framework
import numpy as np

RANDOM = np.random.default_rng(0)


def random(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def softmax(x):
    powers = np.exp(x.astype(np.float64) - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def convolve(x, weights):
    windows = np.lib.stride_tricks.sliding_window_view(x, weights.shape[2:], (2, 3))
    return np.einsum("nchwij,fcij->nfhw", windows, weights, dtype=np.float64)


def assert_near(result, expected):
    values = result.numpy() if isinstance(result, framework.Tensor) else result
    assert values.shape == expected.shape
    np.testing.assert_allclose(values, expected, rtol=1e-4, atol=1e-5 * abs(expected).max())
