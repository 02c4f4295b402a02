"""Each operator in the torch.compile back end's table, on the calls that PyTorch's OpInfos make.

Their samples run in eager mode, forwards and backwards, and each ATen call that the table covers is
kept. A few of each are compiled by default, and all of them with WARPFOLD_FULL_TESTS.
"""

import collections
import functools
import os
import warnings

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

import warpfold.torch as wt
from warpfold.torch._backend import compile_graph
from warpfold.torch._region import Options
from warpfold.torch.aten import TABLE

aten, prims = torch.ops.aten, torch.ops.prims
FULL = bool(os.environ.get("WARPFOLD_FULL_TESTS"))
TYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool]
TYPES += [torch.float64, torch.float16, torch.uint8] if FULL else []
OPERATORS = [op for op in TABLE if op.namespace in ("aten", "prims")]
# No OpInfo calls these on a CPU. test_compile.py has them.
FOR_GPUS = [op for op in OPERATORS if "_attention" in str(op) and "for_cpu" not in str(op)]

# The OpInfos to run, beside those that have an operator's own name.
OTHER_NAMES = """
    __getitem__ __rsub__ __rpow__ alias_copy bfloat16 bool byte clamp_min contiguous double long
    reshape matmul softmax log_softmax _native_batch_norm_legit native_batch_norm std_mean
    nn.functional.adaptive_avg_pool2d nn.functional.avg_pool2d nn.functional.batch_norm
    nn.functional.conv1d nn.functional.conv2d nn.functional.conv3d nn.functional.conv_transpose1d
    nn.functional.conv_transpose2d nn.functional.elu nn.functional.embedding nn.functional.gelu
    nn.functional.group_norm nn.functional.hardtanh nn.functional.layer_norm
    nn.functional.leaky_relu nn.functional.max_pool2d nn.functional.nll_loss nn.functional.relu
    nn.functional.scaled_dot_product_attention nn.functional.silu
    torch.ops.aten._safe_softmax.default
"""
NAMES = {op._opname for op in OPERATORS} | set(OTHER_NAMES.split())


def traced_forms(op, args, kwargs):
    """The calls in the table that tracing could turn this one into."""
    name, overload = op._opname, op._overloadname
    if name.endswith("_") and hasattr(aten, name[:-1]):
        op = getattr(getattr(aten, name[:-1]), overload, None)
    yield op, args, kwargs
    if name in ("native_batch_norm", "_native_batch_norm_legit") and len(args) == 8:
        x, weight, bias, mean, _, training, *rest = args
        if mean is None:
            yield aten._native_batch_norm_legit.no_stats, (x, weight, bias, training, *rest), {}
        else:
            yield aten._native_batch_norm_legit_functional.default, args, {}
            yield aten._native_batch_norm_legit_no_training.default, (*args[:5], *rest), {}
    if overload in ("Tensor", "Tensor_mode") and len(args) == 2 and torch.is_tensor(args[1]):
        scalar = getattr(op.overloadpacket, overload.replace("Tensor", "Scalar"), None)
        if args[1].numel() == 1:
            yield scalar, (args[0], args[1].item()), kwargs
    if op is aten.pow.Tensor_Tensor and args[1].numel() == 1:
        yield aten.pow.Tensor_Scalar, (args[0], args[1].item()), {}
        yield aten.pow.Scalar, (args[1].item(), args[0]), {}
    if op is aten.clamp.Tensor:
        bounds = [x if x is None or not x.numel() else x.flatten()[0].item() for x in args[1:]]
        yield aten.clamp.default, (args[0], *bounds), {}
    if op is aten.fill.Scalar:
        yield aten.fill.Tensor, (args[0], torch.tensor(args[1])), {}
    if op is aten._to_copy.default and kwargs.get("dtype"):
        yield prims.convert_element_type.default, (args[0], kwargs["dtype"]), {}
    if op is aten.clone.default:
        yield aten.lift_fresh_copy.default, args, {}
        yield aten.alias.default, args, {}
    if op is aten.arange.start_step and all(isinstance(x, int) for x in args):
        start, end, step = (*args, 1)[:3]
        options = {"dtype": torch.int64, "device": "cpu", "requires_grad": False}
        settings = {"start": start, "step": step, **options}
        yield prims.iota.default, (len(range(start, end, step)),), settings
    if op is aten.as_strided.default and len(args) == 4:
        yield op, args[:3], {}
    if op is aten.t.default and args[0].is_contiguous():
        view = args[0].t()
        source = torch.arange(view.numel()).view(view.shape).to(view.dtype)
        yield aten.as_strided_scatter.default, (args[0], source, view.shape, view.stride()), {}


def signature(op, args, kwargs):
    shapes = tree_map_only(torch.Tensor, lambda x: (x.dtype, x.shape, x.stride()), (args, kwargs))
    return f"{op}{shapes}"


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.defaultdict(dict)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        for call in traced_forms(op, args, kwargs or {}):
            tensors = [x for x in tree_leaves(call[1:]) if torch.is_tensor(x)]
            if call[0] in TABLE and all(x.layout == torch.strided for x in tensors):
                known = self.calls[call[0]]
                if (key := signature(*call)) not in known:
                    known[key] = tree_map_only(torch.Tensor, snapshot, call[1:])
        return op(*args, **kwargs or {})


def snapshot(x):
    storage = x.untyped_storage().clone()
    return torch.empty(0, dtype=x.dtype).set_(storage, x.storage_offset(), x.shape, x.stride())


def evenly(items, count):
    items = list(items)
    if FULL or len(items) <= count:
        return items
    return [items[(2 * k + 1) * len(items) // (2 * count)] for k in range(count)]


@functools.cache
def recorded():
    torch.manual_seed(0)
    recorder = Recorder()
    for info in (info for info in op_db if info.name in NAMES):
        for dtype in filter(info.supported_dtypes("cpu").__contains__, TYPES):
            trains = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
            samples = info.sample_inputs("cpu", dtype, requires_grad=trains)
            for sample in evenly(samples, 40 if dtype == torch.float32 else 6):
                with recorder, warnings.catch_warnings(action="ignore"):
                    results = tree_leaves(info.op(sample.input, *sample.args, **sample.kwargs))
                    if results := [y for y in results if getattr(y, "requires_grad", False)]:
                        torch.autograd.backward(results, list(map(torch.randn_like, results)))
    return recorder.calls


def valid(op, calls):
    """Those that eager mode takes, with its results. A traced form may not suit a type."""
    for key, (args, kwargs) in calls:
        try:
            yield key, args, kwargs, op(*args, **kwargs)
        except (RuntimeError, IndexError, TypeError):
            continue


def compiled(op, cases, tracing):
    """The results of all the cases, from one graph."""
    leaves, structure = tree_flatten([(args, kwargs) for _, args, kwargs, _ in cases])
    tensors = [x for x in leaves if torch.is_tensor(x)]

    def run(*given):
        rest = iter(given)
        calls = structure.unflatten([next(rest) if torch.is_tensor(x) else x for x in leaves])
        # PyTorch would take a view itself, unless something is made from it.
        copy = torch.clone if TABLE[op].is_free else lambda x: x
        return [tree_map_only(torch.Tensor, copy, op(*args, **kwargs)) for args, kwargs in calls]

    graph = make_fx(run, tracing_mode=tracing)(*tensors)
    module = compile_graph(graph, "forward", Options())
    return [tree_leaves(results) for results in module(*tensors)]


def assert_matches(op, key, args, kwargs, expected, results):
    expected = tree_leaves(expected)
    inputs = [x for x in tree_leaves(args) if torch.is_tensor(x)]
    exact = expected
    if any(x.is_floating_point() for x in inputs) and "dtype" not in kwargs:
        # Eager mode's own rounding may be the larger part of a difference.
        widen = functools.partial(tree_map_only, torch.Tensor, widened)
        exact = tree_leaves(next(valid(op, [(key, (widen(args), kwargs))]), [expected])[-1])
    if op.overloadpacket is aten.sort and not kwargs.get("stable"):  # Ties may be in any order.
        dim = args[1] if len(args) > 1 else kwargs.get("dim", -1)
        torch.testing.assert_close(args[0].gather(dim, results[1]), results[0], equal_nan=True)
        results, expected, exact = ([y, at.sort(dim)[0]] for y, at in (results, expected, exact))
    if op is aten.topk.default:  # The order of ties is not specified.
        x, dim = args[0], args[2] if len(args) > 2 else -1
        torch.testing.assert_close(x.gather(dim, results[1]), results[0], equal_nan=True)
        results, expected, exact = ([each[0].sort(dim)[0]] for each in (results, expected, exact))
    for ours, theirs, truth in zip(results, expected, exact, strict=True):
        if theirs is None or ours.shape != theirs.shape == (0,):
            continue  # Eager mode leaves out some results that tracing has.
        if "batch_norm_legit" in op._opname and ours.ndim == 1:
            ours = ours.to(theirs.dtype)  # Tracing has wider statistics than eager mode.
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), key
        if "empty" in op._opname or torch.equal(ours, theirs):
            continue
        share = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 2e-5}.get(ours.dtype)
        share = share or (1e-10 if ours.is_floating_point() else 0)
        largest = max(truth.double().nan_to_num(0, 0, 0).abs().max().item(), 0.01)
        near = functools.partial(torch.isclose, rtol=share, atol=share * largest, equal_nan=True)
        close = near(ours.double(), theirs.double()) | near(ours.double(), truth.double())
        assert close.all(), f"{key}: {ours[~close][:4]} for {theirs[~close][:4]}"


def widened(x):
    return x.double() if x.is_floating_point() else x


@pytest.mark.parametrize("tracing", ["fake", "symbolic"])
@pytest.mark.parametrize("op", [op for op in OPERATORS if op not in FOR_GPUS], ids=str)
def test_samples(op, tracing, record_property):
    cases = evenly(valid(op, recorded()[op].items()), 3 if tracing == "fake" else 1)
    assert cases, "no OpInfo calls it"
    wt._report.graphs.clear()
    for first in range(0, len(cases), 32):
        batch = cases[first : first + 32]
        for case, results in zip(batch, compiled(op, batch, tracing), strict=True):
            assert_matches(op, *case, results)
    left = [reason for graph in wt.report() for _, reason in graph.left_to_pytorch]
    record_property("samples", (len(cases), left))
    assert tracing == "symbolic" or len(left) < len(cases), left
