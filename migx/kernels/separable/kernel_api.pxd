"""The interface of the separable ukernels. Resize and pooling consist of reductions of one axis by a table of taps."""

from migx.constants cimport DTypeCode
from migx.geometry.taps cimport Taps
from migx.kernels.runtime.tensor cimport Rescaling
from migx.kernels.simd.reduce_op cimport ReduceOp

cdef enum:
    MAX_FUSED_TAPS = 4  # along either axis of a fused kernel
    MAX_STRIDE1_TAPS = 7  # the same for `fused_stride1`
    MAX_SLIDING_STRIDE = 4  # horizontally, for `fused_sliding`
    VAN_HERK_VECTORS = 4  # vectors that `reduce_van_herk` processes together

# A 3-D view (outer, axis, inner). It has a row per outer index; a pixel is `inner_size` contiguous elements.
cdef struct AxisView:
    char* data
    DTypeCode dtype
    Py_ssize_t itemsize, outer_stride, axis_stride  # in bytes
    Py_ssize_t index_plane_offset  # bytes from a value to its ARGMAX index; 0 if there are no indices

# The geometry of a stage's windows, for the ukernels that do not read it from each tap.
cdef struct WindowParams:
    Py_ssize_t tap_step, max_tap_count
    Py_ssize_t phase_count  # outputs this far apart read the same inputs modulo `tap_step`
    const char* input_weights  # of the compute dtype
    char* scratch
    Py_ssize_t kernel_size, stride, start  # sliding window i begins at `start + i * stride`, padding included

# The index tensor of an ARGMAX: int64, with the same layout as the values.
cdef struct IndexOutput:
    char* data
    Py_ssize_t first_index, channel_stride  # `first_index + channel * channel_stride` is added to each index

cdef struct AxisReduction:
    ReduceOp op
    Taps taps
    AxisView input, output
    Py_ssize_t outer_size  # rows
    Py_ssize_t input_size  # pixels per input row
    Py_ssize_t inner_size  # elements per pixel
    Py_ssize_t index_stride  # of ARGMAX indices, between adjacent input pixels
    const WindowParams* windows
    bint is_input_cached  # the input is in scratch, or small
    const IndexOutput* index_output  # for a fused kernel; NULL if the indices go to `output.index_plane_offset`

cdef enum LoadFormat:
    WIDENED  # each lane holds one element, converted to the compute dtype
    PACKED  # the vector holds unconverted bytes, and so spans more inputs
    BYTE_COPY  # both input and output are unconverted bytes

# Taps rearranged for vectors that run along the reduced axis. A chunk describes one vector of outputs.
cdef struct PermuteTable:
    char* data
    Py_ssize_t chunk_count  # 0 if the taps lie too far apart: the rows are then transposed into `data`
    Py_ssize_t capacity_bytes
    Py_ssize_t merged_row_count  # adjacent short rows that are processed as one
    LoadFormat load_format
    bint uses_two_vectors  # some chunk reads two input vectors

# A loop around the rows of `nearest_copy`. Output i reads input `indices[i]`, or input i if `indices` is NULL.
cdef struct OuterLoop:
    Py_ssize_t count, input_stride, output_stride
    const int* indices

# The outer axis of `vertical` counts planes, and its `inner_size` is the length of an input row.
cdef struct FusedReduction:
    const AxisReduction* vertical
    const AxisReduction* horizontal  # of one row
    const PermuteTable* table  # of `horizontal`

ctypedef void (*ReduceFunction)(const AxisReduction*) noexcept nogil
ctypedef bint (*FusedFunction)(FusedReduction) noexcept nogil
ctypedef void (*StoreRowFunction)(const char*, char*, DTypeCode, Py_ssize_t, Py_ssize_t) noexcept nogil

# If a block's shape or values rule the selected kernel out, STAGES runs instead, with bit-identical results.
cdef enum KernelId:
    STAGES  # one stage after another, through scratch
    NEAREST_COPY
    STRIDED_WINDOWS
    FUSED_STRIDE1
    FUSED_SLIDING
    FUSED_HORIZONTAL_FIRST
    FUSED_VERTICAL_FIRST
    FUSED_CHANNELS_LAST
    FUSED_ARGMAX
    FUSED_ARGMAX_CHANNELS_LAST
    KERNEL_COUNT

cdef struct KernelTable:
    Py_ssize_t lane_count, itemsize
    DTypeCode dtype
    bint is_specialized  # the build has the variants that are slowest to compile
    ReduceFunction reduce_vertical, reduce_box, reduce_contiguous, reduce_van_herk
    bint (*reduce_strided)(const AxisReduction*) noexcept nogil  # only in the AVX2 build
    void (*reduce_horizontal)(const AxisReduction*, const PermuteTable*, ReduceFunction) noexcept nogil
    void (*build_permute_table)(const AxisReduction*, PermuteTable*) noexcept nogil
    void (*build_shuffle_table)(const AxisReduction*, PermuteTable*) noexcept nogil
    void (*nearest_copy)(const OuterLoop*, const AxisReduction*, const PermuteTable*) noexcept nogil
    FusedFunction fused[KERNEL_COUNT]  # by KernelId
    bint (*clear_invalid_flag)() noexcept nogil
    bint (*test_invalid_flag)() noexcept nogil
    StoreRowFunction store_row
    int (*store_roots)(const char*, char*, DTypeCode, Py_ssize_t, Py_ssize_t, int, Rescaling) noexcept nogil
    void (*store_indices)(const char*, char*, Py_ssize_t, Py_ssize_t, Py_ssize_t, Py_ssize_t) noexcept nogil
    bint (*has_nan)(const char*, Py_ssize_t) noexcept nogil
    void (*add_row)(const char*, const char*, Py_ssize_t, char*, Py_ssize_t) noexcept nogil


cdef class KernelTableHolder:
    cdef KernelTable table


cdef KernelTable get_kernel_table(compute_dtype) except *


cdef inline char* get_address(const AxisView* view, Py_ssize_t i, Py_ssize_t j, Py_ssize_t k) noexcept nogil:
    """Return the address of `view[i, j, k]`, indexed by the outer, the reduced and the inner axis."""
    return view.data + i * view.outer_stride + j * view.axis_stride + k * view.itemsize


cdef inline Py_ssize_t get_input_index(const OuterLoop* loop, Py_ssize_t output_index) noexcept nogil:
    return loop.indices[output_index] if loop.indices else output_index


cdef inline bint has_shifted_taps(const Taps* taps, Py_ssize_t output_index, Py_ssize_t shift) noexcept nogil:
    """Whether the taps of `output_index` are those of the previous output, with `shift` added to their indices."""
    cdef Py_ssize_t k, stride = taps.max_tap_count
    if output_index >= taps.output_count or taps.counts[output_index] != taps.counts[output_index - 1]:
        return False
    for k in range(output_index * stride, output_index * stride + taps.counts[output_index]):
        if taps.indices[k] != taps.indices[k - stride] + shift or taps.weights[k] != taps.weights[k - stride]:
            return False
    return True


cdef inline bint has_empty_window(const AxisReduction* reduction) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(reduction.taps.output_count):
        if not reduction.taps.counts[i]:
            return True
    return False


cdef inline Py_ssize_t compute_transpose_bytes(
    Py_ssize_t lane_count, Py_ssize_t itemsize, Py_ssize_t input_size, Py_ssize_t output_size, Py_ssize_t inner_size,
) noexcept nogil:
    """Bytes for `lane_count` transposed rows of inputs, outputs and indices. A larger permute table is slower."""
    return ((input_size + 2 * output_size) * inner_size + 12 * lane_count) * lane_count * itemsize
