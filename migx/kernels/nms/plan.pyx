"""Non-maximum suppression of several independent lists of boxes. A vertex processes a range of the lists."""

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset
cimport numpy as cnp

from migx.kernels.runtime.buffer_pool cimport Buffer, acquire_buffer
from migx.kernels.runtime.executor cimport KernelPlan, Vertex, VertexKernel
from migx.kernels.runtime.partition cimport Partitioner, compute_task_cycles, create_partitioner, select_tile
from migx.kernels.runtime.sort cimport SortEntry, stable_sort
from migx.kernels.runtime.throttle cimport limit_threads

import numpy as np

from migx.kernels.runtime.isa import load_function

cnp.import_array()


cdef inline double read_float(const char* values, Py_ssize_t i, bint is_float64) noexcept nogil:
    return (<const double*>values)[i] if is_float64 else (<const float*>values)[i]


cdef inline uint64_t make_sort_key(double score, bint is_float64) noexcept nogil:
    """Return a key that decreases as `score` increases. A float32 key has 4 bytes, so the radix sort is shorter."""
    cdef uint64_t bits
    cdef uint32_t float32_bits
    score += 0.0  # -0 ties with 0
    cdef float float32_score = <float>score
    memcpy(&bits, &score, sizeof(bits))
    if not is_float64:
        memcpy(&float32_bits, &float32_score, sizeof(float32_bits))
        bits = <uint64_t>float32_bits << 32
    bits = bits if bits >> 63 else ~bits << 1 >> 1
    return bits if is_float64 else bits >> 32


cdef inline double estimate_nms_cycles(const Candidates* candidates) noexcept:
    cdef double tested_count = min(candidates.count, candidates.max_output, <Py_ssize_t>(4 * MIN_INDEXED_BOXES))
    return candidates.count * (60 + tested_count / 12) * (4 if candidates.box_format == BoxFormat.ROTATED else 1)


cdef class NmsPlan(KernelPlan):
    """A vertex's boxes are ranges of lists. An instance holds the memory of its lists, and is run once."""

    cdef Buffer memory
    cdef Candidates* lists
    cdef Py_ssize_t list_count
    cdef cnp.ndarray boxes
    cdef object device

    def describe_kernel(self):
        cdef Py_ssize_t i
        for i in range(self.list_count):
            if min(self.lists[i].count, self.lists[i].max_output) >= MIN_INDEXED_BOXES:
                return "greedy_tree"
        return "greedy"

    cdef int add_vertices(self, cnp.ndarray boxes, device) except -1:
        cdef Py_ssize_t i, max_count = 0
        cdef double cycles, total_cycles = 0
        cdef Vertex vertex
        cdef Vertex* last
        for i in range(self.list_count):
            total_cycles += estimate_nms_cycles(&self.lists[i])
            max_count = max(max_count, self.lists[i].count)
        cdef Partitioner partitioner = create_partitioner(total_cycles, device.tiles)
        cdef double task_cycles = compute_task_cycles(total_cycles, partitioner.tile_count)
        self.boxes, self.device, self.params = boxes, device, self.lists
        self.vertex_function = <VertexKernel><size_t>load_function("nms.greedy", "greedy", boxes.dtype)
        memset(&vertex, 0, sizeof(Vertex))
        # The tree has a field more than its boxes for its nodes and their padding, and reuses the sorts' memory.
        cdef Py_ssize_t field_count = BOUND_FIELD_COUNT + 1 + ROTATED_FIELD_COUNT * (boxes.shape[boxes.ndim - 1] == 5)
        cdef Py_ssize_t box_bytes = max(field_count * cnp.PyArray_ITEMSIZE(boxes), <Py_ssize_t>(2 * sizeof(SortEntry)))
        vertex.scratch = (max_count + 8 * LEAF_SIZE) * box_bytes
        for i in range(self.list_count):
            cycles = estimate_nms_cycles(&self.lists[i])
            vertex.tile, vertex.cost = select_tile(&partitioner, cycles) if i else 0, <Py_ssize_t>cycles
            partitioner.assigned_cycles += cycles
            vertex.output.begin[0], vertex.output.end[0] = vertex.input.begin[0], vertex.input.end[0] = i, i + 1
            last = &self.vertices[self.vertex_count - 1] if i else NULL
            if last and last.tile == vertex.tile and last.cost < task_cycles:
                last.output.end[0], last.input.end[0], last.cost = i + 1, i + 1, last.cost + vertex.cost
            else:
                self.add_vertex(&vertex)
        return 0

    cdef int suppress_in_place(self) except -1:
        """Sort each list, and reduce its `entries` and `count` to the kept boxes."""
        cdef int threads = limit_threads(self.device.threads) if self.device.throttles_threads else self.device.threads
        cdef Py_ssize_t scratch_bytes = self.count_used_threads(threads) * self.peak_scratch_bytes
        cdef Buffer scratch = acquire_buffer(scratch_bytes, "nms: the scratch memory")
        with nogil:
            self.execute(NULL, scratch.data, threads)
        return 0


cdef Py_ssize_t filter_scores(
    cnp.ndarray scores, Py_ssize_t first, Py_ssize_t count, score_threshold, SortEntry* entries,
) except -1:
    """Of `count` scores from index `first`, add those above `score_threshold` to `entries`, and return how many."""
    cdef bint is_float64 = cnp.PyArray_ITEMSIZE(scores) == 8, keeps_all = score_threshold is None
    cdef double score, threshold = 0 if keeps_all else score_threshold
    cdef Py_ssize_t i, entry_count = 0
    if not is_float64:
        threshold = <float>threshold
    for i in range(count):
        score = read_float(cnp.PyArray_BYTES(scores), first + i, is_float64)
        entries[entry_count] = SortEntry(make_sort_key(score, is_float64), i)
        entry_count += keeps_all | (score > threshold)
    return entry_count


cdef class GridNmsPlan(NmsPlan):
    """A list for each image and class, of `boxes`, (N, R, 4), and `scores`, (N, classes, R)."""

    cdef Py_ssize_t class_count

    def __init__(
        self, cnp.ndarray boxes, cnp.ndarray scores, double iou_threshold, score_threshold, Py_ssize_t max_output,
        bint is_center_format, device,
    ):
        cdef Py_ssize_t box_count = scores.shape[2], i, count
        self.class_count, self.list_count = scores.shape[1], scores.shape[0] * scores.shape[1] if box_count else 0
        cdef Py_ssize_t list_bytes = sizeof(Candidates) + box_count * sizeof(SortEntry)
        self.memory = acquire_buffer(self.list_count * list_bytes, "nms: the candidates")
        self.lists = <Candidates*>self.memory.data
        cdef SortEntry* entries = <SortEntry*>(self.lists + self.list_count)
        cdef Py_ssize_t image_bytes = box_count * 4 * cnp.PyArray_ITEMSIZE(boxes)
        for i in range(self.list_count):
            count = filter_scores(scores, i * box_count, box_count, score_threshold, entries)
            self.lists[i] = Candidates(
                cnp.PyArray_BYTES(boxes) + i // self.class_count * image_bytes, entries, count, max_output,
                iou_threshold, BoxFormat.CENTER if is_center_format else BoxFormat.CORNERS)
            entries += count
        self.add_vertices(boxes, device)

    def select_boxes(self):
        """Return a row of (image, class, box) for each kept box."""
        cdef Py_ssize_t i, k, kept_count = 0
        self.suppress_in_place()
        for i in range(self.list_count):
            kept_count += self.lists[i].count
        cdef cnp.ndarray selected = np.empty((kept_count, 3), np.int64)
        cdef int64_t* row = <int64_t*>cnp.PyArray_BYTES(selected)
        for i in range(self.list_count):
            for k in range(self.lists[i].count):
                row[0], row[1], row[2] = i // self.class_count, i % self.class_count, self.lists[i].entries[k].index
                row += 3
        return selected


cdef class ListNmsPlan(NmsPlan):
    """A list for each class, of `boxes`, (R, 4) or rotated (R, 5), `scores`, (R,), and int64 `classes` or None."""

    cdef cnp.ndarray scores
    cdef Py_ssize_t max_output

    def __init__(
        self, cnp.ndarray boxes, cnp.ndarray scores, cnp.ndarray classes, double iou_threshold, score_threshold,
        Py_ssize_t max_output, device,
    ):
        cdef Py_ssize_t i, count = scores.shape[0], max_list_count = 1 if classes is None else count + 1
        self.scores, self.max_output = scores, max_output
        self.memory = acquire_buffer(2 * count * sizeof(SortEntry) + max_list_count * sizeof(Candidates), "nms")
        cdef SortEntry* entries = <SortEntry*>self.memory.data
        cdef int64_t* labels = <int64_t*>NULL if classes is None else <int64_t*>cnp.PyArray_BYTES(classes)
        cdef BoxFormat box_format = BoxFormat.ROTATED if boxes.shape[1] == 5 else BoxFormat.CORNERS
        self.lists = <Candidates*>(entries + 2 * count)
        count = filter_scores(scores, 0, count, score_threshold, entries)
        if labels:
            for i in range(count):
                entries[i].key = labels[entries[i].index]
            stable_sort(entries, entries + count, count)
        for i in range(count):
            if not i or labels and labels[entries[i].index] != labels[entries[i - 1].index]:
                self.lists[self.list_count] = Candidates(
                    cnp.PyArray_BYTES(boxes), entries + i, 0, max_output, iou_threshold, box_format)
                self.list_count += 1
            self.lists[self.list_count - 1].count += 1
        if labels:
            self.set_score_keys(entries, count)
        self.add_vertices(boxes, device)

    cdef void set_score_keys(self, SortEntry* entries, Py_ssize_t count) noexcept:
        cdef const char* scores = cnp.PyArray_BYTES(self.scores)
        cdef bint is_float64 = cnp.PyArray_ITEMSIZE(self.scores) == 8
        cdef Py_ssize_t i
        for i in range(count):
            entries[i].key = make_sort_key(read_float(scores, entries[i].index, is_float64), is_float64)

    def select_boxes(self):
        """Return the kept indices by descending score."""
        cdef SortEntry* entries = <SortEntry*>self.memory.data
        cdef Py_ssize_t i, k, kept_count = 0
        self.suppress_in_place()
        for i in range(self.list_count):
            for k in range(self.lists[i].count):
                entries[kept_count] = self.lists[i].entries[k]
                kept_count += 1
        if self.list_count > 1:  # sort by index and then by score, so that the lower index wins a tie
            for i in range(kept_count):
                entries[i].key = entries[i].index
            stable_sort(entries, entries + kept_count, kept_count)
            self.set_score_keys(entries, kept_count)
            stable_sort(entries, entries + kept_count, kept_count)
        kept_count = min(kept_count, self.max_output)
        cdef cnp.ndarray kept = cnp.PyArray_EMPTY(1, <cnp.npy_intp*>&kept_count, cnp.NPY_INT64, 0)
        for i in range(kept_count):
            (<int64_t*>cnp.PyArray_BYTES(kept))[i] = entries[i].index
        return kept


def is_fast_path_input(boxes, scores):
    """Return whether `boxes` and `scores` are valid, and `ListNmsPlan` accepts them without conversion."""
    return (
        is_float_c_array(boxes, 2) and is_float_c_array(scores, 1) and (<cnp.ndarray>boxes).shape[1] == 4
        and (<cnp.ndarray>boxes).shape[0] == (<cnp.ndarray>scores).shape[0] and are_values_valid(boxes, scores))


cdef bint is_float_c_array(array, int rank) noexcept:
    return (
        type(array) is cnp.ndarray and cnp.PyArray_NDIM(array) == rank and cnp.PyArray_ISCARRAY_RO(array)
        and cnp.PyArray_TYPE(array) in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64))


def has_flipped_box(cnp.ndarray boxes):
    """Return whether some box ends before it begins. `boxes` is a contiguous float matrix; each row ends in a box."""
    cdef bint is_flipped = False, is_float64 = cnp.PyArray_ITEMSIZE(boxes) == 8
    cdef const char* values = cnp.PyArray_BYTES(boxes)
    cdef Py_ssize_t i, k, row_length = cnp.PyArray_DIM(boxes, 1)
    for i from row_length - 4 <= i < cnp.PyArray_SIZE(boxes) by row_length:
        for k in range(2):
            is_flipped |= read_float(values, i + k + 2, is_float64) < read_float(values, i + k, is_float64)
    return is_flipped


cpdef bint are_values_valid(cnp.ndarray boxes, cnp.ndarray scores) noexcept:
    """Return whether `boxes` is finite and `scores` has no NaN. Both are contiguous float32 or float64."""
    # NumPy would take longer for this than the NMS of a short list takes.
    cdef bint is_valid = True, is_float64 = cnp.PyArray_ITEMSIZE(boxes) == 8
    cdef const char* values = cnp.PyArray_BYTES(boxes)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(boxes)):
        is_valid &= read_float(values, i, is_float64) - read_float(values, i, is_float64) == 0
    values, is_float64 = cnp.PyArray_BYTES(scores), cnp.PyArray_ITEMSIZE(scores) == 8
    for i in range(cnp.PyArray_SIZE(scores)):
        is_valid &= read_float(values, i, is_float64) == read_float(values, i, is_float64)
    return is_valid
