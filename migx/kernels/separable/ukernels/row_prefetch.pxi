# Prefetches the input rows that a reduction reads next, a few cache lines at a time, in address order.
#
# Measured: 1.3 times as fast as prefetching within each of the rows that a kernel reads together, and twice as fast
# where it skips rows.


cdef enum:
    ROW_PREFETCH_BYTES = 512  # prefetch distance within a long row
    SHORT_ROW_PREFETCH_BYTES = 8192  # prefetch distance across short rows
    PAGE_BYTES = 4096

cdef struct RowPrefetcher:
    const AxisReduction* vertical  # its outer axis counts planes, and its reduced axis rows
    const char* plane
    const char* address  # the next to prefetch
    const char* row_end
    Py_ssize_t row_bytes, plane_stride
    Py_ssize_t next_index, tap_index  # the next input row or, if `skips_rows`, the next output row and its tap
    bint skips_rows
    bint is_contiguous  # all rows are read, and they are adjacent in memory


cdef inline bint has_set_conflicts(Py_ssize_t stride) noexcept nogil:
    """Whether rows `stride` bytes apart map to the same few sets of the L1 cache."""
    return stride > CACHE_LINE and (stride + CACHE_LINE // 2) % PAGE_BYTES < CACHE_LINE


cdef inline void prefetch_bytes(const char* address, Py_ssize_t byte_count) noexcept nogil:
    cdef int j
    for j in range((byte_count + CACHE_LINE - 1) // CACHE_LINE):
        v.prefetch(address + j * CACHE_LINE)


cdef inline Py_ssize_t get_prefetch_distance(const AxisReduction* reduction) noexcept nogil:
    """For a kernel that prefetches as it loads: along a long row, or past the short rows that the next outputs read."""
    cdef bint has_long_rows = reduction.input.axis_stride > SHORT_ROW_PREFETCH_BYTES // 2
    return 0 if reduction.is_input_cached else ROW_PREFETCH_BYTES if has_long_rows else SHORT_ROW_PREFETCH_BYTES


cdef inline bint has_contiguous_rows(const AxisReduction* vertical) noexcept nogil:
    """Whether the input rows are at most a cache line apart. Windows often omit the last column or two."""
    return 0 <= vertical.input.axis_stride - vertical.inner_size * vertical.input.itemsize <= CACHE_LINE


cdef inline RowPrefetcher create_row_prefetcher(const AxisReduction* vertical) noexcept nogil:
    cdef const Taps* taps = &vertical.taps
    cdef bint skips_rows = 4 * vertical.input_size > 5 * taps.output_count * taps.max_tap_count
    cdef bint is_contiguous = not skips_rows and has_contiguous_rows(vertical)
    cdef Py_ssize_t row_stride = vertical.input.axis_stride, plane_stride = vertical.input.outer_stride, gap_row_count
    cdef Py_ssize_t row_bytes = row_stride if is_contiguous else vertical.inner_size * vertical.input.itemsize
    if vertical.outer_size == 1:  # the next block most likely reads the rows below, after the same gap as any window
        gap_row_count = vertical.input_size // taps.output_count - taps.max_tap_count + 1 if skips_rows else 0
        plane_stride = row_stride * (vertical.input_size + gap_row_count)
    return RowPrefetcher(vertical, NULL, NULL, NULL, row_bytes, plane_stride, 0, 0, skips_rows, is_contiguous)


cdef inline Py_ssize_t count_input_bytes(const RowPrefetcher* prefetcher, Py_ssize_t output_row_count) noexcept nogil:
    cdef const AxisReduction* vertical = prefetcher.vertical
    if prefetcher.skips_rows:
        return output_row_count * vertical.taps.max_tap_count * (prefetcher.row_bytes + CACHE_LINE)
    return output_row_count * vertical.input_size * prefetcher.row_bytes // vertical.taps.output_count


cdef inline void advance_prefetcher(RowPrefetcher* prefetcher) noexcept nogil:
    """Move to the start of the next input row that is read."""
    cdef const Taps* taps = &prefetcher.vertical.taps
    if prefetcher.next_index >= (taps.output_count if prefetcher.skips_rows else prefetcher.vertical.input_size):
        prefetcher.plane, prefetcher.next_index = prefetcher.plane + prefetcher.plane_stride, 0
    cdef Py_ssize_t index = prefetcher.next_index, row = index
    if prefetcher.skips_rows:
        row = taps.indices[index * taps.max_tap_count + prefetcher.tap_index] if taps.counts[index] else 0
        prefetcher.tap_index = prefetcher.tap_index + 1 if prefetcher.tap_index + 1 < taps.counts[index] else 0
    prefetcher.next_index += prefetcher.tap_index == 0
    prefetcher.address = prefetcher.plane + row * prefetcher.vertical.input.axis_stride
    prefetcher.row_end = prefetcher.address + prefetcher.row_bytes


cdef inline void seek_prefetcher(RowPrefetcher* prefetcher, Py_ssize_t plane, Py_ssize_t output_row) noexcept nogil:
    """Move to the first input row of `output_row`, which may lie beyond the end of `plane`."""
    cdef const AxisReduction* vertical = prefetcher.vertical
    prefetcher.plane = vertical.input.data + plane * vertical.input.outer_stride
    prefetcher.plane += output_row // vertical.taps.output_count * prefetcher.plane_stride
    prefetcher.next_index, prefetcher.tap_index = output_row % vertical.taps.output_count, 0
    if not prefetcher.skips_rows:
        prefetcher.next_index = prefetcher.next_index * vertical.input_size // vertical.taps.output_count
    advance_prefetcher(prefetcher)


cdef void prefetch_rows(RowPrefetcher* prefetcher, Py_ssize_t byte_count) noexcept nogil:
    """Prefetch the next `byte_count` bytes. Not inline, so that all specializations of a kernel share one copy."""
    cdef const char* address
    cdef const char* end
    while byte_count > 0:
        if prefetcher.address >= prefetcher.row_end:
            advance_prefetcher(prefetcher)
        address = prefetcher.address
        end = address + min(byte_count, prefetcher.row_end - address)
        while address < end:
            v.prefetch(address)
            address += CACHE_LINE
        byte_count -= address - prefetcher.address
        prefetcher.address = address
