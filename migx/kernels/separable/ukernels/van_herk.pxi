# The van Herk algorithm, for long windows that overlap much: the cost per element is independent of the window size.
#
# The axis is split into blocks of the window size, fixed in global coordinates. A window is then a suffix of one block
# and a prefix of the next. Nothing is subtracted, so sums do not cancel and a NaN stays within its windows.
#
# An output has two entries in the Taps. The first holds its first input index and its scale. The second holds its
# suffix size and its run length: how many outputs follow that each move just one element from suffix to prefix.


cdef enum:
    MAX_NAIVE_SUM_TAPS = 256  # longer sums use Kahan summation

cdef enum ScanMode:
    GENERIC = 0
    FULL_VECTORS
    COMPUTE_DTYPE  # full vectors, with input and output in the compute dtype

# Vectors that are scanned together along the axis, from one outer index or from several.
cdef struct ScanStrip:
    const char* inputs[VAN_HERK_VECTORS]
    char* outputs[VAN_HERK_VECTORS]
    Py_ssize_t lane_count

cdef struct ScanState:
    Accumulator totals[VAN_HERK_VECTORS]
    vec compensation


cdef inline void extend_scan(
    ReduceOp op, ScanMode mode, int vector_count, const AxisReduction* reduction, const ScanStrip* strip,
    ScanState* state, Py_ssize_t input_index, bint is_first, bint is_prefix,
) noexcept nogil:
    """Accumulate the input at `input_index` into `state`, after a prefix or before a suffix."""
    cdef vec weight = v.splat((<compute_t*>reduction.windows.input_weights)[input_index] if op == ReduceOp.SUM else 1)
    cdef DTypeCode dtype = get_compute_dtype() if mode == ScanMode.COMPUTE_DTYPE else reduction.input.dtype
    cdef Py_ssize_t count = strip.lane_count if mode == ScanMode.GENERIC else LANES
    cdef Accumulator* totals = &state.totals[0]
    cdef Accumulator x
    cdef int j
    for j in range(vector_count):
        x = load_tap(op, dtype, reduction, strip.inputs[j], input_index, count)
        if is_first:
            totals[j], state.compensation = init_accumulator(op, weight, x.value, x.index), v.splat(0)
        elif op == ReduceOp.SUM and mode == ScanMode.GENERIC and reduction.windows.max_tap_count > MAX_NAIVE_SUM_TAPS:
            x = init_accumulator(op, weight, x.value, x.index)
            totals[j] = add_partial_sum(op, totals[j], x, &state.compensation)
        elif op == ReduceOp.SUM:
            totals[j] = accumulate_tap(op, totals[j], weight, x.value, x.index)
        else:
            totals[j] = merge_accumulators(op, totals[j], x) if is_prefix else merge_accumulators(op, x, totals[j])


cdef inline void store_suffix(
    ReduceOp op, int vector_count, const ScanState* suffix, char* output, Py_ssize_t plane_offset, Py_ssize_t count,
) noexcept nogil:
    cdef int j
    for j in range(vector_count):
        store_result(op, suffix.totals[j], output + j * VECTOR_BYTES, get_compute_dtype(), plane_offset, count)


cdef inline void store_window(
    ReduceOp op, ScanMode mode, int vector_count, const AxisReduction* reduction, const ScanStrip* strip,
    Py_ssize_t output_index, const char* suffix, bint has_suffix, const ScanState* prefix, bint has_prefix, vec scale,
) noexcept nogil:
    cdef DTypeCode dtype = get_compute_dtype() if mode == ScanMode.COMPUTE_DTYPE else reduction.output.dtype
    cdef Py_ssize_t count = strip.lane_count if mode == ScanMode.GENERIC else LANES
    cdef Accumulator result
    cdef int j
    for j in range(vector_count):
        result.value = result.index = v.load_partial(suffix + j * VECTOR_BYTES, count) if has_suffix else v.splat(0)
        if has_suffix and is_indexed(op):
            result.index = v.load_partial(suffix + j * VECTOR_BYTES + vector_count * count * sizeof(compute_t), count)
        if has_prefix:
            result = merge_accumulators(op, result, prefix.totals[j]) if has_suffix else prefix.totals[j]
        if op == ReduceOp.SUM:
            result.value = v.mul(result.value, scale)
        store_result(op, result, strip.outputs[j] + output_index * reduction.output.axis_stride, dtype,
                     reduction.output.index_plane_offset, count)


cdef inline void scan_strip(
    ReduceOp op, ScanMode mode, int vector_count, const AxisReduction* reduction, const ScanStrip* strip, Py_ssize_t i,
) noexcept nogil:
    """Compute the outputs `i`, `i + phase_count` and so on, whose dilated windows share inputs."""
    cdef const Taps* taps = &reduction.taps
    cdef Py_ssize_t dilation = reduction.windows.tap_step, phase_count = reduction.windows.phase_count
    cdef Py_ssize_t count = strip.lane_count if mode == ScanMode.GENERIC else LANES
    cdef Py_ssize_t plane_offset = vector_count * count * sizeof(compute_t)
    cdef Py_ssize_t k, suffix_size, prefix_size, scanned_count = 0, stride = plane_offset * (2 if is_indexed(op) else 1)
    cdef Py_ssize_t index, boundary, suffix_end = -1, prefix_begin = -1  # along the input axis
    cdef char* suffixes = reduction.windows.scratch
    cdef ScanState prefix, suffix
    cdef vec scale
    while i < taps.output_count:
        suffix_size = taps.indices[2 * i + 1]
        prefix_size, boundary = taps.counts[i] - suffix_size, taps.indices[2 * i] + suffix_size * dilation
        if suffix_size and boundary != suffix_end:
            suffix_end = boundary
            extend_scan(op, mode, vector_count, reduction, strip, &suffix, boundary - dilation, True, False)
            store_suffix(op, vector_count, &suffix, suffixes, plane_offset, count)
            for k in range(1, suffix_size):
                index = boundary - (k + 1) * dilation
                extend_scan(op, mode, vector_count, reduction, strip, &suffix, index, False, False)
                store_suffix(op, vector_count, &suffix, suffixes + k * stride, plane_offset, count)
        if prefix_size and boundary != prefix_begin:
            prefix_begin, scanned_count = boundary, 1
            extend_scan(op, mode, vector_count, reduction, strip, &prefix, boundary, True, True)
        while scanned_count < prefix_size:
            index = boundary + scanned_count * dilation
            extend_scan(op, mode, vector_count, reduction, strip, &prefix, index, False, True)
            scanned_count += 1
        scale = v.splat(<compute_t>taps.weights[2 * i] if op == ReduceOp.SUM else 1)
        store_window(op, mode, vector_count, reduction, strip, i, suffixes + (suffix_size - 1) * stride, suffix_size,
                     &prefix, prefix_size, scale)
        for k in range(<Py_ssize_t>taps.weights[2 * i + 1]):
            if i + phase_count >= taps.output_count:  # `taps` may be a slice of the table
                return
            index = boundary + scanned_count * dilation
            extend_scan(op, mode, vector_count, reduction, strip, &prefix, index, False, True)
            scanned_count, i = scanned_count + 1, i + phase_count
            store_window(op, mode, vector_count, reduction, strip, i, suffixes + (suffix_size - 2 - k) * stride, True,
                         &prefix, True, scale)
        i += phase_count


cdef inline void scan_all_strips(ReduceOp op, ScanMode mode, AxisReduction reduction) noexcept nogil:
    """`reduction` is passed by value so that stores to the output cannot alias it."""
    cdef Py_ssize_t outer_index, i, start, phase, inner_size = reduction.inner_size
    cdef Py_ssize_t remaining_count = reduction.outer_size * ((inner_size + LANES - 1) // LANES)
    cdef bint is_full = mode != ScanMode.GENERIC
    cdef ScanStrip strip
    cdef int j, vector_count = 0
    for outer_index in range(reduction.outer_size):
        for i from 0 <= i < inner_size by LANES:
            start = min(i, inner_size - LANES) if is_full else i
            strip.lane_count = v.optimization_barrier(min(LANES, inner_size - i))
            for j in range(vector_count, VAN_HERK_VECTORS):  # an incomplete strip repeats its last vector
                strip.inputs[j] = get_address(&reduction.input, outer_index, 0, start)
                strip.outputs[j] = get_address(&reduction.output, outer_index, 0, start)
            vector_count, remaining_count = vector_count + 1, remaining_count - 1
            if is_full and remaining_count and vector_count < VAN_HERK_VECTORS:
                continue
            for phase in range(min(reduction.windows.phase_count, reduction.taps.output_count)):
                if is_full and vector_count > 1:
                    scan_strip(op, mode, VAN_HERK_VECTORS, &reduction, &strip, phase)
                else:
                    scan_strip(op, mode, 1, &reduction, &strip, phase)
            vector_count = 0


cdef void scan_sum(const AxisReduction* reduction) noexcept nogil:
    scan_all_strips(ReduceOp.SUM, ScanMode.COMPUTE_DTYPE, reduction[0])


cdef void scan_max_ignore_nan(const AxisReduction* reduction) noexcept nogil:
    scan_all_strips(ReduceOp.MAX_IGNORE_NAN, ScanMode.COMPUTE_DTYPE, reduction[0])


cdef void scan_argmax_ignore_nan(const AxisReduction* reduction) noexcept nogil:
    scan_all_strips(ReduceOp.ARGMAX_IGNORE_NAN, ScanMode.COMPUTE_DTYPE, reduction[0])


cdef void scan_converting(const AxisReduction* reduction) noexcept nogil:
    """Only specialized builds call this, so the others compile an empty body."""
    if is_float32_avx_build() and is_sum(reduction.op):
        scan_all_strips(ReduceOp.SUM, ScanMode.FULL_VECTORS, reduction[0])
    elif is_float32_avx_build():
        scan_all_strips(ReduceOp.MAX_IGNORE_NAN, ScanMode.FULL_VECTORS, reduction[0])


cdef void scan_generic(const AxisReduction* reduction) noexcept nogil:
    if is_sum(reduction.op):
        scan_all_strips(ReduceOp.SUM, ScanMode.GENERIC, reduction[0])
    elif reduction.op == ReduceOp.MAX:
        scan_all_strips(ReduceOp.MAX, ScanMode.GENERIC, reduction[0])
    else:
        scan_all_strips(ReduceOp.ARGMAX, ScanMode.GENERIC, reduction[0])


cdef void reduce_van_herk(const AxisReduction* reduction) noexcept nogil:
    cdef ReduceOp op = reduction.op
    cdef bint converts = not reduction.input.dtype == reduction.output.dtype == get_compute_dtype()
    if reduction.inner_size >= LANES and (is_float32_avx_build() or not converts):
        if is_sum(op) and reduction.windows.max_tap_count <= MAX_NAIVE_SUM_TAPS:
            (scan_converting if converts else scan_sum)(reduction)
            return
        if (op == ReduceOp.MAX or op == ReduceOp.ARGMAX and not converts) and v.clear_invalid_flag():
            (scan_argmax_ignore_nan if op == ReduceOp.ARGMAX
             else scan_converting if converts else scan_max_ignore_nan)(reduction)
            if not v.test_invalid_flag():
                return
    scan_generic(reduction)
