"""Loading of the program and the input arrays that a command line specifies."""

import argparse
import importlib
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from migx.dtypes import Array
from migx.errors import ArgumentError, FormatError, collapse_whitespace, format_choice_error, format_value
from migx.ir import Program, load
from migx.machine import check_memory
from migx.shape import OPAQUE, Shape


class LoadedProgram(NamedTuple):
    program: Program
    output_names: list[str]


def is_onnx_file(path: str) -> bool:
    """Return whether `path` ends in .onnx or starts with the protobuf tag of `ir_version`, which is invalid JSON."""
    with open(path, "rb") as file:
        return file.read(1) == b"\x08" or path.lower().endswith(".onnx")


def check_output_path(option: str, path: str, options: argparse.Namespace) -> None:
    """Raise if `path` is one of the files that the command reads, under any name."""
    if not os.path.exists(path):
        return
    input_paths = [options.file]
    for argument in getattr(options, "input", ()):  # FILE or NAME=FILE, and either may contain "="
        tokens = argument.split("=")
        input_paths += ["=".join(tokens[start:]) for start in range(len(tokens))]
    if is_onnx_file(options.file):
        input_paths += importlib.import_module("migx.onnx.model").list_external_files(options.file)
    for input_path in input_paths:
        if os.path.exists(input_path) and os.path.samefile(path, input_path):
            raise ArgumentError(f"{option}: {path!r} would replace the input {input_path!r}; choose another name")


def load_program(path: str) -> LoadedProgram:
    """Load a saved program or an ONNX model. Nodes that migx does not support fall back to ONNX Runtime."""
    if not is_onnx_file(path):
        program = load(path)
        return LoadedProgram(program, [f"output{index}" for index in range(len(program.get_output_shapes()))])
    onnx = importlib.import_module("migx.onnx")
    try:
        program = onnx.parse_onnx(path)
    except FormatError as error:
        try:
            session = onnx.InferenceSession(path)
        except Exception as runtime_error:  # ONNX Runtime's errors have no more specific base class
            if "InferenceSession" not in str(error):
                raise error from None
            raise FormatError(f"ONNX Runtime cannot load the model: {collapse_whitespace(runtime_error)}") from None
        return LoadedProgram(session.program, [output.name for output in session.get_outputs()])
    return LoadedProgram(program, [output.name for output in onnx.model.read_model(path).graph.output])


def create_feeds(shapes: Mapping[str, Shape], options: argparse.Namespace) -> dict[str, Array]:
    """Return an array for each parameter in `shapes`: read from `--input`, or else generated."""
    feeds: dict[str, Array] = {}
    for argument in options.input:
        feeds |= _read_input(argument, list(shapes))
    sizes = {name: _parse_sizes("--size", text, 1)[0] for name, text in _parse_assignments("--size", options.size)}
    size_names = sorted({size for shape in shapes.values() for size in shape.lens if isinstance(size, str)})
    shape_overrides = {
        name: _parse_sizes("--shape", text) for name, text in _parse_assignments("--shape", options.shape)
    }
    for option, provided, choices in (
        ("--size", sizes, size_names),
        ("--shape", shape_overrides, shapes),
        ("--input", feeds, shapes),
    ):
        for name in set(provided).difference(choices):
            raise ArgumentError(
                format_choice_error(option, name, choices)
                if choices
                else f"{option}: the program has no {format_value(name)}"
            )
    for name, dims in (shape_overrides | {name: array.shape for name, array in feeds.items()}).items():
        sizes = {
            size: value for size, value in zip(shapes[name].lens, dims, strict=False) if isinstance(size, str)
        } | sizes
    rng = np.random.default_rng(abs(options.seed))
    for name, shape in shapes.items():
        if name not in feeds:
            if shape is OPAQUE:
                raise ArgumentError(f"cannot generate the input {name!r}, which is not a tensor of known rank")
            default_dims = [size if isinstance(size, int) else sizes.get(size or "", 1) for size in shape.lens]
            feeds[name] = _generate_input(name, Shape(shape.dtype, shape_overrides.get(name, default_dims)), rng)
    return feeds


def _parse_assignments(option: str, arguments: Iterable[str]) -> Iterable[tuple[str, str]]:
    for argument in arguments:
        name, separator, text = argument.rpartition("=")
        if not separator:
            raise ArgumentError(f"{option}: expected NAME=VALUE, got {format_value(argument)}")
        yield name, text


def _parse_sizes(option: str, text: str, count: int | None = None) -> Any:
    """Parse sizes separated by "," or "x". If `count` is not None, require exactly that many."""
    tokens = text.replace("x", ",").split(",")
    if not all(token.strip().isdecimal() and len(token) < 19 for token in tokens) or count not in (None, len(tokens)):
        raise ArgumentError(
            f"{option}: expected {'a size' if count else 'sizes, such as 1,3,224'}, got {format_value(text)}"
        )
    return tuple(map(int, tokens))


def _read_input(argument: str, names: list[str]) -> dict[str, Array]:
    """Read the arrays of one `--input` argument, FILE or NAME=FILE. `names` are the program's parameters."""
    name = next((name for name in sorted(names, key=len, reverse=True) if argument.startswith(f"{name}=")), None)
    path = argument if name is None else argument[len(name) + 1 :]
    try:
        with open(path, "rb") as file:
            contents = np.load(file, allow_pickle=False)
            contents = contents if isinstance(contents, np.ndarray) else dict(contents)
    except FileNotFoundError:
        if name is None and "=" in argument:
            raise ArgumentError(format_choice_error("--input", argument.partition("=")[0], names)) from None
        raise
    except (ValueError, TypeError, EOFError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise FormatError(f"{path}: not a valid .npy or .npz file of numbers: {str(error).split('. ')[0]}") from error
    if isinstance(contents, dict) and name is None:
        if not all(isinstance(value, np.ndarray) for value in contents.values()):
            raise FormatError(f"{path}: expected only .npy files in the archive")
        return contents
    if isinstance(contents, dict) or (name is None and len(names) != 1):
        raise ArgumentError(
            f"--input: expected NAME=FILE.npy for one of {names}, or FILE.npz, got {format_value(argument)}"
        )
    return {names[0] if name is None else name: contents}


def _generate_input(name: str, shape: Shape, rng: np.random.Generator) -> Array:
    """Return random data, assuming that rows of 4 or 6 floats are boxes and integers over 16 bits are indices (0)."""
    check_memory(f"the input {name!r}, {shape},", 4 * Shape(shape.dtype, [size or 1 for size in shape.lens]).nbytes)
    dims = shape.static_lens
    if shape.dtype.kind in "iub":
        upper_bound = 2 if shape.dtype.kind == "b" else 128 if shape.dtype.itemsize <= 2 else 1
        return np.asarray(rng.integers(0, upper_bound, dims, np.uint8)).astype(shape.dtype)
    values = np.asarray(rng.random(dims, np.float32))
    if len(dims) in (2, 3) and dims[-1] in (4, 6):
        values *= 32
        values[..., dims[-1] // 2 :] += values[..., : dims[-1] // 2]
    return values.astype(shape.dtype, copy=False)
