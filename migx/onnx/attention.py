"""Rewrites the weighted sum of several GridSample results, multi-scale deformable attention, into one node.

Exporters fold the heads into the batch axis, and compute

    ReduceSum(Concat(GridSample(x, grid) for each level) * weights)

on x `(B, C, H, W)`, grids `(B, Q, P, 2)` and weights `(B, 1, Q, sum of P)`. That is attention with one head, whatever
computes those operands. The nodes that transpose them therefore stay in the graph, and need not be recognized.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from migx.dtypes import FLOAT32
from migx.ir import Instruction
from migx.onnx.dependencies import get_input_names
from migx.onnx.model import get_qualified_op_type, read_attributes
from migx.onnx.node import Node, parser
from migx.onnx.rewriter import GraphRewriter
from migx.ops import DeformableAttention
from migx.shape import OPAQUE, Shape, Size

ATTENTION_OP_TYPE = "migx.DeformableAttention"

_SAMPLER_ATTRIBUTES = {("mode", "linear"), ("mode", "bilinear"), ("padding_mode", "zeros"), ("align_corners", 0)}


@parser(ATTENTION_OP_TYPE)
def parse_attention(node: Node) -> Sequence[Instruction]:
    return node.add(DeformableAttention(point_counts=node.take("point_counts", ())))


def describe_attention_values(node: onnx.NodeProto) -> list[onnx.ValueInfoProto]:
    """Return the types of an attention node's float inputs and of its output, whose ranks shape inference may lose."""
    weight_rank = 4 if "point_counts" in read_attributes(node) else 5
    ranks = zip((*node.input[:3], *node.output), (4, weight_rank + 1, weight_rank, 3), strict=True)
    return [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * rank) for name, rank in ranks]


class _Samples(NamedTuple):
    """The GridSample nodes whose results are concatenated along their last axis."""

    samplers: list[onnx.NodeProto]
    reshape: onnx.NodeProto | None  # flattens the levels and the points, if the results are stacked


class AttentionRewriter(GraphRewriter):
    """`shapes` has the inferred shapes. Sizes that it lacks are checked in each run, which fails if they differ."""

    def __init__(self, graph: onnx.GraphProto, data_directory: str, shapes: Mapping[str, Shape]) -> None:
        super().__init__(graph, data_directory)
        self.shapes = shapes
        self.use_counts = Counter(name for node in graph.node for name in get_input_names(node))
        self.use_counts.update(output.name for output in graph.output)

    def rewrite_node(self, node: onnx.NodeProto) -> onnx.NodeProto | None:
        if get_qualified_op_type(node) != "ReduceSum" or not self.has_axis_3(node, 4):
            return None
        if (product := self.get_private_producer(node.input[0], "Mul")) is None:
            return None
        for samples_name, weights in (product.input, product.input[::-1]):
            samples = self.find_samples(samples_name)
            if samples and self.has_attention_shapes(samples, samples_name, weights):
                sums = self.add_node("Transpose", self.add_attention(samples, weights), perm=[0, 2, 1])
                shape = [0, 0, 0, 1] if read_attributes(node).get("keepdims", 1) else [0, 0, 0]
                return helper.make_node("Reshape", [sums, self.add_constant(shape)], node.output, node.name)
        return None

    def get_private_producer(self, name: str, op_type: str) -> onnx.NodeProto | None:
        """Return the producer of `name` if it is of `op_type`, and `name` has only one use."""
        return self.get_producer(name, op_type) if self.use_counts[name] == 1 else None

    def has_axis_3(self, node: onnx.NodeProto, rank: int) -> bool:
        """Return whether a Concat, a ReduceSum or an Unsqueeze applies to only axis 3 of `rank` axes."""
        axes = [read_attributes(node)["axis"]] if node.op_type == "Concat" else self.get_constant(node.input[-1])
        return np.ravel(axes).tolist() in ([3], [3 - rank])

    def get_sizes(self, name: str) -> Sequence[Size]:
        """Return the sizes of a float32 value, or none if it has another type or an unknown rank."""
        shape = self.shapes.get(name, OPAQUE)
        return shape.lens if shape is not OPAQUE and shape.dtype == FLOAT32 else ()

    def find_samples(self, name: str) -> _Samples | None:
        reshape = self.get_private_producer(name, "Reshape")
        concat = self.get_private_producer(reshape.input[0] if reshape else name, "Concat")
        if concat and not self.has_axis_3(concat, 5 if reshape else 4):
            return None
        samplers = []
        for level_name in concat.input if concat else reshape.input[:1] if reshape else [name]:
            unsqueeze = self.get_private_producer(level_name, "Unsqueeze") if reshape else None
            if reshape and not (unsqueeze and self.has_axis_3(unsqueeze, 5)):
                return None
            sampler = self.get_private_producer(unsqueeze.input[0] if unsqueeze else level_name, "GridSample")
            if sampler is None or not _SAMPLER_ATTRIBUTES.issuperset(read_attributes(sampler).items()):
                return None
            samplers.append(sampler)
        return _Samples(samplers, reshape)

    def get_point_count(self, sampler: onnx.NodeProto) -> Size:
        """Return the size of the grid's axis 2. Shape inference loses it if the grid is an element of a sequence."""
        element = self.get_producer(sampler.input[1], "SequenceAt")
        split = element and self.get_producer(element.input[0], "SplitToSequence")
        if element and split and read_attributes(split).get("axis") in (2, -2):
            sizes, index = self.get_constant(split.input[-1]), self.get_constant(element.input[1])
            if np.ndim(sizes) == 1 and index is not None:
                return int(sizes[index.item()])
        return self.get_sizes(sampler.output[0])[3]

    def get_point_counts(self, samples: _Samples) -> list[int]:
        """Return the number of points of each level, or an empty list unless all are static."""
        counts = [self.get_point_count(sampler) for sampler in samples.samplers]
        return [] if None in counts else counts  # type: ignore[return-value]

    def has_attention_shapes(self, samples: _Samples, samples_name: str, weights: str) -> bool:
        """Return whether the static sizes are those of the module's docstring."""
        level_sizes = [self.get_sizes(sampler.output[0]) for sampler in samples.samplers]
        sample_sizes, weight_sizes = self.get_sizes(samples_name), self.get_sizes(weights)
        if any(len(sizes) != 4 for sizes in (*level_sizes, sample_sizes, weight_sizes)):
            return False
        point_counts = self.get_point_counts(samples)
        expected = *level_sizes[0][:3], sum(point_counts) if point_counts else None
        pairs = zip((*sample_sizes, *weight_sizes), (*expected, expected[0], 1, *expected[2:]), strict=True)
        return bool(point_counts or samples.reshape) and all(None in pair or pair[0] == pair[1] for pair in pairs)

    def add_attention(self, samples: _Samples, weights: str) -> str:
        """Add the attention node and its operands, and return the name of its `(B, Q, C)` result."""
        images, grids = ([sampler.input[index] for sampler in samples.samplers] for index in (0, 1))
        planes = [self.add_node("Reshape", image, self.add_constant([0, 0, -1])) for image in images]
        pixels = self.add_node("Transpose", self.add_node("Concat", *planes, axis=2), perm=[0, 2, 1])
        value = self.add_node("Reshape", pixels, self.add_constant([0, 0, 1, -1]))  # a 4-D Transpose is 9x slower
        level_sizes = self.add_node("Concat", *(self.add_node("Shape", image, start=2) for image in images), axis=0)
        level_sizes = self.add_node("Reshape", level_sizes, self.add_constant([-1, 2]))
        head_weights, attributes = self.add_node("Transpose", weights, perm=[0, 2, 1, 3]), {}
        if samples.reshape:
            level_sizes = self.add_node("Mul", level_sizes, self.add_reshape_check(samples.reshape, value, weights))
            head_weights = self.add_node("Reshape", head_weights, self.add_constant([0, 0, 0, len(grids), -1]))
        else:
            attributes["point_counts"] = self.get_point_counts(samples)
        new_axes = self.add_constant([2, 3] if samples.reshape else [2])
        grid = self.add_node("Concat", *(self.add_node("Unsqueeze", grid, new_axes) for grid in grids), axis=3)
        locations = self.add_node("Add", grid, self.add_constant(1, "float32"))
        locations = self.add_node("Mul", locations, self.add_constant(0.5, "float32"))
        return self.add_node(ATTENTION_OP_TYPE, value, locations, head_weights, level_sizes, **attributes)

    def add_reshape_check(self, reshape: onnx.NodeProto, value: str, weights: str) -> str:
        """Add a value that is 1 if `reshape` only flattens the levels and the points, and otherwise 0.

        It multiplies the level sizes, and the operator rejects a size of 0.
        """
        sizes = self.add_node("Concat", self.add_node("Shape", weights), self.add_node("Shape", value), axis=0)
        expected = self.add_node("Gather", sizes, self.add_constant([0, 7, 2, 3]))
        target = reshape.input[1]
        is_equal = self.add_node("Equal", target, expected)
        is_inferred = self.add_node("Equal", target, self.add_constant(-1))
        is_expected = self.add_node("Or", is_equal, is_inferred)
        if not read_attributes(reshape).get("allowzero"):  # a 0 copies the input's size, which is right for three axes
            is_copied = self.add_node("Equal", target, self.add_constant([0, 0, 0, -1]))
            is_expected = self.add_node("Or", is_expected, is_copied)
        return self.add_node("ReduceMin", self.add_node("Cast", is_expected, to=TensorProto.INT64))
