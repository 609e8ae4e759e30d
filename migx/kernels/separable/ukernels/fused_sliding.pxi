# Fuses `reduce_vertical` and then `reduce_horizontal`, for sliding windows on planes of the compute dtype.
#
# A group of rows is reduced vertically into an L1 buffer whose rows are padded with the identity. Each horizontal tap
# is then one unaligned load, at any window size and at the borders too. Without AVX-512, a permute costs far more.


cdef enum:
    SLIDING_BUFFER_BYTES = 20 << 10  # at least SLIDING_ROW_UNROLL float64 rows of a tile
    MAX_SLIDING_ROWS = 64  # of a group
    MAX_TILE_WIDTH = 512  # inputs of a row that are processed at once
    MAX_STRIP_VECTORS = 7
    SLIDING_ROW_UNROLL = 4

cdef struct SlidingRow:
    const char* input  # of its first tap
    char* output
    int tap_count
    compute_t weight

# Output rows, possibly of several planes, within one tile of columns.
cdef struct SlidingGroup:
    SlidingRow rows[MAX_SLIDING_ROWS]
    Py_ssize_t row_count, input_width, output_width
    Py_ssize_t vertical_stride, horizontal_stride, buffer_stride  # bytes between taps, and between buffer rows
    char* buffer  # the element of the first input column
    const char* first_tap  # the element of the first output's first tap, which may be padding
    Py_ssize_t full_row_count  # rows that can store full vectors, if necessary by overrunning into later rows
    compute_t weights[MAX_TILE_WIDTH]  # at `stride * output column`


cdef inline vec splat_padding(ReduceOp op) noexcept nogil:
    return v.splat(<compute_t>(-0.0 if op == ReduceOp.SUM else -INFINITY))  # +0 would change a sum of -0


cdef inline void reduce_vertical_strip(
    int vector_count, ReduceOp op, const SlidingGroup* group, Py_ssize_t column,
) noexcept nogil:
    """The last vector of a row overlaps the previous one."""
    cdef Py_ssize_t i, offset = column * sizeof(compute_t), tap_stride = group.vertical_stride
    cdef Py_ssize_t buffer_stride = group.buffer_stride, count = LANES if vector_count > 1 else group.input_width
    cdef Py_ssize_t last = min((vector_count - 1) * LANES, max(group.input_width, LANES) - LANES - column)
    cdef char* output = group.buffer + offset
    cdef vec results[MAX_STRIP_VECTORS]
    cdef int j, _
    last *= sizeof(compute_t)
    for i in range(group.row_count):
        input, weight = group.rows[i].input + offset, v.splat(group.rows[i].weight)
        for j in range(vector_count):
            x = v.load_partial(input + (last if j == vector_count - 1 else j * VECTOR_BYTES), count)
            results[j] = init_accumulator(op, weight, x, x).value
        for _ in range(group.rows[i].tap_count - 1):
            input += tap_stride
            for j in range(vector_count):
                x = v.load_partial(input + (last if j == vector_count - 1 else j * VECTOR_BYTES), count)
                results[j] = accumulate_value(op, results[j], weight, x)
        if vector_count == 1:
            results[0] = v.select(v.mask_first_lanes(min(count, LANES)), results[0], splat_padding(op))
        for j in range(vector_count):
            v.store(output + (last if j == vector_count - 1 else j * VECTOR_BYTES), results[j])
        output += buffer_stride


cdef inline vec subsample_lanes(int stride, const vec* vectors) noexcept nogil:
    """Return every `stride`-th element of `stride` vectors."""
    if stride == 3:
        return v.deinterleave_thirds(vectors[0], vectors[1], vectors[2])
    cdef vec low = v.deinterleave_even(vectors[0], vectors[1]) if stride > 1 else vectors[0]
    return v.deinterleave_even(low, v.deinterleave_even(vectors[2], vectors[3])) if stride == 4 else low


cdef inline void reduce_sliding_rows(int stride, ReduceOp op, int tap_count, const SlidingGroup* group) noexcept nogil:
    """Reduce the buffer horizontally at every position, and store every `stride`-th result."""
    cdef Py_ssize_t i, column, width = group.output_width, row_count = group.row_count
    cdef Py_ssize_t tap_stride = group.horizontal_stride, buffer_stride = group.buffer_stride
    cdef const SlidingRow* last = &group.rows[row_count - 1]
    cdef const char* next_input = last.input + last.tap_count * group.vertical_stride
    cdef const char* next_output = last.output + width * sizeof(compute_t)
    cdef int j, k, _, unroll = SLIDING_ROW_UNROLL if stride <= 2 else SLIDING_ROW_UNROLL // 2
    cdef vec[SLIDING_ROW_UNROLL][MAX_SLIDING_STRIDE] results
    cdef vec weights[MAX_SLIDING_STRIDE]
    for column from 0 <= column < width by LANES:
        column = min(column, max(0, width - LANES))
        for j in range(stride):
            weights[j] = v.load(group.weights + column * stride + j * LANES)
        for i from 0 <= i < row_count by unroll:
            input = group.first_tap + i * buffer_stride + column * stride * sizeof(compute_t)
            prefetch_bytes(next_input, unroll * stride * stride * VECTOR_BYTES)
            prefetch_bytes(next_output, unroll * VECTOR_BYTES)
            next_input += unroll * stride * stride * VECTOR_BYTES
            next_output += unroll * VECTOR_BYTES
            for k in range(unroll):
                for j in range(stride):
                    x = v.load(input + k * buffer_stride + j * VECTOR_BYTES)
                    results[k][j] = init_accumulator(op, weights[j], x, x).value
            for _ in range(tap_count - 1):
                input += tap_stride
                for k in range(unroll):
                    for j in range(stride):
                        x = v.load(input + k * buffer_stride + j * VECTOR_BYTES)
                        results[k][j] = accumulate_value(op, results[k][j], weights[j], x)
            if i + unroll <= group.full_row_count:
                for k in range(unroll):
                    v.store(group.rows[i + k].output + column * sizeof(compute_t), subsample_lanes(stride, results[k]))
                continue
            for k in range(unroll):
                if i + k < row_count:
                    output = group.rows[i + k].output + column * sizeof(compute_t)
                    v.store_partial(output, subsample_lanes(stride, results[k]), width)


cdef inline void reduce_sliding_group(ReduceOp op, const SlidingGroup* group, WindowParams windows) noexcept nogil:
    cdef Py_ssize_t column = 0, count, strip_count, vector_count = ceil_div(group.input_width, LANES)
    for strip_count in range(ceil_div(vector_count, MAX_STRIP_VECTORS), 0, -1):
        count = ceil_div(vector_count - column // LANES, strip_count)
        DISPATCH_COUNT(reduce_vertical_strip, count, 1, MAX_STRIP_VECTORS, op, group, column)
        column += count * LANES
    DISPATCH_COUNT(reduce_sliding_rows, windows.stride, 1, MAX_SLIDING_STRIDE, op, <int>windows.kernel_size, group)


cdef void flush_sliding_group(SlidingGroup* group, const AxisReduction* horizontal) noexcept nogil:
    cdef Py_ssize_t width = group.output_width, last = group.row_count - 1, itemsize = sizeof(compute_t)
    cdef bint is_contiguous = group.rows[last].output - group.rows[0].output == last * width * itemsize
    group.full_row_count = group.row_count - (LANES - 1) // width if is_contiguous or width >= LANES else 0
    if is_sum(horizontal.op):
        reduce_sliding_group(ReduceOp.SUM, group, horizontal.windows[0])
    elif v.HAS_INVALID_FLAG:
        reduce_sliding_group(ReduceOp.MAX_IGNORE_NAN, group, horizontal.windows[0])
    group.row_count = 0


cdef void reduce_sliding_tile(
    const AxisReduction* vertical, const AxisReduction* horizontal, Py_ssize_t first_column, Py_ssize_t width,
) noexcept nogil:
    cdef const WindowParams* windows = horizontal.windows
    cdef const Taps* taps = &vertical.taps
    cdef Py_ssize_t i, plane, start = windows.start + first_column * windows.stride, first_input = max(0, start)
    cdef Py_ssize_t span = max(width, LANES) * windows.stride + (windows.kernel_size - 1) * windows.tap_step
    cdef Py_ssize_t padding = round_up(first_input - start, LANES)
    cdef Py_ssize_t row_vectors = ceil_div(padding + max(start + span - first_input, LANES), LANES)
    cdef Py_ssize_t max_row_count = min(MAX_SLIDING_ROWS, SLIDING_BUFFER_BYTES // VECTOR_BYTES // row_vectors)
    cdef char memory[SLIDING_BUFFER_BYTES + CACHE_LINE]
    cdef vec* buffer = <vec*>round_up(<Py_ssize_t><char*>memory, CACHE_LINE)
    cdef SlidingGroup group
    max_row_count -= max_row_count % SLIDING_ROW_UNROLL
    group.row_count, group.input_width = 0, min(start + span, horizontal.input_size) - first_input
    group.output_width, group.buffer_stride = width, row_vectors * VECTOR_BYTES
    group.vertical_stride = vertical.windows.tap_step * vertical.input.axis_stride
    group.horizontal_stride = windows.tap_step * sizeof(compute_t)
    group.buffer = <char*>buffer + padding * sizeof(compute_t)
    group.first_tap = group.buffer + (start - first_input) * <Py_ssize_t>sizeof(compute_t)
    for i in range(row_vectors * min(max_row_count, vertical.outer_size * taps.output_count + SLIDING_ROW_UNROLL)):
        buffer[i] = splat_padding(vertical.op)
    for i in range(max(width, LANES) * windows.stride):
        group.weights[i] = 0
    for i in range(width):
        group.weights[i * windows.stride] = horizontal.taps.weights[(first_column + i) * horizontal.taps.max_tap_count]
    for plane in range(vertical.outer_size):
        input = get_address(&vertical.input, plane, 0, 0) + first_input * sizeof(compute_t)
        output = get_address(&vertical.output, plane, 0, 0) + first_column * sizeof(compute_t)
        for i in range(taps.output_count):
            group.rows[group.row_count] = SlidingRow(
                input + taps.indices[i * taps.max_tap_count] * vertical.input.axis_stride,
                output + i * vertical.output.axis_stride, taps.counts[i], taps.weights[i * taps.max_tap_count])
            group.row_count += 1
            if group.row_count == max_row_count:
                flush_sliding_group(&group, horizontal)
    if group.row_count:
        flush_sliding_group(&group, horizontal)


cdef bint fused_sliding(FusedReduction fused) noexcept nogil:
    """Each window has one weight and at least one tap."""
    cdef Py_ssize_t width, tile_count, first_column = 0, output_width = fused.horizontal.taps.output_count
    for tile_count in range(ceil_div(output_width, MAX_TILE_WIDTH // fused.horizontal.windows.stride), 0, -1):
        width = ceil_div(output_width - first_column, tile_count)
        reduce_sliding_tile(fused.vertical, fused.horizontal, first_column, width)
        first_column += width
    return True
