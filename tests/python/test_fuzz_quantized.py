"""Random quantised layers beside the reference of ONNX. Their values are exact, so both agree."""

import os

import numpy as np
import pytest
from quantized_nets import Net, reference, run

import warpfold as wf


def seeds():
    first, _, end = os.environ.get("WARPFOLD_FUZZ_SEEDS", "").partition("..")
    if first:
        return range(int(first), int(end or int(first) + 1))
    return range(400 if os.environ.get("WARPFOLD_FULL_TESTS") else 8)


def pick(net, *options):
    return options[net.random.integers(len(options))]


def operands(net, shape, axis, quantized):
    """The input and the weights, each perhaps as codes. Floats are exact in bf16."""
    x = "x"
    if quantized[0]:
        dtype = pick(net, np.uint8, np.int8)
        zero = pick(net, dtype(0), dtype(np.iinfo(dtype).min), net.codes(dtype, ()))
        x = net.requantized(x, -2, zero)
    if quantized[1]:
        return x, net.weights(pick(net, np.uint8, np.int8), shape, axis, pick(net, False, True))
    return x, net.constant(net.random.integers(-9, 9, shape).astype(np.float32))


def convolution(net, quantized):
    rank, groups = pick(net, 1, 2, 2, 2, 3), pick(net, 1, 1, 1, 2, 5)
    channels, filters = pick(net, 1, 2, 3, 4, 6, 8, 20, 64), pick(net, 1, 3, 16, 24, 130)
    taps = [pick(net, 1, 1, 2, 3, 3) for _ in range(rank)]
    x, weights = operands(net, (groups * filters, channels, *taps), 0, quantized)
    y = net.add(
        "Conv",
        x,
        weights,
        group=groups,
        strides=[pick(net, 1, 1, 2) for _ in taps],
        dilations=[pick(net, 1, 1, 2) for _ in taps],
        pads=[pick(net, 0, 1, n - 1) for n in taps * 2],
    )
    sizes = [pick(net, 5, 6, 9) if rank == 3 else pick(net, 5, 8, 15) for _ in taps]
    return y, [pick(net, 1, 2), groups * channels, *sizes]


def product(net, quantized):
    depth, columns = pick(net, 1, 7, 8, 30, 64, 130), pick(net, 1, 5, 32, 70)
    rows = [pick(net, 1, 3, 37) for _ in range(pick(net, 1, 1, 2))]
    if len(rows) == 1 and pick(net, False, True):
        y = net.add("Gemm", *operands(net, (columns, depth), 0, quantized), transB=1)
    else:
        y = net.add("MatMul", *operands(net, (depth, columns), 1, quantized))
    return y, [*rows, depth]


@pytest.mark.parametrize("seed", seeds())
def test_layer(tmp_path, seed):
    net = Net(seed)
    quantized = pick(net, (True, True), (True, True), (True, True), (False, True), (False, False))
    layer = pick(net, convolution, convolution, product)
    y, shape = layer(net, quantized)
    if pick(net, False, True):
        net.requantized(y, 0, pick(net, np.uint8, np.int8)(pick(net, 0, 11)))
    fixed = 1 if layer is convolution else len(shape) - 1
    declared = [
        n if d == fixed or pick(net, True, True, False) else f"n{d}" for d, n in enumerate(shape)
    ]
    path = net.save(tmp_path, declared)
    x = net.random.integers(-40, 40, shape).astype(np.float32) / 4
    target = pick(net, "cpu", "cpu", "cpu:x86-64-v3") if any(quantized) else "cpu,math=bf16"
    if not wf.Target(target).has_device:
        target = "cpu"
    expected = reference(path, x)
    # Winograd's algorithm is not exact, and may then reach the next code.
    slack = 0 if any(quantized) else max(1e-4 * np.abs(expected).max(), net.nodes[-1].output != [y])
    np.testing.assert_allclose(run(path, x, target), expected, rtol=1e-6, atol=slack)
