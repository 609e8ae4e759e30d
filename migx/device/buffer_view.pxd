cimport numpy as cnp

from migx.constants cimport MAX_RANK
from migx.kernels.runtime.buffer_pool cimport Buffer


cdef create_buffer_array(
    Buffer buffer, Py_ssize_t offset, cnp.dtype dtype, int rank, const Py_ssize_t* shape, const Py_ssize_t* strides,
)
cpdef allocate_array(layout)


cdef class BufferView:
    cdef Py_ssize_t block_id, block_bytes, offset
    cdef cnp.dtype dtype
    cdef int rank
    cdef Py_ssize_t shape[MAX_RANK]
    cdef Py_ssize_t strides[MAX_RANK]

    cpdef create_array(self, dict blocks)
