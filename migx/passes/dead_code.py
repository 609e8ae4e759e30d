from migx.ir import Module
from migx.ir.instruction import Parameter


def eliminate_dead_code(module: Module) -> None:
    """Remove the instructions that no result depends on. Parameters are kept, because callers still feed them."""
    returns = set(module.returns)
    for instruction in reversed(list(module)):
        if not (instruction.outputs or instruction in returns or isinstance(instruction.op, Parameter)):
            module.remove_instruction(instruction)
