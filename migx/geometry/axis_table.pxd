"""For one axis, the inputs that each output reads, and their weights: all the geometry that a reduction needs."""

from migx.geometry.taps cimport Taps

cdef enum WindowRule:
    SLIDING
    ADAPTIVE
    EXPLICIT  # each tap has a weight of its own, stored or generated

cdef enum Fill:
    NO_FILL
    EMPTY  # an empty window gives the pipeline's `empty_value`
    ZERO

cdef enum Divisor:
    ONE
    INPUT_COUNT
    PADDED_COUNT

# Positions are those of the dilated input: input i is at `i * input_dilation`.
cdef struct SlidingWindows:
    Py_ssize_t kernel_size, stride, dilation, input_dilation
    Py_ssize_t start  # the position of the first window
    Py_ssize_t padded_end
    Py_ssize_t first_output, window_count  # other outputs are zero
    Py_ssize_t first_input, input_size
    Py_ssize_t gcd, modular_inverse  # of both dilations; of `dilation / gcd` modulo `input_dilation / gcd`
    Py_ssize_t periodic_begin, periodic_end, period  # outputs among which the windows repeat
    Py_ssize_t van_herk_period  # outputs after which they also repeat relative to van Herk blocks; 0 if too many
    Py_ssize_t phase_count  # outputs this far apart read the same inputs modulo `tap_step`

cdef struct ExplicitTaps:
    Py_ssize_t* first_indices
    Py_ssize_t* offsets  # of each output's weights, and of their end
    double* weights

cdef struct Window:
    Py_ssize_t first, count  # the first input, and the number of taps
    double scale  # the reciprocal of the divisor
    Fill fill

cdef struct Span:
    Py_ssize_t begin, end

# Generates the taps of an axis that is too long to store them. Its window may include taps of weight 0.
cdef struct TapGenerator:
    const void* params
    Window (*get_window)(const void* params, Py_ssize_t output_index) noexcept nogil
    Span (*get_input_span)(const void* params, Span outputs) noexcept nogil
    # Writes the count, the weights and only the first, absolute index of each output.
    void (*write_taps)(const void* params, Span outputs, Taps*) noexcept nogil

cdef struct Axis:
    WindowRule rule
    Py_ssize_t output_size, input_size
    Py_ssize_t tap_step, max_tap_count  # inputs between adjacent taps, and taps per output
    double inputs_per_output, window_span  # n adjacent outputs span at most `inputs_per_output * (n - 1) + window_span`
    Divisor divisor
    Fill empty_fill
    const Axis* forward_axis  # in a gradient: the forward axis, whose window scales are the input weights
    SlidingWindows sliding  # for other rules all zero, except for the period of generated taps
    ExplicitTaps explicit
    TapGenerator generator  # instead of `explicit`, if it has `params`


cdef class AxisTable:
    cdef Axis axis
    cdef AxisTable forward_axis
    cdef readonly Py_ssize_t nbytes
    cdef dict conversions  # to the formats of kernels, for launches that share this table

    cdef void init_explicit(self, Py_ssize_t input_size, Py_ssize_t output_size) noexcept
    cdef void set_window_bounds(self) noexcept


cdef int allocate_explicit_taps(AxisTable table, Py_ssize_t weight_count) except -1
cdef Window get_window(const Axis* axis, Py_ssize_t output_index) noexcept nogil
cdef Span get_input_span(const Axis* axis, Span outputs) noexcept nogil
cdef Py_ssize_t get_max_input_size(const Axis* axis, Py_ssize_t output_count) noexcept nogil
cdef bint expand_taps(const Axis* axis, Span outputs, Py_ssize_t origin, Taps* taps, bint keeps_zeros) noexcept nogil
