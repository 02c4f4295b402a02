"""PyTorch's tensors and operators, and sharing a process with its LLVMs."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional

import warpfold as wf
import warpfold.torch as wt

DOCS = Path(__file__).parents[3] / "docs"


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def tropical(times, best):
    return lambda a, b, _: tuple(best(times(a[..., None], b[..., None, :, :]), -2))


LABELS = torch.tensor([0, 4, -100])
CASES = {
    "softmax": (wt.softmax, torch.softmax, lambda: (random(3, 5), 0)),
    "log_softmax": (wt.log_softmax, torch.log_softmax, lambda: (random(3, 5), -1)),
    "layer_norm": (
        wt.layer_norm,
        lambda x, s, b, eps: functional.layer_norm(x, s.shape, s, b, eps),
        lambda: (random(2, 3, 4), random(3, 4), random(3, 4), 1e-3),
    ),
    "rms_norm": (
        wt.rms_norm,
        lambda x, s, eps: functional.rms_norm(x, s.shape, s, eps),
        lambda: (random(3, 5), random(5), 1e-3),
    ),
    "cross_entropy": (
        wt.cross_entropy,
        lambda x, y, *_: functional.cross_entropy(x, y, reduction="none"),
        lambda: (random(3, 5), LABELS, -1, -100),
    ),
    "max_plus": (
        wt.tropical_matmul,
        tropical(torch.add, torch.max),
        lambda: (random(2, 3, 4), random(4, 5), "max_plus"),
    ),
    "min_plus": (
        wt.tropical_matmul,
        tropical(torch.add, torch.min),
        lambda: (random(3, 4), random(4, 5), "min_plus"),
    ),
    "max_mul": (
        wt.tropical_matmul,
        tropical(torch.mul, torch.max),
        lambda: (
            *(x.abs().detach().requires_grad_() for x in (random(3, 4), random(4, 5))),
            "max_mul",
        ),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_operator(name):
    torch.manual_seed(0)
    ours, theirs, make = CASES[name]
    arguments = make()
    torch.testing.assert_close(ours(*arguments), theirs(*arguments))
    torch.library.opcheck(ours, arguments)
    assert torch.autograd.gradcheck(ours, arguments)

    def loss(function):
        result = function(*arguments)
        return (result[0] if isinstance(result, tuple) else result).sin().sum()

    torch.compiler.reset()
    compiled = torch.compile(lambda: loss(ours), fullgraph=True)
    gradients = [torch.autograd.grad(each, arguments[0]) for each in (compiled(), loss(theirs))]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_results_are_tensors(dtype):
    x = torch.randn(5, 8).to(dtype).T[1:]
    torch.testing.assert_close(wf.ops.softmax(x), x.softmax(-1))


def test_memory_is_shared_and_outlives_either_side():
    source = torch.arange(6.0)
    storage = StorageWeakRef(source.untyped_storage())
    back = torch.from_dlpack(wf.Array(source[1::2]))
    assert back.data_ptr() == source.data_ptr() + 4
    del source
    gc.collect()
    assert back.tolist() == [1, 3, 5]
    assert not storage.expired()
    del back
    assert storage.expired()


def test_refuses_lazy_views():
    z = torch.randn(4, dtype=torch.complex64)
    torch.testing.assert_close(wf.ops.sum(z), z.sum())
    for view in (z.conj(), z.conj().imag):
        with pytest.raises(wf.InputError, match="resolve_"):
            wf.ops.sum(view)


@pytest.mark.parametrize(
    "order", ["warpfold, torch, triton", "torch, triton, onnxruntime, warpfold"]
)
def test_shares_a_process(order):
    script = f"""
import {order}
from bench import cases
from bench.machine_code import triton_kernels
assert triton_kernels.launch_softmax(cases.softmax(8, 1024)).compile("f32", "gfx942").asm["hsaco"]
op = warpfold.operator("softmax", [[8, 1024]], target="rocm:gfx942")
assert warpfold.emit(op, "rocm:gfx942", warpfold.Format.binary).startswith(b"\\x7fELF")
assert warpfold.ops.sum(torch.ones(64, 1000))[0] == 1000
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=DOCS.parent / "tools")


def test_pytorchs_types_are_types():
    assert wf.placeholder("x", [1], torch.bfloat16).dtype == wf.bf16
    assert wf.DType(torch.float8_e4m3fn) == wf.f8e4m3


def test_every_public_name_has_a_docstring():
    assert [name for name in wt.__all__ if not getattr(wt, name).__doc__] == []
    assert "along an axis" in wt.softmax.__doc__


def test_the_dask_example_runs():
    example = DOCS / "examples/batch_inference.py"
    done = subprocess.run([sys.executable, example], check=True, capture_output=True, text=True)
    assert "on 2 workers: all match" in done.stdout
