"""Matrix products."""

import functools
from typing import Any

import torch

from .. import peers
from ..cases import Case, Shape, SpeedBar
from ..problem import Operator, Problem
from ..timing import Call
from . import Family, GpuCase

SHARE_OF_CUBLAS = 0.85
SHARE_IN_HALVES = 0.9
# Rows, depth and columns: two cubes, and three layers of a language model of width 4,096.
SIZES_IN_HALVES = [
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (2048, 4096, 6144),
    (2048, 4096, 14336),
    (2048, 14336, 4096),
]


def matmul(a: Shape, b: Shape, dtype: str = "f32") -> Case:
    return Case("matmul", (a, b), dtype)


def in_torch(a: torch.Tensor, b: torch.Tensor, **out: Any) -> torch.Tensor:
    return torch.matmul(a, b, **out)


def bind_triton(problem: Problem, _: int) -> Call | None:
    if problem.device == "cpu" or problem.case.dtype == "f32":
        return None
    from ..machine_code.triton_products import launch_product

    has_maps = torch.cuda.get_device_capability() >= (9, 0)
    launch = launch_product(problem.case, (128, 256, 64), 8, 3, maps=has_maps)
    return functools.partial(launch, *problem.tensors)


CASES = [
    matmul((1024, 1024), (1024, 1024)),
    matmul((128, 768), (768, 3072)),
    matmul((1, 4096), (4096, 4096)),
    matmul((96, 128, 64), (96, 64, 128)),
]

FAMILY = Family(
    operators={
        "matmul": Operator(
            in_torch,
            peers.onnx_runtime(lambda g: g.node("MatMul", *g.inputs))
            | peers.pytorch(in_torch)
            | {"Triton": bind_triton},
        )
    },
    cpu=[SpeedBar("matmul", CASES, mean=1.0, each=0.9)],
    gpu=[
        GpuCase(case, share_of_peer=SHARE_OF_CUBLAS)
        for case in (
            matmul((8192, 4096), (4096, 4096)),
            matmul((2048, 1024), (1024, 1024)),
            *CASES[1:],
        )
    ]
    + [
        GpuCase(
            matmul((m, k), (k, n), dtype),
            share_of_peer=SHARE_IN_HALVES,
            share_of_triton=1,
            rehearsal=matmul((64, 128), (128, 64), dtype),
        )
        for dtype in ("f16", "bf16")
        for m, k, n in SIZES_IN_HALVES
    ],
    run_time_sizes=[CASES[1], CASES[3]],
)
