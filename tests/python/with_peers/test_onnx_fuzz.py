"""Random ONNX graphs beside ONNX Runtime. docs/fuzzing.md has the variables that choose them."""

import contextlib
import functools
import os
import re
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_fuzz import RULES, compare, graph_with_a_nan, random_graph

import warpfold as wf

# Only ONNX's node tests and tests of their own cover these.
NOT_FUZZED = {"AffineGrid", "CenterCropPad", "Col2Im", "DeformConv", "GridSample", "MaxUnpool"}
NOT_FUZZED |= {"DFT", "STFT", "MelWeightMatrix", "NonMaxSuppression", "RoiAlign", "Unique"}
NOT_FUZZED |= {"Det", "GeGLU", "GroupedMatMul", "LogCumSumExp", "Pack", "SwiGLU", "Unpack"}
NOT_FUZZED |= {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike"}
NOT_FUZZED |= {"RandomUniform", "RandomUniformLike"}

FULL = "WARPFOLD_FULL_TESTS" in os.environ
MOST_COMPILE_SECONDS = 10


def chosen_seeds():
    chosen = os.environ.get("WARPFOLD_FUZZ_SEEDS", "0..1000" if FULL else "0..24")
    first, _, end = chosen.partition("..")
    return range(int(first), int(end or int(first) + 1))


def chosen_targets():
    names = os.environ.get("WARPFOLD_FUZZ_TARGETS", "").split()
    return names or [target.name for target in wf.representative_targets()]


def opened(model, target):
    return wf.Model.from_files({"model.onnx": model.SerializeToString()}, target, emulate=True)


@functools.cache
def has_doubles(target):
    text = '<ir_version: 10, opset_import: ["": 20]> g (double x) => (double y) { y = Neg(x) }'
    with contextlib.suppress(wf.InputError):
        return bool(opened(onnx.parser.parse_model(text), target).run({"x": np.ones(())}))
    return False


def check(graph, target):
    """Returns how many elements of the outputs had a bound, and how many there were."""
    proto = graph.model()
    print(target, onnx.printer.to_text(proto), sep="\n")
    model = opened(proto, target)
    counts = np.zeros(2, int)
    for run in (0, 1):
        start = time.process_time()
        results = model.run(graph.feeds(run))
        assert time.process_time() - start < MOST_COMPILE_SECONDS
        counts += compare(graph, run, [np.asarray(result) for result in results])
    return counts


@pytest.mark.parametrize("seed", chosen_seeds())
def test_a_random_graph_gives_the_specified_outputs(seed):
    targets = chosen_targets()
    target = targets[seed % len(targets)]
    print(f"WARPFOLD_FUZZ_SEEDS={seed} WARPFOLD_FUZZ_TARGETS={target}")
    check(random_graph(seed, has_doubles(target)), target)


@pytest.mark.parametrize("target", chosen_targets())
def test_a_nan_reaches_only_the_outputs_that_read_it(target):
    if wf.Target(target).is_gpu and not FULL:
        pytest.skip("only the full run takes every operator to a GPU")
    graphs = [graph for op in RULES if (graph := graph_with_a_nan(op))]
    assert len(graphs) > 120
    for graph in graphs:
        bounded, total = check(graph, target)
        assert bounded > total / 2


def test_every_operator_in_the_manual_has_a_rule():
    manual = (Path(__file__).parents[3] / "docs/onnx.md").read_text()
    table = manual.partition("| Family | Operators |")[2].partition("| [Control flow]")[0]
    listed = {word for word in re.findall(r"\w+", table) if onnx.defs.has(word)}
    # These have no operand to vary, or are older names for others.
    left_out = {"Constant", "BlackmanWindow", "HammingWindow", "HannWindow", "Scatter", "Upsample"}
    left_out |= {"Expm1", "Log1p"}  # They are newer than the opsets that graphs take.
    assert len(listed) > 140
    assert listed - set(RULES) <= left_out | NOT_FUZZED


def test_the_comparison_notices_one_element_that_is_slightly_wrong():
    noticed = tried = 0
    for seed in range(60):
        graph = random_graph(seed)
        results = [value.arrays[0].copy() for value in graph.outputs]
        compare(graph, 0, results)
        y = results[-1]
        if y.size == 0:
            continue
        old = y.flat[seed % y.size]
        if y.dtype.kind in "biu":
            y.flat[seed % y.size] = old ^ y.dtype.type(1)
        else:
            step = 0.02 if y.dtype.itemsize == 2 else 0.002
            y.flat[seed % y.size] = old + step * (1 + abs(old)) if np.isfinite(old) else 0
        tried += 1
        try:
            compare(graph, 0, results)
        except AssertionError:
            noticed += 1
    assert noticed >= 0.9 * tried > 40
