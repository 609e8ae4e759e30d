"""The IoU and the NMS of rotated boxes: the center's x and y, the width, the height, and degrees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from migx.arrays import Layout
from migx.device import Device
from migx.device.launch import Launch
from migx.dtypes import NUMERIC_DTYPES, Array, get_coordinate_dtype
from migx.kernels.nms.iou_plan import IouPlan
from migx.ops.attributes import attribute, flag
from migx.ops.nms import Nms
from migx.ops.operation import ResultShape, as_tuple
from migx.ops.tiled import TiledOperation
from migx.shape import Shape, check_shapes


@dataclass(frozen=True, kw_only=True)
class NmsRotated(Nms):
    """`Nms` for boxes of shape `(N, 5)`. See `migx.nms_rotated`."""

    name: ClassVar[str] = "nms_rotated"
    coordinate_count: ClassVar[int] = 5

    clockwise: bool = attribute(False, flag)

    def convert_boxes(self, boxes: Array) -> Array:
        return boxes * np.array([1, 1, 1, 1, -1.0 if self.clockwise else 1.0])


@dataclass(frozen=True, kw_only=True)
class BoxIouRotated(TiledOperation):
    """Inputs: boxes1, `(N, 5)`; boxes2, `(M, 5)`. See `migx.box_iou_rotated`."""

    name: ClassVar[str] = "box_iou_rotated"

    clockwise: bool = attribute(False, flag)

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        check = check_shapes(self, inputs).has("boxes1", "boxes2")
        for name in "boxes1", "boxes2":
            check.lens(name, None, 5).dtype(name, NUMERIC_DTYPES)
        dtype = np.result_type(*(get_coordinate_dtype(boxes.dtype) for boxes in inputs))
        return Shape(dtype, [boxes.lens[0] for boxes in inputs])

    def ensure_layouts(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return [boxes.astype(get_coordinate_dtype(boxes.dtype), copy=False) for boxes in inputs]

    def create_launch(self, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
        [result] = as_tuple(shape)
        output = Layout.create_dense(result.dtype, result.static_lens)
        row_count, column_count = result.static_lens
        return Launch(self.name, IouPlan(row_count, column_count, self.clockwise, device), inputs, [output], device)
