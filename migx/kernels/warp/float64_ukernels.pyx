"""Locates the windows of a block's points. Positions are float64 for every dtype: float32 would move them by 1e-4."""

from libc.math cimport fabs, floor

from migx.arithmetic cimport round_up
from migx.geometry.axis_table cimport Span
from migx.geometry.borders cimport Border, fold_index, fold_position
from migx.kernels.runtime.tensor cimport CACHE_LINE
from migx.kernels.simd cimport vector as v
from migx.kernels.simd.vector cimport LANES, mask, vec
from migx.kernels.warp.params cimport (
    COORDINATE_PREFETCH_BYTES, MAX_LANES, MAX_SPATIAL_RANK, Block, PositionSource, Row, Warp, append_span,
)

include "ukernels/bounds.pxi"

cdef double INTEGER_BIAS = 1.5 * 2.0**52  # a sum with it holds an integer in its low bits

# The constants for which the loop is specialized.
cdef struct Variant:
    int rank
    PositionSource source
    bint checks_bounds, is_nearest
    bint is_general  # a general loop also rounds positions, and may load and store float64


cdef inline mask is_within(vec x, Interval interval, mask conditions) noexcept nogil:
    conditions = v.and_masks(conditions, v.greater(x, v.splat(interval.low)))
    return v.and_masks(conditions, v.greater(v.splat(interval.high), x))


cdef inline void mark_skipped(Block* block, Py_ssize_t begin, Py_ssize_t end, Py_ssize_t* previous_end) noexcept nogil:
    """Exclude points from the interior's start, and let its end be the start of the last run of such points."""
    if begin == block.interior.begin:
        block.interior.begin = end
    if begin != previous_end[0]:
        block.interior.end = begin
    previous_end[0] = end


cdef inline void mark_outside(Block* block, Py_ssize_t begin, Py_ssize_t end, Py_ssize_t* previous_end) noexcept nogil:
    mark_skipped(block, begin, end, previous_end)
    append_span(block.outside, &block.outside_count, begin, end)


cdef void locate_border_points(
    const Warp* warp, const Row* row, Block* block, Py_ssize_t first, const double* positions, Py_ssize_t* skipped_end,
) noexcept nogil:
    """Locate a vector of points one by one. `positions` has LANES values for each axis."""
    cdef Py_ssize_t i, start, offset, size, window_size = warp.window_size, padding = warp.padding
    cdef Py_ssize_t margin = padding + window_size * (window_size > 2)
    cdef double x, below, shift = get_shift(warp)
    cdef bint is_edge, is_outside, has_next_row, rounds_first = window_size == 1 and not warp.rounds_like_scipy
    cdef Border border = warp.border
    cdef int axis
    for i in range(first, min(first + LANES, row.count)):
        edge, offset, is_edge, is_outside = &block.edges[block.edge_count], 0, False, False
        has_next_row = False
        for axis in range(warp.rank):
            x, size = positions[axis * LANES + i - first], warp.sizes[axis]
            x = fold_position(border, floor(x + 0.5) if rounds_first else x, size - 2 * padding, margin) + shift
            if is_outside := x != x:
                break
            below = floor(x) - (window_size == 2 and x == size - 1 > 0)  # the last pixel ends a window that fits
            start = <Py_ssize_t>below - (window_size - 1) // 2
            if window_size == 1:
                start = fold_index(border, start, size)
            if is_outside := border == Border.CONSTANT and not -window_size < start < size:
                break
            if warp.has_float32_fractions:
                (<float*>block.fractions[axis])[i] = <float>(x - below)
            else:
                block.fractions[axis][i] = x - below
            edge.starts[axis], offset = start, offset + start * row.strides[axis]
            # A load may run past the end of a row if another row follows it in memory.
            is_edge |= not 0 <= start <= (size - window_size if has_next_row else row.last_starts[axis])
            has_next_row = start < size - window_size and row.strides[axis] >= CACHE_LINE
        block.offsets[i] = offset
        if is_outside:
            mark_outside(block, i, i + 1, skipped_end)
        elif is_edge:
            edge.point, edge.offset = i, 0
            block.edge_count += 1
            mark_skipped(block, i, i + 1, skipped_end)


cdef inline void compute_positions(
    Variant variant, const Row* row, bint is_float32, Py_ssize_t point, vec indices, vec* positions,
) noexcept nogil:
    """The products are not fused, as in SciPy: the last bit decides ties, and whether a position is outside."""
    cdef vec scale
    cdef int axis
    if variant.source == PositionSource.PROJECTIVE:
        scale = v.fma(indices, v.splat(row.steps[variant.rank]), v.splat(row.origins[variant.rank]))
        scale = v.divide(v.splat(1), scale)
    for axis in range(variant.rank):
        if variant.source != PositionSource.COORDINATES:
            positions[axis] = v.add(v.mul(indices, v.splat(row.steps[axis])), v.splat(row.origins[axis]))
        elif is_float32:
            v.prefetch(row.coordinates[axis] + 4 * point + COORDINATE_PREFETCH_BYTES)
            positions[axis] = v.load_float32(row.coordinates[axis] + 4 * point, row.count - point)
        else:
            positions[axis] = v.load_partial(row.coordinates[axis] + 8 * point, min(row.count - point, LANES))
        if variant.source == PositionSource.PROJECTIVE:
            positions[axis] = v.mul(positions[axis], scale)


cdef inline vec round_to_subpixels(const Warp* warp, const Row* row, int axis, vec indices, vec x) noexcept nogil:
    """Ties round to even. OpenCV's affine warp adds two terms of 10 fraction bits instead, and rounds ties up."""
    if warp.source == PositionSource.AFFINE:
        x = v.round(v.mul(v.mul(indices, v.splat(row.steps[axis])), v.splat(1024)), False)
        x = v.add(x, v.round(v.splat(1024 * row.origins[axis]), False))
        x = v.mul(v.add(x, v.splat(0.5)), v.splat(1.0 / 1024))
    return v.mul(v.round(v.mul(x, v.splat(warp.subpixel_count)), False), v.splat(1 / warp.subpixel_count))


cdef inline void locate_vectors(
    Variant variant, const Warp* warp, const Row* shared_row, const Bounds* shared_bounds, Block* block,
) noexcept nogil:
    cdef Row row = shared_row[0]  # stores cannot alias these copies
    cdef Bounds bounds[MAX_SPATIAL_RANK]
    cdef vec[MAX_SPATIAL_RANK] positions, strides, spilled
    cdef vec x, below, offsets, first_offsets = v.splat(INTEGER_BIAS), shift = v.splat(get_shift(warp))
    cdef bint is_constant = warp.border in (Border.CONSTANT, Border.SCIPY_CONSTANT)
    cdef bint is_float32 = warp.has_float32_coordinates or not variant.is_general
    cdef Py_ssize_t i, skipped_end = -1
    cdef int axis
    for axis in range(variant.rank):
        bounds[axis], strides[axis] = shared_bounds[axis], v.splat(row.strides[axis])
        first_offsets = v.fma(strides[axis], v.splat(-((warp.window_size - 1) // 2)), first_offsets)
    cdef Span points = Span(0, row.count)
    if variant.checks_bounds and variant.source == PositionSource.AFFINE and is_constant:
        points = find_supported_points(warp, shared_row, shared_bounds)
    if points.begin:
        mark_outside(block, 0, points.begin, &skipped_end)
    cdef vec indices = v.add(v.to_compute(v.iota()), v.splat(row.first + points.begin - LANES))
    for i from points.begin <= i < points.end by LANES:
        indices, is_interior = v.add(indices, v.splat(LANES)), v.mask_first_lanes(LANES)
        compute_positions(variant, &row, is_float32, i, indices, positions)
        for axis in range(variant.rank):
            if variant.is_general and warp.subpixel_count:
                positions[axis] = round_to_subpixels(warp, &row, axis, indices, positions[axis])
            is_interior = is_within(positions[axis], bounds[axis].interior, is_interior)
        if variant.checks_bounds and not v.all(is_interior):
            has_support = v.mask_first_lanes(LANES)
            for axis in range(variant.rank):
                spilled[axis] = positions[axis]
                has_support = is_within(positions[axis], bounds[axis].support, has_support)
            if v.any(has_support) or not is_constant:
                locate_border_points(warp, shared_row, block, i, <double*>spilled, &skipped_end)
            else:
                mark_outside(block, i, min(i + LANES, row.count), &skipped_end)
            continue
        offsets = first_offsets
        for axis in range(variant.rank):
            x = v.add(positions[axis], shift) if variant.is_general or variant.is_nearest else positions[axis]
            below = v.round(x, True)
            offsets = v.fma(below, strides[axis], offsets)
            if variant.is_general and not warp.has_float32_fractions:
                v.store(block.fractions[axis] + i, v.sub(x, below))
            elif not variant.is_nearest:
                v.store_float32(<float*>block.fractions[axis] + i, v.sub(x, below), LANES)
        v.store(block.offsets + i, v.from_bits(v.sub_int(v.to_bits(offsets), v.to_bits(v.splat(INTEGER_BIAS)))))
    if points.end < row.count:
        mark_outside(block, points.end, row.count, &skipped_end)
    if skipped_end != row.count:
        block.interior.end = row.count


cdef inline void locate_usual_points(
    int rank, bint is_nearest, const Warp* warp, const Row* row, const Bounds* bounds, Block* block,
) noexcept nogil:
    cdef bint is_projective = warp.source == PositionSource.PROJECTIVE
    if warp.source == PositionSource.COORDINATES:
        locate_vectors(Variant(rank, PositionSource.COORDINATES, True, is_nearest, False), warp, row, bounds, block)
    elif not is_row_interior(warp, row, bounds):
        source = PositionSource.PROJECTIVE if is_projective else PositionSource.AFFINE  # one loop serves both
        locate_vectors(Variant(rank, source, True, is_nearest, False), warp, row, bounds, block)
    elif is_projective:
        locate_vectors(Variant(rank, PositionSource.PROJECTIVE, False, is_nearest, False), warp, row, bounds, block)
    else:
        locate_vectors(Variant(rank, PositionSource.AFFINE, False, is_nearest, False), warp, row, bounds, block)


cdef void locate_points(const void* params, const Row* row, Block* block) noexcept nogil:
    """Fill `block`. From the interior's start to a vector past its end, each offset is that of an interior point."""
    cdef const Warp* warp = <const Warp*>params
    cdef Bounds bounds[MAX_SPATIAL_RANK]
    cdef bint is_float32 = warp.has_float32_coordinates
    cdef Py_ssize_t i, j
    cdef int axis
    block.interior, block.edge_count, block.outside_count = Span(0, 0), 0, 0
    for axis in range(warp.rank):
        bounds[axis] = compute_bounds(warp, row, axis)
    cdef bint is_usual = warp.has_float32_fractions and is_float32 and not (warp.padding or warp.subpixel_count)
    if warp.rank == 2 and is_usual and warp.window_size == 1:
        locate_usual_points(2, True, warp, row, bounds, block)
    elif warp.rank == 2 and is_usual and not get_shift(warp):
        locate_usual_points(2, False, warp, row, bounds, block)
    elif warp.rank == 3 and is_usual and not get_shift(warp):
        locate_usual_points(3, False, warp, row, bounds, block)
    elif warp.rank == 2:
        locate_vectors(Variant(2, warp.source, True, False, True), warp, row, bounds, block)
    elif warp.rank == 3:
        locate_vectors(Variant(3, warp.source, True, False, True), warp, row, bounds, block)
    else:
        locate_vectors(Variant(1, warp.source, True, False, True), warp, row, bounds, block)
    if block.interior.begin >= block.interior.end:
        return
    cdef Py_ssize_t valid_offset = block.offsets[block.interior.begin]
    for i in range(block.edge_count):
        block.offsets[block.edges[i].point] = valid_offset
    for i in range(block.outside_count):
        run = block.outside[i]
        for j in range(max(run.begin, block.interior.begin), min(run.end, block.interior.end)):
            block.offsets[j] = valid_offset
    for i in range(MAX_LANES):
        block.offsets[block.interior.end + i] = valid_offset


functions = {"locate_points": <size_t>locate_points}
