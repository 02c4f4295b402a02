"""The masked softmax, expert gating, and the product with 4-bit weights beside f32 products."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

from .. import peers
from ..cases import Case, SpeedBar
from ..native import Kernel
from ..problem import Binder, Operator, Problem, buffer_of, normal_inputs
from ..timing import Call
from . import Family, GpuCase, gpu_rows

PER_WORD, BITS, ZERO_POINT = 8, 4, 8


def masked_softmax(x: Tensor, lengths: Tensor, scale: int) -> Tensor:
    past = torch.arange(x.shape[-1], device=x.device) >= lengths[..., None]
    return (x * scale).masked_fill(past, -torch.inf).softmax(-1).masked_fill(past, 0)


def rows_and_lengths(case: Case, device: str) -> list[Tensor]:
    x, lengths = normal_inputs(case, device)
    return [x, torch.randint_like(lengths, x.shape[-1] + 1, dtype=torch.int32)]


def gate_experts(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    best, experts = logits.topk(k)
    return best.softmax(-1), experts


def distinct_logits(case: Case, device: str) -> list[Tensor]:
    """With no ties in a row, as the peers break them in different ways."""
    (noise,) = normal_inputs(case, device)
    return [noise.argsort().to(noise.dtype) / 8]


def unpacked(weights: Tensor, scales: Tensor, group: int) -> Tensor:
    shifts = BITS * torch.arange(PER_WORD, dtype=weights.dtype, device=weights.device)
    values = (weights[..., None] >> shifts & (2**BITS - 1)) - ZERO_POINT
    return (values.view(len(weights), -1, group) * scales[..., None]).flatten(1)


def int4_matvec(x: Tensor, weights: Tensor, scales: Tensor, group: int) -> Tensor:
    return unpacked(weights, scales, group) @ x


def packed_inputs(case: Case, device: str) -> list[Tensor]:
    inputs = normal_inputs(case, device)
    inputs[1] = torch.randint(-(2**31), 2**31, case.shapes[1], dtype=torch.int32, device=device)
    return inputs


def dense_problem(problem: Problem) -> Problem:
    """The same product, with the matrix unpacked ahead of time."""
    x, weights, scales = problem.inputs
    matrix = unpacked(weights, scales, int(problem.case.settings["group"]))
    case = Case("matmul", (tuple(matrix.shape), tuple(x.shape)), problem.case.dtype)
    operator = Operator(torch.mv, {}, inputs=lambda *_: [matrix, x])
    dense = Problem(case, operator, x.device.type)
    dense.tensors[-1] = problem.outputs[0]
    dense.buffers[-1] = buffer_of(problem.outputs[0])
    return dense


def on_dense(bind: Binder) -> Binder:
    def bind_dense(problem: Problem, threads: int) -> Call | None:
        dense = dense_problem(problem)
        call = bind(dense, threads)
        # The closure keeps the matrix alive.
        return call and (lambda: (dense, call())[1])

    return bind_dense


def bind_warpfold_dense(problem: Problem, threads: int) -> Call | None:
    return None if problem.on_gpu else Kernel(problem.case, problem.buffers, "cpu", threads)


def bind_numpy(problem: Problem, threads: int) -> Call:
    import numpy

    # NumPy has no call of its own to limit the OpenBLAS that comes with it.
    (library,) = Path(numpy.__file__).parents[1].glob("numpy.libs/libscipy_openblas*")
    ctypes.CDLL(str(library)).scipy_openblas_set_num_threads64_(threads)
    matrix, x, out = (tensor.numpy() for tensor in problem.tensors)
    return lambda: matrix.dot(x, out)


DENSE_PEERS = (
    peers.pytorch(torch.mv)
    | peers.onnx_runtime(
        lambda g: g.node("MatMul", g.inputs[1], g.constant(g.problem.inputs[0].T.contiguous()))
    )
    | {peers.NUMPY: bind_numpy, "Warpfold f32": bind_warpfold_dense}
)


def product(rows: int, columns: int, group: int, dtype: str = "f32") -> Case:
    shapes = ((columns,), (rows, columns // PER_WORD), (rows, columns // group))
    return Case("int4_matvec", shapes, dtype, {"group": group})


CASES = [product(4096, 4096, group) for group in (32, 128)]

FAMILY = Family(
    operators={
        "masked_softmax": Operator(
            masked_softmax,
            peers.pytorch(masked_softmax, out=False),
            inputs=rows_and_lengths,
            cancellation=0,
        ),
        "gate_experts": Operator(
            gate_experts, peers.pytorch(gate_experts, out=False), inputs=distinct_logits
        ),
        "int4_matvec": Operator(
            int4_matvec,
            {name: on_dense(bind) for name, bind in DENSE_PEERS.items()},
            inputs=packed_inputs,
            smallest=None,
        ),
    },
    cpu=[SpeedBar("int4 product over f32 ones", CASES, mean=3, each=3)],
    gpu=[
        *(
            GpuCase(Case("masked_softmax", (shape, shape[:1]), settings={"scale": 2}))
            for shape, _ in gpu_rows((1024, 4096))
        ),
        *(GpuCase(Case("gate_experts", ((2**18, n),), settings={"k": 8})) for n in (64, 256)),
        GpuCase(product(16384, 16384, 128), rehearsal=product(32, 16384, 128)),
    ],
)
