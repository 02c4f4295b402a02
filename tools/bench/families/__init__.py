"""Each module here defines FAMILY: some operators, as the peers spell them, and their cases."""

import importlib
import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache

from ..cases import TYPE_BYTES, Case, SpeedBar
from ..problem import Operator, Problem


@dataclass(frozen=True)
class GpuCase:
    case: Case
    share_of_copy: float = 0  # The least, of a device copy's bandwidth.
    share_of_peer: float = 1  # The least, of the fastest peer's speed.
    share_of_triton: float = 0
    rehearsal: Case | None = None  # Where cutting the first size down makes no valid case.


@dataclass(frozen=True)
class Family:
    operators: Mapping[str, Operator]
    cpu: list[SpeedBar]
    gpu: list[GpuCase] = field(default_factory=list)
    # Timed with run-time sizes beside static ones. Equal sizes in a case become one variable.
    run_time_sizes: list[Case] = field(default_factory=list)
    # Timed again with ten times the rows.
    scaling: list[Case] = field(default_factory=list)


@cache
def families() -> dict[str, Family]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return {name: importlib.import_module(f"{__name__}.{name}").FAMILY for name in names}


def problem_for(case: Case, device: str = "cpu") -> Problem:
    family = next(each for each in families().values() if case.operator in each.operators)
    return Problem(case, family.operators[case.operator], device)


def gpu_rows(
    columns: Iterable[int] = (1024, 4096, 32768), dtype: str = "f32"
) -> list[tuple[tuple[int, int], float]]:
    """Shapes of 1 GiB, each with the share of a copy's bandwidth that a row operator must reach."""
    return [
        ((2**30 // TYPE_BYTES[dtype] // n, n), 0.9 if 4096 <= n <= 32768 else 0.85 * (n == 1024))
        for n in columns
    ]
