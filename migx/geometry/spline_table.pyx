"""Builds the table of a piecewise polynomial filter at evenly spaced positions, with any border but a constant one."""

from libc.math cimport INFINITY, fabs, floor
from libc.string cimport memset

from migx.geometry.axis_table cimport AxisTable, Fill, Span, TapGenerator, Window, allocate_explicit_taps
from migx.geometry.borders cimport Border, fold_index, fold_position
from migx.geometry.taps cimport Taps

cdef enum:
    MAX_STORED_ENTRIES = 1 << 19  # a longer table generates the taps of each block

cdef struct SplineRule:
    Border border
    Py_ssize_t input_size, padding, window_size, term_count
    double output_offset, scale, input_offset, max_position
    const double* polynomials


cdef class SplineTable(AxisTable):
    cdef SplineRule rule
    cdef const double[:, ::1] polynomials

    cdef int store_taps(self) except -1:
        cdef Py_ssize_t i
        allocate_explicit_taps(self, self.axis.output_size * self.rule.window_size)
        taps = self.axis.explicit
        for i in range(self.axis.output_size):
            window = compute_taps(&self.rule, i, taps.weights + taps.offsets[i])
            taps.first_indices[i], taps.offsets[i + 1] = window.first, taps.offsets[i] + window.count
        self.set_window_bounds()
        return 0

    cdef void generate_taps(self) noexcept:
        """A reflection moves adjacent positions no further apart, but a wrap does."""
        cdef const SplineRule* rule = &self.rule
        cdef bint wraps = rule.border in (Border.WRAP, Border.SCIPY_WRAP)
        self.axis.generator = TapGenerator(rule, get_window, get_input_span, write_taps)
        self.axis.max_tap_count, self.axis.inputs_per_output = rule.window_size, fabs(rule.scale)
        self.axis.window_span = rule.input_size if wraps else rule.window_size + 2
        if rule.term_count == rule.scale == 1 and not rule.output_offset + rule.input_offset + rule.padding:
            self.axis.sliding.period, self.axis.sliding.periodic_begin = 1, rule.window_size
            self.axis.sliding.periodic_end = max(min(rule.input_size, self.axis.output_size) - rule.window_size, 0)


cdef Window compute_taps(const SplineRule* rule, Py_ssize_t output_index, double* weights) noexcept nogil:
    """Return the window of an output, and write its `weights` unless NULL. Taps that land on one input merge."""
    cdef Py_ssize_t k, term, index, window_size = rule.window_size, first = rule.input_size, last = 0
    cdef double weight, x = min((output_index + rule.output_offset) * rule.scale + rule.input_offset, rule.max_position)
    cdef Py_ssize_t margin = rule.padding + window_size * (window_size > 2)
    x = fold_position(rule.border, x, rule.input_size - 2 * rule.padding, margin)
    if x != x:
        return Window(0, 0, 1, Fill.EMPTY)
    x += rule.padding + 0.5 * (window_size % 2)
    cdef Py_ssize_t start = <Py_ssize_t>floor(x) - (window_size - 1) // 2
    for k in range(window_size):
        index = fold_index(rule.border, start + k, rule.input_size)
        first, last = min(first, index), max(last, index)
    if weights:
        memset(weights, 0, (last + 1 - first) * sizeof(double))
        for k in range(window_size):
            weight = 0
            for term in reversed(range(rule.term_count)):
                weight = weight * (x - floor(x)) + rule.polynomials[k * rule.term_count + term]
            weights[fold_index(rule.border, start + k, rule.input_size) - first] += weight
    return Window(first, last + 1 - first, 1, Fill.NO_FILL)


cdef Window get_window(const void* params, Py_ssize_t output_index) noexcept nogil:
    return compute_taps(<const SplineRule*>params, output_index, NULL)


cdef Span get_input_span(const void* params, Span outputs) noexcept nogil:
    cdef Span inputs = Span((<const SplineRule*>params).input_size, 0)
    cdef Py_ssize_t i
    for i in range(outputs.begin, outputs.end):
        window = get_window(params, i)
        if window.count:
            inputs = Span(min(inputs.begin, window.first), max(inputs.end, window.first + window.count))
    return inputs


cdef void write_taps(const void* params, Span outputs, Taps* taps) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(outputs.end - outputs.begin):
        window = compute_taps(<const SplineRule*>params, outputs.begin + i, taps.weights + i * taps.max_tap_count)
        taps.counts[i], taps.indices[i * taps.max_tap_count] = window.count, window.first


def build_spline_table(
    Py_ssize_t input_size, Py_ssize_t output_size, polynomials, Border border, Py_ssize_t padding=0,
    (double, double, double) transform=(0, 1, 0), double max_position=INFINITY,
):
    """Output i lies at `min((i + transform[0]) * transform[1] + transform[2], max_position)`.

    Positions exclude the `padding` at each end of the input. With `Border.WRAP` it must hold every tap.
    """
    cdef SplineTable table = SplineTable.__new__(SplineTable)
    if border == Border.CONSTANT or border == Border.WRAP and 2 * padding <= len(polynomials):
        raise ValueError(f"a table cannot express border {border} with a padding of {padding}")
    table.polynomials = polynomials
    table.init_explicit(input_size, output_size)
    table.axis.empty_fill = Fill.EMPTY
    table.rule = SplineRule(
        border, input_size, padding, table.polynomials.shape[0], table.polynomials.shape[1], transform[0], transform[1],
        transform[2], max_position, &table.polynomials[0, 0])
    if output_size * (table.rule.window_size + 2.0) <= MAX_STORED_ENTRIES:
        table.store_taps()
    else:
        table.generate_taps()
    return table
