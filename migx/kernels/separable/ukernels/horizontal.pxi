# Horizontal reduction: vectors run along the reduced axis, for pixels of fewer channels (`inner_size`) than lanes.
#
# Each chunk of outputs loads up to two input vectors and selects its taps by permuting them. If the taps are too far
# apart for that, the rows are transposed and reduced vertically. Both methods accumulate the taps in the same order,
# so their results are bit-identical.


cdef enum:
    PERMUTE_ROW_UNROLL = 4
    MIN_TILE_ROWS = 8  # rows that one chunk processes before the next chunk

# The repeated application of one chunk: to consecutive rows, or along one row.
cdef struct ChunkLoop:
    const char* entries  # the chunk's index and weight vectors
    const char* input
    char* output
    Py_ssize_t count, input_stride, output_stride, prefetch_distance
    Py_ssize_t readable_count, writable_count  # elements up to the end of the row


cdef inline vec load_chunk_input(
    DTypeCode dtype, bint is_full, const AxisView* view, const char* input, Py_ssize_t readable_count, int vector_index,
) noexcept nogil:
    cdef Py_ssize_t count = LANES if is_full else max(0, min(readable_count - vector_index * LANES, LANES))
    input += vector_index * LANES * get_itemsize(dtype, view.itemsize)
    return v.force_register(load_elements(input, dtype, count))


cdef inline void permute_unrolled(
    bint is_full, ReduceOp op, int tap_count, bint uses_two_vectors, DTypeCode dtype, DTypeCode output_dtype,
    const AxisReduction* reduction, ChunkLoop loop,
) noexcept nogil:
    """The inner loop for taps that stay in registers. With `is_full`, no vector crosses the end of a row."""
    cdef Py_ssize_t _, store_count = LANES if is_full else min(LANES, loop.writable_count)
    cdef PermuteTaps taps
    cdef Accumulator result
    cdef vec low, high
    load_permute_taps(&taps, tap_count, loop.entries)
    for _ in range(loop.count):
        low = high = load_chunk_input(dtype, is_full, &reduction.input, loop.input, loop.readable_count, 0)
        if uses_two_vectors:
            high = load_chunk_input(dtype, is_full, &reduction.input, loop.input, loop.readable_count, 1)
        v.prefetch(loop.input + loop.prefetch_distance)
        result = reduce_permuted(op, tap_count, uses_two_vectors, &taps, low, high)
        # Lanes past the chunk's outputs are stored too, up to the end of the row: the next chunk overwrites them.
        store_result(op, result, loop.output, output_dtype, reduction.output.index_plane_offset, store_count)
        loop.input, loop.output = loop.input + loop.input_stride, loop.output + loop.output_stride


cdef inline void permute_long_filter(
    ReduceOp op, int row_count, DTypeCode dtype, const AxisReduction* reduction, ChunkLoop* loop,
) noexcept nogil:
    """Reduce `row_count` rows, which share the load of each tap, and advance `loop` past them."""
    cdef const AxisView* output = &reduction.output
    cdef vec[PERMUTE_ROW_UNROLL] low, high
    cdef Accumulator[PERMUTE_ROW_UNROLL] results, spilled
    cdef vec weight = v.load(loop.entries + VECTOR_BYTES)
    cdef ivec index = v.to_bits(v.load(loop.entries))
    cdef Py_ssize_t k, store_count = min(LANES, loop.writable_count)
    cdef int j
    for j in range(row_count):
        row = loop.input + j * loop.input_stride
        low[j] = load_chunk_input(dtype, False, &reduction.input, row, loop.readable_count, 0)
        high[j] = load_chunk_input(dtype, False, &reduction.input, row, loop.readable_count, 1)
        v.prefetch(row + loop.prefetch_distance)
    for j in range(row_count):
        results[j] = init_accumulator(op, weight, v.permute2(low[j], high[j], index), weight)
    for k in range(1, reduction.taps.max_tap_count):
        index = v.to_bits(v.load(loop.entries + 2 * k * VECTOR_BYTES))
        weight = v.load(loop.entries + (2 * k + 1) * VECTOR_BYTES)
        for j in range(row_count):
            results[j] = accumulate_tap(op, results[j], weight, v.permute2(low[j], high[j], index), weight)
    for j in range(row_count):
        if output.dtype == get_compute_dtype():
            store_result(op, results[j], loop.output + j * loop.output_stride, get_compute_dtype(),
                         output.index_plane_offset, store_count)
        else:  # the converting loop is too large to unroll, and would keep `results` out of registers
            spilled[j] = results[j]
    if output.dtype != get_compute_dtype():
        for j in range(row_count):
            store_result(op, spilled[j], loop.output + j * loop.output_stride, output.dtype, 0, store_count)
    loop.input, loop.output = loop.input + row_count * loop.input_stride, loop.output + row_count * loop.output_stride
    loop.count -= row_count


cdef inline void dispatch_chunk_by_dtype(
    ReduceOp op, int tap_count, bint uses_two_vectors, const AxisReduction* reduction, ChunkLoop loop,
) noexcept nogil:
    cdef DTypeCode compute_dtype = get_compute_dtype()
    cdef DTypeCode dtype = reduction.input.dtype, output_dtype = reduction.output.dtype
    cdef bint is_full = loop.readable_count >= (2 if uses_two_vectors else 1) * LANES and loop.writable_count >= LANES
    if not tap_count:
        while loop.count >= PERMUTE_ROW_UNROLL and dtype == compute_dtype:
            permute_long_filter(op, PERMUTE_ROW_UNROLL, compute_dtype, reduction, &loop)
        while loop.count:
            permute_long_filter(op, 1, dtype, reduction, &loop)
    elif dtype == compute_dtype and output_dtype == compute_dtype:
        DISPATCH_BOOL(permute_unrolled, is_full,
                      op, tap_count, uses_two_vectors, compute_dtype, compute_dtype, reduction, loop)
    elif is_full and dtype == compute_dtype and output_dtype == DTypeCode.UINT8 and op == ReduceOp.SUM:
        permute_unrolled(True, op, tap_count, uses_two_vectors, compute_dtype, DTypeCode.UINT8, reduction, loop)
    elif is_float32_avx_build() and is_full and dtype == compute_dtype and output_dtype == DTypeCode.FLOAT16:
        permute_unrolled(True, op, tap_count, uses_two_vectors, compute_dtype, DTypeCode.FLOAT16, reduction, loop)
    elif is_float32_avx_build() and is_full and dtype == compute_dtype and output_dtype == DTypeCode.UINT16:
        permute_unrolled(True, op, tap_count, uses_two_vectors, compute_dtype, DTypeCode.UINT16, reduction, loop)
    else:
        permute_unrolled(False, op, tap_count, uses_two_vectors, dtype, output_dtype, reduction, loop)


cdef inline void permute_rows(
    int tap_count, ReduceOp op, bint uses_two_vectors, AxisReduction reduction, const PermuteTable* table,
) noexcept nogil:
    """`tap_count` is 0 if the taps are not unrolled. `reduction` is passed by value so that stores cannot alias it."""
    cdef Py_ssize_t first_row = 0, merged_count, row_count, i, j, row_index, repeat_index, input_offset, output_offset
    cdef Py_ssize_t input_stride = table.merged_row_count * reduction.input.outer_stride
    cdef Py_ssize_t output_stride = table.merged_row_count * reduction.output.outer_stride
    cdef Py_ssize_t max_row_count = max(MIN_TILE_ROWS, L1_TILE_BYTES // max(input_stride, output_stride, 1))
    cdef const Chunk* chunk
    cdef ChunkLoop loop
    cdef bint is_row_major
    while first_row < reduction.outer_size:
        merged_count = min(table.merged_row_count, reduction.outer_size - first_row)
        row_count = max(1, min(max_row_count, (reduction.outer_size - first_row) // table.merged_row_count))
        for i in range(table.chunk_count):
            chunk = get_chunk(table, reduction.taps.max_tap_count, i)
            loop.entries = <const char*>chunk + VECTOR_BYTES
            # A chunk with many repeats loops in memory order, except for a long filter, which unrolls over rows.
            is_row_major = tap_count and chunk.repeat_count > row_count
            if is_row_major:
                loop.count, loop.prefetch_distance = chunk.repeat_count, 1024
                loop.input_stride = chunk.input_step * reduction.input.itemsize
                loop.output_stride = chunk.output_count * reduction.output.itemsize
            else:
                loop.count, loop.input_stride, loop.output_stride = row_count, input_stride, output_stride
                loop.prefetch_distance = 512 if row_count * input_stride > L1_TILE_BYTES else row_count * input_stride
            for j in range(row_count if is_row_major else chunk.repeat_count):
                row_index, repeat_index = first_row + is_row_major * j, (not is_row_major) * j
                input_offset = chunk.input_offset + repeat_index * chunk.input_step
                output_offset = chunk.output_offset + repeat_index * chunk.output_count
                loop.readable_count = merged_count * reduction.input_size * reduction.inner_size - input_offset
                loop.writable_count = merged_count * reduction.taps.output_count * reduction.inner_size - output_offset
                loop.input = get_address(&reduction.input, row_index, 0, input_offset)
                loop.output = get_address(&reduction.output, row_index, 0, output_offset)
                if loop.writable_count > 0:
                    dispatch_chunk_by_dtype(op, tap_count, uses_two_vectors, &reduction, loop)
        first_row += row_count * merged_count


cdef inline void dispatch_permute_by_tap_count(
    ReduceOp op, bint uses_two_vectors, const AxisReduction* reduction, const PermuteTable* table,
) noexcept nogil:
    cdef Py_ssize_t tap_count = reduction.taps.max_tap_count, max_count = 6 if uses_two_vectors else 4
    if 1 <= tap_count <= max_count:
        DISPATCH_COUNT(permute_rows, tap_count, 1, max_count, op, uses_two_vectors, reduction[0], table)
    else:
        permute_rows(0, op, True, reduction[0], table)


cdef void permute_sum_one_vector(const AxisReduction* reduction, const PermuteTable* table) noexcept nogil:
    dispatch_permute_by_tap_count(ReduceOp.SUM, False, reduction, table)


cdef void permute_sum_two_vectors(const AxisReduction* reduction, const PermuteTable* table) noexcept nogil:
    dispatch_permute_by_tap_count(ReduceOp.SUM, True, reduction, table)


cdef void permute_max_ignore_nan(const AxisReduction* reduction, const PermuteTable* table) noexcept nogil:
    if reduction.taps.max_tap_count == 1 and not table.uses_two_vectors:
        permute_rows(1, ReduceOp.MAX_IGNORE_NAN, False, reduction[0], table)
    else:
        dispatch_permute_by_tap_count(ReduceOp.MAX_IGNORE_NAN, True, reduction, table)


cdef void permute_argmax_ignore_nan(const AxisReduction* reduction, const PermuteTable* table) noexcept nogil:
    cdef Py_ssize_t tap_count = reduction.taps.max_tap_count
    if 2 <= tap_count <= 3:
        DISPATCH_COUNT(permute_rows, tap_count, 2, 3, ReduceOp.ARGMAX_IGNORE_NAN, True, reduction[0], table)
    else:
        permute_rows(0, ReduceOp.ARGMAX_IGNORE_NAN, True, reduction[0], table)


cdef void permute_propagate_nan(const AxisReduction* reduction, const PermuteTable* table) noexcept nogil:
    if reduction.op == ReduceOp.MAX:
        permute_rows(0, ReduceOp.MAX, True, reduction[0], table)
    else:
        permute_rows(0, ReduceOp.ARGMAX, True, reduction[0], table)


cdef inline void transpose_full_tiles(
    DTypeCode dtype, const AxisView* rows, Py_ssize_t row_size, vec* columns, bint prefetches,
) noexcept nogil:
    """Transpose LANES `rows` of at least LANES elements. The last tile may overlap the previous one."""
    cdef Py_ssize_t j, stride = rows.outer_stride, itemsize = rows.itemsize
    # The next block reads the rows below, unless these are segments of much longer rows.
    cdef Py_ssize_t distance = LANES * stride if stride < 2 * row_size * itemsize + PAGE_BYTES else ROW_PREFETCH_BYTES
    cdef vec tile[LANES]
    cdef int i
    for j from 0 <= j < row_size by LANES:
        input = rows.data + min(j, row_size - LANES) * itemsize
        for i in range(LANES):
            tile[i] = load_elements(input + i * stride, dtype, LANES)
        if prefetches:
            for i in range(LANES):
                v.prefetch(input + i * stride + distance)
        v.transpose(tile)
        for i in range(LANES):
            columns[min(j, row_size - LANES) + i] = tile[i]


cdef void transpose_in(
    const AxisView* rows, Py_ssize_t row_count, Py_ssize_t row_size, vec* columns, bint prefetches,
) noexcept nogil:
    """Transpose up to LANES `rows` into `columns`, vectors with one lane per row."""
    cdef bint is_full = row_count == LANES <= row_size
    cdef Py_ssize_t j
    if is_full and rows.dtype == get_compute_dtype():
        transpose_full_tiles(get_compute_dtype(), rows, row_size, columns, prefetches)
    elif is_float32_avx_build() and is_full and rows.dtype == DTypeCode.FLOAT16:
        transpose_full_tiles(DTypeCode.FLOAT16, rows, row_size, columns, prefetches)
    elif sizeof(compute_t) == 4 and is_full and rows.dtype == DTypeCode.UINT8:
        transpose_full_tiles(DTypeCode.UINT8, rows, row_size, columns, prefetches)
    else:
        for j from 0 <= j < row_size by LANES:
            load_transposed(get_address(rows, 0, 0, j), rows.outer_stride, rows.dtype, row_count,
                            min(LANES, row_size - j), columns + j)


cdef void transpose_out(const AxisView* rows, Py_ssize_t row_count, Py_ssize_t row_size, vec* columns) noexcept nogil:
    """The inverse of `transpose_in`. If `rows` has an index plane, the indices follow the values in `columns`."""
    cdef Py_ssize_t j, plane
    for plane in range(2 if rows.index_plane_offset else 1):
        for j from 0 <= j < row_size by LANES:
            store_transposed(columns + plane * row_size + j, min(LANES, row_size - j),
                             get_address(rows, 0, 0, j) + plane * rows.index_plane_offset, rows.outer_stride,
                             rows.dtype, row_count)


cdef Py_ssize_t select_transpose_tile(const AxisReduction* reduction, Py_ssize_t begin, Span* inputs) noexcept nogil:
    """Return how many outputs from `begin` to transpose at once so that their `inputs`, which it sets, stay in L1."""
    cdef const Taps* taps = &reduction.taps
    cdef Py_ssize_t i, input_size = reduction.input_size, input_bytes = input_size * reduction.inner_size * VECTOR_BYTES
    cdef Py_ssize_t count = round_up(1 + L1_TILE_BYTES * taps.output_count // max(1, input_bytes), LANES)
    inputs[0] = Span(0, input_size)
    if reduction.windows or 2 * count > taps.output_count or taps.max_tap_count * taps.output_count > 2 * input_size:
        return taps.output_count  # tiles would share too many inputs
    inputs[0], count = Span(input_size, 0), min(count, taps.output_count - begin)
    for i in range(begin, begin + count):
        if taps.counts[i]:
            indices = taps.indices + i * taps.max_tap_count
            inputs[0] = Span(min(inputs.begin, indices[0]), max(inputs.end, indices[taps.counts[i] - 1] + 1))
    return count


cdef void reduce_transposed(const AxisReduction* reduction, char* scratch, ReduceFunction reduce_tile) noexcept nogil:
    cdef Py_ssize_t first_row, row_count, begin, input_count, output_count, channel_count = reduction.inner_size
    cdef AxisView input = reduction.input, output = reduction.output
    cdef AxisReduction tile = reduction[0]
    cdef Span inputs
    tile.outer_size, tile.inner_size, tile.is_input_cached = 1, channel_count * LANES, True
    tile.input = AxisView(scratch, get_compute_dtype(), sizeof(compute_t), 0, channel_count * VECTOR_BYTES, 0)
    tile.output = tile.input
    for first_row from 0 <= first_row < reduction.outer_size by LANES:
        begin, row_count = 0, min(LANES, reduction.outer_size - first_row)
        while begin < reduction.taps.output_count:
            tile.taps = slice_taps(&reduction.taps, begin, select_transpose_tile(reduction, begin, &inputs))
            # `reduce_tile` uses `input_size` only to estimate the scale.
            tile.input_size = reduction.input_size * tile.taps.output_count // reduction.taps.output_count
            input_count = max(0, inputs.end - inputs.begin) * channel_count
            output_count = tile.taps.output_count * channel_count
            input.data = get_address(&reduction.input, first_row, 0, inputs.begin * channel_count)
            output.data = get_address(&reduction.output, first_row, 0, begin * channel_count)
            tile.input.data = scratch - inputs.begin * tile.input.axis_stride
            tile.output.data = scratch + input_count * VECTOR_BYTES
            tile.output.index_plane_offset = output_count * VECTOR_BYTES
            transpose_in(&input, row_count, input_count, <vec*>scratch, not reduction.is_input_cached)
            reduce_tile(&tile)
            transpose_out(&output, row_count, output_count, <vec*>tile.output.data)
            begin += tile.taps.output_count


cdef void reduce_horizontal(
    const AxisReduction* reduction, const PermuteTable* table, ReduceFunction reduce_tile,
) noexcept nogil:
    """Run `reduction`, whose input and output rows are contiguous and whose input has no index plane."""
    if not table.chunk_count:
        reduce_transposed(reduction, table.data, reduce_tile)
    elif is_sum(reduction.op):
        (permute_sum_two_vectors if table.uses_two_vectors else permute_sum_one_vector)(reduction, table)
    elif v.clear_invalid_flag():
        (permute_max_ignore_nan if reduction.op == ReduceOp.MAX else permute_argmax_ignore_nan)(reduction, table)
        if v.test_invalid_flag():
            permute_propagate_nan(reduction, table)
    else:
        permute_propagate_nan(reduction, table)
