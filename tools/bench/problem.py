"""What an operator must compute, and a case's buffers, shared by all who are timed on it."""

import contextlib
import dataclasses
import math
import mmap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .cases import Case, Shape
from .native import Buffer, Kernel
from .timing import Call

TYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "i32": torch.int32,
    "i64": torch.int64,
    "bool": torch.bool,
}
TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}
# Relative, and absolute for results that are subnormal in their type.
TOLERANCES = {"f16": (2e-3, 2e-7), "bf16": (1.6e-2, 1e-37), "f32": (2e-5, 1e-37)}
HUGE_PAGE = 2 << 20
# Few enough to stay in a CPU's cache, and enough to outweigh a GPU's launches.
CHECKED_AT_ONCE = {"cpu": 1 << 16, "cuda": 1 << 22}

# Makes a candidate's call for a number of threads, or None if it has no such operator. The call
# writes to the problem's outputs, or returns tensors or arrays of its own.
Binder = Callable[["Problem", int], Call | None]


def normal_inputs(case: Case, device: str) -> list[torch.Tensor]:
    dtype = TYPES[case.dtype]
    return [torch.empty(shape, dtype=dtype, device=device).normal_(0, 3) for shape in case.shapes]


def one_element(case: Case) -> Case:
    return dataclasses.replace(case, shapes=tuple((1,) * len(shape) for shape in case.shapes))


def bind_warpfold(problem: "Problem", threads: int, target: str) -> Call:
    return Kernel(problem.case, problem.buffers, target, threads)


@dataclass(frozen=True)
class Operator:
    # In PyTorch, from the inputs and the case's settings to a tensor or several. It is given f64.
    reference: Callable[..., Any]
    peers: Mapping[str, Binder]
    inputs: Callable[[Case, str], Sequence[torch.Tensor]] = normal_inputs
    # Where terms cancel, the tolerance is relative to this share of the largest result, at least.
    cancellation: float = 1
    # A case that takes next to no work, whose time is subtracted; None subtracts nothing.
    smallest: Callable[[Case], Case] | None = one_element
    ours: Callable[["Problem", int, str], Call] = bind_warpfold


def allocate(shape: Shape, dtype: torch.dtype, device: str) -> torch.Tensor:
    if device != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    # On huge pages, as NumPy's large arrays are: small ones fall differently into the caches on
    # every run.
    size = math.prod(shape) * dtype.itemsize
    pages = mmap.mmap(-1, size + 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # The system may have none.
        pages.madvise(mmap.MADV_HUGEPAGE)
    raw = torch.frombuffer(pages, dtype=torch.uint8)
    start = -raw.data_ptr() % HUGE_PAGE
    return raw[start : start + size].view(dtype).view(shape)


def buffer_of(tensor: torch.Tensor) -> Buffer:
    return Buffer(tensor.data_ptr(), TYPE_NAMES[tensor.dtype], tuple(tensor.shape), tensor.is_cpu)


def as_tensors(result: Any) -> list[torch.Tensor]:
    """The tensors and NumPy values in what a call returned."""
    parts = result if isinstance(result, tuple | list) else [result]
    return [torch.as_tensor(part) for part in parts if hasattr(part, "dtype")]


class Problem:
    """Seeded inputs for a case, output buffers, and the f64 results."""

    def __init__(self, case: Case, operator: Operator, device: str = "cpu") -> None:
        self.on_gpu = device != "cpu"  # A rehearsal sets it too.
        self.case = case
        self.operator = operator
        torch.manual_seed(0)
        self.inputs = list(operator.inputs(case, device))
        wide = (
            x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True)
            for x in self.inputs
        )
        self.expected = as_tensors(operator.reference(*wide, **case.settings))
        self.device = device
        self.reallocate()

    def reallocate(self) -> None:
        """Moves the inputs and outputs to new memory. Calls that were bound before are void."""
        dtype, device = TYPES[self.case.dtype], self.device
        self.inputs = [allocate(tuple(x.shape), x.dtype, device).copy_(x) for x in self.inputs]
        self.outputs = [
            allocate(tuple(y.shape), dtype if y.is_floating_point() else y.dtype, device)
            for y in self.expected
        ]
        self.tensors = [*self.inputs, *self.outputs]
        self.buffers = [buffer_of(tensor) for tensor in self.tensors]

    def error(self, call: Call) -> float:
        """The call's worst error as a multiple of the tolerance; infinite for a NaN."""
        for output, expected in zip(self.outputs, self.expected, strict=True):
            if expected.is_floating_point():
                output.fill_(math.nan)
            else:
                output.copy_(~expected)
        return self.error_of(as_tensors(call()) or self.outputs)

    def error_of(self, results: Sequence[Any]) -> float:
        pairs = zip(as_tensors(results), self.expected, strict=True)
        return max(self._error(*pair) for pair in pairs)

    def require_right(self, call: Call, what: str) -> None:
        if (error := self.error(call)) > 1:
            raise RuntimeError(f"{what} is {error:.3g} times the tolerance off")

    def _error(self, got: torch.Tensor, expected: torch.Tensor) -> float:
        if not expected.is_floating_point():
            return (
                0 if torch.equal(got.reshape(-1).long(), expected.reshape(-1).long()) else math.inf
            )
        relative, absolute = TOLERANCES[self.case.dtype]
        floor = self.operator.cancellation * max(map(abs, map(float, expected.aminmax())))
        pieces = (
            t.reshape(-1).split(CHECKED_AT_ONCE[expected.device.type]) for t in (got, expected)
        )
        errors = [
            (piece - right)
            .abs_()
            .div_(right.abs().clamp_(floor).mul_(relative).add_(absolute))
            .max()
            for piece, right in zip(*pieces, strict=True)
        ]
        worst = float(torch.stack(errors).max())
        return math.inf if math.isnan(worst) else worst
