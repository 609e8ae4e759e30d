# Nearest-neighbor resizing of all axes at once. Pixels are only copied, so they are treated as bytes of any dtype.
#
# Pixels smaller than a vector go through a permute table whose chunks count bytes. A chunk takes two steps: permute the
# 4-byte words that each 16 bytes of the output read, and then shuffle the bytes of those words.

from libc.string cimport memset


cdef enum:
    SHORT_ROW_BYTES = 512
    MAX_PRELOADED_CHUNKS = 2

cdef struct CopyRow:
    const char* input
    char* output
    Py_ssize_t output_stride, output_bytes
    Py_ssize_t load_bytes  # a vector, or the input row if that is shorter
    Py_ssize_t full_chunk_count  # leading chunks that load and store full vectors
    bint should_prefetch

# A chunk in registers.
cdef struct ShuffleMasks:
    ivec word_indices, byte_indices
    Py_ssize_t input_offset, output_offset


cdef void fill_shuffle_chunk(const AxisReduction* reduction, Py_ssize_t output_offset, Chunk* chunk) noexcept nogil:
    """Cover as many output bytes, from `output_offset` on, as the two steps can select from one input vector."""
    cdef Py_ssize_t pixel_bytes = reduction.inner_size * reduction.input.itemsize
    cdef Py_ssize_t pixel = output_offset // pixel_bytes, byte_in_pixel = output_offset % pixel_bytes, input_byte
    cdef Py_ssize_t max_input_offset = reduction.input_size * pixel_bytes - VECTOR_BYTES
    cdef int* word_indices = <int*>(<char*>chunk + VECTOR_BYTES)
    cdef char* byte_indices = <char*>chunk + 2 * VECTOR_BYTES
    cdef int slot, slot_count = 0  # among the 4 words of the current 16 bytes
    memset(word_indices, 0, 2 * VECTOR_BYTES)
    chunk[0] = Chunk(max(0, min(reduction.taps.indices[pixel] * pixel_bytes, max_input_offset)), output_offset, 1, 0, 0)
    while chunk.output_count < VECTOR_BYTES and pixel < reduction.taps.output_count:
        if chunk.output_count and chunk.output_count % 16 == 0:
            word_indices, slot_count = word_indices + 4, 0
        input_byte, slot = reduction.taps.indices[pixel] * pixel_bytes + byte_in_pixel - chunk.input_offset, 0
        if pixel_bytes % 4 == 0:  # put each word at its final position, so that no byte shuffle is needed
            slot = slot_count = chunk.output_count % 16 // 4
        while slot < slot_count and word_indices[slot] != input_byte // 4:
            slot += 1
        if slot == 4 or not 0 <= input_byte < VECTOR_BYTES:
            return
        word_indices[slot], byte_indices[chunk.output_count] = input_byte // 4, 4 * slot + input_byte % 4
        slot_count = max(slot_count, slot + 1)
        chunk.output_count, byte_in_pixel = chunk.output_count + 1, byte_in_pixel + 1
        if byte_in_pixel == pixel_bytes:
            pixel, byte_in_pixel = pixel + 1, 0


cdef void build_shuffle_table(const AxisReduction* reduction, PermuteTable* table) noexcept nogil:
    """Chunks at the end of a row start earlier where they can, because full vectors copy faster than partial ones."""
    cdef Py_ssize_t offset = 0, pixel_bytes = reduction.inner_size * reduction.input.itemsize
    cdef Py_ssize_t row_bytes = reduction.taps.output_count * pixel_bytes
    cdef Chunk* chunk
    cdef bint can_repeat
    table.chunk_count = 0
    while offset < row_bytes and (table.chunk_count + 1) * 3 * VECTOR_BYTES <= table.capacity_bytes:
        chunk = get_chunk(table, 1, table.chunk_count)
        fill_shuffle_chunk(reduction, max(0, min(offset, row_bytes - VECTOR_BYTES)), chunk)
        if chunk.output_offset < offset and chunk.output_count < VECTOR_BYTES:
            fill_shuffle_chunk(reduction, offset, chunk)
        can_repeat = table.chunk_count and offset + VECTOR_BYTES <= row_bytes
        if not (can_repeat and merge_repeated_chunk(get_chunk(table, 1, table.chunk_count - 1), chunk, 1)):
            table.chunk_count += 1
        offset = chunk.output_offset + chunk.output_count
    if offset < row_bytes:
        table.chunk_count = 0


cdef inline ShuffleMasks load_shuffle_masks(const Chunk* chunk, Py_ssize_t repeat_index) noexcept nogil:
    cdef ShuffleMasks masks
    masks.word_indices = v.to_bits(v.load(<const char*>chunk + VECTOR_BYTES))
    masks.byte_indices = v.to_bits(v.load(<const char*>chunk + 2 * VECTOR_BYTES))
    masks.input_offset = chunk.input_offset + repeat_index * chunk.input_step
    masks.output_offset = chunk.output_offset + repeat_index * chunk.output_count
    return masks


cdef inline void shuffle_chunk(
    bint is_subword, bint is_full_vector, int row_count, const CopyRow* row, const ShuffleMasks* masks,
) noexcept nogil:
    """Store a chunk to `row_count` output rows. The next chunk overwrites any bytes stored beyond this one's end."""
    cdef Py_ssize_t load_bytes = VECTOR_BYTES, store_bytes = VECTOR_BYTES
    cdef const char* input = row.input + masks.input_offset
    cdef int k
    if not is_full_vector:
        load_bytes = row.load_bytes
        store_bytes = v.optimization_barrier(min(row.output_bytes - masks.output_offset, <Py_ssize_t>VECTOR_BYTES))
    cdef vec x = v.load_bytes(input, load_bytes) if is_subword else v.load_partial(input, load_bytes >> 2)
    x = v.permute(x, masks.word_indices)
    if is_subword:
        x = v.shuffle_bytes(x, masks.byte_indices)
    for k in range(row_count):
        if is_subword:
            v.store_bytes(row.output + k * row.output_stride + masks.output_offset, x, store_bytes)
        else:
            v.store_partial(row.output + k * row.output_stride + masks.output_offset, x, store_bytes >> 2)
    if is_full_vector and row.should_prefetch:
        v.prefetch(input + STREAM_PREFETCH_BYTES)
        for k in range(row_count):
            v.prefetch(row.output + row_count * (STREAM_PREFETCH_BYTES + masks.output_offset) + k * VECTOR_BYTES)


cdef inline void shuffle_row(
    bint is_subword, int preloaded_count, int row_count, const CopyRow* row, const PermuteTable* table,
    const ShuffleMasks* preloaded,
) noexcept nogil:
    cdef const Chunk* chunk
    cdef Py_ssize_t i, j, remaining_count, input_stride, output_stride
    cdef ShuffleMasks masks
    if preloaded_count:
        for i in range(preloaded_count):
            shuffle_chunk(is_subword, False, row_count, row, &preloaded[i])
        return
    for i in range(row.full_chunk_count):
        chunk = get_chunk(table, 1, i)
        masks, remaining_count = load_shuffle_masks(chunk, 0), chunk.repeat_count
        input_stride, output_stride = chunk.input_step, chunk.output_count
        while True:
            shuffle_chunk(is_subword, True, row_count, row, &masks)
            masks.input_offset += input_stride
            masks.output_offset += output_stride
            remaining_count -= 1
            if not remaining_count:
                break
    for i in range(row.full_chunk_count, table.chunk_count):
        for j in range(get_chunk(table, 1, i).repeat_count):
            masks = load_shuffle_masks(get_chunk(table, 1, i), j)
            shuffle_chunk(is_subword, False, row_count, row, &masks)


cdef inline void shuffle_planes(
    int chunk_count, bint is_subword, const OuterLoop* loops, const AxisReduction* reduction, PermuteTable table,
) noexcept nogil:
    """If `chunk_count`, the chunks of a row, is at most MAX_PRELOADED_CHUNKS, their masks stay in registers."""
    cdef int preloaded_count = chunk_count if chunk_count <= MAX_PRELOADED_CHUNKS else 0
    cdef OuterLoop planes = loops[0], rows = loops[1]
    cdef Py_ssize_t i, j, pixel_bytes = reduction.inner_size * reduction.input.itemsize
    cdef Py_ssize_t output_bytes = reduction.taps.output_count * pixel_bytes
    cdef bint is_word = pixel_bytes == sizeof(compute_t)
    cdef CopyRow row = CopyRow(
        NULL, NULL, rows.output_stride, output_bytes,
        v.optimization_barrier(min(reduction.input_size * pixel_bytes, <Py_ssize_t>VECTOR_BYTES)), 0,
        # Measured: short rows of words are up to 1.3 times as fast with the hardware prefetcher alone.
        not reduction.is_input_cached and (not is_word or output_bytes > STREAM_PREFETCH_BYTES))
    # Two equal rows share one shuffle, unless it is so cheap that sequential stores matter more.
    cdef bint can_pair_rows = output_bytes <= SHORT_ROW_BYTES or not is_word
    cdef const char* plane
    cdef ShuffleMasks preloaded[MAX_PRELOADED_CHUNKS]
    if preloaded_count:
        preloaded[0] = load_shuffle_masks(get_chunk(&table, 1, 0), 0)
        preloaded[1] = load_shuffle_masks(get_chunk(&table, 1, table.chunk_count - 1), chunk_count - table.chunk_count)
    while (row.load_bytes == VECTOR_BYTES and row.full_chunk_count < table.chunk_count
           and get_chunk(&table, 1, row.full_chunk_count).output_offset + VECTOR_BYTES <= output_bytes):
        row.full_chunk_count += 1
    for i in range(planes.count):
        plane = reduction.input.data + get_input_index(&planes, i) * planes.input_stride
        row.output, j = reduction.output.data + i * planes.output_stride, 0
        while j < rows.count:
            row.input = plane + get_input_index(&rows, j) * rows.input_stride
            if can_pair_rows and j + 1 < rows.count and get_input_index(&rows, j + 1) == get_input_index(&rows, j):
                shuffle_row(is_subword, preloaded_count, 2, &row, &table, preloaded)
                row.output, j = row.output + 2 * row.output_stride, j + 2
            else:
                shuffle_row(is_subword, preloaded_count, 1, &row, &table, preloaded)
                row.output, j = row.output + row.output_stride, j + 1


cdef inline void copy_pixels(const AxisReduction* reduction, const char* input, char* output) noexcept nogil:
    cdef Py_ssize_t i, offset, pixel_bytes = reduction.inner_size * reduction.input.itemsize
    cdef Py_ssize_t input_stride = reduction.input.axis_stride, output_stride = reduction.output.axis_stride
    cdef Py_ssize_t last_offset = pixel_bytes - VECTOR_BYTES
    cdef const int* indices = reduction.taps.indices
    cdef const char* pixel
    for i in range(reduction.taps.output_count):
        pixel = input + indices[i] * input_stride
        if last_offset < 0:
            v.store_bytes(output, v.load_bytes(pixel, pixel_bytes), pixel_bytes)
        else:
            for offset from 0 <= offset < last_offset by VECTOR_BYTES:
                v.prefetch(output + offset + STREAM_PREFETCH_BYTES)
                v.store(output + offset, v.load(pixel + offset))
            v.store(output + last_offset, v.load(pixel + last_offset))
        v.prefetch(output + last_offset + STREAM_PREFETCH_BYTES)
        output += output_stride


cdef void nearest_copy(
    const OuterLoop* loops, const AxisReduction* reduction, const PermuteTable* table,
) noexcept nogil:
    """`loops` are those over planes and rows. If `table` is empty, pixels are copied one by one."""
    cdef const OuterLoop* planes = &loops[0]
    cdef const OuterLoop* rows = &loops[1]
    cdef const char* plane
    cdef Py_ssize_t i, j, chunk_count = count_chunks(table, 1)
    if not chunk_count:
        for i in range(planes.count):
            plane = reduction.input.data + get_input_index(planes, i) * planes.input_stride
            for j in range(rows.count):
                copy_pixels(reduction, plane + get_input_index(rows, j) * rows.input_stride,
                            reduction.output.data + i * planes.output_stride + j * rows.output_stride)
    elif reduction.inner_size * reduction.input.itemsize % sizeof(compute_t):
        DISPATCH_COUNT(shuffle_planes, chunk_count, 1, MAX_PRELOADED_CHUNKS + 1, True, loops, reduction, table[0])
    else:
        DISPATCH_COUNT(shuffle_planes, chunk_count, 1, MAX_PRELOADED_CHUNKS + 1, False, loops, reduction, table[0])
