"""Runs an operator on arrays, or adds it to the module of its input instructions."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

from migx.arrays import are_same_objects, as_array
from migx.device import Device, get_active_device
from migx.device.cache_key import make_cache_key
from migx.device.launch_cache import get_cache_entry
from migx.dtypes import Array
from migx.errors import ArgumentError, DTypeError, Error, format_value
from migx.ir import Instruction
from migx.ops import Identity, Operation, TiledOperation
from migx.ops.attributes import Check, is_sequence
from migx.ops.operation import as_tuple
from migx.shape import Shape

Operand = Array | Instruction
OperatorCall = tuple[TiledOperation, Sequence[Operand]]
# Validates a function's tensors and options, and returns the operator and its inputs. It runs for each new shape, so it
# gets the operator from `get_or_create_operator`.
Builder = Callable[..., OperatorCall]


def dispatch_call(build: Builder, tensors: tuple[Any, ...], options: tuple[Any, ...], out: Any) -> Any:
    """Run the operator from `build(*tensors, *options)`, or add it to a module. A cache hit skips `build`."""
    key = make_cache_key(build, get_active_device().key, tensors, options)
    if key is None and any(map(is_gpu_tensor, tensors)):
        return importlib.import_module("migx.gpu").call_function(build, tensors, options, out)
    if key is None and (arrays := _import_dlpack(tensors)):
        key = make_cache_key(build, get_active_device().key, tensors := arrays, options)
    launch = get_cache_entry(key)
    if launch is not None:
        if out is None:
            return launch.run(tensors)
        if launch.can_write_to(tensors, outputs := as_tuple(out)):
            return launch.run(tensors, outputs)
    op, operands = build(*tensors, *options)
    if key is not None and are_same_objects(operands, tensors):
        return op.run(operands, out, key)
    return run_operator(op, operands, out)


def run_operator(op: TiledOperation, operands: Sequence[Operand], out: Any = None) -> Any:
    """Run `op` on arrays, or add it to the module of its instructions."""
    if Instruction in map(type, operands):
        if out is not None:
            raise ArgumentError(f"{op.name}: out: supported only for array inputs; a program allocates its own results")
        return add_to_module(op, operands)
    return op.run(operands, out)


def is_gpu_tensor(value: Any) -> bool:
    return getattr(value, "is_cuda", False) is True


def _import_dlpack(tensors: tuple[Any, ...]) -> tuple[Array, ...]:
    """Return DLPack `tensors` as arrays, which have cache keys. On failure return (); the builder reports the error."""
    try:
        return tuple(as_array(t, "") for t in tensors) if all(hasattr(t, "__dlpack__") for t in tensors) else ()
    except Error:
        return ()


def add_to_module(op: Operation, operands: Sequence[Operand]) -> Any:
    """Add `op` to the module of the instructions in `operands`, with arrays as literals, and return its results."""
    module = next(item.module for item in operands if isinstance(item, Instruction))
    results = module.results_of(module.add_with_literals(op, operands))
    return results if len(results) > 1 else results[0]


def as_operand(value: Any, label: str) -> Operand:
    """Return an instruction unchanged, and convert any other `value` to an array."""
    return value if type(value) is Instruction else as_array(value, label)


def get_shape(operand: Operand) -> Shape:
    return operand.tensor_shape if isinstance(operand, Instruction) else Shape.of(operand)


def get_rank(operand: Operand) -> int:
    return operand.tensor_shape.ndim if isinstance(operand, Instruction) else operand.ndim


def expand_per_axis[T](label: str, value: Any, axis_count: int, check: Check[T]) -> tuple[T, ...]:
    """Return `axis_count` values validated by `check`. A scalar `value` is repeated for every axis."""
    values = [check(label, item) for item in value] if is_sequence(value) else [check(label, value)] * axis_count
    if len(values) != axis_count:
        raise ArgumentError(f"{label}: expected one value for each of {axis_count} axes, got {format_value(value)}")
    return tuple(values)


def to_device(t: Any, device: Device) -> Any:
    """Return an instruction that transfers the instruction `t` to `device`.

    An array belongs to no device, so it is returned without a transfer.
    """
    if not isinstance(device, Device):
        raise DTypeError(f"to_device: device: expected a Device, got {format_value(device)}")
    if not isinstance(t, Instruction):
        return as_array(t, "to_device: t")
    with device:
        return t.module.add_instruction(Identity(), [t])
