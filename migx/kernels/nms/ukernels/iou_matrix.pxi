# The IoU of each pair of two lists of rotated boxes. The tensors are those lists and the result.


cdef void load_rotated_box(const Tensor* boxes, Py_ssize_t row, bint clockwise, double* fields) noexcept nogil:
    cdef double values[5]
    cdef int k
    for k in range(5):
        values[k] = read_box_value(boxes, row, k) * (-1 if k == 4 and clockwise else 1)
    read_rotated_box(values, fields)


cdef void run_iou_matrix(const void* params, const Tensor* tensors, const Vertex* vertex, char* scratch) noexcept nogil:
    """Bounding circles reject most pairs. The others of each row are gathered, so that they fill their vectors."""
    cdef Py_ssize_t i, j, k, field, column, candidate_count
    cdef Py_ssize_t first = vertex.output.begin[1], count = vertex.output.end[1] - first
    cdef Py_ssize_t capacity = round_up(count, LANES) + LANES
    cdef compute_t* fields = <compute_t*>scratch  # a row for each field, and for the radius
    cdef compute_t* radii = fields + ROTATED_FIELD_COUNT * capacity
    cdef int* candidates = <int*>(radii + capacity)
    cdef const Tensor* output = &tensors[2]
    cdef double box[ROTATED_FIELD_COUNT]
    cdef compute_t ious[LANES]
    cdef RotatedVector a, b
    cdef unsigned lanes
    if sizeof(compute_t) == 4:
        return
    for j in range(capacity):
        load_rotated_box(&tensors[1], first + min(j, count - 1), (<const bint*>params)[0], box)
        for k in range(ROTATED_FIELD_COUNT):
            fields[k * capacity + j] = box[k]
        radii[j] = sqrt(box[2] * box[2] + box[3] * box[3]) if j < count else -INFINITY
    for i in range(vertex.output.begin[0], vertex.output.end[0]):
        load_rotated_box(&tensors[0], i, (<const bint*>params)[0], box)
        for k in range(ROTATED_FIELD_COUNT):
            (<vec*>&a)[k] = v.splat(box[k])
        row = output.data + i * output.strides[0] + first * output.itemsize
        radius = sqrt(box[2] * box[2] + box[3] * box[3])
        memset(row, 0, count * output.itemsize)
        candidate_count = 0
        for j from 0 <= j < count by 4 * LANES:
            lanes = 0
            for k from j <= k < min(j + 4 * LANES, count) by LANES:
                dx, dy = v.sub(v.load(fields + k), a.x), v.sub(v.load(fields + capacity + k), a.y)
                reach = v.max(v.add(v.load(radii + k), v.splat(radius)), v.splat(0))
                is_near = v.greater(v.mul(reach, reach), v.fma(dx, dx, v.mul(dy, dy)))
                lanes |= <unsigned>v.mask_to_bits(is_near) << (k - j)
            while lanes:
                candidates[candidate_count], lanes = j + v.count_trailing_zeros(lanes), lanes & (lanes - 1)
                candidate_count += 1
        for j from 0 <= j < candidate_count by LANES:
            for k in range(LANES):
                column = candidates[min(j + k, candidate_count - 1)]
                for field in range(ROTATED_FIELD_COUNT):
                    (<compute_t*>&b)[field * LANES + k] = fields[field * capacity + column]
            v.store(ious, compute_rotated_iou(&a, &b))
            for k in range(min(LANES, candidate_count - j)):
                if output.itemsize == 4:
                    (<float*>row)[candidates[j + k]] = <float>ious[k]
                else:
                    (<double*>row)[candidates[j + k]] = ious[k]
