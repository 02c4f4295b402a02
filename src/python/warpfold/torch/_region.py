"""A part of a traced graph that runs as one Warpfold model."""

import os
import threading
import weakref
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from .. import _core as wf
from .._compiled_model import CompiledModel
from .._compiling import compile, compute
from . import _frozen, _report
from ._lowering import Described, Lowering
from ._values import TORCH_TYPES, Layout
from .aten.table import inverse, permuted

# A graph that keeps meeting new parameters stops packing them.
MOST_DISCARDED = 4


@dataclass(frozen=True)
class Options:
    target: str | None = None
    math: str | None = None
    emulate: bool = False
    pack: bool = True

    def target_for(self, sample: torch.Tensor) -> wf.Target:
        name = self.target or wf.Array(sample).target.name
        math = self.math
        if math is None and "math=" not in name and sample.is_cuda:
            math = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else None
        return wf.Target(f"{name},math={math}" if math else name)


@dataclass(frozen=True)
class Symbol:
    """A symbolic integer. The model reads it from the shape of an empty input."""

    formula: Any
    is_signed: bool  # If so it is the difference of two sizes.


@dataclass(frozen=True)
class _Plan:
    model: CompiledModel
    packed: list[int]  # The positions of the inputs that are its constants.
    passed: list[int]  # And of the others.
    blanks: list[int]  # The positions of the results that it does not compute.


def _threads() -> int:
    """0 also lets a tiny kernel stay on one thread."""
    threads: int = torch.get_num_threads()
    return 0 if threads > 1 and threads >= len(os.sched_getaffinity(0)) else threads


class Region:
    """It is called with the values of `symbols` and then those of `inputs`, and compiles then."""

    def __init__(
        self,
        described: Described,
        nodes: Sequence[Node],
        symbols: Sequence[Symbol],
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        frozen: Collection[Node],
        device: torch.device,
        options: Options,
        report: _report.GraphReport,
    ) -> None:
        self._described, self._nodes, self._symbols = described, nodes, symbols
        self._inputs, self._outputs = inputs, outputs
        self._device, self._options, self._report = device, options, report
        may_pack = options.pack and device.type == "cpu"
        self._frozen = [k for k, node in enumerate(inputs) if may_pack and node in frozen]
        self._rearranged = {k for k, node in enumerate(inputs) if not self._is_plain(node)}
        self._reordered = [
            (k, inverse(described[node].order))
            for k, node in enumerate(outputs)
            if list(described[node].order) != sorted(described[node].order)
        ]
        # By the contents of the parameters that are packed in each.
        self._models: dict[Hashable, _Plan] = {}
        self._latest: tuple[_Plan, object] | None = None  # With a glance at those parameters.
        self._discarded = 0
        self._lock = threading.Lock()

    def _is_plain(self, node: Node) -> bool:
        layout: Layout = self._described[node]
        in_order = list(layout.order) == sorted(layout.order)
        return in_order and not layout.repeats and layout.device == self._device

    def _as_stored(self, x: torch.Tensor, layout: Layout) -> torch.Tensor:
        """A view that is row-major if the tensor is dense, so that it need not be copied."""
        for d in layout.repeats:
            if x.stride(d) != 0 and x.shape[d] > 1:
                raise wf.Error("a tensor was traced as a broadcast, but is not one")
            x = x.narrow(d, 0, 1)
        return x.permute(layout.order).to(self._device)

    def _sizes(self, values: Sequence[int]) -> torch.Tensor:
        shape = [0]
        for symbol, value in zip(self._symbols, values, strict=True):
            shape += [max(value, 0), max(-value, 0)] if symbol.is_signed else [value]
        return torch.empty_strided(shape, [0] * len(shape), dtype=torch.uint8, device=self._device)

    def _define(self, given: Sequence[torch.Tensor], packed: Collection[int]) -> Lowering:
        sizes: dict[Any, wf.Expr] = {}
        carried: list[wf.Expr | int] = [0]
        for symbol in self._symbols:
            size, deficit = wf.Var(str(symbol.formula)), wf.Var(f"minus_{symbol.formula}")
            sizes[symbol.formula] = size - deficit if symbol.is_signed else size
            carried += [size, deficit] if symbol.is_signed else [size]
        lowering = Lowering(self._described, sizes)
        lowering.builder.input("sizes", carried, wf.u8)
        for k, node in enumerate(self._inputs):
            lowering.values[node] = self._input(lowering, node, given[k] if k in packed else None)
        for node in self._nodes:  # In order, so that nothing recurses through the graph's depth.
            lowering.value(node)
        for node in self._outputs:
            if (value := lowering.value(node)) is not None:
                stored = permuted(node.name, value, self._described[node].order)
                lowering.builder.output(node.name, stored)
        return lowering

    def _input(self, lowering: Lowering, node: Node, values: torch.Tensor | None) -> wf.Tensor:
        layout: Layout = self._described[node]
        shape = lowering.shape(layout)
        if values is None:
            kept = [1 if d in layout.repeats else shape[d] for d in layout.order]
            stored = lowering.builder.input(node.name, kept, layout.dtype)
        else:
            stored = lowering.builder.constant(self._as_stored(values.detach(), layout), node.name)
        if self._is_plain(node):
            return stored
        return compute(
            node.name,
            shape,
            lambda *i: stored[[0 if d in layout.repeats else i[d] for d in layout.order]],
        )

    def _compile(
        self, sample: torch.Tensor, given: Sequence[torch.Tensor], packed: Collection[int]
    ) -> _Plan:
        lowering = self._define(given, packed)
        target = self._options.target_for(sample)
        model = compile(lowering.builder, target, emulate=self._options.emulate)
        blanks = [k for k, node in enumerate(self._outputs) if lowering.values[node] is None]
        lowering.values.clear()  # While the builder lives, so that they are not freed recursively.
        return _Plan(model, list(packed), [k for k in range(len(given)) if k not in packed], blanks)

    def _discard(self, key: Hashable) -> None:
        self._discarded += self._models.pop(key, None) is not None
        self._latest = None

    def _plan_for(self, sample: torch.Tensor, given: Sequence[torch.Tensor]) -> _Plan:
        if latest := self._latest:
            plan, seen = latest
            if seen is not None and seen == _frozen.glance([given[k] for k in plan.packed]):
                return plan
        frozen = self._frozen if self._discarded < MOST_DISCARDED else []
        packed = {k: found for k in frozen if (found := _frozen.contents_of(given[k]))}
        key = tuple((k, found.serial, given[k].storage_offset()) for k, found in packed.items())
        tensors = [given[k] for k in packed]
        with self._lock:
            if (known := self._models.get(key)) is None:
                known = self._models[key] = self._compile(sample, given, packed)
                _frozen.mark(tensors)
                for contents in packed.values():
                    weakref.finalize(contents, _discard, weakref.ref(self), key).atexit = False
                self._report.packed[self._nodes[0].name] = len(packed)
        # Another module's parameters may be fit to pack, even if none of these is.
        self._latest = known, _frozen.glance(tensors) if packed or not frozen else None
        return known

    def __call__(self, *arguments: Any) -> list[torch.Tensor]:
        inputs = [self._sizes(arguments[: len(self._symbols)])]
        given = arguments[len(self._symbols) :]
        plan = self._plan_for(inputs[0], given)
        for k in plan.passed:
            x, is_plain = given[k], k not in self._rearranged
            inputs.append(x if is_plain else self._as_stored(x, self._described[self._inputs[k]]))
        model = plan.model
        results = model(*inputs, threads=_threads())
        for layers in _report.profiles:
            named = {port.name: x for port, x in zip(model.inputs, inputs, strict=True)}
            layers += model.profile(named, threads=_threads())
        for k in plan.blanks:
            layout = self._described[self._outputs[k]]
            shape = [layout.shape[d] for d in layout.order]
            results.insert(
                k, torch.zeros(shape, dtype=TORCH_TYPES[layout.dtype], device=layout.device)
            )
        for k, order in self._reordered:
            # Not a view, which autograd would forbid the caller to change in place.
            results[k] = results[k].permute(order).detach()
        return results


def _discard(region: weakref.ref[Region], key: Hashable) -> None:
    if (alive := region()) is not None:
        alive._discard(key)
