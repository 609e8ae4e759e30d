# The position and the filter weights of one output of a resized axis.

cdef enum Filter:
    NEAREST_TIES_DOWN
    NEAREST_TIES_UP
    FLOOR
    CEIL
    LINEAR
    AREA
    CUBIC
    LANCZOS
    LANCZOS4
    BSPLINE
    BOX
    ADAPTIVE_AVERAGE

# Output i lies at ((i + output_offset) * end_weight + (last_output - i) * start_weight) * numerator / denominator
# + input_offset. Products precede the division, so a position that should be an integer or a tie is exactly that.
cdef struct CoordinateTransform:
    double output_offset, end_weight, start_weight, last_output, numerator, denominator, input_offset

cdef struct ResizeRule:
    CoordinateTransform transform
    Filter filter_type
    Py_ssize_t input_size, output_size, max_tap_count
    Py_ssize_t period, input_period  # if not 0, output `i + period` lies exactly `input_period` after output i
    double radius, filter_scale  # of the filter, in inputs; the factor from inputs to the filter's own unit
    double filter_param  # the cubic's coefficient, or the height at which the area filter's triangle is clipped
    double crop_tolerance
    bint is_crop, excludes_outside, is_float32, rounds_before_offset

# The position `origin + offset` on the input axis.
cdef struct Position:
    Py_ssize_t origin
    double offset

cdef double[10] SINE_COEFFICIENTS = [(-1.0) ** n / math.factorial(2 * n + 1) for n in range(10, 0, -1)]


cdef inline Py_ssize_t floor(double x) noexcept nogil:
    """`x` must fit a Py_ssize_t. libm's `floor` and `rint` are calls in builds without a rounding instruction."""
    return <Py_ssize_t>x - (<Py_ssize_t>x > x)


cdef inline double snap_to_integer(double value, double tolerance) noexcept nogil:
    """Return the nearest integer if it is within `tolerance` of `value`, else `value`."""
    cdef double nearest = value + 1.5 * 2.0**52 - 1.5 * 2.0**52
    return nearest if fabs(value - nearest) <= tolerance else value


cdef inline double evaluate_lanczos(double distance) noexcept nogil:
    """One Taylor series gives both sines, by the triple-angle formula, at a third of the cost of one call to `sin`."""
    cdef double angle = M_PI / 3 * min(distance, 3 - distance), square = angle * angle, series = 0
    cdef int n
    if distance >= 3 or distance == <int>distance:
        return distance == 0
    for n in range(10):
        series = (series + SINE_COEFFICIENTS[n]) * square
    cdef double sine = angle + angle * series, sinc = sine / (M_PI / 3 * distance)
    return sinc * sinc * (1 - 4.0 / 3 * sine * sine)


cdef inline double evaluate_cardinal_spline(double distance) noexcept nogil:
    """The cubic B-spline after its prefilter. Each piece beyond the first is the previous one times the pole."""
    cdef double root = sqrt(3), x = distance - <Py_ssize_t>distance
    if distance < 1:
        return (x - 1) * ((3 * root - 4) * x * x - x - 1)
    return 3 * pow(root - 2, <Py_ssize_t>distance) * x * (1 - x) * (1 - (root - 1) * x)


cdef inline double evaluate_filter(const ResizeRule* rule, Py_ssize_t index, double position) noexcept nogil:
    """Each filter is exactly 0 at its roots: a rounding error would give weight to a NaN outside the support."""
    cdef double a = rule.filter_param, distance = fabs(index - position) * rule.filter_scale
    distance = snap_to_integer(distance, 5e-16 * (fabs(position) * rule.filter_scale + distance))
    if rule.filter_type <= Filter.AREA:
        return min(max(0, 1 - distance), a)
    if rule.filter_type == Filter.LANCZOS:
        return evaluate_lanczos(distance)
    if rule.filter_type == Filter.LANCZOS4:
        return sin(M_PI * distance) * sin(M_PI / 4 * distance) / (distance * distance) if (
            distance < 4 and distance != <int>distance) else (distance == 0) * M_PI * M_PI / 4
    if rule.filter_type == Filter.BSPLINE:
        return evaluate_cardinal_spline(distance)
    if rule.filter_type >= Filter.BOX:
        return distance < 1 or distance == 1 and index > position and rule.filter_type == Filter.BOX
    if distance <= 1:
        return (distance - 1) * ((a + 2) * distance * distance - distance - 1)
    return a * (distance - 1) * (distance - 2) * (distance - 2) if distance < 2 else 0


cdef inline Py_ssize_t round_position(Filter filter_type, double position) noexcept nogil:
    cdef Py_ssize_t below = floor(position)
    cdef double fraction = position - below
    if filter_type == Filter.FLOOR or not fraction:
        return below
    return below + (
        filter_type == Filter.CEIL or fraction > 0.5 or fraction == 0.5 and filter_type == Filter.NEAREST_TIES_UP)


cdef inline Position compute_position(const ResizeRule* rule, Py_ssize_t output_index) noexcept nogil:
    cdef const CoordinateTransform* transform = &rule.transform
    cdef Py_ssize_t period_count = output_index // rule.period if rule.period else 0
    cdef double i = output_index - period_count * rule.period
    cdef double x = (i + transform.output_offset) * transform.end_weight
    x = (x + (transform.last_output - i) * transform.start_weight) * transform.numerator / transform.denominator
    x = (<double><float>x if rule.rounds_before_offset else x) + transform.input_offset
    if rule.is_crop:  # `roi` values such as 0.785 are inexact, which must not move a position off a tie or a border
        x = snap_to_integer(2 * x, 2 * rule.crop_tolerance) / 2
    return Position(period_count * rule.input_period, <double><float>x if rule.is_float32 else x)


cdef inline bint is_outside_crop(const ResizeRule* rule, Position position) noexcept nogil:
    return rule.is_crop and not 0 <= position.offset <= rule.input_size - 1


cdef inline Py_ssize_t clamp_index(const ResizeRule* rule, Py_ssize_t index) noexcept nogil:
    return min(max(index, 0), rule.input_size - 1)


cdef inline Span compute_support(const ResizeRule* rule, Position position) noexcept nogil:
    """Return the indices under the filter, which may lie beyond the edges."""
    cdef double offset = min(max(position.offset, -2.0**62), 2.0**62)
    cdef Py_ssize_t begin
    if rule.filter_type < Filter.LINEAR:
        begin = position.origin + round_position(rule.filter_type, offset)
        return Span(begin, begin + 1)
    return Span(position.origin + floor(offset - rule.radius) + 1, position.origin - floor(-offset - rule.radius))


cdef inline Window clamp_support(const ResizeRule* rule, Span support) noexcept nogil:
    cdef Py_ssize_t first = clamp_index(rule, support.begin), last = clamp_index(rule, support.end - 1)
    return Window(first, min(max(last + 1 - first, 1), rule.max_tap_count), 1, Fill.NO_FILL)


cdef inline Window compute_weights(const ResizeRule* rule, Position position, double* weights) noexcept nogil:
    """Write the normalized weights of an output, and return its window. Taps beyond an edge add to the edge's."""
    if is_outside_crop(rule, position):
        return Window(0, 0, 1, Fill.EMPTY)
    cdef Span support = compute_support(rule, position)
    cdef Window window = clamp_support(rule, support)
    cdef double weight, merged_weight = 0, weight_sum = 0
    cdef Py_ssize_t k
    if rule.excludes_outside:
        support = Span(max(support.begin, 0), min(support.end, rule.input_size))
    if window.count > 1:
        for k in range(support.begin, support.end):
            weight = evaluate_filter(rule, k - position.origin, position.offset)
            merged_weight = weight if 0 < k < window.first + window.count else merged_weight + weight
            weights[min(max(k - window.first, 0), window.count - 1)] = merged_weight
            weight_sum += weight
    if not weight_sum:  # one tap, or every tap was excluded
        weights[0], window.count = 1, 1
    elif weight_sum != 1:
        for k in range(window.count):
            weights[k] /= weight_sum
    return window
