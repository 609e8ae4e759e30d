# Finds the first maximum of each small 2-D window, and its index, for planar and for channels-last images.
#
# With `has_index_output`, the maxima go to the output tensor, in the input's dtype, and int64 indices go to
# `vertical.index_output`. Otherwise they go to `vertical.output`, in the compute dtype, and its index plane.


cdef enum:
    ARGMAX_GROUP_BYTES = 16 << 10


cdef inline void store_value_and_index(
    bint has_index_output, DTypeCode dtype, const AxisReduction* vertical, IndexOutput indices, Accumulator best,
    Py_ssize_t offset, Py_ssize_t channel, bint is_channels_last, Py_ssize_t prefetch_distance, Py_ssize_t lane_count,
) noexcept nogil:
    """`offset` and `prefetch_distance` are bytes of `vertical.output`. `indices` is a copy: stores cannot alias it."""
    cdef Py_ssize_t index_scale = 8 // get_itemsize(dtype, 2)  # bytes of indices per byte of values
    cdef char* output = vertical.output.data + offset
    if not has_index_output:
        store_result(ReduceOp.ARGMAX, best, output, get_compute_dtype(), vertical.output.index_plane_offset, lane_count)
        return
    store_elements(output, best.value, dtype, lane_count)
    v.store_widened(
        indices.data + offset * index_scale, v.to_bits(best.index),
        indices.first_index + channel * indices.channel_stride, indices.channel_stride * is_channels_last, lane_count)
    v.prefetch(output + prefetch_distance)
    prefetch_bytes(indices.data + (offset + prefetch_distance) * index_scale, 8 * LANES)


cdef inline void argmax_column(
    bint is_full_vector, int tap_count, bint has_index_output, const AxisReduction* vertical,
    const AxisReduction* horizontal, const Chunk* chunk, Py_ssize_t plane, Py_ssize_t first_row, Py_ssize_t end_row,
) noexcept nogil:
    cdef LaneCounts valid = count_valid_lanes(is_full_vector, horizontal, chunk.input_offset, chunk.output_offset)
    cdef Py_ssize_t row, k, input_row, window_height, row_count = end_row - first_row
    cdef Py_ssize_t input_stride = vertical.input.axis_stride, output_stride = vertical.output.axis_stride
    cdef Py_ssize_t prefetch_distance = row_count * vertical.input_size // vertical.taps.output_count * input_stride
    cdef Py_ssize_t output_offset = plane * vertical.output.outer_stride + chunk.output_offset * sizeof(compute_t)
    cdef const char* strip = get_address(&vertical.input, plane, 0, 0) + chunk.input_offset * sizeof(compute_t)
    cdef IndexOutput indices = vertical.index_output[0] if has_index_output else IndexOutput(NULL, 0, 0)
    cdef const char* input
    cdef Accumulator best, row_best
    cdef PermuteTaps taps
    load_permute_taps(&taps, tap_count, <const char*>chunk + VECTOR_BYTES)
    for row in range(first_row, end_row):
        window_height = vertical.taps.counts[row]
        for k in range(MAX_FUSED_TAPS):
            if k and k >= window_height:
                break
            input_row = vertical.taps.indices[row * vertical.taps.max_tap_count + k]
            input = strip + input_row * input_stride
            v.prefetch(input + prefetch_distance)
            v.prefetch(input + prefetch_distance + VECTOR_BYTES)
            row_best = reduce_permuted(ReduceOp.ARGMAX_IGNORE_NAN, tap_count, True, &taps,
                                       v.force_register(v.load_partial(input, valid.low_count)),
                                       v.force_register(v.load_partial(input + VECTOR_BYTES, valid.high_count)))
            row_best.index = v.from_bits(
                v.add_int(v.to_bits(row_best.index), v.splat_int(<index_t>(input_row * vertical.index_stride))))
            best = merge_accumulators(ReduceOp.ARGMAX_IGNORE_NAN, best, row_best) if k else row_best
        store_value_and_index(
            has_index_output, get_compute_dtype(), vertical, indices, best, output_offset + row * output_stride, plane,
            False, row_count * output_stride, valid.output_count)


cdef inline void argmax_planes(int tap_count, bint has_index_output, FusedReduction fused) noexcept nogil:
    cdef AxisReduction vertical = fused.vertical[0]  # a local copy, which stores cannot alias
    cdef Py_ssize_t plane_bytes = vertical.input_size * vertical.inner_size * vertical.input.itemsize, plane, row, end
    cdef Py_ssize_t i, max_row_count = max(4, ARGMAX_GROUP_BYTES * vertical.taps.output_count // plane_bytes)
    cdef const Chunk* chunk
    for plane in range(vertical.outer_size):
        for row from 0 <= row < vertical.taps.output_count by max_row_count:
            end = min(row + max_row_count, vertical.taps.output_count)
            for i in range(fused.table.chunk_count):
                chunk = get_chunk(fused.table, tap_count, i)
                DISPATCH_BOOL(argmax_column, is_interior_chunk(chunk, fused.horizontal, 2 * LANES),
                              tap_count, has_index_output, &vertical, fused.horizontal, chunk, plane, row, end)


cdef bint fused_argmax(FusedReduction fused) noexcept nogil:
    """The input has the compute dtype."""
    if has_empty_window(fused.vertical) or fused.vertical.index_output and fused.horizontal.inner_size > 1:
        return False
    if fused.vertical.index_output:
        DISPATCH_COUNT(argmax_planes, fused.horizontal.taps.max_tap_count, 1, MAX_FUSED_TAPS, True, fused)
    else:
        DISPATCH_COUNT(argmax_planes, fused.horizontal.taps.max_tap_count, 1, MAX_FUSED_TAPS, False, fused)
    return True


cdef inline Py_ssize_t get_clamped_tap(const Taps* taps, Py_ssize_t output_index, int k) noexcept nogil:
    """Return the input index of tap `k`, or of the last tap if there are fewer. A repeated tap changes no maximum."""
    return taps.indices[output_index * taps.max_tap_count + min(k, taps.counts[output_index] - 1)]


cdef inline void argmax_pixel_row(
    int window_size, bint has_index_output, DTypeCode dtype, const AxisReduction* vertical,
    const AxisReduction* horizontal, Py_ssize_t plane, Py_ssize_t row,
) noexcept nogil:
    """Treat every window as a square of `window_size` by `window_size` taps."""
    cdef const char* rows[MAX_FUSED_TAPS]
    cdef Py_ssize_t column_offsets[MAX_FUSED_TAPS]
    cdef ivec row_indices[MAX_FUSED_TAPS]  # an index is the sum of its row's term and its column's
    cdef vec column_indices[MAX_FUSED_TAPS]
    cdef Py_ssize_t i, unclamped_channel, channel, input_index, output_width = horizontal.taps.output_count
    cdef Py_ssize_t itemsize = get_itemsize(dtype, 2)
    cdef Py_ssize_t output_itemsize = itemsize if has_index_output else sizeof(compute_t)
    cdef Py_ssize_t offset = plane * vertical.output.outer_stride + row * vertical.output.axis_stride
    cdef Py_ssize_t window_stride = ceil_div(horizontal.input_size, output_width) * horizontal.input.axis_stride
    # A whole number of windows, so that no prefetch hits a pixel of the current window.
    cdef Py_ssize_t prefetch_distance = round_up(2 * STREAM_PREFETCH_BYTES, window_stride)
    cdef IndexOutput indices = vertical.index_output[0] if has_index_output else IndexOutput(NULL, 0, 0)
    cdef const char* input
    cdef Accumulator best, row_best, x
    cdef int j, k
    for k in range(window_size):
        input_index = get_clamped_tap(&vertical.taps, row, k)
        rows[k] = get_address(&vertical.input, plane, input_index, 0)
        row_indices[k] = v.splat_int(<index_t>(input_index * vertical.index_stride))
    for i in range(output_width):
        for j in range(window_size):
            input_index = get_clamped_tap(&horizontal.taps, i, j)
            column_offsets[j] = input_index * horizontal.input.axis_stride
            column_indices[j] = v.from_bits(v.splat_int(<index_t>(input_index * horizontal.index_stride)))
        for unclamped_channel from 0 <= unclamped_channel < horizontal.inner_size by LANES:
            channel = min(unclamped_channel, horizontal.inner_size - LANES)
            for k in range(window_size):
                for j in range(window_size):
                    input = rows[k] + channel * itemsize + column_offsets[j]
                    if k >= window_size - 2 and j >= window_size - 2 or window_size == 4:
                        v.prefetch(input + prefetch_distance)
                    x.value, x.index = v.force_register(load_converted(input, dtype, LANES)), column_indices[j]
                    row_best = merge_accumulators(ReduceOp.ARGMAX_IGNORE_NAN, row_best, x) if j else x
                row_best.index = v.from_bits(v.add_int(v.to_bits(row_best.index), row_indices[k]))
                best = merge_accumulators(ReduceOp.ARGMAX_IGNORE_NAN, best, row_best) if k else row_best
            store_value_and_index(has_index_output, dtype, vertical, indices, best, offset + channel * output_itemsize,
                                  channel, True, STREAM_PREFETCH_BYTES, LANES)
        offset += horizontal.output.axis_stride


cdef inline void argmax_images(bint has_index_output, DTypeCode dtype, FusedReduction fused) noexcept nogil:
    cdef AxisReduction vertical = fused.vertical[0], horizontal = fused.horizontal[0]  # stores cannot alias copies
    cdef Py_ssize_t plane, row, window_size = max(2, vertical.taps.max_tap_count, horizontal.taps.max_tap_count)
    for plane in range(vertical.outer_size):
        for row in range(vertical.taps.output_count):
            DISPATCH_COUNT(argmax_pixel_row, window_size, 2, MAX_FUSED_TAPS,
                           has_index_output, dtype, &vertical, &horizontal, plane, row)


cdef inline void dispatch_argmax_by_dtype(bint has_index_output, FusedReduction fused) noexcept nogil:
    if sizeof(compute_t) == 4 and fused.vertical.input.dtype == DTypeCode.FLOAT16:
        argmax_images(has_index_output, DTypeCode.FLOAT16, fused)
    elif sizeof(compute_t) == 4 and fused.vertical.input.dtype == DTypeCode.BFLOAT16:
        argmax_images(has_index_output, DTypeCode.BFLOAT16, fused)
    else:
        argmax_images(has_index_output, get_compute_dtype(), fused)


cdef bint fused_argmax_channels_last(FusedReduction fused) noexcept nogil:
    """For pixels of at least LANES channels, in the compute dtype or, if that is float32, a 16-bit float."""
    if has_empty_window(fused.vertical) or has_empty_window(fused.horizontal):
        return False
    DISPATCH_BOOL(dispatch_argmax_by_dtype, fused.vertical.index_output != NULL, fused)
    return True
