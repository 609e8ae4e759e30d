from collections.abc import Hashable

from migx.ir import Instruction, Module
from migx.ir.instruction import Literal
from migx.ops import Operation

MAX_COMPARED_LITERAL_BYTES = 4096


def eliminate_common_subexpressions(module: Module) -> None:
    """Merge instructions that apply one deterministic operator to the same inputs, and equal literals up to 4 KiB."""
    canonical: dict[Hashable, Instruction] = {}

    def find_equivalent(instruction: Instruction) -> Instruction | None:
        op = instruction.op
        if isinstance(op, Literal) and op.value.nbytes <= MAX_COMPARED_LITERAL_BYTES:
            return canonical.setdefault((op.value.tobytes(), instruction.shape, instruction.device), instruction)
        if isinstance(op, Operation) and op.is_deterministic:  # keyed by repr: a custom attribute may be unhashable
            return canonical.setdefault((type(op), repr(op), instruction.inputs, instruction.device), instruction)
        return None

    module.substitute(find_equivalent)
