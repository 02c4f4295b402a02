"""A user's definition as a PyTorch operator."""

import pytest
import torch
from torch.testing import assert_close

import warpfold as wf
import warpfold.torch as wt


@wt.custom_op
def soft_peak(x, weights, sharpness: float = 2.0):
    k = wf.reduce_axis("k", x.shape[1])

    def row(i):
        return wf.log(wf.reduce_sum(wf.exp(x[i, k] * sharpness) * weights[k], k)) / sharpness

    return wf.compute("peak", x.shape[:1], row)


def eager_peak(x, weights, sharpness=2.0):
    return ((x * sharpness).exp() @ weights).log() / sharpness


@wt.custom_op
def steps(x, picks) -> tuple[wf.Tensor, wf.Tensor, wf.Tensor]:
    differences = wf.compute("differences", [x.shape[0] - 1], lambda i: x[i + 1] ** 2 - x[i])
    return differences, wf.compute("picked", picks.shape, lambda i: x[picks[i]]), picks


def eager_steps(x, picks):
    return x[1:] ** 2 - x[:-1], x[picks], picks.clone()


def positive(*shape):
    return (torch.rand(shape, dtype=torch.float64) + 0.5).requires_grad_()


CASES = {
    "peak": (soft_peak, eager_peak, lambda n: (positive(n, 5), positive(5))),
    "setting": (soft_peak, eager_peak, lambda n: (positive(5, n).t(), positive(5).detach(), 0.5)),
    "several": (steps, eager_steps, lambda n: (positive(n), torch.tensor([2, 0, 2]))),
}


@pytest.mark.parametrize("name", CASES)
def test_has_both_derivatives_and_passes_opcheck(name):
    op, eager, make = CASES[name]
    for arguments in (make(3), make(4)):
        assert_close(op(*arguments), eager(*arguments))
    assert torch.autograd.gradcheck(op, arguments, check_forward_ad=True)
    torch.library.opcheck(op, arguments)


@pytest.mark.parametrize("backend", ["aot_eager", "warpfold"])
@pytest.mark.parametrize("name", ["peak", "several"])
def test_works_in_a_whole_graph(name, backend):
    op, eager, make = CASES[name]

    def loss(function, x, *rest):
        results = function(x * 2, *rest)
        return sum(y.sin().sum() for y in (results if name == "several" else [results]))

    torch.compiler.reset()
    wt._report.graphs.clear()
    compiled = torch.compile(loss, backend=backend, fullgraph=True, dynamic=True)
    for rows in (4, 7):
        arguments = make(rows)
        values = compiled(op, *arguments), loss(eager, *arguments)
        assert_close(*((y, torch.autograd.grad(y, arguments[0])) for y in values))
    if backend == "warpfold":
        assert wt.report().left_to_pytorch == []
        assert len(wt.report()) == (2 if name == "peak" else 4)


def test_a_second_derivative_is_an_error():
    x = positive(2, 5)
    [slope] = torch.autograd.grad(soft_peak(x, positive(5)).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        slope.sum().backward()


def test_may_be_defined_again_and_may_need_constant_sizes():
    def total_times(factor):
        def total(x):
            count = x.shape[0].constant
            return wf.compute("y", [], lambda: sum(x[i] for i in range(count)) * factor)

        return total

    for factor in (2, 3):
        op = wt.custom_op(total_times(factor))
        assert [op(torch.ones(n)).item() for n in (2, 4)] == [2 * factor, 4 * factor]


def test_says_what_is_wrong_with_a_definition():
    with pytest.raises(TypeError, match="annotated as bool, int, float or str"):
        wt.custom_op(lambda x, scale=2: x, "tests::unannotated")
    with pytest.raises(wf.InputError, match="cannot name an operator"):
        wt.custom_op(lambda x: x)
    with pytest.raises(wf.InputError, match="return annotation"):
        wt.custom_op(lambda x: (x, x), "tests::pair")(torch.ones(1))
