# Copies and fills of pixels.

cdef extern from *:
    """
    #define DISPATCH_PIXEL_BYTES(function, count, ...) \
        if (count <= 4) { DISPATCH_COUNT(function, count, 1, 4, __VA_ARGS__); } \
        else if (count == 8) function(8, __VA_ARGS__); \
        else if (count == 12) function(12, __VA_ARGS__); \
        else if (count == 16) function(16, __VA_ARGS__); \
        else function(count, __VA_ARGS__)
    """
    void DISPATCH_PIXEL_BYTES(...) noexcept nogil  # like DISPATCH_COUNT, for the usual sizes of a pixel

# Where pixels of `channel_count` contiguous elements are written.
cdef struct Target:
    char* data
    Py_ssize_t stride, channel_count, itemsize
    DTypeCode dtype


cdef inline void copy_sized_pixels(
    Py_ssize_t byte_count, const char* input, const Py_ssize_t* offsets, Py_ssize_t count, Target target,
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        memcpy(target.data + i * target.stride, input + offsets[i], byte_count)


cdef void copy_pixels(const char* input, const Py_ssize_t* offsets, Py_ssize_t count, Target target) noexcept nogil:
    cdef Py_ssize_t byte_count = target.channel_count * target.itemsize
    DISPATCH_PIXEL_BYTES(copy_sized_pixels, byte_count, input, offsets, count, target)


cdef void fill_pixels(const char* pixel, Py_ssize_t count, Target target) noexcept nogil:
    cdef Py_ssize_t i, filled_bytes = target.channel_count * target.itemsize, byte_count = count * filled_bytes
    cdef bint is_dense = target.stride == filled_bytes
    if is_dense and is_zero(pixel, filled_bytes):
        memset(target.data, 0, byte_count)
        return
    for i in range(1 if is_dense else count):
        memcpy(target.data + i * target.stride, pixel, filled_bytes)
    while is_dense and filled_bytes < byte_count:
        memcpy(target.data + filled_bytes, target.data, min(filled_bytes, byte_count - filled_bytes))
        filled_bytes *= 2


cdef inline bint is_zero(const char* data, Py_ssize_t byte_count) noexcept nogil:
    while byte_count and not data[byte_count - 1]:
        byte_count -= 1
    return not byte_count
