"""Loads and stores between a tensor's type and the type of the arithmetic."""

import triton
import triton.language as tl


@triton.jit
def convert_result(total, dtype: tl.constexpr):
    """Integers are rounded to even, and saturated."""
    if dtype.is_int() and total.dtype.is_floating():
        total = tl.minimum(tl.maximum(total, dtype.get_int_min_value()), dtype.get_int_max_value())
        total = (total + 12582912.0) - 12582912.0  # 1.5 * 2**23
    return total.to(dtype)


@triton.jit
def load_float(pointers, mask, dtype: tl.constexpr):
    """Masked elements are 0."""
    values = tl.load(pointers, mask, 0)
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values.to(dtype)


@triton.jit
def store_float(pointers, values, mask):
    """In an integer type, a NaN becomes the minimum, as on the CPU."""
    if pointers.dtype.element_ty != tl.float64:
        values = values.to(tl.float32)
    if pointers.dtype.element_ty.is_int():
        values = tl.where(values == values, values, float("-inf"))
    tl.store(pointers, convert_result(values, pointers.dtype.element_ty), mask)
