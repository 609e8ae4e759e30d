# The loops whose lanes hold channels, for one point after another.

cdef enum:
    MAX_CHANNEL_VECTORS = 4

# The constants for which the loops are specialized.
cdef struct ChannelVariant:
    int corner_count
    bint is_general  # any dtype; and taps of weight 0 are skipped
    bint computes_dots, scatters


cdef inline vec load_channels(
    ChannelVariant variant, const View* view, const char* address, int vector_index, Py_ssize_t count,
) noexcept nogil:
    if variant.is_general:
        return load_vector(address + vector_index * LANES * view.itemsize, view.dtype, count)
    return v.load_partial(address + vector_index * VECTOR_BYTES, count)


cdef inline vec gather_chunk(
    int vector_count, Py_ssize_t count, ChannelVariant variant, const Block* block, const BlockOperands* operands,
    Py_ssize_t item, Py_ssize_t channel, vec non_finite,
) noexcept nogil:
    """Write `vector_count` vectors of `count` channels of an item. Even and odd corners have separate sums."""
    cdef const char* input = operands.input.data + channel * operands.input.itemsize
    cdef char* output = get_address(&operands.samples, item, 0, 0) + channel * operands.samples.itemsize
    cdef vec sums[2][MAX_CHANNEL_VECTORS]
    cdef Py_ssize_t point, offset
    cdef int corner, j, k
    for j in range(vector_count):
        sums[0][j] = sums[1][j] = v.splat(0)
    for point in range(item * operands.points_per_item, (item + 1) * operands.points_per_item):
        for corner from 0 <= corner < variant.corner_count by 2:
            for k in range(2):
                offset = (corner + k) * block.capacity + point
                if corner + k == variant.corner_count or variant.is_general and not block.weights[offset]:
                    continue
                pixel = input + block.pixels[offset] * operands.input.item_stride
                weight = v.splat(block.weights[offset])
                for j in range(vector_count):
                    sums[k][j] = v.fma(weight, load_channels(variant, &operands.input, pixel, j, count), sums[k][j])
    for j in range(vector_count):
        total = v.add(sums[0][j], sums[1][j])
        non_finite = v.from_bits(v.or_int(v.to_bits(non_finite), v.to_bits(v.sub(total, total))))
        if variant.is_general:
            store_vector(output + j * LANES * operands.samples.itemsize, total, operands.samples.dtype, count)
        elif operands.samples.dtype == get_compute_dtype():
            v.store_partial(output + j * VECTOR_BYTES, total, count)
        else:
            store_other_dtype(output + j * LANES * operands.samples.itemsize, total, operands.samples.dtype, count)
    return non_finite


cdef inline bint gather_items(ChannelVariant variant, const Block* block, BlockOperands operands) noexcept nogil:
    cdef Block arrays = get_block_arrays(block)
    cdef Py_ssize_t item, channel, count
    cdef vec non_finite = v.splat(0)
    for item in range(operands.item_count):
        channel = 0
        prefetch_next_item(&operands, item)
        while not variant.is_general and channel + MAX_CHANNEL_VECTORS * LANES <= operands.channel_count:
            non_finite = gather_chunk(
                MAX_CHANNEL_VECTORS, LANES, variant, &arrays, &operands, item, channel, non_finite)
            channel += MAX_CHANNEL_VECTORS * LANES
        while channel + 2 * LANES <= operands.channel_count:
            non_finite = gather_chunk(2, LANES, variant, &arrays, &operands, item, channel, non_finite)
            channel += 2 * LANES
        while channel < operands.channel_count:
            count = operands.channel_count - channel
            if count >= LANES and not variant.is_general:
                non_finite = gather_chunk(1, LANES, variant, &arrays, &operands, item, channel, non_finite)
            else:
                non_finite = gather_chunk(1, min(count, LANES), variant, &arrays, &operands, item, channel, non_finite)
            channel += LANES
    return not has_nan(non_finite)


cdef void gather_channels(const Sampler* sampler, Block* block, const BlockOperands* operands) noexcept nogil:
    """Write the samples."""
    cdef bint is_finite = False
    if operands.input.dtype == get_compute_dtype():
        if sampler.corner_count == 4:
            is_finite = gather_items(ChannelVariant(4, False, False, False), block, operands[0])
        else:
            is_finite = gather_items(ChannelVariant(sampler.corner_count, False, False, False), block, operands[0])
        block.has_non_finite |= not is_finite
    if not is_finite:
        block.has_non_finite |= not gather_items(
            ChannelVariant(sampler.corner_count, True, False, False), block, operands[0])


cdef inline void differentiate_chunk(
    int vector_count, Py_ssize_t count, ChannelVariant variant, const Block* block, const BlockOperands* operands,
    const char* samples, Py_ssize_t point, Py_ssize_t channel, vec* products,
) noexcept nogil:
    """For `vector_count` vectors of `count` channels, add to each corner's `products` and to its pixel's gradient."""
    cdef vec gradients[MAX_CHANNEL_VECTORS]
    cdef Py_ssize_t pixel, offset
    cdef int corner, j
    samples += channel * operands.samples.itemsize
    for j in range(vector_count):
        gradients[j] = load_channels(variant, &operands.samples, samples, j, count)
    for corner in range(variant.corner_count):
        offset = corner * block.capacity + point
        pixel = block.pixels[offset]
        if variant.computes_dots:
            input = operands.input.data + pixel * operands.input.item_stride + channel * operands.input.itemsize
            total = products[corner * LANES] if channel else v.splat(0)
            for j in range(vector_count):
                total = v.fma(gradients[j], load_channels(variant, &operands.input, input, j, count), total)
            products[corner * LANES] = total
        if variant.scatters and operands.pixels.begin <= pixel < operands.pixels.end and (
            not variant.is_general or block.weights[offset]
        ):
            output = <compute_t*>(operands.gradient.data + pixel * operands.gradient.item_stride) + channel
            weight = v.splat(block.weights[offset])
            for j in range(vector_count):
                total = v.fma(weight, gradients[j], v.load_partial(output + j * LANES, count))
                v.store_partial(output + j * LANES, total, count)


cdef inline void differentiate_items(
    ChannelVariant variant, const Block* block, BlockOperands operands, vec* products,
) noexcept nogil:
    cdef Block arrays = get_block_arrays(block)
    cdef const char* samples = operands.samples.data
    cdef Py_ssize_t first, point, channel, count, item = 0, remaining_count = operands.points_per_item
    cdef vec rows[LANES]
    cdef int corner, j
    for first from 0 <= first < arrays.count by LANES:
        for point in range(first, min(first + LANES, arrays.count)):
            channel, lane_products = 0, products + (point - first)
            while not variant.is_general and channel + MAX_CHANNEL_VECTORS * LANES <= operands.channel_count:
                differentiate_chunk(
                    MAX_CHANNEL_VECTORS, LANES, variant, &arrays, &operands, samples, point, channel, lane_products)
                channel += MAX_CHANNEL_VECTORS * LANES
            while not variant.is_general and channel + LANES <= operands.channel_count:
                differentiate_chunk(1, LANES, variant, &arrays, &operands, samples, point, channel, lane_products)
                channel += LANES
            while channel < operands.channel_count:
                count = min(LANES, operands.channel_count - channel)
                differentiate_chunk(1, count, variant, &arrays, &operands, samples, point, channel, lane_products)
                channel += LANES
            remaining_count -= 1
            if not remaining_count:
                prefetch_next_item(&operands, item)
                item, remaining_count = item + 1, operands.points_per_item
                samples += operands.samples.item_stride
        for corner in range(variant.corner_count if variant.computes_dots else 0):
            for j in range(LANES):
                rows[j] = products[corner * LANES + j]
            dots = v.select(v.mask_first_lanes(min(LANES, arrays.count - first)), v.sum_lanes(rows), v.splat(0))
            v.store(arrays.dots + corner * arrays.capacity + first, dots)


cdef void differentiate_channels(
    const Sampler* sampler, const Block* block, const BlockOperands* operands, ChannelVariant variant, vec* products,
) noexcept nogil:
    """Write the dots, add to the input's gradient, or both. `products` has a vector for each corner and lane."""
    cdef DTypeCode compute_dtype = get_compute_dtype()
    if variant.is_general or variant.corner_count != 4 or operands.samples.dtype != compute_dtype or (
        variant.computes_dots and operands.input.dtype != compute_dtype
    ):
        differentiate_items(
            ChannelVariant(variant.corner_count, True, variant.computes_dots, variant.scatters), block, operands[0],
            products)
    elif variant.computes_dots and variant.scatters:
        differentiate_items(ChannelVariant(4, False, True, True), block, operands[0], products)
    else:
        differentiate_items(
            ChannelVariant(4, False, variant.computes_dots, not variant.computes_dots), block, operands[0], products)
