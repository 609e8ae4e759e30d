# Shared by the fused kernels. Each one reduces the rows and columns of a block with no intermediate buffer, and its
# result is bit-identical to that of the two separate stages. It returns False if those stages must run instead.
#
# Maxima ignore NaN, so the caller tests the CPU's invalid flag.
# A strip of a permute table is one repeat of a chunk, over consecutive rows.

from libc.math cimport INFINITY

cdef struct OutputRow:
    const char* inputs[MAX_FUSED_TAPS]  # the input rows that it reads
    char* output
    compute_t weights[MAX_FUSED_TAPS]

# The lanes that lie within the row, of a strip's two input vectors and of its output vector.
cdef struct LaneCounts:
    Py_ssize_t low_count, high_count, output_count


cdef inline LaneCounts count_valid_lanes(
    bint is_full_vector, const AxisReduction* horizontal, Py_ssize_t input_offset, Py_ssize_t output_offset,
) noexcept nogil:
    cdef Py_ssize_t readable_count = horizontal.input_size * horizontal.inner_size - input_offset
    return LaneCounts(
        clamp_lane_count(is_full_vector, readable_count), clamp_lane_count(is_full_vector, readable_count - LANES),
        clamp_lane_count(is_full_vector, horizontal.taps.output_count * horizontal.inner_size - output_offset))


cdef inline void build_output_row(
    const AxisReduction* vertical, Py_ssize_t plane, Py_ssize_t row_index, OutputRow* row,
) noexcept nogil:
    cdef Py_ssize_t k, first_tap = row_index * vertical.taps.max_tap_count
    row.output = get_address(&vertical.output, plane, row_index, 0)
    for k in range(vertical.taps.counts[row_index]):
        row.inputs[k] = get_address(&vertical.input, plane, vertical.taps.indices[first_tap + k], 0)
        row.weights[k] = <compute_t>vertical.taps.weights[first_tap + k]


cdef inline vec splat_identity(ReduceOp op) noexcept nogil:
    return v.splat(0 if op == ReduceOp.SUM else <compute_t>-INFINITY)
