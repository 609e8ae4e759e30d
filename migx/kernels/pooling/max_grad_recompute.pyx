"""The gradient of max pooling without indices. A vertex recomputes the argmax of each window that overlaps its region
of dx, and accumulates dy in output order, in dx or in scratch."""

from libc.stdint cimport uint64_t
from libc.string cimport memset

from migx.arithmetic cimport ceil_div, round_up
from migx.constants cimport MAX_RANK
from migx.geometry.axis_table cimport Axis, AxisTable, Span, get_input_span
from migx.geometry.taps cimport Taps, slice_taps
from migx.kernels.pooling.scatter_params cimport ScatterFunction, ScatterParams
from migx.kernels.runtime.executor cimport Vertex
from migx.kernels.runtime.loop_nest cimport (
    BlockView, Loop, LoopNest, add_loop, advance_loop_nest, init_loop_nest, make_loop, pop_broadcast_loop,
    pop_contiguous_loop,
)
from migx.kernels.runtime.partition cimport create_partitioner
from migx.kernels.runtime.tensor cimport CACHE_LINE, Tensor
from migx.kernels.separable.block_loop cimport fill_empty_outputs, lay_out_scratch, run_region
from migx.kernels.separable.blocking cimport MIN_HALO_RATIO, select_block_shape
from migx.kernels.separable.pipeline cimport Block, Method, Pipeline, Workspace, get_block_view
from migx.kernels.separable.plan cimport SeparablePlan

from migx.kernels.runtime.isa import load_function

cdef enum:
    MAX_MASKED_WINDOW_SIZE = 16  # pixels, for `scatter_add_masked`
    MAX_REGION_SIZE = 1 << 30  # elements; the vector lanes index them in 32 bits

cdef struct RecomputedGradientParams:
    const Pipeline* pipeline
    ScatterFunction scatter
    int split_dim  # the dimension of the first spatial axis, the only spatial axis that vertices split
    Py_ssize_t sum_bytes  # 0: accumulate in dx, where each region is contiguous

cdef struct GradientRegion:
    const Tensor* dy
    ScatterFunction scatter
    char* sums
    Py_ssize_t first_index  # of the region's first element
    Span index_range  # of the region along `split_dim`, times its index stride


cdef void find_window_rows(
    const Pipeline* pipeline, const Workspace* workspace, const BlockView* view, Py_ssize_t offset,
    ScatterParams* scatter,
) noexcept nogil:
    """Set `scatter.row_indices` to the in-range input rows of the output row at byte `offset` of `view`."""
    cdef Py_ssize_t* rows = scatter.row_indices
    cdef Py_ssize_t coordinates[MAX_RANK]
    cdef Py_ssize_t count = 1, j, k
    cdef Taps taps
    cdef int i, dim
    for dim in range(pipeline.column_dim):
        coordinates[dim], offset = offset // view.strides[dim], offset % view.strides[dim]
    rows[0] = 0
    for i in range(1, pipeline.stage_count):  # stage 0 of an argmax is horizontal
        dim = pipeline.stages[i].dim
        taps = slice_taps(&workspace.tables[i].taps, coordinates[dim], 1)
        for k in reversed(range(taps.counts[0])):
            for j in range(count):
                rows[k * count + j] = rows[j] + taps.indices[k] * pipeline.index_strides[dim]
        count *= taps.counts[0]
    scatter.row_count = 0
    for j in range(count):
        rows[scatter.row_count] = rows[j]
        scatter.row_count += scatter.begin <= rows[j] < scatter.end


cdef bint should_scatter_masked(const Pipeline* pipeline, const Block* block, const BlockView* dy) noexcept nogil:
    """Return whether a masked vector add per pixel of a window is faster than a scalar add per channel."""
    cdef int i, last = pipeline.rank - 1
    cdef double window_size = 1
    for i in range(pipeline.stage_count):
        if pipeline.stages[i].method != Method.TAPS:
            return False
        window_size *= pipeline.stages[i].axis.max_tap_count
    return (
        pipeline.axis_order[last] == 1 and pipeline.column_dim == last - 1 and pipeline.stage_count > 1
        and dy.strides[last] == dy.itemsize and block.shape[last] >= pipeline.kernels.lane_count
        and window_size <= MAX_MASKED_WINDOW_SIZE)


cdef void scatter_block_gradient(
    const Pipeline* pipeline, const Workspace* workspace, const Block* block, const BlockView* results, void* context,
) noexcept nogil:
    """The epilogue: add the dy of `block` to the sums, at the argmax indices in `results`."""
    cdef const GradientRegion* region = <const GradientRegion*>context
    cdef const Py_ssize_t* index_strides = &pipeline.index_strides[0]
    cdef BlockView dy = get_block_view(pipeline, region.dy, block.outputs), indices = results[0]
    cdef Py_ssize_t row_indices[MAX_MASKED_WINDOW_SIZE]
    cdef Py_ssize_t first_index = 0, sum_stride
    cdef bint is_masked = should_scatter_masked(pipeline, block, &dy)
    cdef LoopNest nest
    cdef int i, dim
    if block.is_empty:
        return
    indices.data += results.index_plane_offset
    cdef uint64_t invalid_index = <uint64_t>1 << (8 * indices.itemsize - 1)
    fill_empty_outputs(pipeline, workspace, block, &indices, invalid_index, invalid_index)
    for i in range(pipeline.stage_count):
        first_index += workspace.tables[i].inputs.begin * index_strides[pipeline.stages[i].dim]
    init_loop_nest(&nest)
    for dim in range(pipeline.column_dim if is_masked else pipeline.rank):
        sum_stride = 0 if pipeline.axes[dim] else index_strides[dim]
        add_loop(&nest, make_loop(block.shape[dim], indices.strides[dim], dy.strides[dim], 0, sum_stride))
    cdef Loop row = (
        make_loop(block.shape[pipeline.rank - 1], 0, 0, 0, 1) if is_masked
        else pop_contiguous_loop(&nest, indices.itemsize, dy.itemsize))
    cdef Py_ssize_t count = row.count * (1 if is_masked else pop_broadcast_loop(&nest, &row))
    cdef ScatterParams scatter = ScatterParams(
        NULL, NULL, dy.dtype, dy.itemsize, count, NULL, row.strides[3], row.count,
        max(0, region.index_range.begin - first_index), region.index_range.end - first_index, NULL, &row_indices[0], 0,
        index_strides[pipeline.column_dim], dy.strides[pipeline.column_dim])
    while True:
        if is_masked:
            scatter.columns = &workspace.tables[0].taps
            find_window_rows(pipeline, workspace, &indices, nest.offsets[0], &scatter)
        scatter.indices, scatter.values = indices.data + nest.offsets[0], dy.data + nest.offsets[1]
        scatter.sums = region.sums + (block.first_index - region.first_index + nest.offsets[3]) * indices.itemsize
        region.scatter(&scatter)
        if not advance_loop_nest(&nest):
            return


cdef void run_vertex(const void* context, const Tensor* tensors, const Vertex* vertex, char* scratch) noexcept nogil:
    cdef const RecomputedGradientParams* params = <const RecomputedGradientParams*>context
    cdef const Pipeline* pipeline = params.pipeline
    cdef const Py_ssize_t* strides = &pipeline.index_strides[0]
    cdef Py_ssize_t itemsize = pipeline.kernels.itemsize
    cdef GradientRegion region = GradientRegion(&tensors[0], params.scatter, NULL, 0, Span(0, 0))
    cdef Span spans[MAX_RANK]
    cdef LoopNest nest
    cdef int dim
    memset(spans, 0, sizeof(spans))
    for dim in range(pipeline.rank):
        spans[dim] = Span(vertex.output.begin[pipeline.axis_order[dim]], vertex.output.end[pipeline.axis_order[dim]])
        region.first_index += spans[dim].begin * strides[dim]
        if dim == params.split_dim:
            region.index_range = Span(spans[dim].begin * strides[dim], spans[dim].end * strides[dim])
    cdef BlockView dx = get_block_view(pipeline, &tensors[pipeline.output_tensor], spans)
    init_loop_nest(&nest)
    for dim in range(pipeline.rank):
        add_loop(&nest, make_loop(spans[dim].end - spans[dim].begin, strides[dim] * itemsize, dx.strides[dim], 0, 0))
    cdef Loop row = pop_contiguous_loop(&nest, itemsize, dx.itemsize)
    region.sums = scratch if params.sum_bytes else dx.data
    memset(region.sums, 0, params.sum_bytes if params.sum_bytes else row.count * itemsize)
    run_region(pipeline, tensors, &vertex.input, scratch + params.sum_bytes, scatter_block_gradient, &region)
    cdef bint has_row = params.sum_bytes > 0
    while has_row:
        pipeline.kernels.store_row(
            scratch + nest.offsets[0], dx.data + nest.offsets[1], dx.dtype, dx.itemsize, row.count)
        has_row = advance_loop_nest(&nest)


cdef class RecomputedGradientPlan(SeparablePlan):
    """Its tensors are dy, x and dx, which must be dense. The first spatial axis must have a table."""

    cdef RecomputedGradientParams gradient
    cdef bint can_sum_in_dx  # dx has the compute dtype

    def __init__(self, input_shape, output_shape, axis_order, tables, input_dtype, compute_dtype, device):
        self.runs_input_regions, self.can_sum_in_dx = True, input_dtype == compute_dtype
        self.gradient.scatter = <ScatterFunction><size_t>load_function("pooling.scatter", "scatter_add", compute_dtype)
        self.initialize(
            tuple(input_shape), tuple(output_shape), tuple(axis_order), tuple(tables), "argmax", input_dtype,
            compute_dtype, device, index_strides=None, power=0, empty_value=b"", input_tensor=1, output_tensor=2)

    def describe_kernel(self):
        return f"max_grad_recompute after {super().describe_kernel()}"

    cdef void publish_pipeline(self, const Pipeline* pipeline) noexcept:
        self.gradient.pipeline = pipeline

    cdef int add_vertices(self, Py_ssize_t tile_count, Py_ssize_t tile_bytes) except -1:
        cdef Pipeline* pipeline = &self.pipeline
        cdef const Py_ssize_t* shape = &pipeline.input_shape[0]
        cdef Py_ssize_t extents[MAX_RANK]  # of a vertex's region of dx
        cdef Py_ssize_t size = 1, region_count = 1, min_extent, max_size, itemsize = pipeline.kernels.itemsize
        cdef int dim, split_dim = 0
        for dim in range(pipeline.rank):
            extents[dim], size = shape[dim], size * shape[dim]
            split_dim = dim if pipeline.axis_order[dim] == 2 else split_dim
        if not size:
            return 0
        cdef const Axis* axis = pipeline.axes[split_dim]
        cdef double halo = axis.window_span - axis.inputs_per_output  # both adjacent regions recompute these windows
        tile_count = create_partitioner(self.total_cycles, tile_count).tile_count
        cdef Py_ssize_t min_region_count = 8 * tile_count if tile_count > 1 else 1
        for dim in range(pipeline.rank):
            min_extent = pipeline.kernels.lane_count if dim > split_dim else 1
            max_size = min(tile_bytes // 4, 64 << 10 if dim <= split_dim else tile_bytes) // itemsize
            if pipeline.axis_order[dim] > 2:
                min_extent = shape[dim]
            elif dim == split_dim:
                min_extent = <Py_ssize_t>min(MIN_HALO_RATIO * halo + axis.inputs_per_output, 1e15)
            elif dim > split_dim and self.can_sum_in_dx and region_count >= tile_count and size <= MAX_REGION_SIZE:
                min_extent = shape[dim]  # whole pixels are faster to read and write than parts that fit in the cache
            while extents[dim] > max(min_extent, 1) and (size > max_size or region_count < min_region_count):
                size, region_count = size // extents[dim], region_count // ceil_div(shape[dim], extents[dim])
                extents[dim] = max(min_extent, ceil_div(extents[dim], 2))
                size, region_count = size * extents[dim], region_count * ceil_div(shape[dim], extents[dim])
        cdef bint is_in_place = self.can_sum_in_dx
        size = 1
        for dim in reversed(range(pipeline.rank)):
            pipeline.index_strides[dim], size = size, size * extents[dim]  # an argmax index is an offset in the sums
            is_in_place &= dim <= split_dim or extents[dim] == shape[dim]
            axis = pipeline.axes[dim]  # splitting windows that do not overlap preserves the summation order
            pipeline.is_unsplittable[dim] = (
                pipeline.axis_order[dim] > 2 and (not axis or axis.window_span > axis.inputs_per_output))
        self.gradient.pipeline, self.gradient.split_dim = pipeline, split_dim
        self.gradient.sum_bytes = 0 if is_in_place else round_up(size * itemsize, CACHE_LINE)
        self.params, self.vertex_function = &self.gradient, run_vertex
        select_block_shape(pipeline, max(tile_bytes - self.gradient.sum_bytes, tile_bytes // 2))
        return self.add_region_vertices(extents, region_count, min(tile_count, region_count))

    cdef int add_region_vertices(self, const Py_ssize_t* extents, Py_ssize_t count, Py_ssize_t tile_count) except -1:
        cdef Pipeline* pipeline = &self.pipeline
        cdef AxisTable transposed_table = self.tables[2].transpose()
        cdef Py_ssize_t i, index, split_count, begin
        cdef Workspace workspace
        cdef Vertex vertex
        cdef Span span
        cdef int dim, axis
        memset(&vertex, 0, sizeof(Vertex))
        vertex.scratch = self.gradient.sum_bytes + lay_out_scratch(pipeline, NULL, &workspace)
        vertex.cost = <Py_ssize_t>(self.total_cycles / count)
        for i in range(count):
            vertex.tile, index = i * tile_count // count, i
            for dim in reversed(range(pipeline.rank)):
                axis, split_count = pipeline.axis_order[dim], ceil_div(pipeline.input_shape[dim], extents[dim])
                begin, index = index % split_count * extents[dim], index // split_count
                span = Span(begin, min(pipeline.input_shape[dim], begin + extents[dim]))
                vertex.output.begin[axis], vertex.output.end[axis] = span.begin, span.end
                if axis == 2:  # the windows that overlap the region
                    span = get_input_span(&transposed_table.axis, span)
                elif axis > 2:
                    span = Span(0, pipeline.output_shape[dim])
                vertex.input.begin[axis], vertex.input.end[axis] = span.begin, span.end
            self.add_vertex(&vertex)
        return 0
