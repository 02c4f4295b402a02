"""Loops and branches in a model's plan, through ModelBuilder."""

import os
import signal
import threading

import numpy as np
import pytest

import warpfold as wf

RANDOM = np.random.default_rng(0)
TARGETS = ["cpu", "nvptx:sm_80", "rocm:gfx942"]


def compiled(builder, target="cpu"):
    return wf.compile(builder, target, emulate=True)


def each(x, f):
    return wf.compute("each", x.shape, lambda *i: f(x[i]))


def total(x):
    k = wf.reduce_axis("k", x.shape[0])
    return wf.compute("total", [], lambda: wf.reduce_sum(x[k], k))[()]


@pytest.mark.parametrize("target", TARGETS)
def test_a_branch_runs_one_side_whose_shape_may_be_its_own(target):
    m = wf.ModelBuilder()
    x = m.input("x", [wf.Var("n")])
    at = m.input("at", [], wf.i32)

    def look_up():
        return [wf.compute("item", [1], lambda i: x[at[()]])]

    m.output("y", m.branch(total(x) > 0, lambda: [each(x, lambda v: 2 * v)], look_up)[0])
    model = compiled(m, target)
    for values, index, expected in [([1, 2], 9, [2, 4]), ([1, -5, 2], 2, [2]), ([3], 9, [6])]:
        assert model(np.float32(values), np.array(index, np.int32))[0].tolist() == expected
    with pytest.raises(wf.InputError, match="out of range"):
        model(np.float32([-1]), np.array(9, np.int32))


@pytest.mark.parametrize("target", TARGETS)
def test_a_loop_with_a_branch_runs_until_its_data_says(target):
    m = wf.ModelBuilder()
    start = m.input("start", [1], wf.i32)

    def collatz(_, state):
        (n,) = state
        halve, triple = lambda: [each(n, lambda v: v // 2)], lambda: [each(n, lambda v: 3 * v + 1)]
        (after,) = m.branch(n[0] % 2 == 0, halve, triple)
        return [after], [after], after[0] != 1

    _, (path,) = m.loop([start], collatz, condition=start[0] != 1)
    m.output("path", path)
    model = compiled(m, target)
    for n in [6, 1, 27 if target == "cpu" else 3, 2]:
        expected, value = [], n
        while value != 1:
            expected.append(value := value // 2 if value % 2 == 0 else 3 * value + 1)
        assert model(np.int32([n]))[0].tolist() == expected


def test_a_loop_reads_rows_and_shares_its_weights_and_kernels():
    weights = RANDOM.normal(size=(64, 64)).astype(np.float32) / 8
    m = wf.ModelBuilder()
    length = wf.Var("length")
    x, first, w = m.input("x", [length, 64]), m.input("h", [1, 64]), m.constant(weights)
    doubled = each(x, lambda v: 2 * v)

    def step(t, state):
        row = wf.compute("row", [1, 64], lambda _, j: wf.tanh(state[0][0, j] + doubled[t, j]))
        h = m.matmul(row, w)
        return [h], [h], True

    (last,), (steps,) = m.loop([first], step, count=length)
    m.output("steps", steps)
    m.output("after", m.matmul(last, w))
    model = compiled(m)
    assert model._network.weight_bytes() == weights.nbytes
    for count in [3, 0, 50]:
        rows, h = RANDOM.normal(size=(count, 64)).astype(np.float32), np.ones((1, 64), np.float32)
        inputs = {"x": rows, "h": h}
        expected = np.float32([(h := np.tanh(h + 2 * row) @ weights)[0] for row in rows])
        steps, after = model.run(inputs)
        np.testing.assert_allclose(steps, expected.reshape(count, 64), atol=1e-4)
        np.testing.assert_allclose(after, h @ weights, atol=1e-4)
    # What was defined before the loop runs once.
    assert [layer.shape for layer in model.profile(inputs) if layer.name == "each"] == [[50, 64]]


def test_state_may_grow_and_trade_places_in_nested_loops():
    m = wf.ModelBuilder()
    a, b, n = m.input("a", [1], wf.i64), m.input("b", [2], wf.i64), m.input("n", [], wf.i64)

    def outer(i, state):
        def append(j, inner):
            (old,) = inner
            size = old.shape[0]
            longer = wf.compute("longer", [size + 1], lambda k: wf.select(k < size, old[k], j))
            return [longer], [], True

        (grown,), _ = m.loop([state[0]], append, count=i, varying_axes=[[0]])
        return [state[1], grown], [], True

    results, _ = m.loop([a, b], outer, count=n[()], varying_axes=[[0], [0]])
    for name, result in zip("xy", results, strict=True):
        m.output(name, result)
    model = compiled(m)
    for count in [5, -1, 2]:
        x, y = [7], [8, 9]
        given = model(np.int64(x), np.int64(y), np.array(count))
        for i in range(count):
            x, y = y, x + list(range(i))
        assert [result.tolist() for result in given] == [x, y]


def test_a_recurrence_is_one_layer_and_goes_on_from_the_models_state():
    m = wf.ModelBuilder()
    x, kept = m.input("x", [wf.Var("length"), 3]), m.state("kept", [3])

    def step(t, state):
        h = wf.compute("h", [3], lambda j: state[0][j] / 2 + x[t, j])
        return [h], [h]

    (last,), (steps,) = wf.recurrence("decay", [kept], x.shape[0], step)
    m.update(kept, last)
    m.output("steps", steps)
    model, state = compiled(m), wf.State()
    rows, h = RANDOM.normal(size=(9, 3)).astype(np.float32), np.zeros(3)
    parts = [model.run({"x": part}, state=state)[0] for part in (rows[:2], rows[2:])]
    np.testing.assert_allclose(np.concatenate(parts), [h := h / 2 + x for x in rows], atol=1e-5)
    assert [layer.kind for layer in model.profile({"x": rows})].count("recurrence") == 1


def test_a_loop_that_never_ends_can_be_interrupted():
    m = wf.ModelBuilder()
    x = m.input("x", [1])
    (last,), _ = m.loop([x], lambda _, s: ([each(s[0], lambda v: v / 2)], [], s[0][0] >= 0))
    m.output("y", last)
    model = compiled(m)
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        model(np.float32([1]))
    assert model(np.float32([-4]))[0].tolist() == [-2]


def test_refuses_what_a_body_cannot_do():
    m = wf.ModelBuilder()
    x = m.input("x", [wf.Var("n")])
    positive = x.shape[0] > 1

    def nest(depth):
        return [x] if depth == 0 else m.branch(positive, lambda: nest(depth - 1), lambda: [x])

    def longer(_, state):
        return [wf.compute("longer", [state[0].shape[0] + 1], lambda i: 0.0 * x[0])], [], True

    with pytest.raises(wf.InputError, match="at most 16 deep"):
        nest(17)
    with pytest.raises(wf.InputError, match="where the other gives i32"):
        m.branch(positive, lambda: [x], lambda: [each(x, lambda v: wf.cast(wf.i32, v))])
    with pytest.raises(wf.InputError, match="belongs to the whole model"):
        m.branch(positive, lambda: [m.input("z", [1])], lambda: [x])
    with pytest.raises(wf.InputError, match="Name the axis as a varying one"):
        m.loop([x], longer, count=2)
    inside = []
    m.branch(positive, lambda: inside.append(m.softmax(x)) or [x], lambda: [x])
    with pytest.raises(wf.InputError, match="not a tensor of this model"):
        m.output("leak", inside[0])
    m.output("y", nest(16)[0])
    assert compiled(m)(np.float32([1, 2]))[0].tolist() == [1, 2]
