import numpy as np

from migx.ir import Instruction, Module
from migx.ir.instruction import Literal
from migx.ops import DimensionsOf, Operation, TiledOperation

ALWAYS_FOLDED_BYTES = 1 << 20


def fold_constants(module: Module) -> None:
    """Evaluate instructions that depend only on literals and static shapes, and turn constant inputs into attributes.

    A result is not folded if it exceeds both 1 MiB and twice the size of its inputs.
    """
    module.substitute(try_fold_instruction)


def try_fold_instruction(instruction: Instruction) -> Instruction | None:
    """Return a literal of the value of `instruction`, an operator with its constant inputs as attributes, or None."""
    op, module = instruction.op, instruction.module
    if not isinstance(op, Operation) or not op.is_deterministic or isinstance(instruction.shape, tuple):
        return None
    if isinstance(op, DimensionsOf) and not instruction.inputs[0].tensor_shape.dynamic:
        return module.add_literal(np.array(instruction.inputs[0].tensor_shape.lens, np.int64))
    values = [operand.op.value if isinstance(operand.op, Literal) else None for operand in instruction.inputs]
    constants = [value for value in values if value is not None]
    if isinstance(op, TiledOperation) and len(values) > op.tensor_input_count:
        attribute_values = [value for value in values[op.tensor_input_count :] if value is not None]
        if len(attribute_values) < len(values) - op.tensor_input_count:
            return None
        folded_op = op.replace_attributes(attribute_values, [operand.tensor_shape for operand in instruction.inputs])
        return module.add_instruction(folded_op, instruction.inputs[: op.tensor_input_count])
    if len(constants) < len(values):
        return None
    # A result far larger than its inputs is cheaper to recompute than to store.
    max_bytes = max(ALWAYS_FOLDED_BYTES, 2 * sum(value.nbytes for value in constants))
    if not instruction.shape.dynamic and instruction.shape.nbytes > max_bytes:
        return None
    value = op.run(constants)
    return None if isinstance(value, tuple) or value.nbytes > max_bytes else module.add_literal(value)
