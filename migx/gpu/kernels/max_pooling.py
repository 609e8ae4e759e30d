"""Max pooling with indices, and its gradient.

Tensors are dense, (planes, depth, height, width, channels); with RANK below 3, the leading spatial sizes are 1. The
table of an axis holds a pair for each output: the first input index and the tap count, which is negative in `out_pads`.
"""

import triton
import triton.language as tl

from migx.gpu.kernels.blocks import CHANNEL_AXIS, locate_block, make_range

_SIZE_NAMES = [
    "plane_count", "group_stride", "index_plane_stride",
    "input_depth", "output_depth", "slice_tap_count", "slice_tap_step",
    "input_height", "output_height", "row_tap_count", "row_tap_step",
    "input_width", "output_width", "column_tap_count", "column_tap_step",
]  # fmt: skip


@triton.jit
def load_windows(
    pixels, slice_table, row_table, column_table, input_height, input_width, output_height, output_width,
    RANK: tl.constexpr,
):  # fmt: skip
    """Return the first input pixel of each output pixel's window, and its tap count along each axis."""
    entries = column_table + (pixels % output_width).to(tl.int64) * 2
    first_pixels, column_counts = tl.load(entries), tl.load(entries + 1)
    slice_counts, row_counts = tl.full(pixels.shape, 1, pixels.dtype), tl.full(pixels.shape, 1, pixels.dtype)
    rows = pixels // output_width
    if RANK == 3:
        entries = slice_table + (rows // output_height).to(tl.int64) * 2
        first_pixels += tl.load(entries) * input_height * input_width
        slice_counts, rows = tl.load(entries + 1), rows % output_height
    if RANK >= 2:
        entries = row_table + rows.to(tl.int64) * 2
        first_pixels += tl.load(entries) * input_width
        row_counts = tl.load(entries + 1)
    return first_pixels, slice_counts, row_counts, column_counts


@triton.jit
def select_first_maximum(maxima, pixels):
    """Reduce CHANNEL_AXIS to the lowest of `pixels` that holds a NaN or, without a NaN, the maximum."""
    is_nan = maxima != maxima
    has_nan = tl.max(is_nan.to(tl.int32), CHANNEL_AXIS, keep_dims=True) != 0
    maximum = tl.max(tl.where(is_nan, 0, maxima), CHANNEL_AXIS, keep_dims=True)
    is_maximum = tl.where(has_nan, is_nan, maxima == maximum)
    return tl.min(tl.where(is_maximum, pixels, pixels.dtype.get_int_max_value()), CHANNEL_AXIS, keep_dims=True)


@triton.jit(do_not_specialize=_SIZE_NAMES)
def find_maxima(
    x, y, indices, plane_count, group_stride, channel_count, index_plane_stride,
    slice_table, input_depth, output_depth, slice_tap_count, slice_tap_step,
    row_table, input_height, output_height, row_tap_count, row_tap_step,
    column_table, input_width, output_width, column_tap_count, column_tap_step,
    RANK: tl.constexpr, GROUP_SIZE: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr, IS_COLUMN_ORDER: tl.constexpr,
):  # fmt: skip
    """Write the first maximum of each window to `y`, unless that is None, and its index to `indices`.

    With one channel, BLOCK_TAPS threads can share a window: they read adjacent taps of each row.
    """
    pixel_type: tl.constexpr = column_table.dtype.element_ty
    dtype: tl.constexpr = x.dtype.element_ty
    pixel_count = output_depth.to(pixel_type) * output_height * output_width
    planes, pixels, channels, mask = locate_block(
        plane_count, group_stride, pixel_count, channel_count, GROUP_SIZE, BLOCK_PIXELS, BLOCK_CHANNELS
    )
    first_pixels, slice_counts, row_counts, column_counts = load_windows(
        pixels, slice_table, row_table, column_table, input_height, input_width, output_height, output_width, RANK
    )
    inputs = x + planes * input_depth * input_height * input_width * channel_count + channels
    if dtype.is_int():
        lowest = tl.full((1, 1, 1), dtype.get_int_min_value(), dtype)
    else:
        lowest = tl.full((1, 1, 1), float("-inf"), tl.float64 if dtype.is_fp64() else tl.float32)
    lanes = make_range(BLOCK_TAPS, CHANNEL_AXIS).to(pixel_type)
    maxima = tl.broadcast_to(lowest, (mask + lanes).shape)
    best_pixels = tl.broadcast_to(first_pixels, maxima.shape)
    for slice_tap in range(slice_tap_count):
        for row_tap in range(row_tap_count):
            row_offset = slice_tap * slice_tap_step.to(pixel_type) * input_height + row_tap * row_tap_step
            row_pixels = first_pixels + row_offset * input_width
            tap_counts = tl.where((slice_tap < slice_counts) & (row_tap < row_counts), column_counts, 0)
            for first_tap in range(0, column_tap_count, BLOCK_TAPS):
                taps = first_tap + lanes
                tap_pixels, is_tap = row_pixels + taps * column_tap_step, mask & (taps < tap_counts)
                values = tl.load(inputs + tap_pixels.to(tl.int64) * channel_count, is_tap, 0).to(lowest.dtype)
                is_greater = is_tap & ~(values <= maxima) & (maxima == maxima)  # the first NaN is the maximum
                maxima = tl.where(is_greater, values, maxima)
                best_pixels = tl.where(is_greater, tap_pixels, best_pixels)

    min_counts = tl.minimum(tl.minimum(slice_counts, row_counts), column_counts)
    outputs = (planes * pixel_count + pixels) * channel_count + channels
    if BLOCK_TAPS > 1:
        best_pixels = select_first_maximum(maxima, best_pixels)
        maxima = tl.load(inputs + best_pixels, mask & (min_counts > 0), 0).to(lowest.dtype)  # keeps the sign of 0
        maxima = tl.where(min_counts > 0, maxima, lowest)
    if y is not None:
        tl.store(y + outputs, tl.where(min_counts < 0, 0, maxima).to(dtype), mask)
    if IS_COLUMN_ORDER:
        rows, columns = best_pixels // input_width, best_pixels % input_width
        best_pixels = (columns * input_height + rows % input_height) * input_depth + rows // input_height
    flat_indices = (planes * channel_count + channels) * index_plane_stride + best_pixels
    tl.store(indices + outputs, tl.where(min_counts > 0, flat_indices, -1), mask)


@triton.jit(do_not_specialize=_SIZE_NAMES)
def gather_max_gradient(
    dy, dx, indices, plane_count, group_stride, channel_count, index_plane_stride,
    slice_table, input_depth, output_depth, slice_tap_count, slice_tap_step,
    row_table, input_height, output_height, row_tap_count, row_tap_step,
    column_table, input_width, output_width, column_tap_count, column_tap_step,
    RANK: tl.constexpr, GROUP_SIZE: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """For each element of `dx`, sum `dy` over the windows that contain it and whose index is its own.

    The tables are transposed: the input is `dy`. The values of `indices` are compared, and never used as offsets.
    """
    pixel_type: tl.constexpr = column_table.dtype.element_ty
    pixel_count = output_depth.to(pixel_type) * output_height * output_width
    planes, pixels, channels, mask = locate_block(
        plane_count, group_stride, pixel_count, channel_count, GROUP_SIZE, BLOCK_PIXELS, BLOCK_CHANNELS
    )
    first_pixels, slice_counts, row_counts, column_counts = load_windows(
        pixels, slice_table, row_table, column_table, input_height, input_width, output_height, output_width, RANK
    )
    inputs = (planes * input_depth * input_height * input_width + first_pixels) * channel_count + channels
    flat_indices = (planes * channel_count + channels) * index_plane_stride + pixels
    total = tl.zeros(inputs.shape, tl.float64 if dy.dtype.element_ty.is_fp64() else tl.float32)
    for slice_tap in range(slice_tap_count):
        for row_tap in range(row_tap_count):
            row_offset = slice_tap * slice_tap_step.to(tl.int64) * input_height + row_tap * row_tap_step.to(tl.int64)
            tap_counts = tl.where((slice_tap < slice_counts) & (row_tap < row_counts), column_counts, 0)
            for tap in range(column_tap_count):
                offsets = inputs + (row_offset * input_width + tap * column_tap_step.to(tl.int64)) * channel_count
                is_tap = mask & (tap < tap_counts)
                is_maximum = tl.load(indices + offsets, is_tap, 0).to(tl.int64) == flat_indices
                total += tl.where(is_maximum, tl.load(dy + offsets, is_tap, 0).to(total.dtype), 0)
    tl.store(dx + (planes * pixel_count + pixels) * channel_count + channels, total.to(dx.dtype.element_ty), mask)
