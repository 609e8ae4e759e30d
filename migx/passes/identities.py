from migx import ops
from migx.ir import Instruction, Module


def eliminate_identities(module: Module) -> None:
    """Bypass the instructions whose result equals their input, unless they move it to another device."""
    module.substitute(lambda instruction: instruction.inputs[0] if _is_identity(instruction) else None)


def _is_identity(instruction: Instruction) -> bool:
    if len(instruction.inputs) != 1 or instruction.device not in (None, instruction.inputs[0].device):
        return False
    op, input_shape = instruction.op, instruction.inputs[0].shape
    if isinstance(input_shape, tuple) or isinstance(instruction.shape, tuple):
        return False
    has_same_shape = instruction.shape == input_shape and None not in input_shape.lens
    if isinstance(op, ops.Convert):
        return instruction.shape.dtype == input_shape.dtype
    if isinstance(op, ops.Transpose):
        return op.permutation == tuple(range(input_shape.ndim))
    if isinstance(op, ops.Slice):
        return has_same_shape and min(op.steps, default=1) > 0
    if isinstance(op, ops.Pooling):  # an Lp norm drops the sign, even of a single element
        window_values = {*op.lengths, *op.stride, *op.in_dilations}
        return op.mode != "lpnorm" and window_values == {1} and not any(op.padding + op.out_pads)
    if type(op) is ops.Resize:
        return not op.is_crop and (
            set(op.scales) <= {1} if not op.sizes else has_same_shape and _uses_stretch_policy(op)
        )
    return isinstance(op, ops.Identity | ops.Concat) or (isinstance(op, ops.Reshape) and has_same_shape)


def _uses_stretch_policy(op: ops.Resize) -> bool:
    """Return whether `op` ignores the aspect ratio. Otherwise a scale can differ from 1 although no size changes."""
    return op.keep_aspect_ratio_policy == "stretch"
