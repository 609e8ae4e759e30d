# The loops of the bilinear kernel. Each filters whole vectors of windows.

cdef enum:
    WEIGHT_BITS = 14  # for uint8; the four weights have an exact sum
    MAX_OVERRUN_BYTES = 16  # written past the pixels of a vector
    VECTOR_BLOCKS = VECTOR_BYTES // 16

cdef struct Image:
    const char* data
    Py_ssize_t row_stride, prefetch_offset

cdef unsigned char shuffles[5][2][VECTOR_BYTES]  # by channel count, for the output and for the input


cdef void write_shuffle(bint is_input, int channel_count, unsigned char* order) noexcept nogil:
    """Order two pixels as words of two channels of both, or drop the unused bytes of each result."""
    cdef int i
    for i in range(VECTOR_BYTES):
        if is_input:
            order[i] = i % 16 // 8 * 8 + i % 8 // 4 * 2 + i % 4 // 2 * channel_count + i % 2
        else:
            order[i] = (i % 16 // channel_count * 4 + i % 16 % channel_count) % 16


cdef inline void filter_bytes(
    int channel_count, Image image, const BilinearWindows* windows, Span points, char* pixels,
) noexcept nogil:
    cdef ivec output_order = v.to_bits(v.load(shuffles[channel_count][0]))
    cdef ivec input_order = v.to_bits(v.load(shuffles[channel_count][1])), sixteen = v.splat_int(16), x, y, total, pixel
    cdef ivec weights[2]
    cdef vec words[2][2]
    cdef Py_ssize_t i
    cdef int row, channel
    for i from points.begin <= i < points.end by LANES:
        v.prefetch(image.data + image.prefetch_offset + windows.offsets[i])
        x = v.shift_right(v.to_bits(v.load(windows.fractions[1] + i)), v.splat_int(FRACTION_BITS - WEIGHT_BITS))
        x = v.or_int(v.shift_left(x, sixteen), v.sub_int(v.splat_int(1 << WEIGHT_BITS), x))
        y = v.shift_right(v.to_bits(v.load(windows.fractions[0] + i)), v.splat_int(FRACTION_BITS - 15))
        # The fraction 1 fits in 16 bits only when it is negated.
        y = v.multiply_q15(x, v.sub_int16(v.splat_int(0), v.or_int(v.shift_left(y, sixteen), y)))
        weights[0], weights[1], pixel = v.add_int16(x, y), v.sub_int16(v.splat_int(0), y), v.splat_int(0)
        for row in range(2):
            v.gather_pairs_at(image.data + row * image.row_stride, windows.offsets + i, &input_order, words[row])
        for channel in range(channel_count):
            total = v.splat_int(1 << WEIGHT_BITS - 1)
            for row in range(2):
                x = v.widen_alternate_bytes(v.to_bits(words[row][channel // 2]), channel % 2)
                total = v.add_pair_products(total, x, weights[row])
            total = v.shift_right(total, v.splat_int(WEIGHT_BITS))
            pixel = v.or_int(pixel, v.shift_left(total, v.splat_int(8 * channel)))
        if channel_count < 4:
            pixel = v.to_bits(v.shuffle_bytes(v.from_bits(pixel), output_order))
        v.scatter_blocks(pixels + (i - points.begin) * channel_count, 4 * channel_count, pixel)


cdef inline bint filter_floats(
    bint is_planar, Py_ssize_t pixel_bytes, Image image, const BilinearWindows* windows, Span points, char* pixels,
) noexcept nogil:
    """A lane holds a point of a plane, or else each 128-bit block holds the channels of a point."""
    cdef ivec lanes = v.iota(), block_starts = v.and_int(lanes, v.splat_int(-4))
    cdef ivec block_order = v.add_int(
        v.mul_int(v.sub_int(lanes, block_starts), v.splat_int(VECTOR_BLOCKS)), v.shift_right(lanes, v.splat_int(2)))
    cdef vec total, fraction, checksum = v.splat(0)
    cdef vec[2][2] axis_weights, taps
    cdef vec weights[4]
    cdef Py_ssize_t i
    cdef int axis, k, group
    for i from points.begin <= i < points.end by LANES:
        for axis in range(2):
            fraction = v.mul(v.to_compute(v.to_bits(v.load(windows.fractions[axis] + i))), v.splat(1.0 / ONE))
            axis_weights[axis][1] = fraction if is_planar else v.permute(fraction, block_order)
            axis_weights[axis][0] = v.sub(v.splat(1), axis_weights[axis][1])
        for k in range(4):
            weights[k] = v.mul(axis_weights[0][k // 2], axis_weights[1][k % 2])
        for group in range(1 if is_planar else 4):
            offsets, total = <const int*>windows.offsets + i + group * VECTOR_BLOCKS, v.splat(0)
            v.prefetch(image.data + image.prefetch_offset + offsets[0])
            for k in range(4):
                row, weight = image.data + k // 2 * image.row_stride, weights[k]
                if not is_planar:
                    taps[k // 2][k % 2] = v.from_bits(v.gather_blocks_at(row + k % 2 * pixel_bytes, offsets))
                    weight = v.permute(weight, v.add_int(block_starts, v.splat_int(group)))
                elif k % 2 == 0:
                    v.gather_pairs_at(row, offsets, NULL, taps[k // 2])
                total = v.fma(weight, taps[k // 2][k % 2], total)
            checksum = v.add(checksum, total)
            output = pixels + (i - points.begin + group * VECTOR_BLOCKS) * pixel_bytes
            if is_planar:
                v.store(output, total)
            else:
                v.scatter_blocks(output, pixel_bytes, v.to_bits(total))
    return not v.any(v.greater_or_nan(v.sub(checksum, checksum), v.splat(0)))


cdef bint filter_windows(
    const Target* target, const Image* image, const BilinearWindows* windows, Span points, char* pixels,
) noexcept nogil:
    """Return false unless all results are finite."""
    if target.itemsize == 1:
        DISPATCH_COUNT(filter_bytes, target.channel_count, 1, 4, image[0], windows, points, pixels)
        return True
    if target.channel_count == 1:
        return filter_floats(True, 4, image[0], windows, points, pixels)
    return filter_floats(False, 4 * target.channel_count, image[0], windows, points, pixels)


for index in range(2, 10):
    write_shuffle(index % 2, index // 2, shuffles[index // 2][index % 2])
