"""Selects a pipeline's kernel, and the order and methods of its stages, from the whole call: never from its blocks.

`rows` (vertical) and `columns` (horizontal) are the two innermost reduced axes, and a scale is `output_size /
input_size`. A literal bound on a scale, size or tap count is a tuned crossover point between two kernels.
"""

from migx.constants cimport MAX_RANK, DTypeCode
from migx.geometry.axis_table cimport Axis, SlidingWindows, WindowRule, get_window
from migx.kernels.separable.kernel_api cimport (
    MAX_FUSED_TAPS, MAX_SLIDING_STRIDE, MAX_STRIDE1_TAPS, KernelId, KernelTable,
)
from migx.kernels.separable.pipeline cimport Method, Pipeline, Stage, compute_volume
from migx.kernels.simd.reduce_op cimport ReduceOp

cdef enum:
    MAX_CACHED_BYTES = 12 << 20  # of input and output together, for `tensors_fit_cache`
    # Row sizes, in elements.
    TINY_ROW_SIZE = 16  # of input and output together; shorter rows are faster merged into one
    MIN_FUSED_ROW_SIZE = 24  # for `fused_vertical_first`
    SHORT_ROW_SIZE = 64
    LONG_ROW_SIZE = 256
    # Window sizes, in taps.
    MAX_SLIDING_TAPS = 16  # for `fused_sliding` instead of VAN_HERK
    MIN_BOX_TAPS = 24  # for BOX_REDUCE or CONTIGUOUS_REDUCE instead of TAPS
    MIN_CONTIGUOUS_ARGMAX_TAPS = 128  # shorter windows are faster with one per lane

cdef double LARGE_SCALE = 3.5


cdef double select_kernel_and_stages(Pipeline* pipeline, DTypeCode input_dtype) except -1:
    """Set the kernel, the stages' methods and order, and the loop order. Return the call's estimated cycles."""
    cdef int rank = pipeline.rank
    cdef double volume = compute_volume(pipeline.output_shape, 0, rank) + compute_volume(pipeline.input_shape, 0, rank)
    cdef bint fuses_channels = fuses_channels_last(pipeline, input_dtype)
    pipeline.tensors_fit_cache = volume * pipeline.kernels.itemsize < MAX_CACHED_BYTES
    pipeline.kernel_id, pipeline.first_fused_stage = select_kernel(pipeline, input_dtype), -1
    select_methods(pipeline)
    sort_stages(pipeline, fuses_channels)
    if pipeline.kernel_id not in (KernelId.NEAREST_COPY, KernelId.STRIDED_WINDOWS):
        pipeline.first_fused_stage = pipeline.stage_count - 2 if fuses_channels else find_first_fused_stage(pipeline)
        if pipeline.first_fused_stage < 0 or not supports_dtype(pipeline, input_dtype):
            pipeline.kernel_id, pipeline.first_fused_stage = KernelId.STAGES, -1
    select_loop_order(pipeline)
    return estimate_total_cycles(pipeline)


cdef KernelId select_kernel(const Pipeline* pipeline, DTypeCode input_dtype) noexcept:
    """Return the preferred kernel, which the caller may replace by STAGES. Gains are means over its calls."""
    cdef bint is_argmax = pipeline.op == ReduceOp.ARGMAX
    if can_copy_nearest(pipeline, input_dtype):  # 1.3x
        return KernelId.NEAREST_COPY
    if input_dtype == pipeline.kernels.dtype and pipeline.kernels.reduce_strided and is_strided_signal(pipeline):  # 2x
        return KernelId.STRIDED_WINDOWS
    if input_dtype == pipeline.kernels.dtype and pipeline.stage_count >= 2 and not pipeline.epilogue:
        if pipeline.kernels.fused[<int>KernelId.FUSED_SLIDING] and prefers_sliding(pipeline):  # 1.5x; not with AVX-512
            return KernelId.FUSED_SLIDING
        if pipeline.kernels.fused[<int>KernelId.FUSED_STRIDE1] and is_stride1_square_window(pipeline):  # 1.4x; AVX-512
            return KernelId.FUSED_STRIDE1
    if prefers_horizontal_first(pipeline, input_dtype):  # 1.3x
        return KernelId.FUSED_HORIZONTAL_FIRST
    if pipeline.inner_size < pipeline.kernels.lane_count:  # 1.4x, or 1.6x for an argmax
        return KernelId.FUSED_ARGMAX if is_argmax else KernelId.FUSED_VERTICAL_FIRST
    return KernelId.FUSED_ARGMAX_CHANNELS_LAST if is_argmax else KernelId.FUSED_CHANNELS_LAST  # 1.7x or 1.4x


cdef bint can_copy_nearest(const Pipeline* pipeline, DTypeCode input_dtype) noexcept:
    """Whether each output is one input, and byte shuffles beat permutes, which win in most downsampling.

    Measured: up to 4x the speed of the stages at scale 2 for 8 or 16 bits, and 1.3-1.8x at scale 0.5 for small
    tensors of 32 or 64 bits.
    """
    cdef const Axis* columns = pipeline.axes[pipeline.column_dim]
    if pipeline.op != ReduceOp.MAX or pipeline.epilogue or get_max_tap_count(pipeline) > 1:
        return False
    cdef double min_scale = 0.47 if input_dtype == pipeline.kernels.dtype and pipeline.tensors_fit_cache else 1.25
    return 2 * pipeline.inner_size > pipeline.kernels.lane_count or (
        get_scale(columns) > min_scale
        and get_window(columns, 0).first <= get_window(columns, columns.output_size - 1).first)


cdef bint is_strided_signal(const Pipeline* pipeline) noexcept:
    """Whether only the innermost dim is reduced, by undilated windows that lie too far apart for a permute."""
    cdef const Stage* stage = &pipeline.stages[0]
    cdef SlidingWindows windows = stage.axis.sliding
    cdef Py_ssize_t window_bytes = windows.kernel_size * pipeline.kernels.itemsize
    return (
        stage.dim == pipeline.rank - 1 and not pipeline.epilogue and not stage.axis.forward_axis
        and window_bytes >= 16 and windows.kernel_size < MIN_BOX_TAPS
        and (2 if window_bytes >= 24 else 3) <= windows.stride <= 4 * windows.kernel_size
        and windows.dilation == windows.input_dilation == 1 and windows.window_count >= SHORT_ROW_SIZE)


cdef bint prefers_sliding(const Pipeline* pipeline) noexcept:
    """Whether the two innermost dims have sliding windows. Small strided ones on wide planes are faster permuted."""
    cdef const Axis* rows = pipeline.axes[pipeline.rank - 2]
    cdef const Axis* columns = pipeline.axes[pipeline.rank - 1]
    if not rows or not columns or not rows.rule == columns.rule == WindowRule.SLIDING or rows.forward_axis:
        return False
    cdef SlidingWindows windows = columns.sliding
    cdef Py_ssize_t lane_count = pipeline.kernels.lane_count
    return (
        windows.input_dilation == 1 and windows.stride <= MAX_SLIDING_STRIDE and windows.kernel_size > 1
        and max(windows.kernel_size, get_max_tap_count(pipeline)) <= MAX_SLIDING_TAPS
        and windows.kernel_size * windows.dilation <= SHORT_ROW_SIZE and windows.input_size >= lane_count
        and (windows.stride == 1 or windows.kernel_size > MAX_FUSED_TAPS or columns.input_size < MIN_FUSED_ROW_SIZE))


cdef bint is_stride1_square_window(const Pipeline* pipeline) noexcept:
    """Whether only the two innermost dims are reduced, by a small square window with a vertical stride of 1."""
    if pipeline.stage_count != 2 or pipeline.stages[0].dim != pipeline.rank - 2:
        return False
    cdef const Axis* rows = pipeline.stages[0].axis
    cdef const Axis* columns = pipeline.stages[1].axis
    return (
        rows.rule == columns.rule == WindowRule.SLIDING and rows.inputs_per_output == rows.tap_step == 1
        and 2 <= rows.max_tap_count == columns.max_tap_count <= MAX_STRIDE1_TAPS
        and not rows.forward_axis and columns.input_size >= 12 and pipeline.kernels.itemsize == 4)


cdef bint prefers_horizontal_first(const Pipeline* pipeline, DTypeCode input_dtype) noexcept:
    """Whether rows and columns have few taps, and reducing the columns first is faster.

    Measured: 1.2-2.5x on small planes, and up to 1.6x in upsampling large ones by less than LARGE_SCALE.
    At scale 0.5: 1.1-1.9x for 16 and 64 bits, but 0.8x for float32.
    """
    if pipeline.stage_count < 2 or not pipeline.axes[pipeline.column_dim - 1] or pipeline.power:
        return False
    cdef const Axis* rows = pipeline.axes[pipeline.column_dim - 1]
    cdef const Axis* columns = pipeline.axes[pipeline.column_dim]
    cdef Py_ssize_t input_width = columns.input_size * pipeline.inner_size
    cdef Py_ssize_t output_width = columns.output_size * pipeline.inner_size
    if (
        pipeline.op == ReduceOp.ARGMAX or not rows.max_tap_count <= columns.max_tap_count <= MAX_FUSED_TAPS
        or rows.tap_step != 1 or 2 * pipeline.inner_size > pipeline.kernels.lane_count
        or input_width + output_width < TINY_ROW_SIZE
    ):
        return False
    cdef bint is_compute_dtype = input_dtype == pipeline.kernels.dtype, is_large_scale = get_scale(rows) > LARGE_SCALE
    if input_width < (MIN_FUSED_ROW_SIZE if rows.rule == WindowRule.SLIDING and is_compute_dtype else SHORT_ROW_SIZE):
        return output_width < LONG_ROW_SIZE or not is_large_scale
    # In downsampling, vertical-first permutes fewer rows, but it is fused only for these two dtypes.
    cdef double min_scale = 0.72 if input_dtype == DTypeCode.FLOAT32 else 0.6 if input_dtype == DTypeCode.UINT8 else 0.4
    return min(get_scale(rows), get_scale(columns)) >= min_scale and not (is_large_scale and is_compute_dtype)


cdef bint fuses_channels_last(const Pipeline* pipeline, DTypeCode input_dtype) noexcept:
    """Whether a channels-last call with few taps should fuse even in upsampling. The stages must be in memory order.

    Measured: 1.4-3.5x at scale 2. With 21 channels, which fill two vectors badly, slower at scale 8.
    """
    cdef Py_ssize_t channels = pipeline.output_shape[pipeline.rank - 1], lane_count = pipeline.kernels.lane_count
    cdef int count = pipeline.stage_count
    if not (
        (count == 2 or count == 3 and get_scale(pipeline.stages[0].axis) > 0.7 and not pipeline.epilogue)
        and pipeline.stages[count - 2].dim == pipeline.rank - 3 == pipeline.column_dim - 1
        and get_max_tap_count(pipeline) <= MAX_FUSED_TAPS and pipeline.op != ReduceOp.ARGMAX and not pipeline.power
        and supports_channels_last(&pipeline.kernels, input_dtype)
    ):
        return False
    cdef const Axis* rows = pipeline.stages[count - 2].axis
    return channels >= 3 * lane_count or not channels % lane_count or (
        channels > lane_count and 1.1 < get_scale(rows) < rows.max_tap_count + 1.5)


cdef int find_first_fused_stage(const Pipeline* pipeline) noexcept:
    """Return the first of the two sorted stages that the selected kernel should run, or -1."""
    cdef bint is_argmax = pipeline.op == ReduceOp.ARGMAX
    cdef bint is_horizontal_first = pipeline.kernel_id == KernelId.FUSED_HORIZONTAL_FIRST
    if pipeline.kernel_id in (KernelId.FUSED_STRIDE1, KernelId.FUSED_SLIDING):
        return 0
    cdef int first = 0 if is_argmax else pipeline.column_stage - (not is_horizontal_first)
    if not 0 <= first < pipeline.stage_count - 1 or pipeline.power:
        return -1
    if first and (first + 2 < pipeline.stage_count or pipeline.epilogue):  # it would write to the buffer that it reads
        return -1
    if is_horizontal_first:
        return first if pipeline.stages[first + 1].dim == pipeline.column_dim - 1 else -1
    cdef const Stage* rows = &pipeline.stages[first + is_argmax]
    cdef const Stage* columns = &pipeline.stages[first + (not is_argmax)]
    cdef Py_ssize_t tap_count = max(rows.axis.max_tap_count, columns.axis.max_tap_count)
    cdef Py_ssize_t inner_size = pipeline.inner_size, lane_count = pipeline.kernels.lane_count
    cdef double scale = get_scale(columns.axis)
    # Unfused, stride-1 windows are reduced as one long row, which fills its vectors where single pixels would not.
    cdef bint is_stride1 = columns.axis.rule == WindowRule.SLIDING and columns.axis.inputs_per_output == 1
    cdef bint has_large_pixels = inner_size >= lane_count and (is_argmax or not is_stride1)
    cdef bint has_small_pixels = 2 * inner_size <= lane_count and (is_argmax or pipeline.kernels.itemsize == 4)
    return first if (
        rows.dim + 1 == columns.dim == pipeline.column_dim and tap_count <= MAX_FUSED_TAPS
        and columns.axis.input_size * inner_size >= MIN_FUSED_ROW_SIZE and (has_large_pixels or has_small_pixels)
        # Otherwise it is faster to upsample each input row once.
        and (scale <= 1.25 or tap_count <= 2 and inner_size > 1 and scale <= LARGE_SCALE)
    ) else -1


cdef bint supports_dtype(const Pipeline* pipeline, DTypeCode tensor_dtype) noexcept:
    """Whether the selected fused kernel is compiled for the dtypes that it would read and write."""
    cdef DTypeCode compute_dtype = pipeline.kernels.dtype
    cdef bint writes_scratch = pipeline.first_fused_stage + 2 < pipeline.stage_count or pipeline.epilogue != NULL
    cdef DTypeCode input = compute_dtype if pipeline.first_fused_stage else tensor_dtype
    cdef DTypeCode output = compute_dtype if writes_scratch else tensor_dtype
    if pipeline.kernel_id == KernelId.FUSED_VERTICAL_FIRST:
        return compute_dtype == DTypeCode.FLOAT32 and input == output and input in (DTypeCode.FLOAT32, DTypeCode.UINT8)
    if pipeline.kernel_id == KernelId.FUSED_CHANNELS_LAST:
        return input == output and supports_channels_last(&pipeline.kernels, input)
    if pipeline.kernel_id == KernelId.FUSED_ARGMAX_CHANNELS_LAST and input in (DTypeCode.FLOAT16, DTypeCode.BFLOAT16):
        return compute_dtype == DTypeCode.FLOAT32
    return input == compute_dtype or pipeline.kernel_id == KernelId.FUSED_HORIZONTAL_FIRST


cdef inline bint supports_channels_last(const KernelTable* kernels, DTypeCode dtype) noexcept:
    return dtype == kernels.dtype or dtype in (DTypeCode.UINT8, DTypeCode.FLOAT16) and kernels.is_specialized


cdef void select_methods(Pipeline* pipeline) noexcept:
    cdef Stage* stage
    cdef Py_ssize_t inner_size
    cdef int i, dim
    for i in range(pipeline.stage_count):
        stage, inner_size = &pipeline.stages[i], 1
        for dim in range(stage.dim + 1, pipeline.rank):
            inner_size *= max(pipeline.output_shape[dim], pipeline.input_shape[dim])
        row_count = compute_volume(pipeline.input_shape, 0, stage.dim)
        stage.method = select_method(pipeline, stage.axis, row_count, inner_size)
        if stage.method == Method.BOX_REDUCE and is_interleaved(pipeline, stage, inner_size):
            stage.method = Method.CONTIGUOUS_REDUCE
        if stage.method == Method.CONTIGUOUS_REDUCE and stage.dim < pipeline.rank - 1:
            pipeline.is_unsplittable[pipeline.rank - 1] = True  # the summation order depends on the channel count


cdef Method select_method(const Pipeline* pipeline, const Axis* axis, double row_count, Py_ssize_t inner_size) noexcept:
    cdef double overlap = axis.max_tap_count * min(1.0, get_scale(axis))
    if axis.rule == WindowRule.EXPLICIT or pipeline.kernel_id in (KernelId.FUSED_STRIDE1, KernelId.FUSED_SLIDING):
        return Method.TAPS
    if axis.rule == WindowRule.SLIDING and overlap > get_min_van_herk_overlap(pipeline, row_count, inner_size):
        return Method.VAN_HERK
    if axis.forward_axis or axis.max_tap_count < MIN_BOX_TAPS:
        return Method.TAPS
    if pipeline.op == ReduceOp.ARGMAX and axis.max_tap_count < MIN_CONTIGUOUS_ARGMAX_TAPS:
        return Method.BOX_REDUCE
    return Method.CONTIGUOUS_REDUCE if inner_size == 1 and axis.tap_step == 1 else Method.BOX_REDUCE


cdef double get_min_van_herk_overlap(const Pipeline* pipeline, double row_count, Py_ssize_t inner_size) noexcept:
    """Measured: the windows per input from which VAN_HERK is faster. Small pixels also pay for a transpose."""
    if inner_size > 1:
        return 5.5 if 2 * inner_size > pipeline.kernels.lane_count else 7
    if pipeline.op == ReduceOp.ARGMAX:
        return 22 if row_count < 4 else 9  # a single row would use one lane
    return 12 if pipeline.op == ReduceOp.SUM and pipeline.stage_count > 1 else 14


cdef bint is_interleaved(const Pipeline* pipeline, const Stage* stage, Py_ssize_t inner_size) noexcept:
    """Whether a window is many contiguous vectors of few channels. Measured: 4x in global pooling of 3 or 4."""
    cdef Py_ssize_t lane_count = pipeline.kernels.lane_count
    return (
        stage.dim == pipeline.rank - 2 and pipeline.axis_order[stage.dim + 1] == 1 and pipeline.op != ReduceOp.ARGMAX
        and inner_size <= 2 * lane_count and inner_size % lane_count
        and stage.axis.tap_step == 1 and stage.axis.max_tap_count * inner_size >= 16 * lane_count)


cdef void sort_stages(Pipeline* pipeline, bint fuses_channels) noexcept:
    """Stable insertion sort by `compute_stage_key`."""
    cdef double keys[MAX_RANK]
    cdef int i, j
    for i in range(pipeline.stage_count):
        j, keys[i] = i, compute_stage_key(pipeline, &pipeline.stages[i], fuses_channels)
        while j and keys[j] < keys[j - 1]:
            keys[j], keys[j - 1] = keys[j - 1], keys[j]
            pipeline.stages[j], pipeline.stages[j - 1] = pipeline.stages[j - 1], pipeline.stages[j]
            j -= 1
        pipeline.column_stage = j  # the stages were in memory order


cdef double compute_stage_key(const Pipeline* pipeline, const Stage* stage, bint fuses_channels) noexcept:
    """Stages run in ascending order of key. Tiny terms break ties, and huge ones force a position."""
    cdef int i, distance = pipeline.column_dim - stage.dim  # 1 for rows
    cdef double scale = get_scale(stage.axis), column_scale = get_scale(pipeline.axes[pipeline.column_dim])
    cdef bint has_pixels = pipeline.column_dim < pipeline.rank - 1
    if pipeline.op == ReduceOp.ARGMAX or pipeline.kernel_id == KernelId.FUSED_STRIDE1:
        return -stage.dim  # only last axis to first finds the first maximum in row-major order
    if pipeline.kernel_id == KernelId.FUSED_SLIDING:
        return stage.dim + (MAX_RANK if stage.dim < pipeline.rank - 2 else 0)  # rows, columns, then the others
    if pipeline.kernel_id == KernelId.FUSED_HORIZONTAL_FIRST and distance <= 1:
        return -1e-6 * stage.dim
    if fuses_channels:
        return stage.dim
    if distance == 1 and pipeline.stage_count == 2 and get_max_tap_count(pipeline) <= 2:
        if scale <= 1.6 and (has_pixels or column_scale <= 1.25) or stage.axis.max_tap_count == 1 and has_pixels:
            return -1e300  # rows first, so that the two stages can fuse
    # The stage that adds the least volume per cycle goes first.
    cdef double key = (scale - 1) / estimate_stage_cycles(pipeline, stage) + 1e-9 * stage.dim
    if key > 0:  # outer axes go later in upsampling, since the last stage benefits from long rows
        key *= 1 + 0.5 * max(0, distance - 1)
    if distance > 1 and get_max_tap_count(pipeline) <= MAX_FUSED_TAPS:
        for i in range(pipeline.stage_count):
            if get_scale(pipeline.stages[i].axis) > 1:
                return key
        key += 1e9  # last, so that the fused rows and columns read the input tensor
    return key


cdef Py_ssize_t get_max_tap_count(const Pipeline* pipeline) noexcept:
    cdef Py_ssize_t i, tap_count = 0
    for i in range(pipeline.stage_count):
        tap_count = max(tap_count, pipeline.stages[i].axis.max_tap_count)
    return tap_count


cdef void select_loop_order(Pipeline* pipeline) noexcept:
    """Order the dims by descending priority, and otherwise as in memory."""
    cdef int priority, dim, count = 0
    for priority in reversed(range(3)):
        for dim in range(pipeline.rank):
            if get_loop_priority(pipeline, dim) == priority:
                pipeline.loop_order[count] = dim
                count += 1


cdef int get_loop_priority(const Pipeline* pipeline, int dim) noexcept:
    """Dims with expensive tables get the outer loops over blocks, since each step along them needs new tables."""
    cdef const Axis* axis = pipeline.axes[dim]
    if dim == pipeline.column_dim:
        return 2
    return axis != NULL and pipeline.kernel_id != KernelId.NEAREST_COPY and (
        get_scale(axis) > 1.5 or select_method(pipeline, axis, 1, LONG_ROW_SIZE) == Method.VAN_HERK)


cdef double estimate_total_cycles(const Pipeline* pipeline) noexcept:
    """A row costs 4 cycles of overhead, a copied vector 5, and an epilogue as much as the stages."""
    cdef int i, rank = pipeline.rank, dim = pipeline.column_dim
    cdef double volume = 1, lane_count = pipeline.kernels.lane_count
    if pipeline.kernel_id == KernelId.NEAREST_COPY:
        row_cycles = 4 + 5 * compute_volume(pipeline.output_shape, dim, rank) / lane_count
        return compute_volume(pipeline.output_shape, 0, dim) * row_cycles
    for i in range(rank):
        volume *= max(1, pipeline.axes[i].input_size) if pipeline.axes[i] else pipeline.output_shape[i]
    cdef double cycles = 4 * volume / max(1, pipeline.axes[dim].input_size * pipeline.inner_size)
    for i in range(pipeline.stage_count):
        vector_cycles = estimate_stage_cycles(pipeline, &pipeline.stages[i]) * (2 if pipeline.epilogue else 1)
        cycles += volume * vector_cycles / lane_count
        volume *= get_scale(pipeline.stages[i].axis)
    return cycles


cdef double estimate_stage_cycles(const Pipeline* pipeline, const Stage* stage) noexcept:
    """Rough cycles per input vector. They ignore the channels, so that channels-last has the same stage order."""
    cdef double tap_count = 6 if stage.method == Method.VAN_HERK else stage.axis.max_tap_count
    cdef bint is_last_axis = stage.dim == pipeline.column_dim
    return get_scale(stage.axis) * (1 + tap_count) * (2 if is_last_axis else 1) + (0.5 if is_last_axis else 0.1)


cdef inline double get_scale(const Axis* axis) noexcept:
    return <double>axis.output_size / max(axis.input_size, 1)
