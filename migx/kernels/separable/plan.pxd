from migx.constants cimport MAX_RANK
from migx.kernels.runtime.executor cimport KernelPlan
from migx.kernels.separable.pipeline cimport Pipeline


cdef class SeparablePlan(KernelPlan):
    cdef Pipeline pipeline
    cdef tuple tables
    cdef list cache_buffers  # they own a copy of `pipeline` with cached tables, and the memory of those
    cdef Py_ssize_t grain_shape[MAX_RANK]  # a grain is the smallest box of outputs that a tile is assigned
    cdef bint runs_input_regions  # the pipeline runs on each vertex's input region, as in a gradient
    cdef double total_cycles, task_cycles  # estimated cycles: of the whole call, and the target for one vertex

    cdef int initialize(
        self, tuple input_shape, tuple output_shape, tuple axis_order, tuple tables, str reduction, input_dtype,
        compute_dtype, device, index_strides, int power, bytes empty_value, int input_tensor, int output_tensor,
    ) except -1
    cdef int add_vertices(self, Py_ssize_t tile_count, Py_ssize_t tile_bytes) except -1
    cdef void publish_pipeline(self, const Pipeline* pipeline) noexcept
