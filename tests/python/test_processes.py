"""Ctrl-C, forks, the limit on threads, and kernels that were stored."""

import os
import pickle
import signal
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import warpfold as wf

STORED = Path(__file__).parent / "stored"


def doubling():
    x = wf.placeholder("x", [8])
    return wf.compile([x, wf.compute("y", [8], lambda i: x[i] * 2)])


def chain_model(tmp_path, layers):
    """Each layer has a kernel of its own."""
    steps = "\n".join(
        f"s{i} = Softmax(y{i})  c{i} = Constant <value = float {{{i}.0}}> ()"
        f"  m{i} = Mul(s{i}, c{i})  y{i + 1} = Concat <axis = 1> (m{i}, x)"
        for i in range(layers)
    )
    header = '<ir_version: 10, opset_import: ["": 20]>'
    text = f"{header} g (float[2, 3] x) => (y{layers}) {{ y0 = Relu(x) {steps} }}"
    onnx.save(onnx.parser.parse_model(text), tmp_path / "chain.onnx")
    return wf.Model(tmp_path / "chain.onnx")


@pytest.fixture
def no_cache(monkeypatch):
    monkeypatch.setenv("WARPFOLD_CACHE_MB", "0")


def cpu_seconds_to_stop(work, after=0.2):
    """Counts the main thread's own time, which a busy machine does not stretch."""
    clock = time.pthread_getcpuclockid(threading.get_ident())
    sent = []

    def interrupt():
        sent.append(time.clock_gettime(clock))
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(after, interrupt)
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            work()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    return time.thread_time() - sent[0]


def test_ctrl_c_stops_the_reference_of_a_check():
    op = wf.operator("matmul", [[700, 700], [700, 700]])
    wf.compile(op)(*[np.ones((700, 700), np.float32)] * 2)
    assert cpu_seconds_to_stop(lambda: wf.check(op, "cpu"), after=1) < 0.5


def test_ctrl_c_stops_the_emulator():
    spin = """.version 7.0 .target sm_80 .address_size 64
    .visible .entry spin() { .reg .b32 %r; .reg .pred %p; mov.u32 %r, 0;
    AGAIN: add.u32 %r, %r, 1; setp.lt.u32 %p, %r, 1000000; @%p bra AGAIN; ret; }"""
    assert cpu_seconds_to_stop(lambda: wf.check_kernel(spin, None, [100_000], [32], [])) < 0.5


def test_ctrl_c_stops_a_first_run_and_the_next_one_works(tmp_path, no_cache):
    model = chain_model(tmp_path, 30)
    inputs = {"x": np.zeros((2, 3), np.float32)}
    assert cpu_seconds_to_stop(lambda: model.run(inputs), after=0.05) < 0.2
    np.testing.assert_allclose(model.run(inputs)[0].sum(axis=1), 29, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("forks_on_main", [True, False])
def test_a_child_runs_a_model_that_another_thread_was_compiling(tmp_path, no_cache, forks_on_main):
    model = chain_model(tmp_path, 10)
    totals, statuses = [], []

    def run():
        totals.append(model.run({"x": np.zeros((2, 3), np.float32)})[0].sum())

    def fork():
        time.sleep(0.03)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            try:
                run()
            finally:
                os._exit(0 if totals and np.isclose(totals[-1], 18) else 1)
        statuses.append(os.waitpid(child, 0)[1])

    other = threading.Thread(target=run if forks_on_main else fork)
    other.start()
    (fork if forks_on_main else run)()
    other.join()
    assert statuses == [0]
    assert totals == [pytest.approx(18)]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_set_threads_limits_kernels_models_and_operators(tmp_path):
    text = '<ir_version: 10, opset_import: ["": 20]> g (float[n, 999] x) => (y) { y = Softmax(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "softmax.onnx")
    x = np.ones((999, 999), np.float32)
    # A child starts with one thread, and a pool's threads never end.
    if (child := os.fork()) == 0:
        threads = 0
        try:
            wf.set_threads(1)
            wf.Model(tmp_path / "softmax.onnx").run({"x": x})
            wf.compile(wf.operator("softmax", [x.shape]))(x)
            wf.ops.softmax(x)
            time.sleep(0.2)  # For the last compile's thread to end.
            threads = len(list(Path("/proc/self/task").iterdir()))
        finally:
            os._exit(threads)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_any_flipped_bit_in_a_stored_kernel_is_an_error():
    state = doubling().__getstate__()
    for bit in [*range(800), *range(800, 8 * len(state), 37)]:
        damaged = bytearray(state)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(wf.InputError, match="damaged"):
            wf.Kernel.__new__(wf.Kernel).__setstate__(bytes(damaged))


def test_a_flipped_bit_in_a_stored_model_is_an_error(tmp_path):
    stored = bytearray(pickle.dumps(chain_model(tmp_path, 3)))
    stored[stored.index(np.float32(2).tobytes())] ^= 1
    with pytest.raises(wf.InputError, match="damaged"):
        pickle.loads(stored)


def test_a_cpu_kernel_pickled_without_a_checksum_still_runs():
    try:
        can_run = wf.Target("cpu:x86-64-v3").has_device
    except wf.InputError:
        can_run = False
    if not can_run:
        pytest.skip("the pickle is for x86-64-v3")
    kernel = pickle.loads((STORED / "cpu_kernel_v1.pickle").read_bytes())
    for each in (kernel, pickle.loads(pickle.dumps(kernel))):
        assert each(np.float32([1, 2, 3])).tolist() == [3, 5, 7]


def test_a_mistyped_knob_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPFOLD_TUNING", str(tmp_path / "tuning.txt"))

    def make(target):
        x = wf.placeholder("x", [64])
        k = wf.reduce_axis("k", wf.Knobs("waste", [x], target).choose("repeats", 2000, [1]))
        y = wf.compute("y", [64], lambda i: wf.reduce_max(x[i] - wf.cast(wf.f32, k), k))
        return wf.Operator(wf.Schedule([y]), [x, y])

    file = Path(wf.tune(make).file)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        wf.compile(make(wf.Target("cpu")))
    file.write_text(file.read_text().replace("repeats=", "repaets="))
    with pytest.warns(UserWarning, match="repaets=1 .* only repeats"):
        wf.compile(make(wf.Target("cpu")))
