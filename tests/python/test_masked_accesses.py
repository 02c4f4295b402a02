"""A vector access whose lanes are all masked off costs the same wherever it points."""

import mmap
import time

import numpy as np
import pytest

import warpfold as wf


def amid_pages(shape, present):
    """Ones, with 4 MiB on each side that has been written or has never been touched."""
    size, margin = int(np.prod(shape)), 1 << 20
    memory = mmap.mmap(-1, 4 * (size + 2 * margin))
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    whole = np.frombuffer(memory, np.float32)
    if present:
        whole[:] = 0
    array = whole[margin : margin + size].reshape(shape)
    array[...] = 1
    return array


def cpu_seconds(kernel, arguments):
    start = time.thread_time()
    kernel(*arguments, threads=1)
    return time.thread_time() - start


@pytest.mark.parametrize("target", ["cpu", "cpu:x86-64-v3"])
def test_appending_to_a_cache_is_as_fast_beside_absent_pages(target):
    if target != "cpu" and not wf.Target("cpu").name.endswith(("v3", "v4")):
        pytest.skip("this processor cannot run it")
    past, new = wf.Var("past"), wf.Var("new")
    cache, x = wf.placeholder("cache", [12, past, 64]), wf.placeholder("x", [12, new, 64])

    def rotated(h, j, d):
        turned = wf.select(d < 32, -x[h, j - past, d + 32], x[h, j - past, d - 32])
        return wf.select(j < past, cache[h, j, d], turned)

    a, b = wf.placeholder("a", [past]), wf.placeholder("b", [new])
    joined = wf.compute("y", [past + new], lambda j: wf.select(j < past, a[j], b[j - past]))
    for parameters, shapes in (
        (
            [cache, x, wf.compute("y", [12, past + new, 64], rotated)],
            [(12, 512, 64), (12, 1, 64), (12, 513, 64)],
        ),
        ([a, b, joined], [(400_000,), (77,), (400_077,)]),
    ):
        kernel = wf.compile(parameters, target)
        calls = [[amid_pages(shape, present) for shape in shapes] for present in (True, False)]
        rounds = [[cpu_seconds(kernel, arguments) for arguments in calls] for _ in range(30)]
        beside_present, beside_absent = np.min(rounds, axis=0)
        assert beside_absent < 1.8 * beside_present
        assert np.all(abs(calls[1][2]) == 1)
