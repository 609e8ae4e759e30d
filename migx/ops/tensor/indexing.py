"""Operators that produce or consume indices and dimensions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from migx.dtypes import INT64, INTEGER_DTYPES, NUMERIC_DTYPES, Array
from migx.errors import ArgumentError, ShapeError
from migx.machine import check_memory
from migx.ops.attributes import attribute, flag, integer
from migx.ops.operation import SpecializedCall
from migx.ops.tensor.numpy_based import NumPyOperation
from migx.shape import Shape, check_shapes


def _check_index_range(name: str, indices: Array, length: int) -> None:
    if indices.size:
        low, high = (indices.item(),) * 2 if indices.size == 1 else (int(indices.min()), int(indices.max()))
        if low < -length or high >= length:
            invalid_index = low if low < -length else high
            raise ArgumentError(f"{name}: expected indices in [{-length}, {length}), got {invalid_index}")


class DimensionsOf(NumPyOperation):
    """Returns the shape of x as an int64 vector."""

    name: ClassVar[str] = "dimensions_of"
    supports_out: ClassVar[bool] = False

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        return Shape(INT64, [check_shapes(self, inputs).has("x")["x"].ndim])

    def evaluate(self, args: Sequence[Array], out: Array | None) -> Array:
        return np.array(args[0].shape, INT64)


@dataclass(frozen=True, kw_only=True)
class Gather(NumPyOperation):
    """Selects elements along `axis`, like `numpy.take`. Inputs: x, indices."""

    name: ClassVar[str] = "gather"

    axis: int = attribute(0, integer())

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        check_shapes(self, inputs).has("x", "indices").dtype("indices", INTEGER_DTYPES)
        x, indices = inputs
        [axis] = self.normalize_axes([self.axis], x.ndim, "axis")
        return Shape(x.dtype, (*x.lens[:axis], *indices.lens, *x.lens[axis + 1 :]))

    def evaluate(self, args: Sequence[Array], out: Array | None) -> Array:
        x, indices = args
        _check_index_range(self.name, indices, x.shape[self.axis])
        result = x.take(indices.astype(np.intp, copy=False), self.axis, out, "wrap")  # "raise" would buffer `out`
        return result if out is None else out


@dataclass(frozen=True, kw_only=True)
class ArgMax(NumPyOperation):
    """Returns the index of the first maximum along `axis`, or of the last with `select_last_index`.

    NaN counts as the maximum. The axis is kept, with length 1.
    """

    name: ClassVar[str] = "argmax"

    axis: int = attribute(0, integer())
    select_last_index: bool = attribute(False, flag)

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        check = check_shapes(self, inputs).has("x").dtype("x", NUMERIC_DTYPES)
        x = check["x"]
        [axis] = self.normalize_axes([self.axis], x.ndim, "axis")
        if x.lens[axis] == 0:
            check.fail("x", f"at least one element along axis {axis}", x)
        return Shape(INT64, (*x.lens[:axis], 1, *x.lens[axis + 1 :]))

    def evaluate(self, args: Sequence[Array], out: Array | None) -> Array:
        [x] = args
        if not self.select_last_index:
            return x.argmax(self.axis, out, keepdims=True)
        return np.subtract(x.shape[self.axis] - 1, np.flip(x, self.axis).argmax(self.axis, keepdims=True), out=out)


class MergeRows(NumPyOperation):
    """Scatters rows into a tensor of zeros, to merge the results of the levels of a feature pyramid.

    Inputs: the result's shape and then, for each level, row indices and rows. Later rows overwrite earlier ones.
    """

    name: ClassVar[str] = "merge_rows"

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        names = [f"{prefix}{level}" for level in range(max(1, len(inputs) // 2)) for prefix in ("indices", "rows")]
        check = check_shapes(self, inputs).has("shape", *names)
        first_rows = check["rows0"]
        check.lens("shape", max(first_rows.ndim, 1)).dtype("shape", INTEGER_DTYPES)
        for indices, rows in zip(names[::2], names[1::2], strict=True):
            check.dtype(indices, INTEGER_DTYPES).same_dtype(rows, "rows0")
            check.lens(rows, None, *(f"D{axis}" for axis in range(1, first_rows.ndim)))
        return Shape(first_rows.dtype, (None, *first_rows.lens[1:]))

    def evaluate(self, args: Sequence[Array], out: Array | None) -> Array:
        shape, first_rows = tuple(args[0].tolist()), args[2]
        if shape[0] < 0 or shape[1:] != first_rows.shape[1:]:
            raise ShapeError(
                f"{self.name}: shape: expected a row count followed by {first_rows.shape[1:]}, got {shape}"
            )
        check_memory(f"{self.name}: the result", shape[0] * max(1, first_rows[:1].nbytes, first_rows.strides[0]))
        out = out if out is not None and out.shape == shape else np.empty(shape, first_rows.dtype)
        is_unwritten = np.ones(shape[0], bool)
        for indices, rows in zip(args[1::2], args[2::2], strict=True):
            if indices.size not in (1, len(rows)):
                raise ShapeError(f"{self.name}: expected an index for each of {len(rows)} rows, got {indices.size}")
            indices = np.broadcast_to(indices.ravel(), len(rows))
            _check_index_range(self.name, indices, shape[0])
            out[indices], is_unwritten[indices] = rows, False
        out[is_unwritten] = 0
        return out

    def specialize_call(self, args: Sequence[Array], out: Array | None) -> SpecializedCall:
        self.validate_inputs(args)
        return self.evaluate
