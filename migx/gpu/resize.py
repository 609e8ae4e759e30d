"""Resizing and its gradient."""

from torch import Tensor

from migx.arrays import infer_axis_order
from migx.gpu.runtime import GpuPlan, get_layout, register_planner
from migx.gpu.separable import plan_reduction
from migx.ops import Resize, ResizeGrad
from migx.ops.separable import transpose_tables
from migx.shape import Shape


@register_planner("resize")
def plan_resize(op: Resize, shape: Shape, x: Tensor) -> GpuPlan:
    tables = op.build_axis_tables(tuple(x.shape)) if shape.nbytes else []
    reduction, axis_order = "copy" if op.mode == "nearest" else "sum", infer_axis_order(get_layout(x))
    return plan_reduction(x, shape.static_lens, axis_order, tables, reduction, op.extrapolation_value)


@register_planner("resize_grad")
def plan_resize_grad(op: ResizeGrad, shape: Shape, dy: Tensor, x: Tensor) -> GpuPlan:
    tables = transpose_tables(op.build_axis_tables(tuple(x.shape))) if dy.numel() else []
    return plan_reduction(dy, x.shape, infer_axis_order(get_layout(x)), tables, "sum")
