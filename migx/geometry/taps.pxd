# Output i reads input `indices[i * max_tap_count + k]` with the weight at the same offset, for k below `counts[i]`.
cdef struct Taps:
    Py_ssize_t output_count, max_tap_count
    int* counts
    int* indices
    double* weights


cdef inline Taps slice_taps(const Taps* taps, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t offset = first * taps.max_tap_count
    return Taps(count, taps.max_tap_count, taps.counts + first, taps.indices + offset, taps.weights + offset)
