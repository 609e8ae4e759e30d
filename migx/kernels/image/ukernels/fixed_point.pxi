# The reductions of uint8 images: int16 weights and intermediate results, and exact sums in int32.

cdef enum:
    GROUP_ROWS = 2 * LANES  # rows per column vector
    BLOCK_BYTES = 16  # a block of a vector holds 8 rows of a column, or 8 columns of a row
    TILE_BYTES = VECTOR_BYTES * VECTOR_BYTES  # of the columns of one vector of input bytes
    INPUT_PREFETCH_BYTES = 512
    SLOT_PREFETCH_BYTES = 1024

# The loops are specialized by `variant`: one of these, or else a constant number of pairs of taps.
cdef enum:
    ANY_PAIR_COUNT = 0
    LERP = -1  # for `ImageTaps.is_lerp`, in half the instructions

# The sum of an output's taps. `weight_pairs` has two int16 in each element.
cdef struct PairTaps:
    const char* input
    Py_ssize_t stride, pair_count
    const int* weight_pairs

# Divides sums by a power of two. A lerp of bytes multiplies by `1 << scale_bits` instead.
cdef struct Rounding:
    ivec half, shift, reciprocal
    int scale_bits


cdef inline Rounding create_rounding(int shift) noexcept nogil:
    """A negative `shift` is for a lerp of bytes."""
    cdef Rounding rounding
    rounding.scale_bits, shift = -shift, max(shift, 0)
    rounding.half, rounding.shift = v.splat_int(1 << shift >> 1), v.splat_int(shift)
    rounding.reciprocal = v.splat_int(0x10001 * (0x4000 >> shift) * 2 if shift else 0)
    return rounding


cdef inline PairTaps get_pair_taps(
    const ImageTaps* taps, Py_ssize_t output_index, const char* input, Py_ssize_t stride,
) noexcept nogil:
    cdef Py_ssize_t pair_count = taps.tap_count >> 1
    return PairTaps(
        input + taps.first_indices[output_index] * stride, stride, pair_count,
        <const int*>taps.weights + output_index * pair_count)


cdef inline ivec reduce_int16(int variant, PairTaps taps, Rounding rounding) noexcept nogil:
    cdef ivec a, b, weights, first = rounding.half, second = rounding.half
    cdef Py_ssize_t k
    for k in range(1 if variant == LERP else variant or taps.pair_count):
        a, b = v.to_bits(v.load(taps.input)), v.to_bits(v.force_register(v.load(taps.input + taps.stride)))
        weights = v.splat_int(taps.weight_pairs[k])
        if variant == LERP:
            a = v.add_int16(a, v.multiply_q15(v.sub_int16(a, b), weights))
            return v.multiply_q15(a, rounding.reciprocal) if rounding.scale_bits else a
        first = v.add_pair_products(first, v.interleave_int16(a, b, False), weights)
        second = v.add_pair_products(second, v.interleave_int16(a, b, True), weights)
        taps.input += 2 * taps.stride
    return v.narrow_blocks(first, second, rounding.shift)


cdef inline ivec load_input(const char* row, const int* slot_offsets, Py_ssize_t count) noexcept nogil:
    return v.gather_slots(row, slot_offsets) if slot_offsets else v.to_bits(v.force_register(v.load_bytes(row, count)))


cdef inline void reduce_bytes(
    int variant, int vector_count, PairTaps taps, const int* slot_offsets, Py_ssize_t count, Rounding rounding,
    char* output,
) noexcept nogil:
    """Reduce `vector_count` vectors of `count` bytes, or of the slots at `slot_offsets`, each to a row of its tile."""
    cdef ivec a, b, weights, pairs
    cdef ivec sums[8]
    cdef int scale = 1 << rounding.scale_bits if variant == LERP else 0
    cdef Py_ssize_t i, j, k
    for j in range(4 * vector_count):
        sums[j] = rounding.half
    for k in range(1 if variant == LERP else variant or taps.pair_count):
        weights = v.splat_int(taps.weight_pairs[k])
        if not slot_offsets:
            v.prefetch(taps.input + INPUT_PREFETCH_BYTES)
            v.prefetch(taps.input + taps.stride + INPUT_PREFETCH_BYTES)
        for i in range(vector_count):
            a = load_input(taps.input + i * VECTOR_BYTES, slot_offsets, count)
            b = load_input(taps.input + i * VECTOR_BYTES + taps.stride, slot_offsets, count)
            for j in range(2 if variant == LERP else 0):
                pairs = v.multiply_q15(v.weigh_bytes(a, b, j, scale, -scale), weights)
                sums[2 * i + j] = v.add_int16(v.weigh_bytes(a, b, j, scale, 0), pairs)
            for j in range(0 if variant == LERP else 4):
                pairs = v.widen_alternate_bytes(v.interleave_int16(a, b, j // 2), j % 2)
                sums[4 * i + j] = v.add_pair_products(sums[4 * i + j], pairs, weights)
        taps.input += 2 * taps.stride
    for j in range(2 * vector_count):
        pairs = sums[j] if variant == LERP else v.narrow_alternate(sums[2 * j], sums[2 * j + 1], rounding.shift)
        v.store(output + j // 2 * TILE_BYTES + j % 2 * VECTOR_BYTES, v.from_bits(pairs))


cdef inline void reduce_byte_row(
    int variant, PairTaps taps, const Panel* panel, Rounding rounding, char* output,
) noexcept nogil:
    """The last vector overlaps the previous one in the input, but has its own tile."""
    cdef Py_ssize_t i, size = panel.input.run_size
    cdef const char* last_input = taps.input + size - VECTOR_BYTES
    if panel.has_slots:
        for i from 0 <= i < size // SLOT_BYTES by VECTOR_BYTES // SLOT_BYTES:
            v.prefetch(taps.input + panel.slot_offsets[i] + SLOT_PREFETCH_BYTES)
            v.prefetch(taps.input + panel.slot_offsets[i] + SLOT_PREFETCH_BYTES + taps.stride)
            reduce_bytes(variant, 1, taps, &panel.slot_offsets[i], VECTOR_BYTES, rounding, output)
            output += TILE_BYTES
    elif size < VECTOR_BYTES:
        reduce_bytes(min(variant, ANY_PAIR_COUNT), 1, taps, NULL, size, rounding, output)
    else:
        while taps.input + VECTOR_BYTES <= last_input:
            reduce_bytes(variant, 2, taps, NULL, VECTOR_BYTES, rounding, output)
            taps.input, output = taps.input + 2 * VECTOR_BYTES, output + 2 * TILE_BYTES
        while taps.input < last_input + VECTOR_BYTES:
            taps.input = min(taps.input, last_input)
            reduce_bytes(variant, 1, taps, NULL, VECTOR_BYTES, rounding, output)
            taps.input, output = taps.input + VECTOR_BYTES, output + TILE_BYTES


cdef inline void transpose_tile(const char* tile, char* columns) noexcept nogil:
    """A row of `tile` is two vectors, whose blocks alternate."""
    cdef ivec block[8]
    cdef Py_ssize_t i, j
    for i in range(VECTOR_BYTES // 8):
        for j in range(8):
            block[j] = v.gather_blocks(
                tile + (2 * j + i % 2) * VECTOR_BYTES + i // 2 * BLOCK_BYTES, 16 * VECTOR_BYTES)
        v.transpose_int16(block)
        for j in range(8):
            v.store(columns + (8 * i + j) * VECTOR_BYTES, v.from_bits(block[j]))


cdef void load_fixed_point_columns(const ImageResize* job, const Panel* panel, Span rows, int shift) noexcept nogil:
    """Reduce the output `rows` vertically into the input columns. If horizontal-first, copy the input `rows`.

    The rows go to tiles of a vector's columns, each just after the memory to which it is then transposed.
    """
    cdef Py_ssize_t run, i, size = panel.input.run_size
    cdef bint is_lerp = job.is_horizontal_first or job.row_taps.is_lerp
    cdef Rounding rounding = create_rounding(shift)
    cdef int zero_weight = 0
    cdef PairTaps taps
    for run in range(panel.input.run_count):
        input = job.input.data + panel.input.run_offset + run * panel.input.run_stride
        columns = panel.input_columns + run * size * VECTOR_BYTES
        for i in range(rows.end - rows.begin):
            if job.is_horizontal_first:
                taps = PairTaps(input + (rows.begin + i) * job.input.row_stride, 0, 1, &zero_weight)
            else:
                taps = get_pair_taps(job.row_taps, rows.begin + i, input, job.input.row_stride)
            while taps.pair_count > 1 and not taps.weight_pairs[taps.pair_count - 1]:
                taps.pair_count -= 1
            if taps.pair_count == 1 and not taps.weight_pairs[0] >> 16:  # the second row has no weight
                taps.stride = 0
            output = columns + TILE_BYTES + 2 * i * VECTOR_BYTES
            if is_lerp:
                reduce_byte_row(LERP, taps, panel, rounding, output)
            elif taps.pair_count == 2:
                reduce_byte_row(2, taps, panel, rounding, output)
            else:
                reduce_byte_row(ANY_PAIR_COUNT, taps, panel, rounding, output)
        for i from 0 <= i < size by VECTOR_BYTES:
            transpose_tile(
                columns + TILE_BYTES + i * VECTOR_BYTES, columns + max(0, min(i, size - VECTOR_BYTES)) * VECTOR_BYTES)


cdef inline void reduce_channel(
    int variant, ImageTaps taps, const Panel* panel, Py_ssize_t channel, Rounding rounding,
) noexcept nogil:
    cdef const char* input = get_input_column(panel, channel)
    cdef char* output = get_output_column(panel, channel)
    cdef Py_ssize_t x, input_stride = panel.input.pixel_step * VECTOR_BYTES
    cdef Py_ssize_t output_stride = panel.output.pixel_step * VECTOR_BYTES
    cdef Py_ssize_t index_stride = VECTOR_BYTES if panel.has_slots else input_stride
    if variant:
        taps.tap_count = 2 * max(variant, 1)
    if panel.has_slots:
        taps.first_indices = &panel.slot_columns[0] - panel.columns.begin
    for x in range(panel.columns.begin, panel.columns.end):
        pair_taps = get_pair_taps(&taps, x, input, index_stride)
        pair_taps.stride = input_stride
        v.store(output, v.from_bits(reduce_int16(variant, pair_taps, rounding)))
        output += output_stride


cdef void reduce_fixed_point_columns(const ImageResize* job, const Panel* panel, int shift, char* rows) noexcept nogil:
    """Reduce the input columns horizontally, and transpose the output columns into a group of `rows`."""
    cdef Py_ssize_t i, j, pair_count = job.column_taps.tap_count // 2, stride = panel.result_stride
    cdef const char* columns = panel.output_columns
    cdef Rounding rounding = create_rounding(shift)
    cdef ivec block[8]
    for i in range(panel.channels.end - panel.channels.begin):
        if job.column_taps.is_lerp:
            reduce_channel(LERP, job.column_taps[0], panel, i, rounding)
        elif pair_count <= 5:
            DISPATCH_COUNT(reduce_channel, pair_count, 1, 5, job.column_taps[0], panel, i, rounding)
        else:
            reduce_channel(ANY_PAIR_COUNT, job.column_taps[0], panel, i, rounding)
    for i in range(panel.output.run_count * panel.output.run_size if job.clips_intermediate else 0):
        column = panel.output_columns + i * VECTOR_BYTES
        v.store(column, v.from_bits(v.clamp_int16(v.to_bits(v.load(column)), 255 << job.intermediate_bits)))
    for i from 0 <= i < panel.output.run_count * panel.output.run_size by 8:
        for j in range(8):
            block[j] = v.to_bits(v.load(columns + (i + j) * VECTOR_BYTES))
        v.transpose_int16(block)
        for j in range(8):
            v.scatter_blocks(rows + j * stride + 2 * i, 8 * stride, block[j])


cdef void resize_fixed_point_panel(const ImageResize* job, const Panel* panel) noexcept nogil:
    cdef const ImageTaps* first = job.column_taps if job.is_horizontal_first else job.row_taps
    cdef const ImageTaps* second = job.row_taps if job.is_horizontal_first else job.column_taps
    cdef int first_shift = first.fraction_bits - job.intermediate_bits
    cdef int second_shift = second.fraction_bits + job.intermediate_bits
    cdef Py_ssize_t i, row, stride = panel.result_stride
    if job.normalization.scales:
        second_shift -= RESULT_FRACTION_BITS
    if not job.is_horizontal_first:
        load_fixed_point_columns(job, panel, panel.rows, first_shift)
        reduce_fixed_point_columns(job, panel, second_shift, panel.results)
        store_results(job, panel, DTypeCode.INT16, panel.rows, panel.results, stride)
        return
    cdef Span inputs = get_tap_span(job.row_taps, panel.rows)
    cdef const char* intermediate = panel.results + (1 - inputs.begin) * stride  # the first row takes the results
    cdef Rounding rounding = create_rounding(second_shift)
    cdef int copy_shift = min(first_shift, 0)  # a lerp keeps the scale of its inputs
    for row from inputs.begin <= row < inputs.end by GROUP_ROWS:
        load_fixed_point_columns(job, panel, Span(row, min(row + GROUP_ROWS, inputs.end)), copy_shift)
        reduce_fixed_point_columns(job, panel, first_shift - copy_shift, <char*>intermediate + row * stride)
    for row in range(panel.rows.begin, panel.rows.end):
        for i from 0 <= i < 2 * panel.output.run_count * panel.output.run_size by VECTOR_BYTES:
            taps = get_pair_taps(job.row_taps, row, intermediate + i, stride)
            result = reduce_int16(LERP if job.row_taps.is_lerp else ANY_PAIR_COUNT, taps, rounding)
            v.store(panel.results + i, v.from_bits(result))
        store_results(job, panel, DTypeCode.INT16, Span(row, row + 1), panel.results, stride)
