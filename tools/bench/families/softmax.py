"""Softmax."""

import functools
from typing import Any

import torch

from .. import onednn, peers
from ..cases import SpeedBar, softmax
from ..problem import Operator, Problem
from ..timing import Call
from . import Family, GpuCase, gpu_rows


def in_torch(x: torch.Tensor, axis: int = -1, **out: Any) -> torch.Tensor:
    return torch.softmax(x, axis, **out)


def bind_triton(problem: Problem, _: int) -> Call | None:
    if not problem.on_gpu:
        return None
    from ..machine_code.triton_kernels import launch_softmax

    return functools.partial(launch_softmax(problem.case), *problem.tensors)


def bind_onednn(problem: Problem, threads: int) -> Call | None:
    library = onednn.load()
    return library.bind(problem.case, problem.buffers, threads) if library else None


BAR = 1.05  # Of the fastest peer's speed, on every case.
CASES = [
    softmax(64, 1000),
    softmax(4096, 128),
    softmax(4096, 1024),
    softmax(1024, 32768),
    softmax(65536, 10),
    softmax(1024, 4096, axis=0),
    softmax(8, 50257),
]

FAMILY = Family(
    operators={
        "softmax": Operator(
            in_torch,
            peers.onnx_runtime(lambda g, **settings: g.node("Softmax", *g.inputs, **settings))
            | peers.pytorch(in_torch)
            | {"oneDNN": bind_onednn, "Triton": bind_triton},
            cancellation=0,
        )
    },
    cpu=[
        SpeedBar("softmax, all seven", CASES, mean=1.25, each=BAR),
        SpeedBar("softmax, first four", CASES[:4], mean=1.1),
    ],
    gpu=[
        GpuCase(softmax(*shape, dtype), share)
        for dtype in ("f32", "bf16")
        for shape, share in gpu_rows((32, 256, 1024, 4096, 8192, 16384, 32768, 131072), dtype)
    ],
    run_time_sizes=[softmax(2**20 // columns, columns) for columns in (256, 1000, 4096)],
    scaling=[softmax(4096, 1000)],
)
