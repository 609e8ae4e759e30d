"""Resize fused with the following Add or ArgMax, which reads each block from scratch."""

from migx.constants cimport DTypeCode
from migx.geometry.taps cimport Taps
from migx.kernels.runtime.executor cimport Region, Vertex
from migx.kernels.runtime.loop_nest cimport (
    BlockView, Loop, LoopNest, add_loop, advance_loop_nest, init_loop_nest, make_loop, pop_inner_loop,
)
from migx.kernels.runtime.tensor cimport Tensor
from migx.kernels.separable.block_loop cimport fill_empty_outputs, init_row_loops, run_region
from migx.kernels.separable.kernel_api cimport (
    AxisReduction, AxisView, LoadFormat, PermuteTable, WindowParams, compute_transpose_bytes,
)
from migx.kernels.separable.pipeline cimport Block, Pipeline, Workspace, get_block_view
from migx.kernels.separable.plan cimport SeparablePlan
from migx.kernels.simd.reduce_op cimport ReduceOp

from migx.dtypes import get_dtype_code

cdef enum:
    ARGMAX_BATCH_SIZE = 512  # outputs per ukernel call
    MAX_TRANSPOSED_AXIS_SIZE = 2048  # of a contiguous ArgMax axis

cdef struct ArgMaxParams:
    const Pipeline* pipeline
    DTypeCode dtype  # of x; a resize that only copies elements sees another dtype of the same size
    bint keepdims


cdef class ResizeAddPlan(SeparablePlan):
    """Its tensors are x, the addend and the sum."""

    def __init__(self, **options):
        self.pipeline.epilogue = store_sums
        super().__init__(**options)


cdef void store_sums(
    const Pipeline* pipeline, const Workspace* workspace, const Block* block, const BlockView* results, void* context,
) noexcept nogil:
    cdef BlockView addend = get_block_view(pipeline, &workspace.tensors[1], block.outputs)
    cdef BlockView sums = get_block_view(pipeline, &workspace.tensors[2], block.outputs)
    cdef LoopNest nest
    cdef Loop row = init_row_loops(pipeline, block, results, &sums, &addend, &nest)
    fill_empty_outputs(pipeline, workspace, block, results, pipeline.empty_value, 0)
    while True:
        pipeline.kernels.add_row(
            results.data + nest.offsets[0], addend.data + nest.offsets[2], row.strides[2], sums.data + nest.offsets[1],
            row.count)
        if not advance_loop_nest(&nest):
            return


cdef class ResizeArgMaxPlan(SeparablePlan):
    """Its tensors are x and the indices, in which `axis` has size 1 with `keepdims`, and is absent without."""

    cdef ArgMaxParams argmax_params

    def __init__(self, *, int axis, bint keepdims, dtype, axis_order, output_shape, compute_dtype, **options):
        cdef Py_ssize_t i, transposed_size = min(output_shape[axis], MAX_TRANSPOSED_AXIS_SIZE)
        self.pipeline.epilogue, self.pipeline.epilogue_dim = store_argmax, axis_order.index(axis)
        self.pipeline.is_unsplittable[self.pipeline.epilogue_dim] = True
        # A batch of values and indices, then a transpose buffer for the most lanes and the largest itemsize.
        self.pipeline.epilogue_bytes = (
            2 * ARGMAX_BATCH_SIZE * compute_dtype.itemsize + compute_transpose_bytes(16, 8, transposed_size, 1, 1))
        super().__init__(axis_order=axis_order, output_shape=output_shape, compute_dtype=compute_dtype, **options)
        self.argmax_params = ArgMaxParams(&self.pipeline, <DTypeCode><int>get_dtype_code(dtype), keepdims)
        self.params, self.vertex_function = &self.argmax_params, run_vertex
        for i in range(self.vertex_count):
            self.vertices[i].output.end[axis] = 1

    def get_vertex_table(self):
        cdef int axis = self.pipeline.axis_order[self.pipeline.epilogue_dim]
        table = super().get_vertex_table().copy()
        if not self.argmax_params.keepdims:
            for bounds in (table["output"]["begin"], table["output"]["end"]):
                bounds[:, axis:-1] = bounds[:, axis + 1:]
        return table


cdef void run_vertex(const void* params, const Tensor* tensors, const Vertex* vertex, char* scratch) noexcept nogil:
    cdef ArgMaxParams argmax_params = (<const ArgMaxParams*>params)[0]
    cdef const Pipeline* pipeline = argmax_params.pipeline
    cdef int axis, argmax_axis = pipeline.axis_order[pipeline.epilogue_dim]
    cdef Tensor[2] operands = [tensors[0], tensors[1]]
    cdef Region region = vertex.output
    region.end[argmax_axis] = pipeline.output_shape[pipeline.epilogue_dim]
    if not argmax_params.keepdims:
        for axis in range(argmax_axis + 1, pipeline.rank):
            operands[1].strides[axis] = tensors[1].strides[axis - 1]
    run_region(pipeline, operands, &region, scratch, store_argmax, &argmax_params)


cdef BlockView round_in_place(
    const Pipeline* pipeline, const Block* block, const BlockView* results, const Tensor* x,
) noexcept nogil:
    """Convert `results` to the dtype of `x`, so that values tie as they would in the resized tensor."""
    cdef BlockView rounded = results[0]
    cdef int dim
    if x.itemsize < results.itemsize:
        pipeline.kernels.store_row(
            results.data, results.data, x.dtype, x.itemsize, block.shape[0] * results.strides[0] // results.itemsize)
        rounded.itemsize = x.itemsize
        for dim in range(pipeline.rank):
            rounded.strides[dim] = results.strides[dim] // results.itemsize * x.itemsize
    return rounded


cdef void store_argmax(
    const Pipeline* pipeline, const Workspace* workspace, const Block* block, const BlockView* results, void* context,
) noexcept nogil:
    """The ArgMax is one more reduction, with one window over the whole `epilogue_dim`."""
    cdef int dim, argmax_dim = pipeline.epilogue_dim, axis_size = block.shape[argmax_dim]
    cdef BlockView indices = get_block_view(pipeline, &workspace.tensors[1], block.outputs)
    cdef Py_ssize_t i, begin, count, run_length, itemsize = results.itemsize, batch_bytes = ARGMAX_BATCH_SIZE * itemsize
    cdef int[2] tap_indices = [0, 0]
    cdef double[2] weights = [1, 1]
    cdef WindowParams windows = WindowParams(1, axis_size, 1, NULL, NULL, 0, 0, 0)
    cdef char* buffer = workspace.epilogue_buffer
    cdef char* output
    cdef PermuteTable empty_table = PermuteTable(buffer + 2 * batch_bytes, 0, 0, 1, LoadFormat.WIDENED, False)
    cdef BlockView values = round_in_place(pipeline, block, results, &workspace.tensors[0])
    cdef LoopNest nest
    values.dtype = (<const ArgMaxParams*>context).dtype
    fill_empty_outputs(pipeline, workspace, block, &values, pipeline.empty_value, 0)
    init_loop_nest(&nest)
    for dim in range(pipeline.rank):
        if dim != argmax_dim:
            add_loop(&nest, make_loop(block.shape[dim], values.strides[dim], indices.strides[dim], 0, 0))
    cdef Loop row = pop_inner_loop(&nest)
    cdef bint is_vertical = row.strides[0] == values.itemsize
    cdef bint is_horizontal = not is_vertical and values.strides[argmax_dim] == values.itemsize
    cdef AxisReduction reduction = AxisReduction(
        ReduceOp.ARGMAX, Taps(1, 2, &axis_size, &tap_indices[0], &weights[0]),
        AxisView(NULL, values.dtype, values.itemsize, row.strides[0], values.strides[argmax_dim], 0),
        AxisView(buffer, results.dtype, itemsize, itemsize, itemsize, batch_bytes),
        outer_size=1, input_size=axis_size, inner_size=1, index_stride=1, windows=&windows, is_input_cached=True,
        index_output=NULL)
    while True:
        for begin from 0 <= begin < row.count by ARGMAX_BATCH_SIZE:
            count = min(<Py_ssize_t>ARGMAX_BATCH_SIZE, row.count - begin)
            reduction.input.data = values.data + nest.offsets[0] + begin * row.strides[0]
            reduction.inner_size, reduction.outer_size = count if is_vertical else 1, 1 if is_vertical else count
            if is_horizontal and axis_size <= MAX_TRANSPOSED_AXIS_SIZE:
                pipeline.kernels.reduce_horizontal(&reduction, &empty_table, pipeline.kernels.reduce_box)
            else:
                pipeline.kernels.reduce_box(&reduction)
            output = indices.data + nest.offsets[1] + begin * row.strides[1]
            run_length = count if row.strides[1] == 8 else 1  # int64
            for i from 0 <= i < count by run_length:
                pipeline.kernels.store_indices(
                    buffer + batch_bytes + i * itemsize, output + i * row.strides[1], run_length, 0, 0, run_length)
        if not advance_loop_nest(&nest):
            return
