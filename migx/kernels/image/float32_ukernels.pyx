"""The image ukernel. For each panel it reduces the rows, transposes, reduces the columns, and transposes back."""

from libc.limits cimport INT_MAX
from libc.stdlib cimport labs
from libc.string cimport memset

from migx.arithmetic cimport ceil_div, round_up
from migx.geometry.axis_table cimport Span
from migx.kernels.image.params cimport (
    RESULT_FRACTION_BITS, ImageResize, ImageTaps, ImageView, get_column_bytes, get_row_stride, get_tap_span,
)
from migx.kernels.simd.reduce_op cimport ReduceOp

include "../simd/convert.pxi"
include "../simd/reduce.pxi"
include "ukernels/panel.pxi"
include "ukernels/epilogue.pxi"
include "ukernels/fixed_point.pxi"
include "ukernels/floating_point.pxi"


cdef inline Span select_rows(const ImageResize* job, Py_ssize_t begin) noexcept nogil:
    """Return the rows of a panel: one for each lane, or if horizontal-first as many as have room for their inputs."""
    cdef Span rows = Span(begin, begin + 1)
    if not job.is_horizontal_first:
        return Span(begin, min(job.rows.end, begin + (GROUP_ROWS if job.intermediate_bits else LANES)))
    cdef Py_ssize_t max_first_index = job.row_taps.first_indices[begin] + job.capacity.rows - job.row_taps.tap_count
    while rows.end < job.rows.end and job.row_taps.first_indices[rows.end] <= max_first_index:
        rows.end += 1
    return rows


cdef void resize_image(const ImageResize* job, char* scratch) noexcept nogil:
    cdef Py_ssize_t width
    cdef Panel panel
    panel.input_columns, panel.channels.end = scratch, 0
    panel.output_columns = panel.input_columns + get_column_bytes(job.capacity.input_columns, VECTOR_BYTES)
    panel.results = panel.output_columns + get_column_bytes(job.capacity.output_columns, VECTOR_BYTES)
    panel.result_stride = get_row_stride(&job.capacity, job.intermediate_bits > 0)
    if not job.row_taps:
        memset(panel.results, 0, panel.result_stride)
    while panel.channels.end < job.channel_count:
        select_channels(job, &panel, panel.channels.end)
        width, panel.rows.end = select_width(job, &panel), job.rows.begin
        while panel.rows.end < job.rows.end:
            panel.rows, panel.columns.end = select_rows(job, panel.rows.end), job.columns.begin
            while panel.columns.end < job.columns.end:
                select_columns(job, &panel, Span(panel.columns.end, min(panel.columns.end + width, job.columns.end)))
                if not job.row_taps:
                    store_results(job, &panel, DTypeCode.INT16, panel.rows, panel.results, 0)
                elif job.intermediate_bits:
                    resize_fixed_point_panel(job, &panel)
                else:
                    resize_floating_point_panel(job, &panel)


address = <size_t>resize_image
vector_bytes = VECTOR_BYTES
