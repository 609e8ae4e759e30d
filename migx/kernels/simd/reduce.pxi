# One step of each reduction. Callers pass a constant `op`, so the branches are folded at compile time.

include "dispatch.pxi"

cdef struct Accumulator:
    vec value
    vec index  # holds integer bits; only ARGMAX uses it


cdef inline bint is_sum(ReduceOp op) noexcept nogil:
    """False in the int64 build, which never sums, so that it compiles no loop for SUM."""
    return op == ReduceOp.SUM and not v.IS_INTEGER_BUILD


cdef inline bint is_indexed(ReduceOp op) noexcept nogil:
    return op == ReduceOp.ARGMAX or op == ReduceOp.ARGMAX_IGNORE_NAN


cdef inline Accumulator make_accumulator(vec value, vec index) noexcept nogil:
    cdef Accumulator result  # Cython's struct constructor would generate a Python conversion of `vec`
    result.value, result.index = value, index
    return result


cdef inline Accumulator init_accumulator(ReduceOp op, vec weight, vec x, vec index) noexcept nogil:
    if op == ReduceOp.SUM:  # start from +0, so that a sum of zeros has the sign of an empty sum
        x = v.fma(weight, x, v.splat(0))
    elif op == ReduceOp.WEIGHTED_MAX or op == ReduceOp.WEIGHTED_MAX_IGNORE_NAN:
        x = v.mul(weight, x)
    return make_accumulator(x, index)


cdef inline Accumulator accumulate_tap(ReduceOp op, Accumulator total, vec weight, vec x, vec index) noexcept nogil:
    cdef mask is_greater
    if op == ReduceOp.WEIGHTED_MAX or op == ReduceOp.WEIGHTED_MAX_IGNORE_NAN:
        x = v.mul(weight, x)
    if op == ReduceOp.SUM:
        total.value = v.fma(weight, x, total.value)
    elif op == ReduceOp.MAX or op == ReduceOp.WEIGHTED_MAX:
        total.value = v.max_propagate_nan(total.value, x)
    elif op == ReduceOp.MAX_IGNORE_NAN or op == ReduceOp.WEIGHTED_MAX_IGNORE_NAN:
        total.value = v.max(x, total.value)
    elif op == ReduceOp.ARGMAX_IGNORE_NAN:
        total.index = v.select(v.greater(x, total.value), index, total.index)
        total.value = v.max(x, total.value)
    else:
        is_greater = v.greater_or_nan(x, total.value)
        total.value, total.index = v.select(is_greater, x, total.value), v.select(is_greater, index, total.index)
    return total


cdef inline vec accumulate_value(ReduceOp op, vec total, vec weight, vec x) noexcept nogil:
    """`accumulate_tap` for an `op` without an index."""
    return accumulate_tap(op, make_accumulator(total, total), weight, x, x).value


cdef inline Accumulator merge_accumulators(ReduceOp op, Accumulator first, Accumulator second) noexcept nogil:
    if op == ReduceOp.SUM:
        return make_accumulator(v.add(first.value, second.value), first.index)
    return accumulate_tap(op, first, second.value, second.value, second.index)


cdef inline vec add_compensated(vec total, vec x, vec* compensation) noexcept nogil:
    """Kahan summation, for sums long enough that rounding errors would show. An infinite sum stays infinite."""
    cdef vec corrected = v.sub(x, compensation[0]), result = v.add(total, corrected)
    cdef vec error = v.sub(v.sub(result, total), corrected)
    compensation[0] = v.select(v.greater(v.splat(1), v.mul(error, v.splat(0))), error, v.splat(0))
    return result


cdef inline vec load_index(const char* data, Py_ssize_t plane_offset, Py_ssize_t base, Py_ssize_t count) noexcept nogil:
    """Return `base`, plus the `count` indices at `data + plane_offset` if `data` has an index plane."""
    index = v.splat_int(<index_t>base)
    if plane_offset:
        index = v.add_int(v.to_bits(v.load_partial(data + plane_offset, count)), index)
    return v.from_bits(index)


cdef inline void store_result(
    ReduceOp op, Accumulator result, char* output, DTypeCode dtype, Py_ssize_t index_plane_offset, Py_ssize_t count,
) noexcept nogil:
    store_elements(output, result.value, dtype, count)
    if is_indexed(op):
        v.store_partial(output + index_plane_offset, result.index, count)


cdef inline Accumulator add_partial_sum(ReduceOp op, Accumulator total, Accumulator batch, vec* error) noexcept nogil:
    """Merge `batch` into `total`. A sum is compensated, with its running `error`."""
    if op != ReduceOp.SUM:
        return merge_accumulators(op, total, batch)
    return make_accumulator(add_compensated(total.value, batch.value, error), total.index)
