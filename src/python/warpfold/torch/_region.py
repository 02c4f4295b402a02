"""A part of a traced graph that runs as one Warpfold model."""

import os
import re
import threading
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from .. import _core as wf
from .._compiling import compute, warn_of_tuning
from . import _frozen, _report
from ._lowering import Described, Lowering
from ._values import TORCH_TYPES, Layout, expression
from .aten.table import permuted, plain

# A graph that keeps meeting new parameters stops packing them.
MOST_DISCARDED = 4


class OutOfRange(wf.InputError, IndexError):
    """An index is out of range."""


@dataclass(frozen=True)
class Options:
    target: str | None = None
    math: str | None = None
    emulate: bool = False
    pack: bool = True

    def __post_init__(self) -> None:
        for name, kind in {"target": str, "math": str, "emulate": bool, "pack": bool}.items():
            value = getattr(self, name)
            if value is not None and not isinstance(value, kind):
                raise wf.InputError(f"the option {name!r} takes a {kind.__name__}, not {value!r}")

    def target_for(self, sample: torch.Tensor) -> wf.Target:
        name = self.target or wf.Array(sample).target.name
        math = self.math
        if math is None and "math=" not in name and sample.is_cuda:
            math = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else None
        target = wf.Target(f"{name},math={math}" if math else name)
        if (target.is_gpu and not self.emulate) == sample.is_cpu:
            raise wf.InputError(
                f"the tensors are on {sample.device}, where the target {name} does not run. Leave "
                "out the option 'target', or set 'emulate' to run a GPU's code on CPU tensors"
            )
        return target


@dataclass(frozen=True)
class Symbol:
    """A symbolic integer. The model reads it from the shape of an empty input."""

    formula: Any
    is_signed: bool  # If so it is the difference of two sizes.


@dataclass(frozen=True)
class _Plan:
    network: wf._Network
    packed: list[int]  # The positions of the inputs that are its constants.
    passed: list[int]  # And of the others.
    is_blank: list[bool]  # For each result, whether the model leaves it out.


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
        self._may_meet_marks = _frozen.CAN_WATCH and device.type == "cpu"
        may_pack = options.pack and self._may_meet_marks
        self._frozen = [k for k, node in enumerate(inputs) if may_pack and node in frozen]
        self._rearranged = {k for k, node in enumerate(inputs) if not self._is_plain(node)}
        self._results: list[Layout] = [described[node] for node in outputs]
        # By the contents of the parameters that are packed in each.
        self._models: dict[Hashable, _Plan] = {}
        self._latest: tuple[_Plan, object] | None = None  # With a glance at those parameters.
        self._discarded = 0
        self._lock = threading.Lock()

    def _is_plain(self, node: Node) -> bool:
        layout: Layout = self._described[node]
        return layout.in_order and not layout.repeats and layout.device == self._device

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
            dense = self._as_stored(values.detach(), layout)
            stored = lowering.builder.constant(_frozen.for_reading(dense), node.name)
        if self._is_plain(node):
            return stored
        return compute(
            node.name,
            shape,
            lambda *i: stored[[0 if d in layout.repeats else i[d] for d in layout.order]],
        )

    def _compile(
        self,
        sample: torch.Tensor,
        given: Sequence[torch.Tensor],
        packed: Mapping[int, _frozen.Contents],
    ) -> _Plan:
        target = self._options.target_for(sample)
        lowering = self._define(given, packed)
        # A module's graphs for other sizes need the same packed weights.
        shared = packed[max(packed, key=lambda k: given[k].nbytes)].shared if packed else None
        network = wf._Network(lowering.builder, target, self._options.emulate, False, shared)
        warn_of_tuning()
        is_blank = [lowering.values[node] is None for node in self._outputs]
        lowering.values.clear()  # While the builder lives, so that they are not freed recursively.
        passed = [k for k in range(len(given)) if k not in packed]
        return _Plan(network, list(packed), passed, is_blank)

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
        seen = _frozen.glance([given[k] for k in packed])  # Before a compile, which takes long.
        with self._lock:
            if (known := self._models.get(key)) is None:
                known = self._models[key] = self._compile(sample, given, packed)
                for contents in packed.values():
                    weakref.finalize(contents, _discard, weakref.ref(self), key).atexit = False
                self._report.packed[self._nodes[0].name] = len(packed)
        # Another module's parameters may be fit to pack, even if none of these is.
        self._latest = known, seen if packed or not frozen else None
        return known

    def _allocate(self, values: Sequence[int]) -> list[torch.Tensor]:
        """The results. PyTorch could not resize any that came to it through DLPack."""
        sizes = {symbol.formula: n for symbol, n in zip(self._symbols, values, strict=True)}
        return [
            torch.empty_permuted(
                [plain(expression(size, sizes)) for size in x.shape] if sizes else x.shape,
                x.order,
                dtype=TORCH_TYPES[x.dtype],
                device=x.device,
            )
            for x in self._results
        ]

    def _run(self, values: Sequence[int], given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        inputs = [self._sizes(values)]
        plan = self._plan_for(inputs[0], given)
        for k in plan.passed:
            x = given[k]
            if k in self._rearranged:
                x = self._as_stored(x, self._described[self._inputs[k]])
            inputs.append(_frozen.for_reading(x) if self._may_meet_marks else x)
        results, outputs = self._allocate(values), []
        for y, layout, is_blank in zip(results, self._results, plan.is_blank, strict=True):
            if is_blank:
                y.zero_()
            else:
                outputs.append(y if layout.in_order else y.permute(layout.order))
        plan.network.run(inputs, outputs, None, _threads(), None)
        for layers in _report.profiles:
            layers += plan.network.profile(inputs, None, _threads())
        return results

    def __call__(self, *arguments: Any) -> list[torch.Tensor]:
        try:
            return self._run(arguments[: len(self._symbols)], arguments[len(self._symbols) :])
        except wf.InputError as error:
            layer = re.match(r"in (.*?): \S+ met an index out of range\.", str(error))
            nodes = [node for node in self._nodes if layer and node.name in layer[1].split(" + ")]
            if not nodes:
                raise
        places = "\nor ".join(f"{node.target}{_source_of(node)}" for node in nodes)
        raise OutOfRange(f"an index is out of range in {places}")


def _source_of(node: Node) -> str:
    """The user's lines that a node was traced from."""
    trace = node.meta.get("stack_trace")
    return f", which was called from\n{trace.rstrip()}" if trace else ""


def _discard(region: weakref.ref[Region], key: Hashable) -> None:
    if (alive := region()) is not None:
        alive._discard(key)
