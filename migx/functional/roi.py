"""RoiAlign and its gradient."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from migx.device.cache_key import get_or_create_operator
from migx.dtypes import INT64, get_accumulator_dtype
from migx.errors import ArgumentError, ShapeError, format_value
from migx.functional.dispatch import (
    Operand,
    OperatorCall,
    as_operand,
    dispatch_call,
    expand_per_axis,
    get_rank,
    get_shape,
)
from migx.ops import MultiScaleRoiAlign, MultiScaleRoiAlignGrad, RoiAlign, RoiAlign3d, RoiAlign3dGrad, RoiAlignGrad
from migx.ops.attributes import flag
from migx.ops.operation import as_tuple
from migx.ops.roi.base import check_bin_count


def roi_align(
    t: Any,
    rois: Any,
    batch_index: Any,
    output_size: int | Sequence[int],
    spatial_scale: float,
    sampling_ratio: int = 0,
    *,
    aligned: bool = False,
    mode: str = "avg",
    out: Any = None,
) -> Any:
    """Pool each box of the feature map `t` to a grid of bins by interpolation, returning `(R, C, *output_size)`.

    Args:
        t: The feature map or image, `(N, C, H, W)`, or a volume, `(N, C, D, H, W)`: floats, or uint8.
        rois: The boxes, `(R, 4)` as x1, y1, x2, y2; for a volume, `(R, 6)` as x1, y1, z1, x2, y2, z2.
        batch_index: The index of each box's image in `t`, `(R,)`.
        output_size: The bin count per spatial axis, or one count for all of them.
        spatial_scale: The factor from box coordinates to feature map coordinates.
        sampling_ratio: The number of samples per bin and axis. 0 takes about one sample per pixel.
        aligned: Shift the scaled boxes by half a pixel, so that pixel centers are at 0.5, 1.5, ...
        mode: "avg", "max" (ONNX's: the largest weighted corner) or "max_interpolated" (the largest sample).
        out: The array to write to.
    """
    options = output_size, spatial_scale, sampling_ratio, aligned, mode
    return dispatch_call(_build_roi_align, (t, rois, batch_index), options, out)


def roi_align_grad(
    dy: Any,
    rois: Any,
    batch_index: Any,
    t: Any,
    spatial_scale: float,
    sampling_ratio: int = 0,
    *,
    aligned: bool = False,
    mode: str = "avg",
    out: Any = None,
) -> Any:
    """Compute the gradient of `roi_align` with respect to `t` from `dy`, the gradient of its result.

    The shape of `dy` determines the output size. The other parameters are those of the forward call.
    """
    options = spatial_scale, sampling_ratio, aligned, mode
    return dispatch_call(_build_roi_align_grad, (dy, rois, batch_index, t), options, out)


def multiscale_roi_align(
    levels: Sequence[Any], rois: Any, batch_index: Any, output_size: int | Sequence[int],
    spatial_scales: Sequence[float], sampling_ratio: int = 0, *, aligned: bool = False, mode: str = "avg",
    canonical_scale: float = 224.0, canonical_level: int = 4, out: Any = None,
) -> Any:  # fmt: skip
    """Apply `roi_align` to a feature pyramid, where the size of each box selects its level.

    `levels` are the feature maps, finest first, and `spatial_scales` has the `spatial_scale` of each. A box with side
    length `canonical_scale` is assigned to the level whose scale is `2 ** -canonical_level`, and a box twice as large
    to the next coarser level. See `roi_align` for the other parameters.
    """
    options = output_size, spatial_scales, canonical_scale, canonical_level, sampling_ratio, aligned, mode
    return dispatch_call(_build_multiscale_roi_align, (*_validate_levels(levels), rois, batch_index), options, out)


def multiscale_roi_align_grad(
    dy: Any, rois: Any, batch_index: Any, levels: Sequence[Any], spatial_scales: Sequence[float],
    sampling_ratio: int = 0, *, aligned: bool = False, mode: str = "avg", canonical_scale: float = 224.0,
    canonical_level: int = 4,
) -> tuple[Any, ...]:  # fmt: skip
    """Compute the gradient of `multiscale_roi_align` with respect to each of `levels`, and return them as a tuple.

    `dy` is the gradient of the result. The other parameters are those of the forward call.
    """
    options = spatial_scales, canonical_scale, canonical_level, sampling_ratio, aligned, mode
    tensors = dy, rois, batch_index, *_validate_levels(levels)
    return as_tuple(dispatch_call(_build_multiscale_roi_align_grad, tensors, options, None))


def _build_roi_align(t: Any, rois: Any, batch_index: Any, *options: Any) -> OperatorCall:
    t = as_operand(t, "roi_align: t")
    op = get_or_create_operator(_create_roi_align, _get_spatial_rank(t), *options)
    return op, [t, *parse_boxes("roi_align", t, rois, batch_index)]


def _create_roi_align(rank: int, output_size: Any, scale: Any, *options: Any) -> RoiAlign | RoiAlign3d:
    bins = expand_per_axis("roi_align: output_size", output_size, rank, check_bin_count)
    return (RoiAlign3d if rank == 3 else RoiAlign)(
        spatial_scale=scale, **_parse_attributes("roi_align", bins, *options)
    )


def _build_roi_align_grad(dy: Any, rois: Any, batch_index: Any, t: Any, *options: Any) -> OperatorCall:
    name = "roi_align_grad"
    dy, t = as_operand(dy, f"{name}: dy"), as_operand(t, f"{name}: t")
    op = get_or_create_operator(_create_roi_align_grad, get_bin_counts(name, dy, _get_spatial_rank(t)), *options)
    return op, [dy, *parse_boxes(name, t, rois, batch_index), t]


def _create_roi_align_grad(bins: Sequence[int], scale: Any, *options: Any) -> RoiAlignGrad | RoiAlign3dGrad:
    operator_class = RoiAlign3dGrad if len(bins) == 3 else RoiAlignGrad
    return operator_class(spatial_scale=scale, **_parse_attributes("roi_align_grad", bins, *options))


def _build_multiscale_roi_align(*args: Any) -> OperatorCall:
    name = "multiscale_roi_align"
    *levels, rois, batch_index = args[:-7]
    levels = [as_operand(level, f"{name}: levels") for level in levels]
    op = get_or_create_operator(_create_multiscale_roi_align, name, *args[-7:])
    return op, [*levels, *parse_boxes(name, levels[0], rois, batch_index)]


def _create_multiscale_roi_align(name: str, output_size: Any, *options: Any) -> MultiScaleRoiAlign:
    bins = expand_per_axis(f"{name}: output_size", output_size, 2, check_bin_count)
    return MultiScaleRoiAlign(**_parse_pyramid_attributes(name, bins, *options))


def _build_multiscale_roi_align_grad(dy: Any, rois: Any, batch_index: Any, *args: Any) -> OperatorCall:
    name = "multiscale_roi_align_grad"
    dy, levels = as_operand(dy, f"{name}: dy"), [as_operand(level, f"{name}: levels") for level in args[:-6]]
    op = get_or_create_operator(_create_multiscale_roi_align_grad, name, get_bin_counts(name, dy, 2), *args[-6:])
    return op, [dy, *parse_boxes(name, levels[0], rois, batch_index), *levels]


def _create_multiscale_roi_align_grad(*options: Any) -> MultiScaleRoiAlignGrad:
    return MultiScaleRoiAlignGrad(**_parse_pyramid_attributes(*options))


def _get_spatial_rank(t: Operand) -> int:
    """Return 3 for a volume, and otherwise 2. The operator rejects a `t` of any other rank."""
    return 3 if get_rank(t) == 5 else 2


def _validate_levels(levels: Any) -> Sequence[Any]:
    if not isinstance(levels, (list, tuple)) or not levels:
        raise ArgumentError(
            f"multiscale_roi_align: levels: expected a list of feature maps, got {format_value(type(levels))}"
        )
    return levels


def get_bin_counts(name: str, dy: Operand, rank: int) -> Sequence[Any]:
    bins = get_shape(dy).lens[2:]
    if len(bins) != rank or {*map(type, bins)} != {int}:
        raise ShapeError(f"{name}: dy: expected shape (R, C, ...) with {rank} static bin counts, got {get_shape(dy)}")
    return bins


def _parse_pyramid_attributes(
    name: str, bins: Sequence[Any], scales: Any, canonical_scale: Any, canonical_level: Any, *options: Any
) -> dict[str, Any]:
    pyramid = {"spatial_scales": scales, "canonical_scale": canonical_scale, "canonical_level": canonical_level}
    return pyramid | _parse_attributes(name, bins, *options)


def _parse_attributes(name: str, bins: Sequence[Any], sampling_ratio: Any, aligned: Any, mode: Any) -> dict[str, Any]:
    return dict(zip(("output_width", "output_height", "output_depth"), reversed(bins), strict=False)) | {
        "coordinate_transformation_mode": "half_pixel" if flag(f"{name}: aligned", aligned) else "output_half_pixel",
        "mode": mode,
        "sampling_ratio": sampling_ratio,
    }


def parse_boxes(name: str, t: Operand, rois: Any, batch_index: Any, column_count: int = 0) -> list[Operand]:
    """Convert `rois` and `batch_index` to operands. `t` sets the dtype of a list and the shape of an empty one."""
    boxes, indices = as_operand(rois, name + ": rois"), as_operand(batch_index, name + ": batch_index")
    if type(rois) is type(batch_index) is np.ndarray and rois.size and batch_index.size:
        return [boxes, indices]
    if boxes is not rois and isinstance(rois, list | tuple) and isinstance(boxes, np.ndarray):
        with np.errstate(over="ignore"):
            boxes = boxes.astype(get_accumulator_dtype(get_shape(t).dtype))
    if isinstance(boxes, np.ndarray) and boxes.ndim == 1 and not boxes.size:
        boxes = boxes.reshape(0, column_count or 2 * max(get_rank(t) - 2, 0))
    if isinstance(indices, np.ndarray) and not indices.size:
        indices = indices.astype(INT64, copy=False)
    return [boxes, indices]
