"""The detection operators beside RoiAlign: RoiPool, rotated and position-sensitive RoiAlign, and pasting masks."""

from collections.abc import Sequence
from typing import Any

from migx.device.cache_key import get_or_create_operator
from migx.functional.dispatch import OperatorCall, as_operand, dispatch_call, expand_per_axis
from migx.functional.nms import as_boxes
from migx.functional.roi import get_bin_counts, parse_boxes
from migx.ops import PasteMasks, op
from migx.ops.attributes import integer
from migx.ops.roi.base import check_bin_count

_OPTION_NAMES = "spatial_scale", "sampling_ratio", "aligned", "clockwise"


def roi_align_rotated(
    t: Any, rois: Any, batch_index: Any, output_size: int | Sequence[int], spatial_scale: float,
    sampling_ratio: int = 0, *, aligned: bool = True, clockwise: bool = False, out: Any = None,
) -> Any:  # fmt: skip
    """Apply `roi_align` in "avg" mode to rotated boxes, as Detectron2 does.

    `rois` is `(R, 5)`: the center's x and y, the width, the height, and degrees counter-clockwise, or `clockwise`.
    """
    options = "roi_align_rotated", output_size, spatial_scale, sampling_ratio, aligned, clockwise
    return dispatch_call(_build_forward, (t, rois, batch_index), options, out)


def roi_align_rotated_grad(
    dy: Any, rois: Any, batch_index: Any, t: Any, spatial_scale: float, sampling_ratio: int = 0,
    *, aligned: bool = True, clockwise: bool = False, out: Any = None,
) -> Any:  # fmt: skip
    """Compute the gradient of `roi_align_rotated` with respect to `t` from `dy`, the gradient of its result."""
    options = "roi_align_rotated_grad", spatial_scale, sampling_ratio, aligned, clockwise
    return dispatch_call(_build_gradient, (dy, rois, batch_index, t), options, out)


def roi_pool(
    t: Any, rois: Any, batch_index: Any, output_size: int | Sequence[int], spatial_scale: float, *, out: Any = None
) -> Any:
    """Take the maximum of each bin of each box, as ONNX's MaxRoiPool does. The parameters are those of `roi_align`.

    Scaled corners are rounded to whole pixels, and include their ends. A bin outside `t` is 0.
    """
    return dispatch_call(_build_forward, (t, rois, batch_index), ("roi_pool", output_size, spatial_scale), out)


def roi_pool_grad(dy: Any, rois: Any, batch_index: Any, t: Any, spatial_scale: float, *, out: Any = None) -> Any:
    """Compute the gradient of `roi_pool` with respect to `t`: each value of `dy` goes to its bin's first maximum."""
    return dispatch_call(_build_gradient, (dy, rois, batch_index, t), ("roi_pool_grad", spatial_scale), out)


def ps_roi_align(
    t: Any, rois: Any, batch_index: Any, output_size: int | Sequence[int], spatial_scale: float,
    sampling_ratio: int = 0, *, out: Any = None,
) -> Any:  # fmt: skip
    """Apply an aligned `roi_align` in which each bin has its own channels, returning `(R, C / (h * w), h, w)`.

    Bin `(i, j)` of channel c reads channel `(c * h + i) * w + j` of `t`, where `(h, w)` is `output_size`.
    """
    options = "ps_roi_align", output_size, spatial_scale, sampling_ratio
    return dispatch_call(_build_forward, (t, rois, batch_index), options, out)


def ps_roi_align_grad(
    dy: Any, rois: Any, batch_index: Any, t: Any, spatial_scale: float, sampling_ratio: int = 0, *, out: Any = None
) -> Any:
    """Compute the gradient of `ps_roi_align` with respect to `t` from `dy`, the gradient of its result."""
    options = "ps_roi_align_grad", spatial_scale, sampling_ratio
    return dispatch_call(_build_gradient, (dy, rois, batch_index, t), options, out)


def paste_masks(masks: Any, boxes: Any, size: Any, *, threshold: float | None = None, out: Any = None) -> Any:
    """Resize each mask to its box in an image of zeros, returning `(R, *size)`.

    Args:
        masks: `(R, h, w)`.
        boxes: `(R, 4)` as x1, y1, x2, y2, with exclusive ends. A pixel whose center is inside its box samples the
            mask linearly, with its edges repeated.
        size: The image's height and width.
        threshold: If given, the result is boolean: true where a sample is above it.
        out: The array to write to.
    """
    return dispatch_call(_build_paste, (masks, boxes), (size, threshold), out)


def _build_forward(t: Any, rois: Any, batch_index: Any, name: str, *options: Any) -> OperatorCall:
    t = as_operand(t, f"{name}: t")
    boxes = parse_boxes(name, t, rois, batch_index, 5 if "rotated" in name else 4)
    return get_or_create_operator(_create_operator, name, *options), [t, *boxes]


def _build_gradient(dy: Any, rois: Any, batch_index: Any, t: Any, name: str, *options: Any) -> OperatorCall:
    dy = as_operand(dy, f"{name}: dy")
    operator, (t, *boxes) = _build_forward(t, rois, batch_index, name, get_bin_counts(name, dy, 2), *options)
    return operator, [dy, *boxes, t]


def _create_operator(name: str, output_size: Any, *options: Any) -> Any:
    height, width = expand_per_axis(f"{name}: output_size", output_size, 2, check_bin_count)
    return op(name, output_height=height, output_width=width, **dict(zip(_OPTION_NAMES, options, strict=False)))


def _build_paste(masks: Any, boxes: Any, size: Any, threshold: Any) -> OperatorCall:
    masks, boxes = as_operand(masks, "paste_masks: masks"), as_boxes(boxes, "paste_masks: boxes", 4)
    height, width = expand_per_axis("paste_masks: size", size, 2, integer(0))
    return PasteMasks(height=height, width=width, threshold=threshold), [masks, boxes]
