"""One node's results, from ONNX Runtime where it can give them, with floats in f64 if possible."""

import warnings

import ml_dtypes
import numpy as np
import onnxruntime
from onnx import defs, helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from . import specification

NO_KERNEL = (errors.NotImplemented, errors.InvalidGraph, errors.Fail)
OPTIONS = onnxruntime.SessionOptions()
OPTIONS.intra_op_num_threads = 1
OPTIONS.log_severity_level = 4
OPTIONS.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL

# Their types are part of what they compute.
KEEP_TYPES = {"BitCast", "Cast", "CastLike", "DynamicQuantizeLinear", "EyeLike", "QLinearConv"}
KEEP_TYPES |= {"DequantizeLinear", "QLinearMatMul", "QuantizeLinear"}


def is_float(dtype):
    return dtype.kind == "f" or dtype == ml_dtypes.bfloat16


class Node:
    def __init__(self, op, opset, inputs, attributes, count):
        self.op, self.opset, self.inputs, self.count = op, opset, inputs, count
        self.schema = defs.get_schema(op, opset)
        self.attributes = {
            name: float(np.float32(value)) if isinstance(value, float) else value
            for name, value in attributes.items()
            if value is not None and name in self.schema.attributes
        }
        self.outputs = []
        self.runner = None
        while inputs and inputs[-1] is None:
            inputs.pop()

    def arguments(self, array_of):
        return [None if value is None else array_of(value) for value in self.inputs]

    def proto(self, inputs, outputs):
        return helper.make_node(self.op, inputs, outputs, **self.attributes)

    def type_name(self, position, formal=None):
        formal = formal or self.schema.inputs
        return formal[min(position, len(formal) - 1)].type_str

    def types(self, results):
        """Of the outputs, which `results` may hold in wider ones."""
        named = {self.type_name(i): v.dtype for i, v in enumerate(self.inputs) if v is not None}
        names = [self.type_name(i, self.schema.outputs) for i in range(self.count)]
        if self.op == "LayerNormalization":
            named["U"] = np.dtype(np.float32)
        return [named.get(name, y.dtype) for name, y in zip(names, results, strict=True)]


def widened(node, arrays, real):
    def widens(position, array):
        is_free = not node.type_name(position).startswith("tensor(")
        return array is not None and is_float(array.dtype) and is_free

    if node.op in KEEP_TYPES:
        return arrays
    return [x.astype(real) if widens(i, x) else x for i, x in enumerate(arrays)]


def model_of(node, arrays):
    names = ["" if x is None else f"x{i}" for i, x in enumerate(arrays)]
    outputs = [f"y{i}" for i in range(node.count)]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
        for name, x in zip(names, arrays, strict=True)
        if name
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph([node.proto(names, outputs)], "node", inputs, results)
    opsets = [helper.make_opsetid("", node.opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def runner_for(node, arrays):
    """A session and the float that it takes. ONNX's own evaluator serves where there is none."""
    has_doubles = any(x is not None and x.dtype == np.float64 for x in arrays)
    for real in (np.float64,) if has_doubles else (np.float64, np.float32):
        wide = widened(node, arrays, real)
        if any(x is not None and x.dtype == ml_dtypes.bfloat16 for x in wide):
            break
        try:
            model = model_of(node, wide).SerializeToString()
            return onnxruntime.InferenceSession(model, OPTIONS, ["CPUExecutionProvider"]), real
        except NO_KERNEL:
            continue
    return ReferenceEvaluator(model_of(node, widened(node, arrays, np.float64))), np.float64


def run(node, arrays):
    node.runner = node.runner or runner_for(node, arrays)
    session, real = node.runner
    wide = widened(node, arrays, real)
    feeds = {f"x{i}": np.asarray(x) for i, x in enumerate(wide) if x is not None}
    return session.run(None, feeds)


def evaluate(node, arrays):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        own = specification.OPERATORS.get(node.op)
        results = own(node, *widened(node, arrays, np.float64), run=run) if own else None
        results = run(node, arrays) if results is None else results
    return [np.asarray(y) for y in (results if isinstance(results, list) else [results])]
