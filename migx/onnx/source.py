"""The model that a session was constructed from, without a copy of its weights."""

import copy
import os
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from migx.errors import ProgramError
from migx.onnx.model import iterate_graphs, read_model, serialize_model
from migx.onnx.partition import has_offload_candidates

_RANDOM_OP_PREFIXES = ("Bernoulli", "Multinomial", "Random")


def _has_random_nodes(model: onnx.ModelProto) -> bool:
    """Return whether `model` draws random numbers.

    Each session has its own generators, so a fallback from a subgraph to the whole model would repeat numbers.
    """
    bodies = [model.graph, *(onnx.GraphProto(node=function.node) for function in model.functions)]
    nodes = (node for body in bodies for graph in iterate_graphs(body) for node in graph.node)
    return any(
        node.op_type.startswith(_RANDOM_OP_PREFIXES) or (node.op_type == "Dropout" and len(node.input) > 2)
        for node in nodes
    )


class ModelSource:
    """The path or bytes of a model, and the metadata that partitioning needs.

    A source that cannot be parsed here counts as an empty model: ONNX Runtime loads it or raises its own error.
    """

    def __init__(self, source: Any) -> None:
        if isinstance(source, onnx.ModelProto):
            source = source.SerializeToString()
        self.path_or_bytes = bytes(source) if isinstance(source, bytearray | memoryview) else source
        self._path = os.path.abspath(source) if isinstance(source, str | os.PathLike) else None
        self._file_version = self._get_file_version()
        model = self._parse_model()
        graph = model.graph
        self.inputs = {
            value.name: copy.deepcopy(value) for value in graph.input
        }  # a reference would retain the weights
        self.may_offload = has_offload_candidates(graph.node) and not _has_random_nodes(model)
        self.constant_names = set[str]()
        for subgraph in iterate_graphs(graph):
            self.constant_names.update(tensor.name for tensor in subgraph.initializer)
            self.constant_names.update(*(node.output for node in subgraph.node if node.op_type == "Constant"))

    def has_changed(self) -> bool:
        return self._get_file_version() != self._file_version

    def serialize(self) -> bytes:
        """Return the model with its external data."""
        if self.has_changed():
            raise ProgramError(f"{self._path} has changed since the session read it, so its program cannot be saved")
        return serialize_model(read_model(self._path or self.path_or_bytes))

    def _get_file_version(self) -> tuple[int, ...] | None:
        if self._path is None or not os.path.isfile(self._path):
            return None
        status = os.stat(self._path)
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _parse_model(self) -> onnx.ModelProto:
        try:
            if self._path is not None and self._file_version is not None:
                return onnx.load(self._path, format="protobuf", load_external_data=False)
            if isinstance(self.path_or_bytes, bytes):
                return onnx.load_from_string(self.path_or_bytes)
        except (DecodeError, OSError):
            pass
        return onnx.ModelProto()
