"""The release's IR text and pickles still give right results."""

import pickle
import platform
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import warpfold as wf

SAMPLES = Path(__file__).parents[1] / "samples"
GPU = "rocm:gfx942"


def noise(*shape: int) -> Any:
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def assert_gives(sample: str, inputs: list[Any], expected: Any) -> None:
    """Under the checker, so that a missing barrier or wait shows too."""
    target = GPU if sample.endswith("gpu") else "cpu"
    if target == GPU and GPU not in map(str, wf.representative_targets()):
        pytest.skip("this build has no rocm back end")
    op = wf.Operator.from_ir((SAMPLES / f"{sample}.ir").read_text())
    report = wf.check(op, target, inputs)
    assert report.ok, report
    scale = np.abs(expected).max()
    np.testing.assert_allclose(np.from_dlpack(report.outputs[0]), expected, atol=1e-5 * scale)


@pytest.mark.parametrize(("sample", "m", "n"), [("product_gpu", 70, 68), ("product_cpu", 7, 20)])
def test_a_product(sample: str, m: int, n: int) -> None:
    a, b = noise(m, 40), noise(40, n)
    assert_gives(sample, [a, b], a.astype(float) @ b)


def test_a_scan() -> None:
    x = noise(3, 700)
    assert_gives("scan_gpu", [x], x.astype(float).cumsum(1))


@pytest.mark.parametrize("sample", ["scatter_gpu", "scatter_cpu"])
def test_a_scatter(sample: str) -> None:
    x, ids = noise(50), np.arange(50) ** 2 % 6
    assert_gives(sample, [x, ids], np.bincount(ids, x, 6))


def test_an_allreduce() -> None:
    x = noise(5, 1000)
    e = np.exp(x.astype(float))
    assert_gives("allreduce_gpu", [x], e / e.sum(1, keepdims=True))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the pickle holds x86-64 code")
def test_a_pickled_kernel() -> None:
    kernel = pickle.loads((SAMPLES / "kernel.pickle").read_bytes())
    x = np.arange(48, dtype=np.float32).reshape(3, 16)
    for view in (x[:, :8].copy(), x[:, ::2]):
        np.testing.assert_array_equal(kernel(view, 0.5), 0.5 * view - view.sum(1, keepdims=True))


def test_a_pickled_model() -> None:
    model = pickle.loads((SAMPLES / "model.pickle").read_bytes())
    for each in (model, pickle.loads(pickle.dumps(model))):
        (y,) = each.run({"x": np.float32([[1, 1], [-5, 2]])})
        assert y.tolist() == [[5, 7, 9], [3, 0, 0]]
