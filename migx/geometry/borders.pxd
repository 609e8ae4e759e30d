"""What lies beyond the ends of an axis. Warps and the tables of splines share these rules."""

from libc.math cimport NAN, fabs, fmod

# In the order of `migx.ops.warp.filters.BORDER_MODES`.
cdef enum Border:
    CONSTANT
    REPLICATE
    REFLECT  # c b a | a b c
    MIRROR  # c b | a b c
    WRAP
    SCIPY_CONSTANT  # a position beyond the first or the last element has no taps; the other positions' are mirrored
    SCIPY_WRAP  # positions wrap with a period of `size - 1`, and taps are mirrored


cdef inline double reduce_modulo(double x, double period) noexcept nogil:
    """`x` is not negative."""
    return x if x < period else fmod(x, period)


cdef inline double fold_position(Border border, double x, Py_ssize_t size, Py_ssize_t margin) noexcept nogil:
    """Return an equivalent of `x` near the axis, or NaN if it has the border value. Ties then round like SciPy's.

    The filter reads only the border from `margin` elements beyond the axis on.
    """
    cdef double period, last = size - 1
    if 0 <= x <= last:
        return x
    if border == Border.SCIPY_CONSTANT or x != x:
        return NAN
    if border == Border.CONSTANT:
        return x if -margin - 1 < x < size + margin else NAN
    if border == Border.REPLICATE:
        return min(max(x, -margin), last + margin)
    if size == 1:
        return 0 * x
    if border == Border.WRAP or border == Border.SCIPY_WRAP:
        period = size if border == Border.WRAP else last
        return period - reduce_modulo(-x, period) if x < 0 else reduce_modulo(x, period)
    cdef double repeat_count = border == Border.REFLECT  # of the element at the edge
    period = 2 * (last + repeat_count)
    cdef double distance = reduce_modulo(fabs(x), period)
    if x < 0:
        return period - distance if 2 * distance > period else distance - repeat_count
    return period - distance - repeat_count if distance >= size else distance


cdef inline Py_ssize_t fold_index(Border border, Py_ssize_t index, Py_ssize_t size) noexcept nogil:
    """Return the element that tap `index` reads, or -1 for the border value."""
    if 0 <= index < size:
        return index
    if border == Border.CONSTANT:
        return -1
    if border == Border.REPLICATE or size == 1:
        return 0 if index < 0 else size - 1
    cdef Py_ssize_t period = size if border == Border.WRAP else 2 * size if border == Border.REFLECT else 2 * size - 2
    index = index % period + period * (index % period < 0)
    return index if index < size else period - index - (border == Border.REFLECT)
