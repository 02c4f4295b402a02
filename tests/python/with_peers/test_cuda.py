"""PyTorch's CUDA tensors, on a real GPU: graphs, streams, strided inputs and index errors."""

import gc

import onnx
import pytest
import torch
from torch.nn import functional

import warpfold as wf
import warpfold.torch as wt
from warpfold import _dispatch, ops

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")

SEEDED = torch.Generator().manual_seed(0)
FILTERS = torch.randn(16, 3, 3, 3, generator=SEEDED) / 5
CLASSES = torch.randn(16, 10, generator=SEEDED)
HALF_A_SECOND = 10**9  # In the GPU's cycles.


def random(*shape):
    return torch.randn(shape, generator=SEEDED).cuda()


def exact(x):
    """For a reference. On the CPU it needs neither cuDNN nor cuBLAS, which are slow to load."""
    return x.cpu().double()


def assert_near(result, expected):
    assert result.is_cuda
    torch.testing.assert_close(
        exact(result), expected, rtol=1e-4, atol=1e-4 * expected.abs().max().item()
    )


def classify(image):
    features = functional.conv2d(exact(image), exact(FILTERS), padding=1).relu()
    return (features.mean((2, 3)) @ exact(CLASSES)).softmax(-1)


@pytest.fixture(scope="module")
def model():
    proto = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        classifier (float[4, 3, 32, 32] image) => (float[4, 10] probabilities) {
            c = Conv <pads = [1, 1, 1, 1]> (image, filters)
            r = Relu(c)
            p = GlobalAveragePool(r)
            f = Flatten(p)
            logits = MatMul(f, classes)
            probabilities = Softmax(logits)
        }""")
    for name, weights in (("filters", FILTERS), ("classes", CLASSES)):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(weights.numpy(), name))
    return wf.Model.from_files({"model.onnx": proto.SerializeToString()})


def image_in(layout):
    x = random(4, 3, 32, 32)
    if layout == "channels_last":
        return x.contiguous(memory_format=torch.channels_last)
    return random(x.numel() + 1)[1:].view(x.shape) if layout == "misaligned" else x


def capture(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def assert_replays(graph, result, x, reference):
    for _ in range(2):
        x.copy_(random(*x.shape))
        graph.replay()
        assert_near(result, reference(x))


def assert_only_queues(call):
    """A call that waited for the device would outlast the sleep that is queued before it."""
    for _ in range(2):
        torch.cuda._sleep(1)
        call()
    torch.cuda.synchronize()
    torch.cuda._sleep(HALF_A_SECOND)
    for _ in range(3):
        call()
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def test_cuda_compiles_after_pytorch_has_used_its_own_nvrtc():
    double = torch.cuda.jiterator._create_jit_fn(
        "template <typename T> T twice(T x) { return x + x; }"
    )
    x = random(3, 77)
    assert_near(double(x), 2 * exact(x))
    assert wf.Array(x).target.name.startswith("cuda:")
    assert_near(ops.log_softmax(x), exact(x).log_softmax(-1))


def test_a_graph_captures_a_wide_softmax():
    x = random(8, 128256)
    graph, y = capture(lambda: ops.softmax(x))
    assert_replays(graph, y, x, lambda x: exact(x).softmax(-1))


def test_a_graph_captures_a_convolution():
    x, w = random(2, 16, 20, 20), random(32, 16, 3, 3)
    graph, y = capture(lambda: ops.conv2d(x, w, pad=1))
    assert_replays(graph, y, x, lambda x: functional.conv2d(exact(x), exact(w), padding=1))


def test_a_graph_captures_a_registered_operator():
    x = random(8, 128256)
    graph, y = capture(lambda: wt.softmax(x))
    assert_replays(graph, y, x, lambda x: exact(x).softmax(-1))


@pytest.mark.parametrize("layout", ["row_major", "channels_last", "misaligned"])
def test_a_graph_captures_a_model(model, layout):
    x = image_in(layout)
    graph, (y,) = capture(lambda: model.run({"image": x}))
    assert_replays(graph, y, x, classify)


def test_a_graph_captures_a_call_on_a_stream_of_its_own(model):
    x, side = image_in("row_major"), torch.cuda.Stream()
    graph, (y,) = capture(lambda: model.run({"image": x}, stream=side.cuda_stream))
    assert_replays(graph, y, x, classify)


def test_a_graph_outlives_the_cache_of_kernels(monkeypatch):
    x = random(5, 333)
    graph, y = capture(lambda: ops.cumsum(x))
    monkeypatch.setattr(_dispatch, "MOST_KERNELS", 1)
    assert_near(ops.mean(x), exact(x).mean(-1))
    gc.collect()
    assert [pattern[0] for pattern in _dispatch._by_pattern] == ["mean"]
    assert_replays(graph, y, x, lambda x: exact(x).cumsum(-1))


@pytest.mark.parametrize("layout", ["row_major", "channels_last"])
def test_a_repeated_run_only_queues_kernels(model, layout):
    x = image_in(layout)
    assert_only_queues(lambda: model.run({"image": x}))
    gc.collect()
    before = torch.cuda.memory_allocated()
    (y,) = model.run({"image": x})
    assert torch.cuda.memory_allocated() > before
    assert_near(y, classify(x))
    del y
    assert torch.cuda.memory_allocated() == before


def test_calls_follow_the_current_stream(model):
    source, x, side = image_in("row_major"), image_in("row_major"), torch.cuda.Stream()
    model.run({"image": x})
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(HALF_A_SECOND // 5)
        x.copy_(source)
        (y,) = model.run({"image": x})
    wf.synchronize()
    assert side.query()
    assert_near(y, classify(source))


def test_a_chosen_stream_is_ordered_with_the_current_one_and_never_waited_for(model):
    source, x, side = image_in("row_major"), image_in("row_major"), torch.cuda.Stream()
    assert_only_queues(lambda: model.run({"image": x}, stream=side.cuda_stream))
    torch.cuda._sleep(HALF_A_SECOND // 5)
    x.copy_(source)
    with torch.cuda.stream(side):
        torch.cuda._sleep(HALF_A_SECOND // 2)
    (y,) = model.run({"image": x}, stream=side.cuda_stream)
    assert_near(y, classify(source))


def test_the_next_call_raises_an_index_out_of_range():
    x, good, bad = random(4, 10), torch.tensor([1, 2]).cuda(), torch.tensor([1, 10]).cuda()
    ops.gather(x, bad)
    torch.cuda.synchronize()
    with pytest.raises(wf.InputError, match=r"gather.* met an index out of range"):
        ops.gather(x, good)
    assert_near(ops.gather(x, good), exact(x)[:, 1:3])

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(HALF_A_SECOND // 5)
        ops.gather(x, bad)
    with pytest.raises(wf.InputError, match=r"gather.* met an index out of range"):
        wf.synchronize()
    wf.synchronize()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_a_model_runs_on_its_inputs_device(model):
    x = image_in("row_major").to("cuda:1")
    (y,) = model.run({"image": x})
    assert y.device == x.device
    assert_near(y, classify(x))
