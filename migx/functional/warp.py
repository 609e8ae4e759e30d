"""Warps by a matrix and by coordinate maps."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from migx.device.cache_key import get_or_create_operator
from migx.dtypes import get_dtype_name
from migx.errors import ArgumentError, ShapeError
from migx.functional.dispatch import (
    Operand,
    OperatorCall,
    as_operand,
    dispatch_call,
    expand_per_axis,
    get_shape,
    run_operator,
)
from migx.functional.resize import is_likely_channels_last
from migx.functional.spellings import check_border_mode, check_mode
from migx.ops import PadBorders, Remap, SplineFilter, Warp
from migx.ops.attributes import choice, integer, is_sequence, number, sequence_of
from migx.ops.warp.filters import BORDER_MODES, get_prefilter
from migx.ops.warp.warp import MAX_AXES
from migx.shape import Shape

SPLINE_PADDING = 12  # of a constant or replicated border, as in SciPy

_check_mode, _check_border_mode = choice("nearest", "linear", "cubic", "bspline"), choice(*BORDER_MODES[:5])
_check_integers, _check_value = sequence_of(integer()), number(finite=False)


def warp(
    t: Any, matrix: Any, size: Any = None, mode: str = "linear", *, axes: Sequence[int] | None = None,
    border_mode: str = "constant", border_value: Any = 0, out: Any = None,
) -> Any:  # fmt: skip
    """Sample `t` at the position to which `matrix` maps each index of the result.

    Args:
        t: Floats, or integers of 8 or 16 bits; any dtype with "nearest".
        matrix: For k = 2 or 3 axes: affine, `(k, k + 1)`, or projective, `(k + 1, k + 1)`. It maps an output index to
            an input index, both in the order of `axes`. With a leading axis, it has a matrix for each index of axis 0.
        size: The result's size along `axes`, by default that of `t`.
        mode: The filter: "nearest" (ties round up), "linear", "cubic" (OpenCV's) or "bspline" (SciPy's order 3).
        axes: The warped axes. By default all of them, or the spatial axes of `(N, C, ...)`. An `(H, W, 3)` image takes
            `axes=(0, 1)`.
        border_mode: What lies outside `t`: "constant", "replicate", "reflect" (`b a | a b`), "mirror" (`c b | a b c`)
            or "wrap".
        border_value: The constant: a number, or one for each index of the last axis that is not in `axes`.
        out: The array to write to.
    """
    return _sample("warp", t, matrix, (size, mode, axes, border_mode, border_value), out)


def remap(
    t: Any, coordinates: Any, mode: str = "linear", *, axes: Sequence[int] | None = None, border_mode: str = "constant",
    border_value: Any = 0, out: Any = None,
) -> Any:  # fmt: skip
    """Sample `t` at `coordinates`, `(k, *size)`: for each of k = 2 or 3 axes, the input index of each output.

    A coordinate that is NaN gives `border_value`. The other parameters are those of `warp`.
    """
    return _sample("remap", t, coordinates, (None, mode, axes, border_mode, border_value), out)


def parse_border_value(label: str, value: Any) -> list[float]:
    """Accept a number or a sequence of them. Booleans count as numbers, for masks."""
    values = value if is_sequence(value) else [value]
    return [float(item) if isinstance(item, bool | np.bool_) else _check_value(label, item) for item in values]


def compute_spline_coefficients(
    t: Operand, axes: Sequence[int], order: int, border_mode: str, border_value: tuple[float, ...]
) -> tuple[Operand, int]:
    """Return the coefficients of the B-spline that interpolates `t`, and their padding at each end of `axes`."""
    padding = SPLINE_PADDING if border_mode in ("constant", "replicate") else 0
    if border_mode == "constant" and get_shape(t).dtype.kind not in "iu" and not any(map(math.isfinite, border_value)):
        padding = 0  # the prefilter would spread a border of NaN into the interior
    elif border_mode == "wrap":
        padding = len(get_prefilter(order, get_shape(t).dtype.itemsize == 8)) // 2 + order
    filter_border = "reflect" if border_mode in ("reflect", "replicate") else "mirror"
    op = get_or_create_operator(_create_spline_filter, tuple(axes), order, filter_border)
    return run_operator(op, [pad_borders(t, axes, padding, border_mode, border_value)]), padding


def pad_borders(
    t: Operand, axes: Sequence[int], width: int, border_mode: str, border_value: tuple[float, ...]
) -> Operand:
    for group in itertools.batched(axes if width else (), MAX_AXES):
        t = run_operator(get_or_create_operator(_create_padding, group, width, border_mode, border_value), [t])
    return t


def _create_spline_filter(axes: Any, order: int, border_mode: str) -> SplineFilter:
    return SplineFilter(axes=axes, order=order, border_mode=border_mode)


def _create_padding(axes: Any, width: int, border_mode: str, border_value: Any) -> PadBorders:
    return PadBorders(axes=axes, width=width, border_mode=border_mode, border_value=border_value)


def _sample(name: str, t: Any, positions: Any, options: tuple[Any, ...], out: Any) -> Any:
    if not (isinstance(mode := options[1], str) and mode == "bspline"):
        return dispatch_call(_build_warp, (t, positions), (name, *options), out)
    op: Any
    op, (t, positions) = _build_warp(t, positions, name, *options)
    if 0 in op.compute_shape([get_shape(t), get_shape(positions)]).lens:  # t may be empty too, and has no border
        return run_operator(op, [t, positions], out)
    coefficients, padding = compute_spline_coefficients(t, op.axes, 3, op.border_mode, op.border_value)
    op = type(op)(**op.reflect() | {"padding": padding, "dtype": get_dtype_name(get_shape(t).dtype)})
    return run_operator(op, [coefficients, positions], out)


def _build_warp(t: Any, positions: Any, name: str, size: Any, mode: Any, axes: Any, *border: Any) -> OperatorCall:
    label = f"{name}: {'matrix' if name == 'warp' else 'coordinates'}"
    t, positions = as_operand(t, f"{name}: t"), as_operand(positions, label)
    if axes is None:
        axes = _infer_axes(name, get_shape(t), _count_axes(name, get_shape(positions)))
    return get_or_create_operator(_create_warp, name, size, mode, axes, *border), [t, positions]


def _create_warp(name: str, size: Any, mode: Any, axes: Any, border_mode: Any, border_value: Any) -> Warp | Remap:
    check_mode(name, mode, has_presets=False)
    check_border_mode(name, border_mode)
    if len(axes := _check_integers(f"{name}: axes", axes)) not in (2, 3):
        raise ArgumentError(f"{name}: axes: expected 2 or 3 axes, got {axes}")
    attributes: dict[str, Any] = {
        "axes": axes,
        "mode": _check_mode(f"{name}: mode", mode),
        "border_mode": _check_border_mode(f"{name}: border_mode", border_mode),
        "border_value": parse_border_value(f"{name}: border_value", border_value),
    }
    if name == "remap":
        return Remap(**attributes)
    return Warp(**attributes, size=() if size is None else expand_per_axis("warp: size", size, len(axes), integer(0)))


def _count_axes(name: str, positions: Shape) -> int:
    if name == "remap":
        if positions.lens[:1] not in ((2,), (3,)) or positions.lens[0] != positions.ndim - 1:
            raise ShapeError(f"remap: coordinates: expected shape (2, h, w) or (3, d, h, w), got {positions}")
        return positions.ndim - 1
    if positions.lens[-2:] not in ((2, 3), (3, 3), (3, 4), (4, 4)):
        raise ShapeError(f"warp: matrix: expected shape (k, k + 1) or (k + 1, k + 1) for 2 or 3 axes, got {positions}")
    return 2 if positions.lens[-1] == 3 else 3


def _infer_axes(name: str, shape: Shape, count: int) -> tuple[int, ...]:
    if shape.ndim < count:
        raise ShapeError(f"{name}: t: expected at least {count} axes, got {shape}")
    if shape.ndim == count or (shape.ndim == count + 2 and not is_likely_channels_last(shape.lens, count)):
        return tuple(range(shape.ndim - count, shape.ndim))
    before_channels, last = (
        tuple(range(shape.ndim - count - 1, shape.ndim - 1)),
        tuple(range(shape.ndim - count, shape.ndim)),
    )
    raise ArgumentError(
        f"{name}: t, {shape}, needs axes to select {count} of its axes: "
        f"pass axes={before_channels} if its channels are last, or axes={last} if they are first"
    )
