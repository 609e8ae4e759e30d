"""Reference resize, computed from ONNX's formulas one axis and one output at a time."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from migx.dtypes import Array
from migx.ops import Resize, ResizeAdd, ResizeArgMax, ResizeGrad
from migx.ops.resize.resize import AxisResize, ResizeBase
from migx.targets.ref.target import RefTarget, register_reference
from migx.targets.ref.warp import evaluate_spline

HALF = Fraction(1, 2)
FILTER_RADII = {
    "linear": 1,
    "area": 1,
    "cubic": 2,
    "lanczos": 3,
    "lanczos4": 4,
    "bspline": 16,
    "box": 1,
    "adaptive_average": 1,
}


def _recover_fraction(value: float) -> Fraction:
    """Return the simple fraction, such as 1/3 or 0.785, that `value` approximates. It determines how ties round."""
    fraction = Fraction(value).limit_denominator(10**6)
    return fraction if abs(fraction - Fraction(value)) <= 2 * math.ulp(value) else Fraction(value)


def _compute_position(op: ResizeBase, axis_resize: AxisResize, size: int, x: int) -> Any:
    """Return the exact input position of output `x`, on an axis of `size` input elements."""
    scale = Fraction(*axis_resize.scale)
    start, end = map(_recover_fraction, axis_resize.roi)
    match op.coordinate_transformation_mode, axis_resize.output_size:
        case ("pytorch_half_pixel" | "align_corners", 1):
            return 0
        case ("align_corners", length):
            return Fraction(x * (size - 1), length - 1)
        case ("asymmetric", _):
            return x / scale
        case ("asymmetric_float32", _):
            return Fraction(float(np.float32(x * float(np.float32(float(1 / scale))))))
        case ("asymmetric_float64", _):
            return Fraction(x * (1 / float(scale)))
        case ("half_pixel_accumulated", _):
            return Fraction(np.cumsum([float(HALF / scale), *[float(1 / scale)] * x])[-1] - 0.5)
        case ("tf_half_pixel_for_nn", _):
            return (x + HALF) / scale
        case ("tf_crop_and_resize", length):
            relative_position = Fraction(x, length - 1) if length > 1 else HALF
            return (start + relative_position * (end - start)) * (size - 1)
        case ("half_pixel_symmetric", length):
            return (x + HALF - Fraction(length, 2)) / scale + Fraction(size - 1, 2)
    return (x + HALF) / scale - HALF


def _round_position(mode: str, position: Any, is_downsampling: bool) -> int:
    rounded = {
        "floor": math.floor(position),
        "simple": math.ceil(position) if is_downsampling else math.floor(position),
        "ceil": math.ceil(position),
        "round_prefer_floor": math.ceil(Fraction(position) - HALF),
        "round_prefer_ceil": math.floor(Fraction(position) + HALF),
    }
    return rounded[mode]


def _evaluate_filter(op: ResizeBase, x: Fraction) -> Fraction:
    a = Fraction(op.cubic_coeff_a)
    if op.mode == "linear":
        return max(Fraction(0), 1 - x)
    if op.mode in ("lanczos", "lanczos4"):
        lobes = FILTER_RADII[op.mode]
        return Fraction(float(np.sinc(float(x)) * np.sinc(float(x / lobes))) if x < lobes and x % 1 else x == 0)
    if op.mode == "bspline":  # the B-splines, weighted by the prefilter's impulse response
        knots = np.arange(math.floor(x) - 1, math.floor(x) + 3)
        value = math.sqrt(3) * (math.sqrt(3) - 2) ** np.abs(knots) @ evaluate_spline(3, float(x) - knots)
        return Fraction(float(value) if x < FILTER_RADII[op.mode] and x % 1 else x == 0)
    if x <= 1:
        return (a + 2) * x**3 - (a + 3) * x**2 + 1
    return a * x**3 - 5 * a * x**2 + 8 * a * x - 4 * a if x < 2 else Fraction(0)


def _compute_overlap(center: Fraction, width: Fraction) -> Fraction:
    """Return the length that an output pixel of `width` at `center` shares with the input pixel at 0."""
    return max(Fraction(0), min(center + width / 2, HALF) - max(center - width / 2, -HALF))


def _compute_taps(op: ResizeBase, axis_resize: AxisResize, size: int, output_index: int) -> dict[int, float]:
    """Return the weight of each input index for one output. There are none if a crop is outside the input."""
    position = _compute_position(op, axis_resize, size, output_index)
    if op.is_crop and not 0 <= position <= size - 1:
        return {}
    if op.mode == "nearest":
        is_downsampling = axis_resize.scale[0] < axis_resize.scale[1]
        return {min(max(_round_position(op.nearest_mode, position, is_downsampling), 0), size - 1): 1}
    scale = Fraction(*axis_resize.scale)
    area_scale = 2 * scale / (1 + scale)
    fixed_scales = {"area": area_scale, "adaptive_average": area_scale, "box": 2 * min(Fraction(1), scale)}
    filter_scale = fixed_scales.get(op.mode, min(Fraction(1), scale) if op.antialias else Fraction(1))
    radius = Fraction(FILTER_RADII[op.mode]) / filter_scale
    weights: dict[int, Fraction] = {}
    for input_index in range(math.floor(position - radius), math.ceil(position + radius) + 1):
        clamped_index = min(max(input_index, 0), size - 1)
        if input_index == clamped_index or not op.exclude_outside:
            distance = abs(input_index - Fraction(position)) * filter_scale
            if abs(distance - round(distance)) <= 5e-16 * (abs(position) * filter_scale + distance):  # e.g. 10.5 / 1.4
                distance = Fraction(round(distance))
            if op.mode in ("area", "adaptive_average"):
                overlap = _compute_overlap(distance / filter_scale, 1 / scale)
                weight = overlap if op.mode == "area" else Fraction(overlap > 0)
            elif op.mode == "box":
                weight = Fraction(distance <= 1 if input_index > position else distance < 1)
            else:
                weight = _evaluate_filter(op, distance)
            weights[clamped_index] = weights.get(clamped_index, 0) + weight
    total = sum(weights.values())
    if not total:
        return {0 if position < 0 else size - 1: 1}
    return {input_index: float(weight / total) for input_index, weight in weights.items() if weight}


def _get_changed_axes(op: ResizeBase, shape: tuple[int, ...]) -> list[AxisResize]:
    return [
        axis_resize
        for axis_resize in op.compute_axis_resizes(shape)
        if axis_resize.scale[0] != axis_resize.scale[1] or axis_resize.roi != (0, 1)
    ]


@register_reference(Resize)
def resize(op: Resize, x: Array) -> Array:
    y: Array = x if op.mode == "nearest" else x.astype(np.float64)
    extrapolated_indices: list[Any] = []
    for axis_resize in _get_changed_axes(op, x.shape):
        previous = np.moveaxis(y, axis_resize.axis, 0)
        y = np.zeros((axis_resize.output_size, *previous.shape[1:]), y.dtype)
        for output_index in range(axis_resize.output_size):
            taps = _compute_taps(op, axis_resize, len(previous), output_index)
            if not taps:
                extrapolated_indices.append((*[slice(None)] * axis_resize.axis, output_index))
            elif op.mode == "nearest":
                y[output_index] = previous[min(taps)]
            else:
                y[output_index] = sum(weight * previous[input_index] for input_index, weight in taps.items())
        y = np.moveaxis(y, 0, axis_resize.axis)
    value = op.extrapolation_value
    if y.dtype.kind in "iu":
        value = 0 if math.isnan(value) else round(min(max(value, np.iinfo(y.dtype).min), np.iinfo(y.dtype).max))
    for index in extrapolated_indices:
        y[index] = value
    return y


@register_reference(ResizeGrad)
def resize_grad(op: ResizeGrad, dy: Array, x: Array) -> Array:
    dx = dy.astype(np.float64)
    for axis_resize in _get_changed_axes(op, x.shape):
        previous = np.moveaxis(dx, axis_resize.axis, 0)
        dx = np.zeros((x.shape[axis_resize.axis], *previous.shape[1:]))
        for output_index in range(axis_resize.output_size):
            for input_index, weight in _compute_taps(op, axis_resize, len(dx), output_index).items():
                dx[input_index] += weight * previous[output_index]
        dx = np.moveaxis(dx, 0, axis_resize.axis)
    return dx


@register_reference(ResizeAdd)
def resize_add(op: ResizeAdd, x: Array, addend: Array) -> Array:
    return resize(op.resize, x) + addend


@register_reference(ResizeArgMax)
def resize_argmax(op: ResizeArgMax, x: Array) -> Array:
    resized = np.asarray(RefTarget().kernel(op.resize)([x]))  # rounded to the dtype of x, which may create ties
    indices = resized.astype(np.float64).argmax(op.axis, keepdims=True)
    return indices if op.keepdims else indices.squeeze(op.axis)
