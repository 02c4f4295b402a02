"""Operators that Warpfold does not know: a file's own functions, and users' converters."""

import numpy as np
import onnx
import pytest

import warpfold as wf

X = np.float32([1, -2, 3])
OPSETS = 'opset_import: ["": 20, "my": 3]'


def function(text, opsets=OPSETS):
    return f'<domain: "my", {opsets}> {text}\n'


def parsed(body, *functions):
    graph = f"g (float[n] x) => (float[n] y) {{ {body} }}\n"
    return onnx.parser.parse_model(f"<ir_version: 10, {OPSETS}> {graph}" + "".join(functions))


def opened(model):
    return wf.Model.from_files({"m.onnx": model.SerializeToString()})


def run(model):
    return opened(model).run({"x": X})[0].tolist()


LEAK = function(
    "Leak <slope: float = 0.5> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }"
)


def test_attributes_are_passed_down_and_have_defaults():
    twice = function(
        """Twice <by> (x) => (y) {
            t = my.Leak <slope: float = @by> (x)
            y = my.Leak <slope: float = @by> (t)
        }"""
    )
    assert run(parsed("t = my.Twice <by = 3.0> (x) y = Add(t, t)", LEAK, twice)) == [2, -36, 6]
    assert run(parsed("y = my.Twice (x)", LEAK, twice)) == [1, -0.5, 3]


def test_a_function_has_its_own_opset_absent_inputs_and_branches():
    old = function("Sum (x) => (y) { y = ReduceSum <axes = [0]> (x) }", 'opset_import: ["": 11]')
    choose = function("""Choose (x, low, high) => (y, same) {
        always = Constant <value = bool {1}> ()
        y = If (always) <then_branch = a () => (t) { t = Clip(x, low, high) },
                         else_branch = b () => (t) { t = Neg(x) }>
        same = Identity(x)
    }""")
    body = "t = my.Sum(x) low = Squeeze(t) y = my.Choose(x, low)"
    assert run(parsed(body, old, choose)) == [2, 2, 3]


def test_overloads():
    model = parsed(
        "y = my.F(x)", *(function(f"F (x) => (y) {{ y = {op}(x) }}") for op in ("Neg", "Abs"))
    )
    with pytest.raises(wf.InputError, match=r'"my\.F" is defined twice'):
        opened(model)
    model.functions[1].overload = model.graph.node[0].overload = "size"
    assert run(model) == [1, 2, 3]


def chain(depth, body):
    calls = [function(f"F{k} (x) => (y) {{ {body.format(k + 1)} }}") for k in range(depth)]
    return parsed("y = my.F0(x)", *calls, function(f"F{depth} (x) => (y) {{ y = Neg(x) }}"))


def test_recursion_depth_and_growth_are_refused():
    assert run(chain(60, "y = my.F{0}(x)")) == [-1, 2, -3]
    with pytest.raises(wf.InputError, match="nested over 64 deep"):
        opened(chain(70, "y = my.F{0}(x)"))
    with pytest.raises(wf.InputError, match="over 262144 nodes"):
        opened(chain(40, "t = my.F{0}(x) y = my.F{0}(t)"))
    with pytest.raises(wf.InputError, match=r'"my\.F0" calls itself'):
        opened(chain(3, "y = my.F0(x)"))


def test_errors_name_the_call_and_the_node_inside():
    pick = function("Pick (x) => (y) { i = Cast <to = 7> (x) [row] y = Gather(x, i) }")
    with pytest.raises(wf.InputError, match=r"in outer/row: .*out of range"):
        run(parsed("[outer] y = my.Pick(x)", pick))
    one = "i = ReduceMax <keepdims = 0> (x) j = Cast <to = 7> (i) [one] y = Gather(x, j)"
    with pytest.raises(wf.InputError, match=r"in one: .*out of range"):
        run(parsed(one))
    unknown = function("F (x) => (y) { t = my.G(x) y = my.G(t) }")
    with pytest.raises(
        wf.InputError, match=r'my\.G: .*not supported \(node 0 "a/my\.G" and 3 more'
    ):
        opened(parsed("[a] t = my.F(x) y = my.F(t)", unknown))


@pytest.fixture
def register():
    yield lambda converter: wf.register_onnx_converter("my", "Leak", converter)
    wf.register_onnx_converter("my", "Leak", None)


def test_a_registered_converter_comes_before_a_function(register):
    seen = []

    def convert(builder, node):
        x, absent = node.inputs
        seen.append((node.name, node.opset, node.outputs, absent, node.attributes["words"]))
        table = builder.constant(node.attributes["table"])
        by = node.attributes["slope"]
        return wf.compute("leak", x.shape, lambda i: x[i] * by + table[i % 2])

    model = parsed(
        '[n] y = my.Leak <slope = 2.0, table = float[2] {10, 20}, words = ["a"]> (x, "")'
    )
    register(convert)
    early = opened(model)
    assert run(parsed("y = Neg(x)", LEAK)) == [-1, 2, -3]
    model.functions.extend(parsed("y = Neg(x)", LEAK).functions)
    assert run(model) == [12, 16, 16]
    assert seen == [("n", 3, 1, None, ["a"])]
    register(None)
    assert early.run({"x": X[:2]})[0].tolist() == [12, 16]
    assert run(parsed("y = my.Leak(x)", LEAK)) == [1, -1, 3]


def test_a_converters_faults_are_reported(register):
    model = parsed("[n] y = my.Leak(x)")
    for converter, error, message in [
        (lambda builder, node: builder.softmax(node.inputs[0], 5), wf.InputError, r'"n" \(my.Leak'),
        (lambda _, node: [], wf.InputError, "gave no output 0"),
        (lambda _, node: 7, wf.InputError, "must return a Tensor"),
        (lambda _, node: node.attributes["absent"], KeyError, "absent"),
    ]:
        register(converter)
        with pytest.raises(error, match=message):
            run(model)
