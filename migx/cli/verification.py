"""Compares a compiled program with the `ref` target."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from migx.dtypes import Array, get_dtype_name
from migx.errors import ProgramError
from migx.ir import Instruction, Program, get_target
from migx.ops import Operation, ResizeArgMax, TiledOperation
from migx.ops.operation import as_tuple

_TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2**-9, "bfloat16": 2**-6}
# For a program's results: rounding errors accumulate across instructions, and can flip near-ties in an argmax.
_TOLERANCE_FACTOR = 16
_MAX_MISMATCH_FRACTION = 0.001


def compare_with_reference(program: Program, feeds: Mapping[str, Array]) -> str:
    """Compare each instruction with `ref` on its actual inputs, then the program's results, which tests the passes.

    Return a summary of what was compared, or raise ProgramError at the first mismatch.
    """
    checked_instructions: set[Instruction] = set()

    def check_instruction(instruction: Instruction, args: Sequence[Any], result: Any) -> None:
        op = instruction.op
        if isinstance(op, Operation) and op.is_deterministic and instruction.name != "get_tuple_elem":
            if mismatch := _describe_mismatch(op, args, result):
                raise ProgramError(
                    f"%{list(instruction.module).index(instruction)} = {op} differs from ref: {mismatch}"
                )
            checked_instructions.add(instruction)

    program.run(feeds)  # records the layouts, so that the next run uses the memory plan
    results = program.run(feeds, watch=check_instruction)
    reference = Program(program.get_main_module())
    reference.compile("ref")
    is_deterministic = all(
        getattr(instruction.op, "is_deterministic", True) for instruction in program.get_main_module()
    )
    if is_deterministic:
        for index, (actual, expected) in enumerate(zip(results, reference.run(feeds), strict=True)):
            scale = _TOLERANCE_FACTOR * _compute_max_magnitude(expected, *feeds.values())
            if mismatch := _describe_difference(actual, expected, scale, 1, _MAX_MISMATCH_FRACTION):
                raise ProgramError(f"every instruction agrees with ref, but result {index} differs: {mismatch}")
    suffix = ", and the results" if is_deterministic else "; those that run in ONNX Runtime were not checked"
    return f"{len(checked_instructions)} instructions{suffix}"


def _describe_mismatch(op: Operation, args: Sequence[Any], result: Any) -> str | None:
    """Describe how `result` differs from the reference result of `op` on `args`, or return None if they agree."""
    ref = get_target("ref")
    if isinstance(op, ResizeArgMax):  # accept any index whose value ties with the maximum within rounding
        resized = np.asarray(ref.kernel(op.resize)(args))
        selected = np.take_along_axis(resized, result if op.keepdims else np.expand_dims(result, op.axis), op.axis)
        maxima = resized.max(op.axis, keepdims=True)
        return _describe_difference(selected, maxima, 2 * _compute_max_magnitude(args[0]), 1)
    expected_result = ref.kernel(op)(args)
    is_weighted_sum = isinstance(op, TiledOperation) and getattr(op, "mode", None) not in ("max", "nearest")
    for actual, expected in zip(as_tuple(result), as_tuple(expected_result), strict=True):
        if mismatch := _describe_difference(
            actual, expected, _compute_max_magnitude(expected, args[0]), int(is_weighted_sum)
        ):
            return mismatch
    return None


def _compute_max_magnitude(*arrays: Any) -> float:
    """Return the maximum finite magnitude in the floating-point `arrays`, or 0 if there is none."""
    floats = [
        np.abs(array.astype(np.float64))
        for array in map(np.asarray, arrays)
        if get_dtype_name(array.dtype) in _TOLERANCES
    ]
    return max((float(np.max(array, initial=0, where=np.isfinite(array))) for array in floats), default=0)


def _describe_difference(
    actual: Array, expected: Array, scale: float, integer_tolerance: int = 0, max_mismatch_fraction: float = 0
) -> str | None:
    """Describe how `actual` differs from `expected`, or return None if they agree.

    Floats may differ by their dtype's tolerance times `scale`, integers of up to 16 bits by `integer_tolerance`, and
    a fraction `max_mismatch_fraction` of the elements by any amount.
    """
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"expected {expected.dtype}{expected.shape}, got {actual.dtype}{actual.shape}"
    tolerance = _TOLERANCES.get(get_dtype_name(expected.dtype))
    if tolerance is None and expected.itemsize > 2:
        is_mismatch = actual != expected
    else:
        absolute_tolerance = (
            integer_tolerance * (expected.dtype.kind != "b") if tolerance is None else tolerance * scale
        )
        is_mismatch = ~np.isclose(
            actual.astype(np.float64), expected.astype(np.float64), 0, absolute_tolerance, equal_nan=True
        )
    if np.count_nonzero(is_mismatch) <= max_mismatch_fraction * expected.size:
        return None
    index = tuple(np.argwhere(is_mismatch)[0].tolist())
    return (
        f"{np.count_nonzero(is_mismatch)} of {expected.size} elements; "
        f"at {index}, expected {expected[index]}, got {actual[index]}"
    )
