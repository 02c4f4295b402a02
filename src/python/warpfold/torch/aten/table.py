"""The table's rows, what a converter is given, and the helpers that several families share."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ... import _core as wf
from ..._compiling import compute
from .._values import Layout, Size, Unsupported

Index = Sequence[Size]
Body = Callable[[Index], Any]
Converter = TypeVar("Converter", bound=Callable[..., Any])
Item = TypeVar("Item")


@dataclass(frozen=True)
class Row:
    """`convert` takes a Call and then the operator's arguments, with definitions for its tensors
    and expressions for its symbolic numbers. It gives a definition for each result."""

    convert: Callable[..., Any]
    # Whether PyTorch can give the result with no work, as it can a view.
    is_free: bool = False
    # The positions of the arguments that `convert` does not read, and is given None for.
    ignores: tuple[int, ...] = ()


TABLE: dict[Any, Row] = {}


def converter(
    names: str, *, is_free: bool = False, ignores: tuple[int, ...] = ()
) -> Callable[[Converter], Converter]:
    """A decorator for a converter of the operators such as "add.Tensor prims::iota"."""

    def add(convert: Converter) -> Converter:
        for name in names.split():
            space, _, rest = name.rpartition("::")
            packet, _, overload = rest.partition(".")
            found = getattr(getattr(torch.ops, space or "aten"), packet, None)
            # Older releases of PyTorch lack a few.
            if (op := getattr(found, overload or "default", None)) is not None:
                TABLE[op] = Row(convert, is_free, ignores)
        return convert

    return add


@dataclass
class Call:
    """One use of an operator."""

    builder: wf.ModelBuilder
    name: str
    arguments: Sequence[Any]  # As they were traced: a Layout for each tensor.
    results: Sequence[Layout | None]
    shapes: Sequence[list[Size]]  # Of the results.
    used: Sequence[bool]  # Whether anything reads each result.

    @property
    def shape(self) -> list[Size]:
        return self.shapes[0]

    @property
    def dtype(self) -> wf.DType:
        return self.type_of(0)

    def layout_of(self, result: int) -> Layout:
        layout = self.results[result]
        assert layout is not None
        return layout

    def type_of(self, result: int) -> wf.DType:
        return self.layout_of(result).dtype

    def stage(self, shape: Index, body: Body) -> Any:
        return compute(self.name, shape, lambda *i: body(i))

    def result(self, body: Body, which: int = 0) -> wf.Tensor:
        """The definition of one result. Its elements are cast to the traced type."""
        dtype = self.type_of(which)
        return compute(self.name, self.shapes[which], lambda *i: wf.cast(dtype, body(i)))

    def reshaped(self, x: wf.Tensor, shape: Index) -> wf.Tensor:
        if same_shape(x.shape, shape):
            return x
        return compute(self.name, shape, lambda *i: x[reshaped_index(i, shape, shape_of(x))])

    def permuted(self, x: wf.Tensor, order: Sequence[int]) -> wf.Tensor:
        return permuted(self.name, x, order)


def need(holds: object, otherwise: str) -> None:
    if not holds:
        raise Unsupported(otherwise)


def constants(values: Iterable[Any]) -> list[int]:
    listed = list(values)
    need(all(isinstance(value, int) for value in listed), "a setting is known only at run time")
    return listed


def plain(size: Size) -> Size:
    """A constant as a Python integer."""
    known = size if isinstance(size, int) else size.constant
    return size if known is None else known


def shape_of(x: wf.Tensor) -> list[Size]:
    return [plain(size) for size in x.shape]


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are written alike. A graph's symbols have distinct names."""
    return str(a) == str(b)


def same_shape(a: Index, b: Index) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def product(sizes: Iterable[Size]) -> Size:
    total: Size = functools.reduce(operator.mul, sizes, 1)
    return total


def replaced(items: Sequence[Item], at: int, item: Item) -> list[Item]:
    return [*items[:at], item, *items[at + 1 :]]


def axis_of(dim: int, rank: int) -> int:
    return dim % max(rank, 1)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def permuted(name: str, x: wf.Tensor, order: Sequence[int]) -> wf.Tensor:
    if list(order) == sorted(order):
        return x
    shape, back = x.shape, inverse(order)
    return compute(name, [shape[d] for d in order], lambda *i: x[[i[d] for d in back]])


def flattened(index: Index, shape: Index) -> Size:
    position: Size = 0
    for i, size in zip(index, shape, strict=True):
        position = position if same(size, 1) else position * size + i
    return position


def unflattened(position: Size, shape: Index) -> list[Size]:
    index: list[Size] = [0] * len(shape)
    moving = [d for d, size in enumerate(shape) if not same(size, 1)]
    for d in reversed(moving):
        index[d] = position if d == moving[0] else position % shape[d]
        position = position // shape[d]
    return index


def reshaped_index(index: Index, shape: Index, source: Index) -> list[Size]:
    """The index into `source` of the same row-major position. Axes at either end are kept apart."""
    shortest, head, tail = min(len(shape), len(source)), 0, 0
    while head < shortest and same(shape[head], source[head]):
        head += 1
    while head + tail < shortest and same(shape[-1 - tail], source[-1 - tail]):
        tail += 1
    end = len(shape) - tail
    position = flattened(index[head:end], shape[head:end])
    return [*index[:head], *unflattened(position, source[head : len(source) - tail]), *index[end:]]


def spread(x: Any, index: Index, shape: Index) -> Any:
    """The element of x when it is broadcast to `shape`. A number stands for itself."""
    if not isinstance(x, wf.Tensor):
        return x
    first = len(index) - x.rank

    def along(size: Size, i: Size, whole: Size) -> Size:
        if isinstance(size, int):
            return 0 if size == 1 else i
        return i if same(size, whole) else wf.select(size == 1, 0, i)

    return x[list(map(along, shape_of(x), index[first:], shape[first:]))]


def wide_type(dtype: wf.DType) -> wf.DType:
    """What PyTorch does arithmetic on this type in."""
    return wf.f32 if dtype in (wf.f16, wf.bf16) else wf.u8 if dtype == wf.boolean else dtype


def wide(value: wf.Expr) -> wf.Expr:
    return wf.cast(wide_type(value.dtype), value)


def position(value: wf.Expr) -> wf.Expr:
    """An element of a tensor of indices, as an index."""
    return wf.cast(wf.index_type, value)


def reduce_axes(sizes: Iterable[Size]) -> list[wf.Var]:
    return [wf.reduce_axis("k", size) for size in sizes]


def sum_over(value: wf.Expr, axes: Sequence[wf.Var]) -> wf.Expr:
    return wf.reduce_sum(value, axes) if axes else value


def sum_each(values: Sequence[wf.Expr], axes: Sequence[wf.Var]) -> list[wf.Expr]:
    """Several sums in one pass."""
    if not axes:
        return list(values)
    zeros = [wf.cast(value.dtype, 0) for value in values]
    reducer = wf.Reducer(zeros, lambda a, b: list(map(operator.add, a, b)), wf.Symmetry.bitwise)
    return wf.reduce(reducer, values, axes)


class Rows:
    """A shape whose axes `dims` are reduced. A row is an index along the others."""

    def __init__(self, shape: Index, dims: Iterable[int]) -> None:
        self.whole = [plain(size) for size in shape]
        self.dims = sorted({axis_of(d, len(shape)) for d in dims}) if shape else []
        self.kept = [d for d in range(len(shape)) if d not in self.dims]
        self.shape = self.row_of(self.whole)
        self.length = product(self.whole[d] for d in self.dims)

    def row_of(self, index: Index) -> list[Size]:
        """Of an element, or of a result whether or not it keeps the reduced axes."""
        return [index[d] for d in self.kept] if len(index) == len(self.whole) else list(index)

    def along(self, index: Index) -> tuple[list[Size], list[wf.Var]]:
        """An element of the row of `index`, and the new axes that it runs over."""
        axes = reduce_axes(self.whole[d] for d in self.dims)
        places = dict(zip(self.kept + self.dims, [*self.row_of(index), *axes], strict=True))
        return [places[d] for d in range(len(self.whole))], axes

    def sum(self, index: Index, term: Body) -> wf.Expr:
        element, axes = self.along(index)
        return sum_over(term(element), axes)

    def average(self, total: wf.Expr) -> wf.Expr:
        return total / wf.cast(total.dtype, self.length)
