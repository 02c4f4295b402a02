"""ONNX models run from Python on the stand-in GPUs."""

import functools

import decoders
import numpy as np
import onnx
import pytest
from framework import only_queueing
from reference import assert_near, convolve, random, softmax

import warpfold as wf
from warpfold import backend

FILTERS, CLASSES = random(4, 3, 3, 3), random(4, 5)


def parsed(text, **weights):
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 20]>' + text)
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def opened(proto, target=None):
    return wf.Model.from_files({"model.onnx": proto.SerializeToString()}, target)


CLASSIFIER = parsed(
    """classifier (float[2, 3, 6, 6] image) => (float[2, 5] probabilities) {
        c = Conv(image, filters)
        p = GlobalAveragePool(c)
        f = Flatten(p)
        logits = MatMul(f, classes)
        probabilities = Softmax(logits)
    }""",
    filters=FILTERS,
    classes=CLASSES,
)
MODEL = opened(CLASSIFIER)


def classify(image):
    return softmax(convolve(image, FILTERS).mean((2, 3)) @ CLASSES)


def image_in(layout, gpu):
    if layout == "channels_last":
        return gpu.tensor(random(2, 6, 6, 3).transpose(0, 3, 1, 2))
    x = gpu.tensor(random(2, 3, 6, 6))
    return x.misaligned() if layout == "misaligned" else x


@pytest.mark.parametrize("layout", ["row_major", "channels_last", "misaligned"])
def test_a_repeated_run_only_queues_work_and_can_be_captured(gpu, layout):
    x, side = image_in(layout, gpu), gpu.new_stream()
    MODEL.run({"image": x})
    blocks = gpu.blocks_in_use
    with only_queueing():
        MODEL.run({"image": x})
        (y,) = MODEL.run({"image": x}, stream=side)
    assert gpu.blocks_in_use == blocks + 1
    assert_near(y, classify(x.numpy()))

    replay, (y,) = gpu.capture(lambda: MODEL.run({"image": x}))
    x.assign(random(*x.shape))
    expected = classify(x.numpy())
    replay()
    assert_near(y, expected)


def test_a_first_run_is_refused_and_leaves_the_capture_valid(gpu):
    x = image_in("row_major", gpu)
    with pytest.raises(wf.InputError, match="Run it once before the capture"):
        gpu.capture(lambda: opened(CLASSIFIER).run({"image": x}))


def test_a_model_runs_on_its_inputs_device(gpu, other_gpu):
    prepared = backend.prepare(CLASSIFIER, f"{gpu.kind.upper()}:1")
    for model in (MODEL, prepared.model):
        for each in (gpu, other_gpu):
            x = image_in("row_major", each)
            (y,) = model.run({"image": x})
            assert y.gpu is each
            assert_near(y, classify(x.numpy()))


def test_an_index_error_names_the_layer(gpu):
    lookup = parsed("g (int64[2] ids) => (float[2, 5] y) { y = Gather(table, ids) }", table=CLASSES)
    model, good = opened(lookup), gpu.tensor(np.int64([3, 0]))
    model.run({"ids": gpu.tensor(np.int64([3, 4]))})
    gpu.wait()
    with pytest.raises(wf.InputError, match=r"^Gather met an index out of range"):
        model.run({"ids": good})
    assert_near(model.run({"ids": good})[0], CLASSES[[3, 0]])


def test_a_captured_plan_outlives_the_cache_of_plans(gpu):
    """The shape stays on the host, so that choosing its plan needs no wait."""
    text = "g (int64[n] shape, float[20] x) => (float[] y) { z = Add(x, w) y = Reshape(z, shape) }"
    values, weights = random(20), random(20)
    model, x = opened(parsed(text, w=weights)), gpu.tensor(values)

    def run(*shape):
        return model.run({"shape": np.int64(shape), "x": x})[0]

    run(20)
    replay, y = gpu.capture(lambda: run(20))
    for rows in (1, 2, 4, 5, 10, 20):
        for shape in ((rows, -1), (-1, rows), (rows, 20 // rows)):
            run(*shape)
    replay()
    assert_near(y, values + weights)


IDS = np.int64([[3, 1, 4, 1, 5, 9]])


def test_a_graph_replays_a_decoding_step_at_any_position(gpu):
    model, state = decoders.opened("GroupQueryAttention", state=True, capacity=6), wf.State()
    token, mask = gpu.tensor(IDS[:, :1]), gpu.tensor(np.int64([[1, 0, 0, 0, 0, 0]]))
    logits = gpu.tensor(random(1, 1, decoders.WORDS))

    def step():
        return model.run({"ids": token, "mask": mask}, state=state, outputs={"logits": logits})

    step()
    with only_queueing():
        step()
    replay, _ = gpu.capture(step)
    for ids in (IDS[:, :4], IDS[:, 4:]):
        state.reset()
        for place in range(ids.shape[1]):
            token.assign(ids[:, place : place + 1])
            mask.assign(np.int64([np.arange(6) <= place]))
            gpu.wait()
            replay()
            assert_near(logits, decoders.logits_of(ids)[:, place : place + 1])


def test_a_graph_refuses_a_new_state_and_a_position_that_only_the_host_has(gpu):
    inputs = {name: gpu.tensor(x) for name, x in decoders.step_inputs(IDS, 0, 1).items()}
    for form, words in [("GroupQueryAttention", "first run"), ("Attention", "changes with each")]:
        run = functools.partial(decoders.opened(form, state=True, capacity=6).run, inputs)
        run(state=wf.State())
        with pytest.raises(wf.InputError, match=words):
            gpu.capture(functools.partial(run, state=wf.State()))
