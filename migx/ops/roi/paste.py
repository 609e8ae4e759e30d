"""The pasting of masks into images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from migx.arrays import Layout, ensure_dense_axes
from migx.device import Device
from migx.device.launch import Launch
from migx.dtypes import AVERAGED_DTYPES, FLOAT64, INT32_MAX, NUMERIC_DTYPES, Array
from migx.kernels.regions.paste_plan import PastePlan
from migx.ops.attributes import attribute, integer, number, optional
from migx.ops.operation import ResultShape, as_tuple
from migx.ops.tiled import TiledOperation
from migx.shape import Shape, check_shapes


@dataclass(frozen=True, kw_only=True)
class PasteMasks(TiledOperation):
    """Inputs: masks, `(R, h, w)`; boxes, `(R, 4)`. See `migx.paste_masks`."""

    name: ClassVar[str] = "paste_masks"

    height: int = attribute(1, integer(0))
    width: int = attribute(1, integer(0))
    threshold: float | None = attribute(None, optional(number()))

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        check = check_shapes(self, inputs).has("masks", "boxes").lens("masks", "R", None, None).lens("boxes", "R", 4)
        masks = check.dtype("masks", AVERAGED_DTYPES).dtype("boxes", NUMERIC_DTYPES)["masks"]
        if not all(0 < side <= INT32_MAX for side in masks.lens[1:] if isinstance(side, int)):
            check.fail("masks", f"sides of 1 to {INT32_MAX} pixels", masks)
        return Shape(masks.dtype if self.threshold is None else "bool", (masks.lens[0], self.height, self.width))

    def ensure_layouts(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return [ensure_dense_axes(inputs[0], (0, 1, 2), 1), np.ascontiguousarray(inputs[1], FLOAT64)]

    def create_launch(self, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
        [result] = as_tuple(shape)
        output = Layout.create_dense(result.dtype, result.static_lens)
        return Launch(self.name, PastePlan(inputs[0], output, self.threshold, device), inputs, [output], device)
