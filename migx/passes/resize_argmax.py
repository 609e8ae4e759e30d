from migx.dtypes import UINT8
from migx.ir import Instruction, Module
from migx.ops import ArgMax, ResizeArgMax
from migx.passes.fusion import get_fusable_resize


def fuse_resize_argmax(module: Module) -> None:
    """Fuse a float32 or float64 `resize` and the `argmax` that is its only user, as in a segmentation head.

    The resulting `resize_argmax` reduces each block as it is computed, so the resized tensor is never stored.
    """
    module.substitute(_try_fuse)


def can_fuse_argmax(op: ArgMax, rank: int) -> bool:
    """Return whether the fused kernel supports `op`: it selects the first maximum, along axis 1 or the last axis."""
    return not op.select_last_index and op.axis % rank in (1, rank - 1)


def _try_fuse(instruction: Instruction) -> Instruction | None:
    if not isinstance(instruction.op, ArgMax):
        return None
    [producer] = instruction.inputs
    resize = get_fusable_resize(producer, instruction)
    if resize is None or not can_fuse_argmax(instruction.op, producer.tensor_shape.ndim):
        return None
    if producer.tensor_shape.dtype == UINT8 and resize.mode != "nearest":  # fixed point rounds, and so ties, otherwise
        return None
    return instruction.module.add_instruction(
        ResizeArgMax(**resize.reflect(), axis=instruction.op.axis), producer.inputs
    )
