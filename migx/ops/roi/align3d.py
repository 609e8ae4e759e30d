"""RoiAlign on volumes, and its gradient."""

import functools
from dataclasses import dataclass
from typing import ClassVar

from migx.ops.attributes import attribute
from migx.ops.roi import backward, forward
from migx.ops.roi.align import RoiAlign2dBase
from migx.ops.roi.base import check_bin_count


@dataclass(frozen=True, kw_only=True)
class RoiAlign3dBase(RoiAlign2dBase):
    """The attributes of RoiAlign on a volume."""

    output_depth: int = attribute(1, check_bin_count)

    @functools.cached_property
    def bins(self) -> tuple[int, ...]:
        return self.output_depth, self.output_height, self.output_width


class RoiAlign3d(RoiAlign3dBase):
    """RoiAlign on volumes. Inputs: x, `(N, C, D, H, W)`; rois, as x1, y1, z1, x2, y2, z2; batch_indices."""

    name: ClassVar[str] = "roialign3d"

    compute_shape = forward.compute_shape
    ensure_layouts = forward.ensure_layouts
    create_launch = forward.create_launch


class RoiAlign3dGrad(RoiAlign3dBase):
    """The gradient of `RoiAlign3d` with respect to x. Inputs: dy, rois, batch_indices, x."""

    name: ClassVar[str] = "roialign3d_grad"

    compute_shape = backward.compute_shape
    ensure_layouts = backward.ensure_layouts
    create_launch = backward.create_launch
