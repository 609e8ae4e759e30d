# The reductions in float32, for other dtypes than uint8 and for filters that fixed point cannot represent.


cdef inline vec reduce_floats(
    const ImageTaps* taps, Py_ssize_t output_index, const char* input, Py_ssize_t stride, DTypeCode dtype,
    Py_ssize_t count,
) noexcept nogil:
    cdef const float* weights = <const float*>taps.weights + output_index * taps.tap_count
    cdef vec total = v.splat(0)
    cdef Py_ssize_t k
    input += taps.first_indices[output_index] * stride
    for k in range(taps.tap_count):
        if weights[k]:  # so that a NaN outside the support does not propagate
            total = v.fma(v.splat(weights[k]), load_converted(input + k * stride, dtype, count), total)
    return total


cdef inline void load_float_columns(const ImageResize* job, const Panel* panel, DTypeCode dtype) noexcept nogil:
    cdef Py_ssize_t run, i, j, size = panel.input.run_size
    cdef vec tile[LANES]
    for run in range(panel.input.run_count):
        for i from 0 <= i < size by LANES:
            input = job.input.data + panel.input.run_offset + run * panel.input.run_stride + i * job.input.itemsize
            for j in range(panel.rows.end - panel.rows.begin):
                tile[j] = reduce_floats(
                    job.row_taps, panel.rows.begin + j, input, job.input.row_stride, dtype, min(LANES, size - i))
            load_transposed(
                <char*>tile, VECTOR_BYTES, DTypeCode.FLOAT32, panel.rows.end - panel.rows.begin, LANES,
                <vec*>panel.input_columns + run * size + i)


cdef void resize_floating_point_panel(const ImageResize* job, const Panel* panel) noexcept nogil:
    cdef Py_ssize_t channel, x, input_stride = panel.input.pixel_step * VECTOR_BYTES
    if job.input.dtype == DTypeCode.FLOAT32:
        load_float_columns(job, panel, DTypeCode.FLOAT32)
    else:
        load_float_columns(job, panel, job.input.dtype)
    for channel in range(panel.channels.end - panel.channels.begin):
        input, output = get_input_column(panel, channel), get_output_column(panel, channel)
        for x in range(panel.columns.begin, panel.columns.end):
            v.store(output, reduce_floats(job.column_taps, x, input, input_stride, DTypeCode.FLOAT32, LANES))
            output += panel.output.pixel_step * VECTOR_BYTES
    for x from 0 <= x < panel.output.run_count * panel.output.run_size by LANES:
        store_transposed(
            <vec*>panel.output_columns + x, LANES, panel.results + 4 * x, panel.result_stride, DTypeCode.FLOAT32, LANES)
    store_results(job, panel, DTypeCode.FLOAT32, panel.rows, panel.results, panel.result_stride)
