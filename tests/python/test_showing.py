"""compile(show=...) prints stages from inside a kernel."""

import numpy as np
import pytest

import warpfold as wf

X = np.float32([[1, 5, 2], [7, 0, 3]])


def centred():
    x = wf.placeholder("x", [2, 3], wf.f32)
    k = wf.reduce_axis("k", 3)
    twice = wf.compute("twice", x.shape, lambda i, j: 2 * x[i, j])
    peak = wf.compute("peak", [2], lambda i: wf.reduce_max(twice[i, k], k))
    return x, twice, peak, wf.compute("y", x.shape, lambda i, j: x[i, j] - peak[i])


def test_automatic_schedule(capsys):
    x, twice, peak, y = centred()
    result = wf.compile([x, y], show=[peak, twice, y])(X)
    assert np.array_equal(result, X - [[10], [14]])
    assert capsys.readouterr().out == f"peak = [10. 14.]\ntwice = {2 * X}\ny = {result}\n"


def test_a_value_in_a_gpu_threads_registers(capsys):
    x, twice, peak, y = centred()
    s = wf.Schedule([y])
    s[twice].compute_inline()
    s[y].bind(s[y].axis(0), wf.thread_x)
    s[peak].compute_at(s[y], s[y].axis(0))
    result = wf.compile(s, [x, y], "rocm:gfx942", emulate=True, show=[peak])(X)
    assert np.array_equal(result, X - [[10], [14]])
    assert capsys.readouterr().out == "peak = [10. 14.]\n"
    assert np.array_equal(wf.compile(s, [x, y], "rocm:gfx942", emulate=True)(X), result)


def test_only_the_kernels_own_stages():
    x, _, _, y = centred()
    with pytest.raises(wf.InputError, match="peak"):
        wf.compile([x, y], show=[centred()[2]])
