"""Stages whose reads cross their write."""

from typing import Any

import numpy as np
import torch

from .. import peers
from ..cases import Case, SpeedBar
from ..problem import Operator
from . import Family, GpuCase


def reversed_axes(x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    view = x.permute(*reversed(range(x.dim())))
    return view.contiguous() if out is None else out.copy_(view)


def symmetrized(x: torch.Tensor, **out: Any) -> torch.Tensor:
    return torch.lerp(x, x.mT, 0.5, **out)


def reversed_in_numpy(x: Any, out: Any) -> None:
    np.copyto(out, x.T)


def symmetrized_in_numpy(x: Any, out: Any) -> None:
    np.multiply(np.add(x, x.T, out=out), np.float32(0.5), out=out)


CASES = [Case("symmetrize", ((4000, 4000),)), Case("transpose", ((32, 32, 32, 32),))]

FAMILY = Family(
    operators={
        "transpose": Operator(
            reversed_axes, peers.numpy(reversed_in_numpy) | peers.pytorch(reversed_axes)
        ),
        "symmetrize": Operator(
            symmetrized, peers.numpy(symmetrized_in_numpy) | peers.pytorch(symmetrized)
        ),
    },
    cpu=[SpeedBar("transposes", CASES, mean=2, each=2)],
    gpu=[
        GpuCase(Case("transpose", ((16384, 16384),)), 0.85),
        GpuCase(Case("transpose", ((16384, 32768),), "bf16"), 0.85),
        GpuCase(Case("transpose", ((128, 128, 128, 128),)), 0.85),
        GpuCase(Case("symmetrize", ((16384, 16384),))),
    ],
    run_time_sizes=[CASES[0], Case("transpose", ((1000, 1024),))],
    scaling=[Case("transpose", ((4000, 1000),))],
)
