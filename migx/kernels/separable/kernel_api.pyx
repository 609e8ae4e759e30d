"""Loads the function pointers of the separable ukernels, for the selected instruction set."""

from migx.dtypes import FLOAT32
from migx.kernels.runtime import isa

cdef dict kernel_tables = {}  # by instruction set and compute dtype


cdef KernelTable get_kernel_table(compute_dtype) except *:
    cdef KernelTableHolder holder = kernel_tables.get((isa.current, compute_dtype))
    if holder is None:
        holder = KernelTableHolder()
        for name in ("float32", "stage", "window", "fused"):
            dtype = FLOAT32 if name == "float32" else compute_dtype
            isa.load_ukernels(f"separable.{name}", dtype).fill_kernel_table(holder)
        kernel_tables[isa.current, compute_dtype] = holder
    return holder.table


cdef class KernelTableHolder:
    """Passes a KernelTable through Python calls."""
