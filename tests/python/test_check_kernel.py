"""check_kernel's arguments, on a small kernel in PTX."""

import ctypes
import sys
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import warpfold as wf

# Thread i does y[i * step] = x[i] + amount, for 32-bit integers.
ADD = """
.version 8.0
.target sm_80
.address_size 64
.visible .entry add(.param .u64 y, .param .u64 x, .param .s32 step, .param .s32 amount)
{
  .reg .b32 %r<6>;
  .reg .b64 %rd<5>;
  ld.param.u64 %rd0, [y];
  ld.param.u64 %rd1, [x];
  ld.param.s32 %r0, [step];
  ld.param.s32 %r1, [amount];
  mov.u32 %r2, %tid.x;
  mad.wide.s32 %rd2, %r2, 4, %rd1;
  ld.global.u32 %r3, [%rd2];
  add.s32 %r4, %r3, %r1;
  mul.lo.s32 %r5, %r2, %r0;
  mad.wide.s32 %rd3, %r5, 4, %rd0;
  st.global.u32 [%rd3], %r4;
  ret;
}
"""
ONE, TEN = np.int32(1), np.int32(10)


def add(y, x, step=ONE, amount=TEN, threads=4):
    return wf.check_kernel(ADD, None, [1], [threads], [y, x, step, amount])


def kinds(report):
    return [fault.kind for fault in report.faults]


def counting(n=4):
    return np.arange(n, dtype=np.int32)


def test_arrays_are_updated_in_place():
    y = np.zeros(4, np.int32)
    report = wf.check_kernel(ADD.encode(), None, 1, (4, 1), (y, counting(), ONE, TEN), name="add")
    assert (report.ok, report.ran_on, report.target) == (True, "emulator", "cuda:sm_80")
    assert report.counters.global_written_bytes == 16
    assert y.tolist() == [10, 11, 12, 13]


def test_a_view_has_only_its_own_elements():
    y = np.zeros(8, np.int32)
    assert add(y[::-2], counting(), np.int32(-2))
    assert y.tolist() == [0, 13, 0, 12, 0, 11, 0, 10]
    assert kinds(add(y[::2], counting(), amount=ONE)) == ["out_of_range"]


def test_arguments_that_overlap_are_the_same_memory():
    x = counting(65)
    assert add(x, x, threads=64)
    assert x[:64].tolist() == list(range(10, 74))
    assert kinds(add(x[1:], x, threads=64)) == ["race"]


def test_a_read_only_array_and_a_null_pointer_are_not_written():
    y = counting()
    y.flags.writeable = False
    assert kinds(add(y, counting())) == ["store_to_input"]
    assert y.tolist() == [0, 1, 2, 3]
    assert kinds(add(None, counting())) == ["out_of_range"]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, "i4,i4", "i4,i4,f8"])
def test_elements_may_have_types_that_dlpack_lacks(dtype):
    y = np.zeros(4, np.int32)
    assert add(y.view(dtype), counting())
    assert y.tolist() == [10, 11, 12, 13]


@pytest.mark.parametrize("amount", [b"\7\0\0\0", ctypes.c_int(7), np.array((7, 0), "i2,i2")[()]])
def test_a_value_may_be_any_bytes(amount):
    y = np.zeros(4, np.int32)
    assert add(y, counting(), amount=amount)
    assert y.tolist() == [7, 8, 9, 10]


def test_mistakes_are_named():
    x = counting()
    with pytest.raises(TypeError, match=r"argument 3 is a Python int.*numpy\.int32\(10\)"):
        add(x, x, amount=10)
    with pytest.raises(TypeError, match=r"numpy\.float32\(0\.5\)"):
        add(x, x, amount=0.5)
    with pytest.raises(TypeError, match="argument 1 is a list"):
        add(x, [1, 2, 3, 4])
    with pytest.raises(wf.InputError, match="4 bytes"):
        add(x, x, amount=np.int64(10))
    with pytest.raises(wf.InputError, match="Convert the array"):
        add(x, x.astype(">i4"))
    with pytest.raises(TypeError, match="a block is a list"):
        add(x, x, threads=4.0)
    with pytest.raises(TypeError, match="read_bytes"):
        wf.check_kernel(Path("add.ptx"), None, [1], [1], [])
    with pytest.raises(wf.InputError, match="cpu"):
        wf.check_kernel(ADD, "cpu", [1], [4], [x, x, ONE, TEN])


def test_other_threads_run_meanwhile():
    x = counting(1024)
    arguments = ADD, None, [200], [1024], [x.copy(), x, ONE, TEN]
    thread = threading.Thread(target=wf.check_kernel, args=arguments)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # So this thread gets the GIL back only if the other gives it up.
    try:
        thread.start()
        assert thread.is_alive()
    finally:
        sys.setswitchinterval(interval)
        thread.join()
