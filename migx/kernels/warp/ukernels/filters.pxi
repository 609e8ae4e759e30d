# The loops that filter windows. Each sums a window's rows first, and writes its samples in the compute dtype.

ctypedef compute_t AxisWeights[MAX_WINDOW_SIZE][BLOCK_CAPACITY]

# The constants for which a loop is specialized.
cdef struct Stencil:
    int rank, size


cdef inline compute_t* get_weights(const Windows* windows, int axis, int k) noexcept nogil:
    return &(<AxisWeights*>windows.weights)[axis][k][0]


cdef void compute_weights(const Warp* warp, const Windows* windows) noexcept nogil:
    cdef Py_ssize_t i, count = windows.count
    cdef vec terms[MAX_TERM_COUNT]
    cdef int axis, k, term, term_count = warp.term_count
    for k in range(warp.window_size):
        for term in range(max(term_count, 4)):
            terms[term] = v.splat(<compute_t>warp.polynomials[k][term])
        for axis in range(warp.rank):
            fractions, weights = <const compute_t*>windows.fractions[axis], get_weights(windows, axis, k)
            for i from 0 <= i < count by LANES:
                x, weight = v.load(fractions + i), terms[max(term_count - 1, 3)]
                for term from term_count - 2 >= term >= 3:
                    weight = v.fma(weight, x, terms[term])
                v.store(weights + i, v.fma(v.fma(v.fma(weight, x, terms[2]), x, terms[1]), x, terms[0]))


cdef inline vec load_weights(Stencil stencil, const Windows* windows, int axis, int k, Py_ssize_t i) noexcept nogil:
    """Linear weights are not stored."""
    if stencil.size != 2:
        return v.load(get_weights(windows, axis, k) + i)
    cdef vec fraction = v.load(<const compute_t*>windows.fractions[axis] + i)
    return fraction if k else v.sub(v.splat(1), fraction)


cdef inline vec filter_point_rows(
    Stencil stencil, bint is_integer, const Windows* windows, const ivec* fields, const char* row, Py_ssize_t i,
) noexcept nogil:
    """Filter one row of each window in a vector of points. `fields` extract two integers from a word."""
    cdef vec tap, total = v.splat(0)
    cdef vec pair[2]
    cdef int j, k
    for k from 0 <= k < stencil.size by 2:
        address = row + k * (windows.itemsize if is_integer else sizeof(compute_t))
        v.gather_pairs_at(address, windows.offsets + i, NULL, pair)
        for j in range(min(2, stencil.size - k)):
            tap = pair[j]
            if is_integer:
                word = v.shift_right(v.shift_left(v.to_bits(pair[0]), fields[j]), fields[0])
                tap = v.to_compute(v.and_int(word, fields[2]))
            total = v.fma(load_weights(stencil, windows, stencil.rank - 1, k + j, i), tap, total)
    return total


cdef inline void filter_points(bint is_integer, Stencil stencil, Windows windows, compute_t* samples) noexcept nogil:
    """Filter one channel, whose rows are contiguous."""
    cdef int y, z, bit_count = 8 * windows.itemsize, y_axis = max(stencil.rank - 2, 0)
    cdef bint is_signed = windows.dtype in (DTypeCode.INT8, DTypeCode.INT16)
    cdef ivec fields[3]  # two shifts and a mask
    cdef Py_ssize_t i
    if is_integer:
        fields[0], fields[1] = v.splat_int(32 - bit_count), v.splat_int(32 - 2 * bit_count)
        fields[2] = v.splat_int(-1 if is_signed else (1 << bit_count) - 1)
    for i from 0 <= i < windows.count by LANES:
        v.prefetch(windows.data + windows.prefetch_offset + windows.offsets[i])
        total = v.splat(0)
        for z in range(stencil.size if stencil.rank > 2 else 1):
            plane = v.splat(0)
            for y in range(stencil.size if stencil.rank > 1 else 1):
                address = windows.data + z * windows.strides[0] + y * windows.strides[y_axis]
                row = filter_point_rows(stencil, is_integer, &windows, fields, address, i)
                plane = v.fma(load_weights(stencil, &windows, y_axis, y, i), row, plane) if stencil.rank > 1 else row
            total = v.fma(load_weights(stencil, &windows, 0, z, i), plane, total) if stencil.rank > 2 else plane
        v.store(samples + i, total)


cdef inline void filter_channels(DTypeCode dtype, Stencil stencil, Windows windows, compute_t* samples) noexcept nogil:
    """A short pixel is loaded as a whole vector; the last vector of a long one overlaps the one before it."""
    cdef Py_ssize_t i, channel, last_channel = max(windows.channel_count - LANES, 0)
    cdef Py_ssize_t itemsize = get_itemsize(dtype, windows.itemsize), x_stride = windows.strides[stencil.rank - 1]
    cdef int x, y, z, y_axis = max(stencil.rank - 2, 0)
    cdef AxisWeights* weights = <AxisWeights*>windows.weights
    for i in range(windows.count):
        channel = -LANES
        v.prefetch(windows.data + windows.prefetch_offset + windows.offsets[i])
        while channel < last_channel:
            channel, total = min(channel + LANES, last_channel), v.splat(0)
            for z in range(stencil.size if stencil.rank > 2 else 1):
                plane = v.splat(0)
                for y in range(stencil.size if stencil.rank > 1 else 1):
                    address = windows.data + windows.offsets[i] + channel * itemsize
                    address, row = address + z * windows.strides[0] + y * windows.strides[y_axis], v.splat(0)
                    for x in range(stencil.size):
                        tap = load_converted(address + x * x_stride, dtype, LANES)
                        row = v.fma(v.splat(weights[stencil.rank - 1][x][i]), tap, row)
                    plane = v.fma(v.splat(weights[y_axis][y][i]), row, plane) if stencil.rank > 1 else row
                total = v.fma(v.splat(weights[0][z][i]), plane, total) if stencil.rank > 2 else plane
            v.store(samples + i * windows.channel_count + channel, total)


cdef inline void filter_image_channels(
    DTypeCode dtype, int window_size, const Windows* windows, compute_t* samples,
) noexcept nogil:
    if window_size == 2:
        filter_channels(dtype, Stencil(2, 2), windows[0], samples)
    else:
        filter_channels(dtype, Stencil(2, 4), windows[0], samples)


cdef void filter_windows(const Warp* warp, const Windows* windows, compute_t* samples) noexcept nogil:
    cdef Stencil stencil = Stencil(warp.rank, warp.window_size)
    cdef bint is_integer = sizeof(compute_t) == 4 and windows.dtype != get_compute_dtype()
    if warp.kernel == WarpKernel.POINTS:
        if is_float32_avx_build() and stencil.size == 2 and stencil.rank == 2:
            DISPATCH_BOOL(filter_points, is_integer, Stencil(2, 2), windows[0], samples)
        elif is_float32_avx_build() and stencil.size == 2 and stencil.rank == 3:
            DISPATCH_BOOL(filter_points, is_integer, Stencil(3, 2), windows[0], samples)
        elif is_float32_avx_build() and stencil.size == 4:
            DISPATCH_BOOL(filter_points, is_integer, Stencil(stencil.rank, 4), windows[0], samples)
        else:
            filter_points(is_integer, stencil, windows[0], samples)
        return
    cdef bint is_image = is_float32_avx_build() and stencil.rank == 2 and stencil.size in (2, 4)
    if is_image and windows.dtype == DTypeCode.FLOAT32:
        filter_image_channels(DTypeCode.FLOAT32, stencil.size, windows, samples)
    elif is_image and windows.dtype == DTypeCode.UINT8:
        filter_image_channels(DTypeCode.UINT8, stencil.size, windows, samples)
    elif is_image and windows.dtype == DTypeCode.UINT16:
        filter_image_channels(DTypeCode.UINT16, stencil.size, windows, samples)
    else:
        filter_channels(windows.dtype if sizeof(compute_t) == 4 else DTypeCode.FLOAT64, stencil, windows[0], samples)
