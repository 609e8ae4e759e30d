"""Elementwise operators, with NumPy's broadcasting."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from migx.dtypes import ALL_DTYPES, FLOAT_DTYPES, NUMERIC_DTYPES, Array, as_dtype, get_accumulator_dtype
from migx.errors import ShapeError
from migx.ops.attributes import attribute, choice
from migx.ops.tensor.numpy_based import NumPyOperation
from migx.shape import Shape, Size, check_shapes


def broadcast_shapes(name: str, a: Shape, b: Shape) -> Shape:
    """Return the broadcast of `a` and `b`. `name` is the operator's name in error messages."""
    dims: list[Size] = []
    for pair in itertools.zip_longest(reversed(a.lens), reversed(b.lens), fillvalue=1):
        sizes = set(pair) - {1} or {1}
        static_sizes = [size for size in sizes if isinstance(size, int)]
        if len(static_sizes) > 1:
            raise ShapeError(f"{name}: expected shapes that broadcast, got {a} and {b}")
        dims.append(static_sizes[0] if static_sizes else sizes.pop() if len(sizes) == 1 else None)
    return Shape(a.dtype, reversed(dims))


class Elementwise(NumPyOperation):
    """Base class of the elementwise operators."""

    may_warn: ClassVar[bool] = True


class Binary(Elementwise):
    """Applies `ufunc` to two inputs of the same dtype, a and b."""

    ufunc: ClassVar[np.ufunc]

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        check_shapes(self, inputs).has("a", "b").dtype("a", NUMERIC_DTYPES).same_dtype("b", "a")
        return broadcast_shapes(self.name, *inputs)

    def evaluate(self, args: Sequence[Array], out: Array | None) -> Array:
        return self.ufunc(args[0], args[1], out=out)


class Add(Binary):
    """Computes a + b."""

    name: ClassVar[str] = "add"
    ufunc: ClassVar[np.ufunc] = np.add


class Sub(Binary):
    """Computes a - b."""

    name: ClassVar[str] = "sub"
    ufunc: ClassVar[np.ufunc] = np.subtract


class Mul(Binary):
    """Computes a * b."""

    name: ClassVar[str] = "mul"
    ufunc: ClassVar[np.ufunc] = np.multiply


class Div(Binary):
    """Computes a / b. Integer division truncates toward zero."""

    name: ClassVar[str] = "div"

    def evaluate(self, args: Sequence[Array], out: Array | None) -> Array:
        a, b = args
        return np.floor_divide(a - np.fmod(a, b), b, out=out) if a.dtype.kind in "iu" else np.divide(a, b, out=out)


class Unary(Elementwise):
    """An operator that preserves the shape and dtype of its input x, which must have one of `dtypes`."""

    dtypes: ClassVar[Sequence[str]] = FLOAT_DTYPES

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        return check_shapes(self, inputs).has("x").dtype("x", self.dtypes)["x"]


class Relu(Unary):
    """Computes max(x, 0)."""

    name: ClassVar[str] = "relu"
    dtypes: ClassVar[Sequence[str]] = NUMERIC_DTYPES

    def evaluate(self, args: Sequence[Array], out: Array | None) -> Array:
        return np.maximum(args[0], args[0].dtype.type(0), out=out)


class Floor(Unary):
    """Rounds x down to an integer value."""

    name: ClassVar[str] = "floor"

    def evaluate(self, args: Sequence[Array], out: Array | None) -> Array:
        return np.floor(args[0], out=out)


class Sigmoid(Unary):
    """Computes 1 / (1 + exp(-x))."""

    name: ClassVar[str] = "sigmoid"

    def evaluate(self, args: Sequence[Array], out: Array | None) -> Array:
        [x] = args
        out = np.empty_like(x) if out is None else out
        temp_buffer = out if x.itemsize > 2 else np.empty_like(x, get_accumulator_dtype(x.dtype))
        np.exp(np.negative(x, out=temp_buffer), out=temp_buffer)
        return np.divide(1, np.add(temp_buffer, 1, out=temp_buffer), out=out, casting="unsafe")


@dataclass(frozen=True, kw_only=True)
class Convert(Elementwise):
    """Converts x to the dtype `target_type`. Conversion from float to integer truncates toward zero."""

    name: ClassVar[str] = "convert"

    target_type: str = attribute("float32", choice(*ALL_DTYPES))

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        return Shape(self.target_type, check_shapes(self, inputs).has("x")["x"].lens)

    def evaluate(self, args: Sequence[Array], out: Array | None) -> Array:
        if out is None:
            return args[0].astype(as_dtype(self.target_type))
        np.copyto(out, args[0], "unsafe")
        return out
