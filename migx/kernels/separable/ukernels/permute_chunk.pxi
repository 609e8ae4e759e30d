# The entries of a permute table. A chunk is a run of outputs whose taps lie within two vectors of the input row.

from libc.string cimport memcmp


# In the table, this header is padded to one vector. An index vector and a weight vector for each tap follow it.
cdef struct Chunk:
    int input_offset, output_offset  # of its first input and its first output, in elements
    int repeat_count  # consecutive chunks with the same indices and weights share one entry
    short output_count, input_step  # outputs of each repeat, and input elements from one repeat to the next

# A chunk's taps, if they are few enough to stay in registers.
cdef struct PermuteTaps:
    ivec indices[MAX_STRIDE1_TAPS]
    vec weights[MAX_STRIDE1_TAPS]


cdef inline Chunk* get_chunk(const PermuteTable* table, Py_ssize_t tap_count, Py_ssize_t index) noexcept nogil:
    return <Chunk*>(table.data + index * (1 + 2 * tap_count) * VECTOR_BYTES)


cdef inline Py_ssize_t count_chunks(const PermuteTable* table, Py_ssize_t tap_count) noexcept nogil:
    """Count the chunks of a row, including repeats."""
    cdef Py_ssize_t i, total = 0
    for i in range(table.chunk_count):
        total += get_chunk(table, tap_count, i).repeat_count
    return total


cdef inline void load_permute_taps(PermuteTaps* taps, int tap_count, const char* tap_vectors) noexcept nogil:
    cdef int k
    for k in range(tap_count):
        taps.indices[k] = v.to_bits(v.load(tap_vectors + 2 * k * VECTOR_BYTES))
        taps.weights[k] = v.load(tap_vectors + (2 * k + 1) * VECTOR_BYTES)


cdef inline Accumulator reduce_permuted(
    ReduceOp op, int tap_count, bint uses_two_vectors, const PermuteTaps* taps, vec low, vec high,
) noexcept nogil:
    """Reduce one chunk of the input vectors `low` and `high`. For an argmax, the weights hold the input indices."""
    cdef Accumulator result
    cdef vec x, weight
    cdef int k
    for k in range(tap_count):
        x = v.permute2(low, high, taps.indices[k]) if uses_two_vectors else v.permute(low, taps.indices[k])
        weight = taps.weights[k]
        result = accumulate_tap(op, result, weight, x, weight) if k else init_accumulator(op, weight, x, weight)
    return result


cdef inline bint merge_repeated_chunk(Chunk* previous, const Chunk* chunk, Py_ssize_t tap_count) noexcept nogil:
    """If the interior chunk `chunk` is another repeat of `previous`, count it there and return True."""
    cdef int stride = chunk.input_offset - previous.input_offset - (previous.repeat_count - 1) * previous.input_step
    if (
        chunk.output_count != previous.output_count or not 0 <= stride < 1 << 15
        or previous.repeat_count > 1 and stride != previous.input_step
        or memcmp(<char*>previous + VECTOR_BYTES, <const char*>chunk + VECTOR_BYTES, 2 * tap_count * VECTOR_BYTES)
    ):
        return False
    previous.repeat_count, previous.input_step = previous.repeat_count + 1, stride
    return True


cdef inline bint is_interior_chunk(
    const Chunk* chunk, const AxisReduction* reduction, Py_ssize_t load_count,
) noexcept nogil:
    """Whether `chunk` can load `load_count` elements, and store a full vector, within its row."""
    return (chunk.input_offset + load_count <= reduction.input_size * reduction.inner_size
            and chunk.output_offset + LANES <= reduction.taps.output_count * reduction.inner_size)


cdef inline Py_ssize_t clamp_lane_count(bint is_full_vector, Py_ssize_t remaining_count) noexcept nogil:
    return LANES if is_full_vector else v.optimization_barrier(max(0, min(remaining_count, LANES)))
