# Writes a panel's results to the output: rounded to uint8, or normalized.


cdef inline void store_uint8_run(const char* results, char* output, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t i, start
    for i from 0 <= i < size by VECTOR_BYTES:
        start = max(0, min(i, size - VECTOR_BYTES))
        first, second = v.load(results + 2 * start), v.load(results + 2 * start + VECTOR_BYTES)
        v.store_bytes(output + start, v.from_bits(v.narrow_to_uint8(v.to_bits(first), v.to_bits(second))), size)


cdef inline void store_normalized(char* output, vec value, DTypeCode dtype, Py_ssize_t count) noexcept nogil:
    cdef float values[LANES]
    cdef Py_ssize_t i
    if dtype != DTypeCode.FLOAT64:
        store_elements(output, value, dtype, count)
        return
    v.store(values, value)
    for i in range(count):
        (<double*>output)[i] = values[i]


cdef inline void normalize_run(
    bint is_uniform, bint clips, DTypeCode result_dtype, DTypeCode dtype, const ImageResize* job, const Panel* panel,
    Py_ssize_t channel, const char* results, char* output,
) noexcept nogil:
    """With `is_uniform` the run is all of `channel`. Otherwise it cycles through the channels."""
    cdef Py_ssize_t size = panel.output.run_size, channel_count = panel.channels.end - panel.channels.begin
    cdef Py_ssize_t itemsize = get_itemsize(dtype, job.output.itemsize), channel_step = LANES % channel_count
    cdef vec low = v.splat(job.normalization.low), high = v.splat(job.normalization.high)
    cdef vec x, scale = v.splat(panel.scales[channel]), bias = v.splat(panel.biases[channel])
    while True:
        if not is_uniform:
            scale, bias = v.load(&panel.scales[channel]), v.load(&panel.biases[channel])
            channel += channel_step - (channel_count if channel + channel_step >= channel_count else 0)
        x = load_converted(results, result_dtype, LANES)
        x = v.fma(v.min(high, v.max(low, x)) if clips else x, scale, bias)
        if size <= LANES:
            break
        store_normalized(output, x, dtype, LANES)
        results += LANES * (2 if result_dtype == DTypeCode.INT16 else 4)
        output, size = output + LANES * itemsize, size - LANES
    store_normalized(output, x, dtype, size)


cdef void store_results(
    const ImageResize* job, const Panel* panel, DTypeCode result_dtype, Span rows, const char* results,
    Py_ssize_t stride,
) noexcept nogil:
    cdef const PanelLayout* layout = &panel.output
    cdef Py_ssize_t run, row, run_bytes = layout.run_size * (2 if result_dtype == DTypeCode.INT16 else 4)
    cdef bint is_uniform = layout.is_planar or panel.channels.end - panel.channels.begin == 1
    for run in range(layout.run_count):
        channel = run if layout.is_planar else 0
        for row in range(rows.begin, rows.end):
            input = results + (row - rows.begin) * stride + run * run_bytes
            output = job.output.data + row * job.output.row_stride + layout.run_offset + run * layout.run_stride
            if not job.normalization.scales:
                store_uint8_run(input, output, layout.run_size)
            elif result_dtype == DTypeCode.INT16 and job.output.dtype == DTypeCode.FLOAT32:
                if is_uniform and not job.can_overshoot:
                    normalize_run(True, False, DTypeCode.INT16, DTypeCode.FLOAT32, job, panel, channel, input, output)
                else:
                    DISPATCH_BOOL(normalize_run, is_uniform,
                                  True, DTypeCode.INT16, DTypeCode.FLOAT32, job, panel, channel, input, output)
            else:
                normalize_run(is_uniform, True, result_dtype, job.output.dtype, job, panel, channel, input, output)
