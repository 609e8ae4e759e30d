# The state of a vertex. The including module defines the type `Buffers`.

cdef enum:
    PREDICTED_BLOCK_COUNT = 32
    PREFETCHED_ROW = 6  # rows ahead; under a rotation, 1.2x as fast as 2

cdef struct Plane:
    const char* input
    char* output
    Py_ssize_t value_index  # of the border value of its first channel

cdef struct Workspace:
    const Warp* warp
    Row row
    Buffers buffers
    DTypeCode input_dtype
    Py_ssize_t input_itemsize
    Target target  # with all the channels of the vertex
    size_t block_index  # within its row
    Py_ssize_t previous_offsets[PREDICTED_BLOCK_COUNT]  # of the middle of each block in the previous row
    Py_ssize_t prefetch_step, output_step  # in bytes, to the next row's windows, and to a later block's outputs
    double coordinates[MAX_SPATIAL_RANK][MAX_BLOCK_POINTS]  # of a block, if they are strided
    double border_pixel[MAX_CHANNEL_RUN]


cdef inline const char* get_border_pixel(
    Workspace* workspace, const char* values, Py_ssize_t value_index, Py_ssize_t channel_count, Py_ssize_t itemsize,
) noexcept nogil:
    cdef Py_ssize_t i
    if channel_count == 1 or workspace.warp.value_axis == workspace.warp.channel_axis:
        return values + value_index * itemsize
    for i in range(channel_count):
        memcpy(<char*>workspace.border_pixel + i * itemsize, values + value_index * itemsize, itemsize)
    return <const char*>workspace.border_pixel


cdef inline void predict_next_windows(Workspace* workspace, Py_ssize_t middle_offset) noexcept nogil:
    """The windows of later rows probably continue the step from the previous row to this one."""
    cdef Py_ssize_t* previous = &workspace.previous_offsets[workspace.block_index % PREDICTED_BLOCK_COUNT]
    cdef Py_ssize_t step = middle_offset - previous[0]
    cdef Py_ssize_t row_stride = labs(workspace.row.strides[max(workspace.warp.rank - 2, 0)])
    previous[0] = middle_offset
    if row_stride <= 2 * labs(step) < 16 * row_stride:
        workspace.prefetch_step = step


cdef inline Py_ssize_t compute_prefetch_offset(const Workspace* workspace) noexcept nogil:
    """Return the offset from a window to the part of a later row's window that is probably not yet cached."""
    cdef Py_ssize_t offset = PREFETCHED_ROW * workspace.prefetch_step
    cdef int axis
    for axis in range(workspace.warp.rank - 1):
        offset += (workspace.warp.window_size - 1) * workspace.row.strides[axis] * (workspace.prefetch_step >= 0)
    return offset


cdef inline void prefetch_outputs(const Workspace* workspace, const char* output) noexcept nogil:
    cdef Py_ssize_t line, byte_count = min(workspace.row.count * workspace.target.stride, STREAM_PREFETCH_BYTES)
    for line from 0 <= line < byte_count by CACHE_LINE:
        v.prefetch(output + workspace.output_step + line)
