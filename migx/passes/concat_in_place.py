from collections import Counter

from migx.ir import Module
from migx.ops import Operation


def write_into_concat(module: Module) -> None:
    """Make the producers of a concat's inputs write directly into its output, so that it copies only the rest."""
    returned = set(module.returns)
    for instruction in reversed(list(module)):  # a returned view must not share memory with another result
        if instruction in returned and isinstance(instruction.op, Operation) and instruction.op.may_alias_input:
            returned.update(instruction.inputs)
    for concat in module.find("concat"):
        for operand, use_count in Counter(concat.inputs).items():
            if (
                isinstance(operand.op, Operation)
                and operand.op.supports_out
                and use_count == 1
                and operand not in returned
            ):
                operand.allocation = operand.allocation or concat
