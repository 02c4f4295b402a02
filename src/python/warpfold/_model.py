"""ONNX models."""

import os
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._compiling import warn_of_tuning
from ._core import InputError, Port, Target, _Onnx


class Model:
    """An ONNX file, compiled when it first runs. It may be run from many threads at once.

    It runs on its inputs' device. Without a target, or with one that names no chip, such as "cuda",
    it is compiled for that device.

    The file and its weights are read when it is opened. A pickle holds them as they were then, so
    the process that loads it needs no shared disk.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        target: Target | str | None = None,
        *,
        emulate: bool = False,
    ) -> None:
        self._options = target, emulate
        self._onnx = _Onnx(os.fspath(path), target, emulate)
        self.inputs: list[Port] = self._onnx.inputs()
        self.output_names: list[str] = self._onnx.output_names()
        self._names = [port.name for port in self.inputs]

    @classmethod
    def from_files(
        cls, files: Mapping[str, bytes], target: Target | str | None = None, emulate: bool = False
    ) -> "Model":
        """From the contents of an ONNX file and then of its external data, by relative path."""
        with tempfile.TemporaryDirectory(prefix="warpfold-") as folder:
            paths = [Path(folder, name).resolve() for name in files]
            for path, (name, contents) in zip(paths, files.items(), strict=True):
                if not path.is_relative_to(Path(folder).resolve()):
                    raise InputError(f"the path {name} leaves the model's folder")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(contents)
            return cls(paths[0], target, emulate=emulate)

    def run(
        self, inputs: Mapping[str, Any], *, threads: int = 0, stream: int | None = None
    ) -> list[Any]:
        """The outputs in order, as tensors of the first input's library."""
        if inputs.keys() != set(self._names):
            raise InputError(f"the model takes the inputs {self._names}, not {list(inputs)}")
        outputs = self._onnx.run([inputs[name] for name in self._names], threads, stream)
        warn_of_tuning()
        return outputs

    def __reduce__(self) -> tuple[Any, ...]:
        files = self._onnx.files()
        return _unpickle, (files, _checksums(files), *self._options)


def _checksums(files: Mapping[str, bytes]) -> list[int]:
    return [zlib.crc32(contents) for contents in files.values()]


def _unpickle(
    files: Mapping[str, bytes], checksums: list[int], target: Target | str | None, emulate: bool
) -> Model:
    if _checksums(files) != checksums:
        raise InputError("this stored model is damaged. Open its file and pickle it again")
    return Model.from_files(files, target, emulate)
