# Moves runs of pixels between a tensor of either layout and scratch, where a pixel has `vector_count` vectors.

# Some channels of one image or box.
cdef struct Channels:
    char* data
    DTypeCode dtype
    Py_ssize_t itemsize, count, channel_stride, row_stride, pixel_stride

cdef struct Packed:
    vec* pixels  # or NULL, if each sample is read from `source`
    Channels source
    Span rows, columns
    Py_ssize_t vector_count, width


cdef Channels select_channels(
    const Tensor* tensor, Py_ssize_t item, Span channels, Py_ssize_t step, Py_ssize_t offset,
) noexcept nogil:
    """Channel c of the result is channel `c * step + offset` of `tensor`. Indices keep their bits in float32."""
    cdef bint has_raw_indices = tensor.dtype == DTypeCode.INT32 and sizeof(compute_t) == 4
    return Channels(
        tensor.data + item * tensor.strides[0] + (channels.begin * step + offset) * tensor.strides[1],
        DTypeCode.FLOAT32 if has_raw_indices else tensor.dtype, tensor.itemsize, channels.end - channels.begin,
        step * tensor.strides[1], tensor.strides[2], tensor.strides[3])


cdef inline vec* get_pixel(const Packed* packed, Py_ssize_t row, Py_ssize_t column, int vector_count) noexcept nogil:
    cdef Py_ssize_t index = (row - packed.rows.begin) * packed.width + column - packed.columns.begin
    return packed.pixels + index * vector_count


cdef inline Py_ssize_t count_packed_bytes(const Packed* packed) noexcept nogil:
    return (packed.rows.end - packed.rows.begin) * packed.width * packed.vector_count * VECTOR_BYTES


cdef inline void transfer_tile(bint stores, char* data, Py_ssize_t stride, vec* pixels, Py_ssize_t step) noexcept nogil:
    cdef vec tile[LANES]
    cdef int k
    for k in range(LANES):
        tile[k] = pixels[k * step] if stores else v.load(data + k * stride)
    v.transpose(tile)
    for k in range(LANES):
        v.store(data + k * stride if stores else <char*>(pixels + k * step), tile[k])


cdef inline void transfer_lanes(
    bint stores, char* data, Py_ssize_t stride, Py_ssize_t count, vec* pixel
) noexcept nogil:
    cdef Py_ssize_t k
    if not stores:
        pixel[0] = v.splat(0)
    for k in range(count):
        if stores:
            (<compute_t*>(data + k * stride))[0] = (<compute_t*>pixel)[k]
        else:
            (<compute_t*>pixel)[k] = (<compute_t*>(data + k * stride))[0]


cdef inline void transfer_typed(
    bint stores, DTypeCode dtype, Channels view, Py_ssize_t count, vec* pixels, Py_ssize_t vector_count,
) noexcept nogil:
    cdef vec tile[LANES]
    cdef Py_ssize_t i, j, k, size, lane_count
    for j in range(vector_count):
        data, lane_count = view.data + j * LANES * view.channel_stride, min(view.count - j * LANES, LANES)
        if lane_count <= 0:
            for i in range(0 if stores else count):
                pixels[i * vector_count + j] = v.splat(0)
            continue
        if view.channel_stride == view.itemsize:
            for i in range(count):
                if stores:
                    store_elements(data + i * view.pixel_stride, pixels[i * vector_count + j], dtype, lane_count)
                else:
                    pixels[i * vector_count + j] = load_converted(data + i * view.pixel_stride, dtype, lane_count)
            continue
        if dtype == get_compute_dtype() and view.pixel_stride == view.itemsize and lane_count == LANES <= count:
            for i from 0 <= i < count by LANES:  # the last tile overlaps the one before it
                k = min(i, count - LANES)
                transfer_tile(
                    stores, data + k * sizeof(compute_t), view.channel_stride, pixels + k * vector_count + j,
                    vector_count)
            continue
        step = LANES if view.pixel_stride == view.itemsize else 1
        for i from 0 <= i < count by step:
            address, size = data + i * view.pixel_stride, min(count - i, step)
            if size == 1 and dtype == get_compute_dtype():
                transfer_lanes(stores, address, view.channel_stride, lane_count, pixels + i * vector_count + j)
            elif stores:
                for k in range(LANES):
                    tile[k] = pixels[(i + k) * vector_count + j]
                store_transposed(tile, size, address, view.channel_stride, dtype, lane_count)
            else:
                load_transposed(address, view.channel_stride, dtype, lane_count, size, tile)
                for k in range(size):
                    pixels[(i + k) * vector_count + j] = tile[k]


cdef void transfer_pixels(
    bint stores, Channels view, Py_ssize_t offset, Py_ssize_t count, vec* pixels, Py_ssize_t vector_count,
) noexcept nogil:
    """Load or store `count` pixels from byte `offset`. LANES more pixels must be readable at `pixels`."""
    view.data += offset
    if view.dtype == get_compute_dtype():
        DISPATCH_BOOL(transfer_typed, stores, get_compute_dtype(), view, count, pixels, vector_count)
    else:
        transfer_typed(stores, view.dtype, view, count, pixels, vector_count)


cdef void transfer_rectangle(bint stores, Channels view, const Packed* packed) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(packed.rows.begin, packed.rows.end):
        transfer_pixels(
            stores, view, row * view.row_stride + packed.columns.begin * view.pixel_stride, packed.width,
            get_pixel(packed, row, packed.columns.begin, packed.vector_count), packed.vector_count)
