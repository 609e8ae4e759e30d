# Provides the rows of a feature map with channels along the vector lanes, for either memory layout.
#
# A channels-last map is read in place. Otherwise each row is transposed on first use into a FIFO cache. Boxes are
# sorted by their top row, so each row is transposed about once.

cdef extern from * nogil:
    bint unlikely(bint)

cdef enum:
    PREFETCH_ROW_COUNT = 4  # the prefetch distance

cdef struct RowCache:
    DTypeCode dtype  # this and the next line describe the rows that `get_row_pointers` returns
    Py_ssize_t itemsize, pixel_stride, channel_count
    const Tensor* map
    const char* data  # in the map: the first selected channel, at column `left`
    int rank
    Py_ssize_t height, top, bottom, left, width
    const Box* single_box  # if the vertex has only one box, only its columns are transposed; else NULL
    bint exceeds_l2  # the map does not fit in the L2 cache, so rows are prefetched
    char* slots
    char** cached_rows
    int* slot_rows
    Py_ssize_t capacity, oldest_slot  # a capacity of 0: the map is read in place
    Py_ssize_t last_loaded_row, prefetch_row, prefetch_channel
    char* (*load_row)(RowCache*, Py_ssize_t, const int*, Py_ssize_t) noexcept nogil  # a pointer prevents inlining


cdef inline void init_row_cache(
    RowCache* cache, const RoiParams* params, const Tensor* tensors, const Vertex* vertex, const RoiScratch* scratch,
) noexcept nogil:
    cdef const Tensor* map = &tensors[params.map_tensor + vertex.level]
    cdef const Py_ssize_t* shape = &params.maps[vertex.level].shape[0]
    cdef const Region* region = &vertex.input
    cdef Py_ssize_t i
    cache.map, cache.rank, cache.height = map, params.rank, shape[1]
    if params.is_backward:  # the whole map
        cache.top, cache.bottom, cache.left, cache.width = 0, shape[0] * shape[1], 0, shape[2]
    else:
        cache.top, cache.bottom = get_first_row(params, region, shape[1]), get_end_row(params, region, shape[1])
        cache.left, cache.width = region.begin[params.rank + 1], get_column_count(params, region)
    cache.single_box, cache.exceeds_l2 = NULL, params.channel_count * map.strides[1] > 1 << 20
    cache.slots, cache.slot_rows, cache.capacity = scratch.row_cache, scratch.slot_rows, vertex.cached_row_count
    cache.cached_rows, cache.load_row = scratch.cached_rows - cache.top, load_map_row
    if not cache.capacity:
        cache.dtype, cache.itemsize, cache.pixel_stride = map.dtype, map.itemsize, map.strides[params.rank + 1]
        return
    cache.dtype, cache.itemsize, cache.pixel_stride = get_compute_dtype(), sizeof(compute_t), VECTOR_BYTES
    for i in range(cache.top, cache.bottom):
        cache.cached_rows[i] = NULL
    for i in range(cache.capacity):
        cache.slot_rows[i] = -1


cdef inline void select_channels(RowCache* cache, Py_ssize_t image, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
    """Empty `cache`, and point it at `count` channels of `image`, from channel `first`."""
    cdef const Py_ssize_t* strides = &cache.map.strides[0]
    cdef Py_ssize_t i
    cache.data = cache.map.data + image * strides[0] + first * strides[1] + cache.left * strides[cache.rank + 1]
    cache.channel_count, cache.oldest_slot = count, 0
    cache.last_loaded_row, cache.prefetch_channel = cache.top, 0
    cache.prefetch_row = cache.top if cache.exceeds_l2 and not cache.single_box else cache.bottom
    for i in range(cache.capacity):
        if cache.slot_rows[i] >= 0:
            cache.cached_rows[cache.slot_rows[i]], cache.slot_rows[i] = NULL, -1


cdef inline Py_ssize_t get_row_offset(const Tensor* tensor, int rank, Py_ssize_t height, Py_ssize_t row) noexcept nogil:
    if rank == 2:
        return row * tensor.strides[2]
    return row // height * tensor.strides[2] + row % height * tensor.strides[3]


cdef inline void transpose_map_row(const RowCache* cache, Py_ssize_t row, vec* output) noexcept nogil:
    cdef const Tensor* map = cache.map
    cdef const Box* box = cache.single_box
    cdef const char* input = cache.data + get_row_offset(map, cache.rank, cache.height, row)
    cdef Py_ssize_t itemsize = map.itemsize, channel_stride = map.strides[1], row_stride = map.strides[cache.rank]
    cdef const int* indices = box.column_indices if box else NULL
    cdef Py_ssize_t i, vector_index, channel, x = -1
    for i in range(box.column_count if indices else ceil_div(cache.width, LANES)):
        vector_index = (box.begin[2] - cache.left + indices[i]) // LANES if indices else i
        if vector_index * LANES == x:
            continue
        x = vector_index * LANES
        if cache.exceeds_l2 and (box or cache.prefetch_row <= row + 1):
            for channel in range(cache.channel_count):
                v.prefetch(input + x * itemsize + channel * channel_stride + row_stride)
        load_transposed(input + x * itemsize, channel_stride, map.dtype, cache.channel_count,
                        min(LANES, cache.width - x), output + x)


cdef inline char* load_map_row(RowCache* cache, Py_ssize_t row, const int* live_rows, Py_ssize_t count) noexcept nogil:
    """Transpose `row` into the oldest slot that holds none of the `count` `live_rows`."""
    cdef Py_ssize_t slot = cache.oldest_slot, j = 0
    while j < count:
        if cache.slot_rows[slot] == live_rows[j]:
            slot, j = (slot + 1) % cache.capacity, 0
        else:
            j += 1
    if cache.slot_rows[slot] >= 0:
        cache.cached_rows[cache.slot_rows[slot]] = NULL
    cache.slot_rows[slot], cache.cached_rows[row] = row, cache.slots + slot * cache.width * VECTOR_BYTES
    cache.oldest_slot, cache.last_loaded_row = (slot + 1) % cache.capacity, max(cache.last_loaded_row, row)
    transpose_map_row(cache, row, <vec*>cache.cached_rows[row])
    return cache.cached_rows[row]


cdef inline void get_row_pointers(
    bint uses_row_cache, RowCache* cache, const int* rows, Py_ssize_t count, Py_ssize_t column, const char** pointers,
) noexcept nogil:
    """Set `pointers` to `column` of each of the `count` `rows`. They are valid until the next call."""
    cdef Py_ssize_t k
    cdef const char* data
    for k in range(count):
        if uses_row_cache:
            data = cache.cached_rows[rows[k]]
            if unlikely(not data):
                data = cache.load_row(cache, rows[k], rows, count)
            pointers[k] = data + (column - cache.left) * VECTOR_BYTES
        else:
            data = cache.data + get_row_offset(cache.map, cache.rank, cache.height, rows[k])
            pointers[k] = data + (column - cache.left) * cache.pixel_stride


cdef inline void prefetch_map_row(RowCache* cache) noexcept nogil:
    """Prefetch one channel of an upcoming row, to overlap the memory latency with the reductions."""
    if cache.prefetch_row > cache.last_loaded_row + PREFETCH_ROW_COUNT or cache.prefetch_row >= cache.bottom:
        return
    if cache.prefetch_row <= cache.last_loaded_row:
        cache.prefetch_row, cache.prefetch_channel = cache.last_loaded_row + 1, 0
    cdef Py_ssize_t offset, row_offset = get_row_offset(cache.map, cache.rank, cache.height, cache.prefetch_row)
    cdef const char* data = cache.data + row_offset + cache.prefetch_channel * cache.map.strides[1]
    for offset from 0 <= offset < cache.width * cache.map.itemsize by CACHE_LINE:
        v.prefetch(data + offset)
    cache.prefetch_channel += 1
    if cache.prefetch_channel == cache.channel_count:
        cache.prefetch_row, cache.prefetch_channel = cache.prefetch_row + 1, 0
