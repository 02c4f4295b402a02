"""Matrix products."""

from typing import Any

import torch

from .. import peers
from ..cases import Case, Shape, SpeedBar
from ..problem import Operator
from . import Family, GpuCase

SHARE_OF_CUBLAS = 0.85


def matmul(a: Shape, b: Shape) -> Case:
    return Case("matmul", (a, b))


def in_torch(a: torch.Tensor, b: torch.Tensor, **out: Any) -> torch.Tensor:
    return torch.matmul(a, b, **out)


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
            peers.onnx_runtime(lambda g: g.node("MatMul", *g.inputs)) | peers.pytorch(in_torch),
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
    ],
    run_time_sizes=[CASES[1], CASES[3]],
)
