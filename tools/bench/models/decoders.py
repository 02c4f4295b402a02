"""A language model on each runtime, behind one interface.

As a program it reads a prompt, decodes a few tokens, and prints the process's peak memory:

    python -m bench.models.decoders RUNTIME FILE THREADS PROMPT_LENGTH
"""

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from .networks import OURS, import_openvino, session_for

CAPACITY = 4096


def inputs_for(ids: Any, start: int) -> dict[str, Any]:
    return {"input_ids": ids[None], "attention_mask": np.ones((1, start + len(ids)), np.int64)}


class Ours:
    def __init__(self, path: Path, threads: int) -> None:
        import warpfold

        self.model = warpfold.Model(path, state=True, capacity=CAPACITY)
        self.state = warpfold.State()
        self.threads = threads

    def __call__(self, ids: Any, start: int) -> Any:
        """The logits of tokens that follow the first `start` in the cache."""
        return self.model.run(inputs_for(ids, start), state=self.state, threads=self.threads)[0][0]


class OnnxRuntime:
    """Each past is bound to the same buffer as its present, so that nothing is copied."""

    def __init__(self, path: Path, threads: int) -> None:
        self.session = session_for(path, threads)
        self.binding = self.session.io_binding()
        self.binding.bind_output("logits")
        self.cache = {}
        pairs = zip(self.session.get_inputs()[2:], self.session.get_outputs()[1:], strict=True)
        for past, present in pairs:
            rows = np.zeros((1, past.shape[1], CAPACITY, past.shape[3]), np.float32)
            self.cache[past.name] = rows
            place = ("cpu", 0, np.float32, rows.shape, rows.ctypes.data)
            self.binding.bind_input(past.name, *place)
            self.binding.bind_output(present.name, *place)
        self.words = self.session.get_outputs()[0].shape[-1]
        self.logits = np.empty((1, 0, self.words), np.float32)

    def __call__(self, ids: Any, start: int) -> Any:
        inputs = inputs_for(ids, start)
        for name, values in inputs.items():
            self.binding.bind_cpu_input(name, values)
        if self.logits.shape[1] != len(ids):
            self.logits = np.empty((1, len(ids), self.words), np.float32)
            place = ("cpu", 0, np.float32, self.logits.shape, self.logits.ctypes.data)
            self.binding.bind_output("logits", *place)
        self.session.run_with_iobinding(self.binding)
        return self.logits[0]


class OpenVino:
    """It takes the pasts as plain inputs, which come from `cache`, and copies them."""

    def __init__(self, path: Path, threads: int, cache: dict[str, Any]) -> None:
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",
            "KV_CACHE_PRECISION": "f32",
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,
        }
        model = import_openvino().Core().compile_model(path, "CPU", settings)
        self.request = model.create_infer_request()
        self.cache = cache
        self.start = -1
        self.pasts: dict[str, Any] = {}

    def __call__(self, ids: Any, start: int) -> Any:
        if start != self.start:
            self.start = start
            self.pasts = {name: rows[:, :, :start].copy() for name, rows in self.cache.items()}
        inputs = inputs_for(ids, start) | self.pasts
        return self.request.infer(inputs, share_inputs=True, share_outputs=True)["logits"][0]


def generate(runtime: Any, prompt: Any, count: int) -> list[int]:
    """Takes the likeliest token each time."""
    tokens = [int(runtime(prompt, 0)[-1].argmax())]
    while len(tokens) < count:
        logits = runtime(np.array(tokens[-1:]), len(prompt) + len(tokens) - 1)
        tokens.append(int(logits[-1].argmax()))
    return tokens


if __name__ == "__main__":
    name, file, thread_count, length = sys.argv[1:]
    kind = Ours if name == OURS else OnnxRuntime
    generate(kind(Path(file), int(thread_count)), np.arange(int(length)), 16)
    print(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
