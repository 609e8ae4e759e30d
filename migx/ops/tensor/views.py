"""Operators that return a view of their input, and copy it only if NumPy must."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from migx.dtypes import INTEGER_DTYPES, Array
from migx.errors import ArgumentError, ShapeError
from migx.ops.attributes import attribute, flag, integer, sequence_of
from migx.ops.operation import SpecializedCall
from migx.ops.tensor.numpy_based import NumPyOperation
from migx.shape import Shape, Size, check_shapes, format_dims

check_integers = sequence_of(integer(-(1 << 63), (1 << 63) - 1))


class View(NumPyOperation):
    """Base class of the operators whose result may alias their first input."""

    supports_out: ClassVar[bool] = False
    may_alias_input: ClassVar[bool] = True
    is_full_view: ClassVar[bool] = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Slice(View):
    """Slices each of `axes` as `start:end:step`. Inputs: x and, if those attributes are empty, starts and ends."""

    name: ClassVar[str] = "slice"
    is_full_view: ClassVar[bool] = False

    axes: tuple[int, ...] = attribute((), check_integers)
    starts: tuple[int, ...] = attribute((), check_integers)
    ends: tuple[int, ...] = attribute((), check_integers)
    steps: tuple[int, ...] = attribute((), check_integers)

    def __post_init__(self) -> None:
        super().__post_init__()
        if {len(self.starts), len(self.ends), len(self.steps)} - {0, len(self.axes)} or 0 in self.steps:
            raise ArgumentError(f"slice: expected a start, an end and a step other than 0 for each axis, got {self}")

    def build_slices(self, shape: Sequence[Size], starts: Sequence[int], ends: Sequence[int]) -> list[slice]:
        """Return a slice for each axis of an input of `shape`."""
        slices = [slice(None)] * len(shape)
        steps = self.steps or (1,) * len(self.axes)
        for axis, start, end, step in zip(self.normalize_axes(self.axes, len(shape)), starts, ends, steps, strict=True):
            size = shape[axis]
            # With a negative step and a start before the axis, ONNX selects the first element; Python selects none.
            slices[axis] = slice(max(start, -size) if isinstance(size, int) else start, end, step)
        return slices

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        has_static_bounds = len(self.starts) == len(self.ends) == len(self.axes)
        check = check_shapes(self, inputs).has("x", *(() if has_static_bounds else ("starts", "ends")))
        x = check["x"]
        if not has_static_bounds:
            for name in ("starts", "ends"):
                check.lens(name, len(self.axes)).dtype(name, INTEGER_DTYPES)
            axes = self.normalize_axes(self.axes, x.ndim)
            return Shape(x.dtype, [None if axis in axes else size for axis, size in enumerate(x.lens)])
        return Shape(x.dtype, map(_compute_slice_size, x.lens, self.build_slices(x.lens, self.starts, self.ends)))

    def evaluate(self, args: Sequence[Array], out: Array | None) -> Array:
        starts, ends = (arg.tolist() for arg in args[1:]) if len(args) > 1 else (self.starts, self.ends)
        index: Any = (*self.build_slices(args[0].shape, starts, ends), ...)
        return args[0][index]

    def specialize_call(self, args: Sequence[Array], out: Array | None) -> SpecializedCall:
        if len(args) > 1:
            return super().specialize_call(args, out)
        index: Any = (*self.build_slices(args[0].shape, self.starts, self.ends), ...)
        return lambda args, _: args[0][index]


def _compute_slice_size(size: Size, axis_slice: slice) -> Size:
    if isinstance(size, int):
        return len(range(size)[axis_slice])
    return size if range(1 << 62)[axis_slice] == range(1 << 62) else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reshape(View):
    """Reshapes x to `dims`. Inputs: x and, instead of the attribute, optionally dims.

    A dimension of -1 is inferred, and 0 copies the input's dimension unless `allow_zero` is set.
    """

    name: ClassVar[str] = "reshape"

    dims: tuple[int, ...] = attribute((), sequence_of(integer(-1)))
    allow_zero: bool = attribute(False, flag)

    def resolve_dims(self, input_shape: Sequence[Size], dims: Sequence[int]) -> list[Size]:
        """Return `dims` with -1 and 0 replaced by the dimensions that they denote for `input_shape`."""
        copied_axes = [axis for axis, size in enumerate(dims) if not size and not self.allow_zero]
        error = ShapeError(f"reshape: cannot reshape {format_dims(input_shape)} to dims {list(dims)}")
        if min(dims, default=0) < -1 or dims.count(-1) > 1 or max(copied_axes, default=-1) >= len(input_shape):
            raise error
        remaining_sizes = [size for axis, size in enumerate(input_shape) if axis not in copied_axes]
        explicit_count = math.prod(size for axis, size in enumerate(dims) if size >= 0 and axis not in copied_axes)
        inferred_size = None
        if all(isinstance(size, int) for size in remaining_sizes):
            element_count = math.prod(remaining_sizes)  # type: ignore[arg-type]
            if -1 in dims:
                if not explicit_count or element_count % explicit_count:
                    raise error
            elif element_count != explicit_count and 0 not in input_shape:
                raise error
            inferred_size = element_count // max(explicit_count, 1)
        return [
            input_shape[axis] if axis in copied_axes else inferred_size if size < 0 else size
            for axis, size in enumerate(dims)
        ]

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        check = check_shapes(self, inputs).has("x", "dims", optional=1)
        if len(inputs) == 1:
            return Shape(inputs[0].dtype, self.resolve_dims(inputs[0].lens, self.dims))
        [rank] = check.lens("dims", None).dtype("dims", INTEGER_DTYPES)["dims"].lens
        if self.dims or not isinstance(rank, int):
            check.fail("dims", "a static length, and an empty dims attribute", check["dims"])
        return Shape(inputs[0].dtype, [None] * min(rank, 64))

    def evaluate(self, args: Sequence[Array], out: Array | None) -> Array:
        shape: Any = self.resolve_dims(args[0].shape, args[1].tolist() if len(args) > 1 else self.dims)
        try:
            return args[0].reshape(shape)
        except ValueError as error:
            raise ShapeError(f"reshape: {error}") from error

    def specialize_call(self, args: Sequence[Array], out: Array | None) -> SpecializedCall:
        return _specialize_reshape(self.run(args)) if len(args) == 1 else super().specialize_call(args, out)


def _specialize_reshape(example_result: Array) -> SpecializedCall:
    shape = example_result.shape
    return lambda args, _: args[0].reshape(shape)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Squeeze(View):
    """Removes `axes`, which must have length 1. If `axes` is empty, removes every axis of length 1."""

    name: ClassVar[str] = "squeeze"

    axes: tuple[int, ...] = attribute((), check_integers)

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        check = check_shapes(self, inputs).has("x")
        x = check["x"]
        if not self.axes and x.dynamic:
            check.fail("x", "a static shape, or the axes attribute", x)
        axes = self.normalize_axes(self.axes, x.ndim) or [axis for axis, size in enumerate(x.lens) if size == 1]
        if any(isinstance(x.lens[axis], int) and x.lens[axis] != 1 for axis in axes):
            check.fail("x", f"length 1 on the axes {axes}", x)
        return Shape(x.dtype, [size for axis, size in enumerate(x.lens) if axis not in axes])

    def evaluate(self, args: Sequence[Array], out: Array | None) -> Array:
        return args[0].squeeze(self.axes or None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Unsqueeze(View):
    """Inserts axes of length 1. `axes` are their indices in the result."""

    name: ClassVar[str] = "unsqueeze"

    axes: tuple[int, ...] = attribute((), check_integers)

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        x = check_shapes(self, inputs).has("x")["x"]
        dims = list(x.lens)
        for axis in sorted(self.normalize_axes(self.axes, x.ndim + len(self.axes))):
            dims.insert(axis, 1)
        return Shape(x.dtype, dims)

    def evaluate(self, args: Sequence[Array], out: Array | None) -> Array:
        return np.expand_dims(args[0], self.axes)

    def specialize_call(self, args: Sequence[Array], out: Array | None) -> SpecializedCall:
        return _specialize_reshape(self.run(args))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Transpose(View):
    """Permutes the axes: result axis i is input axis `permutation[i]`. An empty `permutation` reverses them."""

    name: ClassVar[str] = "transpose"

    permutation: tuple[int, ...] = attribute((), check_integers)

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        check = check_shapes(self, inputs).has("x")
        x = check.lens("x", *[None] * len(self.permutation))["x"] if self.permutation else check["x"]
        axes = self.normalize_axes(self.permutation, x.ndim, "permutation")
        return Shape(x.dtype, [x.lens[axis] for axis in axes] or x.lens[::-1])

    def evaluate(self, args: Sequence[Array], out: Array | None) -> Array:
        return args[0].transpose(self.permutation or None)
