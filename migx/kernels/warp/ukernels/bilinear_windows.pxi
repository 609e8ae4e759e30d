# Locates the windows of a block for the bilinear kernel, and classifies its points.

# A sum with it holds the start of a window in its high word, and the rounded fraction in its low word.
cdef double POSITION_BIAS = 3.0 * MAX_BILINEAR_SIDE + 0.5 / ONE

cdef enum:
    BIAS_HIGH_WORD = 0x41380000
    ALL_LANES = (1 << LANES) - 1
    MIN_CLASSIFIED_POINTS = 256  # a shorter block is checked faster vector by vector
    MAX_BAND_BYTES = 1 << 30  # the rows that 32-bit offsets address

# A vector of windows, by axis.
cdef struct Positions:
    ivec starts[2]
    ivec fractions[2]

cdef double lane_indices[2][MAX_LANES]  # in the order that `deinterleave_blocks` restores


cdef double compute_position(const Workspace* workspace, int axis, Py_ssize_t point) noexcept nogil:
    cdef const Row* row = &workspace.row
    cdef const Warp* warp = workspace.warp
    cdef double index = row.first + point
    if warp.source != PositionSource.COORDINATES:
        scale = index * row.steps[2] + row.origins[2] if warp.source == PositionSource.PROJECTIVE else 1
        return (index * row.steps[axis] + row.origins[axis]) / scale
    if warp.has_float32_coordinates:
        return (<const float*>row.coordinates[axis])[point]
    return (<const double*>row.coordinates[axis])[point]


cdef inline void compute_positions(
    PositionSource source, bint is_float32, const Row* row, const vec* indices, Py_ssize_t point, Positions* positions,
) noexcept nogil:
    """A position that is NaN or beyond MAX_BILINEAR_SIDE gets an arbitrary start that is beyond it too."""
    cdef vec[2] words, scales
    cdef vec x, below, bias = v.splat_float64(POSITION_BIAS)
    cdef int axis, half
    for half in range(2 if source == PositionSource.PROJECTIVE else 0):
        x = v.fma_float64(indices[half], v.splat_float64(row.steps[2]), v.splat_float64(row.origins[2]))
        scales[half] = v.divide_float64(v.splat_float64(1), x)
    for axis in range(2):
        if source == PositionSource.COORDINATES and is_float32:
            v.prefetch(row.coordinates[axis] + 4 * point + COORDINATE_PREFETCH_BYTES)
            x = v.load_partial(row.coordinates[axis] + 4 * point, min(row.count - point, LANES))
            x = v.min(v.max(x, v.splat(-2 * MAX_BILINEAR_SIDE)), v.splat(2 * MAX_BILINEAR_SIDE))
            below = v.round(x, True)
            positions.starts[axis] = v.to_int(below)
            positions.fractions[axis] = v.to_int(v.mul(v.sub(x, below), v.splat(ONE)))
            continue
        for half in range(2):
            step = v.splat_float64(row.steps[axis])
            if source == PositionSource.AFFINE:
                words[half] = v.fma_float64(indices[half], step, v.splat_float64(row.origins[axis] + POSITION_BIAS))
            elif source == PositionSource.PROJECTIVE:
                x = v.fma_float64(indices[half], step, v.splat_float64(row.origins[axis]))
                words[half] = v.fma_float64(x, scales[half], bias)
            else:
                count = max(min(2 * (row.count - point) - half * LANES, LANES), 0)
                x = v.load_partial(row.coordinates[axis] + 8 * point + half * VECTOR_BYTES, count)
                words[half] = v.add_float64(x, bias)
        if source == PositionSource.COORDINATES:
            v.transpose_tuples(words, 2, False)
        else:
            v.deinterleave_blocks(words)
        positions.starts[axis] = v.sub_int(v.to_bits(words[1]), v.splat_int(BIAS_HIGH_WORD))
        positions.fractions[axis] = v.shift_right_unsigned(v.to_bits(words[0]), v.splat_int(32 - FRACTION_BITS))


cdef inline ivec test_range(ivec x, Py_ssize_t begin, Py_ssize_t end) noexcept nogil:
    """Return a vector that is negative where `x` is not in [`begin`, `end`). Such tests combine with a bitwise or."""
    x = v.sub_int(x, v.splat_int(begin))
    return v.or_int(x, v.sub_int(v.splat_int(end - 1 - begin), x))


cdef inline ivec select_by_sign(ivec test, ivec if_negative, ivec otherwise) noexcept nogil:
    return v.to_bits(v.select(v.is_negative(test), v.from_bits(if_negative), v.from_bits(otherwise)))


cdef inline unsigned find_passed_lanes(ivec test) noexcept nogil:
    return v.mask_to_bits(v.is_negative(test)) ^ ALL_LANES


cdef inline void fold_windows(Border border, Py_ssize_t size, ivec* starts, ivec* fractions) noexcept nogil:
    """Replace the windows that lie beyond either end of an axis by equal ones that are nearer to it."""
    cdef Py_ssize_t repeat_count = border == Border.REFLECT or border == Border.WRAP  # of the element at the edge
    cdef int end
    for end in range(2):
        x = starts[0]
        test = v.sub_int(v.splat_int(size - 2 + repeat_count), x) if end else v.add_int(x, v.splat_int(repeat_count))
        if border == Border.WRAP:
            x, fraction = v.add_int(x, v.splat_int(-size if end else size)), fractions[0]
        elif border == Border.REPLICATE:
            x, fraction = v.splat_int(end * (size - 2)), v.splat_int(end * ONE)
        else:
            x = v.sub_int(v.splat_int(2 * size - 3 + repeat_count if end else -1 - repeat_count), x)
            fraction = v.sub_int(v.splat_int(ONE), fractions[0])
        starts[0], fractions[0] = select_by_sign(test, x, starts[0]), select_by_sign(test, fraction, fractions[0])


cdef inline ivec compute_offsets(const Positions* positions, const Row* row, Py_ssize_t first_row) noexcept nogil:
    cdef ivec offsets = v.mul_int(v.sub_int(positions.starts[0], v.splat_int(first_row)), v.splat_int(row.strides[0]))
    return v.add_int(offsets, v.mul_int(positions.starts[1], v.splat_int(row.strides[1])))


cdef inline ivec test_support(const Positions* positions, const Py_ssize_t* sizes) noexcept nogil:
    """With a constant border, the points that fail this test have its value."""
    return v.or_int(test_range(positions.starts[0], -1, sizes[0]), test_range(positions.starts[1], -1, sizes[1]))


cdef void locate_out_of_range_points(Workspace* workspace, Py_ssize_t first, unsigned lane_bits) noexcept nogil:
    """Locate points whose positions have no fixed-point form."""
    cdef const Warp* warp = workspace.warp
    cdef BilinearBuffers* buffers = workspace.buffers
    cdef Py_ssize_t point
    cdef int axis
    while lane_bits:
        point, edge = first + v.count_trailing_zeros(lane_bits), &buffers.edges[buffers.edge_count]
        lane_bits &= lane_bits - 1
        for axis in range(2):
            x = fold_position(warp.border, compute_position(workspace, axis, point), warp.sizes[axis], 0)
            if x != x:
                append_span(buffers.outside, &buffers.outside_count, point, point + 1)
                break
            edge.starts[axis], buffers.windows.fractions[axis][point] = <int>floor(x), <int>((x - floor(x)) * ONE)
        else:
            edge.point, edge.offset = point, 0
            buffers.edge_count += 1


cdef inline bint locate_border_vector(
    Workspace* workspace, const Row* row, Py_ssize_t first, Positions* positions,
) noexcept nogil:
    """Locate a vector of points that are not all interior. Return whether any is: only then are offsets stored."""
    cdef const Warp* warp = workspace.warp
    cdef BilinearBuffers* buffers = workspace.buffers
    cdef ivec last_starts, test = v.sub_int(v.splat_int(row.count - 1 - first), v.iota())
    cdef unsigned point_bits = find_passed_lanes(test), run_end
    cdef int axis, lane
    cdef int starts[2][LANES]
    if warp.border == Border.CONSTANT:
        test = v.or_int(test, test_support(positions, warp.sizes))
    else:
        for axis in range(2):
            test = v.or_int(test, test_range(positions.starts[axis], -MAX_BILINEAR_SIDE, MAX_BILINEAR_SIDE))
            fold_windows(warp.border, warp.sizes[axis], &positions.starts[axis], &positions.fractions[axis])
    cdef unsigned in_range_bits = find_passed_lanes(test), interior_bits = 0
    cdef unsigned out_of_range_bits = point_bits ^ in_range_bits
    if in_range_bits:
        for axis in range(2):
            v.store(starts[axis], v.from_bits(positions.starts[axis]))
            v.store(buffers.windows.fractions[axis] + first, v.from_bits(positions.fractions[axis]))
        # A load may run past the end of a row if another row follows it in memory.
        last_starts = select_by_sign(
            test_range(positions.starts[0], 0, (warp.sizes[0] - 2) * (row.strides[0] >= 8)),
            v.splat_int(row.last_starts[1]), v.splat_int(warp.sizes[1] - 2))
        test = v.or_int(v.or_int(test, positions.starts[1]), v.sub_int(last_starts, positions.starts[1]))
        test = v.or_int(test, test_range(positions.starts[0], buffers.rows.begin, buffers.rows.end))
        interior_bits = find_passed_lanes(test)
    if interior_bits:
        offsets = compute_offsets(positions, row, buffers.rows.begin)
        valid_offsets = v.permute(v.from_bits(offsets), v.splat_int(v.count_trailing_zeros(interior_bits)))
        v.store(buffers.windows.offsets + first, v.from_bits(select_by_sign(test, v.to_bits(valid_offsets), offsets)))
    cdef unsigned edge_bits = in_range_bits ^ interior_bits
    while edge_bits:
        lane, edge = v.count_trailing_zeros(edge_bits), &buffers.edges[buffers.edge_count]
        edge.point, edge.offset, edge.starts[0], edge.starts[1] = first + lane, 0, starts[0][lane], starts[1][lane]
        buffers.edge_count += 1
        edge_bits &= edge_bits - 1
    while out_of_range_bits and warp.border == Border.CONSTANT:
        lane = v.count_trailing_zeros(out_of_range_bits)
        run_end = out_of_range_bits + (out_of_range_bits & -out_of_range_bits)
        append_span(buffers.outside, &buffers.outside_count, first + lane, first + v.count_trailing_zeros(run_end))
        out_of_range_bits &= run_end
    if out_of_range_bits:
        locate_out_of_range_points(workspace, first, out_of_range_bits)
    return interior_bits


cdef inline void locate_vectors(
    PositionSource source, bint is_float32, bint checks_bounds, Workspace* workspace, Span points,
) noexcept nogil:
    cdef Row row = workspace.row  # stores cannot alias these copies
    cdef BilinearBuffers* buffers = workspace.buffers
    cdef BilinearWindows* windows = &buffers.windows
    cdef Span rows = buffers.rows, interior = Span(points.begin, 0)
    cdef Positions positions
    cdef vec indices[2]
    cdef Py_ssize_t i = points.begin, first
    cdef int k
    for k in range(2):
        indices[k] = v.add_float64(v.load(lane_indices[k]), v.splat_float64(row.first + i))
    while i < points.end:
        first = i
        while True:  # a run of interior vectors
            compute_positions(source, is_float32, &row, indices, i, &positions)
            for k in range(2):
                indices[k] = v.add_float64(indices[k], v.splat_float64(LANES))
            test = test_range(positions.starts[1], 0, row.last_starts[1] + 1)
            test = v.or_int(test, test_range(positions.starts[0], rows.begin, rows.end))
            if checks_bounds and v.any(v.is_negative(test)) or i + LANES >= points.end:
                break
            v.store(windows.offsets + i, v.from_bits(compute_offsets(&positions, &row, rows.begin)))
            for k in range(2):
                v.store(windows.fractions[k] + i, v.from_bits(positions.fractions[k]))
            i += LANES
        interior.end = i if i > first else interior.end
        if locate_border_vector(workspace, &row, i, &positions):
            interior.end = min(i + LANES, row.count)
        elif not interior.end:
            interior.begin = i + LANES
        else:
            v.store(windows.offsets + i, v.from_bits(v.splat_int(windows.offsets[interior.begin])))
        i += LANES
    buffers.interior = interior


cdef inline void locate_matrix_vectors(PositionSource source, Workspace* workspace) noexcept nogil:
    cdef const Row* row = &workspace.row
    cdef BilinearBuffers* buffers = workspace.buffers
    cdef Span points = Span(0, row.count)
    cdef bint addresses_all_rows = buffers.rows.end - buffers.rows.begin == workspace.warp.sizes[0] - 1
    cdef Bounds bounds[2]
    if row.count >= MIN_CLASSIFIED_POINTS:
        bounds[0], bounds[1] = compute_bounds(workspace.warp, row, 0), compute_bounds(workspace.warp, row, 1)
        if addresses_all_rows and is_row_interior(workspace.warp, row, bounds):
            locate_vectors(source, False, False, workspace, points)
            return
        if source == PositionSource.AFFINE and workspace.warp.border == Border.CONSTANT:
            points = find_supported_points(workspace.warp, row, bounds)
    if points.begin:
        append_span(buffers.outside, &buffers.outside_count, 0, points.begin)
    locate_vectors(source, False, True, workspace, points)
    if points.end < row.count:
        append_span(buffers.outside, &buffers.outside_count, points.end, row.count)


cdef void locate_windows(Workspace* workspace) noexcept nogil:
    """Fill the block's buffers. Each offset in a vector of the interior is that of an interior point."""
    cdef const Warp* warp = workspace.warp
    cdef BilinearBuffers* buffers = workspace.buffers
    cdef Py_ssize_t row_count, first_row, row_stride = labs(workspace.row.strides[0])
    cdef Span points = Span(0, workspace.row.count)
    cdef double middle
    buffers.edge_count = buffers.outside_count = 0
    if warp.sizes[0] * row_stride > MAX_BAND_BYTES:  # windows outside a band around the block become edges
        row_count, middle = MAX_BAND_BYTES // row_stride, compute_position(workspace, 0, workspace.row.count // 2)
        first_row = <Py_ssize_t>min(middle, warp.sizes[0]) - row_count // 2 if middle > row_count // 2 else 0
        buffers.rows = Span(first_row, min(first_row + row_count, warp.sizes[0] - 1))
    if warp.source == PositionSource.AFFINE:
        locate_matrix_vectors(PositionSource.AFFINE, workspace)
    elif warp.source == PositionSource.PROJECTIVE:
        locate_matrix_vectors(PositionSource.PROJECTIVE, workspace)
    elif warp.has_float32_coordinates:
        locate_vectors(PositionSource.COORDINATES, True, True, workspace, points)
    else:
        locate_vectors(PositionSource.COORDINATES, False, True, workspace, points)


for index in range(LANES):
    lane_indices[index // 2 % 2][index // 4 * 2 + index % 2] = index
