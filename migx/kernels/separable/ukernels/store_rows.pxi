# Stores rows of results from scratch to the output, for the epilogues. Lp norms get their roots on the way.


cdef enum:
    INDEX_BATCH_SIZE = 64  # indices stored between prefetches

cdef double MIN_ACCURATE_ROOT = 2.0**-32  # a smaller nonzero float32 root comes from squares that underflowed


cdef void store_row(
    const char* input, char* output, DTypeCode dtype, Py_ssize_t itemsize, Py_ssize_t count,
) noexcept nogil:
    if dtype == get_compute_dtype():
        store_contiguous(input, output, get_compute_dtype(), sizeof(compute_t), count, True)
    elif dtype == DTypeCode.FLOAT16:
        store_contiguous(input, output, DTypeCode.FLOAT16, 2, count, True)
    else:
        store_contiguous(input, output, dtype, itemsize, count, True)


cdef void store_indices(
    const char* input, char* output, Py_ssize_t count, Py_ssize_t offset, Py_ssize_t stride, Py_ssize_t period,
) noexcept nogil:
    """Store `input[i] + offset + i % period * stride` as int64.

    `period` is `count`, or divides it and is at most INDEX_BATCH_SIZE.
    """
    cdef Py_ssize_t i, j, batch_size
    cdef int64_t offsets[INDEX_BATCH_SIZE]
    if period < count:
        batch_size = INDEX_BATCH_SIZE - INDEX_BATCH_SIZE % period
        for i from 0 <= i < batch_size by period:
            for j in range(period):
                offsets[i + j] = offset + j * stride
        for i from 0 <= i < count by batch_size:
            prefetch_bytes(output + i * 8 + STREAM_PREFETCH_BYTES, INDEX_BATCH_SIZE * 8)
            for j in range(min(batch_size, count - i)):
                (<int64_t*>output)[i + j] = (<const index_t*>input)[i + j] + offsets[j]
        return
    for i from 0 <= i < count by INDEX_BATCH_SIZE:
        prefetch_bytes(output + i * 8 + STREAM_PREFETCH_BYTES, INDEX_BATCH_SIZE * 8)
        for j in range(i, min(i + INDEX_BATCH_SIZE, count)):
            (<int64_t*>output)[j] = (<const index_t*>input)[j] + offset
            offset += stride


cdef bint has_nan(const char* values, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    if v.IS_INTEGER_BUILD:
        return False
    for i from 0 <= i < count by LANES:
        x = v.load_partial(values + i * sizeof(compute_t), min(LANES, count - i))
        if v.any(v.greater_or_nan(x, v.splat(<compute_t>INFINITY))):
            return True
    return False


cdef void add_row(
    const char* input, const char* addend, Py_ssize_t addend_stride, char* output, Py_ssize_t count,
) noexcept nogil:
    """Store `input + addend` in `output`. All three have the compute dtype."""
    cdef Py_ssize_t i, tail_count = count % LANES, body_bytes = (count - tail_count) * sizeof(compute_t)
    if addend_stride != sizeof(compute_t):
        for i in range(count):
            (<compute_t*>output)[i] = (<const compute_t*>input)[i] + (<const compute_t*>(addend + i * addend_stride))[0]
        return
    for i from 0 <= i < body_bytes by VECTOR_BYTES:
        v.prefetch(addend + i + STREAM_PREFETCH_BYTES)
        v.prefetch(output + i + STREAM_PREFETCH_BYTES)
        v.store(output + i, v.add(v.load(input + i), v.load(addend + i)))
    tail = v.add(v.load_partial(input + body_bytes, tail_count), v.load_partial(addend + body_bytes, tail_count))
    v.store_partial(output + body_bytes, tail, tail_count)


cdef vec compute_root(vec sums, int power) noexcept nogil:
    """For float64 only. Dividing the bits by `power` divides the exponent, and Halley's method refines that guess."""
    cdef vec zero = v.splat(0), low = v.splat(<compute_t>1e-290), high = v.splat(<compute_t>1e290)
    cdef vec root, raised, power_minus_1 = v.splat(power - 1), power_plus_1 = v.splat(power + 1)
    cdef vec x = v.select(v.greater(sums, zero), sums, v.splat(1))
    cdef compute_t lanes[LANES]
    cdef int i, _
    if power > 16 or v.any(v.greater(x, high)) or v.any(v.greater(low, x)):
        v.store(lanes, sums)
        for i in range(LANES):
            if power > 16 or not 1e-290 <= lanes[i] <= 1e290:
                lanes[i] = <compute_t>pow(lanes[i], 1.0 / power)
        if power > 16:
            return v.load(lanes)
        root = v.select(v.greater(x, high), v.load(lanes), compute_root(v.min(v.max(x, low), high), power))
        root = v.select(v.greater(low, x), v.load(lanes), root)
    else:
        bias = v.to_int(v.splat(<compute_t>(1023.0 * 2.0**52 * (1 - 1.0 / power))))
        divided_bits = v.to_int(v.mul(v.to_compute(v.to_bits(x)), v.splat(<compute_t>(1.0 / power))))
        root = v.from_bits(v.add_int(divided_bits, bias))
        for _ in range(3 if power <= 4 else 4):
            raised = raise_to_power(root, power)
            numerator = v.fma(power_minus_1, raised, v.mul(power_plus_1, x))
            root = v.mul(root, v.divide(numerator, v.fma(power_plus_1, raised, v.mul(power_minus_1, x))))
    return v.select(v.greater(sums, zero), root, sums)


cdef inline vec apply_rescaled(vec roots, vec rescaled_roots, Rescaling rescaling) noexcept nogil:
    """Replace the `roots` that were out of range by `rescaled_roots`, with `rescaling` undone."""
    if rescaling == Rescaling.SCALE_DOWN:
        rescaled_roots = v.mul(rescaled_roots, v.splat(<compute_t>get_rescale_factor(Rescaling.SCALE_UP)))
        return v.select(v.greater(roots, v.splat(<compute_t>1e38)), rescaled_roots, roots)
    rescaled_roots = v.mul(rescaled_roots, v.splat(<compute_t>get_rescale_factor(Rescaling.SCALE_DOWN)))
    return v.select(v.greater(v.splat(<compute_t>MIN_ACCURATE_ROOT), roots), rescaled_roots, roots)


cdef inline int store_square_roots(
    const char* input, char* output, DTypeCode dtype, Py_ssize_t itemsize, Py_ssize_t count,
) noexcept nogil:
    cdef vec roots, zero = v.splat(0), one = v.splat(1), minimum = one, maximum = one
    cdef Py_ssize_t i, lane_count
    for i from 0 <= i < count by LANES:
        lane_count = v.optimization_barrier(min(LANES, count - i))
        roots = v.sqrt(v.load_partial(input + i * sizeof(compute_t), lane_count))
        minimum, maximum = v.min(v.select(v.greater(roots, zero), roots, one), minimum), v.max(roots, maximum)
        store_elements(output + i * itemsize, roots, dtype, lane_count)
    if sizeof(compute_t) != 4 or dtype not in (DTypeCode.FLOAT32, DTypeCode.BFLOAT16):
        return 0
    return (
        <int>Rescaling.SCALE_DOWN * (v.any(v.greater(maximum, v.splat(<compute_t>1e38))) != 0)
        | <int>Rescaling.SCALE_UP * (v.any(v.greater(v.splat(<compute_t>(2 * MIN_ACCURATE_ROOT)), minimum)) != 0))


cdef int store_roots(
    const char* input, char* output, DTypeCode dtype, Py_ssize_t itemsize, Py_ssize_t count, int power,
    Rescaling rescaling,
) noexcept nogil:
    """Return the bit mask of the rescalings that the roots need. With `rescaling`, correct the roots in `output`."""
    cdef Py_ssize_t i, lane_count
    cdef vec x
    if power == 2 and not rescaling:
        if dtype == get_compute_dtype():
            return store_square_roots(input, output, get_compute_dtype(), sizeof(compute_t), count)
        return store_square_roots(input, output, dtype, itemsize, count)
    for i from 0 <= i < count by LANES:
        lane_count = min(LANES, count - i)
        x = v.load_partial(input + i * sizeof(compute_t), lane_count)
        if rescaling:
            x = apply_rescaled(load_converted(output + i * itemsize, dtype, lane_count), v.sqrt(x), rescaling)
        elif get_compute_dtype() == DTypeCode.FLOAT64 and power > 1:
            x = compute_root(x, power)
        store_elements(output + i * itemsize, x, dtype, lane_count)
    return 0
