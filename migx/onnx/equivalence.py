"""Checks that migx's operators give ONNX Runtime's results.

migx follows the ONNX specification, from which ONNX Runtime may deviate. Conditions on attributes, dtypes and static
shapes are checked before partitioning, and the others in each run.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from migx import ops
from migx.dtypes import FLOAT32, FLOAT64, Array
from migx.errors import Error
from migx.ir import Instruction
from migx.ops.resize.resize import AxisResize
from migx.passes.resize_argmax import can_fuse_argmax
from migx.shape import Shape

MAX_CHECKED_SIZE_RATIO = 8  # input elements per output element
MIN_PARALLEL_ELEMENTS = 1 << 15

_COORDINATE_MODES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn")
# Beyond these, ONNX Runtime replaces a position that overflows, or a reflection magnifies the rounding errors.
_MAX_GRID_COORDINATES = {"zeros": 1e9, "border": 128, "reflection": 16}
_GLOBAL_AVERAGE = ops.Pooling(dyn_global=True)


class NotEquivalentError(Error):
    """ONNX Runtime may give a different result for these inputs."""


class GeometryMismatchError(NotEquivalentError):
    """ONNX Runtime may give a different result for all inputs of these shapes."""


def may_be_equivalent(instruction: Instruction) -> bool:
    """Return False if ONNX Runtime's result may differ regardless of the input values."""
    op, shapes = instruction.op, [source.tensor_shape for source in instruction.inputs]
    if isinstance(op, ops.Resize):
        return _supports_resize(op, shapes[0]) and (
            len(shapes) > 1 or shapes[0].dynamic or _has_equal_geometry(op, shapes[0].static_lens, None)
        )
    if isinstance(op, ops.Pooling):
        return shapes[0].dtype in (FLOAT32, FLOAT64) and shapes[0].ndim <= 5 and _supports_pooling(op)
    if isinstance(op, ops.GridSample):
        return shapes[0].dtype in (FLOAT32, FLOAT64) and _supports_grid_sample(op, shapes[0].ndim - 2)
    if isinstance(op, ops.ArgMax) and not can_fuse_argmax(op, shapes[0].ndim):  # NumPy's argmax is slower
        return False
    if isinstance(op, ops.RoiPool):
        return shapes[0].dtype == FLOAT32
    needs_floats = isinstance(op, ops.RoiAlign | ops.AffineGrid | ops.Add | ops.ArgMax)
    return not needs_floats or shapes[0].dtype in (FLOAT32, FLOAT64)


def check_equivalence(instruction: Instruction, args: Sequence[Any], result: Any) -> None:
    """Raise `NotEquivalentError` if ONNX Runtime's result for `args` may differ. This is a `watch` callback."""
    op = instruction.op
    if isinstance(op, ops.Resize):
        is_equivalent = _is_equivalent_resize(op, args, result)
    elif isinstance(op, ops.Pooling):
        # In ONNX Runtime, whether a maximum is NaN depends on the NaN's position. A dilated window may be empty.
        needs_finite_check = op.mode == "max" or max(op.dilations, default=1) > 1
        is_equivalent = args[0].size > 0 and (
            not needs_finite_check or _is_finite(result[0] if op.with_indices else result)
        )
    elif isinstance(op, ops.RoiAlign):
        has_negative_sample_count = op.aligned and op.sampling_ratio <= 0 and (args[1][:, 2:] < args[1][:, :2]).any()
        is_equivalent = not has_negative_sample_count and _has_finite_taps(args[0], result)
    elif isinstance(op, ops.RoiPool):
        is_equivalent = _is_finite(result)
    elif isinstance(op, ops.GridSample):
        is_equivalent = _is_equivalent_grid_sample(op, args[0], args[1], result)
    elif isinstance(op, ops.AffineGrid):  # ONNX Runtime puts a single aligned position at 1, not at 0
        is_equivalent = result.size > 0 and not (op.align_corners and 1 in result.shape[1:-1]) and _is_finite(args[0])
    elif isinstance(op, ops.DeformableAttention):
        # A non-finite location or weight reaches the result. Long rows are checked faster than rows of channels.
        is_equivalent = result.size > 0 and all(_is_finite(x.reshape(len(x), 1, -1)) for x in (args[0], result))
    elif isinstance(op, ops.ArgMax):
        is_equivalent = _is_finite(args[0])
    elif isinstance(op, ops.NonMaxSuppression):  # a box of negative size overlaps nothing
        is_equivalent = not op.center_point_box or bool((args[0][..., 2:] >= 0).all())
    else:
        return
    if not is_equivalent:
        raise NotEquivalentError(op.name)


def _is_finite(array: Array) -> bool:
    if array.ndim > 2 and array.size > MIN_PARALLEL_ELEMENTS:  # uses all threads, and no full-size mask
        array = np.asarray(_GLOBAL_AVERAGE.run([array]))
    return bool(np.isfinite(array).all())


def _has_finite_taps(x: Array, result: Array) -> bool:
    """Return whether `x` is finite: ONNX Runtime multiplies a NaN or infinity by a weight of 0, which migx skips.

    Reading an `x` far larger than `result` would cost more than ONNX Runtime's kernel, so then `result` is checked.
    """
    return _is_finite(x if x.size <= max(MAX_CHECKED_SIZE_RATIO * result.size, MIN_PARALLEL_ELEMENTS) else result)


def _supports_pooling(op: ops.Pooling) -> bool:
    """Exclude SAME padding with dilation, which ONNX Runtime ignores, or with kernel < stride, where it is negative."""
    if set(op.lengths) == {1}:  # a compiler pass would remove the instruction, and its run-time check with it
        return False
    if not op.padding_mode.startswith("same"):
        return True
    skips_elements = any(kernel < stride for kernel, stride in zip(op.lengths, op.stride, strict=False))
    return not skips_elements and set(op.dilations) <= {1}


def _supports_grid_sample(op: ops.GridSample, rank: int) -> bool:
    """ONNX Runtime rounds a nearest position before it reflects it, which changes ties unless corners are aligned."""
    if op.mode == "nearest" and op.padding_mode == "reflection" and not op.align_corners:
        return False
    return rank == 2 or (rank == 3 and op.mode != "cubic")


def _is_equivalent_grid_sample(op: ops.GridSample, x: Array, grid: Array, result: Array) -> bool:
    limit = _MAX_GRID_COORDINATES[op.padding_mode]
    if not (result.size and -limit <= grid.min() and grid.max() <= limit):  # also for a NaN
        return False
    if op.mode != "nearest":
        return _has_finite_taps(x, result)
    # ONNX Runtime rounds `(grid + 1) * size` before it subtracts 1, and migx after. That decides only the tie at 0.5.
    return op.align_corners or not any(
        size.bit_count() > 1 and ((grid[..., axis] + 1) * size == 2).any() for axis, size in enumerate(x.shape[:1:-1])
    )


def _supports_resize(op: ops.Resize, x: Shape) -> bool:
    """Return whether the dtype and modes are supported. ONNX Runtime truncates interpolated integers."""
    return (
        (op.mode == "nearest" or x.dtype == FLOAT32)
        and op.coordinate_transformation_mode in _COORDINATE_MODES
        and op.keep_aspect_ratio_policy == "stretch"
    )


def _is_equivalent_resize(op: ops.Resize, args: Sequence[Array], result: Array) -> bool:
    x, is_argmax = args[0], isinstance(op, ops.ResizeArgMax)
    sizes_or_scales = tuple(args[op.tensor_input_count].tolist()) if len(args) > op.tensor_input_count else None
    if not _has_equal_geometry(op, x.shape, sizes_or_scales):
        raise GeometryMismatchError(op.name)
    if op.mode == "nearest" and not is_argmax:
        return True
    return _is_finite(x) if is_argmax else _has_finite_taps(x, result)


@functools.lru_cache(maxsize=256, typed=True)
def _has_equal_geometry(op: ops.Resize, shape: tuple[int, ...], sizes_or_scales: tuple[float, ...] | None) -> bool:
    """Return whether ONNX Runtime accepts the call, and computes the same lengths and nearest indices in float32.

    `sizes_or_scales` is None unless an input of the instruction provides them.
    """
    if sizes_or_scales is not None:
        op = op.replace_attributes([np.array(sizes_or_scales)], [])
    axis_resizes = op.compute_axis_resizes(shape)
    if 0 in shape or any(axis_resize.output_size == 0 for axis_resize in axis_resizes):
        return False
    scaled_axes = [axis_resize for axis_resize in axis_resizes if axis_resize.scale[0] != axis_resize.scale[1]]
    if op.mode != "nearest":
        axes = {axis_resize.axis for axis_resize in scaled_axes}
        is_image = len(shape) == 4 and (axes <= {2, 3} or (axes <= {1, 2} and op.mode == "linear"))
        if not is_image and not (len(shape) == 5 and axes <= {2, 3, 4} and op.mode == "linear"):
            return False
    return all(_has_equal_axis(op, shape[axis_resize.axis], axis_resize) for axis_resize in scaled_axes)


def _has_equal_axis(op: ops.Resize, input_size: int, axis_resize: AxisResize) -> bool:
    numerator, denominator = axis_resize.scale
    scale = (
        np.float32(numerator / denominator)
        if op.scales
        else np.float32(axis_resize.output_size) / np.float32(input_size)
    )
    # ONNX Runtime copies an input whose shape does not change, regardless of the scale.
    if axis_resize.output_size == input_size or (
        op.scales and math.floor(scale * np.float32(input_size)) != axis_resize.output_size
    ):
        return False
    if op.mode != "nearest":
        return True
    exact_indices = _compute_nearest_indices(
        op, input_size, axis_resize.output_size, np.float64(numerator), np.float64(denominator)
    )
    return np.array_equal(
        exact_indices, _compute_nearest_indices(op, input_size, axis_resize.output_size, scale, np.float32(1))
    )


def _compute_nearest_indices(
    op: ops.Resize, input_size: int, output_size: int, numerator: Any, denominator: Any
) -> Array:
    """Return each output's input index for the scale `numerator / denominator`, in the precision of `numerator`."""
    output_indices, mode = np.arange(output_size).astype(numerator.dtype), op.coordinate_transformation_mode
    if mode == "align_corners":
        positions = output_indices * (input_size - 1) / max(output_size - 1, 1)
    elif mode == "asymmetric" or (mode == "pytorch_half_pixel" and output_size == 1):
        positions = output_indices * denominator / numerator
    else:
        positions = (output_indices + 0.5) * denominator / numerator - (0 if mode == "tf_half_pixel_for_nn" else 0.5)
    floors = np.floor(positions)
    rounds_up = {
        "round_prefer_floor": positions - floors > 0.5,
        "round_prefer_ceil": positions - floors >= 0.5,
        "floor": False,
        "ceil": positions > floors,
        "simple": (positions > floors) & (numerator < denominator),
    }
    return np.clip(floors + rounds_up[op.nearest_mode], 0, input_size - 1)
