# A tree over the kept boxes. Its leaves are fixed beforehand: runs of LEAF_SIZE top left corners along a Z-order
# curve, so that neither an outlier nor the boxes' shape affects its balance. A node bounds only the kept boxes.

cdef enum:
    MAX_TREE_DEPTH = 16
    SAMPLE_COUNT = 15  # of boxes, for their median position and size

cdef struct BoxVector:
    vec left, top, right, bottom, area

cdef struct NodeVector:
    vec left, top, right, bottom, max_left, max_top

cdef struct BoxTree:
    char* leaves  # vectors of kept boxes: a BoxVector, and for a rotated box a RotatedVector after it
    Py_ssize_t* counts  # by leaf
    NodeVector* levels[MAX_TREE_DEPTH]  # the bounds of the leaves, then of each FANOUT nodes of the previous level
    int depth
    Py_ssize_t leaf_bytes, vector_bytes


cdef inline compute_t* get_lane(const void* vectors, Py_ssize_t vector_bytes, Py_ssize_t index) noexcept nogil:
    """Return the first field of element `index`. Its other fields follow at steps of LANES."""
    return <compute_t*>(<char*>vectors + index // LANES * vector_bytes) + index % LANES


cdef inline uint64_t spread_bits(uint64_t x) noexcept nogil:
    x = (x | x << 16) & 0x0000ffff0000ffffULL
    x = (x | x << 8) & 0x00ff00ff00ff00ffULL
    x = (x | x << 4) & 0x0f0f0f0f0f0f0f0fULL
    x = (x | x << 2) & 0x3333333333333333ULL
    return (x | x << 1) & 0x5555555555555555ULL


cdef double find_median(double* values) noexcept nogil:
    cdef int i, j
    for i in range(1, SAMPLE_COUNT):
        for j from i >= j > 0:
            values[j - 1], values[j] = min(values[j - 1], values[j]), max(values[j - 1], values[j])
    return values[SAMPLE_COUNT // 2]


cdef void assign_leaves(Candidates* candidates, SortEntry* order) noexcept nogil:
    """Set each entry's key to its leaf. The curve's cells are an eighth of the median box, along each axis."""
    cdef Py_ssize_t i, count = candidates.count
    cdef double samples[4][SAMPLE_COUNT]
    cdef double[2] origins, scales
    cdef uint64_t[2] cells, first_cells = [UINT32_MAX, UINT32_MAX]
    cdef compute_t box[BOUND_FIELD_COUNT + ROTATED_FIELD_COUNT]
    cdef int axis
    for i in range(SAMPLE_COUNT):
        read_candidate(candidates, (2 * i + 1) * count // (2 * SAMPLE_COUNT), box)
        for axis in range(2):
            samples[axis][i], samples[2 + axis][i] = box[axis], <double>box[2 + axis] - box[axis]
    for axis in range(2):
        origins[axis], scales[axis] = find_median(samples[axis]), 8 / (find_median(samples[2 + axis]) or 1)
    for i in range(count):
        prefetch_candidate(candidates, i + PREFETCH_DISTANCE)
        read_candidate(candidates, i, box)
        for axis in range(2):
            cell = (box[axis] - origins[axis]) * scales[axis] + 2.0**31
            cells[axis] = <uint64_t>min(cell, <double>UINT32_MAX) if cell > 0 else 0
            first_cells[axis] = min(first_cells[axis], cells[axis])
        order[i] = SortEntry(cells[1] << 32 | cells[0], i)
    for i in range(count):  # small keys sort in fewer passes
        cells[0], cells[1] = (order[i].key & UINT32_MAX) - first_cells[0], (order[i].key >> 32) - first_cells[1]
        order[i].key = spread_bits(cells[0]) | spread_bits(cells[1]) << 1
    stable_sort(order, order + count, count)
    for i in range(count):
        candidates.entries[order[i].index].key = i // LEAF_SIZE


cdef BoxTree create_tree(Candidates* candidates, char* scratch) noexcept nogil:
    """Return an empty tree. For few boxes it is one leaf."""
    cdef Py_ssize_t i, k, count, node_count = 1, capacity = round_up(candidates.count, 2 * LANES)
    cdef BoxTree tree
    cdef vec* fields
    tree.depth, tree.vector_bytes = 0, count_fields(candidates) * VECTOR_BYTES
    if min(candidates.count, candidates.max_output) >= MIN_INDEXED_BOXES:
        assign_leaves(candidates, <SortEntry*>scratch)
        node_count, capacity = ceil_div(candidates.count, LEAF_SIZE), LEAF_SIZE
    tree.leaf_bytes = capacity // LANES * tree.vector_bytes
    tree.leaves = allocate_from_arena(&scratch, node_count * tree.leaf_bytes)
    tree.counts = <Py_ssize_t*>allocate_from_arena(&scratch, node_count * sizeof(Py_ssize_t))
    memset(tree.counts, 0, node_count * sizeof(Py_ssize_t))
    while node_count > 1:
        count = round_up(node_count, FANOUT) // LANES
        tree.levels[tree.depth] = <NodeVector*>allocate_from_arena(&scratch, count * sizeof(NodeVector))
        for i in range(count):
            fields = <vec*>&tree.levels[tree.depth][i]
            for k in range(6):
                fields[k] = v.splat(INFINITY if k < 2 else -INFINITY)
        tree.depth, node_count = tree.depth + 1, ceil_div(node_count, FANOUT)
    return tree


cdef inline void insert_box(BoxTree* tree, Py_ssize_t leaf, const compute_t* box, int field_count) noexcept nogil:
    cdef char* vectors = tree.leaves + leaf * tree.leaf_bytes
    cdef Py_ssize_t count = tree.counts[leaf]
    cdef compute_t* fields = get_lane(vectors, tree.vector_bytes, count)
    cdef int level, k
    if not count % (2 * LANES):  # pad with empty boxes, which overlap nothing
        memset(fields, 0, 2 * tree.vector_bytes)
    for k in range(field_count):
        fields[k * LANES] = box[k]
    tree.counts[leaf] += 1
    for level in range(tree.depth):
        fields, leaf = get_lane(tree.levels[level], sizeof(NodeVector), leaf), leaf // FANOUT
        for k in range(2):
            fields[k * LANES] = min(fields[k * LANES], box[k])
            fields[(2 + k) * LANES] = max(fields[(2 + k) * LANES], box[2 + k])
            fields[(4 + k) * LANES] = max(fields[(4 + k) * LANES], box[k])
