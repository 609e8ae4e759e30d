"""The parsers of RoiAlign and MaxRoiPool."""

from collections.abc import Sequence

from migx.errors import FormatError
from migx.ir import Instruction
from migx.onnx.node import Node, parser
from migx.ops import Convert, RoiAlign, RoiPool, Slice, Squeeze
from migx.ops.attributes import choice, integer, sequence_of


@parser("RoiAlign")
def parse_roi_align(node: Node) -> Sequence[Instruction]:
    default_coordinate_mode = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    return node.add(
        RoiAlign(
            coordinate_transformation_mode=node.take("coordinate_transformation_mode", default_coordinate_mode),
            mode=choice("avg", "max")("mode", node.take("mode", "avg")),
            output_height=node.take("output_height", 1),
            output_width=node.take("output_width", 1),
            sampling_ratio=node.take("sampling_ratio", 0),
            spatial_scale=node.take("spatial_scale", 1.0),
        )
    )


@parser("MaxRoiPool")
def parse_max_roi_pool(node: Node) -> Sequence[Instruction]:
    """The first column of its boxes holds their batch indices."""
    if len(bins := sequence_of(integer())("pooled_shape", node.take("pooled_shape", ()))) != 2:
        raise FormatError(f"pooled_shape: expected a height and a width, got {bins}")
    [corners], [column] = (
        node.add(Slice(axes=(1,), starts=(start,), ends=(end,)), [node.input(1)]) for start, end in ((1, 6), (0, 1))
    )
    batch_indices = node.add(Convert(target_type="int64"), node.add(Squeeze(axes=(1,)), [column]))
    op = RoiPool(output_height=bins[0], output_width=bins[1], spatial_scale=node.take("spatial_scale", 1.0))
    return node.add(op, [node.input(0), corners, *batch_indices])
