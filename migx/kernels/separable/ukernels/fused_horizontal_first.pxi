# Fuses `reduce_horizontal` and then `reduce_vertical`, for few taps.
#
# Two strips of the permute table at a time run down a band of rows. Each input row is reduced once, and stays in a
# ring of registers for all the output rows that read it.


cdef enum:
    STRIP_UNROLL = 2
    MAX_BAND_STRIPS = 64
    MIN_BAND_ROWS = 16  # each band reduces again the input rows that it shares with the previous one
    MAX_BAND_ROWS = 64
    BAND_BYTES = 64 << 10

# An output row. The ring holds the latest input rows, the oldest first.
cdef struct BandRow:
    compute_t weights[MAX_FUSED_TAPS]  # by slot of the ring
    Py_ssize_t input_offset  # in bytes, of the first input row that it pushes into the ring
    int new_row_count
    int unused_tap_mask  # a bit for each slot that it does not read

cdef struct BandStrip:
    const char* tap_vectors
    const char* input
    char* output
    Py_ssize_t readable_count, writable_count  # elements to the end of the row
    # Its parts of the next band, which is prefetched in address order.
    const char* next_input
    const char* next_output

cdef struct Band:
    BandRow rows[MAX_BAND_ROWS]
    BandStrip strips[MAX_BAND_STRIPS]
    Py_ssize_t row_count, strip_count, input_stride, output_stride
    Py_ssize_t prefetch_stride  # by which `next_input` advances for each input row
    const AxisReduction* horizontal
    const PermuteTable* table


cdef inline void reduce_rings(
    ReduceOp op, int tap_count, int unused_mask, const BandRow* row, vec[MAX_FUSED_TAPS]* rings, Accumulator* results,
) noexcept nogil:
    cdef int j, k
    for k in range(tap_count):
        if not unused_mask & (1 << k):
            for j in range(STRIP_UNROLL):
                results[j] = accumulate_tap(op, results[j], v.splat(row.weights[k]), rings[j][k], rings[j][k])


cdef inline void reduce_row_into_ring(
    ReduceOp op, int tap_count, bint uses_two_vectors, DTypeCode dtype, const PermuteTaps* taps, const char* input,
    Py_ssize_t itemsize, Py_ssize_t low_count, Py_ssize_t high_count, vec* ring,
) noexcept nogil:
    """Reduce one input row of a strip horizontally, and shift the result into `ring`."""
    cdef vec low = v.force_register(load_converted(input, dtype, low_count)), high = low
    cdef int k
    if uses_two_vectors:
        high = v.force_register(load_converted(input + LANES * itemsize, dtype, high_count))
    for k in range(MAX_FUSED_TAPS - 1):
        ring[k] = ring[k + 1] if k + 1 < tap_count else ring[k]
    ring[tap_count - 1] = reduce_permuted(op, tap_count, uses_two_vectors, taps, low, high).value


cdef inline void reduce_strip_pair(
    bint is_full_vector, ReduceOp op, int tap_count, bint uses_two_vectors, DTypeCode dtype, DTypeCode output_dtype,
    const Band* band, const BandStrip* strips,
) noexcept nogil:
    cdef Py_ssize_t itemsize = get_itemsize(dtype, band.horizontal.input.itemsize), input_offset, output_offset = 0
    cdef Py_ssize_t store_bytes = LANES * get_itemsize(output_dtype, band.horizontal.output.itemsize)
    cdef Py_ssize_t input_stride = band.input_stride, output_stride = band.output_stride
    cdef Py_ssize_t prefetch_stride = band.prefetch_stride
    cdef const char* next_input = strips[0].next_input
    cdef const char* next_output = strips[0].next_output
    cdef Py_ssize_t[STRIP_UNROLL] low_counts, high_counts, output_counts
    cdef const char* inputs[STRIP_UNROLL]
    cdef char* outputs[STRIP_UNROLL]
    cdef PermuteTaps taps[STRIP_UNROLL]
    cdef vec rings[STRIP_UNROLL][MAX_FUSED_TAPS]
    cdef Accumulator results[STRIP_UNROLL]
    cdef const BandRow* row = &band.rows[0]
    cdef const BandRow* end = row + band.row_count
    cdef int j, k, remaining_count
    for j in range(STRIP_UNROLL):
        inputs[j], outputs[j] = strips[j].input, strips[j].output
        output_counts[j] = clamp_lane_count(is_full_vector, strips[j].writable_count)
        low_counts[j] = clamp_lane_count(is_full_vector, strips[j].readable_count)
        high_counts[j] = clamp_lane_count(is_full_vector, strips[j].readable_count - LANES)
        load_permute_taps(&taps[j], tap_count, strips[j].tap_vectors)
        for k in range(tap_count):
            rings[j][k] = v.splat(0)
    while row < end:
        remaining_count, input_offset = row.new_row_count, row.input_offset
        while remaining_count:
            # Unrolled by hand: GCC does not unroll a loop that may call a partial load, and then spills `rings`.
            reduce_row_into_ring(op, tap_count, uses_two_vectors, dtype, &taps[0], inputs[0] + input_offset, itemsize,
                                 low_counts[0], high_counts[0], rings[0])
            reduce_row_into_ring(op, tap_count, uses_two_vectors, dtype, &taps[1], inputs[1] + input_offset, itemsize,
                                 low_counts[1], high_counts[1], rings[1])
            for j in range(STRIP_UNROLL):
                if j == 0 or VECTOR_BYTES * (1 + uses_two_vectors) >= CACHE_LINE and dtype != DTypeCode.UINT8:
                    v.prefetch(next_input + j * CACHE_LINE)
                if uses_two_vectors and is_full_vector and dtype == get_compute_dtype() and VECTOR_BYTES == CACHE_LINE:
                    v.prefetch(next_input + (STRIP_UNROLL + j) * CACHE_LINE)
            remaining_count -= 1
            input_offset, next_input = input_offset + input_stride, next_input + prefetch_stride
        for j in range(STRIP_UNROLL):
            results[j].value = splat_identity(op)
        if tap_count == 1 and op != ReduceOp.SUM:
            for j in range(STRIP_UNROLL):
                results[j].value = rings[j][0]
        elif row.unused_tap_mask:
            reduce_rings(op, tap_count, row.unused_tap_mask, row, rings, results)
        else:
            reduce_rings(op, tap_count, 0, row, rings, results)
        # Lanes beyond the chunk's outputs are stored too, up to the end of the row: the next chunk overwrites them.
        store_elements(outputs[0] + output_offset, results[0].value, output_dtype, output_counts[0])
        store_elements(outputs[1] + output_offset, results[1].value, output_dtype, output_counts[1])
        for j in range(STRIP_UNROLL):
            if j * store_bytes % CACHE_LINE == 0:
                v.prefetch(next_output + j * store_bytes)
        row += 1
        output_offset, next_output = output_offset + output_stride, next_output + STRIP_UNROLL * store_bytes


cdef inline void reduce_band_strips(
    int tap_count, ReduceOp op, bint uses_two_vectors, bint has_full_variant, DTypeCode dtype, DTypeCode output_dtype,
    const Band* band,
) noexcept nogil:
    """With `has_full_variant`, the strips that load and store full vectors get a loop of their own."""
    cdef const BandStrip* pair
    cdef bint is_full_vector
    cdef Py_ssize_t i
    for i from 0 <= i < band.strip_count by STRIP_UNROLL:
        pair = &band.strips[i]
        is_full_vector = (
            min(pair[0].readable_count, pair[1].readable_count) >= (1 + uses_two_vectors) * LANES
            and min(pair[0].writable_count, pair[1].writable_count) >= LANES)
        DISPATCH_BOOL(reduce_strip_pair, has_full_variant and is_full_vector,
                      op, tap_count, uses_two_vectors, dtype, output_dtype, band, pair)


cdef inline void dispatch_band_by_op(
    bint has_full_variant, DTypeCode dtype, DTypeCode output_dtype, const Band* band,
) noexcept nogil:
    cdef Py_ssize_t tap_count = band.horizontal.taps.max_tap_count
    if not is_sum(band.horizontal.op) and not v.HAS_INVALID_FLAG:  # without a NaN check, only one-tap maxima get here
        reduce_band_strips(1, ReduceOp.MAX_IGNORE_NAN, True, False, dtype, output_dtype, band)
    elif band.horizontal.op != ReduceOp.SUM:  # with AVX-512's masks, partial vectors cost almost nothing
        DISPATCH_COUNT(reduce_band_strips, tap_count, 1, MAX_FUSED_TAPS, ReduceOp.MAX_IGNORE_NAN, True,
                       has_full_variant and is_float32_avx_build() and VECTOR_BYTES < 64, dtype, output_dtype, band)
    elif band.table.uses_two_vectors or not has_full_variant:
        DISPATCH_COUNT(reduce_band_strips, tap_count, 1, MAX_FUSED_TAPS,
                       ReduceOp.SUM, True, has_full_variant, dtype, output_dtype, band)
    else:
        DISPATCH_COUNT(reduce_band_strips, tap_count, 1, MAX_FUSED_TAPS,
                       ReduceOp.SUM, False, has_full_variant, dtype, output_dtype, band)


cdef void reduce_band_compute_dtype(const Band* band) noexcept nogil:
    dispatch_band_by_op(True, get_compute_dtype(), get_compute_dtype(), band)


cdef void reduce_band_generic(const Band* band) noexcept nogil:
    dispatch_band_by_op(False, band.horizontal.input.dtype, band.horizontal.output.dtype, band)


cdef void reduce_band_same_dtype(DTypeCode dtype, const Band* band) noexcept nogil:
    if sizeof(compute_t) == 4 and dtype == DTypeCode.UINT8:
        dispatch_band_by_op(True, DTypeCode.UINT8, DTypeCode.UINT8, band)
    elif is_float32_avx_build() and dtype == DTypeCode.FLOAT16:
        dispatch_band_by_op(True, DTypeCode.FLOAT16, DTypeCode.FLOAT16, band)
    elif is_float32_avx_build() and dtype == DTypeCode.UINT16:
        dispatch_band_by_op(False, DTypeCode.UINT16, DTypeCode.UINT16, band)
    else:
        reduce_band_generic(band)


cdef void reduce_band_mixed_dtypes(DTypeCode dtype, DTypeCode output_dtype, const Band* band) noexcept nogil:
    if is_float32_avx_build() and dtype == DTypeCode.FLOAT16 and output_dtype == get_compute_dtype():
        dispatch_band_by_op(False, DTypeCode.FLOAT16, get_compute_dtype(), band)
    elif is_float32_avx_build() and dtype == DTypeCode.UINT8 and output_dtype == get_compute_dtype():
        dispatch_band_by_op(False, DTypeCode.UINT8, get_compute_dtype(), band)
    elif is_float32_avx_build() and dtype == get_compute_dtype():
        dispatch_band_by_op(False, get_compute_dtype(), output_dtype, band)
    else:
        reduce_band_generic(band)


cdef void dispatch_band_by_dtype(Band* band, Py_ssize_t strip_count) noexcept nogil:
    cdef DTypeCode dtype = band.horizontal.input.dtype, output_dtype = band.horizontal.output.dtype
    band.strip_count = strip_count
    if strip_count % STRIP_UNROLL:  # an odd strip pairs with itself
        band.strips[strip_count] = band.strips[strip_count - 1]
    if dtype != output_dtype:
        reduce_band_mixed_dtypes(dtype, output_dtype, band)
    elif dtype != get_compute_dtype():
        reduce_band_same_dtype(dtype, band)
    else:
        reduce_band_compute_dtype(band)


cdef bint build_band_rows(const AxisReduction* vertical, Py_ssize_t first_row, Band* band) noexcept nogil:
    """Fill `band.rows`. Return False if the taps of an output row span more input rows than the ring holds."""
    cdef Py_ssize_t i, k, slot, tap_count, ring_size = band.horizontal.taps.max_tap_count, newest_row = -1 - ring_size
    cdef Taps taps
    cdef BandRow* row
    for i in range(band.row_count):
        row, taps = &band.rows[i], slice_taps(&vertical.taps, first_row + i, 1)
        tap_count, row.new_row_count, row.unused_tap_mask = taps.counts[0], 0, (1 << ring_size) - 1
        if tap_count and not newest_row - ring_size < taps.indices[0] <= taps.indices[tap_count - 1] <= newest_row:
            if not 0 <= taps.indices[tap_count - 1] - taps.indices[0] < ring_size:
                return False
            row.new_row_count = min(ring_size, taps.indices[tap_count - 1] + 1)
            if taps.indices[0] > newest_row - ring_size:  # the window starts in the ring, or below it
                row.new_row_count = min(row.new_row_count, taps.indices[tap_count - 1] - newest_row)
            newest_row = taps.indices[tap_count - 1]
        row.input_offset = (newest_row + 1 - row.new_row_count) * vertical.input.axis_stride
        for k in range(tap_count):
            slot = taps.indices[k] - newest_row + ring_size - 1
            row.weights[slot] = <compute_t>taps.weights[k]
            row.unused_tap_mask ^= 1 << slot
    return True


cdef void reduce_band(const AxisReduction* vertical, Py_ssize_t first_row, Band* band) noexcept nogil:
    """Reduce the band in every plane. The last strip of one plane may pair with the first of the next."""
    cdef const AxisReduction* horizontal = band.horizontal
    cdef Py_ssize_t plane, i, _, input_offset, output_offset, strip_count = 0, prefetch_row_count = 1
    cdef Py_ssize_t input_itemsize = horizontal.input.itemsize, output_itemsize = horizontal.output.itemsize
    cdef Py_ssize_t tap_count = horizontal.taps.max_tap_count, row_count = band.row_count
    cdef const Chunk* chunk
    cdef BandStrip origin  # the start of the band's rows in the current plane
    band.prefetch_stride = band.input_stride
    if has_contiguous_rows(vertical):
        band.prefetch_stride = ceil_div(STRIP_UNROLL * band.input_stride, count_chunks(band.table, tap_count))
        prefetch_row_count = 0
        for i in range(row_count):
            prefetch_row_count += band.rows[i].new_row_count
    origin.readable_count = horizontal.input_size * horizontal.inner_size
    origin.writable_count = horizontal.taps.output_count * horizontal.inner_size
    for plane in range(vertical.outer_size):
        origin.input = get_address(&vertical.input, plane, 0, 0)
        origin.output = get_address(&vertical.output, plane, first_row, 0)
        if plane + 1 < vertical.outer_size:
            origin.next_input = origin.input + band.rows[0].input_offset + vertical.input.outer_stride
            origin.next_output = origin.output + vertical.output.outer_stride
        else:
            origin.next_input = origin.input + band.rows[row_count - 1].input_offset
            origin.next_output = origin.output + row_count * band.output_stride
        for i in range(band.table.chunk_count):
            chunk = get_chunk(band.table, tap_count, i)
            input_offset, output_offset = chunk.input_offset, chunk.output_offset
            for _ in range(chunk.repeat_count):
                band.strips[strip_count] = BandStrip(
                    <const char*>chunk + VECTOR_BYTES,
                    origin.input + input_offset * input_itemsize, origin.output + output_offset * output_itemsize,
                    origin.readable_count - input_offset, origin.writable_count - output_offset,
                    origin.next_input + input_offset * input_itemsize * prefetch_row_count,
                    origin.next_output + output_offset * output_itemsize * row_count)
                input_offset, output_offset = input_offset + chunk.input_step, output_offset + chunk.output_count
                strip_count += 1
                if strip_count == MAX_BAND_STRIPS:
                    dispatch_band_by_dtype(band, strip_count)
                    strip_count = 0
    dispatch_band_by_dtype(band, strip_count)


cdef bint fused_horizontal_first(FusedReduction fused) noexcept nogil:
    """For any dtypes. `vertical` has no more taps than `horizontal`."""
    cdef const AxisReduction* vertical = fused.vertical
    cdef Py_ssize_t first_row = 0, band_count, fitting_row_count = BAND_BYTES // max(1, vertical.output.axis_stride)
    cdef Py_ssize_t max_row_count = max(<Py_ssize_t>MIN_BAND_ROWS, min(<Py_ssize_t>MAX_BAND_ROWS, fitting_row_count))
    cdef Band band
    if has_set_conflicts(vertical.output.axis_stride):
        max_row_count = MIN_BAND_ROWS // 2
    band.horizontal, band.table = fused.horizontal, fused.table
    band.input_stride, band.output_stride = vertical.input.axis_stride, vertical.output.axis_stride
    for band_count in range(ceil_div(vertical.taps.output_count, max_row_count), 0, -1):
        band.row_count = ceil_div(vertical.taps.output_count - first_row, band_count)
        if not build_band_rows(vertical, first_row, &band):
            return False
        reduce_band(vertical, first_row, &band)
        first_row += band.row_count
    return True
