"""The operators that have NumPy's names, against NumPy. with_peers/ has those with PyTorch's."""

import numpy as np
import pytest

import warpfold as wf
from warpfold import ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
TYPES = ["bool", "int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32"]


def sample(dtype, shape=(3, 5)):
    x = np.random.default_rng(0).integers(-100, 100, shape)
    if np.dtype(dtype).kind != "f":
        return x > 0 if dtype == "bool" else x.astype(dtype)
    x = (x / 32).astype(dtype)
    x.flat[[1, 7]] = np.nan, -np.inf
    return x


def assert_like_numpy(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=8 * np.finfo(expected.dtype).eps)
    else:
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "name", ["sum", "prod", "mean", "var", "max", "min", "any", "all", "argmax", "argmin", "cumsum"]
)
def test_a_reduction_gives_numpys_result_or_an_error(name, dtype):
    x = sample(dtype)
    if name in ("mean", "var") and x.dtype.kind != "f":
        with pytest.raises(wf.InputError, match="takes f16"):
            getattr(ops, name)(x)
        return
    for axis in (None, 0):
        assert_like_numpy(getattr(ops, name)(x, axis=axis), getattr(np, name)(x, axis=axis))


@pytest.mark.parametrize("dtype", TYPES)
def test_matmul_transpose_and_gather_give_numpys_results(dtype):
    a, b = sample(dtype, (2, 3, 5)), sample(dtype, (5, 4))
    assert_like_numpy(ops.matmul(a, b), a @ b)
    assert_like_numpy(ops.transpose(a), a.T)
    assert_like_numpy(ops.transpose(a, [-1, 0, 1]), a.transpose(-1, 0, 1))
    assert_like_numpy(ops.gather(a, np.int32([4, 0])), a.take([4, 0], axis=-1))


def test_axes_may_be_a_list_or_none_at_all():
    x = np.arange(24).reshape(2, 3, 4)
    assert_like_numpy(ops.sum(x, axis=[0, 1]), x.sum(axis=(0, 1)))
    assert_like_numpy(ops.sum(x, axis=()), x)
    with pytest.raises(wf.InputError, match="softmax needs an axis"):
        ops.softmax(np.float32(x), axis=None)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "uint64"])
def test_indices_and_lengths_may_have_any_integer_type(dtype):
    x, picks = np.float32([[1, 2, 4], [0, 0, 0]]), np.array([2, 0], dtype)
    assert ops.gather(x, picks).tolist() == [[4, 1], [0, 0]]
    assert ops.scatter(x, picks, x[:, :2]).tolist() == [[3, 2, 5], [0, 0, 0]]
    assert ops.segment_reduce(x, picks[::-1]).tolist() == [[3], [0]]
    assert ops.segment_reduce_by_ids(x, picks, 3, axis=0)[2].tolist() == [1, 2, 4]
    assert ops.cross_entropy(x, picks)[1] == pytest.approx(np.log(3))
    lengths = np.array([1, np.iinfo(dtype).max], dtype)
    np.testing.assert_allclose(ops.masked_softmax(x, lengths), [[1, 0, 0], [1 / 3] * 3], 1e-5)


def test_indices_that_are_not_integers_are_refused():
    with pytest.raises(wf.InputError, match="must be integers, not f32"):
        ops.gather(np.float32([1, 2]), np.float32([0]))


@pytest.mark.parametrize("causal", [False, True])
def test_attention_takes_a_bias_a_window_a_cap_lengths_and_pages(causal):
    numbers = np.random.default_rng(0)
    q = numbers.standard_normal((2, 6, 4, 8), np.float32).transpose(0, 2, 1, 3)
    k, v = numbers.standard_normal((2, 9, 2, 16, 8), np.float32)
    bias = numbers.standard_normal((4, 1, 80), np.float32)
    table, lengths = np.array([[8, 0, 3, 1, 5], [2, 7, -1, -1, 99]]), np.array([75, 20])
    options = {"window": 12, "soft_cap": 2.0, "align_to_last_key": True, "causal": causal}
    y = ops.attention(q, k, v, bias=bias, lengths=lengths, page_table=table, **options)

    for b, length in enumerate(lengths):
        j = np.arange(length)
        keys, values = (x[table[b, j // 16], :, j % 16].repeat(2, 1) for x in (k, v))
        scores = 2 * np.tanh(np.einsum("hid,jhd->hij", q[b], keys) / 8**0.5 / 2) + bias[..., j]
        distance = np.arange(length - 6, length)[:, None] - j
        weights = np.exp(scores) * (abs(distance) < 12) * ((distance >= 0) | (not causal))
        expected = np.einsum("hij,jhd->hid", weights / weights.sum(-1, keepdims=True), values)
        np.testing.assert_allclose(y[b], expected, atol=2e-5)
