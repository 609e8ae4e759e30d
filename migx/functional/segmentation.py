"""Resizing of class scores and of label maps."""

from collections.abc import Sequence
from typing import Any, Never

from migx.errors import ArgumentError
from migx.functional.dispatch import OperatorCall, as_operand, dispatch_call, get_shape
from migx.functional.resize import build_resize_call, count_values, is_likely_channels_last
from migx.functional.spellings import reject_options
from migx.ir import Instruction
from migx.ops.attributes import is_sequence
from migx.shape import Shape


def interpolate_argmax(
    t: Any, size: Any = None, scale_factor: Any = None, mode: str = "linear",
    *, axis: int = 1, axes: int | Sequence[int] | None = None, nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel", preset: str | None = None, antialias: bool | None = None,
    cubic_coeff_a: float | None = None, exclude_outside: bool | None = None, roi: Sequence[float] | None = None,
    extrapolation_value: float = 0.0, keep_aspect_ratio_policy: str = "stretch", out: Any = None,
    **unknown_options: Never,
) -> Any:  # fmt: skip
    """Compute `interpolate(t, ...).argmax(axis)` without storing the resized tensor.

    The result is int64 and does not have `axis`. As in NumPy, it is the index of the first maximum, or of the first
    NaN. The parameters that are not listed here are those of `interpolate`.

    Args:
        t: The class scores: floats, or integers of 8 or 16 bits.
        axis: The axis of the classes.
    """
    if unknown_options:
        reject_options("interpolate_argmax", unknown_options)
    options = (
        axis, scale_factor, size, axes, roi, preset, mode, nearest_mode, coordinate_transformation_mode, antialias,
        cubic_coeff_a, exclude_outside, extrapolation_value, keep_aspect_ratio_policy,
    )  # fmt: skip
    return dispatch_call(_build_resize_argmax, (t,), options, out)


def interpolate_labels(
    labels: Any, size: Any = None, scale_factor: Any = None, mode: str = "linear",
    *, axes: int | Sequence[int] | None = None, nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel", preset: str | None = None, antialias: bool | None = None,
    cubic_coeff_a: float | None = None, exclude_outside: bool | None = None, roi: Sequence[float] | None = None,
    extrapolation_value: float = 0.0, keep_aspect_ratio_policy: str = "stretch", out: Any = None,
    **unknown_options: Never,
) -> Any:  # fmt: skip
    """Resize a label map: the result is the argmax of its resized one-hot encoding, which is never stored.

    The result has the dtype of `labels`, and a tie goes to the lowest label. The parameters that are not listed here
    are those of `interpolate`.

    Args:
        labels: Integers or bools, with any values.
        axes: The axes that `size`, `scale_factor` and `roi` refer to. By default, k values refer to the last k axes,
            and a single number to the spatial axes of `(W,)`, `(H, W)`, `(N, 1, H, W)` or `(N, C, D, H, W)`.
        extrapolation_value: For "tf_crop_and_resize", the label of outputs whose position is outside the input.
    """
    if unknown_options:
        reject_options("interpolate_labels", unknown_options)
    options = (
        scale_factor, size, axes, roi, preset, mode, nearest_mode, coordinate_transformation_mode, antialias,
        cubic_coeff_a, exclude_outside, extrapolation_value, keep_aspect_ratio_policy,
    )  # fmt: skip
    return dispatch_call(_build_resize_labels, (labels,), options, out)


def _build_resize_argmax(t: Any, axis: Any, scale_factor: Any, size: Any, axes: Any, *options: Any) -> OperatorCall:
    t = as_operand(t, "interpolate_argmax: t")
    own_attributes, shape = (("axis", axis), ("keepdims", False)), get_shape(t)
    call = build_resize_call(
        "interpolate_argmax", "resize_argmax", own_attributes, t, scale_factor, size, axes, *options
    )
    op: Any = call[0]
    if axes is None and op.normalize_axes([op.axis], shape.ndim, "axis")[0] in op.axes:
        raise ArgumentError(
            f"interpolate_argmax: the default axes of {shape}, {op.axes}, include the class axis, axis={op.axis}; "
            "pass axes, such as axes=(1, 2) for (N, H, W, C)"
        )
    return call


def _build_resize_labels(labels: Any, scale_factor: Any, size: Any, axes: Any, *options: Any) -> OperatorCall:
    labels = as_operand(labels, "interpolate_labels: labels")
    values = size if scale_factor is None else scale_factor
    if axes is None and values is not None:
        axes = _infer_label_axes(get_shape(labels), values)
    return build_resize_call("interpolate_labels", "resize_labels", (), labels, scale_factor, size, axes, *options)


def _infer_label_axes(shape: Shape, values: Any) -> tuple[int, ...] | None:
    """Return the trailing axes that the sizes or scales in `values` refer to, or None if their count is invalid."""
    rank = shape.ndim
    if is_sequence(values) or isinstance(values, Instruction):
        axis_count = count if isinstance(count := count_values(values), int) else rank
    elif rank <= 2:
        axis_count = rank
    elif rank == 5 or (rank == 4 and shape.lens[1] == 1):
        axis_count = rank - 2
    else:
        raise ArgumentError(
            "interpolate_labels: a single number needs axes unless labels is (W,), (H, W), (N, 1, H, W) or "
            f"(N, C, D, H, W), got {shape}; pass axes=(-2, -1) for maps, or axes=(-3, -2, -1) for volumes"
        )
    if not 0 < axis_count <= rank:
        return None
    axes = tuple(range(rank - axis_count, rank))
    if axis_count < rank and is_likely_channels_last(shape.lens, axis_count):
        raise ArgumentError(
            f"interpolate_labels: the last axis of labels, {shape}, may hold channels, so it needs axes: "
            f"pass axes={tuple(axis - 1 for axis in axes)} if it does, or axes={axes} if it does not"
        )
    return axes
