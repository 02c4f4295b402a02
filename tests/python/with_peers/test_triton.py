"""Triton's kernels under the checker: right results, no false report, and faults by line."""

import inspect
import math
import re
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
import triton_kernels as kernels

import warpfold as wf
from warpfold.triton import check

ROOT = Path(__file__).parents[3]
TARGETS = [
    "cuda:sm_80",
    "cuda:sm_90",
    *(f"rocm:gfx{chip}" for chip in ["90a", 942, 950, 1100, 1201]),
]
on_every_chip = pytest.mark.parametrize("target", TARGETS)
on_each_vendor = pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942"])
pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def run(kernel, target, grid, *args, **meta):
    report = check(kernel, target)[grid](*args, **meta)
    assert report.ok, report
    assert (report.target, report.ran_on) == (target, "emulator")


def assert_blames(report, kind, kernel, code):
    lines, first = inspect.getsourcelines(kernel.fn)
    (number,) = [first + i for i, line in enumerate(lines) if code in line]
    place = rf"{Path(inspect.getfile(kernel.fn)).name}:{number}\b"
    assert any(f.kind == kind and re.search(place, f.message) for f in report.faults), report


@on_every_chip
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_softmax_of_a_strided_view(target, dtype):
    x = random(3, 1008).to(dtype)[:, :1000]
    y = torch.empty(3, 1000, dtype=dtype)
    run(kernels.softmax, target, (3,), y, x, x.stride(0), 1000, BLOCK=1024)
    torch.testing.assert_close(y, x.softmax(-1), atol=0, rtol=max(2e-6, torch.finfo(dtype).eps))


@on_every_chip
def test_softmax_with_pipelined_loads(target):
    x, y = random(9, 1008), torch.empty(9, 1008)
    run(kernels.persistent_softmax, target, (2,), y, x, 9, 1008, BLOCK=1024, num_warps=8)
    torch.testing.assert_close(y, x.softmax(-1), atol=0, rtol=2e-6)


@on_every_chip
def test_layer_norm_of_halves(target):
    x, scale, bias = random(3, 704).half(), random(704).half(), random(1, 704).half()[0]
    y = torch.empty_like(x)
    run(kernels.layer_norm, target, (3,), y, x, scale, bias, 704, 1e-5, BLOCK=512)
    expected = torch.layer_norm(x.float(), [704], scale.float(), bias.float())
    torch.testing.assert_close(y, expected.half())


@on_every_chip
def test_layer_norm_backward_needs_its_lock(target):
    x, scale, dy = (
        random(6, 200).requires_grad_(),
        random(200).requires_grad_(),
        random(1, 6, 200)[0],
    )
    torch.layer_norm(x, [200], scale, eps=0).backward(dy)
    dx, sums, locks = torch.empty(6, 200), torch.zeros(2, 200), torch.zeros(2, dtype=torch.int32)
    kernel = kernels.layer_norm_backward
    run(kernel, target, (6,), dx, sums, locks, dy, x, scale, 200, BLOCK=256)
    torch.testing.assert_close((dx, sums.sum(0)), (x.grad, scale.grad))

    report = check(kernel, target)[(6,)](dx, sums, None, dy, x, scale, 200, BLOCK=256)
    assert_blames(report, "race", kernel, "tl.store(sums")
    assert "dscale[" in report.faults[0].message


@on_every_chip
def test_cumsum(target):
    x = (random(2, 1000) * 100).int()
    y = torch.empty_like(x)
    run(kernels.cumsum, target, (2,), y, x, 1000, BLOCK=1024)
    assert torch.equal(y, x.cumsum(1).int())


@on_every_chip
def test_histogram(target):
    x, counts = (np.arange(1536, dtype=np.int32) ** 2) % 61, np.zeros(64, np.int32)
    run(kernels.histogram, target, (3,), counts, x, 64, 512)
    assert np.array_equal(counts, np.bincount(x, minlength=64))


@on_every_chip
def test_atomics_on_floats(target):
    x, ids = (random(700) * 8).round() - 12, torch.arange(700) ** 2 % 37
    sums, peaks = torch.zeros(37), torch.full([37], -math.inf)
    expected = sums.index_add(0, ids, x), peaks.scatter_reduce(0, ids, x, "amax")
    run(kernels.scatter, target, (3,), sums, peaks, ids, x, 700, BLOCK=256)
    torch.testing.assert_close((sums, peaks), expected, atol=0, rtol=0)


@on_every_chip
def test_transpose_on_a_grid_that_is_computed(target):
    def grid(meta):
        return triton.cdiv(meta["rows"], meta["TILE"]), triton.cdiv(meta["columns"], meta["TILE"])

    x, y = random(48, 80), torch.empty(80, 48)
    run(kernels.transpose, target, grid, y, x, 48, 80, TILE=32)
    assert torch.equal(y, x.T)


@on_every_chip
def test_argmax(target):
    x, y = random(4, 1000), torch.empty(4, dtype=torch.int64)
    run(kernels.argmax, target, (4,), y, x, 1000, BLOCK=1024)
    assert torch.equal(y, x.argmax(1))


@on_every_chip
def test_sort(target):
    x = random(2, 512)
    expected = x.sort().values
    run(kernels.sort, target, (2,), x, BLOCK=512)
    assert torch.equal(x, expected)


def philox(seed, counters):
    """The first word of Philox 4x32 with ten rounds, as its authors define it."""
    words = [counters.astype(np.uint64), *np.zeros((3, len(counters)), np.uint64)]
    low, keys = 0xFFFFFFFF, (seed, 0)
    for _ in range(10):
        a, b = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        words = [b >> 32 ^ words[1] ^ keys[0], b & low, a >> 32 ^ words[3] ^ keys[1], a & low]
        keys = (keys[0] + 0x9E3779B9) & low, (keys[1] + 0xBB67AE85) & low
    return words[0].astype(np.uint32)


@on_every_chip
def test_dropout_draws_philoxs_numbers(target):
    x, y = random(1000).numpy(), np.empty(1000, np.float32)
    run(kernels.dropout, target, (4,), y, x, 1000, 0.25, 1234, BLOCK=256)
    bits = philox(1234, np.arange(1000)).view(np.int32)
    keep = np.where(bits < 0, ~bits, bits) / 2**31 > 0.25
    np.testing.assert_allclose(y, np.where(keep, x / 0.75, 0), rtol=1e-6)


@on_every_chip
def test_the_math_library(target):
    x, y = random(300) * 3, torch.empty(300)
    run(kernels.activation, target, (2,), y, x, 300, BLOCK=256)
    torch.testing.assert_close(y, x.erf() + x.tanh() + x.sigmoid() + x.sin() + (x * x).log1p())


@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942", "rocm:gfx1100"])
def test_a_removed_barrier_is_traced_to_the_line_of_python(target, monkeypatch):
    def without_barriers(code, *rest):
        if target.startswith("cuda"):
            return original(re.sub(rb"\bbar(rier)?\.(cta\.)?sync[^;]*;", b"", code), *rest)
        barrier = {"rocm:gfx942": b"\0\0\x8a\xbf", "rocm:gfx1100": b"\0\0\xbd\xbf"}[target]
        return original(code.replace(barrier, b"\0\0\x80\xbf"), *rest)  # s_barrier to s_nop

    original = wf._core._check_kernel
    monkeypatch.setattr(wf._core, "_check_kernel", without_barriers)
    x = random(3, 1008)
    report = check(kernels.softmax, target)[(3,)](torch.empty(3, 1000), x, 1008, 1000, BLOCK=1024)
    assert "race" in [fault.kind for fault in report.faults]
    assert_blames(report, "uninitialized", kernels.softmax, "tl.max(values)")


@triton.jit
def add(y, x, amount, n, BLOCK: tl.constexpr, GUARD: tl.constexpr = True):
    tl.static_assert(BLOCK > 8)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, (at < n) | (not GUARD))
    tl.store(y + at, values + amount, at < n)


def over(n):
    return lambda meta: [triton.cdiv(n, meta["BLOCK"])]


@on_each_vendor
def test_a_missing_mask_is_traced_to_its_line_and_parameter(target):
    x = torch.zeros(100)
    report = check(add, target)[over(100)](torch.empty(100), x, 2, 100, 128, GUARD=False)
    assert_blames(report, "out_of_range", add, "tl.load")
    assert "x[1" in report.faults[0].message


@on_each_vendor
@pytest.mark.parametrize(
    ("dtype", "amount"), [(torch.int64, 1), (torch.int64, 2**40), (torch.int8, True)]
)
def test_scalars_are_typed_and_specialised_as_triton_does(target, dtype, amount):
    x = torch.arange(17, dtype=dtype)[1:]  # Not aligned to 16 bytes.
    expected = x + amount
    run(add, target, (1,), x, x, amount, n=16, BLOCK=256, num_warps=1)
    assert torch.equal(x, expected)


@triton.jit
def take_ticket(y, counter, BLOCK: tl.constexpr):
    ticket = tl.load(counter)
    tl.store(counter, ticket + 1)
    tl.store(y + tl.arange(0, BLOCK), ticket)


@on_every_chip
def test_warps_may_load_what_another_stores_only_if_they_drop_it(target):
    y, counter = np.zeros(256, np.int32), np.full(1, 7, np.int32)
    run(take_ticket, target, (1,), y, counter, 16)
    assert (y[:16].tolist(), counter[0]) == ([7] * 16, 8)
    report = check(take_ticket, target)[(1,)](y, counter, 256)
    assert_blames(report, "race", take_ticket, "tl.load(counter)")


@triton.jit
def combine(y, terms, weight: tl.float64, shift: tl.float16, unused=None):
    tl.store(y, tl.load(terms[0] + terms[1][0] * terms[1][1]) * weight + shift)


@on_each_vendor
def test_tuples_annotations_and_defaults(target):
    y = np.zeros(1)
    run(combine, target, (1,), y, (np.arange(8.0), (1, np.int64(5))), 0.1, 0.5)
    assert y[0] == pytest.approx(1, rel=1e-15)


def tuned(*configs):
    guarded = triton.heuristics({"GUARD": lambda args: args["BLOCK"] != 64})(add)
    return triton.autotune([triton.Config({"BLOCK": n}, 1) for n in configs], ["n"])(guarded)


def test_each_configuration_of_a_tuner_runs_on_the_same_values():
    x = torch.zeros(100)
    run(tuned(32, 128, 8), "cuda:sm_90", over(100), x, x, 2, 100)
    assert torch.equal(x, torch.full([100], 2.0))
    report = check(tuned(32, 64, 128), "cuda:sm_90")[over(100)](x, x, 2, 100)
    assert_blames(report, "out_of_range", add, "tl.load")
    assert "BLOCK=64" in report.faults[0].message
    with pytest.raises(wf.InputError, match="refuses every configuration"):
        check(tuned(4, 8), "cuda:sm_90")[over(100)](x, x, 2, 100)


@triton.jit
def vendor(y):
    tl.store(y, 1 if tl.target_info.is_hip() else 2)


def test_a_kernel_sees_the_target_but_other_threads_do_not(monkeypatch):
    def look(*_args, **_meta):
        thread = threading.Thread(target=lambda: seen.append(tl.target_info.current_target()))
        thread.start()
        thread.join()

    usual = SimpleNamespace(get_current_target=lambda: "the usual target")
    monkeypatch.setattr(triton.runtime.driver, "_active", usual)
    seen, y = [], np.zeros(1, np.int32)
    vendor.add_pre_run_hook(look)
    for target, expected in [("rocm:gfx942", 1), ("cuda:sm_80", 2)]:
        run(vendor, target, (1,), y)
        assert y[0] == expected
    assert triton.runtime.driver.active is usual
    assert seen == ["the usual target"] * 2


def test_an_empty_grid_launches_nothing():
    assert check(add, wf.Target("rocm:gfx942"))[over(0)](torch.empty(0), torch.empty(0), 2, 0, 32)


def test_mistakes_are_named():
    x = torch.zeros(4)
    with pytest.raises(wf.InputError, match="Name a chip"):
        check(add, "cpu")
    with pytest.raises(wf.InputError, match="with 32 lanes"):
        check(add, "rocm:gfx1100,warp=64")
    with pytest.raises(TypeError, match=r"@triton\.jit"):
        check(add.fn, "cuda:sm_90")
    with pytest.raises(TypeError, match="needs its grid"):
        check(add, "cuda:sm_90")(x, x, 2, 4, 32)
    with pytest.raises(KeyError, match="num_wraps"):
        check(add, "cuda:sm_90")[(1,)](x, x, 2, 4, 32, num_wraps=2)


def test_triton_is_imported_only_when_it_is_used():
    code = "import sys, warpfold; assert 'triton' not in sys.modules; warpfold.triton.check"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("page", ["README.md", "docs/checker.md"])
def test_the_manuals_kernels(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (code,) = [block for block in blocks if "@triton.jit" in block]
    # Triton reads a kernel's source from its file.
    (tmp_path / "example.py").write_text(code)
    subprocess.run([sys.executable, tmp_path / "example.py"], check=True)
