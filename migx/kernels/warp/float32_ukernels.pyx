"""The bilinear warp of uint8 and float32 images with up to four channels.

Positions are computed in float64 and rounded to fixed point, so that all later steps fill 32-bit lanes. Interior
windows are filtered in place. The others are copied to a batch that spans many rows, and then take the same loop.
"""

from libc.math cimport fabs, floor, isfinite
from libc.stdlib cimport labs
from libc.string cimport memcpy, memset

from migx.arithmetic cimport round_up
from migx.constants cimport MAX_RANK, DTypeCode
from migx.geometry.axis_table cimport Span
from migx.geometry.borders cimport Border, fold_index, fold_position
from migx.kernels.runtime.executor cimport Region, Vertex
from migx.kernels.runtime.tensor cimport CACHE_LINE, STREAM_PREFETCH_BYTES, Tensor
from migx.kernels.simd cimport vector as v
from migx.kernels.simd.vector cimport LANES, VECTOR_BYTES, ivec, vec
from migx.kernels.warp.params cimport (
    BILINEAR_BATCH_POINTS, COORDINATE_PREFETCH_BYTES, MAX_BILINEAR_PIXEL_BYTES, MAX_BILINEAR_SIDE, MAX_BLOCK_POINTS,
    MAX_CHANNEL_RUN, MAX_LANES, MAX_SPATIAL_RANK, PLANE_GROUP_SIZE, BilinearBuffers, BilinearWindows, Edge,
    PositionSource, Row, Warp, append_span, count_overread_pixels,
)

ctypedef BilinearBuffers* Buffers

cdef enum:
    MIN_DIRECT_BYTES = 600  # a shorter run of outputs costs less to copy than to filter in two parts
    FRACTION_BITS = 23
    ONE = 1 << FRACTION_BITS  # a fraction lies in [0, ONE]

include "../simd/dispatch.pxi"
include "ukernels/bounds.pxi"
include "ukernels/pixels.pxi"
include "ukernels/workspace.pxi"
include "ukernels/bilinear_windows.pxi"
include "ukernels/bilinear_filters.pxi"
include "ukernels/traversal.pxi"


cdef void init_buffers(Workspace* workspace, char* scratch) noexcept nogil:
    cdef BilinearBuffers* buffers = <BilinearBuffers*>scratch
    cdef int i
    workspace.buffers, buffers.batch_count = buffers, 0
    buffers.rows = Span(0, workspace.warp.sizes[0] - 1)
    memset(buffers.batch_pixels, 0, sizeof(buffers.batch_pixels))  # uninitialized denormals would be slow
    for i in range(BILINEAR_BATCH_POINTS):
        buffers.batch.offsets[i] = i * sizeof(buffers.batch_pixels[0])


cdef inline void store_batch(Py_ssize_t pixel_bytes, BilinearBuffers* buffers, const char* pixels) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(buffers.batch_count):
        memcpy(buffers.batch_outputs[i], pixels + i * pixel_bytes, pixel_bytes)
    buffers.batch_count = 0


cdef void flush_batch(Workspace* workspace) noexcept nogil:
    """Filter the batch, and store its pixels."""
    cdef BilinearBuffers* buffers = workspace.buffers
    cdef char pixels[(BILINEAR_BATCH_POINTS + 4) * MAX_BILINEAR_PIXEL_BYTES]
    cdef Py_ssize_t pixel_bytes = workspace.target.channel_count * workspace.target.itemsize
    cdef Image image = Image(&buffers.batch_pixels[0][0], 2 * pixel_bytes, 0)
    filter_windows(&workspace.target, &image, &buffers.batch, Span(0, buffers.batch_count), pixels)
    DISPATCH_PIXEL_BYTES(store_batch, pixel_bytes, buffers, pixels)


cdef inline void batch_sized_edges(
    Py_ssize_t pixel_bytes, Workspace* workspace, const Edge* edges, Py_ssize_t edge_count, const Plane* plane,
) noexcept nogil:
    """Copy windows to the batch. A tap of weight 0 reads zeros, so that it propagates no NaN."""
    cdef const Warp* warp = workspace.warp
    cdef BilinearBuffers* buffers = workspace.buffers
    cdef const char* border_pixel = get_border_pixel(
        workspace, warp.input_border, plane.value_index, workspace.target.channel_count, workspace.target.itemsize)
    cdef const char* pixel
    cdef Py_ssize_t i, count
    cdef Py_ssize_t indices[2][2]
    cdef int axis, x, y
    cdef int fractions[2]
    for i in range(edge_count):
        count, input = buffers.batch_count, plane.input + edges[i].offset
        for axis in range(2):
            fractions[axis] = buffers.batch.fractions[axis][count] = buffers.windows.fractions[axis][edges[i].point]
            for x in range(2):
                indices[axis][x] = fold_index(warp.border, edges[i].starts[axis] + x, warp.sizes[axis])
        for y in range(2):
            for x in range(2):
                pixel = input + indices[0][y] * workspace.row.strides[0] + indices[1][x] * pixel_bytes
                pixel = border_pixel if indices[0][y] | indices[1][x] < 0 else pixel
                if fractions[0] == ONE * (1 - y) or fractions[1] == ONE * (1 - x):
                    pixel = buffers.batch_pixels[BILINEAR_BATCH_POINTS]
                memcpy(buffers.batch_pixels[count] + (2 * y + x) * pixel_bytes, pixel, pixel_bytes)
        buffers.batch_outputs[count] = plane.output + edges[i].point * workspace.target.stride
        buffers.batch_count = count + 1
        if count + 1 == BILINEAR_BATCH_POINTS:
            flush_batch(workspace)


cdef void batch_edges(Workspace* workspace, const Edge* edges, Py_ssize_t count, const Plane* plane) noexcept nogil:
    cdef Py_ssize_t pixel_bytes = workspace.target.channel_count * workspace.target.itemsize
    DISPATCH_PIXEL_BYTES(batch_sized_edges, pixel_bytes, workspace, edges, count, plane)


cdef void resample_integer_positions(Workspace* workspace, const Plane* plane) noexcept nogil:
    """Sample again, as edges, the interior points that have a tap of weight 0 and are not finite."""
    cdef const BilinearBuffers* buffers = workspace.buffers
    cdef Py_ssize_t i, channel, first_offset = buffers.rows.begin * workspace.row.strides[0]
    cdef Edge edge
    edge.starts[0] = edge.starts[1] = 0
    for i in range(buffers.interior.begin, buffers.interior.end):
        if buffers.windows.fractions[0][i] % ONE and buffers.windows.fractions[1][i] % ONE:
            continue
        for channel in range(workspace.target.channel_count):
            if not isfinite((<const float*>(plane.output + i * workspace.target.stride))[channel]):
                edge.point, edge.offset = i, first_offset + buffers.windows.offsets[i]
                batch_edges(workspace, &edge, 1, plane)
                break
    flush_batch(workspace)  # some of them are edges or outside, which are stored later


cdef inline bint sample_interior(Workspace* workspace, const Plane* plane, Span points) noexcept nogil:
    """Return false unless all results are finite. Those whose stores could overrun the block go through a buffer."""
    cdef BilinearBuffers* buffers = workspace.buffers
    cdef const Target* target = &workspace.target
    cdef Py_ssize_t i, pixel_bytes = target.channel_count * target.itemsize, row_stride = workspace.row.strides[0]
    cdef Image image = Image(
        plane.input + buffers.rows.begin * row_stride, row_stride, compute_prefetch_offset(workspace))
    cdef bint is_finite = True, is_dense = target.stride == pixel_bytes
    if is_dense and (points.end - points.begin) * pixel_bytes > MIN_DIRECT_BYTES:
        direct_points = Span(points.begin, (points.end - MAX_OVERRUN_BYTES) // LANES * LANES)
        output, points.begin = plane.output + points.begin * pixel_bytes, direct_points.end
        is_finite = filter_windows(target, &image, &buffers.windows, direct_points, output)
    is_finite &= filter_windows(target, &image, &buffers.windows, points, buffers.pixels)
    output = plane.output + points.begin * target.stride
    if is_dense:
        memcpy(output, buffers.pixels, (points.end - points.begin) * pixel_bytes)
    else:
        for i in range(points.end - points.begin):
            memcpy(output + i * target.stride, buffers.pixels + i * pixel_bytes, pixel_bytes)
    return is_finite


cdef inline void sample_plane(Workspace* workspace, const Plane* plane) noexcept nogil:
    cdef const BilinearBuffers* buffers = workspace.buffers
    cdef Target target = workspace.target
    cdef Py_ssize_t i
    if buffers.interior.begin < buffers.interior.end and not sample_interior(workspace, plane, buffers.interior):
        resample_integer_positions(workspace, plane)
    if buffers.edge_count:
        batch_edges(workspace, buffers.edges, buffers.edge_count, plane)
    for i in range(buffers.outside_count):
        target.data = plane.output + buffers.outside[i].begin * target.stride
        pixel = get_border_pixel(
            workspace, workspace.warp.output_border, plane.value_index, target.channel_count, target.itemsize)
        fill_pixels(pixel, buffers.outside[i].end - buffers.outside[i].begin, target)


cdef inline void run_block(
    Workspace* workspace, const Plane* planes, int plane_count, Py_ssize_t offset,
) noexcept nogil:
    """Sample the block `workspace.row` in each plane. Its outputs start `offset` bytes into a plane."""
    cdef const BilinearBuffers* buffers = workspace.buffers
    cdef Py_ssize_t middle = workspace.row.count // 2
    cdef int i
    locate_windows(workspace)
    if buffers.interior.begin <= middle < buffers.interior.end:
        predict_next_windows(workspace, buffers.rows.begin * workspace.row.strides[0] + buffers.windows.offsets[middle])
    for i in range(plane_count):
        plane = Plane(planes[i].input, planes[i].output + offset, planes[i].value_index)
        prefetch_outputs(workspace, plane.output)
        sample_plane(workspace, &plane)


cdef void run_vertex(const void* params, const Tensor* tensors, const Vertex* vertex, char* scratch) noexcept nogil:
    cdef Workspace workspace
    init_workspace(&workspace, <const Warp*>params, tensors, &vertex.output)
    init_buffers(&workspace, scratch)
    run_box(&workspace, tensors, &vertex.output)
    flush_batch(&workspace)


functions = {"sample": <size_t>run_vertex}
