"""What a check reports of each kernel on a GPU."""

import re

import pytest

import warpfold as wf

NAMES = [target.name for target in wf.representative_targets()]
NVIDIA = next((name for name in NAMES if ":sm_" in name), None)
needs_rocm = pytest.mark.skipif("rocm:gfx942" not in NAMES, reason="the build has no rocm")


def two_kernels(blocks, threads, shared=0):
    """y = x + 1, and then z is the start of y, read through `shared` floats if there are any."""
    x = wf.placeholder("x", [blocks * threads])
    y = wf.compute("y", x.shape, lambda i: x[i] + 1)
    z = wf.compute("z", [threads], lambda i: y[i])
    s = wf.Schedule([y, z])
    for stage in (s[y], s[z]):
        block, thread = stage.split(stage.axis(0), threads)
        stage.bind(block, wf.block_x).bind(thread, wf.thread_x)
    if shared:
        copy = s[s.cache_read(y, wf.shared, [z])].compute_at(s[z], block)
        copy.bind(copy.axis(0), wf.thread_x).pad_storage(0, shared - threads)
    return wf.Operator(s, [x, y, z])


@needs_rocm
def test_each_kernel_has_its_traffic_and_its_share_of_the_chip():
    report = wf.check(two_kernels(160, 64), "rocm:gfx942", emulate=True)
    wide, narrow = report.launches
    assert (wide.blocks, wide.threads, narrow.blocks) == (160, 64, 1)
    assert (wide.read_bytes, wide.written_bytes) == (160 * 64 * 4, 160 * 64 * 4)
    assert (narrow.read_bytes, narrow.written_bytes) == (256, 256)
    assert (wide.leaves_chip_idle, narrow.leaves_chip_idle) == (False, True)
    assert repr(report).count("303 of 304 multiprocessors are idle") == 1
    assert wf.check(wf.operator("softmax", [[2, 8]]), "cpu").launches == []


@needs_rocm
def test_shared_memory_limits_occupancy():
    report = wf.check(two_kernels(1, 64, shared=4096), "rocm:gfx942", emulate=True)
    # Four blocks of one wave fit 64 KiB, of the 32 waves that a compute unit can hold.
    assert [launch.occupancy for launch in report.launches] == [1, 4 / 32]


@needs_rocm
@pytest.mark.parametrize(("target", "waves"), [("rocm:gfx942", 8), ("rocm:gfx1100", 16)])
def test_registers_limit_occupancy_as_llvm_says(target, waves):
    x = wf.placeholder("x", [256, 120])
    k = wf.reduce_axis("k", 120)
    total = wf.compute("total", [256], lambda i: wf.reduce_sum(x[i, k], k))
    y = wf.compute("y", x.shape, lambda i, j: x[i, j] / total[i])
    s = wf.Schedule([y])
    s[y].bind(s[y].axis(0), wf.thread_x).unroll(s[y].axis(1))
    row = s[s.cache_read(x, wf.local)].compute_at(s[y], s[y].axis(0))
    row.unroll(row.axis(1))
    s[total].compute_at(s[y], s[y].axis(0)).unroll(k)
    op = wf.Operator(s, [x, y])
    theirs = int(re.search(rb"; Occupancy: (\d+)", wf.emit(op, target, wf.Format.assembly))[1])
    [launch] = wf.check(op, target, emulate=True, compare=False).launches
    assert theirs < waves
    assert launch.occupancy == theirs / waves


@pytest.mark.skipif(NVIDIA is None, reason="the build has no NVIDIA back end")
@pytest.mark.parametrize(("chip", "expected"), [("sm_80", 32 / 64), ("sm_86", 16 / 48)])
def test_the_number_of_blocks_limits_occupancy(chip, expected):
    report = wf.check(two_kernels(1, 32), f"{NVIDIA.partition(':')[0]}:{chip}", emulate=True)
    if report.ran_on == "nothing":
        pytest.skip(report.not_checked)
    assert report.launches[0].occupancy == pytest.approx(expected)
