"""ONNX's standard backend interface. It needs the packages onnx and numpy."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, defs, helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from ._core import Array, Error, InputError, Target
from ._model import Model

# The types from UINT4, which is 21, on cross a model's ports as bytes.
_SMALL_TYPES = {
    code: helper.tensor_dtype_to_np_dtype(code)
    for code in helper.get_all_tensor_dtypes()
    if code >= 21
}


def _to_port(x: Any) -> Any:
    if np.isscalar(x):
        x = np.asarray(x)
    is_small = isinstance(x, np.ndarray) and x.dtype in _SMALL_TYPES.values()
    return x.view(np.uint8) if is_small else x


def _from_port(y: Any, code: int) -> Any:
    if isinstance(y, Array):
        y = np.asarray(y)
    return y.view(_SMALL_TYPES[code]) if code in _SMALL_TYPES and isinstance(y, np.ndarray) else y


def _target_of(device: str) -> str:
    """The number in "CUDA:1" is dropped, as a model runs where its inputs are."""
    return re.sub(r":\d+$", "", device.lower())


class WarpfoldRep(BackendRep):
    """A model that is ready to run."""

    def __init__(self, model: Model, output_types: Sequence[int] = ()) -> None:
        self.model = model
        self._output_types = output_types or [0] * len(model.output_names)
        self._results = namedtupledict("Outputs", model.output_names)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Takes a tensor, a sequence of them in order, or a mapping by name."""
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, Sequence) else [inputs]
            names = [port.name for port in self.model.inputs]
            if len(given) != len(names):
                raise InputError(f"the model takes the inputs {names}, but was given {len(given)}")
            inputs = dict(zip(names, given, strict=True))
        outputs = self.model.run({name: _to_port(x) for name, x in inputs.items()})
        if all(isinstance(x, (np.ndarray, np.generic, int, float)) for x in inputs.values()):
            outputs = list(map(_from_port, outputs, self._output_types))
        results: tuple[Any, ...] = tuple.__new__(self._results, outputs)
        return results


class WarpfoldBackend(Backend):
    """A device is "CPU", "CUDA", "CUDA:1" or any target. On a GPU, the tensors are on that GPU."""

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **_: Any) -> WarpfoldRep:
        """Reads a model, which is compiled when it first runs."""
        return WarpfoldRep(
            Model.from_files({"model.onnx": model.SerializeToString()}, _target_of(device)),
            [output.type.tensor_type.elem_type for output in model.graph.output],
        )

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Runs one node as a model of its own."""
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        given = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", options.get("opset_version", defs.onnx_opset_version()))
        graph = helper.make_graph([node], "node", given, results)
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether such a device is present."""
        try:
            return Target(_target_of(device)).has_device
        except Error:
            return False


prepare = WarpfoldBackend.prepare
run_model = WarpfoldBackend.run_model
run_node = WarpfoldBackend.run_node
supports_device = WarpfoldBackend.supports_device
is_compatible = WarpfoldBackend.is_compatible
