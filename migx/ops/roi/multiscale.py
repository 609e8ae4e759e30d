"""RoiAlign on a feature pyramid, and its gradient."""

from dataclasses import dataclass
from typing import ClassVar

from migx.constants import MAX_LEVELS
from migx.errors import ArgumentError
from migx.ops.attributes import attribute, integer, number, sequence_of
from migx.ops.roi import backward, forward
from migx.ops.roi.base import RoiAlignBase


@dataclass(frozen=True, kw_only=True)
class MultiScaleRoiAlignBase(RoiAlignBase):
    """The attributes of RoiAlign on a feature pyramid."""

    spatial_scales: tuple[float, ...] = attribute((1.0,), sequence_of(number(positive=True)))
    # A box with this side length is assigned to the level whose scale is 2 ** -canonical_level.
    canonical_scale: float = attribute(224.0, number(positive=True))
    canonical_level: int = attribute(4, integer(-64, 64))

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= len(self.scales) <= MAX_LEVELS or list(self.scales) != sorted(self.scales, reverse=True):
            raise ArgumentError(
                f"{self.name}: spatial_scales: expected 1 to {MAX_LEVELS} scales, the finest first, got {self.scales}"
            )

    @property
    def scales(self) -> tuple[float, ...]:
        return self.spatial_scales

    @property
    def canonical_box(self) -> tuple[float, int]:
        return self.canonical_scale, self.canonical_level


class MultiScaleRoiAlign(MultiScaleRoiAlignBase):
    """RoiAlign on a feature pyramid, where the size of each box selects its level.

    Inputs: the levels, finest first; rois; batch_indices. See `migx.multiscale_roi_align` for the attributes.
    """

    name: ClassVar[str] = "multiscale_roialign"

    compute_shape = forward.compute_shape
    ensure_layouts = forward.ensure_layouts
    create_launch = forward.create_launch


class MultiScaleRoiAlignGrad(MultiScaleRoiAlignBase):
    """The gradient of `MultiScaleRoiAlign` for each level. Inputs: dy, rois, batch_indices, the levels."""

    name: ClassVar[str] = "multiscale_roialign_grad"

    compute_shape = backward.compute_shape
    ensure_layouts = backward.ensure_layouts
    create_launch = backward.create_launch
