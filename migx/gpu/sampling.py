"""`grid_sample`, deformable attention, and their gradients."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from migx.arrays import is_innermost_axis, make_axis_order
from migx.gpu.points import PointSampler, PointSizes
from migx.gpu.runtime import GpuPlan, get_layout, register_planner, upload
from migx.ops import GridSample, GridSampleGrad
from migx.ops.sampling.attention import DeformableAttentionBase
from migx.ops.sampling.grid import GridSampleBase
from migx.shape import Shape

_TAP_COUNTS = {"nearest": 1, "linear": 2, "cubic": 4}  # along each axis


def _create_grid_sampler(op: GridSampleBase, x: Tensor, grid: Tensor) -> tuple[PointSampler, list[int], list[int]]:
    """Return the sampler, the order in memory of the axes of its images, and the inverse of that order."""
    is_planar = not is_innermost_axis(get_layout(x), 1)
    sizes = PointSizes(math.prod(grid.shape[1:-1]), 1, 1, x.shape[1], math.prod(x.shape[2:]), *x.shape[:1:-1])
    sampler = PointSampler(
        [x, grid], sizes, rank=x.ndim - 2, tap_count=_TAP_COUNTS[op.mode], padding_mode=op.padding_mode,
        align_corners=op.align_corners, is_planar=is_planar,
    )  # fmt: skip
    order = list(make_axis_order(x.ndim, None if is_planar else 1))
    return sampler, order, np.argsort(order).tolist()


@register_planner("grid_sample")
def plan_grid_sample(op: GridSample, shape: Shape, x: Tensor, grid: Tensor) -> GpuPlan:
    sampler, order, inverse_order = _create_grid_sampler(op, x, grid)
    dense_shape = [shape.static_lens[axis] for axis in order]

    def run(x: Tensor, grid: Tensor) -> Tensor:
        return sampler.sample(dense_shape, x.permute(order).contiguous(), grid.contiguous()).permute(inverse_order)

    return GpuPlan(run)


@register_planner("grid_sample_grad")
def plan_grid_sample_grad(op: GridSampleGrad, shape: Any, dy: Tensor, x: Tensor, grid: Tensor) -> GpuPlan:
    sampler, order, inverse_order = _create_grid_sampler(op, x, grid)
    dense_shape = [x.shape[axis] for axis in order]

    def run(dy: Tensor, x: Tensor, grid: Tensor) -> Any:
        dy, grid, results = dy.permute(order).contiguous(), grid.contiguous(), []
        if op.wrt != "grid":
            results.append(sampler.compute_input_gradient(dense_shape, dy, grid).permute(inverse_order))
        if op.wrt != "t":
            results.append(sampler.compute_point_gradients(dy, x.permute(order).contiguous(), grid)[0])
        return tuple(results) if op.wrt == "both" else results[0]

    return GpuPlan(run)


def _create_attention_sampler(op: DeformableAttentionBase, *inputs: Tensor) -> tuple[PointSampler, int]:
    """Return the sampler of value, locations and weights, and the bytes of its table."""
    value, _, weights = inputs
    level_sizes = np.array(op.level_sizes)
    pixel_counts = level_sizes.prod(1)
    levels = np.column_stack([pixel_counts.cumsum() - pixel_counts, level_sizes[:, ::-1]]).astype(np.int32)
    table = upload(levels.repeat(op.list_point_counts(weights.shape), 0), value.device)
    _, pixel_count, head_count, channel_count = value.shape
    sizes = PointSizes(weights.shape[1], head_count, len(table), channel_count, pixel_count)
    return PointSampler(list(inputs), sizes, table), table.nbytes


@register_planner("deformable_attention")
def plan_attention(op: DeformableAttentionBase, shape: Shape, *inputs: Tensor) -> GpuPlan:
    (sampler, table_bytes), dense_shape = _create_attention_sampler(op, *inputs), list(shape.static_lens)
    return GpuPlan(lambda *inputs: sampler.sample(dense_shape, *map(Tensor.contiguous, inputs)), table_bytes)


@register_planner("deformable_attention_grad")
def plan_attention_grad(op: DeformableAttentionBase, shape: Any, dy: Tensor, *inputs: Tensor) -> GpuPlan:
    sampler, table_bytes = _create_attention_sampler(op, *inputs)

    def run(*inputs: Tensor) -> tuple[Tensor, ...]:
        dy, value, locations, weights = map(Tensor.contiguous, inputs)
        dvalue = sampler.compute_input_gradient(list(value.shape), dy, locations, weights)  # first, to free its sums
        return dvalue, *sampler.compute_point_gradients(dy, value, locations, weights)

    return GpuPlan(run, table_bytes)
