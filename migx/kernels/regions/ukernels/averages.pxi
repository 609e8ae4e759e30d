# The means of bilinear samples, with RoiAlign's border: a sample within a pixel of the map is clamped into it.

cdef enum PixelAccess:
    PACKED
    IN_PLACE
    BROADCAST  # in place, with a vector for each channel

cdef enum:
    COLUMN_BATCH = 32  # samples of a bin that are located once for all its rows

# The constants for which a loop is specialized.
cdef struct Variant:
    int vector_count
    bint scatters
    PixelAccess access

# `count` bins from (`row`, `column`) on, or that bin of `count` boxes. Their values are `stride` vectors apart.
cdef struct BinRun:
    const RegionBox* boxes
    Py_ssize_t row, column, count, stride
    vec* values

cdef struct AxisSample:
    Py_ssize_t low, high  # equal at a whole position, so that no tap has a weight of 0 beside another pixel
    compute_t fraction


cdef inline AxisSample locate_sample(double x, Py_ssize_t size) noexcept nogil:
    x = min(max(x, 0), <double>(size - 1))
    cdef Py_ssize_t low = <Py_ssize_t>x
    cdef compute_t fraction = <compute_t>(x - low)
    return AxisSample(low, low + (fraction > 0), fraction)


cdef inline void fetch_pixel(
    PixelAccess access, Channels source, Py_ssize_t offset, vec* pixel, int vector_count,
) noexcept nogil:
    cdef int j
    if access == BROADCAST:
        for j in range(vector_count):
            pixel[j] = v.splat((<const compute_t*>(source.data + offset + j * source.channel_stride))[0])
    else:
        transfer_pixels(False, source, offset, 1, pixel, vector_count)


cdef inline void visit_sample(
    Variant variant, const Packed* packed, AxisSample rows, AxisSample columns, const vec* gradients, vec* sums,
) noexcept nogil:
    """Add one sample to `sums` or, if `variant.scatters`, add its share of `gradients` to the rows of `packed`."""
    cdef vec fetched[2 * MAX_VECTORS]
    cdef Py_ssize_t row, offset
    cdef compute_t row_weight
    cdef int j, k, vector_count = variant.vector_count
    for k in range(2):
        row, row_weight = rows.high if k else rows.low, rows.fraction if k else 1 - rows.fraction
        if variant.scatters and not packed.rows.begin <= row < packed.rows.end:
            continue
        if variant.access != PACKED:
            left, right = fetched, fetched + vector_count
            offset = row * packed.source.row_stride + columns.low * packed.source.pixel_stride
            fetch_pixel(variant.access, packed.source, offset, left, vector_count)
            offset += (columns.high - columns.low) * packed.source.pixel_stride
            fetch_pixel(variant.access, packed.source, offset, right, vector_count)
        else:
            left = get_pixel(packed, row, columns.low, vector_count)
            right = left + (columns.high - columns.low) * vector_count
        left_weight, right_weight = v.splat(row_weight * (1 - columns.fraction)), v.splat(row_weight * columns.fraction)
        for j in range(vector_count):
            if variant.scatters:
                left[j] = v.fma(left_weight, gradients[j], left[j])
                right[j] = v.fma(right_weight, gradients[j], right[j])
            else:
                sums[j] = v.fma(left_weight, left[j], v.fma(right_weight, right[j], sums[j]))


cdef inline void start_bin(
    Variant variant, const RegionBox* box, const vec* values, vec* totals, vec* sums,
) noexcept nogil:
    cdef int j
    for j in range(variant.vector_count):
        totals[j] = v.mul(values[j], v.splat(<compute_t>box.sample_weight)) if variant.scatters else v.splat(0)
        sums[j] = v.splat(0)


cdef inline void finish_samples(Variant variant, vec* totals, vec* sums) noexcept nogil:
    """Partial sums keep the rounding error of a large bin small."""
    cdef int j
    for j in range(0 if variant.scatters else variant.vector_count):
        totals[j], sums[j] = v.add(totals[j], sums[j]), v.splat(0)


cdef inline void finish_bin(Variant variant, const RegionBox* box, const vec* totals, vec* values) noexcept nogil:
    cdef vec mean
    cdef int j
    for j in range(0 if variant.scatters else variant.vector_count):
        mean = v.mul(totals[j], v.splat(<compute_t>box.sample_weight))
        if variant.access == BROADCAST:
            v.store_partial(<compute_t*>values + j, mean, 1)
        else:
            values[j] = mean


cdef inline void visit_rotated_bins(
    Variant variant, const RegionParams* params, Packed packed, BinRun run,
) noexcept nogil:
    """Visit the bins of one box."""
    cdef const RegionBox* box = run.boxes
    cdef Py_ssize_t i, a, b, height = params.height, width = params.width, row = run.row, column = run.column
    cdef double x, y, along_x, along_y
    cdef vec[MAX_VECTORS] totals, sums
    for i in range(run.count):
        start_bin(variant, box, run.values + i * run.stride, totals, sums)
        for a in range(box.sample_counts[0]):
            along_y = row * box.bin_size[0] + (a + 0.5) * box.steps[0]
            for b in range(box.sample_counts[1]):
                along_x = column * box.bin_size[1] + (b + 0.5) * box.steps[1]
                y = box.origin[0] + along_y * box.cosine - along_x * box.sine
                x = box.origin[1] + along_y * box.sine + along_x * box.cosine
                if -1 <= y <= height and -1 <= x <= width:
                    visit_sample(variant, &packed, locate_sample(y, height), locate_sample(x, width), totals, sums)
            finish_samples(variant, totals, sums)
        finish_bin(variant, box, totals, run.values + i * run.stride)
        column += 1
        if column == params.bin_counts[1]:
            row, column = row + 1, 0


cdef bint is_near_map(
    const RegionParams* params, const RegionBox* box, int axis, Py_ssize_t bin, Py_ssize_t sample,
) noexcept nogil:
    """Whole boxes put samples exactly on this limit, where torchvision's rounding decides."""
    cdef float bin_size = <float>box.bin_size[axis], half = 0.5
    cdef double x = (bin * box.bin_size[axis] + box.origin[axis]) + (
        (sample + 0.5) * box.bin_size[axis] / box.sample_counts[axis])
    if params.has_float32_boxes:
        x = (<float>bin * bin_size + <float>box.origin[axis]) + (
            (<float>sample + half) * bin_size / <float>box.sample_counts[axis])
    return -1 <= x <= (params.width if axis else params.height)


cdef inline bint locate_upright_sample(
    const RegionParams* params, const RegionBox* box, int axis, Py_ssize_t bin, Py_ssize_t sample, AxisSample* result,
) noexcept nogil:
    """Return whether the sample counts."""
    cdef Py_ssize_t size = params.width if axis else params.height
    cdef double x = box.origin[axis] + (bin * box.bin_size[axis] + (sample + 0.5) * box.steps[axis])
    result[0] = locate_sample(x, size)
    return -0.5 < x < size - 0.5 or is_near_map(params, box, axis, bin, sample)


cdef inline bint overlaps_rows(const RegionBox* box, Py_ssize_t bin_row, Span rows) noexcept nogil:
    cdef double top = box.origin[0] + bin_row * box.bin_size[0], reach = fabs(box.bin_size[0]) + 2
    return rows.begin - reach < top < rows.end + reach


cdef inline void visit_upright_bins(
    Variant variant, const RegionParams* params, Packed packed, BinRun run,
) noexcept nogil:
    """Visit the same bin of each box."""
    cdef Py_ssize_t i, a, b, first, count
    cdef vec[MAX_VECTORS] totals, sums
    cdef AxisSample rows
    cdef AxisSample columns[COLUMN_BATCH]
    for i in range(run.count):
        box = &run.boxes[i]
        if variant.scatters and not overlaps_rows(box, run.row, packed.rows):
            continue
        start_bin(variant, box, run.values + i * run.stride, totals, sums)
        for first from 0 <= first < box.sample_counts[1] by COLUMN_BATCH:
            count = 0
            for b in range(first, min(first + COLUMN_BATCH, box.sample_counts[1])):
                count += locate_upright_sample(params, box, 1, run.column, b, &columns[count])
            for a in range(box.sample_counts[0]):
                if locate_upright_sample(params, box, 0, run.row, a, &rows):
                    for b in range(count):
                        visit_sample(variant, &packed, rows, columns[b], totals, sums)
                finish_samples(variant, totals, sums)
        finish_bin(variant, box, totals, run.values + i * run.stride)


cdef inline void visit_run(
    int vector_count, bint scatters, PixelAccess access, const RegionParams* params, Packed packed, BinRun run,
) noexcept nogil:
    if params.kind == RegionKind.ROTATED:
        visit_rotated_bins(Variant(vector_count, scatters, access), params, packed, run)
    else:
        visit_upright_bins(Variant(vector_count, scatters, access), params, packed, run)


cdef inline void visit_packed_run(
    bint scatters, const RegionParams* params, const Packed* packed, const BinRun* run,
) noexcept nogil:
    if packed.vector_count == 1:
        visit_run(1, scatters, PACKED, params, packed[0], run[0])
    elif packed.vector_count == 2:
        visit_run(2, scatters, PACKED, params, packed[0], run[0])
    else:
        visit_run(MAX_VECTORS, scatters, PACKED, params, packed[0], run[0])


cdef void scatter_averages(const RegionParams* params, const Packed* gradient, const BinRun* run) noexcept nogil:
    visit_packed_run(True, params, gradient, run)


cdef void compute_averages(const RegionParams* params, const Packed* input, const BinRun* run) noexcept nogil:
    cdef Packed part = input[0]
    cdef BinRun part_run = run[0]
    cdef Py_ssize_t channel
    if input.pixels:
        visit_packed_run(False, params, input, run)
    elif not params.broadcasts_channels:
        visit_run(input.vector_count, False, IN_PLACE, params, part, part_run)
    else:
        for channel from 0 <= channel < input.source.count by MAX_VECTORS:
            part.source.data = input.source.data + channel * input.source.channel_stride
            part_run.values = <vec*>(<compute_t*>run.values + channel)
            DISPATCH_COUNT(
                visit_run, input.source.count - channel, 1, MAX_VECTORS, False, BROADCAST, params, part, part_run)
