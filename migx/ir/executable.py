"""A module compiled for a target: a flat list of steps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from migx.device import Device
from migx.dtypes import Array
from migx.ir.feeds import validate_feeds
from migx.ir.instruction import Instruction, Literal, Parameter
from migx.ir.module import Module
from migx.ir.schedule import Runner
from migx.ir.target import Kernel, Target
from migx.ops import Operation

# Called after each instruction with its inputs and its result. Their memory is reused, so copy what must outlive it.
TraceCallback = Callable[[Instruction, Sequence[Any], Any], None]


class Step(NamedTuple):
    """An instruction with its kernel. A slot is an index into the list of a run's values."""

    instruction: Instruction
    kernel: Kernel
    device: Device | None
    input_slots: tuple[int, ...]
    result_slot: int
    dead_slots: tuple[int, ...]  # values that no later step reads


def apply_passes(source_module: Module, target: Target) -> Module:
    """Return a copy of `source_module` after the passes of `target`."""
    module = source_module.copy()
    for instruction in module:
        instruction.allocation = None
    module.add_return(module.returns)
    for run_pass in target.passes:
        run_pass(module)
    return module


def create_executable(module: Module, target: Any) -> "Executable":
    """A target whose values are not arrays has a `create_executable` method of its own."""
    return target.create_executable(module) if hasattr(target, "create_executable") else Executable(module, target)


class Executable(Runner):
    """A copy of a module after a target's passes. Each run has its own values and buffers, so threads may share it."""

    def __init__(self, source_module: Module, target: Target) -> None:
        self.target, self.version = target, source_module.version
        self.module = module = apply_passes(source_module, target)
        non_parameters = [instruction for instruction in module if not isinstance(instruction.op, Parameter)]
        slots = {instruction: slot for slot, instruction in enumerate([*module.parameters.values(), *non_parameters])}
        self._parameter_shapes = {name: instruction.tensor_shape for name, instruction in module.parameters.items()}
        owners: set[Any] = set()
        returns = [(slots[instruction], not _owns_memory(instruction, owners)) for instruction in module.returns]
        returned = set(module.returns)
        last_reader = {
            instruction: reader for reader in module for instruction in reader.inputs if instruction not in returned
        }
        steps = [
            Step(
                instruction,
                target.kernel(instruction.op),
                instruction.device or target.device,
                tuple(slots[operand] for operand in instruction.inputs),
                slots[instruction],
                tuple(slots[operand] for operand in instruction.inputs if last_reader.get(operand) is instruction),
            )
            for instruction in module
            if isinstance(instruction.op, Operation)
        ]
        constants = [
            instruction.op.value if isinstance(instruction.op, Literal) else None for instruction in non_parameters
        ]
        may_warn = any(instruction.op.may_warn for instruction in module if isinstance(instruction.op, Operation))
        uses_schedules = bool(target.passes)  # without passes, each operator allocates its own result
        super().__init__(self._parameter_shapes, steps, constants, returns, may_warn, uses_schedules)

    def validate_feeds(self, feeds: Any) -> list[Array]:
        return validate_feeds(self._parameter_shapes, feeds)


def _owns_memory(result: Instruction, owners: set[Any]) -> bool:
    """Return whether `result` can be returned without a copy: no input, literal or earlier result shares its memory.

    `owners` identifies the memory of the earlier results, and is updated.
    """
    while isinstance(result.op, Operation) and result.op.is_full_view:
        result = result.inputs[0]
    if not isinstance(result.op, Operation) or result.op.may_alias_input:
        return False
    owner = (result.op, result.inputs) if result.name == "get_tuple_elem" else result
    is_first = owner not in owners
    owners.add(owner)
    return is_first
