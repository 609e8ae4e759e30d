"""The gradient of RoiAlign. The operator classes bind these functions as their methods.

The inputs are dy, rois, batch_indices and the feature maps. The results are the gradients of the feature maps.
"""

from collections.abc import Sequence

from migx.arrays import Layout, ensure_dense_axes, get_axis_order, is_innermost_axis
from migx.device import Device
from migx.device.launch import Launch
from migx.dtypes import FLOAT64, MAX_FLOAT32_TERMS, Array, get_accumulator_dtype
from migx.kernels.roi.plan import RoiBackwardPlanFactory
from migx.ops.operation import ResultShape
from migx.ops.roi.base import RoiAlignBase, ensure_feature_map_layouts, ensure_roi_dtype
from migx.shape import Shape, check_shapes


def compute_shape(op: RoiAlignBase, inputs: Sequence[Shape]) -> ResultShape:
    """Validate the input shapes and return the shape of each feature map's gradient."""
    check = check_shapes(op, inputs).has("dy", "rois", "batch_indices", *op.feature_map_names)
    op.compute_pooled_shape(check)
    check.lens("dy", "R", "C", *op.bins).same_dtype("dy", op.feature_map_names[0])
    return inputs[3] if len(inputs) == 4 else tuple(inputs[3:])


def ensure_layouts(op: RoiAlignBase, inputs: Sequence[Array]) -> Sequence[Array]:
    """Return `inputs`, copying each array that the kernel reads and whose strides or dtype it does not support."""
    dy, rois, batch_indices, *feature_maps = inputs
    axis_order = get_axis_order(dy)
    dy = ensure_dense_axes(dy, axis_order, len(op.bins) + (axis_order[-1] == 1))
    if op.mode != "avg":  # the gradient of an average does not read the feature maps
        feature_maps = ensure_feature_map_layouts(feature_maps)
    return [dy, ensure_roi_dtype(rois), batch_indices, *feature_maps]


def create_launch(op: RoiAlignBase, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
    """Create the launch for validated `inputs` in supported layouts. Its vertices are planned on each run."""
    dy, rois, _, *feature_maps = inputs
    gradients = [
        Layout.create_dense(dy.dtype, layout.shape, get_axis_order(feature_maps[0])) for layout in feature_maps
    ]
    # All bins of a row may add to one element.
    compute_dtype = FLOAT64 if op.bins[-1] > MAX_FLOAT32_TERMS else get_accumulator_dtype(dy.dtype)
    plan_factory = RoiBackwardPlanFactory(
        op.name, op.plan_attributes, feature_maps, rois, compute_dtype, device, is_innermost_axis(dy, 1)
    )
    return Launch(op.name, plan_factory, inputs, gradients, device)
