"""Resizing with positions from a floating-point step per axis, as PyTorch's kernels compute them."""

from collections.abc import Sequence
from dataclasses import dataclass

from migx.arrays import Layout, infer_axis_order
from migx.device import Device
from migx.device.launch import Launch
from migx.dtypes import UINT8
from migx.errors import LimitError
from migx.geometry.axis_table import AxisTable
from migx.geometry.resize_table import build_resize_table
from migx.ops.operation import ResultShape, as_tuple
from migx.ops.resize.fixed_point import create_fixed_point_launch
from migx.ops.resize.resize import Resize, ResizeGrad
from migx.ops.resize.sizes import compute_steps


@dataclass(frozen=True, kw_only=True)
class SteppedResize(Resize):
    """A resize of the spatial axes whose sample positions are rounded like PyTorch's."""

    align_corners: bool = False
    step_scales: tuple[float | None, ...] = ()  # per spatial axis, a scale that overrides the ratio of the sizes
    is_float32: bool = True  # positions are computed in float32, not float64
    rounds_before_offset: bool = False  # positions are computed without a fused multiply-add

    def build_axis_tables(self, shape: Sequence[int]) -> list[AxisTable | None]:
        return _build_stepped_tables(self, shape)

    def create_launch(self, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
        """PyTorch resizes the width of uint8 first, and clips the overshoot before it resizes the height."""
        x, output_shape = inputs[0], as_tuple(shape)[0].static_lens
        can_overshoot = x.dtype == UINT8 and self.mode in ("cubic", "lanczos")
        if not can_overshoot or sum(map(bool, tables := self.build_axis_tables(x.shape))) < 2:
            return super().create_launch(inputs, shape, device)
        order = infer_axis_order(x)
        if order.index(2) < order.index(3) and (
            launch := create_fixed_point_launch(self.name, x, output_shape, order, tables, device, True)
        ):
            return launch
        raise LimitError(f"{self.name}: no kernel clips between the axes of {x} for the result {output_shape}")


@dataclass(frozen=True, kw_only=True)
class SteppedResizeGrad(ResizeGrad):
    """The gradient of `SteppedResize`, with the same attributes."""

    align_corners: bool = False
    step_scales: tuple[float | None, ...] = ()
    is_float32: bool = True
    rounds_before_offset: bool = False

    def build_axis_tables(self, shape: Sequence[int]) -> list[AxisTable | None]:
        return _build_stepped_tables(self, shape)


def _build_stepped_tables(op: SteppedResize | SteppedResizeGrad, shape: Sequence[int]) -> list[AxisTable | None]:
    tables: list[AxisTable | None] = [None, None]
    for axis, step in enumerate(compute_steps(op, shape)):
        table = build_resize_table(
            shape[axis + 2],
            op.sizes[axis],
            (1, step),
            op.coordinate_transformation_mode,
            "floor" if op.mode == "nearest" else op.mode,
            op.antialias,
            op.cubic_coeff_a,
            op.antialias,
            (0.0, 1.0),
            op.is_float32,
            op.rounds_before_offset,
        )
        tables.append(table)
    return tables
