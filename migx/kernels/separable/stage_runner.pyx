"""Runs the stages of a block: one by one, or several in a fused ukernel, without intermediate buffers.

A vertical reduction has vectors across the reduced axis, a horizontal one along it. Too few rows to fill the lanes, as
of one long signal, are split into segments. Segments that start whole periods apart have the same taps, so each can
take a lane. All ways give bit-identical results. A `run_*` returns False if the block rules its ukernel out.
"""

from libc.string cimport memset

from migx.arithmetic cimport ceil_div, round_up
from migx.constants cimport MAX_RANK, DTypeCode
from migx.geometry.axis_table cimport Axis, SlidingWindows, Span, WindowRule
from migx.geometry.taps cimport Taps, slice_taps
from migx.kernels.runtime.loop_nest cimport (
    BlockView, Loop, LoopNest, add_loop, advance_loop_nest, init_loop_nest, make_loop, pop_contiguous_loop,
    pop_inner_loop,
)
from migx.kernels.separable.kernel_api cimport (
    MAX_STRIDE1_TAPS, AxisReduction, AxisView, FusedReduction, IndexOutput, KernelId, LoadFormat, OuterLoop,
    PermuteTable, ReduceFunction, WindowParams, compute_transpose_bytes, get_input_index,
)
from migx.kernels.separable.pipeline cimport (
    Block, Method, Pipeline, Stage, StageOperands, StageTables, Workspace, compute_volume, get_block_view,
)
from migx.kernels.simd.reduce_op cimport ReduceOp

cdef enum:
    MIN_TRANSPOSED_ROWS = 3  # or segments: fewer leave too many lanes unused
    MIN_IMAGE_SIZE = 2048  # outputs, for `run_fused_argmax` to process a batch image by image

cdef struct RowSegments:
    Py_ssize_t count, first_output
    Py_ssize_t output_size, input_step  # outputs and inputs from one segment to the next
    Py_ssize_t input_end  # of the first segment


cdef void run_stage(Workspace* workspace, int stage_index, const StageOperands* operands) noexcept nogil:
    cdef const Pipeline* pipeline = workspace.pipeline
    cdef const Stage* stage = &pipeline.stages[stage_index]
    cdef StageTables* tables = &workspace.tables[stage_index]
    cdef LoopNest nest
    cdef AxisReduction reduction = make_axis_reduction(workspace, stage_index, operands, Span(0, pipeline.rank), &nest)
    cdef WindowParams windows = make_window_params(workspace, stage_index)
    cdef bint is_horizontal = should_reduce_horizontally(pipeline, stage, &reduction)
    is_horizontal = is_horizontal and not should_merge_rows(pipeline, stage.axis, &reduction)
    if stage.method != Method.TAPS:
        reduction.windows, tables.permute_table.chunk_count = &windows, 0
    elif is_horizontal:
        prepare_permute_table(workspace, stage_index, &reduction, LoadFormat.WIDENED)
    if workspace.is_dry_run:
        return
    cdef bint needs_transpose = is_horizontal and not tables.permute_table.chunk_count
    cdef RowSegments segments = RowSegments(0, 0, 0, 0, 0)
    cdef bint is_segmented = (
        (needs_transpose or stage.method == Method.VAN_HERK)
        and plan_segments(pipeline, stage, tables.outputs, &reduction, &segments))
    if needs_transpose or is_segmented:
        tables.permute_table.data = workspace.horizontal_buffers[stage_index]
        is_horizontal = fits_transposed(pipeline, stage, &reduction)
    cdef ReduceFunction reduce = select_reduce_function(pipeline, stage.method)
    while True:
        reduction.input.data = operands.input.data + nest.offsets[0]
        reduction.output.data = operands.output.data + nest.offsets[1]
        if pipeline.kernel_id == KernelId.STRIDED_WINDOWS and run_strided(pipeline, tables.outputs, &reduction):
            pass
        elif is_segmented:
            run_segments(pipeline, &segments, &reduction, &tables.permute_table, reduce)
        elif is_horizontal:
            pipeline.kernels.reduce_horizontal(&reduction, &tables.permute_table, reduce)
        else:
            reduce(&reduction)
        if not advance_loop_nest(&nest):
            return


cdef WindowParams make_window_params(const Workspace* workspace, int stage_index) noexcept nogil:
    cdef const Axis* axis = workspace.pipeline.stages[stage_index].axis
    cdef const StageTables* tables = &workspace.tables[stage_index]
    cdef Py_ssize_t offset = (tables.outputs.begin - axis.sliding.first_output) * axis.sliding.stride
    return WindowParams(
        axis.tap_step, axis.max_tap_count, axis.sliding.phase_count, tables.input_weights, workspace.van_herk_buffer,
        axis.sliding.kernel_size, axis.sliding.stride, axis.sliding.start + offset - tables.inputs.begin)


cdef inline ReduceFunction select_reduce_function(const Pipeline* pipeline, Method method) noexcept nogil:
    if method == Method.TAPS:
        return pipeline.kernels.reduce_vertical
    if method == Method.CONTIGUOUS_REDUCE and pipeline.op != ReduceOp.ARGMAX:
        return pipeline.kernels.reduce_contiguous
    return pipeline.kernels.reduce_van_herk if method == Method.VAN_HERK else pipeline.kernels.reduce_box


cdef AxisReduction make_axis_reduction(
    const Workspace* workspace, int stage_index, const StageOperands* operands, Span dims, LoopNest* nest,
) noexcept nogil:
    """Return a stage's reduction over `dims` of `operands`, without data pointers. Set `nest` to its outer loops."""
    cdef const BlockView* input = &operands.input
    cdef const BlockView* output = &operands.output
    cdef int i, dim = workspace.pipeline.stages[stage_index].dim
    cdef LoopNest inner_nest
    init_loop_nest(nest)
    init_loop_nest(&inner_nest)
    for i in range(dims.begin, dims.end):
        if i != dim:
            add_loop(
                nest if i < dim else &inner_nest,
                make_loop(operands.input_shape[i], input.strides[i], output.strides[i], 0, 0))
    cdef Loop pixel = pop_contiguous_loop(&inner_nest, input.itemsize, output.itemsize)
    for i in range(inner_nest.depth):
        add_loop(nest, inner_nest.loops[i])
    cdef Loop rows = pop_inner_loop(nest)
    return AxisReduction(
        workspace.pipeline.op, workspace.tables[stage_index].taps,
        AxisView(NULL, input.dtype, input.itemsize, rows.strides[0], input.strides[dim], input.index_plane_offset),
        AxisView(NULL, output.dtype, output.itemsize, rows.strides[1], output.strides[dim], output.index_plane_offset),
        outer_size=rows.count, input_size=operands.input_shape[dim], inner_size=pixel.count,
        index_stride=workspace.pipeline.index_strides[dim], windows=NULL, is_input_cached=stage_index > 0,
        index_output=NULL)


cdef bint should_reduce_horizontally(
    const Pipeline* pipeline, const Stage* stage, const AxisReduction* reduction,
) noexcept nogil:
    return can_reduce_horizontally(pipeline, stage, reduction) and (
        stage.method == Method.TAPS
        or reduction.outer_size >= MIN_TRANSPOSED_ROWS and fits_transposed(pipeline, stage, reduction))


cdef inline bint can_reduce_horizontally(
    const Pipeline* pipeline, const Stage* stage, const AxisReduction* reduction,
) noexcept nogil:
    """Whether the rows are contiguous, and their pixels fill at most half a vector."""
    cdef AxisView input = reduction.input, output = reduction.output
    return (
        2 * reduction.inner_size <= pipeline.kernels.lane_count
        and stage.horizontal_bytes and not input.index_plane_offset
        and (reduction.input_size == 1 or input.axis_stride == reduction.inner_size * input.itemsize)
        and (reduction.taps.output_count == 1 or output.axis_stride == reduction.inner_size * output.itemsize))


cdef bint fits_transposed(const Pipeline* pipeline, const Stage* stage, const AxisReduction* reduction) noexcept nogil:
    return stage.horizontal_bytes >= compute_transpose_bytes(
        pipeline.kernels.lane_count, pipeline.kernels.itemsize, reduction.input_size, reduction.taps.output_count,
        reduction.inner_size)


cdef bint should_merge_rows(const Pipeline* pipeline, const Axis* axis, const AxisReduction* reduction) noexcept nogil:
    """Whether to reduce stride-1 windows vertically, as one long row: they would leave permute chunks half empty."""
    cdef const Taps* taps = &reduction.taps
    return (
        axis.rule == WindowRule.SLIDING and axis.inputs_per_output == 1 and axis.max_tap_count <= MAX_STRIDE1_TAPS
        and reduction.op != ReduceOp.ARGMAX and reduction.inner_size > 1
        and (axis.window_span - 1) * reduction.inner_size >= 1.5 * pipeline.kernels.lane_count  # of a chunk's 2 vectors
        and taps.output_count >= 10 * axis.window_span  # few outputs are at the borders
        and -taps.max_tap_count <= taps.output_count - reduction.input_size <= taps.max_tap_count)


cdef void prepare_permute_table(
    Workspace* workspace, int stage_index, const AxisReduction* reduction, LoadFormat load_format,
) noexcept nogil:
    """Build the stage's permute table, unless the current one is valid for `reduction` and `load_format`."""
    cdef const Pipeline* pipeline = workspace.pipeline
    cdef StageTables* tables = &workspace.tables[stage_index]
    cdef PermuteTable* table = &tables.permute_table
    cdef Py_ssize_t input_stride = reduction.input.outer_stride, output_stride = reduction.output.outer_stride
    if not workspace.horizontal_buffers[stage_index]:  # a dry run, in which this stage's tables are already cached
        return
    if tables.permute_inner_size == reduction.inner_size and table.load_format == load_format:
        if tables.permute_input_stride == input_stride and tables.permute_output_stride == output_stride:
            return
        # The row strides matter only for merging rows. An input stride of 0 marks a table built for a single row.
        if table.chunk_count and (
            reduction.outer_size == 1 or tables.permute_input_stride and table.merged_row_count == 1
        ):
            return
    table.data, table.load_format = workspace.horizontal_buffers[stage_index], load_format
    table.capacity_bytes = pipeline.stages[stage_index].horizontal_bytes
    if load_format == LoadFormat.BYTE_COPY:
        pipeline.kernels.build_shuffle_table(reduction, table)
    else:
        pipeline.kernels.build_permute_table(reduction, table)
    tables.permute_inner_size = reduction.inner_size
    tables.permute_input_stride, tables.permute_output_stride = input_stride, output_stride


cdef Py_ssize_t compute_segment_size(const Pipeline* pipeline, const Stage* stage, Py_ssize_t size) noexcept nogil:
    """Return the outputs per segment for a row of `size` outputs."""
    return round_up(ceil_div(size, pipeline.kernels.lane_count), stage.period)


cdef bint plan_segments(
    const Pipeline* pipeline, const Stage* stage, Span outputs, const AxisReduction* reduction, RowSegments* segments,
) noexcept nogil:
    """Split the periodic part of `outputs` into `segments`. Return False if there are too few, or they do not fit."""
    if reduction.outer_size > stage.max_segmented_rows or not can_reduce_horizontally(pipeline, stage, reduction):
        return False
    cdef const Taps* taps = &reduction.taps
    cdef Py_ssize_t i, first = max(0, stage.axis.sliding.periodic_begin - outputs.begin), input_end = 0
    cdef Py_ssize_t periodic_size = min(outputs.end, stage.axis.sliding.periodic_end) - outputs.begin - first
    cdef Py_ssize_t size = compute_segment_size(pipeline, stage, max(1, periodic_size)), stride = taps.max_tap_count
    if periodic_size < size * max(<Py_ssize_t>MIN_TRANSPOSED_ROWS, 2 * reduction.outer_size):
        return False
    for i in range(first + max(0, size - stage.axis.sliding.period), first + size):
        if not taps.counts[i]:
            return False
        input_end = max(input_end, taps.indices[i * stride] + (taps.counts[i] - 1) * stage.axis.tap_step + 1)
        if stage.method == Method.TAPS:  # the taps may have gaps
            input_end = max(input_end, taps.indices[i * stride + taps.counts[i] - 1] + 1)
    cdef Py_ssize_t input_step = taps.indices[(first + size) * stride] - taps.indices[first * stride]
    segments[0] = RowSegments(periodic_size // size, first, size, input_step, input_end)
    return stage.horizontal_bytes >= compute_transpose_bytes(
        pipeline.kernels.lane_count, pipeline.kernels.itemsize, input_end, size, reduction.inner_size)


cdef void run_segments(
    const Pipeline* pipeline, const RowSegments* segments, const AxisReduction* reduction, const PermuteTable* table,
    ReduceFunction reduce,
) noexcept nogil:
    """Reduce the segments of each row as if they were rows, then the outputs before and after them."""
    cdef Py_ssize_t _, end = segments.first_output + segments.output_size * segments.count
    cdef AxisReduction segmented = reduction[0]
    segmented.taps = slice_taps(&reduction.taps, segments.first_output, segments.output_size)
    segmented.outer_size, segmented.input_size = segments.count, segments.input_end
    segmented.input.outer_stride = segments.input_step * reduction.input.axis_stride
    segmented.output.outer_stride = segments.output_size * reduction.output.axis_stride
    segmented.output.data += segments.first_output * reduction.output.axis_stride
    for _ in range(reduction.outer_size):
        pipeline.kernels.reduce_horizontal(&segmented, table, reduce)
        segmented.input.data += reduction.input.outer_stride
        segmented.output.data += reduction.output.outer_stride
    reduce_borders(reduction[0], Span(segments.first_output, end), reduce)


cdef bint run_strided(const Pipeline* pipeline, Span outputs, const AxisReduction* reduction) noexcept nogil:
    """Run STRIDED_WINDOWS on the windows without padding. Return False if they are too few, or for a NaN."""
    cdef const SlidingWindows* windows = &pipeline.stages[0].axis.sliding
    cdef Span span = Span(
        max(0, windows.periodic_begin - outputs.begin), min(outputs.end, windows.periodic_end) - outputs.begin)
    cdef AxisReduction interior = reduction[0]
    interior.taps = slice_taps(&reduction.taps, span.begin, span.end - span.begin)
    interior.output.data += span.begin * reduction.output.axis_stride
    if interior.taps.output_count < pipeline.kernels.lane_count or not pipeline.kernels.reduce_strided(&interior):
        return False
    reduce_borders(reduction[0], span, pipeline.kernels.reduce_vertical)
    return True


cdef void reduce_borders(AxisReduction reduction, Span interior, ReduceFunction reduce) noexcept nogil:
    cdef Taps taps = reduction.taps
    reduction.taps.output_count = interior.begin
    reduce(&reduction)
    reduction.taps = slice_taps(&taps, interior.end, taps.output_count - interior.end)
    reduction.output.data += interior.end * reduction.output.axis_stride
    reduce(&reduction)


cdef bint try_fused_stages(Workspace* workspace, const StageOperands* operands) noexcept nogil:
    """Run stage `first_fused_stage` and the next. Skip unread planes if a third stage reads at most 70% of them."""
    cdef const Pipeline* pipeline = workspace.pipeline
    cdef const Stage* last_stage = &pipeline.stages[pipeline.stage_count - 1]
    cdef int dim = last_stage.dim
    if (
        pipeline.first_fused_stage + 3 != pipeline.stage_count or dim >= pipeline.column_dim or workspace.is_dry_run
        or last_stage.method != Method.TAPS or last_stage.axis.max_tap_count > 0.7 * last_stage.axis.inputs_per_output
    ):
        return run_fused_ukernel(workspace, operands, NULL)
    cdef const Taps* taps = &workspace.tables[pipeline.stage_count - 1].taps
    cdef StageOperands planes = operands[0]
    cdef Py_ssize_t i, first_plane
    for i in range(taps.output_count):
        if taps.counts[i]:
            first_plane = taps.indices[i * taps.max_tap_count]
            planes.input_shape[dim] = taps.indices[i * taps.max_tap_count + taps.counts[i] - 1] + 1 - first_plane
            planes.input.data = operands.input.data + first_plane * planes.input.strides[dim]
            planes.output.data = operands.output.data + first_plane * planes.output.strides[dim]
            if not run_fused_ukernel(workspace, &planes, NULL):
                return False
    return True


cdef bint run_fused_ukernel(
    Workspace* workspace, const StageOperands* operands, const IndexOutput* indices,
) noexcept nogil:
    """Call the selected fused ukernel for each group of planes of `operands`."""
    cdef const Pipeline* pipeline = workspace.pipeline
    cdef int column_stage = pipeline.column_stage, column_dim = pipeline.column_dim
    cdef int row_stage = column_stage + 1 if column_stage == pipeline.first_fused_stage else column_stage - 1
    cdef LoopNest nest
    cdef AxisReduction horizontal = make_axis_reduction(
        workspace, column_stage, operands, Span(column_dim, pipeline.rank), &nest)
    cdef bint uses_permutes = should_reduce_horizontally(pipeline, &pipeline.stages[column_stage], &horizontal)
    cdef bint is_supported = uses_permutes
    if pipeline.kernel_id in (KernelId.FUSED_CHANNELS_LAST, KernelId.FUSED_ARGMAX_CHANNELS_LAST):
        is_supported = horizontal.inner_size >= pipeline.kernels.lane_count
    elif pipeline.kernel_id == KernelId.FUSED_SLIDING:
        uses_permutes = False
        is_supported = not (workspace.tables[0].has_empty_windows or workspace.tables[1].has_empty_windows)
    if horizontal.outer_size > 1 or not is_supported:
        return False
    cdef AxisReduction vertical = make_axis_reduction(workspace, row_stage, operands, Span(0, column_dim), &nest)
    cdef const PermuteTable* table = &workspace.tables[column_stage].permute_table
    cdef LoadFormat load_format = select_load_format(pipeline, &horizontal)
    vertical.inner_size, vertical.index_output = horizontal.input_size * horizontal.inner_size, indices
    cdef WindowParams row_windows = make_window_params(workspace, row_stage)
    cdef WindowParams column_windows = make_window_params(workspace, column_stage)
    vertical.windows, horizontal.windows = &row_windows, &column_windows
    if uses_permutes:
        horizontal.outer_size = pipeline.kernels.lane_count  # the row count for the table's cost model
        prepare_permute_table(workspace, column_stage, &horizontal, load_format)
        if not table.chunk_count:
            return False
    # Maxima ignore NaN, which sets the CPU's invalid flag. A maximum of one tap compares nothing.
    cdef bint is_copy = pipeline.kernel_id == KernelId.FUSED_HORIZONTAL_FIRST and horizontal.taps.max_tap_count <= 1
    cdef bint checks_nan = pipeline.op != ReduceOp.SUM and not is_copy
    while not workspace.is_dry_run:
        vertical.input.data = operands.input.data + nest.offsets[0]
        vertical.output.data = operands.output.data + nest.offsets[1]
        if (
            checks_nan and not pipeline.kernels.clear_invalid_flag()
            or not pipeline.kernels.fused[<int>pipeline.kernel_id](FusedReduction(&vertical, &horizontal, table))
            or checks_nan and pipeline.kernels.test_invalid_flag()
        ):
            return False
        if not advance_loop_nest(&nest):
            break
    return True


cdef LoadFormat select_load_format(const Pipeline* pipeline, const AxisReduction* horizontal) noexcept nogil:
    """Measured: PACKED is up to 1.15x faster above the `inputs_per_output` bounds, and up to 1.1x slower below."""
    cdef double inputs_per_output = <double>horizontal.input_size / horizontal.taps.output_count
    cdef Py_ssize_t tap_count = horizontal.taps.max_tap_count
    if pipeline.kernel_id == KernelId.FUSED_HORIZONTAL_FIRST or horizontal.input.dtype != DTypeCode.UINT8:
        return LoadFormat.WIDENED
    return LoadFormat.PACKED if inputs_per_output > (2.1 if tap_count <= 2 else 2.7) else LoadFormat.WIDENED


cdef bint run_fused_argmax(Workspace* workspace, const Block* block, const StageOperands* operands) noexcept nogil:
    """Write maxima and indices directly to the output tensors. Measured: 1.15-1.4x faster than through scratch."""
    cdef const Pipeline* pipeline = workspace.pipeline
    if (
        workspace.epilogue != pipeline.epilogue or workspace.is_dry_run or pipeline.first_fused_stage
        or pipeline.rank != 4 or pipeline.stage_count != 2
        or workspace.tables[0].has_empty_windows or workspace.tables[1].has_empty_windows
        or operands.input_shape[0] > 1 and compute_volume(block.shape, 1, 4) < MIN_IMAGE_SIZE
    ):
        return False
    cdef StageOperands image = operands[0]
    image.input_shape[0] = 1
    image.output = get_block_view(pipeline, &workspace.tensors[pipeline.output_tensor], block.outputs)
    cdef BlockView index_view = get_block_view(pipeline, &workspace.tensors[pipeline.output_tensor + 1], block.outputs)
    cdef int dim, channel_dim = 1 if pipeline.axis_order[1] == 1 else 3
    cdef IndexOutput indices = IndexOutput(index_view.data, block.first_index, pipeline.index_strides[channel_dim])
    for dim in range(1, 4):
        if index_view.strides[dim] * image.output.itemsize != image.output.strides[dim] * index_view.itemsize:
            return False
    cdef Py_ssize_t _
    for _ in range(operands.input_shape[0]):
        if not run_fused_ukernel(workspace, &image, &indices):
            return False
        image.input.data += image.input.strides[0]
        image.output.data += image.output.strides[0]
        indices.data += index_view.strides[0]
        indices.first_index += pipeline.index_strides[0]
    return True


cdef bint run_nearest_copy(Workspace* workspace, const Block* block, StageOperands* operands) noexcept nogil:
    """Run all stages as one gather, and set `operands.output` to the output tensor's block."""
    cdef const Pipeline* pipeline = workspace.pipeline
    cdef const int* indices[MAX_RANK]
    cdef OuterLoop loops[MAX_RANK + 2]
    cdef int i, dim, depth = 0, column_stage = pipeline.column_stage
    cdef LoopNest nest
    memset(indices, 0, sizeof(indices))
    for i in range(pipeline.stage_count):
        if workspace.tables[i].has_empty_windows:
            return False
        indices[pipeline.stages[i].dim] = workspace.tables[i].taps.indices
    operands.output = get_block_view(pipeline, &workspace.tensors[pipeline.output_tensor], block.outputs)
    cdef AxisReduction reduction = make_axis_reduction(
        workspace, column_stage, operands, Span(pipeline.column_dim, pipeline.rank), &nest)
    cdef StageTables* tables = &workspace.tables[column_stage]
    if reduction.outer_size > 1:
        return False
    if should_reduce_horizontally(pipeline, &pipeline.stages[column_stage], &reduction):
        prepare_permute_table(workspace, column_stage, &reduction, LoadFormat.BYTE_COPY)
    else:
        tables.permute_table.chunk_count = tables.permute_inner_size = 0
    reduction.input.data, reduction.output.data = operands.input.data, operands.output.data
    reduction.is_input_cached = pipeline.tensors_fit_cache
    loops[0] = loops[1] = OuterLoop(1, 0, 0, NULL)  # padding, as the ukernel takes exactly two loops
    for dim in range(pipeline.column_dim):
        if block.shape[dim] > 1:
            loops[2 + depth] = OuterLoop(
                block.shape[dim], operands.input.strides[dim], operands.output.strides[dim], indices[dim])
            depth += 1
        elif indices[dim]:  # a dilated window's only tap need not be the first input of its span
            reduction.input.data += indices[dim][0] * operands.input.strides[dim]
    if not workspace.is_dry_run:
        run_copy_loops(pipeline, loops + min(depth, 2), max(depth, 2), reduction, &tables.permute_table)
    return True


cdef void run_copy_loops(
    const Pipeline* pipeline, const OuterLoop* loops, int depth, AxisReduction reduction, const PermuteTable* table,
) noexcept nogil:
    cdef char* input = reduction.input.data
    cdef Py_ssize_t i
    if depth == 2:
        pipeline.kernels.nearest_copy(loops, &reduction, table)
        return
    for i in range(loops.count):
        reduction.input.data = input + get_input_index(loops, i) * loops.input_stride
        run_copy_loops(pipeline, loops + 1, depth - 1, reduction, table)
        reduction.output.data += loops.output_stride
