"""The ukernels that reduce one axis by a table of taps."""

from libc.stdint cimport uint8_t, uint16_t
from libc.string cimport memset

from migx.arithmetic cimport round_up
from migx.geometry.axis_table cimport Span
from migx.geometry.taps cimport Taps, slice_taps
from migx.kernels.runtime.tensor cimport CACHE_LINE, encode_square
from migx.kernels.separable.kernel_api cimport (
    MAX_STRIDE1_TAPS, AxisReduction, AxisView, KernelTableHolder, LoadFormat, PermuteTable, ReduceFunction,
    compute_transpose_bytes, get_address, has_shifted_taps,
)
from migx.kernels.simd.reduce_op cimport ReduceOp

include "../simd/convert.pxi"
include "../simd/reduce.pxi"
include "ukernels/row_prefetch.pxi"
include "ukernels/permute_chunk.pxi"
include "ukernels/overlapping_sum.pxi"
include "ukernels/vertical.pxi"
include "ukernels/permute_table.pxi"
include "ukernels/horizontal.pxi"


def fill_kernel_table(KernelTableHolder holder):
    holder.table.lane_count = LANES
    holder.table.itemsize = sizeof(compute_t)
    holder.table.dtype = get_compute_dtype()
    holder.table.is_specialized = is_float32_avx_build()
    holder.table.reduce_vertical = reduce_vertical
    holder.table.reduce_horizontal = reduce_horizontal
    holder.table.build_permute_table = build_permute_table
