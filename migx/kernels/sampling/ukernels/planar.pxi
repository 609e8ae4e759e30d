# The loops whose lanes hold points, for one channel after another.

cdef enum:
    MAX_PLANAR_POINTS = 512  # of a block
    SCATTER_STRIDE = 8  # adjacent points share pixels, and a load that overlaps part of a recent store stalls


cdef inline vec gather_vector(
    bint is_gradient, int corner_count, const Block* block, const Py_ssize_t* offsets, const compute_t* plane,
    Py_ssize_t point, vec dy, bint has_dots,
) noexcept nogil:
    """Return the samples of a vector of points or, for a gradient, write their dots or with `has_dots` add to them."""
    cdef vec total = v.splat(0)
    cdef vec pair[2]
    cdef Py_ssize_t offset
    cdef int corner, k
    for corner from 0 <= corner < corner_count by 2:
        v.gather_pairs(plane + offsets[corner], block.pixels + point, pair)
        for k in range(2):
            offset = (corner + k) * block.capacity + point
            if is_gradient:
                v.store(block.dots + offset, v.fma(dy, pair[k], v.load(block.dots + offset) if has_dots else total))
            else:
                total = v.fma(v.load(block.weights + offset), pair[k], total)
    return total


cdef inline bint gather_planes(
    bint is_gradient, int corner_count, const Block* block, BlockOperands operands,
) noexcept nogil:
    """Write the samples, or sum the dots. The operands have the compute dtype. Return whether all are finite."""
    cdef Block arrays = get_block_arrays(block)
    cdef Py_ssize_t i, channel, vector_end = arrays.count // LANES * LANES
    cdef Py_ssize_t prefetch_offset = block.prefetch_offset
    cdef Py_ssize_t offsets[MAX_CORNERS]
    cdef vec x, non_finite = v.splat(0)
    for i in range(corner_count):
        offsets[i] = block.corner_offsets[i] if i else 0
    for channel in range(operands.channel_count):
        plane = <const compute_t*>get_address(&operands.input, 0, 0, channel)
        samples = <compute_t*>get_address(&operands.samples, 0, 0, channel)
        for i from 0 <= i < vector_end by LANES:
            v.prefetch(plane + prefetch_offset + arrays.pixels[i])
            v.prefetch(samples + i + MAX_PLANAR_POINTS)
            x = gather_vector(is_gradient, corner_count, &arrays, offsets, plane, i, v.load(samples + i), channel)
            if not is_gradient:
                v.store(samples + i, x)
                non_finite = add_non_finite(non_finite, x)
        if vector_end < arrays.count:
            x = v.load_partial(samples + vector_end, arrays.count - vector_end)
            x = gather_vector(is_gradient, corner_count, &arrays, offsets, plane, vector_end, x, channel)
            if not is_gradient:
                v.store_partial(samples + vector_end, x, arrays.count - vector_end)
                non_finite = add_non_finite(non_finite, x)
    return not has_nan(non_finite)


cdef bint copy_planes(const Block* block, BlockOperands operands) noexcept nogil:
    """`gather_planes` for windows of one pixel, whose weights are 0 or 1."""
    cdef Block arrays = get_block_arrays(block)
    cdef Py_ssize_t i, channel
    for channel in range(operands.channel_count):
        plane = <const compute_t*>get_address(&operands.input, 0, 0, channel)
        samples = <compute_t*>get_address(&operands.samples, 0, 0, channel)
        for i in range(arrays.count):
            samples[i] = arrays.weights[i] * plane[arrays.pixels[i]] + 0  # never -0
    return are_samples_finite(operands, True)


cdef inline void gather_elements(
    Py_ssize_t itemsize, const char* plane, const index_t* pixels, Py_ssize_t count, char* output,
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        memcpy(output + i * itemsize, plane + pixels[i] * itemsize, itemsize)


cdef bint gather_planes_masked(const Sampler* sampler, const Block* block, BlockOperands operands) noexcept nogil:
    """`gather_planes` for any dtype and window, and with weights of 0 outside the support."""
    cdef compute_t[MAX_PLANAR_POINTS] elements, totals
    cdef Py_ssize_t i, channel, offset, itemsize = operands.input.itemsize
    cdef vec x, non_finite = v.splat(0)
    cdef View* samples = &operands.samples
    cdef int corner
    for channel in range(operands.channel_count):
        for i from 0 <= i < block.count by LANES:
            x = load_vector(get_address(samples, i, 0, channel), samples.dtype, sampler.is_gradient * (block.count - i))
            v.store(totals + i, x)
        for corner in range(sampler.corner_count):
            plane = get_address(&operands.input, block.corner_offsets[corner], 0, channel)
            if itemsize >= 4:
                DISPATCH_BOOL(gather_wide_elements, itemsize == 8, plane, block.pixels, block.count, <char*>elements)
            else:
                DISPATCH_COUNT(gather_elements, itemsize, 1, 2, plane, block.pixels, block.count, <char*>elements)
            for i from 0 <= i < block.count by LANES:
                x = load_vector(<char*>elements + i * itemsize, operands.input.dtype, block.count - i)
                offset, non_finite = corner * block.capacity + i, add_non_finite(non_finite, x)
                if sampler.is_gradient:
                    total = v.load(block.dots + offset) if channel else v.splat(0)
                    v.store(block.dots + offset, v.fma(v.load(totals + i), x, total))
                else:
                    v.store(totals + i, add_product(True, v.load(totals + i), v.load(block.weights + offset), x))
        for i from 0 <= i < (0 if sampler.is_gradient else block.count) by LANES:
            store_vector(get_address(samples, i, 0, channel), v.load(totals + i), samples.dtype, block.count - i)
    return not has_nan(non_finite)


cdef inline void gather_wide_elements(
    bint has_8_bytes, const char* plane, const index_t* pixels, Py_ssize_t count, char* output,
) noexcept nogil:
    gather_elements(8 if has_8_bytes else 4, plane, pixels, count, output)


cdef void gather_planar(const Sampler* sampler, Block* block, const BlockOperands* operands) noexcept nogil:
    """Write the samples or, for a gradient, the dots."""
    cdef bint is_finite = False
    if operands.input.dtype == get_compute_dtype() and sampler.sizes[0] >= sampler.window_size >= 2:
        if sampler.corner_count == 4:
            is_finite = gather_planes(True, 4, block, operands[0]) if sampler.is_gradient else gather_planes(
                False, 4, block, operands[0])
        elif sampler.corner_count == 8:
            is_finite = gather_planes(True, 8, block, operands[0]) if sampler.is_gradient else gather_planes(
                False, 8, block, operands[0])
        else:
            is_finite = gather_planes(sampler.is_gradient, sampler.corner_count, block, operands[0])
        block.has_non_finite |= not is_finite
    elif operands.input.dtype == get_compute_dtype() and sampler.window_size == 1 and not sampler.is_gradient:
        is_finite = copy_planes(block, operands[0])
    if not is_finite:
        block.has_non_finite |= not gather_planes_masked(sampler, block, operands[0])


cdef inline void add_pair(compute_t* pixels, const compute_t* weights, compute_t sample) noexcept nogil:
    cdef compute_t first = pixels[0] + weights[0] * sample, second = pixels[1] + weights[1] * sample
    pixels[0], pixels[1] = first, second


cdef void scatter_point(
    int corner_count, const Block* block, Py_ssize_t point, Span pixels, compute_t sample, compute_t* plane,
) noexcept nogil:
    """Add only the taps that lie in `pixels` and have a weight."""
    cdef Py_ssize_t pixel
    cdef compute_t weight
    cdef int corner
    for corner in range(corner_count):
        weight = block.weights[corner * block.capacity + point]
        pixel = block.pixels[point] + block.corner_offsets[corner]
        if pixels.begin <= pixel < pixels.end and weight:
            plane[pixel] += weight * sample


cdef inline void scatter_plane(
    int corner_count, bint has_pairs, const Block* block, Span pixels, const compute_t* samples, compute_t* plane,
) noexcept nogil:
    """With `has_pairs`, the dots hold the weights of adjacent corners in turn."""
    cdef Block arrays = get_block_arrays(block)
    cdef size_t inner_count = has_pairs * max(0, pixels.end - pixels.begin - block.corner_offsets[corner_count - 1])
    cdef Py_ssize_t i, first, pixel
    cdef compute_t sample
    cdef Py_ssize_t offsets[MAX_CORNERS]
    cdef int corner
    for corner in range(corner_count):
        offsets[corner] = block.corner_offsets[corner] if corner else 0
    for first in range(SCATTER_STRIDE):
        for i from first <= i < arrays.count by SCATTER_STRIDE:
            pixel, sample = arrays.pixels[i], samples[i]
            if <size_t>(pixel - pixels.begin) < inner_count:
                for corner from 0 <= corner < corner_count by 2:
                    add_pair(plane + pixel + offsets[corner], arrays.dots + corner * arrays.capacity + 2 * i, sample)
            else:
                scatter_point(corner_count, block, i, pixels, sample, plane)


cdef void scatter_planar(
    const Sampler* sampler, const Block* block, const BlockOperands* operands, bint is_masked,
) noexcept nogil:
    cdef bint has_pairs = sampler.sizes[0] >= sampler.window_size >= 2 and not is_masked
    cdef compute_t converted[MAX_PLANAR_POINTS]
    cdef const compute_t* samples
    cdef Py_ssize_t channel, i, offset
    cdef vec pair[2]
    for offset from 0 <= offset < has_pairs * sampler.corner_count * block.capacity by 2 * block.capacity:
        for i from 0 <= i < block.count by LANES:
            pair[0], pair[1] = v.load(block.weights + offset + i), v.load(block.weights + offset + block.capacity + i)
            v.transpose_tuples(pair, 2, True)
            v.store(block.dots + offset + 2 * i, pair[0])
            v.store(block.dots + offset + 2 * i + LANES, pair[1])
    for channel in range(operands.channel_count):
        samples = convert_to_compute(
            get_address(&operands.samples, 0, 0, channel), get_element_dtype(operands.samples.dtype),
            operands.samples.itemsize, block.count, converted)
        plane = <compute_t*>get_address(&operands.gradient, 0, 0, channel)
        if sampler.corner_count == 4:
            scatter_plane(4, has_pairs, block, operands.pixels, samples, plane)
        elif sampler.corner_count == 8:
            scatter_plane(8, has_pairs, block, operands.pixels, samples, plane)
        else:
            scatter_plane(sampler.corner_count, has_pairs, block, operands.pixels, samples, plane)
