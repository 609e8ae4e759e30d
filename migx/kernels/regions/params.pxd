"""The interface of the region ukernels.

A vertex packs a rectangle of one image into scratch, a few vectors of channels at a time, with the channels of a pixel
adjacent. It then visits its boxes. Where the rectangles would overlap much, a first step packs the whole map for all.
The tensors are the map or dy, rois, batch_indices, further inputs, and the outputs.
"""

from migx.geometry.axis_table cimport Span

cdef enum:
    MAX_VECTORS = 4  # of a packed pixel
    STAGED_BINS = 8  # of each position-sensitive box
    BIN_BATCH = 64  # bins that are transposed together

cdef enum RegionKind:
    MAXIMUM
    ROTATED
    POSITION_SENSITIVE

cdef struct RegionBox:
    Py_ssize_t index, image
    Span rows, columns  # that it may read
    # Along y, then x. A sample at (u, v) in the box lies at `origin` plus (u, v), rotated.
    double origin[2]
    double bin_size[2]
    Py_ssize_t sample_counts[2]  # per bin
    double steps[2]  # between samples
    double cosine, sine, sample_weight

cdef struct RegionParams:
    RegionKind kind
    Py_ssize_t height, width, vector_count
    Py_ssize_t bin_counts[2]
    int output_tensor
    bint with_indices  # of the maxima: the second output, or a gradient's last input
    bint broadcasts_channels  # where the map is read in place, each into a vector of its own
    bint ignores_nan, has_float32_boxes
    char* shared_map  # if not NULL, the whole map is packed here first: by image, then by group of channels
    Py_ssize_t group_count
    const RegionBox* boxes  # by image, by strip of columns, then by top row; one more may be read

cdef struct PasteParams:
    Py_ssize_t mask_height, mask_width, width
    bint has_threshold
    double threshold


cdef inline Py_ssize_t count_staged_bytes(
    const RegionParams* params, Py_ssize_t box_count, Py_ssize_t vector_bytes,
) noexcept nogil:
    """These come first in a vertex's scratch. A transposition may read 16 more bins."""
    if params.kind != RegionKind.POSITION_SENSITIVE:
        return 0
    return (box_count * min(params.bin_counts[1], STAGED_BINS) + 16) * params.vector_count * vector_bytes
