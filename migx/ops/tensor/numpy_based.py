"""The base class of the tensor operators, which are implemented in NumPy."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from migx.dtypes import Array
from migx.machine import check_memory
from migx.ops.operation import Operation, ResultShape, SpecializedCall
from migx.shape import Shape


class NumPyOperation(Operation):
    """An operator with one result. A subclass implements `compute_shape` and `evaluate`."""

    supports_out: ClassVar[bool] = True

    @abstractmethod
    def compute_shape(self, inputs: Sequence[Shape]) -> Shape: ...

    @abstractmethod
    def evaluate(self, args: Sequence[Array], out: Array | None) -> Array:
        """Compute the result for validated `args`. `out` is None or a buffer of the result's shape."""

    def compute(self, shape: ResultShape, args: Sequence[Any]) -> Array:
        return self.run(args)

    def run(self, args: Sequence[Any]) -> Array:
        arrays = self.as_arrays(args)
        self.validate_inputs(arrays)
        with np.errstate(all="ignore"):
            return np.asarray(self.evaluate(arrays, None))

    def specialize_call(self, args: Sequence[Array], out: Array | None) -> SpecializedCall:
        shape = self.validate_inputs(args)
        if out is not None and shape == Shape.of(out):
            return self.evaluate
        return lambda args, _: np.asarray(self.evaluate(args, None))

    def validate_inputs(self, args: Sequence[Array]) -> Shape:
        """Check the shapes of `args` and that the result fits in memory, and return the result's shape."""
        shape = self.compute_shape([Shape.of(arg) for arg in args])
        if not shape.dynamic:
            check_memory(f"{self.name}: the result, {shape},", shape.nbytes)
        return shape
