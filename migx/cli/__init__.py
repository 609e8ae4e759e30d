"""The `migx` command."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from migx.cli import commands
from migx.cli.profiling import profile_program
from migx.errors import Error

# For each command: its handler, its summary and example arguments.
_COMMANDS: dict[str, tuple[Callable[[argparse.Namespace], None], str, list[str]]] = {
    "read": (
        commands.read_program,
        "print a program",
        ["model.onnx", "head.json --passes", "model.onnx -o model.json"],
    ),
    "run": (
        commands.run_program,
        "run a program",
        ["head.json -i x=image.npy -o y.npy", "model.onnx -i in.npz -o out.npz"],
    ),
    "verify": (commands.verify_program, "compare the cpu target with ref", ["head.json --size R=100"]),
    "perf": (
        profile_program,
        "time each instruction",
        ["model.onnx --shape image=1,3,480,640", "head.json --json"],
    ),
    "plan": (
        commands.print_plans,
        "show how each instruction is partitioned over tiles",
        ["head.json --tiles 8 --picture tiles.svg"],
    ),
    "op": (commands.print_operators, "list the operators, or the attributes and defaults of one", ["", "pooling"]),
    "info": (commands.print_info, "show the version, the instruction set and the device", [""]),
}


class _SingleLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see '{self.prog} --help')\n")


def _format_examples(names: Sequence[str]) -> str:
    return "examples:\n" + "\n".join(f"  migx {name} {line}".rstrip() for name in names for line in _COMMANDS[name][2])


def _create_parser() -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    description = "Read, run, check and time migx programs and ONNX models."
    parser = _SingleLineErrorParser(
        prog="migx", description=description, epilog=_format_examples(list(_COMMANDS)), formatter_class=formatter
    )
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    parsers = {}
    for name, (handler, summary, _) in _COMMANDS.items():
        parsers[name] = subparsers.add_parser(
            name,
            help=summary,
            description=f"{summary.capitalize()}.",
            epilog=_format_examples([name]),
            formatter_class=formatter,
        )
        parsers[name].set_defaults(command=handler)
    for name in ("read", "run", "verify", "perf", "plan"):
        parsers[name].add_argument("file", help="a saved program or an ONNX model")
    for name in ("run", "verify", "perf", "plan"):
        add = parsers[name].add_argument
        repeatable: dict[str, Any] = {"action": "append", "default": []}
        add(
            "-i", "--input", metavar="[NAME=]FILE", help="a .npy or .npz file; other inputs are generated", **repeatable
        )
        add("--size", metavar="NAME=N", help="a symbolic size of generated inputs (default: 1)", **repeatable)
        add("--shape", metavar="INPUT=N,N,...", help="the full shape of a generated input", **repeatable)
        add("--seed", type=int, default=0, help="the random seed for generated inputs")
        add("--tiles", type=int, help="the number of tiles (default: one per core)")
        add("--tile-bytes", type=int, help="the memory of each tile (default: the L2 cache size)")
        add("--threads", type=int, help="the number of threads that run the tiles")
    parsers["read"].add_argument("--passes", action="store_true", help="print it as compiled for the cpu target")
    parsers["read"].add_argument("-o", "--output", metavar="FILE", help="save it as a program instead")
    parsers["run"].add_argument("-o", "--output", metavar="FILE", help="a .npy file for one result, or a .npz file")
    parsers["run"].add_argument("--target", choices=["cpu", "ref"], default="cpu")
    parsers["perf"].add_argument(
        "--runs", type=int, default=20, help="the number of timed runs; the median is reported"
    )
    parsers["perf"].add_argument("--json", action="store_true", help="print JSON instead of a table")
    parsers["plan"].add_argument("--picture", metavar="FILE", help="draw the output region of each tile as SVG")
    parsers["op"].add_argument("name", nargs="?")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line `arguments` (default: `sys.argv[1:]`), and return its exit status."""
    options = _create_parser().parse_args(arguments)
    try:
        options.command(options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader closed the pipe; redirect stdout, because Python flushes it again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (Error, OSError, MemoryError) as error:
        print(f"migx: {commands.escape_unprintable(str(error) or type(error).__name__)}", file=sys.stderr)
        return 1
    return 0
