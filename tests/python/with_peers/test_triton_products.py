"""Triton's products and attention under the checker, which confirm its matrix instructions."""

import re

import pytest
import torch
import triton
import triton_kernels as kernels
from test_triton import TARGETS, random, run
from triton.tools.tensor_descriptor import TensorDescriptor

import warpfold as wf
from warpfold.triton import check

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
on_every_chip = pytest.mark.parametrize("target", TARGETS)


def whole_numbers(rows, columns, dtype):
    """Small enough that every type holds them, and their sums, exactly."""
    return (random(rows, columns) * 2).round().clamp(-4, 4).to(dtype)


def multiply(target, a, b, dtype, side=64, depth=32, **options):
    (m, k), n = a.shape, b.shape[1]
    c = torch.empty(m, n, dtype=dtype)
    launch = check(kernels.product, target)[triton.cdiv(m, side), triton.cdiv(n, side)]
    return c, launch(c, a, b, m, n, k, *a.stride(), *b.stride(), side, depth, **options)


def assert_exact(target, a, b, dtype, **options):
    c, report = multiply(target, a, b, dtype, **options)
    assert report.ok, report
    assert torch.equal(c.double(), a.double() @ b.double())


@on_every_chip
@pytest.mark.parametrize(
    ("factors", "sums"),
    [(torch.half, torch.float), (torch.int8, torch.int32), (torch.float, torch.float)],
)
def test_a_ragged_product(target, factors, sums):
    assert_exact(target, whole_numbers(80, 176, factors), whole_numbers(176, 48, factors), sums)


@on_every_chip
def test_transposed_factors_in_larger_tiles(target):
    a, b = whole_numbers(192, 128, torch.bfloat16).T, whole_numbers(112, 192, torch.bfloat16).T
    assert_exact(target, a, b, torch.float, side=128, depth=64, num_warps=8, num_stages=2)


@pytest.mark.parametrize(
    ("target", "factors", "sums"),
    [
        ("cuda:sm_80", torch.half, torch.half),
        ("cuda:sm_90", torch.half, torch.half),
        ("cuda:sm_80", torch.double, torch.double),
        ("rocm:gfx942", torch.double, torch.double),
    ],
)
def test_other_types_of_sum(target, factors, sums):
    assert_exact(target, whole_numbers(64, 64, factors), whole_numbers(64, 48, factors), sums)


@pytest.mark.parametrize("target", ["cuda:sm_80", "rocm:gfx90a", "rocm:gfx942", "rocm:gfx950"])
def test_the_smallest_tile(target):
    a, b = whole_numbers(16, 64, torch.half), whole_numbers(64, 32, torch.half)
    assert_exact(target, a, b, torch.float, side=16, num_warps=1)


@on_every_chip
def test_causal_attention(target):
    q, k, v = random(3, 128, 64).half()
    y = torch.empty(128, 64)
    run(kernels.causal_attention, target, (2,), y, q, k, v, 0.125, 64, 64)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), is_causal=True
    )
    torch.testing.assert_close(y, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("target", "least", "most"),
    [("cuda:sm_80", 5e-6, 2e-5), ("cuda:sm_90", 2e-6, 1e-5), ("rocm:gfx942", -1e-7, 1e-7)],
)
def test_only_nvidias_long_sums_come_out_low(target, least, most):
    a, b = random(64, 1024).abs().half(), random(1024, 48).abs().half()
    c, report = multiply(target, a, b, torch.float)
    assert report.ok, report
    assert least < (1 - c / (a.double() @ b.double())).mean() < most


@pytest.mark.parametrize(
    ("pattern", "replacement", "kinds", "words"),
    [
        (rb"fence\.proxy\.async[^;]*;", b"", ["missing_wait"], "no fence.proxy.async"),
        (rb"wgmma\.fence[^;]*;", b"", ["missing_wait"], "before any wgmma.fence"),
        (rb"wgmma\.commit_group[^;]*;", b"", ["missing_wait", "race"], "wgmma"),
        (rb"(wgmma\.wait_group\S+) 1;", rb"\1 2;", ["missing_wait", "race"], "wgmma"),
        (rb"cp\.async\.wait_group\s+2;", b"cp.async.wait_group 3;", ["race"], "cp.async"),
    ],
)
def test_a_broken_pipeline_is_reported(monkeypatch, pattern, replacement, kinds, words):
    def broken(code, *rest):
        code, count = re.subn(pattern, replacement, re.sub(rb"\.loc\s[^\n]*", b"", code))
        assert count > 0
        return original(code, *rest)

    original = wf._core._check_kernel
    monkeypatch.setattr(wf._core, "_check_kernel", broken)
    a, b = whole_numbers(64, 256, torch.half), whole_numbers(256, 64, torch.half)
    _, report = multiply("cuda:sm_90", a, b, torch.float)
    assert any(f.kind in kinds and words in f.message for f in report.faults), report


@pytest.mark.parametrize(
    ("target", "depth"),
    [*(("cuda:sm_90", depth) for depth in (16, 32, 64)), ("cuda:sm_80", 32), ("rocm:gfx942", 32)],
)
def test_a_ragged_product_of_descriptors(target, depth):
    a, b = whole_numbers(80, 296, torch.half), whole_numbers(296, 72, torch.half)
    c = torch.empty(80, 72)
    tiles = zip((c, a, b), ([64, 64], [64, depth], [depth, 64]), strict=True)
    descriptors = [TensorDescriptor.from_tensor(*each) for each in tiles]
    run(kernels.product_of_descriptors, target, (2, 2), *descriptors, 296, 64, depth)
    assert torch.equal(c, a.float() @ b.float())
