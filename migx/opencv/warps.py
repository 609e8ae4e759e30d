"""OpenCV's warps. Parameters have OpenCV's names."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from migx.arrays import as_array
from migx.device.cache_key import get_or_create_operator
from migx.dtypes import FLOAT64, NUMERIC_DTYPES, Array, get_accumulator_dtype, get_dtype_name
from migx.errors import ArgumentError, DTypeError, ShapeError, format_value
from migx.functional.dispatch import OperatorCall, dispatch_call
from migx.functional.warp import parse_border_value
from migx.opencv.flags import (
    BORDER_CONSTANT,
    BORDER_TRANSPARENT,
    INTER_CUBIC,
    INTER_LANCZOS4,
    INTER_LINEAR,
    INTER_NEAREST,
    WARP_INVERSE_MAP,
    WARP_RELATIVE_MAP,
)
from migx.opencv.images import as_image, as_rows, matches_result, parse_dsize, parse_flags, store_result
from migx.ops import Remap, Warp

MODES = ("nearest", "linear", "cubic", "linear", "lanczos4")  # by flag; a warp takes INTER_AREA for linear
BORDER_MODES = ("constant", "replicate", "reflect", "wrap", "mirror")
INTERPOLATION_MASK = 7
FRACTION_COUNT = 32  # of each axis, in a fixed-point map


def warpAffine(
    src: Any, M: Any, dsize: Any, dst: Any = None, flags: int = INTER_LINEAR, borderMode: int = BORDER_CONSTANT,
    borderValue: Any = 0, hint: int = 0,
) -> Array:  # fmt: skip
    """Apply the 2 x 3 matrix `M`, which maps (x, y) in `src` to the result, or back with WARP_INVERSE_MAP."""
    matrix, flags = _as_matrix("warpAffine", M, 2), parse_flags("warpAffine: flags", flags, INTER_LINEAR)
    if not flags & WARP_INVERSE_MAP:
        (a, b, x), (c, d, y) = matrix.tolist()
        scale = 1 / determinant if (determinant := a * d - b * c) else 0
        a, b, c, d = d * scale, -b * scale, -c * scale, a * scale
        matrix = np.array([[a, b, -a * x - b * y], [c, d, -c * x - d * y]])
    return _sample("warpAffine", src, (matrix,), dsize, dst, flags, borderMode, borderValue)


def warpPerspective(
    src: Any, M: Any, dsize: Any, dst: Any = None, flags: int = INTER_LINEAR, borderMode: int = BORDER_CONSTANT,
    borderValue: Any = 0, hint: int = 0,
) -> Array:  # fmt: skip
    """Apply the 3 x 3 homography `M`, which maps (x, y) in `src` to the result, or back with WARP_INVERSE_MAP."""
    matrix, flags = _as_matrix("warpPerspective", M, 3), parse_flags("warpPerspective: flags", flags, INTER_LINEAR)
    if not flags & WARP_INVERSE_MAP:
        rows = matrix.tolist() * 2
        adjugate = [
            [rows[j + 1][i - 2] * rows[j + 2][i - 1] - rows[j + 1][i - 1] * rows[j + 2][i - 2] for j in range(3)]
            for i in range(3)
        ]
        determinant = sum(rows[0][i] * adjugate[i][0] for i in range(3))
        matrix = np.array(adjugate) * (1 / determinant if determinant else 0)
    return _sample("warpPerspective", src, (matrix,), dsize, dst, flags, borderMode, borderValue)


def remap(
    src: Any, map1: Any, map2: Any, interpolation: int, dst: Any = None, borderMode: int = BORDER_CONSTANT,
    borderValue: Any = 0, hint: int = 0,
) -> Array:  # fmt: skip
    """Sample `src` at x from `map1` and y from `map2`, or at the (x, y) pairs of `map1`.

    With pairs of int16, `map2` may hold their fractions, as `cv2.convertMaps` writes them.
    """
    x, interpolation = as_rows(map1, "remap: map1"), parse_flags("remap: interpolation", interpolation, INTER_NEAREST)
    y = None if map2 is None or not np.size(map2) else as_rows(map2, "remap: map2")
    if x.ndim == 3 and x.shape[2] == 2 and (y is None or (x.dtype == np.int16 and y.shape == x.shape[:2])):
        if y is not None and borderMode == BORDER_TRANSPARENT and interpolation & INTERPOLATION_MASK != INTER_NEAREST:
            raise ArgumentError("remap: borderMode: BORDER_TRANSPARENT needs float maps, or INTER_NEAREST")
        x, y = x.transpose(2, 0, 1) if y is None else _decode_map(x, y, interpolation)
    elif y is not None and x.shape == y.shape and x.ndim in (2, 3) and x.shape[2:] in ((), (1,)):
        x, y = x.reshape(x.shape[:2]), y.reshape(x.shape[:2])
    else:
        raise ShapeError(
            f"remap: map1, map2: expected (h, w) twice or (h, w, 2), got {x.shape} and {y if y is None else y.shape}"
        )
    if interpolation & WARP_RELATIVE_MAP:
        x, y = x + np.arange(x.shape[1], dtype=float), y + np.arange(len(y), dtype=float)[:, None]
    return _sample("remap", src, (y, x), None, dst, interpolation, borderMode, borderValue)


def getRotationMatrix2D(center: Sequence[float], angle: float, scale: float) -> Array:
    """Return the matrix that rotates by `angle` degrees counter-clockwise about `center`, (x, y), and scales."""
    x, y = (float(np.float32(value)) for value in center)
    cosine, sine = (float(scale) * function(math.radians(angle)) for function in (math.cos, math.sin))
    return np.array([[cosine, sine, (1 - cosine) * x - sine * y], [-sine, cosine, sine * x + (1 - cosine) * y]])


def _decode_map(whole: Array, fractions: Array, interpolation: int) -> tuple[Array, Array]:
    y, x = np.divmod(fractions.astype(np.int32) % FRACTION_COUNT**2, FRACTION_COUNT)
    if interpolation & INTERPOLATION_MASK == INTER_NEAREST:
        return whole[..., 0] + (2 * x >= FRACTION_COUNT), whole[..., 1] + (2 * y >= FRACTION_COUNT)
    return whole[..., 0] + np.float32(x / FRACTION_COUNT), whole[..., 1] + np.float32(y / FRACTION_COUNT)


def _as_matrix(name: str, value: Any, row_count: int) -> Array:
    matrix = as_array(value, name)
    if matrix.shape != (row_count, 3):
        raise ShapeError(f"{name}: M: expected shape ({row_count}, 3), got {matrix.shape}")
    if get_dtype_name(matrix.dtype) not in NUMERIC_DTYPES:
        raise DTypeError(f"{name}: M: expected real numbers, got type {matrix.dtype}")
    if not all(map(math.isfinite, matrix.ravel().tolist())):
        raise ArgumentError(f"{name}: M: expected finite values, got {matrix.tolist()}")
    return np.ascontiguousarray(matrix, FLOAT64)


def _sample(
    name: str, src: Any, positions: tuple[Array, ...], dsize: Any, dst: Any, flags: int, border_mode: int, value: Any
) -> Array:
    image, interpolation = as_image(name, src), flags & INTERPOLATION_MASK
    if (border_mode := parse_flags(f"{name}: borderMode", border_mode, BORDER_CONSTANT)) != BORDER_TRANSPARENT:
        return store_result(
            dispatch_call(_build_warp, (image, *positions), (name, dsize, interpolation, border_mode, value), None), dst
        )
    if _count_subpixels(name, image, interpolation) > 1:
        raise ArgumentError(
            f"{name}: borderMode: BORDER_TRANSPARENT supports no INTER_LANCZOS4, and INTER_LINEAR only for uint8, "
            f"uint16 or float32 with 1, 3 or 4 channels; got {image.dtype}, shape {image.shape}"
        )
    # The border is `dst` itself, weighted by the taps that lie outside `src`.
    is_nearest = interpolation == INTER_NEAREST
    values = image if is_nearest else image.astype(get_accumulator_dtype(image.dtype), copy=False)
    result = _sample(name, values, positions, dsize, None, flags, BORDER_CONSTANT, 0)
    if matches_result(dst, np.broadcast_to(np.empty((), image.dtype), result.shape)):
        zeros = np.zeros(image.shape[:2], values.dtype)
        weights = _sample(name, zeros, positions, dsize, None, flags, BORDER_CONSTANT, 1)
        weights, is_border = weights.reshape(*weights.shape, *[1] * (image.ndim - 2)), weights != 0
        result[is_border] += weights[is_border] * dst.reshape(result.shape)[is_border]
    if image.dtype.kind in "iu" and not is_nearest:
        result = result.round().clip(np.iinfo(image.dtype).min, np.iinfo(image.dtype).max)
    return store_result(result.astype(image.dtype, copy=False), dst)


def _count_subpixels(name: str, image: Array, interpolation: int) -> int:
    """OpenCV rounds positions to a fraction of a pixel, except in its loops for the usual types and channel counts."""
    type_codes = "BHhf" if interpolation == INTER_NEAREST else "BHf"
    is_usual = image.dtype.char in type_codes and image.shape[2:] in ((), (3,), (4,))
    if interpolation == INTER_NEAREST:
        return int(not is_usual or name != "warpAffine")
    return 0 if interpolation == INTER_CUBIC or (is_usual and interpolation != INTER_LANCZOS4) else FRACTION_COUNT


def _build_warp(image: Array, *args: Any) -> OperatorCall:
    *positions, name, dsize, interpolation, border_mode, value = args
    options = name, dsize, interpolation, border_mode, value, math.prod(image.shape[2:])
    op = get_or_create_operator(_create_warp, *options, _count_subpixels(name, image, interpolation))
    return op, [image, *positions]


def _create_warp(
    name: str, dsize: Any, interpolation: int, border_mode: Any, value: Any, channel_count: int, subpixel_count: int
) -> Warp | Remap:
    """A number is the border value of the first channel only, and four values repeat over more channels."""
    if interpolation >= len(MODES):
        raise ArgumentError(
            f"{name}: flags: expected an interpolation from INTER_NEAREST to INTER_LANCZOS4, got {interpolation}"
        )
    if border_mode not in range(len(BORDER_MODES)):
        raise ArgumentError(
            f"{name}: borderMode: expected BORDER_CONSTANT to BORDER_TRANSPARENT, got {format_value(border_mode)}"
        )
    if len(values := parse_border_value(f"{name}: borderValue", () if value is None else value)) > 4:
        raise ArgumentError(f"{name}: borderValue: expected at most 4 values, got {format_value(value)}")
    attributes: dict[str, Any] = {"mode": MODES[interpolation], "border_mode": BORDER_MODES[border_mode]}
    attributes["border_value"] = [[*values, 0, 0, 0, 0][channel % 4] for channel in range(channel_count)]
    if name == "remap":
        return Remap(axes=(0, 1), subpixel_count=subpixel_count, **attributes)
    return Warp(axes=(1, 0), size=parse_dsize(name, dsize), subpixel_count=subpixel_count, **attributes)
