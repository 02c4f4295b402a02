"""Printing the values that a kernel works with."""

from collections.abc import Sequence
from typing import Any

from ._core import Kernel


class ShowingKernel:
    """A kernel that prints some of its stages each time that it runs. See compile()."""

    def __init__(self, kernel: Kernel, added: int, shown: Sequence[tuple[str, int]]) -> None:
        self._kernel = kernel
        self._added = added
        self._shown = shown  # Each name, and its position among the kernel's outputs.

    def __call__(self, *inputs: object, threads: int = 0, stream: int | None = None) -> Any:
        """Takes the inputs alone, and returns the outputs."""
        results = self._kernel(*inputs, threads=threads, stream=stream)
        outputs = results if isinstance(results, tuple) else (results,)
        for name, position in self._shown:
            print(f"{name} = {outputs[position]}")
        own = outputs[: len(outputs) - self._added]
        return own[0] if len(own) == 1 else own

    def __repr__(self) -> str:
        return f"{self._kernel!r}, showing {', '.join(name for name, _ in self._shown)}"
