"""The reduction of two adjacent axes by their tap tables: resizing, pooling, and their linear gradients."""

import triton
import triton.language as tl

from migx.gpu.kernels.blocks import locate_block
from migx.gpu.kernels.floats import convert_result


@triton.jit(
    do_not_specialize=[
        "plane_count", "group_stride", "input_height", "input_width", "output_height", "output_width",
        "row_tap_count", "row_tap_step", "column_tap_count", "column_tap_step",
    ]
)  # fmt: skip
def reduce_axes(
    x, y, plane_count, group_stride, input_height, input_width, output_height, output_width, channel_count,
    first_rows, row_weights, row_tap_count, row_tap_step,
    first_columns, column_weights, column_tap_count, column_tap_step,
    IS_MAX: tl.constexpr, GROUP_SIZE: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """`x` and `y` are dense, (planes, height, width, channels). A maximum of one tap copies its element."""
    pixel_count = output_height * output_width
    planes, pixels, channels, mask = locate_block(
        plane_count, group_stride, pixel_count, channel_count, GROUP_SIZE, BLOCK_PIXELS, BLOCK_CHANNELS
    )
    rows, columns = pixels // output_width, pixels % output_width
    first_pixels = (planes * input_height + tl.load(first_rows + rows)) * input_width + tl.load(first_columns + columns)
    row_inputs = x + first_pixels * channel_count + channels
    column_stride = column_tap_step.to(tl.int64) * channel_count
    row_stride = row_tap_step.to(tl.int64) * input_width * channel_count

    total = tl.zeros(mask.shape, row_weights.dtype.element_ty)
    if IS_MAX and x.dtype.element_ty.is_int():
        total = total.to(x.dtype.element_ty)
    is_empty = tl.full((1, BLOCK_PIXELS, 1), True, tl.int1)
    row_weights += rows
    for _ in range(row_tap_count):
        row_weight, inputs, weights = tl.load(row_weights), row_inputs, column_weights + columns
        for _ in range(column_tap_count):
            weight = row_weight * tl.load(weights)
            value = tl.load(inputs, mask & (weight != 0), 0).to(total.dtype)
            if IS_MAX:
                total = tl.where((weight != 0) & (is_empty | (value > total) | (value != value)), value, total)
                is_empty &= weight == 0
            else:
                total += weight * value
            inputs += column_stride
            weights += output_width
        row_inputs += row_stride
        row_weights += output_height
    outputs = y + (planes * pixel_count + pixels) * channel_count + channels
    tl.store(outputs, convert_result(total, y.dtype.element_ty), mask)
