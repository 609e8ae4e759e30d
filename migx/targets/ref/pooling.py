"""Reference pooling, computed one window at a time."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from migx.dtypes import Array
from migx.errors import ArgumentError
from migx.ops import AdaptivePooling, AdaptivePoolingGrad, MaxUnpool, Pooling, PoolingGrad
from migx.ops.pooling.adaptive import AdaptivePoolBase
from migx.ops.pooling.base import PoolBase
from migx.ops.pooling.sliding import SlidingPoolBase
from migx.shape import Shape
from migx.targets.ref.target import register_reference


class AxisWindow(NamedTuple):
    """A window along one axis."""

    output_index: int
    input_indices: list[int]
    divisor: int


def _iterate_axis_windows(op: PoolBase, axis: int, size: int) -> Iterator[AxisWindow]:
    if isinstance(op, AdaptivePoolBase):
        window_count = op.output_size[axis] or size
        for output_index in range(window_count):
            start, end = output_index * size // window_count, -(-(output_index + 1) * size // window_count)
            input_indices = list(range(start, end))
            yield AxisWindow(output_index, input_indices, len(input_indices))
        return
    assert isinstance(op, SlidingPoolBase)
    window = op.compute_window(axis, size)
    in_dilation, input_span = window.in_dilation, max(0, (size - 1) * window.in_dilation + 1)
    for output_index in range(window.window_count):
        start = output_index * window.stride - window.padding[0]
        end = min(start + window.kernel_size * window.dilation, input_span + window.padding[1])
        taps = range(start, end, window.dilation)
        candidates = range(max(0, start // in_dilation), min(size, taps.stop // in_dilation + 1))
        input_indices = [index for index in candidates if index * in_dilation in taps]
        divisor = len(taps) if op.count_include_pad else len(input_indices)
        yield AxisWindow(output_index + window.out_pads[0], input_indices, divisor)


def _iterate_windows(op: PoolBase, spatial_shape: tuple[int, ...]) -> Iterator[tuple[Any, Array, int]]:
    """Yield each window's index in the result, its ascending flat indices within an input plane, and its divisor."""
    windows_by_axis = [_iterate_axis_windows(op, axis, size) for axis, size in enumerate(spatial_shape)]
    for axis_windows in itertools.product(*windows_by_axis):
        input_indices = np.zeros(1, int)
        for window, size in zip(axis_windows, spatial_shape, strict=True):
            input_indices = np.add.outer(input_indices * size, np.array(window.input_indices, int)).ravel()
        output_index = (..., *(window.output_index for window in axis_windows))
        yield output_index, input_indices, math.prod(window.divisor for window in axis_windows)


def _flatten_planes(x: Array, keep_integers: bool) -> Array:
    """Return `x` as (N, C, pixels) in float64. With `keep_integers`, integers and bools keep their dtype."""
    planes = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    return planes if keep_integers and x.dtype.kind in "iub" else planes.astype(np.float64)


@register_reference(Pooling, AdaptivePooling)
def pool(op: PoolBase, x: Array) -> Array | tuple[Array, Array]:
    shape = op.compute_shape([Shape.of(x)])
    planes = _flatten_planes(x, keep_integers=op.mode == "max")
    y = np.zeros((shape[0] if isinstance(shape, tuple) else shape).static_lens, planes.dtype)
    indices = np.full(y.shape, -1)
    plane_offsets = np.arange(x.shape[0] * x.shape[1]).reshape(x.shape[:2]) * planes.shape[2]
    for output_index, input_indices, divisor in _iterate_windows(op, x.shape[2:]):
        values = planes[..., input_indices]
        if op.mode == "average":
            y[output_index] = values.sum(axis=2) / divisor
        elif op.mode == "lpnorm":
            y[output_index] = (np.abs(values) ** op.lp_order).sum(axis=2) ** (1 / op.lp_order)
        elif input_indices.size:
            argmax = values.argmax(axis=2)
            y[output_index] = np.take_along_axis(values, argmax[..., None], 2)[..., 0]  # preserves the sign of a zero
            position = np.unravel_index(input_indices[argmax], x.shape[2:])
            order: Any = "C" if op.storage_order == "row" else "F"
            indices[output_index] = plane_offsets + np.ravel_multi_index(position, x.shape[2:], order=order)
        elif x.dtype.kind != "b":
            y[output_index] = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    return (y, indices) if op.with_indices else y


@register_reference(PoolingGrad, AdaptivePoolingGrad)
def pool_grad(op: PoolBase, dy: Array, x: Array, indices: Array | None = None) -> Array:
    planes, dy = _flatten_planes(x, keep_integers=False), dy.astype(np.float64)
    dx = np.zeros(planes.shape)
    if indices is not None:
        for (output_index, flat_index), value in zip(np.ndenumerate(indices), dy.flat, strict=True):
            pixel_index = int(flat_index) - (output_index[0] * x.shape[1] + output_index[1]) * planes.shape[2]
            if 0 <= pixel_index < planes.shape[2]:
                dx[(*output_index[:2], pixel_index)] += value
            elif flat_index != -1:
                raise ArgumentError(
                    f"{op.name}: indices: expected -1 or an index within the plane of its dy element, got {flat_index}"
                )
        return dx.reshape(x.shape)
    for output_index, input_indices, divisor in _iterate_windows(op, x.shape[2:]):
        if op.mode == "average":
            dx[..., input_indices] += dy[output_index][..., None] / divisor
        elif input_indices.size:
            dx[(*np.indices(x.shape[:2]), input_indices[planes[..., input_indices].argmax(axis=2)])] += dy[output_index]
    return dx.reshape(x.shape)


@register_reference(MaxUnpool)
def max_unpool(op: MaxUnpool, x: Array, indices: Array) -> Array:
    y = np.zeros(op.compute_shape([Shape.of(x), Shape.of(indices)]).static_lens, x.dtype)
    for value, index in zip(x.flat, indices.flat, strict=True):
        if not -1 <= index < y.size:
            raise ArgumentError(f"{op.name}: indices: expected values in [0, {y.size}), got {index}")
        if index >= 0:
            y.flat[index] = value
    return y
