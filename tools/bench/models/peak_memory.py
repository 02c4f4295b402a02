"""The most memory that a process holds while it opens an ONNX file and runs it.

As a program it takes a file, the .npz of its inputs, a number of threads, and a Warpfold target
or "onnxruntime". It prints its peak resident bytes.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ONNX_RUNTIME = "onnxruntime"
RUNS = 3  # ONNX Runtime plans its memory in the second.


def own_peak() -> int:
    """Of this program. getrusage would count what its parent held when it forked."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(path: Path, inputs: dict[str, Any], threads: int, engine: str) -> int:
    import numpy as np

    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/inputs.npz", **inputs)
        command = [
            sys.executable,
            __file__,
            str(path),
            f"{folder}/inputs.npz",
            str(threads),
            engine,
        ]
        return int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main(path: str, saved: str, threads: str, engine: str) -> None:
    import numpy as np

    inputs = dict(np.load(saved))
    if engine == ONNX_RUNTIME:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(threads)
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        for _ in range(RUNS):
            session.run(None, inputs)
    else:
        import warpfold

        model = warpfold.Model(path, engine)
        for _ in range(RUNS):
            model.run(inputs, threads=int(threads))
    print(own_peak())


if __name__ == "__main__":
    main(*sys.argv[1:])
