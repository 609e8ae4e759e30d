from libc.stdint cimport uint64_t

from migx.kernels.runtime.executor cimport Region, Vertex
from migx.kernels.runtime.loop_nest cimport BlockView, Loop, LoopNest
from migx.kernels.runtime.tensor cimport Tensor
from migx.kernels.separable.pipeline cimport Block, Epilogue, Pipeline, Workspace


cdef Py_ssize_t lay_out_scratch(const Pipeline* pipeline, char* scratch, Workspace* workspace) noexcept nogil
cdef Py_ssize_t set_buffer_layout(const Pipeline* pipeline, const Py_ssize_t* shape, BlockView* view) noexcept nogil
cdef void run_vertex(const void* params, const Tensor* tensors, const Vertex* vertex, char* scratch) noexcept nogil
cdef void run_region(const Pipeline*, const Tensor*, const Region*, char* scratch, Epilogue, void*) noexcept nogil
cdef void run_block(Workspace* workspace, Block* block) noexcept nogil
cdef void fill_empty_outputs(
    const Pipeline*, const Workspace*, const Block*, const BlockView*, uint64_t empty_bits, uint64_t zero_bits,
) noexcept nogil
cdef Loop init_row_loops(
    const Pipeline*, const Block*, const BlockView*, const BlockView*, const BlockView*, LoopNest*) noexcept nogil
cdef void store_maxima(const Pipeline*, const Workspace*, const Block*, const BlockView*, void*) noexcept nogil
cdef void store_norms(const Pipeline*, const Workspace*, const Block*, const BlockView*, void*) noexcept nogil
