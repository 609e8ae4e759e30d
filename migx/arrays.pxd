cimport cython

from migx.constants cimport MAX_RANK

# The sizes and byte strides of an array.
cdef struct Axes:
    int rank
    Py_ssize_t itemsize
    Py_ssize_t shape[MAX_RANK]
    Py_ssize_t strides[MAX_RANK]


@cython.final
@cython.no_gc
cdef class Layout:
    cdef readonly object dtype
    cdef readonly tuple shape
    cdef Axes axes

    cdef int set_shape(self, dtype, tuple shape) except -1
    cdef Py_ssize_t count_bytes(self) noexcept


cdef str find_dtype_name(dtype)
cdef int find_dtype_code(dtype) except -1
cdef Layout create_layout(dtype, int rank, const Py_ssize_t* shape, const Py_ssize_t* strides)
cdef Layout create_array_layout(value)
cdef Layout create_dense_layout(dtype, tuple shape, tuple order)
cdef Py_ssize_t multiply_saturating(Py_ssize_t a, Py_ssize_t b) noexcept
cpdef tuple make_axis_order(Py_ssize_t rank, innermost_axis=*)
