"""Dispatch rules for PyTorch's pooling operators. `rank` is the number of spatial axes."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from migx import ops
from migx.arrays import Layout
from migx.device.cache_key import get_or_create_operator
from migx.torch.decisions import (
    DispatchDecision,
    DispatchRule,
    accept_unbatched,
    create_backward_decision,
    create_forward_decision,
)
from migx.torch.fallback import (
    FLOAT_DTYPES,
    FULL_PRECISION_DTYPES,
    INVALID,
    expand_to_rank,
    require_batch,
    require_faster,
    require_supported,
)
from migx.torch.tensor_launch import TensorLaunch, TensorLayout, convert_dtype, create_dense_layout

MAX_POOL_DTYPES = (*FLOAT_DTYPES, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
MIN_LONG_WINDOW, MIN_LONG_SIGNAL = 16, 4096
# The smallest planes for which migx's cost per plane is lower than PyTorch's.
MIN_MEAN_PLANE_SIZE, MIN_SCATTERED_PLANE_SIZE = 25, 100
MIN_SCATTERED_CHANNELS_LAST_SIZE = 1 << 19
MAX_AVERAGE_GRADIENT_SIDE = 1 << 16  # of an average; beyond it, the transposed table no longer fits the cache


# PyTorch's argmax indices are flat within each plane, not within the whole tensor.
class _MaxPooling(ops.Pooling):
    has_plane_relative_indices: ClassVar[bool] = True


class _MaxPoolingGrad(ops.PoolingGrad):
    has_plane_relative_indices: ClassVar[bool] = True


class _AdaptiveMaxPooling(ops.AdaptivePooling):
    has_plane_relative_indices: ClassVar[bool] = True


class _AdaptiveMaxPoolingGrad(ops.AdaptivePoolingGrad):
    has_plane_relative_indices: ClassVar[bool] = True


class _MaxUnpool(ops.MaxUnpool):
    has_plane_relative_indices: ClassVar[bool] = True


def _create_window(
    operator_class: Any, rank: int, kernel_size: Any, stride: Any, padding: Any, **attributes: Any
) -> Any:
    """Return the operator for PyTorch's arguments, or raise `UnsupportedCall`."""
    kernel_size, padding = expand_to_rank(kernel_size, rank), expand_to_rank(padding, rank)
    stride = expand_to_rank(stride or kernel_size, rank)
    require_supported({len(kernel_size), len(stride), len(padding)} == {rank}, INVALID)
    require_supported(all(2 * pad <= k for pad, k in zip(padding, kernel_size, strict=True)), INVALID)
    return operator_class(lengths=kernel_size, stride=stride, padding=padding, **attributes)


def _create_max_window(
    operator_class: Any, rank: int, kernel_size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:  # fmt: skip
    dilation = expand_to_rank(dilation, rank)
    require_supported(len(dilation) == rank, INVALID)
    attributes = {"dilations": dilation, "ceil_mode": ceil_mode, "with_indices": operator_class is not ops.Pooling}
    return _create_window(operator_class, rank, kernel_size, stride, padding, mode="max", **attributes)


def _create_average_window(
    operator_class: Any, rank: int, kernel_size: Any, stride: Any = (), padding: Any = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Any:  # fmt: skip
    require_supported(divisor_override is None, "divisor_override; scale the result instead")
    return _create_window(
        operator_class, rank, kernel_size, stride, padding, ceil_mode=ceil_mode, count_include_pad=count_include_pad
    )


# The identity of each factory is part of its operators' cache keys.
_create_max_pool = functools.partial(_create_max_window, ops.Pooling)
_create_max_pool_with_indices = functools.partial(_create_max_window, _MaxPooling)
_create_max_pool_grad = functools.partial(_create_max_window, _MaxPoolingGrad)
_create_average_pool = functools.partial(_create_average_window, ops.Pooling)
_create_average_pool_grad = functools.partial(_create_average_window, ops.PoolingGrad)


@functools.lru_cache(maxsize=64)
def _create_adaptive_operator(operator_class: Any, *output_size: int) -> Any:
    is_max = operator_class in (_AdaptiveMaxPooling, _AdaptiveMaxPoolingGrad)
    return operator_class(mode="max" if is_max else "average", with_indices=is_max, output_size=output_size)


def _get_sliding_operator(create: Any, dtypes: Any, x: TensorLayout, rank: int, args: Sequence[Any]) -> Any:
    """Return the operator from `create(rank, *args)` if it supports `x`, or raise `UnsupportedCall`."""
    op = get_or_create_operator(create, rank, *args)
    require_batch(x, rank, dtypes)
    require_supported(rank != 3 or all(map(operator.le, op.lengths, x.shape[2:])), "a kernel beyond the volume")
    return op


def _get_max_operator(create: Any, x: TensorLayout, rank: int, args: Sequence[Any]) -> Any:
    op = _get_sliding_operator(create, MAX_POOL_DTYPES if rank > 1 else FLOAT_DTYPES, x, rank, args)
    if x.suggested_format is not torch.contiguous_format and not x.dtype.is_floating_point:
        # PyTorch's channels-last kernel indexes a plane with a signed integer of the element's size.
        require_supported(math.prod(x.shape[2:]) < 1 << (8 * x.dtype.itemsize - 1), INVALID)
    require_supported(all(map(operator.le, op.dilations, x.shape[2:])), "a window may hold no element")
    return op


def _get_average_operator(create: Any, x: TensorLayout, rank: int, args: Sequence[Any]) -> Any:
    dtypes = FLOAT_DTYPES if rank == 2 else FULL_PRECISION_DTYPES  # the dtypes that PyTorch has kernels for
    return _get_sliding_operator(create, dtypes, x, rank, args)


def _select_result_format(x: TensorLayout) -> torch.memory_format:
    """Return PyTorch's result format for all pooling except `max_pool`, which also has channels-last 3-D kernels."""
    return x.suggested_format if len(x.shape) == 4 else torch.contiguous_format


def decide_max_pool(rank: int, tensor: Tensor, *window: Any) -> DispatchDecision:
    x = TensorLayout(tensor)
    op = _get_max_operator(_create_max_pool, x, rank, window)
    if rank == 1 and op.lengths[0] < MIN_LONG_WINDOW:  # PyTorch vectorizes these
        if op.stride[0] == 1 and not op.padding[0] and x.dense_format is not None:
            return _decide_shifted_maximum(x, op.lengths[0], op.dilations[0])
        require_faster(op.dilations[0] == 1 and x.dtype is not torch.float64, "dilated or float64 maxima of signals")
        is_short = op.stride[0] == 1 and x.shape[2] < MIN_LONG_SIGNAL and x.dtype is torch.float32
        require_faster(not is_short, "maxima of short signals with a stride of 1")
    return create_forward_decision(op, x, x.suggested_format)


def _decide_shifted_maximum(x: TensorLayout, kernel_size: int, dilation: int) -> DispatchDecision:
    """View each signal as one row for each tap, so that the kernel reduces whole rows at any dilation."""
    output_size = x.shape[2] - dilation * (kernel_size - 1)
    require_supported(output_size > 1, "a signal of at most one window")
    shape = *x.shape[:2], kernel_size, output_size
    strides = x.shape[1] * x.shape[2], x.shape[2], dilation, 1
    layout = Layout.from_element_strides(convert_dtype(x.dtype), shape, strides)
    launch = TensorLaunch(ops.Pooling(mode="max", lengths=(kernel_size, 1)), [layout], torch.contiguous_format)
    return DispatchDecision(lambda x, *_: launch.run_unary(x).squeeze_(2), launch)


def decide_max_pool_with_indices(rank: int, tensor: Tensor, *window: Any) -> DispatchDecision:
    x = TensorLayout(tensor)
    op = _get_max_operator(_create_max_pool_with_indices, x, rank, window)
    return create_forward_decision(op, x, x.suggested_format)


def decide_max_pool_backward(rank: int, dy: Tensor, tensor: Tensor, *args: Any) -> DispatchDecision:
    x, indices = TensorLayout(tensor), args[-1]
    op = _get_max_operator(_create_max_pool_grad, x, rank, args[:-1])
    require_supported(indices.dtype == torch.int64, INVALID)
    return _decide_backward(op, dy, x, x.suggested_format, indices)


def decide_adaptive_max_pool(rank: int, tensor: Tensor, output_size: Any) -> DispatchDecision:
    x = TensorLayout(tensor)
    require_batch(x, rank, FLOAT_DTYPES)
    op = _create_adaptive_operator(_AdaptiveMaxPooling, *output_size)
    return create_forward_decision(op, x, _select_result_format(x))


def decide_adaptive_max_pool_backward(rank: int, dy: Tensor, tensor: Tensor, indices: Tensor) -> DispatchDecision:
    x = TensorLayout(tensor)
    require_batch(x, rank, FLOAT_DTYPES)
    require_supported(indices.dtype == torch.int64, INVALID)
    op = _create_adaptive_operator(_AdaptiveMaxPoolingGrad, *dy.shape[2:])
    return _decide_backward(op, dy, x, _select_result_format(x), indices)


def decide_max_unpool(rank: int, tensor: Tensor, indices: Tensor, output_size: Any, *window: Any) -> DispatchDecision:
    """`window` is the stride and the padding, which only the 3-D operator takes, and only validates."""
    x = TensorLayout(tensor)
    require_batch(x, rank, FLOAT_DTYPES)
    is_valid = all(len(values) == rank for values in (output_size, *window)) and indices.dtype == torch.int64
    require_supported(is_valid and indices.shape == x.shape and (not window or min(window[0]) > 0), INVALID)
    memory_format = _select_result_format(x)
    require_faster(memory_format is torch.contiguous_format, "channels-last unpooling")
    layouts = [create_dense_layout(convert_dtype(t.dtype), x.shape, memory_format) for t in (tensor, indices)]
    launch = TensorLaunch(_MaxUnpool(lengths=(1,) * rank, output_size=tuple(output_size)), layouts, memory_format)
    require_supported(launch.has_result_format, "channels-last unpooling of planes of one element")

    def run_unpool(*args: Any) -> Tensor:
        return launch(*(t.contiguous(memory_format=memory_format) for t in args[:2]))[0]

    return DispatchDecision(run_unpool, launch)


def decide_avg_pool(rank: int, tensor: Tensor, *window: Any) -> DispatchDecision:
    x = TensorLayout(tensor)
    op = _get_average_operator(_create_average_pool, x, rank, window)
    return create_forward_decision(op, x, _select_result_format(x))


def decide_avg_pool_backward(rank: int, dy: Tensor, tensor: Tensor, *window: Any) -> DispatchDecision:
    x = TensorLayout(tensor)
    op = _get_average_operator(_create_average_pool_grad, x, rank, window)
    return _decide_backward(op, dy, x, _select_result_format(x))


def decide_adaptive_avg_pool(rank: int, tensor: Tensor, output_size: Any, is_mean: bool = False) -> DispatchDecision:
    x = TensorLayout(tensor)
    require_batch(x, rank, FLOAT_DTYPES)
    is_planar_mean = is_mean and x.suggested_format is torch.contiguous_format
    require_faster(not is_planar_mean or math.prod(x.shape[2:]) >= MIN_MEAN_PLANE_SIZE, "means of tiny planes")
    result_format = x.suggested_format if is_mean else _select_result_format(x)
    return create_forward_decision(_create_adaptive_operator(ops.AdaptivePooling, *output_size), x, result_format)


def decide_adaptive_avg_pool_or_mean(rank: int, x: Tensor, output_size: Any) -> DispatchDecision:
    return decide_adaptive_avg_pool(rank, x, output_size, is_mean=tuple(output_size) == (1,) * rank)


def decide_adaptive_avg_pool_backward(rank: int, dy: Tensor, tensor: Tensor) -> DispatchDecision:
    x = TensorLayout(tensor)
    require_batch(x, rank, FLOAT_DTYPES)
    op = _create_adaptive_operator(ops.AdaptivePoolingGrad, *dy.shape[2:])
    return _decide_backward(op, dy, x, _select_result_format(x))


def _decide_backward(
    op: Any, dy: Tensor, x: TensorLayout, result_format: torch.memory_format, *indices: Tensor
) -> DispatchDecision:
    ranks = {t.ndim for t in (dy, *indices)}
    require_supported(dy.dtype == x.dtype and ranks == {len(x.shape)}, INVALID)
    if indices:
        require_faster(math.prod(x.shape[2:]) >= MIN_SCATTERED_PLANE_SIZE, "the gradient of maxima of tiny planes")
        is_cached = result_format is not torch.contiguous_format and x.element_count < MIN_SCATTERED_CHANNELS_LAST_SIZE
        require_faster(not is_cached, "the gradient of maxima of small channels-last tensors")
    else:
        require_faster(max(x.shape[2:]) <= MAX_AVERAGE_GRADIENT_SIDE, "the gradient of averages along a very long axis")
    return create_backward_decision(op, TensorLayout(dy), x.shape, result_format, *indices)


_RULES_BY_NAME_TEMPLATE: dict[str, DispatchRule] = {
    "max_pool{}d_with_indices": decide_max_pool_with_indices,
    "max_pool{}d_with_indices_backward": decide_max_pool_backward,
    "adaptive_max_pool{}d": decide_adaptive_max_pool,
    "adaptive_max_pool{}d_backward": decide_adaptive_max_pool_backward,
    "max_unpool{}d": decide_max_unpool,
    "avg_pool{}d": decide_avg_pool,
    "avg_pool{}d_backward": decide_avg_pool_backward,
    "_adaptive_avg_pool{}d": decide_adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": decide_adaptive_avg_pool_backward,
}
# PyTorch implements 1-D pooling with the 2-D operators.
DISPATCH_RULES: dict[str, DispatchRule] = {
    name.format(rank): functools.partial(accept_unbatched, rule, rank)
    for name, rule in _RULES_BY_NAME_TEMPLATE.items()
    for rank in (2, 3)
}
# PyTorch decomposes these operators: max pooling computes indices and discards them, and global pooling calls `mean`.
COMPOSITE_RULES: dict[str, DispatchRule] = {
    **{f"max_pool{rank}d": functools.partial(accept_unbatched, decide_max_pool, rank) for rank in (1, 2, 3)},
    **{
        f"adaptive_avg_pool{rank}d": functools.partial(accept_unbatched, decide_adaptive_avg_pool_or_mean, rank)
        for rank in (2, 3)
    },
}
