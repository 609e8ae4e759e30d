"""PyTorch adapter: dispatcher overrides and differentiable functions. Requires the `torch` extra."""

from migx.extras import import_extra

import_extra("torch", "torch")
import_extra("torchvision", "torch")

from migx.torch.functional import (  # noqa: E402
    adaptive_average_pool,
    adaptive_max_pool,
    average_pool,
    batched_nms,
    deformable_attention,
    grid_sample,
    interpolate,
    interpolate_argmax,
    lp_pool,
    max_pool,
    multiscale_roi_align,
    roi_align,
    roi_align_rotated,
)
from migx.torch.overrides import report  # noqa: E402
from migx.torch.pooler import MultiScaleRoIAlign  # noqa: E402
from migx.torch.registration import disable, enable, enabled  # noqa: E402
from migx.torch.replacement import replace_modules  # noqa: E402

__all__ = [
    "MultiScaleRoIAlign",
    "adaptive_average_pool",
    "adaptive_max_pool",
    "average_pool",
    "batched_nms",
    "deformable_attention",
    "disable",
    "enable",
    "enabled",
    "grid_sample",
    "interpolate",
    "interpolate_argmax",
    "lp_pool",
    "max_pool",
    "multiscale_roi_align",
    "replace_modules",
    "report",
    "roi_align",
    "roi_align_rotated",
]
