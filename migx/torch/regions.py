"""Dispatch rules for torchvision's RoiPool, position-sensitive RoiAlign and rotated IoU."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from migx import ops
from migx.arrays import Layout
from migx.dtypes import INT64
from migx.torch.decisions import DispatchDecision, DispatchRule
from migx.torch.detection import require_supported_boxes
from migx.torch.fallback import EMPTY, FULL_PRECISION_DTYPES, INVALID, require_dtype, require_faster, require_supported
from migx.torch.overrides import Kernel
from migx.torch.tensor_launch import CPU, TensorLaunch, TensorLayout, convert_dtype

MIN_RESULT_SIZE = 4096  # of a pooled result
MIN_SCATTERED_CHANNELS = 16
MIN_PAIR_COUNT = 128
MIN_SIDE = 0.1  # below it, torchvision's absolute tolerances change its IoU


def _create_decision(op: Any, values: Tensor, rois: Tensor, input_shape: Sequence[int] = ()) -> DispatchDecision:
    """Return the decision to run `op` on `values`: x or, for the gradient of an x of `input_shape`, dy."""
    require_supported_boxes(rois, values)
    require_supported(min(input_shape, default=1) > 0, EMPTY)
    dtype, box_count = convert_dtype(values.dtype), len(rois)
    layouts = [
        Layout.create_dense(dtype, values.shape),
        Layout.from_element_strides(dtype, (box_count, 4), (5, 1)),
        Layout.from_element_strides(INT64, (box_count,), (5,)),
    ]
    if input_shape:
        layouts.append(Layout.create_dense(dtype, input_shape))
        layouts += [Layout.create_dense(convert_dtype(torch.int32), values.shape)] * (op.kind == "maximum")
    launch = TensorLaunch(op, layouts, torch.contiguous_format)
    pooled_shape = values.shape if input_shape else launch.kernel_launch.outputs[0].shape
    require_faster(math.prod(pooled_shape) >= MIN_RESULT_SIZE, "very few bins")
    require_supported(launch.has_result_format, "planes of one element")
    has_adaptive_samples = op.kind != "maximum" and op.sampling_ratio <= 0

    def run_operator(values: Tensor, rois: Tensor, indices: Any, *_: Any) -> Any:
        values, rois = values.contiguous(), rois.contiguous()
        if has_adaptive_samples:  # torchvision divides by their count
            sides = (rois[:, 3:] * op.spatial_scale - 0.5) - (rois[:, 1:3] * op.spatial_scale - 0.5)
            require_supported(bool((sides > 0).all()), "an empty box; pass a sampling_ratio above 0")
        batch_indices = rois.long()
        pointers = [values.data_ptr(), rois.data_ptr() + dtype.itemsize, batch_indices.data_ptr(), None]
        if len(layouts) == 5:
            pointers.append((indices := indices.contiguous()).data_ptr())
        results = launch.run_on_pointers(pointers[: len(layouts)])
        if input_shape:
            return results[0]
        if op.kind != "maximum":  # torchvision's second result is each bin's input channel
            channels = torch.arange(values.shape[1], dtype=torch.int32, device=CPU).view(pooled_shape[1:])
            results.append(channels.expand(pooled_shape).contiguous())
        return tuple(results)

    return DispatchDecision(run_operator, launch)


def _create_pool(operator_class: Any, scale: float, height: int, width: int) -> Any:
    return operator_class(
        output_height=height, output_width=width, spatial_scale=scale, with_indices=True, ignores_nan=True
    )


def decide_roi_pool(x: Tensor, rois: Tensor, *options: Any) -> DispatchDecision:
    return _create_decision(_create_pool(ops.RoiPool, *options), x, rois)


def decide_roi_pool_backward(dy: Tensor, rois: Tensor, indices: Tensor, *options: Any) -> DispatchDecision:
    require_supported(indices.shape == dy.shape and indices.dtype is torch.int32, INVALID)
    require_faster(options[4] >= MIN_SCATTERED_CHANNELS, "the gradient of few channels")
    return _create_decision(_create_pool(ops.RoiPoolGrad, *options[:3]), dy, rois, options[3:])


def _create_ps_roi_align(operator_class: Any, scale: float, height: int, width: int, sampling_ratio: int) -> Any:
    return operator_class(output_height=height, output_width=width, spatial_scale=scale, sampling_ratio=sampling_ratio)


def decide_ps_roi_align(x: Tensor, rois: Tensor, *options: Any) -> DispatchDecision:
    return _create_decision(_create_ps_roi_align(ops.PsRoiAlign, *options), x, rois)


def decide_ps_roi_align_backward(dy: Tensor, rois: Tensor, channels: Tensor, *options: Any) -> DispatchDecision:
    require_supported(channels.shape == dy.shape and channels.dtype is torch.int32, INVALID)
    return _create_decision(_create_ps_roi_align(ops.PsRoiAlignGrad, *options[:4]), dy, rois, options[4:])


def decide_box_iou_rotated(first: Tensor, second: Tensor) -> DispatchDecision:
    require_dtype(first.dtype, FULL_PRECISION_DTYPES)
    require_supported(first.dtype is second.dtype and first.ndim == second.ndim == 2, INVALID)
    require_faster(len(first) * len(second) >= MIN_PAIR_COUNT, "very few boxes")
    layouts = [TensorLayout(boxes).convert() for boxes in (first, second)]
    launch = TensorLaunch(ops.BoxIouRotated(), layouts, torch.contiguous_format)

    def run_iou(first: Tensor, second: Tensor) -> Tensor:
        sides = torch.cat([first[:, 2:4], second[:, 2:4]])
        require_supported(sides.min().item() > MIN_SIDE, f"a box with a side below {MIN_SIDE}")
        return launch(first, second)[0].float()

    return DispatchDecision(run_iou, launch)


def create_autograd_override(original_kernel: Kernel) -> Kernel:
    """Return a kernel whose backward pass gets no zeros for its integer result, which cost more than the gradient."""

    def dispatch_autograd(keyset: Any, *args: Any) -> Any:
        results = original_kernel(keyset, *args)
        if isinstance(node := results[0].grad_fn, BackwardCFunction):
            node._materialize_non_diff_grads = False
        return results

    return dispatch_autograd


INDEXED_OPERATORS = "roi_pool", "ps_roi_align"
DISPATCH_RULES: dict[str, DispatchRule] = {
    "roi_pool": decide_roi_pool,
    "_roi_pool_backward": decide_roi_pool_backward,
    "ps_roi_align": decide_ps_roi_align,
    "_ps_roi_align_backward": decide_ps_roi_align_backward,
    "box_iou_rotated": decide_box_iou_rotated,
}
