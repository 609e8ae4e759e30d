from migx.geometry.axis_table cimport AxisTable
from migx.kernels.image.params cimport ImageTaps


cdef class ImageTable:
    cdef ImageTaps taps
    cdef Py_ssize_t size, nbytes  # outputs, and the memory of their taps
    cdef double gain  # the largest sum of an output's absolute weights
    cdef double weight_error  # the largest sum of their absolute rounding errors


cdef class ImageFilter:
    cdef ImageTable first, second
    cdef int intermediate_bits


cpdef ImageFilter create_fixed_point_filter(AxisTable first, AxisTable second)
cpdef ImageFilter create_floating_point_filter(AxisTable first, AxisTable second)
