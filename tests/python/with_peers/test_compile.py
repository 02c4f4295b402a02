"""The torch.compile back end: what it does round the operators."""

import copy
import gc
import re
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import warpfold as wf
import warpfold.torch as wt
from warpfold.torch._backend import compile_graph
from warpfold.torch._region import Options, Region, _Plan

ROOT = Path(__file__).parents[3]
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    wt._report.graphs.clear()


def ours(function, **settings):
    return torch.compile(function, backend="warpfold", **{"fullgraph": True} | settings)


def assert_all_compiled(graphs=1):
    assert (len(wt.report()), wt.report().left_to_pytorch) == (graphs, []), wt.report()


def test_is_found_by_its_entry_point(tmp_path):
    section = re.search(
        r"entry-points\.(torch_dynamo_backends)\]\n(.*)", (ROOT / "pyproject.toml").read_text()
    )
    (tmp_path / "warpfold-0.dist-info").mkdir()
    (tmp_path / "warpfold-0.dist-info/METADATA").write_text("Name: warpfold\nVersion: 0\n")
    entries = f"[{section[1]}]\n{section[2].replace(chr(34), '')}\n"
    (tmp_path / "warpfold-0.dist-info/entry_points.txt").write_text(entries)
    script = """
import sys, torch
assert torch.compile(lambda x: x * 2, backend="warpfold")(torch.ones(1)) == 2
assert sys.modules["warpfold.torch"].report()[0].compiled == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)


def test_reports_what_ran_in_pytorch():
    def function(x):
        return torch.lgamma(x * 2) + torch.lgamma(x) + torch.fft.fft(x).abs()

    x = torch.rand(5) + 1
    assert_close(ours(function)(x), function(x))
    [graph] = wt.report()
    assert (graph.compiled, graph.regions) == (3, 2)
    assert "2 of aten.lgamma.default: the table lacks it" in repr(wt.report())
    assert "aten.abs.default: a tensor holds torch.complex64" in repr(wt.report())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"fast": True}}, "takes the options"),
        ({"options": {"pack": "no"}}, "'pack' takes a bool"),
        ({"options": {"target": "rocm:gfx942"}}, "the tensors are on cpu"),
        ({"mode": "fastest"}, "the modes are"),
    ],
)
def test_a_bad_setting_is_an_error(settings, message):
    with pytest.raises(Exception, match=message):
        ours(torch.exp, **settings)(torch.ones(2))


def test_takes_pytorchs_modes():
    assert ours(torch.exp, mode="reduce-overhead")(torch.zeros(())) == 1
    assert_all_compiled()


def test_each_result_has_ordinary_memory_of_its_own():
    compiled = ours(lambda x: (x.clone(), x.clone(), x.t() + 1, torch.zeros(3), torch.zeros(3)))
    x = torch.randn(2, 3)
    results = compiled(x) + compiled(x)
    assert len({y.data_ptr() for y in (x, *results)}) == 11
    assert_close(results[0].resize_(4, 3)[:2], x)
    assert all(y.untyped_storage().resizable() for y in results)


def test_logarithms_of_powers_are_whole():
    powers = torch.arange(-126.0, 128)
    twos, tens = ours(lambda a, b: (a.log2(), b.log10()))(2**powers, 10 ** torch.arange(11.0))
    assert torch.equal(twos, powers)
    assert torch.equal(tens, torch.arange(11.0))
    assert_all_compiled()


def test_a_long_running_sum_does_not_drift():
    x = torch.full((200_000, 2), 0.1)
    assert_close(ours(lambda x: x.cumsum(0))(x), x.cumsum(0))


def test_an_integer_beside_a_half_is_rounded_to_one():
    a, b = torch.tensor([257]), torch.tensor([1], dtype=torch.bfloat16)
    assert ours(torch.add)(a, b) == a + b == 256


def test_strided_inputs_and_results_that_are_views():
    def function(a, b, c):
        y = a * b + c
        return y, y[1:].t(), a[0], a.sin().clone()

    a, b = torch.randn(6, 4).t(), torch.randn(6).expand(4, 6)
    c = torch.randn(9, 13)[1::2, 1::2]
    results = ours(function)(a, b, c)
    assert_close(results, function(a, b, c), check_stride=True)
    assert results[1].data_ptr() == results[0][1].data_ptr()
    assert results[2].data_ptr() == a.data_ptr()
    assert_all_compiled()


def test_a_result_in_any_layout_may_be_changed_in_place():
    x = torch.randn(3, 4, requires_grad=True)
    ours(lambda x: x.t().sin())(x).mul_(2).sum().backward()
    assert_close(x.grad, 2 * x.cos())


def test_mutation():
    def function(cache, x, position):
        cache.index_copy_(0, position, x)
        x[:, 1::2].mul_(2)
        return cache.sum(0) + x

    given = torch.randn(5, 4), torch.randn(1, 4), torch.tensor([3])
    twins = copy.deepcopy(given)
    assert_close(ours(function)(*given), function(*twins))
    assert_close(given, twins)
    assert_all_compiled()


def test_symbolic_sizes_and_integers():
    def function(x, shift):
        y = torch.cat([x, x[1:] * shift]).view(-1, 2)
        return y[-3:] / x.shape[0] ** 0.5, y.t(), x.shape[0] * 2

    compiled = ours(function, dynamic=True)
    for rows, shift in ((5, 3), (9, -4), (40, 2**40)):
        x = torch.randn(rows, 6)
        assert_close(compiled(x, shift), function(x, shift))
    assert wt.report().left_to_pytorch == []
    assert len(wt.report()) == 1


def test_sizes_that_depend_on_data():
    def function(x):
        return (x[x > 0] * 2).sum(), x[x > 0].exp()

    compiled = ours(function)
    for x in (torch.randn(9), -torch.rand(9), torch.arange(9.0) - 7):
        assert_close(compiled(x), function(x))
    assert "aten.exp.default" not in wt.report().left_to_pytorch


def test_an_index_out_of_range_is_an_error():
    def look_up(rows, table):
        return functional.embedding(rows, table).exp()

    with pytest.raises(IndexError, match=r"(?s)in aten\.embedding.*in look_up") as caught:
        ours(look_up)(torch.tensor([1, 4]), torch.randn(4, 3))
    assert isinstance(caught.value, wf.InputError)


def test_autocast():
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 4))
    twin, x = copy.deepcopy(model), torch.randn(8, 16)
    with torch.autocast("cpu", torch.bfloat16):
        results = ours(model)(x), twin(x)
    assert results[0].dtype == torch.bfloat16
    assert_close(*results, atol=0.02, rtol=0.02)
    for y in results:
        y.float().square().sum().backward()
    assert_close(model[0].weight.grad, twin[0].weight.grad, atol=0.1, rtol=0.05)
    assert_all_compiled(2)


def two_dropouts(x):
    return functional.dropout(functional.dropout(x.exp(), 0.3).t() * 2, 0.6) + 1


def certain_dropouts(x):
    return functional.dropout(x, 1.0) + functional.dropout(x, 0.0) * functional.dropout(x[:1], 0.5)


def recomputed_dropouts(x):
    return checkpoint(two_dropouts, x, use_reentrant=False).square()


@pytest.mark.parametrize("function", [two_dropouts, certain_dropouts, recomputed_dropouts])
def test_dropout_draws_eagers_mask_and_ends_no_region(function):
    x = torch.randn(20, 30, requires_grad=True)
    results = []
    for each in (ours(function), function):
        torch.manual_seed(3)
        y = each(x)
        results.append((y, torch.autograd.grad(y.sum(), x)))
    assert_close(*results)
    assert [graph.regions for graph in wt.report()] == [1, 1]
    assert function is recomputed_dropouts or wt.report().left_to_pytorch == ["aten.bernoulli.p"]


def through_numpy(x):
    x.detach().numpy()[...] *= 2


CHANGES = {
    "in place": lambda x: x.mul_(2),
    "through data": lambda x: x.data.mul_(2),
    "new data": lambda x: setattr(x, "data", x.data * 2),
    "through NumPy": through_numpy,
    "through DLPack": lambda x: np.from_dlpack(x.detach()).__imul__(2),
}


@pytest.fixture
def compiles(monkeypatch):
    """How many tensors each compile packed."""
    counts, original = [], Region._compile

    def counted(self, sample, tensors, packed):
        counts.append(len(packed))
        return original(self, sample, tensors, packed)

    monkeypatch.setattr(Region, "_compile", counted)
    return counts


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_changed_parameter_is_never_stale(change, compiles):
    model, x = nn.Linear(8, 8), torch.randn(2, 8)
    compiled = ours(model)
    for _ in range(7):
        for _ in range(2):
            assert_close(compiled(x), x @ model.weight.t() + model.bias)
        CHANGES[change](model.weight)
    # It is packed at first, and read where it lies once it keeps changing.
    assert compiles[0] == 2
    assert compiles[-1] < 2
    assert len(compiles) <= 5


@pytest.mark.parametrize("export", [torch.Tensor.numpy, np.from_dlpack])
@torch.no_grad()
def test_a_parameter_that_an_array_shares_is_not_packed(export, compiles):
    model, x = nn.Linear(8, 8), torch.randn(2, 8)
    array, compiled = export(model.weight.detach()), ours(model)
    for _ in range(2):
        assert_close(compiled(x), model(x))
        array *= 2
    assert compiles == [1]


LOADERS = {
    "safetensors": (safetensors.torch.save_file, safetensors.torch.load_file),
    "torch.load": (torch.save, lambda path: torch.load(path, mmap=True)),
}


@pytest.mark.parametrize("loader", LOADERS)
@torch.no_grad()
def test_parameters_that_are_mapped_from_a_checkpoint_are_packed(loader, compiles, tmp_path):
    save, load = LOADERS[loader]
    saved, model, x = nn.Linear(8, 8), nn.Linear(8, 8), torch.randn(2, 8)
    save(saved.state_dict(), tmp_path / "weights")
    model.load_state_dict(load(tmp_path / "weights"), assign=True)
    compiled = ours(model)
    assert_close(compiled(x), saved(x))
    model.weight.data.zero_()
    assert_close(compiled(x), saved.bias.expand(2, 8))
    assert compiles == [2, 2]
    assert_close(dict(load(tmp_path / "weights")), dict(saved.state_dict()))


@pytest.mark.parametrize("mode", ["r+", "c"])
@torch.no_grad()
def test_a_parameter_that_is_mapped_through_an_array_stays_there(mode, compiles, tmp_path):
    np.save(tmp_path / "weights.npy", np.ones((8, 8), np.float32))
    array, model = np.load(tmp_path / "weights.npy", mode), nn.Linear(8, 8, bias=False)
    model.weight.data = torch.from_numpy(array)
    compiled = ours(model)
    for total in (8, 16):
        assert (compiled(torch.ones(2, 8)) == total).all()
        array *= 2
    assert compiles == [0]


@torch.no_grad()
def test_a_parameter_stays_packed_while_another_graph_reads_it(compiles):
    layer, rows = nn.Linear(8, 8), torch.tensor([1, 5])
    look_up, compiled = ours(functional.embedding), ours(layer)
    for _ in range(12):
        assert_close(compiled(look_up(rows, layer.weight)), layer(layer.weight[rows]))
    assert compiles == [0, 2]


@torch.no_grad()
def test_a_modules_graphs_share_its_packed_weights():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    model = nn.Linear(4096, 4096)
    compiled, sizes = ours(model, dynamic=False), []
    for rows in (1, 2, 3, 20):
        x = torch.randn(rows, 4096)
        assert_close(compiled(x), model(x), atol=1e-4, rtol=0)
        sizes.append(resident())
    assert [sum(graph.packed.values()) for graph in wt.report()] == [2] * 4
    assert sizes[-1] - sizes[0] < model.weight.nbytes


@torch.no_grad()
def test_each_module_is_packed_once_and_freed_with_it(compiles):
    layers, x = [nn.Linear(8, 8) for _ in range(3)], torch.randn(2, 8)
    compiled = ours(lambda layer, x: layer(x))
    for k in (0, 1, 2, 0, 1, 2):
        layers[k].weight.data_ptr()  # It might have been written, but was not.
        assert_close(compiled(layers[k], x), layers[k](x))
    assert (compiles, len(wt.report())) == ([2, 2, 2], 1)

    def live_models():
        while gc.collect():  # What one pass frees may let go of more.
            pass
        return sum(type(each) is _Plan for each in gc.get_objects())

    before = live_models()
    del layers[1:]
    assert live_models() == before - 2


def attention_and_gradients(attend, *tensors):
    y = attend(*tensors)
    return y, *torch.autograd.grad(y.sin().sum(), tensors)


def test_attention_trains_at_any_length():
    def attend(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    compiled = ours(attend)
    for length in (9, 300):
        tensors = [torch.randn(1, length, heads, 16, requires_grad=True) for heads in (4, 2, 2)]
        for x in tensors:
            torch._dynamo.mark_dynamic(x, 1)
        results = (attention_and_gradients(each, *tensors) for each in (compiled, attend))
        assert_close(*results, atol=1e-4, rtol=1e-4)
    assert_all_compiled(2)


def flash(q, k, v, dy):
    y, total, a, b, m, n, seed, offset, _ = aten._scaled_dot_product_flash_attention(
        q, k, v, 0.0, True
    )
    backward = aten._scaled_dot_product_flash_attention_backward
    return y, *backward(dy, q, k, v, y, total, a, b, m, n, 0.0, True, seed, offset)


def efficient(q, k, v, dy):
    y, total, seed, offset = aten._scaled_dot_product_efficient_attention(
        q, k, v, None, True, 0.0, True
    )
    backward = aten._scaled_dot_product_efficient_attention_backward
    mask = [True, True, True, False]
    return y, *backward(dy, q, k, v, None, y, total, seed, offset, 0.0, mask, True)[:3], seed


def cudnn(q, k, v, dy):
    y, total, a, b, m, n, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
        q, k, v, None, True, 0.0, True
    )
    backward = aten._scaled_dot_product_cudnn_attention_backward
    return y, *backward(dy, q, k, v, y, total, seed, offset, None, a, b, m, n, 0.0, True)


@pytest.mark.parametrize("kernel", [flash, efficient, cudnn])
def test_the_gpus_forms_of_attention(kernel):
    """PyTorch can trace them on a CPU, though it cannot run them there."""
    q, k, v, dy = torch.randn(4, 1, 2, 10, 8).unbind()
    graph = make_fx(kernel, tracing_mode="fake")(q, k, v, dy)
    results = compile_graph(graph, "forward", Options())(q, k, v, dy)
    tensors = [x.clone().requires_grad_() for x in (q, k, v)]
    y = functional.scaled_dot_product_attention(*tensors, is_causal=True)
    assert_close(list(results[:4]), [y, *torch.autograd.grad(y, tensors, dy)], atol=1e-4, rtol=0)
    assert wt.report().left_to_pytorch == []


@pytest.mark.skipif(len(wf.representative_targets()) == 1, reason="the build has no GPU back end")
def test_a_training_step_for_a_gpu_in_the_emulator():
    target = next(x.name for x in reversed(wf.representative_targets()) if "spirv" not in x.name)
    model = nn.TransformerEncoderLayer(32, 2, 32, dropout=0, batch_first=True)
    twin, x = copy.deepcopy(model), torch.randn(1, 8, 32)
    for each in (ours(model, options={"target": target, "emulate": True}), twin):
        (each(x) * x).sum().backward()
    gradients = ([p.grad for p in each.parameters()] for each in (model, twin))
    assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert_all_compiled(2)


def test_the_manual_runs():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(), re.DOTALL)
    assert len(blocks) >= 3
    for code in blocks:
        exec(code, {})
