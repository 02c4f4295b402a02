"""What every model does once it has a plan, whether it came from a builder or from a file."""

from collections.abc import Mapping, Sequence
from typing import Any

from ._core import InputError, LayerProfile, Port, State, Target, _Network, _zeros


class Profile(list[LayerProfile]):
    """The kernel calls of one run, in order. It prints as a table."""

    @property
    def milliseconds(self) -> float | None:
        """The sum of their times, or None from the emulator."""
        times = [layer.milliseconds for layer in self]
        return None if None in times else sum(time or 0 for time in times)

    def __repr__(self) -> str:
        def time(milliseconds: float | None) -> str:
            return "-" if milliseconds is None else f"{milliseconds:.3f}"

        rows = [("layer", "kind", "shape", "ms", "live KiB")]
        rows += [
            (x.name, x.kind, str(x.shape), time(x.milliseconds), str(x.live_bytes >> 10))
            for x in self
        ]
        rows.append(("all", "", "", time(self.milliseconds), ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(
                f"{cell:{side}{width}}"
                for cell, side, width in zip(row, "<<<>>", widths, strict=True)
            ).rstrip()
            for row in rows
        )


def in_order(inputs: Mapping[str, Any], ports: Sequence[Port]) -> list[Any]:
    names = [port.name for port in ports]
    if not isinstance(inputs, Mapping):
        raise TypeError(f"the model takes a dict with the keys {names}")
    if inputs.keys() != set(names):
        raise InputError(f"the model takes the inputs {names}, not {list(inputs)}")
    return [inputs[name] for name in names]


def bound(outputs: Mapping[str, Any] | None, names: Sequence[str]) -> list[Any]:
    """A tensor or None for each output, or an empty list if none is bound."""
    if outputs is None:
        return []
    if not isinstance(outputs, Mapping):
        raise TypeError(f"outputs must be a dict whose keys are among {list(names)}")
    if not outputs.keys() <= set(names):
        raise InputError(f"the model has the outputs {list(names)}, not {list(outputs)}")
    return [outputs.get(name) for name in names]


def examples(
    given: Mapping[str, Any] | None, ports: Sequence[Port], target: Target | str
) -> dict[str, Any]:
    """Inputs for a warm-up. A size that nothing gives is 2, as 1 would broadcast."""
    inputs = {port.name: [2 if n < 0 else n for n in port.shape] for port in ports}
    values = in_order(inputs | dict(given or {}), ports)
    return {
        port.name: _zeros(x, port.dtype, target) if isinstance(x, list | tuple) else x
        for port, x in zip(ports, values, strict=True)
    }


class CompiledModel:
    """What compile() makes of a ModelBuilder. It may be run from many threads at once.

    `inputs` and `outputs` list the name, type and shape of each.
    """

    def __init__(self, network: _Network, runs_on: Target | str = "cpu") -> None:
        self._network, self._runs_on = network, runs_on
        self.inputs: list[Port] = network.inputs()
        self.outputs: list[Port] = network.outputs()

    def __call__(
        self, *inputs: Any, state: State | None = None, threads: int = 0, stream: int | None = None
    ) -> list[Any]:
        """The same as run(), with the inputs in order."""
        return self._network.run(list(inputs), [], state, threads, stream)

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
        given = bound(outputs, [port.name for port in self.outputs])
        return self._network.run(in_order(inputs, self.inputs), given, state, threads, stream)

    def profile(
        self, inputs: Mapping[str, Any], *, state: State | None = None, threads: int = 0
    ) -> Profile:
        """Runs once, and times each kernel call."""
        return Profile(self._network.profile(in_order(inputs, self.inputs), state, threads))

    def warm_up(self, inputs: Mapping[str, Any] | None = None, *, threads: int = 0) -> None:
        """Does what a first run must, so that later ones only compute.

        An input may be a tensor, a shape or left out. Those that are not tensors are zeros.
        """
        self.run(examples(inputs, self.inputs, self._runs_on), state=State(), threads=threads)

    def output_shapes(self, shapes: Mapping[str, Sequence[int]]) -> list[tuple[int, ...]]:
        """The shapes that inputs of these shapes would give. Nothing is run."""
        found = self._network.output_shapes(in_order(shapes, self.inputs))
        return [tuple(shape) for shape in found]

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(repr, ports)) for ports in (self.inputs, self.outputs))
        return f"<CompiledModel ({inputs}) -> ({outputs}), {self._network.kernels()} kernels>"
