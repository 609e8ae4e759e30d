"""Nested loops over strided tensors, merged wherever the strides allow."""

from migx.constants cimport MAX_RANK, DTypeCode

cdef enum:
    OPERAND_COUNT = 4
    MAX_BROADCAST_PERIOD = 32  # `store_indices` takes periods of up to 64

# Part of a tensor, with its axes in memory order.
cdef struct BlockView:
    char* data
    DTypeCode dtype
    Py_ssize_t itemsize
    Py_ssize_t index_plane_offset  # from a value to its index, in bytes; 0 if it has none
    Py_ssize_t strides[MAX_RANK]

cdef struct Loop:
    Py_ssize_t count
    Py_ssize_t strides[OPERAND_COUNT]

cdef struct LoopNest:
    int depth
    Loop loops[MAX_RANK]
    Py_ssize_t counters[MAX_RANK]
    Py_ssize_t offsets[OPERAND_COUNT]  # the current offset of each operand


cdef inline void init_loop_nest(LoopNest* nest) noexcept nogil:
    nest.depth = 0
    nest.offsets[:] = [0, 0, 0, 0]


cdef inline Loop make_loop(Py_ssize_t count, Py_ssize_t a, Py_ssize_t b, Py_ssize_t c, Py_ssize_t d) noexcept nogil:
    """`a` to `d` are the strides of the operands."""
    return Loop(count, [a, b, c, d])


cdef inline void add_loop(LoopNest* nest, Loop loop) noexcept nogil:
    """Add `loop` as the innermost, merging it with the previous one if the strides allow."""
    cdef bint can_merge = nest.depth > 0
    cdef int operand
    if loop.count == 1:
        return
    for operand in range(OPERAND_COUNT):
        can_merge = can_merge and nest.loops[nest.depth - 1].strides[operand] == loop.count * loop.strides[operand]
    if can_merge:
        nest.depth -= 1
        loop.count *= nest.loops[nest.depth].count
    nest.loops[nest.depth], nest.counters[nest.depth] = loop, 0
    nest.depth += 1


cdef inline Loop pop_inner_loop(LoopNest* nest) noexcept nogil:
    if not nest.depth:
        return make_loop(1, 0, 0, 0, 0)
    nest.depth -= 1
    return nest.loops[nest.depth]


cdef inline Loop pop_contiguous_loop(LoopNest* nest, Py_ssize_t itemsize0, Py_ssize_t itemsize1) noexcept nogil:
    """Pop the innermost loop if operands 0 and 1 are contiguous along it; else return a loop of one iteration."""
    cdef Loop* innermost = &nest.loops[max(nest.depth - 1, 0)]
    if nest.depth and innermost.strides[0] == itemsize0 and innermost.strides[1] == itemsize1:
        return pop_inner_loop(nest)
    return make_loop(1, 0, 0, 0, 0)


cdef inline Py_ssize_t pop_broadcast_loop(LoopNest* nest, const Loop* row) noexcept nogil:
    """Pop the innermost loop if it continues a short `row` and broadcasts the last operand. Return its count, or 1.

    This merges pixels of few channels into one long row.
    """
    cdef const Loop* innermost = &nest.loops[max(nest.depth - 1, 0)]
    cdef int operand
    if not nest.depth or not 1 < row.count <= MAX_BROADCAST_PERIOD or innermost.strides[OPERAND_COUNT - 1]:
        return 1
    for operand in range(OPERAND_COUNT - 1):
        if innermost.strides[operand] != row.count * row.strides[operand]:
            return 1
    return pop_inner_loop(nest).count


cdef inline bint advance_loop_nest(LoopNest* nest) noexcept nogil:
    """Advance `nest.offsets` to the next iteration. Return False after the last."""
    cdef int level, operand
    for level in range(nest.depth - 1, -1, -1):
        nest.counters[level] += 1
        for operand in range(OPERAND_COUNT):
            nest.offsets[operand] += nest.loops[level].strides[operand]
        if nest.counters[level] < nest.loops[level].count:
            return True
        nest.counters[level] = 0
        for operand in range(OPERAND_COUNT):
            nest.offsets[operand] -= nest.loops[level].count * nest.loops[level].strides[operand]
    return False
