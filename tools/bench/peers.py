"""Each operator as the peers spell it, and a case's buffers, shared by all who are timed on it."""

import contextlib
import math
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .cases import Case, Shape
from .native import Buffer

Call = Callable[[], object]

TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
# Relative, and absolute for results that are subnormal in their type.
TOLERANCES = {"f16": (2e-3, 2e-7), "bf16": (1.6e-2, 1e-37), "f32": (2e-5, 1e-37)}
HUGE_PAGE = 2 << 20
CHECKED_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Operator:
    # Takes the inputs, the case's settings and `out`. On f64 inputs it is the reference.
    torch: Callable[..., Any]
    # Its attributes are the case's settings.
    onnx: str


OPERATORS = {
    "softmax": Operator(lambda x, axis=-1, **out: torch.softmax(x, axis, **out), "Softmax"),
}


def allocate(shape: Shape, dtype: str, device: str) -> torch.Tensor:
    if device != "cpu":
        return torch.empty(shape, dtype=TYPES[dtype], device=device)
    # On huge pages, as NumPy's large arrays are: small ones fall differently into the caches on
    # every run.
    size = math.prod(shape) * TYPES[dtype].itemsize
    pages = mmap.mmap(-1, size + 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # The system may have none.
        pages.madvise(mmap.MADV_HUGEPAGE)
    raw = torch.frombuffer(pages, dtype=torch.uint8)
    start = -raw.data_ptr() % HUGE_PAGE
    return raw[start : start + size].view(TYPES[dtype]).view(shape)


class Problem:
    """Seeded inputs for a case, an output buffer, and the f64 result."""

    def __init__(self, case: Case, device: str = "cpu") -> None:
        self.case = case
        self.operator = OPERATORS[case.operator]
        torch.manual_seed(0)
        self.inputs = [allocate(shape, case.dtype, device).normal_(0, 3) for shape in case.shapes]
        self.expected = self.operator.torch(*(x.double() for x in self.inputs), **case.settings)
        self.output = allocate(tuple(self.expected.shape), case.dtype, device)
        self.tensors = [*self.inputs, self.output]
        self.buffers = [Buffer(t.data_ptr(), case.dtype, tuple(t.shape)) for t in self.tensors]

    def error(self, call: Call) -> float:
        """The call's worst error as a multiple of the tolerance; infinite for a NaN.

        A call that cannot write to `output` returns a tensor of its own.
        """
        self.output.fill_(math.nan)
        result = call()
        got: Any = result if isinstance(result, torch.Tensor) else self.output
        relative, absolute = TOLERANCES[self.case.dtype]
        pieces = (t.reshape(-1).split(CHECKED_AT_ONCE) for t in (got, self.expected))
        errors = [
            (piece - expected).abs_().div_(expected.abs().mul_(relative).add_(absolute)).max()
            for piece, expected in zip(*pieces, strict=True)
        ]
        worst = float(torch.stack(errors).max())
        return math.inf if math.isnan(worst) else worst


def bind_torch(problem: Problem) -> Call:
    function, settings = problem.operator.torch, problem.case.settings
    inputs, output = problem.inputs, problem.output
    return lambda: function(*inputs, **settings, out=output)


def bind_onnx_runtime(problem: Problem, threads: int) -> Call:
    import onnxruntime
    from onnx import TensorProto, helper

    names = [f"t{position}" for position in range(len(problem.buffers))]
    values = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, buffer.shape)
        for name, buffer in zip(names, problem.buffers, strict=True)
    ]
    node = helper.make_node(problem.operator.onnx, names[:-1], names[-1:], **problem.case.settings)
    graph = helper.make_graph([node], "case", values[:-1], values[-1:])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    binding = session.io_binding()
    for name, buffer in zip(names, problem.buffers, strict=True):
        bind = binding.bind_output if name == names[-1] else binding.bind_input
        bind(name, "cpu", 0, TensorProto.FLOAT, buffer.shape, buffer.address)
    return lambda: session.run_with_iobinding(binding)
