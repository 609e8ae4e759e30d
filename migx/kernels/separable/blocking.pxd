from migx.kernels.separable.pipeline cimport Pipeline

cdef enum:
    MIN_HALO_RATIO = 6  # a block's extent over its halo, the inputs that it shares with the next block

cdef void select_block_shape(Pipeline* pipeline, Py_ssize_t tile_bytes) noexcept
cdef Py_ssize_t compute_scratch_bytes(Pipeline* pipeline) noexcept
cdef Py_ssize_t compute_min_extent(const Pipeline* pipeline, int dim, Py_ssize_t min_row_vectors) noexcept
cdef Py_ssize_t next_smaller_extent(const Pipeline* pipeline, int dim, Py_ssize_t extent) noexcept
