"""Counts of the loop of a kernel's machine code that feeds the matrix unit."""

import math
import re
from dataclasses import dataclass

import networkx as nx

from .assembly import count

WARPS_OF_GROUP = 4


@dataclass(frozen=True)
class Loop:
    """For one warp and one trip."""

    multiply_adds: int
    matrix: int
    other: int
    barriers: int
    shared_traffic: int  # Bytes that the warp's instructions move to and from shared memory.
    overlap: float  # The share of the matrix instructions that start with a load in flight.


def multiply_adds(instruction: str) -> int:
    if shape := re.search(r"\b[HIQ]MMA\.(16)(8)(\d+)", instruction):
        return math.prod(map(int, shape.groups()))
    if shape := re.search(r"(GMMA\.|v_mfma_\w+?_)(\d+)x(\d+)x(\d+)", instruction):
        warps = WARPS_OF_GROUP if shape[1] == "GMMA." else 1
        return math.prod(map(int, shape.groups()[1:])) // warps
    return 0


def shared_traffic(instruction: str) -> int:
    if matrices := re.search(r"\b(?:LD|ST)SM\S*?(?:\.([24]))? ", instruction):
        return 128 * int(matrices[1] or 1)
    if access := re.search(r"\b(?:LDS|STS|LDGSTS)\b(\S*)", instruction):
        bits = re.search(r"\.[US]?(8|16|64|128)\b", access[1])
        return 0 if instruction.startswith("@!PT") else 4 * int(bits[1] if bits else 32)
    if access := re.match(r"ds_(?:read|write)(2)?\w*?_[biu](\d+)", instruction):
        return 8 * int(access[1] or 1) * int(access[2])
    return 0


def loads_in_flight(before: int, instruction: str) -> int:
    """Counts what a wait counts: groups of copies, tiles, or AMD's loads."""
    if wait := re.search(r"vmcnt\((\d+)\)|DEPBAR\.LE SB0, (\w+)", instruction):
        return min(before, int(wait[1] or wait[2], 0))
    if "SYNCS.PHASECHK" in instruction:
        return max(before - 1, 0)
    starts = r"LDGDEPBAR|SYNCS\.ARRIVE\.TRANS64 |^(global|buffer)_load"
    return before + bool(re.search(starts, instruction))


def flow_graph(lines: list[str]) -> "nx.DiGraph[int]":
    labels = {line[:-1]: i for i, line in enumerate(lines) if line.endswith(":")}
    graph: nx.DiGraph[int] = nx.DiGraph()
    for i, line in enumerate(lines):
        if not re.match(r"BRA\S* `|EXIT|s_branch|s_endpgm", line):
            graph.add_edge(i, i + 1)
        for label in re.findall(r"\.L\w+\b(?!:)", line):
            if label in labels:
                graph.add_edge(i, labels[label])
    return graph


def shortest_trip(lines: list[str], graph: "nx.DiGraph[int]", places: set[int]) -> list[str]:
    """The shortest way round a loop that does all its arithmetic, loads and barriers."""
    start = min(i for i in places if not set(graph.predecessors(i)) <= places)
    ways: nx.DiGraph[int] = nx.DiGraph()
    for here, there in graph.subgraph(places).edges:
        is_work = multiply_adds(lines[here]) or re.search(r"LDG|_load|BAR\b|barrier", lines[here])
        ways.add_edge(here, -1 if there == start else there, weight=-len(lines) if is_work else 1)
    path = nx.bellman_ford_path(ways, start, -1)
    return [lines[i] for i in path[:-1] if not lines[i].endswith(":")]


def read_loop(lines: list[str]) -> Loop:
    """Of the loop with the most arithmetic, or if several have as much, the shortest."""
    graph = flow_graph(lines)
    loops = [part for part in nx.strongly_connected_components(graph) if len(part) > 1]
    places = max(loops, key=lambda p: (sum(multiply_adds(lines[i]) for i in p), -len(p)))
    trip = shortest_trip(lines, graph, places)
    matrix = sum(multiply_adds(instruction) > 0 for instruction in trip)
    if matrix == 0:
        raise RuntimeError("no loop has a matrix instruction")

    pending = overlapped = 0
    for instruction in lines[: min(places)] + trip:
        pending = loads_in_flight(pending, instruction)
    for instruction in trip:
        pending = loads_in_flight(pending, instruction)
        overlapped += pending > 0 and multiply_adds(instruction) > 0
    return Loop(
        multiply_adds=sum(map(multiply_adds, trip)),
        matrix=matrix,
        other=len(trip) - matrix,
        barriers=count(r"\bBAR\b|^s_barrier", trip),
        shared_traffic=sum(map(shared_traffic, trip)),
        overlap=overlapped / matrix,
    )
