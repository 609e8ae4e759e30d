# The IoU of rotated boxes, without sorting or point lists. In the first box's frame, the intersection is the integral
# of the clamped y over the clamped x along the second box's edges, which is continuous in every coordinate.

# The fields of `read_rotated_box`.
cdef struct RotatedVector:
    vec x, y, half_width, half_height, cosine, sine


cdef inline vec clamp_magnitude(vec x, vec bound) noexcept nogil:
    return v.min(v.max(x, v.sub(v.splat(0), bound)), bound)


cdef inline vec integrate_edge(const vec* x, const vec* y, int first, int second, vec width, vec height) noexcept nogil:
    """A clamped linear function is constant, then linear, then constant, along the edge's part inside `width`."""
    cdef vec zero = v.splat(0), one = v.splat(1), start = clamp_magnitude(x[first], width)
    cdef vec end = clamp_magnitude(x[second], width), rise = v.sub(y[second], y[first])
    cdef vec run = v.sub(x[second], x[first])
    # v.max turns the NaN of a vertical edge, whose length here is 0, into 0.
    cdef vec a = v.fma(rise, v.min(v.max(v.divide(v.sub(start, x[first]), run), zero), one), y[first])
    cdef vec b = v.fma(rise, v.min(v.max(v.divide(v.sub(end, x[first]), run), zero), one), y[first])
    cdef vec low = v.min(a, b), high = v.max(a, b)
    cdef vec inner_low = clamp_magnitude(low, height), inner_high = clamp_magnitude(high, height)
    cdef vec above = v.max(v.sub(high, v.max(low, height)), zero)
    cdef vec below = v.max(v.sub(v.min(high, v.sub(zero, height)), low), zero)
    cdef vec inner = v.mul(v.mul(v.sub(inner_high, inner_low), v.add(inner_high, inner_low)), v.splat(0.5))
    cdef vec mean = v.divide(v.fma(height, v.sub(above, below), inner), v.sub(high, low))
    return v.mul(v.sub(end, start), v.select(v.greater(high, low), mean, inner_low))


cdef vec compute_rotated_iou(const RotatedVector* a, const RotatedVector* b) noexcept nogil:
    cdef vec dx = v.sub(b.x, a.x), dy = v.sub(b.y, a.y), area = v.splat(0)
    cdef vec cosine = v.add(v.mul(b.cosine, a.cosine), v.mul(b.sine, a.sine))
    cdef vec sine = v.sub(v.mul(b.sine, a.cosine), v.mul(b.cosine, a.sine))
    cdef vec center_x = v.fma(dx, a.cosine, v.mul(dy, a.sine)), center_y = v.sub(v.mul(dy, a.cosine), v.mul(dx, a.sine))
    cdef vec[4] x, y
    cdef int k
    for k in range(4):
        along = v.mul(b.half_width, v.splat(1 if k == 1 or k == 2 else -1))
        across = v.mul(b.half_height, v.splat(1 if k >= 2 else -1))
        x[k] = v.add(center_x, v.sub(v.mul(along, cosine), v.mul(across, sine)))
        y[k] = v.add(center_y, v.fma(along, sine, v.mul(across, cosine)))
    for k in range(4):
        area = v.add(area, integrate_edge(x, y, k, (k + 1) % 4, a.half_width, a.half_height))
    cdef vec first = v.mul(v.splat(4), v.mul(a.half_width, a.half_height))
    cdef vec second = v.mul(v.splat(4), v.mul(b.half_width, b.half_height))
    area = v.min(v.abs(area), v.min(first, second))
    # What remains of the sum for disjoint boxes, or for those that share an edge, is rounding.
    return v.select(
        v.greater(area, v.mul(v.splat(<compute_t>1e-11), v.min(first, second))),
        v.divide(area, v.sub(v.add(first, second), area)), v.splat(0))
