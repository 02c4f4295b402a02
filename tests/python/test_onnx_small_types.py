"""ONNX's types of 8 bits or fewer, beside ml_dtypes."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import warpfold as wf
from warpfold import backend

INTEGERS = ["int2", "uint2", "int4", "uint4"]
FLOATS = ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"]


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def every_value(name):
    dtype = getattr(ml_dtypes, name)
    bits = (ml_dtypes.iinfo if name in INTEGERS else ml_dtypes.finfo)(dtype).bits
    return np.arange(1 << bits, dtype=np.uint8).view(dtype)


def model_of(nodes, inputs, outputs, weights=()):
    """Inputs and outputs are arrays by name, of which the types and shapes count."""

    def declared(arrays):
        return [
            helper.make_tensor_value_info(name, code_of(x.dtype), x.shape)
            for name, x in arrays.items()
        ]

    graph = helper.make_graph(nodes, "g", declared(inputs), declared(outputs), weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 28)])


def cast(x, y, dtype, **attributes):
    return helper.make_node("Cast", [x], [y], to=code_of(dtype), **attributes)


@pytest.mark.parametrize("name", [*INTEGERS, *FLOATS, "float8_e8m0fnu"])
def test_every_code_is_read_from_weights_and_ports(name):
    values = every_value(name)
    # Rows that fill whole bytes, and rows that do not.
    whole, ragged = np.resize(values, (3, len(values))), np.resize(values, (len(values), 3))
    weights = [
        numpy_helper.from_array(whole, "whole"),
        helper.make_tensor("ragged", code_of(values.dtype), ragged.shape, ragged),
    ]
    nodes = [
        cast("x", "a", np.float32),
        cast("whole", "b", np.float32),
        helper.make_node("Transpose", ["ragged"], ["c"]),
    ]
    wanted = {"a": values.astype(np.float32), "b": whole.astype(np.float32), "c": ragged.T}
    got = backend.prepare(model_of(nodes, {"x": values}, wanted, weights)).run([values])
    assert [y.tobytes() for y in got] == [y.tobytes() for y in wanted.values()]


@pytest.mark.parametrize("name", FLOATS)
def test_casts_round_to_even_and_saturate(name):
    x = np.float32([*np.arange(-40, 40, 1 / 64), np.inf, -np.inf])
    wanted = x.astype(getattr(ml_dtypes, name))
    model = model_of([cast("x", "y", wanted.dtype)], {"x": x}, {"y": wanted})
    assert backend.prepare(model).run([x])[0].tobytes() == wanted.tobytes()


@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_casts_to_exponents(mode):
    x = np.ldexp([[1], [1 + 1e-12], [1.5 - 1e-12], [1.5], [2 - 1e-12]], np.arange(-130, 130))
    wanted = numpy_helper.to_float8e8m0(x, round_mode=mode)
    model = model_of([cast("x", "y", wanted.dtype, round_mode=mode)], {"x": x}, {"y": wanted})
    assert backend.prepare(model).run([x])[0].tobytes() == wanted.tobytes()


def test_damaged_and_misused_tensors_are_refused():
    x = every_value("int4")
    weights = [numpy_helper.from_array(x, "w"), numpy_helper.from_array(np.float32(2), "scale")]

    def run(op, *inputs):
        model = model_of([helper.make_node(op, inputs, ["y"])], {}, {"y": x}, weights)
        return backend.prepare(model).run([])

    with pytest.raises(wf.InputError, match=r"\(Add\): it does not take int4"):
        run("Add", "w", "w")
    weights.append(numpy_helper.from_array(np.int8(0), "zero"))
    with pytest.raises(wf.InputError, match="its zero point must be int4, not i8"):
        run("DequantizeLinear", "w", "scale", "zero")
    weights[0] = onnx.TensorProto(
        name="w", data_type=code_of(x.dtype), dims=[17], raw_data=bytes(8)
    )
    with pytest.raises(wf.InputError, match='"w": it has 8 bytes, but its shape needs 9'):
        run("Identity", "w")
