"""What is measured, and the bars to clear. Each module in families/ lists its own."""

import dataclasses
from dataclasses import dataclass, field

Shape = tuple[int, ...]

TYPE_BYTES = {"f16": 2, "bf16": 2, "f32": 4}

# Each holds 16 MiB of f32.
WIDE, TALL, SQUARE = (64, 65536), (262144, 16), (2048, 2048)


def shape_text(shape: Shape) -> str:
    return ",".join(map(str, shape))


@dataclass(frozen=True)
class Case:
    operator: str
    shapes: tuple[Shape, ...]  # Of the inputs.
    dtype: str = "f32"
    settings: dict[str, int | str] = field(default_factory=dict)

    def setting_texts(self) -> list[str]:
        return [f"{key}={value}" for key, value in self.settings.items()]

    def arguments(self) -> list[str]:
        """The case as the warpfold program takes it."""
        shapes = [f"--shape={shape_text(shape)}" for shape in self.shapes]
        settings = [f"--set={text}" for text in self.setting_texts()]
        return [self.operator, f"--dtype={self.dtype}", *shapes, *settings]

    def with_rows(self, rows: int) -> "Case":
        """With the first size changed, in every input that starts with it."""
        first = self.shapes[0][:1]
        shapes = tuple((rows, *shape[1:]) if shape[:1] == first else shape for shape in self.shapes)
        return dataclasses.replace(self, shapes=shapes)

    def __str__(self) -> str:
        shapes = dict.fromkeys(map(shape_text, self.shapes))
        return " ".join([self.operator, self.dtype, *shapes, *self.setting_texts()])


@dataclass(frozen=True)
class SpeedBar:
    """Least speeds over a group of cases, as multiples of the fastest peer's.

    Bars of the same name, in several families, are one bar.
    """

    name: str
    cases: list[Case]
    mean: float  # Geometric; or, if `summed`, of the summed times. A case may then repeat.
    each: float = 0
    summed: bool = False


def library_bar(cases: list[Case]) -> SpeedBar:
    return SpeedBar("operator library", cases, mean=1.3, each=0.9)


def softmax(rows: int, columns: int, dtype: str = "f32", **settings: int | str) -> Case:
    return Case("softmax", ((rows, columns),), dtype, settings)


# Enough rows to fill a device at every width.
CODE_CASES = [
    softmax(2**26 // columns // 256 * 256, columns, dtype)
    for dtype in ("f32", "f16")
    for columns in (8, 16, 32, 64, 128, 256, 512, 1000, 1024, 2048, 4096, 8192, 16384)
]

COMPILE_CASE = softmax(4096, 1024)
COMPILE_TARGET = "rocm:gfx942"
COMPILE_BAR = 0.25  # Of Triton's first compile.

CALL_CASE = softmax(1, 8)
CALL_BAR_NS = 1000

RUN_TIME_SIZES_BAR = 1.1  # Of the time with static sizes.
