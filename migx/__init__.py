"""migx: the sampling operators of vision models, on CPUs, at close to memory bandwidth."""

import importlib
from typing import Any

from migx import kernels as kernels  # imported first: it raises a clear error in an unbuilt checkout
from migx import ops
from migx import targets as targets
from migx.device import Device, Plan, Vertex, current_device, empty_cache
from migx.errors import (
    ArgumentError,
    DTypeError,
    Error,
    FormatError,
    LimitError,
    MissingDependencyError,
    ProgramError,
    ShapeError,
)
from migx.functional import (
    adaptive_average_pool,
    adaptive_max_pool,
    affine_grid,
    average_pool,
    average_pool_grad,
    box_iou_rotated,
    deformable_attention,
    deformable_attention_grad,
    grid_sample,
    grid_sample_grad,
    interpolate,
    interpolate_argmax,
    interpolate_grad,
    interpolate_labels,
    lp_pool,
    max_pool,
    max_pool_grad,
    max_unpool,
    multiscale_roi_align,
    multiscale_roi_align_grad,
    nms,
    nms_rotated,
    paste_masks,
    preprocess,
    ps_roi_align,
    ps_roi_align_grad,
    remap,
    roi_align,
    roi_align_grad,
    roi_align_rotated,
    roi_align_rotated_grad,
    roi_pool,
    roi_pool_grad,
    to_device,
    warp,
)
from migx.ir import Instruction, Module, Program, Target, get_target, load, save
from migx.ops import Operation, op
from migx.shape import Shape, check_shapes

__version__ = "0.1.0"
__all__ = [
    "ArgumentError",
    "DTypeError",
    "Device",
    "Error",
    "FormatError",
    "Instruction",
    "LimitError",
    "MissingDependencyError",
    "Module",
    "Operation",
    "Plan",
    "Program",
    "ProgramError",
    "Shape",
    "ShapeError",
    "Target",
    "Vertex",
    "adaptive_average_pool",
    "adaptive_max_pool",
    "affine_grid",
    "average_pool",
    "average_pool_grad",
    "box_iou_rotated",
    "check_shapes",
    "current_device",
    "deformable_attention",
    "deformable_attention_grad",
    "empty_cache",
    "get_target",
    "grid_sample",
    "grid_sample_grad",
    "interpolate",
    "interpolate_argmax",
    "interpolate_grad",
    "interpolate_labels",
    "load",
    "lp_pool",
    "max_pool",
    "max_pool_grad",
    "max_unpool",
    "multiscale_roi_align",
    "multiscale_roi_align_grad",
    "nms",
    "nms_rotated",
    "op",
    "ops",
    "parse_onnx",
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
    "save",
    "to_device",
    "warp",
]
_ADAPTERS = ("dask", "ndimage", "onnx", "opencv", "torch")


def parse_onnx(source: Any) -> Program:
    """Convert an ONNX model to a `Program`. `source` is a path, bytes or a `ModelProto`. Requires the `onnx` extra."""
    return importlib.import_module("migx.onnx").parse_onnx(source)


def __getattr__(name: str) -> Any:
    if name in _ADAPTERS:
        return importlib.import_module(f"migx.{name}")
    raise AttributeError(f"module 'migx' has no attribute {name!r}")
