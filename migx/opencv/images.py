"""OpenCV's rules for `src`, `dsize` and `dst`."""

from typing import Any

import numpy as np

from migx.arrays import as_array
from migx.dtypes import Array
from migx.errors import ArgumentError, ShapeError
from migx.ops.attributes import integer, sequence_of

_check_integer = integer()
_check_sizes = sequence_of(_check_integer)


def as_rows(value: Any, label: str) -> Array:
    """An array of one axis is a single row."""
    array = as_array(value, label)
    return array[None] if array.ndim == 1 else array


def as_image(name: str, src: Any) -> Array:
    """A single channel loses its axis, and int64 becomes int32 if every value fits."""
    image = as_rows(src, name)
    if image.ndim not in (2, 3) or not image.size:
        raise ShapeError(f"{name}: src: expected a non-empty (H, W) or (H, W, C) image, got shape {image.shape}")
    if image.itemsize == 8 and image.dtype.kind == "i" and np.array_equal(narrowed := image.astype(np.int32), image):
        image = narrowed
    return image[:, :, 0] if image.shape[-1] == 1 and image.ndim == 3 else image


def parse_dsize(name: str, dsize: Any) -> tuple[int, ...]:
    """Return (width, height), or () if `dsize` is None or has a side that is not positive."""
    if len(size := (0, 0) if dsize is None else _check_sizes(f"{name}: dsize", dsize)) != 2:
        raise ArgumentError(f"{name}: dsize: expected (width, height), got {size}")
    return size if min(size) > 0 else ()


def parse_flags(label: str, flags: Any, default: int) -> int:
    """OpenCV takes None for the `default` of an integer parameter."""
    return flags if type(flags) is int else default if flags is None else _check_integer(label, flags)


def matches_result(dst: Any, result: Array) -> bool:
    return isinstance(dst, np.ndarray) and dst.dtype == result.dtype and dst.shape in (result.shape, (*result.shape, 1))


def store_result(result: Array, dst: Any) -> Array:
    """Copy `result` to `dst`, which may be `src`, if that has its shape and dtype. OpenCV ignores any other `dst`."""
    if dst is None or not matches_result(dst, result):
        return np.ascontiguousarray(result)
    dst[...] = result.reshape(dst.shape)
    return dst
