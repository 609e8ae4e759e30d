"""Helpers for the passes that fuse a resize with its consumer."""

from migx.ir import Instruction
from migx.ops import Resize
from migx.ops.resize.fused import FUSED_DTYPES


def get_fusable_resize(producer: Instruction, consumer: Instruction) -> Resize | None:
    """Return the operator of `producer` if it is a resize that can be fused into `consumer`, its only user."""
    if (
        type(producer.op) is Resize
        and producer.outputs == (consumer,)
        and consumer.inputs.count(producer) == 1
        and producer not in producer.module.returns
        and producer.device == consumer.device
        and producer.tensor_shape.dtype.name in FUSED_DTYPES
    ):
        return producer.op
    return None
