"""Programs on a GPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from migx import passes
from migx.device import Device
from migx.errors import DTypeError
from migx.gpu.runtime import download, enter_device, get_numpy_dtype, get_planner, run_operator, select_device, upload
from migx.ir import Instruction, Module
from migx.ir.executable import TraceCallback, apply_passes
from migx.ir.feeds import validate_feeds
from migx.ir.instruction import Literal
from migx.ir.target import Kernel, Pass
from migx.ops import GetTupleElem, Operation
from migx.ops.operation import as_tuple


@dataclass(frozen=True)
class GpuTarget:
    """Runs instructions on the GPU of the feeds, except those that are placed on a `Device`: they run on its CPU."""

    device: Device | None = None

    @property
    def passes(self) -> Sequence[Pass]:
        return (
            passes.eliminate_dead_code,
            passes.fold_constants,
            passes.eliminate_common_subexpressions,
            passes.eliminate_dead_code,
        )

    def kernel(self, op: Operation) -> Kernel:
        if isinstance(op, GetTupleElem):
            return lambda args: args[0][op.index]
        get_planner(op)
        return lambda args: run_operator(op, args)

    def create_executable(self, module: Module) -> "GpuExecutable":
        return GpuExecutable(module, self)


class GpuExecutable:
    """An `Executable` whose values are tensors. PyTorch's allocator reuses their memory."""

    def __init__(self, source_module: Module, target: GpuTarget) -> None:
        self.target, self.version, self.module = target, source_module.version, apply_passes(source_module, target)
        self._kernels = {
            item: target.kernel(item.op) if item.device is None or isinstance(item.op, GetTupleElem) else None
            for item in self.module
            if isinstance(item.op, Operation)
        }
        self._last_readers = {operand: reader for reader in self._kernels for operand in reader.inputs}
        # A parameter or a literal stays on the host unless a GPU kernel reads it as a tensor, or it is a result.
        self._uploaded = set(self.module.returns).union(
            *(
                item.inputs[: getattr(item.op, "tensor_input_count", None)]
                for item in self._kernels
                if item.device is None
            )
        )
        self._literals: dict[torch.device, dict[Instruction, Any]] = {}

    def run(self, feeds: Any, watch: TraceCallback | None = None) -> list[Any]:
        """Return tensors on the GPU, or arrays for the results of placed instructions."""
        inputs, returns = self._validate_feeds(feeds), self.module.returns
        device = select_device("run", inputs.values())
        if device not in self._literals:
            literals = {item: item.op.value for item in self.module if isinstance(item.op, Literal)}
            self._literals[device] = self._upload_values(literals, device)
        values = self._literals[device] | self._upload_values(inputs, device)
        owned_storages = {value.untyped_storage().data_ptr() for value in values.values() if isinstance(value, Tensor)}
        with enter_device(device):
            for instruction, kernel in self._kernels.items():
                args = [values[operand] for operand in instruction.inputs]
                values[instruction] = kernel(args) if kernel else _run_on_cpu(instruction, args)
                if watch is not None:
                    watch(instruction, args, values[instruction])
                for operand in set(instruction.inputs).difference(returns):
                    if self._last_readers[operand] is instruction:
                        del values[operand]
        return [_copy_if_shared(result, owned_storages) for item in returns for result in as_tuple(values[item])]

    def _validate_feeds(self, feeds: Any) -> dict[Instruction, Any]:
        """Return the tensor or the array of each parameter. An array without memory stands in for each tensor."""
        parameters, tensors = self.module.parameters, {}
        shapes = {name: parameter.tensor_shape for name, parameter in parameters.items()}
        if isinstance(feeds, Mapping):
            tensors, feeds = {name: feeds[name] for name in shapes if isinstance(feeds.get(name), Tensor)}, dict(feeds)
        for name, tensor in tensors.items():
            if get_numpy_dtype(tensor.dtype) != shapes[name].dtype:
                raise DTypeError(f"run: parameter {name!r}: expected type {shapes[name].dtype}, got {tensor.dtype}")
            feeds[name] = np.broadcast_to(np.zeros((), shapes[name].dtype), tensor.shape)
        arrays = zip(shapes, validate_feeds(shapes, feeds), strict=True)
        return {parameters[name]: tensors.get(name, array) for name, array in arrays}

    def _upload_values(self, values: Mapping[Instruction, Any], device: torch.device) -> dict[Instruction, Any]:
        return {item: upload(value, device) if item in self._uploaded else value for item, value in values.items()}


def _run_on_cpu(instruction: Any, args: Sequence[Any]) -> Any:
    with instruction.device:
        return instruction.op.run([*map(download, args)])


def _copy_if_shared(result: Any, owned_storages: set[int]) -> Any:
    """No result shares memory with a feed, a literal or an earlier result."""
    if not isinstance(result, Tensor):
        return result
    is_shared = result.untyped_storage().data_ptr() in owned_storages
    owned_storages.add(result.untyped_storage().data_ptr())
    return result.clone() if is_shared else result
