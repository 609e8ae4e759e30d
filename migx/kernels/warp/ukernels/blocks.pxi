# Samples one block: its interior, then its edges, then the points that have the border value.

cdef void init_buffers(Workspace* workspace, char* scratch) noexcept nogil:
    cdef Buffers* buffers = &workspace.buffers
    buffers.block = <Block*>allocate_from_arena(&scratch, sizeof(Block))
    buffers.weights = <AxisWeights*>allocate_from_arena(&scratch, workspace.warp.rank * sizeof(AxisWeights))
    buffers.edge_weights = <AxisWeights*>allocate_from_arena(&scratch, workspace.warp.rank * sizeof(AxisWeights))
    buffers.samples = <compute_t*>allocate_from_arena(&scratch, (MAX_BLOCK_SAMPLES + 4 * MAX_LANES) * sizeof(compute_t))
    buffers.copied_windows = scratch
    memset(buffers.block.fractions, 0, sizeof(buffers.block.fractions))  # uninitialized denormals would be slow


cdef void copy_window(
    const Workspace* workspace, const Edge* edge, const Windows* windows, Py_ssize_t point, const char* input,
    const char* border_pixel,
) noexcept nogil:
    """Copy the window of `edge` to that of `point`. A tap of weight 0 reads zeros, so that it propagates no NaN."""
    cdef const Warp* warp = workspace.warp
    cdef double zeros[MAX_CHANNEL_RUN]
    cdef Py_ssize_t offsets[MAX_SPATIAL_RANK][MAX_WINDOW_SIZE]
    cdef const char* substitutes[MAX_SPATIAL_RANK][MAX_WINDOW_SIZE]
    cdef Py_ssize_t addresses[MAX_WINDOW_SIZE * MAX_WINDOW_SIZE * MAX_WINDOW_SIZE]
    cdef Py_ssize_t index, count = 0, pixel_bytes = windows.channel_count * windows.itemsize
    cdef int axis, x, y, z, k, first_axis = MAX_SPATIAL_RANK - warp.rank, size = warp.window_size
    cdef bint is_float = windows.dtype < DTypeCode.UINT8
    for axis in range(first_axis):
        offsets[axis][0], substitutes[axis][0] = 0, NULL
    for axis in range(warp.rank):
        for k in range(size):
            index = fold_index(warp.border, edge.starts[axis] + k, warp.sizes[axis])
            offsets[first_axis + axis][k] = index * workspace.row.strides[axis]
            substitutes[first_axis + axis][k] = border_pixel if index < 0 else NULL
            if is_float and not get_weights(windows, axis, k)[point]:
                substitutes[first_axis + axis][k] = <const char*>memset(zeros, 0, pixel_bytes)
    for z in range(size if first_axis < 1 else 1):
        for y in range(size if first_axis < 2 else 1):
            for x in range(size):
                pixel = input + edge.offset + offsets[0][z] + offsets[1][y] + offsets[2][x]
                for axis in range(MAX_SPATIAL_RANK):
                    substitute = substitutes[axis][x if axis == 2 else y if axis else z]
                    if substitute and pixel != <const char*>zeros:
                        pixel = substitute
                addresses[count], count = pixel - input, count + 1
    copy_pixels(input, addresses, count, Target(
        <char*>windows.data + windows.offsets[point], pixel_bytes, windows.channel_count, windows.itemsize,
        windows.dtype))


cdef void sample_edges(
    Workspace* workspace, const Edge* edges, Py_ssize_t edge_count, const Plane* plane, Target target,
) noexcept nogil:
    cdef const Warp* warp = workspace.warp
    cdef compute_t fractions[MAX_SPATIAL_RANK][EDGE_BATCH_POINTS]
    cdef Py_ssize_t offsets[EDGE_BATCH_POINTS]
    cdef double pixels[EDGE_BATCH_POINTS * MAX_CHANNEL_RUN]
    cdef Py_ssize_t i, first, stride = target.channel_count * workspace.input_itemsize
    cdef Py_ssize_t pixel_bytes = target.channel_count * target.itemsize
    cdef Windows windows
    cdef int axis
    windows.prefetch_offset = 0
    windows.data, windows.weights = workspace.buffers.copied_windows, workspace.buffers.edge_weights
    windows.offsets, windows.channel_count = offsets, target.channel_count
    windows.itemsize, windows.dtype = workspace.input_itemsize, workspace.input_dtype
    for axis in reversed(range(warp.rank)):
        windows.fractions[axis], windows.strides[axis], stride = fractions[axis], stride, stride * warp.window_size
    border_pixel = get_border_pixel(
        workspace, warp.input_border, plane.value_index, target.channel_count, windows.itemsize)
    for first from 0 <= first < edge_count by EDGE_BATCH_POINTS:
        windows.count = min(<Py_ssize_t>EDGE_BATCH_POINTS, edge_count - first)
        for i in range(EDGE_BATCH_POINTS):
            offsets[i] = i * stride if i < windows.count else 0
            point = edges[first + min(i, windows.count - 1)].point
            for axis in range(warp.rank):
                fractions[axis][i] = (<compute_t*>workspace.buffers.block.fractions[axis])[point]
        compute_weights(warp, &windows)
        for i in range(windows.count):
            copy_window(workspace, &edges[first + i], &windows, i, plane.input, border_pixel)
        filter_windows(warp, &windows, workspace.buffers.samples)
        store_samples(
            warp, workspace.buffers.samples, windows.count,
            Target(<char*>pixels, pixel_bytes, target.channel_count, target.itemsize, target.dtype))
        for i in range(windows.count):
            memcpy(target.data + edges[first + i].point * target.stride, <char*>pixels + i * pixel_bytes, pixel_bytes)


cdef void resample_integer_positions(Workspace* workspace, const Plane* plane, Target target) noexcept nogil:
    """Sample again, as edges, the interior points that may have a tap of weight 0."""
    cdef const Block* block = workspace.buffers.block
    cdef Edge edges[BLOCK_CAPACITY]
    cdef Py_ssize_t i, count = 0
    cdef int axis
    for i in range(block.interior.begin, block.interior.end):
        edges[count].point, edges[count].offset, has_zero_weight = i, block.offsets[i], False
        for axis in range(workspace.warp.rank):
            edges[count].starts[axis] = 0
            has_zero_weight = has_zero_weight or not 0 < (<const compute_t*>block.fractions[axis])[i] < 1
        count += has_zero_weight
    sample_edges(workspace, edges, count, plane, target)


cdef void sample_plane(Workspace* workspace, Windows* windows, const Plane* plane, Target target) noexcept nogil:
    cdef const Warp* warp = workspace.warp
    cdef const Block* block = workspace.buffers.block
    cdef Target part = target
    cdef Py_ssize_t i
    windows.data, windows.channel_count = plane.input, target.channel_count
    part.data += block.interior.begin * target.stride
    if warp.kernel == WarpKernel.COPY:
        copy_pixels(plane.input, windows.offsets, windows.count, part)
    elif windows.count > 0:
        filter_windows(warp, windows, workspace.buffers.samples)
        if not store_samples(warp, workspace.buffers.samples, windows.count, part):
            resample_integer_positions(workspace, plane, target)
    if block.edge_count:
        sample_edges(workspace, block.edges, block.edge_count, plane, target)
    for i in range(block.outside_count):
        part.data = target.data + block.outside[i].begin * target.stride
        pixel = get_border_pixel(
            workspace, warp.output_border, plane.value_index, target.channel_count, target.itemsize)
        fill_pixels(pixel, block.outside[i].end - block.outside[i].begin, part)


cdef void run_block(Workspace* workspace, const Plane* planes, int plane_count, Py_ssize_t offset) noexcept nogil:
    """Sample the block `workspace.row` in each plane. Its outputs start `offset` bytes into a plane."""
    cdef const Warp* warp = workspace.warp
    cdef Block* block = workspace.buffers.block
    warp.locate_points(warp, &workspace.row, block)
    cdef Span interior = block.interior
    cdef Target target = workspace.target
    cdef Py_ssize_t run, first, channel_count = target.channel_count
    cdef Py_ssize_t run_count = ceil_div(channel_count, MAX_CHANNEL_RUN)
    cdef Windows windows
    cdef int i
    if interior.begin <= workspace.row.count // 2 < interior.end:
        predict_next_windows(workspace, block.offsets[workspace.row.count // 2])
    windows.offsets, windows.count = block.offsets + interior.begin, interior.end - interior.begin
    windows.weights = workspace.buffers.weights
    windows.itemsize, windows.dtype = workspace.input_itemsize, workspace.input_dtype
    windows.strides, windows.prefetch_offset = workspace.row.strides, compute_prefetch_offset(workspace)
    for i in range(warp.rank):
        windows.fractions[i] = <compute_t*>block.fractions[i] + interior.begin
    if warp.kernel == WarpKernel.CHANNELS or warp.window_size > 2:
        compute_weights(warp, &windows)
    for i in range(plane_count):
        first = 0
        for run in range(run_count):
            target.channel_count = channel_count if run_count == 1 else channel_count * (run + 1) // run_count - first
            plane = Plane(
                planes[i].input + first * windows.itemsize, NULL,
                planes[i].value_index + first * (warp.value_axis == warp.channel_axis))
            target.data = planes[i].output + offset + first * target.itemsize
            prefetch_outputs(workspace, target.data)
            sample_plane(workspace, &windows, &plane, target)
            first += target.channel_count
