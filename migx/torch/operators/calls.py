"""Calls a custom operator with the arguments of a NumPy function, bypassing the dispatcher where it has no effect."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from migx.errors import DTypeError, format_value
from migx.torch.operators.custom_op import OPERATORS

_EAGER_CPU_KEYS = functools.reduce(
    torch.DispatchKeySet.add,
    [getattr(torch.DispatchKey, name) for name in ("AutogradCPU", "AutocastCPU", "ADInplaceOrView", "BackendSelect")],
    torch.DispatchKeySet(torch.DispatchKey.CPU),
).raw_repr()


def are_eager_cpu_tensors(tensors: Sequence[Any]) -> bool:
    """Return whether all are CPU tensors of no subclass, and no compiler, tracer, transform or mode is active."""
    if torch.compiler.is_compiling():
        return False
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for tensor in tensors:
        if type(tensor) is not Tensor:
            return False
        keys |= torch._C._dispatch_keys(tensor).raw_repr()
    return keys | _EAGER_CPU_KEYS == _EAGER_CPU_KEYS


def call_operator(
    name: str, tensors: Sequence[Any], values: tuple[Any, ...], axis_count: int | None = None
) -> Sequence[Tensor]:
    """Return the results of operator `name`. `values` are the options, in the order of its schema.

    A single number for a list is repeated `axis_count` times, by default once for each spatial axis.
    """
    operator = OPERATORS[name]
    if (
        are_eager_cpu_tensors(tensors)
        and forward_ad._current_level < 0
        and not (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors))
    ):
        return operator.kernels.run(tensors, values)
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor) or not (tensor.is_cpu or tensor.is_cuda):
            description = f"one on {tensor.device}" if isinstance(tensor, Tensor) else format_value(type(tensor))
            raise DTypeError(f"{name}: input {index}: expected a CPU or CUDA tensor, got {description}")
    if not torch.compiler.is_dynamo_compiling():
        operator.kernels.get_operation(tensors, values)  # raises migx's errors, before the schema raises PyTorch's
    axis_count = tensors[0].ndim - 2 if axis_count is None else axis_count
    option_types = operator.kernels.option_types
    options = [_convert_option(value, type_, axis_count) for value, type_ in zip(values, option_types, strict=True)]
    if operator.definition.decompose and forward_ad._current_level >= 0:  # no kernel computes these tangents
        return [operator.definition.decompose(*tensors, *options)]
    return operator.dispatch(tensors, options)


def convert_to_builtin(value: Any) -> Any:
    """Convert a tensor, an array or a NumPy scalar to a list or a number."""
    return value.tolist() if isinstance(value, (Tensor, np.ndarray, np.generic)) else value


def _convert_option(value: Any, schema_type: str, axis_count: int) -> Any:
    if value is None or type(value) is str:
        return value
    value = convert_to_builtin(value)
    if "[]" not in schema_type:
        return bool(value) if schema_type.startswith("bool") else value
    is_number = isinstance(value, (int, float, torch.SymInt, torch.SymFloat))
    return [value] * axis_count if is_number else [convert_to_builtin(item) for item in value]
