"""Reference warps: each tap's weight comes from its distance, and spline coefficients from a linear system."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from migx.dtypes import Array
from migx.ops import PadBorders, Remap, SplineFilter, SplineResample, Warp
from migx.ops.warp.filters import SPLINE_MODES
from migx.targets.ref.sampling import evaluate_cubic
from migx.targets.ref.target import register_reference


def evaluate_spline(order: int, distance: Array) -> Array:
    """The B-spline is a sum of truncated powers."""
    x = (order + 1) / 2 - np.abs(distance)
    terms = [(-1) ** j * math.comb(order + 1, j) * np.where(x > j, x - j, 0) ** order for j in range(order + 1)]
    return sum(terms) / math.factorial(order)  # type: ignore[return-value]


def _fold(x: Array, size: int, border_mode: str) -> Array:
    """Map positions or indices into the axis by the border's symmetry."""
    if border_mode == "reflect":
        return size - 0.5 - np.abs((x + 0.5) % (2 * size) - size)
    if border_mode == "mirror":
        return size - 1 - np.abs(x % max(2 * size - 2, 1) - size + 1) if size > 1 else 0 * x
    return x % size if border_mode == "wrap" else np.clip(x, 0, size - 1)


def _list_taps(op: Any, mode: str, x: Array, padded_size: int) -> tuple[list[tuple[Array, Array]], Array]:
    """Return each tap's indices, with -1 for the border value, and weights; and where positions have that value."""
    size, border_mode = padded_size - 2 * op.padding, op.border_mode
    if subpixel_count := getattr(op, "subpixel_count", 0):
        x = np.rint(x * subpixel_count) / subpixel_count
    if mode == "nearest" and not getattr(op, "rounds_like_scipy", True):
        x = np.floor(x + 0.5)
    is_inside = (x >= 0) & (x <= size - 1)
    if border_mode in ("constant", "replicate"):
        x = np.clip(x, -padded_size - 9, 2 * padded_size + 9)
    is_outside = ~is_inside if border_mode == "scipy_constant" else ~np.isfinite(x)
    x = np.where(is_outside, 0, x)
    if border_mode == "scipy_wrap":
        x = np.where(
            is_inside | (size == 1), x * (size > 1), np.where(x < 0, size - 1 - -x % (size - 1), x % (size - 1))
        )
    elif border_mode in ("reflect", "mirror", "wrap"):
        wrapped = x % max({"reflect": 2 * size, "mirror": 2 * size - 2, "wrap": size}[border_mode], 1)
        x = np.where((x > 0) & (wrapped < size), wrapped, _fold(x, size, border_mode))
    x = x + op.padding
    indices = [np.floor(x + 0.5)] if mode == "nearest" else [np.floor(x) + k for k in range(-3, 5)]
    if mode == "lanczos4":
        weights = [np.where(x % 1, np.sinc(x - i) * np.sinc((x - i) / 4), x == i) for i in indices]
        weights = [weight / sum(weights) for weight in weights]
    elif mode == "cubic":
        weights = [np.where(np.abs(x - i) < 2, evaluate_cubic(x - i)[0], 0) for i in indices]
    else:
        weights = [
            evaluate_spline(SPLINE_MODES.index(mode), x - i) if mode != "nearest" else 1 + 0 * x for i in indices
        ]
    taps = []
    for index, weight in zip(indices, weights, strict=True):
        if border_mode == "constant":
            index = np.where((index >= 0) & (index < padded_size), index, -1)
        else:
            index = _fold(index, padded_size, "mirror" if border_mode.startswith("scipy") else border_mode)
        if weight.any():
            taps.append((index.astype(np.int64), weight))
    return taps, is_outside


def _round_border(values: Sequence[float], dtype: Any) -> Array:
    if dtype.kind not in "iu":
        return np.array(values).astype(dtype)
    limits = np.iinfo(dtype)
    return np.array([0 if v != v else round(min(max(v, limits.min), limits.max)) for v in values], dtype)


def _sample(op: Any, t: Array, positions: Sequence[Array]) -> Array:
    """`positions` has an array for each of `op.axes`, with the result's sizes in that order."""
    axes, rank = op.normalize_axes(op.axes, t.ndim), len(op.axes)
    x = np.moveaxis(t, axes, range(rank))
    per_point = (..., *[None] * (t.ndim - rank))
    border = _round_border(op.border_value, t.dtype)
    axis_taps, outside = zip(
        *(_list_taps(op, op.mode, *pair) for pair in zip(positions, x.shape, strict=False)), strict=True
    )
    y: Any = 0
    for taps in itertools.product(*axis_taps):
        indices, weights = zip(*taps, strict=True)
        values, weight = (
            np.where(np.less(indices, 0).any(0)[per_point], border, x[indices]),
            np.prod(weights, 0)[per_point],
        )
        y = values if op.mode == "nearest" else y + np.where(weight != 0, weight * values.astype(np.float64), 0)
    y = np.where(np.any(outside, 0)[per_point], border, y)
    return np.moveaxis(y * (1 + 2.0**-52) if op.rounds_like_scipy and op.mode != "nearest" else y, range(rank), axes)


@register_reference(Warp)
def warp(op: Warp, t: Array, matrix: Array) -> Array:
    axes, matrix = op.normalize_axes(op.axes, t.ndim), matrix.astype(np.float64)
    if matrix.ndim == 3:
        return np.stack([warp(op, t, image_matrix)[i] for i, image_matrix in enumerate(matrix)])
    indices = np.indices(op.size or [t.shape[axis] - 2 * op.padding for axis in axes])
    if op.subpixel_count and len(matrix) == len(axes):  # the row's origin, and the step along it, have 10 bits
        inner = int(np.argmax(axes))
        steps = [row[inner] * indices[inner] for row in matrix]
        origins = [sum(row[j] * indices[j] for j in range(len(axes)) if j != inner) + row[-1] for row in matrix]
        sums = (np.rint(1024 * np.array(origins)) + np.rint(1024 * np.array(steps)) + 0.5) / 1024
        return _sample(op, t, list(sums))
    positions = [sum((entry * index for entry, index in zip(row, indices, strict=False)), row[-1]) for row in matrix]
    return _sample(op, t, positions if len(matrix) == len(axes) else [x / positions[-1] for x in positions[:-1]])


@register_reference(Remap)
def remap(op: Remap, t: Array, *maps: Array) -> Array:
    return _sample(op, t, [x.astype(np.float64) for x in (maps if len(maps) > 1 else maps[0])])


@register_reference(PadBorders)
def pad_borders(op: PadBorders, t: Array) -> Array:
    return _sample(op, t, list(np.indices([t.shape[axis] + 2 * op.width for axis in op.axes]) - float(op.width)))


@register_reference(SplineFilter)
def spline_filter(op: SplineFilter, t: Array) -> Array:
    y = t.astype(np.float64)
    for axis in op.axes if op.order > 1 else ():
        size, indices = y.shape[axis], np.arange(y.shape[axis])
        system = np.zeros((size, size))
        for k in range(-2, 3):
            columns = _fold(indices + k, size, op.border_mode).astype(np.int64)
            system[indices, columns] += evaluate_spline(op.order, np.array(k))
        y = np.moveaxis(np.moveaxis(y, axis, -1) @ np.linalg.inv(system).T, -1, axis)
    return y


@register_reference(SplineResample)
def spline_resample(op: SplineResample, t: Array) -> Array:
    y = t.astype(np.float64)
    outside_indices: list[Any] = []
    for index, axis in enumerate(op.normalize_axes(op.axes, t.ndim)):
        x = np.minimum(
            (np.arange(op.sizes[index]) + op.shifts[index]) * op.steps[index] + op.offset, op.max_positions[index]
        )
        taps, is_outside = _list_taps(op, SPLINE_MODES[op.order], x, t.shape[axis])
        rows = np.moveaxis(y, axis, -1)
        y = np.moveaxis(sum(np.where(weight != 0, weight * rows[..., i], 0) for i, weight in taps), -1, axis)  # type: ignore[arg-type]
        outside_indices.append((*[slice(None)] * axis, is_outside))
    for key in outside_indices:
        y[key] = op.border_value
    return y
