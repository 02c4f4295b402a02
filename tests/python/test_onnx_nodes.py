"""The node tests that the onnx package generates. Each passes, is refused, or is listed.

A sample runs by default, and all of them under WARPFOLD_FULL_TESTS.
"""

import os
import re
import warnings
import zlib

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import warpfold as wf
from warpfold import backend

# The tests that need something which docs/onnx.md lists as not supported.
REFUSED = re.compile(
    r"""test_(
        .*string.* | strnormalizer.* | regex_.* | tfidf.* | image_decoder.* | ai_onnx_ml_.*
      | adagrad.* | adam.* | .*momentum.* | dequantizepacked.* | scan_sum
      # These have a sequence or an optional as an input or an output.
      | (identity|if)_(opt|seq).* | loop1[36]_seq.* | (split_to_)?sequence_.*
      | optional_get_element_(optional_.*|sequence)
      | optional_has_element_(empty_optional|optional|tensor)_input
    )""",
    re.VERBOSE,
)
# docs/onnx.md lists these as differing. The first kind expects more than its type's precision near
# zero. Of the second, only the types and shapes can be compared.
NEAR_ZERO = re.compile(
    r"""test_(
        dft_inverse.* | sce_small_loss_float(32|64).*
      | logsoftmax_small_log_probability_float((32|64)_axis_-?\d | .*_expanded(_ver18)?)
    )""",
    re.VERBOSE,
)
OTHER_VALUES = re.compile(
    r"""test_(
        bernoulli.* | training_dropout(_default)?(_mask)?
      | averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True
    )""",
    re.VERBOSE,
)

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = {case.name: case for case in collect_testcases()}
NAMES = [
    name
    for name in sorted(CASES)
    if os.environ.get("WARPFOLD_FULL_TESTS") or zlib.crc32(name.encode()) % 64 == 0
]


def array_of(given):
    is_message = isinstance(given, onnx.TensorProto)
    return onnx.numpy_helper.to_array(given) if is_message else np.asarray(given)


def assert_same(got, wanted, case):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    if OTHER_VALUES.fullmatch(case.name):
        return
    if wanted.dtype.kind in "biu":
        np.testing.assert_array_equal(got, wanted)
        return
    # These are the tolerances of ONNX's own runner.
    rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
    atol = 4 * np.finfo(wanted.dtype).eps if NEAR_ZERO.fullmatch(case.name) else case.atol
    np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, atol)


def run(case):
    model = backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        for got, wanted in zip(model.run(list(map(array_of, inputs))), outputs, strict=True):
            assert_same(got, array_of(wanted), case)


@pytest.mark.parametrize("name", NAMES)
def test_passes_or_is_refused(name):
    if REFUSED.fullmatch(name):
        with pytest.raises(wf.InputError, match=r"not supported|is supported in opsets"):
            run(CASES[name])
    else:
        run(CASES[name])


def test_at_least_2000_pass():
    listed = (REFUSED, NEAR_ZERO, OTHER_VALUES)
    assert sum(not any(names.fullmatch(name) for names in listed) for name in CASES) >= 2000
