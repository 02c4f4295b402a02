"""The table of ways to grow a graph, and the graph for a seed."""

import functools
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, defs, helper

from .graph import Graph, UnsuitableError
from .reference import is_float

OPSETS = (11, 13, 17, 19, 22, 24, 26)
CODES = ["FLOAT"] * 10 + ["FLOAT16"] * 4 + ["BFLOAT16", "DOUBLE", "INT32", "INT64"] * 2
CODES += ["INT8", "UINT8", "UINT8", "INT16", "UINT16", "UINT32", "UINT64", "BOOL"]
# By ONNX's names. The commoner types are there several times.
TYPES = [
    (f"tensor({code.lower()})", helper.tensor_dtype_to_np_dtype(getattr(TensorProto, code)))
    for code in CODES
]


class Rule(NamedTuple):
    op: str
    grow: Callable  # Adds the operator to a graph, with a value as its main operand.
    ranks: range
    weight: float
    floats: bool  # It is tried on floats alone.
    empty: bool  # It is tried on empty tensors too.
    position: int  # Of the main operand.

    def takes(self, opset, dtype):
        allowed = allowed_types(self.op, opset, self.position)
        return dtype in allowed and (is_float(dtype) or not self.floats)


RULES = {}


def rule(ops, ranks=(0, 5), weight=1.0, floats=False, empty=False, position=0):
    """Registers `grow(graph, operand, op)` for each of the operators."""

    def register(grow):
        for op in ops.split():
            bound = functools.partial(grow, op=op)
            RULES[op] = Rule(
                op, bound, range(ranks[0], ranks[1] + 1), weight, floats, empty, position
            )
        return grow

    return register


@functools.cache
def allowed_types(op, opset, position=0):
    if not defs.has(op, opset):
        return set()
    return {
        dtype for name, dtype in TYPES if name in defs.get_schema(op, opset).inputs[position].types
    }


def start(seed, first, types, data):
    """A graph of one operator, and its result."""
    for attempt in range(1000):
        pick = random.Random(f"{seed} {attempt}")
        graph = Graph(pick.getrandbits(63), pick.choice(OPSETS), types, data)
        suitable = [dtype for dtype in types if first.takes(graph.opset, dtype)]
        if not suitable:
            continue
        rank = pick.choice([r for r in (0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5) if r in first.ranks])
        dims = [graph.size(most=33 if rank < 3 or pick.random() < 0.2 else 9) for _ in range(rank)]
        try:
            x = graph.input(dims, pick.choice(suitable))
        except UnsuitableError:
            continue
        if (first.empty or not x.is_empty) and (y := graph.attempt(first.grow, x)):
            return graph, y
    raise AssertionError(f"no operand suits {first.op}")


def random_graph(seed, doubles=True):
    types = [dtype for _, dtype in TYPES if doubles or dtype != np.float64]
    pick = random.Random(seed)
    rules = list(RULES.values())
    first = pick.choices(rules, [each.weight for each in rules])[0]
    graph, last = start(seed, first, types, pick.choice(["ordinary", "special"]))
    steps = pick.choice([1, 2, 2, 3, 3, 4, 6])
    for _ in range(100):
        earlier = [value for value in graph.values if value.origin != "constant"]
        x = last if pick.random() < 0.85 else pick.choice(earlier)
        fitting = [
            each
            for each in rules
            if each.takes(graph.opset, x.dtype)
            and x.rank in each.ranks
            and (each.empty or not x.is_empty)
        ]
        if not fitting or steps == 0:
            break
        if y := graph.attempt(pick.choices(fitting, [each.weight for each in fitting])[0].grow, x):
            last, steps = y, steps - 1
    graph.finish()
    return graph


def graph_with_a_nan(op):
    """One operator, with one NaN in each operand that holds floats."""
    types = [np.dtype(np.float32)]
    # What quantising a NaN gives is not specified.
    if "Quantize" in op or not any(RULES[op].takes(opset, types[0]) for opset in OPSETS):
        return None
    for attempt in range(100):
        graph, _ = start(f"{op} {attempt}", RULES[op], types, "one NaN")
        if graph.values[0].arrays[0].size >= 12:
            graph.finish()
            return graph
    raise AssertionError(f"{op} takes no operand with room for a NaN")
