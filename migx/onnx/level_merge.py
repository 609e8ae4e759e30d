"""Rewrites the scatters that merge the RoiAlign results of a pyramid's levels into one MergeRows node.

Exporters emit one scatter per level, which moves one element at a time and copies the whole tensor.
"""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from migx.ir import Instruction
from migx.onnx.model import get_qualified_op_type, read_attributes
from migx.onnx.node import Node, parser
from migx.onnx.rewriter import GraphRewriter
from migx.ops import MergeRows

MERGE_ROWS_OP_TYPE = "migx.MergeRows"


@parser(MERGE_ROWS_OP_TYPE)
def parse_merge_rows(node: Node) -> Sequence[Instruction]:
    return node.add(MergeRows())


class LevelMergeRewriter(GraphRewriter):
    def rewrite_node(self, node: onnx.NodeProto) -> onnx.NodeProto | None:
        return (self.rewrite_shape_node(node) or self.rewrite_scatter_node(node)) if node.input else None

    def find_roi_align_producer(self, name: str) -> onnx.NodeProto | None:
        cast = self.get_producer(name, "Cast")
        return self.get_producer(cast.input[0] if cast else name, "RoiAlign")

    def rewrite_shape_node(self, node: onnx.NodeProto) -> onnx.NodeProto | None:
        """Return a replacement for the Shape of a RoiAlign result that depends only on the RoiAlign's inputs."""
        is_full_shape = get_qualified_op_type(node) == "Shape" and read_attributes(node) in ({}, {"start": 0})
        roi_align = self.find_roi_align_producer(node.input[0]) if is_full_shape else None
        if roi_align is None:
            return None
        output_size = [read_attributes(roi_align).get(f"output_{side}", 1) for side in ("height", "width")]
        box_count = self.add_node("Gather", self.add_node("Shape", roi_align.input[1]), self.add_constant([0]))
        channel_count = self.add_node("Gather", self.add_node("Shape", roi_align.input[0]), self.add_constant([1]))
        return helper.make_node(
            "Concat", [box_count, channel_count, self.add_constant(output_size)], node.output, axis=0
        )

    def find_row_indices(self, node: onnx.NodeProto) -> str | None:
        """Return the name of the row indices, if `node` scatters whole rows of a RoiAlign result."""
        attributes = {"axis": 0, "reduction": "none"} | read_attributes(node)
        if attributes != {"axis": 0, "reduction": "none"} or not self.find_roi_align_producer(node.input[2]):
            return None
        if node.op_type == "ScatterND":
            column = self.get_producer(node.input[1], "Unsqueeze")
            axes = column and self.get_constant(column.input[-1])
            return node.input[1] if np.array_equal(axes, [-1]) else None  # type: ignore[arg-type]
        expand = self.get_producer(node.input[1], "Expand")
        column = expand and self.get_producer(expand.input[0], "Reshape")
        return (
            column.output[0] if column and np.array_equal(self.get_constant(column.input[-1]), [-1, 1, 1, 1]) else None
        )

    def get_merge_inputs(self, name: str) -> list[str] | None:
        """Return the inputs of a MergeRows that produces `name`, if that is a merge result or all zeros."""
        if merge := self.get_producer(name, MERGE_ROWS_OP_TYPE):
            return list(merge.input)
        if constant_of_shape := self.get_producer(name, "ConstantOfShape"):
            shape_name, value = constant_of_shape.input[0], read_attributes(constant_of_shape).get("value", np.zeros(1))
        elif expand := self.get_producer(name, "Expand"):
            shape_name, value = expand.input[1], self.get_constant(expand.input[0])
            value = None if np.ndim(value) else value
        else:
            value = self.get_constant(name)
            shape_name = "" if value is None else self.add_constant(value.shape)
        return [shape_name] if value is not None and not np.any(value) else None

    def rewrite_scatter_node(self, node: onnx.NodeProto) -> onnx.NodeProto | None:
        if get_qualified_op_type(node) not in ("ScatterElements", "ScatterND") or len(node.input) != 3:
            return None
        row_indices = self.find_row_indices(node)
        merge_inputs = row_indices and self.get_merge_inputs(node.input[0])
        if not row_indices or not merge_inputs:
            return None
        inputs = [*merge_inputs, row_indices, node.input[2]]
        return helper.make_node("MergeRows", inputs, node.output, node.name, domain="migx")
