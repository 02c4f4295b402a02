"""Ways to call a peer on a problem's buffers. Each gives an entry for Operator.peers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .problem import Binder, Problem
from .timing import Call

PYTORCH, COMPILED, NUMPY, ONNX_RUNTIME = "PyTorch", "torch.compile", "NumPy", "ONNX Runtime"
OPSET = 23
# The peers that a GPU host has.
GPU_PEERS = (PYTORCH, COMPILED, "Triton")

Peers = dict[str, Binder]


def bind_function(
    function: Callable[..., Any], problem: Problem, tensors: list[Any], out: bool
) -> Call:
    inputs, outputs = tensors[: len(problem.inputs)], tensors[len(problem.inputs) :]
    keywords: dict[str, Any] = dict(problem.case.settings)
    if out:
        keywords["out"] = outputs[0] if len(outputs) == 1 else tuple(outputs)
    return lambda: function(*inputs, **keywords)


def pytorch(function: Callable[..., Any], *, out: bool = True) -> Peers:
    """The function takes the inputs, the case's settings and, if `out`, that keyword."""
    return {PYTORCH: lambda problem, _: bind_function(function, problem, problem.tensors, out)}


def numpy(function: Callable[..., Any], *, out: bool = True) -> Peers:
    """As for pytorch(), on arrays."""
    return {
        NUMPY: lambda problem, _: bind_function(
            function, problem, [tensor.numpy() for tensor in problem.tensors], out
        )
    }


def compiled(function: Callable[..., Any]) -> Peers:
    """It allocates its result: `out=` would cost it a copy."""

    def bind(problem: Problem, _: int) -> Call:
        torch.compiler.reset()  # Past a few shapes it would quietly stop compiling.
        settings = problem.case.settings
        fused = torch.compile(lambda *x: function(*x, **settings), dynamic=False, fullgraph=True)
        return lambda: fused(*problem.inputs)

    return {COMPILED: bind}


class OnnxGraph:
    """Nodes over a problem's inputs, whose names are in `inputs`."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.inputs = [f"x{position}" for position in range(len(problem.inputs))]
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def constant(self, value: Any) -> str:
        """From a tensor, or from a number or a list: i64 for integers, else f32."""
        from onnx import numpy_helper

        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(torch.as_tensor(value).numpy(), name))
        return name

    def node_with_outputs(
        self, kind: str, count: int, *inputs: str, **attributes: Any
    ) -> list[str]:
        from onnx import helper

        outputs = [f"n{len(self.nodes)}_{position}" for position in range(count)]
        self.nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.node_with_outputs(kind, 1, *inputs, **attributes)[0]


def onnx_runtime(build: Callable[..., str | Sequence[str]]) -> Peers:
    """`build` takes an OnnxGraph and the case's settings, and returns the outputs' names."""

    def bind(problem: Problem, threads: int) -> Call:
        import onnxruntime
        from onnx import helper

        graph = OnnxGraph(problem)
        built = build(graph, **problem.case.settings)
        outputs = [built] if isinstance(built, str) else list(built)
        tensors = dict(zip([*graph.inputs, *outputs], problem.tensors, strict=True))
        inputs = [name for name in graph.inputs if any(name in node.input for node in graph.nodes)]
        types = {
            name: helper.np_dtype_to_tensor_dtype(t.numpy().dtype) for name, t in tensors.items()
        }
        ends = [
            [
                helper.make_tensor_value_info(name, types[name], tensors[name].shape)
                for name in names
            ]
            for names in (inputs, outputs)
        ]
        model = helper.make_model(
            helper.make_graph(graph.nodes, "case", *ends, graph.constants),
            ir_version=10,
            opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)],
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        binding = session.io_binding()
        for names, attach in ((inputs, binding.bind_input), (outputs, binding.bind_output)):
            for name in names:
                attach(
                    name,
                    "cpu",
                    0,
                    types[name],
                    tuple(tensors[name].shape),
                    tensors[name].data_ptr(),
                )
        return lambda: session.run_with_iobinding(binding)

    return {ONNX_RUNTIME: bind}
