"""Scattered sums in 64-bit fixed point, which do not depend on the order of their terms.

A term is a product of two factors. Each image has an exponent for each factor, which normalizes it to less than 4.
A sum is one word for float32. For float64, a second word, `low_offset` words later, sums the terms' remainders.
Terms are multiples of 4, so additions commute with setting the two lowest bits, which record the terms that are not
finite: bit 0 for +inf, bit 1 for -inf, and both for NaN.
"""

import triton
import triton.language as tl

from migx.gpu.kernels.floats import load_float, store_float

SUM_BITS = 57  # 63, less 2 flags and the 4 integer bits of a term; the fraction and the count of terms share them
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def make_power_of_two(exponent, dtype: tl.constexpr):
    if dtype.is_fp64():
        power = ((exponent.to(tl.int64) + 1023) << 52).to(tl.float64, bitcast=True)
    else:
        power = ((exponent.to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True)
    return power


@triton.jit
def load_exponent(pointer, dtype: tl.constexpr):
    """Return an exponent from `find_exponents`, clamped so that its power of two and the inverse are both normal."""
    bias = 1023 if dtype.is_fp64() else 127
    return tl.minimum(tl.maximum(tl.load(pointer) - bias, 1 - bias), bias - 1)


@triton.jit(do_not_specialize=["exponents", "image_size"])
def find_exponents(factors, exponents, image_size, DTYPE: tl.constexpr, BLOCK_SIZE: tl.constexpr):
    """Raise each of `exponents` to the largest biased exponent, in DTYPE, of the finite `factors` of its image."""
    block_count = tl.cdiv(image_size.to(tl.int64), BLOCK_SIZE)
    image, indices = tl.program_id(0) // block_count, tl.program_id(0) % block_count * BLOCK_SIZE
    indices += tl.arange(0, BLOCK_SIZE)
    magnitudes = tl.abs(load_float(factors + image * image_size + indices, indices < image_size, DTYPE))
    maximum = tl.max(tl.where(magnitudes < INFINITY, magnitudes, 0.0))
    if DTYPE.is_fp64():
        exponent = maximum.to(tl.int64, bitcast=True) >> 52
    else:
        exponent = maximum.to(tl.int32, bitcast=True).to(tl.int64) >> 23
    tl.atomic_max(exponents + image, exponent, sem="relaxed")


@triton.jit
def add_terms(sums, low_offset, terms, fraction_bits, mask):
    """Add normalized `terms` to the words at `sums`, which may repeat."""
    unit = make_power_of_two(fraction_bits, terms.dtype)
    is_finite = tl.abs(terms) < INFINITY
    scaled = tl.where(is_finite, terms, 0.0) * unit
    high = scaled.to(tl.int64)
    tl.atomic_add(sums, high << 2, mask, sem="relaxed")
    if terms.dtype.is_fp64():
        tl.atomic_add(sums + low_offset, ((scaled - high.to(tl.float64)) * unit).to(tl.int64), mask, sem="relaxed")
    flags = tl.where(terms > 0, 1, tl.where(terms < 0, 2, 3)).to(tl.int64)
    tl.atomic_or(sums, flags, mask & ~is_finite, sem="relaxed")


@triton.jit(do_not_specialize=["exponents", "scale_exponents", "low_offset", "image_size", "fraction_bits"])
def convert_sums(
    sums, exponents, scale_exponents, results, low_offset, image_size, fraction_bits,
    DTYPE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """Store `sums` as floats. `scale_exponents` is None if the second factor was not normalized."""
    block_count = tl.cdiv(image_size.to(tl.int64), BLOCK_SIZE)
    image, indices = tl.program_id(0) // block_count, tl.program_id(0) % block_count * BLOCK_SIZE
    indices += tl.arange(0, BLOCK_SIZE)
    offsets, mask = image * image_size + indices, indices < image_size
    words, resolution = tl.load(sums + offsets, mask, 0), make_power_of_two(-fraction_bits, DTYPE)
    total = (words >> 2).to(DTYPE)
    if DTYPE.is_fp64():
        total += tl.load(sums + low_offset + offsets, mask, 0).to(DTYPE) * resolution
    exponent = load_exponent(exponents + image, DTYPE)
    if scale_exponents is not None:
        exponent += load_exponent(scale_exponents + image, DTYPE)
    half = exponent >> 1  # the whole power may be out of range
    total = total * resolution * make_power_of_two(half, DTYPE) * make_power_of_two(exponent - half, DTYPE)
    total += tl.where((words & 1) != 0, INFINITY, 0.0) - tl.where((words & 2) != 0, INFINITY, 0.0)
    store_float(results + offsets, total, mask)
