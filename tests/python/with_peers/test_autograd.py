"""PyTorch's gradients are right or are errors: in both modes, under torch.func and autocast."""

import onnx
import pytest
import torch
from test_torch import CASES, random, tropical
from torch.autograd import forward_ad
from torch.nn import functional

import warpfold as wf
import warpfold.torch as wt

VECTOR_CASES = {
    "vector_by_matrix": (
        wt.tropical_matmul,
        lambda a, b, _: tuple((a[:, None] + b).max(-2)),
        lambda: (random(4), random(2, 4, 5), "max_plus"),
    ),
    "matrix_by_vector": (
        wt.tropical_matmul,
        lambda a, b, s: tuple(x[..., 0] for x in tropical(torch.add, torch.max)(a, b[:, None], s)),
        lambda: (random(3, 4), random(4), "max_plus"),
    ),
}


@pytest.fixture(scope="module")
def doubling():
    x = wf.placeholder("x", [1, 2])
    return wf.Operator(
        wf.Schedule([y := wf.compute("y", [1, 2], lambda i, j: x[i, j] * 2)]), [x, y]
    )


@pytest.mark.parametrize("writer", ["x", "residual", "kernel", "view", "check"])
def test_writing_a_saved_tensor_makes_backward_raise(writer, doubling):
    x, other = torch.tensor([[3.0, 4.0]]), torch.zeros(1, 2)
    loss = (torch.ones(1, 2, requires_grad=True) * x).sum()
    {
        "x": lambda: wf.ops.add_rms_norm(x, other, torch.ones(2)),
        "residual": lambda: wf.ops.add_rms_norm(other, x, torch.ones(2)),
        "kernel": lambda: wf.compile(doubling)(other, x),
        "view": lambda: wf.compile(doubling)(other, x[:]),
        "check": lambda: wf.check(doubling, "cpu", [other, x]),
    }[writer]()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_reading_a_saved_tensor_does_not(doubling):
    x, w = torch.tensor([[3.0, 4.0]]), torch.ones(1, 2, requires_grad=True)
    loss = (w * x).sum()
    wf.compile(doubling)(x, torch.zeros(1, 2))
    loss.backward()
    assert w.grad.tolist() == [[3, 4]]


def test_an_inference_tensor_may_be_written(doubling):
    with torch.inference_mode():
        y = torch.zeros(1, 2)
        wf.compile(doubling)(torch.ones(1, 2), y)
        assert wt.softmax(y).tolist() == [[0.5, 0.5]]
    assert y.tolist() == [[2, 2]]


@pytest.mark.parametrize("name", CASES)
def test_ops_give_the_gradient_where_there_is_one(name):
    _, theirs, make = CASES[name]
    arguments = make()
    ours = getattr(wf.ops, name, wf.ops.tropical_matmul)(*arguments)
    expected = theirs(*arguments)
    expected = expected[0] if isinstance(expected, tuple) else expected
    gradients = [torch.autograd.grad(y.sin().sum(), arguments[0]) for y in (ours, expected)]
    torch.testing.assert_close(*gradients)


def test_a_call_with_no_gradient_refuses_a_tensor_that_requires_one(doubling, tmp_path):
    text = '<ir_version: 10, opset_import: ["": 20]> g (float[1, 2] x) => (y) { y = Add(x, x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "add.onnx")
    model, kernel = wf.Model(tmp_path / "add.onnx"), wf.compile(doubling)
    x = torch.ones(1, 2, requires_grad=True)
    for call in (kernel, lambda x: model.run({"x": x})[0], wf.ops.cumsum):
        with pytest.raises(wf.InputError, match="has no gradient"):
            call(x)
        with forward_ad.dual_level(), pytest.raises(wf.InputError, match="has no gradient"):
            call(forward_ad.make_dual(x.detach(), torch.ones(1, 2)))
        with torch.no_grad():
            assert call(x)[0, 1] == 2
    with pytest.raises(wf.InputError, match="has no gradient"):
        kernel(torch.ones(1, 2), x * 2)


@pytest.mark.parametrize("softmax", [wt.softmax, wf.ops.softmax, torch.ops.warpfold.softmax])
def test_softmax_carries_a_tangent(softmax):
    x, dx = torch.zeros(2), torch.tensor([1.0, 0.0])
    assert torch.func.jvp(softmax, (x,), (dx,))[1].tolist() == [0.25, -0.25]
    assert torch.func.grad(lambda x: softmax(x)[0])(x).tolist() == [0.25, -0.25]
    with forward_ad.dual_level():
        y = softmax(forward_ad.make_dual(x, dx))
        assert forward_ad.unpack_dual(y).tangent.tolist() == [0.25, -0.25]


@pytest.mark.filterwarnings("ignore:.*batching rule")
@pytest.mark.parametrize("jacobian", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("name", CASES | VECTOR_CASES)
def test_torch_func_gives_the_jacobian(name, jacobian):
    torch.manual_seed(0)
    ours, theirs, make = (CASES | VECTOR_CASES)[name]
    arguments = make()
    floats = tuple(i for i, x in enumerate(arguments) if getattr(x, "requires_grad", False))

    def of(function):
        def first(*arguments):
            result = function(*arguments)
            return result[0] if isinstance(result, tuple) else result

        return jacobian(first, floats)(*arguments)

    torch.testing.assert_close(of(ours), of(theirs))


@pytest.mark.filterwarnings("ignore:.*batching rule")
@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
def test_a_second_derivative_is_an_error(outer, inner):
    with pytest.raises(RuntimeError, match="no second derivatives"):
        outer(inner(wt.softmax))(torch.tensor([0.0, 1.0]))


@pytest.mark.filterwarnings("ignore:.*[Mm]ismatch")
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_norm_takes_f32_weights_under_autocast(name):
    ours, theirs, make = CASES[name]
    *tensors, eps = make()
    x, *weights = (t.detach().float().requires_grad_() for t in tensors)
    results = []
    for norm in (ours, theirs):
        with torch.autocast("cpu", torch.bfloat16):
            y = norm(x.bfloat16(), *weights, eps)
        results.append((y, *torch.autograd.grad(y.float().sum(), weights)))
    torch.testing.assert_close(*results, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("cross_entropy", [wt.cross_entropy, wf.ops.cross_entropy])
def test_cross_entropy_ignores_minus_100_and_autocasts_to_f32(cross_entropy):
    logits, labels = torch.randn(3, 5).bfloat16().requires_grad_(), torch.tensor([1, -100, 4])
    with torch.autocast("cpu", torch.bfloat16):
        ours = cross_entropy(logits, labels)
        theirs = functional.cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), logits) for y in (ours, theirs)))
