"""Array descriptors and scratch allocation for kernels."""

from migx.arithmetic cimport round_up
from migx.constants cimport MAX_RANK, DTypeCode

cdef enum:
    CACHE_LINE = 64
    STREAM_PREFETCH_BYTES = 2048  # bytes that a kernel prefetches in contiguous memory

# Squares are summed in float32. On overflow or underflow they are summed again, from inputs scaled by a power of two.
cdef enum Rescaling:
    UNSCALED = 0
    SCALE_DOWN = 1
    SCALE_UP = 2

cdef struct Tensor:
    # The address of the element at global coordinates (0, 0, ...). Only a vertex's regions need to be mapped.
    char* data
    DTypeCode dtype
    Py_ssize_t itemsize
    Py_ssize_t strides[MAX_RANK]  # in bytes


cdef inline char* allocate_from_arena(char** arena, Py_ssize_t size_bytes) noexcept nogil:
    """Bump allocation. A planner allocates from address 0 to compute the scratch size of a kernel."""
    cdef char* start = arena[0]
    arena[0] = <char*>(<Py_ssize_t>start + round_up(size_bytes, CACHE_LINE))
    return start


cdef inline DTypeCode encode_power(DTypeCode dtype, int power, Rescaling rescaling) noexcept nogil:
    """Return a code that loads `dtype` as `abs(x) ** power`. Bits 0-5 hold the dtype, and 6-7 the rescaling."""
    return <DTypeCode>(<int>dtype | <int>rescaling << 6 | power << 8)


cdef inline DTypeCode get_element_dtype(DTypeCode dtype) noexcept nogil:
    return <DTypeCode>(<int>dtype & 63)


cdef inline Rescaling get_rescaling(DTypeCode dtype) noexcept nogil:
    return <Rescaling>(<int>dtype >> 6 & 3)


cdef inline int get_power(DTypeCode dtype) noexcept nogil:
    return <int>dtype >> 8


cdef inline DTypeCode encode_square(DTypeCode dtype) noexcept nogil:
    return encode_power(dtype, 2, Rescaling.UNSCALED)


cdef extern from * nogil:
    void __builtin_prefetch(const void*, int, int)


cdef inline void prefetch(const void* address) noexcept nogil:
    """Like `vector.prefetch`, for modules that are not compiled per instruction set."""
    __builtin_prefetch(address, 0, 2)
