"""Reductions and scans, along the last axis and the first."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import peers
from ..cases import SQUARE, TALL, WIDE, Case, Shape, library_bar
from ..peers import OnnxGraph
from ..problem import Operator, normal_inputs
from . import Family, GpuCase, gpu_rows

OnnxBuilder = Callable[..., str]


def onnx_reduce(kind: str) -> OnnxBuilder:
    return lambda g, axis: g.node(kind, *g.inputs, g.constant([axis]), keepdims=0)


def onnx_position(kind: str) -> OnnxBuilder:
    return lambda g, axis: g.node(kind, *g.inputs, axis=axis, keepdims=0)


def onnx_var(g: OnnxGraph, axis: int) -> str:
    axes = g.constant([axis])
    centred = g.node("Sub", *g.inputs, g.node("ReduceMean", *g.inputs, axes))
    return g.node("ReduceMean", g.node("Mul", centred, centred), axes, keepdims=0)


def onnx_truth(kind: str) -> OnnxBuilder:
    boolean = 9  # TensorProto.BOOL
    return lambda g, axis: g.node(
        kind, g.node("Cast", *g.inputs, to=boolean), g.constant([axis]), keepdims=0
    )


def numpy_logsumexp(x: Any, axis: int, out: Any) -> Any:
    peak = x.max(axis, keepdims=True)
    shifted = x - peak
    return np.add(np.log(np.exp(shifted, out=shifted).sum(axis)), peak.squeeze(axis), out=out)


def near_one(case: Case, device: str) -> list[Tensor]:
    """Powers of two, mostly 1, so that every order of multiplying is exact."""
    rate = 4 / case.shapes[0][int(case.settings["axis"])]
    (x,) = normal_inputs(case, device)
    return [torch.where(torch.rand_like(x) < rate, x.sign().exp2(), 1)]


def rarely(value: float) -> Callable[[Case, str], list[Tensor]]:
    """About half of the rows hold `value` somewhere, among 1 - value."""

    def inputs(case: Case, device: str) -> list[Tensor]:
        rate = 0.7 / case.shapes[0][int(case.settings["axis"])]
        (x,) = normal_inputs(case, device)
        return [torch.where(torch.rand_like(x) < rate, value, 1 - value).to(x.dtype)]

    return inputs


def gates(case: Case, device: str) -> list[Tensor]:
    a, b = normal_inputs(case, device)
    return [a.sigmoid_(), b]


def reduction(
    in_torch: Callable[..., Tensor], in_numpy: Callable[..., Any], onnx: OnnxBuilder, **more: Any
) -> Operator:
    def along(x: Tensor, axis: int, **out: Tensor) -> Tensor:
        return in_torch(x, dim=axis, **out)

    spellings = peers.pytorch(along) | peers.numpy(in_numpy) | peers.onnx_runtime(onnx)
    return Operator(along, spellings, **more)


def recurrence(library: Any) -> Callable[..., Any]:
    """No peer has this operator. Few steps are taken one by one, and many in blocks."""

    def run(a: Any, b: Any, axis: int) -> Any:
        a, b = (library.moveaxis(x, axis, 0) for x in (a, b))
        h = library.empty_like(b)
        block = 1 << (len(a).bit_length() // 2) if len(a) > 64 else len(a)
        shape = (len(a) // block, block, *a.shape[1:])
        gain, offset, state = (x.reshape(shape) for x in (a, b, h))
        state[:, 0] = offset[:, 0]
        for t in range(1, block):
            state[:, t] = gain[:, t] * state[:, t - 1] + offset[:, t]
        if len(state) > 1:
            through = library.cumprod(gain[1:], 1)
            for i in range(1, len(state)):
                state[i] += through[i - 1] * state[i - 1, -1]
        return library.moveaxis(state.reshape(a.shape), 0, axis)

    return run


OPERATORS = {
    "sum": reduction(torch.sum, np.sum, onnx_reduce("ReduceSum")),
    "prod": reduction(torch.prod, np.prod, onnx_reduce("ReduceProd"), inputs=near_one),
    "mean": reduction(torch.mean, np.mean, onnx_reduce("ReduceMean")),
    "var": reduction(lambda x, **more: torch.var(x, correction=0, **more), np.var, onnx_var),
    "max": reduction(torch.amax, np.max, onnx_reduce("ReduceMax")),
    "min": reduction(torch.amin, np.min, onnx_reduce("ReduceMin")),
    "any": reduction(torch.any, np.any, onnx_truth("ReduceMax"), inputs=rarely(1)),
    "all": reduction(torch.all, np.all, onnx_truth("ReduceMin"), inputs=rarely(0)),
    "argmax": reduction(torch.argmax, np.argmax, onnx_position("ArgMax")),
    "argmin": reduction(torch.argmin, np.argmin, onnx_position("ArgMin")),
    "logsumexp": reduction(torch.logsumexp, numpy_logsumexp, onnx_reduce("ReduceLogSumExp")),
    "cumsum": reduction(
        torch.cumsum, np.cumsum, lambda g, axis: g.node("CumSum", *g.inputs, g.constant(axis))
    ),
    "linear_recurrence": Operator(
        recurrence(torch),
        peers.pytorch(recurrence(torch), out=False) | peers.numpy(recurrence(np), out=False),
        inputs=gates,
    ),
}


def case(name: str, shape: Shape, axis: int = -1) -> Case:
    return Case(name, (shape,) * (2 if name == "linear_recurrence" else 1), "f32", {"axis": axis})


FAMILY = Family(
    operators=OPERATORS,
    cpu=[
        library_bar(
            [
                case(name, shape, axis)
                for name in OPERATORS
                for axis in (-1, 0)
                for shape in (WIDE, TALL, SQUARE)
            ]
        )
    ],
    gpu=[
        *(GpuCase(case(name, shape), share) for name in OPERATORS for shape, share in gpu_rows()),
        *(
            GpuCase(case(name, (4096, 65536), 0), 0.85)
            for name in ("sum", "var", "argmax", "cumsum")
        ),
    ],
    run_time_sizes=[
        case(name, (2**20 // columns, columns))
        for name in ("sum", "var", "max", "argmax", "logsumexp", "cumsum")
        for columns in (256, 1000, 10000)
    ],
    scaling=[case(name, (4096, 1000), axis) for name in ("sum", "cumsum") for axis in (-1, 0)],
)
