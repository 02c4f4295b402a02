"""Random programs of many stages, each with a NumPy model of what it computes."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import numpy_model as model
from numpy_model import FLOATS, HALVES, TYPES

import warpfold as wf

SIZES = [1, 2, 3, 4, 5, 8, 17, 33, 64, 70, 131, 300]
MOST_ELEMENTS = 3000
FUNCTIONS = {"exp": np.exp, "log": np.log, "tanh": np.tanh}


@dataclass
class Term:
    """A formula over a stage's axes, which NumPy is given as grids."""

    type: str
    text: str
    build: Callable
    evaluate: Callable


@dataclass(eq=False)
class Value:
    """An input or a stage. `dims` are positions among the program's sizes."""

    type: str
    dims: list[int]
    tensor: wf.Tensor
    # Gives the elements and, unless they are exact, how far each may be off.
    evaluate: Callable
    exact: bool = True
    elements: np.ndarray = None


class Program:
    """An inexact stage is always an output, and the model goes on from what the kernel gave."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.sizes = [MOST_ELEMENTS, 2]
        while np.prod(self.sizes) > MOST_ELEMENTS:
            self.sizes = self.random.choices(SIZES, k=self.random.choice([1, 2, 2, 2, 3]))
        self.symbols = [
            wf.Var(f"n{d}") if self.chance(0.2) else size for d, size in enumerate(self.sizes)
        ]
        self.lines = [f"sizes {self.symbols} = {self.sizes}"]
        self.values, self.inputs, self.arguments = [], [], []
        every = list(range(len(self.sizes)))
        for _ in range(self.random.randint(0, 2)):
            self.add_input(self.random.sample(every, self.random.randint(1, len(every))))
        self.add_input(every)
        first_stage = len(self.values)
        kinds = [self.map] * 6 + [self.reduction] * 2 + [self.scan, self.function]
        for _ in range(self.random.randint(3, 8)):
            self.random.choice(kinds)()
        self.outputs = [
            value
            for value in self.values[first_stage:]
            if value is self.values[-1] or not value.exact or self.chance(0.1)
        ]

    def parameters(self):
        def stored(value):
            if value.type != "bf16":
                return value.tensor
            x = value.tensor
            return wf.compute(f"{x.name}_bits", x.shape, lambda *i: model.storable(x[list(i)]))

        return self.inputs + [stored(value) for value in self.outputs]

    def chance(self, probability):
        return self.random.random() < probability

    def any_type(self):
        return self.random.choice(TYPES + ["f32"] * 6 + ["f16", "bf16", "i32"])

    def grids(self, dims):
        return list(np.indices([self.sizes[d] for d in dims]))

    # Inputs

    def add_input(self, dims):
        t, shape = self.any_type(), [self.sizes[d] for d in dims]
        scale = self.random.choice([1, 3, 100, 1e5])
        elements = self.numbers.normal(size=shape) * scale
        elements = elements > 0 if t == "bool" else model.cast(t, elements)
        special = self.numbers.random(shape) < self.random.choice([0, 0.01, 0.3])
        elements = np.where(special, self.numbers.choice(model.special_values(t), shape), elements)
        argument = self.laid_out(model.to_stored(t, elements))
        elements = model.from_stored(t, argument)
        name, sizes = f"x{len(self.inputs)}", [self.symbols[d] for d in dims]
        x = tensor = wf.placeholder(name, sizes, model.stored_type(t))
        if t == "bf16":
            tensor = wf.compute(f"{name}_bf16", sizes, lambda *i: model.loaded(t, x[list(i)]))
        self.inputs.append(x)
        self.arguments.append(argument)
        self.values.append(Value(t, dims, tensor, lambda: (elements, None)))
        self.lines.append(f"{name}: {t}{sizes}, with the byte strides {argument.strides}")

    def laid_out(self, x):
        layout = self.random.choice(
            ["dense"] * 6 + ["spaced", "reversed", "transposed", "repeated"]
        )
        if layout == "spaced":
            return np.repeat(x, 3, axis=-1)[..., 1::3]
        if layout == "reversed":
            return np.flip(np.flip(x).copy())
        if layout == "repeated":
            return np.lib.stride_tricks.as_strided(x, strides=(0, *x.strides[1:]))
        return np.asfortranarray(x) if layout == "transposed" else x

    # Terms. `dims` are those of the axes that a term may use.

    def index(self, d, dims):
        """Along a dimension of size `d`."""
        size, symbol = self.sizes[d], self.symbols[d]
        if dims and self.chance(0.06):
            picks = self.converted("i64", self.read(self.random.choice(self.values), dims))
            return Term(
                "i64",
                f"{picks.text} % n{d}",
                lambda i: picks.build(i) % symbol,
                lambda i: picks.evaluate(i) % size,
            )
        if d not in dims:
            return Term("i64", f"n{d} - 1", lambda _: symbol - 1, lambda _: np.int64(size - 1))
        a = dims.index(d)
        if self.chance(0.05):
            return Term(
                "i64", f"n{d} - 1 - i{a}", lambda i: symbol - 1 - i[a], lambda i: size - 1 - i[a]
            )
        return Term("i64", f"i{a}", lambda i: i[a], lambda i: i[a])

    def read(self, value, dims):
        indices = [self.index(d, dims) for d in value.dims]
        element = Term(
            value.type,
            f"{value.tensor.name}[{', '.join(index.text for index in indices)}]",
            lambda i: value.tensor[[index.build(i) for index in indices]],
            lambda i: np.asarray(value.elements[tuple(index.evaluate(i) for index in indices)]),
        )
        return self.shifted(element, dims) if dims and self.chance(0.08) else element

    def shifted(self, term, dims):
        """The term at a neighbouring point, or zero beyond the edge."""
        a, by = self.random.randrange(len(dims)), self.random.choice([-2, -1, 1])
        size, symbol = self.sizes[dims[a]], self.symbols[dims[a]]

        def build(i):
            j = i[a] + by
            zero = wf.cast(wf.DType(term.type), 0)
            return wf.select((j >= 0) & (j < symbol), term.build([*i[:a], j, *i[a + 1 :]]), zero)

        def evaluate(i):
            j = i[a] + by
            there = term.evaluate([*i[:a], np.clip(j, 0, size - 1), *i[a + 1 :]])
            return np.where((j >= 0) & (j < size), there, np.zeros_like(there))

        return Term(term.type, f"({term.text} at i{a}{by:+})", build, evaluate)

    def converted(self, t, term):
        return Term(
            t,
            f"{t}({term.text})",
            lambda i: wf.cast(wf.DType(t), term.build(i)),
            lambda i: model.cast(t, term.evaluate(i)),
        )

    def literal(self, t):
        """One that fits the type, and so takes it."""
        number = self.random.choice([0.1, -0.0, 3, -2.5, np.inf] if t in FLOATS else [0, 1, 3, 100])
        number = bool(number) if t == "bool" else number
        return Term(t, repr(number), lambda _: number, lambda _: model.cast(t, number))

    def operand(self, beside, dims):
        if self.chance(0.25):
            return self.literal(beside.type)
        return self.read(self.random.choice(self.values), dims)

    def binary(self, a, b, operators):
        # Floats are floored exactly only while the quotient is small; test_types.py has those.
        op = self.random.choice(
            [
                op
                for op in operators
                if model.result_type(op, a.type, b.type)
                and not (op == "//" and model.promoted(a.type, b.type) in FLOATS)
            ]
        )
        t = model.result_type(op, a.type, b.type)

        def build(i):
            value = model.BINARY[op](a.build(i), b.build(i))
            assert value.dtype.name == t, f"{a.type} {op} {b.type} is {value.dtype}, not {t}"
            # The cast rounds a value that would otherwise stay wider than its type.
            return wf.cast(value.dtype, value)

        def evaluate(i):
            x, y = np.broadcast_arrays(a.evaluate(i), b.evaluate(i))
            return model.binary(op, a.type, x.ravel(), b.type, y.ravel()).reshape(x.shape)

        return Term(t, f"({a.text} {op} {b.text})", build, evaluate)

    def unary(self, a):
        choices = {"abs": (abs, np.abs), "-": (lambda x: -x, np.negative)}
        if a.type in FLOATS:
            choices |= {"sqrt": (wf.sqrt, np.sqrt), "floor": (wf.floor, np.floor)}
            choices |= {"ceil": (wf.ceil, np.ceil), "round": (wf.round, np.rint)}
        else:
            choices = ({} if a.type == "bool" else choices) | {"~": (lambda x: ~x, np.invert)}
        name, (ours, theirs) = self.random.choice(list(choices.items()))
        return Term(
            a.type,
            f"{name}({a.text})",
            lambda i: ours(a.build(i)),
            lambda i: model.cast(a.type, theirs(a.evaluate(i))),
        )

    def selected(self, a, dims):
        tested = self.read(self.random.choice(self.values), dims)
        test = self.binary(tested, self.operand(tested, dims), model.COMPARISONS)
        b = self.converted(a.type, self.operand(a, dims))
        return Term(
            a.type,
            f"select({test.text}, {a.text}, {b.text})",
            lambda i: wf.select(test.build(i), a.build(i), b.build(i)),
            lambda i: np.where(test.evaluate(i), a.evaluate(i), b.evaluate(i)),
        )

    def formula(self, term, dims, steps):
        for _ in range(steps):
            kind = self.random.random()
            if kind < 0.6:
                operators = [*model.BINARY, *list(model.ARITHMETIC) * 5, "max", "min"]
                term = self.binary(term, self.operand(term, dims), operators)
            elif kind < 0.72:
                term = self.unary(term)
            elif kind < 0.88:
                term = self.converted(self.any_type(), term)
            else:
                term = self.selected(term, dims)
        return term

    def source(self, least_rank=0):
        candidates = [value for value in self.values if len(value.dims) >= least_rank]
        return candidates[-1] if self.chance(0.8) else self.random.choice(candidates)

    # Stages

    def add_stage(self, t, dims, text, body, evaluate, exact=True):
        name, sizes = f"s{len(self.values)}", [self.symbols[d] for d in dims]
        self.lines.append(f"{name}: {t}{sizes} = {text}")
        tensor = wf.compute(name, sizes, lambda *i: body(list(i)))
        assert tensor.dtype.name == t, f"{self.lines[-1]} is {tensor.dtype}"
        self.values.append(Value(t, dims, tensor, evaluate, exact))

    def elements_of(self, term, dims):
        return np.broadcast_to(term.evaluate(self.grids(dims)), [self.sizes[d] for d in dims])

    def map(self):
        source = self.source()
        dims = list(range(len(self.sizes))) if self.chance(0.4) else list(source.dims)
        if self.chance(0.08):
            self.random.shuffle(dims)
        term = self.formula(self.read(source, dims), dims, self.random.randint(1, 2))
        self.add_stage(
            term.type, dims, term.text, term.build, lambda: (self.elements_of(term, dims), None)
        )

    def function(self):
        source = self.source()
        t = source.type if source.type in FLOATS else "f32"
        term = self.converted(t, self.read(source, source.dims))
        name = self.random.choice(list(FUNCTIONS))

        def evaluate():
            y = FUNCTIONS[name](self.elements_of(term, source.dims))
            digits, most = FLOATS[t]
            return y, 4 * np.maximum(np.abs(y), 2.0 ** (1 - most)) * 2.0 ** (1 - digits)

        def body(i):
            return getattr(wf, name)(term.build(i))

        self.add_stage(t, source.dims, f"{name}({term.text})", body, evaluate, exact=False)

    def summand(self, term):
        """The term, and whether any order of additions gives the same sum.

        No partial sum can overflow, but infinities and NaNs stay.
        """
        if term.type not in FLOATS:
            return (self.converted("i64", term) if term.type == "bool" else term), True
        whole = self.chance(0.5)
        limit = 64 if whole else 4096

        def build(i):
            x = term.build(i)
            x = wf.select(abs(x) == np.inf, x, wf.min(wf.max(x, -limit), limit))
            return wf.round(x) if whole else x

        def evaluate(i):
            x = term.evaluate(i)
            x = np.where(np.isinf(x), x, np.clip(x, -limit, limit))
            return np.rint(x) if whole else x

        text = f"{'round' if whole else ''}(clip({term.text}, {limit}))"
        return Term(term.type, text, build, evaluate), whole

    def total(self, t, x, add, exact):
        """`add` sums along some axes. A sum of halves is made in f32, and rounded once."""
        if t not in FLOATS:
            return add(x).astype(x.dtype), None
        total = add(x.astype(np.longdouble)) + 0.0
        if exact:
            return model.cast(t, total), None
        digits, most = FLOATS[t]
        step = 2.0 ** -FLOATS["f32" if t in HALVES else t][0]
        rounding = np.maximum(np.abs(total), 2.0 ** (1 - most)) * 2.0**-digits
        return total, add(np.abs(x)) * add(np.ones(x.shape)) * step + rounding

    def reduction(self):
        source = self.source(least_rank=1)
        dims = source.dims
        kind = self.random.choice(["sum", "sum", "max", "min", "argmax"])
        count = 1 if kind == "argmax" else self.random.choice([1, 1, len(dims)])
        over = sorted(self.random.sample(range(len(dims)), count))
        term = self.formula(self.read(source, dims), dims, self.random.randint(0, 1))
        term, exact = self.summand(term) if kind == "sum" else (term, True)

        def body(row):
            axes = {a: wf.reduce_axis(f"k{a}", self.symbols[dims[a]]) for a in over}
            x = term.build([axes[a] if a in over else row.pop(0) for a in range(len(dims))])
            k = list(axes.values())
            if kind == "argmax":
                return wf.reduce(wf.Reducer.argmax(x.dtype), [x, k[0]], k)[1]
            return getattr(wf, f"reduce_{kind}")(x, k)

        def evaluate():
            x = self.elements_of(term, dims)
            if kind == "sum":
                return self.total(term.type, x, lambda x: x.sum(axis=tuple(over)), exact)
            if kind == "argmax":
                return x.argmax(axis=over[0]), None
            for a in reversed(over):
                x = self.running(kind, x, a).take(-1, axis=a)
            return x, None

        kept = [d for a, d in enumerate(dims) if a not in over]
        t = "i64" if kind == "argmax" else term.type
        self.add_stage(t, kept, f"{kind} over {over} of {term.text}", body, evaluate, exact)

    def running(self, kind, x, axis):
        best = (np.maximum if kind == "max" else np.minimum).accumulate(x, axis=axis)
        if x.dtype.kind != "f":
            return best
        zero = 0.0 if kind == "max" else -0.0
        seen = np.logical_or.accumulate(model.same(x, np.array(zero)), axis=axis)
        return np.where(best == 0, np.where(seen, zero, -zero), best)

    def scan(self):
        source = self.source(least_rank=1)
        dims, a = source.dims, self.random.randrange(len(source.dims))
        kind, reverse = self.random.choice(["sum", "sum", "max", "min"]), self.chance(0.3)
        term = self.read(source, dims)
        term, exact = self.summand(term) if kind == "sum" else (term, True)

        def body(i):
            x = term.build(i)
            return wf.scan(getattr(wf.Reducer, kind)(x.dtype), [x], i[a], reverse=reverse)[0]

        def turned(x):
            return np.flip(x, a) if reverse else x

        def evaluate():
            x = self.elements_of(term, dims)
            if kind == "sum":
                return self.total(term.type, x, lambda x: turned(turned(x).cumsum(a)), exact)
            return turned(self.running(kind, turned(x), a)), None

        text = f"{'reversed ' if reverse else ''}running {kind} along {a} of {term.text}"
        self.add_stage(term.type, dims, text, body, evaluate, exact)
