# Fuses `reduce_vertical` and then `reduce_horizontal`, for few taps.
#
# Each strip of the permute table runs down a group of output rows, while the input of the next group is prefetched.


cdef enum:
    MIN_GROUP_ROWS = 8
    MAX_EXPLICIT_ROWS = 32
    ROW_GROUP_BYTES = 24 << 10
    PACKED_PREFETCH_BYTES = 256  # within the same row; permuting bytes is too slow to benefit from more

cdef enum RowMode:
    EXPLICIT  # each row has its own taps
    EXPLICIT_PACKED  # the same, with a table in LoadFormat.PACKED
    PERIODIC  # the taps of the first row move down by `input_stride` for each further row

cdef struct RowGroup:
    bint is_periodic
    int window_height  # vertical taps of each row
    OutputRow rows[MAX_EXPLICIT_ROWS]
    Py_ssize_t row_count, strip_count, input_stride, output_stride
    RowPrefetcher* prefetcher
    const AxisReduction* horizontal
    const PermuteTable* table

cdef struct GroupStrip:
    const char* tap_vectors
    Py_ssize_t input_offset, output_offset  # in elements
    const char* next_input  # its part of the next group's input, if that is contiguous
    Py_ssize_t prefetch_stride  # bytes of that part to prefetch for each row


cdef inline void prefetch_next_group(Py_ssize_t min_bytes, Py_ssize_t max_bytes, GroupStrip* strip) noexcept nogil:
    """`min_bytes` and `max_bytes` are constant bounds on `strip.prefetch_stride`, so that the loop unrolls."""
    cdef int k
    for k in range((max_bytes + CACHE_LINE - 1) // CACHE_LINE):
        if k * CACHE_LINE < min_bytes or k * CACHE_LINE < strip.prefetch_stride:
            v.prefetch(strip.next_input + k * CACHE_LINE)
    strip.next_input += strip.prefetch_stride


cdef inline void reduce_widened_strip(
    bint is_full_vector, ReduceOp op, RowMode mode, int window_height, int window_width, DTypeCode dtype,
    const AxisReduction* horizontal, const RowGroup* group, GroupStrip strip,
) noexcept nogil:
    cdef Py_ssize_t i, itemsize = get_itemsize(dtype, horizontal.input.itemsize)
    cdef Py_ssize_t input_offset = strip.input_offset * itemsize, output_offset = strip.output_offset * itemsize
    cdef Py_ssize_t input_stride = group.input_stride, output_stride = group.output_stride
    cdef LaneCounts valid = count_valid_lanes(is_full_vector, horizontal, strip.input_offset, strip.output_offset)
    cdef OutputRow row = group.rows[0]
    cdef const char* next_output = row.output + group.row_count * (output_stride + output_offset)
    cdef vec x, y
    cdef vec weights[MAX_FUSED_TAPS]
    cdef Accumulator low, high
    cdef PermuteTaps taps
    cdef int k
    load_permute_taps(&taps, window_width, strip.tap_vectors)
    for k in range(window_height):
        weights[k] = v.splat(row.weights[k])
    for i in range(group.row_count):
        for k in range(window_height):
            if mode == RowMode.EXPLICIT:
                row.inputs[k], weights[k] = group.rows[i].inputs[k], v.splat(group.rows[i].weights[k])
            x = load_elements(row.inputs[k] + input_offset, dtype, valid.low_count)
            y = load_elements(row.inputs[k] + input_offset + LANES * itemsize, dtype, valid.high_count)
            low = accumulate_tap(op, low, weights[k], x, x) if k else init_accumulator(op, weights[k], x, x)
            high = accumulate_tap(op, high, weights[k], y, y) if k else init_accumulator(op, weights[k], y, y)
        prefetch_next_group(2 * LANES * itemsize, 2 * window_height * LANES * itemsize, &strip)
        if itemsize > 1:
            v.prefetch(next_output + i * VECTOR_BYTES)
        x, y = v.force_register(low.value), v.force_register(high.value)
        x = reduce_permuted(op, window_width, True, &taps, x, y).value
        if mode == RowMode.EXPLICIT:
            store_elements(group.rows[i].output + output_offset, x, dtype, valid.output_count)
        else:
            store_elements(row.output + output_offset, x, dtype, valid.output_count)
            input_offset, output_offset = input_offset + input_stride, output_offset + output_stride


cdef inline void reduce_packed_strip(
    bint uses_two_vectors, ReduceOp op, int window_height, int window_width, bint is_full_vector,
    const AxisReduction* horizontal, const RowGroup* group, GroupStrip strip,
) noexcept nogil:
    """For uint8 rows of which few bytes are read: permute the bytes first, and widen only the selected ones."""
    cdef Py_ssize_t i, readable_count = horizontal.input_size * horizontal.inner_size - strip.input_offset
    cdef Py_ssize_t writable_count = horizontal.taps.output_count * horizontal.inner_size - strip.output_offset
    cdef Py_ssize_t low_count = VECTOR_BYTES if is_full_vector else readable_count
    cdef Py_ssize_t high_count = VECTOR_BYTES if is_full_vector else max(0, readable_count - VECTOR_BYTES)
    cdef Py_ssize_t output_count = LANES if is_full_vector else min(LANES, writable_count)
    cdef const char* input
    cdef Accumulator partials[MAX_FUSED_TAPS]  # the vertical reduction of each horizontal tap
    cdef Accumulator result
    cdef PermuteTaps taps
    cdef vec low, high, weight, x
    cdef int j, k
    load_permute_taps(&taps, window_width, strip.tap_vectors)
    if window_width % 2:  # `permute_bytes` takes indices in pairs
        taps.indices[window_width] = taps.indices[0]
    for i in range(group.row_count):
        for k in range(window_height):
            input = group.rows[i].inputs[k] + strip.input_offset
            low = v.force_register(v.load_bytes(input, low_count))
            high = v.force_register(v.load_bytes(input + VECTOR_BYTES, high_count)) if uses_two_vectors else low
            weight = v.splat(group.rows[i].weights[k])
            v.prefetch(input + PACKED_PREFETCH_BYTES)
            for j in range(window_width):
                x = v.permute_bytes(low, high, uses_two_vectors, &taps.indices[j - j % 2], j % 2)
                partials[j] = accumulate_tap(op, partials[j], weight, x, x) if k else init_accumulator(op, weight, x, x)
        if i:  # store one row late, when its long dependency chain has completed
            store_elements(group.rows[i - 1].output + strip.output_offset, result.value, DTypeCode.UINT8, output_count)
        for j in range(window_width):
            x, weight = partials[j].value, taps.weights[j]
            result = accumulate_tap(op, result, weight, x, x) if j else init_accumulator(op, weight, x, x)
    store_elements(
        group.rows[group.row_count - 1].output + strip.output_offset, result.value, DTypeCode.UINT8, output_count)


cdef inline void reduce_group_strips(
    int window_height, int window_width, ReduceOp op, RowMode mode, DTypeCode dtype, const RowGroup* group,
) noexcept nogil:
    cdef const AxisReduction* horizontal = group.horizontal
    cdef bint is_packed = mode == RowMode.EXPLICIT_PACKED, is_contiguous = group.prefetcher.is_contiguous, is_interior
    cdef Py_ssize_t i, _, load_count = 2 * (VECTOR_BYTES if is_packed else LANES)
    cdef Py_ssize_t strip_bytes = ceil_div(count_input_bytes(group.prefetcher, group.row_count), group.strip_count)
    cdef Py_ssize_t prefetch_stride = ceil_div(strip_bytes, group.row_count) if is_contiguous else 0
    cdef GroupStrip strip = GroupStrip(NULL, 0, 0, group.prefetcher.address, prefetch_stride)
    cdef const Chunk* chunk
    for i in range(group.table.chunk_count):
        chunk = get_chunk(group.table, window_width, i)
        is_interior = is_interior_chunk(chunk, horizontal, load_count)
        strip.tap_vectors = <const char*>chunk + VECTOR_BYTES
        strip.input_offset, strip.output_offset = chunk.input_offset, chunk.output_offset
        for _ in range(chunk.repeat_count):
            if not is_contiguous and not is_packed:
                prefetch_rows(group.prefetcher, strip_bytes)
            if is_packed and is_interior:
                DISPATCH_BOOL(reduce_packed_strip, group.table.uses_two_vectors,
                              op, window_height, window_width, True, horizontal, group, strip)
            elif is_packed:
                reduce_packed_strip(True, op, window_height, window_width, False, horizontal, group, strip)
            else:
                DISPATCH_BOOL(reduce_widened_strip, is_interior,
                              op, mode, window_height, window_width, dtype, horizontal, group, strip)
            strip.input_offset += chunk.input_step
            strip.output_offset += chunk.output_count
            strip.next_input += strip.prefetch_stride * group.row_count


cdef inline void dispatch_group_by_height(
    int window_width, ReduceOp op, RowMode mode, DTypeCode dtype, const RowGroup* group,
) noexcept nogil:
    cdef int height = group.window_height, min_height = 2 if mode == RowMode.PERIODIC else 1
    DISPATCH_COUNT(reduce_group_strips, height, min_height, MAX_FUSED_TAPS, window_width, op, mode, dtype, group)


cdef inline void dispatch_group_by_op(RowMode mode, DTypeCode dtype, const RowGroup* group) noexcept nogil:
    cdef Py_ssize_t width = group.horizontal.taps.max_tap_count
    if group.horizontal.op == ReduceOp.SUM:
        DISPATCH_COUNT(dispatch_group_by_height, width, 1, MAX_FUSED_TAPS, ReduceOp.SUM, mode, dtype, group)
    elif v.HAS_INVALID_FLAG:
        DISPATCH_COUNT(dispatch_group_by_height, width, 1, MAX_FUSED_TAPS, ReduceOp.MAX_IGNORE_NAN, mode, dtype, group)


cdef void reduce_uint8_group(const RowGroup* group) noexcept nogil:
    dispatch_group_by_op(RowMode.EXPLICIT, DTypeCode.UINT8, group)


cdef void reduce_packed_group(const RowGroup* group) noexcept nogil:
    dispatch_group_by_op(RowMode.EXPLICIT_PACKED, DTypeCode.UINT8, group)


cdef void reduce_float32_group(const RowGroup* group) noexcept nogil:
    dispatch_group_by_op(RowMode.EXPLICIT, get_compute_dtype(), group)


cdef void reduce_periodic_group(const RowGroup* group) noexcept nogil:
    dispatch_group_by_op(RowMode.PERIODIC, get_compute_dtype(), group)


cdef void flush_group(RowGroup* group) noexcept nogil:
    """Reduce the rows of `group`, and empty it."""
    if not group.row_count:
        return
    if group.is_periodic:
        reduce_periodic_group(group)
    elif group.horizontal.input.dtype == get_compute_dtype():
        reduce_float32_group(group)
    elif group.table.load_format == LoadFormat.PACKED:
        reduce_packed_group(group)
    else:
        reduce_uint8_group(group)
    group.row_count = 0


cdef Span find_periodic_rows(const AxisReduction* vertical, RowGroup* group) noexcept nogil:
    """Return the run of periodic output rows around the middle one, and set up `group` for it. Empty if too short."""
    cdef const Taps* taps = &vertical.taps
    cdef Py_ssize_t middle = taps.output_count // 2, begin = middle, end = middle + 1
    if (taps.output_count < MIN_GROUP_ROWS or vertical.input.dtype != get_compute_dtype()
            or taps.counts[middle] < 2 or not taps.counts[end]):
        return Span(0, 0)
    cdef Py_ssize_t row_shift = taps.indices[end * taps.max_tap_count] - taps.indices[middle * taps.max_tap_count]
    while begin and has_shifted_taps(taps, begin, row_shift):
        begin -= 1
    while has_shifted_taps(taps, end, row_shift):
        end += 1
    group.window_height, group.input_stride = taps.counts[middle], row_shift * vertical.input.axis_stride
    return Span(begin, end) if end - begin >= MIN_GROUP_ROWS else Span(0, 0)


cdef inline Py_ssize_t compute_group_row_count(const AxisReduction* vertical) noexcept nogil:
    cdef Py_ssize_t height = vertical.taps.output_count, itemsize = vertical.input.itemsize
    cdef Py_ssize_t bytes_per_output_row = vertical.inner_size * itemsize * max(1, vertical.input_size // height)
    cdef Py_ssize_t count = max(MIN_GROUP_ROWS * (2 if itemsize == 1 else 1), ROW_GROUP_BYTES // bytes_per_output_row)
    if has_set_conflicts(vertical.input.axis_stride):  # read about 6 input rows per group
        count = max(1, 6 * height // min(vertical.input_size, height * vertical.taps.max_tap_count))
    return max(count, ceil_div(height, max(1, height // count)))  # so that no short group remains


cdef bint fused_vertical_first(FusedReduction fused) noexcept nogil:
    """The input and the output are both float32, or both uint8."""
    vertical, horizontal, table = fused.vertical, fused.horizontal, fused.table
    cdef Py_ssize_t plane, row, max_row_count = compute_group_row_count(vertical)
    cdef Py_ssize_t strip_count = count_chunks(table, horizontal.taps.max_tap_count)
    cdef RowGroup groups[MAX_FUSED_TAPS + 1]  # the periodic rows, then the others by their tap count
    cdef RowGroup* group
    cdef RowPrefetcher prefetcher = create_row_prefetcher(vertical)
    cdef int i
    for i in range(MAX_FUSED_TAPS + 1):
        group = &groups[i]
        group.is_periodic, group.window_height, group.output_stride = i == 0, i, vertical.output.axis_stride
        group.row_count, group.strip_count = 0, strip_count
        group.prefetcher, group.horizontal, group.table = &prefetcher, horizontal, table
    cdef Span periodic = find_periodic_rows(vertical, &groups[0])
    for plane in range(vertical.outer_size):
        row = 0
        while row < vertical.taps.output_count:
            if not vertical.taps.counts[row]:
                return False
            group = &groups[0 if periodic.begin <= row < periodic.end else vertical.taps.counts[row]]
            build_output_row(vertical, plane, row, &group.rows[group.row_count])
            if group.is_periodic:
                group.row_count = periodic.end - row
                if group.row_count >= max_row_count + MIN_GROUP_ROWS:
                    group.row_count = max_row_count
                row += group.row_count
            else:
                group.row_count, row = group.row_count + 1, row + 1
            if group.is_periodic or group.row_count == min(max_row_count, MAX_EXPLICIT_ROWS):
                seek_prefetcher(&prefetcher, plane, row - group.row_count + max_row_count)
                flush_group(group)
    for i in range(1, MAX_FUSED_TAPS + 1):
        seek_prefetcher(&prefetcher, vertical.outer_size - 1, vertical.taps.output_count)
        flush_group(&groups[i])
    return True
