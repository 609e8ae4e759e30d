"""The public functions. Parameters have SciPy's names and meanings."""

import functools
import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from migx.dtypes import FLOAT64, Array, DType
from migx.errors import DTypeError, LimitError, format_value
from migx.functional.warp import compute_spline_coefficients
from migx.ndimage.degrees import compute_cosine_and_sine
from migx.ndimage.outputs import ScipyError, as_input, convert_result, produce_output, select_float_dtype
from migx.ndimage.sampling import Sampler
from migx.ops.warp.warp import MAX_AXES


def map_coordinates(
    input: Any, coordinates: Any, output: Any = None, order: int = 3, mode: str = "constant", cval: Any = 0.0,
    prefilter: bool = True,
) -> Array:  # fmt: skip
    """Sample `input`, of up to 3 axes, at `coordinates`, whose first axis has an index for each of those."""
    sampler, x, coordinates = (
        Sampler("map_coordinates", order, mode, prefilter),
        as_input("map_coordinates", input),
        np.asarray(coordinates),
    )
    if coordinates.dtype.kind not in "biuf":
        raise DTypeError(f"map_coordinates: coordinates: expected real numbers, got type {coordinates.dtype}")
    if coordinates.ndim < 2 or len(coordinates) != x.ndim:
        raise ScipyError(f"map_coordinates: coordinates: expected shape ({x.ndim}, n, ...), got {coordinates.shape}")
    _check_axis_count("map_coordinates", x.ndim)
    shape, positions = coordinates.shape[1:], coordinates.view("u1") if coordinates.dtype == bool else coordinates
    if len(shape) != x.ndim or positions.flags.c_contiguous:
        positions = positions.reshape(x.ndim, *[1] * (x.ndim - 1), math.prod(shape))

    def sample(*args: Any) -> Array:
        return sampler.warp(range(x.ndim), positions, None, *args).reshape(shape)

    return produce_output(sampler.name, x, output, shape, cval, sample)


def affine_transform(
    input: Any, matrix: Any, offset: Any = 0.0, output_shape: Any = None, output: Any = None, order: int = 3,
    mode: str = "constant", cval: Any = 0.0, prefilter: bool = True,
) -> Array:  # fmt: skip
    """Sample `input` at `matrix @ index + offset` for each index of the result.

    A `matrix` of one axis is a diagonal. Any other may change at most 3 axes.
    """
    name = "affine_transform"
    sampler, x, matrix = Sampler(name, order, mode, prefilter), as_input(name, input), np.asarray(matrix, FLOAT64)
    if output_shape is None:
        output_shape = output.shape if isinstance(output, np.ndarray) else x.shape
    shape, rank = tuple(map(operator.index, output_shape)), x.ndim
    if matrix.shape in ((rank, rank + 1), (rank + 1, rank + 1)):
        if len(matrix) > rank and matrix[rank].tolist() != [0] * rank + [1]:
            raise ScipyError(f"{name}: matrix: expected a last row of {[0] * rank + [1]}, got {matrix[rank].tolist()}")
        matrix, offset = matrix[:rank, :rank], matrix[:rank, rank]
    if not rank or not shape or (matrix.shape != (rank, len(shape)) and not matrix.shape == (rank,) == (len(shape),)):
        raise ScipyError(
            f"{name}: matrix: expected shape {(rank, len(shape))} to map {shape} to {x.shape}, got {matrix.shape}"
        )
    if not np.isfinite(matrix).all():
        raise ScipyError(f"{name}: matrix: expected finite values, got {matrix.tolist()}")
    offsets = _expand_numbers(name, "offset", offset, rank)
    if matrix.ndim == 2 or not matrix.all():
        return _transform(sampler, x, matrix if matrix.ndim == 2 else np.diag(matrix), offsets, shape, output, cval)
    steps = matrix.tolist()
    rules = [(size, start / step, step, math.inf) for size, start, step in zip(shape, offsets, steps, strict=True)]
    return produce_output(name, x, output, shape, cval, functools.partial(sampler.resample, rules, 0.0))


def _transform(
    sampler: Sampler, x: Array, matrix: Array, offsets: Sequence[float], shape: tuple[int, ...], output: Any, cval: Any
) -> Array:
    """An axis that `matrix` leaves unchanged is not sampled. The lower of two different ranks gains axes of size 1."""
    rank = max(x.ndim, len(shape))
    square, input_shape = np.zeros((rank, rank + 1)), (1,) * (rank - x.ndim) + x.shape
    square[rank - x.ndim :, rank - len(shape) : rank], square[rank - x.ndim :, rank] = matrix, offsets
    sizes, differs = (1,) * (rank - len(shape)) + shape, square != np.eye(rank, rank + 1)
    is_sampled = differs.any(1) | differs.any(0)[:rank] | (not sampler.interpolates)
    axes = [axis for axis in range(rank) if is_sampled[axis] or sizes[axis] != input_shape[axis]] or [rank - 1]
    _check_axis_count(sampler.name, len(axes))
    positions = square if len(axes) == rank else square[axes][:, [*axes, rank]]

    def sample(part: Array, *args: Any) -> Array:
        return sampler.warp(axes, positions, [sizes[axis] for axis in axes], part.reshape(input_shape), *args).reshape(
            shape
        )

    return produce_output(sampler.name, x, output, shape, cval, sample)


def rotate(
    input: Any, angle: float, axes: Sequence[int] = (1, 0), reshape: bool = True, output: Any = None, order: int = 3,
    mode: str = "constant", cval: Any = 0.0, prefilter: bool = True,
) -> Array:  # fmt: skip
    """Rotate `input` by `angle` degrees about the center of the plane of `axes`. With `reshape`, all of it fits."""
    sampler, x = Sampler("rotate", order, mode, prefilter), as_input("rotate", input)
    plane = sorted({int(axis) % x.ndim for axis in axes if axis in range(-x.ndim, x.ndim)})
    if len(plane) != 2 or len(axes) != 2:
        raise ScipyError(f"rotate: axes: expected two different axes of shape {x.shape}, got {format_value(axes)}")
    cosine, sine = compute_cosine_and_sine(*_expand_numbers("rotate", "angle", angle, 1))
    matrix, (height, width) = np.array([[cosine, sine], [-sine, cosine]]), (x.shape[axis] for axis in plane)
    corners = matrix @ [[0, 0, height, height], [0, width, 0, width]]
    size = (np.ptp(corners, axis=1) + 0.5).astype(int) if reshape else np.array([height, width])
    positions = np.column_stack([matrix, (np.array([height, width]) - 1) / 2 - matrix @ ((size - 1) / 2)])
    shape = tuple(int(size[plane.index(axis)]) if axis in plane else length for axis, length in enumerate(x.shape))
    return produce_output(
        "rotate", x, output, shape, cval, functools.partial(sampler.warp, plane, positions, size.tolist())
    )


def shift(
    input: Any, shift: Any, output: Any = None, order: int = 3, mode: str = "constant", cval: Any = 0.0,
    prefilter: bool = True,
) -> Array:  # fmt: skip
    """Move `input` by `shift` elements: one number, or one for each axis."""
    sampler, x = Sampler("shift", order, mode, prefilter), as_input("shift", input)
    shifts = _expand_numbers("shift", "shift", shift, x.ndim)
    rules = [(size, -distance, 1.0, math.inf) for size, distance in zip(x.shape, shifts, strict=True)]
    return produce_output("shift", x, output, x.shape, cval, functools.partial(sampler.resample, rules, 0.0))


def zoom(
    input: Any, zoom: Any, output: Any = None, order: int = 3, mode: str = "constant", cval: Any = 0.0,
    prefilter: bool = True, *, grid_mode: bool = False,
) -> Array:  # fmt: skip
    """Resize `input` by `zoom`. The centers of the first and last elements align or, with `grid_mode`, their edges."""
    sampler, x = Sampler("zoom", order, mode, prefilter), as_input("zoom", input)
    factors = _expand_numbers("zoom", "zoom", zoom, x.ndim)
    exact_factors = zoom if np.iterable(zoom) else [zoom] * x.ndim  # a float32 factor has a float32 product
    shape = tuple(int(round(size * factor)) for size, factor in zip(x.shape, exact_factors, strict=True))  # noqa: RUF046
    if min(shape) < 0:
        raise ScipyError(f"zoom: zoom: expected factors of at least 0, got {factors}")
    if set(factors) == {1} and prefilter:  # SciPy only casts, which truncates
        return produce_output("zoom", x, output, shape, 0, lambda part, _, dtype: part.astype(dtype))
    if grid_mode and mode in ("constant", "wrap"):
        warnings.warn(f"with grid_mode=True, prefer mode='grid-{mode}' to mode={mode!r}", stacklevel=2)
    if grid_mode:
        rules = [(size, 0.5, length / max(size, 1), math.inf) for length, size in zip(x.shape, shape, strict=True)]
    else:  # the maximum keeps rounding from moving the last position outside
        rules = [
            (size, 0.0, (length - 1) / (size - 1) if size > 1 else 1.0, length - 1.0)
            for length, size in zip(x.shape, shape, strict=True)
        ]
    return produce_output(
        "zoom", x, output, shape, cval, functools.partial(sampler.resample, rules, -0.5 * bool(grid_mode))
    )


def spline_filter(input: Any, order: int = 3, output: Any = np.float64, mode: str = "mirror") -> Array:
    """Return the coefficients of the B-spline of `order`, 2 to 5, that interpolates `input`."""
    if order in (0, 1):
        raise ScipyError(f"spline_filter: order: expected an integer in [2, 5], got {order}")
    x = as_input("spline_filter", input)
    return _filter_axes(Sampler("spline_filter", order, mode, True), x, range(x.ndim), output)


def spline_filter1d(
    input: Any, order: int = 3, axis: int = -1, output: Any = np.float64, mode: str = "mirror"
) -> Array:
    """Apply `spline_filter` along one `axis`."""
    x = as_input("spline_filter1d", input)
    axes = [np.lib.array_utils.normalize_axis_index(axis, x.ndim)]
    return _filter_axes(Sampler("spline_filter1d", order, mode, True), x, axes, output)


def _filter_axes(sampler: Sampler, x: Array, axes: Sequence[int], output: Any) -> Array:
    border_mode = {"replicate": "reflect", "constant": "mirror"}.get(sampler.border_mode, sampler.border_mode)

    def filter_part(part: Array, _: float, dtype: DType) -> Array:
        y: Any = part.astype(select_float_dtype(part.dtype, dtype))
        if axes and sampler.order > 1:
            y, padding = compute_spline_coefficients(y, axes, sampler.order, border_mode, (0.0,))
            y = y[
                tuple(
                    slice(padding, padding + size) if axis in axes else slice(None) for axis, size in enumerate(x.shape)
                )
            ]
        return convert_result(y, dtype)

    return produce_output(sampler.name, x, output, x.shape, 0, filter_part)


def _expand_numbers(name: str, label: str, value: Any, count: int) -> list[float]:
    values = [float(item) for item in value] if np.iterable(value) else [float(value)] * count
    if not count:
        raise ScipyError(f"{name}: input: expected at least one axis, got none")
    if len(values) != count or not all(map(math.isfinite, values)):
        raise ScipyError(f"{name}: {label}: expected 1 or {count} finite numbers, got {format_value(value)}")
    return values


def _check_axis_count(name: str, count: int) -> None:
    if count > MAX_AXES:
        raise LimitError(f"{name}: input: expected at most {MAX_AXES} sampled axes, got {count}")
