"""A node of a module's graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from migx import ops
from migx.arrays import as_array
from migx.device import Device
from migx.dtypes import FLOAT_DTYPES, Array, DType, get_dtype_name
from migx.errors import DTypeError, ProgramError, format_value
from migx.ops import Operation
from migx.ops.operation import ResultShape
from migx.shape import Shape

if TYPE_CHECKING:
    from migx.ir.module import Module


@dataclass(frozen=True)
class Parameter:
    """The `op` of an instruction whose value each run supplies."""

    name: ClassVar[str] = "@param"
    parameter: str

    def __str__(self) -> str:
        return f"parameter {self.parameter!r}"


@dataclass(frozen=True, eq=False)
class Literal:
    """The `op` of an instruction whose value is a constant."""

    name: ClassVar[str] = "@literal"
    value: Array

    def __str__(self) -> str:
        return f"literal {self.value.ravel().tolist()}" if self.value.size <= 8 else "literal [...]"


def _convert_operand(label: str, value: Any, dtype: DType) -> Array:
    """Python numbers, and lists of them, take `dtype`. Arrays keep their own."""
    array = as_array(value, label)
    if not (isinstance(value, np.generic) or type(value) in (int, float, list, tuple)) or array.dtype.kind not in "iuf":
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    is_float = get_dtype_name(dtype) in FLOAT_DTYPES
    if not np.all(np.isfinite(converted) == np.isfinite(array) if is_float else converted == array):
        raise DTypeError(f"{label}: expected a value that {dtype} can represent, got {format_value(value)}")
    return converted


def _create_arithmetic_method(name: str, is_reflected: bool = False) -> Callable[[Instruction, Any], Instruction]:
    def add_arithmetic(self: Instruction, other: Any) -> Instruction:
        dtype = self.tensor_shape.dtype
        if name == "div" and dtype.kind in "iu":
            raise DTypeError(f"/: expected floats, got {dtype}; use op('convert'), or op('div') to truncate")
        other = other if isinstance(other, Instruction) else _convert_operand(name, other, dtype)
        return self.module.add_with_literals(ops.op(name), [other, self] if is_reflected else [self, other])

    return add_arithmetic


@dataclass(eq=False, repr=False)
class Instruction:
    """A node of a `Module`: the operator `op` applied to the earlier instructions `inputs`, a parameter or a literal.

    `shape` is the shape of the result, or a tuple of shapes if there are several. `device` is the device that the
    instruction is placed on, or None for the target's device. Create and edit instructions through their `module`.
    `+`, `-`, `*` and `/` append an instruction; the other operand may be an instruction, an array or a number.
    """

    module: Module
    op: Operation | Parameter | Literal
    inputs: tuple[Instruction, ...]
    shape: ResultShape
    device: Device | None
    # The storage that passes assigned to the result: a buffer index, the concat that contains it, or None for its own.
    allocation: int | Instruction | None = None
    _users: dict[Instruction, None] = field(default_factory=dict)

    __array_ufunc__ = None  # makes NumPy's arrays defer to the reflected methods
    __add__, __radd__ = _create_arithmetic_method("add"), _create_arithmetic_method("add", True)
    __sub__, __rsub__ = _create_arithmetic_method("sub"), _create_arithmetic_method("sub", True)
    __mul__, __rmul__ = _create_arithmetic_method("mul"), _create_arithmetic_method("mul", True)
    __truediv__, __rtruediv__ = _create_arithmetic_method("div"), _create_arithmetic_method("div", True)

    @property
    def name(self) -> str:
        """The name of the operator, or "@param" or "@literal"."""
        return self.op.name

    @property
    def outputs(self) -> tuple[Instruction, ...]:
        """The instructions that take this one as an input."""
        return tuple(self._users)

    @property
    def tensor_shape(self) -> Shape:
        """The shape of the single result. Raises ProgramError if there are several."""
        if isinstance(self.shape, tuple):
            raise ProgramError(f"{self!r} has {len(self.shape)} results; choose one with get_tuple_elem")
        return self.shape

    def __repr__(self) -> str:
        return f"<{self.op} -> {format_shape(self.shape)}>"


def format_shape(shape: ResultShape) -> str:
    return ", ".join(map(str, shape)) if isinstance(shape, tuple) else str(shape)
