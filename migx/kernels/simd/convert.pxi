# Loads and stores that convert between vectors of `compute_t` and elements of any dtype.

from migx.constants cimport DTypeCode
from migx.kernels.runtime.tensor cimport STREAM_PREFETCH_BYTES, Rescaling, get_element_dtype, get_power, get_rescaling
from migx.kernels.simd cimport vector as v
from migx.kernels.simd.vector cimport LANES, VECTOR_BYTES, compute_t, index_t, ivec, mask, vec


cdef inline DTypeCode get_compute_dtype() noexcept nogil:
    return DTypeCode.FLOAT32 if sizeof(compute_t) == 4 else DTypeCode.INT64 if v.IS_INTEGER_BUILD else DTypeCode.FLOAT64


cdef inline bint is_float32_avx_build() noexcept nogil:
    """Whether this build is used often enough to justify the specializations that are slowest to compile.

    Test it first in a condition. Otherwise the compiler removes the branch only after compiling it.
    """
    return sizeof(compute_t) == 4 and VECTOR_BYTES > 16


cdef inline Py_ssize_t get_itemsize(DTypeCode dtype, Py_ssize_t itemsize) noexcept nogil:
    """Return `itemsize`, as a constant if `dtype` is one for which kernels are specialized."""
    if dtype == get_compute_dtype():
        return sizeof(compute_t)
    return 1 if dtype == DTypeCode.UINT8 else 2 if dtype == DTypeCode.FLOAT16 or dtype == DTypeCode.UINT16 else itemsize


cdef inline vec raise_to_power(vec x, int power) noexcept nogil:
    cdef vec result = x if power & 1 else v.splat(1)
    while power > 1:
        x, power = v.mul(x, x), power >> 1
        if power & 1:
            result = v.mul(result, x)
    return result


cdef inline double get_rescale_factor(Rescaling rescaling) noexcept nogil:
    return 2.0**90 if rescaling == Rescaling.SCALE_UP else 2.0**-90


cdef inline vec load_elements(const char* input, DTypeCode dtype, Py_ssize_t count) noexcept nogil:
    """Load `count` <= LANES elements and apply the power encoded in `dtype`. Constant arguments cost no branch."""
    cdef int power = get_power(dtype)
    cdef Rescaling rescaling = get_rescaling(dtype)
    cdef vec x = load_converted(input, get_element_dtype(dtype), count)
    if not power or v.IS_INTEGER_BUILD:
        return x
    if sizeof(compute_t) == 8:
        return v.mul(x, x) if power == 2 else raise_to_power(v.abs(x), power)
    x = v.abs(v.mul(x, v.splat(<compute_t>get_rescale_factor(rescaling))) if rescaling else x)
    # A nonzero square never underflows to 0, so a sum of 0 is known to be exact.
    return v.max(v.min(x, v.splat(<compute_t>2.0**-118)), v.mul(x, x)) if power == 2 else x


cdef inline vec load_converted(const char* input, DTypeCode dtype, Py_ssize_t count) noexcept nogil:
    if dtype == get_compute_dtype():
        return v.load_partial(input, count)
    if get_compute_dtype() == DTypeCode.INT64:
        return v.flip_top_bit(v.load_partial(input, count))
    if sizeof(compute_t) == 4:
        return load_narrow(input, dtype, count)
    if dtype == DTypeCode.INT32:
        return v.load_int32(input, count)
    return v.load_float32(input, count) if dtype == DTypeCode.FLOAT32 else load_noinline(input, dtype, count)


cdef vec load_noinline(const char* input, DTypeCode dtype, Py_ssize_t count) noexcept nogil:
    """Few calls compute these dtypes in float64, and inlining their conversions would double the build time."""
    return v.load_uint32(input, count) if dtype == DTypeCode.UINT32 else load_narrow(input, dtype, count)


cdef inline vec load_narrow(const char* input, DTypeCode dtype, Py_ssize_t count) noexcept nogil:
    if dtype == DTypeCode.UINT8:
        return v.load_uint8(input, count)
    if dtype == DTypeCode.FLOAT16:
        return v.load_float16(input, count)
    if dtype == DTypeCode.BFLOAT16:
        return v.load_bfloat16(input, count)
    if dtype == DTypeCode.UINT16:
        return v.load_uint16(input, count)
    return v.load_int16(input, count) if dtype == DTypeCode.INT16 else v.load_int8(input, count)


cdef inline void store_elements(char* output, vec value, DTypeCode dtype, Py_ssize_t count) noexcept nogil:
    if dtype == get_compute_dtype():
        v.store_partial(output, value, count)
    elif get_compute_dtype() == DTypeCode.INT64:
        v.store_partial(output, v.flip_top_bit(value), count)
    elif sizeof(compute_t) == 4:
        store_narrow(output, value, dtype, count)
    elif dtype == DTypeCode.FLOAT32:
        v.store_float32(output, value, count)
    elif dtype == DTypeCode.INT32:
        v.store_int32(output, value, count)
    else:
        store_noinline(output, value, dtype, count)


cdef void store_noinline(char* output, vec value, DTypeCode dtype, Py_ssize_t count) noexcept nogil:
    if dtype == DTypeCode.UINT32:
        v.store_uint32(output, value, count)
    else:
        store_narrow(output, value, dtype, count)


cdef inline void store_narrow(char* output, vec value, DTypeCode dtype, Py_ssize_t count) noexcept nogil:
    if dtype == DTypeCode.UINT8:
        v.store_uint8(output, value, count)
    elif dtype == DTypeCode.FLOAT16:
        v.store_float16(output, value, count)
    elif dtype == DTypeCode.BFLOAT16:
        v.store_bfloat16(output, value, count)
    elif dtype == DTypeCode.UINT16:
        v.store_uint16(output, value, count)
    elif dtype == DTypeCode.INT16:
        v.store_int16(output, value, count)
    else:
        v.store_int8(output, value, count)


cdef inline void store_contiguous(
    const char* input, char* output, DTypeCode dtype, Py_ssize_t itemsize, Py_ssize_t count, bint prefetches,
) noexcept nogil:
    """Convert `count` contiguous elements from the compute dtype to `dtype`."""
    cdef Py_ssize_t i, tail_count = count % LANES, body_count = count - tail_count
    for i from 0 <= i < body_count by LANES:
        if prefetches:
            v.prefetch(output + i * itemsize + STREAM_PREFETCH_BYTES)
        store_elements(output + i * itemsize, v.load(input + i * sizeof(compute_t)), dtype, LANES)
    if tail_count:
        tail = v.load_partial(input + body_count * sizeof(compute_t), tail_count)
        store_elements(output + body_count * itemsize, tail, dtype, tail_count)


cdef inline const compute_t* convert_to_compute(
    const char* values, DTypeCode dtype, Py_ssize_t itemsize, Py_ssize_t count, compute_t* buffer,
) noexcept nogil:
    """Return `count` `values` in the compute dtype, converting them into `buffer` if `dtype` differs."""
    cdef Py_ssize_t i
    if dtype == get_compute_dtype():
        return <const compute_t*>values
    for i from 0 <= i < count by LANES:
        v.store(buffer + i, load_elements(values + i * itemsize, dtype, min(LANES, count - i)))
    return buffer


cdef inline void load_transposed(
    const char* rows, Py_ssize_t row_stride, DTypeCode dtype, Py_ssize_t row_count, Py_ssize_t count, vec* columns,
) noexcept nogil:
    """Load `count` elements of each of `row_count` `rows` as `count` vectors with one lane per row."""
    cdef vec[LANES] tile, partial_tile  # separate, so that `tile` stays in registers
    cdef int i
    if row_count == LANES and count == LANES and dtype == get_compute_dtype():
        for i in range(LANES):
            tile[i] = v.load(rows + i * row_stride)
        v.transpose(tile)
        for i in range(LANES):
            columns[i] = tile[i]
        return
    if dtype == get_compute_dtype():
        for i in range(LANES):
            partial_tile[i] = v.load_partial(rows + min(i, row_count - 1) * row_stride, count)
    else:
        for i in range(row_count):
            partial_tile[i] = load_elements(rows + i * row_stride, dtype, count)
        for i in range(row_count, LANES):
            partial_tile[i] = v.splat(0)
    v.transpose(partial_tile)
    for i in range(LANES):
        if i < count:
            columns[i] = partial_tile[i]


cdef inline void store_transposed(
    const vec* columns, Py_ssize_t count, char* rows, Py_ssize_t row_stride, DTypeCode dtype, Py_ssize_t row_count,
) noexcept nogil:
    """The inverse of `load_transposed`. LANES vectors must be readable at `columns`."""
    cdef vec[LANES] tile, spilled
    cdef int i
    for i in range(LANES):
        tile[i] = columns[i]
    v.transpose(tile)
    if row_count == LANES and dtype == get_compute_dtype():
        for i in range(LANES):
            v.store_partial(rows + i * row_stride, tile[i], count)
        return
    for i in range(LANES):
        spilled[i] = tile[i]
    for i in range(row_count):
        store_elements(rows + i * row_stride, spilled[i], dtype, count)


cdef inline void stream_bytes(char* output, const char* input, Py_ssize_t size) noexcept nogil:
    """Copy `size` bytes, a multiple of `sizeof(compute_t)`, with non-temporal stores, which do not read `output`."""
    cdef Py_ssize_t offset = min(size, -<Py_ssize_t>output & (VECTOR_BYTES - 1)), count = offset // sizeof(compute_t)
    if offset:
        v.store_partial(output, v.load_partial(input, count), count)
    while offset + VECTOR_BYTES <= size:
        v.stream(output + offset, v.load(input + offset))
        offset += VECTOR_BYTES
    if offset < size:
        count = (size - offset) // sizeof(compute_t)
        v.store_partial(output + offset, v.load_partial(input + offset, count), count)
