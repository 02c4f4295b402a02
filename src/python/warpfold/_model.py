"""ONNX models."""

import os
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ._arguments import kind_of
from ._compiled_model import Profile, bound, examples, in_order
from ._compiling import warn_of_tuning
from ._core import InputError, Port, State, Target, _Onnx


class Model:
    """An ONNX file, compiled when it first runs. It may be run from many threads at once.

    It runs on its inputs' device. Without a target, or with one that names no chip, such as "cuda",
    it is compiled for that device.

    The file and its weights are read when it is opened. A pickle holds them as they were then, so
    the process that loads it needs no shared disk.

    With `state`, pairs of an input and an output stay in a State between runs. True finds the pasts
    and presents of attention, and a dict gives each such input its output. `capacity` is the most
    rows that a cache may hold, and `sizes` gives its other symbolic sizes that no input settles.

    `output_names` chooses other outputs than the file's, among all the values that it names. What
    they do not need is not computed. `emulate` and `verify` are as for compile().
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        target: Target | str | None = None,
        *,
        emulate: bool = False,
        state: bool | Mapping[str, str] = False,
        capacity: int | None = None,
        sizes: Mapping[str, int] | None = None,
        output_names: Sequence[str] | None = None,
        verify: bool = False,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(
                f"Model() takes the path of an ONNX file, not {kind_of(path)}. For a model's "
                "bytes, use Model.from_files({'model.onnx': contents})"
            )
        if not state and (capacity is not None or sizes):
            raise InputError("capacity and sizes describe a model's state. Pass state=True too")
        pairs = dict(state) if isinstance(state, Mapping) else {}
        named = dict(sizes or {})
        self._onnx = _Onnx(
            os.fspath(path),
            target,
            emulate,
            pairs if state else None,
            capacity or 0,
            named,
            output_names,
            verify,
        )
        more: dict[str, Any] = {"state": pairs or True, "capacity": capacity} if state else {}
        more |= {"sizes": named} if named else {}
        more |= {"output_names": list(output_names)} if output_names else {}
        more |= {"verify": True} if verify else {}
        self._options = (target, emulate, more) if more else (target, emulate)
        self._runs_on = "cpu" if emulate or target is None else target
        self.inputs: list[Port] = self._onnx.inputs()
        self.output_names: list[str] = self._onnx.output_names()

    @classmethod
    def from_files(
        cls,
        files: Mapping[str, bytes],
        target: Target | str | None = None,
        emulate: bool = False,
        **options: Any,
    ) -> "Model":
        """From the contents of an ONNX file and then of its external data, by relative path."""
        with tempfile.TemporaryDirectory(prefix="warpfold-") as folder:
            paths = [Path(folder, name).resolve() for name in files]
            for path, (name, contents) in zip(paths, files.items(), strict=True):
                if not path.is_relative_to(Path(folder).resolve()):
                    raise InputError(f"the path {name} leaves the model's folder")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(contents)
            return cls(paths[0], target, emulate=emulate, **options)

    def __call__(
        self, *inputs: Any, state: State | None = None, threads: int = 0, stream: int | None = None
    ) -> list[Any]:
        """The same as run(), with the inputs in order."""
        names = [port.name for port in self.inputs]
        if len(inputs) != len(names):
            raise InputError(f"the model takes the inputs {names}, but was given {len(inputs)}")
        results = self._onnx.run(list(inputs), [], state, threads, stream)
        warn_of_tuning()
        return results

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        state: State | None = None,
        outputs: Mapping[str, Any] | None = None,
        threads: int = 0,
        stream: int | None = None,
    ) -> list[Any]:
        """The outputs in order, as tensors of the first input's library.

        Those that `outputs` names are written to the tensors that it gives.
        """
        given = bound(outputs, self.output_names)
        results = self._onnx.run(in_order(inputs, self.inputs), given, state, threads, stream)
        warn_of_tuning()
        return results

    def profile(
        self, inputs: Mapping[str, Any], *, state: State | None = None, threads: int = 0
    ) -> Profile:
        """Runs once, and times each kernel call."""
        return Profile(self._onnx.profile(in_order(inputs, self.inputs), state, threads))

    def warm_up(self, inputs: Mapping[str, Any] | None = None, *, threads: int = 0) -> None:
        """Compiles, loads and runs once, so that later runs only compute.

        An input may be a tensor, a shape or left out. Those that are not tensors are zeros, on the
        device of the model's target.
        """
        self.run(examples(inputs, self.inputs, self._runs_on), state=State(), threads=threads)

    def output_shapes(
        self, shapes: Mapping[str, Sequence[int]] | None = None
    ) -> list[tuple[int | None, ...]]:
        """The shapes that inputs of these shapes would give. Nothing is compiled or run.

        None stands for a size that depends on the inputs' values, or on a shape that is not given.
        """
        return [tuple(shape) for shape in self._onnx.output_shapes(shapes or {})]

    def __repr__(self) -> str:
        return f"<Model ({', '.join(map(repr, self.inputs))}) -> ({', '.join(self.output_names)})>"

    def weight_bytes(self, inputs: Mapping[str, Any]) -> int:
        """The memory that the weights take, as they are packed for inputs like these."""
        return self._onnx.weight_bytes(in_order(inputs, self.inputs))

    def __reduce__(self) -> tuple[Any, ...]:
        files = self._onnx.files()
        return _unpickle, (files, _checksums(files), *self._options)


def _checksums(files: Mapping[str, bytes]) -> list[int]:
    return [zlib.crc32(contents) for contents in files.values()]


def _unpickle(
    files: Mapping[str, bytes],
    checksums: list[int],
    target: Target | str | None,
    emulate: bool,
    options: Mapping[str, Any] | None = None,
) -> Model:
    if _checksums(files) != checksums:
        raise InputError("this stored model is damaged. Open its file and pickle it again")
    return Model.from_files(files, target, emulate, **options or {})
