# Fuses two `reduce_vertical` calls, for pixels of many channels.
#
# A tile of channels at a time runs along a segment of an output row. Each input column is reduced once, and stays in
# registers for all the output pixels that read it.


cdef enum:
    MAX_TILE_VECTORS = 4
    MAX_SEGMENT_PIXELS = 24  # each segment reduces again the input columns that it shares with the previous one
    SEGMENT_BYTES = 6144  # of output, where windows overlap little
    MAX_BATCH_PIXELS = 12 * MAX_SEGMENT_PIXELS  # output pixels whose taps are prepared at a time

# The registers hold the latest input columns. The taps of an output pixel are the last `tap_count` of them.
cdef struct OutputPixel:
    Py_ssize_t column_offsets[MAX_FUSED_TAPS]  # in bytes, of the input columns that it adds to the registers
    compute_t weights[MAX_FUSED_TAPS]  # the newest column's first
    int new_column_count, tap_count

cdef struct ChannelTile:
    vec vectors[MAX_TILE_VECTORS]

cdef struct RowSegment:
    OutputRow row
    const OutputPixel* pixels
    char* output
    Py_ssize_t pixel_count, max_pixel_count, output_stride, channel_count
    Py_ssize_t input_prefetch_bytes, output_prefetch_bytes  # prefetch distances
    int window_height, window_width  # vertical and horizontal tap counts
    int cached_row_count  # input rows that the previous output row has brought into the cache


cdef inline ChannelTile accumulate_tile_row(
    ReduceOp op, DTypeCode dtype, int vector_count, bint is_first, ChannelTile tile, vec weight, const char* input,
) noexcept nogil:
    cdef vec x
    cdef int j
    for j in range(vector_count):
        x = load_converted(input + j * LANES * get_itemsize(dtype, 0), dtype, LANES)
        tile.vectors[j] = (
            init_accumulator(op, weight, x, x).value if is_first else accumulate_value(op, tile.vectors[j], weight, x))
    return tile


cdef inline ChannelTile accumulate_tile_column(
    ReduceOp op, int vector_count, ChannelTile tile, compute_t weight, ChannelTile column,
) noexcept nogil:
    cdef int j
    for j in range(vector_count):
        tile.vectors[j] = accumulate_value(op, tile.vectors[j], v.splat(weight), column.vectors[j])
    return tile


cdef inline ChannelTile create_tile(vec value) noexcept nogil:
    cdef ChannelTile tile
    tile.vectors[0] = tile.vectors[1] = tile.vectors[2] = tile.vectors[3] = value
    return tile


cdef inline void reduce_segment_tile(
    ReduceOp op, DTypeCode dtype, int window_height, int window_width, int vector_count, const RowSegment* segment,
    Py_ssize_t first_channel,
) noexcept nogil:
    """The taps are unrolled by hand, because the compiler does not keep a 2-D array in registers."""
    cdef Py_ssize_t itemsize = get_itemsize(dtype, 0), tile_bytes = vector_count * LANES * itemsize
    cdef Py_ssize_t output_stride = segment.output_stride, prefetch_distance = segment.input_prefetch_bytes
    cdef Py_ssize_t i, offset, channel_offset = first_channel * itemsize
    cdef const OutputPixel* pixel = segment.pixels
    cdef const OutputPixel* end = pixel + segment.pixel_count
    cdef char* output = segment.output + channel_offset
    cdef const char* next_output = segment.output + segment.output_prefetch_bytes + segment.pixel_count * channel_offset
    cdef const char* inputs[MAX_FUSED_TAPS]
    cdef vec weights[MAX_FUSED_TAPS]
    cdef ChannelTile newest = create_tile(v.splat(0)), second = newest, third = newest, fourth = newest, result
    cdef int j, k, cached_row_count = segment.cached_row_count
    for k in range(window_height):
        inputs[k], weights[k] = segment.row.inputs[k] + channel_offset, v.splat(segment.row.weights[k])
    while pixel < end:
        i = 0
        while i < pixel.new_column_count:
            fourth, third, second = third, second, newest
            offset = pixel.column_offsets[i]
            newest = accumulate_tile_row(op, dtype, vector_count, True, newest, weights[0], inputs[0] + offset)
            if window_height > 1:
                newest = accumulate_tile_row(op, dtype, vector_count, False, newest, weights[1], inputs[1] + offset)
            if window_height > 2:
                newest = accumulate_tile_row(op, dtype, vector_count, False, newest, weights[2], inputs[2] + offset)
            if window_height > 3:
                newest = accumulate_tile_row(op, dtype, vector_count, False, newest, weights[3], inputs[3] + offset)
            if cached_row_count < window_height:
                prefetch_bytes(inputs[window_height - 1] + offset + prefetch_distance, tile_bytes)
            if cached_row_count < window_height - 1 and window_height > 1:
                prefetch_bytes(inputs[window_height - 2] + offset + prefetch_distance, tile_bytes)
            if cached_row_count < window_height - 2 and window_height > 2:
                prefetch_bytes(inputs[window_height - 3] + offset + prefetch_distance, tile_bytes)
            if cached_row_count == 0 and window_height > 3:
                prefetch_bytes(inputs[0] + offset + prefetch_distance, tile_bytes)
            i += 1
        result = create_tile(splat_identity(op))
        if window_width > 3 and pixel.tap_count > 3:
            result = accumulate_tile_column(op, vector_count, result, pixel.weights[3], fourth)
        if window_width > 2 and pixel.tap_count > 2:
            result = accumulate_tile_column(op, vector_count, result, pixel.weights[2], third)
        if pixel.tap_count > 1:
            result = accumulate_tile_column(op, vector_count, result, pixel.weights[1], second)
        if pixel.tap_count:
            result = accumulate_tile_column(op, vector_count, result, pixel.weights[0], newest)
        for j in range(vector_count):
            store_elements(output + j * LANES * itemsize, result.vectors[j], dtype, LANES)
        prefetch_bytes(next_output, tile_bytes)
        pixel, output, next_output = pixel + 1, output + output_stride, next_output + tile_bytes


cdef inline void reduce_row_segment(
    int window_width, int window_height, ReduceOp op, DTypeCode dtype, const RowSegment* segment,
) noexcept nogil:
    """Reduce all channels, in tiles of decreasing size. The last tile may overlap the previous one."""
    cdef Py_ssize_t channel = 0, channel_count = segment.channel_count
    cdef bint fits_registers = dtype == get_compute_dtype() and (
        VECTOR_BYTES == 64 or is_float32_avx_build() and window_width <= 2)
    while fits_registers and channel_count >= MAX_TILE_VECTORS * LANES and channel_count - channel > 2 * LANES:
        reduce_segment_tile(op, dtype, window_height, window_width, MAX_TILE_VECTORS, segment,
                            min(channel, channel_count - MAX_TILE_VECTORS * LANES))
        channel += MAX_TILE_VECTORS * LANES
    while channel_count >= 2 * LANES and channel_count - channel > LANES:
        reduce_segment_tile(op, dtype, window_height, window_width, 2, segment, min(channel, channel_count - 2 * LANES))
        channel += 2 * LANES
    while channel < channel_count:
        reduce_segment_tile(op, dtype, window_height, window_width, 1, segment, min(channel, channel_count - LANES))
        channel += LANES


cdef inline void dispatch_segment_by_width(
    int window_height, ReduceOp op, DTypeCode dtype, const RowSegment* segment,
) noexcept nogil:
    DISPATCH_COUNT(reduce_row_segment, segment.window_width, 2, MAX_FUSED_TAPS, window_height, op, dtype, segment)


cdef inline void dispatch_segment_by_height(ReduceOp op, DTypeCode dtype, const RowSegment* segment) noexcept nogil:
    DISPATCH_COUNT(dispatch_segment_by_width, segment.window_height, 1, MAX_FUSED_TAPS, op, dtype, segment)


cdef void reduce_segment_sum(const RowSegment* segment) noexcept nogil:
    dispatch_segment_by_height(ReduceOp.SUM, get_compute_dtype(), segment)


cdef void reduce_segment_max(const RowSegment* segment) noexcept nogil:
    dispatch_segment_by_height(ReduceOp.MAX_IGNORE_NAN, get_compute_dtype(), segment)


cdef void reduce_subword_segment_sum(DTypeCode dtype, const RowSegment* segment) noexcept nogil:
    if dtype == DTypeCode.UINT8:
        dispatch_segment_by_height(ReduceOp.SUM, DTypeCode.UINT8, segment)
    else:
        dispatch_segment_by_height(ReduceOp.SUM, DTypeCode.FLOAT16, segment)


cdef void reduce_subword_segment_max(DTypeCode dtype, const RowSegment* segment) noexcept nogil:
    if dtype == DTypeCode.UINT8:
        dispatch_segment_by_height(ReduceOp.MAX_IGNORE_NAN, DTypeCode.UINT8, segment)
    else:
        dispatch_segment_by_height(ReduceOp.MAX_IGNORE_NAN, DTypeCode.FLOAT16, segment)


cdef inline int count_shared_taps(const Taps* taps, Py_ssize_t output_index) noexcept nogil:
    """Count the first taps of output `output_index` that are also the last taps of the previous output."""
    cdef const int* indices = taps.indices + output_index * taps.max_tap_count
    cdef int count, k, previous_count = taps.counts[output_index - 1]
    for count in range(min(taps.counts[output_index], previous_count), 0, -1):
        k = 0
        while k < count and indices[k] == (indices - taps.max_tap_count)[previous_count - count + k]:
            k += 1
        if k == count:
            return count
    return 0


cdef void build_output_pixels(
    const Taps* taps, Py_ssize_t input_stride, Py_ssize_t segment_size, OutputPixel* pixels,
) noexcept nogil:
    """Fill `pixels` for all outputs of `taps`. Each segment of `segment_size` pixels starts with empty registers."""
    cdef Py_ssize_t i, k, shared_count
    for i in range(taps.output_count):
        shared_count = count_shared_taps(taps, i) if i % segment_size else 0
        pixels[i].tap_count, pixels[i].new_column_count = taps.counts[i], taps.counts[i] - shared_count
        for k in range(pixels[i].tap_count):
            pixels[i].weights[pixels[i].tap_count - 1 - k] = <compute_t>taps.weights[i * taps.max_tap_count + k]
        for k in range(pixels[i].new_column_count):
            pixels[i].column_offsets[k] = taps.indices[i * taps.max_tap_count + shared_count + k] * input_stride


cdef void reduce_pixel_batch(
    const AxisReduction* vertical, Py_ssize_t plane, Py_ssize_t row, const OutputPixel* pixels, Py_ssize_t first_pixel,
    Py_ssize_t pixel_count, RowSegment* segment,
) noexcept nogil:
    """Reduce `pixel_count` pixels of the output row `row`, from `first_pixel` on, one segment at a time."""
    cdef Py_ssize_t i
    build_output_row(vertical, plane, row, &segment.row)
    segment.window_height = vertical.taps.counts[row]
    segment.cached_row_count = count_shared_taps(&vertical.taps, row) if row else 0
    for i from 0 <= i < pixel_count by segment.max_pixel_count:
        segment.pixels, segment.pixel_count = pixels + i, min(segment.max_pixel_count, pixel_count - i)
        segment.output = segment.row.output + (first_pixel + i) * segment.output_stride
        if is_float32_avx_build() and vertical.input.dtype != get_compute_dtype():
            (reduce_subword_segment_sum if is_sum(vertical.op) else reduce_subword_segment_max)(
                vertical.input.dtype, segment)
        elif is_sum(vertical.op):
            reduce_segment_sum(segment)
        elif v.HAS_INVALID_FLAG:
            reduce_segment_max(segment)


cdef inline Py_ssize_t compute_segment_pixel_count(const AxisReduction* horizontal) noexcept nogil:
    """Measured: short segments, which access memory almost sequentially, are 1.2 times as fast on 512 channels."""
    cdef Py_ssize_t count = SEGMENT_BYTES // (horizontal.inner_size * horizontal.input.itemsize)
    cdef bint is_overlapping = horizontal.taps.max_tap_count * horizontal.taps.output_count > 2 * horizontal.input_size
    return MAX_SEGMENT_PIXELS if is_overlapping or 3 * count > MAX_SEGMENT_PIXELS else max(2, count & -2)


cdef bint fused_channels_last(FusedReduction fused) noexcept nogil:
    """Input and output share a dtype: the compute dtype, uint8 or float16. A pixel has at least LANES channels."""
    vertical, horizontal = fused.vertical, fused.horizontal
    cdef OutputPixel pixels[MAX_BATCH_PIXELS]
    cdef Py_ssize_t first_pixel, plane, row, output_width = horizontal.taps.output_count
    cdef RowSegment segment
    cdef Taps batch
    if has_empty_window(vertical):
        return False
    segment.output_stride, segment.channel_count = horizontal.output.axis_stride, horizontal.inner_size
    segment.window_width = max(2, horizontal.taps.max_tap_count)
    segment.max_pixel_count = compute_segment_pixel_count(horizontal)
    cdef Py_ssize_t prefetch_count = min(max(segment.max_pixel_count, 4), output_width)  # output pixels
    segment.input_prefetch_bytes = prefetch_count * horizontal.input_size // output_width * horizontal.input.axis_stride
    segment.output_prefetch_bytes = prefetch_count * segment.output_stride
    for first_pixel from 0 <= first_pixel < output_width by MAX_BATCH_PIXELS:
        batch = slice_taps(&horizontal.taps, first_pixel, min(<Py_ssize_t>MAX_BATCH_PIXELS, output_width - first_pixel))
        build_output_pixels(&batch, horizontal.input.axis_stride, segment.max_pixel_count, pixels)
        for plane in range(vertical.outer_size):
            for row in range(vertical.taps.output_count):
                reduce_pixel_batch(vertical, plane, row, pixels, first_pixel, batch.output_count, &segment)
    return True
