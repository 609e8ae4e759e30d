"""Average and max pooling, and their gradients."""

import math

import torch
from torch import Tensor

from migx.arrays import get_axis_order
from migx.gpu.max_pooling import plan_max_pooling, plan_max_pooling_grad
from migx.gpu.runtime import GpuPlan, get_layout, register_planner
from migx.gpu.separable import plan_reduction
from migx.ops.operation import ResultShape
from migx.ops.pooling.base import PoolBase
from migx.ops.separable import transpose_tables
from migx.shape import Shape


@register_planner("pooling", "adaptive_pooling", supports=lambda op: op.mode != "lpnorm")
def plan_pooling(op: PoolBase, shape: ResultShape, x: Tensor) -> GpuPlan:
    if isinstance(shape, tuple):  # with indices
        return plan_max_pooling(op, shape[0].static_lens, x)
    tables, axis_order = op.windows.build_axis_tables(tuple(x.shape)), get_axis_order(get_layout(x))
    if op.mode == "average":
        return plan_reduction(x, shape.static_lens, axis_order, tables, "sum", math.nan)
    return plan_reduction(x, shape.static_lens, axis_order, tables, "max", 0 if x.dtype is torch.bool else -math.inf)


@register_planner("pooling_grad", "adaptive_pooling_grad")
def plan_pooling_grad(op: PoolBase, shape: Shape, dy: Tensor, x: Tensor, *_: Tensor) -> GpuPlan:
    if op.mode == "max":
        return plan_max_pooling_grad(op, dy, x)
    tables = transpose_tables(op.windows.build_axis_tables(tuple(x.shape))) if x.numel() else []
    return plan_reduction(dy, x.shape, get_axis_order(get_layout(x)), tables, "sum")
