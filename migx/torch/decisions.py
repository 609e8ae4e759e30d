"""Dispatch decisions: how to run, or why to fall back for, all calls with the same layouts and options."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from migx.arrays import is_innermost_axis
from migx.ops import TiledOperation
from migx.torch.fallback import require_supported
from migx.torch.tensor_launch import TensorLaunch, TensorLayout, convert_dtype, copy_to_format, create_dense_layout


@dataclass(slots=True)
class DispatchDecision:
    """The result of a `DispatchRule`. It is cached, because deciding takes longer than a small call.

    Both the rule and `call` may raise `UnsupportedCall`.
    """

    call: Callable[..., Any] | str  # a function of PyTorch's arguments, or the fallback reason
    launch: TensorLaunch | None = None  # the one that `call` runs
    is_cacheable: bool = True

    @property
    def table_bytes(self) -> int:
        return 0 if self.launch is None else self.launch.kernel_launch.table_bytes


DispatchRule = Callable[..., DispatchDecision]  # takes the arguments of PyTorch's operator


def create_forward_decision(
    op: TiledOperation, x: TensorLayout, result_format: torch.memory_format
) -> DispatchDecision:
    """Return the decision to run `op` on tensors with the layout `x`.

    Kernels preserve the axis order of `x`. If `result_format` differs, the smaller of `x` and the result is copied.
    """
    layout: Any = x.convert()
    launch = None
    if x.dense_format is not None or op.ensure_layouts([layout])[0] is layout:
        launch = TensorLaunch(op, [layout], result_format)
        if launch.has_result_format:
            return DispatchDecision(_create_runner(launch), launch)
    if launch is None or (layout.nbytes < launch.kernel_launch.outputs[0].nbytes and x.dense_format != result_format):
        launch = TensorLaunch(op, [create_dense_layout(layout.dtype, x.shape, result_format)], result_format)
        run_dense = _create_formatting_runner(launch, result_format)
        return DispatchDecision(lambda x, *_: run_dense(copy_to_format(x, result_format)), launch)
    return DispatchDecision(_create_formatting_runner(launch, result_format), launch)


def create_backward_decision(
    op: TiledOperation,
    dy: TensorLayout,
    input_shape: Sequence[int],
    result_format: torch.memory_format,
    *indices: Tensor,
) -> DispatchDecision:
    """Return the decision to run a gradient operator that does not read the forward input, of shape `input_shape`.

    `indices` holds the argmax indices, if PyTorch passes them as its last argument.
    """
    dtype = convert_dtype(dy.dtype)
    x = create_dense_layout(dtype, input_shape, result_format)
    # With one channel or one pixel, x is dense in both memory formats, and the kernel takes it as contiguous.
    memory_format = result_format if is_innermost_axis(x, 1) else torch.contiguous_format
    dy_layout: Any = dy.convert()
    if not indices and op.ensure_layouts([dy_layout, x])[0] is dy_layout:  # type: ignore[list-item]
        launch = TensorLaunch(op, [dy.convert(), x], result_format)
        return DispatchDecision(launch.run_gradient, launch)
    layouts = [create_dense_layout(dtype, dy.shape, memory_format), x]
    layouts += [create_dense_layout(convert_dtype(t.dtype), t.shape, memory_format) for t in indices]
    launch = TensorLaunch(op, layouts, result_format)

    def run_backward(dy: Tensor, *_: Any) -> Tensor:
        return launch.run_gradient(copy_to_format(dy, memory_format))

    def run_backward_with_indices(dy: Tensor, *args: Any) -> Tensor:
        dy = dy.contiguous(memory_format=memory_format)
        return launch(dy, None, args[-1].contiguous(memory_format=memory_format))[0]

    return DispatchDecision(run_backward_with_indices if indices else run_backward, launch)


def accept_unbatched(rule: DispatchRule, rank: int, *args: Any) -> DispatchDecision:
    """Apply `rule`, with each channel of `(C, ...)` tensors as an image. PyTorch's results are then contiguous."""
    if args[0].ndim != rank + 1:
        return rule(rank, *args)
    is_contiguous = rank < 3 or all(arg.is_contiguous() for arg in args if isinstance(arg, Tensor))
    require_supported(is_contiguous, "an unbatched volume that is not contiguous; add a batch axis")
    decision = rule(rank, *_insert_channel_axes(args))
    call: Any = decision.call

    def run_unbatched(*args: Any) -> Any:
        result = call(*_insert_channel_axes(args))
        return tuple(y.squeeze_(1) for y in result) if isinstance(result, tuple) else result.squeeze_(1)

    return DispatchDecision(run_unbatched, decision.launch)


def _insert_channel_axes(args: Sequence[Any]) -> list[Any]:
    return [arg.unsqueeze(1) if isinstance(arg, Tensor) and arg.ndim else arg for arg in args]


def _create_formatting_runner(launch: TensorLaunch, result_format: torch.memory_format) -> Callable[..., Any]:
    run = _create_runner(launch)
    return run if launch.has_result_format else lambda x, *_: _convert_memory_format(run(x), result_format)


def _create_runner(launch: TensorLaunch) -> Callable[..., Any]:
    return launch.run_unary if len(launch.allocators) == 1 else functools.partial(_run_with_indices, launch)


def _run_with_indices(launch: TensorLaunch, x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    values, indices = launch.allocate_results()
    has_nan = launch.kernel_launch.run_on_pointers([x.data_ptr(), values.data_ptr(), indices.data_ptr()])
    require_supported(not has_nan, "a maximum is NaN, and PyTorch gives the index of the last NaN")
    return values, indices


def _convert_memory_format(result: Any, memory_format: torch.memory_format) -> Any:
    if isinstance(result, tuple):
        return tuple(copy_to_format(tensor, memory_format) for tensor in result)
    return copy_to_format(result, memory_format)
