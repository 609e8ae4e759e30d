"""The `ref` target, and the registry of reference implementations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from migx.device import Device
from migx.dtypes import Array
from migx.errors import ProgramError
from migx.ir.target import Kernel, Pass
from migx.machine import check_memory
from migx.ops import Operation, TiledOperation
from migx.ops.operation import Result, as_tuple
from migx.shape import Shape

_references: dict[type[Operation], Callable[..., Result]] = {}


def register_reference[F: Callable[..., Result]](*operator_classes: type[Operation]) -> Callable[[F], F]:
    """Return a decorator that registers `function(op, *inputs)` for `operator_classes` and their subclasses.

    The target rounds the function's results to their dtypes.
    """

    def register(function: F) -> F:
        _references.update(dict.fromkeys(operator_classes, function))
        return function

    return register


@dataclass(frozen=True)
class RefTarget:
    """Runs each operator's reference implementation, without compiler passes."""

    device: Device | None = None
    passes: Sequence[Pass] = ()

    def kernel(self, op: Operation) -> Kernel:
        function = next((_references[base] for base in type(op).__mro__ if base in _references), None)
        if function is None:
            if isinstance(op, TiledOperation):
                raise ProgramError(f"{op.name}: the ref target has no reference implementation for this operator")
            return op.run  # operators without a compiled kernel are their own reference

        def run(args: Sequence[Any]) -> Result:
            resolved, args = op.resolve_attribute_inputs(args) if isinstance(op, TiledOperation) else (op, args)
            shapes = as_tuple(resolved.compute_shape([Shape.of(arg) for arg in args]))
            check_memory(f"{op.name}: the result", sum(shape.nbytes for shape in shapes if not shape.dynamic))
            with np.errstate(all="ignore"):
                is_empty = all(0 in shape.lens for shape in shapes) and not getattr(op, "has_data_dependent_plan", True)
                if is_empty:
                    exact: Result = tuple(np.zeros(shape.static_lens) for shape in shapes)
                else:
                    exact = function(resolved, *args)
                results = tuple(map(_round_to_dtype, as_tuple(exact), shapes))
            return results if len(results) > 1 else results[0]

        return run


def _round_to_dtype(exact: Array, shape: Shape) -> Array:
    if shape.dtype.kind in "iu" and exact.dtype.kind == "f":
        limits = np.iinfo(shape.dtype)
        exact = np.clip(np.rint(np.nan_to_num(exact)), limits.min, limits.max)
    elif shape.dtype.itemsize == 2 and exact.dtype == np.float64:
        exact = exact.astype(np.float32)
    return exact.astype(shape.dtype)
