# Builds a PermuteTable: it groups the outputs into chunks whose taps lie within two vectors of the input.


# The position of an output element in a merged row.
cdef struct OutputCursor:
    Py_ssize_t channel_index, output_index, row_index


cdef inline void advance_cursor(OutputCursor* cursor, const AxisReduction* reduction) noexcept nogil:
    cursor.channel_index += 1
    if cursor.channel_index == reduction.inner_size:
        cursor.channel_index, cursor.output_index = 0, cursor.output_index + 1
        if cursor.output_index == reduction.taps.output_count:
            cursor.output_index, cursor.row_index = 0, cursor.row_index + 1


cdef Py_ssize_t count_rows_to_merge(const AxisReduction* reduction) noexcept nogil:
    """Short contiguous rows fill vectors better when they are merged into one."""
    cdef Py_ssize_t row_size = reduction.taps.output_count * reduction.inner_size, count = 1
    if (
        reduction.input.outer_stride == reduction.input_size * reduction.inner_size * reduction.input.itemsize
        and reduction.output.outer_stride == row_size * reduction.output.itemsize
    ):
        while round_up(count * row_size, LANES) * 10 > count * row_size * 11 and 8 * count <= reduction.outer_size:
            count += 1
    return count


cdef Py_ssize_t compute_chunk_bounds(
    const AxisReduction* reduction, OutputCursor cursor, Py_ssize_t max_count, Py_ssize_t max_span, Chunk* chunk,
) noexcept nogil:
    """Assign to `chunk` up to `max_count` outputs whose taps span at most `max_span` elements. Return their span."""
    cdef Py_ssize_t k, low = 1 << 40, high = -1, first, last, origin, channel_count = reduction.inner_size
    cdef Taps taps
    chunk.output_count = 0
    while chunk.output_count < max_count:
        taps = slice_taps(&reduction.taps, cursor.output_index, 1)
        if taps.counts[0]:
            first = last = taps.indices[0]
            for k in range(1, taps.counts[0]):
                first, last = min(first, taps.indices[k]), max(last, taps.indices[k])
            origin = cursor.row_index * reduction.input_size * channel_count + cursor.channel_index
            first, last = min(low, origin + first * channel_count), max(high, origin + last * channel_count)
            if last - first >= max_span:
                break
            low, high = first, last
        chunk.output_count += 1
        advance_cursor(&cursor, reduction)
    chunk.input_offset = low if high >= 0 else 0
    return high + 1 - chunk.input_offset


cdef void fill_chunk(const AxisReduction* reduction, OutputCursor* cursor, Chunk* chunk) noexcept nogil:
    """Write the index and weight vectors of `chunk`, and advance `cursor` past its outputs."""
    cdef const Taps* taps = &reduction.taps
    cdef index_t* entries = <index_t*>chunk + LANES
    cdef Py_ssize_t lane, k, tap_count, first_tap, origin, input_index, channel_count = reduction.inner_size
    for k in range(taps.max_tap_count):
        # A padding tap adds 0 times -0, which changes no sum and propagates no NaN.
        v.store(entries + 2 * k * LANES, v.from_bits(v.splat_int(-1)))
        v.store(entries + (2 * k + 1) * LANES, v.splat(-0.0))
    for lane in range(chunk.output_count):
        tap_count, first_tap = taps.counts[cursor.output_index], cursor.output_index * taps.max_tap_count
        origin = cursor.row_index * reduction.input_size * channel_count + cursor.channel_index - chunk.input_offset
        if reduction.op == ReduceOp.SUM:
            for k in range(tap_count):
                entries[2 * k * LANES + lane] = origin + taps.indices[first_tap + k] * channel_count
                (<compute_t*>entries)[(2 * k + 1) * LANES + lane] = <compute_t>taps.weights[first_tap + k]
        elif tap_count:  # a maximum repeats its last tap, and has ARGMAX indices instead of weights
            for k in range(taps.max_tap_count):
                input_index = taps.indices[first_tap + min(k, tap_count - 1)]
                entries[2 * k * LANES + lane] = origin + input_index * channel_count
                entries[(2 * k + 1) * LANES + lane] = input_index * reduction.index_stride
        advance_cursor(cursor, reduction)


cdef void build_permute_table(const AxisReduction* reduction, PermuteTable* table) noexcept nogil:
    """Fill `table` for the taps and strides of `reduction`. Its `chunk_count` is 0 if transposing is faster."""
    cdef Py_ssize_t tap_count = reduction.taps.max_tap_count, output_size = reduction.taps.output_count
    cdef Py_ssize_t input_size = reduction.input_size, channel_count = reduction.inner_size
    cdef Py_ssize_t capacity = table.capacity_bytes // ((1 + 2 * tap_count) * VECTOR_BYTES), max_chunk_count, span
    cdef Py_ssize_t offset, row_size, max_span = 2 * (VECTOR_BYTES if table.load_format == LoadFormat.PACKED else LANES)
    # Estimated cycles for one chunk, and for transposing one row instead.
    cdef double chunk_cycles = (2.0 + 0.6 * tap_count) * (1 if LANES == 16 or output_size > input_size else 2)
    cdef double transpose_cycles = (
        channel_count * (3.0 * input_size + output_size * (3.0 + tap_count)) / min(reduction.outer_size, LANES))
    cdef OutputCursor cursor
    cdef Chunk* chunk
    if table.capacity_bytes < compute_transpose_bytes(LANES, sizeof(compute_t), input_size, output_size, channel_count):
        transpose_cycles = chunk_cycles * capacity  # the rows cannot be transposed, so accept any table that fits
    table.merged_row_count = count_rows_to_merge(reduction)
    while tap_count <= 2 * LANES:
        cursor, offset, row_size = OutputCursor(0, 0, 0), 0, table.merged_row_count * output_size * channel_count
        max_chunk_count = min(capacity, <Py_ssize_t>(table.merged_row_count * transpose_cycles / chunk_cycles) + 1)
        table.chunk_count, table.uses_two_vectors = 0, False
        while offset < row_size and table.chunk_count < max_chunk_count:
            chunk = get_chunk(table, tap_count, table.chunk_count)
            span = compute_chunk_bounds(reduction, cursor, min(LANES, row_size - offset), max_span, chunk)
            table.uses_two_vectors |= span > max_span // 2
            if not chunk.output_count:
                break
            fill_chunk(reduction, &cursor, chunk)
            chunk.output_offset, chunk.repeat_count, chunk.input_step = offset, 1, 0
            offset += chunk.output_count
            if (
                table.merged_row_count == 1 and table.chunk_count and reduction.op != ReduceOp.ARGMAX
                and is_interior_chunk(chunk, reduction, max_span)
                and merge_repeated_chunk(get_chunk(table, tap_count, table.chunk_count - 1), chunk, tap_count)
            ):
                max_chunk_count -= 1
            else:
                table.chunk_count += 1
        if offset == row_size:
            return
        if table.merged_row_count == 1:
            break
        table.merged_row_count //= 2
    table.chunk_count = 0
