# RoiAlign with channels along the vector lanes: a vertical reduction, then a horizontal one.

cdef enum:
    MAX_UNCOMPENSATED_TAPS = 64  # longer sums use Kahan summation
    MAX_PIXEL_VECTORS = 16  # of a channels-last pixel, processed at a time

# Up to MAX_LIVE_ROWS taps, applied at each of `count` positions.
cdef struct TapGroup:
    const char* inputs[MAX_LIVE_ROWS]
    const double* weights
    const int* positions  # NULL for 0, 1, 2, ...
    Py_ssize_t count, input_stride, channel_count, itemsize
    vec* output
    Py_ssize_t output_stride  # in vectors
    bint accumulates  # `output` holds the result of earlier taps
    vec* compensation  # with the layout of `output`, or NULL

# Writes finished planes with non-temporal stores, a chunk at a time, while the next planes are computed.
# If they should stay cached instead, it prefetches the output at the same rate.
cdef struct StreamingWriter:
    const char* input
    char* output
    Py_ssize_t remaining_bytes, chunk_bytes
    bint is_streaming

# Consecutive rows of bins of one box.
cdef struct BinBlock:
    RowCache* cache
    const Box* box
    Py_ssize_t first_row, row_count
    const RoiScratch* scratch
    StreamingWriter* writer


cdef inline void advance_writer(StreamingWriter* writer) noexcept nogil:
    cdef StreamingWriter state = writer[0]
    cdef Py_ssize_t offset
    if state.remaining_bytes < state.chunk_bytes:
        return
    for offset from 0 <= offset < state.chunk_bytes by VECTOR_BYTES:
        if state.is_streaming:
            v.stream(state.output + offset, v.load(state.input + offset))
        else:
            v.prefetch(state.output + offset)
    writer.input += writer.chunk_bytes
    writer.output += writer.chunk_bytes
    writer.remaining_bytes -= writer.chunk_bytes


cdef inline void reduce_group_vector(
    ReduceOp op, int tap_count, DTypeCode dtype, const TapGroup* group, const vec* weights, Py_ssize_t offset,
    Py_ssize_t index, Py_ssize_t lane_count,
) noexcept nogil:
    """Reduce the vector at byte `offset` of each input into `group.output[index]`."""
    cdef Accumulator result
    cdef vec x
    cdef int k
    for k in range(tap_count):
        x = load_elements(group.inputs[k] + offset, dtype, lane_count)
        if op == ReduceOp.WEIGHTED_MAX and not group.weights[k]:  # infinity gives 0, signed as with *_IGNORE_NAN
            x = v.max(v.min(x, v.splat(1)), v.splat(-1))
        result = accumulate_tap(op, result, weights[k], x, x) if k else init_accumulator(op, weights[k], x, x)
    if not group.accumulates:
        group.output[index] = result.value
    elif op != ReduceOp.SUM:
        group.output[index] = v.max_propagate_nan(group.output[index], result.value)
    elif group.compensation:
        group.output[index] = add_compensated(group.output[index], result.value, group.compensation + index)
    else:
        group.output[index] = v.add(group.output[index], result.value)


cdef inline void reduce_tap_group(
    int tap_count, ReduceOp op, bint is_vertical, DTypeCode dtype, bint is_cached, const BinBlock* block,
    const Taps* taps, Py_ssize_t tap, TapGroup* group,
) noexcept nogil:
    """Point `group` at `tap_count` of the `taps`, from index `tap`, and apply them at each of its positions."""
    cdef const Box* box = block.box
    cdef Py_ssize_t i, j, index, offset, vector_count = 1 if is_cached else ceil_div(group.channel_count, LANES)
    cdef vec weights[MAX_LIVE_ROWS]
    if is_vertical:
        get_row_pointers(
            is_cached or block.cache.capacity, block.cache, taps.indices + tap, tap_count, box.begin[2], group.inputs)
    else:
        for j in range(tap_count):
            index = get_sum_index(box, taps, tap + j)
            group.inputs[j] = block.scratch.column_sums + index * vector_count * VECTOR_BYTES
    group.weights = taps.weights + tap
    for j in range(tap_count):
        weights[j] = v.splat(<compute_t>group.weights[j])
    if is_cached and not group.positions:
        index, offset = 0, 0
        while offset != group.count * group.input_stride:
            reduce_group_vector(op, tap_count, dtype, group, weights, offset, index, LANES)
            index, offset = index + group.output_stride, offset + group.input_stride
        return
    cdef Py_ssize_t full_count = 1 if is_cached else group.channel_count // LANES
    cdef Py_ssize_t load_bytes = VECTOR_BYTES if dtype == get_compute_dtype() else LANES * group.itemsize
    for i in range(group.count):
        offset = (group.positions[i] if group.positions else i) * group.input_stride
        for j in range(full_count):
            reduce_group_vector(
                op, tap_count, dtype, group, weights, offset + j * load_bytes, i * group.output_stride + j, LANES)
        if not is_cached and group.channel_count % LANES:
            reduce_group_vector(op, tap_count, dtype, group, weights, offset + full_count * load_bytes,
                                i * group.output_stride + full_count, group.channel_count % LANES)


cdef inline Py_ssize_t get_sum_index(const Box* box, const Taps* columns, Py_ssize_t tap) noexcept nogil:
    """Return the index of a column tap's input among the `box.column_count` column sums."""
    return columns.indices + tap - box.column_indices if box.column_indices else columns.indices[tap]


cdef inline void clear_pixels(vec* pixels, Py_ssize_t count, Py_ssize_t stride, Py_ssize_t vector_count) noexcept nogil:
    cdef Py_ssize_t i, j
    for i in range(count):
        for j in range(vector_count):
            pixels[i * stride + j] = v.splat(0)


cdef inline void reduce_bin_axis(
    ReduceOp op, bint is_vertical, int tap_count, DTypeCode dtype, bint is_cached, BinBlock block,
) noexcept nogil:
    """Reduce map rows into `column_sums` if `is_vertical`, else those into `bin_buffer`. `tap_count` is that of every
    nonempty bin, or 0 if it varies. `is_cached`: rows come from the row cache, so a pixel is exactly one vector."""
    cdef const Box* box = block.box
    cdef Py_ssize_t vector_count = 1 if is_cached else ceil_div(block.cache.channel_count, LANES)
    cdef Py_ssize_t i, tap, count, row_size = box.column_count * vector_count
    cdef Taps taps = slice_taps(&box.rows, block.first_row, block.row_count) if is_vertical else box.columns
    cdef TapGroup group
    group.channel_count = block.cache.channel_count
    if is_vertical:
        group.positions, group.count, group.itemsize = box.column_indices, box.column_count, block.cache.itemsize
        group.input_stride, group.output_stride = VECTOR_BYTES if is_cached else block.cache.pixel_stride, vector_count
    else:
        group.positions, group.count, group.itemsize = NULL, block.row_count, sizeof(compute_t)
        group.input_stride, group.output_stride = row_size * VECTOR_BYTES, taps.output_count * vector_count
    for i in range(taps.output_count):
        if is_cached:
            advance_writer(block.writer)
            prefetch_map_row(block.cache)
        count, tap = taps.counts[i], i * taps.max_tap_count
        group.accumulates, group.compensation = False, NULL
        if is_vertical:
            group.output = <vec*>block.scratch.column_sums + i * row_size
        else:
            group.output = <vec*>block.scratch.bin_buffer + i * vector_count
        if unlikely(not count):
            clear_pixels(group.output, group.count, group.output_stride, vector_count)
        elif tap_count:
            reduce_tap_group(tap_count, op, is_vertical, dtype, is_cached, &block, &taps, tap, &group)
        else:
            if count > MAX_UNCOMPENSATED_TAPS:
                group.compensation = <vec*>block.scratch.aux_buffer
                clear_pixels(group.compensation, group.count, group.output_stride, vector_count)
            while count >= 4:
                reduce_tap_group(4, op, is_vertical, dtype, is_cached, &block, &taps, tap, &group)
                count, tap, group.accumulates = count - 4, tap + 4, True
            if count:
                DISPATCH_COUNT(reduce_tap_group, count, 1, 3, op, is_vertical, dtype, is_cached, &block, &taps, tap,
                               &group)


# Tag dispatch makes each combination of flags a separate function: in a single one, the loops spill registers.
ctypedef char TrueType
ctypedef int FalseType

cdef fused IsVertical:
    TrueType
    FalseType

cdef fused IsSum:
    TrueType
    FalseType

cdef fused IsCached:
    TrueType
    FalseType


cdef void dispatch_bin_axis(IsVertical* vertical, IsSum* sum, IsCached* cached, const BinBlock* block) noexcept nogil:
    cdef const Taps* taps = &block.box.rows if IsVertical is TrueType else &block.box.columns
    cdef ReduceOp op = ReduceOp.SUM if IsSum is TrueType else ReduceOp.WEIGHTED_MAX_IGNORE_NAN
    if IsVertical is TrueType and IsCached is FalseType and block.cache.dtype != get_compute_dtype():
        reduce_bin_axis(op, True, 0, block.cache.dtype, False, block[0])
    elif taps.max_tap_count == 4:
        reduce_bin_axis(op, IsVertical is TrueType, 4, get_compute_dtype(), IsCached is TrueType, block[0])
    elif taps.max_tap_count == 3 and IsSum is TrueType:
        reduce_bin_axis(op, IsVertical is TrueType, 3, get_compute_dtype(), IsCached is TrueType, block[0])
    elif taps.max_tap_count == 2 and IsSum is TrueType:
        reduce_bin_axis(op, IsVertical is TrueType, 2, get_compute_dtype(), IsCached is TrueType, block[0])
    else:
        reduce_bin_axis(op, IsVertical is TrueType, 0, get_compute_dtype(), IsCached is TrueType, block[0])


cdef inline void reduce_bin_block(IsSum* sum, const BinBlock* block) noexcept nogil:
    if block.cache.capacity:
        dispatch_bin_axis(<TrueType*>NULL, sum, <TrueType*>NULL, block)
        dispatch_bin_axis(<FalseType*>NULL, sum, <TrueType*>NULL, block)
    else:
        dispatch_bin_axis(<TrueType*>NULL, sum, <FalseType*>NULL, block)
        dispatch_bin_axis(<FalseType*>NULL, sum, <FalseType*>NULL, block)


cdef void compute_bins(RoiMode mode, const BinBlock* block) noexcept nogil:
    cdef Py_ssize_t i, vector_count = ceil_div(block.cache.channel_count, LANES), width = block.box.columns.output_count
    cdef vec* bins = <vec*>block.scratch.bin_buffer
    if not block.box.column_count:
        clear_pixels(bins, block.row_count * width, vector_count, vector_count)
    elif mode == RoiMode.AVERAGE:
        reduce_bin_block(<TrueType*>NULL, block)
    elif mode == RoiMode.MAX_CORNER:
        if v.clear_invalid_flag():  # ignore NaNs first, and repeat only if there was one
            reduce_bin_block(<FalseType*>NULL, block)
            if not v.test_invalid_flag():
                return
        reduce_bin_axis(ReduceOp.WEIGHTED_MAX, True, 0, block.cache.dtype, False, block[0])
        reduce_bin_axis(ReduceOp.WEIGHTED_MAX, False, 0, get_compute_dtype(), False, block[0])
    else:
        for i in range(block.row_count):
            find_max_samples(
                False, block.cache, block.box, block.first_row + i, bins + i * width, <vec*>block.scratch.aux_buffer)


cdef void store_bins_nchw(const BinBlock* block, const Tensor* pooled, char* output, bint can_stream) noexcept nogil:
    cdef Py_ssize_t bin_count = block.row_count * block.box.columns.output_count, stride = pooled.strides[1]
    cdef Py_ssize_t i, channel, head_bytes, channel_count = block.cache.channel_count
    cdef const vec* bins = <vec*>block.scratch.bin_buffer
    cdef StreamingWriter* writer = block.writer
    cdef char* planes = output
    can_stream = can_stream and stride == bin_count * <Py_ssize_t>sizeof(compute_t)
    if can_stream:
        stream_bytes(writer.output, writer.input, writer.remaining_bytes)
        planes = block.scratch.stream_buffer
    for i from 0 <= i < bin_count by LANES:
        if i + 1 == bin_count and pooled.dtype == get_compute_dtype():  # typical of odd squares: 49 is 3 * 16 + 1
            for channel in range(channel_count):
                (<compute_t*>(planes + channel * stride))[i] = (<const compute_t*>bins)[i * LANES + channel]
        else:
            store_transposed(
                bins + i, min(LANES, bin_count - i), planes + i * pooled.itemsize, stride, pooled.dtype, channel_count)
    if can_stream:
        head_bytes = min(channel_count * stride, -<Py_ssize_t>output & (CACHE_LINE - 1))
        stream_bytes(output, planes, head_bytes)
        writer.input, writer.output = planes + head_bytes, output + head_bytes
        writer.remaining_bytes = channel_count * stride - head_bytes


cdef void store_bins_nhwc(const BinBlock* block, const Tensor* pooled, char* output, bint can_stream) noexcept nogil:
    cdef Py_ssize_t bin, i, channel_count = block.cache.channel_count, stride = pooled.strides[block.cache.rank + 1]
    cdef const vec* bins = <vec*>block.scratch.bin_buffer
    can_stream = can_stream and not (<Py_ssize_t>output | stride | channel_count * sizeof(compute_t)) % VECTOR_BYTES
    for bin in range(block.row_count * block.box.columns.output_count):
        for i from 0 <= i < channel_count by LANES:
            if can_stream:
                v.stream(output + i * sizeof(compute_t), bins[0])
            else:
                store_elements(output + i * pooled.itemsize, bins[0], pooled.dtype, min(LANES, channel_count - i))
            bins += 1
        output += stride


cdef void pool_box(
    const RoiParams* params, const Vertex* vertex, const Tensor* pooled, BinBlock* block, Py_ssize_t channel,
) noexcept nogil:
    cdef const Py_ssize_t* bin_counts = &params.bin_counts[0]
    cdef Py_ssize_t channel_count = block.cache.channel_count, end = get_end_row(params, &vertex.output, bin_counts[1])
    cdef Py_ssize_t pixel_bytes = ceil_div(channel_count, LANES) * VECTOR_BYTES
    cdef Py_ssize_t row_bytes = max(block.box.column_count, bin_counts[2]) * pixel_bytes
    # Planes are fastest to store whole. Channels-last uses smaller blocks, which leave the L1 cache to the map.
    cdef Py_ssize_t capacity_bytes = params.buffer_bytes // 4 if params.channels_last else params.buffer_bytes
    cdef char* box_output = pooled.data + block.box.index * pooled.strides[0] + channel * pooled.strides[1]
    cdef char* output
    block.first_row = get_first_row(params, &vertex.output, bin_counts[1])
    while block.first_row < end:
        block.row_count = end - block.first_row
        if block.row_count * row_bytes > capacity_bytes:
            block.row_count = max(1, capacity_bytes // row_bytes)
        output = box_output + block.first_row * pooled.strides[params.rank]
        if not params.streams_output and block.row_count == bin_counts[0] * bin_counts[1]:
            block.writer.output = output
            block.writer.remaining_bytes = channel_count * pooled.strides[1] + block.writer.chunk_bytes - 1
        compute_bins(params.mode, block)
        if params.channels_last:
            store_bins_nhwc(block, pooled, output, params.streams_output)
        else:
            store_bins_nchw(block, pooled, output, params.streams_output)
        block.first_row += block.row_count


cdef void run_forward(const void* context, const Tensor* tensors, const Vertex* vertex, char* arena) noexcept nogil:
    cdef const RoiParams* params = <const RoiParams*>context
    cdef Py_ssize_t first = vertex.output.begin[0], end = vertex.output.end[0], end_channel = vertex.output.end[1]
    cdef Py_ssize_t height = params.bin_counts[0] * params.bin_counts[1], width = params.bin_counts[2]
    cdef Py_ssize_t chunk_bytes = round_up(ceil_div(height * width * VECTOR_BYTES, height + width), CACHE_LINE)
    cdef Py_ssize_t i, channel, vector_count
    cdef RoiScratch scratch = partition_roi_scratch(params, vertex, arena)
    cdef RowCache cache
    cdef StreamingWriter writer = StreamingWriter(NULL, NULL, 0, chunk_bytes, params.streams_output)
    cdef BinBlock block = BinBlock(&cache, NULL, 0, 0, &scratch, &writer)
    init_row_cache(&cache, params, tensors, vertex, &scratch)
    if params.channels_last:
        for i in range(first, end):
            block.box = load_box(params, i, end, &scratch)
            vector_count = params.buffer_bytes // (max(block.box.column_count, width) * VECTOR_BYTES)
            vector_count = 1 if params.mode == RoiMode.MAX_SAMPLE else min(vector_count, MAX_PIXEL_VECTORS)
            for channel from vertex.output.begin[1] <= channel < end_channel by vector_count * LANES:
                select_channels(&cache, block.box.image, channel, min(vector_count * LANES, end_channel - channel))
                pool_box(params, vertex, &tensors[params.pooled_tensor], &block, channel)
    else:
        cache.single_box = load_box(params, first, end, &scratch) if end - first == 1 else NULL
        for channel from vertex.output.begin[1] <= channel < end_channel by LANES:
            select_channels(&cache, vertex.input.begin[0], channel, min(LANES, end_channel - channel))
            for i in range(first, end):
                block.box = cache.single_box if cache.single_box else load_box(params, i, end, &scratch)
                pool_box(params, vertex, &tensors[params.pooled_tensor], &block, channel)
    if params.streams_output:
        stream_bytes(writer.output, writer.input, writer.remaining_bytes)
        v.fence()
