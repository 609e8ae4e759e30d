# Vertical reduction: each tap reads a row of `inner_size` contiguous elements, and vectors run along the rows.


cdef enum:
    MAX_UNROLLED_TAPS = 7  # their weights stay in registers
    LONG_FILTER_VECTORS = 8  # with more taps: vectors that share the load of one weight
    MAX_OUTPUT_RANGES = 16
    MAX_CACHED_ROW_VECTORS = 14
    L1_TILE_BYTES = 16 << 10

# Consecutive outputs with the same tap count, or sums that all have more than MAX_UNROLLED_TAPS taps.
cdef struct OutputRange:
    Py_ssize_t begin, end
    bint is_merged  # the weights are equal too, and input and output are contiguous: the range is one long row

cdef struct UnrolledTaps:
    Py_ssize_t[MAX_UNROLLED_TAPS] offsets, index_offsets
    vec weights[MAX_UNROLLED_TAPS]
    Py_ssize_t index_plane_offset, prefetch_distance
    bint prefetches_all_rows  # each output reads more than two rows that the previous one did not

cdef struct float16_t:
    uint16_t bits

cdef fused input_t:
    compute_t
    uint8_t
    uint16_t
    float16_t


cdef inline Accumulator reduce_taps(
    ReduceOp op, int tap_count, DTypeCode dtype, const UnrolledTaps* taps, const char* input, Py_ssize_t count,
    bint prefetches,
) noexcept nogil:
    """The inner loop: reduce one vector of `count` elements over the rows of `taps`."""
    cdef Accumulator result
    cdef vec x, weight, index = v.splat(0)
    cdef int k
    if prefetches and (dtype == get_compute_dtype() or dtype == encode_square(get_compute_dtype())):
        if tap_count > 4 and taps.prefetches_all_rows:
            for k in range(tap_count - 2):
                v.prefetch(input + taps.offsets[k] + taps.prefetch_distance)
        for k in range(max(0, tap_count - 2), tap_count):
            v.prefetch(input + taps.offsets[k] + taps.prefetch_distance)
    for k in range(tap_count):
        x, weight = load_elements(input + taps.offsets[k], dtype, count), taps.weights[k]
        if is_indexed(op):
            index = load_index(input + taps.offsets[k], taps.index_plane_offset, taps.index_offsets[k], count)
        result = accumulate_tap(op, result, weight, x, index) if k else init_accumulator(op, weight, x, index)
    return result


cdef void store_elements_noinline(char* output, vec value, DTypeCode dtype, Py_ssize_t count) noexcept nogil:
    """Inlining the store of every dtype into each specialization would slow the build."""
    store_elements(output, value, dtype, count)


cdef inline void reduce_output_row(
    ReduceOp op, int tap_count, DTypeCode dtype, const UnrolledTaps* taps, const AxisReduction* reduction,
    const char* input, char* output, Py_ssize_t count,
) noexcept nogil:
    cdef Py_ssize_t i, vector_count, head_count, itemsize = get_itemsize(dtype, reduction.input.itemsize)
    cdef DTypeCode output_dtype = get_compute_dtype() if is_indexed(op) else reduction.output.dtype
    cdef Accumulator result
    if not is_indexed(op) and output_dtype == get_compute_dtype():
        # Align `output` first: a store that straddles two cache lines costs twice as much.
        head_count = (-<Py_ssize_t>output & (VECTOR_BYTES - 1)) // sizeof(compute_t)
        if head_count and count >= max(4, tap_count + 1) * LANES:
            v.store_partial(output, reduce_taps(op, tap_count, dtype, taps, input, head_count, True).value, head_count)
            input, output = input + head_count * itemsize, output + head_count * sizeof(compute_t)
            count -= head_count
        vector_count = count // LANES
        for i in range(vector_count):
            result = reduce_taps(op, tap_count, dtype, taps, input + i * LANES * itemsize, LANES, True)
            v.store(output + i * VECTOR_BYTES, result.value)
        input, output = input + vector_count * LANES * itemsize, output + vector_count * VECTOR_BYTES
        count = v.optimization_barrier(count - vector_count * LANES)
        if count:
            v.store_partial(output, reduce_taps(op, tap_count, dtype, taps, input, count, True).value, count)
        return
    while count >= LANES:
        result = reduce_taps(op, tap_count, dtype, taps, input, LANES, True)
        store_result(op, result, output, output_dtype, reduction.output.index_plane_offset, LANES)
        input, output, count = input + LANES * itemsize, output + LANES * reduction.output.itemsize, count - LANES
    if count:
        result = reduce_taps(op, tap_count, dtype, taps, input, count, True)
        if is_indexed(op) or VECTOR_BYTES == 64:
            store_result(op, result, output, output_dtype, reduction.output.index_plane_offset, count)
        else:
            store_elements_noinline(output, result.value, output_dtype, count)


cdef inline void load_unrolled_taps(
    ReduceOp op, int tap_count, const AxisReduction* reduction, Py_ssize_t output_index, UnrolledTaps* taps,
) noexcept nogil:
    cdef Py_ssize_t k, first_tap = output_index * reduction.taps.max_tap_count
    for k in range(tap_count):
        taps.offsets[k] = reduction.taps.indices[first_tap + k] * reduction.input.axis_stride
        taps.index_offsets[k] = reduction.taps.indices[first_tap + k] * reduction.index_stride
        taps.weights[k] = v.splat(<compute_t>reduction.taps.weights[first_tap + k] if op == ReduceOp.SUM else 1)
    taps.index_plane_offset = reduction.input.index_plane_offset


cdef inline void reduce_cached_rows(
    ReduceOp op, int tap_count, const AxisReduction* reduction, OutputRange outputs,
) noexcept nogil:
    """Reduce rows in scratch that are short, such as transposed ones, or upsampled. Loads stay aligned, not stores."""
    cdef Py_ssize_t _, output_index, offset, last_offset = (reduction.inner_size - LANES) * sizeof(compute_t)
    cdef Py_ssize_t index_offset = reduction.output.index_plane_offset
    cdef Accumulator result
    cdef UnrolledTaps taps
    for output_index in range(outputs.begin, outputs.end):
        load_unrolled_taps(op, tap_count, reduction, output_index, &taps)
        input, output = reduction.input.data, get_address(&reduction.output, 0, output_index, 0)
        for _ in range(reduction.outer_size):
            for offset from 0 <= offset < last_offset by VECTOR_BYTES:
                result = reduce_taps(op, tap_count, get_compute_dtype(), &taps, input + offset, LANES, False)
                store_result(op, result, output + offset, get_compute_dtype(), index_offset, LANES)
                v.prefetch(output + offset + STREAM_PREFETCH_BYTES)
            result = reduce_taps(op, tap_count, get_compute_dtype(), &taps, input + last_offset, LANES, False)
            store_result(op, result, output + last_offset, get_compute_dtype(), index_offset, LANES)
            input, output = input + reduction.input.outer_stride, output + reduction.output.outer_stride


cdef inline void reduce_unrolled(
    int tap_count, ReduceOp op, DTypeCode dtype, AxisReduction reduction, OutputRange outputs,
) noexcept nogil:
    """`reduction` is passed by value so that stores to the output cannot alias it."""
    cdef Py_ssize_t outer_index, output_index, inner_size = reduction.inner_size
    cdef Py_ssize_t row_size = inner_size * (outputs.end - outputs.begin) if outputs.is_merged else inner_size
    cdef UnrolledTaps taps
    if (
        dtype == get_compute_dtype() and reduction.is_input_cached and reduction.output.dtype == get_compute_dtype()
        and inner_size >= LANES and not outputs.is_merged
        and (inner_size <= MAX_CACHED_ROW_VECTORS * LANES or reduction.taps.output_count > reduction.input_size)
    ):
        reduce_cached_rows(op, tap_count, &reduction, outputs)
        return
    taps.prefetch_distance = get_prefetch_distance(&reduction)
    taps.prefetches_all_rows = reduction.input_size > 2 * reduction.taps.output_count + reduction.taps.max_tap_count
    for output_index in range(outputs.begin, outputs.begin + 1 if outputs.is_merged else outputs.end):
        load_unrolled_taps(op, tap_count, &reduction, output_index, &taps)
        for outer_index in range(reduction.outer_size):
            reduce_output_row(op, tap_count, dtype, &taps, &reduction, get_address(&reduction.input, outer_index, 0, 0),
                              get_address(&reduction.output, outer_index, output_index, 0), row_size)


cdef inline void reduce_filter_strip(
    ReduceOp op, DTypeCode dtype, int vector_count, const AxisReduction* reduction, Py_ssize_t outer_index,
    Py_ssize_t output_index, Py_ssize_t inner_index, Py_ssize_t count,
) noexcept nogil:
    """Compute `vector_count` vectors of `count` elements each at `output[outer_index, output_index, inner_index]`."""
    cdef const char* input = get_address(&reduction.input, outer_index, 0, inner_index)
    cdef char* output = get_address(&reduction.output, outer_index, output_index, inner_index)
    cdef Taps taps = slice_taps(&reduction.taps, output_index, 1)
    cdef Py_ssize_t k, begin = 0, tap_count = taps.counts[0], plane_offset = reduction.input.index_plane_offset
    cdef Py_ssize_t stride = LANES * get_itemsize(dtype, reduction.input.itemsize)
    cdef Accumulator[LONG_FILTER_VECTORS] batch, total
    cdef vec[LONG_FILTER_VECTORS] compensation, spilled
    cdef vec weight, index = v.splat(0)
    cdef int j
    while begin < tap_count:
        row = input + taps.indices[begin] * reduction.input.axis_stride
        weight = v.splat(<compute_t>taps.weights[begin])
        for j in range(vector_count):
            if is_indexed(op):
                index = load_index(row + j * stride, plane_offset, taps.indices[begin] * reduction.index_stride, count)
            batch[j] = init_accumulator(op, weight, load_elements(row + j * stride, dtype, count), index)
        for k in range(begin + 1, min(begin + TAP_BATCH_SIZE, tap_count)):
            row, weight = input + taps.indices[k] * reduction.input.axis_stride, v.splat(<compute_t>taps.weights[k])
            for j in range(vector_count):
                if is_indexed(op):
                    index = load_index(row + j * stride, plane_offset, taps.indices[k] * reduction.index_stride, count)
                if vector_count == LONG_FILTER_VECTORS and not j * stride % CACHE_LINE:
                    v.prefetch(row + (j + LONG_FILTER_VECTORS) * stride)
                batch[j] = accumulate_tap(op, batch[j], weight, load_elements(row + j * stride, dtype, count), index)
        for j in range(vector_count):
            if begin == TAP_BATCH_SIZE:
                compensation[j] = v.splat(0)
            total[j] = add_partial_sum(op, total[j], batch[j], &compensation[j]) if begin else batch[j]
        begin += TAP_BATCH_SIZE
    if is_indexed(op) or reduction.output.dtype == get_compute_dtype():
        for j in range(vector_count):
            store_result(op, total[j], output + j * VECTOR_BYTES, get_compute_dtype(),
                         reduction.output.index_plane_offset, count)
        return
    for j in range(vector_count):
        spilled[j] = total[j].value
    count = v.optimization_barrier((vector_count - 1) * LANES + count)
    store_contiguous(<char*>spilled, output, reduction.output.dtype, reduction.output.itemsize, count, False)


cdef inline void reduce_long_filter(
    ReduceOp op, DTypeCode dtype, AxisReduction reduction, Py_ssize_t begin, Py_ssize_t end,
) noexcept nogil:
    """Compute the outputs in [begin, end). `reduction` is passed by value so that stores cannot alias it."""
    cdef Py_ssize_t outer_index, output_index, i, row_size = reduction.inner_size
    for outer_index in range(reduction.outer_size):
        for output_index in range(begin, end):
            i = 0
            while i + LONG_FILTER_VECTORS * LANES <= row_size:
                reduce_filter_strip(op, dtype, LONG_FILTER_VECTORS, &reduction, outer_index, output_index, i, LANES)
                i += LONG_FILTER_VECTORS * LANES
            while row_size - i > LANES and row_size >= 2 * LANES:  # two dependency chains hide more latency than one
                i = min(i, row_size - 2 * LANES)
                reduce_filter_strip(op, dtype, 2, &reduction, outer_index, output_index, i, LANES)
                i += 2 * LANES
            while i < row_size:
                reduce_filter_strip(op, dtype, 1, &reduction, outer_index, output_index, i, min(LANES, row_size - i))
                i += LANES


cdef inline void dispatch_up_to_3_taps(
    ReduceOp op, DTypeCode dtype, const AxisReduction* reduction, OutputRange outputs,
) noexcept nogil:
    """For a run-time `dtype`, each tap inlines the load of every dtype: unrolling more would slow the build."""
    cdef int tap_count = reduction.taps.counts[outputs.begin]
    if tap_count <= 3:
        DISPATCH_COUNT(reduce_unrolled, tap_count, 1, 3, op, dtype, reduction[0], outputs)
    else:
        reduce_long_filter(op, dtype, reduction[0], outputs.begin, outputs.end)


cdef inline void dispatch_up_to_7_taps(
    ReduceOp op, DTypeCode dtype, const AxisReduction* reduction, OutputRange outputs,
) noexcept nogil:
    cdef int tap_count = reduction.taps.counts[outputs.begin]
    if 4 <= tap_count <= MAX_UNROLLED_TAPS:
        DISPATCH_COUNT(reduce_unrolled, tap_count, 4, MAX_UNROLLED_TAPS, op, dtype, reduction[0], outputs)
    else:
        dispatch_up_to_3_taps(op, dtype, reduction, outputs)


# Each specialization below is a separate function, since compile time grows faster than a function's size.
cdef void reduce_typed(input_t* tag, ReduceOp op, const AxisReduction* reduction, OutputRange outputs) noexcept nogil:
    """`tag` is NULL: only its type matters, which selects the input dtype."""
    cdef DTypeCode dtype = (
        DTypeCode.UINT8 if input_t is uint8_t else DTypeCode.UINT16 if input_t is uint16_t
        else DTypeCode.FLOAT16 if input_t is float16_t else get_compute_dtype())
    if is_sum(op):
        dispatch_up_to_7_taps(ReduceOp.SUM, dtype, reduction, outputs)
    elif v.HAS_INVALID_FLAG:
        dispatch_up_to_7_taps(ReduceOp.MAX_IGNORE_NAN, dtype, reduction, outputs)


cdef void sum_squares(const AxisReduction* reduction, OutputRange outputs) noexcept nogil:
    dispatch_up_to_7_taps(ReduceOp.SUM, encode_square(get_compute_dtype()), reduction, outputs)


cdef void sum_float16_squares(const AxisReduction* reduction, OutputRange outputs) noexcept nogil:
    dispatch_up_to_7_taps(ReduceOp.SUM, encode_square(DTypeCode.FLOAT16), reduction, outputs)


cdef void reduce_sum_generic(const AxisReduction* reduction, OutputRange outputs) noexcept nogil:
    dispatch_up_to_3_taps(ReduceOp.SUM, reduction.input.dtype, reduction, outputs)


cdef void reduce_max_generic(const AxisReduction* reduction, OutputRange outputs) noexcept nogil:
    dispatch_up_to_3_taps(ReduceOp.MAX, reduction.input.dtype, reduction, outputs)


cdef void reduce_argmax_generic(const AxisReduction* reduction, OutputRange outputs) noexcept nogil:
    dispatch_up_to_3_taps(ReduceOp.ARGMAX, reduction.input.dtype, reduction, outputs)


cdef void reduce_argmax_ignore_nan(const AxisReduction* reduction, OutputRange outputs) noexcept nogil:
    dispatch_up_to_7_taps(ReduceOp.ARGMAX_IGNORE_NAN, get_compute_dtype(), reduction, outputs)


cdef void sum_long_filter(const AxisReduction* reduction, Py_ssize_t begin, Py_ssize_t end) noexcept nogil:
    """The common case of `reduce_typed`, compiled separately so that the other cases do not take its registers."""
    reduce_long_filter(ReduceOp.SUM, get_compute_dtype(), reduction[0], begin, end)


cdef void dispatch_vertical_by_dtype(ReduceOp op, const AxisReduction* reduction, OutputRange outputs) noexcept nogil:
    """`op` is SUM or MAX_IGNORE_NAN."""
    cdef DTypeCode dtype = reduction.input.dtype
    if dtype == get_compute_dtype():
        reduce_typed(<compute_t*>NULL, op, reduction, outputs)
    elif sizeof(compute_t) == 4 and dtype == DTypeCode.UINT8:
        reduce_typed(<uint8_t*>NULL, op, reduction, outputs)
    elif is_float32_avx_build() and dtype == DTypeCode.UINT16:
        reduce_typed(<uint16_t*>NULL, op, reduction, outputs)
    elif is_float32_avx_build() and dtype == DTypeCode.FLOAT16:
        reduce_typed(<float16_t*>NULL, op, reduction, outputs)
    elif not is_sum(op):
        reduce_max_generic(reduction, outputs)
    elif dtype == encode_square(get_compute_dtype()):
        sum_squares(reduction, outputs)
    elif is_float32_avx_build() and dtype == encode_square(DTypeCode.FLOAT16):
        sum_float16_squares(reduction, outputs)
    else:
        reduce_sum_generic(reduction, outputs)


cdef void dispatch_long_sums(const AxisReduction* reduction, OutputRange outputs) noexcept nogil:
    cdef Py_ssize_t done_count, output_index = outputs.begin
    if reduction.input.dtype == get_compute_dtype() and reduction.inner_size < LANES:
        sum_long_filter(reduction, outputs.begin, outputs.end)
        return
    while output_index < outputs.end:
        done_count = sum_overlapping(reduction, output_index, outputs.end)
        if not done_count and reduction.input.dtype == get_compute_dtype():
            sum_long_filter(reduction, output_index, output_index + 1)
        elif not done_count:
            dispatch_vertical_by_dtype(ReduceOp.SUM, reduction, OutputRange(output_index, output_index + 1, False))
        output_index += max(done_count, 1)


cdef inline OutputRange find_range(ReduceOp op, const Taps* taps, Py_ssize_t begin, bint can_merge) noexcept nogil:
    cdef Py_ssize_t end = begin + 1
    cdef bint is_merged = can_merge and has_shifted_taps(taps, end, 1)
    if op == ReduceOp.SUM and taps.counts[begin] > MAX_UNROLLED_TAPS:
        while end < taps.output_count and taps.counts[end] > MAX_UNROLLED_TAPS:
            end += 1
        return OutputRange(begin, end, False)
    while end < taps.output_count and taps.counts[end] == taps.counts[begin]:
        if is_merged and not has_shifted_taps(taps, end, 1):
            break
        if can_merge and not is_merged and has_shifted_taps(taps, end + 1, 1):  # a merged range begins at `end`
            break
        end += 1
    return OutputRange(begin, end, is_merged)


cdef inline void reduce_output_range(ReduceOp op, const AxisReduction* reduction, OutputRange outputs) noexcept nogil:
    cdef Py_ssize_t outer_index, output_index, row_bytes = reduction.inner_size * reduction.output.itemsize
    if not reduction.taps.counts[outputs.begin]:
        for outer_index in range(reduction.outer_size):
            for output_index in range(outputs.begin, outputs.end):
                memset(get_address(&reduction.output, outer_index, output_index, 0), 0, row_bytes)
    elif is_sum(op) and reduction.taps.counts[outputs.begin] > MAX_UNROLLED_TAPS:
        dispatch_long_sums(reduction, outputs)
    elif is_sum(op) or op == ReduceOp.MAX_IGNORE_NAN and v.HAS_INVALID_FLAG:
        dispatch_vertical_by_dtype(op, reduction, outputs)
    elif op == ReduceOp.MAX:
        reduce_max_generic(reduction, outputs)
    elif v.HAS_INVALID_FLAG and op == ReduceOp.ARGMAX_IGNORE_NAN and reduction.input.dtype == get_compute_dtype():
        reduce_argmax_ignore_nan(reduction, outputs)
    else:
        reduce_argmax_generic(reduction, outputs)


cdef void reduce_all_ranges(ReduceOp op, const AxisReduction* reduction) noexcept nogil:
    """Run all the output ranges on one tile of the outer axis at a time, so that later ranges find it in L1."""
    cdef const Taps* taps = &reduction.taps
    cdef AxisView input = reduction.input, output = reduction.output
    cdef Py_ssize_t outer_index, begin = 0
    cdef Py_ssize_t tile_size = max(1, L1_TILE_BYTES // max(input.outer_stride, output.outer_stride, 1))
    cdef AxisReduction tile = reduction[0]
    cdef OutputRange ranges[MAX_OUTPUT_RANGES]
    cdef int i, range_count
    cdef bint can_merge = (
        not is_indexed(op) and reduction.inner_size < 8 * LANES and taps.max_tap_count <= MAX_UNROLLED_TAPS
        and input.axis_stride == reduction.inner_size * input.itemsize
        and output.axis_stride == reduction.inner_size * output.itemsize
        and -taps.max_tap_count <= taps.output_count - reduction.input_size <= taps.max_tap_count)
    while begin < taps.output_count:
        range_count = 0
        while begin < taps.output_count and range_count < MAX_OUTPUT_RANGES:
            ranges[range_count] = find_range(op, taps, begin, can_merge)
            begin, range_count = ranges[range_count].end, range_count + 1
        for outer_index from 0 <= outer_index < reduction.outer_size by tile_size:
            tile.outer_size = min(tile_size, reduction.outer_size - outer_index)
            tile.input.data = get_address(&input, outer_index, 0, 0)
            tile.output.data = get_address(&output, outer_index, 0, 0)
            for i in range(range_count):
                reduce_output_range(op, &tile, ranges[i])


cdef void reduce_vertical(const AxisReduction* reduction) noexcept nogil:
    """Run `reduction`. An output without taps is zero."""
    cdef ReduceOp op = reduction.op
    if op != ReduceOp.SUM and v.clear_invalid_flag():
        reduce_all_ranges(ReduceOp.MAX_IGNORE_NAN if op == ReduceOp.MAX else ReduceOp.ARGMAX_IGNORE_NAN, reduction)
        if not v.test_invalid_flag():
            return
    reduce_all_ranges(op, reduction)
