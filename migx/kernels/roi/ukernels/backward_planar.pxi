# The gradient of average RoiAlign for few channels. A vertex accumulates a band of rows in float64.

cdef enum:
    CONVERT_BATCH_SIZE = 256  # sums that are converted to the compute dtype at a time


cdef inline void scatter_bins(int channel_count, GradientBand band, const Box* box, Py_ssize_t bin_row) noexcept nogil:
    """Scatter a row of bins horizontally into `column_sums`, then vertically into `sums`. Both interleave channels."""
    cdef const Tensor* dy = band.dy
    cdef Taps taps = box.columns
    cdef const char* input = dy.data + box.index * dy.strides[0] + bin_row * taps.output_count * band.bin_stride
    cdef const int* indices = box.column_indices
    cdef Py_ssize_t bin, tap, row, j, k, column_count = box.column_count
    cdef compute_t converted[LANES]
    cdef double values[MAX_PLANAR_CHANNELS]
    cdef double* column_sums = <double*>band.scratch.column_sums
    cdef double* output
    cdef double weight
    memset(column_sums, 0, column_count * channel_count * sizeof(double))
    for bin in range(taps.output_count):
        for k in range(channel_count):
            if dy.dtype == get_compute_dtype():
                values[k] = (<const compute_t*>(input + bin * band.bin_stride + k * dy.strides[1]))[0]
            else:
                v.store(converted, load_elements(input + bin * band.bin_stride + k * dy.strides[1], dy.dtype, 1))
                values[k] = converted[0]
        for tap in range(bin * taps.max_tap_count, get_end_tap(&taps, bin)):
            output, weight = column_sums + get_sum_index(box, &taps, tap) * channel_count, taps.weights[tap]
            for k in range(channel_count):
                output[k] += weight * values[k]
    for tap in range(bin_row * box.rows.max_tap_count, get_end_tap(&box.rows, bin_row)):
        row, weight = box.rows.indices[tap], box.rows.weights[tap]
        if not band.top <= row < band.bottom:
            continue
        output = <double*>band.scratch.sums + ((row - band.top) * band.width + box.begin[2]) * channel_count
        if indices:
            for j in range(column_count):
                for k in range(channel_count):
                    values[k] = weight * column_sums[j * channel_count + k]
                for k in range(channel_count):
                    output[indices[j] * channel_count + k] += values[k]
        else:
            for j in range(column_count * channel_count):
                output[j] += weight * column_sums[j]


cdef inline void store_sums(GradientBand band, double* sums, int stride, Py_ssize_t count, char* output) noexcept nogil:
    cdef compute_t batch[CONVERT_BATCH_SIZE]
    cdef Py_ssize_t first, i, batch_size
    for first from 0 <= first < count by CONVERT_BATCH_SIZE:
        batch_size = min(<Py_ssize_t>CONVERT_BATCH_SIZE, count - first)
        for i in range(batch_size):
            batch[i] = <compute_t>sums[(first + i) * stride]
        band.params.kernels.store_row(
            <char*>batch, output + first * band.dx.itemsize, band.dx.dtype, band.dx.itemsize, batch_size)


cdef inline void compute_planar_band(
    int channel_count, const RoiParams* params, const Tensor* tensors, const Vertex* vertex, const RoiScratch* scratch,
) noexcept nogil:
    cdef GradientBand band = create_band(params, tensors, vertex, scratch, NULL)
    cdef const Tensor* dx = band.dx
    cdef Py_ssize_t i, row, end = vertex.input.end[0], row_size = band.width * channel_count
    cdef double* sums = <double*>scratch.sums
    cdef const Box* box
    cdef char* output
    memset(sums, 0, (band.bottom - band.top) * row_size * sizeof(double))
    for i in range(vertex.input.begin[0], end):
        prefetch_tables(params, i, end)
        box = params.sorted_boxes[i]
        if not box.column_count:
            continue
        for row in range(box.rows.output_count):
            if intersects_rows(box, row, band.top, band.bottom):
                scatter_bins(channel_count, band, box, row)
    for row in range(band.top, band.bottom):
        output = dx.data + vertex.output.begin[0] * dx.strides[0] + get_row_offset(dx, params.rank, band.height, row)
        if params.channels_last:
            store_sums(band, sums, 1, row_size, output)
        else:
            for i in range(channel_count):
                store_sums(band, sums + i, channel_count, band.width, output + i * dx.strides[1])
        sums += row_size


cdef void run_planar_grad(const void* context, const Tensor* tensors, const Vertex* vertex, char* arena) noexcept nogil:
    cdef const RoiParams* params = <const RoiParams*>context
    cdef RoiScratch scratch = partition_roi_scratch(params, vertex, arena)
    DISPATCH_COUNT(compute_planar_band, params.channel_count, 1, MAX_PLANAR_CHANNELS, params, tensors, vertex, &scratch)
