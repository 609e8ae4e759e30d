cimport cython


@cython.no_gc
cdef class Shape:
    cdef readonly object dtype
    cdef readonly tuple lens
    cdef readonly bint dynamic  # whether any size is symbolic or unknown

    cdef int set_fields(self, dtype, lens) except -1
    cdef tuple get_static_lens(self)


@cython.final
cdef class ShapeChecks:
    cdef object op
    cdef tuple inputs, names
    cdef dict symbolic_sizes

    cdef Shape get_input(self, name)
    cdef check_pattern(self, name, tuple pattern)


cdef Shape create_shape(dtype, lens)
