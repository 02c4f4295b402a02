"""A graph under construction, with each value worked out at two sets of sizes."""

import math
import random
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

from . import bounds
from .reference import Node, evaluate, is_float

MOST_ELEMENTS = 3000
SPECIAL_FLOATS = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 1e4, -3e3, 1e-6]


class UnsuitableError(Exception):
    """The operand at hand does not suit an operator. The generator takes another."""


def require(condition):
    if not condition:
        raise UnsuitableError


def fixed(*sizes):
    """A size is a pair: its value in each of the two runs."""
    return [(size, size) for size in sizes]


def is_fixed(size):
    return size[0] == size[1]


@dataclass(eq=False)
class Value:
    name: str
    arrays: tuple
    origin: str = "node"  # Or "input" or "constant".
    loose: bool = (
        False  # A correct result may differ from `arrays`, even given the earlier outputs.
    )
    settled: bool = True  # Nothing that it depends on is loose.

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def dims(self):
        return list(zip(*(array.shape for array in self.arrays), strict=True))

    @property
    def is_empty(self):
        return any(array.size == 0 for array in self.arrays)


class Graph:
    def __init__(self, seed, opset, types, data):
        """`data` is "ordinary", "special" or "one NaN"."""
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.opset, self.types, self.data = opset, types, data
        self.values, self.nodes, self.outputs = [], [], []

    def chance(self, probability):
        return self.random.random() < probability

    def choose(self, *choices):
        return self.random.choice(choices)

    def axis(self, rank):
        return self.random.randrange(-rank, rank)

    def axes(self, rank):
        chosen = self.random.sample(range(rank), self.random.randint(1, rank))
        return [axis - rank * self.chance(0.3) for axis in chosen]

    def size(self, symbolic=0.45, most=9):
        sizes = [size for size in (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 16, 17, 33) if size <= most]
        first = self.choose(*sizes)
        if not self.chance(symbolic):
            return first, first
        return first, 0 if self.chance(0.02) else self.choose(*set(sizes) - {first})

    def array(self, shape, dtype, within=None):
        dtype = np.dtype(dtype)
        if dtype == np.bool_:
            return np.asarray(self.numbers.random(shape) < 0.6)
        if within is not None:
            draw = self.numbers.uniform if is_float(dtype) else self.numbers.integers
            return np.asarray(draw(*within, shape)).astype(dtype)
        if is_float(dtype):
            values = np.asarray(self.numbers.normal(0, 1.5, shape)).astype(dtype)
            special = SPECIAL_FLOATS
        else:
            info = np.iinfo(dtype)
            values = self.array(shape, dtype, (max(info.min, -9), 10))
            special = [info.min, info.max, info.max - 1, info.max // 2 + 2, info.max // 64 + 2]
        if values.size and self.data == "special" and self.chance(0.7):
            for _ in range(1 + values.size // 40):
                values.flat[self.random.randrange(values.size)] = self.choose(*special)
        if values.size > 1 and self.data == "one NaN" and is_float(dtype):
            values.flat[self.random.randrange(values.size)] = np.nan
        return values

    def _keep(self, arrays, **traits):
        require(all(array.size <= MOST_ELEMENTS for array in arrays))
        self.values.append(Value(f"v{len(self.values)}", tuple(arrays), **traits))
        return self.values[-1]

    def constant(self, values, dtype=np.int64):
        return self._keep([np.asarray(values, dtype)] * 2, origin="constant")

    def given(self, arrays):
        return self._keep(arrays, origin="input")

    def input(self, dims, dtype, within=None):
        shapes = [[size[run] for size in dims] for run in (0, 1)]
        require(all(math.prod(shape) <= MOST_ELEMENTS for shape in shapes))
        return self.given([self.array(shape, dtype, within) for shape in shapes])

    def operand(self, dims, dtype, within=None):
        """An earlier value, a constant or a new input."""
        earlier = [v for v in self.values if v.dims == dims and v.dtype == dtype]
        if earlier and within is None and self.chance(0.5):
            return self.choose(*earlier)
        if all(map(is_fixed, dims)) and self.chance(0.6):
            return self.constant(self.array([size[0] for size in dims], dtype, within), dtype)
        return self.input(dims, dtype, within)

    def beside(self, dims, dtype, within=None):
        """An operand that broadcasts to `dims`. A symbolic size may be 1 in only one run."""
        if self.chance(0.5):
            kept = dims[self.random.randint(0, len(dims)) :]
            dims = [self.choose(size, size, size, (1, 1), (1, 1), (size[0], 1)) for size in kept]
        return self.operand(dims, dtype, within)

    def indices(self, dims, limits, dtype=np.int64, negative=True):
        """Positions along an axis of size `limits`."""
        require(min(limits) > 0)
        if self.chance(0.4):
            return self.operand(dims, dtype, (-min(limits) * negative, min(limits)))
        shapes = [[size[run] for size in dims] for run in (0, 1)]
        pairs = zip(shapes, limits, strict=True)
        return self.given([self.array(shape, dtype, (-n * negative, n)) for shape, n in pairs])

    def sizes(self, dims):
        """A list of sizes, the symbolic ones read from the shapes of earlier values."""
        if all(map(is_fixed, dims)):
            return self.constant([size[0] for size in dims])
        parts = []
        for size in dims:
            if is_fixed(size):
                parts.append(self.constant([size[0]]))
                continue
            owner = self.choose(*(value for value in self.values if size in value.dims))
            axis = self.constant([owner.dims.index(size)])
            parts.append(self.add("Gather", self.add("Shape", owner), axis))
        return self.add("Concat", *parts, axis=0)

    def show(self, value):
        if value not in self.outputs:
            self.outputs.append(value)

    def add(self, op, *inputs, outputs=1, **attributes):
        """Adds a node, and returns its first output. None is an absent input or attribute."""
        present = [value for value in inputs if value is not None]
        node = Node(op, self.opset, list(inputs), attributes, outputs)
        for value in present:
            if value.origin == "node" and not bounds.can_follow(node, value):
                self.show(value)
        results = [evaluate(node, node.arguments(lambda v, r=r: v.arrays[r])) for r in (0, 1)]
        reads = op not in ("Shape", "Size")
        rounds = bounds.is_inexact(node)
        loose = rounds or (reads and any(v.loose and v not in self.outputs for v in present))
        settled = not rounds and (not reads or all(value.settled for value in present))
        for pair, dtype in zip(zip(*results, strict=True), node.types(results[0]), strict=True):
            arrays = [bounds.rounded(array, dtype) for array in pair]
            node.outputs.append(self._keep(arrays, loose=loose, settled=settled))
        self.nodes.append(node)
        return node.outputs[0]

    def attempt(self, rule, x):
        """Applies a rule, or leaves the graph as it was and returns None."""
        counts = [(items, len(items)) for items in (self.values, self.nodes, self.outputs)]
        try:
            return rule(self, x)
        except UnsuitableError:
            for items, count in counts:
                del items[count:]
            return None

    def finish(self):
        """Makes an output of each value that nothing reads."""
        read = {v for node in self.nodes if node.op not in ("Shape", "Size") for v in node.inputs}
        for value in self.values:
            if value.origin == "node" and value not in read:
                self.show(value)

    def feeds(self, run):
        return {value.name: value.arrays[run] for value in self.values if value.origin == "input"}

    def model(self):
        def declare(value, shape):
            code = helper.np_dtype_to_tensor_dtype(value.dtype)
            return helper.make_tensor_value_info(value.name, code, shape)

        inputs = [
            declare(value, [a if a == b else f"n{a}_{b}" for a, b in value.dims])
            for value in self.values
            if value.origin == "input"
        ]
        constants = [
            numpy_helper.from_array(value.arrays[0], value.name)
            for value in self.values
            if value.origin == "constant"
        ]
        nodes = [
            node.proto(
                [value.name if value else "" for value in node.inputs],
                [value.name for value in node.outputs],
            )
            for node in self.nodes
        ]
        outputs = [declare(value, None) for value in self.outputs]
        graph = helper.make_graph(nodes, "random", inputs, outputs, constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)])
