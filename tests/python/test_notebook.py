"""What a user sees at a prompt: help, reprs, other libraries' types, and errors."""

import enum
import inspect
import math
import os
import pydoc
import subprocess
import sys

import numpy as np
import onnx.parser
import pytest

import warpfold as wf
from warpfold import backend


def public_names():
    for module in (wf, wf.ops, backend):
        for name, value in vars(module).items():
            is_ours = getattr(value, "__module__", "").startswith("warpfold")
            if name.startswith("_") or not is_ours or not callable(value):
                continue
            yield f"{module.__name__}.{name}", value
            if inspect.isclass(value) and not issubclass(value, enum.Enum):
                for member in (x for x in vars(value) if not x.startswith("_")):
                    yield f"{name}.{member}", getattr(value, member)


def test_every_public_name_has_a_docstring():
    names = dict(public_names())
    assert {"warpfold.exp", "warpfold.ops.sum", "Stage.split", "Target.name"} <= names.keys()

    def is_documented(value):
        # The extension would give a signature in place of one.
        lines = (value.__doc__ or "").splitlines()
        return any(line.endswith(".") and "->" not in line for line in lines)

    assert [name for name, value in names.items() if not is_documented(value)] == []


def test_every_class_has_a_repr():
    classes = [x for x in map(vars(wf).get, wf.__all__) if inspect.isclass(x)]
    assert [x for x in classes if x.__repr__ is object.__repr__] == []
    x = wf.placeholder("x", [wf.Var("n"), 3])
    y = wf.compute("y", x.shape, lambda i, j: x[i, j] + 1)
    assert repr(wf.compile([x, y])) == "<Kernel (x: f32[n, 3]) -> (y: f32[n, 3]) on cpu>"
    op = wf.Operator(wf.Schedule([y]), [x, y])
    assert repr(op) == "<Operator (x: f32[n, 3], y: f32[n, 3]) with 1 variant>"
    assert repr(wf.Array(np.zeros((2, 3), np.int8))) == "<Array i8[2, 3] on cpu>"
    assert repr(wf.in_place(y, x)) == "<Parameter y over x>"


def test_help_shows_the_api():
    text = pydoc.plain(pydoc.render_doc(wf))
    functions = text.partition("\nFUNCTIONS\n")[2].partition("\nDATA\n")[0]
    assert "cast(dtype: DType, value: Expr | float) -> Expr\n" in functions
    assert "compile(" in functions
    assert "class Schedule" in text
    assert "nanobind" not in functions
    assert inspect.signature(wf.scan_sum).parameters["reverse"].default is False


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (np.float16, "f16"),
        (np.dtype("uint8"), "u8"),
        (np.longlong, "i64"),
        (np.bool_, "bool"),
        (float, "f64"),
        ("complex64", "c64"),
        ("bf16", "bf16"),
    ],
)
def test_other_libraries_types_are_types(given, name):
    assert wf.placeholder("x", [1], given).dtype == wf.DType(name)
    assert wf.Var("t", given).dtype.name == name


X = wf.placeholder("x", [4, 4])
Y = wf.compute("y", [4], lambda i: X[i, i])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: wf.exp(X), r"exp\(\): x must be an Expr or a number, not a Tensor"),
        (lambda: wf.placeholder("x", 4), "shape must be a list, not an int"),
        (lambda: wf.placeholder("x", [4, "n"]), r"shape\[1\] must be an Expr or a number, not a"),
        (lambda: wf.placeholder("x", [4], np.str_), "dtype must be a type such as"),
        (lambda: wf.placeholder("x", [4], np.dtype(">f4")), "dtype must be a type such as"),
        (lambda: wf.placeholder("x"), "missing a required argument: 'shape'"),
        (lambda: wf.Var("n", size=3), r"Var\(\): got an unexpected keyword argument 'size'"),
        (lambda: wf.Schedule(Y), r"Schedule\(\): outputs must be a list, not a Tensor"),
        (lambda: X[0, :], r"index\[1\] must be an Expr or a number, not a slice"),
        (lambda: wf.reduce_sum(X[0, 0], 0), "axes must be a Var or a list, not an int"),
        (lambda: wf.compute("y", None, lambda: 1), r"compute\(\): shape must be a list, not None"),
        (lambda: wf.Schedule([Y])[Y].unroll(0), r"Stage.unroll\(\): axis must be a Var"),
        (lambda: wf.Reducer([0], lambda a, b: None), "returned the wrong type"),
        (lambda: wf.compile([X, np.ones(4)]), r"parameters\[1\] must be a Parameter, a Tensor or"),
        (lambda: wf.compile(Y), "takes an Operator or a list of inputs and outputs"),
        (lambda: wf.compile([X, Y])(np.ones(4), threads="2"), "threads must be an integer"),
        (lambda: wf.check([X, Y], "cpu", sizes={"n": "1"}), r"sizes\['n'\] must be a number"),
        (lambda: wf.ModelBuilder().conv(X, X, strides=2), "strides must be a list"),
        (lambda: wf.placeholder("x", ["n"]), "known only at run time is a Var"),
        (lambda: wf.compile([X, Y], show=Y), r"compile\(\): show must be a list, not a Tensor"),
        (lambda: wf.compile([X, Y], show=["y"]), r"show\[0\] must be a Tensor, not a str"),
        (lambda: wf.check([X, Y], "cpu", np.eye(4)), "inputs must be a list of tensors"),
        (lambda: wf.ops.softmax(X), "x is part of a definition"),
        (lambda: wf.ops.sum([1.0], axis=None), "list is not a tensor"),
        (lambda: wf.ops.rms_norm(np.ones(1), [1.0]), "list is not a tensor"),
        (lambda: X + 1, "x is a whole Tensor"),
        (lambda: Y[0] * X, "x is a whole Tensor"),
        (lambda: wf.compute("z", [4], lambda i: np.exp(Y[i])), "body of z: .* warpfold.exp"),
        (lambda: wf.compute("z", [4], lambda i: math.sin(i)), "body of z: .* warpfold.exp"),
        (lambda: wf.compute("z", [4], lambda i: np.ones(4)[i]), "Make a placeholder"),
        (lambda: wf.compute("z", [4], lambda i: [1, 2][i]), "Make a placeholder"),
        (lambda: wf.compute("z", [4], lambda i: Y(i)), "with brackets"),
        (lambda: wf.Model(b"\x08\x08"), "use Model.from_files"),
        (lambda: wf.Model("absent.onnx", 3), r"Model\(\): target must be a Target, a string or"),
    ],
)
def test_a_wrong_argument_is_named(mistake, message):
    with pytest.raises(TypeError, match=message) as caught:
        mistake()
    assert "\n" not in str(caught.value)


def test_other_errors_in_a_body_pass_through():
    with pytest.raises(IndexError, match="list index out of range"):
        wf.compute("z", [4], lambda i: [Y[i]][1])


def test_a_name_from_numpy_points_to_ours():
    with pytest.raises(AttributeError, match=r"use warpfold\.reduce_sum.*use warpfold\.ops\.sum"):
        _ = wf.sum
    with pytest.raises(AttributeError, match=r"has no attribute 'relu'$"):
        _ = wf.relu


def test_a_masked_array_is_refused():
    x = np.ma.array([1.0, 2.0], mask=[False, True])
    assert wf.ops.sum(x.filled(0)) == 1
    with pytest.raises(wf.InputError, match="masked array"):
        wf.ops.sum(x)
    assert wf.ops.sum(x.data.view(np.recarray)) == 3


@pytest.mark.parametrize("kind", ["cuda", "rocm"])
def test_a_missing_gpu_points_to_what_works_without_it(kind):
    chip = next((x for x in wf.representative_targets() if x.name.startswith(kind)), None)
    if chip is None:
        pytest.skip(f"the build has no {kind}")
    with pytest.raises(wf.InputError, match="Move it there, or compile with `emulate`"):
        wf.compile([X, Y], chip)(np.eye(4, dtype=np.float32))
    code = f"import warpfold; warpfold.Target('{kind}')"
    hidden = dict.fromkeys(["WARPFOLD_CUDA_DRIVER", "WARPFOLD_HIP_RUNTIME"], "/no/such/driver")
    child = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | hidden, capture_output=True, text=True
    )
    assert f"with no device, name a target such as {chip.name}" in child.stderr


def test_a_model_is_called_with_its_inputs_in_order():
    graph = """<ir_version: 8, opset_import: ["" : 17]>
        net (float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }"""
    model = wf.Model.from_files({"net.onnx": onnx.parser.parse_model(graph).SerializeToString()})
    [y] = model(np.float32([5, 7]), np.float32([1, 2]))
    assert y.tolist() == [4, 5]
    with pytest.raises(wf.InputError, match=r"inputs \['a', 'b'\], but was given 1"):
        model(y)


def test_compile_and_check_take_all_that_they_do_in_cpp():
    kernel = wf.compile(wf.Schedule([Y]), [X, Y], "cpu", verify=True)
    assert kernel(np.eye(4, dtype=np.float32)).tolist() == [1] * 4
    assert wf.check([X, Y], "cpu", verify=True).error == 0
    quick = {"compare": False, "assemble": False, "emulate": True}
    reports = wf.check(lambda target: wf.auto_schedule([X, Y], target), **quick)
    assert [x.target for x in reports] == [x.name for x in wf.representative_targets()]
    assert {(x.error, x.registers) for x in reports} == {(None, None)}
    if gpu := next((x.target for x in reports if x.ran_on == "emulator"), None):
        total = wf.compute("total", [], lambda: wf.fold([X[0, 0]], 999, lambda _, s: [s[0] * 3])[0])
        [fault] = wf.check([X, total], gpu, loop_limit=10, **quick).faults
        assert fault.kind == "runaway"
