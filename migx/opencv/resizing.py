"""OpenCV's `resize`. Parameters have OpenCV's names."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from migx.device.cache_key import get_or_create_operator
from migx.dtypes import Array
from migx.errors import ArgumentError, format_value
from migx.functional.dispatch import OperatorCall, dispatch_call
from migx.opencv.flags import INTER_AREA, INTER_LINEAR, INTER_NEAREST, INTER_NEAREST_EXACT
from migx.opencv.images import as_image, parse_dsize, parse_flags, store_result
from migx.ops import Remap, Resize
from migx.ops.attributes import number
from migx.ops.resize.resize import AxisResize

MODES = ("nearest", "linear", "cubic", "area", "lanczos4", "linear", "nearest")  # by flag

_check_factor = number(positive=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ScaledResize(Resize):
    """A resize to `sizes` whose positions follow `factors`, which need not be the ratios of the sizes."""

    factors: tuple[float, ...] = ()

    def build_axis_tables(self, shape: Sequence[int]) -> list[Any]:
        resizes = [AxisResize(axis, self.sizes[axis], (self.factors[axis], 1)) for axis in range(2)]
        return [*map(self.build_axis_table, shape, resizes), *[None] * (len(shape) - 2)]


def resize(
    src: Any, dsize: Any, dst: Any = None, fx: float = 0, fy: float = 0, interpolation: int = INTER_LINEAR
) -> Array:
    """Resize `src` to `dsize`, (width, height), or if that is None or (0, 0), by the factors `fx` and `fy`."""
    return store_result(
        dispatch_call(_build_resize, (as_image("resize", src),), (dsize, fx, fy, interpolation), None), dst
    )


def _build_resize(image: Array, dsize: Any, fx: Any, fy: Any, interpolation: Any) -> OperatorCall:
    if (interpolation := parse_flags("resize: interpolation", interpolation, INTER_LINEAR)) not in range(len(MODES)):
        raise ArgumentError(
            f"resize: interpolation: expected an INTER_ flag from 0 to 6, got {format_value(interpolation)}"
        )
    height, width = image.shape[:2]
    factors: tuple[float, ...] = ()
    if not (sizes := parse_dsize("resize", dsize)[::-1]):
        factors = _check_factor("resize: without dsize, fy", fy), _check_factor("resize: without dsize, fx", fx)
        if not all(sizes := (round(height * factors[0]), round(width * factors[1]))):
            raise ArgumentError(f"resize: fx={fx}, fy={fy}: the result for shape {image.shape} would be empty")
    scales = factors or (sizes[0] / height, sizes[1] / width)
    if sizes == (height, width):  # a copy, for any dtype
        interpolation, factors = INTER_NEAREST, ()
    elif interpolation == INTER_NEAREST_EXACT:
        factors = ()
    elif interpolation == INTER_AREA and max(scales) > 1 and not all(map(_weighs_overlaps, sizes, scales)):
        positions = np.broadcast_arrays(*np.ix_(*map(_compute_area_positions, sizes, scales)))
        return Remap(axes=(0, 1), border_mode="replicate"), [image, *positions]
    return get_or_create_operator(_create_template, interpolation, factors).with_values("sizes", sizes), [image]


def _weighs_overlaps(size: int, scale: float) -> bool:
    """Return whether an axis of an enlarged image has true areas. OpenCV's rounding can shift a row by one."""
    positions = np.arange(size) * (1 / scale)
    return scale >= 1 and np.array_equal(np.floor(positions), np.floor(positions + 1e-9))


def _compute_area_positions(size: int, scale: float) -> Array:
    """If one axis grows, INTER_AREA has two taps along the other one too."""
    indices = np.arange(size)
    first = np.floor(indices * (1 / scale))
    return first + np.maximum(np.float32(indices + 1 - (first + 1) * scale), 0) % 1


def _create_template(interpolation: int, factors: tuple[float, ...]) -> Resize:
    attributes: dict[str, Any] = {"sizes": (1, 1), "axes": (0, 1), "mode": MODES[interpolation]}
    if interpolation == INTER_NEAREST:
        attributes |= {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric_float64"}
    elif interpolation == INTER_NEAREST_EXACT:
        attributes |= {"nearest_mode": "round_prefer_ceil", "coordinate_transformation_mode": "half_pixel_accumulated"}
    attributes["exclude_outside"] = interpolation == INTER_AREA
    return _ScaledResize(**attributes, factors=factors) if factors else Resize(**attributes)
