"""Quantised layers of a model: they give the specification's integers, from small weights."""

import numpy as np
import pytest
from quantized_nets import Net, reference, run

import warpfold as wf

GPUS = ["nvptx:sm_80", "rocm:gfx942"]


def weight_bytes(path, x):
    return wf.Model(path).weight_bytes({"x": x})


def residual_network(activations, weights, has_zeros, width):
    net = Net()
    zero = activations(np.iinfo(activations).min + 100)
    x = net.requantized("x", -5, zero)
    x = net.conv(x, (width, 3, 3, 3), weights, has_zeros, pads=[1] * 4)
    x = net.requantized(x, -3, activations(np.iinfo(activations).min))
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    skip = net.requantized(x, -3, activations(np.iinfo(activations).min))
    x = net.requantized(
        net.conv(skip, (width, width, 3, 3), weights, has_zeros, pads=[1] * 4), 1, zero
    )
    x = net.conv(x, (width, 1, 3, 3), weights, has_zeros, pads=[1] * 4, group=width)
    x = net.conv(net.requantized(x, 2, zero), (width, width, 1, 1), weights, has_zeros)
    x = net.requantized(net.add("Add", net.requantized(x, 4, zero), skip), 4, zero)
    x = net.add("Flatten", x)
    net.add("Gemm", x, net.weights(weights, (10, width * 16), 0, has_zeros), transB=1)
    return net


@pytest.mark.parametrize(
    ("activations", "weights", "has_zeros", "target"),
    [
        (np.uint8, np.int8, False, "cpu"),
        (np.int8, np.int8, False, "cpu"),
        (np.uint8, np.uint8, True, "cpu"),
        *((np.uint8, np.int8, False, gpu) for gpu in GPUS),
    ],
)
def test_network_gives_the_specifications_values(tmp_path, activations, weights, has_zeros, target):
    net = residual_network(activations, weights, has_zeros, 18 if has_zeros else 16)
    path = net.save(tmp_path, [2, 3, 8, 8])
    x = net.random.standard_normal((2, 3, 8, 8), np.float32)
    expected = reference(path, x)
    assert len(np.unique(expected)) > 10
    assert np.array_equal(run(path, x, target), expected)


def nibble_product(net, depth, columns, block, bits, has_zeros, level):
    """Adds a MatMulNBits, and returns its weights as floats."""
    blocks = -(-depth // block)
    codes = net.random.integers(0, 1 << bits, (columns, blocks, block)).astype(np.uint8)
    scales = net.random.uniform(0.5, 1, (columns, blocks, 1)).astype(np.float32)
    zeros = np.full((columns, blocks + blocks % 2), 1 << bits - 1, np.uint8)
    if has_zeros:
        zeros = net.random.integers(0, 1 << bits, zeros.shape).astype(np.uint8)

    def packed(values):
        return values if bits == 8 else values[..., ::2] | values[..., 1::2] << 4

    inputs = [packed(codes), scales.ravel()]
    if has_zeros:
        inputs.append((packed(zeros) if bits == 4 else zeros[:, :blocks]).ravel())
    options = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
    net.add("MatMulNBits", "x", *inputs, domain="com.microsoft", **options)
    floats = (codes.astype(np.float64) - zeros[:, :blocks, None]) * scales
    return floats.reshape(columns, -1)[:, :depth].T


def in_blocks_of_bytes(x, block):
    padded = np.pad(x, [(0, 0), (0, -x.shape[1] % block)]).reshape(len(x), -1, block)
    scales = np.abs(padded).max(2, keepdims=True) / np.float32(127)
    return (np.rint(padded / scales) * scales).reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.parametrize(
    ("depth", "block", "bits", "has_zeros", "level", "target"),
    [
        (96, 32, 4, False, 4, "cpu"),
        (256, 128, 4, True, 4, "cpu"),
        (96, 32, 4, True, 4, "cpu:x86-64"),
        (96, 32, 4, True, 4, "cpu:x86-64-v2"),
        (64, 16, 8, True, 4, "cpu"),
        (72, 32, 4, False, 4, "cpu"),
        (96, 32, 4, True, 0, "cpu"),
        (64, 32, 4, True, 4, GPUS[1]),
    ],
)
def test_blocks_of_small_weights(tmp_path, depth, block, bits, has_zeros, level, target):
    net = Net()
    weights = nibble_product(net, depth, 70, block, bits, has_zeros, level)
    model = wf.Model(net.save(tmp_path, ["rows", depth]), target, emulate=target != "cpu")
    for rows in (1, 13):
        x = net.random.standard_normal((rows, depth), np.float32)
        expected = (in_blocks_of_bytes(x, block) if level == 4 else x) @ weights
        result = model.run({"x": x})[0]
        np.testing.assert_allclose(result, expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize("level", [0, 4])
def test_nibbles_stay_nibbles(tmp_path, level):
    net = Net()
    nibble_product(net, 512, 256, 32, 4, False, level)
    path = net.save(tmp_path, [1, 512])
    assert weight_bytes(path, np.ones((1, 512), np.float32)) <= 512 * 256 * (1 / 2 + 4 / 32) + 1024


def test_weights_alone_stay_bytes(tmp_path):
    net = Net()
    net.add("MatMul", "x", net.weights(np.int8, (100, 128), 1, True))
    path = net.save(tmp_path, [20, 100])
    x = net.random.integers(-9, 9, (20, 100)).astype(np.float32)
    assert np.array_equal(run(path, x), reference(path, x))
    assert weight_bytes(path, x) <= 100 * 128 + 2048
