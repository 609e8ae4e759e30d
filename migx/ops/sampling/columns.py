"""The sampling half of a deformable convolution. The host multiplies the columns by the weights."""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar

from migx.arrays import Layout, make_axis_order
from migx.device import Device
from migx.device.launch import Launch
from migx.dtypes import FLOAT_DTYPES, INT32_MAX, Array
from migx.errors import ArgumentError
from migx.kernels.sampling.plan import SamplingPlan
from migx.ops.attributes import attribute, integer, sequence_of
from migx.ops.operation import ResultShape, as_tuple
from migx.ops.sampling.base import (
    check_image_size,
    describe_operand,
    ensure_dense_image,
    ensure_dense_suffix,
    normalize_strides,
)
from migx.ops.tiled import TiledOperation
from migx.shape import Shape, ShapeChecks, check_shapes

CHANNELS_LAST, PLANAR = make_axis_order(4, 1), make_axis_order(4)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeformColumnsBase(TiledOperation):
    """Tap k of output i lies at `origin + i * strides + k * dilations`, plus its offset. Each attribute is (y, x)."""

    kernel_shape: tuple[int, ...] = attribute((3, 3), sequence_of(integer(1, 1 << 10)))
    origin: tuple[int, ...] = attribute((0, 0), sequence_of(integer(-INT32_MAX, INT32_MAX)))  # minus the padding
    strides: tuple[int, ...] = attribute((1, 1), sequence_of(integer(1, INT32_MAX)))
    dilations: tuple[int, ...] = attribute((1, 1), sequence_of(integer(1, INT32_MAX)))
    offset_groups: int = attribute(1, integer(1, INT32_MAX))

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("kernel_shape", "origin", "strides", "dilations"):
            if len(getattr(self, name)) != 2:
                raise ArgumentError(f"{self.name}: {name}: expected 2 values, got {getattr(self, name)}")

    def compute_columns_shape(self, check: ShapeChecks, has_mask: bool) -> Shape:
        """Validate the inputs x, offset and mask of `check`, and return the shape of the columns."""
        x, tap_count = check.dtype("x", FLOAT_DTYPES)["x"], math.prod(self.kernel_shape)
        check.lens("x", "N", "C", None, None).lens("offset", "N", 2 * self.offset_groups * tap_count, "H", "W")
        check.dtype("offset", FLOAT_DTYPES)
        if has_mask:
            check.lens("mask", "N", self.offset_groups * tap_count, "H", "W").dtype("mask", FLOAT_DTYPES)
        if 0 in x.lens[2:] or (isinstance(x.lens[1], int) and x.lens[1] % self.offset_groups):
            check.fail("x", f"non-empty planes, and channels for each of {self.offset_groups} offset groups", x)
        check_image_size(self.name, x.lens[2:])
        return Shape(x.dtype, (x.lens[0], *check["offset"].lens[2:], tap_count, x.lens[1]))

    def create_columns_launch(
        self, roles: Sequence[str], inputs: Sequence[Layout], results: Sequence[Shape | Layout], device: Device
    ) -> Launch:
        """`roles` are those of the inputs, then of the results. A result that is a `Shape` is dense."""
        tensors = [*inputs, *results]
        batch_size, channel_count, height, width = inputs[roles.index("input")].shape
        output_height, output_width = inputs[roles.index("coordinates")].shape[2:]
        tap_count, group_size = math.prod(self.kernel_shape), channel_count // self.offset_groups
        layouts, operands = [], {}
        for index, (role, tensor) in enumerate(zip(roles, tensors, strict=True)):
            if role == "samples":
                order, axis_count = make_axis_order(5), 4
                axes = {"group_axis": 4, "item_axis": 2, "point_axis": 3, "channel_axis": 4, "step": group_size}
            else:
                is_image = role in ("input", "input_gradient", "initial_gradient")
                order, axis_count = (CHANNELS_LAST, 3) if is_image else (PLANAR, 2)
                step = (
                    group_size if is_image else tap_count * (2 if role in ("coordinates", "coordinate_gradient") else 1)
                )
                axes = {"group_axis": 1, "item_axis": 3, "channel_axis": 1, "step": step}
            operands[role] = describe_operand(index, **axes)
            if isinstance(tensor, Layout):
                layouts.append(normalize_strides(tensor, order, axis_count))
            else:
                layouts.append(Layout.create_dense(tensor.dtype, tensor.static_lens, order))
        counts = batch_size, self.offset_groups, group_size, output_height * output_width, tap_count
        pairs = [pair[::-1] for pair in (self.kernel_shape, self.origin, self.strides, self.dilations)]
        plan = SamplingPlan(
            "convolution", operands, layouts, len(inputs), counts, (width, height), device,
            convolution=(output_width, *pairs),
        )  # fmt: skip
        return Launch(self.name, plan, layouts[: len(inputs)], layouts[len(inputs) :], device)


class DeformColumns(DeformColumnsBase):
    """Samples the columns of a deformable convolution, `(N, H, W, taps, C)`.

    Inputs: x, `(N, C, ...)`; offset, `(N, offset_groups * taps * 2, H, W)`, as y then x in pixels; and optionally mask,
    `(N, offset_groups * taps, H, W)`.
    """

    name: ClassVar[str] = "deform_columns"

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        check = check_shapes(self, inputs).has("x", "offset", "mask", optional=1)
        return self.compute_columns_shape(check, len(inputs) == 3)

    def ensure_layouts(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return [ensure_dense_image(x, index == 0) for index, x in enumerate(inputs)]

    def create_launch(self, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
        roles = [*("input", "coordinates", "scales")[: len(inputs)], "samples"]
        return self.create_columns_launch(roles, inputs, as_tuple(shape), device)


class DeformColumnsGrad(DeformColumnsBase):
    """The gradients of x, offset and mask. Inputs: the columns' gradient, `initial`, then those of `DeformColumns`.

    The gradient of x is added to `initial`, so that blocks of columns can share one sum. The two may share memory.
    """

    name: ClassVar[str] = "deform_columns_grad"

    def compute_shape(self, inputs: Sequence[Shape]) -> ResultShape:
        check = check_shapes(self, inputs).has("dy", "initial", "x", "offset", "mask", optional=1)
        check.static_sizes("dy", self.compute_columns_shape(check, len(inputs) == 5)).same_dtype("dy", "x")
        check.static_sizes("initial", check["x"]).same_dtype("initial", "x")
        return tuple(inputs[2:])

    def ensure_layouts(self, inputs: Sequence[Array]) -> Sequence[Array]:
        images = [ensure_dense_image(x, index < 2) for index, x in enumerate(inputs[1:])]
        return [ensure_dense_suffix(inputs[0], make_axis_order(5), 4), *images]

    def create_launch(self, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
        return self.create_strided_launch(inputs, as_tuple(shape), device)

    def create_strided_launch(
        self, inputs: Sequence[Layout], results: Sequence[Shape | Layout], device: Device
    ) -> Launch:
        """Return the launch for validated `inputs`. A `Layout` in `results` may be a block of a larger gradient."""
        roles = ["samples", "initial_gradient", "input", "coordinates", "scales"][: len(inputs)]
        roles += ["input_gradient", "coordinate_gradient", "scale_gradient"][: len(inputs) - 2]
        return self.create_columns_launch(roles, inputs, results, device)
