"""Calls on NumPy's arrays: memory, lifetimes, threads, forks and pickles."""

import gc
import multiprocessing
import pickle
import sys
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest

import warpfold as wf
from warpfold import _dispatch, ops

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(3, 4, 10)).astype(np.float32)
ROW = RANDOM.normal(size=10).astype(np.float32)


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def rms(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def centred(x):
    return x - x.mean(-1, keepdims=True)


def windows(x):
    return np.lib.stride_tricks.sliding_window_view(x, (2, 2), (2, 3))


M, LABELS = X[0], np.int64([0, 9, 3, 3])
CASES = {
    "softmax": (lambda: ops.softmax(X, axis=1), softmax(X, 1)),
    "log_softmax": (lambda: ops.log_softmax(X), np.log(softmax(X))),
    "logsumexp": (lambda: ops.logsumexp(X), np.log(np.exp(X).sum(-1))),
    "sum": (lambda: ops.sum(X, (0, 2)), X.sum((0, 2))),
    "prod": (lambda: ops.prod(X, 0), X.prod(0)),
    "mean": (lambda: ops.mean(X, (0, 1, 2)), X.mean()),
    "var": (lambda: ops.var(X), X.var(-1)),
    "max": (lambda: ops.max(X), X.max(-1)),
    "min": (lambda: ops.min(X), X.min(-1)),
    "any": (lambda: ops.any(X > 1), (X > 1).any(-1)),
    "all": (lambda: ops.all(X < 1), (X < 1).all(-1)),
    "argmax": (lambda: ops.argmax(X), X.argmax(-1)),
    "argmin": (lambda: ops.argmin(X), X.argmin(-1)),
    "topk": (lambda: ops.topk(X, 3)[1], np.argsort(-X)[..., :3]),
    "sort": (lambda: ops.sort(X, 1)[0], np.sort(X, 1)),
    "argsort": (lambda: ops.argsort(X, descending=True), np.argsort(-X)),
    "cumsum": (lambda: ops.cumsum(X), X.cumsum(-1)),
    "linear_recurrence": (
        lambda: ops.linear_recurrence(np.ones_like(M), M, ROW, 0),
        M.cumsum(0) + ROW,
    ),
    "layer_norm": (lambda: ops.layer_norm(X, ROW, ROW), rms(centred(X)) * ROW + ROW),
    "rms_norm": (lambda: ops.rms_norm(X, ROW), rms(X) * ROW),
    "group_norm": (
        lambda: ops.group_norm(X, ROW[:4], ROW[:4] * 0, 4),
        rms(centred(X)) * ROW[:4, None],
    ),
    "l2_normalize": (lambda: ops.l2_normalize(ROW), ROW / np.linalg.norm(ROW)),
    "cross_entropy": (lambda: ops.cross_entropy(M, LABELS), -np.log(softmax(M))[range(4), LABELS]),
    "gather": (lambda: ops.gather(X, LABELS), X[..., LABELS]),
    "scatter": (lambda: ops.scatter(ROW, LABELS, ROW[:4]), ROW + np.bincount(LABELS, ROW[:4])),
    "segment_reduce": (
        lambda: ops.segment_reduce(ROW, np.int64([0, 4, 10])),
        np.add.reduceat(ROW, [0, 4]),
    ),
    "segment_reduce_by_ids": (
        lambda: ops.segment_reduce_by_ids(ROW[:4], LABELS, 10),
        np.bincount(LABELS, ROW[:4]),
    ),
    "transpose": (lambda: ops.transpose(X), X.T),
    "matmul": (lambda: ops.matmul(X, M, transpose_b=True), X @ M.T),
    "tropical_matmul": (lambda: ops.tropical_matmul(M, M.T), (M[:, None] + M).max(-1)),
    "conv2d": (
        lambda: ops.conv2d(X[None], X[None, :, :2, :2]),
        np.einsum("nchwij,cij->nhw", windows(X[None]), X[:, :2, :2])[None],
    ),
    "max_pool": (lambda: ops.max_pool(X[None], 2), windows(X[None]).max((4, 5))),
    "average_pool": (lambda: ops.average_pool(X[None], 2), windows(X[None]).mean((4, 5))),
    "masked_softmax": (
        lambda: ops.masked_softmax(M[:1], np.int32([3]), 2)[:, :3],
        softmax(2 * M[:1, :3]),
    ),
    "attention": (
        lambda: ops.attention(X[None], X[None], X[None], np.tri(4, dtype=bool), scale=0.5)[0],
        softmax(np.where(np.tri(4), X @ X.transpose(0, 2, 1) / 2, -np.inf)) @ X,
    ),
    "gate_experts": (lambda: ops.gate_experts(M, 2)[0], softmax(-np.sort(-M)[:, :2])),
    "int4_matvec": (
        lambda: ops.int4_matvec(ROW[:8], np.int32([[0x79999999]]), np.float32([[2]]), 8),
        [2 * (ROW[:7].sum() - ROW[7])],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_operator(name):
    call, expected = CASES[name]
    result = call()
    assert isinstance(result, np.ndarray)
    assert result.shape == np.shape(expected)
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)


def test_scatters_into_a_view_in_place():
    cache = np.zeros((50, 8), np.float32)
    ops.scatter_(cache[:, ::2], np.int32([7, 3, 7]), M[:3, :4], axis=0, reduce="last")
    expected = np.zeros_like(cache)
    expected[[3, 7], ::2] = M[1:3, :4]
    np.testing.assert_array_equal(cache, expected)


def test_updates_views_in_place():
    x, residual = M.copy(), np.ones((4, 20), np.float32)
    ops.add_rms_norm(x, residual[:, ::-2], ROW)
    np.testing.assert_allclose(x, rms(M + 1) * ROW, rtol=1e-5)
    np.testing.assert_array_equal(residual[:, ::-2], M + 1)
    np.testing.assert_array_equal(residual[:, ::2], 1)


def test_new_sizes_stop_costing_compiles():
    kernels = set()
    for rows in range(20, 30):
        x = RANDOM.normal(size=(rows, rows + 50))
        np.testing.assert_allclose(ops.softmax(x), softmax(x))
        kernels.add(id(list(_dispatch._by_call.values())[-1]))
    assert len(kernels) == 2


def test_short_rows_keep_a_kernel_for_their_length():
    kernels = set()
    for shape in [(40, 50), (41, 60), (42, 10), (43, 10), (44, 10), (45, 70)]:
        x = RANDOM.normal(size=shape)
        np.testing.assert_allclose(np.exp(ops.log_softmax(x)), softmax(x))
        kernels.add((shape[1] == 10, id(list(_dispatch._by_call.values())[-1])))
    assert len({kernel for _, kernel in kernels}) == len(kernels)


def test_memory_is_shared_and_outlives_either_side():
    source = np.arange(6.0)
    alive = weakref.ref(source)
    ours = wf.Array(source[::-2])
    back = np.from_dlpack(ours)
    back[0] = 9
    assert source[5] == 9
    del source, ours
    gc.collect()
    assert back.tolist() == [9, 3, 1]
    assert alive() is not None
    del back
    assert alive() is None


def test_calls_and_unused_capsules_leak_no_reference():
    x = ROW.copy()
    before = sys.getrefcount(x)
    ops.softmax(x)
    wf.Array(x).__dlpack__()
    with pytest.raises(wf.InputError):
        ops.matmul(x, M)
    gc.collect()
    assert sys.getrefcount(x) == before


def test_an_input_may_lie_at_any_address_but_an_output_may_not():
    odd = np.frombuffer(bytearray(b"." + M.tobytes()), np.float32, offset=1).reshape(M.shape)
    np.testing.assert_allclose(ops.softmax(odd[:, ::-2]), softmax(M[:, ::-2]), rtol=1e-5)
    with pytest.raises(wf.InputError, match="not aligned"):
        wf.compile(wf.operator("softmax", [M.shape]))(M, odd)


def test_takes_an_old_producer():
    class Legacy:
        def __dlpack__(self, stream=None):
            return ROW.__dlpack__()

        def __dlpack_device__(self):
            return ROW.__dlpack_device__()

    np.testing.assert_allclose(np.from_dlpack(ops.softmax(Legacy())), softmax(ROW), rtol=1e-5)


def test_refuses_what_it_cannot_use():
    kernel = wf.compile(wf.operator("softmax", [[10]]))
    frozen = np.broadcast_to(ROW.copy(), 10)
    np.testing.assert_allclose(kernel(frozen), softmax(ROW), rtol=1e-5)
    with pytest.raises(wf.InputError, match="read-only"):
        kernel(ROW, frozen)
    with pytest.raises(wf.InputError, match="f64"):
        kernel(np.zeros(10))
    with pytest.raises(wf.InputError):
        kernel()
    with pytest.raises(TypeError, match="list is not a tensor"):
        ops.softmax([1.0, 2.0])


@pytest.mark.parametrize("step", ["compile", "run"])
def test_other_threads_run_meanwhile(step):
    x, k = wf.placeholder("x", [1]), wf.reduce_axis("k", 10**6)
    y = wf.compute("y", [1], lambda i: wf.reduce_sum(wf.sin(x[i] + k), k))
    op = wf.Operator(wf.Schedule([y]), [x, y])
    kernel, one = wf.compile(op), ROW[:1].copy()
    work = {"compile": lambda: wf.compile(op), "run": lambda: kernel(ROW[:1], one)}[step]
    woken, seen = threading.Event(), []
    thread = threading.Thread(target=lambda: seen.append(woken.wait()))
    interval = sys.getswitchinterval()
    # With this, a thread runs only when another gives the GIL up.
    sys.setswitchinterval(1e4)
    try:
        thread.start()
        woken.set()
        assert any((work(), seen)[1] for _ in range(10_000))
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def in_child(kernel):
    big = np.ones((64, 1000), np.float32)
    return kernel(M[:, ::2]), kernel(big, threads=2)[0, 0], ops.sum(big)[0]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_pickled_kernel_runs_in_another_process(start):
    kernel = wf.compile(wf.operator("softmax", [[wf.Var("rows"), wf.Var("columns")]]))
    in_child(kernel)  # Starts the threads that a fork will lack.
    with multiprocessing.get_context(start).Pool(1) as pool:
        twice = pickle.loads(pickle.dumps(kernel))
        strided, share, total = pool.apply_async(in_child, [twice]).get(120)
    np.testing.assert_allclose(strided, softmax(M[:, ::2]), rtol=1e-5)
    assert (share, total) == (pytest.approx(1e-3), 1000)


def test_numpy_reads_the_values_of_an_array():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    array = wf.Array(x.T)
    np.testing.assert_array_equal(np.asarray(array), x.T, strict=True)
    assert np.shares_memory(np.asarray(array), x)
    assert not np.shares_memory(np.array(array), x)
    np.testing.assert_array_equal(np.asarray(array, np.int64), x.T.astype(np.int64), strict=True)


def test_bfloat16_arrays_of_numpy_go_in_and_come_out():
    x = np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(ops.sum(x.T), np.array([3, 5, 7], x.dtype), strict=True)
    np.testing.assert_array_equal(np.asarray(wf.Array(x)), x, strict=True)
    kernel, y = wf.compile(wf.operator("cumsum", [[2, 3]], wf.bf16)), np.empty_like(x)
    kernel(x, y)
    assert y.tolist() == [[0, 1, 3], [3, 7, 12]]
    y.flags.writeable = False
    with pytest.raises(wf.InputError, match="read-only"):
        kernel(x, y)
