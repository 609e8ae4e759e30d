# RoiPool. Its bins are whole pixels, with torchvision's rounding.

# The values and the indices of the next box, with the bytes from one bin's share of them to the next.
cdef struct PrefetchTargets:
    const char* data[2]
    Py_ssize_t steps[2]


cdef inline Span get_bin_span(const RegionParams* params, const RegionBox* box, int axis, Py_ssize_t i) noexcept nogil:
    cdef double begin = i * box.bin_size[axis], end = (i + 1) * box.bin_size[axis]
    cdef double size = params.width if axis else params.height
    if params.has_float32_boxes:
        begin, end = <float>begin, <float>end
    return Span(
        <Py_ssize_t>min(max(floor(begin) + box.origin[axis], 0), size),
        <Py_ssize_t>min(max(ceil(end) + box.origin[axis], 0), size))


cdef inline vec encode_index(Py_ssize_t index) noexcept nogil:
    return v.from_bits(v.splat_int(<index_t>index)) if sizeof(compute_t) == 4 else v.splat(<compute_t>index)


cdef inline void find_bin_maxima(
    int vector_count, bint ignores_nan, bint with_indices, const RegionParams* params, const RegionBox* box,
    Packed input, Span bins, vec* values, vec* indices, PrefetchTargets targets,
) noexcept nogil:
    cdef vec[MAX_VECTORS] maxima, selected
    cdef Py_ssize_t i, x, y, line, width = params.width, column_count = params.bin_counts[1]
    cdef Py_ssize_t row = bins.begin // column_count, column = bins.begin % column_count
    cdef Span columns, rows = get_bin_span(params, box, 0, row)
    cdef Span column_spans[BIN_BATCH]
    cdef bint is_empty
    cdef int j
    for i in range(bins.end - bins.begin):
        for j in range(1 + with_indices):
            for line from 0 <= line < vector_count * VECTOR_BYTES by CACHE_LINE:
                v.prefetch(targets.data[j] + i * targets.steps[j] + line)
        columns = get_bin_span(params, box, 1, column) if i < column_count else column_spans[i - column_count]
        column_spans[i], is_empty = columns, rows.begin >= rows.end or columns.begin >= columns.end
        for j in range(vector_count):
            maxima[j] = v.splat(0 if is_empty else -FLT_MAX if ignores_nan else -INFINITY)
            selected[j] = encode_index(-1 if is_empty or ignores_nan else rows.begin * width + columns.begin)
        for y in range(rows.begin, rows.end):
            for x in range(columns.begin, columns.end):
                pixel, index = get_pixel(&input, y, x, vector_count), encode_index(y * width + x)
                for j in range(vector_count):
                    is_larger = v.greater(pixel[j], maxima[j]) if ignores_nan else v.greater_or_nan(pixel[j], maxima[j])
                    maxima[j] = v.max(pixel[j], maxima[j]) if ignores_nan else v.select(is_larger, pixel[j], maxima[j])
                    selected[j] = v.select(is_larger, index, selected[j])
        for j in range(vector_count):
            values[i * vector_count + j] = maxima[j]
            if with_indices:
                indices[i * vector_count + j] = selected[j]
        column += 1
        if column == column_count:
            row, column, rows = row + 1, 0, get_bin_span(params, box, 0, row + 1)


cdef void find_maxima(
    const RegionParams* params, const RegionBox* box, const Packed* input, Span bins, vec* values, vec* indices,
    const PrefetchTargets* targets,
) noexcept nogil:
    """`indices` may be NULL. `targets` is prefetched bin by bin, so that memory latency overlaps the search."""
    cdef bint ignores_nan = params.ignores_nan
    cdef vec unused[BIN_BATCH * 2]
    if input.vector_count < MAX_VECTORS:
        DISPATCH_COUNT(
            find_bin_maxima, input.vector_count, 1, 2, ignores_nan, True, params, box, input[0], bins, values,
            indices if indices else unused, targets[0])
    elif ignores_nan and indices:
        find_bin_maxima(MAX_VECTORS, True, True, params, box, input[0], bins, values, indices, targets[0])
    elif ignores_nan:
        find_bin_maxima(MAX_VECTORS, True, False, params, box, input[0], bins, values, indices, targets[0])
    elif indices:
        find_bin_maxima(MAX_VECTORS, False, True, params, box, input[0], bins, values, indices, targets[0])
    else:
        find_bin_maxima(MAX_VECTORS, False, False, params, box, input[0], bins, values, indices, targets[0])


cdef void scatter_maxima(
    Packed gradient, Py_ssize_t bin_count, Py_ssize_t channel_count, const vec* dy, const vec* indices,
) noexcept nogil:
    """`gradient` has whole rows. An index outside them, such as -1, adds nothing."""
    cdef Py_ssize_t i, k, index, stride = gradient.vector_count * LANES, first = gradient.rows.begin * gradient.width
    cdef size_t pixel_count = (gradient.rows.end - gradient.rows.begin) * gradient.width
    cdef compute_t* sums = <compute_t*>gradient.pixels
    cdef int index_bits
    for i from 0 <= i < bin_count * stride by stride:
        for k in range(channel_count):
            memcpy(&index_bits, <const compute_t*>indices + i + k, sizeof(int))
            index = (index_bits if sizeof(compute_t) == 4 else <Py_ssize_t>(<const compute_t*>indices)[i + k]) - first
            if <size_t>index < pixel_count:
                sums[index * stride + k] += (<const compute_t*>dy)[i + k]


cdef void scatter_planes(
    const RegionParams* params, const Tensor* tensors, const Vertex* vertex, Span channels,
) noexcept nogil:
    """Write the gradient from given indices, where all operands are planar and of the compute dtype: 2x as fast."""
    cdef const Tensor* output = &tensors[params.output_tensor]
    cdef Py_ssize_t i, k, row, row_step, channel, bin_count = params.bin_counts[0] * params.bin_counts[1]
    cdef Py_ssize_t first = vertex.output.begin[2] * params.width
    cdef size_t index, pixel_count = vertex.output.end[2] * params.width - first
    cdef char* image = output.data + vertex.output.begin[0] * output.strides[0] + first * sizeof(compute_t)
    for channel in range(channels.begin, channels.end):
        memset(image + channel * output.strides[1], 0, pixel_count * sizeof(compute_t))
    for i in range(vertex.input.begin[0], vertex.input.end[0]):
        row, row_step = params.boxes[i].index, params.boxes[i + 1].index - params.boxes[i].index
        for channel in range(channels.begin, channels.end):
            dy = tensors[0].data + row * tensors[0].strides[0] + channel * tensors[0].strides[1]
            indices = tensors[4].data + row * tensors[4].strides[0] + channel * tensors[4].strides[1]
            for k from 0 <= k < 4 * bin_count by CACHE_LINE:
                v.prefetch(dy + row_step * tensors[0].strides[0] + k)
                v.prefetch(indices + row_step * tensors[4].strides[0] + k)
            sums = <compute_t*>(image + channel * output.strides[1])
            for k in range(bin_count):
                index = (<const int*>indices)[k] - first
                if index < pixel_count:
                    sums[index] += (<const compute_t*>dy)[k]
