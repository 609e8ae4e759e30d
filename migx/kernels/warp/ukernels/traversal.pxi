# Visits the blocks of a vertex. The including module defines `run_block`.

cdef double MAX_ROW_SLOPE = 0.2  # input rows per output pixel; beyond it, strips gain 1.1x to 1.9x

cdef enum:
    STRIP_WIDTH = 384


cdef bint advance_index(Py_ssize_t* index, const Region* box, const int* axes, int axis_count) noexcept nogil:
    """Step `index` through `box` along `axes`. At the end, return to the start and return false."""
    cdef int i
    for i in reversed(range(axis_count)):
        index[axes[i]] += 1
        if index[axes[i]] < box.end[axes[i]]:
            return True
        index[axes[i]] = box.begin[axes[i]]
    return False


cdef void copy_coordinates(
    const char* input, Py_ssize_t stride, Py_ssize_t count, Py_ssize_t itemsize, void* output,
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        if itemsize == 4:
            (<float*>output)[i] = (<const float*>(input + i * stride))[0]
        else:
            (<double*>output)[i] = (<const double*>(input + i * stride))[0]


cdef void set_row(
    Workspace* workspace, const Tensor* tensors, const Py_ssize_t* index, Py_ssize_t image,
) noexcept nogil:
    """Describe the positions of the row of outputs that starts at `index`."""
    cdef const Warp* warp = workspace.warp
    cdef Row* row = &workspace.row
    cdef const Tensor* tensor = &tensors[1]
    cdef int i, j, component, rank = warp.rank
    cdef const double* entries
    cdef Py_ssize_t origin, stride
    row.first = index[warp.output_axes[rank - 1]]
    for i in range(rank + (warp.source == PositionSource.PROJECTIVE)):
        component = warp.input_components[i] if i < rank else rank
        if warp.source == PositionSource.IDENTITY:
            row.steps[i] = warp.input_axes[i] == warp.output_axes[rank - 1]
            origin = (0 if row.steps[i] else index[warp.input_axes[i]]) - warp.output_padding
            row.origins[i] = origin if row.steps[i] else fold_index(warp.border, origin, warp.sizes[i])
        elif warp.source == PositionSource.COORDINATES:
            tensor = &tensors[1 if warp.is_stacked else 1 + component]
            row.coordinates[i] = tensor.data + warp.is_stacked * component * tensor.strides[0]
            for j in range(rank):
                stride = tensor.strides[warp.is_stacked + warp.output_components[j]]
                row.coordinates[i] += index[warp.output_axes[j]] * stride
            if stride != tensor.itemsize:
                copy_coordinates(row.coordinates[i], stride, row.count, tensor.itemsize, workspace.coordinates[i])
                row.coordinates[i] = <const char*>workspace.coordinates[i]
        else:
            entries = <const double*>(tensor.data + warp.is_batched * image * tensor.strides[0])
            entries += component * (rank + 1)
            row.origins[i], row.steps[i] = entries[rank], entries[warp.output_components[rank - 1]]
            for j in range(rank - 1):
                row.origins[i] += index[warp.output_axes[j]] * entries[warp.output_components[j]]


cdef void run_planes(
    Workspace* workspace, const Tensor* tensors, const Region* box, const Plane* planes, int plane_count,
    Py_ssize_t image,
) noexcept nogil:
    cdef const Warp* warp = workspace.warp
    cdef const Tensor* output = &tensors[warp.output_tensor]
    cdef int i, x_axis = warp.output_axes[warp.rank - 1]
    cdef Py_ssize_t x, strip, strip_end, offset
    cdef Py_ssize_t index[MAX_RANK]
    cdef Row* row = &workspace.row
    cdef int y_axis = warp.output_axes[max(warp.rank - 2, 0)]
    cdef bint has_row
    memcpy(index, box.begin, sizeof(index))
    row.count = 0
    set_row(workspace, tensors, index, image)
    # Rows that cross many input rows run in strips, whose input then stays in L1 from one row to the next.
    cdef bint has_slope = warp.rank > 1 and warp.source <= PositionSource.PROJECTIVE
    cdef bint is_slanted = has_slope and fabs(row.steps[warp.rank - 2] / (
        row.origins[warp.rank] if warp.source == PositionSource.PROJECTIVE else 1)) > MAX_ROW_SLOPE
    cdef Py_ssize_t strip_width = STRIP_WIDTH if is_slanted else box.end[x_axis] - box.begin[x_axis]
    for strip from box.begin[x_axis] <= strip < box.end[x_axis] by strip_width:
        strip_end, has_row = min(strip + strip_width, box.end[x_axis]), True
        while has_row:
            workspace.block_index = 0
            for x from strip <= x < strip_end by warp.block_points:
                index[x_axis], row.count, offset = x, min(warp.block_points, strip_end - x), 0
                set_row(workspace, tensors, index, image)
                for i in range(warp.rank):
                    offset += index[warp.output_axes[i]] * output.strides[warp.output_axes[i]]
                workspace.output_step = 2 * output.strides[y_axis] if is_slanted else row.count * output.strides[x_axis]
                run_block(workspace, planes, plane_count, offset)
                workspace.block_index += 1
            has_row = advance_index(index, box, warp.output_axes, warp.rank - 1)


cdef void init_workspace(
    Workspace* workspace, const Warp* warp, const Tensor* tensors, const Region* box,
) noexcept nogil:
    cdef int channel_axis = warp.channel_axis
    cdef Py_ssize_t channel_count = box.end[channel_axis] - box.begin[channel_axis] if channel_axis >= 0 else 1
    cdef const Tensor* input = &tensors[0]
    cdef const Tensor* output = &tensors[warp.output_tensor]
    cdef Row* row = &workspace.row
    cdef int i, last = warp.rank - 1
    workspace.warp, workspace.input_dtype, workspace.input_itemsize = warp, input.dtype, input.itemsize
    workspace.target = Target(
        NULL, output.strides[warp.output_axes[last]], channel_count, output.itemsize, output.dtype)
    memset(workspace.previous_offsets, 0, sizeof(workspace.previous_offsets))
    workspace.prefetch_step = 0
    for i in range(warp.rank):
        row.strides[i], row.last_starts[i] = input.strides[warp.input_axes[i]], warp.sizes[i] - warp.window_size
    row.last_starts[last] -= count_overread_pixels(warp, channel_count, input.itemsize, row.strides[last])


cdef void run_box(Workspace* workspace, const Tensor* tensors, const Region* box) noexcept nogil:
    cdef const Warp* warp = workspace.warp
    cdef Py_ssize_t index[MAX_RANK]
    cdef Plane planes[PLANE_GROUP_SIZE]
    cdef int i, axis, plane_count = 0, channel_axis = warp.channel_axis
    cdef bint has_plane = True
    cdef Py_ssize_t image
    memcpy(index, box.begin, sizeof(index))
    while has_plane:
        planes[plane_count] = Plane(
            tensors[0].data, tensors[warp.output_tensor].data, index[warp.value_axis] if warp.value_axis >= 0 else 0)
        for i in range(warp.plane_axis_count + (channel_axis >= 0)):
            axis = warp.plane_axes[i] if i < warp.plane_axis_count else channel_axis
            planes[plane_count].input += index[axis] * tensors[0].strides[axis]
            planes[plane_count].output += index[axis] * tensors[warp.output_tensor].strides[axis]
        plane_count, image = plane_count + 1, index[0]
        has_plane = advance_index(index, box, warp.plane_axes, warp.plane_axis_count)
        if plane_count == PLANE_GROUP_SIZE or not has_plane or warp.is_batched and index[0] != image:
            run_planes(workspace, tensors, box, planes, plane_count, image)
            plane_count = 0
