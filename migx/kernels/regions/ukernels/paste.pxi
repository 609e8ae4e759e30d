# Pastes masks. The tensors are the masks, their boxes in float64, and the contiguous output.


cdef inline Span find_covered_pixels(double start, double end, Span pixels) noexcept nogil:
    """Return those of `pixels` whose centers lie in [`start`, `end`)."""
    cdef double begin = min(max(ceil(start - 0.5), pixels.begin), pixels.end)
    return Span(<Py_ssize_t>begin, <Py_ssize_t>min(max(ceil(end - 0.5), begin), pixels.end))


cdef inline AxisSample locate_in_mask(Py_ssize_t pixel, double start, double end, Py_ssize_t size) noexcept nogil:
    return locate_sample((pixel + 0.5 - start) / (end - start) * size - 0.5, size)


cdef void widen_row(
    const compute_t* row, const index_t* indices, const compute_t* fractions, Py_ssize_t count, compute_t* output,
) noexcept nogil:
    cdef vec pair[2]
    cdef Py_ssize_t i
    for i from 0 <= i < count by LANES:
        v.gather_pairs(row, indices + i, pair)
        fraction = v.load(fractions + i)
        right = v.select(v.greater(fraction, v.splat(0)), pair[1], v.splat(0))
        v.store(output + i, v.fma(fraction, right, v.mul(v.sub(v.splat(1), fraction), pair[0])))


cdef inline void blend_rows(
    bint has_threshold, vec threshold, const compute_t* upper, const compute_t* lower, compute_t fraction,
    Py_ssize_t count, const Tensor* tensor, char* output,
) noexcept nogil:
    cdef DTypeCode dtype = DTypeCode.UINT8 if has_threshold else tensor.dtype
    cdef Py_ssize_t i, itemsize = 1 if has_threshold else tensor.itemsize
    for i from 0 <= i < count by LANES:
        x = v.fma(v.splat(fraction), v.load(lower + i), v.mul(v.splat(1 - fraction), v.load(upper + i)))
        if has_threshold:
            x = v.select(v.greater(x, threshold), v.splat(1), v.splat(0))
        store_elements(output + i * itemsize, x, dtype, min(count - i, LANES))


cdef void run_paste(const void* context, const Tensor* tensors, const Vertex* vertex, char* scratch) noexcept nogil:
    cdef const PasteParams* params = <const PasteParams*>context
    cdef const Tensor* output = &tensors[2]
    cdef Py_ssize_t mask, i, k, y, count, capacity = params.width + LANES, row_bytes = params.width * output.itemsize
    cdef compute_t* fractions = <compute_t*>scratch
    cdef index_t* indices = <index_t*>fractions + capacity
    cdef compute_t* wide_rows = fractions + 2 * capacity  # two, by the parity of their index
    cdef compute_t* row = fractions + 4 * capacity
    cdef Py_ssize_t cached_indices[2]
    cdef Span band = Span(vertex.output.begin[1], vertex.output.end[1])
    cdef vec threshold = v.splat(<compute_t>params.threshold)
    memset(row, 0, (params.mask_width + LANES + 1) * sizeof(compute_t))
    for mask in range(vertex.output.begin[0], vertex.output.end[0]):
        box, plane = <const double*>tensors[1].data + 4 * mask, output.data + mask * output.strides[0]
        columns = find_covered_pixels(box[0], box[2], Span(0, params.width))
        rows, count = find_covered_pixels(box[1], box[3], band), columns.end - columns.begin
        memset(plane + band.begin * row_bytes, 0, (band.end - band.begin) * row_bytes)
        for i in range(count + LANES if count else 0):
            sample = locate_in_mask(columns.begin + i, box[0], box[2], params.mask_width)
            indices[i], fractions[i] = sample.low, sample.fraction
        cached_indices[0] = cached_indices[1] = -1
        for y in range(rows.begin, rows.end if count else 0):
            sample = locate_in_mask(y, box[1], box[3], params.mask_height)
            for k in range(sample.low, sample.high + 1):
                if cached_indices[k % 2] != k:
                    source = tensors[0].data + mask * tensors[0].strides[0] + k * tensors[0].strides[1]
                    for i from 0 <= i < params.mask_width by LANES:
                        v.store(row + i, load_converted(
                            source + i * tensors[0].itemsize, tensors[0].dtype, min(params.mask_width - i, LANES)))
                    widen_row(row, indices, fractions, count, wide_rows + k % 2 * capacity)
                    cached_indices[k % 2] = k
            DISPATCH_BOOL(
                blend_rows, params.has_threshold, threshold, wide_rows + sample.low % 2 * capacity,
                wide_rows + sample.high % 2 * capacity, sample.fraction, count, output,
                plane + y * row_bytes + columns.begin * output.itemsize)
