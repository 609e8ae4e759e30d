# Fuses `reduce_horizontal` and then `reduce_vertical`, for square windows with a vertical stride of 1.
#
# Each strip of the permute table runs down a group of rows. Each input row is reduced once, and stays in a ring of
# registers for all the windows that contain it.


cdef enum:
    MIN_STRIDE1_ROWS = 24  # each group reduces again the input rows that it shares with the previous one
    STRIDE1_GROUP_BYTES = 20 << 10

# Consecutive output rows of a plane. The window of output row i starts at input row i - top_padding.
cdef struct Stride1Group:
    const char* input
    char* output
    Py_ssize_t first_row, end_row, top_padding

cdef enum TailMode:
    FULL  # full vectors are loaded and stored
    PARTIAL
    TWO_PLANES  # a last chunk of at most half a vector, packed with the same chunk of the next plane

cdef struct Stride1Strip:
    PermuteTaps taps
    vec ring[MAX_STRIDE1_TAPS]  # the latest input rows, reduced horizontally, the oldest first
    const char* input
    Py_ssize_t low_count, high_count  # valid lanes of the two input vectors
    Py_ssize_t high_offset  # bytes from the first input vector to the second


cdef inline void push_stride1_row(
    ReduceOp op, int tap_count, const AxisReduction* vertical, Stride1Strip* strip, Py_ssize_t row, bint is_in_bounds,
) noexcept nogil:
    cdef const char* input = strip.input + row * vertical.input.axis_stride
    cdef int k
    for k in range(tap_count - 1):
        strip.ring[k] = strip.ring[k + 1]
    strip.ring[tap_count - 1] = splat_identity(op)
    if is_in_bounds:
        strip.ring[tap_count - 1] = reduce_permuted(
            op, tap_count, True, &strip.taps, v.force_register(v.load_partial(input, strip.low_count)),
            v.force_register(v.load_partial(input + strip.high_offset, strip.high_count))).value


cdef inline void pack_two_planes(PermuteTaps* taps, int tap_count) noexcept nogil:
    """Make the upper half of the lanes select from the second vector what the lower half selects from the first."""
    cdef ivec lower_lanes = v.add_int(v.iota(), v.splat_int(-LANES // 2))
    cdef mask is_lower = v.mask_first_lanes(LANES // 2)
    cdef vec indices, upper_indices
    cdef int k
    for k in range(tap_count):
        indices = v.from_bits(taps.indices[k])
        # The index of an absent tap stays negative.
        upper_indices = v.from_bits(v.or_int(v.to_bits(v.permute(indices, lower_lanes)), v.splat_int(LANES)))
        taps.indices[k] = v.to_bits(v.select(is_lower, indices, upper_indices))
        taps.weights[k] = v.select(is_lower, taps.weights[k], v.permute(taps.weights[k], lower_lanes))


cdef inline void reduce_stride1_strip(
    ReduceOp op, int tap_count, TailMode tail_mode, const AxisReduction* vertical, const AxisReduction* horizontal,
    const Stride1Group* group, const Chunk* chunk, int repeat_index,
) noexcept nogil:
    cdef Py_ssize_t input_offset = chunk.input_offset + repeat_index * chunk.input_step, i, row
    cdef Py_ssize_t output_offset = chunk.output_offset + repeat_index * chunk.output_count
    # The strip prefetches its part of the next group, in address order.
    cdef Py_ssize_t prefetch_offset = (
        output_offset * sizeof(compute_t) * (group.end_row - group.first_row) - group.first_row * VECTOR_BYTES)
    cdef Py_ssize_t next_input_row = group.end_row - group.top_padding + tap_count - 1
    cdef const char* next_input = group.input + next_input_row * vertical.input.axis_stride + prefetch_offset
    cdef const char* next_output = group.output + group.end_row * vertical.output.axis_stride + prefetch_offset
    cdef char* output = group.output + output_offset * sizeof(compute_t)
    cdef LaneCounts valid = count_valid_lanes(tail_mode == TailMode.FULL, horizontal, input_offset, output_offset)
    cdef Stride1Strip strip
    cdef Accumulator result
    cdef vec weight, x
    cdef int k
    strip.input, strip.high_offset = group.input + input_offset * sizeof(compute_t), VECTOR_BYTES
    strip.low_count, strip.high_count = valid.low_count, valid.high_count
    load_permute_taps(&strip.taps, tap_count, <const char*>chunk + VECTOR_BYTES)
    if tail_mode == TailMode.TWO_PLANES:
        strip.high_count, strip.high_offset = strip.low_count, vertical.input.outer_stride
        pack_two_planes(&strip.taps, tap_count)
    for k in range(tap_count - 1):
        row = group.first_row - group.top_padding + k
        push_stride1_row(op, tap_count, vertical, &strip, row, 0 <= row < vertical.input_size)
    for i in range(group.first_row, group.end_row):
        row = i - group.top_padding + tap_count - 1
        push_stride1_row(op, tap_count, vertical, &strip, row, row < vertical.input_size)
        v.prefetch(next_input + i * VECTOR_BYTES)
        v.prefetch(next_output + i * VECTOR_BYTES)
        weight = v.splat(<compute_t>vertical.taps.weights[i * tap_count] if op == ReduceOp.SUM else 1)
        for k in range(tap_count):
            x = strip.ring[k]
            result = accumulate_tap(op, result, weight, x, x) if k else init_accumulator(op, weight, x, x)
        v.store_partial(output + i * vertical.output.axis_stride, result.value, valid.output_count)
        if tail_mode == TailMode.TWO_PLANES:
            v.store_partial(output + i * vertical.output.axis_stride + vertical.output.outer_stride,
                            v.permute(result.value, v.add_int(v.iota(), v.splat_int(LANES // 2))), valid.output_count)


cdef inline void reduce_stride1_planes(int tap_count, ReduceOp op, FusedReduction fused) noexcept nogil:
    horizontal, table = fused.horizontal, fused.table
    cdef AxisReduction vertical = fused.vertical[0]  # a local copy, which stores cannot alias
    cdef Py_ssize_t plane, first_row, i, row_bytes = vertical.inner_size * vertical.input.itemsize
    cdef Py_ssize_t max_row_count = max(MIN_STRIDE1_ROWS, STRIDE1_GROUP_BYTES // row_bytes)
    cdef Py_ssize_t top_padding = get_top_padding(&vertical.taps)
    cdef const Chunk* chunk = get_chunk(table, tap_count, table.chunk_count - 1)
    cdef bint can_pack = chunk.output_count <= LANES // 2 and vertical.inner_size - chunk.input_offset <= LANES
    cdef Stride1Group group
    cdef int j
    for plane in range(vertical.outer_size):
        for first_row from 0 <= first_row < vertical.taps.output_count by max_row_count:
            group = Stride1Group(
                get_address(&vertical.input, plane, 0, 0), get_address(&vertical.output, plane, 0, 0),
                first_row, min(first_row + max_row_count, vertical.taps.output_count), top_padding)
            for i in range(table.chunk_count):
                chunk = get_chunk(table, tap_count, i)
                if is_interior_chunk(chunk, horizontal, 2 * LANES):
                    for j in range(chunk.repeat_count):
                        reduce_stride1_strip(op, tap_count, TailMode.FULL, &vertical, horizontal, &group, chunk, j)
                elif not can_pack or i < table.chunk_count - 1 or plane == vertical.outer_size - 1 and plane % 2 == 0:
                    reduce_stride1_strip(op, tap_count, TailMode.PARTIAL, &vertical, horizontal, &group, chunk, 0)
                elif plane % 2:  # after the other chunks of both planes, which may store beyond their own outputs
                    group.input -= vertical.input.outer_stride
                    group.output -= vertical.output.outer_stride
                    reduce_stride1_strip(op, tap_count, TailMode.TWO_PLANES, &vertical, horizontal, &group, chunk, 0)


cdef void reduce_stride1_sum(FusedReduction fused) noexcept nogil:
    DISPATCH_COUNT(reduce_stride1_planes, fused.horizontal.taps.max_tap_count, 2, MAX_STRIDE1_TAPS, ReduceOp.SUM, fused)


cdef void reduce_stride1_max(FusedReduction fused) noexcept nogil:
    DISPATCH_COUNT(reduce_stride1_planes, fused.horizontal.taps.max_tap_count, 2, MAX_STRIDE1_TAPS,
                   ReduceOp.MAX_IGNORE_NAN, fused)


cdef inline Py_ssize_t get_top_padding(const Taps* taps) noexcept nogil:
    return taps.max_tap_count - taps.counts[0] if taps.indices[0] == 0 else 0


cdef bint has_uniform_windows(const Taps* taps, Py_ssize_t input_size) noexcept nogil:
    """Whether every window has the rows that `Stride1Group` assumes, and one weight for all of them."""
    cdef Py_ssize_t i, k, first_row, first_tap, top_padding = get_top_padding(taps)
    for i in range(taps.output_count):
        first_row, first_tap = max(i - top_padding, 0), i * taps.max_tap_count
        if taps.counts[i] != min(i - top_padding + taps.max_tap_count, input_size) - first_row:
            return False
        for k in range(taps.counts[i]):
            if taps.indices[first_tap + k] != first_row + k or taps.weights[first_tap + k] != taps.weights[first_tap]:
                return False
    return True


cdef bint fused_stride1(FusedReduction fused) noexcept nogil:
    """The input and the output are float32."""
    cdef const AxisReduction* vertical = fused.vertical
    if has_empty_window(vertical) or vertical.taps.counts[0] == vertical.input_size:
        return False
    if not has_uniform_windows(&vertical.taps, vertical.input_size):
        return False
    if vertical.op == ReduceOp.SUM:
        reduce_stride1_sum(fused)
    elif v.HAS_INVALID_FLAG:
        reduce_stride1_max(fused)
    return True
