"""The interface of the image ukernel."""

from migx.constants cimport DTypeCode
from migx.geometry.axis_table cimport Span

cdef enum:
    RESULT_FRACTION_BITS = 6  # of the fixed-point results that are normalized

# Output i reads `tap_count` adjacent inputs from `first_indices[i]`, which never decreases. Weights may be 0.
cdef struct ImageTaps:
    Py_ssize_t tap_count  # even, in fixed point
    const int* first_indices
    const void* weights  # `tap_count` for each output: int16 in fixed point, else float32
    int fraction_bits  # that the weights add to a sum
    bint is_lerp  # output = a + (b - a) * w for two taps, which adds no bits. Both weights hold -w, with 15 bits

cdef struct ImageView:
    char* data  # the first channel of pixel (0, 0)
    DTypeCode dtype
    Py_ssize_t itemsize, row_stride, pixel_stride, channel_stride  # in bytes

# A result becomes `clip(result, low, high) * scales[channel] + biases[channel]`.
cdef struct Normalization:
    const float* scales  # NULL for uint8 results that are only rounded
    const float* biases
    float low, high

# The sizes of the scratch buffers. They set the size of a panel, and never change results.
cdef struct PanelCapacity:
    Py_ssize_t input_columns, output_columns, rows

cdef struct ImageResize:
    const ImageTaps* row_taps  # NULL to fill the outputs with the biases
    const ImageTaps* column_taps
    bint is_horizontal_first
    bint clips_intermediate  # to [0, 255], after the horizontal reduction of a horizontal-first resize
    bint can_overshoot  # some weight is negative
    int intermediate_bits  # the fraction bits between the two reductions; 0 in floating point
    ImageView input, output
    Span rows, columns  # of the output
    Py_ssize_t channel_count
    Normalization normalization
    PanelCapacity capacity

ctypedef void (*ResizeImageFunction)(const ImageResize*, char* scratch) noexcept nogil


cdef inline Span get_tap_span(const ImageTaps* taps, Span outputs) noexcept nogil:
    return Span(taps.first_indices[outputs.begin], taps.first_indices[outputs.end - 1] + taps.tap_count)


cdef inline Py_ssize_t get_column_bytes(Py_ssize_t column_count, Py_ssize_t vector_bytes) noexcept nogil:
    """Return the size of a buffer of columns. A row's last vector and the transposition each add a tile."""
    return (column_count + 2 * vector_bytes) * vector_bytes


cdef inline Py_ssize_t get_row_stride(const PanelCapacity* capacity, bint is_fixed_point) noexcept nogil:
    """Return the bytes per row of results and its last vector: an odd number of cache lines, against conflicts."""
    return ((capacity.output_columns * (2 if is_fixed_point else 4) + 191) // 64 | 1) * 64


cdef inline Py_ssize_t get_scratch_bytes(const ImageResize* job, Py_ssize_t vector_bytes) noexcept nogil:
    cdef bint is_fixed_point = job.intermediate_bits > 0
    return (
        get_column_bytes(job.capacity.input_columns, vector_bytes)
        + get_column_bytes(job.capacity.output_columns, vector_bytes)
        + (job.capacity.rows + job.is_horizontal_first) * get_row_stride(&job.capacity, is_fixed_point))
