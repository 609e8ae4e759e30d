# RoiAlign's gradient: applies the transpose of the forward tables. A vertex accumulates a band of rows in scratch.

cdef enum:
    MAX_PARTIAL_TERMS = 160  # added to a row before its sums are flushed, to limit the rounding error

cdef struct GradientBand:
    const RoiParams* params
    const Tensor* dy
    const Tensor* dx
    const RoiScratch* scratch
    RowCache* cache  # of the map, for the max modes
    Py_ssize_t bin_stride, top, bottom, height, width, first_channel, channel_count  # height, width: of the map
    vec* sums  # these three are indexed by map row, and unused by the planar kernel
    vec* flushed_sums
    DirtyRange* dirty_ranges


cdef inline GradientBand create_band(
    const RoiParams* params, const Tensor* tensors, const Vertex* vertex, const RoiScratch* scratch, RowCache* cache,
) noexcept nogil:
    cdef const Tensor* dy = &tensors[params.pooled_tensor]
    cdef Py_ssize_t height = params.maps[vertex.level].shape[1], width = params.maps[vertex.level].shape[2]
    cdef Py_ssize_t top = get_first_row(params, &vertex.output, height)
    # The bins of a box are dense, but `dy.strides` is arbitrary for an axis of length 1.
    cdef Py_ssize_t bin_stride = dy.itemsize * (params.channel_count if params.pooled_channels_last else 1)
    return GradientBand(
        params, dy, &tensors[params.gradient_tensor + vertex.level], scratch, cache, bin_stride, top,
        get_end_row(params, &vertex.output, height), height, width, 0, 0, <vec*>scratch.sums - top * width,
        <vec*>scratch.flushed_sums - top * width, <DirtyRange*>scratch.dirty_ranges - top)


cdef inline bint intersects_rows(const Box* box, Py_ssize_t bin_row, Py_ssize_t top, Py_ssize_t bottom) noexcept nogil:
    cdef Py_ssize_t tap
    for tap in range(bin_row * box.rows.max_tap_count, get_end_tap(&box.rows, bin_row)):
        if top <= box.rows.indices[tap] < bottom:
            return True
    return False


cdef inline void extend_dirty_range(const GradientBand* band, Py_ssize_t row, int begin, int end) noexcept nogil:
    """Zero the uninitialized columns of `row` from `begin` to `end`. With few boxes, most are never initialized."""
    cdef DirtyRange* dirty = &band.dirty_ranges[row]
    cdef vec* sums = band.sums + row * band.width
    cdef Py_ssize_t i
    if dirty.begin <= begin and end <= dirty.end:
        return
    if dirty.begin == dirty.end:
        dirty.begin = dirty.end = begin
    for i in range(begin, dirty.begin):
        sums[i] = v.splat(0)
    for i in range(dirty.end, end):
        sums[i] = v.splat(0)
    dirty.begin, dirty.end = min(begin, dirty.begin), max(end, dirty.end)


cdef void flush_partial_sums(const GradientBand* band, Py_ssize_t row) noexcept nogil:
    cdef DirtyRange* dirty = &band.dirty_ranges[row]
    cdef Py_ssize_t i
    if not dirty.is_flushed:
        memset(band.flushed_sums + row * band.width, 0, band.width * VECTOR_BYTES)
    for i in range(row * band.width + dirty.begin, row * band.width + dirty.end):
        band.flushed_sums[i], band.sums[i] = v.add(band.flushed_sums[i], band.sums[i]), v.splat(0)
    dirty.term_count, dirty.is_flushed = 0, True


cdef inline void reserve_terms(const GradientBand* band, Py_ssize_t row, const Box* box, int count) noexcept nogil:
    """Prepare `row` for `count` more terms in each column of `box`."""
    band.dirty_ranges[row].term_count += count
    if band.dirty_ranges[row].term_count > MAX_PARTIAL_TERMS:
        flush_partial_sums(band, row)
    extend_dirty_range(band, row, box.begin[2], box.end[2])


cdef inline const char* get_box_dy(const GradientBand* band, const Box* box) noexcept nogil:
    return band.dy.data + box.index * band.dy.strides[0] + band.first_channel * band.dy.strides[1]


cdef void load_dy_bins(const GradientBand* band, const Box* box, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
    """Load `count` bins, from bin `first`, into `bin_buffer`, with one vector of channels per bin."""
    cdef const Tensor* dy = band.dy
    cdef Py_ssize_t i, stride = band.bin_stride, channel_count = band.channel_count
    cdef const char* input = get_box_dy(band, box) + first * stride
    cdef vec* bins = <vec*>band.scratch.bin_buffer
    if band.params.pooled_channels_last:
        for i in range(count):
            bins[i] = load_elements(input + i * stride, dy.dtype, channel_count)
    else:
        for i from 0 <= i < count by LANES:
            load_transposed(input + i * stride, dy.strides[1], dy.dtype, channel_count, min(LANES, count - i), bins + i)


cdef void prefetch_dy_bins(const GradientBand* band, const Box* box) noexcept nogil:
    cdef const RoiParams* params = band.params
    cdef const char* input = get_box_dy(band, box)
    cdef Py_ssize_t i, bin_count = params.bin_counts[0] * params.bin_counts[1] * params.bin_counts[2]
    if params.pooled_channels_last:
        for i in range(min(bin_count, 256)):
            v.prefetch(input + i * band.bin_stride)
    else:
        for i from 0 <= i < min(band.channel_count * bin_count * band.dy.itemsize, 16384) by CACHE_LINE:
            v.prefetch(input + i)


cdef void scatter_average(const GradientBand* band, const Box* box, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
    """Scatter `count` rows of bins, from row `first`: horizontally into `column_sums`, then vertically into `band`."""
    cdef Py_ssize_t column_count = box.column_count, bin_count = box.columns.output_count, i, j, bin, tap, row
    cdef const int* indices = box.column_indices
    cdef vec* column_sums = <vec*>band.scratch.column_sums
    cdef const vec* input
    cdef vec* output
    cdef vec weight
    memset(column_sums, 0, count * column_count * VECTOR_BYTES)
    for bin in range(bin_count):
        input = <vec*>band.scratch.bin_buffer + bin
        for tap in range(bin * box.columns.max_tap_count, get_end_tap(&box.columns, bin)):
            output = column_sums + get_sum_index(box, &box.columns, tap)
            weight = v.splat(<compute_t>box.columns.weights[tap])
            for i in range(count):
                output[i * column_count] = v.fma(weight, input[i * bin_count], output[i * column_count])
    for i in range(first, first + count):
        input = column_sums + (i - first) * column_count
        for tap in range(i * box.rows.max_tap_count, get_end_tap(&box.rows, i)):
            row = box.rows.indices[tap]
            if not band.top <= row < band.bottom:
                continue
            reserve_terms(band, row, box, 1)
            output, weight = band.sums + row * band.width + box.begin[2], v.splat(<compute_t>box.rows.weights[tap])
            if indices:
                for j in range(column_count):
                    output[indices[j]] = v.fma(weight, input[j], output[indices[j]])
            else:
                for j in range(column_count):
                    output[j] = v.fma(weight, input[j], output[j])


cdef void scatter_max(const GradientBand* band, const Box* box, Py_ssize_t bin_row, const compute_t* dy) noexcept nogil:
    """Recompute the argmax of each bin in `bin_row`, and add the bin's `dy` to the pixels of that corner or sample."""
    cdef bint by_corner = band.params.mode == RoiMode.MAX_CORNER
    cdef Py_ssize_t first_tap = bin_row * box.rows.max_tap_count, bin, channel, row_tap, column_tap, i, j, row
    cdef Py_ssize_t row_count = 1 if by_corner else 2 * (band.params.rank - 1), column_count = 1 if by_corner else 2
    cdef unsigned int argmax_tap, stride = box.columns.max_tap_count
    cdef vec* argmax_taps = <vec*>band.scratch.aux_buffer
    cdef compute_t* sums
    cdef double weight
    DISPATCH_BOOL(find_max_samples, by_corner, band.cache, box, bin_row, <vec*>band.scratch.column_sums, argmax_taps)
    for i in range(first_tap, get_end_tap(&box.rows, bin_row)):
        if band.top <= box.rows.indices[i] < band.bottom:
            reserve_terms(band, box.rows.indices[i], box, 2)
    for bin in range(box.columns.output_count):
        if not box.columns.counts[bin]:
            continue
        for channel in range(band.channel_count):
            argmax_tap = (<index_t*>argmax_taps)[bin * LANES + channel]
            row_tap, column_tap = first_tap + argmax_tap // stride, bin * stride + argmax_tap % stride
            for i in range(row_tap, row_tap + row_count):
                row = box.rows.indices[i]
                if not band.top <= row < band.bottom:
                    continue
                sums = <compute_t*>(band.sums + row * band.width + box.begin[2]) + channel
                for j in range(column_tap, column_tap + column_count):
                    weight = box.rows.weights[i] * box.columns.weights[j]
                    if weight:
                        sums[box.columns.indices[j] * LANES] += <compute_t>weight * dy[bin * LANES + channel]


cdef void scatter_box(const GradientBand* band, const Box* box) noexcept nogil:
    """Scatter each run of rows of bins that intersects `band`."""
    cdef Py_ssize_t first = 0, count, i, height = box.rows.output_count, width = box.columns.output_count
    cdef Py_ssize_t max_count = band.params.buffer_bytes // (max(box.column_count, width) * VECTOR_BYTES)
    while first < height:
        count = 0
        while count < min(max_count, height - first) and intersects_rows(box, first + count, band.top, band.bottom):
            count += 1
        if count:
            load_dy_bins(band, box, first * width, count * width)
            if band.params.mode == RoiMode.AVERAGE:
                scatter_average(band, box, first, count)
            else:
                for i in range(count):
                    scatter_max(band, box, first + i, <compute_t*>band.scratch.bin_buffer + i * width * LANES)
        first += max(count, 1)


cdef void store_gradient_row(const GradientBand* band, Py_ssize_t image, Py_ssize_t row) noexcept nogil:
    cdef const Tensor* dx = band.dx
    cdef char* output = dx.data + image * dx.strides[0] + band.first_channel * dx.strides[1]
    cdef DirtyRange dirty = band.dirty_ranges[row]
    cdef vec* sums = band.sums + row * band.width
    cdef Py_ssize_t i, channel, itemsize = dx.itemsize, pixel_stride = dx.strides[band.params.rank + 1]
    output += get_row_offset(dx, band.params.rank, band.height, row)
    if dirty.is_flushed:
        for i in range(dirty.begin, dirty.end):
            sums[i] = v.add(sums[i], band.flushed_sums[row * band.width + i])
    if band.params.channels_last:
        for i in range(band.width):
            store_elements(output + i * pixel_stride, sums[i] if dirty.begin <= i < dirty.end else v.splat(0),
                           dx.dtype, band.channel_count)
        return
    if dirty.begin < dirty.end:
        extend_dirty_range(band, row, dirty.begin // LANES * LANES, min(band.width, round_up(dirty.end, LANES)))
        dirty = band.dirty_ranges[row]
    for i from dirty.begin <= i < dirty.end by LANES:
        store_transposed(
            sums + i, min(LANES, dirty.end - i), output + i * itemsize, dx.strides[1], dx.dtype, band.channel_count)
    if dirty.end - dirty.begin < band.width:
        for channel in range(band.channel_count):
            memset(output + channel * dx.strides[1], 0, dirty.begin * itemsize)
            memset(output + channel * dx.strides[1] + dirty.end * itemsize, 0, (band.width - dirty.end) * itemsize)


cdef void run_grad(const void* context, const Tensor* tensors, const Vertex* vertex, char* arena) noexcept nogil:
    cdef const RoiParams* params = <const RoiParams*>context
    cdef Py_ssize_t i, row, channel, image = vertex.output.begin[0], end = vertex.input.end[0]
    cdef RoiScratch scratch = partition_roi_scratch(params, vertex, arena)
    cdef RowCache cache
    cdef GradientBand band = create_band(params, tensors, vertex, &scratch, &cache)
    init_row_cache(&cache, params, tensors, vertex, &scratch)
    for channel from vertex.output.begin[1] <= channel < vertex.output.end[1] by LANES:
        band.first_channel, band.channel_count = channel, min(LANES, vertex.output.end[1] - channel)
        select_channels(&cache, image, channel, band.channel_count)
        memset(scratch.dirty_ranges, 0, (band.bottom - band.top) * sizeof(DirtyRange))
        for i in range(vertex.input.begin[0], end):
            prefetch_tables(params, i, end)
            if i + 1 < end:
                prefetch_dy_bins(&band, params.sorted_boxes[i + 1])
            if params.sorted_boxes[i].column_count:
                scatter_box(&band, params.sorted_boxes[i])
        for row in range(band.top, band.bottom):
            store_gradient_row(&band, image, row)
