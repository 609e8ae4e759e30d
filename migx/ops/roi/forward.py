"""Forward RoiAlign. The operator classes bind these functions as their methods.

The inputs are the feature maps, rois and batch_indices.
"""

from collections.abc import Sequence

from migx.arrays import Layout, get_axis_order
from migx.device import Device
from migx.device.launch import Launch
from migx.dtypes import FLOAT_DTYPES, Array, get_accumulator_dtype
from migx.kernels.roi.plan import RoiForwardPlanFactory
from migx.ops.operation import ResultShape, as_tuple
from migx.ops.roi.base import RoiAlignBase, ensure_feature_map_layouts, ensure_roi_dtype, should_stream_stores
from migx.shape import Shape, check_shapes


def compute_shape(op: RoiAlignBase, inputs: Sequence[Shape]) -> Shape:
    """Validate the input shapes and return the result's shape, `(R, C, *bins)`."""
    check = check_shapes(op, inputs).has(*op.feature_map_names, "rois", "batch_indices")
    return op.compute_pooled_shape(check, (*FLOAT_DTYPES, "uint8"))


def ensure_layouts(op: RoiAlignBase, inputs: Sequence[Array]) -> Sequence[Array]:
    """Return `inputs`, copying each array whose strides or dtype the kernel does not support."""
    if len(inputs) == 3 and inputs[0].flags.c_contiguous and inputs[1].itemsize > 2:
        return inputs
    return [*ensure_feature_map_layouts(inputs[:-2]), ensure_roi_dtype(inputs[-2]), inputs[-1]]


def create_launch(op: RoiAlignBase, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
    """Create the launch for validated `inputs` in supported layouts. Its vertices are planned on each run."""
    [pooled] = as_tuple(shape)
    output = Layout.create_dense(pooled.dtype, pooled.static_lens, get_axis_order(inputs[0]))
    compute_dtype, streams_output = get_accumulator_dtype(pooled.dtype), should_stream_stores(output)
    plan_factory = RoiForwardPlanFactory(
        op.name, op.plan_attributes, inputs[:-2], inputs[-2], compute_dtype, device, streams_output
    )
    return Launch(op.name, plan_factory, inputs, [output], device)
