"""The operators that sample a tensor at positions in pixels: from a matrix, from maps, or beyond its ends."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from migx.arrays import Layout, ensure_dense_run, infer_axis_order
from migx.device import Device
from migx.device.launch import Launch
from migx.dtypes import (
    ALL_DTYPES,
    AVERAGED_DTYPES,
    FLOAT64,
    NUMERIC_DTYPES,
    Array,
    DType,
    as_dtype,
    get_coordinate_dtype,
)
from migx.errors import ArgumentError, DTypeError
from migx.kernels.warp.plan import WarpPlan
from migx.ops.attributes import attribute, choice, flag, integer, number, optional, sequence_of
from migx.ops.operation import ResultShape, as_tuple
from migx.ops.separable import encode_element
from migx.ops.tiled import TiledOperation
from migx.ops.warp.filters import BORDER_MODES, MODES, get_polynomials
from migx.shape import Shape, ShapeChecks, Size, check_shapes

MAX_AXES = 3
MAX_PADDING = 1 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class WarpBase(TiledOperation):
    """The attributes and the launch of the warps. The B-spline modes sample coefficients, from `SplineFilter`."""

    supports_strided_out: ClassVar[bool] = True

    axes: tuple[int, ...] = attribute((-2, -1), sequence_of(integer()))
    mode: str = attribute("linear", choice(*MODES))
    border_mode: str = attribute("constant", choice(*BORDER_MODES))
    # One value, or one for each index of the last axis that is not in `axes`.
    border_value: tuple[float, ...] = attribute((0.0,), sequence_of(number(finite=False)))
    padding: int = attribute(0, integer(0, MAX_PADDING))  # at each end of `axes`, which positions do not count
    dtype: str | None = attribute(None, optional(choice(*AVERAGED_DTYPES)))  # of the result, if not that of t
    rounds_like_scipy: bool = attribute(False, flag)  # the ties of positions and of integer results
    # If not 0, positions are rounded to this fraction of a pixel, as OpenCV's fixed-point loops do.
    subpixel_count: int = attribute(0, integer(0, 1024))

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= len(self.axes) <= MAX_AXES:
            raise ArgumentError(f"{self.name}: axes: expected 1 to {MAX_AXES} axes, got {self.axes}")
        if self.dtype and self.mode == "nearest":
            raise ArgumentError(f"{self.name}: dtype={self.dtype!r}: mode='nearest' copies elements in their own dtype")

    def compute_warped_shape(self, check: ShapeChecks, sizes: Sequence[Size]) -> Shape:
        """Validate t, and return its shape with `sizes` along `axes`."""
        t = check.dtype("t", ALL_DTYPES if self.mode == "nearest" else AVERAGED_DTYPES)["t"]
        axes, lens = self.normalize_axes(self.axes, t.ndim), list(t.lens)
        for axis, size in zip(axes, sizes, strict=True):
            if isinstance(length := lens[axis], int) and length <= 2 * self.padding and 0 not in sizes:
                check.fail("t", f"more than {2 * self.padding} elements along axis {axis}", t)
            lens[axis] = size
        if len(self.border_value) != 1:
            channel_count = ([length for axis, length in enumerate(t.lens) if axis not in axes] or [1])[-1]
            if channel_count != len(self.border_value):
                raise ArgumentError(
                    f"{self.name}: border_value: expected a number, or one for each of the {channel_count} channels "
                    f"of {t}, got {self.border_value}"
                )
        dtype = as_dtype(self.dtype) if self.dtype else t.dtype
        if dtype == FLOAT64 != t.dtype:
            raise DTypeError(f"{self.name}: dtype: a float64 result needs a float64 input, got {t}")
        return Shape(dtype, lens)

    def create_warp_launch(self, source: str, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
        x, [result] = inputs[0], as_tuple(shape)
        axes, input_order = self.normalize_axes(self.axes, x.ndim), infer_axis_order(x)
        output_order = input_order
        if source == "coordinates" or self.rounds_like_scipy:  # rows of the result are rows of the maps
            spatial_axes = iter(axes)
            output_order = tuple(next(spatial_axes) if axis in axes else axis for axis in input_order)
        output = Layout.create_dense(result.dtype, result.static_lens, output_order)
        plan = WarpPlan(
            self.name, source, inputs, output, axes, input_order, output_order, get_polynomials(self.mode),
            BORDER_MODES.index(self.border_mode), (self._encode_border(x.dtype), self._encode_border(result.dtype)),
            device, self.padding, self.subpixel_count, self.rounds_like_scipy,
        )  # fmt: skip
        return Launch(self.name, plan, inputs, [output], device)

    def _encode_border(self, dtype: DType) -> bytes:
        return b"".join([encode_element(value, dtype) for value in self.border_value])


def _ensure_dense_rows(t: Array) -> Array:
    return ensure_dense_run(t, infer_axis_order(t))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Warp(WarpBase):
    """Samples t where an affine or projective matrix maps each output index. Inputs: t, matrix. See `migx.warp`."""

    name: ClassVar[str] = "warp"

    size: tuple[int, ...] = attribute((), sequence_of(integer(0)))  # () is that of t, without its padding

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        check = check_shapes(self, inputs).has("t", "matrix").dtype("matrix", NUMERIC_DTYPES)
        t, matrix, rank = check["t"], check["matrix"], len(self.axes)
        axes = self.normalize_axes(self.axes, t.ndim)
        if matrix.ndim > 3 or matrix.lens[-2:] not in ((rank, rank + 1), (rank + 1, rank + 1)):
            check.fail("matrix", f"shape ({rank}, {rank + 1}) or ({rank + 1}, {rank + 1}) for {rank} axes", matrix)
        if matrix.ndim == 3:
            if 0 in axes:
                check.fail("matrix", f"no batch axis, since axes {self.axes} include axis 0", matrix)
            check.lens("t", "N", *[None] * (t.ndim - 1)).lens("matrix", "N", None, None)
        if self.size and len(self.size) != rank:
            raise ArgumentError(f"{self.name}: size: expected one value for each of {rank} axes, got {self.size}")
        return self.compute_warped_shape(check, self.size or [_extend_size(t.lens[i], -self.padding) for i in axes])

    def ensure_layouts(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return [_ensure_dense_rows(inputs[0]), np.ascontiguousarray(inputs[1], FLOAT64)]

    def create_launch(self, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
        source = "affine" if inputs[1].shape[-2] == len(self.axes) else "projective"
        return self.create_warp_launch(source, inputs, shape, device)


class Remap(WarpBase):
    """Samples t at given positions. Inputs: t, then coordinates, `(k, *size)`, or a map for each of 2 or 3 axes."""

    name: ClassVar[str] = "remap"

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        rank = len(self.axes)
        names = [f"map {axis}" for axis in range(rank)] if len(inputs) > 2 else ["coordinates"]
        check, sizes = check_shapes(self, inputs).has("t", *names), [f"size {axis}" for axis in range(rank)]
        for name in names:
            check.dtype(name, NUMERIC_DTYPES).same_dtype(name, names[0])
            if len(names) > 1:
                check.lens(name, *sizes)
            elif check[name].ndim != rank + 1 or check[name].lens[0] != rank:
                check.fail(name, f"shape ({rank}, *size), with one size for each of {rank} axes", check[name])
        return self.compute_warped_shape(check, inputs[1].lens[-rank:])

    def ensure_layouts(self, inputs: Sequence[Array]) -> Sequence[Array]:
        t, *maps = inputs
        dtype = get_coordinate_dtype(maps[0].dtype)
        return [_ensure_dense_rows(t), *(item.astype(dtype, copy=False) for item in maps)]

    def create_launch(self, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
        return self.create_warp_launch("coordinates", inputs, shape, device)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PadBorders(WarpBase):
    """Extends both ends of `axes` by `width` elements of the border. Input: t."""

    name: ClassVar[str] = "pad_borders"

    mode: str = attribute("nearest", choice("nearest"))
    padding: int = attribute(0, integer(0, 0))
    width: int = attribute(1, integer(0, MAX_PADDING))

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        check = check_shapes(self, inputs).has("t")
        axes = self.normalize_axes(self.axes, inputs[0].ndim)
        return self.compute_warped_shape(check, [_extend_size(inputs[0].lens[axis], self.width) for axis in axes])

    def ensure_layouts(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return [_ensure_dense_rows(inputs[0])]

    def create_launch(self, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
        return self.create_warp_launch("identity", inputs, shape, device)


def _extend_size(size: Any, width: int) -> Size:
    return max(size + 2 * width, 0) if isinstance(size, int) else None if width else size
