# Horizontal reduction of strided windows without padding, which are too far apart for a permute to fill its lanes.


cdef inline void reduce_strided_rows(ReduceOp op, AxisReduction reduction) noexcept nogil:
    """Load 16 bytes of each lane's window at a time. The last load and the last vector overlap the previous ones."""
    cdef Py_ssize_t row, column, k, width = reduction.taps.output_count, tap_count = reduction.taps.counts[0]
    cdef Py_ssize_t stride = reduction.taps.indices[reduction.taps.max_tap_count] - reduction.taps.indices[0]
    cdef vec weight = v.splat(<compute_t>reduction.taps.weights[0])
    cdef vec taps[4]
    cdef int j, step = 16 // sizeof(compute_t)
    for row in range(reduction.outer_size):
        for column from 0 <= column < width by LANES:
            column = min(column, width - LANES)
            input = get_address(&reduction.input, row, reduction.taps.indices[0] + column * stride, 0)
            prefetch_bytes(input + STREAM_PREFETCH_BYTES, stride * VECTOR_BYTES)
            result = splat_identity(op)
            for k from 0 <= k < tap_count by step:
                v.load_strided(input + min(k, tap_count - step) * sizeof(compute_t), stride, taps)
                for j in range(step):
                    if j >= k + step - tap_count:
                        result = accumulate_value(op, result, weight, taps[j])
            v.store(get_address(&reduction.output, row, column, 0), result)


cdef bint reduce_strided(const AxisReduction* reduction) noexcept nogil:
    """For at least LANES outputs of at least 16 bytes of taps each. Return False if a maximum met a NaN."""
    if reduction.op == ReduceOp.SUM:
        reduce_strided_rows(ReduceOp.SUM, reduction[0])
        return True
    if not v.clear_invalid_flag():
        return False
    reduce_strided_rows(ReduceOp.MAX_IGNORE_NAN, reduction[0])
    return not v.test_invalid_flag()
