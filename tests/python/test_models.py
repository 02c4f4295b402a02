"""ONNX models, and ONNX's backend interface."""

import copy
import pickle
import shutil

import numpy as np
import onnx
import pytest

import warpfold as wf
from warpfold import backend

WEIGHTS = np.arange(600, dtype=np.float32).reshape(2, 300) - 100
X = np.float32([[1, 2], [-3, 1], [0, 0]])


def dense_layer():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        dense (float[batch, 2] x) => (float[batch, 300] y, float[batch, 300] z) {
            y = MatMul(x, w)
            z = Relu(y)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    return model


def test_runs_by_name_and_pickles_with_its_weights(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model/dense.onnx"
    onnx.save(dense_layer(), path, save_as_external_data=True, location="weights.bin")
    model = wf.Model(path, target="cpu")
    assert (repr(model.inputs), model.output_names) == ("[x: f32[batch, 2]]", ["y", "z"])
    stored = pickle.dumps(model)
    shutil.rmtree(path.parent)
    for each in (model, pickle.loads(pickle.dumps(pickle.loads(stored)))):
        outputs = each.run({"x": X})
        assert isinstance(outputs, list)
        np.testing.assert_array_equal(each.run({"x": -X[:1]})[0], -X[:1] @ WEIGHTS)
        np.testing.assert_array_equal(outputs[1], np.maximum(X @ WEIGHTS, 0))
    with pytest.raises(wf.InputError, match=r"takes the inputs \['x'\], not \['input'\]"):
        model.run({"input": X})


@pytest.mark.parametrize("external", [False, True])
def test_copies_and_pickles_keep_the_model_that_was_opened(tmp_path, external):
    path = tmp_path / "dense.onnx"
    onnx.save(dense_layer(), path, save_as_external_data=external, location="weights.bin")
    model = wf.Model(path)
    other = dense_layer()
    other.graph.node[1].op_type = "Neg"
    onnx.save(other, path)
    (tmp_path / "weights.bin").write_bytes(bytes(WEIGHTS.nbytes))
    for each in (model, copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(each.run({"x": X})[1], np.maximum(X @ WEIGHTS, 0))


def test_refuses_bad_files(tmp_path):
    with pytest.raises(wf.InputError, match=r"absent\.onnx"):
        wf.Model(tmp_path / "absent.onnx")
    with pytest.raises(wf.InputError, match="leaves the model's folder"):
        wf.Model.from_files({"../model.onnx": b""})


def test_backend():
    assert backend.supports_device("CPU")
    assert not backend.supports_device("TPU")
    prepared = backend.prepare(dense_layer())
    for inputs in (X, [X], {"x": X}):
        np.testing.assert_array_equal(prepared.run(inputs)["y"], X @ WEIGHTS)
    node = onnx.helper.make_node("Clip", ["x", "", "most"], ["y"])
    np.testing.assert_array_equal(backend.run_node(node, [X, np.float32(1)])[0], X.clip(max=1))


def test_tells_its_output_shapes_and_warms_up(tmp_path):
    onnx.save(dense_layer(), tmp_path / "dense.onnx")
    model = wf.Model(tmp_path / "dense.onnx")
    assert repr(model) == "<Model (x: f32[batch, 2]) -> (y, z)>"
    assert model.output_shapes() == [(None, 300)] * 2
    assert model.output_shapes({"x": (7, 2)}) == [(7, 300)] * 2
    with pytest.raises(wf.InputError, match="x"):
        model.output_shapes({"x": (7, 3)})
    for inputs in (None, {"x": (5, 2)}, {"x": X}):
        model.warm_up(inputs)
    with pytest.raises(wf.InputError, match="x"):
        model.warm_up({"x": (5, 3)})


def test_computes_only_the_chosen_outputs(tmp_path):
    proto = dense_layer()
    del proto.graph.output[0]
    proto.graph.node.append(onnx.helper.make_node("Softmax", ["z"], ["p"]))
    proto.graph.output[0].name = "p"
    onnx.save(proto, tmp_path / "dense.onnx")
    model = pickle.loads(pickle.dumps(wf.Model(tmp_path / "dense.onnx", output_names=["y"])))
    np.testing.assert_array_equal(model.run({"x": X}), [X @ WEIGHTS])
    assert [layer.kind for layer in model.profile({"x": X})] == ["matmul"]
    with pytest.raises(wf.InputError, match=r'no node gives "q". Its own outputs are p'):
        wf.Model(tmp_path / "dense.onnx", output_names=["q"])
