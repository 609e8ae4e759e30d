from libc.stdint cimport int64_t

from migx.constants cimport DTypeCode
from migx.geometry.taps cimport Taps

# Adds values[i] to sums[indices[i] + i % period * sum_stride], for each index in [begin, end).
cdef struct ScatterParams:
    const char* indices
    const char* values
    DTypeCode dtype
    Py_ssize_t itemsize, count
    char* sums
    Py_ssize_t sum_stride, period, begin, end
    # With `columns`, does so for each of their outputs, `count` indices and `value_stride` bytes apart, with a
    # `sum_stride` of 1. Each index is then one of `row_indices`, plus a tap's index times `column_stride`.
    const Taps* columns
    Py_ssize_t* row_indices
    Py_ssize_t row_count, column_stride, value_stride

# Zeroes `channel_count` interleaved planes of sums, and adds each value at its index. Strides are in elements.
cdef struct IndexedScatterParams:
    const int64_t* indices
    const char* values
    DTypeCode dtype
    Py_ssize_t itemsize, value_count, value_stride  # per plane
    char* sums
    Py_ssize_t plane_size, sum_stride
    Py_ssize_t channel_count, first_index, index_stride  # plane k starts at index first_index + k * index_stride
    int64_t* invalid_index  # receives any index that is outside its plane and is not -1

ctypedef void (*ScatterFunction)(const ScatterParams*) noexcept nogil
ctypedef void (*IndexedScatterFunction)(const IndexedScatterParams*) noexcept nogil
