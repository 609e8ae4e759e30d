"""Forward pooling. The operator classes bind the public functions as their methods."""

import math
from collections.abc import Sequence

from migx.arrays import Layout, ensure_dense_run, find_permuted_order, get_axis_order, is_contiguous
from migx.device import Device
from migx.device.launch import Launch
from migx.dtypes import ALL_DTYPES, AVERAGED_DTYPES, INT32_MAX, INT64, Array, DType
from migx.geometry.axis_table import AxisTable, build_adaptive_table, build_sliding_table, build_weighted_sum_table
from migx.kernels.pooling.global_split import GlobalSplitPlan
from migx.ops.operation import ResultShape, as_tuple
from migx.ops.pooling.base import PoolBase, ensure_layout
from migx.ops.separable import Tables, create_separable_launch, encode_element, select_compute_dtype
from migx.shape import Shape, check_shapes

# Global pooling of a few large planes is split into partial reductions, which a second step combines.
TARGET_SPLIT_COUNT = 32  # over all planes, for load balancing
MIN_SPLIT_ELEMENTS = 1 << 15
MIN_SPLIT_PIXELS = 256  # keeps the second step cheap
MIN_SPLITS_PER_PLANE = 8  # a plane with fewer is too small to amortize the second step


def compute_shape(op: PoolBase, inputs: Sequence[Shape]) -> ResultShape:
    """Validate the input x, and return the shape of the result and, if `op.with_indices`, of the indices."""
    dtypes = ALL_DTYPES if op.mode == "max" else AVERAGED_DTYPES
    pooled = op.windows.compute_pooled_shape(check_shapes(op, inputs).has("x").dtype("x", dtypes))
    return (pooled, Shape(INT64, pooled.lens)) if op.with_indices else pooled


def ensure_layouts(op: PoolBase, inputs: Sequence[Array]) -> Sequence[Array]:
    """Return `inputs`, copying x if the kernel does not support its strides."""
    [x] = inputs
    if is_contiguous(x):
        return inputs
    if not op.with_indices and (permuted_order := find_permuted_order(x)):  # indices need rows in C order
        return [ensure_dense_run(x, permuted_order)]
    return [ensure_layout(x, get_axis_order(x), _count_global_pixels(op, x.shape) > 0)]


def create_launch(op: PoolBase, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
    """Build the tables and the plan for validated `inputs` in supported layouts."""
    [x], output_shapes = inputs, as_tuple(shape)
    if not op.with_indices and (permuted_order := find_permuted_order(x)):
        return _create_reduction_launch(op, x, output_shapes, op.build_axis_tables(x.shape), permuted_order, device)
    if pixel_count := _count_global_pixels(op, x.shape):
        axis = len(x.shape) - 1
        while x.shape[axis] == 1:
            axis -= 1
        if not op.with_indices and (split_count := _compute_split_count(x, pixel_count)) > 1:
            return _create_split_launch(op, x, output_shapes[0], axis, split_count, device)
        table = build_adaptive_table(pixel_count, 1, "input_count" if op.mode == "average" else None)
        tables = _make_single_axis_tables(axis, table, x)
    else:
        tables = op.windows.build_axis_tables(x.shape)
    return _create_reduction_launch(op, x, output_shapes, tables, get_axis_order(x), device)


def _create_reduction_launch(
    op: PoolBase, x: Layout, output_shapes: Sequence[Shape], tables: Tables, axis_order: Sequence[int], device: Device
) -> Launch:
    if op.mode == "max":
        reduction, empty_value = "argmax" if op.with_indices else "max", -math.inf if x.dtype.kind != "b" else 0
    else:
        reduction, empty_value = "sum", math.nan if op.mode == "average" else 0
    arguments = op.name, [x], output_shapes, axis_order, tables, reduction, device, encode_element(empty_value, x.dtype)
    if op.mode != "lpnorm" and not op.with_indices:
        return create_separable_launch(*arguments)
    return create_separable_launch(
        *arguments,
        compute_dtype=_select_compute_dtype(op, x),
        index_strides=_compute_index_strides(op, x.shape) if op.with_indices else None,
        power=op.lp_order if op.mode == "lpnorm" else 0,
    )


def _create_split_launch(
    op: PoolBase, x: Layout, output_shape: Shape, axis: int, split_count: int, device: Device
) -> Launch:
    """Create a global pooling in two steps: reduce `split_count` ranges of each plane, then combine the results.

    A norm or a maximum is that of the partial results. A mean is their weighted mean.
    """
    pixel_count, axis_order, is_mean = math.prod(x.shape[2:]), get_axis_order(x), op.mode == "average"
    split_size = -(-pixel_count // split_count)
    padding = 0, split_count * split_size - pixel_count
    split_table = build_sliding_table(
        pixel_count, split_count, split_size, split_size, 1, 1, padding, divisor="input_count" if is_mean else None
    )
    partial_dims = [split_count if dim == axis else size for dim, size in enumerate(output_shape.static_lens)]
    partial_shape = Shape(_select_compute_dtype(op, x), partial_dims)
    split_tables = _make_single_axis_tables(axis, split_table, x)
    split_launch = _create_reduction_launch(op, x, [partial_shape], split_tables, axis_order, device)

    [partial_results] = split_launch.outputs
    weights = [min(split_size, pixel_count - start) / pixel_count for start in range(0, pixel_count, split_size)]
    combine_table = build_weighted_sum_table(weights) if is_mean else build_adaptive_table(split_count, 1)
    combine_tables = _make_single_axis_tables(axis, combine_table, x)
    combine_launch = _create_reduction_launch(op, partial_results, [output_shape], combine_tables, axis_order, device)

    kernel_plan = GlobalSplitPlan(split_launch.kernel_plan, combine_launch.kernel_plan, partial_results)
    return Launch(op.name, kernel_plan, [x], combine_launch.outputs, device)


def _compute_split_count(x: Layout, pixel_count: int) -> int:
    """Return the number of partial reductions per plane of a global pooling.

    It determines the summation order, so it must not depend on the device.
    """
    if pixel_count < MIN_SPLITS_PER_PLANE * MIN_SPLIT_PIXELS:
        return 1
    interleaved_channel_count = x.shape[1] if get_axis_order(x)[-1] == 1 else 1
    plane_count = x.shape[0] * x.shape[1] // (interleaved_channel_count or 1)
    max_count = min(pixel_count * interleaved_channel_count // MIN_SPLIT_ELEMENTS, pixel_count // MIN_SPLIT_PIXELS)
    if not 0 < plane_count < TARGET_SPLIT_COUNT or max_count < MIN_SPLITS_PER_PLANE:
        return 1
    return 1 << min(max_count, 2 * TARGET_SPLIT_COUNT // plane_count).bit_length() - 1


def _make_single_axis_tables(axis: int, table: AxisTable, x: Layout) -> list[AxisTable | None]:
    tables: list[AxisTable | None] = [None] * len(x.shape)
    tables[axis] = table
    return tables


def _select_compute_dtype(op: PoolBase, x: Layout) -> DType:
    # No single scale factor keeps powers above 2 within the range of float32.
    use_float64 = op.lp_order > 2 or (op.with_indices and math.prod(x.shape[2:]) > INT32_MAX)
    return select_compute_dtype(x.dtype, use_float64)


def _count_global_pixels(op: PoolBase, shape: tuple[int, ...]) -> int:
    """Return the pixel count of a plane if each plane of `shape` is reduced as one contiguous row, and otherwise 0."""
    pixel_count = op.windows.count_global_pixels(shape)
    return pixel_count if 1 < pixel_count <= INT32_MAX and op.storage_order == "row" else 0


def _compute_index_strides(op: PoolBase, shape: Sequence[int]) -> list[int]:
    """Return the stride of the flat indices along each axis of an input of `shape`."""
    strides, stride = [0] * len(shape), 1
    for axis in range(len(shape) - 1, 1, -1) if op.storage_order == "row" else range(2, len(shape)):
        strides[axis] = stride
        stride *= shape[axis]
    if not op.has_plane_relative_indices:
        strides[0], strides[1] = shape[1] * stride, stride
    return strides
