"""Whole models, called through library/native_models.cpp."""

import ctypes
import json
import weakref
from collections.abc import Sequence
from typing import Any

from ..native import Buffer, describe, library


def call(name: str, *arguments: object) -> None:
    function = getattr(library(), f"warpfold_bench_{name}")
    function.restype = ctypes.c_char_p
    if error := function(*arguments):
        raise RuntimeError(error.decode(errors="replace"))


class Model:
    """A built-in network or an ONNX file, bound to its inputs, which must outlive it."""

    def __init__(self, what: str, inputs: Sequence[Buffer], target: str = "cpu") -> None:
        self._bound = ctypes.c_void_p()
        place = ctypes.byref(self._bound)
        call("load", what.encode(), target.encode(), describe(inputs), len(inputs), place)
        weakref.finalize(self, library().warpfold_bench_unload, self._bound)

    def __call__(self, threads: int = 0) -> None:
        call("run", self._bound, threads)

    def error(self, position: int, expected: Any) -> float:
        """Of the last run's output from a NumPy array, over that array's largest element."""
        import numpy as np

        values = np.empty(expected.shape)
        address = ctypes.c_void_p(values.ctypes.data)
        call("output", self._bound, position, address, ctypes.c_int64(values.size))
        largest = np.abs(expected.astype(float)).max(initial=1e-30)
        return float(np.abs(values - expected).max(initial=0) / largest)

    def memory(self) -> tuple[int, int]:
        """The bytes of the weights and of the arena."""
        sizes = (ctypes.c_size_t * 2)()
        call("memory", self._bound, sizes)
        return sizes[0], sizes[1]


def layers(name: str) -> list[dict[str, Any]]:
    """A built-in network's layers, with copies of their weights as NumPy arrays."""
    import numpy as np

    text = ctypes.c_char_p()
    call("layers", name.encode(), ctypes.byref(text))
    described: list[dict[str, Any]] = json.loads(text.value or b"")
    floats = ctypes.POINTER(ctypes.c_float)
    for layer in described:
        layer["weights"] = [
            np.ctypeslib.as_array(ctypes.cast(address, floats), shape).copy()
            for address, shape in layer["weights"]
        ]
    return described
