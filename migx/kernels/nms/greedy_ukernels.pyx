"""Greedy non-maximum suppression, which tests a candidate against a vector of kept boxes at a time, and rotated IoU."""

from libc.math cimport INFINITY, fabs, sqrt
from libc.stdint cimport UINT32_MAX, uint64_t
from libc.string cimport memset

from migx.arithmetic cimport ceil_div, round_up
from migx.kernels.nms.plan cimport (
    BOUND_FIELD_COUNT, FANOUT, LEAF_SIZE, MIN_INDEXED_BOXES, ROTATED_FIELD_COUNT, BoxFormat, Candidates,
    read_box_value, read_rotated_box,
)
from migx.kernels.runtime.executor cimport Vertex
from migx.kernels.runtime.sort cimport SortEntry, stable_sort
from migx.kernels.runtime.tensor cimport CACHE_LINE, Tensor, allocate_from_arena
from migx.kernels.simd cimport vector as v
from migx.kernels.simd.vector cimport LANES, VECTOR_BYTES, compute_t, vec

include "ukernels/rotated_iou.pxi"
include "ukernels/box_tree.pxi"
include "ukernels/iou_matrix.pxi"

cdef enum:
    PREFETCH_DISTANCE = 8  # candidates

# A candidate in every lane.
cdef struct Query:
    BoxVector bounds
    RotatedVector rotated
    vec min_intersection, min_left, min_top  # of a suppressor
    vec threshold, ratio
    Py_ssize_t leaf
    bint is_rotated


cdef inline bint is_rotated(const Candidates* candidates) noexcept nogil:
    return sizeof(compute_t) == 8 and candidates.box_format == BoxFormat.ROTATED


cdef inline int count_fields(const Candidates* candidates) noexcept nogil:
    return BOUND_FIELD_COUNT + ROTATED_FIELD_COUNT * is_rotated(candidates)


cdef inline const compute_t* get_row(const Candidates* candidates, Py_ssize_t i) noexcept nogil:
    return <const compute_t*>candidates.boxes + (4 + is_rotated(candidates)) * candidates.entries[i].index


cdef inline void prefetch_candidate(const Candidates* candidates, Py_ssize_t i) noexcept nogil:
    v.prefetch(get_row(candidates, min(i, candidates.count - 1)))


cdef inline void read_candidate(const Candidates* candidates, Py_ssize_t i, compute_t* box) noexcept nogil:
    """Set `box` to the fields of candidate `i`. Those of a BoxVector enclose a rotated box, but have its own area."""
    cdef const compute_t* input = get_row(candidates, i)
    cdef compute_t* fields = box + BOUND_FIELD_COUNT
    cdef int k
    if is_rotated(candidates):
        read_rotated_box(<const double*>input, <double*>fields)
        for k in range(2):
            extent = fields[2 + k] * fabs(fields[4]) + fields[3 - k] * fabs(fields[5])
            box[k], box[k + 2] = fields[k] - extent, fields[k] + extent
        box[4] = 4 * fields[2] * fields[3]
        return
    for k in range(2):
        box[k], box[k + 2] = input[k], input[k + 2]
        if candidates.box_format == BoxFormat.CENTER:
            box[k], box[k + 2] = input[k] - input[k + 2] / <compute_t>2, input[k] + input[k + 2] / <compute_t>2
        box[k], box[k + 2] = min(box[k], box[k + 2]), max(box[k], box[k + 2])
    box[4] = (box[2] - box[0]) * (box[3] - box[1])


cdef inline vec compute_intersection(const BoxVector* a, const BoxVector* b) noexcept nogil:
    """Return the area of the intersection, which is not positive where the boxes are disjoint."""
    cdef vec width = v.sub(v.min(a.right, b.right), v.max(a.left, b.left))
    return v.mul(v.max(width, v.splat(0)), v.sub(v.min(a.bottom, b.bottom), v.max(a.top, b.top)))


cdef inline bint is_suppressed_by_leaf(const Query* query, const BoxTree* tree, Py_ssize_t leaf) noexcept nogil:
    # IoU > t iff intersection > t / (1 + t) * area_sum. Testing that first, with a margin, avoids most divisions.
    cdef const char* vectors = tree.leaves + leaf * tree.leaf_bytes
    cdef Py_ssize_t i, j, stride = tree.vector_bytes if sizeof(compute_t) == 8 else sizeof(BoxVector)
    cdef BoxVector box = query.bounds
    cdef vec[2] intersections, area_sums, excesses
    cdef const BoxVector* kept
    for i from 0 <= i < ceil_div(tree.counts[leaf], LANES) by 2:
        for j in range(2):
            kept = <const BoxVector*>(vectors + (i + j) * stride)
            intersections[j], area_sums[j] = compute_intersection(&box, kept), v.add(box.area, kept.area)
            excesses[j] = v.max(v.sub(intersections[j], v.mul(query.ratio, area_sums[j])), v.splat(0))
        if not v.any(v.greater(v.max(excesses[0], excesses[1]), v.splat(0))):
            continue
        for j in range(2):
            if sizeof(compute_t) == 4 or not query.is_rotated:
                iou = v.divide(intersections[j], v.sub(area_sums[j], intersections[j]))
            elif v.any(v.greater(excesses[j], v.splat(0))):
                iou = compute_rotated_iou(
                    &query.rotated, <const RotatedVector*>(vectors + (i + j) * stride + sizeof(BoxVector)))
            else:
                continue
            if v.any(v.greater(iou, query.threshold)):
                return True
    return False


cdef bint is_suppressed_below(const Query* query, const BoxTree* tree, int level, Py_ssize_t parent) noexcept nogil:
    """Search the children of `parent`, except the query's own leaf."""
    cdef const NodeVector* nodes = tree.levels[level] + parent * (FANOUT // LANES)
    cdef unsigned children = 0
    cdef Py_ssize_t child
    cdef int i
    for i in range(FANOUT // LANES):
        may_suppress = v.greater(
            compute_intersection(&query.bounds, <const BoxVector*>&nodes[i]), query.min_intersection)
        may_suppress = v.and_masks(may_suppress, v.greater(nodes[i].max_left, query.min_left))
        children |= v.mask_to_bits(v.and_masks(may_suppress, v.greater(nodes[i].max_top, query.min_top))) << i * LANES
    while children:
        child, children = parent * FANOUT + v.count_trailing_zeros(children), children & (children - 1)
        if is_suppressed_below(query, tree, level - 1, child) if level else (
            child != query.leaf and is_suppressed_by_leaf(query, tree, child)
        ):
            return True
    return False


cdef Py_ssize_t suppress_greedy(Candidates* candidates, char* scratch) noexcept nogil:
    cdef BoxTree tree = create_tree(candidates, scratch)
    cdef Py_ssize_t i, kept_count = 0
    cdef compute_t threshold = <compute_t>candidates.iou_threshold
    cdef compute_t reach = INFINITY if is_rotated(candidates) or not threshold else <compute_t>1.001 / threshold - 1
    cdef compute_t box[BOUND_FIELD_COUNT + ROTATED_FIELD_COUNT]
    cdef int k, field_count = count_fields(candidates)
    cdef Query query
    query.threshold, query.ratio = v.splat(threshold), v.splat(<compute_t>(0.999 * threshold / (1 + threshold)))
    query.is_rotated, query.leaf = is_rotated(candidates), 0
    for i in range(candidates.count):
        if kept_count == candidates.max_output:
            break
        read_candidate(candidates, i, box)
        if tree.depth:
            prefetch_candidate(candidates, i + PREFETCH_DISTANCE)
            ahead = tree.leaves + tree.leaf_bytes * (
                candidates.entries[min(i + PREFETCH_DISTANCE, candidates.count - 1)].key)
            for k from 0 <= k < 2 * BOUND_FIELD_COUNT * VECTOR_BYTES by CACHE_LINE:
                v.prefetch(ahead + k)
            query.leaf = candidates.entries[i].key
        if box[4] > 0 and threshold < 1:  # otherwise it neither is suppressed nor suppresses
            for k in range(field_count):
                (<vec*>&query)[k] = v.splat(box[k])
            query.min_intersection = v.splat(<compute_t>0.999 * threshold * box[4])
            # Upright boxes' IoU is at most that of their ranges along an axis, which bounds a suppressor's corner.
            query.min_left = v.splat(box[0] - (box[2] - box[0]) * reach - fabs(box[0]) * <compute_t>1e-6)
            query.min_top = v.splat(box[1] - (box[3] - box[1]) * reach - fabs(box[1]) * <compute_t>1e-6)
            if is_suppressed_by_leaf(&query, &tree, query.leaf) or (
                tree.depth and is_suppressed_below(&query, &tree, tree.depth - 1, 0)
            ):
                continue
            insert_box(&tree, query.leaf, box, field_count)
        candidates.entries[kept_count] = candidates.entries[i]
        kept_count += 1
    return kept_count


cdef void run_vertex(const void* context, const Tensor* tensors, const Vertex* vertex, char* scratch) noexcept nogil:
    cdef Candidates* lists = <Candidates*>context
    cdef Py_ssize_t i
    for i in range(vertex.output.begin[0], vertex.output.end[0]):
        stable_sort(lists[i].entries, <SortEntry*>scratch, lists[i].count)
        lists[i].count = suppress_greedy(&lists[i], scratch)


functions = {"greedy": <size_t>run_vertex, "iou_matrix": <size_t>run_iou_matrix}
