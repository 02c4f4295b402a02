"""Turns nodes of a traced graph into definitions."""

import operator
from collections.abc import Mapping
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from .. import _core as wf
from ._values import Layout, Size, Unsupported, expression
from .aten import TABLE, Call, Row
from .aten.table import plain, same_shape

# What values.describe gives for each node.
Described = Mapping[Node, Any]


def row_of(node: Node) -> Row | None:
    return TABLE.get(node.target) if node.op == "call_function" else None


def is_item(node: Node) -> bool:
    """Whether it picks one of an operator's results."""
    return node.op == "call_function" and node.target is operator.getitem


def arguments_of(node: Node) -> tuple[Any, ...]:
    """With None for those that its converter ignores."""
    row = row_of(node)
    return tuple(None if row and k in row.ignores else x for k, x in enumerate(node.args))


def reads_of(node: Node) -> list[Node]:
    found: list[Node] = []
    map_arg((arguments_of(node), node.kwargs), found.append)
    return found


def results_used(node: Node, count: int) -> tuple[bool, ...]:
    if not all(map(is_item, node.users)):
        return (True,) * count
    picked = {user.args[1] % count for user in node.users}
    return tuple(which in picked for which in range(count))


class Lowering:
    """One builder's definitions. `values` starts with those that come from elsewhere."""

    def __init__(self, described: Described, sizes: Mapping[Any, wf.Expr]) -> None:
        self.builder = wf.ModelBuilder()
        self.values: dict[Node, Any] = {}
        self._described, self._sizes = described, sizes

    def shape(self, layout: Layout) -> list[Size]:
        return [plain(expression(size, self._sizes)) for size in layout.shape]

    def value(self, node: Node) -> Any:
        """A definition, a list of them, or a number. It is None for a result that stays blank."""
        if node not in self.values:
            described = self._described[node]
            if isinstance(described, Unsupported):
                raise described
            if not isinstance(described, Layout | tuple):
                return expression(described, self._sizes)
            self.values[node] = (
                self.value(node.args[0])[node.args[1]] if is_item(node) else self._convert(node)
            )
        return self.values[node]

    def _convert(self, node: Node) -> Any:
        described = self._described[node]
        several = isinstance(described, tuple)
        results = (
            [x if isinstance(x, Layout) else None for x in described] if several else [described]
        )
        args, kwargs = map_arg((arguments_of(node), node.kwargs), self.value)
        self.builder.label(node.name)
        c = Call(
            self.builder,
            node.name,
            map_arg(node.args, self._described.__getitem__),
            results,
            [self.shape(x) if x else [] for x in results],
            results_used(node, len(results)),
        )
        if all(x and x.is_empty for x in results):
            made = [c.result(lambda _: 0, which) for which in range(len(results))]
        else:
            made = TABLE[node.target].convert(c, *args, **kwargs)
        listed = [made] if isinstance(made, wf.Tensor) else made
        finished = [x and self._as_traced(c, x, which) for which, x in enumerate(listed)]
        return finished if several else finished[0]

    @staticmethod
    def _as_traced(c: Call, x: wf.Tensor, which: int) -> wf.Tensor:
        """A layer writes its sizes its own way, but converters compare them as they were traced."""
        if x.dtype == c.type_of(which) and same_shape(x.shape, c.shapes[which]):
            return x
        return c.result(x.__getitem__, which)
