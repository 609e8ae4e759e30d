"""The window geometry of every pooling, and the transposes that gradients need.

Windows are computed on demand, so a long signal needs no table of its length.
"""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from libc.math cimport INFINITY, fabs

from migx.arithmetic cimport ceil_div
from migx.geometry.taps cimport Taps
from migx.huge_pages cimport HUGE_PAGE_BYTES, advise_huge_pages

import numpy as np

from migx.machine import check_memory

DIVISORS = {None: Divisor.ONE, "input_count": Divisor.INPUT_COUNT, "padded_count": Divisor.PADDED_COUNT}


@cython.no_gc
cdef class AxisTable:
    def __dealloc__(self):
        PyMem_Free(self.axis.explicit.first_indices)

    cdef void init_explicit(self, Py_ssize_t input_size, Py_ssize_t output_size) noexcept:
        self.axis.input_size, self.axis.output_size = input_size, output_size
        self.axis.rule, self.axis.tap_step = WindowRule.EXPLICIT, 1

    cdef void set_window_bounds(self) noexcept:
        """Set `max_tap_count`, `inputs_per_output` and `window_span` from the stored taps."""
        cdef const Py_ssize_t* first_indices = self.axis.explicit.first_indices
        cdef const Py_ssize_t* offsets = self.axis.explicit.offsets
        cdef Py_ssize_t i, count, max_count = 1, first = 0, last = self.axis.output_size - 1
        cdef double start, slope = 0, low = INFINITY, high = -INFINITY
        while first <= last and offsets[first] == offsets[first + 1]:
            first += 1
        while first <= last and offsets[last] == offsets[last + 1]:
            last -= 1
        if first < last:
            slope = <double>(first_indices[last] - first_indices[first]) / (last - first)
        for i in range(first, last + 1):
            count, start = offsets[i + 1] - offsets[i], first_indices[i] - slope * i
            if count:
                max_count, low, high = max(max_count, count), min(low, start), max(high, start + count)
        self.axis.max_tap_count, self.axis.inputs_per_output = max_count, fabs(slope)
        self.axis.window_span = max(high - low, 1) + 0.01  # a margin for rounding

    @property
    def max_tap_count(self):
        return self.axis.max_tap_count

    def to_arrays(self):
        """Return `(first_indices, tap_counts, weights, fills)`, with a row for each output.

        Tap k reads input `first_indices + k * tap_step`. A tap of weight 0 is outside the support. `fills`
        holds a `Fill` code: 0 for an output with taps, 1 for the operator's empty value, 2 for zero.
        """
        cdef const Axis* axis = &self.axis
        cdef TapBuffer buffer = TapBuffer(axis.max_tap_count)
        cdef Window window
        cdef Py_ssize_t i, k
        first_indices, tap_counts, fills = np.zeros((3, axis.output_size), np.int64)
        weights = np.zeros((axis.output_size, axis.max_tap_count))
        for i in range(axis.output_size):
            window = get_window(axis, i)
            first_indices[i], tap_counts[i], fills[i] = window.first, window.count, <int>window.fill
            expand_taps(axis, Span(i, i + 1), 0, &buffer.taps, True)
            for k in range(buffer.taps.counts[0]):
                weights[i, k] = buffer.taps.weights[k]
        return first_indices, tap_counts, weights, fills

    @property
    def tap_step(self):
        return self.axis.tap_step

    def transpose(self):
        """Return the adjoint table: for each input, the outputs that read it, with the same weights."""
        cdef const Axis* axis = &self.axis
        cdef const SlidingWindows* rule = &axis.sliding
        cdef AxisTable table
        if axis.rule == WindowRule.EXPLICIT:
            return transpose_explicit_taps(axis)
        if axis.rule == WindowRule.ADAPTIVE:
            table = build_adaptive_table(axis.output_size, axis.input_size)
        else:
            span = (rule.kernel_size - 1) * rule.dilation
            table = build_sliding_table(
                rule.window_count, axis.input_size, rule.kernel_size, rule.input_dilation, rule.dilation, rule.stride,
                (rule.start + span, 0))
            table.axis.input_size, table.axis.sliding.first_input = axis.output_size, rule.first_output
            # Near the ends, the windows that read an input have different divisors.
            table.axis.sliding.periodic_begin = border = span // rule.input_dilation + 1
            table.axis.sliding.periodic_end = axis.input_size - border - 1 - rule.stride // rule.input_dilation
        table.axis.empty_fill = Fill.NO_FILL
        if axis.divisor != Divisor.ONE:
            table.forward_axis, table.axis.forward_axis = self, axis
        return table


cdef class TapBuffer:
    """Owns the `Taps` of one output."""

    cdef Taps taps

    def __cinit__(self, Py_ssize_t max_tap_count):
        cdef double* weights = <double*>PyMem_Malloc((max_tap_count + 1) * (sizeof(double) + sizeof(int)))
        if not weights:
            raise MemoryError
        cdef int* counts = <int*>(weights + max_tap_count)
        self.taps = Taps(1, max_tap_count, counts, counts + 1, weights)

    def __dealloc__(self):
        PyMem_Free(self.taps.weights)


cdef Py_ssize_t compute_gcd(Py_ssize_t a, Py_ssize_t b) noexcept:
    while b:
        a, b = b, a % b
    return a


def build_sliding_table(
    Py_ssize_t input_size, Py_ssize_t window_count, Py_ssize_t kernel, Py_ssize_t stride, Py_ssize_t dilation,
    Py_ssize_t input_dilation, (Py_ssize_t, Py_ssize_t) padding, output_padding=(0, 0), divisor=None,
):
    """Return the table of sliding windows over `input_size` inputs that are `input_dilation` apart."""
    cdef AxisTable table = AxisTable.__new__(AxisTable)
    cdef Axis* axis = &table.axis
    cdef Py_ssize_t gcd = compute_gcd(dilation, input_dilation), span = (kernel - 1) * dilation
    cdef Py_ssize_t tap_period = input_dilation // gcd, dilated_size = max(0, (input_size - 1) * input_dilation + 1)
    cdef Py_ssize_t first_output = output_padding[0]
    axis.output_size, axis.input_size = first_output + window_count + <Py_ssize_t>output_padding[1], input_size
    axis.rule, axis.divisor, axis.tap_step = WindowRule.SLIDING, DIVISORS[divisor], dilation // gcd
    axis.empty_fill = Fill.ZERO if axis.divisor == Divisor.PADDED_COUNT else Fill.EMPTY
    axis.max_tap_count = max(1, min((kernel - 1) // tap_period, max(input_size - 1, 0) // axis.tap_step) + 1)
    axis.inputs_per_output, axis.window_span = <double>stride / input_dilation, <double>span / input_dilation + 1
    cdef Py_ssize_t period = input_dilation // compute_gcd(stride, input_dilation)
    cdef Py_ssize_t block_size = axis.max_tap_count * axis.tap_step
    cdef double van_herk_period = <double>period * (
        block_size // compute_gcd(block_size, period * stride // input_dilation))
    axis.sliding = SlidingWindows(
        kernel_size=kernel, stride=stride, dilation=dilation, input_dilation=input_dilation,
        start=-padding[0], padded_end=dilated_size + padding[1],
        first_output=first_output, window_count=window_count, first_input=0, input_size=input_size,
        gcd=gcd, modular_inverse=pow(<object>axis.tap_step, -1, tap_period) if tap_period > 1 else 0,
        periodic_begin=first_output - floor_div(-padding[0], stride),
        periodic_end=first_output + min(window_count, floor_div(dilated_size - 1 - span + padding[0], stride) + 1),
        period=period, van_herk_period=<Py_ssize_t>van_herk_period if van_herk_period < 1 << 24 else 0,
        phase_count=dilation // compute_gcd(stride, dilation))
    return table


def build_adaptive_table(Py_ssize_t input_size, Py_ssize_t window_count, divisor=None):
    """Return the table of adaptive pooling. Windows overlap if `window_count` does not divide `input_size`."""
    cdef AxisTable table = AxisTable.__new__(AxisTable)
    cdef Axis* axis = &table.axis
    cdef bint overlaps = input_size % window_count > 0
    axis.rule, axis.divisor, axis.tap_step = WindowRule.ADAPTIVE, DIVISORS[divisor], 1
    axis.output_size, axis.input_size = window_count, input_size
    axis.max_tap_count = min(input_size, ceil_div(input_size, window_count) + overlaps)
    axis.inputs_per_output = <double>input_size / window_count
    axis.window_span = axis.inputs_per_output + 2 * overlaps
    return table


cdef int allocate_explicit_taps(AxisTable table, Py_ssize_t weight_count) except -1:
    """Give `table` the memory for stored taps with `weight_count` weights, all zero."""
    cdef Py_ssize_t output_size = table.axis.output_size
    table.nbytes = (2 * output_size + 1) * sizeof(Py_ssize_t) + weight_count * sizeof(double)
    if table.nbytes >= HUGE_PAGE_BYTES:
        check_memory("the table of an axis", table.nbytes)
    cdef Py_ssize_t* memory = <Py_ssize_t*>PyMem_Calloc(table.nbytes, 1)
    if not memory:
        raise MemoryError
    advise_huge_pages(<char*>memory, table.nbytes)
    table.axis.explicit = ExplicitTaps(memory, memory + output_size, <double*>(memory + 2 * output_size + 1))
    return 0


cdef AxisTable allocate_explicit_table(Py_ssize_t input_size, Py_ssize_t output_size, Py_ssize_t weight_count):
    cdef AxisTable table = AxisTable.__new__(AxisTable)
    table.init_explicit(input_size, output_size)
    allocate_explicit_taps(table, weight_count)
    return table


def build_weighted_sum_table(weights):
    """Return the table of one window over `len(weights)` inputs."""
    cdef AxisTable table = allocate_explicit_table(len(weights), 1, len(weights))
    table.axis.explicit.offsets[1] = len(weights)
    for j, weight in enumerate(weights):
        table.axis.explicit.weights[j] = weight
    table.set_window_bounds()
    return table


cdef AxisTable transpose_explicit_taps(const Axis* axis):
    cdef AxisTable spans = allocate_explicit_table(axis.output_size, axis.input_size, 0)
    cdef TapBuffer buffer = TapBuffer(axis.max_tap_count)
    cdef Py_ssize_t i, j, k, weight_count = 0
    cdef Window window
    cdef Py_ssize_t* first = spans.axis.explicit.first_indices
    cdef Py_ssize_t* end = spans.axis.explicit.offsets
    for i in range(axis.output_size):
        window = get_window(axis, i)
        for j in range(window.first, window.first + window.count):
            first[j], end[j] = first[j] if end[j] else i, i + 1
    for j in range(axis.input_size):
        weight_count += end[j] - first[j]
    cdef AxisTable table = allocate_explicit_table(axis.output_size, axis.input_size, weight_count)
    cdef ExplicitTaps explicit = table.axis.explicit
    for j in range(axis.input_size):
        explicit.first_indices[j], explicit.offsets[j + 1] = first[j], explicit.offsets[j] + end[j] - first[j]
    for i in range(axis.output_size):
        expand_taps(axis, Span(i, i + 1), 0, &buffer.taps, False)
        for k in range(buffer.taps.counts[0]):
            j = buffer.taps.indices[k]
            explicit.weights[explicit.offsets[j] + i - first[j]] = buffer.taps.weights[k]
    table.set_window_bounds()
    return table


cdef inline Py_ssize_t floor_div(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    if b == 1:
        return a
    return a // b if a >= 0 else -((b - 1 - a) // b)


cdef inline Window get_sliding_window(const Axis* axis, Py_ssize_t output_index) noexcept nogil:
    cdef const SlidingWindows* rule = &axis.sliding
    cdef Window window = Window(0, 0, 1, Fill.ZERO)
    if not 0 <= output_index - rule.first_output < rule.window_count:
        return window
    cdef Py_ssize_t start = rule.start + (output_index - rule.first_output) * rule.stride, tap_period = 1
    cdef Py_ssize_t low = max(0, -floor_div(start, rule.dilation))
    cdef Py_ssize_t last_position = (rule.input_size - 1) * rule.input_dilation
    cdef Py_ssize_t high = min(rule.kernel_size - 1, floor_div(last_position - start, rule.dilation))
    if rule.input_dilation > 1:  # only one tap per `tap_period` hits an input; a congruence gives the first
        tap_period = rule.input_dilation // rule.gcd
        low += ((-(start // rule.gcd) % tap_period * rule.modular_inverse - low) % tap_period + tap_period) % tap_period
        if start % rule.gcd:
            high = -1
    if low <= high:
        window.first = rule.first_input + floor_div(start + low * rule.dilation, rule.input_dilation)
        window.count = floor_div(high - low, tap_period) + 1
    window.fill = Fill.NO_FILL if window.count else axis.empty_fill
    if axis.divisor == Divisor.PADDED_COUNT:  # excluding the overhang that ceil_mode adds
        window.scale = 1.0 / max(1, min(rule.kernel_size, floor_div(rule.padded_end - 1 - start, rule.dilation) + 1))
    elif axis.divisor == Divisor.INPUT_COUNT:
        window.scale = 1.0 / max(1, window.count)
    return window


cdef Window get_window(const Axis* axis, Py_ssize_t output_index) noexcept nogil:
    cdef Window window = Window(0, 0, 1, Fill.NO_FILL)
    if axis.rule == WindowRule.SLIDING:
        return get_sliding_window(axis, output_index)
    if axis.generator.params:
        return axis.generator.get_window(axis.generator.params, output_index)
    if axis.rule == WindowRule.EXPLICIT:
        window.first = axis.explicit.first_indices[output_index]
        window.count = axis.explicit.offsets[output_index + 1] - axis.explicit.offsets[output_index]
        window.fill = Fill.NO_FILL if window.count else axis.empty_fill
        return window
    window.first = output_index * axis.input_size // axis.output_size
    window.count = ((output_index + 1) * axis.input_size + axis.output_size - 1) // axis.output_size - window.first
    if axis.divisor != Divisor.ONE:
        window.scale = 1.0 / window.count
    return window


cdef Span get_input_span(const Axis* axis, Span outputs) noexcept nogil:
    """Return a span of inputs that contains all the taps of `outputs`."""
    cdef const SlidingWindows* rule = &axis.sliding
    cdef Span inputs = Span(axis.input_size, 0)
    cdef Py_ssize_t i, first, last, count
    cdef Window window
    if axis.rule == WindowRule.SLIDING:
        first = max(outputs.begin - rule.first_output, 0)
        last = min(outputs.end - rule.first_output, rule.window_count) - 1
        if first <= last:
            first = -floor_div(-rule.start - first * rule.stride, rule.input_dilation)
            last = rule.start + last * rule.stride + (rule.kernel_size - 1) * rule.dilation
            last = floor_div(last, rule.input_dilation)
            inputs = Span(rule.first_input + max(first, 0), rule.first_input + min(last + 1, rule.input_size))
    elif axis.rule == WindowRule.ADAPTIVE:
        window = get_window(axis, outputs.end - 1)
        inputs = Span(get_window(axis, outputs.begin).first, window.first + window.count)
    elif axis.generator.params:
        inputs = axis.generator.get_input_span(axis.generator.params, outputs)
    else:
        for i in range(outputs.begin, outputs.end):
            first, count = axis.explicit.first_indices[i], axis.explicit.offsets[i + 1] - axis.explicit.offsets[i]
            if count:
                inputs = Span(min(inputs.begin, first), max(inputs.end, first + count))
    return inputs if inputs.begin < inputs.end else Span(0, 0)


cdef Py_ssize_t get_max_input_size(const Axis* axis, Py_ssize_t output_count) noexcept nogil:
    cdef double bound = axis.inputs_per_output * (output_count - 1) + axis.window_span
    return <Py_ssize_t>min(<double>axis.input_size, bound * (1 + 1e-12))  # a margin for rounding


cdef bint expand_taps(const Axis* axis, Span outputs, Py_ssize_t origin, Taps* taps, bint keeps_zeros) noexcept nogil:
    """Write the taps of `outputs`, with indices relative to `origin`. Return whether some output has a `Fill`."""
    cdef Py_ssize_t i, k, count, stride = taps.max_tap_count
    cdef bint has_fill = False
    cdef Window window
    cdef double weight
    cdef Span repeats = Span(axis.sliding.periodic_begin, axis.sliding.periodic_end)
    if axis.rule != WindowRule.SLIDING or axis.sliding.input_dilation != 1:
        repeats.end = 0
    if axis.generator.params:
        axis.generator.write_taps(axis.generator.params, outputs, taps)
    for i in range(outputs.end - outputs.begin):
        indices, weights, count = taps.indices + i * stride, taps.weights + i * stride, 0
        if i and repeats.begin < outputs.begin + i < repeats.end:  # the previous window, shifted
            taps.counts[i] = taps.counts[i - 1]
            for k in range(taps.counts[i]):
                indices[k], weights[k] = indices[k - stride] + axis.sliding.stride, weights[k - stride]
            continue
        if axis.generator.params:
            window = Window(indices[0], taps.counts[i], 1, Fill.NO_FILL if taps.counts[i] else axis.empty_fill)
        else:
            window = get_window(axis, outputs.begin + i)
        for k in range(window.count):
            weight = weights[k] if axis.generator.params else get_tap_weight(axis, outputs.begin + i, window, k)
            indices[count], weights[count] = window.first + k * axis.tap_step - origin, weight
            count += keeps_zeros or weight != 0  # a tap of weight 0 is outside the support
        taps.counts[i] = count
        has_fill |= window.fill != Fill.NO_FILL
    return has_fill


cdef inline double get_tap_weight(const Axis* axis, Py_ssize_t i, Window window, Py_ssize_t k) noexcept nogil:
    """Return the weight of tap `k` of output `i`, whose window is `window`."""
    if axis.rule == WindowRule.EXPLICIT:
        return axis.explicit.weights[axis.explicit.offsets[i] + k]
    return get_window(axis.forward_axis, window.first + k * axis.tap_step).scale if axis.forward_axis else window.scale
