"""The interface of the point-sampling ukernel.

A unit is one image of the batch and one group of its channels: a head, or an offset group. A unit has items, such as
output pixels or queries, and each item sums one or more points. A point reads the corners of a window of pixels.
Spatial axes are ordered x, y, z.
"""

from migx.geometry.axis_table cimport Span
from migx.kernels.runtime.tensor cimport Tensor

cdef enum:
    MAX_SPATIAL_RANK = 3
    MAX_CORNERS = 64

cdef enum PointSource:
    GRID
    ATTENTION
    CONVOLUTION

cdef enum Padding:
    ZEROS
    BORDER
    REFLECTION

# An operand's tensor, and the axes along which its elements lie. An index of -1 marks an absent tensor or axis.
cdef struct Operand:
    int tensor
    int group_axis, item_axis, point_axis, channel_axis  # the batch is axis 0
    Py_ssize_t group_step  # indices of `group_axis` from one group to the next

cdef enum Role:
    INPUT  # its items are pixels
    COORDINATES  # its channels are the spatial axes
    SCALES  # attention weights, or a modulation mask
    SAMPLES  # the result, or its gradient
    INPUT_GRADIENT
    COORDINATE_GRADIENT
    SCALE_GRADIENT
    INITIAL_GRADIENT  # to which the input's gradient is added
    ROLE_COUNT

# The work of one vertex. The gradient's tasks own `channels` of `pixels`, or the points of `items`, or both.
cdef struct Task:
    Span images, groups, items, channels, pixels
    bint computes_input_gradient, computes_point_gradients

cdef struct Level:
    Py_ssize_t height, width, first_pixel, point_count

cdef struct Sampler:
    PointSource source
    Padding padding
    int rank, window_size, corner_count
    bint align_corners
    bint fuses_offset  # a position is one fused multiply-add of its grid value
    bint is_gradient
    bint is_planar  # lanes hold points; otherwise channels are contiguous, and lanes hold those
    bint is_sparse  # there are far fewer items than pixels
    bint packs_input  # each unit's input is copied to scratch, where its pixels are adjacent
    bint packs_gradient  # the input's gradient is summed in scratch
    Py_ssize_t sizes[MAX_SPATIAL_RANK]
    Py_ssize_t pixel_count, channel_count, points_per_item
    Py_ssize_t block_items, block_points  # the capacity of a block; the points include room for a last vector
    Operand operands[ROLE_COUNT]
    const Level* levels
    # Convolution: tap k of output i lies at `origin + i * strides + k * dilations`, plus its offset.
    Py_ssize_t output_width
    Py_ssize_t kernel_shape[2]
    Py_ssize_t origin[2]
    Py_ssize_t strides[2]
    Py_ssize_t dilations[2]
    int flag_tensor  # the optional flag that is set for a value that is not finite
    const Task* tasks  # by `Vertex.level`


cdef inline Py_ssize_t count_block_arrays(const Sampler* sampler) noexcept nogil:
    """Count a block's arrays: coordinates, sizes, scales and origins, then pixels, weights and dots by corner."""
    return 2 * MAX_SPATIAL_RANK + 2 + 3 * sampler.corner_count


cdef inline bint has_operand(const Sampler* sampler, Role role) noexcept nogil:
    return sampler.operands[<int>role].tensor >= 0


cdef inline Py_ssize_t get_stride(const Tensor* tensor, int axis) noexcept nogil:
    return tensor.strides[axis] if axis >= 0 else 0
