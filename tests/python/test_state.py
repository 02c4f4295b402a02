"""Caches and other state that stay in a model, bound outputs, and shared weights."""

import copy
import os
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from decoders import FORMS, WORDS, logits_of, opened, step_inputs

import warpfold as wf

IDS = np.random.default_rng(1).integers(0, WORDS, (2, 80))
GPUS = ["rocm:gfx942"]
if os.environ.get("WARPFOLD_FULL_TESTS"):
    GPUS += ["rocm:gfx1100", "nvptx:sm_80", "spirv,warp=16"]


def assert_decodes(model, state, ids, ends, start=0):
    for end in ends:
        (logits,) = model.run(step_inputs(ids, start, end), state=state)
        np.testing.assert_allclose(logits, logits_of(ids)[:, start:end], atol=2e-5)
        start = end


def parsed(text, **weights):
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 20]>' + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    return {"model.onnx": model.SerializeToString()}


@pytest.mark.parametrize("form", FORMS)
def test_a_cache_gives_the_answers_of_the_whole_sequence(form):
    model, state = opened(form, state=True, capacity=72), wf.State()
    assert ([port.name for port in model.inputs], model.output_names) == (
        ["ids", "mask"],
        ["logits"],
    )
    assert_decodes(model, state, IDS, [5, 6, 7, 62, 64, 65, 72])
    full = "index out of range" if form == "TensorScatter" else "the cache is full"
    with pytest.raises(wf.InputError, match=full):
        model.run(step_inputs(IDS, 72, 73), state=state)

    state.truncate(3)
    other = np.concatenate([IDS[:, :3], IDS[:, 40:]], 1)
    assert_decodes(model, copy.copy(state), other, [4, 9], start=3)
    assert_decodes(model, state, IDS, [8], start=3)
    state.reset()
    assert_decodes(model, state, IDS[1:], [2, 3])


@pytest.mark.parametrize("form", ["Attention", "GroupQueryAttention", "TensorScatter", "MatMul"])
def test_a_step_holds_no_copy_of_the_cache(form):
    model, state = opened(form, state=True, capacity=72), wf.State()
    model.run(step_inputs(IDS, 0, 70), state=state)
    layers = model.profile(step_inputs(IDS, 70, 71), state=state)
    # Only the two that write in place give anything of the cache's size.
    assert [layer.shape for layer in layers if np.prod(layer.shape) > 200] == [[2, 2, 72, 8]] * 2


@pytest.mark.parametrize("form", ["Attention", "GroupQueryAttention"])
def test_without_state_the_past_and_the_present_are_plain_tensors(form):
    model, past = opened(form), [np.zeros((2, 2, 0, 8), np.float32)] * 2
    for start, end in [(0, 5), (5, 6)]:
        pasts = dict(zip(["past_key", "past_value"], past, strict=True))
        logits, *past = model.run(step_inputs(IDS, start, end) | pasts)
        assert past[0].shape == (2, 2, end, 8)
        np.testing.assert_allclose(logits, logits_of(IDS)[:, start:end], atol=2e-5)


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("form", ["Attention", "GroupQueryAttention"])
def test_gpus_give_the_same_answers(form, target):
    model = opened(form, target, emulate=True, state=True, capacity=8)
    assert_decodes(model, wf.State(), IDS[:1], [3, 4])


def test_threads_decode_with_states_of_their_own_and_a_pickle_keeps_the_options():
    model = pickle.loads(pickle.dumps(opened("GroupQueryAttention", state=True, capacity=72)))
    with ThreadPoolExecutor(3) as pool:
        sequences = [IDS[:1, start:] for start in range(6)]
        list(pool.map(lambda ids: assert_decodes(model, wf.State(), ids, range(2, 20)), sequences))


COUNTER = parsed(
    "g (float[n] x, float[n] h) => (float[n] y, float[n] sum) { sum = Add(h, x) y = Neg(h) }"
)
ONES = np.ones(2, np.float32)


def test_named_pairs_keep_a_recurrent_state():
    model, state = wf.Model.from_files(COUNTER, state={"h": "sum"}), wf.State()
    state.set("h", np.float32([10, 20]))
    assert [model.run({"x": ONES}, state=state)[0][1] for _ in range(3)] == [-20, -21, -22]
    np.testing.assert_array_equal(state.get("h"), [13, 23])


def test_a_builder_keeps_a_cache():
    m, length = wf.ModelBuilder(), wf.Var("length")
    m.state(length)
    m.output("all", m.append(m.state("rows", [8]), m.input("x", [wf.Var("n")]), 0, length))
    model, state = wf.compile(m, "cpu"), wf.State()
    model(ONES, state=state)
    np.testing.assert_array_equal(model(ONES[:1] * 5, state=state)[0], [1, 1, 5])


def test_mistakes_with_state_are_named():
    with pytest.raises(wf.InputError, match="no past and present"):
        wf.Model.from_files(COUNTER, state=True)
    with pytest.raises(wf.InputError, match='no output "z"'):
        wf.Model.from_files(COUNTER, state={"h": "z"})
    with pytest.raises(wf.InputError, match="Pass state=True"):
        opened("Attention", capacity=8)
    with pytest.raises(wf.InputError, match="Give it a capacity"):
        opened("Attention", state=True)
    with pytest.raises(wf.InputError, match="Give the run a State"):
        wf.Model.from_files(COUNTER, state={"h": "sum"}).run({"x": ONES})
    shrinks = parsed("g (float[2] x, float[3] h) => (float[2] y) { y = Neg(x) }")
    with pytest.raises(wf.InputError, match=r'state "h".*f32 \[3\].*f32 \[2\], cannot replace'):
        wf.Model.from_files(shrinks, state={"h": "y"}).run({"x": ONES}, state=wf.State())


def test_outputs_are_written_to_the_callers_tensors():
    model, inputs = wf.Model.from_files(COUNTER), {"x": ONES, "h": 2 * ONES}
    total = np.zeros(2, np.float32)
    y, same = model.run(inputs, outputs={"sum": total})
    assert same is total
    np.testing.assert_array_equal([y, total], [[-2, -2], [3, 3]])
    for outputs, words in [
        ({"sum": np.zeros(3, np.float32)}, r"sum must be f32 \[2\] on cpu, but is f32 \[3\]"),
        ({"sum": np.zeros(4, np.float32)[::2]}, "row-major"),
        ({"sum": ONES}, "overlaps an input"),
        ({"other": total}, "has the outputs"),
    ]:
        with pytest.raises(wf.InputError, match=words):
            model.run(inputs, outputs=outputs)


def test_a_repeated_run_follows_new_tensors_states_and_errors():
    model, states = opened("GroupQueryAttention", state=True, capacity=72), [wf.State(), wf.State()]
    for place in range(4):
        for row, state in enumerate(states):
            assert_decodes(model, state, IDS[row : row + 1], [place + 1], start=place)
    inputs = step_inputs(IDS[:1].copy(), 3, 4)
    (expected,) = model.run(inputs, state=states[0])
    token, inputs["ids"][0, 0] = inputs["ids"].item(), WORDS
    with pytest.raises(wf.InputError, match="index out of range"):
        model.run(inputs, state=states[0])
    inputs["ids"][0, 0] = token
    np.testing.assert_array_equal(model.run(inputs, state=states[0])[0], expected)


@pytest.mark.parametrize("target", ["cpu", "cpu:x86-64-v2"])
def test_weights_that_fit_bf16_take_half_the_memory_and_give_the_same_bits(target):
    random = np.random.default_rng(0)
    narrow = (random.standard_normal((512, 1024), np.float32).view("u4") >> 16 << 16).view("f4")
    narrow[:, 0] = np.float32(2**-130)  # A denormal.
    wide = narrow.copy()
    wide.view("u4")[-1, -1] += 1
    text = "g (float[n, 512] x) => (float[n, 1024] y) { y = MatMul(x, w) }"
    models = [wf.Model.from_files(parsed(text, w=w), target) for w in (narrow, wide)]
    for rows in (1, 9):
        inputs = {"x": random.standard_normal((rows, 512), np.float32)}
        first, second = (model.run(inputs)[0][:, :-1] for model in models)
        np.testing.assert_array_equal(first, second)
    assert [model.weight_bytes(inputs) for model in models] == [narrow.nbytes // 2, wide.nbytes]


def resident_bytes():
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.parametrize("external", [False, True])
def test_plans_share_one_copy_of_the_weights(tmp_path, external):
    table = np.random.default_rng(0).standard_normal((1 << 15, 256), np.float32)
    text = """g (int64[n] ids, int64[2] shape) => (float[] y) {
        x = Gather(table, ids)  head = Transpose(table)  z = MatMul(x, head)  y = Reshape(z, shape)
    }"""
    proto = onnx.load_from_string(parsed(text, table=table)["model.onnx"])
    onnx.save(proto, tmp_path / "tied.onnx", save_as_external_data=external, location="data")

    def run_two_plans():
        model = wf.Model(tmp_path / "tied.onnx")
        for rows in (1, 2):
            (y,) = model.run({"ids": np.int64([rows]), "shape": np.int64([rows, -1])})
            np.testing.assert_allclose(y.ravel(), table @ table[rows], atol=1e-3)
        return model

    first = run_two_plans()  # The compiler takes its own memory.
    before = resident_bytes()
    second = run_two_plans()
    assert resident_bytes() - before < 1.5 * table.nbytes

    for path in tmp_path.iterdir():
        path.write_bytes(b"")
    inputs = {"ids": np.int64([9]), "shape": np.int64([16, -1])}
    for model in (first, pickle.loads(pickle.dumps(second))):
        np.testing.assert_allclose(model.run(inputs)[0].ravel(), table @ table[9], atol=1e-3)
