"""The operators that join the sampling operators of a program, through PyTorch's kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from migx.gpu.runtime import GpuPlan, register_planner

# Each takes the operator and its inputs.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": lambda op, a, b: a + b,
    "sub": lambda op, a, b: a - b,
    "mul": lambda op, a, b: a * b,
    "div": lambda op, a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "relu": lambda op, x: x.relu(),
    "floor": lambda op, x: x.floor(),
    "sigmoid": lambda op, x: x.sigmoid(),
    "convert": lambda op, x: x.to(getattr(torch, op.target_type)),
    "concat": lambda op, *tensors: torch.cat(tensors, op.axis),
    "identity": lambda op, x: x,
}


@register_planner(*_FUNCTIONS)
def plan_tensor_operator(op: Any, *_: Any) -> GpuPlan:
    return GpuPlan(lambda *tensors: _FUNCTIONS[op.name](op, *tensors))
