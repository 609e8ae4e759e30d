from migx.kernels.separable.pipeline cimport Block, Pipeline, Stage, StageOperands, Workspace


cdef void run_stage(Workspace* workspace, int stage_index, const StageOperands* operands) noexcept nogil
cdef bint try_fused_stages(Workspace* workspace, const StageOperands* operands) noexcept nogil
cdef bint run_fused_argmax(Workspace* workspace, const Block* block, const StageOperands* operands) noexcept nogil
cdef bint run_nearest_copy(Workspace* workspace, const Block* block, StageOperands* operands) noexcept nogil
cdef Py_ssize_t compute_segment_size(const Pipeline*, const Stage*, Py_ssize_t output_count) noexcept nogil
