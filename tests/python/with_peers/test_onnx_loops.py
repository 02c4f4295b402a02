"""ONNX files with loops, beside ONNX Runtime, or PyTorch where that cannot run them."""

import io
import itertools
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn
from torch.jit._script import script
from torch.nn import functional

import warpfold as wf

GPUS = ["nvptx:sm_80", "rocm:gfx942"]
RANDOM = np.random.default_rng(0)
onnxruntime.set_default_logger_severity(3)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def export(module, examples, axes):
    """`axes` names each input's symbolic axes."""
    names, file = [f"x{i}" for i in range(len(examples))], io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            tuple(map(torch.from_numpy, examples)),
            file,
            input_names=names,
            dynamic_axes=dict(zip(names, axes, strict=True)),
            opset_version=17,
            dynamo=False,
            autograd_inlining=False,
        )
    return file.getvalue()


def runtime_for(contents):
    session = onnxruntime.InferenceSession(contents)
    names = [port.name for port in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Runs a file on each list of inputs. Only the first may compile, and so fill the cache."""
    cache = tmp_path / "cache"
    monkeypatch.setenv("WARPFOLD_CACHE_DIR", str(cache))

    def run(contents, cases, reference=None, target="cpu", one_plan=True):
        model = wf.Model.from_files({"model.onnx": contents}, target, emulate=True)
        reference = reference or runtime_for(contents)
        for number, inputs in enumerate(cases):
            results = model.run({p.name: x for p, x in zip(model.inputs, inputs, strict=True)})
            for result, expected in zip(results, reference(*inputs), strict=True):
                assert result.shape == expected.shape
                np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)
            if number == 0 and cache.exists():
                cache.rename(tmp_path / f"used{len(list(tmp_path.iterdir()))}")
        assert target != "cpu" or cache.exists() != one_plan

    return run


@pytest.mark.parametrize("target", ["cpu", *GPUS])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_two_bidirectional_layers(kind, target, compare):
    hidden = 40 if target == "cpu" else 8
    contents = export(kind(6, hidden, 2, bidirectional=True), [normal(3, 1, 6)], [{0: "t", 1: "b"}])
    sizes = [(5, 2), (1, 1), (60, 3), (7, 13)] if target == "cpu" else [(3, 2), (2, 1)]
    compare(contents, [[normal(*size, 6)] for size in sizes], target=target)


def node_file(op, inputs, constants, outputs, **attributes):
    """`inputs` gives each input's name, in order, with an example or None."""
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
        if x is not None and name not in constants
    ]
    graph = helper.make_graph(
        [
            helper.make_node(
                op, [n * (x is not None) for n, x in inputs.items()], outputs, **attributes
            )
        ],
        op,
        ports,
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(inputs[name], name) for name in constants],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString(), [inputs[port.name] for port in ports]


UNLIKE_DIRECTIONS = {
    "direction": "bidirectional",
    "activations": ["HardSigmoid", "Softsign", "Sigmoid", "LeakyRelu"],
    "activation_alpha": [0.3, 0.1],
    "activation_beta": [0.4],
}


@pytest.mark.parametrize(
    ("op", "hidden", "attributes"),
    [
        ("LSTM", 5, {"direction": "bidirectional", "clip": 0.7}),
        ("LSTM", 5, {"direction": "reverse", "input_forget": 1}),
        ("LSTM", 520, {"direction": "bidirectional"}),
        ("GRU", 5, UNLIKE_DIRECTIONS),
        ("GRU", 600, UNLIKE_DIRECTIONS),
        ("GRU", 5, {"linear_before_reset": 1, "clip": 1.5}),
        ("RNN", 5, {"direction": "bidirectional", "activations": ["Relu", "Tanh"]}),
    ],
)
def test_attributes_and_ragged_lengths(op, hidden, attributes, compare):
    width = {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * hidden
    d = 2 if attributes.get("direction") == "bidirectional" else 1
    inputs = {
        "x": normal(4, 3, 2),
        "w": normal(d, width, 2),
        "r": normal(d, width, hidden) / np.float32(hidden**0.5),
        "b": normal(d, 2 * width),
        "lengths": np.int32([4, 2, 0]),
        "h": normal(d, 3, hidden),
    }
    if op == "LSTM":
        inputs |= {"c": normal(d, 3, hidden), "p": normal(d, 3 * hidden)}
    outputs = ["y", "last", "cell"][: 3 if op == "LSTM" else 2]
    contents, given = node_file(op, inputs, "wrb", outputs, hidden_size=hidden, **attributes)
    compare(contents, [given])
    given[1] = np.int32([5, 2, 0])
    with pytest.raises(wf.InputError, match="out of range"):
        compare(contents, [given])


@pytest.mark.parametrize("hidden", [5, 1030])
def test_the_batch_may_come_first(hidden, compare):
    r = normal(2, hidden, hidden) / np.float32(hidden**0.5)
    x, weights = normal(4, 3, 2), {"w": normal(2, hidden, 2), "r": r}

    def file(x, layout):
        attributes = {"hidden_size": hidden, "direction": "bidirectional", "layout": layout}
        return node_file("RNN", {"x": x, **weights}, "wr", ["y", "last"], **attributes)

    y, last = runtime_for(file(x, 0)[0])(x)  # It has only this layout.
    contents, given = file(x.transpose(1, 0, 2), 1)
    compare(contents, [given], lambda _: [y.transpose(2, 0, 1, 3), last.transpose(1, 0, 2)])


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, n):
        h = torch.zeros(4)
        for i in range(int(n)):
            h = torch.tanh(self.up(h) + x[i]) if bool(h.sum() > x[i, 0]) else self.down(h) - x[i]
        return h, x[:n]


class Stacking(nn.Module):
    def forward(self, x, n):
        rows, h, items = x.unbind(0), x[0] * n, []
        for i in range(len(rows)):
            h = torch.tanh(h + rows[i])
            items.append(h)
        return torch.stack(items), torch.cat(items)


class Filtering(nn.Module):
    def forward(self, x, n):
        items = [x[0]]
        for i in range(x.shape[0]):
            for j in range(int(n)):
                if bool(x[i, 0] > 0):
                    items.append(x[i] * j)
        return torch.stack(items, 1)


class LookingBack(nn.Module):
    def forward(self, x, n):
        items = [x[0], x[0] * 2]
        for i in range(int(n)):
            items.append(items[-1] / 2 + items[-2] - x[i])
        return torch.stack(items)


class Growing(nn.Module):
    def forward(self, x, n):
        seen, chunks = x[:1], []
        while bool(seen.abs().sum() < n * 9):
            seen = torch.cat([seen, seen[-1:].abs() + 1])
            chunks.append(seen.t())
        return seen, torch.cat([x.t(), torch.cat(chunks, 1)], 1)


class Durations(nn.Module):
    def forward(self, x, n):
        frames = torch.ceil(x.abs().sum() * n).long()
        return torch.arange(frames)[:, None] * x[0], x[1 - frames % 3 :]


@pytest.mark.parametrize(
    ("module", "target"),
    [
        *itertools.product([Branching, Stacking, Filtering, LookingBack, Growing], ["cpu"]),
        *itertools.product([Branching], GPUS),
    ],
)
def test_scripted_loops(module, target, compare):
    torch.manual_seed(0)
    scripted = script(module())
    cases = [[normal(length, 4), np.array(n)] for length, n in [(5, 3), (2, 1), (9, 9)]]

    def reference(x, n):
        results = scripted(torch.from_numpy(x), torch.from_numpy(n))
        return [y.detach().numpy() for y in (results if isinstance(results, tuple) else [results])]

    compare(export(scripted, cases[0], [{0: "length"}, {}]), cases, reference, target)


def test_sizes_come_from_any_data(compare):
    cases = [[normal(length, 4), np.array(n, np.float32)] for length, n in [(3, 1), (5, 2), (4, 0)]]
    compare(export(Durations(), cases[0], [{0: "length"}, {}]), cases)


def test_a_branch_whose_sides_differ_in_rank_follows_its_input(compare):
    text = """<ir_version: 8, opset_import: ["" : 17]>
        g (bool c, float[3] x) => (float y) {
            y = If (c) <then_branch = a () => (float t) { t = Neg(x) },
                        else_branch = b () => (float e) { e = ReduceSum<keepdims = 0>(x) }>
        }"""
    model = onnx.parser.parse_model(text)
    for graph in [model.graph, *(side.g for side in model.graph.node[0].attribute)]:
        graph.output[0].type.tensor_type.ClearField("shape")
    cases = [[np.array(c), normal(3)] for c in (True, False)]
    compare(model.SerializeToString(), cases, one_plan=False)


def test_scan_along_any_axis_in_either_direction(compare):
    text = """<ir_version: 8, opset_import: ["" : 17]>
        g (float[2] first, float[2, n] a, float[n] b) => (float[2] last, float[2, n] steps) {
            last, steps = Scan (first, a, b) <num_scan_inputs = 2, scan_input_axes = [1, 0],
                scan_input_directions = [0, 1], scan_output_axes = [-1],
                scan_output_directions = [1],
                body = step (float[2] h, float[2] x, float y) => (float[2] next, float[2] out) {
                    scaled = Mul(h, y)
                    next = Add(scaled, x)
                    out = Tanh(next)
                }>
        }"""
    cases = [[normal(2), normal(2, n), normal(n)] for n in (4, 1, 9)]
    compare(onnx.parser.parse_model(text).SerializeToString(), cases)


def test_nesting_past_the_limit_is_refused_on_opening():
    port = helper.make_tensor_value_info
    condition = port("c", onnx.TensorProto.BOOL, [])

    def nested(depth):
        name = f"y{depth}"
        node = helper.make_node("Not", ["c"], [name])
        if depth > 0:
            sides = {"then_branch": nested(depth - 1), "else_branch": nested(0)}
            node = helper.make_node("If", ["c"], [name], **sides)
        return helper.make_graph([node], name, [], [port(name, onnx.TensorProto.BOOL, [])])

    def opened(depth):
        graph = nested(depth)
        graph.input.append(condition)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
        return wf.Model.from_files({"model.onnx": model.SerializeToString()})

    assert not opened(16).run({"c": np.array(True)})[0]
    with pytest.raises(wf.InputError, match="nested more than 16 deep"):
        opened(17)


def sofie(name, steps):
    """A function that PyTorch runs as `steps`, and exports as one of SOFIE's nodes."""

    class Node(torch.autograd.Function):
        @staticmethod
        def forward(_, *inputs):
            return steps(*inputs)

        @staticmethod
        def symbolic(graph, *inputs):
            result = graph.op(f"com.sofie::{name}", *inputs)
            return result.setType(inputs[0].type())

    return Node.apply


def mamba_steps(u, delta, a, b, c, d):
    h, ys = 0, []
    for t in range(u.shape[2]):
        dt = delta[..., t, None]
        h = torch.exp(dt * a) * h + dt * u[..., t, None] * b[:, None, :, t]
        ys.append((h * c[:, None, :, t]).sum(-1) + d * u[..., t])
    return torch.stack(ys, 2)


def rwkv_steps(r, k, v, w, u):
    s, ys = 0, []
    for t in range(r.shape[2]):
        kv = k[:, :, t, :, None] * v[:, :, t, None, :]
        ys.append((r[:, :, t, :, None] * (s + u.exp()[..., None] * kv)).sum(2))
        s = torch.exp(-w[:, :, t, :, None].exp()) * s + kv
    return torch.stack(ys, 2)


def griffin_steps(x, a):
    h, ys = 0, []
    for t in range(x.shape[1]):
        ys.append(h := a[:, t] * h + torch.sqrt(1 - a[:, t] ** 2) * x[:, t])
    return torch.stack(ys, 1)


def causal(conv, x):
    """On [batch, channels, length]."""
    return conv(functional.pad(x, (conv.kernel_size[0] - 1, 0)))


class Mamba(nn.Module):
    def __init__(self, width):
        super().__init__()
        inner = 2 * width
        self.split, self.join = nn.Linear(width, 2 * inner), nn.Linear(inner, width)
        self.conv = nn.Conv1d(inner, inner, 4, groups=inner)
        self.choose, self.step = nn.Linear(inner, 2 + 2 * 4), nn.Linear(2, inner)
        self.a, self.d = nn.Parameter(torch.randn(inner, 4)), nn.Parameter(torch.randn(inner))

    def forward(self, x):
        u, gate = self.split(x).chunk(2, -1)
        u = functional.silu(causal(self.conv, u.transpose(1, 2)))
        low, b, c = self.choose(u.transpose(1, 2)).split([2, 4, 4], -1)
        delta = functional.softplus(self.step(low))
        y = sofie("MambaScan", mamba_steps)(
            u, delta.transpose(1, 2), -self.a.exp(), b.transpose(1, 2), c.transpose(1, 2), self.d
        )
        return self.join(y.transpose(1, 2) * functional.silu(gate))


class Rwkv(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix, self.u = nn.Parameter(torch.rand(width)), nn.Parameter(torch.randn(2, width // 2))
        self.split, self.join = nn.Linear(width, 5 * width), nn.Linear(width, width)
        self.norm = nn.LayerNorm(width // 2)

    def forward(self, x):
        earlier = functional.pad(x, (0, 0, 1, 0))[:, :-1]
        *parts, gate = self.split(x + (earlier - x) * self.mix).chunk(5, -1)
        heads = [part.reshape(*x.shape[:2], *self.u.shape).transpose(1, 2) for part in parts]
        y = self.norm(sofie("RWKV_WKV6", rwkv_steps)(*heads, self.u))
        return self.join(y.transpose(1, 2).reshape(x.shape) * functional.silu(gate))


class Griffin(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.split, self.join = nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.conv, self.gates = (
            nn.Conv1d(width, width, 4, groups=width),
            nn.Linear(width, 2 * width),
        )
        self.decay = nn.Parameter(torch.rand(width) + 0.1)

    def forward(self, x):
        u, gate = self.split(x).chunk(2, -1)
        u = causal(self.conv, u.transpose(1, 2)).transpose(1, 2)
        keep, admit = self.gates(u).sigmoid().chunk(2, -1)
        y = sofie("GriffinRGLRU", griffin_steps)(admit * u, torch.exp(-8 * self.decay * keep))
        return self.join(y * functional.gelu(gate))


class LanguageModel(nn.Module):
    def __init__(self, mixer, width, depth):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, width), nn.Linear(width, 11)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), mixer(width)) for _ in range(depth)
        )

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


@pytest.mark.parametrize("target", ["cpu", GPUS[1]])
@pytest.mark.parametrize("mixer", [Mamba, Rwkv, Griffin])
def test_whole_state_space_models(mixer, target, compare):
    torch.manual_seed(0)
    module = LanguageModel(mixer, *((24, 2) if target == "cpu" else (8, 1)))
    lengths = [5, 2, 100] if target == "cpu" else [3, 5]
    cases = [[RANDOM.integers(11, size=(2, length))] for length in lengths]
    contents = export(module, cases[0], [{1: "length"}])
    compare(contents, cases, lambda x: [module(torch.from_numpy(x)).detach().numpy()], target)
