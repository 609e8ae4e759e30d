"""Multi-scale deformable attention and its gradients."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, Self

from migx.arrays import Layout, make_axis_order
from migx.device import Device
from migx.device.launch import Launch
from migx.dtypes import FLOAT_DTYPES, INT32_MAX, INTEGER_DTYPES, Array
from migx.errors import ArgumentError, LimitError
from migx.kernels.sampling.plan import SamplingPlan
from migx.ops.attributes import attribute, integer, sequence_of
from migx.ops.operation import ResultShape, as_tuple
from migx.ops.sampling.base import MAX_SIDE, describe_operand, ensure_dense_suffix, normalize_strides
from migx.ops.tiled import TiledOperation
from migx.shape import Shape, ShapeChecks, check_shapes

INPUT_NAMES = "value", "locations", "weights"
MAX_HEAD_POINTS = 1 << 20  # of one query; they are summed in one block


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeformableAttentionBase(TiledOperation):
    """The attributes and the shape inference of `DeformableAttention` and its gradient."""

    level_sizes: tuple[tuple[int, ...], ...] = attribute((), sequence_of(sequence_of(integer(1, MAX_SIDE))))
    point_counts: tuple[int, ...] = attribute(
        (), sequence_of(integer(0))
    )  # by level, if levels and points share an axis

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(len(size) != 2 for size in self.level_sizes):
            raise ArgumentError(f"{self.name}: level_sizes: expected (H, W) for each level, got {self.level_sizes}")
        if self.point_counts and self.level_sizes and len(self.point_counts) != len(self.level_sizes):
            raise ArgumentError(
                f"{self.name}: point_counts: expected one for each of {len(self.level_sizes)} levels, "
                f"got {self.point_counts}"
            )

    def compute_attended_shape(self, check: ShapeChecks, has_size_input: bool) -> Shape:
        """Validate the inputs of `check`, and return the forward result's shape."""
        if has_size_input == bool(self.level_sizes):
            raise ArgumentError(
                f"{self.name}: level_sizes: expected at least one level, from either the attribute or an input"
            )
        pixel_count = None if has_size_input else sum(height * width for height, width in self.level_sizes)
        if (pixel_count or 0) > INT32_MAX:
            raise LimitError(f"{self.name}: level_sizes: expected at most {INT32_MAX} pixels, got {self.level_sizes}")
        level_count = len(self.level_sizes or self.point_counts) or "levels"
        points = (sum(self.point_counts),) if self.point_counts else (level_count, "points")
        value = check["value"]
        if value.ndim == 4 and isinstance(value.lens[1], int) and pixel_count not in (None, value.lens[1]):
            check.fail("value", f"{pixel_count} pixels along axis 1, the sum of H * W over {self.level_sizes}", value)
        check.lens("value", "N", None, "heads", "channels").lens("locations", "N", "queries", "heads", *points, 2)
        check.lens("weights", "N", "queries", "heads", *points)
        for name in INPUT_NAMES:
            check.dtype(name, FLOAT_DTYPES)
        if has_size_input:
            check.lens("level_sizes", level_count, 2).dtype("level_sizes", INTEGER_DTYPES)
        batch_size, _, head_count, channel_count = value.lens
        width = head_count * channel_count if isinstance(head_count, int) and isinstance(channel_count, int) else None
        return Shape(value.dtype, (batch_size, check["weights"].lens[1], width))

    def replace_attributes(self, values: Sequence[Array], inputs: Sequence[Shape]) -> Self:
        return dataclasses.replace(self, level_sizes=values[0].tolist())

    def ensure_layouts(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """The kernel needs the channels of a head, and the points of a head, to be contiguous."""
        return [ensure_dense_suffix(x, make_axis_order(x.ndim), max(1, x.ndim - 3)) for x in inputs]

    def list_point_counts(self, weight_sizes: Sequence[int]) -> tuple[int, ...]:
        """Return the number of points of each level, for weights of shape `weight_sizes`."""
        point_counts = self.point_counts or (weight_sizes[-1],) * len(self.level_sizes)
        if sum(point_counts) > MAX_HEAD_POINTS:
            raise LimitError(f"{self.name}: expected at most {MAX_HEAD_POINTS} points per head, got {point_counts}")
        return point_counts

    def create_attention_launch(self, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
        layouts = [normalize_strides(x, make_axis_order(len(x.shape)), max(1, len(x.shape) - 3)) for x in inputs]
        layouts += [Layout.create_dense(result.dtype, result.static_lens) for result in as_tuple(shape)]
        value, _, weights = inputs[-3:]
        batch_size, _, head_count, channel_count = value.shape
        point_counts = self.list_point_counts(weights.shape)
        roles = ["input", "coordinates", "scales", "samples"]
        if len(inputs) == 4:
            roles = ["samples", *roles[:3], "input_gradient", "coordinate_gradient", "scale_gradient"]
        operands = {
            role: describe_operand(
                index,
                group_axis=2,
                item_axis=1,
                channel_axis=len(layout.shape) - 1,
                step=channel_count if role == "samples" else 1,
            )
            for index, (role, layout) in enumerate(zip(roles, layouts, strict=True))
        }
        counts = batch_size, head_count, channel_count, weights.shape[1], sum(point_counts)
        levels = [(*size, count) for size, count in zip(self.level_sizes, point_counts, strict=True)]
        plan = SamplingPlan("attention", operands, layouts, len(inputs), counts, (1, 1), device, levels=levels)  # type: ignore[arg-type]
        return Launch(self.name, plan, layouts[: len(inputs)], layouts[len(inputs) :], device)


class DeformableAttention(DeformableAttentionBase):
    """See `migx.deformable_attention`. Inputs: value, locations, weights, and optionally level_sizes."""

    name: ClassVar[str] = "deformable_attention"
    tensor_input_count: ClassVar[int] = 3

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        check = check_shapes(self, inputs).has(*INPUT_NAMES, "level_sizes", optional=1)
        return self.compute_attended_shape(check, len(inputs) == 4)

    create_launch = DeformableAttentionBase.create_attention_launch


class DeformableAttentionGrad(DeformableAttentionBase):
    """The gradients of value, locations and weights. Inputs: dy, then those of `DeformableAttention`."""

    name: ClassVar[str] = "deformable_attention_grad"
    tensor_input_count: ClassVar[int] = 4

    def compute_shape(self, inputs: Sequence[Shape]) -> ResultShape:
        check = check_shapes(self, inputs).has("dy", *INPUT_NAMES, "level_sizes", optional=1)
        check.static_sizes("dy", self.compute_attended_shape(check, len(inputs) == 5)).same_dtype("dy", "value")
        return tuple(inputs[1:4])

    create_launch = DeformableAttentionBase.create_attention_launch
