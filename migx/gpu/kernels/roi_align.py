"""Forward RoiAlign."""

import triton
import triton.language as tl

from migx.gpu.kernels.layout import compute_offsets, split_program_id
from migx.gpu.kernels.roi_geometry import compute_bins, find_samples, load_box, locate_samples


@triton.jit
def compute_maximum(a, b):
    return tl.where((b > a) | (b != b), b, a)


@triton.jit(
    do_not_specialize=[
        "map_level", "height", "width", "box_stride", "coordinate_stride", "index_stride", "batch_size", "level_count",
        "output_height", "output_width", "sampling_ratio",
    ]
)  # fmt: skip
def pool_boxes(
    x, y, map_level, height, width, channel_count,
    rois, box_stride, coordinate_stride, batch_indices, index_stride, batch_size, scales, min_areas, level_count, shift,
    output_height, output_width, sampling_ratio,
    MODE: tl.constexpr, IS_X_CHANNELS_LAST: tl.constexpr, IS_Y_CHANNELS_LAST: tl.constexpr,
    BLOCK_BINS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """Write the rows of `y` whose boxes belong to `x`, which is level `map_level`. Both are dense."""
    dtype: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    bin_count = output_height * output_width
    box, block, channels = split_program_id(tl.cdiv(bin_count, BLOCK_BINS), channel_count, BLOCK_CHANNELS)
    level, image, top, left, box_height, box_width = load_box(
        box, rois, box_stride, coordinate_stride, batch_indices, index_stride, batch_size, scales, min_areas,
        level_count, shift,
    )  # fmt: skip
    if level != map_level:
        return
    bins = block * BLOCK_BINS + tl.arange(0, BLOCK_BINS)[:, None]
    mask = (bins < bin_count) & (channels < channel_count)
    total = tl.full((BLOCK_BINS, BLOCK_CHANNELS), float("nan"), dtype)
    if image >= 0:
        bin_height, row_sample_count = compute_bins(box_height, output_height, sampling_ratio, shift)
        bin_width, column_sample_count = compute_bins(box_width, output_width, sampling_ratio, shift)
        tops, lefts = top + bins // output_width * bin_height, left + bins % output_width * bin_width
        first_rows, row_counts = find_samples(tops, bin_height, row_sample_count, sampling_ratio, -1, height + 1.0)
        first_columns, column_counts = find_samples(
            lefts, bin_width, column_sample_count, sampling_ratio, -1, width + 1.0
        )
        max_row_count, max_column_count = tl.max(row_counts), tl.max(column_counts)
        if MODE == "avg":
            total = tl.zeros(total.shape, dtype)
        else:
            total = tl.zeros(total.shape, dtype) + tl.where((row_counts > 0) & (column_counts > 0), -float("inf"), 0.0)
        for i in range(max_row_count):
            rows, top_weights, bottom_weights = locate_samples(
                tops, bin_height, row_sample_count, first_rows + i, height, i < row_counts, dtype
            )
            row_total = tl.zeros(total.shape, dtype)  # limits the rounding error of large bins
            for j in range(max_column_count):
                columns, left_weights, right_weights = locate_samples(
                    lefts, bin_width, column_sample_count, first_columns + j, width, j < column_counts, dtype
                )
                sample = tl.full(total.shape, -float("inf") if MODE == "max" else 0.0, dtype)
                for corner in tl.static_range(4):
                    weights = bottom_weights if corner // 2 else top_weights
                    weights *= right_weights if corner % 2 else left_weights
                    pixels = (rows + corner // 2) * width + columns + corner % 2
                    offsets = compute_offsets(
                        image, pixels, channels, height * width, channel_count, IS_X_CHANNELS_LAST
                    )
                    values = tl.load(x + offsets, mask & (weights != 0), 0.0).to(dtype)
                    if MODE == "avg":
                        row_total = tl.fma(weights * (1 / column_sample_count.to(dtype)), values, row_total)
                    elif MODE == "max":
                        sample = compute_maximum(sample, weights * values)
                    else:
                        sample = tl.fma(weights, values, sample)
                if MODE != "avg":
                    total = tl.where((i < row_counts) & (j < column_counts), compute_maximum(total, sample), total)
            if MODE == "avg":
                total = tl.fma(row_total, 1 / row_sample_count.to(dtype), total)
    offsets = compute_offsets(box, bins, channels, bin_count, channel_count, IS_Y_CHANNELS_LAST)
    tl.store(y + offsets, total.to(y.dtype.element_ty), mask)
