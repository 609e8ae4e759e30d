"""Partitions a separable operator into vertices. Like blocks, they depend on the device but never change results."""

cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memset

from migx.arithmetic cimport ceil_div
from migx.arrays cimport find_dtype_code
from migx.constants cimport DTypeCode
from migx.geometry.axis_table cimport Axis, AxisTable, Span, get_input_span
from migx.kernels.runtime.executor cimport KernelPlan, Vertex
from migx.kernels.runtime.partition cimport compute_task_cycles, create_partitioner
from migx.kernels.runtime.tensor cimport Tensor
from migx.kernels.separable.block_loop cimport run_block, run_vertex, store_maxima, store_norms
from migx.kernels.separable.block_tables cimport build_table_cache
from migx.kernels.separable.blocking cimport (
    compute_min_extent, compute_scratch_bytes, next_smaller_extent, select_block_shape,
)
from migx.kernels.separable.kernel_api cimport KernelId, get_kernel_table
from migx.kernels.separable.kernel_selection cimport select_kernel_and_stages
from migx.kernels.separable.pipeline cimport Method, Pipeline, Stage, compute_volume
from migx.kernels.simd.reduce_op cimport ReduceOp

cdef extern from *:
    void atomic_thread_fence "__atomic_thread_fence"(int memory_order)
    int RELEASE "__ATOMIC_RELEASE"

cdef enum:
    LONG_WINDOW_SIZE = 256  # inputs per output from which a grain may be a single output

cdef double MAX_LOAD_IMBALANCE = 1.03  # the largest tile's outputs over the mean

cdef dict REDUCE_OPS = {"sum": ReduceOp.SUM, "max": ReduceOp.MAX, "argmax": ReduceOp.ARGMAX}
# In the order of KernelId and of Method.
KERNEL_NAMES = (
    "stages", "nearest_copy", "strided_windows", "fused_stride1", "fused_sliding", "fused_horizontal_first",
    "fused_vertical_first", "fused_channels_last", "fused_argmax", "fused_argmax_channels_last")
METHOD_NAMES = ("taps", "box_reduce", "contiguous_reduce", "van_herk")


@cython.no_gc
cdef class SeparablePlan(KernelPlan):
    def __init__(
        self, *, input_shape, output_shape, axis_order, tables, str reduction, input_dtype, compute_dtype, device,
        index_strides=None, int power=0, bytes empty_value=b"", int input_tensor=0, int output_tensor=1,
    ):
        """`tables` has an AxisTable for each reduced axis, and None for the others.

        One table may cover several flattened axes; those before the last then have one output, and None.
        """
        self.initialize(
            tuple(input_shape), tuple(output_shape), tuple(axis_order), tuple(tables), reduction, input_dtype,
            compute_dtype, device, index_strides, power, empty_value, input_tensor, output_tensor)

    cdef int initialize(
        self, tuple input_shape, tuple output_shape, tuple axis_order, tuple tables, str reduction, input_dtype,
        compute_dtype, device, index_strides, int power, bytes empty_value, int input_tensor, int output_tensor,
    ) except -1:
        cdef Pipeline* pipeline = &self.pipeline
        cdef Stage* stage
        cdef AxisTable table
        cdef int dim, axis
        self.tables, self.params, self.vertex_function = tables, pipeline, run_vertex
        pipeline.kernels = get_kernel_table(compute_dtype)
        pipeline.op, pipeline.rank, pipeline.power = REDUCE_OPS[reduction], len(output_shape), power
        pipeline.input_tensor, pipeline.output_tensor = input_tensor, output_tensor
        for dim in range(min(len(empty_value), 8)):
            pipeline.empty_value |= <uint64_t><unsigned char>empty_value[dim] << 8 * dim
        if not pipeline.epilogue and (power or pipeline.op == ReduceOp.ARGMAX):  # a subclass may have set one
            pipeline.epilogue = store_norms if power else store_maxima
        for dim, axis in enumerate(axis_order):
            pipeline.axis_order[dim] = axis
            pipeline.input_shape[dim], pipeline.output_shape[dim] = input_shape[axis], output_shape[axis]
            pipeline.index_strides[dim] = index_strides[axis] if index_strides else 0
            table = tables[axis]
            if table is not None:
                stage, pipeline.column_stage = &pipeline.stages[pipeline.stage_count], pipeline.stage_count
                stage.dim = pipeline.column_dim = dim
                stage.axis = pipeline.axes[dim] = &table.axis
                pipeline.stage_count += 1
        pipeline.inner_size = <Py_ssize_t>compute_volume(
            pipeline.output_shape, pipeline.column_dim + 1, pipeline.rank)
        if compute_volume(pipeline.output_shape, 0, pipeline.rank):
            self.total_cycles = select_kernel_and_stages(pipeline, <DTypeCode>find_dtype_code(input_dtype))
        return self.add_vertices(device.tiles, device.tile_bytes)

    def describe_kernel(self):
        if self.pipeline.kernel_id != KernelId.STAGES:
            return KERNEL_NAMES[<int>self.pipeline.kernel_id]
        methods = [METHOD_NAMES[<int>self.pipeline.stages[i].method] for i in range(self.pipeline.stage_count)]
        return f"stages({', '.join(methods)})"

    def get_input_range(self, int axis, Py_ssize_t begin, Py_ssize_t end):
        """Return the range of inputs along `axis` that outputs `begin` to `end` read."""
        cdef int dim = list(self.pipeline.axis_order).index(axis)
        cdef Span inputs = get_dim_input_span(&self.pipeline, dim, Span(begin, end))
        return inputs.begin, inputs.end

    def count_table_bytes(self):
        cdef Py_ssize_t size_bytes = 0
        cdef AxisTable table
        for table in self.tables:
            if table is not None:
                size_bytes += table.nbytes
        return size_bytes

    cdef Py_ssize_t precompute_tables(self, const Tensor* tensors) except -1:
        """Cache the blocks' tables in a copy of `pipeline`, as running vertices may be reading the original."""
        if not (self.vertex_count and self.total_cycles):
            return 0
        memory = bytearray(sizeof(Pipeline))
        cdef Pipeline* pipeline = <Pipeline*><char*>memory
        pipeline[0] = self.pipeline
        self.cache_buffers = [memory, *build_table_cache(pipeline, tensors, self, self.runs_input_regions, run_block)]
        atomic_thread_fence(RELEASE)
        self.publish_pipeline(pipeline)
        return sum(map(len, self.cache_buffers))

    cdef void publish_pipeline(self, const Pipeline* pipeline) noexcept:
        """Make the vertices that start from now on use `pipeline`. A subclass with its own `params` overrides this."""
        if self.params == &self.pipeline:
            self.params = pipeline

    cdef int add_vertices(self, Py_ssize_t tile_count, Py_ssize_t tile_bytes) except -1:
        """Select the block shape and add the vertices. Each tile gets an equal range of grains."""
        cdef Vertex vertex
        if not self.total_cycles:
            return 0
        tile_count = create_partitioner(self.total_cycles, tile_count).tile_count
        self.task_cycles = compute_task_cycles(self.total_cycles, tile_count)
        select_block_shape(&self.pipeline, tile_bytes)
        select_grain_shape(self, tile_count)
        cdef Py_ssize_t i, grain_count = count_grains(self, 0)
        memset(&vertex, 0, sizeof(Vertex))
        vertex.scratch = compute_scratch_bytes(&self.pipeline)
        tile_count = min(tile_count, grain_count)
        for i in range(tile_count):
            vertex.tile = i
            add_grains(self, &vertex, 0, grain_count * i // tile_count, grain_count * (i + 1) // tile_count)
        return 0


cdef void select_grain_shape(SeparablePlan plan, Py_ssize_t tile_count) noexcept:
    """Shrink the grains until the load is balanced. Small grains are cheap, as a vertex merges adjacent ones."""
    cdef const Pipeline* pipeline = &plan.pipeline
    cdef Py_ssize_t min_extent, min_row_vectors = 2 if pipeline.stages[0].method == Method.BOX_REDUCE else 16
    cdef int dim
    plan.grain_shape = plan.pipeline.block_shape
    for dim in range(pipeline.rank):
        min_extent = compute_min_extent(pipeline, dim, min_row_vectors)
        if pipeline.axes[dim] and pipeline.axes[dim].inputs_per_output >= LONG_WINDOW_SIZE:
            min_extent = 1
        if not pipeline.is_unsplittable[dim]:
            while plan.grain_shape[dim] > min_extent and not is_load_balanced(plan, tile_count):
                plan.grain_shape[dim] = max(min_extent, next_smaller_extent(pipeline, dim, plan.grain_shape[dim]))


cdef Py_ssize_t count_grains(SeparablePlan plan, int first_dim) noexcept:
    cdef Py_ssize_t count = 1
    cdef int dim
    for dim in range(first_dim, plan.pipeline.rank):
        count *= ceil_div(plan.pipeline.output_shape[dim], plan.grain_shape[dim])
    return count


cdef bint is_load_balanced(SeparablePlan plan, Py_ssize_t tile_count) noexcept:
    cdef double max_fraction = ceil_div(count_grains(plan, 0), tile_count)
    cdef int dim
    for dim in range(plan.pipeline.rank):
        max_fraction *= <double>plan.grain_shape[dim] / plan.pipeline.output_shape[dim]
    return tile_count == 1 or max_fraction * tile_count <= MAX_LOAD_IMBALANCE


cdef int add_grains(SeparablePlan plan, Vertex* vertex, int dim, Py_ssize_t begin, Py_ssize_t end) except -1:
    """Cover grains `begin` to `end`, numbered in row-major order over the dims from `dim` on, with a few regions."""
    cdef const Pipeline* pipeline = &plan.pipeline
    if dim == pipeline.rank:
        return add_region(plan, vertex, 0)
    cdef Py_ssize_t stop, stride = count_grains(plan, dim + 1), extent = plan.grain_shape[dim]
    cdef int axis = pipeline.axis_order[dim]
    while begin < end:
        stop = end - end % stride
        if begin % stride or stop <= begin:  # part of one index along `dim`
            stop = min(end, begin - begin % stride + stride)
        vertex.output.begin[axis] = begin // stride * extent
        vertex.output.end[axis] = min(pipeline.output_shape[dim], ceil_div(stop, stride) * extent)
        add_grains(plan, vertex, dim + 1, begin % stride, (stop - 1) % stride + 1)
        begin = stop
    return 0


cdef Span get_dim_input_span(const Pipeline* pipeline, int dim, Span outputs) noexcept:
    cdef const Axis* axis = pipeline.axes[dim]
    cdef bint is_flattened = axis.input_size != pipeline.input_shape[dim] if axis else pipeline.output_shape[dim] == 1
    if is_flattened:  # one table covers several axes, and each is read in full
        return Span(0, pipeline.input_shape[dim])
    return get_input_span(axis, outputs) if axis else outputs


cdef int add_region(SeparablePlan plan, Vertex* vertex, int loop_depth) except -1:
    """Add `vertex.output` as vertices of about `task_cycles`, split between blocks along `loop_order[loop_depth:]`."""
    cdef const Pipeline* pipeline = &plan.pipeline
    cdef double cycles = plan.total_cycles
    cdef Span span
    cdef int dim, axis
    for dim in range(pipeline.rank):
        axis = pipeline.axis_order[dim]
        span = Span(vertex.output.begin[axis], vertex.output.end[axis])
        cycles *= <double>(span.end - span.begin) / pipeline.output_shape[dim]
        span = get_dim_input_span(pipeline, dim, span)
        vertex.input.begin[axis], vertex.input.end[axis] = span.begin, span.end
    if loop_depth == pipeline.rank or cycles < 2 * plan.task_cycles:
        vertex.cost = <Py_ssize_t>cycles
        return plan.add_vertex(vertex)
    dim = pipeline.loop_order[loop_depth]
    axis = pipeline.axis_order[dim]
    span = Span(vertex.output.begin[axis], vertex.output.end[axis])
    cdef Py_ssize_t extent = pipeline.block_shape[dim], block_count = ceil_div(span.end - span.begin, extent)
    cdef Py_ssize_t i, task_count = min(block_count, <Py_ssize_t>(cycles / plan.task_cycles))
    for i in range(task_count):
        vertex.output.begin[axis] = span.begin + block_count * i // task_count * extent
        vertex.output.end[axis] = min(span.end, span.begin + block_count * (i + 1) // task_count * extent)
        add_region(plan, vertex, loop_depth + 1)
    vertex.output.begin[axis] = span.begin
    return 0
