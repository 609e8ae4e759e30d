"""The ukernels that reduce one axis by long windows, and those that store rows for the epilogues."""

from libc.math cimport INFINITY, pow
from libc.stdint cimport int64_t

from migx.geometry.taps cimport Taps
from migx.kernels.runtime.tensor cimport CACHE_LINE
from migx.kernels.separable.kernel_api cimport VAN_HERK_VECTORS, AxisReduction, AxisView, KernelTableHolder, get_address
from migx.kernels.simd.reduce_op cimport ReduceOp

include "../simd/convert.pxi"
include "../simd/reduce.pxi"
include "ukernels/row_prefetch.pxi"
include "ukernels/box_reduce.pxi"
include "ukernels/van_herk.pxi"
include "ukernels/store_rows.pxi"


def fill_kernel_table(KernelTableHolder holder):
    holder.table.reduce_box = reduce_box
    holder.table.reduce_contiguous = reduce_contiguous
    holder.table.reduce_van_herk = reduce_van_herk
    holder.table.store_row = store_row
    holder.table.store_indices = store_indices
    holder.table.store_roots = store_roots
    holder.table.has_nan = has_nan
    holder.table.add_row = add_row
