"""Gradients of random definitions, against finite differences in f64. See docs/fuzzing.md."""

import os

import numpy as np
import pytest
from random_differentiable import Program

import warpfold as wf

STEP = 1e-6
TARGETS = os.environ.get("WARPFOLD_FUZZ_TARGETS", "cpu").split()


def seeds():
    usual = "0..1000" if os.environ.get("WARPFOLD_FULL_TESTS") else "0..25"
    first, _, end = os.environ.get("WARPFOLD_FUZZ_SEEDS", usual).partition("..")
    chosen = range(int(first), int(end or int(first) + 1))
    assert chosen, "WARPFOLD_FUZZ_SEEDS holds no seed"
    return chosen


def results_of(kernel, arguments):
    results = kernel(*arguments, threads=1)
    return results if isinstance(results, tuple) else [results]


@pytest.mark.parametrize("seed", seeds())
def test_a_random_gradient_matches_finite_differences(seed):
    program, target = Program(seed), TARGETS[seed // 2 % len(TARGETS)]
    print(f"WARPFOLD_FUZZ_SEEDS={seed} WARPFOLD_FUZZ_TARGETS={target}", *program.lines, sep="\n")
    outputs, arguments = program.outputs, program.arguments
    cotangents = [wf.placeholder(f"d{y.name}", y.shape, wf.f64) for y in outputs]
    weights = [program.numbers.normal(size=program.shape_of(y)) for y in outputs]
    gradients = wf.gradients(outputs, program.inputs, cotangents)
    copies = [wf.compute(f"{y.name}_copy", y.shape, lambda *i, y=y: y[list(i)]) for y in outputs]
    forward = wf.compile([*program.parameters, *copies])
    # Half of the kernels give the forward results too, and so share stages between the two passes.
    results = [*gradients, *copies] if seed % 2 else gradients
    parameters = [*program.parameters, *cotangents, *results]
    backward = wf.compile(parameters, target, emulate=wf.Target(target).is_gpu)
    derived = results_of(backward, [*arguments, *weights])[: len(gradients)]

    def loss_with(elements, at, value):
        old, elements[at] = elements[at], value
        results = results_of(forward, arguments)
        elements[at] = old
        return sum(np.sum(y * weight) for y, weight in zip(results, weights, strict=True))

    for x, gradient in zip(program.inputs, derived, strict=True):
        elements = arguments[program.parameters.index(x)]
        expected = np.zeros_like(elements)
        for at, value in np.ndenumerate(elements):
            rise = loss_with(elements, at, value + STEP) - loss_with(elements, at, value - STEP)
            expected[at] = rise / (2 * STEP)
        slack = 1e-6 * (1 + np.abs(expected).max())
        np.testing.assert_allclose(gradient, expected, 0, slack, equal_nan=False, err_msg=x.name)
