"""Quantised and fused operators of com.microsoft, beside ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import warpfold as wf

RANDOM = np.random.default_rng(0)
F = np.float32


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(F)


def codes(*shape, dtype=np.uint8):
    limits = ml_dtypes.iinfo(dtype)
    return RANDOM.integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(*shape):
    return RANDOM.uniform(0.01, 0.03, shape).astype(F)


def one_node(op, inputs, given=0, domain="com.microsoft", **attributes):
    """The input at `given` is the model's, and the others are weights."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    x = inputs[given]
    graph = helper.make_graph(
        [helper.make_node(op, names, ["y"], domain=domain, **attributes)],
        op,
        [
            helper.make_tensor_value_info(
                names[given], helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
            )
        ],
        [helper.make_empty_tensor_value_info("y")],
        [
            numpy_helper.from_array(np.asarray(x), name)
            for name, x in zip(names, inputs, strict=True)
            if name and name != names[given]
        ],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return model.SerializeToString(), {names[given]: x}


def ours(model, inputs, target=None):
    return wf.Model.from_files({"m.onnx": model}, target, target is not None).run(inputs)[0]


def compare(*node, tolerance=2e-5, **attributes):
    model, inputs = one_node(*node, **attributes)
    got = ours(model, inputs)
    wanted = onnxruntime.InferenceSession(model).run(None, inputs)[0]
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    if wanted.dtype.kind == "f":
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())
    else:
        # ONNX Runtime orders the float steps otherwise, which moves a few ties.
        difference = np.abs(got.astype(int) - wanted)
        assert difference.max() <= 1
        assert difference.mean() < 0.02
        assert len(np.unique(wanted)) > 4


def blocked(bits=4, block=32, k=80, n=6, zeros=None):
    blocks = -(-k // block)
    zero = {None: None, "packed": codes(n, -(-blocks * bits // 8)), "float": normal(n, blocks)}
    inputs = [normal(2, 3, k), codes(n, blocks, block * bits // 8), scales(n, blocks), zero[zeros]]
    return inputs, {"K": k, "N": n, "bits": bits, "block_size": block}


@pytest.mark.parametrize(
    ("bits", "block", "zeros"),
    [(4, 32, None), (4, 16, "packed"), (4, 128, "float"), (2, 16, "packed"), (8, 32, "packed")],
)
def test_matmul_n_bits(bits, block, zeros):
    inputs, attributes = blocked(bits, block, zeros=zeros)
    compare("MatMulNBits", [*inputs, None, normal(6)], **attributes)


def test_matmul_n_bits_with_flat_scales_and_a_block_for_each_row():
    (a, b, scale, zero), attributes = blocked(k=64, zeros="packed")
    compare("MatMulNBits", [a, b, scale.ravel(), zero.ravel()], **attributes)
    groups = RANDOM.permutation(np.arange(64, dtype=np.int32) // 32)
    compare("MatMulNBits", [a, b, scale, None, groups], **attributes)
    # With g_idx, ONNX Runtime 1.32 does not read packed zero points as its specification says.
    weights, zeros = (np.stack([x & 15, x >> 4], -1).reshape(6, -1).astype(F) for x in (b, zero))
    wanted = a @ ((weights - zeros[:, groups]) * scale[:, groups]).T
    got = ours(*one_node("MatMulNBits", [a, b, scale, zero, groups], **attributes))
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_matmul_n_bits_in_halves():
    (a, b, scale, _), attributes = blocked()
    inputs = [a.astype(np.float16), b, scale.astype(np.float16)]
    compare("MatMulNBits", inputs, tolerance=2e-3, **attributes)


def test_accuracy_level_4_rounds_the_input_to_bytes():
    inputs, attributes = blocked()
    inputs[0][0, 0, :32] = 0
    compare("MatMulNBits", inputs, accuracy_level=4, **attributes)
    inputs[0][0] = 0
    inputs[0][0, 1, 70] = np.nan
    inputs[0][0, 2, 3] = np.inf
    y = ours(*one_node("MatMulNBits", inputs, accuracy_level=4, **attributes))
    assert (y[0, 0] == 0).all()
    assert np.isnan(y[0, 1:]).all()
    assert np.isfinite(y[1]).all()


@pytest.mark.parametrize("target", ["cuda:sm_80", "rocm:gfx942"])
def test_matmul_n_bits_on_gpus(target):
    inputs, attributes = blocked(k=40, zeros="packed")
    node = one_node("MatMulNBits", inputs, accuracy_level=4, **attributes)
    np.testing.assert_allclose(ours(*node, target), ours(*node), atol=1e-5)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, normal(2, 81), r"\[2, 81\] where \[2, 80\] is needed"),
        (1, codes(6, 3, 15), r"weights must have the shape \[6, 3, 16\], not \[6, 3, 15\]"),
        (1, codes(3, 6, 16), r"weights must have the shape \[6, 3, 16\]"),
        (2, scales(6, 2), r"scales must have the shape \[6, 3\]"),
        (3, codes(6, 3), r"zero points must have the shape \[6, 2\]"),
        (4, np.zeros(79, np.int32), "g_idx must list a block for each"),
        (4, np.full(80, 3, np.int32), "out of range"),
    ],
)
def test_inconsistent_blocks_are_refused(position, value, message):
    inputs, attributes = blocked()
    inputs.append(None)
    inputs[position] = value
    with pytest.raises(wf.InputError, match=message):
        ours(*one_node("MatMulNBits", inputs, **attributes))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("axis", [0, 1])
def test_gather_from_nibbles(dtype, axis):
    blocks = [(2, 37), (20, 3)][axis]
    inputs = [
        codes(20, 37, dtype=dtype),
        np.int64([[3, -1], [0, 19]]),
        scales(*blocks),
        codes(*blocks, dtype=dtype),
    ]
    compare("GatherBlockQuantized", inputs, 1, block_size=16, quantize_axis=axis)


@pytest.mark.parametrize(("bits", "zeros"), [(2, True), (4, True), (4, False), (8, True)])
def test_gather_from_bytes(bits, zeros):
    zero = codes(5, -(-3 * bits // 8)) if zeros else None
    inputs = [codes(5, 6 * bits), np.int32([4, -2, 7]), scales(5, 3), zero]
    compare("GatherBlockQuantized", inputs, 1, block_size=16, bits=bits)


def quantized(*shape, dtype=np.uint8):
    return [codes(*shape, dtype=dtype), scales(), codes(dtype=dtype)]


OUT = [F(0.031), np.uint8(120)]
IMAGE = (2, 6, 7, 8)
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}
CONV = [normal(1, 3, 6, 6), normal(4, 3, 3, 3), normal(4)]
NODES = [
    ("Gelu", [normal(3, 9)], {}),
    ("BiasGelu", [normal(3, 9), normal(9)], {}),
    ("FastGelu", [normal(3, 9), normal(9)], {}),
    ("QuickGelu", [normal(3, 9)], {}),
    ("FusedConv", [*CONV, normal(1, 4, 4, 4)], {"activation": "Relu"}),
    ("FusedConv", CONV, {"activation": "Clip", "activation_params": [-1.0, 2.0]}),
    ("FusedConv", CONV, {"activation": "HardSigmoid", "activation_params": [0.1, 0.3]}),
    (
        "FusedGemm",
        [normal(3, 5), normal(4, 5), normal(4)],
        {"transB": 1, "beta": 0.5, "activation": "LeakyRelu", "activation_alpha": 0.2},
    ),
    ("FusedMatMul", [normal(2, 5, 3), normal(5, 4)], {"transA": 1, "alpha": 0.25}),
    (
        "FusedMatMul",
        [normal(3, 2, 6, 5), normal(4, 2, 6, 5)],
        {"transBatchA": 1, "transBatchB": 1, "transB": 1},
    ),
    ("QuantizeLinear", [normal(30, 4), scales(4), codes(4, dtype=np.int16)], {"axis": 1}),
    ("DequantizeLinear", quantized(3, 4, dtype=np.uint16), {}),
    ("QLinearAdd", [*quantized(*IMAGE), *quantized(6, 1, 1), *OUT], {}),
    ("QLinearMul", [*quantized(*IMAGE, dtype=np.int8), *quantized(8, dtype=np.int8), F(0.1)], {}),
    ("QLinearSigmoid", [*quantized(*IMAGE), F(1 / 256), np.uint8(0)], {}),
    ("QLinearLeakyRelu", [*quantized(*IMAGE), *OUT], {"alpha": 0.3}),
    ("QLinearAveragePool", [*quantized(*IMAGE), *OUT], WINDOW),
    ("QLinearAveragePool", [*quantized(*IMAGE), *OUT], {**WINDOW, "channels_last": 1}),
    ("QLinearGlobalAveragePool", [*quantized(9, 3, 2, 8), *OUT], {"channels_last": 1}),
    ("QLinearSoftmax", [*quantized(*IMAGE), F(1 / 256), np.uint8(0)], {"axis": 1, "opset": 13}),
    ("QLinearConcat", [*OUT, *quantized(9, 4), *quantized(9, 7)], {"axis": -1, "given": 2}),
    ("QLinearWhere", [normal(9, 7) > 0, *quantized(9, 7), *quantized(7), *OUT], {}),
    (
        "QGemm",
        [*quantized(9, 5), codes(7, 5), scales(7), codes(7), np.int32(normal(7) * 900)],
        {"transB": 1, "alpha": 0.5},
    ),
    ("QGemm", [*quantized(5, 9), *quantized(5, 7), None, F(0.2), OUT[1]], {"transA": 1}),
    ("DynamicQuantizeMatMul", [normal(2, 3, 8), codes(8, 5), scales(5), codes(5), normal(5)], {}),
    (
        "MatMulIntegerToFloat",
        [codes(2, 3, 8), codes(8, 5), scales(), scales(5), codes(), codes(5), normal(5)],
        {},
    ),
]


@pytest.mark.parametrize(("op", "inputs", "attributes"), NODES, ids=[node[0] for node in NODES])
def test_node(op, inputs, attributes):
    compare(op, inputs, **attributes)
