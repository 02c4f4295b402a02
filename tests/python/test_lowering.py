"""Where lowering keeps the values that pass between kernels, and what bounds it takes."""

import re

import numpy as np
import pytest

import warpfold as wf

NUMBERS = np.random.default_rng(0)


def parts_of(x):
    a = wf.compute("a", [2, 3], lambda i, j: x[i, j] + 1)
    b = wf.compute("b", [2, 4], lambda i, j: x[i, j] * 2)
    return a, b


def test_the_parts_of_a_concatenation_are_stored_straight_into_it():
    x = wf.placeholder("x", [2, 4])
    a, b = parts_of(x)
    y = wf.compute("y", [2, 7], lambda i, j: wf.select(j < 3, a[i, j], b[i, j - 3]))
    schedule = wf.Schedule([y])
    assert re.findall(r"^(?:kernel|temporary) (\w+)", str(schedule), re.MULTILINE) == ["a", "b"]
    values = NUMBERS.normal(size=(2, 4)).astype(np.float32)
    memory = np.zeros((14, 2), np.float32)
    wf.compile(wf.Operator(schedule, [x, y]))(values, memory[::2].T)
    np.testing.assert_array_equal(memory[::2].T, np.hstack([values[:, :3] + 1, values * 2]))
    assert not memory[1::2].any()


@pytest.mark.parametrize("case", ["read again", "cut short", "reversed"])
def test_parts_that_do_not_just_fill_it_keep_their_own_memory(case):
    x = wf.placeholder("x", [2, 4])
    a, b = parts_of(x)
    end = 2 if case == "cut short" else 3

    def join(i, j):
        return wf.select(j < end, a[i, j], b[i, 6 - j if case == "reversed" else j - end])

    outputs = [wf.compute("y", [2, end + 4], join)]
    if case == "read again":
        outputs.append(wf.compute("z", a.shape, lambda i, j: -a[i, j]))
    schedule = wf.Schedule(outputs)
    assert "kernel y" in str(schedule)
    assert wf.check(wf.Operator(schedule, [x, *outputs]), "cpu").ok


def test_stages_of_one_name_take_turns_in_the_workspace():
    x = wf.placeholder("x", [8])
    steps = [x]
    for _ in range(6):
        steps.append(wf.compute("step", [8], lambda i, last=steps[-1]: last[7 - i] * 2 + last[i]))
    y = wf.compute("y", [8], lambda i: steps[-1][i] - steps[2][i])
    schedule = wf.Schedule([y])
    # Two alternate, beside the one that y reads at the end.
    assert str(schedule).count("temporary") == 3
    assert wf.check(wf.Operator(schedule, [x, y]), "cpu").ok


@pytest.mark.parametrize("shape", [(5, 1), (1, 5), (1, 37, 1)])
def test_the_bounds_of_a_reduction_may_use_an_axis_of_size_one(shape):
    length, unit = max(shape), shape.index(1)
    x, ends = wf.placeholder("x", [6, length]), wf.placeholder("ends", [1], wf.i64)

    def total(*i):
        k = wf.reduce_axis("k", 0, ends[i[unit]])
        return wf.reduce_sum(x[k, i[shape.index(length)]], k)

    values = NUMBERS.integers(9, size=(6, length)).astype(np.float32)
    sums = wf.compile([x, ends, wf.compute("y", shape, total)])(values, np.array([4]))
    np.testing.assert_array_equal(sums, values[:4].sum(0).reshape(shape))
