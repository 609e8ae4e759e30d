"""migx's functions on tensors. Each calls one custom operator, and none requires `enable()`."""

from collections.abc import Sequence
from typing import Any, Never

from torch import Tensor

from migx.errors import ArgumentError, format_value
from migx.functional.pooling import Ints
from migx.functional.spellings import reject_options
from migx.torch.operators.calls import call_operator, convert_to_builtin


def roi_align(
    t: Tensor, rois: Tensor, batch_index: Tensor, output_size: Ints, spatial_scale: float, sampling_ratio: int = 0,
    *, aligned: bool = False, mode: str = "avg",
) -> Tensor:  # fmt: skip
    """Compute `migx.roi_align` on tensors, differentiably in `t`.

    Boxes get no gradient. The max modes raise an error in double backward and in forward mode.
    """
    options = output_size, spatial_scale, sampling_ratio, aligned, mode
    return call_operator("roi_align", (t, rois, batch_index), options)[0]


def multiscale_roi_align(
    levels: Sequence[Tensor], rois: Tensor, batch_index: Tensor, output_size: Ints, spatial_scales: Sequence[float],
    sampling_ratio: int = 0, *, aligned: bool = False, mode: str = "avg", canonical_scale: float = 224.0,
    canonical_level: int = 4,
) -> Tensor:  # fmt: skip
    """Compute `migx.multiscale_roi_align` on tensors, differentiably in `levels` as `roi_align` is in `t`."""
    options = output_size, spatial_scales, sampling_ratio, aligned, mode, canonical_scale, canonical_level
    return call_operator("multiscale_roi_align", (*levels, rois, batch_index), options)[0]


def roi_align_rotated(
    t: Tensor, rois: Tensor, batch_index: Tensor, output_size: Ints, spatial_scale: float, sampling_ratio: int = 0,
    *, aligned: bool = True, clockwise: bool = False,
) -> Tensor:  # fmt: skip
    """Compute `migx.roi_align_rotated` on tensors, differentiably in `t`."""
    options = output_size, spatial_scale, sampling_ratio, aligned, clockwise
    return call_operator("roi_align_rotated", (t, rois, batch_index), options)[0]


def average_pool(
    t: Tensor, kernel_size: Ints, stride: Ints | None = None, padding: Ints | None = None, out_pads: Ints | None = None,
    dilation: Ints | None = None, in_dilations: Ints | None = None, auto_pad: str = "not_set", ceil_mode: bool = False,
    *, count_include_pad: bool = False,
) -> Tensor:  # fmt: skip
    """Compute `migx.average_pool` on a tensor, differentiably."""
    options = kernel_size, stride, padding, out_pads, dilation, in_dilations, auto_pad, ceil_mode, count_include_pad
    return call_operator("average_pool", (t,), options)[0]


def max_pool(
    t: Tensor, kernel_size: Ints, stride: Ints | None = None, padding: Ints | None = None, out_pads: Ints | None = None,
    dilation: Ints | None = None, in_dilations: Ints | None = None, auto_pad: str = "not_set", ceil_mode: bool = False,
    storage_order: str = "row", *, return_indices: bool = False,
) -> Any:  # fmt: skip
    """Compute `migx.max_pool` on a tensor, differentiably. Double backward and forward mode raise an error."""
    options = kernel_size, stride, padding, out_pads, dilation, in_dilations, auto_pad, ceil_mode, storage_order
    if return_indices:
        return tuple(call_operator("max_pool_with_indices", (t,), options))
    return call_operator("max_pool", (t,), options)[0]


def lp_pool(
    t: Tensor, kernel_size: Ints, stride: Ints | None = None, padding: Ints | None = None, out_pads: Ints | None = None,
    dilation: Ints | None = None, in_dilations: Ints | None = None, auto_pad: str = "not_set", ceil_mode: bool = False,
    *, p: int = 2,
) -> Tensor:  # fmt: skip
    """Compute `migx.lp_pool` on a CPU tensor, differentiably. Forward mode raises an error."""
    options = kernel_size, stride, padding, out_pads, dilation, in_dilations, auto_pad, ceil_mode, p
    return call_operator("lp_pool", (t,), options)[0]


def adaptive_average_pool(t: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """Compute `migx.adaptive_average_pool` on a tensor, differentiably."""
    return call_operator("adaptive_average_pool", (t,), (_fill_output_size(t, output_size),))[0]


def adaptive_max_pool(
    t: Tensor, output_size: int | Sequence[int | None], storage_order: str = "row", *, return_indices: bool = False
) -> Any:
    """Compute `migx.adaptive_max_pool` on a tensor, differentiably, with the limits of `max_pool`."""
    options = _fill_output_size(t, output_size), storage_order
    if return_indices:
        return tuple(call_operator("adaptive_max_pool_with_indices", (t,), options))
    return call_operator("adaptive_max_pool", (t,), options)[0]


def _fill_output_size(t: Tensor, output_size: Any) -> Any:
    """Replace each None, which a schema's list cannot hold, with the size of its axis."""
    if isinstance(output_size, (list, tuple)) and isinstance(t, Tensor) and len(output_size) == t.ndim - 2:
        return [t.shape[axis] if size is None else size for axis, size in enumerate(output_size, 2)]
    return list(t.shape[2:]) if output_size is None and isinstance(t, Tensor) else output_size


def interpolate(
    t: Tensor, scale_factor: Any = None, mode: str = "nearest", nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
    *, size: Any = None, axes: Ints | None = None, preset: str | None = None, antialias: bool | None = None,
    cubic_coeff_a: float | None = None, exclude_outside: bool | None = None, roi: Sequence[float] | None = None,
    extrapolation_value: float = 0.0, keep_aspect_ratio_policy: str = "stretch", **unknown_options: Never,
) -> Tensor:  # fmt: skip
    """Compute `migx.interpolate` on a tensor, differentiably."""
    options = (
        mode, nearest_mode, coordinate_transformation_mode, preset, antialias, cubic_coeff_a, exclude_outside, roi,
        extrapolation_value, keep_aspect_ratio_policy,
    )  # fmt: skip
    return _call_resize("interpolate", t, scale_factor, size, axes, options, unknown_options)


def interpolate_argmax(
    t: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "linear",
    *, axis: int = 1, axes: Ints | None = None, nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel", preset: str | None = None, antialias: bool | None = None,
    cubic_coeff_a: float | None = None, exclude_outside: bool | None = None, roi: Sequence[float] | None = None,
    extrapolation_value: float = 0.0, keep_aspect_ratio_policy: str = "stretch", **unknown_options: Never,
) -> Tensor:  # fmt: skip
    """Compute `migx.interpolate_argmax` on a CPU tensor: the int64 class of each pixel of the resized scores."""
    options = (
        mode, nearest_mode, coordinate_transformation_mode, preset, antialias, cubic_coeff_a, exclude_outside, roi,
        extrapolation_value, keep_aspect_ratio_policy, axis,
    )  # fmt: skip
    return _call_resize("interpolate_argmax", t, scale_factor, size, axes, options, unknown_options)


def _call_resize(
    name: str, t: Tensor, scale_factor: Any, size: Any, axes: Any, options: tuple[Any, ...], unknown_options: Any
) -> Tensor:
    if unknown_options:
        reject_options(name, unknown_options)
    axis_count = None
    if axes is not None:
        axes = convert_to_builtin(axes)
        axes = axes if isinstance(axes, (list, tuple, range)) else [axes]
        axis_count = len(axes)
    return call_operator(name, (t,), (scale_factor, size, axes, *options), axis_count)[0]


def grid_sample(
    t: Tensor, grid: Tensor, mode: str = "linear", padding_mode: str = "zeros", align_corners: bool = False
) -> Tensor:
    """Compute `migx.grid_sample` on tensors, differentiably in `t` and `grid`, whose dtypes may differ."""
    return call_operator("grid_sample", (t, grid), (mode, padding_mode, align_corners))[0]


def deformable_attention(
    value: Tensor, level_sizes: Any, locations: Tensor, weights: Tensor, *, point_counts: Sequence[int] | None = None
) -> Tensor:
    """Compute `migx.deformable_attention` on tensors, differentiably in `value`, `locations` and `weights`.

    Their dtypes may differ, as under autocast, and the result has that of `value`. `level_sizes` is a list or a tensor
    of `(H, W)` pairs.
    """
    options = _flatten_level_sizes(convert_to_builtin(level_sizes)), point_counts
    return call_operator("deformable_attention", (value, locations, weights), options)[0]


def _flatten_level_sizes(level_sizes: Any) -> list[Any]:
    sizes = [convert_to_builtin(size) for size in level_sizes] if isinstance(level_sizes, (list, tuple)) else []
    if not sizes or not all(isinstance(size, (list, tuple)) and len(size) == 2 for size in sizes):
        raise ArgumentError(
            f"deformable_attention: level_sizes: expected (H, W) for each level, got {format_value(level_sizes)}"
        )
    return [convert_to_builtin(side) for size in sizes for side in size]


def batched_nms(
    boxes: Tensor, scores: Tensor, classes: Tensor, iou_threshold: float,
    *, score_threshold: float | None = None, max_output: int | None = None,
) -> Tensor:  # fmt: skip
    """Compute `migx.nms` with `classes` on tensors: the int64 indices of the kept boxes, by descending score.

    The positional parameters are those of torchvision's `batched_nms`. That separates the classes by adding offsets to
    the coordinates, which rounds them; this function compares the original boxes.
    """
    return call_operator("batched_nms", (boxes, scores, classes), (iou_threshold, score_threshold, max_output))[0]
