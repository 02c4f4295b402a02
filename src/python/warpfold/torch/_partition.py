"""Splits a traced graph into regions for Warpfold, and the operators between them for PyTorch.

Views, allocations and arithmetic on sizes cost PyTorch nothing, so they belong to neither side:
each does those that it needs. Results then alias each other just as they were traced.
"""

import operator
from collections.abc import Collection, Hashable
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from .. import _core as wf
from ._lowering import Lowering, is_item, reads_of, results_used, row_of
from ._region import Options, Region, Symbol
from ._report import GraphReport
from ._values import SYMBOLIC, Layout, Unsupported, describe, storage_of, symbols_in

aten = torch.ops.aten
_SIZE_READERS = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)


def _listed(described: Any) -> tuple[Any, ...]:
    return described if isinstance(described, tuple) else (described,)


def _is_arithmetic(node: Node) -> bool:
    """Whether it only works out a number from sizes."""
    is_number = isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))
    packet = getattr(node.target, "overloadpacket", None)
    return is_number and not is_item(node) and (packet is None or packet in _SIZE_READERS)


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else (type(value), value)


class _Splitter:
    def __init__(
        self, module: GraphModule, frozen: Collection[Node], options: Options, report: GraphReport
    ) -> None:
        self.frozen, self.options, self.report = frozen, options, report
        self.nodes = list(module.graph.nodes)
        examples = {node: self._example(module, node) for node in self.nodes}
        inputs = [x for node, x in examples.items() if node.op != "call_function"]
        borrowed = {storage_of(x) for x in inputs if isinstance(x, torch.Tensor)}
        self.described = {node: describe(x, borrowed) for node, x in examples.items()}
        self.sees_storage = any("as_strided" in str(node.target) for node in self.nodes)
        self.sources: dict[Any, tuple[Symbol, Node, int | None]] = {}  # Of each symbol's value.
        self.verdicts: dict[Hashable, str | None] = {}
        self.ours: set[Node] = set()
        self.free: set[Node] = set()
        self.graph = Graph()
        self.copies: dict[Node, Node] = {}
        self.pending: dict[Node, None] = {}  # The region that is being gathered, in order.

    @staticmethod
    def _example(module: GraphModule, node: Node) -> Any:
        if node.op == "get_attr" and "val" not in node.meta:
            return operator.attrgetter(node.target)(module)
        return node.meta.get("val")

    def _device_of(self, node: Node) -> torch.device:
        return next(x.device for x in _listed(self.described[node]) if isinstance(x, Layout))

    def _try(self, node: Node) -> None:
        """Converts a node alone. It raises if that cannot be done."""
        results = _listed(self.described[node])
        reads = {read: self.described[read] for read in reads_of(node)}
        for described in (*results, *reads.values()):
            if isinstance(described, Unsupported):
                raise described
        if not any(isinstance(x, Layout) for x in results):
            raise Unsupported("it was traced without its result")
        if None in reads.values():
            raise Unsupported("it was traced without an argument")
        device = self._device_of(node)
        if device.type not in ("cpu", "cuda"):
            raise Unsupported(f"it runs on {device.type}")
        for x in reads.values():
            if isinstance(x, Layout) and x.device != device and (x.shape or x.device.type != "cpu"):
                raise Unsupported("it crosses between devices")
        row = row_of(node)
        is_dense = all(x.is_dense for x in results if isinstance(x, Layout))
        if row and not row.is_free and not is_dense and self.sees_storage:
            raise Unsupported("as_strided may see the gaps in its result")
        symbols = symbols_in((*results, *reads.values()))
        if unknown := symbols - self.sources.keys():
            raise Unsupported(f"it depends on {min(map(str, unknown))}, which is not a size")
        sizes = {symbol: wf.Var(str(symbol)) for symbol in symbols}
        lowering = Lowering(self.described, sizes)
        lowering.builder.input("sizes", list(sizes.values()))
        for read, x in reads.items():
            if isinstance(x, Layout):
                lowering.values[read] = lowering.builder.input(
                    read.name, lowering.shape(x), x.dtype
                )
        lowering.value(node)

    def _obstacle(self, node: Node) -> str | None:
        """Why PyTorch must run a node, if it must. A network repeats its layers."""
        if row_of(node) is None:
            return "the table lacks it"
        results = self.described[node]
        given = map_arg((node.args, tuple(node.kwargs.items())), self.described.__getitem__)
        key = node.target, _hashable(given), results, results_used(node, len(_listed(results)) or 1)
        if key not in self.verdicts:
            try:
                self._try(node)
                self.verdicts[key] = None
            except (Unsupported, wf.InputError) as reason:
                self.verdicts[key] = str(reason)
        return self.verdicts[key]

    def _note_sources(self, node: Node) -> None:
        value = node.meta.get("val")
        is_tensor = isinstance(value, torch.Tensor) and not value.is_nested
        for axis, size in enumerate(value.shape) if is_tensor else [(None, value)]:
            if isinstance(size, torch.SymInt) and isinstance(size.node.expr, sympy.Symbol):
                is_signed = axis is None and not statically_known_true(size >= 0)
                symbol = Symbol(size.node.expr, is_signed)
                self.sources.setdefault(symbol.formula, (symbol, node, axis))

    def _classify(self, node: Node) -> None:
        if is_item(node):
            for side in (self.ours, self.free):
                if node.args[0] in side:
                    return side.add(node)
        elif node.op == "call_function":
            if _is_arithmetic(node) or node.target is aten._assert_tensor_metadata.default:
                return self.free.add(node)
            row, obstacle = row_of(node), self._obstacle(node)
            if row and obstacle is None:
                self.report.compiled += not row.is_free
                return (self.free if row.is_free else self.ours).add(node)
            self.report.left_to_pytorch.append((str(node.target), obstacle or ""))
        return self._note_sources(node)

    def _is_needed_outside(self, node: Node) -> bool:
        """Whether anything but the pending region will read it, perhaps through views."""
        return any(
            self._is_needed_outside(user) if user in self.free else user not in self.pending
            for user in node.users
        )

    def _region_reads(self) -> tuple[list[Node], set[Any]]:
        """The tensors that come from outside, and the symbols."""
        inputs, symbols, seen = [], set(), set(self.pending)
        waiting = list(reversed(self.pending))
        while waiting:
            node = waiting.pop()
            symbols |= symbols_in(self.described[node])
            if not isinstance(self.described[node], Layout | tuple):
                continue
            if node not in self.pending and node not in self.free:
                inputs.append(node)
                continue
            waiting += [read for read in dict.fromkeys(reads_of(node)) if read not in seen]
            seen.update(reads_of(node))
        return inputs, symbols

    def _symbol(self, formula: Any) -> Any:
        _, source, axis = self.sources[formula]
        value = self._outside(source)
        return value if axis is None else self.graph.call_method("size", (value, axis))

    def _number(self, formula: Any) -> Any:
        """A result that is no tensor, such as the lengths that some attention returns."""
        symbols = list(symbols_in(formula))

        def work_out(*values: int) -> int:
            return int(formula.subs(zip(symbols, values, strict=True)))

        if not symbols:
            return formula
        return self.graph.call_function(work_out, tuple(map(self._symbol, symbols)))

    def _close_region(self) -> None:
        nodes = list(self.pending)
        outputs = [
            node
            for node in nodes
            if isinstance(self.described[node], Layout) and self._is_needed_outside(node)
        ]
        inputs, formulas = self._region_reads()
        self.pending = {}
        if not outputs:
            return
        symbols = [self.sources[formula][0] for formula in sorted(formulas, key=str)]
        region = Region(
            self.described,
            nodes,
            symbols,
            inputs,
            outputs,
            self.frozen,
            self._device_of(nodes[0]),
            self.options,
            self.report,
        )

        def run_region(*arguments: Any) -> list[torch.Tensor]:
            return region(*arguments)

        values = [self._symbol(symbol.formula) for symbol in symbols]
        call = self.graph.call_function(run_region, (*values, *map(self._outside, inputs)))
        for k, node in enumerate(outputs):
            self.copies[node] = self.graph.call_function(operator.getitem, (call, k))
        self.report.regions += 1

    def _outside(self, node: Node) -> Any:
        """A node's value in PyTorch's part of the graph."""
        if node in self.ours and not isinstance(self.described[node], Layout):
            return self._number(self.described[node])
        if node in self.pending:
            self._close_region()
        elif node not in self.copies:
            self.copies[node] = self.graph.node_copy(node, self._outside)
        return self.copies[node]

    def split(self) -> Graph:
        for node in self.nodes:
            self._classify(node)
        for node in self.nodes:
            if node in self.ours and not is_item(node):
                if self.pending and self._device_of(next(iter(self.pending))) != self._device_of(
                    node
                ):
                    self._close_region()
                self.pending |= dict.fromkeys([node, *filter(is_item, node.users)])
            elif node not in self.ours and node not in self.free:
                self._outside(node)
        return self.graph


def split(
    module: GraphModule, frozen: Collection[Node], options: Options, report: GraphReport
) -> GraphModule:
    """A module that computes the same. `frozen` are the inputs that are worth packing."""
    return GraphModule(module, _Splitter(module, frozen, options, report).split())
