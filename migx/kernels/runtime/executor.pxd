from migx.constants cimport MAX_RANK
from migx.kernels.runtime.tensor cimport Tensor

cdef struct Region:
    Py_ssize_t begin[MAX_RANK]
    Py_ssize_t end[MAX_RANK]

# Field for field, `migx.kernels.runtime.executor.VERTEX`.
cdef struct Vertex:
    Py_ssize_t tile
    Py_ssize_t scratch  # bytes
    Py_ssize_t cost  # the planner's estimate, in its own unit
    Py_ssize_t level  # the pyramid level that the regions refer to, in a multi-scale RoiAlign
    Py_ssize_t cached_row_count  # RoiAlign's rows in scratch
    Region output
    Region input

# `tensors` are the operator's inputs, then its outputs, then an optional flag that is set for a NaN.
ctypedef void (*VertexKernel)(const void* params, const Tensor* tensors, const Vertex*, char* scratch) noexcept nogil


cdef class KernelPlan:
    cdef VertexKernel vertex_function
    cdef const void* params
    cdef Vertex* vertices  # in order of tile
    cdef Py_ssize_t vertex_count, capacity
    cdef Py_ssize_t peak_scratch_bytes

    cdef int add_vertex(self, const Vertex* vertex) except -1
    cdef Py_ssize_t precompute_tables(self, const Tensor* tensors) except -1
    cdef KernelPlan get_plan_for_values(self, const Tensor* tensors, int thread_count)
    cdef int validate_values(self, const Tensor* tensors, int thread_count) except -1
    cdef int raise_deferred_errors(self) except -1
    cdef int count_used_threads(self, int thread_count) noexcept nogil
    cdef void execute(self, const Tensor* tensors, char* scratch, int thread_count) noexcept nogil
