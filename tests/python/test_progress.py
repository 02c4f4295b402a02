"""What a long compile shows."""

import os
import pty
import subprocess
import sys

# Ever larger models, until one takes long enough.
SLOW_COMPILE = """
import time, warpfold as wf
layers, seconds = 8, 0
while seconds < 2.5:
    m = wf.ModelBuilder()
    x = m.input("x", [wf.Var("rows"), 3])
    for i in range(layers):
        x = m.matmul(x, m.input(f"w{i}", [x.shape[1], 4 + i]))
    m.output("y", x)
    start = time.monotonic()
    wf.compile(m)
    layers, seconds = 2 * layers, time.monotonic() - start
"""


def test_a_long_compile_counts_its_kernels_on_a_terminal():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", SLOW_COMPILE]
    environment = {**os.environ, "WARPFOLD_CACHE_MB": "0", "WARPFOLD_PROGRESS": "1"}
    with subprocess.Popen(command, stderr=theirs, env=environment) as child:
        os.close(theirs)
        shown = os.read(ours, 100)
        child.kill()
    os.close(ours)
    assert shown.startswith(b"\rwarpfold: ")
    assert b" kernels" in shown
