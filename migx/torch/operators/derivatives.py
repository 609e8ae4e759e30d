"""The derivatives of all custom operators, in both modes.

`torch.library.register_autograd` supports neither forward mode nor `torch.func`. As in ATen's own autograd kernels, a
node is instead attached to results that were computed below autograd, at one level of `torch.func` at a time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from migx.errors import ArgumentError

if TYPE_CHECKING:
    from migx.torch.operators.custom_op import CustomOperator


def attach_derivatives(
    operator: CustomOperator, tensors: Sequence[Tensor], values: tuple[Any, ...], results: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Return `results` with a gradient function and tangents, if `tensors` require them."""
    function: Any = MigxGradient if operator.is_gradient else MigxOperator
    with enable_single_level_autograd_function():
        return function.apply((operator, values, results), *tensors)


class MigxOperator(_SingleLevelFunction):
    """The node of a forward operator."""

    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return _save_call(ctx, call, (), tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        operator, tensors, values = ctx.operator, _restore_tensors(ctx), ctx.values
        definition = operator.definition
        if definition.compute_gradient:
            return None, definition.compute_gradient(gradients[0], *tensors, **operator.kernels.name_options(values))
        if definition.has_wrt_option:
            needs_gradients = ctx.needs_input_grad[1:]
            values = *values, "both" if all(needs_gradients) else definition.tensor_names[needs_gradients.index(True)]
        indices = operator.adjoint.kernels.select_variables(range(len(tensors) - definition.constant_count), values)
        results = dict(zip(indices, operator.adjoint.dispatch([gradients[0], *tensors], values), strict=True))
        return None, *map(results.get, range(len(tensors)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        _require_linear(ctx, "forward mode")
        variables, _ = ctx.operator.definition.split_constants(tangents[1:])
        return _apply_linear_part(ctx, ctx.operator, [*variables, *_get_constants(ctx)])


class MigxGradient(_SingleLevelFunction):
    """The node of a gradient operator. That of a linear operator is its adjoint, and reads only the input's layout."""

    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return _save_call(ctx, call, tensors[:1], tensors[1:])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        if ctx.operator.definition.decompose:
            return None, *_differentiate_decomposition(ctx, gradients)
        _require_linear(ctx, "a second derivative")
        [result] = _apply_linear_part(ctx, ctx.operator.adjoint, [*gradients, *_get_constants(ctx)])
        return None, result, *[None] * (len(ctx.needs_input_grad) - 2)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        _require_linear(ctx, "forward mode")
        return _apply_linear_part(ctx, ctx.operator, [tangents[1], *_restore_tensors(ctx)])


def _save_call(ctx: Any, call: Any, dy: Sequence[Tensor], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Save the inputs, and return the results. Of a linear operator's variables, only the layouts are saved."""
    ctx.operator, ctx.values, results = call
    definition = ctx.operator.definition
    ctx.is_linear = definition.is_linear(ctx.operator.kernels.name_options(ctx.values))
    if ctx.is_linear:
        variables, constants = definition.split_constants(tensors)
        ctx.layouts = [(t.shape, t.dtype, t.device, suggest_memory_format(t)) for t in variables]
        ctx.save_for_backward(*constants)
        ctx.save_for_forward(*constants)
    else:
        ctx.save_for_backward(*dy, *tensors)
    return tuple(results)


def _get_constants(ctx: Any) -> list[Tensor]:
    return [tensor.detach() for tensor in ctx.saved_tensors]


def _restore_tensors(ctx: Any) -> Sequence[Tensor]:
    """Return the inputs. The variables of a linear operator are placeholders, whose values are never read."""
    if not ctx.is_linear:
        return ctx.saved_tensors
    variables = [
        torch.empty(shape, dtype=dtype, device=device, memory_format=memory_format)
        for shape, dtype, device, memory_format in ctx.layouts
    ]
    return [*variables, *_get_constants(ctx)]


def _apply_linear_part(ctx: Any, operator: CustomOperator, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Run `operator` without its constant term, `extrapolation_value`."""
    options = operator.kernels.name_options(ctx.values)
    values = tuple(0.0 if name == "extrapolation_value" else value for name, value in options.items())
    with forward_ad._set_fwd_grad_enabled(True):  # otherwise an enclosing `torch.func.jvp` would get zeros
        return tuple(operator.dispatch(tensors, values))


def _differentiate_decomposition(ctx: Any, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
    kernels = ctx.operator.kernels
    options = kernels.name_options(ctx.values)
    options.pop("wrt", None)

    def compute_gradients(dy: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        compute_vjp = torch.func.vjp(lambda *inputs: kernels.definition.decompose(*inputs, **options), *tensors)[1]
        return tuple(kernels.select_variables(compute_vjp(dy), ctx.values))

    return torch.func.vjp(compute_gradients, *ctx.saved_tensors)[1](tuple(gradients))


def _require_linear(ctx: Any, feature: str) -> None:
    if not ctx.is_linear:
        options = ctx.operator.kernels.name_options(ctx.values)
        advice = f" for mode={options['mode']!r}; use 'avg'" if "sampling_ratio" in options else ""
        raise ArgumentError(f"{ctx.operator.definition.name}: {feature} is not implemented{advice}")
