"""The interface of the warp's ukernels.

A block is a run of output pixels along the innermost spatial axis. Its positions are computed in float64, and split
into the address of each window and a fraction per axis. The axes that are not spatial hold planes, which share those;
if the innermost axis is not spatial, it holds channels instead. Spatial axes are listed outermost first.
"""

from migx.constants cimport MAX_RANK, DTypeCode
from migx.geometry.axis_table cimport Span
from migx.geometry.borders cimport Border

cdef enum:
    MAX_SPATIAL_RANK = 3
    MAX_WINDOW_SIZE = 8
    MAX_TERM_COUNT = 11
    MAX_BLOCK_POINTS = 512
    MAX_LANES = 16
    BLOCK_CAPACITY = MAX_BLOCK_POINTS + MAX_LANES  # with room for a last vector
    MAX_BLOCK_SAMPLES = 4096  # so that they stay in L1
    MAX_CHANNEL_RUN = 256  # more channels take turns
    EDGE_BATCH_POINTS = 16
    COORDINATE_PREFETCH_BYTES = 2048
    MAX_BILINEAR_SIDE = 1 << 19  # exclusive
    MAX_BILINEAR_PIXEL_BYTES = 16
    BILINEAR_BATCH_POINTS = 64
    PLANE_GROUP_SIZE = 4  # more planes would evict each other's rows from the cache

cdef enum PositionSource:
    AFFINE
    PROJECTIVE
    COORDINATES
    IDENTITY

cdef enum WarpKernel:
    COPY  # of the nearest pixel
    POINTS  # lanes hold points
    CHANNELS  # lanes hold the channels of one point
    BILINEAR  # for uint8 and float32 images of up to four channels

# A point whose window must be copied before it is filtered. The window starts at `starts`, relative to `offset`.
cdef struct Edge:
    Py_ssize_t point, offset
    Py_ssize_t starts[MAX_SPATIAL_RANK]

cdef struct Block:
    Span interior  # contains each point that is neither an edge nor outside
    Py_ssize_t edge_count, outside_count
    Py_ssize_t offsets[BLOCK_CAPACITY]  # of each window, in bytes
    double fractions[MAX_SPATIAL_RANK][BLOCK_CAPACITY]  # each row holds the compute dtype
    Edge edges[MAX_BLOCK_POINTS]
    Span outside[MAX_BLOCK_POINTS]  # runs of points that have the border value

# The bilinear kernel's windows: offsets in bytes, and fractions in fixed point.
cdef struct BilinearWindows:
    int offsets[BLOCK_CAPACITY]
    int fractions[2][BLOCK_CAPACITY]

cdef struct BilinearBuffers:
    BilinearWindows windows, batch  # of a block, and of the edges that wait to be filtered
    char pixels[(BLOCK_CAPACITY + 4) * MAX_BILINEAR_PIXEL_BYTES]
    char batch_pixels[BILINEAR_BATCH_POINTS + 1][4 * MAX_BILINEAR_PIXEL_BYTES]
    char* batch_outputs[BILINEAR_BATCH_POINTS]
    Py_ssize_t batch_count, edge_count, outside_count
    Span interior  # whole vectors, which contain each point that is neither an edge nor outside
    Span rows  # where interior windows start; offsets are relative to the first
    Edge edges[MAX_BLOCK_POINTS]
    Span outside[MAX_BLOCK_POINTS]

# The points of a block. Point i lies at `origins + (first + i) * steps`; the last entries are the denominator's.
cdef struct Row:
    Py_ssize_t first, count
    double origins[MAX_SPATIAL_RANK + 1]
    double steps[MAX_SPATIAL_RANK + 1]
    const char* coordinates[MAX_SPATIAL_RANK]  # contiguous
    Py_ssize_t strides[MAX_SPATIAL_RANK]  # of the input
    Py_ssize_t last_starts[MAX_SPATIAL_RANK]  # of a window that is read in place

# The windows of `count` points. Each array may be read for a vector past that count.
cdef struct Windows:
    const char* data
    const Py_ssize_t* offsets
    const void* fractions[MAX_SPATIAL_RANK]
    void* weights  # by axis, tap and point
    Py_ssize_t strides[MAX_SPATIAL_RANK]
    Py_ssize_t count, channel_count, itemsize
    Py_ssize_t prefetch_offset  # from a window to one that a later row probably reads
    DTypeCode dtype

ctypedef void (*LocatePoints)(const void* warp, const Row*, Block*) noexcept nogil

cdef struct Warp:
    PositionSource source
    WarpKernel kernel
    Border border
    LocatePoints locate_points
    int rank, window_size, term_count
    int output_tensor
    int channel_axis, value_axis  # or -1; border values vary along `value_axis`
    int input_axes[MAX_SPATIAL_RANK]
    int output_axes[MAX_SPATIAL_RANK]
    int input_components[MAX_SPATIAL_RANK]  # the matrix's rows, or the coordinate maps
    int output_components[MAX_SPATIAL_RANK]  # the matrix's columns, or the axes of a map
    int plane_axis_count
    int plane_axes[MAX_RANK]
    bint is_batched, is_stacked  # there is a matrix for each index of axis 0; the maps are one tensor
    bint has_float32_coordinates, has_float32_fractions
    bint rounds_like_scipy  # a position is folded before it is rounded, and integer ties round away from zero
    Py_ssize_t sizes[MAX_SPATIAL_RANK]
    Py_ssize_t padding  # at each end of the input's axes, which positions exclude
    Py_ssize_t output_padding  # which an identity adds at each end
    Py_ssize_t block_points
    double subpixel_count  # if not 0, positions are rounded to multiples of its reciprocal
    double polynomials[MAX_WINDOW_SIZE][MAX_TERM_COUNT]  # each tap's weight by the fraction, from the constant term
    const char* input_border
    const char* output_border


cdef inline void append_span(Span* spans, Py_ssize_t* count, Py_ssize_t begin, Py_ssize_t end) noexcept nogil:
    if count[0] and spans[count[0] - 1].end == begin:
        spans[count[0] - 1].end = end
    else:
        spans[count[0]] = Span(begin, end)
        count[0] += 1


cdef inline Py_ssize_t count_overread_pixels(
    const Warp* warp, Py_ssize_t channel_count, Py_ssize_t itemsize, Py_ssize_t stride,
) noexcept nogil:
    """Count the pixels, `stride` bytes apart, that a load may reach after the end of a window's row."""
    cdef Py_ssize_t byte_count = 0
    if warp.kernel == WarpKernel.CHANNELS:
        byte_count = max(MAX_LANES - channel_count, 0) * itemsize
    elif warp.kernel == WarpKernel.BILINEAR and itemsize == 4:
        byte_count = 16 - 4 * channel_count if channel_count > 1 else 0
    elif warp.kernel != WarpKernel.COPY:
        byte_count = max(8 - 2 * channel_count * itemsize, 0) + warp.window_size % 2 * itemsize
    return (byte_count + stride - 1) // stride if stride > 0 else (byte_count > 0) * warp.sizes[warp.rank - 1]
