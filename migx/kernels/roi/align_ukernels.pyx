"""The inner loops of RoiAlign and its gradient."""

from libc.string cimport memset

from migx.arithmetic cimport ceil_div, round_up
from migx.constants cimport RoiMode
from migx.geometry.roi_table cimport MAX_LIVE_ROWS, Box, get_end_tap
from migx.geometry.taps cimport Taps, slice_taps
from migx.kernels.roi.boxes cimport (
    MAX_PLANAR_CHANNELS, DirtyRange, RoiParams, RoiScratch, get_column_count, get_end_row, get_first_row, load_box,
    partition_roi_scratch, prefetch_tables,
)
from migx.kernels.runtime.executor cimport Region, Vertex
from migx.kernels.runtime.tensor cimport CACHE_LINE, Tensor
from migx.kernels.simd.reduce_op cimport ReduceOp

include "../simd/convert.pxi"
include "../simd/reduce.pxi"
include "ukernels/row_cache.pxi"
include "ukernels/sample_argmax.pxi"
include "ukernels/forward.pxi"
include "ukernels/backward.pxi"
include "ukernels/backward_planar.pxi"

functions = {"forward": <size_t>run_forward, "backward": <size_t>run_grad, "backward_planar": <size_t>run_planar_grad}
