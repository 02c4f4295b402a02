"""The back end that torch.compile calls, through AOTAutograd."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends import registry
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule, Node

from .. import _core as wf
from . import _report
from ._partition import split
from ._region import Options
from .aten import TABLE
from .aten.table import inverse

aten = torch.ops.aten
NAME = "warpfold"
# They ask Inductor to try harder, and change no result.
_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """PyTorch draws the mask, as it would in eager mode on a CPU. That needs nothing of x but its
    shape, so it can be done ahead, and does not end a region."""
    if train is False:
        return NotImplemented
    if p in (0, 1):  # Eager mode draws nothing for these.
        return x * (1 - p), torch.full_like(x, p == 0, dtype=torch.bool)
    order = torch.empty_like(x).dim_order()
    blank = torch.empty([x.shape[d] for d in order], dtype=torch.bool, device=x.device)
    kept = torch.bernoulli(blank, 1 - p).permute(inverse(order))
    return x * kept * (1 / (1 - p)), kept


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """Operators that the table lacks become others. Those that draw random numbers stay whole."""
    more = [aten.var, aten.var_mean, aten.mean, aten.unbind, aten.upsample_nearest2d]
    table = {**core_aten_decompositions(), **get_decompositions(more)}
    return {
        op: function
        for op, function in table.items()
        if op not in TABLE and torch.Tag.nondeterministic_seeded not in op.tags
    } | {aten.native_dropout.default: _dropout}


def _worth_packing(module: GraphModule) -> set[Node]:
    """The parameters and buffers, less those that the graph changes or only looks rows up in."""
    context = torch._guards.TracingContext.try_get()
    traced = context and context.fw_metadata
    inputs = module.graph.find_nodes(op="placeholder")
    if not traced or len(traced.input_info) != len(inputs):
        return set()
    return {
        inputs[k]
        for k in traced.static_input_indices
        if not traced.input_info[k].mutates_data
        and isinstance(value := inputs[k].meta.get("val"), torch.Tensor)
        and all(isinstance(size, int) for size in value.shape)
        and any(user.target is not aten.embedding.default for user in inputs[k].users)
    }


def compile_graph(module: GraphModule, kind: str, options: Options) -> GraphModule:
    """Takes a graph of functional ATen operators, with the values that it was traced on."""
    report = _report.GraphReport(kind)
    frozen = _worth_packing(module) if kind == "inference" else set()
    compiled = split(module, frozen, options, report)
    _report.graphs.append(report)
    return compiled


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Any:
    """What torch.compile(model, backend="warpfold") calls. docs/pytorch.md lists the options."""
    known = [field.name for field in dataclasses.fields(Options)]
    if unknown := sorted(set(options or ()) - set(known)):
        raise wf.InputError(f"Warpfold's back end takes the options {known}, not {unknown}")
    if mode is not None and mode not in _MODES:
        raise wf.InputError(f"the modes are {list(_MODES)}, not {mode!r}")
    chosen = Options(**(options or {}))

    def compiler(kind: str) -> Callable[..., Any]:
        return lambda graph, _: make_boxed_func(compile_graph(graph, kind, chosen).forward)

    return aot_autograd(
        inference_compiler=compiler("inference"),
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        decompositions=_decompositions(),
        partition_fn=min_cut_rematerialization_partition,
    )(module, example_inputs)


def register() -> None:
    backend.__dict__["reset"] = _report.graphs.clear  # For torch.compiler.reset().
    # If PyTorch has found the package's entry point, it registers what that gives it.
    if NAME not in registry._BACKENDS:
        registry.register_backend(backend, NAME)
