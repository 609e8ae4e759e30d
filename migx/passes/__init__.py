"""Compiler passes. Each edits a module in place, and leaves unused instructions to `eliminate_dead_code`."""

from migx.passes.common_subexpressions import eliminate_common_subexpressions
from migx.passes.concat_in_place import write_into_concat
from migx.passes.constants import fold_constants
from migx.passes.dead_code import eliminate_dead_code
from migx.passes.identities import eliminate_identities
from migx.passes.memory import plan_memory
from migx.passes.resize_add import fuse_resize_add
from migx.passes.resize_argmax import fuse_resize_argmax

__all__ = [
    "eliminate_common_subexpressions",
    "eliminate_dead_code",
    "eliminate_identities",
    "fold_constants",
    "fuse_resize_add",
    "fuse_resize_argmax",
    "plan_memory",
    "write_into_concat",
]
