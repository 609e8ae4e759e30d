"""A graph of instructions, kept in topological order."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from migx.arrays import as_array
from migx.device import Device, get_entered_device
from migx.errors import DTypeError, Error, ProgramError, format_value
from migx.ir.instruction import Instruction, Literal, Parameter, format_shape
from migx.machine import check_memory
from migx.ops import GetTupleElem, Operation
from migx.ops.operation import ResultShape
from migx.shape import Shape

_module_ids = itertools.count(1)


class Module:
    """The instruction graph of a program. Iteration yields the instructions in topological order.

    Every edit is validated and updates the shapes downstream. A failed edit leaves the module unchanged.
    """

    def __init__(self, name: str = "main") -> None:
        self.name = name
        self.version = 0  # incremented by each edit, so that a program can detect a stale executable
        self._id = next(_module_ids)
        self._instructions: dict[Instruction, None] = {}
        self._parameters: dict[str, Instruction] = {}
        self._returns: tuple[Instruction, ...] | None = None

    def __iter__(self) -> Iterator[Instruction]:
        return iter(tuple(self._instructions))

    def __len__(self) -> int:
        return len(self._instructions)

    def __contains__(self, instruction: object) -> bool:
        return instruction in self._instructions

    def find(self, name: str) -> list[Instruction]:
        """Return the instructions whose operator is named `name`."""
        return [instruction for instruction in self if instruction.name == name]

    @property
    def parameters(self) -> dict[str, Instruction]:
        """The parameter instructions by name, in the order in which they were added."""
        return dict(self._parameters)

    @property
    def returns(self) -> tuple[Instruction, ...]:
        """The results set by `add_return`, or the last instruction if it was never called."""
        return tuple(self._instructions)[-1:] if self._returns is None else self._returns

    def add_parameter(self, name: str, shape: Shape) -> Instruction:
        """Append an input of `shape`, which each run must feed under `name`, and return its instruction."""
        if not isinstance(name, str) or not isinstance(shape, Shape):
            raise DTypeError(
                f"add_parameter: expected a name and a Shape, got {format_value(name)} and {format_value(shape)}"
            )
        if name in self._parameters:
            raise ProgramError(f"add_parameter: a parameter named {name!r} already exists")
        self._parameters[name] = self._append(Parameter(name), (), shape, get_entered_device())
        return self._parameters[name]

    def add_literal(self, value: Any) -> Instruction:
        """Append a constant that holds a read-only copy of `value`, and return its instruction."""
        array = as_array(value, "add_literal")
        check_memory("add_literal: a copy", array.nbytes)
        array = array.copy()
        array.flags.writeable = False
        return self._append(Literal(array), (), Shape.of(array), get_entered_device())

    def add_instruction(self, op: Operation, inputs: Sequence[Instruction]) -> Instruction:
        """Validate `op` against the shapes and devices of `inputs`, append it, and return its instruction."""
        inputs = self._validate_inputs(getattr(op, "name", "add_instruction"), inputs)
        return self._append(op, inputs, _infer_shape(op, inputs, {}), get_entered_device())

    def add_with_literals(self, op: Operation, operands: Sequence[Any]) -> Instruction:
        """Add an instruction like `add_instruction`, with a literal for each array among `operands`."""
        inputs = [item if isinstance(item, Instruction) else self.add_literal(item) for item in operands]
        literals = [instruction for instruction, item in zip(inputs, operands, strict=True) if instruction is not item]
        for literal in literals:
            literal.device = None
        try:
            return self.add_instruction(op, inputs)
        except Error:
            for literal in literals:
                self.remove_instruction(literal)
            raise

    def insert_instruction(self, before: Instruction, op: Operation, inputs: Sequence[Instruction]) -> Instruction:
        """Add an instruction like `add_instruction`, but insert it ahead of the instruction `before`."""
        self._validate_inputs("insert_instruction", [before])
        added = self.add_instruction(op, inputs)
        order = list(self._instructions)[:-1]
        order.insert(order.index(before), added)
        self._instructions = _sort_topologically(order)
        return added

    def results_of(self, instruction: Instruction) -> tuple[Instruction, ...]:
        """Return one instruction per result: `instruction` itself, or a new `get_tuple_elem` for each of several."""
        if not isinstance(instruction.shape, tuple):
            return (instruction,)
        return tuple(
            self._append(GetTupleElem(index=index), (instruction,), shape, instruction.device)
            for index, shape in enumerate(instruction.shape)
        )

    def add_return(self, results: Sequence[Instruction]) -> None:
        """Set the module's results, replacing any earlier ones. An instruction with several results adds them all."""
        results = self._validate_inputs("add_return", results)
        self._returns = tuple(element for result in results for element in self.results_of(result))
        self.version += 1

    def replace_instruction(
        self, old: Instruction, new: Instruction | Operation, inputs: Sequence[Instruction] | None = None
    ) -> Instruction:
        """Replace `old`, and return the instruction that now computes its value.

        If `new` is an instruction, the users of `old` switch to it, except `new` itself and its ancestors. If `new` is
        an operator, it becomes the operator of `old`, applied to `inputs` (default: the current inputs).
        """
        self._validate_inputs("replace_instruction", [old])
        if isinstance(new, Operation):
            inputs = old.inputs if inputs is None else self._validate_inputs(new.name, inputs)
            if isinstance(old.op, Parameter) or old in _find_ancestors(inputs):
                raise ProgramError(f"replace_instruction: {old!r} is a parameter, or would depend on itself")
            self._rewrite({old: (new, inputs)})
            return old
        self._validate_inputs("replace_instruction", [new])
        if inputs is not None:
            raise ProgramError("replace_instruction: inputs must be None when new is an Instruction")
        updates_returns = self._returns is not None or old in self.returns
        returns = tuple(new if result is old else result for result in self.returns)
        if new in returns and self._returns is not None:
            _ = new.tensor_shape  # raises if `new` has several results
        ancestors = _find_ancestors([new])  # so that y can be replaced by a function of y
        self._rewrite(
            {
                user: (user.op, tuple(new if operand is old else operand for operand in user.inputs))
                for user in old.outputs
                if user not in ancestors
            }
        )
        if updates_returns:
            self._returns = returns
        return new

    def substitute(self, rule: Callable[[Instruction], Instruction | None]) -> None:
        """Replace each instruction by `rule(instruction)`, in one pass over the module.

        `rule` returns an earlier instruction, one that it has just added, or None to keep the instruction. Replaced
        instructions stay in the module until dead code is eliminated.
        """
        replacements: dict[Instruction, Instruction] = {}
        order, returns = [], self.returns
        for instruction in self:
            if any(operand in replacements for operand in instruction.inputs):
                _set_inputs(instruction, tuple(replacements.get(operand, operand) for operand in instruction.inputs))
            if isinstance(instruction.op, Operation) and instruction.inputs:
                input_shapes = [operand.shape for operand in instruction.inputs]
                instruction.shape = instruction.op.compute_shape(input_shapes)  # type: ignore[arg-type]
            instruction_count = len(self)
            replacement = rule(instruction) or instruction
            order += [instruction, replacement]
            if replacement is not instruction:
                replacements[instruction] = replacement
                replacement.device = instruction.device if len(self) > instruction_count else replacement.device
        self._returns = tuple(replacements.get(result, result) for result in returns)
        self._instructions = _sort_topologically([*order, *self._instructions])
        self.version += 1

    def remove_instruction(self, instruction: Instruction) -> None:
        """Remove `instruction`, which must have no users and must not be a result."""
        self._validate_inputs("remove_instruction", [instruction])
        if instruction.outputs or instruction in (self._returns or ()):
            raise ProgramError(f"remove_instruction: {instruction!r} is still in use")
        _set_inputs(instruction, ())
        del self._instructions[instruction]
        if isinstance(instruction.op, Parameter):
            del self._parameters[instruction.op.parameter]
        self.version += 1

    def copy(self) -> Module:
        """Return a copy of the graph with new instructions. The values of literals are read-only, and are shared."""
        module = Module(self.name)
        copies: dict[Instruction, Instruction] = {}
        for old in self:
            copies[old] = module._append(
                old.op, tuple(copies[operand] for operand in old.inputs), old.shape, old.device
            )
        for old, new in copies.items():
            new.allocation = copies.get(old.allocation) if isinstance(old.allocation, Instruction) else old.allocation
        module._parameters = {name: copies[old] for name, old in self._parameters.items()}
        module._returns = None if self._returns is None else tuple(copies[old] for old in self._returns)
        return module

    def __repr__(self) -> str:
        return f"<module {self.name!r} #{self._id}>"

    def __str__(self) -> str:
        names = {instruction: f"%{index}" for index, instruction in enumerate(self)}
        lines = [f"module {self.name!r}:"]
        for instruction, name in names.items():
            inputs = ", ".join(names[operand] for operand in instruction.inputs)
            call = f"{instruction.op}({inputs})" if isinstance(instruction.op, Operation) else instruction.op
            placement = f" on {instruction.device}" if instruction.device else ""
            if (allocation := instruction.allocation) is not None:
                storage = names.get(allocation, "?") if isinstance(allocation, Instruction) else f"buffer {allocation}"
                placement += f" in {storage}"
            lines.append(f"  {name} = {call} -> {format_shape(instruction.shape)}{placement}")
        return "\n".join([*lines, f"  return {', '.join(names[result] for result in self.returns)}".rstrip()])

    def _append(
        self,
        op: Operation | Parameter | Literal,
        inputs: tuple[Instruction, ...],
        shape: ResultShape,
        device: Device | None,
    ) -> Instruction:
        instruction = Instruction(self, op, (), shape, device)
        _set_inputs(instruction, inputs)
        self._instructions[instruction] = None
        self.version += 1
        return instruction

    def _validate_inputs(self, label: str, instructions: Any) -> tuple[Instruction, ...]:
        """Check that `instructions` belong to this module, and return them as a tuple. `label` prefixes errors."""
        if not isinstance(instructions, Iterable):
            raise DTypeError(f"{label}: expected a list of instructions, got {format_value(instructions)}")
        instructions = tuple(instructions)
        for index, operand in enumerate(instructions):
            if not isinstance(operand, Instruction):
                raise DTypeError(f"{label}: input {index}: expected an Instruction, got {format_value(operand)}")
            if operand.module is not self:
                raise ProgramError(
                    f"{label}: input {index}, {operand!r}, belongs to {operand.module!r}, not to {self!r}"
                )
            if operand not in self:
                raise ProgramError(f"{label}: input {index}, {operand!r}, was removed from its module")
        return instructions

    def _rewrite(self, changes: dict[Instruction, tuple[Any, tuple[Instruction, ...]]]) -> None:
        """Apply `changes`, a new (operator, inputs) per instruction, after validating every shape downstream."""
        order = _sort_topologically(
            self._instructions, {instruction: inputs for instruction, (_, inputs) in changes.items()}
        )
        shapes: dict[Instruction, ResultShape] = {}
        for instruction in order:
            if instruction in changes or any(operand in shapes for operand in instruction.inputs):
                shape = _infer_shape(*changes.get(instruction, (instruction.op, instruction.inputs)), shapes)
                if shape != instruction.shape:
                    shapes[instruction] = shape
        if any(isinstance(shapes.get(result), tuple) for result in self._returns or ()):
            raise ProgramError("replace_instruction: a returned instruction would have several results")
        for instruction, (op, inputs) in changes.items():
            instruction.op = op
            _set_inputs(instruction, inputs)
        for instruction, shape in shapes.items():
            instruction.shape = shape
        self._instructions = order
        self.version += 1


def _infer_shape(op: Any, inputs: Sequence[Instruction], shapes: dict[Instruction, Any]) -> ResultShape:
    """Validate `op` on `inputs` and return its result shape. `shapes` overrides the shapes of some inputs."""
    if not isinstance(op, Operation):
        raise DTypeError(f"expected an Operation, such as migx.op('roialign'), got {format_value(op)}")
    placed_inputs = [(index, operand) for index, operand in enumerate(inputs) if operand.device]
    for (index, operand), (other_index, other) in itertools.pairwise(placed_inputs):
        if operand.device != other.device:
            raise ProgramError(
                f"{op.name}: input {index}, {operand!r}, is on {operand.device} but input {other_index}, {other!r}, "
                f"is on {other.device}; move one with migx.to_device"
            )
    return op.compute_shape([shapes.get(operand, operand.shape) for operand in inputs])


def _set_inputs(instruction: Instruction, inputs: tuple[Instruction, ...]) -> None:
    """Set the inputs of `instruction`, and update the user lists of its old and new inputs."""
    for operand in instruction.inputs:
        operand._users.pop(instruction, None)
    instruction.inputs = inputs
    for operand in inputs:
        operand._users[instruction] = None


def _find_ancestors(instructions: Iterable[Instruction]) -> dict[Instruction, None]:
    """Return `instructions` and all of their transitive inputs."""
    return _sort_topologically(instructions)


def _sort_topologically(
    instructions: Iterable[Instruction], inputs: dict[Instruction, tuple[Instruction, ...]] | None = None
) -> dict[Instruction, None]:
    """Return `instructions` and their ancestors in stable topological order. `inputs` overrides their inputs."""
    ordered: dict[Instruction, None] = {}
    stack = list(instructions)[::-1]
    while stack:
        pending_inputs = [
            operand for operand in (inputs or {}).get(stack[-1], stack[-1].inputs) if operand not in ordered
        ]
        if pending_inputs:
            stack += reversed(pending_inputs)
        else:
            ordered[stack.pop()] = None
    return ordered
