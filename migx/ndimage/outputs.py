"""SciPy's rules for the `output` argument: its dtype, complex values, and rounding."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from migx.dtypes import FLOAT32, FLOAT64, Array, DType
from migx.errors import ArgumentError


class ScipyError(ArgumentError, RuntimeError):
    """An invalid argument, for which SciPy raises `RuntimeError`."""


def as_input(name: str, value: Any) -> Array:
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise ScipyError(f"{name}: input: expected numbers, got type {array.dtype}")
    return array


def select_float_dtype(*dtypes: DType) -> DType:
    """Return float32 if it represents every value of `dtypes`. A boolean result is truncated, which needs float64."""
    return FLOAT32 if all(dtype.kind != "b" and np.can_cast(dtype, FLOAT32) for dtype in dtypes) else FLOAT64


def convert_result(values: Array, dtype: DType) -> Array:
    """Round ties away from zero and saturate for an integer `dtype`, and truncate for bool."""
    if values.dtype == dtype or dtype.kind == "f":
        return values.astype(dtype, copy=False)
    values = values.astype(select_float_dtype(values.dtype, dtype), copy=False)
    if dtype.kind == "b":
        return np.abs(values) >= 1
    # SciPy adds 0.5 in float64. In float32, that sum would round 0.49999997 up to 1.
    half = np.nextafter(np.float32(0.5), 0) if values.dtype == FLOAT32 else 0.5
    rounded = values + (half if dtype.kind == "u" else np.copysign(half, values))
    limits = np.iinfo(dtype)
    with np.errstate(invalid="ignore"):
        return rounded.clip(limits.min, np.nextafter(values.dtype.type(limits.max + 1), 0), rounded).astype(dtype)


def produce_output(
    name: str, x: Array, output: Any, shape: tuple[int, ...], cval: Any, compute: Callable[[Array, float, DType], Array]
) -> Array:
    """Return `compute(x, cval, dtype)` as `output` specifies, computing each part of a complex `x` by itself."""
    is_array = output is not None and not isinstance(output, type | np.dtype | str)
    dtype = np.asarray(output).dtype if is_array else np.dtype(x.dtype.name if output is None else output)
    if is_array and np.shape(output) != shape:
        raise ScipyError(f"{name}: output: expected shape {shape}, got {np.shape(output)}")
    if x.dtype.kind == "c" and dtype.kind != "c" and not is_array and not isinstance(output, str):
        warnings.warn("promoting specified output dtype to complex", stacklevel=4)
        dtype = np.promote_types(dtype, np.complex64)
    if dtype.kind not in ("c" if x.dtype.kind == "c" else "biuf"):
        raise ScipyError(f"{name}: output: expected a {'complex' if x.dtype.kind == 'c' else 'real'} type, got {dtype}")
    if 0 in shape:
        result = np.empty(shape, dtype)
    elif not x.size:  # every position lies outside
        result = (
            np.full(shape, cval, dtype) if dtype.kind == "c" else convert_result(np.full(shape, cval, FLOAT64), dtype)
        )
    elif dtype.kind == "c":
        result, part_dtype = np.empty(shape, dtype), np.finfo(dtype).dtype
        result.real = compute(x.real, float(np.real(cval)), part_dtype)
        result.imag = compute(x.imag, float(np.imag(cval)), part_dtype)
    else:
        result = compute(x, float(cval), dtype if dtype.isnative else dtype.newbyteorder("="))
    if not is_array:
        return np.asarray(result, dtype, "C")
    (output := np.asarray(output))[...] = result  # not in place, since `output` may be the input
    return output
