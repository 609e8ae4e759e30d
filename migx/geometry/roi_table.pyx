"""RoiAlign's interpolation tables (pos_weight): the samples of each bin, as taps along each axis."""

from cython cimport floating
from libc.float cimport DBL_MAX
from libc.math cimport ceil, fabs, floor, isfinite, nextafter

from migx.arithmetic cimport round_up
from migx.constants cimport RoiMode
from migx.geometry.taps cimport Taps

import numpy as np

cdef enum:
    FLOAT32_EXACT_LIMIT = 1 << 21  # from this size on, float32 can give adjacent samples the same position
    MAX_FAST_BINS = 512  # per axis, for `build_taps_fast`

cdef double[4] POWERS_OF_HALF = [1, 0.5, 0.25, 0.125]

cdef struct BinTaps:
    int* indices
    double* weights
    Py_ssize_t count, capacity, last_index


cdef inline floating compute_position(const RoiAxis* axis, Py_ssize_t bin, double sample, floating half) noexcept nogil:
    """Use torchvision's order of operations, for the same rounding. `half` is 0.5; its type selects the precision."""
    cdef floating bin_size = <floating>axis.bin_size, bin_start = <floating>axis.start + <floating>bin * bin_size
    return bin_start + (<floating>sample + half) * bin_size / <floating>axis.sample_count


cdef inline Py_ssize_t compute_table_bytes(Py_ssize_t bin_count, Py_ssize_t tap_count) noexcept nogil:
    return round_up(tap_count * sizeof(double) + (tap_count + bin_count) * sizeof(int), sizeof(double))


cdef inline bint is_bin_outside_map(const RoiAxis* axis, Py_ssize_t bin, Py_ssize_t size, floating half) noexcept nogil:
    cdef floating first = compute_position(axis, bin, 0, half)
    cdef floating last = compute_position(axis, bin, axis.sample_count - 1, half)
    return not (max(first, last) >= -1 and min(first, last) <= size)


cdef bint compute_roi_axis(const RoiSampling* sampling, Box* box, int dim, floating low, floating high) noexcept nogil:
    """Set `box.axes[dim]` for the coordinates `low` and `high`. Return False if the scaled length is not finite."""
    cdef RoiAxis* axis = &box.axes[dim]
    cdef Py_ssize_t bin_count = sampling.bin_counts[dim], size = sampling.maps[box.level].shape[dim]
    cdef floating scale = <floating>sampling.maps[box.level].scale, half = 0.5, shift = half if sampling.aligned else 0
    cdef floating start = low * scale - shift, length = (high * scale - shift) - start
    if not isfinite(length):
        return False
    if not sampling.aligned:
        length = max(length, 1)
    cdef floating bin_size = length / <floating>bin_count
    axis.start, axis.bin_size = start, bin_size
    axis.sample_count = sampling.sampling_ratio if sampling.sampling_ratio > 0 else max(0, ceil(bin_size))
    axis.first_valid_bin, axis.end_valid_bin = 0, bin_count if axis.sample_count and size else 0
    while count_valid_bins(axis) and is_bin_outside_map(axis, axis.first_valid_bin, size, half):
        axis.first_valid_bin += 1
    while count_valid_bins(axis) and is_bin_outside_map(axis, axis.end_valid_bin - 1, size, half):
        axis.end_valid_bin -= 1
    cdef double max_pixel_count = min(<double>size, fabs(bin_size) * 1.001 + 4 + size / <double>FLOAT32_EXACT_LIMIT)
    if sampling.mode == RoiMode.AVERAGE:
        axis.max_tap_count = <Py_ssize_t>min(2 * axis.sample_count, max_pixel_count + 2)  # merge_sample writes 2 ahead
    else:
        axis.max_tap_count = 2 * <Py_ssize_t>min(axis.sample_count, 3 * max_pixel_count + 4)
    return True


cdef inline Py_ssize_t get_tap_capacity(const RoiAxis* axis) noexcept nogil:
    return count_valid_bins(axis) * axis.max_tap_count


cdef Py_ssize_t compute_roi_axes(const RoiSampling* sampling, Box* box, const double* corners) noexcept nogil:
    """Set `box.axes`. Return an upper bound on the bytes of the box's tables, or -1 if the box is not finite."""
    cdef const Py_ssize_t* bin_counts = sampling.bin_counts
    cdef Py_ssize_t table_bytes = 0, tap_count
    cdef double low, high
    cdef bint is_finite
    cdef int dim
    for dim in range(3 - sampling.rank, 3):
        low, high = corners[2 - dim], corners[2 - dim + sampling.rank]
        if sampling.is_float32:
            is_finite = compute_roi_axis(sampling, box, dim, <float>low, <float>high)
        else:
            is_finite = compute_roi_axis(sampling, box, dim, low, high)
        if not is_finite:
            return -1
        table_bytes += compute_table_bytes(bin_counts[dim], get_tap_capacity(&box.axes[dim]))
    if sampling.rank == 3:
        tap_count = get_tap_capacity(&box.axes[0]) * bin_counts[1] * box.axes[1].max_tap_count
        table_bytes += compute_table_bytes(bin_counts[0] * bin_counts[1], tap_count)
    return table_bytes


cdef inline void compute_axis_bounds(Box* box, int dim, Py_ssize_t size, floating half) noexcept nogil:
    cdef const RoiAxis* axis = &box.axes[dim]
    cdef double first = compute_position(axis, axis.first_valid_bin, 0, half)
    cdef double last = compute_position(axis, axis.end_valid_bin - 1, axis.sample_count - 1, half)
    cdef double low = min(first, last), high = max(first, last)
    box.begin[dim] = <Py_ssize_t>min(low, size - 1.0) if low > 0 else 0
    box.end[dim] = min(size, <Py_ssize_t>max(high, 0.0) + 2) if high < size else size


cdef void compute_roi_bounds(const RoiSampling* sampling, Box* box) noexcept nogil:
    """Bound the pixels and the column count of `box` and estimate its tap counts, without building its tables."""
    cdef Py_ssize_t[3] tap_counts = [1, 1, 1]
    cdef const RoiAxis* axis
    cdef int dim
    box.begin[0], box.end[0] = 0, 1
    box.rows.output_count = sampling.bin_counts[0] * sampling.bin_counts[1]
    box.columns.output_count = sampling.bin_counts[2]
    for dim in range(3 - sampling.rank, 3):
        axis = &box.axes[dim]
        if sampling.is_float32:
            compute_axis_bounds(box, dim, sampling.maps[box.level].shape[dim], <float>0.5)
        else:
            compute_axis_bounds(box, dim, sampling.maps[box.level].shape[dim], <double>0.5)
        tap_counts[dim] = get_tap_capacity(axis)
        if sampling.mode == RoiMode.AVERAGE and fabs(axis.bin_size) + 2 < axis.max_tap_count:
            tap_counts[dim] = count_valid_bins(axis) * <Py_ssize_t>(fabs(axis.bin_size) + 2)
    box.row_tap_count, box.column_tap_count = tap_counts[0] * tap_counts[1], tap_counts[2]
    box.column_count = min(box.end[2] - box.begin[2], get_tap_capacity(&box.axes[2]))
    clear_if_outside_map(box)


cdef bint clear_if_outside_map(Box* box) noexcept nogil:
    """If `box` has no taps along some axis, zero its bounds and counts and return True."""
    cdef int dim
    if box.row_tap_count and box.column_tap_count:
        return False
    box.column_count = box.row_tap_count = box.column_tap_count = 0
    for dim in range(3):
        box.begin[dim] = box.end[dim] = 0
    return True


cdef inline double get_end_sample(const RoiAxis* axis) noexcept nogil:
    """Return an exclusive bound on the sample index. Above 2**53, the last index rounds to `sample_count` itself."""
    return axis.sample_count if axis.sample_count - 1 < axis.sample_count else nextafter(axis.sample_count, DBL_MAX)


cdef double bisect_samples(const RoiAxis* axis, Py_ssize_t bin, double low, double limit, floating half) noexcept nogil:
    """Return the first sample from `low` whose position exceeds `limit`. Indices are doubles: they may exceed 2**63."""
    cdef double high = get_end_sample(axis), middle
    if compute_position(axis, bin, low, half) > limit:
        return low
    while True:
        middle = floor(low + (high - low) / 2)
        if middle <= low or middle >= high:
            return high
        if compute_position(axis, bin, middle, half) > limit:
            high = middle
        else:
            low = middle


cdef inline void merge_sample(BinTaps* taps, int low, double low_weight, double high_weight) noexcept nogil:
    """Add to pixels `low` and `low + 1`, with no unpredictable branch. Samples ascend: only the last two can repeat."""
    cdef Py_ssize_t repeat_count = max(0, taps.last_index - low + 1), k = taps.count - repeat_count
    cdef bint has_high = (high_weight > 0) | (repeat_count > 1)
    if taps.count + 2 > taps.capacity:
        return
    taps.weights[taps.count] = taps.weights[taps.count + 1] = 0
    taps.indices[k], taps.indices[k + 1] = low, low + 1
    taps.weights[k] += low_weight
    taps.weights[k + 1] += high_weight
    taps.count, taps.last_index = k + 1 + has_high, low + has_high


cdef inline void append_corners(BinTaps* taps, int low, double low_weight, double high_weight) noexcept nogil:
    """A corner of weight 0 takes its neighbor's index, so that it does not read another pixel, which may be NaN."""
    cdef Py_ssize_t k = taps.count
    cdef int* indices = taps.indices
    cdef int high = low + 1 if high_weight else low
    # Between two pixels a sample is linear in its position, so only the first and the last can be the maximum.
    if k >= 4 and indices[k - 4] == indices[k - 2] == low < high == indices[k - 3] == indices[k - 1]:
        k -= 2
    elif k >= 2 and indices[k - 2] == low and taps.weights[k - 2] == low_weight and taps.weights[k - 1] == high_weight:
        return
    if k + 2 <= taps.capacity:
        indices[k], indices[k + 1], taps.weights[k], taps.weights[k + 1] = low, high, low_weight, high_weight
        taps.count = k + 2


cdef inline void build_bin_taps(
    BinTaps* taps, const RoiAxis* axis, Py_ssize_t bin, Py_ssize_t size, bint is_average, floating half,
) noexcept nogil:
    cdef double sample_count = axis.sample_count, sample_weight = 1 / sample_count, end = get_end_sample(axis)
    cdef double sample = 0, next_sample, fraction, weight
    cdef floating position
    cdef bint has_skipped = False, is_ascending = axis.bin_size > 0, is_reversed = is_average and not is_ascending
    cdef Py_ssize_t low
    if sample_count > 8 and is_ascending:
        sample = bisect_samples(axis, bin, 0, -1.0000000000000002, half)
        has_skipped = sample > 0
    while sample < end:
        position = compute_position(axis, bin, sample_count - 1 - sample if is_reversed else sample, half)
        next_sample = sample + 1
        if sample_count > FLOAT32_EXACT_LIMIT:
            next_sample = bisect_samples(axis, bin, sample, position, half)
        if -1 <= position <= size:
            low = min(<Py_ssize_t>max(position, 0), size - 1)
            fraction = max(position, 0) - <double>low if low < size - 1 else 0
            if is_average:
                weight = (next_sample - sample) * sample_weight
                merge_sample(taps, low, (1 - fraction) * weight, fraction * weight)
            else:
                if has_skipped:  # samples outside the map count as 0
                    append_corners(taps, low, 0, 0)
                append_corners(taps, low, 1 - fraction, fraction)
            has_skipped = False
        elif taps.count or (is_ascending and not position < -1):
            if taps.count and not is_average:
                append_corners(taps, taps.indices[taps.count - 1], 0, 0)
            return
        else:
            has_skipped = True
        sample = next_sample


cdef Taps allocate_taps(char** arena, Py_ssize_t bin_count, Py_ssize_t valid_count, Py_ssize_t capacity) noexcept nogil:
    """Allocate a zeroed count for each bin, and `capacity` taps for each of the `valid_count` valid bins."""
    cdef Py_ssize_t i, tap_count = valid_count * capacity
    cdef double* weights = <double*>arena[0]
    cdef int* indices = <int*>(weights + tap_count)
    cdef Taps taps = Taps(bin_count, capacity, indices + tap_count, indices, weights)
    arena[0] += compute_table_bytes(bin_count, tap_count)
    for i in range(bin_count):
        taps.counts[i] = 0
    return taps


cdef void compact_taps(
    Taps* taps, Py_ssize_t first, Py_ssize_t end, RoiMode mode, bint is_padded, int fill_index,
) noexcept nogil:
    """Close the gaps between bins `first` to `end`, and index the taps from bin 0. Empty bins get `fill_index`."""
    cdef Py_ssize_t i, k, count, new_offset, old_offset, stride = 0
    for i in range(first, end):
        stride = max(stride, taps.counts[i])
    for i in range(first, end):
        count, new_offset, old_offset = taps.counts[i], (i - first) * stride, (i - first) * taps.max_tap_count
        for k in range(count):
            taps.indices[new_offset + k] = taps.indices[old_offset + k]
            taps.weights[new_offset + k] = taps.weights[old_offset + k]
        for k in range(new_offset + count, new_offset + stride):
            taps.indices[k] = taps.indices[k - 1] if count else fill_index
            if not is_padded or not count or stride > MAX_LIVE_ROWS:
                continue
            # With equal counts a kernel selects its loop once per box. A weight of 0 would turn an infinity into NaN.
            taps.counts[i] += 1
            if mode == RoiMode.AVERAGE:
                taps.weights[k] = taps.weights[k - 1] = taps.weights[k - 1] / 2
            else:
                taps.indices[k], taps.weights[k] = taps.indices[k - 2], taps.weights[k - 2]
    taps.max_tap_count = stride
    taps.indices -= first * stride
    taps.weights -= first * stride


cdef inline int locate_sample(const RoiAxis* axis, int bin, int sample, int size, double* fraction) noexcept nogil:
    cdef float position = min(max(compute_position(axis, bin, sample, <float>0.5), 0), <float>(size - 1))
    fraction[0] = position - <float><int>position
    return <int>position


cdef inline void build_corner_taps(int sample_count, Taps* taps, const RoiAxis* axis, int size) noexcept nogil:
    cdef int i, sample, k = 0
    cdef double fraction
    taps.max_tap_count = 2 * sample_count
    for i in range(taps.output_count):
        taps.counts[i] = taps.max_tap_count
        for sample in range(sample_count):
            taps.indices[k] = locate_sample(axis, i, sample, size, &fraction)
            taps.indices[k + 1] = taps.indices[k] + (fraction > 0)
            taps.weights[k], taps.weights[k + 1] = 1 - fraction, fraction
            k += 2


cdef inline void build_merged_taps(int sample_count, Taps* taps, const RoiAxis* axis, int size) noexcept nogil:
    cdef int indices[MAX_FAST_BINS][4]
    cdef double weights[MAX_FAST_BINS][4]
    cdef int i, k, count, low, repeat_count, stride = 1, bin_count = taps.output_count
    cdef double weight = 1.0 / sample_count, fraction
    for i in range(bin_count):
        low = locate_sample(axis, i, 0, size, &fraction)
        indices[i][0], indices[i][1], count = low, low + 1, 1 + (fraction > 0)
        weights[i][0], weights[i][1], weights[i][2], weights[i][3] = (1 - fraction) * weight, fraction * weight, 0, 0
        if sample_count == 2:
            low = locate_sample(axis, i, 1, size, &fraction)
            repeat_count = max(0, indices[i][0] + count - low)
            k = count - repeat_count
            indices[i][k], indices[i][k + 1] = low, low + 1
            weights[i][k] += (1 - fraction) * weight
            weights[i][k + 1] += fraction * weight
            count = k + 1 + ((fraction > 0) | (repeat_count > 1))
        taps.counts[i], stride = count, max(stride, count)
    taps.max_tap_count = stride
    for i in range(bin_count):
        count, taps.counts[i] = taps.counts[i], stride
        for k in range(2 * sample_count):  # the next bin overwrites the taps beyond `stride`
            taps.indices[i * stride + k] = indices[i][min(k, count - 1)]
            weight = weights[i][min(k, count - 1)]
            taps.weights[i * stride + k] = weight * POWERS_OF_HALF[max(0, min(k + 2, stride) - count)]


cdef bint build_taps_fast(Taps* taps, const RoiAxis* axis, Py_ssize_t size, bint is_average) noexcept nogil:
    """Replace `build_bin_taps` and `compact_taps` for a float32 `axis` inside the map with one or two samples per bin,
    or return False. With no branch that depends on a position, it takes a third of their time."""
    if not (
        axis.sample_count <= 2 and count_valid_bins(axis) == taps.output_count <= MAX_FAST_BINS and axis.bin_size >= 0
        and 2 <= size < FLOAT32_EXACT_LIMIT and compute_position(axis, 0, 0, <float>0.5) >= -1
        and compute_position(axis, taps.output_count - 1, axis.sample_count - 1, <float>0.5) <= size
    ):
        return False
    if not is_average:
        build_corner_taps(<int>axis.sample_count, taps, axis, size)
    elif axis.sample_count == 2:
        build_merged_taps(2, taps, axis, size)
    else:
        build_merged_taps(1, taps, axis, size)
    return True


cdef Taps build_axis_taps(const RoiSampling* sampling, Box* box, int dim, char** arena, bint is_padded) noexcept nogil:
    cdef const RoiAxis* axis = &box.axes[dim]
    cdef Py_ssize_t i, k, size = sampling.maps[box.level].shape[dim], capacity = axis.max_tap_count
    cdef Taps taps = allocate_taps(arena, sampling.bin_counts[dim], count_valid_bins(axis), capacity)
    cdef bint is_average = sampling.mode == RoiMode.AVERAGE
    cdef int low = size, high = -1
    cdef BinTaps bin_taps = BinTaps(taps.indices, taps.weights, 0, capacity, -2)
    if is_padded and sampling.is_float32 and build_taps_fast(&taps, axis, size, is_average):
        for k in range(taps.output_count * taps.max_tap_count):
            low, high = min(low, taps.indices[k]), max(high, taps.indices[k])
    else:
        for i in range(axis.first_valid_bin, axis.end_valid_bin):
            if sampling.is_float32:
                build_bin_taps(&bin_taps, axis, i, size, is_average, <float>0.5)
            else:
                build_bin_taps(&bin_taps, axis, i, size, is_average, <double>0.5)
            taps.counts[i] = bin_taps.count
            for k in range(bin_taps.count):
                low, high = min(low, bin_taps.indices[k]), max(high, bin_taps.indices[k])
            bin_taps = BinTaps(bin_taps.indices + capacity, bin_taps.weights + capacity, 0, capacity, -2)
        compact_taps(&taps, axis.first_valid_bin, axis.end_valid_bin, sampling.mode, is_padded, low)
    box.begin[dim], box.end[dim] = low, high + 1
    return taps


cdef Taps build_volume_row_taps(const RoiSampling* sampling, Box* box, char** arena) noexcept nogil:
    """Return the outer product of the depth taps and the height taps. The corners of a sample stay adjacent."""
    cdef Taps z_taps = build_axis_taps(sampling, box, 0, arena, False)
    cdef Taps y_taps = build_axis_taps(sampling, box, 1, arena, False)
    cdef Py_ssize_t y_count = y_taps.output_count, capacity = z_taps.max_tap_count * y_taps.max_tap_count
    cdef Py_ssize_t first = box.axes[0].first_valid_bin * y_count, end = box.axes[0].end_valid_bin * y_count
    cdef Taps taps = allocate_taps(arena, z_taps.output_count * y_count, end - first, capacity)
    cdef Py_ssize_t group_size = 1 if sampling.mode == RoiMode.AVERAGE else 2  # taps that stay adjacent
    cdef Py_ssize_t i, j, k, z, y, tap, z_tap, y_tap, height = sampling.maps[box.level].shape[1]
    for i in range(first, end):
        z, y, tap = i // y_count, i % y_count, (i - first) * capacity
        taps.counts[i] = z_taps.counts[z] * y_taps.counts[y]
        for z_tap from z * z_taps.max_tap_count <= z_tap < get_end_tap(&z_taps, z) by group_size:
            for y_tap from y * y_taps.max_tap_count <= y_tap < get_end_tap(&y_taps, y) by group_size:
                for j in range(z_tap, z_tap + group_size):
                    for k in range(y_tap, y_tap + group_size):
                        taps.indices[tap] = z_taps.indices[j] * height + y_taps.indices[k]
                        taps.weights[tap] = z_taps.weights[j] * y_taps.weights[k]
                        tap += 1
    compact_taps(&taps, first, end, sampling.mode, True, 0)
    return taps


cdef void build_box_tables(const RoiSampling* sampling, Box* box) noexcept nogil:
    """Build `box.rows` and `box.columns` in `box.table_memory`, and set the box's exact bounds and counts."""
    cdef char* arena = box.table_memory
    cdef Py_ssize_t i
    if sampling.rank == 2:
        box.begin[0], box.end[0] = 0, 1
        box.rows = build_axis_taps(sampling, box, 1, &arena, True)
    else:
        box.rows = build_volume_row_taps(sampling, box, &arena)
    box.columns = build_axis_taps(sampling, box, 2, &arena, True)
    box.row_tap_count, box.column_tap_count = 0, count_valid_bins(&box.axes[2]) * box.columns.max_tap_count
    for i in range(box.rows.output_count):
        box.row_tap_count += box.rows.counts[i]
    box.column_indices, box.column_count = NULL, box.end[2] - box.begin[2]
    if clear_if_outside_map(box):
        return
    cdef int* indices = box.columns.indices + box.axes[2].first_valid_bin * box.columns.max_tap_count
    for i in range(box.column_tap_count):
        indices[i] -= box.begin[2]
    if box.column_tap_count < box.column_count:
        box.column_indices, box.column_count = indices, box.column_tap_count


def build_roi_tables(corners, shape, bins, scale, RoiMode mode, bint aligned, int sampling_ratio, bint is_float32):
    """Return a box's `(tap_counts, indices, weights)` for the rows and for the columns, with a row for each bin."""
    cdef RoiMap map
    cdef Py_ssize_t[3] bin_counts = (1, *bins)[len(bins) - 2:]
    cdef double[6] padded_corners = (*corners, 0, 0)[:6]
    cdef RoiSampling sampling = RoiSampling(mode, len(bins), is_float32, aligned, sampling_ratio, &bin_counts[0], &map)
    cdef Box box
    box.level, map.shape, map.scale = 0, (1, *shape)[len(bins) - 2:], scale
    cdef Py_ssize_t table_bytes = compute_roi_axes(&sampling, &box, padded_corners)
    if table_bytes < 0:
        raise ValueError(f"corners: expected a box that is finite, once scaled too, got {corners}")
    box.table_memory = memory = bytearray(table_bytes)
    build_box_tables(&sampling, &box)
    return export_taps(&box.rows, 0), export_taps(&box.columns, box.begin[2])


cdef export_taps(const Taps* taps, Py_ssize_t index_offset):
    counts = np.array([taps.counts[i] for i in range(taps.output_count)], np.int64)
    shape = taps.output_count, taps.max_tap_count
    indices, weights = np.zeros(shape, np.int64), np.zeros(shape)
    for i in range(taps.output_count):
        for k in range(taps.counts[i]):
            tap = i * taps.max_tap_count + k
            indices[i, k], weights[i, k] = index_offset + taps.indices[tap], taps.weights[tap]
    return counts, indices, weights
