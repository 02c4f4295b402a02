"""Recurrences and the state-space scans, beside loops in NumPy."""

import numpy as np
import pytest

import warpfold as wf
from warpfold import ops

RANDOM = np.random.default_rng(0)
GPUS = ["nvptx:sm_80", "rocm:gfx942", "spirv,warp=16"]


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def mamba_inputs(batch, channels, length, states=16):
    u, delta = normal(batch, channels, length), abs(normal(batch, channels, length)) / 4
    b, c = normal(batch, states, length), normal(batch, states, length)
    return [u, delta, -abs(normal(channels, states)), b, c, normal(channels)]


def mamba(u, delta, a, b, c, d):
    h, y = np.zeros((*u.shape[:2], a.shape[1])), np.zeros(u.shape)
    for t in range(u.shape[2]):
        dt = delta[..., t, None]
        h = np.exp(dt * a) * h + dt * u[..., t, None] * b[:, None, :, t]
        y[..., t] = (h * c[:, None, :, t]).sum(-1) + d * u[..., t]
    return y, h


def rwkv_inputs(batch, width, length, heads=2):
    return [*(normal(batch, heads, length, width) / 2 for _ in "rkvw"), normal(heads, width)]


def rwkv(r, k, v, w, u):
    s, y = np.zeros((*r.shape[:2], r.shape[3], r.shape[3])), np.zeros(r.shape)
    for t in range(r.shape[2]):
        kv = k[:, :, t, :, None] * v[:, :, t, None, :]
        y[:, :, t] = (r[:, :, t, :, None] * (s + u[..., None] * kv)).sum(2)
        s = np.exp(-np.exp(w[:, :, t, :, None])) * s + kv
    return y, s


def griffin_inputs(batch, channels, length):
    return [normal(batch, length, channels), 1 / (1 + np.exp(normal(batch, length, channels)))]


def griffin(x, a):
    h, y = np.zeros((x.shape[0], x.shape[2])), np.zeros(x.shape)
    for t in range(x.shape[1]):
        y[:, t] = h = a[:, t] * h + np.sqrt(1 - a[:, t] ** 2) * x[:, t]
    return y, h


# The inputs, the reference, the axis of the steps, and which inputs have it.
SCANS = {
    "selective_scan": (mamba_inputs, mamba, 2, [0, 1, 3, 4]),
    "wkv6": (rwkv_inputs, rwkv, 2, [0, 1, 2, 3]),
    "rg_lru": (griffin_inputs, griffin, 1, [0, 1]),
}


def assert_close(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(np.asarray(result), wanted, rtol=1e-4, atol=1e-4)


def at_any_length(name, inputs, target, dtype=wf.f32, **settings):
    _, _, axis, stepped = SCANS[name]
    shapes, length = [list(x.shape) for x in inputs], wf.Var("length")
    for i in stepped:
        shapes[i][axis] = length
    return wf.operator(name, shapes, dtype, target, **settings)


@pytest.mark.parametrize("name", SCANS)
def test_one_kernel_serves_every_length(name):
    make, reference, _, _ = SCANS[name]
    kernel = wf.compile(at_any_length(name, make(2, 70, 1), "cpu"))
    for length in [0, 1, 32, 75]:
        inputs = make(2, 70, length)
        assert_close(kernel(*inputs), reference(*inputs))


@pytest.mark.parametrize("name", SCANS)
def test_goes_on_from_its_state(name):
    make, reference, axis, stepped = SCANS[name]
    inputs, state, parts = make(3, 20, 41), None, []
    for steps in [range(7), range(7, 41)]:
        given = [x.take(steps, axis) if i in stepped else x for i, x in enumerate(inputs)]
        y, state = getattr(ops, name)(*given, state)
        parts.append(y)
    assert_close([np.concatenate(parts, axis), state], reference(*inputs))


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize(("name", "size"), [("selective_scan", 200), ("wkv6", 16), ("rg_lru", 70)])
def test_a_gpu_moves_each_byte_about_once(name, size, target):
    make, reference, _, _ = SCANS[name]
    inputs = make(1, size, 35)
    report = wf.check(at_any_length(name, inputs, target), target, inputs, emulate=True)
    assert report.ok, str(report)
    assert report.kernels == 1
    expected = reference(*inputs)
    assert_close(report.outputs, expected)
    moved = report.counters.global_read_bytes + report.counters.global_written_bytes
    assert moved <= 1.2 * 4 * sum(x.size for x in [*inputs, *expected])


@pytest.mark.parametrize("name", SCANS)
def test_halves_keep_their_state_in_f32(name):
    inputs = SCANS[name][0](1, 8, 9)
    op = at_any_length(name, inputs, "cpu", wf.f16, initial=True)
    report = wf.check(op, "cpu", sizes={"length": 3})
    assert report.ok, str(report)
    assert [x.dtype for x in report.outputs] == [wf.f16, wf.f32]


def elman(x, weights, first):
    """A layer that mixes its state's columns, and whose steps have two outputs."""

    def step(t, state):
        k = wf.reduce_axis("k", weights.shape[0])
        total = wf.compute(
            "total", first.shape, lambda b, j: wf.reduce_sum(state[0][b, k] * weights[k, j], k)
        )
        h = wf.compute("h", first.shape, lambda b, j: wf.tanh(total[b, j] + x[t, b, j]))
        peak = wf.compute("peak", first.shape[:1], lambda b: wf.reduce_max(h[b, k], k))
        return [h], [h, peak]

    return wf.recurrence("elman", [first], x.shape[0], step, [0, 1])


@pytest.mark.parametrize("target", ["cpu", *GPUS[:2]])
def test_a_step_may_mix_its_state(target):
    length, batch = wf.Var("length"), wf.Var("batch")
    shapes = {"x": [length, batch, 37], "weights": [37, 37], "first": [batch, 37]}
    given = [wf.placeholder(name, shape, wf.f32) for name, shape in shapes.items()]
    state, outputs = elman(*given)
    op = wf.auto_schedule([*given, *outputs, *state], target)
    for rows in [1, 3, 13] if target == "cpu" else [2]:
        x, weights, h = normal(5, rows, 37), normal(37, 37) / 8, normal(rows, 37)
        report = wf.check(op, target, [x, weights, h])
        assert report.ok, str(report)
        assert report.kernels == 1
        steps = np.stack([h := np.tanh(h @ weights + row) for row in x])
        assert_close(report.outputs, [steps, steps.max(2).T, h])


def test_later_stages_read_the_steps_and_need_no_schedule():
    x = wf.placeholder("x", [6, 4], wf.i32)
    zero = wf.compute("zero", [4], lambda j: wf.cast(wf.i32, 0))

    def step(t, state):
        rolled = wf.compute("rolled", [4], lambda j: state[0][(j + 1) % 4] + x[t, j])
        return [rolled], [state[0]]

    before = wf.recurrence("roll", [zero], 6, step)[1][0]
    y = wf.compute("y", [6, 4], lambda t, j: 2 * before[t, j])
    values, expected = np.arange(24, dtype=np.int32).reshape(6, 4), np.zeros((6, 4))
    for t in range(5):
        expected[t + 1] = np.roll(expected[t], -1) + values[t]
    for op in [wf.Operator(wf.Schedule([y]), [x, y]), wf.auto_schedule([x, y], "cpu")]:
        np.testing.assert_array_equal(wf.compile(op)(values), 2 * expected)


def test_refuses_what_it_cannot_carry():
    x = wf.placeholder("x", [6, 4], wf.f32)
    first = wf.compute("first", [4], lambda j: x[0, j])

    def step(t, state):
        h = wf.compute("h", [4], lambda j: state[0][j] + x[t, j])
        return [h], [h]

    with pytest.raises(wf.InputError, match="one shape"):
        wf.recurrence("sums", [first, x], 6, step)
    with pytest.raises(wf.InputError, match="cannot become axis 2"):
        wf.recurrence("sums", [first], 6, step, [2])
    with pytest.raises(wf.InputError, match="type or shape is different"):
        wf.recurrence("sums", [first], 6, lambda t, state: ([x], []))
    sums = wf.recurrence("sums", [first], 6, step)[1][0]
    with pytest.raises(wf.ScheduleError, match="later steps are still to come"):
        wf.compile([x, wf.in_place(sums, x)])
