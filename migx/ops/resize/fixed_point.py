"""Selects the fixed-point kernel for resizing uint8 images."""

from collections.abc import Sequence

from migx.arrays import Layout
from migx.device import Device
from migx.device.launch import Launch
from migx.kernels.image.plan import ResizeUint8Plan
from migx.kernels.image.taps import create_fixed_point_filter
from migx.ops.separable import Tables

MIN_FIXED_POINT_SIDE = 12  # of the input and the output; smaller images leave most lanes unused


def create_fixed_point_launch(
    name: str, x: Layout, output_shape: Sequence[int], axis_order: Sequence[int], tables: Tables, device: Device,
    clips_intermediate: bool = False,
) -> Launch | None:  # fmt: skip
    """Return None unless `tables` resize two axes, within the accuracy bound.

    Neither that nor the order of the axes depends on the layout, so every view gives the bits of its contiguous copy.
    With `clips_intermediate`, the inner axis in memory is resized first, and the result of that is clipped to [0, 255].
    """
    resized = [(axis, table) for axis, table in enumerate(tables) if table is not None]
    if len(resized) != 2:
        return None
    if clips_intermediate:
        resized.sort(key=lambda pair: -axis_order.index(pair[0]))
    (first_axis, first_table), (second_axis, second_table) = resized
    sides = x.shape[first_axis], x.shape[second_axis], output_shape[first_axis], output_shape[second_axis]
    if min(sides) < MIN_FIXED_POINT_SIDE or not (image_filter := create_fixed_point_filter(first_table, second_table)):
        return None
    output = Layout.create_dense(x.dtype, output_shape, axis_order)
    plan = ResizeUint8Plan(image_filter, first_axis, second_axis, output_shape, axis_order, device, clips_intermediate)
    return Launch(name, plan, [x], [output], device)
