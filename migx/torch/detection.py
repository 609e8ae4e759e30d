"""Dispatch rules for torchvision's RoiAlign and NMS."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from migx import ops
from migx.arrays import Layout, is_innermost_axis
from migx.dtypes import INT64
from migx.ops.nms import has_flipped_box
from migx.ops.roi.base import ensure_feature_map_layouts
from migx.torch.decisions import DispatchDecision, DispatchRule
from migx.torch.fallback import EMPTY, FULL_PRECISION_DTYPES, INVALID, require_dtype, require_faster, require_supported
from migx.torch.tensor_launch import CPU, TensorLaunch, TensorLayout, convert_dtype, copy_to_format, view_as_numpy

MIN_NMS_BOX_COUNT = 16  # with fewer boxes, migx is no faster than torchvision
MIN_ROI_COST = 100  # of a box, in torchvision's reads of a sample; computing its position costs 3
_FLIPPED = "a box is flipped; order its corners so that x1 <= x2 and y1 <= y2"


@functools.lru_cache(maxsize=64)
def _create_roi_operator(
    operator_class: Any, spatial_scale: float, height: int, width: int, sampling_ratio: int, aligned: bool
) -> Any:
    return operator_class(
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=height,
        output_width=width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )


def require_supported_boxes(rois: Tensor, values: Tensor) -> None:
    # torchvision computes with 16-bit boxes in 16-bit precision.
    require_dtype(values.dtype, FULL_PRECISION_DTYPES)
    require_supported(
        rois.dtype == values.dtype and rois.ndim == 2 and rois.shape[1] == 5 and values.ndim == 4, INVALID
    )
    require_supported(rois.numel() and values.numel(), EMPTY)


def _create_roi_decision(
    op: Any, values: Tensor, rois: Tensor, *input_shapes: Sequence[int], rejects_flipped_boxes: bool = False
) -> DispatchDecision:
    """Return the decision to run `op` on `values` (`x` or `dy`) and `rois`, whose column 0 holds batch indices.

    For a gradient, `input_shapes` holds the shape of `x`, whose values are not read.
    """
    cost = op.output_height * op.output_width * op.sampling_ratio**2 * (values.shape[1] + 3)
    require_faster(op.sampling_ratio <= 0 or cost >= MIN_ROI_COST, "boxes of very few samples")
    dtype, box_count = convert_dtype(values.dtype), rois.shape[0]
    layout: Any = TensorLayout(values).convert()
    # The gradient has the order of `dy`'s axes, so a channels-last one would cost a copy of the whole map.
    is_in_place = not input_shapes and ensure_feature_map_layouts([layout])[0] is layout
    if is_in_place and is_innermost_axis(layout, 1):  # transpose the smaller of the map and the result
        is_in_place = box_count * op.output_height * op.output_width < values.numel() // values.shape[1]
    layouts = [
        layout if is_in_place else Layout.create_dense(dtype, values.shape),
        Layout.from_element_strides(dtype, (box_count, 4), (5, 1)),
        Layout.from_element_strides(INT64, (box_count,), (5,)),
        *[Layout.create_dense(dtype, shape) for shape in input_shapes],
    ]
    launch = TensorLaunch(op, layouts, torch.contiguous_format)
    needs_copy = not (is_in_place or values.is_contiguous())
    itemsize, null_pointers = dtype.itemsize, [None] * len(input_shapes)

    def run_roi_align(values: Tensor, rois: Tensor, *_: Any) -> Tensor:
        # Pass pointers: creating a view of the corners or the indices costs as much as sampling a few boxes.
        values, rois = copy_to_format(values, torch.contiguous_format) if needs_copy else values, rois.contiguous()
        if rejects_flipped_boxes:
            require_supported(not has_flipped_box(view_as_numpy(rois)), _FLIPPED)
        batch_indices = rois.long()
        pointers = [values.data_ptr(), rois.data_ptr() + itemsize, batch_indices.data_ptr(), *null_pointers]
        [result] = launch.run_on_pointers(pointers)
        return result if launch.has_result_format else copy_to_format(result, torch.contiguous_format)

    return DispatchDecision(run_roi_align, launch)


def call_torchvision(kernel: Any, *args: Any) -> Any:
    """Call torchvision's `kernel`, raising RuntimeError for a flipped box as `torch.ops` does.

    `call_boxed` alone would translate that `std::length_error` into a ValueError.
    """
    try:
        return kernel(*args)
    except ValueError as error:
        raise RuntimeError(*error.args) from None


def decide_roi_align(
    x: Tensor, rois: Tensor, spatial_scale: float, height: int, width: int, sampling_ratio: int, aligned: bool
) -> DispatchDecision:
    require_supported_boxes(rois, x)
    op = _create_roi_operator(ops.RoiAlign, spatial_scale, height, width, sampling_ratio, aligned)
    # torchvision raises an error for the negative sample count of a flipped box.
    return _create_roi_decision(op, x, rois, rejects_flipped_boxes=aligned and sampling_ratio <= 0)


def decide_roi_align_backward(
    dy: Tensor, rois: Tensor, spatial_scale: float, height: int, width: int, *args: Any
) -> DispatchDecision:
    *input_shape, sampling_ratio, aligned = args
    require_supported_boxes(rois, dy)
    require_supported(min(input_shape) >= 0, INVALID)
    op = _create_roi_operator(ops.RoiAlignGrad, spatial_scale, height, width, sampling_ratio, aligned)
    return _create_roi_decision(op, dy, rois, input_shape)


@functools.lru_cache(maxsize=64)
def _create_nms_operator(threshold: float, is_float64: bool) -> ops.Nms:
    """Return the NMS operator for `threshold`.

    torchvision compares a float32 IoU with a float64 threshold, which equals rounding the threshold down to float32.
    """
    nearest = np.float32(min(threshold, 2))
    rounded_down = nearest if float(nearest) <= threshold else np.nextafter(nearest, np.float32(-1))
    return ops.Nms(iou_threshold=threshold if is_float64 else float(rounded_down))


def decide_nms(boxes: Tensor, scores: Tensor, threshold: float) -> DispatchDecision:
    require_supported(scores.numel(), EMPTY)
    require_faster(scores.numel() >= MIN_NMS_BOX_COUNT, "very few boxes")
    require_dtype(boxes.dtype, FULL_PRECISION_DTYPES)
    require_supported(scores.dtype == boxes.dtype and scores.ndim == 1 and boxes.shape == (scores.numel(), 4), INVALID)
    op = _create_nms_operator(threshold, boxes.itemsize == 8)

    def run_nms(boxes: Tensor, scores: Tensor, _: float) -> Tensor:
        boxes, scores = boxes.contiguous(), scores.contiguous()
        require_supported(not has_flipped_box(corners := view_as_numpy(boxes)), _FLIPPED)
        selected_indices = op.run((corners, view_as_numpy(scores)))
        result = torch.empty(len(selected_indices), dtype=torch.int64, device=CPU)
        view_as_numpy(result)[:] = selected_indices
        return result

    return DispatchDecision(run_nms, is_cacheable=False)  # the box count rarely repeats


DISPATCH_RULES: dict[str, DispatchRule] = {
    "roi_align": decide_roi_align,
    "_roi_align_backward": decide_roi_align_backward,
    "nms": decide_nms,
}
