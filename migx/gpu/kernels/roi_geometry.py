"""From a box to its level and its samples, in the CPU's order of operations. Launch with `enable_fp_fusion=False`."""

import triton
import triton.language as tl


@triton.jit
def divide_exactly(dividend, divisor):
    """Round as IEEE 754 does. In float32, `/` is an approximation."""
    return tl.div_rn(dividend, divisor) if dividend.dtype == tl.float32 else dividend / divisor


@triton.jit
def load_box(
    box, rois, box_stride, coordinate_stride, batch_indices, index_stride, batch_size, scales, min_areas, level_count,
    shift,
):  # fmt: skip
    """Return the level, the image, and the scaled top, left, height and width. An invalid box has image -1."""
    dtype: tl.constexpr = scales.dtype.element_ty
    corners, stride = rois + box.to(tl.int64) * box_stride, coordinate_stride.to(tl.int64)
    x1, y1 = tl.load(corners).to(dtype), tl.load(corners + stride).to(dtype)
    x2, y2 = tl.load(corners + 2 * stride).to(dtype), tl.load(corners + 3 * stride).to(dtype)
    area, level = (x2 - x1) * (y2 - y1), tl.zeros((), tl.int32)
    for index in range(1, level_count):
        level += (area >= tl.load(min_areas + index)).to(tl.int32)
    scale = tl.load(scales + level)
    top, left = y1 * scale - shift, x1 * scale - shift
    height, width = (y2 * scale - shift) - top, (x2 * scale - shift) - left
    image = tl.load(batch_indices + box.to(tl.int64) * index_stride).to(tl.int64)
    is_finite = (tl.abs(height) < float("inf")) & (tl.abs(width) < float("inf"))
    is_valid = is_finite & (image >= 0) & (image < batch_size)
    return level, tl.where(is_valid, image, -1).to(tl.int32), top, left, height, width


@triton.jit
def compute_bins(length, bin_count, sampling_ratio, shift):
    """Return the size of a bin and its sample count, which is a float since it may exceed every integer type."""
    length = tl.where(shift == 0, tl.maximum(length, 1.0), length)
    bin_size = divide_exactly(length, bin_count.to(length.dtype))
    return bin_size, tl.where(sampling_ratio > 0, sampling_ratio.to(length.dtype), tl.maximum(tl.ceil(bin_size), 0.0))


@triton.jit
def find_samples(origins, bin_size, sample_count, sampling_ratio, low, span):
    """Return the first index and the count of the samples to visit, for bins that start at `origins`.

    They include those from position `low` to `low + span`, and one of the others if there are any. An adaptive count
    above 8 spaces samples by 8/9 to 1, so `span` bounds the work for a box of any size.
    """
    is_long = (sampling_ratio <= 0) & (sample_count > 8)
    step = divide_exactly(bin_size, tl.maximum(sample_count, 1.0))
    firsts = tl.floor(divide_exactly(low - origins, tl.where(is_long, step, 1.0))) - 2
    firsts = tl.where(is_long, tl.maximum(tl.minimum(firsts, sample_count - 1), 0.0), 0.0)
    counts = tl.maximum(tl.minimum(sample_count - firsts, span * 1.125 + 8), 1.0)
    counts = tl.where(origins > low + span, 1.0, counts)
    return firsts, tl.where(is_long, counts, sample_count).to(tl.int32)


@triton.jit
def locate_samples(origins, bin_size, sample_count, samples, size, mask, dtype: tl.constexpr):
    """Return the cell at or before each sample, its weight, and that of the next cell. Outside the map both are 0."""
    positions = origins + divide_exactly((samples + 0.5) * bin_size, sample_count)
    is_inside = mask & (positions >= -1) & (positions <= size) & (size > 0)
    positions = tl.where(is_inside, tl.maximum(positions, 0.0), 0.0)
    cells = tl.minimum(positions.to(tl.int32), size - 1)
    fractions = tl.where(cells < size - 1, positions - cells, 0.0).to(dtype)
    return cells, tl.where(is_inside, 1 - fractions, 0.0), fractions
