"""Small quantised ONNX files, for tests."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import warpfold as wf


class Net:
    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.nodes, self.constants = [], []

    def constant(self, values):
        self.constants.append(
            numpy_helper.from_array(np.asarray(values), f"c{len(self.constants)}")
        )
        return self.constants[-1].name

    def codes(self, dtype, shape):
        limits = np.iinfo(dtype)
        return self.random.integers(limits.min, limits.max + 1, shape).astype(dtype)

    def add(self, op, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    # Scales are powers of two, so that the floats of the specification are exact.
    def requantized(self, x, exponent, zero):
        parameters = (np.float32(2.0**exponent), zero)
        return self.add("DequantizeLinear", self.add("QuantizeLinear", x, *parameters), *parameters)

    def weights(self, dtype, shape, axis, has_zeros):
        scales = (2.0 ** self.random.integers(-8, -6, shape[axis])).astype(np.float32)
        zeros = self.codes(dtype, shape[axis]) if has_zeros else np.zeros(shape[axis], dtype)
        return self.add("DequantizeLinear", self.codes(dtype, shape), scales, zeros, axis=axis)

    def conv(self, x, shape, dtype=np.int8, has_zeros=False, **attributes):
        bias = (self.random.integers(-64, 64, shape[0]) / 8).astype(np.float32)
        return self.add("Conv", x, self.weights(dtype, shape, 0, has_zeros), bias, **attributes)

    def save(self, folder, shape):
        graph = helper.make_graph(
            self.nodes,
            "net",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
            [helper.make_tensor_value_info(self.nodes[-1].output[0], TensorProto.FLOAT, None)],
            self.constants,
        )
        versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        onnx.save(helper.make_model(graph, opset_imports=versions), folder / "net.onnx")
        return str(folder / "net.onnx")


def run(path, x, target="cpu"):
    return wf.Model(path, target, emulate=not target.startswith("cpu")).run({"x": x})[0]


def reference(path, x):
    return ReferenceEvaluator(path).run(None, {"x": x})[0]
