# Reductions of long windows that have one weight and overlap little.
#
# Their Taps have two entries per output. The first holds the window's first input index and its weight.


cdef enum:
    BOX_VECTORS = 4  # accumulated at once
    MAX_BOX_VECTORS = 8
    BOX_PREFETCH_VECTORS = 48
    SHORT_WINDOW_PREFETCH_BYTES = 4096
    BOX_BATCH_SIZE = 64  # terms per partial sum; the partial sums are added with compensation


cdef inline Accumulator load_tap(
    ReduceOp op, DTypeCode dtype, const AxisReduction* reduction, const char* input, Py_ssize_t index, Py_ssize_t count,
) noexcept nogil:
    """Load `count` elements at `index` along the reduced axis of `input`, with their indices if `op` has any."""
    cdef Accumulator tap
    input += index * reduction.input.axis_stride
    tap.value = tap.index = load_elements(input, dtype, count)
    if is_indexed(op):
        tap.index = load_index(input, reduction.input.index_plane_offset, index * reduction.index_stride, count)
    return tap


cdef inline void reduce_box_strip(
    ReduceOp op, DTypeCode dtype, int vector_count, const AxisReduction* reduction, Py_ssize_t output_index,
    const char* input, char* output, Py_ssize_t count, Py_ssize_t max_start,
) noexcept nogil:
    """Reduce `vector_count` vectors of `count` elements. Those of the second half start at or before `max_start`.

    Computing some elements twice costs less than a second traversal of the window.
    """
    cdef Py_ssize_t k, begin, tap_count = reduction.taps.counts[output_index], dilation = reduction.windows.tap_step
    cdef Py_ssize_t first_index = reduction.taps.indices[2 * output_index], stride = reduction.input.axis_stride
    cdef Py_ssize_t prefetch_distance = max(2, BOX_PREFETCH_VECTORS // vector_count) * dilation * stride
    cdef Py_ssize_t itemsize = get_itemsize(dtype, reduction.input.itemsize)
    cdef Py_ssize_t starts[MAX_BOX_VECTORS]
    cdef vec weight = v.splat(<compute_t>reduction.taps.weights[2 * output_index])
    cdef Accumulator[MAX_BOX_VECTORS] batch, total
    cdef vec[MAX_BOX_VECTORS] compensation, spilled
    cdef Accumulator x
    cdef int j
    for j in range(vector_count):
        starts[j] = j * LANES if 2 * j < vector_count else min(j * LANES, max_start)
        total[j].value = total[j].index = compensation[j] = v.splat(0)
    for begin from 0 <= begin < tap_count by BOX_BATCH_SIZE:
        for j in range(vector_count):
            x = load_tap(op, dtype, reduction, input + starts[j] * itemsize, first_index + begin * dilation, count)
            batch[j] = init_accumulator(op, weight, x.value, x.index)
        for k in range(begin + 1, min(begin + BOX_BATCH_SIZE, tap_count)):
            for j in range(vector_count):
                x = load_tap(op, dtype, reduction, input + starts[j] * itemsize, first_index + k * dilation, count)
                if vector_count > 1 and not j * LANES * itemsize % CACHE_LINE:
                    v.prefetch(input + j * LANES * itemsize + (first_index + k * dilation) * stride + prefetch_distance)
                batch[j] = accumulate_tap(op, batch[j], weight, x.value, x.index)
        for j in range(vector_count):
            total[j] = add_partial_sum(op, total[j], batch[j], &compensation[j]) if begin else batch[j]
    for j in range(vector_count):
        if reduction.output.dtype == get_compute_dtype():
            store_result(op, total[j], output + starts[j] * sizeof(compute_t), get_compute_dtype(),
                         reduction.output.index_plane_offset, count)
        else:
            spilled[j] = total[j].value
    if reduction.output.dtype != get_compute_dtype():
        for j in range(v.optimization_barrier(vector_count)):  # unrolling this loop would slow the build
            k = j * LANES if 2 * j < vector_count else min(j * LANES, max_start)
            store_elements(output + k * reduction.output.itemsize, spilled[j], reduction.output.dtype, count)


cdef inline void find_window_argmax(
    DTypeCode dtype, const AxisReduction* reduction, Py_ssize_t output_index, const char* row, char* output,
) noexcept nogil:
    """Find the maximum of a contiguous window of at least LANES elements, and then its first index."""
    cdef Py_ssize_t itemsize = get_itemsize(dtype, reduction.input.itemsize), size = reduction.taps.counts[output_index]
    cdef Py_ssize_t start = reduction.taps.indices[2 * output_index], max_start = start + size - LANES, j = 0
    cdef vec maximum = reduce_to_vector(ReduceOp.MAX, dtype, itemsize, row + start * itemsize, size, v.splat(1))
    cdef compute_t values[LANES]
    cdef index_t is_smaller[LANES]
    cdef int lane_count = LANES
    while lane_count > 1:
        maximum, lane_count = reduce_lane_pairs(ReduceOp.MAX, maximum, maximum), lane_count // 2
    while True:  # bounded by `max_start`, since another thread may modify the row
        x = load_elements(row + start * itemsize, dtype, LANES)
        smaller_flags = v.select(v.greater_or_nan(maximum, x), v.from_bits(v.splat_int(1)), v.splat(0))
        if start == max_start or v.any(v.equal(v.to_bits(smaller_flags), v.splat_int(0))):
            break
        start = min(start + LANES, max_start)
    v.store(values, x)
    v.store(is_smaller, smaller_flags)
    while is_smaller[j] and j < LANES - 1:
        j += 1
    cdef vec index = v.from_bits(v.splat_int(<index_t>((start + j) * reduction.index_stride)))
    store_result(ReduceOp.ARGMAX, make_accumulator(v.splat(values[j]), index), output, reduction.output.dtype,
                 reduction.output.index_plane_offset, 1)


cdef inline void reduce_box_windows(ReduceOp op, DTypeCode dtype, const AxisReduction* reduction) noexcept nogil:
    """Reduce each window vertically, with vectors along the inner axis."""
    cdef bint is_contiguous = (
        reduction.inner_size == reduction.windows.tap_step == 1
        and reduction.input.axis_stride == reduction.input.itemsize and not reduction.input.index_plane_offset)
    cdef Py_ssize_t outer_index, i, inner_index, remaining
    for outer_index in range(reduction.outer_size):
        for i in range(reduction.taps.output_count):
            inner_index = 0
            while inner_index < reduction.inner_size:
                input = get_address(&reduction.input, outer_index, 0, inner_index)
                output = get_address(&reduction.output, outer_index, i, inner_index)
                if op == ReduceOp.ARGMAX and is_contiguous and reduction.taps.counts[i] >= 4 * LANES:
                    find_window_argmax(dtype, reduction, i, input, output)
                    break
                remaining = reduction.inner_size - inner_index
                if remaining > BOX_VECTORS * LANES and op != ReduceOp.ARGMAX:
                    reduce_box_strip(op, dtype, MAX_BOX_VECTORS, reduction, i, input, output, LANES, remaining - LANES)
                    inner_index += MAX_BOX_VECTORS * LANES
                elif remaining > 2 * LANES:
                    reduce_box_strip(op, dtype, BOX_VECTORS, reduction, i, input, output, LANES, remaining - LANES)
                    inner_index += BOX_VECTORS * LANES
                elif remaining > LANES:
                    reduce_box_strip(op, dtype, 2, reduction, i, input, output, LANES, remaining - LANES)
                    inner_index += 2 * LANES
                else:
                    reduce_box_strip(op, dtype, 1, reduction, i, input, output, remaining, 0)
                    inner_index += LANES


cdef inline vec reduce_to_vector(
    ReduceOp op, DTypeCode dtype, Py_ssize_t itemsize, const char* window, Py_ssize_t size, vec weight,
) noexcept nogil:
    """Reduce a contiguous `window` of `size` elements to one vector, whose lanes remain to be reduced."""
    cdef Py_ssize_t i = 0, end, strip_size = BOX_VECTORS * LANES
    cdef vec x, compensation = v.splat(0)
    cdef Accumulator total = make_accumulator(v.splat(0), v.splat(0))
    cdef Accumulator batch[BOX_VECTORS]
    cdef int j
    if op != ReduceOp.SUM and size:
        total.value = v.permute(load_elements(window, dtype, 1), v.splat_int(0))
    while size - i >= 2 * strip_size:
        end = i + min(BOX_BATCH_SIZE, (size - i) // strip_size) * strip_size
        for j in range(BOX_VECTORS):
            x = load_elements(window + (i + j * LANES) * itemsize, dtype, LANES)
            batch[j] = init_accumulator(op, weight, x, x)
        for i from i + strip_size <= i < end by strip_size:
            for j in range(BOX_VECTORS):
                x = load_elements(window + (i + j * LANES) * itemsize, dtype, LANES)
                batch[j] = accumulate_tap(op, batch[j], weight, x, x)
        batch[0], batch[1] = merge_accumulators(op, batch[0], batch[1]), merge_accumulators(op, batch[2], batch[3])
        total, i = add_partial_sum(op, total, merge_accumulators(op, batch[0], batch[1]), &compensation), end
    while size - i >= LANES:
        x = load_elements(window + i * itemsize, dtype, LANES)
        total, i = accumulate_tap(op, total, weight, x, x), i + LANES
    return accumulate_tail(op, total.value, weight, load_elements(window + i * itemsize, dtype, size - i), size - i)


cdef inline vec accumulate_tail(ReduceOp op, vec total, vec weight, vec x, Py_ssize_t count) noexcept nogil:
    """Accumulate the first `count` lanes of `x`, whose other lanes are 0."""
    x = x if op == ReduceOp.SUM else v.select(v.mask_first_lanes(count), x, total)
    return accumulate_value(op, total, weight, x)


cdef inline vec reduce_short_to_vector(
    ReduceOp op, int vector_count, const char* window, Py_ssize_t tail_count, vec weight,
) noexcept nogil:
    """`reduce_to_vector` with less setup, for `vector_count` full vectors and `tail_count` more elements."""
    cdef vec x = v.load(window), total = init_accumulator(op, weight, x, x).value
    cdef int i
    v.prefetch(window + SHORT_WINDOW_PREFETCH_BYTES)
    for i in range(1, vector_count):
        x = v.load(window + i * VECTOR_BYTES)
        v.prefetch(window + i * VECTOR_BYTES + SHORT_WINDOW_PREFETCH_BYTES)
        total = accumulate_value(op, total, weight, x)
    x = v.load_partial(window + vector_count * VECTOR_BYTES, tail_count)
    v.prefetch(window + vector_count * VECTOR_BYTES + SHORT_WINDOW_PREFETCH_BYTES)
    return accumulate_tail(op, total, weight, x, tail_count)


cdef inline vec reduce_lane_pairs(ReduceOp op, vec a, vec b) noexcept nogil:
    cdef vec even = v.deinterleave_even(a, b), odd = v.deinterleave_odd(a, b)
    return merge_accumulators(op, make_accumulator(even, even), make_accumulator(odd, odd)).value


cdef inline vec reduce_lanes(ReduceOp op, int count, const vec* vectors) noexcept nogil:
    """Merge `count` vectors pairwise into one. If `count` is LANES, lane i is the reduction of `vectors[i]`."""
    cdef vec tree[2 * LANES]
    cdef int i
    for i in range(count):
        tree[i] = vectors[i]
    for i in range(count - 1):
        tree[count + i] = reduce_lane_pairs(op, tree[2 * i], tree[2 * i + 1])
    return tree[2 * count - 2]


cdef inline vec reduce_short_windows(
    ReduceOp op, int vector_count, const AxisReduction* reduction, const char* window,
) noexcept nogil:
    """Reduce one window in each of LANES rows. Merging between the rows keeps the memory system busy."""
    cdef Py_ssize_t tail_count = v.optimization_barrier(reduction.taps.counts[0] - vector_count * LANES)
    cdef vec weight = v.splat(<compute_t>reduction.taps.weights[0])
    cdef vec[LANES] group, merged
    cdef int i, j, group_size = min(<int>BOX_VECTORS, <int>LANES)
    # Not unrolled, because the hardware prefetcher tracks the stride of each load instruction.
    for i in range(v.optimization_barrier(LANES // group_size)):
        for j in range(group_size):
            group[j] = reduce_short_to_vector(op, vector_count, window, tail_count, weight)
            window += reduction.input.outer_stride
        merged[i] = reduce_lanes(op, group_size, group)
    return reduce_lanes(op, LANES // group_size, merged)


cdef inline vec dispatch_short_windows(ReduceOp op, const AxisReduction* reduction, const char* window) noexcept nogil:
    cdef int vector_count = (reduction.taps.counts[0] - 1) // LANES
    if vector_count == 2:
        return reduce_short_windows(op, 2, reduction, window)
    if vector_count == 3:
        return reduce_short_windows(op, 3, reduction, window)
    if vector_count == 4:
        return reduce_short_windows(op, 4, reduction, window)
    return reduce_short_windows(op, vector_count, reduction, window)


cdef inline void reduce_contiguous_windows(ReduceOp op, DTypeCode dtype, const AxisReduction* reduction) noexcept nogil:
    """Compute LANES outputs at a time, so that they share one `reduce_lanes`."""
    cdef const Taps* taps = &reduction.taps
    cdef const AxisView* output = &reduction.output
    cdef bint is_global = taps.output_count == 1 and output.outer_stride == output.itemsize  # one lane per row
    cdef Py_ssize_t row_index, begin, i, output_index, count, itemsize = get_itemsize(dtype, reduction.input.itemsize)
    cdef Py_ssize_t output_count = reduction.outer_size if is_global else taps.output_count
    cdef Py_ssize_t output_stride = output.outer_stride if is_global else output.axis_stride
    cdef Py_ssize_t group_size = LANES if output_stride == output.itemsize else 1
    cdef vec vectors[LANES]
    for i in range(LANES):
        vectors[i] = v.splat(0)
    for row_index in range(1 if is_global else reduction.outer_size):
        for begin from 0 <= begin < output_count by group_size:
            count = min(group_size, output_count - begin)
            if (
                is_global and count == LANES and LANES < taps.counts[0] < 2 * BOX_VECTORS * LANES
                and dtype == get_compute_dtype()
            ):
                result = dispatch_short_windows(op, reduction, get_address(&reduction.input, begin, 0, taps.indices[0]))
            else:
                for i in range(count):
                    output_index = 0 if is_global else begin + i
                    row = get_address(&reduction.input, begin + i if is_global else row_index, 0, 0)
                    vectors[i] = reduce_to_vector(
                        op, dtype, itemsize, row + taps.indices[2 * output_index] * itemsize, taps.counts[output_index],
                        v.splat(<compute_t>taps.weights[2 * output_index]))
                result = reduce_lanes(op, LANES, vectors)
            store_elements(get_address(output, row_index, 0, 0) + begin * output_stride, result, output.dtype, count)


cdef inline void reduce_interleaved(ReduceOp op, DTypeCode dtype, const AxisReduction* reduction) noexcept nogil:
    """Reduce pixels of few channels: groups of `group_size` pixels, then the tail, then the partial result."""
    cdef compute_t partials[2 * BOX_VECTORS * LANES]
    cdef Py_ssize_t outer_index, i, j, count, group_count, channel_count = reduction.inner_size
    cdef Py_ssize_t group_size = BOX_VECTORS * LANES // channel_count
    cdef compute_t* tail_partial = &partials[group_size * channel_count]
    cdef int tap_count, first_index = 0
    cdef double weight = 0
    cdef const Taps* taps = &reduction.taps
    cdef AxisReduction groups = reduction[0], tail, final = reduction[0]
    groups.taps = final.taps = Taps(1, 2, &tap_count, &first_index, &weight)
    groups.output = AxisView(NULL, get_compute_dtype(), sizeof(compute_t), 0, channel_count * sizeof(compute_t), 0)
    tail, final.input = groups, groups.output
    groups.input.axis_stride *= group_size
    for outer_index in range(reduction.outer_size):
        for i in range(taps.output_count):
            input = get_address(&reduction.input, outer_index, taps.indices[2 * i], 0)
            # The tail has at least one pixel, so the vectors of the last group end within the window.
            tap_count = group_count = max(0, taps.counts[i] - 1) // group_size
            weight = taps.weights[2 * i]
            reduce_box_strip(op, dtype, BOX_VECTORS, &groups, 0, input, <char*>partials, LANES, BOX_VECTORS * LANES)
            input += group_count * groups.input.axis_stride
            for j from 0 <= j < channel_count by LANES:
                count = min(LANES, channel_count - j)
                tap_count, weight = taps.counts[i] - group_count * group_size, taps.weights[2 * i]
                reduce_box_strip(
                    op, dtype, 1, &tail, 0, input + j * tail.input.itemsize, <char*>(tail_partial + j), count, 0)
                tap_count, weight = 1 + group_size if group_count else 1, 1
                reduce_box_strip(
                    op, get_compute_dtype(), 1, &final, 0, <char*>(&partials[j] if group_count else tail_partial + j),
                    get_address(&reduction.output, outer_index, i, j), count, 0)


cdef inline void dispatch_box_by_layout(
    bint is_contiguous, ReduceOp op, DTypeCode dtype, const AxisReduction* reduction,
) noexcept nogil:
    if is_contiguous and reduction.inner_size > 1:
        reduce_interleaved(op, dtype, reduction)
    elif is_contiguous:
        reduce_contiguous_windows(op, dtype, reduction)
    else:
        reduce_box_windows(op, dtype, reduction)


cdef inline void dispatch_box_by_dtype(bint is_contiguous, const AxisReduction* reduction) noexcept nogil:
    cdef DTypeCode dtype = reduction.input.dtype
    if dtype == get_compute_dtype() and is_sum(reduction.op):
        dispatch_box_by_layout(is_contiguous, ReduceOp.SUM, get_compute_dtype(), reduction)
    elif dtype == get_compute_dtype():
        dispatch_box_by_layout(is_contiguous, ReduceOp.MAX, get_compute_dtype(), reduction)
    elif is_float32_avx_build() and dtype == DTypeCode.FLOAT16 and is_sum(reduction.op):
        dispatch_box_by_layout(is_contiguous, ReduceOp.SUM, DTypeCode.FLOAT16, reduction)
    elif is_float32_avx_build() and dtype == DTypeCode.FLOAT16:
        dispatch_box_by_layout(is_contiguous, ReduceOp.MAX, DTypeCode.FLOAT16, reduction)
    elif is_float32_avx_build() and dtype == DTypeCode.UINT8 and reduction.op == ReduceOp.MAX:
        dispatch_box_by_layout(is_contiguous, ReduceOp.MAX_IGNORE_NAN, DTypeCode.UINT8, reduction)
    elif is_sum(reduction.op):
        dispatch_box_by_layout(is_contiguous, ReduceOp.SUM, dtype, reduction)
    else:
        dispatch_box_by_layout(is_contiguous, ReduceOp.MAX, dtype, reduction)


cdef void reduce_box(const AxisReduction* reduction) noexcept nogil:
    if reduction.op != ReduceOp.ARGMAX:
        dispatch_box_by_dtype(False, reduction)
    elif reduction.input.dtype == get_compute_dtype():
        reduce_box_windows(ReduceOp.ARGMAX, get_compute_dtype(), reduction)
    else:
        reduce_box_windows(ReduceOp.ARGMAX, reduction.input.dtype, reduction)


cdef void reduce_contiguous(const AxisReduction* reduction) noexcept nogil:
    dispatch_box_by_dtype(True, reduction)
