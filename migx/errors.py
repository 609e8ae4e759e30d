"""The errors that migx raises."""

from collections.abc import Iterable


class Error(Exception):
    """The base class of every error that migx raises."""


class ArgumentError(Error, ValueError):
    """An attribute, an option or a value in an input is not valid."""


class ShapeError(Error, ValueError):
    """An input has the wrong rank or shape."""


class DTypeError(Error, TypeError):
    """An input or an argument has the wrong type."""


class ProgramError(Error, ValueError):
    """A program was built, edited or run incorrectly."""


class FormatError(Error, ValueError):
    """A saved program or an ONNX model cannot be read."""


class LimitError(Error, ValueError):
    """A call exceeds one of the documented limits."""


class MissingDependencyError(Error, ImportError):
    """A feature requires a package that is not installed."""


def collapse_whitespace(text: object) -> str:
    return " ".join(str(text).split())


def format_value(value: object) -> str:
    """Return `repr(value)` for an error message: on one line, truncated to 120 characters."""
    try:
        text = collapse_whitespace(repr(value))
    except (ValueError, RecursionError):  # too many digits, or nested too deeply
        text = f"a huge {type(value).__name__}"
    return text if len(text) <= 120 else text[:117] + "..."


def format_choice_error(label: str, actual: object, choices: Iterable[object]) -> str:
    """Return the error message for an argument `label` whose value `actual` is not in `choices`."""
    return f"{label}: expected one of {', '.join(map(format_value, choices))}, got {format_value(actual)}"
