"""The gradient of pooling. The operator classes bind these functions as their methods.

The inputs are dy, x and, if `with_indices`, the indices of the forward pass, which avoid recomputing the maxima.
"""

import math
from collections.abc import Sequence

from migx.arrays import Layout, as_indices, ensure_dense_axes, get_axis_order
from migx.device import Device
from migx.device.launch import Launch
from migx.dtypes import FLOAT_DTYPES, INT32_MAX, INTEGER_DTYPES, MAX_FLOAT32_TERMS, Array
from migx.errors import ArgumentError
from migx.geometry.axis_table import build_adaptive_table
from migx.kernels.pooling.indexed_scatter import IndexedGradientPlan
from migx.kernels.pooling.max_grad_recompute import RecomputedGradientPlan
from migx.ops.operation import ResultShape, as_tuple
from migx.ops.pooling.base import PoolBase, ensure_layout
from migx.ops.separable import create_separable_launch, select_compute_dtype, transpose_tables
from migx.shape import Shape, check_shapes


def validate_attributes(op: PoolBase) -> None:
    """Reject the attributes of forward pooling for which no gradient is implemented."""
    if op.mode == "lpnorm" or op.storage_order != "row":
        raise ArgumentError(f"{op.name}: expected mode 'average' or 'max', and storage_order 'row'")


def supports_strided_out(op: PoolBase) -> bool:
    """Return whether dx may be strided. The kernels for max pooling need a dense dx."""
    return op.mode == "average"


def compute_shape(op: PoolBase, inputs: Sequence[Shape]) -> Shape:
    """Validate the input shapes and return the shape of dx."""
    check = check_shapes(op, inputs).has(*(("dy", "x", "indices") if op.with_indices else ("dy", "x")))
    pooled = op.windows.compute_pooled_shape(check)
    check.dtype("x", FLOAT_DTYPES).same_dtype("dy", "x").static_sizes("dy", pooled)
    if op.with_indices:
        check.dtype("indices", INTEGER_DTYPES).static_sizes("indices", pooled)
    return check["x"]


def ensure_layouts(op: PoolBase, inputs: Sequence[Array]) -> Sequence[Array]:
    """Return `inputs`, copying each array that the kernel reads and whose layout it does not support."""
    dy, x = inputs[0], inputs[1]
    axis_order = get_axis_order(x)
    if op.with_indices:
        indices = as_indices(inputs[2])
        return [ensure_dense_axes(dy, axis_order, x.ndim), x, ensure_dense_axes(indices, axis_order, x.ndim)]
    return [ensure_layout(dy, axis_order), ensure_layout(x, axis_order) if op.mode == "max" else x]


def create_launch(op: PoolBase, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
    """Build the tables and the plan for validated `inputs` in supported layouts."""
    dy, x = inputs[:2]
    axis_order, tables = get_axis_order(x), op.windows.build_axis_tables(x.shape)
    if op.mode == "average":
        adjoint_tables = transpose_tables(tables) if all(x.shape) else tables
        return create_separable_launch(op.name, inputs, as_tuple(shape), axis_order, adjoint_tables, "sum", device)

    outputs = [Layout.create_dense(x.dtype, x.shape, axis_order)]
    # Every window that overlaps an element may add its gradient to that element.
    overlap_count = 1
    for axis, table in enumerate(tables):
        if table:
            overlap_count *= -(-table.max_tap_count * dy.shape[axis] // (x.shape[axis] or 1))
    if op.with_indices:
        compute_dtype = select_compute_dtype(x.dtype, use_float64=overlap_count > MAX_FLOAT32_TERMS)
        is_channels_last = axis_order[-1] == 1
        indexed_plan = IndexedGradientPlan(
            op.name,
            dy.shape,
            x.shape,
            x.dtype,
            compute_dtype,
            is_channels_last,
            op.has_plane_relative_indices,
            device.tiles,
        )
        return Launch(op.name, indexed_plan, inputs, outputs, device)

    if all(x.shape):
        tables[2] = tables[2] or build_adaptive_table(x.shape[2], x.shape[2])
    use_float64 = overlap_count > MAX_FLOAT32_TERMS or math.prod(x.shape[1:]) > INT32_MAX
    compute_dtype = select_compute_dtype(x.dtype, use_float64)
    recomputed_plan = RecomputedGradientPlan(x.shape, dy.shape, axis_order, tables, x.dtype, compute_dtype, device)
    return Launch(op.name, recomputed_plan, inputs, outputs, device)
