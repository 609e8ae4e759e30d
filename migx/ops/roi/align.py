"""RoiAlign on images, and its gradient."""

from dataclasses import dataclass
from typing import ClassVar

from migx.ops.attributes import attribute, number
from migx.ops.roi import backward, forward
from migx.ops.roi.base import RoiAlignBase


@dataclass(frozen=True, kw_only=True)
class RoiAlign2dBase(RoiAlignBase):
    """The attributes of RoiAlign on a single feature map."""

    spatial_scale: float = attribute(1.0, number(positive=True))

    @property
    def scales(self) -> tuple[float, ...]:
        return (self.spatial_scale,)


class RoiAlign(RoiAlign2dBase):
    """Pools each box of a feature map to `output_height` x `output_width` bins, as ONNX's RoiAlign does.

    Inputs: x, `(N, C, H, W)`; rois, `(R, 4)`; batch_indices, `(R,)`. `coordinate_transformation_mode` "half_pixel"
    corresponds to `aligned=True`. See `migx.roi_align` for the other attributes.
    """

    name: ClassVar[str] = "roialign"

    compute_shape = forward.compute_shape
    ensure_layouts = forward.ensure_layouts
    create_launch = forward.create_launch


class RoiAlignGrad(RoiAlign2dBase):
    """The gradient of `RoiAlign` with respect to x. Inputs: dy, rois, batch_indices, x."""

    name: ClassVar[str] = "roialign_grad"

    compute_shape = backward.compute_shape
    ensure_layouts = backward.ensure_layouts
    create_launch = backward.create_launch
