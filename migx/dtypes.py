"""The supported dtypes."""

import functools
from typing import Any

import numpy as np
import numpy.typing as npt

from migx.constants import DTypeCode
from migx.errors import DTypeError, format_choice_error
from migx.extras import import_extra

Array = npt.NDArray[Any]
DType = np.dtype[Any]

FLOAT_DTYPES = ("float32", "float64", "float16", "bfloat16")
SMALL_INTEGER_DTYPES = ("uint8", "int8", "uint16", "int16")
INTEGER_DTYPES = (*SMALL_INTEGER_DTYPES, "uint32", "int32", "uint64", "int64")
NUMERIC_DTYPES = (*FLOAT_DTYPES, *INTEGER_DTYPES)
AVERAGED_DTYPES = (*FLOAT_DTYPES, *SMALL_INTEGER_DTYPES)  # those of which kernels compute weighted sums
ALL_DTYPES = (*NUMERIC_DTYPES, "bool")
_DTYPE_CODES = {name: int(DTypeCode[name.upper()]) for name in NUMERIC_DTYPES} | {"bool": int(DTypeCode.UINT8)}

INT32_MAX = (1 << 31) - 1  # kernels index the elements of an axis with 32 bits
MAX_FLOAT32_TERMS = 512  # the longest uncompensated float32 sum that meets the documented accuracy

FLOAT32, FLOAT64, INT64, UINT8 = map(np.dtype, ("float32", "float64", "int64", "uint8"))


@functools.lru_cache(maxsize=64)
def get_dtype_name(dtype: DType) -> str:
    """Return `dtype.name`, cached: NumPy recomputes it on each access, which takes longer than a small kernel."""
    return dtype.name


def as_dtype(value: Any, label: str = "dtype") -> DType:
    """Convert `value` to a supported dtype in native byte order. `label` prefixes errors."""
    if isinstance(value, str) and value == "bfloat16":
        value = import_extra("ml_dtypes", "bfloat16").bfloat16
    try:
        dtype = None if value is None else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or get_dtype_name(dtype) not in ALL_DTYPES:
        raise DTypeError(format_choice_error(label, value if dtype is None else str(dtype), ALL_DTYPES))
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def get_dtype_code(dtype: DType) -> int:
    """Return the `DTypeCode` that kernels use for `dtype`."""
    return _DTYPE_CODES[get_dtype_name(dtype)]


def get_coordinate_dtype(dtype: DType) -> DType:
    """Return the dtype in which coordinates or scores of `dtype` are processed."""
    return FLOAT32 if dtype == FLOAT32 or dtype.itemsize < 4 else FLOAT64


def get_accumulator_dtype(dtype: DType) -> DType:
    """Return the dtype in which values of `dtype` are summed."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32
