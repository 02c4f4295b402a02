"""Convolution and pooling.

Convolutions are timed as they run inside a network. Both sides pack their constant weights ahead,
and keep images in their own layout: ours is NHWC, and ONNX Runtime's is blocked. The nodes that it
adds to convert from and to NCHW are taken out of its graph. Ours has math=fast, and so may take
Winograd's algorithm. The default is timed in whole networks.
"""

import dataclasses
import functools
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.nn import functional

from .. import peers
from ..cases import Case, SpeedBar, shape_text
from ..native import Kernel, program
from ..problem import Operator, Problem, allocate, buffer_of
from ..timing import Call
from . import Family, GpuCase

WINOGRAD_TOLERANCE = 5  # Times the usual: 1e-4 of the largest output.
PROVIDERS = ["CPUExecutionProvider"]
BATCH = 32  # On a GPU.


def conv(size: int, channels: int, filters: int, stride: int = 1, taps: int = 3) -> Case:
    """A first layer reads NCHW."""
    first = channels == 3
    x = (1, channels, size, size) if first else (1, size, size, channels)
    layouts = {"input": "nchw" if first else "nhwc", "output": "nhwc"}
    settings: dict[str, int | str] = {"stride": stride, "pad": taps // 2, **layouts}
    return Case("conv2d", (x, (filters, channels, taps, taps)), settings=settings)


def as_nchw(x: torch.Tensor, layout: Any) -> torch.Tensor:
    return x.permute(0, 3, 1, 2) if layout == "nhwc" else x


def conv_in_torch(x: torch.Tensor, weights: torch.Tensor, **settings: Any) -> torch.Tensor:
    x = as_nchw(x, settings["input"])
    y = functional.conv2d(x, weights, None, settings["stride"], settings["pad"])
    return y.permute(0, 2, 3, 1)


def bind_cudnn(problem: Problem, _: int) -> Call | None:
    if not problem.on_gpu:
        return None
    torch.backends.cudnn.benchmark = True
    x, weights = problem.inputs
    weights = weights.contiguous(memory_format=torch.channels_last)
    return lambda: conv_in_torch(x, weights, **problem.case.settings)


def bind_prepacked(problem: Problem, threads: int, target: str) -> Call:
    case = problem.case
    target += ",math=fast"
    x, weights, y = problem.buffers
    pack = dataclasses.replace(
        case, shapes=(weights.shape,), settings=case.settings | {"pack_for": shape_text(x.shape)}
    )
    text = program("compile", *pack.arguments(), f"--target={target}", "--emit=ir")
    sizes = re.findall(r"^output \w+: f32\[(.*?)\]", text, re.MULTILINE)[0]
    device = problem.inputs[0].device.type
    packed = allocate(tuple(map(int, sizes.split(","))), torch.float32, device)
    Kernel(pack, [weights, buffer_of(packed)], target, threads)()
    run = dataclasses.replace(
        case, settings=case.settings | {"packed_from": shape_text(weights.shape)}
    )
    kernel = Kernel(run, [x, buffer_of(packed), y], target, threads)

    def call(_kept_alive: torch.Tensor = packed) -> None:
        kernel()

    return call


def without_reorders(problem: Problem) -> tuple[Any, list[str]]:
    """The model as ONNX Runtime optimises it, less its reorders; and which those were."""
    import onnx
    import onnxruntime
    from onnx import helper, numpy_helper

    settings = problem.case.settings
    strides, pads = [settings["stride"]] * 2, [settings["pad"]] * 4
    x = as_nchw(problem.inputs[0], settings["input"])
    graph = helper.make_graph(
        [helper.make_node("Conv", ["x", "w"], ["y"], strides=strides, pads=pads)],
        "case",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(problem.inputs[1].numpy(), "w")],
    )
    opsets = [helper.make_opsetid("", peers.OPSET)]
    plain = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3  # It warns that the file suits only this machine.
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        onnxruntime.InferenceSession(plain.SerializeToString(), options, PROVIDERS)
        model = onnx.load(options.optimized_model_filepath)
    reorders = [node for node in model.graph.node if node.op_type.startswith("Reorder")]
    kinds = [node.op_type for node in reorders]
    for node in reorders:
        model.graph.node.remove(node)
    (node,) = model.graph.node
    node.input[0], node.output[0] = "x", "y"
    return model, kinds


def bind_onnx_runtime(problem: Problem, threads: int) -> Call:
    import onnxruntime

    model, reorders = without_reorders(problem)
    block = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    x = as_nchw(problem.inputs[0], problem.case.settings["input"])
    shapes = {"x": x.shape, "y": as_nchw(problem.outputs[0], "nhwc").shape}
    tensors = {name: allocate(tuple(s), torch.float32, "cpu") for name, s in shapes.items()}

    def as_nhwc(name: str, reorder: str) -> torch.Tensor:
        """A view, with the channels in blocks."""
        n, channels, height, width = shapes[name]
        size = block if reorder in reorders else 1
        return tensors[name].view(n, channels // size, height, width, size).permute(0, 2, 3, 1, 4)

    source, result = as_nhwc("x", "ReorderInput"), as_nhwc("y", "ReorderOutput")
    source.copy_(x.permute(0, 2, 3, 1).reshape(source.shape))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, PROVIDERS)
    binding = session.io_binding()
    for name, attach in (("x", binding.bind_input), ("y", binding.bind_output)):
        attach(name, "cpu", 0, numpy.float32, tuple(shapes[name]), tensors[name].data_ptr())

    def call(_kept_alive: torch.Tensor = source) -> torch.Tensor:
        session.run_with_iobinding(binding)
        return result

    return call


def pool(name: str, size: int, channels: int, stride: int) -> Case:
    settings: dict[str, int | str] = {"size": 3, "stride": stride, "pad": 1, "layout": "nhwc"}
    return Case(name, ((BATCH, size, size, channels),), settings=settings)


def pooling(function: Callable[..., torch.Tensor]) -> Operator:
    def in_torch(x: torch.Tensor, size: int, stride: int, pad: int, layout: str) -> torch.Tensor:
        return function(as_nchw(x, layout), size, stride, pad).permute(0, 2, 3, 1)

    return Operator(in_torch, peers.pytorch(in_torch, out=False), smallest=None)


# Each layer: the input's size, channels, filters and stride.
RESNET_50 = [
    *[conv(56, 64, 64)] * 3,
    conv(56, 128, 128, 2),
    *[conv(28, 128, 128)] * 3,
    conv(28, 256, 256, 2),
    *[conv(14, 256, 256)] * 5,
    conv(14, 512, 512, 2),
    *[conv(7, 512, 512)] * 2,
]
VGG_16 = [
    conv(224, 3, 64),
    conv(224, 64, 64),
    conv(112, 64, 128),
    conv(112, 128, 128),
    conv(56, 128, 256),
    *[conv(56, 256, 256)] * 2,
    conv(28, 256, 512),
    *[conv(28, 512, 512)] * 2,
    *[conv(14, 512, 512)] * 3,
]
GPU_LAYERS = [
    conv(224, 3, 64, 2, 7),
    conv(56, 64, 64),
    conv(28, 128, 512, 1, 1),
    conv(14, 256, 256),
]

FAMILY = Family(
    operators={
        "conv2d": Operator(
            conv_in_torch,
            {peers.ONNX_RUNTIME: bind_onnx_runtime, peers.PYTORCH: bind_cudnn},
            cancellation=WINOGRAD_TOLERANCE,
            smallest=None,
            ours=bind_prepacked,
        ),
        "max_pool": pooling(functional.max_pool2d),
        "average_pool": pooling(functools.partial(functional.avg_pool2d, count_include_pad=False)),
    },
    cpu=[
        SpeedBar("math=fast 3x3 convolutions of ResNet-50", RESNET_50, mean=1.3, summed=True),
        SpeedBar("math=fast 3x3 convolutions of VGG-16", VGG_16, mean=1.3, summed=True),
    ],
    # Figures, with no bar.
    gpu=[
        GpuCase(case, share_of_peer=0)
        for case in (
            *(
                dataclasses.replace(c, shapes=((BATCH, *c.shapes[0][1:]), c.shapes[1]))
                for c in GPU_LAYERS
            ),
            pool("max_pool", 112, 64, 2),
            pool("average_pool", 35, 288, 1),
        )
    ],
)
