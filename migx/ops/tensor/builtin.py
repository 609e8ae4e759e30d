"""Structural operators of the IR."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from migx.errors import ShapeError
from migx.ops.attributes import attribute, integer
from migx.ops.operation import Operation, Result, ResultShape
from migx.shape import Shape, check_shapes


class Identity(Operation):
    """Returns its input. An instruction assigned to a device transfers the tensor to that device."""

    name: ClassVar[str] = "identity"
    may_alias_input: ClassVar[bool] = True
    is_full_view: ClassVar[bool] = True

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        return check_shapes(self, inputs).has("x")["x"]

    def compute(self, shape: ResultShape, args: Sequence[Any]) -> Result:
        return args[0]

    def run(self, args: Sequence[Any]) -> Result:
        return args[0]


@dataclass(frozen=True, kw_only=True)
class GetTupleElem(Operation):
    """Selects result `index` of an operator that has multiple results."""

    name: ClassVar[str] = "get_tuple_elem"

    index: int = attribute(0, integer(0))

    def compute_shape(self, inputs: Sequence[Any]) -> Shape:
        if len(inputs) != 1 or not isinstance(inputs[0], tuple) or self.index >= len(inputs[0]):
            raise ShapeError(f"{self.name}: expected one input with more than {self.index} results, got {list(inputs)}")
        return inputs[0][self.index]

    def compute(self, shape: ResultShape, args: Sequence[Any]) -> Result:
        return self.run(args)

    def run(self, args: Sequence[Any]) -> Result:
        return args[0][self.index]
