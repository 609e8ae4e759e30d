"""ONNX's backend interface, for the models that `parse_onnx` supports. It does not use ONNX Runtime."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from migx.errors import ArgumentError, Error, ProgramError
from migx.onnx.graph import parse_onnx


class BackendRep(base.BackendRep):
    """A parsed model, as `prepare` returns it. `program` is its `Program`."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.program = parse_onnx(model)
        self._outputs_type = base.namedtupledict("Outputs", [output.name for output in model.graph.output])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run the model, and return its outputs as a tuple that can also be indexed by name.

        `inputs` is a dict by name, a list in the model's input order, or a single array. `kwargs` are ignored.
        """
        if not isinstance(inputs, Mapping):
            names, arrays = self.program.get_parameter_names(), [inputs] if isinstance(inputs, np.ndarray) else inputs
            if len(arrays) != len(names):
                raise ProgramError(f"run: expected {len(names)} inputs, {names}, got {len(arrays)}")
            inputs = dict(zip(names, arrays, strict=True))
        return self._outputs_type(*self.program.run(inputs))


def supports_device(device: str) -> bool:
    """Return whether migx runs on `device`: only "CPU", optionally with an index, as in "CPU:0"."""
    return device.partition(":")[0] == "CPU"


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    """Return whether `prepare` accepts `model` and `device`. `kwargs` are ignored."""
    try:
        prepare(model, device)
    except Error:
        return False
    return True


def prepare(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
    """Parse `model` for repeated runs. `device` must be "CPU", and `kwargs` are ignored."""
    if not supports_device(device):
        raise ArgumentError(f"prepare: device: expected 'CPU', got {device!r}")
    return BackendRep(model)


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    """Parse `model`, run it once on `inputs` (see `BackendRep.run`) and return its outputs."""
    return prepare(model, device).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
) -> tuple[Any, ...]:
    """Run `node` on `inputs`, a list with one array per non-empty input name, and return its outputs.

    The keyword `opset_version` selects the opset, by default the newest. `outputs_info` is ignored.
    """
    feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
    graph = helper.make_graph(
        [node],
        "node",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in node.output if name],
    )
    opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
    return run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device)
