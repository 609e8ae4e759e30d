"""A separable operator as a pipeline: a vertex is computed block by block, and a block by one stage per reduced axis.

Arrays here are indexed by `dim`, an axis's position in memory order, outermost first. Tensors and regions are
indexed by axis: `axis_order[dim]`.
"""

from libc.stdint cimport uint64_t

from migx.constants cimport MAX_RANK
from migx.geometry.axis_table cimport Axis, Span
from migx.geometry.taps cimport Taps
from migx.kernels.runtime.executor cimport Region
from migx.kernels.runtime.loop_nest cimport BlockView
from migx.kernels.runtime.tensor cimport Rescaling, Tensor
from migx.kernels.separable.kernel_api cimport KernelId, KernelTable, PermuteTable
from migx.kernels.simd.reduce_op cimport ReduceOp

cdef enum Method:
    TAPS  # a list of input indices and weights per output
    BOX_REDUCE  # long windows with a uniform weight
    CONTIGUOUS_REDUCE  # the same for windows that are contiguous in memory; it has its own summation order
    VAN_HERK  # long, overlapping windows: prefix and suffix reductions within window-sized blocks

cdef struct Stage:
    int dim
    Method method
    const Axis* axis
    Py_ssize_t entries_per_output  # Taps entries per output
    Py_ssize_t period  # outputs after which the tables repeat; 0 if they never do
    Py_ssize_t max_segmented_rows  # up to this many rows are split into segments to fill the lanes; 0 for never
    bint is_segmented_scan  # VAN_HERK on so few long rows that blocks are sized for segments
    Py_ssize_t max_input_size  # of a block
    Py_ssize_t horizontal_bytes  # for a permute table or transposed rows; 0 if the stage needs neither

# A stage's tables for one span of outputs. Consecutive blocks often share them.
cdef struct StageTables:
    Span outputs, inputs
    Taps taps  # the indices are relative to `inputs.begin`
    char* input_weights
    bint has_empty_windows  # some output has an empty window
    PermuteTable permute_table
    Py_ssize_t permute_inner_size, permute_input_stride, permute_output_stride  # its cache key; size 0 if unbuilt

cdef struct StageOperands:
    BlockView input, output
    Py_ssize_t input_shape[MAX_RANK]

cdef struct Block:
    Span outputs[MAX_RANK]
    Py_ssize_t shape[MAX_RANK]
    Py_ssize_t first_index  # the ARGMAX index of the first input; indices in scratch are relative to it
    Rescaling rescaling
    bint is_empty  # all windows are empty

# Consumes a block's results from scratch.
ctypedef void (*Epilogue)(const Pipeline*, const Workspace*, const Block*, const BlockView*, void*) noexcept nogil

# The state of one thread while it computes a region.
cdef struct Workspace:
    const Pipeline* pipeline
    const Tensor* tensors
    Epilogue epilogue
    void* epilogue_context
    StageTables tables[MAX_RANK]  # the current tables of each stage
    StageTables scratch_tables[MAX_RANK]  # empty tables in scratch, for cache misses
    Py_ssize_t cache_indices[MAX_RANK]  # of the current tables in `Pipeline.cached_tables`; -1 if in scratch
    char* buffers[2]  # stages write to them alternately
    char* horizontal_buffers[MAX_RANK]
    char* van_herk_buffer
    char* epilogue_buffer
    bint is_dry_run  # build the tables, but call no ukernel

cdef struct Pipeline:
    KernelTable kernels
    ReduceOp op
    int rank, stage_count
    int axis_order[MAX_RANK]
    int loop_order[MAX_RANK]  # the dims of the loop over blocks, outermost first
    int column_dim, column_stage  # the innermost reduced dim, and the index of its stage
    Py_ssize_t inner_size  # elements per pixel: the volume of the dims after `column_dim`
    const Axis* axes[MAX_RANK]  # NULL for a dim that is not reduced
    Stage stages[MAX_RANK]  # in execution order
    StageTables* cached_tables[MAX_RANK]  # precomputed, for each stage
    Py_ssize_t cached_counts[MAX_RANK]
    Py_ssize_t output_shape[MAX_RANK]
    Py_ssize_t input_shape[MAX_RANK]
    Py_ssize_t block_shape[MAX_RANK]
    bint is_unsplittable[MAX_RANK]  # a block must span these dims
    Py_ssize_t index_strides[MAX_RANK]  # of ARGMAX indices
    Py_ssize_t buffer_bytes[2]
    Py_ssize_t van_herk_bytes, epilogue_bytes
    Py_ssize_t max_transposed_size  # elements of the longest window that gets a transpose buffer
    Epilogue epilogue  # NULL if the last stage writes to the output tensor
    int epilogue_dim  # the dim that the epilogue reduces, if any
    int power  # of an Lp norm, else 0
    KernelId kernel_id
    int first_fused_stage  # the first of the two stages that a fused kernel runs, or -1
    bint tensors_fit_cache  # the input and output tensors are likely to be in a cache
    uint64_t empty_value  # the bit pattern of an output with an empty window
    int input_tensor, output_tensor  # indices into the tensors; ARGMAX indices are at `output_tensor + 1`


cdef inline double compute_volume(const Py_ssize_t* shape, int begin_dim, int end_dim) noexcept nogil:
    cdef double volume = 1
    cdef int dim
    for dim in range(begin_dim, end_dim):
        volume *= shape[dim]
    return volume


cdef inline BlockView get_block_view(const Pipeline* pipeline, const Tensor* tensor, const Span* spans) noexcept nogil:
    cdef BlockView view
    cdef int dim
    view.data, view.dtype, view.itemsize, view.index_plane_offset = tensor.data, tensor.dtype, tensor.itemsize, 0
    for dim in range(pipeline.rank):
        view.strides[dim] = tensor.strides[pipeline.axis_order[dim]]
        view.data += spans[dim].begin * view.strides[dim]
    return view


cdef inline Span get_block_span(
    const Pipeline* pipeline, const Region* region, int dim, Py_ssize_t begin,
) noexcept nogil:
    """Return the outputs along `dim` of the block that starts at `begin`, clipped to `region`."""
    return Span(begin, min(begin + pipeline.block_shape[dim], region.end[pipeline.axis_order[dim]]))
