# Turns coordinates into taps, for every sampler. A window of adjacent pixels is clamped into its axis, and the weights
# move with it, so no load needs a bounds check. A coordinate that is not finite gets a NaN weight.

cdef double CUBIC_COEFFICIENT = -0.75

ctypedef vec CornerVectors[MAX_CORNERS]

cdef struct AxisTaps:
    vec start  # of the window
    vec weights[4]
    vec slopes[4]  # the weights' derivatives by the coordinate; at a kink, those to its right
    vec slope_supports[4]  # 0 where a slope ignores its pixel; merged cubic slopes that cancel do not

# A batch of points, in arrays of `capacity` elements.
cdef struct Block:
    Py_ssize_t count, capacity
    compute_t* coordinates  # by axis, in pixels; later their gradients
    compute_t* sizes  # by axis
    compute_t* scales  # later their gradients
    index_t* origins  # the first pixel of each point's level
    index_t* pixels  # by corner; a planar sampler has only the first, and `corner_offsets`
    compute_t* weights  # by corner, times the scale
    compute_t* dots  # by corner: the product of its pixel with the samples' gradient, summed over channels
    Py_ssize_t corner_offsets[MAX_CORNERS]
    Py_ssize_t prefetch_offset  # in pixels, from a planar window to one that a later block probably reads
    bint has_non_finite  # coordinate, input or gradient


cdef inline vec clamp(vec x, vec high) noexcept nogil:
    """A NaN becomes 0."""
    return v.min(v.max(x, v.splat(0)), high)


cdef inline vec select_equal(vec x, compute_t value, vec if_equal, vec otherwise) noexcept nogil:
    return v.select(v.equal(v.to_bits(x), v.to_bits(v.splat(value))), if_equal, otherwise)


cdef inline vec add_non_finite(vec total, vec x) noexcept nogil:
    """Return `total`, or NaN where `x` is not finite."""
    return v.fma(x, v.splat(0), total)


cdef inline bint has_nan(vec x) noexcept nogil:
    """`x` is 0 or NaN."""
    return v.any(v.greater_or_nan(x, v.splat(0)))


cdef inline vec mask_by_support(vec support, vec x) noexcept nogil:
    return v.select(v.greater_or_nan(v.abs(support), v.splat(0)), x, v.splat(0))


cdef inline vec add_product(bint is_masked, vec total, vec weight, vec x) noexcept nogil:
    """With `is_masked`, a weight of 0 ignores a NaN in `x`. The result has the same bits wherever both are finite."""
    return v.fma(weight, mask_by_support(weight, x) if is_masked else x, total)


cdef inline vec apply_padding(const Sampler* sampler, vec x, vec last, vec* slope) noexcept nogil:
    """Reflect `x` or clamp it into [0, `last`], and set `slope` to that function's derivative. A NaN stays."""
    cdef vec margin = v.splat(0 if sampler.align_corners else 0.5), period, distance, remainder
    slope[0] = v.splat(1)
    if sampler.padding == Padding.ZEROS:
        return x
    if sampler.padding == Padding.REFLECTION:
        period = v.max(v.mul(v.splat(2), v.fma(margin, v.splat(2), last)), v.splat(1))
        x = v.add(x, margin)
        slope[0], distance = v.select(v.greater(v.splat(0), x), v.splat(-1), slope[0]), v.abs(x)
        distance = v.sub(distance, v.mul(v.round(v.divide(distance, period), True), period))
        remainder = v.sub(period, distance)
        slope[0] = v.select(v.greater(distance, remainder), v.sub(v.splat(0), slope[0]), slope[0])
        x = v.sub(v.min(remainder, distance), margin)
    slope[0] = v.select(v.greater(v.min(x, v.sub(last, x)), v.splat(0)), slope[0], v.splat(0))
    return v.min(last, v.max(v.splat(0), x))


cdef inline void evaluate_cubic(vec t, vec* weights, vec* slopes) noexcept nogil:
    """Set the four taps around the fraction `t`. Each outer weight is factored, to be exactly 0 at its roots."""
    cdef vec a = v.splat(<compute_t>CUBIC_COEFFICIENT), one = v.splat(1), three = v.splat(3), sign = one
    cdef vec cubic = v.add(a, v.splat(2)), quadratic = v.sub(v.splat(-3), a), rest = v.sub(one, t)
    cdef int k
    for k in range(2):
        weights[3 * k] = v.mul(v.mul(a, t), v.mul(rest, rest))
        weights[1 + k] = v.fma(v.fma(cubic, t, quadratic), v.mul(t, t), one)
        slopes[3 * k] = v.mul(v.mul(sign, a), v.mul(rest, v.sub(one, v.mul(three, t))))
        slopes[1 + k] = v.mul(v.mul(sign, t), v.fma(v.mul(three, cubic), t, v.add(quadratic, quadratic)))
        t, rest, sign = rest, t, v.splat(-1)


cdef void compute_cubic_taps(const Sampler* sampler, vec x, vec last, AxisTaps* taps) noexcept nogil:
    """Padding applies to each tap, not to the coordinate. Taps that land on one pixel merge."""
    cdef vec first = v.sub(v.round(x, True), v.splat(1)), last_start = v.max(v.sub(last, v.splat(3)), v.splat(0))
    cdef vec unused
    cdef vec[4] indices, weights, slopes
    cdef int j, k
    evaluate_cubic(v.sub(x, v.round(x, True)), taps.weights, taps.slopes)
    taps.start = clamp(first, last_start)
    for k in range(4):
        taps.slope_supports[k] = taps.slopes[k]
    if not v.any(v.greater_or_nan(v.max(v.sub(v.splat(3), last), v.abs(v.sub(first, taps.start))), v.splat(0))):
        return
    for k in range(4):
        indices[k] = apply_padding(sampler, v.add(first, v.splat(k)), last, &unused)
        weights[k], slopes[k] = taps.weights[k], taps.slopes[k]
        taps.start = v.min(indices[k], taps.start) if k else indices[k]
    taps.start = clamp(taps.start, last_start)
    for j in range(4):
        taps.weights[j] = taps.slopes[j] = taps.slope_supports[j] = v.splat(0)
        for k in range(4):
            offset = v.add(v.sub(indices[k], taps.start), v.splat(0))  # never -0
            offset = v.select(v.greater(indices[k], last), v.splat(-1), offset)
            taps.weights[j] = v.add(taps.weights[j], select_equal(offset, j, weights[k], v.splat(0)))
            taps.slopes[j] = v.add(taps.slopes[j], select_equal(offset, j, slopes[k], v.splat(0)))
            taps.slope_supports[j] = v.add(
                taps.slope_supports[j], select_equal(offset, j, v.abs(slopes[k]), v.splat(0)))
    taps.weights[0] = add_non_finite(taps.weights[0], x)


cdef inline void compute_axis_taps(
    int window_size, const Sampler* sampler, vec x, vec size, AxisTaps* taps,
) noexcept nogil:
    cdef vec zero = v.splat(0), one = v.splat(1), last = v.sub(size, one), slope, falling, index, distance, shift
    if window_size == 4:
        compute_cubic_taps(sampler, x, last, taps)
        return
    x = apply_padding(sampler, x, last, &slope)
    index = v.round(x, window_size == 2)
    taps.start = clamp(index, last if window_size == 1 else v.max(v.sub(last, one), zero))
    distance = v.sub(index if window_size == 1 else x, taps.start)
    taps.weights[0], taps.slopes[0] = add_non_finite(v.max(v.sub(one, v.abs(distance)), zero), x), zero
    if window_size == 2:  # on an axis of one pixel, `last` cancels the second tap
        taps.weights[1] = clamp(v.min(distance, v.sub(v.splat(2), distance)), last)
        shift, falling = v.add(v.sub(index, taps.start), zero), v.sub(zero, slope)
        taps.slopes[0] = select_equal(shift, 0, falling, select_equal(shift, -1, slope, zero))
        taps.slopes[1] = v.mul(select_equal(shift, 0, slope, select_equal(shift, 1, falling, zero)), v.min(last, one))


cdef inline void load_axis_taps(
    int window_size, const Sampler* sampler, const Block* block, int axis, Py_ssize_t point, AxisTaps* taps,
) noexcept nogil:
    cdef Py_ssize_t offset = axis * block.capacity + point
    compute_axis_taps(window_size, sampler, v.load(block.coordinates + offset), v.load(block.sizes + offset), taps)


cdef inline int count_corners(int rank, int window_size) noexcept nogil:
    return (window_size if rank > 0 else 1) * (window_size if rank > 1 else 1) * (window_size if rank > 2 else 1)


cdef inline vec expand_axis(
    int axis, int rank, int window_size, const Sampler* sampler, const Block* block, Py_ssize_t point, vec* weights,
    ivec* pixels,
) noexcept nogil:
    """Multiply the corners of the outer axes by the taps of `axis`. Return the first tap's weight."""
    cdef vec size = v.load(block.sizes + axis * block.capacity + point)
    cdef AxisTaps taps
    cdef int j, k
    load_axis_taps(window_size, sampler, block, axis, point, &taps)
    for j in reversed(range(count_corners(rank - 1 - axis, window_size))):
        first = pixels[j] if axis == rank - 1 else v.mul_int(pixels[j], v.to_int(size))
        for k in reversed(range(window_size)):
            weights[j * window_size + k] = v.mul(weights[j], taps.weights[k])
            index = v.min(v.add(taps.start, v.splat(k)), v.sub(size, v.splat(1))) if k else taps.start
            pixels[j * window_size + k] = v.add_int(first, v.to_int(index))
    return taps.weights[0]


cdef inline void expand_block_taps(
    bint is_planar, int rank, int window_size, Sampler sampler, Block* block,
) noexcept nogil:
    cdef Block arrays = get_block_arrays(block)
    cdef vec weights[MAX_CORNERS]
    cdef ivec pixels[MAX_CORNERS]
    cdef vec probe, non_finite = v.splat(0)
    cdef Py_ssize_t i
    cdef int j
    for i from 0 <= i < arrays.count by LANES:
        weights[0], pixels[0] = v.splat(1) if is_planar else v.load(arrays.scales + i), v.splat_int(0)
        probe = v.splat(0)
        if rank > 2:  # GCC does not unroll a loop over the axes
            probe = expand_axis(2, rank, window_size, &sampler, &arrays, i, weights, pixels)
        if rank > 1:
            probe = v.sub(probe, expand_axis(1, rank, window_size, &sampler, &arrays, i, weights, pixels))
        probe = v.sub(probe, expand_axis(0, rank, window_size, &sampler, &arrays, i, weights, pixels))
        non_finite = add_non_finite(non_finite, probe)
        for j in range(count_corners(rank, window_size)):
            v.store(arrays.weights + j * arrays.capacity + i, weights[j])
            if not is_planar:
                pixels[j] = v.add_int(pixels[j], v.to_bits(v.load(arrays.origins + i)))
            if not (is_planar and j):
                v.store(arrays.pixels + j * arrays.capacity + i, v.from_bits(pixels[j]))
    block.has_non_finite |= has_nan(non_finite)


cdef inline Block get_block_arrays(const Block* block) noexcept nogil:
    """Return a copy of the pointers and sizes, which stores cannot alias."""
    cdef Block arrays
    arrays.count, arrays.capacity, arrays.coordinates = block.count, block.capacity, block.coordinates
    arrays.sizes, arrays.scales, arrays.origins = block.sizes, block.scales, block.origins
    arrays.pixels, arrays.weights, arrays.dots = block.pixels, block.weights, block.dots
    return arrays


cdef void compute_block_taps(const Sampler* sampler, Block* block) noexcept nogil:
    """Set the pixels and the weights of `block` from its coordinates and scales."""
    if sampler.window_size == 2 and sampler.rank == 2:
        DISPATCH_BOOL(expand_block_taps, sampler.is_planar, 2, 2, sampler[0], block)
    elif sampler.window_size == 2 and sampler.rank == 3 and sampler.is_planar:
        expand_block_taps(True, 3, 2, sampler[0], block)
    elif sampler.window_size == 1 and sampler.rank == 2 and sampler.is_planar:
        expand_block_taps(True, 2, 1, sampler[0], block)
    else:
        expand_block_taps(sampler.is_planar, sampler.rank, sampler.window_size, sampler[0], block)


cdef bint reaches_pixels(const Sampler* sampler, const Block* block, Span pixels) noexcept nogil:
    """Whether a window of `block` may overlap `pixels`, which are whole slices of the outermost axis."""
    cdef Py_ssize_t i, slice_size = sampler.pixel_count // sampler.sizes[sampler.rank - 1]
    cdef vec low = v.splat(pixels.begin // slice_size - sampler.window_size), high = v.splat(pixels.end // slice_size)
    cdef AxisTaps taps
    for i from 0 <= i < block.count by LANES:
        load_axis_taps(sampler.window_size, sampler, block, sampler.rank - 1, i, &taps)
        if v.any(v.greater(v.min(v.sub(taps.start, low), v.sub(high, taps.start)), v.splat(0))):
            return True
    return False


cdef inline void contract_axis(
    int axis, bint is_masked, int rank, int window_size, const Sampler* sampler, const Block* block, Py_ssize_t point,
    CornerVectors* terms,
) noexcept nogil:
    """Reduce the terms along `axis` by its weights, and add the term that its slopes give."""
    cdef AxisTaps taps
    cdef vec x, support
    cdef int term, j, k
    load_axis_taps(window_size, sampler, block, axis, point, &taps)
    for term in reversed(range(axis + 2)):
        for j in range(count_corners(rank - 1 - axis, window_size)):
            total = v.splat(0)
            for k in range(window_size):
                if term > axis:
                    x = terms[0][j * window_size + k]
                    support = taps.slope_supports[k] if window_size == 4 else taps.slopes[k]
                    total = v.fma(taps.slopes[k], mask_by_support(support, x) if is_masked else x, total)
                else:
                    total = add_product(is_masked, total, taps.weights[k], terms[term][j * window_size + k])
            terms[term][j] = total


cdef inline bint contract_dots(
    bint is_masked, int rank, int window_size, const Sampler* sampler, const Block* block, Py_ssize_t point,
    vec* gradients,
) noexcept nogil:
    """Set the scale's gradient, then each coordinate's, one axis at a time. Return whether all are finite."""
    cdef CornerVectors terms[MAX_SPATIAL_RANK + 1]
    cdef vec non_finite = v.splat(0)
    cdef int j
    for j in range(count_corners(rank, window_size)):
        terms[0][j] = v.load(block.dots + j * block.capacity + point)
    contract_axis(0, is_masked, rank, window_size, sampler, block, point, terms)
    if rank > 1:
        contract_axis(1, is_masked, rank, window_size, sampler, block, point, terms)
    if rank > 2:
        contract_axis(2, is_masked, rank, window_size, sampler, block, point, terms)
    for j in range(rank + 1):
        gradients[j], non_finite = terms[j][0], add_non_finite(non_finite, terms[j][0])
    return not has_nan(non_finite)


cdef bint contract_dots_masked(const Sampler* sampler, const Block* block, Py_ssize_t point, vec* out) noexcept nogil:
    return contract_dots(True, sampler.rank, sampler.window_size, sampler, block, point, out)


cdef inline void differentiate_points(int linear_rank, Sampler sampler, Block* block) noexcept nogil:
    """`linear_rank` is the rank of a linear sampler, or 0 for any sampler."""
    cdef vec[MAX_SPATIAL_RANK + 1] gradients, masked_gradients
    cdef Block arrays = get_block_arrays(block)
    cdef Py_ssize_t i
    cdef int axis
    for i from 0 <= i < arrays.count by LANES:
        if not (linear_rank and contract_dots(False, linear_rank, 2, &sampler, &arrays, i, gradients)):
            if not contract_dots_masked(&sampler, block, i, masked_gradients) or linear_rank:
                block.has_non_finite = True
            for axis in range(MAX_SPATIAL_RANK + 1):
                gradients[axis] = masked_gradients[axis]
        scale = v.load(arrays.scales + i)
        v.store(arrays.scales + i, gradients[0])
        for axis in range(linear_rank or sampler.rank):
            v.store(arrays.coordinates + axis * arrays.capacity + i, v.mul(scale, gradients[axis + 1]))


cdef void compute_point_gradients(const Sampler* sampler, Block* block) noexcept nogil:
    """Replace the coordinates and the scales of `block` with their gradients, from its dots."""
    if sampler.window_size == 2 and sampler.rank >= 2:
        DISPATCH_COUNT(differentiate_points, sampler.rank, 2, 3, sampler[0], block)
    else:
        differentiate_points(0, sampler[0], block)
