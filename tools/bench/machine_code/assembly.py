"""Counts read off one kernel's SASS or AMD assembly, and how many blocks a multiprocessor holds."""

import re
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Code:
    """What one thread runs. The counts are of the listing, so they fall short if it has a loop."""

    instructions: int
    cross_lane: int
    barriers: int
    early_bytes: int  # Requested from global memory before the first wait for any of them.
    has_loop: bool
    registers: int
    shared_bytes: int
    spill_bytes: int
    # Instructions, and labels, which end in a colon.
    lines: list[str] = field(default_factory=list, compare=False)


def count(pattern: str, instructions: list[str]) -> int:
    return sum(bool(re.search(pattern, instruction)) for instruction in instructions)


def number_after(key: str, text: str) -> int:
    match = re.search(re.escape(key) + r"\s*(\d+)", text)
    if match is None:
        raise ValueError(f"the listing has no {key}")
    return int(match[1])


def jumps_back(lines: list[str]) -> bool:
    seen = set()
    for line in lines:
        if line.endswith(":"):
            seen.add(line[:-1])
        elif seen.intersection(re.findall(r"\.L\w+", line)):
            return True
    return False


def sass_early_bytes(instructions: list[str]) -> int:
    """A warp stalls at the first instruction that touches a register with a load pending."""
    pending: set[int] = set()
    total = 0
    for instruction in instructions:
        registers = [int(number) for number in re.findall(r"\bR(\d+)", instruction)]
        if pending.intersection(registers):
            break
        if load := re.match(r"LDG\b(\S*)", instruction):
            bits = re.search(r"\.[US]?(8|16|64|128)\b", load[1])
            size = int(bits[1]) // 8 if bits else 4
            pending.update(range(registers[0], registers[0] + max(1, size // 4)))
            total += size
    return total


def read_sass(listing: str, usage: str) -> Code:
    """From `nvdisasm -c` and `cuobjdump -res-usage`."""
    found = re.findall(r"^(\.L\w+:)|/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", listing, re.MULTILINE)
    lines = [label or text for label, text in found]
    # After the last exit come only padding and the slow paths of division and shuffles.
    del lines[max(i for i, line in enumerate(lines) if line == "EXIT") + 1 :]
    instructions = [re.sub(r"^@!?U?P\w+\s+", "", line) for line in lines if line[-1] != ":"]
    return Code(
        instructions=len(instructions),
        cross_lane=count(r"^(SHFL|REDUX|VOTE|MATCH)", instructions),
        barriers=count(r"^BAR\b", instructions),
        early_bytes=sass_early_bytes(instructions),
        has_loop=jumps_back(lines),
        registers=number_after("REG:", usage),
        # The figure includes the system's share, if the kernel has shared memory at all.
        shared_bytes=max(0, number_after("SHARED:", usage) - SM_90_RESERVED_SHARED),
        spill_bytes=number_after("STACK:", usage) + number_after("LOCAL:", usage),
        lines=lines,
    )


def amd_early_bytes(instructions: list[str]) -> int:
    total = 0
    for instruction in instructions:
        if total and "vmcnt" in instruction:
            break
        if load := re.match(r"(?:global|buffer|flat)_load_(\w+)", instruction):
            words = re.match(r"dword(?:x(\d))?", load[1])
            total += 4 * int(words[1] or 1) if words else 2 if "short" in load[1] else 1
    return total


def read_amd(listing: str) -> Code:
    """From LLVM's assembly for a gfx9 chip."""
    text = re.sub(r";.*", "", listing[: listing.index(".amdhsa_kernel")])
    # Current firmware preloads the arguments and enters past this prologue.
    text = re.sub(r"\A.*?s_branch \S+\s+\.p2align\s+8", "", text, flags=re.DOTALL)
    lines = re.findall(r"^(\.L\w+:|\s+[a-z].*)", text, re.MULTILINE)
    lines = [line.strip() for line in lines]
    instructions = [line for line in lines if not line.endswith(":")]
    return Code(
        instructions=len(instructions),
        cross_lane=count(r"_dpp\b|^ds_(b?permute|swizzle)|^v_(readlane|permlane)", instructions),
        barriers=count(r"^s_barrier", instructions),
        early_bytes=amd_early_bytes(instructions),
        has_loop=jumps_back(lines),
        registers=number_after(".vgpr_count:", listing),
        shared_bytes=number_after(".group_segment_fixed_size:", listing),
        spill_bytes=number_after(".private_segment_fixed_size:", listing),
        lines=lines,
    )


@dataclass(frozen=True)
class Chip:
    """One multiprocessor (AMD's compute unit): four schedulers, each with its registers."""

    warp_size: int
    warps: int
    registers: int  # In one scheduler, for one lane.
    shared_bytes: int
    shared_granule: int
    reserved_shared: int  # For each block.
    blocks: int
    blocks_of_several_warps: int

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        warps = round_up(threads, self.warp_size) // self.warp_size
        fitting_warps = min(self.warps, 4 * (self.registers // round_up(registers, 8)))
        shared = round_up(shared_bytes + self.reserved_shared, self.shared_granule)
        return min(
            fitting_warps // warps,
            self.shared_bytes // max(shared, 1),
            self.blocks if warps == 1 else self.blocks_of_several_warps,
        )


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


SM_90_RESERVED_SHARED = 1024
CHIPS = {
    "sm_90": Chip(32, 64, 512, 228 << 10, 128, SM_90_RESERVED_SHARED, 32, 32),
    "gfx942": Chip(64, 32, 512, 64 << 10, 512, 0, 32, 16),
}
