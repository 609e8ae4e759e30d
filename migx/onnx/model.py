"""Reading of ONNX models and of their tensors, shapes and attributes."""

import copy
import os
from collections.abc import Iterator
from typing import Any

import onnx
from google.protobuf.message import DecodeError, EncodeError
from onnx import external_data_helper, helper, numpy_helper

from migx.dtypes import Array
from migx.errors import DTypeError, FormatError, LimitError, format_value
from migx.shape import Shape, Size

DEFAULT_DOMAINS = ("", "ai.onnx")


def read_model(source: Any) -> onnx.ModelProto:
    """Load and validate a model from a path, bytes or a `ModelProto`.

    ONNX's loader reads external data from the model's directory, and rejects any other location.
    """
    is_path = isinstance(source, str | os.PathLike)
    if not is_path and not isinstance(source, onnx.ModelProto | bytes | bytearray | memoryview):
        raise DTypeError(f"expected an ONNX model, its bytes or its path, got {format_value(source)}")
    name = os.fspath(source) if is_path else "the model"
    try:
        if isinstance(source, onnx.ModelProto):
            model = source
        else:
            model = onnx.load(name, format="protobuf") if is_path else onnx.load_from_string(bytes(source))
    except DecodeError as error:
        raise FormatError(f"{name} is not an ONNX file, or is truncated: {error}") from error
    except (onnx.checker.ValidationError, ValueError) as error:
        raise FormatError(f"{name}: cannot read its external data: {error}") from error
    if not model.graph.output or not model.opset_import:
        raise FormatError(f"{name} is not a complete ONNX model: it has no outputs or no opset_import")
    _validate_names(name, model.graph)
    return model


def _validate_names(name: str, graph: onnx.GraphProto) -> None:
    """Raise `FormatError` for names that are not valid UTF-8, which protobuf returns as bytes."""
    values: list[Any] = [*graph.input, *graph.output, *graph.initializer]
    if not all(isinstance(value.name, str) for value in values):
        raise FormatError(f"{name} is corrupt: the name of an input, an output or an initializer is not valid UTF-8")
    for index, node in enumerate(graph.node):
        texts = (
            node.op_type,
            node.name,
            node.domain,
            *node.input,
            *node.output,
            *(attribute.name for attribute in node.attribute),
        )
        if not all(isinstance(text, str) for text in texts):
            raise FormatError(f"{name} is corrupt: a name in node {index} is not valid UTF-8")


def serialize_model(model: onnx.ModelProto) -> bytes:
    try:
        return model.SerializeToString()
    except (ValueError, EncodeError) as error:
        raise LimitError("expected at most 2 GiB of weights in a model that ONNX Runtime runs") from error


def iterate_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield `graph` and, recursively, the subgraphs in its nodes' attributes."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from iterate_graphs(body)


def list_external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    tensors: list[onnx.TensorProto] = []
    for graph in iterate_graphs(model.graph):
        tensors += [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
    return list(filter(external_data_helper.uses_external_data, tensors))


def list_external_files(path: str) -> list[str]:
    """Return the paths of the external data files of the model at `path`, without opening them."""
    tensors = list_external_tensors(onnx.load(path, format="protobuf", load_external_data=False))
    locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [os.path.join(os.path.dirname(path), location) for location in locations]


def get_qualified_op_type(node: onnx.NodeProto) -> str:
    """Return the `op_type` of `node`, prefixed with its domain unless that is the default one."""
    return node.op_type if node.domain in DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}"


def get_opset_version(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in DEFAULT_DOMAINS), default=0)


def read_tensor(tensor: onnx.TensorProto, data_directory: str = "") -> Array:
    if external_data_helper.uses_external_data(tensor) and not data_directory:
        raise FormatError(f"tensor {tensor.name!r} is stored as external data; pass the model's path")
    try:
        # `to_array` embeds external data in its argument, so it gets a copy.
        return numpy_helper.to_array(copy.copy(tensor) if data_directory else tensor, data_directory)
    except (ValueError, TypeError, KeyError) as error:
        raise FormatError(f"tensor {tensor.name!r} cannot be read: {error}") from error


def read_shape(value: onnx.ValueInfoProto) -> Shape:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape") or tensor.elem_type not in helper.get_all_tensor_dtypes():
        raise FormatError("expected a tensor of a known type and rank")
    sizes: list[Size] = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    # Some exporters write "?" for any unknown length, which does not make two of them equal.
    return Shape(helper.tensor_dtype_to_np_dtype(tensor.elem_type), [None if n == "?" else n for n in sizes])


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: _read_attribute(attribute) for attribute in node.attribute}


def _read_attribute(attribute: onnx.AttributeProto) -> Any:
    try:
        value = helper.get_attribute_value(attribute)
    except ValueError as error:
        raise FormatError(f"attribute {attribute.name!r} cannot be read: {error}") from error
    if isinstance(value, onnx.TensorProto):
        return read_tensor(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
