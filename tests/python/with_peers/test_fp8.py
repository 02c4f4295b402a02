"""The floats of 8 bits, against ml_dtypes and PyTorch."""

import ml_dtypes
import numpy as np
import pytest
import torch

import warpfold as wf
from warpfold import ops

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.parametrize(
        ("dtype", "name"),
        [
            (wf.f8e4m3, "float8_e4m3fn"),
            (wf.f8e5m2, "float8_e5m2"),
            (wf.f8e4m3fnuz, "float8_e4m3fnuz"),
            (wf.f8e5m2fnuz, "float8_e5m2fnuz"),
        ],
    ),
]


def converter(source, dtype, target="cpu"):
    x = wf.placeholder("x", [wf.Var("n")], source)
    y = wf.compute("y", x.shape, lambda i: wf.cast(dtype, x[i]))
    return wf.compile([x, y], target, emulate=target != "cpu")


def assert_same(actual, expected):
    actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
    )


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90", "rocm:gfx942"])
def test_converts_as_ml_dtypes_does(dtype, name, target):
    every = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name))
    assert_same(converter(dtype, wf.f32, target)(every), every)
    # Every bf16 includes each tie and each overflow. Their neighbours in f32 are just off them.
    bits = np.arange(1 << 16, dtype=np.uint32) << 16
    wide = np.concatenate([bits - 1, bits, bits + 1]).view(np.float32)
    narrow = np.asarray(converter(wf.f32, dtype, target)(wide))
    assert narrow.dtype == every.dtype
    assert_same(narrow, wide.astype(every.dtype))


def test_crosses_dlpack_both_ways(dtype, name):
    theirs = torch.arange(256, dtype=torch.uint8).view(getattr(torch, name))
    array = wf.Array(theirs)
    assert array.dtype == dtype
    back = torch.from_dlpack(array)
    assert (back.dtype, back.data_ptr()) == (theirs.dtype, theirs.data_ptr())
    assert_same(np.asarray(array), theirs.float().numpy())
    assert_same(converter(dtype, wf.f32)(theirs[::3]).numpy(), theirs[::3].float().numpy())
    assert converter(wf.f32, dtype)(torch.ones(3)).dtype == theirs.dtype

    numpys = np.asarray(array).reshape(16, 16)
    transposed = ops.transpose(numpys[:, ::2])
    assert isinstance(transposed, np.ndarray)
    assert transposed.dtype == numpys.dtype == getattr(ml_dtypes, name)
    assert_same(transposed, numpys[:, ::2].T)


def test_operators_compute_in_f32(dtype, name):
    x = torch.linspace(-3, 5, 4 * 50).sin().mul(4).reshape(4, 50).to(getattr(torch, name))
    wide, picks = x.float(), torch.tensor([1, 3, 1])
    for summing in (ops.sum, ops.cumsum, ops.prod):
        torch.testing.assert_close(summing(x), summing(wide))
    for rounding in (
        ops.max,
        ops.mean,
        ops.softmax,
        lambda t: ops.sort(t)[0],
        lambda t: ops.scatter(t, picks, t[:, :3]),
        lambda t: ops.scatter(t, picks, t[:, :3], reduce="min"),
    ):
        result = rounding(x)
        assert result.dtype == x.dtype
        assert torch.equal(result.float(), rounding(wide).to(x.dtype).float())
