"""Defining, scheduling and checking from Python."""

import ctypes
import re
from pathlib import Path

import numpy as np
import pytest

import warpfold as wf

ROOT = Path(__file__).parents[2]


def evaluate(formula, *arrays):
    tensors = [wf.placeholder(f"x{i}", a.shape, wf.Array(a).dtype) for i, a in enumerate(arrays)]
    y = wf.compute("y", arrays[0].shape, lambda i: formula(*(x[i] for x in tensors)))
    return wf.compile([*tensors, y])(*arrays)


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: a / b,
        lambda a, b: a // b + a % b,
        lambda a, b: 7 - a * 2.5,
        lambda a, b: np.int32(3) * a - (1 << abs(b)),
        lambda a, b: (a > 0) & ~(b > 0) | (a == b),
        lambda a, b: (a ^ b) & ~a,
    ],
)
def test_operators_mean_what_they_do_in_numpy(formula):
    a, b = np.int32([-7, 7, 3, 0]), np.int32([2, -2, 3, 5])
    np.testing.assert_allclose(evaluate(formula, a, b), formula(a, b), rtol=1e-6)


def test_a_reducer_of_tuples_and_a_scalar():
    n, gain = wf.Var("n"), wf.Var("gain", wf.f32)
    x, k = wf.placeholder("x", [2, n]), wf.reduce_axis("k", n)
    spread = wf.Reducer(
        [wf.highest(wf.f32), wf.lowest(wf.f32)],
        lambda a, b: (wf.min(a[0], b[0]), wf.max(a[1], b[1])),
        wf.Symmetry.commutative,
    )
    low, high = wf.compute("ends", [2], lambda i: wf.reduce(spread, [gain * x[i, k]] * 2, k))
    results = wf.compile([x, gain, low, high])(np.float32([[3, 1, 2], [-1, 0, 5]]), np.float32(2))
    assert [r.tolist() for r in results] == [[2, -2], [6, 10]]


def test_random_numbers():
    seed = wf.Var("seed", wf.i64)
    y = wf.compute(
        "y",
        [4000],
        lambda i: [
            wf.philox([i, 0, 0, 0], [seed, 0])[0],
            wf.random_bits(seed, i),
            wf.random_uniform(seed, i, stream=1, dtype=wf.f64),
            wf.random_normal(seed, i, stream=2),
        ],
    )
    words, bits, uniform, normal = map(np.asarray, wf.compile([seed, *y])(0))
    assert words[0] == 0x6627E8D5
    assert np.array_equal(words, bits)
    assert uniform.dtype == np.float64
    assert np.allclose([uniform.mean(), normal.mean(), normal.std()], [0.5, 0, 1], atol=0.05)


def test_functions_near_zero():
    x = wf.placeholder("x", [3])
    functions = [wf.rsqrt, wf.exp2, wf.expm1, wf.log1p, wf.sigmoid]
    y = wf.compute("y", [3], lambda i: [function(x[i]) for function in functions])
    a = np.float32([1e-10, 0.25, 3])
    expected = [a**-0.5, np.exp2(a), np.expm1(a), np.log1p(a), 1 / (1 + np.exp(-a))]
    np.testing.assert_allclose(wf.compile([x, *y])(a), expected, rtol=1e-6)


def test_scans_and_scatters():
    x, to, k = wf.placeholder("x", [4]), wf.placeholder("to", [4], wf.i64), wf.reduce_axis("k", 4)
    sums = wf.compute("sums", [4], lambda i: wf.scan_sum(x[i], i, reverse=True))
    bins = wf.compute("bins", [2], lambda b: wf.scatter_sum(sums[k], k, [(b, to[k])]))
    kernel = wf.compile([x, to, bins])
    assert kernel(np.float32([1, 2, 3, 4]), np.int64([0, 1, 1, 0])).tolist() == [14, 16]
    with pytest.raises(wf.InputError, match="out of range"):
        kernel(np.float32([1, 2, 3, 4]), np.int64([0, 1, 2, 0]))


def test_a_fold_need_not_be_associative():
    digits = wf.placeholder("digits", [2, 3], wf.i32)

    def number(i):
        return wf.fold([wf.cast(wf.i32, 0)], 3, lambda k, s: [10 * s[0] + digits[i, k]])[0]

    kernel = wf.compile([digits, wf.compute("numbers", [2], number)])
    assert kernel(np.int32([[1, 2, 3], [9, 0, 7]])).tolist() == [123, 907]


@pytest.mark.parametrize("target", wf.representative_targets(), ids=lambda target: target.name)
def test_the_checker_runs_on_every_target(target):
    x = np.arange(15, dtype=np.float32).reshape(3, 5)
    report = wf.check(wf.operator("sum", [x.shape], target=target), target, [x])
    assert report.ok, report
    assert np.from_dlpack(report.outputs[0]).tolist() == [10, 35, 60]
    assert report.ran_on == "device" or report.counters.global_read_bytes == x.nbytes


def test_mistakes_are_explained():
    x = wf.placeholder("x", [4])
    with pytest.raises(wf.InputError, match="select"):
        wf.compute("y", [4], lambda i: x[i] if x[i] > 0 else 0)
    with pytest.raises(TypeError, match="must return an Expr"):
        wf.compute("y", [4], lambda i: None)
    with pytest.raises(TypeError):
        list(x)
    y = wf.compute("y", [4], lambda i: x[i])
    with pytest.raises(wf.ScheduleError, match="stage y"):
        wf.Schedule([y])[y].split(wf.Var("stranger"), 2)
    with pytest.raises(ValueError, match="unknown target kind"):
        wf.compile([x, y], "tpu")
    with pytest.raises(ValueError, match="no key 'axes'"):
        wf.operator("softmax", [[4]], axes=1)


def test_exports_a_library(tmp_path):
    make = {"sum": lambda target: wf.operator("sum", [[2, 3]], target=target)}
    wf.export_library(str(tmp_path / "few.so"), make, ["cpu"])
    cpu = ctypes.c_int64(1)
    assert ctypes.CDLL(tmp_path / "few.so").few_load(cpu) == 0
    assert "few_sum(" in (tmp_path / "few.h").read_text()


def examples():
    for page in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")]):
        blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
        for number, code in enumerate(blocks):
            if "import warpfold" in code and "torch" not in code:
                yield pytest.param(code, id=f"{page.stem}-{number}")


@pytest.mark.parametrize("code", list(examples()))
def test_the_manual_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert" in code
    exec(code, {})


def test_a_gradient_reads_a_saved_output_in_place_of_its_formula():
    x, kept, dy = (wf.placeholder(name, [2, 3]) for name in ("x", "kept", "dy"))
    k = wf.reduce_axis("k", 3)
    total = wf.compute("total", [2], lambda i: wf.reduce_sum(wf.exp(x[i, k]), k))
    y = wf.compute("y", [2, 3], lambda i, j: wf.exp(x[i, j]) / total[i])
    backward = wf.compile([x, kept, dy, *wf.gradients([y], [x], [dy], saved=[(y, kept)])])
    shares = np.array([[0.5, 0.25, 0.25], [0, 1, 0]], np.float32)
    slopes = np.array([[1, 2, 4], [3, 5, 7]], np.float32)
    expected = shares * (slopes - (slopes * shares).sum(1, keepdims=True))
    assert np.allclose(backward(np.log(shares + 1e-30), shares, slopes), expected)
    with pytest.raises(wf.InputError, match="saved tensor"):
        wf.gradients([y], [x], [dy], saved=[(y, total)])
    with pytest.raises(wf.InputError, match="no output depends on it"):
        wf.gradients([total], [x], [total], saved=[(y, kept)])


def test_a_reduction_that_joins_a_one_pass_form_is_not_prefetched():
    x = wf.placeholder("x", [wf.Var("heads"), wf.Var("rows"), 2048])
    heads, rows, _ = x.shape
    k = wf.reduce_axis("k", 2048)
    peak = wf.compute("peak", [heads, rows], lambda h, i: wf.reduce_max(x[h, i, k], k))
    total = wf.compute(
        "total", [heads, rows], lambda h, i: wf.reduce_sum(wf.exp(x[h, i, k] - peak[h, i]), k)
    )
    turned = wf.compute("turned", [rows, heads], lambda i, h: peak[h, i] + wf.log(total[h, i]))
    first = wf.compute("first", [heads, rows], lambda h, i: x[h, i, 0] / total[h, i] - peak[h, i])
    results = wf.compile([x, turned, first])(np.ones((2, 3, 2048), np.float32))
    np.testing.assert_allclose(results[0], np.full((3, 2), 1 + np.log(2048)), rtol=1e-6)
