"""The base class of the rewrites that replace groups of ONNX nodes before partitioning."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from migx.onnx.dependencies import find_ancestors
from migx.onnx.model import get_qualified_op_type, read_tensor


class GraphRewriter(ABC):
    """Rewrites the nodes of `graph`, whose constants must be initializers. New constants are appended to `graph`."""

    def __init__(self, graph: onnx.GraphProto, data_directory: str) -> None:
        self.graph, self.data_directory = graph, data_directory
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.producers: dict[str, onnx.NodeProto] = {}
        self.nodes: list[onnx.NodeProto] = []

    @abstractmethod
    def rewrite_node(self, node: onnx.NodeProto) -> onnx.NodeProto | None:
        """Return a node with the outputs of `node`, after adding the nodes that it reads, or None to keep `node`."""

    def rewrite_nodes(self, nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
        """Return the rewritten `nodes`, without those that no output of the graph depends on."""
        for node in nodes:
            self.append_node(self.rewrite_node(node) or node)
        return find_ancestors([output.name for output in self.graph.output], self.nodes)

    def get_producer(self, name: str, op_type: str) -> onnx.NodeProto | None:
        """Return the node that produces the value `name`, if it is of `op_type`."""
        node = self.producers.get(name)
        return node if node is not None and get_qualified_op_type(node) == op_type else None

    def get_constant(self, name: str) -> Any:
        return read_tensor(self.constants[name], self.data_directory) if name in self.constants else None

    def append_node(self, node: onnx.NodeProto) -> None:
        self.nodes.append(node)
        self.producers.update(dict.fromkeys(node.output, node))

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Append a node of the qualified `op_type` with one uniquely named output, and return that name."""
        domain, _, op_type = op_type.rpartition(".")
        name = f"migx/{type(self).__name__}/value{len(self.nodes)}"
        self.append_node(helper.make_node(op_type, inputs, [name], domain=domain, **attributes))
        return name

    def add_constant(self, values: Any, dtype: str = "int64") -> str:
        name = f"migx/constant{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name
