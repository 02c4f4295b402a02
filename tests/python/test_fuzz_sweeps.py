"""Random kin of attention, and their gradients, against the reference evaluator.

WARPFOLD_FUZZ_SEEDS is FIRST..END or one seed, and WARPFOLD_FUZZ_TARGETS a list with spaces between.
"""

import math
import os
import random

import numpy as np
import pytest

import warpfold as wf

FULL = "WARPFOLD_FULL_TESTS" in os.environ
FIRST, _, END = os.environ.get("WARPFOLD_FUZZ_SEEDS", "0..400" if FULL else "0..12").partition("..")
TARGETS = os.environ.get("WARPFOLD_FUZZ_TARGETS", "").split() or [
    target.name for target in wf.representative_targets() if not target.name.startswith("spirv")
]


class Problem:
    """An attention with a random mask, and sometimes its gradients."""

    safeties, derives = (0, 1, 2), (0, 0, 1)

    def __init__(self, seed):
        self.choose = random.Random(seed).choice
        self.numbers = np.random.default_rng(seed)
        self.inputs, self.arrays = [], []
        self.type = self.choose([wf.f32, wf.f16, wf.f16])
        self.heads, self.group = self.choose([(1, 1), (2, 1), (2, 2), (4, 2)])
        self.rows = self.choose([1, 3, 17, 40, 70, 140])
        self.keys = self.choose([self.rows, 1, 9, 64, 75, 150] + [1030] * (self.rows < 17))
        self.depth, self.width = (self.choose([1, 4, 8, 16, 24, 40]) for _ in range(2))
        self.run_time = {}

    def nonzero(self, total):
        return wf.max(total, 1e-20)

    def size(self, name, value):
        if name not in self.run_time:
            self.run_time[name] = wf.Var(name) if self.choose([0, 0, 0, 1]) else value
        return self.run_time[name]

    def add(self, array, sizes=None):
        dtype = wf.Array(array).dtype
        self.inputs.append(wf.placeholder(f"x{len(self.inputs)}", sizes or array.shape, dtype))
        self.arrays.append(array)
        return self.inputs[-1]

    def factor(self, heads, name, length, width):
        """A function of a head, a position and a column, over an input in any order of axes."""
        order = self.choose([(0, 1, 2), (0, 1, 2), (1, 0, 2), (0, 2, 1)])
        shape, sizes = (heads, length, width), (heads, self.size(name, length), width)
        values = self.numbers.integers(-8, 9, [shape[d] for d in order]) / 8
        dtype = np.float16 if self.type == wf.f16 else np.float32
        x = self.add(values.astype(dtype), [sizes[d] for d in order])
        return lambda *i: wf.cast(wf.f32, x[tuple(i[d] for d in order)])

    def mask(self):
        reach, shift = self.choose([1, 5, 70]), self.choose([0, 0, -2, self.keys - self.rows])
        kind = self.choose(range(9))
        if kind == 0:
            lengths = self.add(self.numbers.integers(0, self.keys + 1, self.heads, np.int32))
            return lambda h, _i, j: j < lengths[h]
        if kind == 1:
            shown = self.add(self.numbers.random((self.rows, self.keys)) < 0.6)
            return lambda _h, i, j: shown[i, j]
        return [
            lambda _h, i, j: j <= i + shift,
            lambda _h, i, j: ~(j > i + shift),
            lambda _h, i, j: abs(i + shift - j) < reach,
            lambda h, i, j: 2 * j + h >= i - reach,
            lambda _h, i, j: j // 8 <= i // 8,
            lambda _h, i, j: (j < reach) | (j <= i),
            lambda _h, i, _j: i < reach,
        ][kind - 2]

    def define(self):
        choose, shared = self.choose, self.heads // self.group
        q = self.factor(self.heads, "m", self.rows, self.depth)
        k = self.factor(shared, "n", self.keys, self.depth)
        v = self.factor(shared, "n", self.keys, self.width)
        floats = list(self.inputs)
        masks = [self.mask() for _ in range(choose([0, 1, 1, 2]))]
        shape = [self.heads, self.size("m", self.rows), self.size("n", self.keys)]
        d, n = wf.reduce_axis("d", self.depth), wf.reduce_axis("n", shape[2])
        change = choose(
            [
                lambda x, _i, _j: x,
                lambda x, _i, _j: x * 0.3,
                lambda x, _i, _j: x * -2,
                lambda x, _i, _j: wf.tanh(x / 3) * 3,
                lambda x, i, j: x + wf.cast(wf.f32, j - i) / 64,
            ]
        )

        def hidden(value, place, otherwise):
            for mask in masks:
                value = wf.select(mask(*place), value, otherwise)
            return value

        def score(h, i, j):
            dot = wf.reduce_sum(q(h, i, d) * k(h // self.group, j, d), d)
            return hidden(change(dot, i, j), (h, i, j), -math.inf)

        s = wf.compute("s", shape, score)
        peak = wf.compute("peak", shape[:2], lambda h, i: wf.reduce_max(s[h, i, n], n))
        safe = choose(self.safeties)
        weigh = [
            lambda h, i, j: wf.exp(s[h, i, j] - wf.max(peak[h, i], -1e30)),
            lambda h, i, j: hidden(wf.exp(s[h, i, j] - peak[h, i]), (h, i, j), 0),
            lambda h, i, j: wf.exp(s[h, i, j] - peak[h, i]),
        ][safe]
        e = wf.compute("e", shape, weigh)
        total = wf.compute("total", shape[:2], lambda h, i: wf.reduce_sum(e[h, i, n], n))
        divisor = wf.compute("divisor", shape[:2], lambda h, i: self.nonzero(total[h, i]))
        attend = choose(
            [
                lambda h, i, c: (
                    wf.reduce_sum(e[h, i, n] * v(h // self.group, n, c), n) / divisor[h, i]
                ),
                lambda h, i, c: wf.reduce_sum(
                    v(h // self.group, n, c) * (e[h, i, n] / divisor[h, i]), n
                ),
            ]
        )
        y = wf.compute("y", [*shape[:2], self.width], lambda *i: wf.cast(self.type, attend(*i)))
        if choose([0, 1]):
            plain = y
            y = wf.compute("z", [shape[1], self.heads, self.width], lambda i, h, c: plain[h, i, c])
        if safe == 2 or choose(self.derives) == 0:
            return choose([[y], [y], [y], [y, peak], [total], [total, y]])
        real = (self.rows, self.heads) if y.name == "z" else (self.heads, self.rows)
        slopes = self.numbers.integers(-4, 5, (*real, self.width)) / 4
        dy = self.add(slopes.astype(self.arrays[0].dtype), y.shape)
        return [y, *wf.gradients([y], floats, [dy])]


class Backward(Problem):
    """Gradients that never store the scores, with enough work for one sweep on a CPU."""

    safeties, derives = (0, 1), (1,)

    def __init__(self, seed):
        super().__init__(seed)
        self.heads, self.group, self.rows = self.choose(
            [(8, 1, 33), (8, 4, 70), (9, 3, 64), (4, 2, 270)]
        )
        self.keys = self.choose([1, 9, 40, 75])
        self.depth, self.width = (self.choose([1, 3, 8, 20]) for _ in range(2))

    def nonzero(self, total):
        return wf.select(total == 0, 1, total)


def assert_matches(problem, target):
    outputs = problem.define()
    op = wf.auto_schedule([*problem.inputs, *outputs], target)
    # A gradient that should vanish is left with the rounding of its terms.
    limits = (
        {"absolute_tolerance": 0.05 if problem.type == wf.f16 else 1e-3} if len(outputs) > 2 else {}
    )
    report = wf.check(op, target, problem.arrays, emulate=True, **limits)
    assert report.ok, f"{target}: {report}"


SEEDS = range(int(FIRST), int(END or int(FIRST) + 1))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_sweep_matches_the_reference(seed):
    assert_matches(Problem(seed), TARGETS[seed % len(TARGETS)])


@pytest.mark.parametrize("seed", SEEDS[: max(len(SEEDS) // 3, 1)])
def test_cross_sums_match_the_reference(seed):
    assert_matches(Backward(seed), "cpu")
