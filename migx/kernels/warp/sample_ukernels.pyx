"""The general warp ukernel. It filters the interior windows of each block in place, and then the others from copies.

Both take the same loop, so a result does not depend on which of them a point was.
"""

from libc.math cimport fabs
from libc.stdlib cimport labs
from libc.string cimport memcpy, memset

from migx.arithmetic cimport ceil_div
from migx.constants cimport MAX_RANK
from migx.geometry.axis_table cimport Span
from migx.geometry.borders cimport fold_index
from migx.kernels.runtime.executor cimport Region, Vertex
from migx.kernels.runtime.tensor cimport CACHE_LINE, Tensor, allocate_from_arena
from migx.kernels.simd.reduce_op cimport ReduceOp
from migx.kernels.warp.params cimport (
    BLOCK_CAPACITY, EDGE_BATCH_POINTS, MAX_BLOCK_POINTS, MAX_BLOCK_SAMPLES, MAX_CHANNEL_RUN, MAX_LANES,
    MAX_SPATIAL_RANK, MAX_TERM_COUNT, MAX_WINDOW_SIZE, PLANE_GROUP_SIZE, Block, Edge, PositionSource, Row, Warp,
    WarpKernel, Windows, count_overread_pixels,
)

include "../simd/convert.pxi"
include "../simd/reduce.pxi"
include "ukernels/filters.pxi"
include "ukernels/pixels.pxi"
include "ukernels/stores.pxi"

cdef struct Buffers:
    Block* block
    AxisWeights* weights
    AxisWeights* edge_weights
    compute_t* samples
    char* copied_windows

include "ukernels/workspace.pxi"
include "ukernels/blocks.pxi"
include "ukernels/traversal.pxi"


cdef void run_vertex(const void* params, const Tensor* tensors, const Vertex* vertex, char* scratch) noexcept nogil:
    cdef Workspace workspace
    init_workspace(&workspace, <const Warp*>params, tensors, &vertex.output)
    init_buffers(&workspace, scratch)
    run_box(&workspace, tensors, &vertex.output)


functions = {"sample": <size_t>run_vertex}
