"""Operator attributes. Each has a default and a check that validates a value and converts it to built-in types."""

import dataclasses
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from migx.errors import ArgumentError, DTypeError, format_choice_error, format_value

type Check[T] = Callable[[str, Any], T]  # (label for error messages, value) -> converted value

MAX_INTEGER = (1 << 62) - 1


def attribute[T](default: T, check: Check[T]) -> T:
    """Declare an attribute of an operator, as a dataclass field.

    The constructor calls `check(label, value)` on each value other than `default`, and stores its return value.
    """
    return dataclasses.field(default=default, metadata={"check": check})


def _unwrap_scalar(value: Any) -> Any:
    """Return the Python number in a 0-d array or tensor, and any other `value` unchanged."""
    return value.item() if getattr(value, "ndim", None) == 0 and hasattr(value, "item") else value


def integer(minimum: int = -MAX_INTEGER, maximum: int = MAX_INTEGER) -> Check[int]:
    """Return a check that accepts an integer in [`minimum`, `maximum`]. It rejects bools."""

    def check(label: str, value: Any) -> int:
        if type(value) is not int:
            value = _unwrap_scalar(value)
            if isinstance(value, bool) or not isinstance(value, numbers.Integral):
                raise DTypeError(f"{label}: expected an integer, got {format_value(value)}")
        if value < minimum or value > maximum:
            bound = f"at least {minimum}" if value < minimum else f"at most {maximum}"
            raise ArgumentError(f"{label}: expected {bound}, got {format_value(value)}")
        return operator.index(value)

    return check


def number(*, positive: bool = False, finite: bool = True, max_magnitude: float = math.inf) -> Check[float]:
    """Return a check that accepts a real number and converts it to float.

    `positive` rejects values that are not above 0, `finite` rejects infinities and NaN, and `max_magnitude` bounds
    the absolute value.
    """

    def check(label: str, value: Any) -> float:
        if type(value) is not float:
            value = _unwrap_scalar(value)
            if isinstance(value, str) and value in ("nan", "inf", "-inf"):  # the JSON encoding of non-finite numbers
                value = float(value)
            if isinstance(value, bool) or not isinstance(value, (int, numbers.Real)):
                raise DTypeError(f"{label}: expected a number, got {format_value(value)}")
        result = math.inf if isinstance(value, int) and value.bit_length() > 1023 else float(value)
        if (finite and not math.isfinite(result)) or (positive and not result > 0):
            raise ArgumentError(
                f"{label}: expected a {'positive, ' * positive}finite number, got {format_value(value)}"
            )
        if abs(result) > max_magnitude:
            raise ArgumentError(
                f"{label}: expected a number in [{-max_magnitude}, {max_magnitude}], got {format_value(value)}"
            )
        return math.nan if math.isnan(result) else result  # JSON keeps neither the sign nor the payload of a NaN

    return check


def flag(label: str, value: Any) -> bool:
    """Check that `value` is a bool, 0 or 1, and return it as a bool."""
    value = _unwrap_scalar(value)
    if not isinstance(value, int) or value not in (0, 1):
        raise DTypeError(f"{label}: expected True or False, got {format_value(value)}")
    return bool(value)


def choice(*choices: str) -> Check[str]:
    """Return a check that accepts one of the strings in `choices`."""

    def check(label: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ArgumentError(format_choice_error(label, value, choices))
        return str(value)

    return check


def optional[T](check: Check[T]) -> Check[T | None]:
    """Return a check that accepts None and passes any other value to `check`."""
    return lambda label, value: None if value is None else check(label, value)


def is_sequence(value: Any) -> bool:
    """Return whether `value` is an iterable other than a string, mapping, set or 0-d array."""
    if type(value) is tuple or type(value) is list:
        return True
    if isinstance(value, (int, float, str, bytes, set, np.generic, Mapping)):
        return False
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) != 0


def sequence_of[T](check_item: Check[T]) -> Check[tuple[T, ...]]:
    """Return a check that applies `check_item` to each item of a sequence and returns a tuple."""

    def check(label: str, value: Any) -> tuple[T, ...]:
        if not is_sequence(value):
            raise DTypeError(f"{label}: expected a sequence, got {format_value(value)}")
        return tuple([check_item(label, item) for item in value])

    return check
