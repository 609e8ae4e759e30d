# Finds the first maximum among the samples, or among their weighted corners, of each bin in a row of bins.


cdef inline void find_max_samples(
    bint by_corner, RowCache* cache, const Box* box, Py_ssize_t bin_row, vec* maxima, vec* argmax_taps,
) noexcept nogil:
    """`argmax_taps` receives `row_tap * box.columns.max_tap_count + column_tap`, with taps counted within the bin."""
    cdef const Taps* columns = &box.columns
    cdef Py_ssize_t taps_per_sample = 2 if cache.rank == 2 else 4, stride = columns.max_tap_count
    cdef Py_ssize_t sample, bin, j, k, corner, tap, row_tap
    cdef const char* rows[MAX_LIVE_ROWS]
    cdef const double* row_weights
    cdef Accumulator best
    cdef vec x, weight, total = v.splat(0)
    for bin in range(columns.output_count):
        maxima[bin] = v.splat(0)
    for sample in range(box.rows.counts[bin_row] // taps_per_sample):
        row_tap = sample * taps_per_sample
        tap = bin_row * box.rows.max_tap_count + row_tap
        get_row_pointers(cache.capacity > 0, cache, box.rows.indices + tap, taps_per_sample, box.begin[2], rows)
        row_weights = box.rows.weights + tap
        for bin in range(columns.output_count):
            best.value, best.index = maxima[bin], argmax_taps[bin]
            for j in range(0, columns.counts[bin], 2):
                for k in range(taps_per_sample):
                    for corner in range(2):
                        tap = bin * stride + j + corner
                        x = load_elements(
                            rows[k] + columns.indices[tap] * cache.pixel_stride, cache.dtype, cache.channel_count)
                        weight = v.splat(<compute_t>(row_weights[k] * columns.weights[tap]))
                        x = v.select(v.greater(weight, v.splat(0)), x, weight)  # ignore a NaN of weight 0
                        if by_corner:
                            best = update_max_sample(best, v.mul(weight, x), (row_tap + k) * stride + j + corner,
                                                     not (sample or j or k or corner))
                        else:
                            total = v.fma(weight, x, total) if k or corner else v.mul(weight, x)
                if not by_corner:
                    best = update_max_sample(best, total, row_tap * stride + j, not (sample or j))
            maxima[bin], argmax_taps[bin] = best.value, best.index


cdef inline Accumulator update_max_sample(Accumulator best, vec value, Py_ssize_t tap, bint is_first) noexcept nogil:
    cdef vec index = v.from_bits(v.splat_int(<index_t>tap))
    if is_first:
        return init_accumulator(ReduceOp.ARGMAX, value, value, index)
    return accumulate_tap(ReduceOp.ARGMAX, best, value, value, index)
