"""Parsers of GridSample and AffineGrid."""

from collections.abc import Sequence

from migx.ir import Instruction
from migx.ir.instruction import Literal
from migx.onnx.node import Node, parser
from migx.ops import AffineGrid, GridSample
from migx.ops.attributes import choice


@parser("GridSample")
def parse_grid_sample(node: Node) -> Sequence[Instruction]:
    prefix = "bi" if node.opset < 20 else ""
    mode = choice("nearest", f"{prefix}linear", f"{prefix}cubic")("mode", node.take("mode", f"{prefix}linear"))
    return node.add(
        GridSample(
            mode=mode.removeprefix(prefix),
            padding_mode=node.take("padding_mode", "zeros"),
            align_corners=node.take("align_corners", False),
        )
    )


@parser("AffineGrid")
def parse_affine_grid(node: Node) -> Sequence[Instruction]:
    align_corners = node.take("align_corners", False)
    if isinstance(node.input(1).op, Literal):
        return node.add(AffineGrid(size=node.integers("size", 1), align_corners=align_corners), [node.input(0)])
    return node.add(AffineGrid(align_corners=align_corners))
