"""The registry of the operators that have GPU kernels, and the cache of their plans."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from migx.arrays import Layout
from migx.device.cache_key import make_layout_key
from migx.device.launch_cache import get_cache_entry, put_cache_entry
from migx.dtypes import Array, DType, as_dtype, get_dtype_name
from migx.errors import ArgumentError, ProgramError
from migx.ops import Operation, TiledOperation
from migx.shape import Shape

# Triton's interpreter runs the kernels on CPU tensors.
DEVICE_TYPE = "cpu" if triton.knobs.runtime.interpret else "cuda"


class GpuPlan(NamedTuple):
    """What an operator needs for all inputs of one layout. `run` takes them, and synchronizes only for NMS."""

    run: Callable[..., Any]
    table_bytes: int = 0


# Takes an operator, the shape of its result (a tuple for several), and its validated inputs, whose values it ignores.
Planner = Callable[..., GpuPlan]
_planners: dict[str, tuple[Planner, Callable[[Any], bool]]] = {}
_captured_plans: set[object] = set()  # a CUDA graph keeps reading their tables


class _CachedPlan:
    """A plan, whose tables were allocated on `stream`, and the other streams that have run it."""

    def __init__(self, plan: GpuPlan, stream: Any) -> None:
        self.plan, self.table_bytes, self.stream = plan, plan.table_bytes, stream
        self.other_streams: set[Any] = set()

    def __del__(self) -> None:
        """`stream` may reuse the tables' memory at once, so it must wait for their readers."""
        for reader in self.other_streams:
            self.stream.wait_stream(reader)


def register_planner(*names: str, supports: Callable[[Any], bool] = lambda _: True) -> Callable[[Planner], Planner]:
    """Register a planner for the operators `names`, or for those instances that `supports` accepts."""

    def register(planner: Planner) -> Planner:
        _planners.update(dict.fromkeys(names, (planner, supports)))
        return planner

    return register


def get_planner(op: Operation) -> Planner:
    """Return the planner of `op`, or raise an error that names it."""
    if op.name not in _planners or not _planners[op.name][1](op):
        raise ProgramError(f"{op} has no GPU kernel; run it on the CPU")
    return _planners[op.name][0]


def run_operator(op: Operation, inputs: Sequence[Any]) -> Any:
    """Run `op` on tensors of one GPU, and return its results there. Arrays among `inputs` are uploaded."""
    if isinstance(op, TiledOperation) and len(inputs) > op.tensor_input_count:
        shapes = [*map(get_shape, inputs)]
        op.compute_shape(shapes)
        values = [*map(download, inputs[op.tensor_input_count :])]
        op, inputs = op.replace_attributes(values, shapes), inputs[: op.tensor_input_count]
    device = select_device(op.name, inputs)
    with enter_device(device):
        tensors = [upload(item, device) for item in inputs]
        key, stream = (op, device, make_layout_key(tensors, Tensor)), _get_current_stream()
        if (cached := get_cache_entry(key)) is None:
            plan = get_planner(op)(op, op.compute_shape([*map(get_shape, tensors)]), *tensors)
            put_cache_entry(key, cached := _CachedPlan(plan, stream))
        if stream != cached.stream:
            cached.other_streams.add(stream)
        if DEVICE_TYPE == "cuda" and torch.cuda.is_current_stream_capturing():
            _captured_plans.add(cached)
        return cached.plan.run(*tensors)


def select_device(label: str, values: Iterable[Any]) -> torch.device:
    """Return the one GPU of the tensors among `values`, or else the current GPU."""
    devices = {item.device for item in values if isinstance(item, Tensor) and item.device.type == DEVICE_TYPE}
    if len(devices) > 1:
        raise ArgumentError(f"{label}: expected tensors on one GPU, got {sorted(map(str, devices))}")
    return devices.pop() if devices else torch.empty(0, device=DEVICE_TYPE).device


def enter_device(device: torch.device) -> Any:
    return torch.cuda.device(device) if DEVICE_TYPE == "cuda" else contextlib.nullcontext()


def _get_current_stream() -> Any:
    return torch.cuda.current_stream() if DEVICE_TYPE == "cuda" else None


def upload_constant(array: Array, device: torch.device) -> Tensor:
    """Upload a few numbers once, however many plans use them, as an upload waits for the GPU."""
    return _upload_bytes(array.tobytes(), array.dtype, device).view(array.shape)


@functools.lru_cache(maxsize=4096)
def _upload_bytes(data: bytes, dtype: DType, device: torch.device) -> Tensor:
    return upload(np.frombuffer(data, dtype), device)


def upload(value: Tensor | Array, device: torch.device) -> Tensor:
    """Return `value` as a tensor on `device`, outside autograd."""
    if isinstance(value, Tensor):
        return value.detach().resolve_neg().to(device)
    data = torch.from_numpy(np.array(value, order="C").reshape(-1).view(np.uint8))  # NumPy has no bfloat16 of its own
    dtype = get_torch_dtype(value.dtype)
    return (data.view(dtype) if value.size else data.new_empty(0, dtype=dtype)).reshape(value.shape).to(device)


def download(value: Tensor | Array) -> Array:
    """Return `value` as an array. This waits for the GPU."""
    if not isinstance(value, Tensor):
        return value
    data = value.detach().resolve_neg().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return data.view(torch.uint8).numpy().view(get_numpy_dtype(value.dtype)).reshape(value.shape)


def get_torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, get_dtype_name(dtype))


def get_numpy_dtype(dtype: torch.dtype) -> DType:
    return as_dtype(str(dtype).removeprefix("torch."))


def get_sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def get_shape(value: Tensor | Array) -> Shape:
    return Shape(get_numpy_dtype(value.dtype), value.shape) if isinstance(value, Tensor) else Shape.of(value)


def get_layout(tensor: Tensor) -> Layout:
    return Layout.from_element_strides(get_numpy_dtype(tensor.dtype), tensor.shape, tensor.stride())
