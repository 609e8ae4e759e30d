"""The functional API. A function runs eagerly on arrays, or adds its operator to the module of an instruction."""

from migx.functional.dispatch import to_device
from migx.functional.nms import box_iou_rotated, nms, nms_rotated
from migx.functional.pooling import (
    adaptive_average_pool,
    adaptive_max_pool,
    average_pool,
    average_pool_grad,
    lp_pool,
    max_pool,
    max_pool_grad,
    max_unpool,
)
from migx.functional.preprocess import preprocess
from migx.functional.regions import (
    paste_masks,
    ps_roi_align,
    ps_roi_align_grad,
    roi_align_rotated,
    roi_align_rotated_grad,
    roi_pool,
    roi_pool_grad,
)
from migx.functional.resize import interpolate, interpolate_grad
from migx.functional.roi import multiscale_roi_align, multiscale_roi_align_grad, roi_align, roi_align_grad
from migx.functional.sampling import (
    affine_grid,
    deformable_attention,
    deformable_attention_grad,
    grid_sample,
    grid_sample_grad,
)
from migx.functional.segmentation import interpolate_argmax, interpolate_labels
from migx.functional.warp import remap, warp

__all__ = [
    "adaptive_average_pool",
    "adaptive_max_pool",
    "affine_grid",
    "average_pool",
    "average_pool_grad",
    "box_iou_rotated",
    "deformable_attention",
    "deformable_attention_grad",
    "grid_sample",
    "grid_sample_grad",
    "interpolate",
    "interpolate_argmax",
    "interpolate_grad",
    "interpolate_labels",
    "lp_pool",
    "max_pool",
    "max_pool_grad",
    "max_unpool",
    "multiscale_roi_align",
    "multiscale_roi_align_grad",
    "nms",
    "nms_rotated",
    "paste_masks",
    "preprocess",
    "ps_roi_align",
    "ps_roi_align_grad",
    "remap",
    "roi_align",
    "roi_align_grad",
    "roi_align_rotated",
    "roi_align_rotated_grad",
    "roi_pool",
    "roi_pool_grad",
    "to_device",
    "warp",
]
