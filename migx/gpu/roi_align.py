"""RoiAlign on images and on pyramids, and the gradient of its average."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from migx.arrays import get_axis_order
from migx.errors import ProgramError
from migx.gpu.kernels.layout import copy_to_channels_last
from migx.gpu.kernels.roi_align import pool_boxes
from migx.gpu.kernels.roi_align_grad import build_box_tables, gather_box_gradients
from migx.gpu.roi_levels import find_min_areas
from migx.gpu.runtime import GpuPlan, get_layout, get_numpy_dtype, get_sum_dtype, register_planner, upload_constant
from migx.ops.roi.base import RoiAlignBase
from migx.shape import Shape

# With more pixels for each bin of the result, the copy to channels-last costs more than reading a planar map.
MAX_COPIED_PIXELS_PER_BIN = 8
MAX_NARROW_CHANNELS = 8
# Each pair has the block shape for up to MAX_NARROW_CHANNELS channels, and the one for more.
_COPY_BLOCKS = (256, 8), (64, 64)  # pixels and channels
_POOL_BLOCKS = (64, 8), (32, 64)  # bins and channels
_GATHER_BLOCKS = (8, 8, 8), (4, 8, 128)  # rows, columns and channels
_TABLE_BLOCK = 32, 16  # cells and bins
_SCANNED_BOX_COUNT = 512  # at a time, by each tile of a gradient


@register_planner("roialign", "multiscale_roialign")
def plan_roi_align(op: RoiAlignBase, shape: Shape, *inputs: Tensor) -> GpuPlan:
    *feature_maps, rois, _ = inputs
    if not feature_maps[0].is_floating_point():
        raise ProgramError(f"{op.name}: the gpu target has no kernel for a map of {feature_maps[0].dtype}")
    output_shape, is_channels_last = shape.static_lens, _is_channels_last(feature_maps[0])
    get_box_arguments = _plan_box_arguments(op, feature_maps[0], rois)
    box_count, channel_count, bin_count = *output_shape[:2], math.prod(op.bins)
    block_shape = _POOL_BLOCKS[channel_count > MAX_NARROW_CHANNELS]
    grid = _compute_grid(box_count, (bin_count, channel_count), block_shape)
    max_copied_size = MAX_COPIED_PIXELS_PER_BIN * math.prod(output_shape)
    reads_planar = [x.is_contiguous() and x.numel() > max_copied_size for x in feature_maps]

    def run(*inputs: Tensor) -> Tensor:
        y, box_arguments = _create_result(inputs[0], output_shape, is_channels_last), get_box_arguments(*inputs[-2:])
        for level, (x, is_planar) in enumerate(zip(inputs, reads_planar if y.numel() else [], strict=False)):
            pool_boxes[grid](
                x if is_planar else _ensure_channels_last(x), y, level, *x.shape[2:], channel_count, *box_arguments,
                op.mode, not is_planar, is_channels_last, *block_shape, enable_fp_fusion=False,
            )  # fmt: skip
        return y

    return GpuPlan(run)


@register_planner("roialign_grad", "multiscale_roialign_grad", supports=lambda op: op.mode == "avg")
def plan_roi_align_grad(
    op: RoiAlignBase, shape: Any, dy: Tensor, rois: Tensor, batch_indices: Tensor, *feature_maps: Tensor
) -> GpuPlan:
    map_shapes, is_channels_last = [x.shape for x in feature_maps], _is_channels_last(feature_maps[0])
    get_box_arguments = _plan_box_arguments(op, feature_maps[0], rois)
    map_sizes = upload_constant(np.array([map_shape[2:] for map_shape in map_shapes], np.int32), dy.device)
    box_count, (batch_size, channel_count) = len(rois), map_shapes[0][:2]
    max_size = max(max(map_shape[2:]) for map_shape in map_shapes)
    block_shape = _GATHER_BLOCKS[channel_count > MAX_NARROW_CHANNELS]
    grids = [_compute_grid(batch_size, (*map_shape[2:], channel_count), block_shape) for map_shape in map_shapes]

    def run(dy: Tensor, rois: Tensor, batch_indices: Tensor, *_: Tensor) -> Tensor | tuple[Tensor, ...]:
        tables = (
            dy.new_empty(box_count, dtype=torch.int32),
            dy.new_empty((2, 3, box_count), dtype=torch.int32),
            dy.new_empty((2, box_count, max_size), dtype=torch.int32),
            dy.new_empty((2, box_count, max_size, max(op.bins)), dtype=get_sum_dtype(dy.dtype)),
            box_count,
            max_size,
        )
        if box_count:
            build_box_tables[box_count, 2](
                *tables, map_sizes, *get_box_arguments(rois, batch_indices), *_TABLE_BLOCK, enable_fp_fusion=False
            )
        dy = _ensure_channels_last(dy)
        gradients = tuple(_create_result(dy, map_shape, is_channels_last) for map_shape in map_shapes)
        for level, (dx, grid) in enumerate(zip(gradients, grids, strict=True)):
            if dx.numel():
                gather_box_gradients[grid](
                    dy, dx, level * batch_size, *dx.shape[2:], channel_count, *tables, *op.bins, is_channels_last,
                    _SCANNED_BOX_COUNT, *block_shape, enable_fp_fusion=True,
                )  # fmt: skip
        return gradients if len(gradients) > 1 else gradients[0]

    return GpuPlan(run)


def _plan_box_arguments(op: RoiAlignBase, x: Tensor, rois: Tensor) -> Callable[[Tensor, Tensor], tuple[Any, ...]]:
    """Return a function from `rois` and `batch_indices` to the kernels' arguments from `rois` to `sampling_ratio`."""
    dtype = get_numpy_dtype(get_sum_dtype((rois if rois.is_floating_point() else x).dtype))
    scales = upload_constant(np.array(op.scales, dtype), x.device)
    min_areas = upload_constant(find_min_areas(op.scales, op.canonical_box, dtype), x.device)
    constants = len(x), scales, min_areas, len(op.scales), 0.5 * op.aligned, *op.bins, op.sampling_ratio
    return lambda rois, batch_indices: (rois, *rois.stride(), batch_indices, *batch_indices.stride(), *constants)


def _compute_grid(image_count: int, sizes: Sequence[int], block_shape: Sequence[int]) -> tuple[int]:
    return (image_count * math.prod(-(-size // block) for size, block in zip(sizes, block_shape, strict=True)),)


def _is_channels_last(x: Tensor) -> bool:
    return get_axis_order(get_layout(x))[-1] == 1


def _create_result(like: Tensor, shape: Sequence[int], is_channels_last: bool) -> Tensor:
    memory_format = torch.channels_last if is_channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format)


def _ensure_channels_last(x: Tensor) -> Tensor:
    """Return `x` dense and channels-last. PyTorch's copy from a planar tensor does not coalesce its reads."""
    if x.is_contiguous(memory_format=torch.channels_last) or not x.is_contiguous() or not x.numel():
        return x.contiguous(memory_format=torch.channels_last)
    y, sizes = _create_result(x, x.shape, True), (math.prod(x.shape[2:]), x.shape[1])
    block_shape = _COPY_BLOCKS[x.shape[1] > MAX_NARROW_CHANNELS]
    copy_to_channels_last[_compute_grid(len(x), sizes, block_shape)](x, y, *sizes, *block_shape)
    return y
