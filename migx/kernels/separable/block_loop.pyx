"""Runs a vertex of a separable operator: `run_vertex` > `run_region` > `run_block` > a fused kernel or each stage.

The last stage writes to the output tensor, or an epilogue does so from scratch, as for ARGMAX and Lp pooling.
"""

from libc.stdint cimport uint16_t, uint32_t, uint64_t
from libc.string cimport memset

from migx.arithmetic cimport round_up
from migx.constants cimport MAX_RANK
from migx.geometry.axis_table cimport Fill, Span, get_window
from migx.kernels.runtime.executor cimport Region, Vertex
from migx.kernels.runtime.loop_nest cimport (
    BlockView, Loop, LoopNest, add_loop, advance_loop_nest, init_loop_nest, make_loop, pop_broadcast_loop,
    pop_contiguous_loop, pop_inner_loop,
)
from migx.kernels.runtime.tensor cimport Rescaling, Tensor, allocate_from_arena, encode_power
from migx.kernels.separable.block_tables cimport load_tables, lay_out_tables
from migx.kernels.separable.kernel_api cimport KernelId
from migx.kernels.separable.pipeline cimport (
    Block, Epilogue, Pipeline, StageOperands, Workspace, get_block_view, get_block_span,
)
from migx.kernels.separable.stage_runner cimport try_fused_stages, run_fused_argmax, run_nearest_copy, run_stage
from migx.kernels.simd.reduce_op cimport ReduceOp

cdef enum:
    MIN_ALIGNED_ROW_VECTORS = 8  # in scratch, rows this long are vector-aligned, and shorter ones contiguous


cdef void run_vertex(const void* params, const Tensor* tensors, const Vertex* vertex, char* scratch) noexcept nogil:
    cdef const Pipeline* pipeline = <const Pipeline*>params
    run_region(pipeline, tensors, &vertex.output, scratch, pipeline.epilogue, NULL)


cdef void run_region(
    const Pipeline* pipeline, const Tensor* tensors, const Region* region, char* scratch, Epilogue epilogue,
    void* epilogue_context,
) noexcept nogil:
    """Compute `region` of the outputs. Each block goes to `epilogue`, or to the output tensor if that is NULL."""
    cdef Workspace workspace
    cdef Block block
    cdef int dim
    for dim in range(pipeline.rank):
        block.outputs[dim] = get_block_span(pipeline, region, dim, region.begin[pipeline.axis_order[dim]])
        if block.outputs[dim].begin >= block.outputs[dim].end:
            return
    block.rescaling = Rescaling.UNSCALED
    lay_out_scratch(pipeline, scratch, &workspace)
    workspace.tensors, workspace.epilogue, workspace.epilogue_context = tensors, epilogue, epilogue_context
    run_block(&workspace, &block)
    while advance_block(pipeline, region, &block):
        run_block(&workspace, &block)


cdef inline bint advance_block(const Pipeline* pipeline, const Region* region, Block* block) noexcept nogil:
    """Move `block` to the next one in `loop_order`. Return False after the last."""
    cdef int i, dim
    for i in reversed(range(pipeline.rank)):
        dim = pipeline.loop_order[i]
        block.outputs[dim] = get_block_span(pipeline, region, dim, block.outputs[dim].end)
        if block.outputs[dim].begin < block.outputs[dim].end:
            return True
        block.outputs[dim] = get_block_span(pipeline, region, dim, region.begin[pipeline.axis_order[dim]])
    return False


cdef void run_block(Workspace* workspace, Block* block) noexcept nogil:
    cdef const Pipeline* pipeline = workspace.pipeline
    cdef StageOperands operands
    cdef int i, dim
    prepare_block(workspace, block, &operands)
    if not block.is_empty:
        if pipeline.kernel_id == KernelId.NEAREST_COPY and run_nearest_copy(workspace, block, &operands):
            return
        if pipeline.op == ReduceOp.ARGMAX and run_fused_argmax(workspace, block, &operands):
            return
    cdef bint is_fused = False
    for i in range(pipeline.stage_count):
        if i == pipeline.first_fused_stage and not block.is_empty:
            operands.output = get_stage_output(workspace, block, i + 1)
            is_fused = try_fused_stages(workspace, &operands)
        if not (is_fused and i <= pipeline.first_fused_stage + 1):
            operands.output = get_stage_output(workspace, block, i)
            if not block.is_empty:
                run_stage(workspace, i, &operands)
        dim = pipeline.stages[i].dim
        operands.input, operands.input_shape[dim] = operands.output, block.shape[dim]
    if workspace.is_dry_run:
        return
    if workspace.epilogue:
        workspace.epilogue(pipeline, workspace, block, &operands.output, workspace.epilogue_context)
    else:
        fill_empty_outputs(pipeline, workspace, block, &operands.output, pipeline.empty_value, 0)


cdef inline void prepare_block(Workspace* workspace, Block* block, StageOperands* operands) noexcept nogil:
    """From `block.outputs`, derive the rest of `block`, each stage's tables, and the first stage's input."""
    cdef const Pipeline* pipeline = workspace.pipeline
    cdef Span[MAX_RANK] inputs = block.outputs
    cdef int i, dim
    for i in range(pipeline.stage_count):
        dim = pipeline.stages[i].dim
        load_tables(workspace, i, block.outputs[dim])
        inputs[dim] = workspace.tables[i].inputs
    block.is_empty, block.first_index = False, 0
    for dim in range(pipeline.rank):
        block.shape[dim] = block.outputs[dim].end - block.outputs[dim].begin
        operands.input_shape[dim] = inputs[dim].end - inputs[dim].begin
        block.is_empty |= not operands.input_shape[dim]
        block.first_index += inputs[dim].begin * pipeline.index_strides[dim]
    operands.input = get_block_view(pipeline, &workspace.tensors[pipeline.input_tensor], inputs)
    operands.input.dtype = encode_power(operands.input.dtype, pipeline.power, block.rescaling)


cdef inline BlockView get_stage_output(const Workspace* workspace, Block* block, int stage_index) noexcept nogil:
    cdef const Pipeline* pipeline = workspace.pipeline
    if stage_index == pipeline.stage_count - 1 and not workspace.epilogue:
        return get_block_view(pipeline, &workspace.tensors[pipeline.output_tensor], block.outputs)
    cdef Py_ssize_t[MAX_RANK] shape = block.shape
    cdef BlockView view
    cdef int i
    for i in range(stage_index + 1, pipeline.stage_count):
        shape[pipeline.stages[i].dim] = workspace.tables[i].inputs.end - workspace.tables[i].inputs.begin
    view.data = workspace.buffers[stage_index % 2]
    set_buffer_layout(pipeline, shape, &view)
    return view


cdef Py_ssize_t set_buffer_layout(const Pipeline* pipeline, const Py_ssize_t* shape, BlockView* view) noexcept nogil:
    """Set all of `view` but `data` for a block of `shape` in scratch. Return its size in bytes."""
    cdef Py_ssize_t stride = pipeline.kernels.itemsize, vector_bytes = pipeline.kernels.lane_count * stride
    cdef int dim
    view.dtype, view.itemsize = pipeline.kernels.dtype, pipeline.kernels.itemsize
    for dim in reversed(range(pipeline.rank)):
        view.strides[dim] = stride
        stride *= shape[dim]
        if dim == pipeline.column_dim and stride >= MIN_ALIGNED_ROW_VECTORS * vector_bytes:
            stride = round_up(stride, vector_bytes)
    stride = round_up(stride, vector_bytes)
    view.index_plane_offset = stride if pipeline.op == ReduceOp.ARGMAX else 0
    return stride + view.index_plane_offset


cdef Py_ssize_t lay_out_scratch(const Pipeline* pipeline, char* scratch, Workspace* workspace) noexcept nogil:
    """Point the buffers of `workspace` into `scratch`, and return the bytes used."""
    cdef char* arena = scratch
    cdef int i
    workspace.pipeline, workspace.is_dry_run = pipeline, False
    for i in range(2):
        workspace.buffers[i] = allocate_from_arena(&arena, pipeline.buffer_bytes[i])
    workspace.van_herk_buffer = allocate_from_arena(&arena, pipeline.van_herk_bytes)
    workspace.epilogue_buffer = allocate_from_arena(&arena, pipeline.epilogue_bytes)
    for i in range(pipeline.stage_count):
        allocate_from_arena(&arena, lay_out_tables(workspace, i, arena))
    return arena - scratch


cdef void fill_empty_outputs(
    const Pipeline* pipeline, const Workspace* workspace, const Block* block, const BlockView* view,
    uint64_t empty_bits, uint64_t zero_bits,
) noexcept nogil:
    """Write the outputs with empty windows. Where Fill.EMPTY and Fill.ZERO intersect, zero takes precedence."""
    cdef int fill, i
    if block.is_empty:
        fill_box(pipeline.rank, block.shape, view, view.data, zero_bits)
    for fill in range(<int>Fill.EMPTY, <int>Fill.ZERO + 1):
        for i in range(pipeline.stage_count):
            if workspace.tables[i].has_empty_windows:
                fill_slices(pipeline, i, block, view, <Fill>fill, empty_bits if fill == <int>Fill.EMPTY else zero_bits)


cdef void fill_slices(
    const Pipeline* pipeline, int stage_index, const Block* block, const BlockView* view, Fill fill, uint64_t bits,
) noexcept nogil:
    """Write `bits` to each run of the stage's outputs whose windows are marked with `fill`."""
    cdef int dim = pipeline.stages[stage_index].dim
    cdef Block run = block[0]
    cdef Py_ssize_t begin = 0, end
    while begin < block.shape[dim]:
        end = begin
        while end < block.shape[dim] and get_window(pipeline.axes[dim], block.outputs[dim].begin + end).fill == fill:
            end += 1
        if end > begin:
            run.shape[dim] = end - begin
            fill_box(pipeline.rank, run.shape, view, view.data + begin * view.strides[dim], bits)
        begin = end + 1


cdef void fill_box(int rank, const Py_ssize_t* shape, const BlockView* view, char* data, uint64_t bits) noexcept nogil:
    cdef LoopNest nest
    cdef Py_ssize_t i
    cdef char* element
    init_loop_nest(&nest)
    for i in range(rank):
        add_loop(&nest, make_loop(shape[i], view.strides[i], 0, 0, 0))
    cdef Loop row = pop_inner_loop(&nest)
    while True:
        if not bits and row.strides[0] == view.itemsize:
            memset(data + nest.offsets[0], 0, row.count * view.itemsize)
        else:
            for i in range(row.count):
                element = data + nest.offsets[0] + i * row.strides[0]
                if view.itemsize == 4:
                    (<uint32_t*>element)[0] = <uint32_t>bits
                elif view.itemsize == 8:
                    (<uint64_t*>element)[0] = bits
                elif view.itemsize == 2:
                    (<uint16_t*>element)[0] = <uint16_t>bits
                else:
                    element[0] = <char>bits
        if not advance_loop_nest(&nest):
            return


cdef Loop init_row_loops(
    const Pipeline* pipeline, const Block* block, const BlockView* results, const BlockView* values,
    const BlockView* indices, LoopNest* nest,
) noexcept nogil:
    """Return the loop along a row, and set `nest` to those around it. Operand 3 is the offset of the index values."""
    cdef int dim
    init_loop_nest(nest)
    for dim in range(pipeline.rank):
        add_loop(nest, make_loop(
            block.shape[dim], results.strides[dim], values.strides[dim], indices.strides[dim],
            0 if pipeline.axes[dim] else pipeline.index_strides[dim]))
    return pop_contiguous_loop(nest, results.itemsize, values.itemsize)


cdef void store_maxima(
    const Pipeline* pipeline, const Workspace* workspace, const Block* block, const BlockView* results, void* context,
) noexcept nogil:
    cdef const Tensor* outputs = &workspace.tensors[pipeline.output_tensor]
    cdef BlockView values = get_block_view(pipeline, &outputs[0], block.outputs)
    cdef BlockView indices = get_block_view(pipeline, &outputs[1], block.outputs)
    cdef char* nan_flag = outputs[2].data
    cdef const char* maxima
    cdef LoopNest nest
    cdef Loop row = init_row_loops(pipeline, block, results, &values, &indices, &nest)
    cdef Py_ssize_t count = row.count * pop_broadcast_loop(&nest, &row)
    while not block.is_empty:
        maxima = results.data + nest.offsets[0]
        if nan_flag and pipeline.kernels.has_nan(maxima, count):
            nan_flag[0] = True
        pipeline.kernels.store_row(maxima, values.data + nest.offsets[1], values.dtype, values.itemsize, count)
        pipeline.kernels.store_indices(
            maxima + results.index_plane_offset, indices.data + nest.offsets[2], count,
            block.first_index + nest.offsets[3], row.strides[3], row.count)
        if not advance_loop_nest(&nest):
            break
    fill_empty_outputs(pipeline, workspace, block, &values, pipeline.empty_value, 0)
    fill_empty_outputs(pipeline, workspace, block, &indices, <uint64_t>-1, <uint64_t>-1)


cdef void store_norms(
    const Pipeline* pipeline, const Workspace* workspace, const Block* block, const BlockView* results, void* context,
) noexcept nogil:
    """Norms that overflow or underflow are recomputed with rescaling: each by its own value, whatever its block."""
    cdef BlockView values = get_block_view(pipeline, &workspace.tensors[pipeline.output_tensor], block.outputs)
    cdef LoopNest nest
    cdef Loop row = init_row_loops(pipeline, block, results, &values, &values, &nest)
    cdef Block rescaled_block = block[0]
    cdef int rescaling, required_rescalings = 0
    while not block.is_empty:
        required_rescalings |= pipeline.kernels.store_roots(
            results.data + nest.offsets[0], values.data + nest.offsets[1], values.dtype, values.itemsize, row.count,
            pipeline.power, block.rescaling)
        if not advance_loop_nest(&nest):
            break
    fill_empty_outputs(pipeline, workspace, block, &values, pipeline.empty_value, 0)
    for rescaling in range(<int>Rescaling.SCALE_DOWN, <int>Rescaling.SCALE_UP + 1):
        if required_rescalings & rescaling:
            rescaled_block.rescaling = <Rescaling>rescaling
            run_block(<Workspace*>workspace, &rescaled_block)
