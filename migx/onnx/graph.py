"""Conversion of an ONNX graph to a program."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import onnx

from migx.errors import Error, FormatError
from migx.ir import Instruction, Module, Program
from migx.onnx.model import (
    get_opset_version,
    get_qualified_op_type,
    read_attributes,
    read_model,
    read_shape,
    read_tensor,
)
from migx.onnx.node import PARSERS, Node
from migx.passes import eliminate_dead_code


class ProgramBuilder:
    """Adds ONNX nodes to a module, and maps each value name of the graph to its instruction."""

    def __init__(self, model: onnx.ModelProto, data_directory: str = "") -> None:
        self.module, self.data_directory = Module(), data_directory
        self.values: dict[str, Instruction] = {}
        self.initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self._opset = get_opset_version(model)

    def get_value(self, name: str) -> Instruction:
        """Return the instruction of the value `name`. An initializer becomes a literal on first use."""
        if name not in self.values:
            if name not in self.initializers:
                raise FormatError(f"{name!r} is not defined by an input, an initializer or an earlier node")
            with prefix_errors(f"initializer {name!r}"):
                self.values[name] = self.module.add_literal(read_tensor(self.initializers[name], self.data_directory))
        return self.values[name]

    def add_node(self, proto: onnx.NodeProto, index: int) -> None:
        """Parse `proto` into the module. `index` identifies an unnamed node in error messages."""
        with prefix_errors(f"node {repr(proto.name) if proto.name else index} ({proto.op_type})"):
            outputs = list(proto.output)
            while outputs and not outputs[-1]:
                outputs.pop()
            node = Node(
                proto.op_type,
                self._opset,
                [self.get_value(name) if name else None for name in proto.input],
                len(outputs),
                read_attributes(proto),
                self.module,
            )
            results = PARSERS[get_qualified_op_type(proto)](node)
            if node.attributes:
                raise FormatError(f"unknown attributes {list(node.attributes)}")
            if len(outputs) > len(results):
                raise FormatError(f"expected at most {len(results)} outputs, got {len(outputs)}")
            self.values.update(zip(outputs, results, strict=False))

    def create_program(self, outputs: Iterable[onnx.ValueInfoProto]) -> Program:
        with prefix_errors("outputs"):
            self.module.add_return([self.get_value(output.name) for output in outputs])
        eliminate_dead_code(self.module)
        return Program(self.module)


def parse_onnx(source: Any) -> Program:
    """Parse an ONNX model into a `Program` that runs without ONNX Runtime.

    `source` is a path, bytes or a `ModelProto`. A model with external data must be passed by path, and that data is
    read only from the model's directory. Symbolic dimensions become named sizes, and initializers become literals.
    A single `FormatError` lists all unsupported operator types.
    """
    model = read_model(source)
    unsupported_counts = Counter(
        get_qualified_op_type(node) for node in model.graph.node if get_qualified_op_type(node) not in PARSERS
    )
    if unsupported_counts:
        listing = ", ".join(f"{op_type!r} ({count})" for op_type, count in unsupported_counts.most_common())
        raise FormatError(
            f"migx cannot run these nodes: {listing}. migx.onnx.InferenceSession runs any model, "
            "and falls back to ONNX Runtime for such nodes"
        )
    builder = ProgramBuilder(model)
    for value in model.graph.input:
        if value.name not in builder.initializers:
            with prefix_errors(f"input {value.name!r}"):
                builder.values[value.name] = builder.module.add_parameter(value.name, read_shape(value))
    for index, node in enumerate(model.graph.node):
        builder.add_node(node, index)
    return builder.create_program(model.graph.output)


@contextlib.contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Prefix the message of any migx error raised in the block with `location`."""
    try:
        yield
    except Error as error:
        raise type(error)(f"ONNX {location}: {str(error).removeprefix('ONNX ')}") from error
