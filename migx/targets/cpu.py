"""The `cpu` target."""

from collections.abc import Sequence
from dataclasses import dataclass

from migx import passes
from migx.device import Device
from migx.ir.target import Kernel, Pass
from migx.ops import Operation


@dataclass(frozen=True)
class CpuTarget:
    """Optimizes a program with the compiler passes, and runs each operator's compiled kernel."""

    device: Device | None = None

    @property
    def passes(self) -> Sequence[Pass]:
        return (
            passes.eliminate_dead_code,
            passes.fold_constants,
            passes.eliminate_identities,
            passes.eliminate_common_subexpressions,
            passes.eliminate_dead_code,
            passes.fuse_resize_add,
            passes.fuse_resize_argmax,
            passes.eliminate_dead_code,
            passes.write_into_concat,
            passes.plan_memory,
        )

    def kernel(self, op: Operation) -> Kernel:
        return op.run
