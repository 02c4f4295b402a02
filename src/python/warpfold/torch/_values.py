"""What tracing knows of each value in a graph, as plain data and as Warpfold's expressions."""

import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from .. import _core as wf

Size = wf.Expr | int

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
TYPES = {getattr(torch, name): wf.DType(name) for name in _NAMES.split()}
TORCH_TYPES = {ours: theirs for theirs, ours in TYPES.items()}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Unsupported(Exception):
    """An operator must run in PyTorch. The message says why."""


@dataclass(frozen=True)
class Layout:
    """A traced tensor. A size is an integer or a SymPy formula."""

    shape: tuple[Any, ...]
    dtype: wf.DType
    device: torch.device
    order: tuple[int, ...]  # Its axes as they lie in memory, outermost first.
    repeats: tuple[int, ...]  # The axes with a stride of 0.
    is_dense: bool  # Whether it fills its storage from the start, in that order.
    # Whether it is in an input's storage. No guard then fixes where in that it starts.
    is_borrowed: bool

    @property
    def is_empty(self) -> bool:
        return any(size == 0 for size in self.shape)

    @functools.cached_property
    def in_order(self) -> bool:
        return list(self.order) == sorted(self.order)


def _formula(value: Any) -> Any:
    if not isinstance(value, SYMBOLIC):
        return value
    formula = value.node.expr
    return int(formula) if formula.is_Integer else formula


def _examples(values: Sequence[Any]) -> list[int]:
    """The numbers that were traced, or if one depends on data, what they would be at some size."""
    traced = [x.node.hint if isinstance(x, torch.SymInt) else x for x in values]
    if None not in traced:
        return traced
    formulas = [sympy.sympify(_formula(x)) for x in values]
    return [int(x.xreplace(dict.fromkeys(x.free_symbols, sympy.Integer(64)))) for x in formulas]


def storage_of(x: torch.Tensor) -> int | None:
    return x.untyped_storage()._cdata if x.layout == torch.strided else None


def _layout(x: torch.Tensor, borrowed: Collection[int | None]) -> Layout:
    if x.layout != torch.strided or x.is_nested or x.is_neg():
        raise Unsupported("a tensor is sparse, nested or lazily negated")
    if x.dtype not in TYPES:
        raise Unsupported(f"a tensor holds {x.dtype}")
    offset, *numbers = _examples([x.storage_offset(), *x.shape, *x.stride()])
    shape, strides = numbers[: x.ndim], numbers[x.ndim :]
    repeats = tuple(d for d in range(x.ndim) if _formula(x.stride(d)) == 0 and shape[d] > 1)
    # The stride of an axis that is always one element long means nothing, so it keeps its place.
    moving = [d for d in range(x.ndim) if d not in repeats and _formula(x.shape[d]) != 1]
    ranked = sorted(moving, key=lambda d: (-strides[d], shape[d] == 1))
    order = tuple(ranked[moving.index(d)] if d in moving else d for d in range(x.ndim))
    is_dense, step = offset == 0 and not repeats, 1
    for d in reversed(ranked):
        is_dense &= shape[d] <= 1 or strides[d] == step
        step *= max(shape[d], 1)
    sizes, is_borrowed = tuple(map(_formula, x.shape)), storage_of(x) in borrowed
    return Layout(sizes, TYPES[x.dtype], x.device, order, repeats, is_dense, is_borrowed)


def describe(value: Any, borrowed: Collection[int | None]) -> Any:
    """A Layout, a formula, a number or a tuple of them. What cannot be held is an Unsupported.

    `borrowed` has the storage of each of the graph's inputs.
    """
    if isinstance(value, list | tuple):
        return tuple(describe(part, borrowed) for part in value)
    try:
        return _layout(value, borrowed) if isinstance(value, torch.Tensor) else _formula(value)
    except Unsupported as reason:
        return reason


def symbols_in(described: Any) -> set[Any]:
    if isinstance(described, Layout):
        return symbols_in(described.shape)
    if isinstance(described, tuple):
        return set().union(*map(symbols_in, described))
    return set(described.free_symbols) if isinstance(described, sympy.Basic) else set()


def _real(x: Any) -> wf.Expr:
    return wf.cast(wf.f64, x)


def _chained(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *parts: functools.reduce(combine, parts)


# By the name of SymPy's or PyTorch's class.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _chained(operator.add),
    "Mul": _chained(operator.mul),
    "Max": _chained(wf.max),
    "Min": _chained(wf.min),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Identity": lambda x: x,
    "ToFloat": _real,
    "IntTrueDiv": lambda a, b: _real(a) / _real(b),
    "FloatTrueDiv": lambda a, b: _real(a) / _real(b),
    "FloatPow": lambda a, b: wf.pow(_real(a), _real(b)),
    "OpaqueUnaryFn_sqrt": lambda x: wf.sqrt(_real(x)),
}


def expression(formula: Any, sizes: Mapping[Any, wf.Expr | int]) -> Any:
    """A formula over the expressions that `sizes` has for its symbols."""
    if not isinstance(formula, sympy.Basic):
        return formula
    if formula.is_Integer:
        return int(formula)
    if formula.is_Float:
        return float(formula)
    if formula in sizes:
        return sizes[formula]
    if formula.is_Pow and formula.exp.is_Integer and formula.exp > 0:
        return _FUNCTIONS["Mul"](*[expression(formula.base, sizes)] * int(formula.exp))
    if (function := _FUNCTIONS.get(type(formula).__name__)) is None:
        raise Unsupported(f"it depends on {formula}, which is no formula of sizes")
    return function(*(expression(part, sizes) for part in formula.args))
