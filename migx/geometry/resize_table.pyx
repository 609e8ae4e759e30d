"""Builds the table of one resized axis. No kernel interprets the resize modes.

A long axis stores no taps: each block generates its own, and periodic blocks share them.
"""

from libc.math cimport M_PI, ceil, fabs, pow, sin, sqrt

from migx.geometry.axis_table cimport AxisTable, Fill, Span, TapGenerator, Window, allocate_explicit_taps
from migx.geometry.taps cimport Taps

import math

include "resize_filter.pxi"

cdef enum:
    MAX_STORED_ENTRIES = 1 << 19  # of 8 bytes each
    MAX_CACHED_BYTES = 32 << 20
    CACHE_ENTRY_BYTES = 1024  # besides the taps
    MAX_PERIOD = 2048  # outputs; a block must hold a whole period
    MAX_TRANSPOSED_TAPS = 2048  # each block of a generated gradient computes the whole windows that it overlaps

# In the order of Filter, with each radius before antialiasing.
FILTER_RADII = {
    "round_prefer_floor": 0.5, "round_prefer_ceil": 0.5, "floor": 0.5, "ceil": 0.5, "linear": 1, "area": 1, "cubic": 2,
    "lanczos": 3, "lanczos4": 4, "bspline": 16, "box": 1, "adaptive_average": 1,
}
cdef dict FILTER_TYPES = {name: index for index, name in enumerate(FILTER_RADII)}

# Shapes rarely repeat, but the sizes of single axes do. Guarded by the GIL.
cdef dict cached_tables = {}
cdef Py_ssize_t cached_bytes = 0


cdef class ResizeTable(AxisTable):
    cdef ResizeRule rule
    cdef AxisTable adjoint

    cdef int store_taps(self, bint accumulates) except -1:
        """Compute the taps of every output, without the zeros at either end of its window.

        With `accumulates`, each position is the previous one plus the step, as in Pillow's nearest resize.
        """
        cdef ResizeRule rule = self.rule
        cdef Py_ssize_t _, i, k, skipped_count, offset = 0
        cdef double step = get_slope(&rule), center = step / 2
        for _ in range(<Py_ssize_t>rule.transform.output_offset if accumulates else 0):
            center += step
        allocate_explicit_taps(self, rule.output_size * rule.max_tap_count)
        taps = self.axis.explicit
        for i in range(rule.output_size):
            weights = taps.weights + offset
            position = Position(0, center - 0.5) if accumulates else compute_position(&rule, i)
            window, skipped_count, center = compute_weights(&rule, position, weights), 0, center + step
            while window.count and not weights[window.count - 1]:
                window.count -= 1
            while window.count and not weights[skipped_count]:
                skipped_count, window.count = skipped_count + 1, window.count - 1
            for k in range(window.count if skipped_count else 0):
                weights[k] = weights[k + skipped_count]
            offset += window.count
            taps.first_indices[i], taps.offsets[i + 1] = window.first + skipped_count, offset
        self.set_window_bounds()
        return 0

    cdef void generate_taps(self, bint is_periodic) noexcept:
        cdef ResizeRule* rule = &self.rule
        cdef Py_ssize_t border
        if is_periodic:
            numerator, denominator = int(rule.transform.numerator), int(rule.transform.denominator)
            if denominator <= MAX_PERIOD * (gcd := math.gcd(numerator, denominator)):
                rule.period, rule.input_period = denominator // gcd, numerator // gcd
        self.axis.generator = TapGenerator(rule, get_forward_window, get_forward_span, write_forward_taps)
        self.axis.max_tap_count, self.axis.inputs_per_output = rule.max_tap_count, fabs(get_slope(rule))
        self.axis.window_span = get_window_span(rule)
        border = <Py_ssize_t>ceil(self.axis.window_span)
        self.set_period(rule.period, find_readers(rule, Span(border, rule.input_size - border)))

    cdef void set_period(self, Py_ssize_t period, Span outputs) noexcept:
        if period and outputs.begin < outputs.end:
            self.axis.sliding.period = period
            self.axis.sliding.periodic_begin, self.axis.sliding.periodic_end = outputs.begin, outputs.end

    cdef bint is_identity(self) noexcept:
        cdef Py_ssize_t i, size = self.axis.output_size
        if size != self.axis.input_size:
            return False
        if self.axis.generator.params:
            return get_slope(&self.rule) == 1 and not compute_position(&self.rule, 0).offset
        for i in range(size):
            if self.axis.explicit.first_indices[i] != i or self.axis.explicit.offsets[i + 1] != i + 1:
                return False
        return True

    def transpose(self):
        if self.adjoint is None:
            self.adjoint = self.create_adjoint()
        return self.adjoint

    cdef AxisTable create_adjoint(self):
        cdef const ResizeRule* rule = &self.rule
        cdef double slope = get_slope(rule)
        if not self.axis.generator.params or slope <= 0 or rule.max_tap_count > MAX_TRANSPOSED_TAPS:
            return AxisTable.transpose(self)
        cdef ResizeTable table = ResizeTable.__new__(ResizeTable)
        cdef Py_ssize_t border = 2 * <Py_ssize_t>ceil(self.axis.window_span + slope)
        table.init_explicit(rule.output_size, rule.input_size)
        table.rule = self.rule
        table.axis.generator = TapGenerator(
            &table.rule, get_transposed_window, get_transposed_span, write_transposed_taps)
        # Each edge is also read by all the outputs that lie beyond it.
        table.axis.max_tap_count = max(
            <Py_ssize_t>min(ceil((self.axis.window_span - 1) / slope), rule.output_size),
            get_transposed_window(rule, 0).count, get_transposed_window(rule, rule.input_size - 1).count)
        table.axis.inputs_per_output, table.axis.window_span = 1 / slope, 2 * table.axis.max_tap_count + 1
        table.set_period(rule.input_period, Span(border, rule.input_size - border))
        return table


cdef inline double get_slope(const ResizeRule* rule) noexcept nogil:
    """Return the inputs per output, which are negative in a reversed crop."""
    transform = &rule.transform
    return (transform.end_weight - transform.start_weight) * transform.numerator / transform.denominator


cdef inline double get_window_span(const ResizeRule* rule) noexcept nogil:
    """Return `Axis.window_span`, with a margin for the rounding of positions."""
    return 2 * rule.radius + 1 + (0 if rule.period else rule.input_size * (2.0**-21 if rule.is_float32 else 2.0**-48))


cdef inline Window get_unclipped_window(const ResizeRule* rule, Py_ssize_t output_index) noexcept nogil:
    """Unlike a window, this is monotonic even where a crop leaves the input."""
    return clamp_support(rule, compute_support(rule, compute_position(rule, output_index)))


cdef Window get_forward_window(const void* params, Py_ssize_t output_index) noexcept nogil:
    cdef const ResizeRule* rule = <const ResizeRule*>params
    if is_outside_crop(rule, compute_position(rule, output_index)):
        return Window(0, 0, 1, Fill.EMPTY)
    return get_unclipped_window(rule, output_index)


cdef Span get_forward_span(const void* params, Span outputs) noexcept nogil:
    cdef Window a = get_unclipped_window(<const ResizeRule*>params, outputs.begin)
    cdef Window b = get_unclipped_window(<const ResizeRule*>params, outputs.end - 1)
    return Span(min(a.first, b.first), max(a.first + a.count, b.first + b.count))


cdef void write_forward_taps(const void* params, Span outputs, Taps* taps) noexcept nogil:
    cdef ResizeRule rule = (<const ResizeRule*>params)[0]
    cdef Py_ssize_t i
    for i in range(outputs.end - outputs.begin):
        window = compute_weights(
            &rule, compute_position(&rule, outputs.begin + i), taps.weights + i * taps.max_tap_count)
        taps.counts[i], taps.indices[i * taps.max_tap_count] = window.count, window.first


cdef Py_ssize_t count_outputs_before(const ResizeRule* rule, Py_ssize_t input_index, bint by_last_tap) noexcept nogil:
    """Count the outputs whose first tap, or whose last one, precedes `input_index`."""
    cdef Py_ssize_t middle, low = 0, high = rule.output_size
    while low < high:
        middle = (low + high) // 2
        window = get_unclipped_window(rule, middle)
        if window.first + by_last_tap * (window.count - 1) < input_index:
            low = middle + 1
        else:
            high = middle
    return low


cdef Span find_readers(const ResizeRule* rule, Span inputs) noexcept nogil:
    """Return the outputs whose windows overlap `inputs`."""
    return Span(count_outputs_before(rule, inputs.begin, True), count_outputs_before(rule, inputs.end, False))


cdef Span get_transposed_span(const void* params, Span inputs) noexcept nogil:
    return find_readers(<const ResizeRule*>params, inputs)


cdef Window get_transposed_window(const void* params, Py_ssize_t input_index) noexcept nogil:
    cdef Span readers = get_transposed_span(params, Span(input_index, input_index + 1))
    return Window(readers.begin, readers.end - readers.begin, 1, Fill.NO_FILL)


cdef void write_transposed_taps(const void* params, Span inputs, Taps* taps) noexcept nogil:
    """Scatter the weights of each output that reads `inputs`."""
    cdef ResizeRule rule = (<const ResizeRule*>params)[0]
    cdef Span readers = find_readers(&rule, inputs)
    cdef double weights[MAX_TRANSPOSED_TAPS]
    cdef Py_ssize_t i, j, start
    for j in range(inputs.end - inputs.begin):
        taps.counts[j] = 0
    for i in range(readers.begin, readers.end):
        window = compute_weights(&rule, compute_position(&rule, i), weights)
        start = window.first - inputs.begin
        for j in range(max(start, 0), min(start + window.count, inputs.end - inputs.begin)):
            if not taps.counts[j]:
                taps.indices[j * taps.max_tap_count] = i
            taps.weights[j * taps.max_tap_count + taps.counts[j]] = weights[j - start]
            taps.counts[j] += taps.counts[j] < taps.max_tap_count


cdef CoordinateTransform create_transform(
    str mode, Py_ssize_t input_size, Py_ssize_t output_size, (double, double) scale, (double, double) roi,
) noexcept:
    cdef Py_ssize_t last_input = input_size - 1, last_output = output_size - 1
    cdef CoordinateTransform transform = CoordinateTransform(0.5, 1, 0, last_output, scale[1], scale[0], -0.5)
    if mode == "half_pixel":
        pass
    elif mode == "half_pixel_symmetric":
        transform.output_offset, transform.input_offset = -last_output / 2.0, last_input / 2.0
    elif mode == "tf_half_pixel_for_nn":
        transform.input_offset = 0
    elif mode == "asymmetric" or (mode == "pytorch_half_pixel" and output_size == 1):
        transform.output_offset = transform.input_offset = 0
    elif mode == "asymmetric_float32":
        transform = CoordinateTransform(0, 1, 0, last_output, <float>(scale[1] / scale[0]), 1, 0)
    elif mode == "asymmetric_float64":
        transform = CoordinateTransform(0, 1, 0, last_output, 1 / (scale[0] / scale[1]), 1, 0)
    elif mode == "align_corners":
        transform = CoordinateTransform(0, 1, 0, last_output, last_input, max(last_output, 1), 0)
    elif mode == "tf_crop_and_resize" and output_size > 1:
        transform = CoordinateTransform(0, roi[1], roi[0], last_output, last_input, last_output, 0)
    elif mode == "tf_crop_and_resize":
        transform = CoordinateTransform(1, roi[1], roi[0], 1, last_input, 2, 0)
    return transform


cdef int init_filter(ResizeRule* rule, str name, double scale, bint antialias, double cubic_coeff_a) except -1:
    if name == "simple":
        name = "ceil" if scale < 1 else "floor"
    rule.filter_type, rule.filter_scale = FILTER_TYPES[name], min(1, scale) if antialias else 1
    rule.filter_param = cubic_coeff_a if rule.filter_type == Filter.CUBIC else 1
    if rule.filter_type in (Filter.AREA, Filter.ADAPTIVE_AVERAGE):  # the overlap is a trapezoid in the distance
        rule.filter_scale = 2 * scale / (1 + scale)
        rule.filter_param = min(1, 1 / scale) * rule.filter_scale
    elif rule.filter_type == Filter.BOX:
        rule.filter_scale = 2 * min(1, scale)
    rule.radius = <double>FILTER_RADII[name] / rule.filter_scale + 0.25 * (rule.filter_type == Filter.BOX)
    rule.max_tap_count = <Py_ssize_t>min(<double>rule.input_size, ceil(2 * rule.radius))
    return 0


def clear_resize_tables():
    global cached_bytes
    cached_tables.clear()
    cached_bytes = 0


def build_resize_table(
    input_size, output_size, scale, coordinate_mode, filter, antialias=False, cubic_coeff_a=-0.75,
    exclude_outside=False, roi=(0.0, 1.0), is_float32=False, rounds_before_offset=False, *, first_output=0,
    always_stores=False,
):
    """Return the table, which may be shared, or None for the identity. `scale` is a numerator and a denominator.

    With `is_float32`, positions are rounded to float32; with `rounds_before_offset`, also before their offset is added.
    The table starts at output `first_output`. With `always_stores` it has stored taps, even if long or the identity.
    """
    global cached_bytes
    cdef Py_ssize_t size_bytes
    key = (
        input_size, output_size, scale, coordinate_mode, filter, antialias, cubic_coeff_a, exclude_outside, roi,
        is_float32, rounds_before_offset, first_output, always_stores)
    cdef ResizeTable table = cached_tables.get(key)
    if table is None:
        table = create_table(
            input_size, output_size, scale, coordinate_mode, filter, antialias, cubic_coeff_a, exclude_outside, roi,
            is_float32, rounds_before_offset, first_output, always_stores)
        size_bytes = 3 * table.nbytes + CACHE_ENTRY_BYTES  # with its transpose and its conversions
        if cached_bytes + size_bytes > MAX_CACHED_BYTES:
            clear_resize_tables()
        if size_bytes <= MAX_CACHED_BYTES:
            cached_tables[key], cached_bytes = table, cached_bytes + size_bytes
    return None if table.is_identity() and not always_stores else table


cdef ResizeTable create_table(
    Py_ssize_t input_size, Py_ssize_t output_size, (double, double) ratio, str coordinate_mode, str filter,
    bint antialias, double cubic_coeff_a, bint exclude_outside, (double, double) bounds, bint is_float32,
    bint rounds_before_offset, Py_ssize_t first_output, bint always_stores,
):
    cdef ResizeTable table = ResizeTable.__new__(ResizeTable)
    cdef ResizeRule* rule = &table.rule
    table.init_explicit(input_size, output_size)
    table.axis.empty_fill, rule.input_size, rule.output_size = Fill.EMPTY, input_size, output_size
    rule.transform = create_transform(coordinate_mode, input_size, output_size, ratio, bounds)
    rule.transform.output_offset += first_output
    rule.is_crop, rule.excludes_outside = coordinate_mode == "tf_crop_and_resize", exclude_outside
    rule.is_float32 = is_float32 or coordinate_mode == "asymmetric_float32"
    rule.rounds_before_offset = rounds_before_offset
    rule.crop_tolerance = 1e-15 * (input_size - 1) * (fabs(bounds[0]) + fabs(bounds[1]))  # a few float64 ULPs
    init_filter(rule, filter, ratio[0] / ratio[1] if output_size else 1, antialias, cubic_coeff_a)
    cdef bint accumulates = coordinate_mode == "half_pixel_accumulated"
    cdef bint is_short = output_size * (rule.max_tap_count + 2.0) <= MAX_STORED_ENTRIES or output_size < 2
    cdef bint has_integer_ratio = rule.transform.numerator % 1 == rule.transform.denominator % 1 == 0
    if always_stores or accumulates or is_short:
        table.store_taps(accumulates)
    else:
        table.generate_taps(has_integer_ratio and not (rule.is_crop or rule.is_float32))
    return table
