# Classifies whole runs of points from the ends of their row, so that the loops can skip their checks.

# An open interval of positions.
cdef struct Interval:
    double low, high

cdef struct Bounds:
    Interval interior  # of the points that are read in place
    Interval support  # with a constant border, the other points have its value


cdef inline double get_shift(const Warp* warp) noexcept nogil:
    """Return what is added to a position before it is rounded down."""
    return warp.padding + 0.5 * (warp.window_size % 2)


cdef inline Bounds compute_bounds(const Warp* warp, const Row* row, int axis) noexcept nogil:
    cdef double first = (warp.window_size - 1) // 2 - get_shift(warp), last = warp.sizes[axis] - 2 * warp.padding - 1
    cdef double low = first, high = first + row.last_starts[axis] + 1
    if warp.border > Border.REPLICATE and (warp.window_size > 1 or warp.rounds_like_scipy or warp.border > Border.WRAP):
        low, high = max(low, 0), min(high, last)  # the others are folded
    cdef double margin = 1 if warp.border == Border.SCIPY_CONSTANT else warp.padding + warp.window_size / 2.0 + 1
    return Bounds(Interval(low + 1e-5, high - 1e-5), Interval(-margin, last + margin))


cdef Span find_supported_points(const Warp* warp, const Row* row, const Bounds* bounds) noexcept nogil:
    """Return a span of whole vectors outside which an affine row has the constant border value."""
    cdef double low, high, begin = 0, end = row.count
    cdef int axis
    for axis in range(warp.rank):
        origin, step = row.origins[axis], row.steps[axis]
        if fabs(origin) < 1e12 and fabs(step) > 1e-3:
            low, high = (bounds[axis].support.low - origin) / step, (bounds[axis].support.high - origin) / step
            begin, end = max(begin, min(low, high) - row.first - 1), min(end, max(low, high) - row.first + 2)
    if begin >= end:
        return Span(0, 0)
    return Span(<Py_ssize_t>begin // LANES * LANES, min(round_up(<Py_ssize_t>end, LANES), row.count))


cdef bint is_row_interior(const Warp* warp, const Row* row, const Bounds* bounds) noexcept nogil:
    """A matrix maps a row to a line. It is interior if its ends are, and its denominator stays clear of 0."""
    cdef double index, scale = 1, first_scale = 1
    cdef int axis, end, rank = warp.rank
    cdef bint is_precise
    for end in range(2):
        index = row.first + end * (row.count - 1)
        if warp.source == PositionSource.PROJECTIVE:
            scale = index * row.steps[rank] + row.origins[rank]
            first_scale = first_scale if end else scale
            if not (scale * first_scale > 0 and fabs(scale) > 1e-3 * fabs(row.origins[rank])):
                return False
        for axis in range(rank):
            x = index * row.steps[axis] + row.origins[axis]
            x = x / scale if warp.source == PositionSource.PROJECTIVE else x
            is_precise = fabs(row.origins[axis]) < 1e9 * fabs(scale)
            if not (is_precise and bounds[axis].interior.low < x < bounds[axis].interior.high):
                return False
    return True
