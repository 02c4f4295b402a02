"""Random programs in f64 whose values stay moderate, so that finite differences can judge them.

random_definitions.py mixes types, infinities and NaNs, where differences mean nothing.
"""

import math
import random

import numpy as np

import warpfold as wf

MOST_ELEMENTS = 120
UNARY = {
    "neg": lambda x: -x,
    "abs": abs,
    "tanh": wf.tanh,
    "erf": wf.erf,
    "sin": wf.sin,
    "cos": wf.cos,
    "sigmoid": wf.sigmoid,
    "square": lambda x: x * x,
    "relu": lambda x: wf.max(x, 0),
    "steps": lambda x: x + wf.floor(x + 0.37),
    "exp": lambda x: wf.exp(wf.sin(x)),
    "exp2": lambda x: wf.exp2(wf.cos(x)),
    "expm1": lambda x: wf.expm1(wf.tanh(x)),
    "fast_exp": lambda x: wf.fast_exp(-abs(x)),
    "log1p": lambda x: wf.log1p(x * x),
    "rsqrt": lambda x: wf.rsqrt(1 + x * x),
    "reciprocal": lambda x: wf.fast_reciprocal(2 + wf.sin(x)),
    "cube": lambda x: wf.pow(wf.tanh(x), 3.0),
    "guarded log": lambda x: wf.select(x > 0.3, wf.log(x), x),
    "guarded root": lambda x: wf.select(x < 0.3, 0.5, wf.sqrt(x)),
}
BINARY = {
    "+": lambda a, b: a + b,
    "-": lambda a, b: a - b,
    "*": lambda a, b: a * b,
    "/": lambda a, b: a / (1.5 + wf.cos(b)),
    "max": wf.max,
    "min": wf.min,
    "max_number": wf.max_number,
    "min_number": wf.min_number,
    "pow": lambda a, b: wf.pow(1.5 + wf.sin(a), wf.tanh(b)),
    "fma": lambda a, b: wf.fma(a, b, a),
    "select": lambda a, b: wf.select(a < b + 0.21, a * 2, b),
}


def reducer(kind):
    return getattr(wf.Reducer, kind)(wf.f64)


class Program:
    """`parameters` take `arguments`. Those of f64 are `inputs`, and the rest hold indices."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.parameters, self.arguments, self.inputs, self.tensors = [], [], [], []
        self.lines, self.sizes = [], {}
        self.add_input([self.size() for _ in range(self.random.randint(1, 3))])
        kinds = [self.map] * 3 + [self.reduction] * 2
        kinds += [self.reshape, self.window, self.product, self.scan, self.scatter]
        kinds += [self.ragged, self.normalisation]
        for _ in range(self.random.randint(1, 5)):
            self.random.choice(kinds)()
        self.outputs = [x for x in self.tensors[:-1] if self.chance(0.1)] + [self.tensors[-1]]

    def chance(self, probability):
        return self.random.random() < probability

    def size(self):
        return self.random.choice([1, 2, 3, 3, 4, 5, 6])

    def shape_of(self, tensor):
        return self.sizes[tensor]

    def add_parameter(self, elements, dtype, shape):
        x = wf.placeholder(f"x{len(self.parameters)}", shape, dtype)
        self.parameters.append(x)
        self.arguments.append(elements)
        self.lines.append(f"{x!r} of {elements.shape}")
        return x

    def add_input(self, shape):
        symbols = [wf.Var(f"n{d}") if self.chance(0.1) else n for d, n in enumerate(shape)]
        x = self.add_parameter(self.numbers.normal(size=shape), wf.f64, symbols)
        self.inputs.append(x)
        self.tensors.append(x)
        self.sizes[x] = shape
        return x

    def indices(self, shape, end):
        return self.add_parameter(self.numbers.integers(0, end, shape), wf.i64, shape)

    def source(self):
        ranked = [x for x in self.tensors if x.rank]
        return ranked[-1] if self.chance(0.75) else self.random.choice(ranked)

    def add_stage(self, shape, body):
        """Bodies are called once, so they may draw random numbers."""

        def noted(*i):
            value = body(list(i))
            self.lines.append(f"s{len(self.tensors)}{shape}{list(i)} = {value}")
            return value

        stage = wf.compute(f"s{len(self.tensors)}", shape, noted)
        self.tensors.append(stage)
        self.sizes[stage] = shape
        return stage

    # Formulas. `axes` pairs each variable that they may use with its extent.

    def index(self, size, axes):
        """An index, and whether it may be out of range."""
        if not axes or self.chance(0.05):
            return self.random.randrange(size), False
        alike = [axis for axis in axes if axis[1] == size]
        if alike and self.chance(0.7):
            return self.random.choice(alike)[0], False
        (i, extent), (j, _) = self.random.choice(axes), self.random.choice(axes)
        step = self.random.randint(2, 3)
        if self.chance(0.15):
            return self.indices([extent], size)[i], False
        inside = [(i + 1) % size, wf.min(i, size - 1), (i * step + j) % size]
        anywhere = [i, i - 1, size - 1 - i, i * step, i // step, i % step, i + j - 1, i * step - j]
        if self.chance(0.2):
            return self.random.choice(inside), False
        return self.random.choice(anywhere), True

    def read(self, x, axes):
        index, inside = [], None
        for size in self.shape_of(x):
            position, may_stray = self.index(size, axes)
            index.append(position)
            if may_stray:
                test = (position >= 0) & (position < size)
                inside = test if inside is None else inside & test
        return x[index] if inside is None else wf.select(inside, x[index], 0.25)

    def formula(self, value, axes, most_steps=3):
        for _ in range(self.random.randint(0, most_steps)):
            kind = self.random.choice([*UNARY, *BINARY, *BINARY])
            self.lines.append(f"  with {kind}")
            if kind in UNARY:
                value = UNARY[kind](value)
                continue
            if self.chance(0.2):
                other = self.add_input([extent for _, extent in axes if self.chance(0.6)][:3])
            else:
                other = self.random.choice(self.tensors)
            value = BINARY[kind](value, self.read(other, axes))
        return value

    def element(self, x, index, most_steps):
        return self.formula(x[index], list(zip(index, self.shape_of(x), strict=True)), most_steps)

    def combined(self, term, combine):
        """`combine` takes a reducer and a list of values."""
        kind = self.random.choice(["sum", "sum", "sum", "max", "min", "prod", "max_number"])
        self.lines.append(f"  {kind} of {term}")
        return combine(reducer(kind), [wf.sin(term) if kind == "prod" else term])[0]

    # Stages

    def map(self):
        x = self.source()
        shape = list(self.shape_of(x))
        if self.chance(0.6):
            return self.add_stage(shape, lambda i: self.element(x, i, 4))
        shape = self.random.sample(shape, len(shape))[:2] + [self.size()] * self.chance(0.5)

        def body(i):
            axes = list(zip(i, shape, strict=True))
            return self.formula(self.read(x, axes), axes)

        return self.add_stage(shape, body)

    def reshape(self):
        x = self.source()
        count = math.prod(self.shape_of(x))
        first = self.random.choice([n for n in range(1, count + 1) if count % n == 0])

        def body(i):
            position, index = i[0] * (count // first) + i[1], []
            for size in reversed(self.shape_of(x)[1:]):
                index.insert(0, position % size)
                position = position // size
            return x[[position, *index]]

        self.add_stage([first, count // first], body)

    def reduction(self):
        x = self.source()
        shape = self.shape_of(x)
        over = self.random.sample(range(x.rank), self.random.randint(1, x.rank))
        kept = [size for d, size in enumerate(shape) if d not in over]

        def body(i):
            k = {d: wf.reduce_axis(f"k{d}", shape[d]) for d in over}
            rest = iter(i)
            term = self.element(x, [k[d] if d in k else next(rest) for d in range(x.rank)], 2)
            axes = list(zip(i, kept, strict=True))
            initial = [self.read(x, axes)] if self.chance(0.15) else []
            value = self.combined(term, lambda by, v: wf.reduce(by, v, list(k.values()), initial))
            if i and self.chance(0.15):
                value = wf.select(i[0] > 0, value, 0.5)
            return self.formula(value, axes, 2)

        self.add_stage(kept, body)

    def product(self):
        x = self.source()
        *rows, depth = self.shape_of(x)
        columns = self.size() if math.prod(rows) * 6 <= MOST_ELEMENTS else 1
        w, k = self.add_input([depth, columns]), wf.reduce_axis("k", depth)
        self.add_stage([*rows, columns], lambda i: wf.reduce_sum(x[[*i[:-1], k]] * w[k, i[-1]], k))

    def window(self):
        x = self.source()
        shape, d = list(self.shape_of(x)), self.random.randrange(x.rank)
        taps, stride, dilation = (self.random.randint(1, 3) for _ in range(3))
        size, pad = shape[d], self.random.randint(0, 2)
        shape[d] = max((size + 2 * pad - (taps - 1) * dilation - 1) // stride + 1, 1)
        w, k = self.add_input([taps]), wf.reduce_axis("k", taps)

        def body(i):
            at = i[d] * stride + k * dilation - pad
            self.lines.append(f"  window of {x.name} at {at} along {d}")
            inside, pixel = (at >= 0) & (at < size), x[[*i[:d], at, *i[d + 1 :]]]
            return self.random.choice(
                [
                    wf.reduce_sum(wf.select(inside, pixel, 0) * w[k], k),
                    wf.reduce_sum(wf.select(inside, pixel * w[k], 0), k),
                    wf.reduce_max(wf.select(inside, pixel, -3.0), k),
                ]
            )

        self.add_stage(shape, body)

    def scan(self):
        x = self.source()
        d, reverse, exclusive = self.random.randrange(x.rank), self.chance(0.4), self.chance(0.4)
        self.lines.append(f"  scan along {d}, {reverse=}, {exclusive=}")

        def body(i):
            def run(by, values):
                return wf.scan(by, values, i[d], reverse=reverse, exclusive=exclusive)

            term = self.element(x, i, 1)
            if self.chance(0.7):
                return wf.tanh(self.combined(term, run))
            steps = wf.Reducer(
                [wf.cast(wf.f64, 1), wf.cast(wf.f64, 0)],
                lambda f, g: [f[0] * g[0], g[0] * f[1] + g[1]],
            )
            gain, state = run(steps, [wf.cos(self.element(x, i, 1)), term])
            return gain + state if self.chance(0.3) else state

        self.add_stage(self.shape_of(x), body)

    def scatter(self):
        x = self.source()
        shape, d = list(self.shape_of(x)), self.random.randrange(x.rank)
        updates, shape[d] = shape[d], self.size()
        to, k = self.indices([updates], shape[d]), wf.reduce_axis("k", updates)

        def body(i):
            term = self.element(x, [*i[:d], k, *i[d + 1 :]], 1)
            initial = [self.add_input(shape)[i]] if self.chance(0.5) else []
            where = to[k] != 1 if self.chance(0.3) else True

            def run(by, values, initial=initial):
                return wf.scatter(by, values, k, [(i[d], to[k])], initial=initial, where=where)

            if self.chance(0.75):
                return wf.tanh(self.combined(term, run))
            self.lines.append(f"  last of {term}")
            return run(reducer("last"), [term, True], initial and [*initial, True])[0]

        self.add_stage(shape, body)

    def ragged(self):
        x = self.source()
        *rows, size = self.shape_of(x)
        count = self.size()
        ends = self.indices([count], size + 1)

        def body(i):
            j = i[-1]
            begin, end = self.random.choice(
                [(0, wf.min(j + 1, size)), (0, ends[j]), (ends[j] // 2, ends[j])]
            )
            k = wf.reduce_axis("k", begin, end)
            term = self.element(x, [*i[:-1], k if self.chance(0.7) else size - 1 - k], 0)
            return wf.tanh(self.combined(term, lambda by, values: wf.reduce(by, values, k)))

        self.add_stage([*rows, count], body)

    def normalisation(self):
        """Softmax and its relatives. In some of them the maximum does not cancel."""
        x = self.source()
        *rows, size = shape = self.shape_of(x)
        k, scale = wf.reduce_axis("k", size), self.random.choice([1, 1, 0.5])
        peak = self.add_stage(rows, lambda i: wf.reduce_max(x[[*i, k]], k))
        e = self.add_stage(shape, lambda i: wf.exp((x[i] - peak[i[:-1]]) * scale))
        total = self.add_stage(rows, lambda i: wf.reduce_sum(e[[*i, k]], k))
        forms = [
            lambda i: e[i] / total[i[:-1]],
            lambda i: e[i] / (total[i[:-1]] + 1),
            lambda i: x[i] - peak[i[:-1]] - wf.log(total[i[:-1]]),
            lambda i: e[i] * wf.rsqrt(total[i[:-1]]),
        ]
        self.add_stage(shape, self.random.choice(forms))
        if self.chance(0.5):
            self.product()
