"""The handlers of the subcommands."""

import argparse
import dataclasses
import inspect
import platform
import zipfile
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import migx
from migx.cli.inputs import LoadedProgram, check_output_path, create_feeds, load_program
from migx.cli.plan_svg import render_plans_svg
from migx.cli.verification import compare_with_reference
from migx.device import Device, Plan
from migx.device.device import describe_runtime
from migx.dtypes import Array
from migx.errors import ArgumentError
from migx.files import open_atomic
from migx.ir import Instruction, Program, get_target, save
from migx.ops import TiledOperation
from migx.ops.operation import get_operator_class, list_operator_names
from migx.shape import Shape


def escape_unprintable(text: str) -> str:
    """Return `text` with its newlines and terminal control characters escaped."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def load_and_compile(
    options: argparse.Namespace, target: str = "cpu"
) -> tuple[LoadedProgram, dict[str, Array], Device]:
    """Load and compile `options.file`, and return it with its feeds and its device."""
    device = Device(options.tiles, options.tile_bytes, options.threads)
    loaded = load_program(options.file)
    feeds = create_feeds(loaded.program.get_parameter_shapes(), options)
    loaded.program.compile(get_target(target, device))
    return loaded, feeds, device


def index_instructions(instructions: Iterable[Instruction]) -> dict[Instruction, int]:
    """Return the index of each instruction in its module, as `read --passes` prints it."""
    modules = {instruction.module for instruction in instructions}
    return {instruction: index for module in modules for index, instruction in enumerate(module)}


def read_program(options: argparse.Namespace) -> None:
    """Print or save the program (`migx read`)."""
    if options.output and not options.output.endswith(".json"):
        raise ArgumentError(f"--output: expected a name that ends in .json, got {options.output!r}")
    program = load_program(options.file).program
    program = Program(program.get_compiled_module()) if options.passes else program
    if options.output:
        check_output_path("--output", options.output, options)
        save(program, options.output)
    else:
        print(program)


def run_program(options: argparse.Namespace) -> None:
    """Run the program, and summarize or save its results (`migx run`)."""
    (program, names), feeds, _ = load_and_compile(options, options.target)
    path = options.output
    if path and not (path.endswith(".npz") or (path.endswith(".npy") and len(names) == 1)):
        expected_suffix = ".npy or .npz" if len(names) == 1 else f".npz, as there are {len(names)} results"
        raise ArgumentError(f"--output: expected a name that ends in {expected_suffix}, got {path!r}")
    if path:
        check_output_path("--output", path, options)
    results = dict(zip(names, program.run(feeds), strict=True))
    for name, result in results.items():
        if path and not (isinstance(result, np.ndarray) and result.dtype.kind in "fiub"):
            raise ArgumentError(f"--output: the result {name!r} has a type that .npy files cannot store")
    if path:
        _write_results(path, results)
    for name, result in results.items():
        print(f"{escape_unprintable(name)}: {_summarize_result(result)}")


def _write_results(path: str, results: dict[str, Array]) -> None:
    with open_atomic(path) as file:
        if path.endswith(".npy"):
            np.save(file, next(iter(results.values())))
            return
        with zipfile.ZipFile(file, "w") as archive:  # in numpy.savez, names such as "file" collide with parameters
            for name, result in results.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, result)


def _summarize_result(result: Any) -> str:
    if not isinstance(result, np.ndarray) or result.dtype.kind in "OUS":
        return type(result).__name__
    values = f"from {result.min()!s} to {result.max()!s}" if result.size > 8 else str(result.ravel().tolist())
    return f"{Shape.of(result)}, {values}"


def verify_program(options: argparse.Namespace) -> None:
    """Compare the cpu target with the ref target (`migx verify`)."""
    loaded, feeds, _ = load_and_compile(options)
    print(f"cpu agrees with ref: {compare_with_reference(loaded.program, feeds)}")


def print_plans(options: argparse.Namespace) -> None:
    """Print, and optionally draw, the plan of each tiled instruction (`migx plan`)."""
    if options.picture:
        if not options.picture.lower().endswith(".svg"):
            raise ArgumentError(f"--picture: expected a name that ends in .svg, got {options.picture!r}")
        check_output_path("--picture", options.picture, options)
    loaded, feeds, device = load_and_compile(options)
    plans: dict[Instruction, Plan] = {}

    def record_plan(instruction: Instruction, args: Sequence[Any], _: Any) -> None:
        if isinstance(instruction.op, TiledOperation):
            plans[instruction] = instruction.op.plan(args, instruction.device or device)

    loaded.program.run(feeds, watch=record_plan)
    indices = index_instructions(plans)
    plans_by_label = {f"%{indices[instruction]}": plan for instruction, plan in plans.items()}
    if options.picture:
        with open_atomic(options.picture) as file:
            file.write(render_plans_svg(plans_by_label))
    print("\n".join(f"{label} = {plan}" for label, plan in plans_by_label.items()) or "no instruction has a tile plan")


def print_operators(options: argparse.Namespace) -> None:
    """List the operators, or the attributes of one (`migx op`)."""
    if options.name is None:
        for name in list_operator_names():
            print(f"{name:26}{inspect.cleandoc(get_operator_class(name).__doc__ or ' ').splitlines()[0]}")
        return
    operator_class = get_operator_class(options.name)
    print(f"{operator_class.name}: {inspect.cleandoc(operator_class.__doc__ or '')}")
    for field in dataclasses.fields(operator_class):
        print(f"  {field.name} = {field.default!r}")


def print_info(options: argparse.Namespace) -> None:
    """Print the versions, the instruction set and the device (`migx info`)."""
    print(f"migx {migx.__version__}, NumPy {np.__version__}, Python {platform.python_version()}")
    print(describe_runtime())
