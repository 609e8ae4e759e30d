"""Angles in degrees."""

from libc.math cimport M_PI, cos, fmod, rint, sin


cdef inline (double, double) compute_rotation(double degrees) noexcept nogil:
    """Return the cosine and the sine, which are exact for multiples of 90."""
    cdef double angle = degrees if -360 < degrees < 360 else fmod(degrees, 360), quarter_count = rint(angle / 90)
    cdef double cosine = cos((angle - 90 * quarter_count) * (M_PI / 180))
    cdef double sine = sin((angle - 90 * quarter_count) * (M_PI / 180))
    if <int>quarter_count & 1:
        cosine, sine = -sine, cosine
    return (-cosine, -sine) if <int>quarter_count & 2 else (cosine, sine)
