"""Saving and loading programs."""

import json
from typing import Any

from migx.errors import DTypeError, FormatError, format_value
from migx.files import FilePath, as_path, open_atomic
from migx.ir.program import Program
from migx.ir.serialize import module_from_json, module_to_json

MAX_NESTING_DEPTH = 64
_NESTING_ERROR_MESSAGE = f"nested deeper than {MAX_NESTING_DEPTH} levels"


def save(program: Program, path: FilePath) -> None:
    """Write the main module of `program` to `path` as JSON. An existing file is replaced atomically."""
    if not isinstance(program, Program):
        raise DTypeError(f"save: expected a Program, got {format_value(program)}")
    data = module_to_json(program.get_main_module())
    # One instruction per line, which keeps the file readable and its diffs small.
    lines = ",\n".join(f"  {json.dumps(entry, allow_nan=False)}" for entry in data.pop("instructions"))
    with open_atomic(as_path(path, "save")) as file:
        file.write(f'{json.dumps(data)[:-1]}, "instructions": [\n{lines}\n]}}\n'.encode())


def load(path: FilePath) -> Program:
    """Read the program that `save` wrote to `path`.

    No code from the file is executed, and each instruction is validated as by `Module.add_instruction`. An invalid
    file raises FormatError.
    """
    with open(as_path(path, "load"), "rb") as file:
        text = file.read()
    try:
        data = json.loads(text, object_pairs_hook=_reject_duplicate_keys)
        _check_nesting(data)
        return Program(module_from_json(data))
    except RecursionError as error:
        raise FormatError(f"{path}: {_NESTING_ERROR_MESSAGE}") from error
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from error
    except ValueError as error:
        raise FormatError(f"{path}: not valid JSON: {error}") from error


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise FormatError(f"duplicate key {format_value(key)} in an object")
        result[key] = value
    return result


def _check_nesting(data: Any) -> None:
    level = [data]
    for _ in range(MAX_NESTING_DEPTH):
        level = [
            child
            for item in level
            if isinstance(item, dict | list)
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    if any(isinstance(item, dict | list) for item in level):
        raise FormatError(_NESTING_ERROR_MESSAGE)
