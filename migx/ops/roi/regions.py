"""RoiPool, rotated and position-sensitive RoiAlign, and their gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np

from migx.arrays import Layout, ensure_dense_axes, get_axis_order
from migx.device import Device
from migx.device.launch import Launch
from migx.dtypes import (
    AVERAGED_DTYPES,
    FLOAT64,
    FLOAT_DTYPES,
    INT32_MAX,
    INT64,
    INTEGER_DTYPES,
    NUMERIC_DTYPES,
    Array,
    get_coordinate_dtype,
)
from migx.errors import LimitError
from migx.kernels.regions.plan import RegionPlanFactory
from migx.ops.attributes import attribute, flag, integer, number
from migx.ops.operation import ResultShape, as_tuple
from migx.ops.roi.base import MAX_SAMPLING_RATIO, check_bin_count, ensure_feature_map_layouts
from migx.ops.tiled import TiledOperation
from migx.shape import Shape, check_shapes


@dataclass(frozen=True, kw_only=True)
class RegionOperation(TiledOperation):
    """Inputs: x, `(N, C, H, W)`; rois; batch_indices, `(R,)`. A gradient's are dy, rois, batch_indices and x."""

    has_data_dependent_plan: ClassVar[bool] = True
    kind: ClassVar[str]
    is_gradient: ClassVar[bool] = False

    output_height: int = attribute(1, check_bin_count)
    output_width: int = attribute(1, check_bin_count)
    spatial_scale: float = attribute(1.0, number(positive=True))

    @property
    def bins(self) -> tuple[int, int]:
        return self.output_height, self.output_width

    def get_plan_options(self) -> dict[str, Any]:
        """Return the attributes of the subclass."""
        base_names = {field.name for field in fields(RegionOperation)}
        return {name: value for name, value in self.reflect().items() if name not in base_names}

    def compute_shape(self, inputs: Sequence[Shape]) -> ResultShape:
        with_indices = getattr(self, "with_indices", False)
        names = ["dy", "rois", "batch_indices", "x", *["indices"] * with_indices]
        check = check_shapes(self, inputs).has(*(names if self.is_gradient else ["x", *names[1:3]]))
        check.lens("x", None, None, None, None).dtype("x", FLOAT_DTYPES if self.is_gradient else AVERAGED_DTYPES)
        check.lens("rois", "R", 4 + (self.kind == "rotated")).dtype("rois", NUMERIC_DTYPES)
        x = check.lens("batch_indices", "R").dtype("batch_indices", INTEGER_DTYPES)["x"]
        (_, channel_count, height, width), bin_count = x.lens, self.output_height * self.output_width
        if isinstance(height, int) and isinstance(width, int) and not 0 < height * width <= INT32_MAX:
            check.fail("x", f"1 to {INT32_MAX} pixels in each plane", x, LimitError)
        if self.kind == "position_sensitive":
            if isinstance(channel_count, int) and channel_count % bin_count:
                check.fail("x", f"a channel count that is a multiple of the {bin_count} bins", x)
            channel_count = channel_count // bin_count if isinstance(channel_count, int) else None
        pooled = Shape(x.dtype, (check["rois"].lens[0], channel_count, *self.bins))
        if not self.is_gradient:
            return (pooled, Shape("int32", pooled.lens)) if with_indices else pooled
        check.static_sizes("dy", pooled).same_dtype("dy", "x")
        if with_indices:
            check.static_sizes("indices", pooled).dtype("indices", ["int32"])
        return x

    def ensure_layouts(self, inputs: Sequence[Array]) -> Sequence[Array]:
        values, rois, batch_indices, *others = inputs
        rois = rois.astype(get_coordinate_dtype(rois.dtype), copy=False)
        if batch_indices.dtype != INT64:
            batch_indices = np.minimum(batch_indices.astype(FLOAT64), 2.0**62).astype(INT64)
        values = _ensure_dense_bins(values) if self.is_gradient else ensure_feature_map_layouts([values])[0]
        return [values, rois, batch_indices, *others[:1], *map(_ensure_dense_bins, others[1:])]

    def create_launch(self, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
        order = get_axis_order(inputs[3 if self.is_gradient else 0])
        outputs = [Layout.create_dense(result.dtype, result.static_lens, order) for result in as_tuple(shape)]
        plan = RegionPlanFactory(
            self.name, self.kind, inputs, self.bins, self.spatial_scale, device, **self.get_plan_options()
        )
        return Launch(
            self.name,
            plan,
            [_join_bins(x) if self.is_gradient and i in (0, 4) else x for i, x in enumerate(inputs)],
            outputs if self.is_gradient else list(map(_join_bins, outputs)),
            device,
        )


def _ensure_dense_bins(pooled: Array) -> Array:
    order = get_axis_order(pooled)
    return ensure_dense_axes(pooled, order, 2 + (order[-1] == 1))


def _join_bins(pooled: Layout) -> Layout:
    """Give an axis of one column the stride of the rows, since the kernel steps through all bins by that stride."""
    return (
        Layout(pooled.dtype, pooled.shape, (*pooled.strides[:3], pooled.strides[2])) if pooled.shape[3] == 1 else pooled
    )


@dataclass(frozen=True, kw_only=True)
class RoiPoolBase(RegionOperation):
    kind: ClassVar[str] = "maximum"

    with_indices: bool = attribute(False, flag)  # the int32 index of each maximum in its plane, or -1
    ignores_nan: bool = attribute(False, flag)  # as in torchvision, where a maximum starts as the lowest float32


class RoiPool(RoiPoolBase):
    """ONNX's MaxRoiPool. See `migx.roi_pool`."""

    name: ClassVar[str] = "roi_pool"


class RoiPoolGrad(RoiPoolBase):
    """The gradient of `RoiPool`. With `with_indices` it takes those as a last input, and does not read x."""

    name: ClassVar[str] = "roi_pool_grad"
    is_gradient: ClassVar[bool] = True


@dataclass(frozen=True, kw_only=True)
class PsRoiAlignBase(RegionOperation):
    kind: ClassVar[str] = "position_sensitive"

    sampling_ratio: int = attribute(0, integer(-INT32_MAX, MAX_SAMPLING_RATIO))


class PsRoiAlign(PsRoiAlignBase):
    """Position-sensitive RoiAlign. See `migx.ps_roi_align`."""

    name: ClassVar[str] = "ps_roi_align"


class PsRoiAlignGrad(PsRoiAlignBase):
    """The gradient of `PsRoiAlign`."""

    name: ClassVar[str] = "ps_roi_align_grad"
    is_gradient: ClassVar[bool] = True


@dataclass(frozen=True, kw_only=True)
class RoiAlignRotatedBase(RegionOperation):
    kind: ClassVar[str] = "rotated"

    sampling_ratio: int = attribute(0, integer(-INT32_MAX, MAX_SAMPLING_RATIO))
    aligned: bool = attribute(True, flag)
    clockwise: bool = attribute(False, flag)


class RoiAlignRotated(RoiAlignRotatedBase):
    """RoiAlign of rotated boxes, `(R, 5)`. See `migx.roi_align_rotated`."""

    name: ClassVar[str] = "roi_align_rotated"


class RoiAlignRotatedGrad(RoiAlignRotatedBase):
    """The gradient of `RoiAlignRotated`."""

    name: ClassVar[str] = "roi_align_rotated_grad"
    is_gradient: ClassVar[bool] = True
