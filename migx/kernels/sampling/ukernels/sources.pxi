# Moves a block's coordinates and scales from each operator's own tensors, and their gradients back.

cdef enum:
    GRID_PREFETCH_BYTES = 3072

# The points of a block: all those of `items`, or for a convolution only kernel position `point`.
cdef struct PointRange:
    Span items
    Py_ssize_t point


cdef inline vec get_grid_scale(const Sampler* sampler, vec size) noexcept nogil:
    return v.mul(v.sub(size, v.splat(sampler.align_corners)), v.splat(0.5))


cdef inline vec convert_grid_value(const Sampler* sampler, vec value, vec size) noexcept nogil:
    """Map [-1, 1] to pixels, with PyTorch's roundings: they decide ties, and the side of a kink."""
    cdef vec offset = v.splat(0 if sampler.align_corners else -0.5), scale = get_grid_scale(sampler, size)
    value = v.add(value, v.splat(1))
    return v.fma(value, scale, offset) if sampler.fuses_offset else v.add(v.mul(value, scale), offset)


cdef inline void transfer_vector(
    int rank, bint stores, const Sampler* sampler, const Block* block, const View* view, char* data, Py_ssize_t point,
    Py_ssize_t count,
) noexcept nogil:
    """Load the coordinates of up to LANES of `count` points from `data`, or store their gradients."""
    cdef bint is_interleaved = view.channel_stride == view.itemsize
    cdef bint is_location = sampler.source == PointSource.ATTENTION
    cdef Py_ssize_t offset, remaining_count, step = LANES * view.itemsize if is_interleaved else view.channel_stride
    cdef vec values[MAX_SPATIAL_RANK]
    cdef int axis
    for axis in range(rank if stores else 0):
        offset = axis * block.capacity + point
        size = v.load(block.sizes + offset)
        values[axis] = v.mul(v.load(block.coordinates + offset), size if is_location else get_grid_scale(sampler, size))
    if stores and is_interleaved:
        v.transpose_tuples(values, rank, True)
    for axis in range(rank):
        remaining_count = count * rank - axis * LANES if is_interleaved else count
        if stores:
            store_vector(data + axis * step, values[axis], view.dtype, remaining_count)
        else:
            values[axis] = load_vector(data + axis * step, view.dtype, remaining_count)
    if not stores and is_interleaved:
        v.transpose_tuples(values, rank, False)
    for axis in range(0 if stores else rank):
        offset = axis * block.capacity + point
        value = v.fma(values[axis], v.splat(2), v.splat(-1)) if is_location else values[axis]
        v.store(block.coordinates + offset, convert_grid_value(sampler, value, v.load(block.sizes + offset)))


cdef inline void transfer_tuples(
    int rank, bint stores, Sampler sampler, const Block* block, View view, char* data, Py_ssize_t first,
    Py_ssize_t count,
) noexcept nogil:
    """Transfer `count` points from point `first`. Whole vectors of the usual layout have a loop of their own."""
    cdef View usual = View(data, get_compute_dtype(), sizeof(compute_t), 0, 0, sizeof(compute_t))
    cdef bint is_interleaved = view.channel_stride == view.itemsize
    cdef Block arrays = get_block_arrays(block)
    cdef Py_ssize_t i = 0
    while is_interleaved and view.dtype == usual.dtype and i + LANES <= count:
        v.prefetch(data + GRID_PREFETCH_BYTES)
        transfer_vector(rank, stores, &sampler, &arrays, &usual, data, first + i, LANES)
        i, data = i + LANES, data + rank * VECTOR_BYTES
    while i < count:
        transfer_vector(rank, stores, &sampler, &arrays, &view, data, first + i, count - i)
        i, data = i + LANES, data + LANES * view.itemsize * (rank if is_interleaved else 1)


cdef inline void transfer_row(bint stores, View view, char* data, compute_t* row, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i from 0 <= i < (count if view.data else 0) by LANES:
        if stores:
            store_vector(data + i * view.itemsize, v.load(row + i), view.dtype, count - i)
        else:
            v.store(row + i, load_vector(data + i * view.itemsize, view.dtype, count - i))


cdef void add_kernel_positions(const Sampler* sampler, const Block* block, PointRange points) noexcept nogil:
    """Add to the offsets the positions that an ordinary convolution would read."""
    cdef Py_ssize_t[2] taps = [points.point % sampler.kernel_shape[0], points.point // sampler.kernel_shape[0]]
    cdef Py_ssize_t i = 0, j, count, column = points.items.begin % sampler.output_width
    cdef Py_ssize_t row = points.items.begin // sampler.output_width
    cdef vec x, y, x_step = v.mul(v.to_compute(v.iota()), v.splat(sampler.strides[0]))
    cdef compute_t* coordinates = block.coordinates
    while i < block.count:
        count = min(sampler.output_width - column, block.count - i)
        y = v.splat(sampler.origin[1] + row * sampler.strides[1] + taps[1] * sampler.dilations[1])
        for j from i <= j < i + count by LANES:
            x = v.splat(sampler.origin[0] + (column + j - i) * sampler.strides[0] + taps[0] * sampler.dilations[0])
            is_in_row = v.mask_first_lanes(min(LANES, i + count - j))
            v.store(coordinates + j, v.add(v.load(coordinates + j), v.select(is_in_row, v.add(x, x_step), v.splat(0))))
            v.store(
                coordinates + block.capacity + j,
                v.add(v.load(coordinates + block.capacity + j), v.select(is_in_row, y, v.splat(0))))
        i, row, column = i + count, row + 1, 0


cdef inline void transfer_points(
    bint stores, const Sampler* sampler, Block* block, PointRange points, View coordinates, View scales,
) noexcept nogil:
    """Load the coordinates and the scales of `points`, or store their gradients."""
    cdef Py_ssize_t item, first = points.items.begin, count = sampler.points_per_item
    cdef char* data = get_address(&coordinates, first, 0, 0)
    cdef int axis
    if sampler.source == PointSource.GRID:
        DISPATCH_COUNT(
            transfer_tuples, sampler.rank, 1, 3, stores, sampler[0], block, coordinates, data, 0, block.count)
    elif sampler.source == PointSource.CONVOLUTION:
        for axis in range(2):  # each kernel position has a channel for y, then one for x
            data = get_address(&coordinates, first, 0, 2 * points.point + 1 - axis)
            transfer_row(stores, coordinates, data, block.coordinates + axis * block.capacity, block.count)
        transfer_row(stores, scales, get_address(&scales, first, 0, points.point), block.scales, block.count)
    else:
        for item in range(first, points.items.end):
            data = get_address(&coordinates, item, 0, 0)
            transfer_tuples(2, stores, sampler[0], block, coordinates, data, (item - first) * count, count)
            transfer_row(stores, scales, get_address(&scales, item, 0, 0), block.scales + (item - first) * count, count)


cdef void load_points(
    const Sampler* sampler, Block* block, PointRange points, View coordinates, View scales,
) noexcept nogil:
    cdef Py_ssize_t i
    cdef int axis
    for i from 0 <= i < (0 if scales.data or sampler.is_planar and not sampler.is_gradient else block.count) by LANES:
        v.store(block.scales + i, v.splat(1))
    transfer_points(False, sampler, block, points, coordinates, scales)
    for axis in range(sampler.rank):  # the lanes after the last point
        v.store(block.coordinates + axis * block.capacity + block.count, v.splat(0))
    v.store(block.scales + block.count, v.splat(0))
    if sampler.source == PointSource.CONVOLUTION:
        add_kernel_positions(sampler, block, points)


cdef void store_point_gradients(
    const Sampler* sampler, Block* block, PointRange points, View coordinates, View scales,
) noexcept nogil:
    transfer_points(True, sampler, block, points, coordinates, scales)
