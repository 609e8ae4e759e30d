from collections import defaultdict

from migx.ir import Instruction, Module
from migx.ops import Operation


def plan_memory(module: Module) -> None:
    """Assign one buffer to values whose lifetimes do not overlap. Buffer sizes are determined at run time."""
    owners: dict[Instruction, set[Instruction]] = {}  # the instructions whose memory each value may alias
    last_use_index: dict[Instruction, int] = {}
    outermost: dict[Instruction, Instruction] = {}  # the outermost concat that holds each value, or the value itself
    for instruction in reversed(list(module)):
        allocation = instruction.allocation
        outermost[instruction] = outermost[allocation] if isinstance(allocation, Instruction) else instruction
    for index, instruction in enumerate(module):
        owners[instruction] = {outermost[instruction]}
        if isinstance(instruction.op, Operation) and instruction.op.may_alias_input:
            owners[instruction] = set().union(*(owners[operand] for operand in instruction.inputs))
        last_use_index |= {owner: index for operand in (instruction, *instruction.inputs) for owner in owners[operand]}
    returned = set().union(*(owners[result] for result in module.returns))
    free_buffers: list[int] = []
    buffers_freed_at: defaultdict[int, list[int]] = defaultdict(list)
    buffer_count = 0
    for index, instruction in enumerate(module):
        owner = outermost[instruction]
        supports_out = isinstance(owner.op, Operation) and owner.op.supports_out and not isinstance(owner.shape, tuple)
        if supports_out and owner.allocation is None and owner not in returned:
            owner.allocation = buffer_id = free_buffers.pop() if free_buffers else buffer_count
            buffer_count = max(buffer_count, buffer_id + 1)
            buffers_freed_at[last_use_index[owner]].append(buffer_id)
        free_buffers += buffers_freed_at.pop(index, ())
