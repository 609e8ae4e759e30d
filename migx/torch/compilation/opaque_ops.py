"""Custom operators that only call the ATen operator of the same name, so that Inductor cannot decompose it.

At run time that call reaches migx's override, or PyTorch's kernel if migx is disabled or falls back.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from migx.torch.upsampling import OPERATORS as UPSAMPLING_OPERATORS

aten = torch.ops.aten
_library: Any = torch.library.Library("migx", "FRAGMENT")  # type: ignore[no-untyped-call]
OPAQUE_OPS: dict[str, Any] = {}  # by the name of the ATen operator


def _select_memory_format(source: Tensor | None) -> torch.memory_format:
    """Unlike PyTorch's choice, this ignores the strides of axes of length 1, which Inductor does not preserve."""
    if source is None or source.ndim < 4 or source.shape[1] == 1 or math.prod(source.shape[2:]) == 1:
        return torch.contiguous_format
    channels_last = torch.channels_last if source.ndim == 4 else torch.channels_last_3d
    return channels_last if source.stride(1) == 1 else torch.contiguous_format


def _define(name: str, format_source_index: int | None, infer_shape: Callable[..., Any] | None = None) -> Any:
    """Results have the memory format of the argument at `format_source_index`, or are contiguous.

    `infer_shape` replaces PyTorch's fake kernel, as some do not take symbolic sizes.
    """
    aten_op, opaque_name = getattr(aten, name).default, f"aten_{name.lstrip('_')}"

    def create_fake(*args: Any) -> Any:
        return args[0].new_empty(infer_shape(*args)) if infer_shape else aten_op(*args)

    def call_and_convert(call: Callable[..., Any], convert: Callable[..., Tensor], *args: Any) -> Any:
        memory_format = _select_memory_format(None if format_source_index is None else args[format_source_index])
        result = call(*args)
        if isinstance(result, tuple):
            return tuple(convert(tensor, memory_format=memory_format) for tensor in result)
        return convert(result, memory_format=memory_format)

    # A flexible layout lets Inductor keep the channels-last tensors of its convolutions.
    schema = str(aten_op._schema).replace(f"aten::{name}", opaque_name, 1)
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    _library.impl(opaque_name, functools.partial(call_and_convert, aten_op, Tensor.contiguous), "CPU")
    OPAQUE_OPS[name] = op = getattr(torch.ops.migx, opaque_name).default
    torch.library.register_fake(op, functools.partial(call_and_convert, create_fake, torch.empty_like), lib=_library)
    return op


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """The partitioner keeps only the tensors that the backward graph reads."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    ctx.options = inputs[len(tensors) :]
    ctx.save_for_backward(*tensors, *(output[1:] if isinstance(output, tuple) else ()))


def _differentiate_upsampling(backward_op: Any, ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    output_size, *options = ctx.options
    return backward_op(dy, output_size, ctx.saved_tensors[0].shape, *options), *[None] * len(ctx.options)


def _differentiate_pooling(backward_op: Any, ctx: Any, dy: Tensor, *_: Any) -> tuple[Any, ...]:
    x, *indices = ctx.saved_tensors
    return backward_op(dy, x, *ctx.options, *indices), *[None] * len(ctx.options)


def _differentiate_grid_sample(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    """Inductor does not decompose this gradient."""
    gradients = aten.grid_sampler_2d_backward(dy, *ctx.saved_tensors, *ctx.options, ctx.needs_input_grad[:2])
    return *gradients, *[None] * len(ctx.options)


def _set_derivative(op: Any, derivative: Callable[..., Any], *backward_op: Any) -> None:
    backward = functools.partial(derivative, *backward_op)
    torch.library.register_autograd(op, backward, setup_context=_save_inputs, lib=_library)


def _define_all() -> None:
    _set_derivative(_define("grid_sampler_2d", None), _differentiate_grid_sample)
    for name in UPSAMPLING_OPERATORS:
        op = _define(name, 0, lambda x, output_size, *_: (*x.shape[:2], *output_size))
        backward_op = _define(f"{name}_backward", 0, lambda dy, output_size, input_size, *_: input_size)
        _set_derivative(op, _differentiate_upsampling, backward_op)
    for rank in 2, 3:
        _define(f"max_pool{rank}d", 0)
        for name in f"avg_pool{rank}d", f"max_pool{rank}d_with_indices":
            backward_op = _define(f"{name}_backward", 1, lambda dy, x, *_: x.shape)
            _set_derivative(_define(name, 0), _differentiate_pooling, backward_op)


_define_all()
