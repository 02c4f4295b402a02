"""What is measured, and the bars to clear. A new operator adds rows here and in peers.py."""

from dataclasses import dataclass, field

Shape = tuple[int, ...]

TYPE_BYTES = {"f16": 2, "bf16": 2, "f32": 4}


def shape_text(shape: Shape) -> str:
    return ",".join(map(str, shape))


@dataclass(frozen=True)
class Case:
    operator: str
    shapes: tuple[Shape, ...]  # Of the inputs.
    dtype: str = "f32"
    settings: dict[str, int] = field(default_factory=dict)

    def setting_texts(self) -> list[str]:
        return [f"{key}={value}" for key, value in self.settings.items()]

    def arguments(self) -> list[str]:
        """The case as the warpfold program takes it."""
        shapes = [f"--shape={shape_text(shape)}" for shape in self.shapes]
        settings = [f"--set={text}" for text in self.setting_texts()]
        return [self.operator, f"--dtype={self.dtype}", *shapes, *settings]

    def __str__(self) -> str:
        shapes = map(shape_text, self.shapes)
        return " ".join([self.operator, self.dtype, *shapes, *self.setting_texts()])


@dataclass(frozen=True)
class SpeedBar:
    """Least speeds over a group of cases, as multiples of the fastest peer's."""

    name: str
    cases: list[Case]
    mean: float  # Geometric.
    each: float


def softmax(rows: int, columns: int, dtype: str = "f32", **settings: int) -> Case:
    return Case("softmax", ((rows, columns),), dtype, settings)


CPU_CASES = [
    softmax(64, 1000),
    softmax(4096, 128),
    softmax(4096, 1024),
    softmax(1024, 32768),
    softmax(65536, 10),
    softmax(1024, 4096, axis=0),
]

CPU_BARS = [
    SpeedBar("softmax, all six", CPU_CASES[:6], mean=1.25, each=0.95),
    SpeedBar("softmax, first four", CPU_CASES[:4], mean=1.1, each=0.95),
]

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

# Each input is 1 GiB. The number is the least share of a device copy's bandwidth.
GPU_CASES = [
    (softmax(2**30 // TYPE_BYTES[dtype] // columns, columns, dtype), share)
    for dtype in ("f32", "bf16")
    for columns, share in {
        32: 0.0,
        256: 0.0,
        1024: 0.85,
        4096: 0.9,
        8192: 0.9,
        16384: 0.9,
        32768: 0.9,
        131072: 0.0,
    }.items()
]
