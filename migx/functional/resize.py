"""Resizing and its gradient."""

from collections.abc import Sequence
from typing import Any, Never

from migx.arrays import make_axis_order
from migx.device.cache_key import get_or_create_operator
from migx.errors import ArgumentError
from migx.functional.dispatch import (
    Operand,
    OperatorCall,
    as_operand,
    dispatch_call,
    expand_per_axis,
    get_rank,
    get_shape,
)
from migx.functional.spellings import apply_preset, reject_options
from migx.ir import Instruction
from migx.ops.attributes import integer, is_sequence, sequence_of
from migx.ops.operation import get_operator_class
from migx.ops.resize.resize import check_scale, check_size
from migx.shape import Shape, Size

MAX_IMAGE_CHANNELS = 4
MIN_IMAGE_SIDE = 16

_check_axes = sequence_of(integer())


def interpolate(
    t: Any, scale_factor: Any = None, mode: str = "nearest", nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
    *, size: Any = None, axes: int | Sequence[int] | None = None, preset: str | None = None,
    antialias: bool | None = None, cubic_coeff_a: float | None = None, exclude_outside: bool | None = None,
    roi: Sequence[float] | None = None, extrapolation_value: float = 0.0, keep_aspect_ratio_policy: str = "stretch",
    out: Any = None, **unknown_options: Never,
) -> Any:  # fmt: skip
    """Resize `t` by `scale_factor` or to `size`, as ONNX's Resize does.

    `scale_factor` and `size` have one value per axis of `t`, or of `axes`: an `(H, W, 3)` image takes `axes=(0, 1)`.
    Without `axes`, they may also have one value per spatial axis of `(N, C, ...)`. A single number applies to all of
    `axes` or, for a tensor of rank 4 or 5, to its spatial axes.

    Args:
        t: The input.
        scale_factor: The ratio of output size to input size. Mutually exclusive with `size`.
        mode: The filter: "nearest", "linear", "cubic", "lanczos" (3 lobes), "area" (the overlap of pixels) or
            "bspline" (the interpolating cubic spline, SciPy's order 3).
        nearest_mode: How "nearest" rounds positions: "round_prefer_floor", "round_prefer_ceil", "floor", "ceil" or
            "simple" (ceil when downsampling, otherwise floor).
        coordinate_transformation_mode: How output indices map to input positions: "half_pixel",
            "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
            "tf_crop_and_resize", or one that reproduces a library's rounding, which `preset` selects.
        size: The output size.
        axes: The axes that `scale_factor`, `size` and `roi` refer to.
        preset: "pillow", "pytorch" or "opencv": use that library's coordinates, edges and coefficients for `mode`.
            Any other argument that differs from its default takes precedence.
        antialias: When downsampling, widen the filter so that it covers every input element. Without a preset, False.
        cubic_coeff_a: The coefficient of the cubic filter. Without a preset, -0.75.
        exclude_outside: Drop taps outside the input and renormalize the weights, instead of clamping the taps.
            Without a preset, False.
        roi: For "tf_crop_and_resize", the region as [starts..., ends...], normalized to [0, 1].
        extrapolation_value: For "tf_crop_and_resize", the value of outputs whose position is outside the input.
        keep_aspect_ratio_policy: "stretch" resizes to exactly `size`. "not_larger" and "not_smaller" use one scale for
            all resized axes, with `size` as the upper or lower bound.
        out: The array to write to.
        unknown_options: Any other keyword raises an error, which gives migx's spelling of another library's name.
    """
    if unknown_options:
        reject_options("interpolate", unknown_options)
    options = (
        scale_factor, size, axes, roi, preset, mode, nearest_mode, coordinate_transformation_mode, antialias,
        cubic_coeff_a, exclude_outside, extrapolation_value, keep_aspect_ratio_policy,
    )  # fmt: skip
    return dispatch_call(_build_resize, (t,), options, out)


def interpolate_grad(
    dy: Any, t: Any, scale_factor: Any = None, mode: str = "nearest", nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
    *, size: Any = None, axes: int | Sequence[int] | None = None, preset: str | None = None,
    antialias: bool | None = None, cubic_coeff_a: float | None = None, exclude_outside: bool | None = None,
    roi: Sequence[float] | None = None, extrapolation_value: float = 0.0, keep_aspect_ratio_policy: str = "stretch",
    out: Any = None, **unknown_options: Never,
) -> Any:  # fmt: skip
    """Compute the gradient of `interpolate` with respect to `t` from `dy`, the gradient of its result.

    The other parameters are those of the forward call.
    """
    if unknown_options:
        reject_options("interpolate_grad", unknown_options)
    options = (
        scale_factor, size, axes, roi, preset, mode, nearest_mode, coordinate_transformation_mode, antialias,
        cubic_coeff_a, exclude_outside, extrapolation_value, keep_aspect_ratio_policy,
    )  # fmt: skip
    return dispatch_call(_build_resize_grad, (dy, t), options, out)


def _build_resize(t: Any, *options: Any) -> OperatorCall:
    return build_resize_call("interpolate", "resize", (), as_operand(t, "interpolate: t"), *options)


def _build_resize_grad(dy: Any, t: Any, scale_factor: Any, size: Any, axes: Any, *options: Any) -> OperatorCall:
    name = "interpolate_grad"
    dy, t = as_operand(dy, "interpolate_grad: dy"), as_operand(t, "interpolate_grad: t")
    rank, axes = _resolve_axes(name, t, scale_factor, size, axes)
    op = get_or_create_operator(_create_resize, name, "resize_grad", (), rank, scale_factor, size, axes, *options)
    return op, [dy, t]


def build_resize_call(
    name: str, operator_name: str, own_attributes: Any, t: Operand, scales: Any, sizes: Any, axes: Any, *options: Any
) -> OperatorCall:
    """Return a resize operator and its inputs, for the function `name`. `scales` or `sizes` may be an instruction.

    `own_attributes` are pairs of the name and the value of each attribute that `Resize` does not have.
    """
    values, inputs = sizes if scales is None else scales if sizes is None else None, [t]
    rank, axes = _resolve_axes(name, t, scales, sizes, axes)
    if isinstance(values, Instruction):  # they arrive at run time
        if (values.tensor_shape.dtype.kind in "iu") != (sizes is not None):
            raise ArgumentError(f"{name}: expected size as integers or scale_factor as floats, got {values!r}")
        scales, sizes, inputs = None, None, [t, values]
    op = get_or_create_operator(
        _create_resize, name, operator_name, own_attributes, rank, scales, sizes, axes, *options
    )
    return op, inputs


def _create_resize(
    name: str, operator_name: str, own_attributes: Any, rank: int, scales: Any, sizes: Any, *options: Any
) -> Any:
    """Create the operator from a cached one with other scales or sizes, as those may change on every call."""
    placeholders = None if scales is None else 1, None if sizes is None else 1
    op = get_or_create_operator(_create_template, name, operator_name, own_attributes, rank, *placeholders, *options)
    if sizes is not None:
        return op.with_values("sizes", expand_per_axis(f"{name}: size", sizes, len(op.sizes), check_size))
    if scales is not None:
        return op.with_values("scales", expand_per_axis(f"{name}: scale_factor", scales, len(op.scales), check_scale))
    return op


def _create_template(name: str, operator_name: str, own_attributes: Any, *options: Any) -> Any:
    return get_operator_class(operator_name)(**_parse_options(name, *options), **dict(own_attributes))


_FORWARDED_OPTIONS = (
    "mode",
    "nearest_mode",
    "coordinate_transformation_mode",
    "antialias",
    "cubic_coeff_a",
    "exclude_outside",
    "extrapolation_value",
    "keep_aspect_ratio_policy",
)


def _infer_axes(name: str, shape: Shape, label: str, values: Any) -> tuple[int, ...] | None:
    """Return the spatial axes if the scales or sizes in `values` refer to those, or None if they refer to all axes."""
    if is_sequence(values) or isinstance(values, Instruction):
        if (count := count_values(values)) == 2 and shape.ndim == 3:
            raise ArgumentError(
                f"{name}: {label}: expected one value for each of 3 axes of {shape}, got 2; "
                "pass axes=(0, 1) for (H, W, C), or axes=(1, 2) for (C, H, W)"
            )
        if not count or count != shape.ndim - 2:
            return None
    elif shape.ndim not in (4, 5):
        raise ArgumentError(
            f"{name}: a single number needs axes unless t is (N, C, H, W) or (N, C, D, H, W), got {shape}; "
            "for an (H, W, 3) image, pass axes=(0, 1)"
        )
    if is_likely_nhwc(shape.lens):
        raise ArgumentError(
            f"{name}: t, {shape}, may be (N, H, W, C) or (N, C, H, W), so it needs axes: "
            "pass axes=(1, 2) for the first, or axes=(2, 3) for the second"
        )
    return make_axis_order(shape.ndim)[2:]


def is_likely_nhwc(shape: Sequence[Size]) -> bool:
    return len(shape) == 4 and is_likely_channels_last(shape, 2)


def is_likely_channels_last(shape: Sequence[Size], spatial_rank: int) -> bool:
    """Return whether `shape` probably ends with spatial axes and then channels. Dynamic sides count as large enough."""
    return (
        isinstance(channel_count := shape[-1], int)
        and channel_count <= MAX_IMAGE_CHANNELS
        and all(side >= MIN_IMAGE_SIDE for side in shape[-spatial_rank - 1 : -1] if isinstance(side, int))
    )


def count_values(values: Any) -> Size:
    """Return the length of a sequence or an instruction of scales or sizes, or None if it is unknown."""
    if isinstance(values, Instruction):
        return values.tensor_shape.lens[0] if values.tensor_shape.ndim == 1 else None
    return len(values) if hasattr(values, "__len__") else None


def _resolve_axes(name: str, t: Operand, scales: Any, sizes: Any, axes: Any) -> tuple[int, Any]:
    """Return the rank of `t`, and `axes` or their default. Nothing else in the operator depends on `t`."""
    if scales is not None and sizes is not None:
        raise ArgumentError(f"{name}: expected scale_factor or size, got both")
    if axes is None and (scales is not None or sizes is not None):
        axes = _infer_axes(name, get_shape(t), *(("size", sizes) if scales is None else ("scale_factor", scales)))
    return get_rank(t), axes


def _parse_options(
    name: str, rank: int, scales: Any, sizes: Any, axes: Any, roi: Any, preset: Any, *options: Any
) -> dict[str, Any]:
    if axes is not None:
        axes = _check_axes(f"{name}: axes", axes if is_sequence(axes) else [axes])
        if not axes:
            raise ArgumentError(f"{name}: axes: expected at least one axis, got none")
    axis_count = len(axes) if axes else rank
    return apply_preset(name, preset, dict(zip(_FORWARDED_OPTIONS, options, strict=True))) | {
        "scales": () if scales is None else expand_per_axis(f"{name}: scale_factor", scales, axis_count, check_scale),
        "sizes": () if sizes is None else expand_per_axis(f"{name}: size", sizes, axis_count, check_size),
        "axes": axes or (),
        "roi": () if roi is None else roi,
    }
