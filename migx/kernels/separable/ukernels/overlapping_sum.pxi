# Long sums of `reduce_vertical` whose windows overlap, computed together so that each input row is read once.
#
# The accumulators of `live_count` outputs are in registers. Outputs enter and leave them in order, so that none
# accumulates a row outside its window.


cdef enum:
    TAP_BATCH_SIZE = 64  # taps per partial sum, to keep rounding errors small
    MAX_LIVE_OUTPUTS = 4
    MAX_OVERLAP_VECTORS = 4  # per live output
    MAX_GROUP_OUTPUTS = 16
    MAX_WINDOW_GAPS = 2  # rows of a window without a tap, as in cubic downsampling by an odd factor

cdef struct SumWindow:
    Py_ssize_t begin, end  # input rows
    const compute_t* weights  # indexed by input row

cdef struct WindowGroup:
    Py_ssize_t first_output, count
    bint has_gaps
    SumWindow windows[MAX_GROUP_OUTPUTS]
    compute_t weights[MAX_GROUP_OUTPUTS][TAP_BATCH_SIZE]

# The constants for which the loops are specialized.
cdef struct OverlapVariant:
    int vector_count
    DTypeCode dtype
    bint skips_gaps  # so that a NaN in a gap does not propagate

ctypedef vec SumStrip[MAX_OVERLAP_VECTORS]


cdef inline void build_dense_weights(Taps taps, SumWindow* window, compute_t* weights) noexcept nogil:
    """Fill `weights` from the first output of `taps`, with 0 for the gaps in `window`."""
    cdef Py_ssize_t k, tap_count = taps.counts[0]
    window.weights = weights - window.begin
    if tap_count == window.end - window.begin:
        for k in range(tap_count):
            weights[k] = <compute_t>taps.weights[k]
        return
    memset(weights, 0, TAP_BATCH_SIZE * sizeof(compute_t))
    for k in range(tap_count):
        weights[taps.indices[k] - window.begin] = <compute_t>taps.weights[k]


cdef inline bint build_group(int live_count, const Taps* taps, Py_ssize_t max_count, WindowGroup* group) noexcept nogil:
    """Collect up to `max_count` outputs that can be summed together. Return False for fewer than `live_count`."""
    cdef SumWindow* windows = &group.windows[0]
    cdef Py_ssize_t i, begin, end, tap_count, count = 0, gap_count = 0
    for i in range(group.first_output, group.first_output + min(max_count, <Py_ssize_t>MAX_GROUP_OUTPUTS)):
        tap_count, begin = taps.counts[i], taps.indices[i * taps.max_tap_count]
        end = taps.indices[i * taps.max_tap_count + tap_count - 1] + 1
        if not tap_count <= end - begin <= min(<Py_ssize_t>TAP_BATCH_SIZE, tap_count + MAX_WINDOW_GAPS):
            break
        if count and not (
            windows[count - 1].begin <= begin <= windows[max(0, count + 1 - live_count)].end
            and windows[count - 1].end <= end and (count < live_count or windows[count - live_count].end <= begin)
        ):
            break
        windows[count].begin, windows[count].end = begin, end
        count, gap_count = count + 1, gap_count + end - begin - tap_count
    if count < live_count:
        return False
    group.count, group.has_gaps = count, gap_count > 0
    for i in range(count):
        build_dense_weights(slice_taps(taps, group.first_output + i, 1), &windows[i], group.weights[i])
    return True


cdef inline void accumulate_rows(
    int first_sum, int end_sum, bint prefetches, OverlapVariant variant, const AxisReduction* reduction,
    const char* input, const SumWindow* live, Py_ssize_t first_row, Py_ssize_t end_row, SumStrip* sums,
) noexcept nogil:
    """Add the input rows in [first_row, end_row) to the `sums` in [first_sum, end_sum), whose windows are `live`."""
    cdef Py_ssize_t row_index, stride = LANES * get_itemsize(variant.dtype, reduction.input.itemsize)
    cdef Py_ssize_t prefetch_distance = get_prefetch_distance(reduction)
    cdef SumStrip x
    cdef int i, j
    for row_index in range(first_row, end_row):
        row = input + row_index * reduction.input.axis_stride
        for j in range(variant.vector_count):
            x[j] = v.force_register(load_elements(row + j * stride, variant.dtype, LANES))
            if prefetches and not j * stride % CACHE_LINE:
                v.prefetch(row + j * stride + prefetch_distance)
        for i in range(first_sum, end_sum):
            if variant.skips_gaps and not (<const index_t*>live[i].weights)[row_index]:
                continue
            weight = v.splat(live[i].weights[row_index])
            for j in range(variant.vector_count):
                sums[i][j] = v.fma(weight, x[j], sums[i][j])


cdef inline void sum_group_strip(
    int live_count, OverlapVariant variant, const AxisReduction* reduction, const WindowGroup* group, const char* input,
    char* output,
) noexcept nogil:
    cdef const SumWindow* live = &group.windows[0]
    cdef const SumWindow* last_live = live + group.count - live_count
    cdef bint prefetches = not variant.vector_count % 2  # rows too short for an even count were transposed to scratch
    cdef SumStrip sums[MAX_LIVE_OUTPUTS]
    cdef int i, j
    for i in range(live_count):
        for j in range(variant.vector_count):
            sums[i][j] = v.splat(0)
    # The prologue and the epilogue are unrolled manually, to keep the sums in registers.
    accumulate_rows(0, 1, False, variant, reduction, input, live, live[0].begin, live[1].begin, sums)
    if live_count == MAX_LIVE_OUTPUTS:
        accumulate_rows(0, 2, False, variant, reduction, input, live, live[1].begin, live[2].begin, sums)
        accumulate_rows(0, 3, False, variant, reduction, input, live, live[2].begin, live[3].begin, sums)
    while True:
        accumulate_rows(
            0, live_count, prefetches, variant, reduction, input, live, live[live_count - 1].begin, live[0].end, sums)
        accumulate_rows(1, live_count, prefetches, variant, reduction, input, live, live[0].end,
                        live[1].end if live == last_live else live[live_count].begin, sums)
        if live == last_live:
            break
        for j in range(variant.vector_count):
            v.store(output + j * VECTOR_BYTES, sums[0][j])
            for i in range(MAX_LIVE_OUTPUTS - 1):
                sums[i][j] = sums[i + 1][j] if i + 1 < live_count else sums[i][j]
            sums[live_count - 1][j] = v.splat(0)
        live, output = live + 1, output + reduction.output.axis_stride
    if live_count == MAX_LIVE_OUTPUTS:
        accumulate_rows(2, 4, prefetches, variant, reduction, input, live, live[1].end, live[2].end, sums)
        accumulate_rows(3, 4, prefetches, variant, reduction, input, live, live[2].end, live[3].end, sums)
    for i in range(live_count):
        for j in range(variant.vector_count):
            v.store(output + i * reduction.output.axis_stride + j * VECTOR_BYTES, sums[i][j])


cdef inline void sum_group(
    int live_count, OverlapVariant variant, const AxisReduction* reduction, const WindowGroup* group,
) noexcept nogil:
    """The output has the compute dtype, and a row has at least `variant.vector_count` vectors."""
    cdef Py_ssize_t outer_index, i, start, first_output = group.first_output
    for outer_index in range(reduction.outer_size):
        for i from 0 <= i < reduction.inner_size by variant.vector_count * LANES:
            start = min(i, reduction.inner_size - variant.vector_count * LANES)
            sum_group_strip(live_count, variant, reduction, group, get_address(&reduction.input, outer_index, 0, start),
                            get_address(&reduction.output, outer_index, first_output, start))


cdef inline void dispatch_group_by_row_size(
    int live_count, DTypeCode dtype, bint skips_gaps, const AxisReduction* reduction, const WindowGroup* group,
) noexcept nogil:
    # Builds with fewer than 16 lanes have half the registers.
    cdef int vector_count = MAX_OVERLAP_VECTORS if LANES == 16 or live_count < MAX_LIVE_OUTPUTS else 2
    if dtype != get_compute_dtype() or reduction.inner_size >= MAX_OVERLAP_VECTORS * LANES:
        sum_group(live_count, OverlapVariant(vector_count, dtype, skips_gaps), reduction, group)
    elif reduction.inner_size >= 3 * LANES:
        sum_group(live_count, OverlapVariant(3, dtype, skips_gaps), reduction, group)
    else:
        sum_group(live_count, OverlapVariant(1, dtype, skips_gaps), reduction, group)


cdef inline bint try_sum_group(
    int live_count, const AxisReduction* reduction, Py_ssize_t max_count, WindowGroup* group,
) noexcept nogil:
    if reduction.input.dtype == get_compute_dtype() and not reduction.is_input_cached:  # limit the read streams
        max_count = min(max_count, live_count)
    if not build_group(live_count, &reduction.taps, max_count, group):
        return False
    if reduction.input.dtype != get_compute_dtype():
        dispatch_group_by_row_size(live_count, DTypeCode.UINT8, False, reduction, group)
    elif not group.has_gaps:
        dispatch_group_by_row_size(live_count, get_compute_dtype(), False, reduction, group)
    elif live_count == MAX_LIVE_OUTPUTS:
        dispatch_group_by_row_size(live_count, get_compute_dtype(), True, reduction, group)
    else:
        return False
    return True


cdef Py_ssize_t sum_overlapping(const AxisReduction* original, Py_ssize_t begin, Py_ssize_t end) noexcept nogil:
    """Compute the first outputs of [begin, end) together if their windows overlap, and return their count."""
    cdef AxisReduction reduction = original[0]  # a copy, which stores to the output cannot alias
    cdef WindowGroup group
    if reduction.output.dtype != get_compute_dtype() or reduction.input.dtype != get_compute_dtype() and (
            reduction.input.dtype != DTypeCode.UINT8 or reduction.inner_size < MAX_OVERLAP_VECTORS * LANES):
        return 0
    group.first_output = begin
    if try_sum_group(MAX_LIVE_OUTPUTS, &reduction, end - begin, &group):
        return group.count
    return group.count if try_sum_group(2, &reduction, end - begin, &group) else 0
