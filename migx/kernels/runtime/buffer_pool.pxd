cdef class Buffer:
    cdef char* data
    cdef Py_ssize_t size


cdef Buffer acquire_buffer(Py_ssize_t size, str label)
