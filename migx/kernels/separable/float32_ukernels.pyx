"""The ukernels that are compiled only for the compute dtype float32."""

from migx.arithmetic cimport ceil_div
from migx.geometry.axis_table cimport Span
from migx.geometry.taps cimport Taps
from migx.kernels.runtime.tensor cimport CACHE_LINE
from migx.kernels.separable.kernel_api cimport (
    MAX_FUSED_TAPS, MAX_STRIDE1_TAPS, AxisReduction, FusedReduction, KernelId, KernelTableHolder, LoadFormat, OuterLoop,
    PermuteTable, get_address, get_input_index, has_empty_window, has_shifted_taps,
)
from migx.kernels.simd.reduce_op cimport ReduceOp

include "../simd/convert.pxi"
include "../simd/reduce.pxi"
include "ukernels/row_prefetch.pxi"
include "ukernels/permute_chunk.pxi"
include "ukernels/fused_common.pxi"
include "ukernels/fused_vertical_first.pxi"
include "ukernels/fused_stride1.pxi"
include "ukernels/nearest_copy.pxi"


def fill_kernel_table(KernelTableHolder holder):
    holder.table.fused[<int>KernelId.FUSED_VERTICAL_FIRST] = fused_vertical_first
    holder.table.nearest_copy = nearest_copy
    holder.table.build_shuffle_table = build_shuffle_table
    if VECTOR_BYTES == 64:
        holder.table.fused[<int>KernelId.FUSED_STRIDE1] = fused_stride1
