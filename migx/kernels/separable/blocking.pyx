"""Cache blocking: selects the shape of outputs that goes through all stages at a time, and sizes its scratch."""

from migx.arithmetic cimport ceil_div, round_up
from migx.constants cimport MAX_RANK
from migx.geometry.axis_table cimport Axis, get_max_input_size
from migx.kernels.runtime.loop_nest cimport BlockView
from migx.kernels.separable.block_loop cimport lay_out_scratch, set_buffer_layout
from migx.kernels.separable.kernel_api cimport MAX_FUSED_TAPS, VAN_HERK_VECTORS, KernelId, compute_transpose_bytes
from migx.kernels.separable.pipeline cimport Method, Pipeline, Stage, Workspace, compute_volume
from migx.kernels.separable.stage_runner cimport compute_segment_size
from migx.kernels.simd.reduce_op cimport ReduceOp

cdef enum:
    MAX_TABLE_ENTRIES = 8192  # of one stage's Taps for a block
    MAX_TRANSPOSED_SIZE = 2048  # elements of a window; transposing a longer one takes too much scratch
    MAX_BLOCK_INPUTS = 1 << 30  # along one axis, as tap indices have 32 bits
    MIN_ROW_VECTORS = 16  # blocks do not split rows into shorter parts than this


cdef void select_block_shape(Pipeline* pipeline, Py_ssize_t tile_bytes) noexcept:
    """Set `block_shape` to fit `tile_bytes`. Long windows get a transpose buffer, unless only that prevents the fit."""
    cdef int i
    for i in range(pipeline.stage_count):
        init_stage(pipeline, &pipeline.stages[i])
    cdef Pipeline untransposed = pipeline[0]
    pipeline.max_transposed_size = MAX_TRANSPOSED_SIZE
    split_block(pipeline, tile_bytes)
    if compute_scratch_bytes(pipeline) > tile_bytes:
        untransposed.max_transposed_size = 2 * pipeline.kernels.lane_count
        split_block(&untransposed, tile_bytes)
        if compute_scratch_bytes(&untransposed) <= tile_bytes:
            pipeline[0] = untransposed


cdef void init_stage(const Pipeline* pipeline, Stage* stage) noexcept:
    """Derive the table format and the row segmentation from `stage.method`."""
    cdef const Axis* axis = stage.axis
    cdef Py_ssize_t lane_count = pipeline.kernels.lane_count
    stage.entries_per_output = axis.max_tap_count if stage.method == Method.TAPS else 2
    stage.period = axis.sliding.van_herk_period if stage.method == Method.VAN_HERK else axis.sliding.period
    if stage.period and pipeline.op != ReduceOp.ARGMAX:
        # Three or more rows are better transposed whole, unless so long that their unsegmented ends are negligible.
        is_long = axis.output_size >= 8 * lane_count * max(stage.period, 32)
        stage.max_segmented_rows = max(2, lane_count // 2) if is_long else 2
        stage.is_segmented_scan = (
            stage.method == Method.VAN_HERK and stage.dim == pipeline.rank - 1
            and min(compute_volume(pipeline.input_shape, 0, stage.dim), lane_count) <= stage.max_segmented_rows
            and pipeline.output_shape[stage.dim] >= lane_count * stage.period)


cdef void split_block(Pipeline* pipeline, Py_ssize_t tile_bytes) noexcept:
    """Set `block_shape`. Split the outermost dims first, each only as far as that costs little."""
    cdef Py_ssize_t min_shape[MAX_RANK]
    cdef bint has_halo[MAX_RANK]
    cdef Py_ssize_t* shape = pipeline.block_shape
    cdef Py_ssize_t max_working_set, multiple
    cdef int dim
    init_block_bounds(pipeline, min_shape, has_halo)
    for dim in range(pipeline.rank):
        max_working_set = tile_bytes // 10 if dim < pipeline.column_dim else tile_bytes // 2  # keep rows whole
        while shape[dim] > min_shape[dim] and (
            set_buffer_sizes(pipeline) > max_working_set or compute_scratch_bytes(pipeline) > tile_bytes
        ):
            shape[dim] = max(min_shape[dim], next_smaller_extent(pipeline, dim, shape[dim]))
        # Recomputing up to three times the halo costs less than splitting rows, or than a buffer in a slower cache.
        while has_halo[dim] and shape[dim] > min_shape[dim] // 3 + 1 and set_buffer_sizes(pipeline) > tile_bytes // 8:
            shape[dim] = next_smaller_extent(pipeline, dim, shape[dim])
    shrink_block_to_fit(pipeline, tile_bytes)
    cdef const Stage* stage = &pipeline.stages[pipeline.column_stage]
    cdef bint has_costly_tables = stage.method == Method.VAN_HERK or stage.axis.generator.params != NULL
    if has_costly_tables and 0 < stage.period < shape[stage.dim] < pipeline.output_shape[stage.dim]:
        # With whole periods, blocks share their tables; with equally many per lane, segments leave no remainder.
        multiple = stage.period * pipeline.kernels.lane_count
        shape[stage.dim] -= shape[stage.dim] % (multiple if multiple <= shape[stage.dim] else stage.period)


cdef void init_block_bounds(Pipeline* pipeline, Py_ssize_t* min_shape, bint* has_halo) noexcept:
    """Set `block_shape` to the largest shape that the tables allow, and `min_shape` to the smallest efficient one."""
    cdef Py_ssize_t row_count = get_min_row_count(pipeline)
    cdef const Stage* stage
    cdef double halo
    cdef int i, dim
    for dim in range(pipeline.rank):
        pipeline.block_shape[dim], has_halo[dim] = pipeline.output_shape[dim], False
        min_shape[dim] = compute_min_extent(pipeline, dim, MIN_ROW_VECTORS)
    for i in range(pipeline.stage_count):
        stage, dim = &pipeline.stages[i], pipeline.stages[i].dim
        if i or stage.method == Method.VAN_HERK:  # adjacent blocks both compute the inputs that they share
            halo = stage.axis.window_span / max(stage.axis.inputs_per_output, 1e-9) - 1
            min_shape[dim] = max(min_shape[dim], <Py_ssize_t>min(MIN_HALO_RATIO * halo, 1e15))
            has_halo[dim] = dim < pipeline.column_dim and not pipeline.is_unsplittable[dim]
        if not pipeline.is_unsplittable[dim]:
            pipeline.block_shape[dim] = compute_max_extent(pipeline, stage, min_shape[dim])
    for dim in reversed(range(pipeline.rank)):
        if dim < pipeline.column_dim and row_count > 1:
            min_shape[dim] = max(min_shape[dim], row_count)
            row_count = ceil_div(row_count, pipeline.output_shape[dim])
        if pipeline.is_unsplittable[dim] or min_shape[dim] > pipeline.block_shape[dim]:
            min_shape[dim] = pipeline.block_shape[dim]


cdef Py_ssize_t get_min_row_count(const Pipeline* pipeline) noexcept:
    """Rows that the innermost stage needs per block: one per lane if it is likely to transpose them, 4 to permute."""
    cdef const Stage* stage = &pipeline.stages[pipeline.column_stage]
    if 2 * pipeline.inner_size > pipeline.kernels.lane_count or stage.is_segmented_scan:
        return 1
    if stage.method == Method.VAN_HERK or stage.axis.max_tap_count * max(stage.axis.inputs_per_output, 1.0) > 16:
        return pipeline.kernels.lane_count
    return 4


cdef Py_ssize_t compute_min_extent(const Pipeline* pipeline, int dim, Py_ssize_t min_row_vectors) noexcept:
    """Return the smallest extent along `dim` that leaves rows of `min_row_vectors` vectors."""
    cdef Py_ssize_t inner_size = <Py_ssize_t>compute_volume(pipeline.output_shape, dim + 1, pipeline.rank)
    return ceil_div(min_row_vectors * pipeline.kernels.lane_count, inner_size) if dim >= pipeline.column_dim else 1


cdef Py_ssize_t compute_max_extent(const Pipeline* pipeline, const Stage* stage, Py_ssize_t min_extent) noexcept:
    cdef Py_ssize_t extent = MAX_TABLE_ENTRIES // stage.entries_per_output, lane_count = pipeline.kernels.lane_count
    if stage.method == Method.VAN_HERK:
        extent = max(extent, min_extent, lane_count * stage.period if stage.is_segmented_scan else 0)
    elif stage.dim == pipeline.column_dim and pipeline.inner_size < lane_count:
        extent //= pipeline.inner_size  # a permute table has entries per element
    if pipeline.output_shape[stage.dim] <= 4 * extent:  # whole rows are read faster, which is worth a larger table
        extent = pipeline.output_shape[stage.dim]
    return max(1, min(extent, <Py_ssize_t>(MAX_BLOCK_INPUTS / max(stage.axis.inputs_per_output, 1.0))))


cdef void shrink_block_to_fit(Pipeline* pipeline, Py_ssize_t tile_bytes) noexcept:
    """Shrink the extent that frees the most scratch until the block fits, or no extent frees a tenth of it."""
    cdef Py_ssize_t extent, best_bytes, trial_bytes, scratch_bytes = compute_scratch_bytes(pipeline)
    cdef int dim, best_dim = 0
    while scratch_bytes > tile_bytes and best_dim >= 0:
        best_dim, best_bytes = -1, scratch_bytes - scratch_bytes // 10
        for dim in range(pipeline.rank):
            extent = pipeline.block_shape[dim]
            if extent > 1 and not pipeline.is_unsplittable[dim]:
                pipeline.block_shape[dim] = next_smaller_extent(pipeline, dim, extent)
                trial_bytes = compute_scratch_bytes(pipeline)
                pipeline.block_shape[dim] = extent
                if trial_bytes < best_bytes:
                    best_dim, best_bytes = dim, trial_bytes
        if best_dim >= 0:
            pipeline.block_shape[best_dim] = next_smaller_extent(pipeline, best_dim, pipeline.block_shape[best_dim])
        scratch_bytes = compute_scratch_bytes(pipeline)


cdef Py_ssize_t next_smaller_extent(const Pipeline* pipeline, int dim, Py_ssize_t extent) noexcept:
    """Return an extent that gives 1.5 times the blocks along `dim`: a multiple of the lanes for channels, else of 4."""
    cdef Py_ssize_t block_count = ceil_div(pipeline.output_shape[dim], extent), lane_count = pipeline.kernels.lane_count
    cdef Py_ssize_t smaller = ceil_div(pipeline.output_shape[dim], block_count + max(1, block_count // 2))
    if pipeline.column_dim < dim == pipeline.rank - 1 and extent > lane_count:
        return min(round_up(smaller, lane_count), (extent - 1) // lane_count * lane_count)
    if smaller > 4 and round_up(smaller, 4) < extent:
        return round_up(smaller, 4)
    return min(smaller, extent - 1)


cdef Py_ssize_t compute_scratch_bytes(Pipeline* pipeline) noexcept:
    """Size the buffers for `block_shape`, and return the scratch bytes of a vertex."""
    cdef Workspace workspace
    set_buffer_sizes(pipeline)
    return lay_out_scratch(pipeline, NULL, &workspace)


cdef Py_ssize_t set_buffer_sizes(Pipeline* pipeline) noexcept:
    """Size the buffers for `block_shape`, and return the bytes of a block's working set."""
    cdef Py_ssize_t[MAX_RANK] shape = pipeline.block_shape
    cdef Py_ssize_t[2] working_set = [0, 0]
    cdef Py_ssize_t inner_size, strip_size, size_bytes, lane_count = pipeline.kernels.lane_count
    cdef Stage* stage
    cdef BlockView view
    cdef int i
    for i in range(pipeline.stage_count):
        stage = &pipeline.stages[i]
        stage.max_input_size = shape[stage.dim] = get_max_input_size(stage.axis, pipeline.block_shape[stage.dim])
    pipeline.buffer_bytes[0] = pipeline.buffer_bytes[1] = pipeline.van_herk_bytes = 0
    for i in range(pipeline.stage_count):
        stage = &pipeline.stages[i]
        shape[stage.dim] = pipeline.block_shape[stage.dim]
        inner_size = <Py_ssize_t>compute_volume(shape, stage.dim + 1, pipeline.rank)
        stage.horizontal_bytes = size_horizontal_buffer(pipeline, stage, inner_size)
        if stage.method == Method.VAN_HERK:
            strip_size = inner_size
            if stage.horizontal_bytes or inner_size >= lane_count:
                strip_size = VAN_HERK_VECTORS * lane_count
            size_bytes = stage.axis.max_tap_count * strip_size * pipeline.kernels.itemsize
            pipeline.van_herk_bytes = max(pipeline.van_herk_bytes, size_bytes * (1 + (pipeline.op == ReduceOp.ARGMAX)))
        if i < pipeline.stage_count - 1 or pipeline.epilogue:
            size_bytes = set_buffer_layout(pipeline, shape, &view)
            pipeline.buffer_bytes[i % 2] = max(pipeline.buffer_bytes[i % 2], size_bytes)
            if i == pipeline.first_fused_stage or pipeline.kernel_id == KernelId.NEAREST_COPY:
                size_bytes //= 8  # fused stages use the buffer between them only for NaNs or empty windows
            working_set[i % 2] = max(working_set[i % 2], size_bytes)
    return working_set[0] + working_set[1]


cdef Py_ssize_t size_horizontal_buffer(const Pipeline* pipeline, const Stage* stage, Py_ssize_t inner_size) noexcept:
    """Return the bytes for transposed rows, or for the far smaller permute table if few, close taps guarantee one."""
    cdef Py_ssize_t lane_count = pipeline.kernels.lane_count, itemsize = pipeline.kernels.itemsize
    cdef Py_ssize_t extent = pipeline.block_shape[stage.dim], tap_count = stage.axis.max_tap_count
    if (
        2 * inner_size > lane_count or stage.method == Method.CONTIGUOUS_REDUCE
        or tap_count * inner_size > pipeline.max_transposed_size
    ):
        return 0
    cdef Py_ssize_t input_size = stage.max_input_size
    if stage.is_segmented_scan:
        extent = min(extent, compute_segment_size(pipeline, stage, extent))
        input_size = get_max_input_size(stage.axis, extent + 1)
    cdef Py_ssize_t transpose_bytes = compute_transpose_bytes(lane_count, itemsize, input_size, extent, inner_size)
    cdef double chunk_inputs = lane_count if pipeline.kernel_id == KernelId.NEAREST_COPY else 2 * lane_count
    chunk_inputs -= (stage.axis.window_span + 1) * inner_size
    cdef double chunk_outputs = min(lane_count, chunk_inputs / max(stage.axis.inputs_per_output, 1e-9))
    if (
        stage.is_segmented_scan or tap_count > MAX_FUSED_TAPS or 4 * chunk_outputs < lane_count
        or extent * inner_size < MIN_ROW_VECTORS * lane_count
    ):
        return transpose_bytes
    cdef Py_ssize_t chunk_bytes = (1 + 2 * tap_count) * lane_count * itemsize  # a header, then indices and weights
    return min(transpose_bytes, <Py_ssize_t>(4 + extent * inner_size / chunk_outputs) * chunk_bytes)
