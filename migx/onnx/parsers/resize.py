"""Parsers of Resize and Upsample."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from migx.errors import ArgumentError
from migx.ir import Instruction
from migx.ir.instruction import Literal
from migx.onnx.node import Node, parser
from migx.ops import Resize
from migx.ops.attributes import number, sequence_of
from migx.ops.resize.resize import CROP_MODE

_FORWARDED_ATTRIBUTES = (
    "mode",
    "nearest_mode",
    "coordinate_transformation_mode",
    "cubic_coeff_a",
    "antialias",
    "axes",
    "exclude_outside",
    "extrapolation_value",
    "keep_aspect_ratio_policy",
)


@parser("Resize")
def parse_resize(node: Node) -> Sequence[Instruction]:
    if node.opset < 11:
        return parse_upsample(node)
    attributes = {name: node.take(name) for name in _FORWARDED_ATTRIBUTES if name in node.attributes}
    roi, scales, sizes = (_drop_if_empty(node.optional_input(index)) for index in (1, 2, 3))
    if scales and sizes and scales.tensor_shape.dynamic:  # opset 11 requires this input, so it will be empty
        scales = None
    sizes_or_scales = scales or sizes
    if sizes_or_scales is None or (scales and sizes):
        raise ArgumentError(f"expected scales or sizes, got {'both' if sizes_or_scales else 'neither'}")
    # ONNX ignores these inputs and attributes where they do not apply.
    if attributes.get("coordinate_transformation_mode") != CROP_MODE:
        roi = None
        attributes.pop("extrapolation_value", None)
    if attributes.get("mode", "nearest") == "nearest":
        attributes.pop("antialias", None)
    if scales:
        attributes.pop("keep_aspect_ratio_policy", None)
    return _add_resize(node, attributes, "scales" if scales else "sizes", sizes_or_scales, roi)


@parser("Upsample")
def parse_upsample(node: Node) -> Sequence[Instruction]:
    mode = node.take("mode", "nearest")
    attributes: dict[str, Any] = {
        "mode": "linear" if mode == "bilinear" else mode,
        "nearest_mode": "simple",
        "coordinate_transformation_mode": "asymmetric",
    }
    if node.opset >= 9:
        return _add_resize(node, attributes, "scales", node.input(1), None)
    scales = node.take("scales") if node.opset >= 7 else [1, 1, node.take("height_scale"), node.take("width_scale")]
    return node.add(Resize(scales=sequence_of(number())("scales", scales), **attributes))


def _drop_if_empty(value: Instruction | None) -> Instruction | None:
    return None if value is None or 0 in value.tensor_shape.lens else value


def _add_resize(
    node: Node, attributes: dict[str, Any], name: str, sizes_or_scales: Instruction, roi: Instruction | None
) -> Sequence[Instruction]:
    """Add a Resize. `name` is "sizes" or "scales". Constant inputs become attributes, for static shape inference."""
    if (sizes_or_scales.tensor_shape.dtype.kind in "iu") != (name == "sizes"):
        raise ArgumentError(f"expected sizes as integers and scales as floats, got {name} as {sizes_or_scales.shape}")
    if roi and isinstance(roi.op, Literal):
        attributes["roi"], roi = roi.op.value.astype(np.float64).tolist(), None
    if roi is None and isinstance(sizes_or_scales.op, Literal):
        return node.add(Resize(**attributes, **{name: sizes_or_scales.op.value.tolist()}), [node.input(0)])
    return node.add(Resize(**attributes), [node.input(0), sizes_or_scales, *filter(None, [roi])])
