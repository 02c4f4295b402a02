"""Kernels called from Python on the stand-in GPUs: graphs, streams, caches and index errors."""

import gc
import pickle
import weakref
from pathlib import Path

import framework
import numpy as np
import pytest
from conftest import built, gpu_at
from framework import Foreign, only_queueing
from reference import assert_near, convolve, random, softmax

import warpfold as wf
from warpfold import _dispatch, ops


def test_a_kernel_and_its_pickle_give_numpys_answer(target, gpu_of_target):
    kernel = wf.compile(wf.operator("softmax", [[wf.Var("rows"), 1000]], target=target), target)
    x = random(3, 1000)
    for each in (kernel, pickle.loads(pickle.dumps(kernel))):
        assert_near(each(gpu_of_target.tensor(x)), softmax(x))


def test_a_cuda_kernel_pickled_without_a_checksum_still_reaches_the_driver():
    built("cuda:sm_80")
    stored = Path(__file__).parents[3] / "python/stored/cuda_kernel_v1.pickle"
    kernel = pickle.loads(stored.read_bytes())
    # It holds a cubin for sm_80 and no PTX, so the stand-in can read it but cannot execute it.
    with pytest.raises(wf.Error, match=r"NO_BINARY_FOR_GPU.*sm_90"):
        kernel(gpu_at("cuda", 0).tensor(random(100)))


WEIGHTS = random(8, 4, 3, 3)
WITH_WORKSPACES = {
    "softmax": ((1, 270000), lambda x, _: ops.softmax(x), softmax),
    "conv2d": ((1, 4, 6, 6), ops.conv2d, lambda x: convolve(x, WEIGHTS)),
}


def assert_replays(replay, result, x, reference):
    values = random(*x.shape)
    x.assign(values)
    x.gpu.wait()
    replay()
    assert_near(result, reference(values))


def convolution(x):
    target = wf.Array(x).target
    return wf.compile(wf.operator("conv2d", [x.shape, WEIGHTS.shape], target=target), target)


@pytest.mark.parametrize("name", WITH_WORKSPACES)
def test_a_graph_captures_a_workspace_from_the_callers_allocator(gpu, name):
    shape, function, reference = WITH_WORKSPACES[name]
    x, weights = gpu.tensor(random(*shape)), gpu.tensor(WEIGHTS)
    function(x, weights)
    blocks, given_back = gpu.blocks_in_use, sum(map(len, gpu.free.values()))
    replay, y = gpu.capture(lambda: function(x, weights))
    assert gpu.blocks_in_use == blocks + 1
    assert sum(map(len, gpu.free.values())) == given_back + 1, "it took no workspace"
    assert_replays(replay, y, x, reference)


def test_a_graph_that_the_library_does_not_know_of_gets_no_workspace_from_it(gpu):
    x, weights, side = gpu.tensor(random(1, 4, 6, 6)), gpu.tensor(WEIGHTS), gpu.new_stream()
    kernel = convolution(x)
    kernel(x, weights)
    with pytest.raises(wf.InputError, match="needs a workspace"):
        gpu.capture(lambda: kernel(x, weights, stream=side), stream=side)
    replay, y = gpu.capture(lambda: kernel(x, weights, stream=side))
    assert_replays(replay, y, x, lambda x: convolve(x, WEIGHTS))


def test_captured_code_stays_loaded_and_the_rest_is_bounded(gpu, monkeypatch):
    monkeypatch.setattr(_dispatch, "MOST_KERNELS", 2)
    monkeypatch.setattr(_dispatch, "MOST_REMEMBERED", 3)
    x = gpu.tensor(random(2, 33))
    ops.cumsum(x)
    replay, y = gpu.capture(lambda: ops.cumsum(x))
    modules = framework.counts().modules
    for function in (ops.sum, ops.max, ops.min, ops.mean):
        function(x)
    assert [pattern[0] for pattern in _dispatch._by_pattern] == ["min", "mean"]
    assert framework.counts().modules <= modules + 2
    assert_replays(replay, y, x, lambda x: x.cumsum(-1))


def test_sizes_that_must_be_constants_keep_a_bounded_number_of_kernels(monkeypatch):
    monkeypatch.setattr(_dispatch, "MOST_KERNELS", 3)
    for width in (8, 16, 24, 32, 40):
        x, words = np.ones(width, np.float32), np.full((7, width // 8), 0x19999999, np.int32)
        result = ops.int4_matvec(x, words, np.ones(words.shape, np.float32), 8)
        np.testing.assert_array_equal(result, 0)
    assert sum(map(len, _dispatch._by_pattern.values())) == 3


def test_forgetting_calls_during_a_capture_unloads_nothing(gpu, monkeypatch):
    inputs = [gpu.tensor(random(rows, 7)) for rows in (2, 3, 4)]
    for x in inputs:
        ops.prod(x)
    monkeypatch.setattr(_dispatch, "MOST_REMEMBERED", 1)
    _dispatch._by_call.clear()
    replay, results = gpu.capture(lambda: [ops.prod(x) for x in inputs])
    assert_replays(replay, results[0], inputs[0], lambda x: x.prod(-1))


def test_a_chosen_stream_is_ordered_with_the_librarys_and_never_waited_for(gpu):
    x, weights, side = gpu.tensor(random(1, 4, 6, 6)), gpu.tensor(WEIGHTS), gpu.new_stream()
    kernel, values = convolution(x), random(*x.shape)
    kernel(x, weights, stream=side)
    with only_queueing():
        x.assign(values)
        y = kernel(x, weights, stream=side)
        x.assign(0)
    with gpu.on(side):
        gpu.wait()  # This stream runs ahead of the library's, as far as it may.
    assert_near(y, convolve(values, WEIGHTS))
    x.assign(values * 2)
    assert_near(kernel(x, weights, stream=side), convolve(values * 2, WEIGHTS))


def test_another_librarys_tensors_are_held_until_their_kernel_has_run(gpu):
    values, side = random(2, 9), gpu.new_stream()
    x, y = gpu.tensor(values), gpu.tensor(values)
    target = wf.Array(x).target
    kernel = wf.compile(wf.operator("softmax", [x.shape], target=target), target)
    kernel(Foreign(x), Foreign(y))
    with only_queueing():
        kernel(Foreign(x), Foreign(y), stream=side)
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is not None
    wf.synchronize()
    assert alive() is None
    assert_near(y, softmax(values))


def test_the_next_call_on_that_device_raises_an_index_out_of_range(gpu, other_gpu):
    values = random(2, 5)
    x, elsewhere = gpu.tensor(values), other_gpu.tensor(values)
    ops.gather(x, gpu.tensor(np.int64([1, 5])))
    gpu.wait()
    assert_near(ops.softmax(elsewhere), softmax(values))
    with pytest.raises(wf.InputError, match=r"^gather\w* met an index out of range in an earlier"):
        ops.softmax(x)
    assert_near(ops.softmax(x), softmax(values))


def test_synchronize_waits_for_any_stream(gpu):
    x, indices = gpu.tensor(random(2, 5)), gpu.tensor(np.int64([1, 5]))
    with gpu.on(gpu.new_stream()):
        ops.gather(x, indices)
    with pytest.raises(wf.InputError, match=r"^gather\w* met an index out of range"):
        wf.synchronize()
