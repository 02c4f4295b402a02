"""Normalisations, cross entropy and backward passes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .. import peers
from ..cases import SQUARE, TALL, WIDE, Case, Shape, library_bar
from ..peers import OnnxGraph
from ..problem import Binder, Operator, Problem, normal_inputs
from ..timing import Call
from . import Family, GpuCase, gpu_rows

EPSILON = 1e-5


def layer_norm(x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.layer_norm(x, scale.shape, scale, bias, EPSILON)


def rms_norm(x: Tensor, scale: Tensor) -> Tensor:
    return functional.rms_norm(x, scale.shape, scale, EPSILON)


def add_rms_norm(
    x: Tensor, residual: Tensor, scale: Tensor, out: Any = (None, None)
) -> tuple[Tensor, Tensor]:
    total = torch.add(x, residual, out=out[1])
    return rms_norm(total, scale), total


def group_norm(x: Tensor, scale: Tensor, bias: Tensor, groups: int) -> Tensor:
    return functional.group_norm(x, groups, scale, bias, EPSILON)


def l2_normalize(x: Tensor, **out: Any) -> Tensor:
    return functional.normalize(x, dim=-1, **out)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits, labels, reduction="none")


def softmax_backward(y: Tensor, dy: Tensor, out: Tensor | None = None) -> Any:
    into = {} if out is None else {"grad_input": out}
    return torch.ops.aten._softmax_backward_data(dy, y, -1, y.dtype, **into)


def backward_of(forward: Callable[..., Tensor], *inputs: Tensor, bias: bool = False) -> Call:
    """The last input is the output's gradient. The forward pass runs now, and is not timed."""
    *given, gradient = (x.detach() for x in inputs)
    if bias:
        given.append(torch.zeros_like(given[-1]))
    leaves = [x.requires_grad_() for x in given if x.is_floating_point()]
    with torch.enable_grad():
        output = forward(*given)
    return lambda: torch.autograd.grad(output, leaves, gradient, retain_graph=True)


def backward_operator(
    forward: Callable[..., Tensor], others: dict[str, Binder], bias: bool = False, **rest: Any
) -> Operator:
    def bind(problem: Problem, _: int) -> Call:
        return backward_of(forward, *problem.inputs, bias=bias)

    return Operator(
        lambda *inputs: backward_of(forward, *inputs, bias=bias)(),
        {peers.PYTORCH: bind} | others,
        **rest,
    )


def row_dots(a: Any, b: Any) -> Any:
    return np.einsum("...i,...i->...", a, b)[..., None]


def gain_in_numpy(x: Any) -> Any:
    return 1 / np.sqrt(row_dots(x, x) / x.shape[-1] + EPSILON)


def rms_norm_in_numpy(x: Any, scale: Any, out: Any) -> None:
    np.multiply(x, gain_in_numpy(x), out=out)
    out *= scale


def layer_norm_in_numpy(x: Any, scale: Any, bias: Any, out: Any) -> None:
    rms_norm_in_numpy(np.subtract(x, x.mean(-1, keepdims=True), out=out), scale, out)
    out += bias


def add_rms_norm_in_numpy(x: Any, residual: Any, scale: Any, out: Any) -> None:
    rms_norm_in_numpy(np.add(x, residual, out=out[1]), scale, out[0])


def group_norm_in_numpy(x: Any, scale: Any, bias: Any, groups: int, out: Any) -> None:
    rows, results = (array.reshape(len(x) * groups, -1) for array in (x, out))
    np.subtract(rows, rows.mean(-1, keepdims=True), out=results)
    results *= gain_in_numpy(results)
    out *= scale[:, None]
    out += bias[:, None]


def l2_normalize_in_numpy(x: Any, out: Any) -> None:
    np.multiply(x, 1 / np.maximum(np.sqrt(row_dots(x, x)), 1e-12), out=out)


def cross_entropy_in_numpy(logits: Any, labels: Any, out: Any) -> None:
    shifted = logits - logits.max(-1, keepdims=True)
    labelled = shifted[np.arange(len(labels)), labels]
    np.subtract(np.log(np.exp(shifted, out=shifted).sum(-1)), labelled, out=out)


def cross_entropy_backward_in_numpy(logits: Any, labels: Any, dloss: Any, out: Any) -> None:
    np.exp(np.subtract(logits, logits.max(-1, keepdims=True), out=out), out=out)
    out *= (dloss / out.sum(-1))[:, None]
    out[np.arange(len(labels)), labels] -= dloss


def softmax_backward_in_numpy(y: Any, dy: Any, out: Any) -> None:
    np.subtract(dy, row_dots(y, dy), out=out)
    out *= y


def rms_norm_backward_in_numpy(x: Any, scale: Any, dy: Any, out: Any) -> Any:
    dx, gain = out[0], gain_in_numpy(x)
    normal = x * gain
    np.einsum("ij,ij->j", dy, normal, out=out[1])
    np.multiply(dy, scale, out=dx)
    if len(out) == 3:
        dy.sum(0, out=out[2])
        dx -= dx.mean(-1, keepdims=True)
    normal *= row_dots(dx, normal) / x.shape[-1]
    dx -= normal
    dx *= gain


def layer_norm_backward_in_numpy(x: Any, scale: Any, dy: Any, out: Any) -> None:
    rms_norm_backward_in_numpy(x - x.mean(-1, keepdims=True), scale, dy, out)


def add_rms_norm_in_onnx(g: OnnxGraph) -> list[str]:
    outputs = g.node_with_outputs(
        "SkipSimplifiedLayerNormalization", 4, *g.inputs, epsilon=EPSILON, domain="com.microsoft"
    )
    g.nodes[-1].output[1] = g.nodes[-1].output[2] = ""  # The statistics.
    return [outputs[0], outputs[3]]


def group_norm_in_onnx(g: OnnxGraph, groups: int) -> str:
    """As exporters write it, which is faster than GroupNormalization."""
    x, scale, bias = g.inputs
    shape = list(g.problem.case.shapes[0])
    rows = g.node("Reshape", x, g.constant([shape[0], groups, -1]))
    ones, zeros = g.constant(torch.ones(groups)), g.constant(torch.zeros(groups))
    normal = g.node("InstanceNormalization", rows, ones, zeros, epsilon=EPSILON)
    scale, bias = (g.node("Unsqueeze", factor, g.constant([1])) for factor in (scale, bias))
    return g.node("Add", g.node("Mul", g.node("Reshape", normal, g.constant(shape)), scale), bias)


def softmax_backward_in_onnx(g: OnnxGraph) -> str:
    y, dy = g.inputs
    total = g.node("ReduceSum", g.node("Mul", y, dy), g.constant([-1]))
    return g.node("Mul", y, g.node("Sub", dy, total))


def one_node(kind: str, **attributes: Any) -> dict[str, Binder]:
    return peers.onnx_runtime(lambda g: g.node(kind, *g.inputs, **attributes))


def with_labels(case: Case, device: str) -> list[Tensor]:
    inputs = normal_inputs(case, device)
    inputs[1] = torch.randint(case.shapes[0][-1], case.shapes[1], device=device)
    return inputs


OPERATORS = {
    "layer_norm": Operator(
        layer_norm,
        peers.pytorch(layer_norm, out=False)
        | one_node("LayerNormalization")
        | peers.numpy(layer_norm_in_numpy),
    ),
    "rms_norm": Operator(
        rms_norm,
        peers.pytorch(rms_norm, out=False)
        | one_node("RMSNormalization")
        | peers.numpy(rms_norm_in_numpy),
    ),
    "add_rms_norm": Operator(
        add_rms_norm,
        peers.pytorch(add_rms_norm)
        | peers.onnx_runtime(add_rms_norm_in_onnx)
        | peers.numpy(add_rms_norm_in_numpy),
    ),
    "group_norm": Operator(
        group_norm,
        peers.pytorch(group_norm, out=False)
        | peers.onnx_runtime(group_norm_in_onnx)
        | peers.numpy(group_norm_in_numpy),
        smallest=None,
    ),
    "l2_normalize": Operator(
        l2_normalize,
        peers.pytorch(l2_normalize)
        | one_node("LpNormalization")
        | peers.numpy(l2_normalize_in_numpy),
    ),
    "cross_entropy": Operator(
        cross_entropy,
        peers.pytorch(cross_entropy, out=False)
        | one_node("SoftmaxCrossEntropyLoss", reduction="none")
        | peers.numpy(cross_entropy_in_numpy),
        inputs=with_labels,
        smallest=None,
    ),
    "softmax_backward": Operator(
        softmax_backward,
        peers.pytorch(softmax_backward)
        | peers.onnx_runtime(softmax_backward_in_onnx)
        | peers.numpy(softmax_backward_in_numpy),
        smallest=None,
    ),
    "layer_norm_backward": backward_operator(
        layer_norm, peers.numpy(layer_norm_backward_in_numpy), bias=True, smallest=None
    ),
    "rms_norm_backward": backward_operator(
        rms_norm, peers.numpy(rms_norm_backward_in_numpy), smallest=None
    ),
    "cross_entropy_backward": backward_operator(
        cross_entropy,
        peers.numpy(cross_entropy_backward_in_numpy),
        inputs=with_labels,
        smallest=None,
    ),
}


def cases_for(shape: Shape, dtype: str = "f32") -> list[Case]:
    """Each operator on rows of this shape."""
    rows, columns = shape
    channels, groups = 32, 8
    grouped = (rows // groups, channels, columns * groups // channels)
    inputs: dict[str, tuple[Shape, ...]] = {
        "layer_norm": (shape, (columns,), (columns,)),
        "rms_norm": (shape, (columns,)),
        "add_rms_norm": (shape, shape, (columns,)),
        "l2_normalize": (shape,),
        "cross_entropy": (shape, (rows,)),
        "softmax_backward": (shape, shape),
        "layer_norm_backward": (shape, (columns,), shape),
        "rms_norm_backward": (shape, (columns,), shape),
        "cross_entropy_backward": (shape, (rows,), (rows,)),
    }
    return [
        *(Case(name, shapes, dtype) for name, shapes in inputs.items()),
        Case("group_norm", (grouped, (channels,), (channels,)), dtype, {"groups": groups}),
    ]


FAMILY = Family(
    operators=OPERATORS,
    cpu=[library_bar([case for shape in (WIDE, TALL, SQUARE) for case in cases_for(shape)])],
    gpu=[GpuCase(case, share) for shape, share in gpu_rows() for case in cases_for(shape)],
    run_time_sizes=[
        case for columns in (256, 4096) for case in cases_for((2**20 // columns + 8, columns))
    ],
    scaling=cases_for((4096, 1000)),
)
