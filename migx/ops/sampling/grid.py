"""ONNX's GridSample, its gradients, and AffineGrid."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from migx.arrays import Layout, is_innermost_axis, make_axis_order
from migx.device import Device
from migx.device.launch import Launch
from migx.dtypes import AVERAGED_DTYPES, FLOAT_DTYPES, INTEGER_DTYPES, Array, get_accumulator_dtype
from migx.errors import ArgumentError
from migx.kernels.sampling.plan import SamplingPlan
from migx.machine import check_memory
from migx.ops.attributes import attribute, choice, flag, integer, sequence_of
from migx.ops.operation import Operation, ResultShape, as_tuple
from migx.ops.sampling.base import (
    Operand,
    check_image_size,
    describe_operand,
    ensure_dense_image,
    ensure_dense_suffix,
    normalize_strides,
)
from migx.ops.tiled import TiledOperation
from migx.shape import Shape, ShapeChecks, check_shapes

_GRID_ROLES = "coordinates", "coordinate_gradient"
_GRADIENT_ROLES = {
    "both": ["input_gradient", "coordinate_gradient"],
    "t": ["input_gradient"],
    "grid": ["coordinate_gradient"],
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GridSampleBase(TiledOperation):
    """The attributes and the shape inference of `GridSample` and its gradient."""

    fuses_offset: ClassVar[bool] = True  # a position is rounded once after adding 1, as by PyTorch's AVX kernels

    mode: str = attribute("linear", choice("nearest", "linear", "cubic"))
    padding_mode: str = attribute("zeros", choice("zeros", "border", "reflection"))
    align_corners: bool = attribute(False, flag)

    def compute_sampled_shape(self, check: ShapeChecks) -> Shape:
        """Validate the inputs t and grid of `check`, and return the shape of the samples."""
        x, grid = check["t"], check.dtype("grid", FLOAT_DTYPES)["grid"]
        if not 3 <= x.ndim <= 5 or 0 in x.lens[2:]:
            check.fail("t", "shape (N, C, ...) with 1 to 3 non-empty spatial axes", x)
        rank = x.ndim - 2
        check.lens("t", "N", *[None] * (rank + 1)).lens("grid", "N", *[None] * rank, rank)
        check_image_size(self.name, x.lens[2:])
        return Shape(x.dtype, (*x.lens[:2], *grid.lens[1:-1]))

    def create_sampling_launch(
        self, inputs: Sequence[Layout], results: Sequence[tuple[str, Shape]], device: Device
    ) -> Launch:
        """`inputs` end with x and the grid, after the samples' gradient if any. `results` have their roles."""
        *images, grid = inputs
        x, rank = images[-1], len(grid.shape) - 2
        is_planar = not is_innermost_axis(x, 1)
        order = make_axis_order(rank + 2, None if is_planar else 1)
        layouts = [normalize_strides(image, order, rank + (not is_planar)) for image in images]
        is_split = _has_split_coordinates(grid)
        layouts.append(normalize_strides(grid, _get_grid_order(rank, is_split), rank + (not is_split)))
        roles = ["samples", "input", "coordinates"][-len(inputs) :]
        for role, shape in results:
            roles.append(role)
            layouts.append(Layout.create_dense(shape.dtype, shape.static_lens, None if role in _GRID_ROLES else order))
        operands: dict[str, Operand] = {
            role: describe_operand(index, item_axis=rank, channel_axis=rank + 1)
            if role in _GRID_ROLES
            else describe_operand(index, item_axis=rank + 1, channel_axis=1)
            for index, role in enumerate(roles)
        }
        plan = SamplingPlan(
            "grid", operands, layouts, len(inputs), (x.shape[0], 1, x.shape[1], math.prod(grid.shape[1:-1]), 1),
            x.shape[:1:-1], device, mode=self.mode, padding_mode=self.padding_mode, align_corners=self.align_corners,
            fuses_offset=self.fuses_offset, is_planar=is_planar,
        )  # fmt: skip
        return Launch(self.name, plan, layouts[: len(inputs)], layouts[len(inputs) :], device)

    def ensure_layouts(self, inputs: Sequence[Array]) -> Sequence[Array]:
        *images, grid = inputs
        is_channels_last, is_split = is_innermost_axis(images[-1], 1), _has_split_coordinates(grid)
        grid = ensure_dense_suffix(grid, _get_grid_order(grid.ndim - 2, is_split), grid.ndim - 1 - is_split)
        return [*(ensure_dense_image(image, is_channels_last) for image in images), grid]


def _has_split_coordinates(grid: Array | Layout) -> bool:
    """Return whether each coordinate has a plane of its own, as in a permuted flow field."""
    rank, itemsize = len(grid.shape) - 2, grid.dtype.itemsize
    point_strides = [stride for stride, size in zip(grid.strides[1:-1], grid.shape[1:-1], strict=True) if size > 1]
    return rank > 1 and point_strides[-1:] == [itemsize] and abs(grid.strides[-1]) > itemsize


def _get_grid_order(rank: int, is_split: bool) -> tuple[int, ...]:
    return (0, rank + 1, *range(1, rank + 1)) if is_split else make_axis_order(rank + 2)


class GridSample(GridSampleBase):
    """ONNX's GridSample. Inputs: t, `(N, C, ...)`, and grid, `(N, ..., rank)`. See `migx.grid_sample`."""

    name: ClassVar[str] = "grid_sample"

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        return self.compute_sampled_shape(check_shapes(self, inputs).has("t", "grid").dtype("t", AVERAGED_DTYPES))

    def create_launch(self, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
        return self.create_sampling_launch(inputs, [("samples", *as_tuple(shape))], device)  # type: ignore[list-item]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GridSampleGrad(GridSampleBase):
    """The gradients of `GridSample` with respect to t, to the grid, or both. Inputs: dy, t, grid."""

    name: ClassVar[str] = "grid_sample_grad"

    wrt: str = attribute("both", choice("both", "t", "grid"))

    def compute_shape(self, inputs: Sequence[Shape]) -> ResultShape:
        check = check_shapes(self, inputs).has("dy", "t", "grid").dtype("t", FLOAT_DTYPES).same_dtype("dy", "t")
        check.static_sizes("dy", self.compute_sampled_shape(check))
        return (check["t"], check["grid"]) if self.wrt == "both" else check[self.wrt]

    def create_launch(self, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
        results = zip(_GRADIENT_ROLES[self.wrt], as_tuple(shape), strict=True)
        return self.create_sampling_launch(inputs, list(results), device)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AffineGrid(Operation):
    """ONNX's AffineGrid. Inputs: theta, `(N, rank, rank + 1)`, and optionally size, which replaces the attribute."""

    name: ClassVar[str] = "affine_grid"

    size: tuple[int, ...] = attribute((), sequence_of(integer(0)))  # (N, C, ...)
    align_corners: bool = attribute(False, flag)

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        check = check_shapes(self, inputs).has("theta", "size", optional=1).dtype("theta", FLOAT_DTYPES)
        theta = check["theta"]
        if theta.lens[1:] not in ((2, 3), (3, 4)):
            check.fail("theta", "shape (N, 2, 3) or (N, 3, 4)", theta)
        rank: Any = theta.lens[1]
        if len(inputs) == 2 and not self.size:
            check.lens("size", rank + 2).dtype("size", INTEGER_DTYPES)
            return Shape(theta.dtype, (theta.lens[0], *[None] * rank, rank))
        if len(inputs) == 2:
            raise ArgumentError(f"{self.name}: expected size as an attribute or as an input, got both")
        if len(self.size) != rank + 2:
            expected = "(N, C, H, W)" if rank == 2 else "(N, C, D, H, W)"
            raise ArgumentError(f"{self.name}: size: expected {expected} for theta {theta}, got {self.size}")
        check.lens("theta", self.size[0], rank, rank + 1)
        return Shape(theta.dtype, (self.size[0], *self.size[2:], rank))

    def compute(self, shape: ResultShape, args: Sequence[Any]) -> Array:
        """Each row of the grid is the first row plus a multiple of each outer axis's column of theta."""
        theta, *size = self.as_arrays(args)
        if size:
            return dataclasses.replace(self, size=size[0].tolist()).run([theta])  # type: ignore[return-value]
        [result] = as_tuple(shape)
        check_memory(f"{self.name}: the result, {result},", result.nbytes)
        if not result.nbytes:
            return np.empty(result.static_lens, theta.dtype)
        (batch_size, *outer_sizes, width, rank), dtype = result.static_lens, get_accumulator_dtype(theta.dtype)
        outer_positions = np.meshgrid(*map(self._compute_positions, outer_sizes), indexing="ij")
        factors = np.stack([np.ones(outer_sizes), *reversed(outer_positions)], -1).reshape(-1, rank)
        with np.errstate(all="ignore"):
            rows = np.repeat(np.swapaxes(theta, 1, 2)[:, :rank, None].astype(np.float64), width, 2)
            rows[:, 0] = rows[:, 0] * self._compute_positions(width)[:, None] + theta[:, None, :, rank]
            grid = factors.astype(dtype) @ rows.reshape(batch_size, rank, width * rank).astype(dtype)
            return grid.reshape(result.static_lens).astype(theta.dtype, copy=False)

    def _compute_positions(self, count: int) -> Array:
        return (2 * np.arange(count) - (count - 1)) / max(1, count - self.align_corners)
