"""The operators in Triton, as its users write them, with every size known when compiling."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.tools.tensor_descriptor import TensorDescriptor

from ..cases import Case

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
TYPES = {"f16": "fp16", "bf16": "bf16", "f32": "fp32"}

# Short rows are stacked into tiles of this many elements, as torch.compile stacks them.
LEAST_TILE = 1024
# Longer rows spill, so they take two passes over chunks.
LONGEST_ROW = 32768
CHUNK = 8192


@triton.jit
def softmax_tile(
    x: tl.tensor, y: tl.tensor, columns: tl.constexpr, height: tl.constexpr, width: tl.constexpr
) -> None:
    row = tl.program_id(0) * height + tl.arange(0, height)[:, None]
    column = tl.arange(0, width)[None, :]
    inside = column < columns if columns < width else None
    absent = -float("inf") if columns < width else None
    values = tl.load(x + row * columns + column, mask=inside, other=absent).to(tl.float32)
    powers = tl.exp(values - tl.max(values, axis=1, keep_dims=True))
    result = powers / tl.sum(powers, axis=1, keep_dims=True)
    tl.store(y + row * columns + column, result, mask=inside)


@triton.jit
def softmax_chunks(x: tl.tensor, y: tl.tensor, columns: tl.constexpr, width: tl.constexpr) -> None:
    offsets = tl.program_id(0) * columns + tl.arange(0, width)
    peak = -float("inf")
    total = 0.0
    for start in range(0, columns, width):
        values = tl.load(x + offsets + start).to(tl.float32)
        higher = tl.maximum(peak, tl.max(values))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher))
        peak = higher
    for start in range(0, columns, width):
        values = tl.load(x + offsets + start).to(tl.float32)
        tl.store(y + offsets + start, tl.exp(values - peak) / total)


@dataclass(frozen=True)
class Launch:
    """A kernel whose arguments are the case's tensors and then `constants`."""

    kernel: Any
    blocks: int
    warps: int
    constants: Mapping[str, float]
    stages: int | None = None
    # The tensors that are passed as descriptors, with the tile of each.
    boxes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    def options(self) -> dict[str, int]:
        stages = {"num_stages": self.stages} if self.stages else {}
        return {"num_warps": self.warps, "enable_fp_fusion": True} | stages

    def __call__(self, *tensors: object) -> None:
        arguments = [
            TensorDescriptor.from_tensor(tensor, list(self.boxes[name]))
            if name in self.boxes
            else tensor
            for name, tensor in zip(self.kernel.arg_names, tensors, strict=False)
        ]
        self.kernel[(self.blocks,)](*arguments, **self.constants, **self.options())

    def compile(self, dtype: str, arch: str) -> Any:
        """Without a GPU, and with the hints that a launch on aligned tensors under 2 GiB gives."""
        signature = dict.fromkeys(self.kernel.arg_names, f"*{TYPES[dtype]}")
        signature |= dict.fromkeys(self.constants, "constexpr")
        for name, box in self.boxes.items():
            signature[name] = f"tensordesc<{TYPES[dtype]}{list(box)}>"
        hints: list[list[object]] = [["tt.divisibility", 16]]
        if TARGETS[arch].backend == "hip":
            hints.append(["tt.pointer_range", 32])
        attributes = {(i,): hints for i, kind in enumerate(signature.values()) if kind[0] == "*"}
        source = ASTSource(self.kernel, signature, self.constants, attributes)
        return triton.compile(source, target=TARGETS[arch], options=self.options())


def launch_softmax(case: Case) -> Launch:
    rows, columns = case.shapes[0]
    width = triton.next_power_of_2(columns)
    height = max(1, LEAST_TILE // width)
    if rows % height or (width > LONGEST_ROW and columns % CHUNK):
        raise ValueError(f"the tiles do not divide {case}")
    if width > LONGEST_ROW:
        return Launch(softmax_chunks, rows, 16, {"columns": columns, "width": CHUNK})
    warps = 16 if width >= 4096 else 8 if width >= 2048 else 4
    constants = {"columns": columns, "height": height, "width": width}
    return Launch(softmax_tile, rows // height, warps, constants)


LAUNCHES: dict[str, Callable[[Case], Launch]] = {"softmax": launch_softmax}


def compile_seconds(case: Case, arch: str) -> float:
    start = time.perf_counter()
    LAUNCHES[case.operator](case).compile(case.dtype, arch)
    return time.perf_counter() - start
