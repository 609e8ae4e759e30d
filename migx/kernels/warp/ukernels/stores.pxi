# Converts samples from the compute dtype to that of the output.

cdef inline bint store_run(
    DTypeCode dtype, const compute_t* samples, Py_ssize_t count, compute_t factor, char* output, Py_ssize_t itemsize,
) noexcept nogil:
    cdef vec x, non_finite = v.splat(0)
    cdef Py_ssize_t i = 0
    itemsize = get_itemsize(dtype, itemsize)
    while i + LANES <= count:
        x = v.load(samples + i)
        store_elements(output + i * itemsize, v.mul(x, v.splat(factor)), dtype, LANES)
        i, non_finite = i + LANES, v.from_bits(v.or_int(v.to_bits(non_finite), v.to_bits(v.sub(x, x))))
    if i < count:
        x = v.load_partial(samples + i, count - i)
        store_elements(output + i * itemsize, v.mul(x, v.splat(factor)), dtype, count - i)
        non_finite = v.add(non_finite, v.sub(x, x))
    return not v.any(v.greater_or_nan(non_finite, v.splat(0)))


cdef bint store_samples(const Warp* warp, const compute_t* samples, Py_ssize_t count, Target target) noexcept nogil:
    """Convert the samples of `count` points. Return whether all are finite."""
    cdef Py_ssize_t i, run_count = 1 if target.stride == target.channel_count * target.itemsize else count
    cdef Py_ssize_t size = count * target.channel_count // run_count
    cdef bint is_finite = True, is_integer = target.dtype >= DTypeCode.UINT8
    # One unit in the last place moves a tie away from zero.
    cdef compute_t epsilon = 2.0**-23 if sizeof(compute_t) == 4 else 2.0**-52
    cdef compute_t factor = 1 + epsilon * (warp.rounds_like_scipy and is_integer)
    for i in range(run_count):
        run, output = samples + i * size, target.data + i * target.stride
        if target.dtype == get_compute_dtype():
            is_finite &= store_run(get_compute_dtype(), run, size, 1, output, target.itemsize)
        elif is_float32_avx_build() and target.dtype == DTypeCode.UINT8:
            is_finite &= store_run(DTypeCode.UINT8, run, size, factor, output, 1)
        else:
            is_finite &= store_run(target.dtype, run, size, factor, output, target.itemsize)
    return is_finite
