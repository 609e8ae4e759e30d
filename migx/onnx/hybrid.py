"""Programs of ONNX models in which ONNX Runtime runs some of the instructions."""

import functools
import mmap
import os
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from typing import Any

import onnx
from onnx import TensorProto, helper

from migx.errors import Error, FormatError, ProgramError
from migx.ir import Module, Program
from migx.onnx.attention import ATTENTION_OP_TYPE, AttentionRewriter, describe_attention_values
from migx.onnx.dependencies import find_ancestors, get_input_names
from migx.onnx.equivalence import may_be_equivalent
from migx.onnx.graph import ProgramBuilder
from migx.onnx.level_merge import MERGE_ROWS_OP_TYPE, LevelMergeRewriter
from migx.onnx.model import get_qualified_op_type, list_external_tensors, read_shape, serialize_model
from migx.onnx.partition import partition_nodes
from migx.onnx.runtime_sessions import WEIGHTS_FILE_NAME, SessionFactory
from migx.onnx.source import ModelSource
from migx.ops import OnnxRuntime, Reshape
from migx.shape import OPAQUE, Shape

# The ranks that nodes require of their inputs. ONNX shape inference often loses them.
_INPUT_RANKS = {
    "RoiAlign": (4, 2, 1),
    "MaxRoiPool": (4, 2),
    "NonMaxSuppression": (3, 3),
    "Resize": (None, 1, 1, 1),
    MERGE_ROWS_OP_TYPE: (1,),
}


def build_partitioned_program(path_or_bytes: Any, factory: SessionFactory) -> Program | None:
    """Return a program in which migx's operators alternate with ONNX Runtime subgraphs.

    Return None if migx would run no node, or if the model cannot be partitioned.
    """
    try:
        with tempfile.TemporaryDirectory(prefix="migx-") as directory:
            model = factory.export_optimized_model(path_or_bytes, directory)
            return _PartitionBuilder(model, directory, factory).build_program()
    except Exception:  # the session then falls back to ONNX Runtime for the whole model
        return None


def build_unpartitioned_program(source: ModelSource, session: Any, overrides_weights: bool) -> Program:
    """Return a program of one instruction, which runs the whole model on `session`."""

    def serialize_source() -> bytes:
        if overrides_weights:
            raise ProgramError("the session's options replace some of the model's weights, which cannot be saved")
        return source.serialize()

    module, names = Module(), tuple(value.name for value in session.get_inputs())
    inputs = [module.add_parameter(name, _get_shape(source.inputs.get(name))) for name in names]
    results = tuple(_describe_result(_create_value_info(output)) for output in session.get_outputs())
    op = OnnxRuntime(summary="the whole model", inputs=names, results=results).attach_session(session, serialize_source)
    module.add_return(module.results_of(module.add_instruction(op, inputs)))
    return Program(module)


class _PartitionBuilder(ProgramBuilder):
    def __init__(self, model: onnx.ModelProto, directory: str, factory: SessionFactory) -> None:
        node_args = factory.infer_value_types(model, directory)
        shapes = {node_arg.name: _get_shape(_create_value_info(node_arg)) for node_arg in node_args}
        shapes |= {value.name: _get_shape(value) for value in model.graph.input}
        shapes |= {
            tensor.name: _get_shape(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            for tensor in model.graph.initializer
        }
        nodes = AttentionRewriter(model.graph, directory, shapes).rewrite_nodes(model.graph.node)
        self.nodes = LevelMergeRewriter(model.graph, directory).rewrite_nodes(nodes)
        super().__init__(model, directory)
        self.model, self.factory = model, factory
        self.sparse_initializers = {tensor.values.name: tensor for tensor in model.graph.sparse_initializer}
        self.ranks: dict[str, int] = {}
        for node in self.nodes:
            ranks = zip(node.input, _INPUT_RANKS.get(get_qualified_op_type(node), ()), strict=False)
            self.ranks |= {name: rank for name, rank in ranks if rank}
            self.ranks |= dict.fromkeys(
                node.input[1::2] if get_qualified_op_type(node) == MERGE_ROWS_OP_TYPE else (), 1
            )
        self.value_infos = {value.name: value for value in model.graph.input}
        for node in self.nodes:
            if get_qualified_op_type(node) == ATTENTION_OP_TYPE:
                self.value_infos |= {value.name: value for value in describe_attention_values(node)}
        self.record_types(node_args)
        self.weights = _map_file(os.path.join(directory, WEIGHTS_FILE_NAME))

    def build_program(self) -> Program | None:
        stages = partition_nodes(self.nodes, self.is_supported)
        if len(stages) == 1:
            return None
        for value in self.model.graph.input:
            if value.name not in self.initializers:
                self.values[value.name] = self.module.add_parameter(value.name, _get_shape(value))
        for index, stage in enumerate(stages):
            if index % 2:
                for node_index, node in enumerate(stage):
                    self.add_node(node, node_index)
                continue
            required = {
                name for later_stage in stages[index + 1 :] for node in later_stage for name in get_input_names(node)
            }
            required.update(output.name for output in self.model.graph.output)
            if outputs := [name for node in stage for name in node.output if name in required]:
                self.add_subgraph(find_ancestors(outputs, stage), outputs)
        return self.create_program(self.model.graph.output)

    def add_node(self, proto: onnx.NodeProto, index: int) -> None:
        if proto.op_type == "AffineGrid" and (theta := proto.input[0]) not in self.initializers:
            # A subgraph's results have no static sizes, but those of theta determine the grid's rank.
            reshape = Reshape(dims=(0, *_get_shape(self.value_infos[theta]).lens[1:]))  # type: ignore[arg-type]
            self.values[theta] = self.module.add_instruction(reshape, [self.values[theta]])
        super().add_node(proto, index)

    def record_types(self, node_args: Sequence[Any]) -> None:
        for node_arg in node_args:
            self.value_infos.setdefault(node_arg.name, _create_value_info(node_arg, self.ranks.get(node_arg.name)))

    def is_supported(self, node: onnx.NodeProto) -> bool:
        """Return whether `node`, parsed alone on parameters of its input types, may match ONNX Runtime."""
        if get_qualified_op_type(node) in (MERGE_ROWS_OP_TYPE, ATTENTION_OP_TYPE):
            return True
        trial_builder = ProgramBuilder(self.model, self.data_directory)
        try:
            for name in set(filter(None, node.input)).difference(self.initializers):
                if (shape := _get_shape(self.value_infos.get(name))) is OPAQUE:
                    return False
                trial_builder.values[name] = trial_builder.module.add_parameter(name, shape)
            trial_builder.add_node(node, 0)
            return all(
                may_be_equivalent(instruction)
                for instruction in trial_builder.module
                if instruction.name != "get_tuple_elem"
            )
        except Error:
            return False

    def add_subgraph(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> None:
        """Add an `onnxruntime` instruction that runs `nodes` and produces the values `outputs`."""
        produced = {name for node in nodes for name in node.output}
        consumed = dict.fromkeys(name for node in nodes for name in get_input_names(node) if name not in produced)
        inputs = [name for name in consumed if name not in self.initializers and name not in self.sparse_initializers]
        graph = helper.make_graph(
            nodes,
            "subgraph",
            [self.get_value_info(name) for name in inputs],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [self.initializers[name] for name in consumed if name in self.initializers],
            sparse_initializer=[
                self.sparse_initializers[name] for name in consumed if name in self.sparse_initializers
            ],
        )
        subgraph = helper.make_model(
            graph,
            opset_imports=self.model.opset_import,
            functions=self.model.functions,
            ir_version=max(4, self.model.ir_version),  # before IR version 4, initializers must be inputs too
        )
        session = self.create_subgraph_session(subgraph)
        self.record_types(session.get_outputs())
        counts = Counter(node.op_type for node in nodes).most_common(3)
        op = OnnxRuntime(
            summary=f"{len(nodes)} nodes: {', '.join(f'{count} {op_type}' for op_type, count in counts)}",
            inputs=tuple(inputs),
            results=tuple(_describe_result(self.value_infos[name]) for name in outputs),
        ).attach_session(session, functools.partial(_embed_weights, subgraph.SerializeToString(), self.weights))
        instruction = self.module.add_instruction(op, [self.get_value(name) for name in inputs])
        self.values.update(zip(outputs, self.module.results_of(instruction), strict=True))

    def create_subgraph_session(self, subgraph: onnx.ModelProto) -> Any:
        """Return a session for `subgraph`, retrying without the shapes of its 1-D inputs.

        Ranks let ONNX Runtime choose its layouts, but its shape inference rejects some vectors of unknown length.
        """
        try:
            return self.factory.create_subgraph_session(subgraph, self.data_directory)
        except FormatError:
            for value in subgraph.graph.input:
                if len(value.type.tensor_type.shape.dim) == 1:
                    value.type.tensor_type.ClearField("shape")
            return self.factory.create_subgraph_session(subgraph, self.data_directory)

    def get_value_info(self, name: str) -> onnx.ValueInfoProto:
        value = self.value_infos.get(name)
        if value is None or not value.HasField("type"):
            raise FormatError(f"cannot pass {name!r} between subgraphs: its type is unknown")
        return value


def _create_value_info(node_arg: Any, default_rank: int | None = None) -> onnx.ValueInfoProto:
    """Convert a `NodeArg`. The result has a type only for a tensor or a sequence of tensors.

    `default_rank` applies to an empty shape, by which a `NodeArg` represents both a scalar and an unknown rank.
    """
    match = re.fullmatch(r"(seq\()?tensor\((\w+)\)\)?", node_arg.type or "")
    if match is None:
        return helper.make_empty_tensor_value_info(node_arg.name)
    element_type = TensorProto.DataType.Value(match[2].upper())
    if match[1]:
        return helper.make_tensor_sequence_value_info(node_arg.name, element_type, None)
    shape = [length if isinstance(length, int) else None for length in node_arg.shape] or [None] * (default_rank or 0)
    return helper.make_tensor_value_info(node_arg.name, element_type, shape or None)


def _get_shape(value: onnx.ValueInfoProto | None) -> Shape:
    """Return the shape of `value`, or `OPAQUE` if migx cannot represent it.

    Named dimensions become unknown, because ONNX Runtime does not require dimensions of one name to be equal.
    """
    try:
        shape = OPAQUE if value is None else read_shape(value)
    except Error:
        return OPAQUE
    return shape if shape is OPAQUE else Shape(shape.dtype, [n if isinstance(n, int) else None for n in shape.lens])


def _describe_result(value: onnx.ValueInfoProto) -> str:
    """Return the entry of `OnnxRuntime.results` for `value`."""
    shape = _get_shape(value)
    return "opaque" if shape is OPAQUE else f"{shape.dtype.name} {shape.ndim}"


def _map_file(path: str) -> mmap.mmap | bytes:
    """Memory-map the file at `path`. The mapping survives its deletion, and uses no memory until it is read."""
    if not os.path.exists(path) or not os.path.getsize(path):
        return b""
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _embed_weights(serialized_model: bytes, weights: mmap.mmap | bytes) -> bytes:
    """Return `serialized_model` with its external tensors copied in from `weights`."""
    model = onnx.load_from_string(serialized_model)
    for tensor in list_external_tensors(model):
        fields = {entry.key: entry.value for entry in tensor.external_data}
        offset = int(fields.get("offset", 0))
        tensor.raw_data = weights[offset : offset + int(fields["length"])]
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return serialize_model(model)
