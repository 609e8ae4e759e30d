"""Runs a call of one of migx's functions on tensors of a GPU."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from migx.device.cache_key import get_cached_operator, make_cache_key, put_cached_operator
from migx.errors import ArgumentError, DTypeError
from migx.gpu.runtime import get_shape, run_operator
from migx.ir import Module
from migx.ops.operation import as_tuple


def call_function(build: Callable[..., Any], values: Sequence[Any], options: tuple[Any, ...], out: Any) -> Any:
    """Run the operator that `build(*values, *options)` returns when parameters of a module replace the tensors."""
    are_tensors = all(isinstance(value, Tensor) for value in values)
    key = make_cache_key(build, b"gpu", (), options) if are_tensors else None
    key = key and (key, *[(tensor.dtype, tensor.shape) for tensor in values])
    if (entry := get_cached_operator(key)) is None:
        module = Module()
        parameters = {
            module.add_parameter(str(index), get_shape(value)): index
            for index, value in enumerate(values)
            if isinstance(value, Tensor)
        }
        arguments = {index: parameter for parameter, index in parameters.items()}
        op, operands = build(*[arguments.get(index, value) for index, value in enumerate(values)], *options)
        # Each operand is the index of a tensor, or an array that `build` made from another value.
        entry = op, [parameters[item] if hasattr(item, "module") else item for item in operands]
        put_cached_operator(key, entry)
    op, operands = entry
    result = run_operator(op, [values[item] if isinstance(item, int) else item for item in operands])
    if out is None:
        return result
    outputs, results = as_tuple(out), as_tuple(result)
    if not all(isinstance(output, Tensor) for output in outputs):
        raise DTypeError(f"{op.name}: out: expected tensors, as the inputs are on a GPU")
    actual, expected = ([(str(get_shape(t)), str(t.device)) for t in tensors] for tensors in (outputs, results))
    if actual != expected:
        raise ArgumentError(f"{op.name}: out: expected {expected}, got {actual}")
    for output, tensor in zip(outputs, results, strict=True):
        output.copy_(tensor)
    return out
