"""What the back end has done with the graphs that it was given."""

import collections
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from .._compiled_model import Profile

MOST_GRAPHS = 1024


@dataclass
class GraphReport:
    """One graph that torch.compile gave to Warpfold."""

    kind: str  # "inference", "forward" or "backward".
    compiled: int = 0  # Operators, not counting views.
    regions: int = 0  # The Warpfold models that those are in.
    # Each other operator, in order, with the reason.
    left_to_pytorch: list[tuple[str, str]] = field(default_factory=list)
    # How many parameters and buffers each region that has run last packed, by its first operator.
    packed: dict[str, int] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = [
            f"{self.kind}: {self.compiled} operators in {self.regions} regions, "
            f"{len(self.left_to_pytorch)} left to PyTorch, "
            f"{sum(self.packed.values())} tensors packed"
        ]
        for (name, reason), count in collections.Counter(self.left_to_pytorch).items():
            lines.append(f"  {count} of {name}: {reason}")
        return "\n".join(lines)


class Report(list[GraphReport]):
    """A GraphReport for each graph, oldest first."""

    @property
    def left_to_pytorch(self) -> list[str]:
        """The names of the operators that any of them runs in PyTorch."""
        return sorted({name for graph in self for name, _ in graph.left_to_pytorch})

    def __repr__(self) -> str:
        return "\n".join(map(repr, self)) or "Warpfold has been given no graph."


graphs: collections.deque[GraphReport] = collections.deque(maxlen=MOST_GRAPHS)
profiles: list[Profile] = []


def report() -> Report:
    """Says which operators ran in PyTorch, in the graphs since torch.compiler.reset()."""
    return Report(graphs)


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Gives a list that gathers the kernel calls of compiled code, which runs twice meanwhile."""
    layers = Profile()
    profiles.append(layers)
    try:
        yield layers
    finally:
        profiles[:] = [other for other in profiles if other is not layers]
