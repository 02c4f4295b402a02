"""Random definitions under the automatic schedule, against NumPy. See docs/fuzzing.md."""

import os
import time

import numpy as np
import numpy_model as model
import pytest
from random_definitions import Program

import warpfold as wf

MOST_SECONDS = 10
TARGETS = os.environ.get("WARPFOLD_FUZZ_TARGETS", "").split()


def seeds():
    usual = "0..1000" if os.environ.get("WARPFOLD_FULL_TESTS") else "0..60"
    first, _, end = os.environ.get("WARPFOLD_FUZZ_SEEDS", usual).partition("..")
    chosen = range(int(first), int(end or int(first) + 1))
    assert chosen, "WARPFOLD_FUZZ_SEEDS holds no seed"
    return chosen


def target_for(seed):
    """By default half of the cases are for the CPU, and the rest take the GPUs in turn."""
    if TARGETS:
        return TARGETS[seed % len(TARGETS)]
    gpus = [target.name for target in wf.representative_targets() if target.is_gpu]
    return gpus[seed // 2 % len(gpus)] if gpus and seed % 2 else "cpu"


def agrees(t, actual, expected, slack):
    if slack is None:
        return model.same(actual, expected)
    low, high = model.cast(t, expected - slack), model.cast(t, expected + slack)
    return model.same(actual, model.cast(t, expected)) | ((low <= actual) & (actual <= high))


def run_case(program, target):
    started = time.thread_time()
    kernel = wf.compile(program.parameters(), target, emulate=wf.Target(target).is_gpu)
    results = kernel(*program.arguments, threads=1)
    assert time.thread_time() - started < MOST_SECONDS, "it took too long to compile"
    results = results if isinstance(results, tuple) else [results]
    actual = dict(zip(program.outputs, results, strict=True))
    for value in program.values:
        expected, slack = value.evaluate()
        value.elements = expected = np.asarray(expected)
        if value not in actual:
            continue
        value.elements = model.from_stored(value.type, actual[value])
        assert value.elements.shape == expected.shape
        for wrong in np.argwhere(~agrees(value.type, value.elements, expected, slack))[:1]:
            at = tuple(wrong.tolist())
            pytest.fail(f"{value.tensor.name}{at} is {value.elements[at]!r}, not {expected[at]!r}")


@pytest.mark.parametrize("seed", seeds())
def test_a_random_definition_gives_numpys_result(seed):
    target = target_for(seed)
    with np.errstate(all="ignore"):
        program = Program(seed)
        print(
            f"WARPFOLD_FUZZ_SEEDS={seed} WARPFOLD_FUZZ_TARGETS={target}", *program.lines, sep="\n"
        )
        run_case(program, target)
