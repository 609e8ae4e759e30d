"""Converts the stored taps of two axes to the image ukernel's format, and bounds the error of fixed point."""

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.math cimport fabs
from libc.stdint cimport INT16_MAX, int16_t

from migx.geometry.axis_table cimport Axis, ExplicitTaps
from migx.kernels.image.params cimport RESULT_FRACTION_BITS

RESULT_UNIT = 1 << RESULT_FRACTION_BITS  # a level, in the fixed-point results that are normalized

cdef enum:
    MAX_FIRST_BITS = 21  # of weights; the ukernel shifts the first sums by at most 16 bits
    MAX_SECOND_BITS = 17
    MAX_SUM_BITS = 22  # the fraction bits of the second sums, which must fit an int32
    MAX_INTERMEDIATE_BITS = 6
    MAX_FIXED_POINT_TAPS = 512  # longer windows cannot meet MAX_ERROR

cdef double MAX_GAIN = 1.7  # of each axis; up to it no sum overflows
cdef double MAX_ERROR = 0.1  # in levels, before the final rounding


cdef class ImageTable:
    def __dealloc__(self):
        PyMem_Free(<void*>self.taps.first_indices)


cdef class ImageFilter:
    """The tables of the axis that is reduced first and of the other. `intermediate_bits` is 0 in floating point."""


cdef ImageTable create_windows(const Axis* axis, Py_ssize_t weight_bytes):
    """Return a table of equally long windows within the axis, with zero weights. Return None if none fit."""
    cdef ImageTable table = ImageTable.__new__(ImageTable)
    cdef ExplicitTaps stored = axis.explicit
    cdef Py_ssize_t i, tap_count = 0, first = axis.input_size, size = axis.output_size
    for i in reversed(range(size)):
        first = min(first, stored.first_indices[i])
        tap_count = max(tap_count, stored.first_indices[i] + stored.offsets[i + 1] - stored.offsets[i] - first)
    tap_count += tap_count % (4 // weight_bytes)
    if tap_count > axis.input_size:
        return None
    table.size, table.nbytes = size, size * (sizeof(int) + tap_count * weight_bytes)
    cdef int* first_indices = <int*>PyMem_Calloc(table.nbytes, 1)
    if not first_indices:
        raise MemoryError
    table.taps, first = ImageTaps(tap_count, first_indices, first_indices + size, 0, False), axis.input_size - tap_count
    for i in reversed(range(size)):
        first_indices[i] = first = min(first, stored.first_indices[i])
    return table


cdef inline Py_ssize_t get_weight_index(const ImageTaps* taps, const ExplicitTaps* stored, Py_ssize_t i) noexcept:
    return i * taps.tap_count + stored.first_indices[i] - taps.first_indices[i]


cdef inline double quantize_window(const double* exact, Py_ssize_t count, double unit, int16_t* weights) noexcept:
    """Round `exact * unit` so that the sum is `unit`, with the least error. Return the sum of the absolute errors."""
    cdef Py_ssize_t k, best, sign, excess = -<Py_ssize_t>unit
    cdef double error, best_error, total_error = 0
    for k in range(count):
        weights[k] = <int16_t>(<int>(exact[k] * unit + 65536.5) - 65536)
        excess, total_error = excess + weights[k], total_error + fabs(weights[k] - exact[k] * unit)
    while excess:
        sign, best, best_error = 1 if excess > 0 else -1, 0, -1
        for k in range(count):
            error = sign * (weights[k] - exact[k] * unit)
            best, best_error = k if error > best_error else best, max(error, best_error)
        weights[best] -= sign
        excess, total_error = excess - sign, total_error + fabs(1 - best_error) - fabs(best_error)
    return total_error


cdef ImageTable quantize_lerp(ImageTable table, ExplicitTaps stored):
    cdef int16_t* weights = <int16_t*>table.taps.weights
    cdef Py_ssize_t i
    cdef double weight
    for i in range(table.size):
        weight = stored.weights[stored.offsets[i]]
        weight = 1 - weight if stored.first_indices[i] == table.taps.first_indices[i] else weight
        weights[2 * i] = weights[2 * i + 1] = -<int>(weight * 2**15 + 0.5)
    # The error includes a rounding to RESULT_FRACTION_BITS, which only the second axis has.
    table.taps.is_lerp, table.gain, table.weight_error = True, 1, 2.0**-15 + 0.5 / 127.5 / (1 << RESULT_FRACTION_BITS)
    return table


cdef ImageTable quantize_table(const Axis* axis, int max_bits):
    """Return a table with as many fraction bits as the largest weight allows, or None if fixed point cannot serve."""
    if axis.generator.params or axis.max_tap_count > MAX_FIXED_POINT_TAPS:
        return None
    cdef ImageTable table = create_windows(axis, sizeof(int16_t))
    cdef ExplicitTaps stored = axis.explicit
    cdef double gain, max_gain = 0, max_error = 0, max_weight = 0
    cdef Py_ssize_t i, k
    for i in range(axis.output_size):
        gain = 0
        for k in range(stored.offsets[i], stored.offsets[i + 1]):
            gain, max_weight = gain + fabs(stored.weights[k]), max(max_weight, fabs(stored.weights[k]))
        max_gain = max(max_gain, gain)
    if table is None or max_gain > MAX_GAIN:
        return None
    if table.taps.tap_count == 2 and max_gain <= 1 + 1e-9:  # no weight is negative
        return quantize_lerp(table, stored)
    while max_weight * (1 << max_bits) > INT16_MAX - 2:
        max_bits -= 1
    for i in range(axis.output_size):
        weights = <int16_t*>table.taps.weights + get_weight_index(&table.taps, &stored, i)
        k = stored.offsets[i + 1] - stored.offsets[i]
        max_error = max(max_error, quantize_window(stored.weights + stored.offsets[i], k, 1 << max_bits, weights))
    table.taps.fraction_bits, table.gain, table.weight_error = max_bits, max_gain, max_error / (1 << max_bits)
    return table


cdef ImageTable get_image_table(AxisTable table, int max_bits):
    """Convert `table` once. A `max_bits` of 0 selects float32."""
    if table.conversions is None:
        table.conversions = {}
    if max_bits not in table.conversions:
        table.conversions[max_bits] = quantize_table(&table.axis, max_bits) if max_bits else convert_table(&table.axis)
    return table.conversions[max_bits]


cpdef ImageFilter create_fixed_point_filter(AxisTable first, AxisTable second):
    """Return None unless the error is at most MAX_ERROR for every uint8 image. No window may be empty."""
    cdef ImageFilter result = ImageFilter.__new__(ImageFilter)
    result.first = get_image_table(first, MAX_FIRST_BITS)
    result.second = get_image_table(second, MAX_SECOND_BITS)
    if result.first is None or result.second is None:
        return None
    result.intermediate_bits = min(<int>MAX_INTERMEDIATE_BITS, MAX_SUM_BITS - result.second.taps.fraction_bits)
    # The errors of an output's weights sum to 0, so they multiply only the inputs' distance from the middle level.
    cdef double first_error = 127.5 * result.first.weight_error + 0.5 / (1 << result.intermediate_bits)
    cdef double error = first_error * result.second.gain + 127.5 * result.first.gain * result.second.weight_error
    return result if error <= MAX_ERROR else None


cdef ImageTable convert_table(const Axis* axis):
    cdef ImageTable table = create_windows(axis, sizeof(float))
    cdef ExplicitTaps stored = axis.explicit
    cdef Py_ssize_t i, k
    for i in range(axis.output_size):
        weights = <float*>table.taps.weights + get_weight_index(&table.taps, &stored, i)
        for k in range(stored.offsets[i + 1] - stored.offsets[i]):
            weights[k] = <float>stored.weights[stored.offsets[i] + k]
    return table


cpdef ImageFilter create_floating_point_filter(AxisTable first, AxisTable second):
    cdef ImageFilter result = ImageFilter.__new__(ImageFilter)
    result.first, result.second = get_image_table(first, 0), get_image_table(second, 0)
    return result
