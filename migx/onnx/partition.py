"""Partitioning of a model's nodes into stages that alternate between ONNX Runtime and migx.

At each partition boundary, ONNX Runtime loses its blocked layouts and execution switches thread pools, so only nodes
whose speedup exceeds that cost are offloaded to migx. Elementwise nodes that migx cannot fuse are never offloaded,
because NumPy would run them on one thread.
"""

from collections.abc import Callable, Sequence

import onnx

from migx.onnx.attention import ATTENTION_OP_TYPE
from migx.onnx.dependencies import get_input_names
from migx.onnx.level_merge import MERGE_ROWS_OP_TYPE
from migx.onnx.model import get_qualified_op_type, read_attributes
from migx.onnx.node import PARSERS

ALWAYS_OFFLOADED = ("RoiAlign", "MaxRoiPool", "GridSample", "AffineGrid", MERGE_ROWS_OP_TYPE, ATTENTION_OP_TYPE)
RESIZE_OP_TYPES = ("Resize", "Upsample")
OFFLOADED_IN_TAIL = (*RESIZE_OP_TYPES, "NonMaxSuppression")
POOL_OP_TYPES = ("MaxPool", "AveragePool", "LpPool", "GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool")
FUSED_WITH_RESIZE = ("Add", "ArgMax")
ZERO_COPY_OP_TYPES = ("Concat", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")

Nodes = Sequence[onnx.NodeProto]


def has_offload_candidates(nodes: Nodes) -> bool:
    """Return whether any node could be offloaded to migx, judging by operator types alone."""
    return any(_select_candidates(nodes, lambda _: True))


def partition_nodes(nodes: Nodes, is_supported: Callable[[onnx.NodeProto], bool]) -> list[list[onnx.NodeProto]]:
    """Return the nodes of each stage. ONNX Runtime runs the even stages, which may be empty, and migx the odd."""
    candidates = _select_candidates(nodes, is_supported)
    stage_indices = _assign_stages(nodes, candidates)
    last_index = max((index for index in stage_indices if index % 2), default=0)
    # Offload only the last stage of the tail: each additional one would add two partition boundaries.
    selected = [
        index % 2 == 1 and (index == last_index or get_qualified_op_type(node) in ALWAYS_OFFLOADED)
        for node, index in zip(nodes, stage_indices, strict=True)
    ]
    stage_indices = _assign_stages(nodes, selected)
    stages: list[list[onnx.NodeProto]] = [[] for _ in range(max(stage_indices, default=0) + 1)]
    for node, index in zip(nodes, stage_indices, strict=True):
        stages[index].append(node)
    return stages


def _find_tail(nodes: Nodes) -> list[bool]:
    """Return, for each node, whether it and all its descendants have parsers, so that no convolution follows it."""
    in_tail, read_outside_tail = [], set[str]()
    for node in reversed(nodes):
        in_tail.append(get_qualified_op_type(node) in PARSERS and read_outside_tail.isdisjoint(node.output))
        read_outside_tail.update(() if in_tail[-1] else get_input_names(node))
    return in_tail[::-1]


def _find_rounding_sensitive_grids(nodes: Nodes) -> set[str]:
    """Return the AffineGrid results that a node other than an interpolating GridSample reads.

    Affine maps often hit ties exactly, so that the grid's last bit decides which pixel is nearest.
    """
    grids = {node.output[0] for node in nodes if node.op_type == "AffineGrid"}
    return grids.intersection(
        name
        for node in nodes
        if node.op_type != "GridSample" or read_attributes(node).get("mode") == "nearest"
        for name in get_input_names(node)
    )


def _select_candidates(nodes: Nodes, is_supported: Callable[[onnx.NodeProto], bool]) -> list[bool]:
    in_tail = _find_tail(nodes)
    is_all_tail, sensitive_grids = all(in_tail), _find_rounding_sensitive_grids(nodes)
    selected, producer_op_types = [], dict[str, str]()  # the operator type of each value that migx computes
    for node, is_tail in zip(nodes, in_tail, strict=True):
        op_type = get_qualified_op_type(node)
        input_types = {producer_op_types[name] for name in node.input if name in producer_op_types}
        is_profitable_in_tail = (
            op_type in OFFLOADED_IN_TAIL
            or (op_type in POOL_OP_TYPES and (is_all_tail or bool(input_types)))
            or (op_type in FUSED_WITH_RESIZE and not input_types.isdisjoint(RESIZE_OP_TYPES))
            or (op_type in ZERO_COPY_OP_TYPES and bool(input_types))
        )
        is_profitable = op_type in ALWAYS_OFFLOADED or (is_tail and is_profitable_in_tail)
        selected.append(is_profitable and sensitive_grids.isdisjoint(node.output) and is_supported(node))
        producer_op_types.update(dict.fromkeys(node.output if selected[-1] else (), op_type))
    return selected


def _assign_stages(nodes: Nodes, selected: Sequence[bool]) -> list[int]:
    """Return each node's earliest stage on its engine. A DequantizeLinear stays with the consumer it fuses with."""
    indices, index_by_value = [], dict[str, int]()
    for node, is_selected in zip(nodes, selected, strict=True):
        index = max((index_by_value.get(name, 0) for name in get_input_names(node)), default=0)
        indices.append(index + (index % 2 != is_selected))
        index_by_value.update(dict.fromkeys(node.output, indices[-1]))
    first_consumer_stage: dict[str, int] = {}
    for node, index in zip(nodes, indices, strict=True):
        first_consumer_stage.update(
            {name: min(index, first_consumer_stage.get(name, index)) for name in get_input_names(node)}
        )
    for node_index, node in enumerate(nodes):
        if node.op_type == "DequantizeLinear":
            indices[node_index] = first_consumer_stage.get(node.output[0], indices[node_index]) // 2 * 2
    return indices
