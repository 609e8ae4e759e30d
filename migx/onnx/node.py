"""The `Node` that parsers receive, and the parser registry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from migx.errors import FormatError
from migx.ir import Instruction, Module
from migx.ir.instruction import Literal
from migx.ops import Identity, Operation
from migx.ops.tensor.numpy_based import NumPyOperation
from migx.ops.tensor.views import check_integers
from migx.passes.constants import try_fold_instruction


@dataclass
class Node:
    """An ONNX node as a parser receives it.

    `opset` is the model's version of the default domain. `inputs` are instructions of `module`, with None for an
    omitted optional input. `n_outputs` is the output count, without trailing omitted outputs. `attributes` holds those
    that the parser has not yet consumed with `take`; any that remain afterward are an error.
    """

    op_type: str
    opset: int
    inputs: list[Instruction | None]
    n_outputs: int
    attributes: dict[str, Any]
    module: Module

    def take(self, name: str, default: Any = None) -> Any:
        """Remove and return the attribute `name`, or return `default` if the node lacks it."""
        return self.attributes.pop(name, default)

    def input(self, index: int) -> Instruction:
        """Return the required input at `index`, or raise `FormatError` if it is omitted."""
        instruction = self.optional_input(index)
        if instruction is None:
            raise FormatError(f"input {index} is missing")
        return instruction

    def optional_input(self, index: int) -> Instruction | None:
        """Return the input at `index`, or None if it is omitted."""
        return self.inputs[index] if index < len(self.inputs) else None

    def integers(self, name: str, index: int) -> tuple[int, ...]:
        """Return integers that are the attribute `name` in older opsets and the input at `index` in newer ones.

        The input must be a constant. The result is empty if the node has neither.
        """
        instruction = self.optional_input(index)
        if instruction is None:
            return check_integers(name, self.take(name, ()))
        if not isinstance(instruction.op, Literal):
            raise FormatError(f"{name}: expected a constant, got a value computed at run time")
        return check_integers(name, instruction.op.value.ravel().tolist())

    def add(self, op: Operation, inputs: Sequence[Instruction] | None = None) -> Sequence[Instruction]:
        """Add `op` to the module and return its results. `inputs` defaults to the node's inputs."""
        if inputs is None:
            inputs = [self.input(index) for index in range(len(self.inputs))]
        instruction = self.module.add_instruction(op, inputs)
        # Exporters compute axes and sizes in separate nodes. Fold those, because parsers require constants.
        is_foldable = isinstance(op, NumPyOperation | Identity)
        return self.module.results_of((is_foldable and try_fold_instruction(instruction)) or instruction)


Parser = Callable[[Node], Sequence[Instruction]]

PARSERS: dict[str, Parser] = {}


def parser(*op_types: str) -> Callable[[Parser], Parser]:
    """Return a decorator that registers a function as the parser of `op_types`, replacing any earlier one.

    The function takes a `Node`, adds instructions to its module, and returns one instruction per output. An operator
    outside the default domain is named "domain.OpType".
    """

    def register_parser(function: Parser) -> Parser:
        PARSERS.update(dict.fromkeys(op_types, function))
        return function

    return register_parser
