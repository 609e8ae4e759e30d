"""Validation of a run's feeds against the program's parameters."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from migx.arrays import as_array
from migx.dtypes import Array
from migx.errors import DTypeError, ProgramError, ShapeError, format_value
from migx.shape import OPAQUE, Shape, format_dims


def validate_feeds(parameters: Mapping[str, Shape], feeds: Any) -> list[Array]:
    """Check `feeds` against the shapes of `parameters`, and return them as arrays in parameter order."""
    if type(feeds) is not dict and not isinstance(feeds, Mapping):
        raise DTypeError(f"run: expected a dict from parameter names to arrays, got {format_value(type(feeds))}")
    if feeds.keys() != parameters.keys():
        missing = [f"{name!r} is missing" for name in parameters if name not in feeds]
        unexpected = [f"{format_value(name)} is unknown" for name in feeds if name not in parameters]
        raise ProgramError(f"run: expected the parameters {list(parameters)}, but {' and '.join(missing + unexpected)}")
    bindings: dict[str, tuple[int, str]] = {}
    return [_validate_feed(name, shape, feeds[name], bindings) for name, shape in parameters.items()]


def _validate_feed(name: str, shape: Shape, value: Any, bindings: dict[str, tuple[int, str]]) -> Array:
    """Return `value` as an array of `shape`. `bindings` maps each symbolic size to its value and its parameter."""
    array = value
    if shape is OPAQUE:
        return value
    if type(value) is not np.ndarray or not value.flags.aligned or value.dtype != shape.dtype:
        array = _convert_feed(f"run: parameter {name!r}", shape, value)
    sizes, actual_sizes = shape.lens, array.shape
    if actual_sizes == sizes:
        return array
    is_match = len(actual_sizes) == len(sizes)
    for axis, size in enumerate(sizes if is_match else ()):
        actual_size = actual_sizes[axis]
        if isinstance(size, str) and is_match:
            bound_size, bound_by = bindings.setdefault(size, (actual_size, name))
            if bound_size != actual_size:
                raise ShapeError(
                    f"run: the size {size!r} is {bound_size} in parameter {bound_by!r} but {actual_size} in {name!r}"
                )
        elif size is not None and size != actual_size:
            is_match = False
    if not is_match:
        raise ShapeError(f"run: parameter {name!r}: expected shape {format_dims(shape.lens)}, got {array.shape}")
    return array


def _convert_feed(label: str, shape: Shape, value: Any) -> Array:
    """Convert `value` to `shape.dtype`. Only Python numbers, and integer arrays whose values fit, are cast."""
    array = as_array(value, label)
    is_untyped = isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic)
    if is_untyped and array.shape == (0,) and shape.ndim > 1:
        array = array.reshape(0, *(size if isinstance(size, int) else 0 for size in shape.lens[1:]))
    if array.dtype == shape.dtype:
        return array
    if shape.dtype.kind in "iu" and array.dtype.kind in "iu" and array.size:
        limits = np.iinfo(shape.dtype)
        if not limits.min <= int(array.min()) <= int(array.max()) <= limits.max:
            raise DTypeError(f"{label}: got {array.dtype} values that do not fit in {shape.dtype}")
    elif array.size and not (is_untyped and shape.dtype.kind not in "iub"):
        raise DTypeError(f"{label}: expected type {shape.dtype}, got {array.dtype}")
    return array.astype(shape.dtype)
