"""Selects the instruction set, and loads the ukernels that are compiled for it."""

import functools
import importlib
import importlib.util
import os
from types import ModuleType

from migx.dtypes import DType, get_dtype_name
from migx.errors import ArgumentError, format_choice_error
from migx.kernels.runtime.cpu_features import detect_instruction_sets

# Those that this CPU runs and this installation has, slowest first.
AVAILABLE = tuple(
    name
    for name in detect_instruction_sets()
    if importlib.util.find_spec(f"migx.kernels.nms.greedy_ukernels_{name}_float32")
)
current = AVAILABLE[-1]


def select_isa(name: str) -> None:
    """Use `name` for new launches. Cached launches keep their instruction set until `migx.empty_cache()`."""
    global current
    if name not in AVAILABLE:
        raise ArgumentError(format_choice_error("MIGX_ISA, for this CPU and this build", name, AVAILABLE))
    current = name


def load_ukernels(name: str, compute_dtype: DType) -> ModuleType:
    """Import `migx.kernels.<name>_ukernels`, as compiled for the selected instruction set and `compute_dtype`."""
    return _import_variant(name, current if compute_dtype.kind == "f" else "baseline", compute_dtype)


def load_function(module_name: str, function_name: str, compute_dtype: DType) -> int:
    """Return the address of a C function that the module lists in its `functions`. `compute_dtype` is a float."""
    return _import_variant(module_name, current, compute_dtype).functions[function_name]


@functools.cache
def _import_variant(name: str, isa: str, compute_dtype: DType) -> ModuleType:
    return importlib.import_module(f"migx.kernels.{name}_ukernels_{isa}_{get_dtype_name(compute_dtype)}")


select_isa(os.environ.get("MIGX_ISA") or current)
