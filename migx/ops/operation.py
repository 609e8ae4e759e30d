"""The base class of all operators, and the operator registry."""

from __future__ import annotations

import base64
import dataclasses
import functools
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from migx.arrays import as_input_arrays
from migx.dtypes import Array
from migx.errors import ArgumentError, FormatError, format_choice_error, format_value
from migx.shape import Shape

Result = Array | tuple[Array, ...]
ResultShape = Shape | tuple[Shape, ...]
SpecializedCall = Callable[[Sequence[Any], Any], Result]  # (inputs, optional output buffer) -> result

_registry: dict[str, type[Operation]] = {}
_EXACT_TYPES = frozenset({str, int, bool})  # equal values of these types produce identical bits


class _Immutable:
    """Rejects every assignment. A frozen dataclass alone lets an undecorated subclass set misspelled attributes."""

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operation(_Immutable, ABC):
    """Base class of all operators: immutable, hashable descriptions of a computation.

    A subclass is a frozen dataclass whose fields are the operator's attributes. It implements `compute_shape` and
    `compute`, and defining `name` registers it for `migx.op`. A subclass that adds no attribute can omit the
    decorator, which costs about a millisecond at import.
    """

    name: ClassVar[str]
    may_alias_input: ClassVar[bool] = False  # the result may be an input or a view of one
    is_full_view: ClassVar[bool] = False  # that view covers every element of the first input
    supports_out: ClassVar[bool] = False  # the function from `specialize_call` can write to a preallocated buffer
    may_warn: ClassVar[bool] = False  # NumPy may warn, for example of overflow; programs suppress the warning
    is_deterministic: ClassVar[bool] = True  # equal inputs always produce equal results

    def __init_subclass__(cls) -> None:
        for method in ("__eq__", "__hash__"):  # `dataclass` generates them unless the class itself defines them
            setattr(cls, method, getattr(cls, method))
        if "name" in vars(cls):
            registered = _registry.get(cls.name, cls)
            if (registered.__module__, registered.__qualname__) != (cls.__module__, cls.__qualname__):
                raise ArgumentError(
                    f"the operator name {cls.name!r} is registered to {registered.__module__}.{registered.__name__}"
                )
            _registry[cls.name] = cls

    def __post_init__(self) -> None:
        for name, default, check in _get_attribute_checks(self.__class__):
            value = getattr(self, name)
            if value is not default:
                object.__setattr__(self, name, check(f"{self.name}: {name}", value))

    @functools.cached_property
    def _cache_key(self) -> tuple[Any, ...]:
        """The class and the attributes, as a tuple that is hashed and compared without running Python code."""
        values = self.reflect()
        return type(self), _make_comparable(tuple([values[name] for name in _get_field_names(type(self), True)]))

    def __eq__(self, other: object) -> bool:
        """Compare attributes so that equal operators produce identical bits: NaN equals NaN, and -0.0 is not 0.0."""
        return type(other) is type(self) and self._cache_key == other._cache_key

    def __hash__(self) -> int:
        return hash(self._cache_key)

    def normalize_axes(self, axes: Sequence[int], rank: int, attribute: str = "axes") -> list[int]:
        """Validate `axes` and return them in [0, `rank`). `attribute` is their name in error messages."""
        if not all(-rank <= axis < rank for axis in axes):
            raise ArgumentError(f"{self.name}: {attribute}: expected values in [{-rank}, {rank}), got {tuple(axes)}")
        normalized = [axis % rank for axis in axes]
        if len(set(normalized)) < len(normalized):
            raise ArgumentError(f"{self.name}: {attribute}: expected unique axes, got a repeated axis in {tuple(axes)}")
        return normalized

    def as_arrays(self, args: Sequence[Any]) -> list[Array]:
        """Convert the user's inputs to NumPy arrays."""
        return as_input_arrays(args, self.name)

    def reflect(self) -> dict[str, Any]:
        """Return the attributes by name, in declaration order."""
        return {name: getattr(self, name) for name in _get_field_names(type(self), False)}

    @abstractmethod
    def compute_shape(self, inputs: Sequence[Shape]) -> ResultShape:
        """Validate the input shapes and return the result's shape, or a tuple of shapes for multiple results."""

    @abstractmethod
    def compute(self, shape: ResultShape, args: Sequence[Any]) -> Result:
        """Compute the result for the input arrays `args` on the active device. `shape` is from `compute_shape`."""

    def run(self, args: Sequence[Array]) -> Result:
        """Infer the result's shape from the input arrays `args`, and compute the result."""
        return self.compute(self.compute_shape([Shape.of(arg) for arg in args]), args)

    def specialize_call(self, args: Sequence[Array], out: Array | None) -> SpecializedCall:
        """Return a function `(args, out)` equivalent to `run`, specialized for the layouts of `args` and `out`.

        The function returns its `out` if it wrote the result there.
        """
        return lambda args, _: self.run(args)

    def to_json(self) -> dict[str, Any]:
        """Return the name and attributes as a dict that `json.dumps` serializes to strict JSON."""
        return {"name": self.name, "operator": {name: _to_json_value(value) for name, value in self.reflect().items()}}

    @staticmethod
    def from_json(data: Mapping[str, Any] | str) -> Operation:
        """Create an operator from `data`, the result of `to_json` or its JSON text."""
        try:
            fields = json.loads(data) if isinstance(data, str) else data
        except (ValueError, RecursionError) as error:
            raise FormatError(f"operator: not valid JSON: {error}") from error
        if (
            not isinstance(fields, Mapping)
            or set(fields) != {"name", "operator"}
            or not isinstance(fields["operator"], Mapping)
        ):
            raise FormatError(f'operator: expected {{"name": ..., "operator": {{...}}}}, got {format_value(fields)}')
        return op(fields["name"], **fields["operator"])

    def __reduce__(self) -> tuple[Any, ...]:
        return _create_operator, (type(self), self.reflect())

    def __str__(self) -> str:
        """Return the name and the attributes that differ from their defaults."""
        changed = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in dataclasses.fields(self)
            if _make_comparable(getattr(self, field.name)) != _make_comparable(field.default)
        ]
        return f"{self.name}[{', '.join(changed)}]" if changed else self.name


@functools.cache
def _get_attribute_checks(operator_class: Any) -> list[tuple[str, Any, Any]]:
    """Return the name, default and check of each field declared with `attribute`."""
    return [
        (field.name, field.default, field.metadata["check"])
        for field in dataclasses.fields(operator_class)
        if "check" in field.metadata
    ]


@functools.cache
def _get_field_names(operator_class: Any, only_compared: bool) -> list[str]:
    return [field.name for field in dataclasses.fields(operator_class) if field.compare or not only_compared]


def _make_comparable(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple([item if type(item) in _EXACT_TYPES else _make_comparable(item) for item in value])
    if isinstance(value, float) and (math.isnan(value) or (value == 0 and math.copysign(1, value) < 0)):
        return float, repr(value)
    return value


def _create_operator(operator_class: type[Operation], attributes: dict[str, Any]) -> Operation:
    return operator_class(**attributes)


def _to_json_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def list_operator_names() -> list[str]:
    return sorted(_registry)


def get_operator_class(name: str) -> type[Operation]:
    if not isinstance(name, str) or name not in _registry:
        raise ArgumentError(format_choice_error("operator", name, list_operator_names()))
    return _registry[name]


def op(name: str, /, **attributes: Any) -> Operation:
    """Create the operator registered as `name`, such as "resize". Omitted `attributes` take their defaults."""
    operator_class = get_operator_class(name)
    field_names = [field.name for field in dataclasses.fields(operator_class)]
    for attribute_name in attributes:
        if attribute_name not in field_names:
            raise ArgumentError(format_choice_error(f"{name}: attribute", attribute_name, field_names))
    return operator_class(**attributes)


def as_tuple[T](results: T | tuple[T, ...]) -> tuple[T, ...]:
    """Wrap a single result or shape in a tuple. Multiple results already are one."""
    return results if isinstance(results, tuple) else (results,)
