"""Gather, scatter, segment reductions and top-k."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import peers
from ..cases import SQUARE, TALL, WIDE, Case, Shape, library_bar
from ..problem import TYPES, Operator, normal_inputs
from . import Family, GpuCase, gpu_rows

Array = np.ndarray[Any, Any]


def normal(case: Case, shape: Shape, device: str) -> Tensor:
    return torch.empty(shape, dtype=TYPES[case.dtype], device=device).normal_()


def picks(case: Case, device: str) -> list[Tensor]:
    data, indices = case.shapes[:2]
    bound = data[int(case.settings["axis"])]
    return [normal(case, data, device), torch.randint(bound, indices, device=device)]


def picks_and_updates(case: Case, device: str) -> list[Tensor]:
    return [*picks(case, device), normal(case, case.shapes[2], device)]


def ids(case: Case, device: str) -> list[Tensor]:
    segments = int(case.settings["segments"])
    return [
        normal(case, case.shapes[0], device),
        torch.randint(segments, case.shapes[1], device=device),
    ]


def offsets(case: Case, device: str) -> list[Tensor]:
    """Of segments that are not empty, which NumPy needs, and that cover the axis."""
    length = case.shapes[0][int(case.settings["axis"])]
    cuts = torch.randperm(length - 1, device=device)[: case.shapes[1][0] - 2].sort().values + 1
    return [
        normal(case, case.shapes[0], device),
        torch.cat([cuts.new_tensor([0]), cuts, cuts.new_tensor([length])]),
    ]


def distinct(case: Case, device: str) -> list[Tensor]:
    """With no ties in a row, as the peers break them in different ways."""
    noise = normal_inputs(case, device)[0]
    return [noise.argsort(int(case.settings.get("axis", -1))).to(noise.dtype)]


def gather(x: Tensor, indices: Tensor, axis: int, **out: Any) -> Tensor:
    return (torch.index_select if indices.ndim == 1 else torch.gather)(x, axis, indices, **out)


def numpy_gather(x: Array, indices: Array, axis: int, out: Array) -> Any:
    if indices.ndim == 1:
        return np.take(x, indices, axis, out=out, mode="clip")  # "raise" would buffer the output.
    return np.take_along_axis(x, indices, axis)


def onnx_gather(graph: peers.OnnxGraph, axis: int) -> str:
    kind = "Gather" if graph.problem.inputs[1].ndim == 1 else "GatherElements"
    return graph.node(kind, *graph.inputs, axis=axis)


def scatter(x: Tensor, indices: Tensor, updates: Tensor, axis: int, **out: Any) -> Tensor:
    add: Callable[..., Tensor] = torch.index_add if indices.ndim < x.ndim else torch.scatter_add
    return add(x, axis, indices, updates, **out)


def numpy_scatter(x: Array, indices: Array, updates: Array, axis: int, out: Array) -> None:
    where: list[Any] = [slice(None)] * x.ndim
    if indices.ndim > 1:
        where = list(np.indices(indices.shape, sparse=True))
    where[axis] = indices
    np.copyto(out, x)
    np.add.at(out, tuple(where), updates)


def onnx_scatter_into(graph: peers.OnnxGraph, x: str, indices: str, updates: str, axis: int) -> str:
    if graph.problem.inputs[1].ndim == graph.problem.inputs[0].ndim:
        return graph.node("ScatterElements", x, indices, updates, axis=axis, reduction="add")
    rows = graph.node("Unsqueeze", indices, graph.constant([1]))
    return graph.node("ScatterND", x, rows, updates, reduction="add")


def onnx_scatter(graph: peers.OnnxGraph, axis: int) -> str:
    x, indices, updates = graph.inputs
    return onnx_scatter_into(graph, x, indices, updates, axis)


def sum_by_ids(
    x: Tensor, ids: Tensor, axis: int, segments: int, out: Tensor | None = None
) -> Tensor:
    if out is None:
        out = x.new_empty((*x.shape[:axis], segments, *x.shape[axis + 1 :]))
    return (out.zero_().scatter_add_ if x.ndim == 1 else out.zero_().index_add_)(axis, ids, x)


def numpy_sum_by_ids(x: Array, ids: Array, axis: int, out: Array, **_: int) -> None:
    out.fill(0)
    np.add.at(out, (*[slice(None)] * axis, ids), x)


def onnx_sum_by_ids(graph: peers.OnnxGraph, axis: int, **_: int) -> str:
    zeros = graph.constant(torch.zeros_like(graph.problem.outputs[0]))
    return onnx_scatter_into(graph, zeros, graph.inputs[1], graph.inputs[0], axis)


def segment_sum(x: Tensor, offsets: Tensor, axis: int) -> Tensor:
    each_row = offsets.expand(*x.shape[:axis], -1).contiguous()
    return torch.segment_reduce(x, "sum", offsets=each_row, axis=axis, unsafe=True)


def bag_sum(x: Tensor, offsets: Tensor, axis: int) -> Tensor:
    """PyTorch's fastest sum of runs of rows."""
    if axis != 0 or x.ndim != 2:
        return segment_sum(x, offsets, axis)
    rows = torch.arange(len(x), device=x.device)
    return torch.nn.functional.embedding_bag(rows, x, offsets, mode="sum", include_last_offset=True)


def numpy_segment_sum(x: Array, offsets: Array, axis: int, out: Array) -> Any:
    return np.add.reduceat(x, offsets[:-1], axis, out=out)


def topk(x: Tensor, k: int, axis: int = -1, **out: Any) -> Any:
    return torch.topk(x, k, axis, **out)


def numpy_topk(x: Array, k: int, axis: int = -1) -> tuple[Array, Array]:
    best = np.argpartition(x, -k, axis).take(range(-k, 0), axis)
    values = np.take_along_axis(x, best, axis)
    order = np.argsort(-values, axis)
    return np.take_along_axis(values, order, axis), np.take_along_axis(best, order, axis)


def onnx_topk(graph: peers.OnnxGraph, k: int, axis: int = -1) -> list[str]:
    return graph.node_with_outputs("TopK", 2, *graph.inputs, graph.constant([k]), axis=axis)


def case(operator: str, *shapes: Shape, **settings: int | str) -> Case:
    return Case(operator, shapes, "f32", settings)


SHAPES = (WIDE, TALL, SQUARE)
LINE = (2**22,)
TABLE = (2**18, 1024)

CASES = [
    *(case("gather", shape, shape[:1], axis=0) for shape in SHAPES),
    *(case("gather", shape, shape, axis=1) for shape in SHAPES),
    *(case("scatter", shape, shape[:1], shape, axis=0) for shape in SHAPES),
    *(case("scatter", shape, shape, shape, axis=1) for shape in SHAPES),
    case("scatter", (2**20,), LINE, LINE, axis=0),
    *(case("segment_reduce", shape, (shape[0] // 8 + 1,), axis=0) for shape in SHAPES),
    case("segment_reduce", LINE, (2**16 + 1,), axis=0),
    *(
        case("segment_reduce_by_ids", shape, shape[:1], axis=0, segments=shape[0] // 8)
        for shape in SHAPES
    ),
    case("segment_reduce_by_ids", LINE, LINE, axis=0, segments=1000),
    case("topk", WIDE, k=50),
    case("topk", TALL, k=4),
    case("topk", SQUARE, k=10),
    case("topk", SQUARE, k=10, axis=0),
]

FAMILY = Family(
    operators={
        "gather": Operator(
            gather,
            peers.pytorch(gather) | peers.numpy(numpy_gather) | peers.onnx_runtime(onnx_gather),
            picks,
            smallest=None,
        ),
        "scatter": Operator(
            scatter,
            peers.pytorch(scatter) | peers.numpy(numpy_scatter) | peers.onnx_runtime(onnx_scatter),
            picks_and_updates,
            smallest=None,
        ),
        "segment_reduce": Operator(
            segment_sum,
            peers.pytorch(bag_sum, out=False) | peers.numpy(numpy_segment_sum),
            offsets,
            smallest=None,
        ),
        "segment_reduce_by_ids": Operator(
            sum_by_ids,
            peers.pytorch(sum_by_ids)
            | peers.numpy(numpy_sum_by_ids)
            | peers.onnx_runtime(onnx_sum_by_ids),
            ids,
            smallest=None,
        ),
        "topk": Operator(
            topk,
            peers.pytorch(topk)
            | peers.numpy(numpy_topk, out=False)
            | peers.onnx_runtime(onnx_topk),
            distinct,
            smallest=None,
        ),
    },
    cpu=[library_bar(CASES)],
    gpu=[
        *(GpuCase(case("topk", shape, k=8), share) for shape, share in gpu_rows()),
        GpuCase(case("gather", TABLE, TABLE[:1], axis=0), 0.85),
        GpuCase(case("scatter", TABLE, TABLE[:1], TABLE, axis=0)),
        GpuCase(case("segment_reduce", (2**16, 64, 64), (9,), axis=1), 0.85),
        GpuCase(case("segment_reduce_by_ids", TABLE, TABLE[:1], axis=0, segments=4096)),
    ],
    run_time_sizes=[case("topk", (2**20 // n, n), k=8) for n in (256, 1000, 4096)],
    scaling=[
        # These start past the caches, which random rows would otherwise leave on the way.
        case("gather", (2**17, 128), (2**17,), axis=0),
        case("scatter", (2**17, 64), (2**17,), (2**17, 64), axis=0),
        case("segment_reduce_by_ids", LINE, LINE, axis=0, segments=1000),
        case("topk", (4096, 1000), k=8),
    ],
)
