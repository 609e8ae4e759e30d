"""The fused ukernels, which reduce two axes at once, that are compiled for every compute dtype."""

from migx.arithmetic cimport ceil_div, round_up
from migx.geometry.taps cimport Taps, slice_taps
from migx.kernels.runtime.tensor cimport CACHE_LINE
from migx.kernels.separable.kernel_api cimport (
    MAX_FUSED_TAPS, MAX_SLIDING_STRIDE, MAX_STRIDE1_TAPS, AxisReduction, FusedReduction, IndexOutput, KernelId,
    KernelTableHolder, PermuteTable, WindowParams, get_address, has_empty_window,
)
from migx.kernels.simd.reduce_op cimport ReduceOp

include "../simd/convert.pxi"
include "../simd/reduce.pxi"
include "ukernels/row_prefetch.pxi"
include "ukernels/permute_chunk.pxi"
include "ukernels/fused_common.pxi"
include "ukernels/fused_horizontal_first.pxi"
include "ukernels/fused_channels_last.pxi"
include "ukernels/fused_argmax.pxi"
include "ukernels/fused_sliding.pxi"
include "ukernels/strided_windows.pxi"


def fill_kernel_table(KernelTableHolder holder):
    holder.table.clear_invalid_flag, holder.table.test_invalid_flag = v.clear_invalid_flag, v.test_invalid_flag
    holder.table.fused[<int>KernelId.FUSED_HORIZONTAL_FIRST] = fused_horizontal_first
    holder.table.fused[<int>KernelId.FUSED_CHANNELS_LAST] = fused_channels_last
    holder.table.fused[<int>KernelId.FUSED_ARGMAX] = fused_argmax
    holder.table.fused[<int>KernelId.FUSED_ARGMAX_CHANNELS_LAST] = fused_argmax_channels_last
    if VECTOR_BYTES < 64 and not v.IS_INTEGER_BUILD:
        holder.table.fused[<int>KernelId.FUSED_SLIDING] = fused_sliding
    if VECTOR_BYTES == 32:
        holder.table.reduce_strided = reduce_strided
