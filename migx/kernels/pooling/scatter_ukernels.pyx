"""The inner loops of max pooling's gradient: they add dy at recomputed indices, or at those of the caller."""

from libc.stdint cimport int64_t

from migx.kernels.pooling.scatter_params cimport IndexedScatterParams, ScatterParams
from migx.kernels.runtime.tensor cimport CACHE_LINE

include "../simd/convert.pxi"

cdef enum:
    SCATTER_BATCH_SIZE = 64  # values that are converted to the compute dtype at a time


cdef inline void add_masked_vector(
    int tap_count, const ScatterParams* params, Py_ssize_t x, Py_ssize_t channel, Py_ssize_t count,
) noexcept nogil:
    """Add `count` channels of output column `x` to each pixel of its window, in the lanes whose index is that pixel."""
    cdef ivec indices = v.to_bits(v.load_partial(<const index_t*>params.indices + x * params.count + channel, count))
    cdef const char* input = params.values + x * params.value_stride + channel * params.itemsize
    cdef vec sums, values = load_elements(input, params.dtype, count)
    cdef const int* columns = params.columns.indices + x * params.columns.max_tap_count
    cdef Py_ssize_t row, k, index
    cdef char* output
    v.prefetch(input + STREAM_PREFETCH_BYTES)
    for row in range(params.row_count):
        for k in range(tap_count):
            index = params.row_indices[row] + columns[k] * params.column_stride
            output = params.sums + (index + channel) * sizeof(compute_t)
            sums = v.load_partial(output, count)
            sums = v.select(v.equal(indices, v.splat_int(<index_t>index)), v.add(sums, values), sums)
            v.store_partial(output, sums, count)


cdef inline void scatter_add_masked(const ScatterParams* params) noexcept nogil:
    cdef Py_ssize_t x, i
    cdef int tap_count
    for x in range(params.columns.output_count):
        tap_count = params.columns.counts[x]
        for i from 0 <= i < params.count by LANES:
            if i + LANES > params.count or tap_count not in (2, 3):
                add_masked_vector(tap_count, params, x, i, v.optimization_barrier(min(LANES, params.count - i)))
            elif tap_count == 2:
                add_masked_vector(2, params, x, i, LANES)
            else:
                add_masked_vector(3, params, x, i, LANES)


cdef void scatter_add(const ScatterParams* shared_params) noexcept nogil:
    cdef ScatterParams params = shared_params[0]  # a local copy, which the stores cannot alias
    cdef const index_t* indices = <const index_t*>params.indices
    cdef compute_t buffer[SCATTER_BATCH_SIZE]
    cdef const compute_t* values
    cdef Py_ssize_t first, count, i, offset = 0, last_offset = (params.period - 1) * params.sum_stride
    if params.end <= params.begin:
        return
    if params.columns:
        scatter_add_masked(&params)
        return
    for first from 0 <= first < params.count by SCATTER_BATCH_SIZE:
        count = min(<Py_ssize_t>SCATTER_BATCH_SIZE, params.count - first)
        values = convert_to_compute(
            params.values + first * params.itemsize, params.dtype, params.itemsize, count, buffer)
        for i in range(first, first + count):
            if <size_t>indices[i] - <size_t>params.begin < <size_t>(params.end - params.begin):
                (<compute_t*>params.sums)[indices[i] + offset] += values[i - first]
            offset = 0 if offset == last_offset else offset + params.sum_stride


cdef inline void zero_contiguous_sums(compute_t* sums, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i from 0 <= i <= count - LANES by LANES:
        v.prefetch(<char*>(sums + i) + STREAM_PREFETCH_BYTES)
        v.store(sums + i, v.splat(0))
    if count % LANES:
        v.store_partial(sums + count - count % LANES, v.splat(0), count % LANES)


cdef inline Py_ssize_t zero_sums(const IndexedScatterParams* params, Py_ssize_t first, Py_ssize_t end) noexcept nogil:
    """Zero the pixels from `first` to `end`, clamped to the plane. Return the clamped `end`."""
    cdef Py_ssize_t pixel
    end = max(first, min(end, params.plane_size))
    if params.sum_stride == params.channel_count:
        zero_contiguous_sums(<compute_t*>params.sums + first * params.sum_stride, (end - first) * params.sum_stride)
    else:
        for pixel in range(first, end):
            zero_contiguous_sums(<compute_t*>params.sums + pixel * params.sum_stride, params.channel_count)
    return end


cdef inline void scatter_indexed_batch(
    bint is_planar, const IndexedScatterParams* params, Py_ssize_t row, Py_ssize_t first, Py_ssize_t count,
    Py_ssize_t* zeroed_count,
) noexcept nogil:
    """Add `count` values of `row`. Sums are zeroed just ahead of the indices, so that they enter the cache once."""
    cdef Py_ssize_t i, j, sum_stride = params.sum_stride, value_offset = row * params.value_stride + first
    cdef const int64_t* indices = params.indices + value_offset
    cdef compute_t buffer[SCATTER_BATCH_SIZE]
    cdef const compute_t* values = convert_to_compute(
        params.values + value_offset * params.itemsize, params.dtype, params.itemsize, count, buffer)
    cdef compute_t* sums = <compute_t*>params.sums + (0 if is_planar else first)
    cdef size_t offsets[SCATTER_BATCH_SIZE]
    cdef size_t max_offset = 0, index_stride = 0 if is_planar else params.index_stride
    cdef size_t first_index = params.first_index + first * index_stride
    for i from 0 <= i < SCATTER_BATCH_SIZE * 8 by CACHE_LINE:
        v.prefetch(<const char*>indices + i + 2 * STREAM_PREFETCH_BYTES)
        v.prefetch(<const char*>values + i // 2 + STREAM_PREFETCH_BYTES)
    for i in range(count):
        offsets[i] = indices[i] - first_index
        max_offset, first_index = max(max_offset, offsets[i]), first_index + index_stride
    if max_offset >= <size_t>zeroed_count[0]:
        zeroed_count[0] = zero_sums(
            params, zeroed_count[0], (min(max_offset, <size_t>params.plane_size) | (LANES - 1) * is_planar) + 1)
    if max_offset >= <size_t>params.plane_size:
        for i in range(count):
            if offsets[i] < <size_t>params.plane_size:
                sums[offsets[i] * sum_stride + (0 if is_planar else i)] += values[i]
            elif indices[i] != -1:
                params.invalid_index[0] = indices[i]
        return
    if not is_planar:
        for i in range(count):
            offsets[i] = offsets[i] * sum_stride + i
    for i from 0 <= i <= count - 8 by 8:
        for j in range(8):
            sums[offsets[i + j]] += values[i + j]
    for i in range(count - count % 8, count):
        sums[offsets[i]] += values[i]


cdef inline void scatter_indexed_rows(bint is_planar, const IndexedScatterParams* params) noexcept nogil:
    """A row is the whole plane if `is_planar`, else the channels of one pixel."""
    cdef Py_ssize_t row, i, zeroed_count = 0, row_length = params.value_count if is_planar else params.channel_count
    cdef Py_ssize_t zero_rate = (  # vectors per batch if `is_planar`, else pixels per row
        params.plane_size * (SCATTER_BATCH_SIZE // LANES if is_planar else 1) // max(params.value_count, 1))
    for row in range(1 if is_planar else params.value_count):
        for i from 0 <= i < row_length by SCATTER_BATCH_SIZE:
            if is_planar or not i:  # at a constant rate, so that the CPU overlaps these stores with the additions
                zeroed_count = zero_sums(params, zeroed_count, zeroed_count + zero_rate * (LANES if is_planar else 1))
            if i + SCATTER_BATCH_SIZE <= row_length:
                scatter_indexed_batch(is_planar, params, row, i, SCATTER_BATCH_SIZE, &zeroed_count)
            else:
                scatter_indexed_batch(is_planar, params, row, i, row_length - i, &zeroed_count)
    zero_sums(params, zeroed_count, params.plane_size)


cdef void scatter_add_indexed(const IndexedScatterParams* params) noexcept nogil:
    if params.value_stride == params.sum_stride == 1:
        scatter_indexed_rows(True, params)
    else:
        scatter_indexed_rows(False, params)


functions = {"scatter_add": <size_t>scatter_add, "scatter_add_indexed": <size_t>scatter_add_indexed}
