"""Conversion between a module and JSON data. The documentation describes the format."""

import base64
import dataclasses
from typing import Any

import numpy as np

from migx.device import Device
from migx.dtypes import Array, get_dtype_name
from migx.errors import Error, FormatError, format_value
from migx.ir.instruction import Instruction, Literal, Parameter
from migx.ir.module import Module
from migx.ops import Operation
from migx.shape import OPAQUE, Shape

FORMAT, VERSION = "migx-program", 1


def module_to_json(module: Module) -> dict[str, Any]:
    """Convert `module` to JSON-compatible data."""
    indices = {instruction: index for index, instruction in enumerate(module)}
    return {
        "format": FORMAT,
        "version": VERSION,
        "instructions": [_encode_instruction(instruction, indices) for instruction in module],
        "returns": [indices[result] for result in module.returns],
    }


def _encode_instruction(instruction: Instruction, indices: dict[Instruction, int]) -> dict[str, Any]:
    op = instruction.op
    entry: dict[str, Any]
    if isinstance(op, Operation):
        entry = {"op": op.to_json(), "inputs": [indices[operand] for operand in instruction.inputs]}
    else:
        shape = instruction.tensor_shape
        entry = {"parameter": op.parameter} if isinstance(op, Parameter) else {"literal": _encode_literal(op)}
        entry |= {"dtype": "opaque" if shape is OPAQUE else get_dtype_name(shape.dtype), "lens": list(shape.lens)}
    return entry | ({"device": dataclasses.asdict(instruction.device)} if instruction.device else {})


def _encode_literal(literal: Literal) -> str:
    itemsize = literal.value.itemsize
    return base64.b64encode(literal.value.view(f"u{itemsize}").astype(f"<u{itemsize}", copy=False).tobytes()).decode()


def _decode_literal(text: Any, shape: Shape) -> Array:
    try:
        raw, itemsize = base64.b64decode(text, validate=True), shape.dtype.itemsize
        if len(raw) != shape.nbytes:
            raise ValueError(f"expected {shape.nbytes} bytes for {shape}, got {len(raw)}")
        return np.frombuffer(raw, f"<u{itemsize}").astype(f"u{itemsize}").view(shape.dtype).reshape(shape.static_lens)
    except (ValueError, TypeError) as error:
        raise FormatError(f"literal: {error}") from error


def module_from_json(data: Any) -> Module:
    """Build a module from the output of `module_to_json`. Raise FormatError if `data` is invalid."""
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise FormatError(f'not a migx program: it lacks "format": "{FORMAT}"')
    if data.get("version") != VERSION:
        raise FormatError(f"this migx reads format version {VERSION}, got {format_value(data.get('version'))}")
    _, _, entries, returns = _unpack_fields(data, "format", "version", "instructions", "returns")
    if not isinstance(entries, list):
        raise FormatError(f"instructions: expected a list, got {format_value(entries)}")
    module = Module()
    decoded: list[Instruction] = []
    for index, entry in enumerate(entries):
        try:
            decoded.append(_decode_instruction(module, entry, decoded))
        except Error as error:
            raise FormatError(f"instruction {index}: {error}") from error
    module.add_return(_resolve_indices("returns", returns, decoded))
    return module


def _decode_instruction(module: Module, entry: Any, decoded: list[Instruction]) -> Instruction:
    if not isinstance(entry, dict):
        raise FormatError(f"expected an object, got {format_value(entry)}")
    entry = dict(entry)
    device = (
        Device(*_unpack_fields(entry.pop("device"), "tiles", "tile_bytes", "threads")) if "device" in entry else None
    )
    if "parameter" in entry:
        name, dtype, dims = _unpack_fields(entry, "parameter", "dtype", "lens")
        instruction = module.add_parameter(name, OPAQUE if dtype == "opaque" else _decode_shape(dtype, dims))
    elif "literal" in entry:
        text, dtype, dims = _unpack_fields(entry, "literal", "dtype", "lens")
        instruction = module.add_literal(_decode_literal(text, _decode_shape(dtype, dims)))
    else:
        op, inputs = _unpack_fields(entry, "op", "inputs")
        instruction = module.add_instruction(Operation.from_json(op), _resolve_indices("inputs", inputs, decoded))
    instruction.device = device
    return instruction


def _decode_shape(dtype: Any, dims: Any) -> Shape:
    if not isinstance(dtype, str) or not isinstance(dims, list):
        raise FormatError(
            f"expected a dtype name and a list of sizes, got {format_value(dtype)} and {format_value(dims)}"
        )
    return Shape(dtype, dims)


def _unpack_fields(data: Any, *names: str) -> list[Any]:
    """Return the values of `names` in `data`, which must be a dict with exactly those keys."""
    if not isinstance(data, dict) or data.keys() != set(names):
        actual = f"one with {format_value(list(data))}" if isinstance(data, dict) else format_value(data)
        raise FormatError(f"expected an object with the keys {list(names)}, got {actual}")
    return [data[name] for name in names]


def _resolve_indices(label: str, indices: Any, decoded: list[Instruction]) -> list[Instruction]:
    if not isinstance(indices, list) or not all(type(index) is int and 0 <= index < len(decoded) for index in indices):
        raise FormatError(
            f"{label}: expected a list of instruction indices below {len(decoded)}, got {format_value(indices)}"
        )
    return [decoded[index] for index in indices]
