from migx.geometry.axis_table cimport Span
from migx.kernels.runtime.executor cimport KernelPlan
from migx.kernels.runtime.tensor cimport Tensor
from migx.kernels.separable.pipeline cimport Block, Pipeline, Workspace

ctypedef void (*RunBlockFunction)(Workspace*, Block*) noexcept nogil

cdef Py_ssize_t lay_out_tables(Workspace* workspace, int stage_index, char* memory) noexcept nogil
cdef void load_tables(Workspace* workspace, int stage_index, Span outputs) noexcept nogil
cdef list build_table_cache(Pipeline*, const Tensor*, KernelPlan, bint uses_input_regions, RunBlockFunction)
