from migx.ir import Instruction, Module
from migx.ops import Add, ResizeAdd
from migx.passes.fusion import get_fusable_resize


def fuse_resize_add(module: Module) -> None:
    """Fuse a float32 or float64 `resize` and the `add` that is its only user, as in a feature pyramid's top-down path.

    The resulting `resize_add` adds to each block as it is computed, so the resized tensor is never stored.
    """
    module.substitute(_try_fuse)


def _try_fuse(instruction: Instruction) -> Instruction | None:
    if not isinstance(instruction.op, Add):
        return None
    for producer, addend in (instruction.inputs, instruction.inputs[::-1]):
        resize = get_fusable_resize(producer, instruction)
        if resize and producer.tensor_shape.is_compatible_with(instruction.tensor_shape):
            inputs = [producer.inputs[0], addend, *producer.inputs[1:]]
            return instruction.module.add_instruction(ResizeAdd(**resize.reflect()), inputs)
    return None
