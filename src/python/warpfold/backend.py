"""ONNX's standard backend interface. It needs the packages onnx and numpy."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, defs, helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from ._core import Error, InputError, Target
from ._model import Model


def _target_of(device: str) -> str:
    """The number in "CUDA:1" is dropped, as a model runs where its inputs are."""
    return re.sub(r":\d+$", "", device.lower())


class WarpfoldRep(BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._results = namedtupledict("Outputs", model.output_names)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Takes a tensor, a sequence of them in order, or a mapping by name."""
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, Sequence) else [inputs]
            names = [port.name for port in self.model.inputs]
            if len(given) != len(names):
                raise InputError(f"the model takes the inputs {names}, but was given {len(given)}")
            inputs = dict(zip(names, given, strict=True))
        tensors = {name: np.asarray(x) if np.isscalar(x) else x for name, x in inputs.items()}
        outputs = self.model.run(tensors)
        values = outputs if tensors else map(np.from_dlpack, outputs)
        results: tuple[Any, ...] = tuple.__new__(self._results, values)
        return results


class WarpfoldBackend(Backend):
    """A device is "CPU", "CUDA", "CUDA:1" or any target. On a GPU, the tensors are on that GPU."""

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **_: Any) -> WarpfoldRep:
        return WarpfoldRep(
            Model.from_files({"model.onnx": model.SerializeToString()}, _target_of(device))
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
        try:
            return Target(_target_of(device)).has_device
        except Error:
            return False


prepare = WarpfoldBackend.prepare
run_model = WarpfoldBackend.run_model
run_node = WarpfoldBackend.run_node
supports_device = WarpfoldBackend.supports_device
is_compatible = WarpfoldBackend.is_compatible
