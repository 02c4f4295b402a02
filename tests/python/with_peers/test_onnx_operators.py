"""Spectra, sampling, suppression and Unique at sizes beyond the node tests', beside peers."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torchvision
from onnx import helper, numpy_helper

import warpfold as wf

RANDOM = np.random.default_rng(0)
GPUS = ["cuda:sm_80", "rocm:gfx942"]


def normal(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


class Node:
    """A model of one node. An input is a constant, None, or a type and a shape in ONNX's text."""

    def __init__(self, op, inputs, outputs=1, target=None, **attributes):
        names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
        given = {name: x for name, x in zip(names, inputs, strict=True) if name}
        self.names = [name for name, x in given.items() if isinstance(x, str)]
        opset = 22 if op == "DeformConv" else 20
        ports = ", ".join(f"{given[name]} {name}" for name in self.names)
        model = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["": {opset}]> g ({ports}) => () {{}}'
        )
        results = [f"y{i}" for i in range(outputs)]
        model.graph.node.append(helper.make_node(op, names, results, **attributes))
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, results))
        for name in given.keys() - self.names:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(given[name]), name))
        self.file = model.SerializeToString()
        self.model = wf.Model.from_files({"m.onnx": self.file}, target, target is not None)

    def __call__(self, *inputs):
        return self.model.run(dict(zip(self.names, inputs, strict=True)))

    def compare(self, *inputs, tolerance=0.0):
        session = onnxruntime.InferenceSession(self.file)
        wanted = session.run(None, dict(zip(self.names, inputs, strict=True)))
        for pair in zip(self(*inputs), wanted, strict=True):
            np.testing.assert_allclose(*pair, rtol=0, atol=tolerance, strict=True)
        return wanted


def assert_spectrum(got, wanted, tolerance=2e-6):
    parts = np.stack([wanted.real, wanted.imag], -1)
    np.testing.assert_allclose(got, parts, rtol=0, atol=tolerance * np.abs(wanted).max())


@pytest.mark.parametrize("length", [1, 2, 17, 400, 1001, 1009])
def test_dft_of_any_length(length):
    x = normal(3, length, 2)
    z = x.astype(float) @ [1, 1j]
    assert_spectrum(Node("DFT", [f"float[b, {length}, 2]"])(x)[0], np.fft.fft(z))


def test_dft_pads_crops_and_inverts():
    x = normal(9, 2, 2, dtype=np.float64)
    z = x @ [1, 1j]
    for length in (6, 19):
        inputs = ["double[9, 2, 2]", np.int64(length), np.int64(0)]
        assert_spectrum(Node("DFT", inputs, inverse=1)(x)[0], np.fft.ifft(z, length, 0), 1e-14)
        real = Node("DFT", inputs, inverse=1, onesided=1)(x)[0]
        np.testing.assert_allclose(real[..., 0], np.fft.irfft(z, length, 0), atol=1e-14)


@pytest.mark.parametrize("target", [None, GPUS[0]])
def test_stft_at_several_lengths(target):
    window = np.hanning(20).astype(np.float32)
    stft = Node("STFT", ["float[b, n, 1]", np.int64(8), window], target=target)
    for length in (20, 75):
        x = normal(2, length, 1)
        frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 20, 1)[:, ::8]
        assert_spectrum(stft(x)[0], np.fft.rfft(frames * window.astype(float)))


def test_mel_weights():
    inputs = [np.int64(80), np.int64(400), np.int64(16000), "float", np.float32(8000)]
    Node("MelWeightMatrix", inputs).compare(np.array(20, np.float32), tolerance=1e-6)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "corners"), [("linear", 0), ("nearest", 1), ("cubic", 1)])
def test_grid_sample(mode, corners, padding):
    ports = ["float[n, 3, h, w]", "float[n, 9, 11, 2]"]
    node = Node("GridSample", ports, mode=mode, padding_mode=padding, align_corners=corners)
    for height in (1, 6):
        x, grid = normal(2, 3, height, 7), normal(2, 9, 11, 2) * 2
        wanted = torch.nn.functional.grid_sample(
            torch.tensor(x),
            torch.tensor(grid),
            mode if mode == "nearest" else "bi" + mode,
            padding,
            bool(corners),
        )
        np.testing.assert_allclose(node(x, grid)[0], wanted, atol=3e-5)
    grid[0, 0, :3, 0] = [np.nan, np.inf, -1e30]
    np.testing.assert_allclose(node(x, grid)[0][:, :, 1:], wanted[:, :, 1:], atol=3e-5)


def boxes_in(side, *shape):
    corner = RANDOM.uniform(0, side, (*shape, 2))
    return np.float32(np.concatenate([corner, corner + RANDOM.uniform(1, 12, (*shape, 2))], -1))


@pytest.mark.parametrize(
    ("mode", "ratio", "target"), [("avg", 0, None), ("max", 0, None), ("avg", 2, GPUS[1])]
)
def test_roi_align(mode, ratio, target):
    node = Node(
        "RoiAlign",
        ["float[2, 3, 9, 8]", "float[r, 4]", "int64[r]"],
        target=target,
        mode=mode,
        sampling_ratio=ratio,
        output_height=3,
        output_width=2,
        spatial_scale=0.75,
    )
    x, regions, images = normal(2, 3, 9, 8), boxes_in(12, 7) - 3, RANDOM.integers(0, 2, 7)
    regions[:2] = [[-300, -200, 400, 500], [4, 4, 4, 4]]
    node.compare(x, regions, images, tolerance=1e-4)
    regions[0] = [-1e9, -1e9, 1e9, 1e9]
    assert np.isfinite(node(x, regions, images)[0]).all()
    with pytest.raises(wf.InputError, match="out of range"):
        node(x, regions, images + 1)


def test_deformable_convolution():
    x, weights, bias = normal(2, 4, 7, 6), normal(6, 2, 3, 2), normal(6)
    offsets, mask = normal(2, 24, 4, 4) * 2, normal(2, 12, 4, 4)
    window = {"strides": [2, 1], "pads": [1, 0, 1, 0], "dilations": [1, 2]}
    inputs = ["float[2, 4, 7, 6]", weights, offsets, bias, mask]
    got = Node("DeformConv", inputs, group=2, offset_group=2, **window)(x)[0]
    x, offsets, weights, bias, mask = map(torch.tensor, (x, offsets, weights, bias, mask))
    wanted = torchvision.ops.deform_conv2d(x, offsets, weights, bias, (2, 1), (1, 0), (1, 2), mask)
    np.testing.assert_allclose(got, wanted, atol=2e-5)


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_at_several_counts(centred):
    ports = ["float[2, n, 4]", "float[2, 3, n]", "int64[1]", np.float32([0.3]), np.float32([-1])]
    node = Node("NonMaxSuppression", ports, center_point_box=centred)
    for count, most in [(0, 5), (1, 5), (200, 0), (200, 70), (3000, 2**63 - 1)]:
        scores = normal(2, 3, count).round(1)
        (kept,) = node.compare(boxes_in(60, 2, count), scores, np.int64([most]))
    assert 100 < len(kept) < 6 * 2000


@pytest.mark.parametrize("target", GPUS)
def test_suppression_on_gpus(target):
    ports = ["float[1, n, 4]", "float[1, 2, n]", np.int64([99]), np.float32([0.2])]
    Node("NonMaxSuppression", ports, target=target).compare(boxes_in(20, 1, 70), normal(1, 2, 70))


@pytest.mark.parametrize("in_order", [0, 1])
def test_unique(in_order):
    flat = Node("Unique", ["float[n]"], 4, sorted=in_order)
    for count in (1, 50, 5000):
        flat.compare(normal(count).round(1) + 9)
    assert [y.shape for y in flat(normal(0))] == [(0,)] * 4
    assert flat(np.float32([np.nan, 0, -0.0, np.nan]))[3].tolist() == [2, 2]
    slices = Node("Unique", ["int64[3, 300, 2]"], 4, sorted=in_order, axis=1)
    slices.compare(RANDOM.integers(-1, 1, (3, 300, 2)))


@pytest.mark.parametrize("target", [None, GPUS[0]])
def test_determinant(target):
    x = normal(4, 6, 6, dtype=np.float64)
    x[0, :, 2] = 0
    x[1] = np.eye(6)[[1, 0, 2, 4, 5, 3]]
    got = Node("Det", ["double[b, 6, 6]"], target=target)(x)[0]
    np.testing.assert_allclose(got, np.linalg.det(x), rtol=1e-12)


def test_ssdlite(tmp_path):
    """Each class has sizes that depend on the data, and the suppression is inside a branch."""
    torch.manual_seed(0)
    detector = torchvision.models.detection.ssdlite320_mobilenet_v3_large(
        weights=None, weights_backbone=None, num_classes=11
    )
    images = torch.rand(2, 3, 320, 320)
    # Without statistics that fit its weights, it would give every box the same score.
    for layer in detector.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        detector.head(list(detector.backbone(images * 2 - 1).values()))
    path = tmp_path / "ssdlite.onnx"
    torch.onnx.export(
        detector.eval(), (images[:1],), path, input_names=["x"], opset_version=17, dynamo=False
    )
    inputs = {"x": images[1:].numpy()}
    wanted = onnxruntime.InferenceSession(path).run(None, inputs)
    assert len(set(wanted[2])) > 1
    for pair, tolerance in zip(
        zip(wf.Model(path).run(inputs), wanted, strict=True), (1e-2, 1e-5, 0), strict=True
    ):
        np.testing.assert_allclose(*pair, rtol=0, atol=tolerance, strict=True)
