"""Dispatch rules for PyTorch's upsampling operators. Tap tables reproduce PyTorch's coordinate arithmetic."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from migx.ops.attributes import MAX_INTEGER
from migx.ops.resize.resize import Resize
from migx.ops.resize.sizes import compute_steps
from migx.ops.resize.stepped import SteppedResize, SteppedResizeGrad
from migx.torch.decisions import DispatchDecision, DispatchRule, create_backward_decision, create_forward_decision
from migx.torch.fallback import (
    FLOAT_DTYPES,
    FULL_PRECISION_DTYPES,
    INVALID,
    require_batch,
    require_faster,
    require_supported,
)
from migx.torch.tensor_launch import TensorLayout, suggest_memory_format

# Filter name: (mode, coordinate_transformation_mode when align_corners is false).
_FILTERS = {
    "nearest": ("nearest", "asymmetric"),
    "nearest_exact": ("nearest", "tf_half_pixel_for_nn"),
    "linear": ("linear", "half_pixel"),
    "cubic": ("cubic", "half_pixel"),
    "lanczos": ("lanczos", "half_pixel"),
}
MAX_MASK_SIZE, MIN_PLANNED_MASK_OUTPUTS = 4096, 1 << 18
MAX_GRADIENT_SIDE = 1 << 20  # beyond it, each call generates the transposed taps
MAX_CLIPPED_ROW_STEP = 6  # to clip like PyTorch, migx resizes every row of a uint8 image, even those that no tap reads
_AREA_TEMPLATE = Resize(sizes=(1, 1), axes=(2, 3), mode="area")
_MISMATCHED_SCALE = "a scale that differs from the ratio of the sizes; pass size instead"


def _has_rounded_product(mode: str, is_gradient: bool, t: TensorLayout) -> bool:
    """Return whether PyTorch's x86-64 kernel computes `step * index - 0.5` without a fused multiply-add.

    Its compiler decided this for each kernel, and it changes a result by 2e-4 at position 1000.
    """
    is_channels_last = t.suggested_format is not torch.contiguous_format and t.dense_format is not None
    if mode == "cubic":
        return is_gradient
    if is_gradient:
        return is_channels_last and len(t.shape) == 5
    return not (is_channels_last and t.shape[1] > 3)


@functools.lru_cache(maxsize=64)
def _create_template(
    rank: int, operator_class: Any, filter_name: str, antialias: bool, is_float32: bool, has_rounded_product: bool,
    args: tuple[Any, ...],
) -> Any:  # fmt: skip
    """Return the resize operator with all attributes but the sizes.

    `args` are `align_corners`, which the nearest filters lack, then an optional scale per axis.
    """
    mode, coordinate_mode = _FILTERS[filter_name]
    align_corners, *scales = (False, *args) if mode == "nearest" else args
    require_supported(not (align_corners and antialias), "antialias with aligned corners")
    return operator_class(
        sizes=(1,) * rank,
        axes=tuple(range(2, 2 + rank)),
        mode=mode,
        coordinate_transformation_mode="asymmetric" if align_corners else coordinate_mode,
        antialias=antialias,
        cubic_coeff_a=-0.5 if antialias else -0.75,
        align_corners=align_corners,
        step_scales=(*scales, None, None, None)[:rank],
        is_float32=is_float32,
        rounds_before_offset=is_float32 and (antialias or has_rounded_product),
    )


def _create_operator(
    operator_class: Any, filter_name: str, antialias: bool, input_shape: Sequence[int], output_sizes: Sequence[int],
    t: TensorLayout, args: tuple[Any, ...],
) -> Any:  # fmt: skip
    """Return the resize operator for PyTorch's arguments, or raise `UnsupportedCall`.

    `output_sizes` are spatial. `t` is the layout of `x`, or of `dy` for a gradient.
    """
    mode, is_float32 = _FILTERS[filter_name][0], t.dtype is not torch.float64
    is_float32 &= t.dtype is not torch.uint8 or mode == "nearest"
    require_supported(len(output_sizes) == len(input_shape) - 2, INVALID)
    has_rounded_product = _has_rounded_product(mode, operator_class is SteppedResizeGrad, t)
    op = _create_sized_operator(
        tuple(output_sizes), (operator_class, filter_name, antialias, is_float32, has_rounded_product, args)
    )
    if any(op.step_scales) or (mode == "nearest" and not is_float32):
        _require_supported_steps(op, input_shape)
    return op


@functools.lru_cache(maxsize=64)
def _create_sized_operator(output_sizes: tuple[int, ...], options: tuple[Any, ...]) -> Any:
    require_supported(min(output_sizes) >= 1 and max(output_sizes) <= MAX_INTEGER, INVALID)
    return _create_template(len(output_sizes), *options).with_values("sizes", output_sizes)


def _require_supported_steps(op: Any, input_shape: Sequence[int]) -> None:
    for axis, step in enumerate(compute_steps(op, input_shape)):
        input_size, output_size = input_shape[axis + 2], op.sizes[axis]
        # In these cases PyTorch's own kernels differ from each other, by memory format or direction.
        has_conflicting_scale = (
            output_size in (input_size, 2 * input_size) and not op.align_corners and step != input_size / output_size
        )
        require_supported(0 <= step <= input_size and not has_conflicting_scale, _MISMATCHED_SCALE)
        require_supported(
            op.is_float32 or op.mode != "nearest" or math.frexp(step)[0] == 0.5,
            "nearest resizing of float64 by a scale that is not a power of 2; convert to float32",
        )


def _require_reusable_plan(input_shape: Sequence[int], output_sizes: Sequence[int]) -> None:
    """Detection masks are resized one at a time, each to a different size that would need a new plan."""
    is_mask = input_shape[0] == input_shape[1] == 1 and math.prod(input_shape) < MAX_MASK_SIZE
    require_faster(
        not is_mask or math.prod(output_sizes) >= MIN_PLANNED_MASK_OUTPUTS, "one small plane; batch the calls"
    )


def _select_filtered_format(x: TensorLayout) -> torch.memory_format:
    """For one uint8 image, PyTorch's filters ignore the stride of the batch, as of a permuted photo."""
    if x.dtype is not torch.uint8 or x.shape[0] != 1 or x.suggested_format is not torch.contiguous_format:
        return x.suggested_format
    return suggest_memory_format(x.shape, (max(map(operator.mul, x.shape[1:], x.strides[1:])), *x.strides[1:]))


def decide_forward(
    filter_name: str, rank: int, antialias: bool, x: Tensor, output_sizes: Sequence[int], *args: Any
) -> DispatchDecision:
    dtypes = FULL_PRECISION_DTYPES if antialias else FLOAT_DTYPES  # PyTorch has no antialiasing for 16-bit floats
    is_nearest, layout = filter_name.startswith("nearest"), TensorLayout(x)
    require_batch(layout, rank, (*dtypes, torch.uint8) if is_nearest or rank == 2 else dtypes)
    _require_reusable_plan(layout.shape, output_sizes)
    if layout.dtype is torch.uint8 and not is_nearest:  # PyTorch's result for a side of 1 is not repeatable
        require_supported(min(*layout.shape[2:], *output_sizes) > 1, "a uint8 image with a side of 1; use float32")
        is_sparse = (
            filter_name == "cubic" and not antialias and layout.shape[2] > MAX_CLIPPED_ROW_STEP * output_sizes[0]
        )
        require_faster(not (is_sparse and layout.strides[1] == 1), "strong cubic downsampling of uint8; use antialias")
    op = _create_operator(SteppedResize, filter_name, antialias, layout.shape, output_sizes, layout, args)
    return create_forward_decision(
        op, layout, layout.suggested_format if is_nearest else _select_filtered_format(layout)
    )


def decide_area(x: Tensor, output_sizes: Sequence[int], *scales: float | None) -> DispatchDecision:
    """PyTorch's "inter-area" mode is OpenCV's, which weights by overlap unless one axis grows and the other shrinks."""
    layout = TensorLayout(x)
    require_batch(layout, 2, (*FULL_PRECISION_DTYPES, torch.uint8))
    require_supported(len(output_sizes) == 2, INVALID)
    ratios = [output_size / size for output_size, size in zip(output_sizes, layout.shape[2:], strict=True)]
    require_supported(0 < min(ratios) <= max(ratios) <= 1, "inter-area upsampling")
    require_supported(
        all(scale in (None, ratio) for scale, ratio in zip(scales, ratios, strict=False)), _MISMATCHED_SCALE
    )
    op = _AREA_TEMPLATE.with_values("sizes", tuple(output_sizes))
    result_format = _select_filtered_format(layout) if layout.shape[1] > 1 else layout.suggested_format
    return create_forward_decision(op, layout, result_format)


def decide_backward(
    filter_name: str,
    rank: int,
    antialias: bool,
    dy: Tensor,
    output_sizes: Sequence[int],
    input_shape: Sequence[int],
    *args: Any,
) -> DispatchDecision:
    layout = TensorLayout(dy)
    require_batch(layout, rank, FULL_PRECISION_DTYPES if antialias else FLOAT_DTYPES)
    require_supported(len(input_shape) == rank + 2 and min(input_shape) >= 1, INVALID)
    _require_reusable_plan(input_shape, layout.shape[2:])
    require_faster(max(*input_shape[2:], *layout.shape[2:]) <= MAX_GRADIENT_SIDE, "the gradient along a very long axis")
    is_always_contiguous = filter_name in ("cubic", "lanczos") or (filter_name.startswith("nearest") and rank == 3)
    op = _create_operator(SteppedResizeGrad, filter_name, antialias, input_shape, output_sizes, layout, args)
    result_format = torch.contiguous_format if is_always_contiguous else layout.suggested_format
    return create_backward_decision(op, layout, input_shape, result_format)


# Operator name: (filter name, rank, antialias).
OPERATORS = {
    **{f"upsample_nearest{rank}d": ("nearest", rank, False) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": ("nearest_exact", rank, False) for rank in (1, 2, 3)},
    "upsample_linear1d": ("linear", 1, False),
    "upsample_bilinear2d": ("linear", 2, False),
    "upsample_trilinear3d": ("linear", 3, False),
    "upsample_bicubic2d": ("cubic", 2, False),
    "_upsample_bilinear2d_aa": ("linear", 2, True),
    "_upsample_bicubic2d_aa": ("cubic", 2, True),
    "_upsample_lanczos2d_aa": ("lanczos", 2, True),
}
_DIRECTIONS: dict[str, DispatchRule] = {"": decide_forward, "_backward": decide_backward}
DISPATCH_RULES: dict[str, DispatchRule] = {
    operator_name + suffix: functools.partial(rule, *options)
    for operator_name, options in OPERATORS.items()
    for suffix, rule in _DIRECTIONS.items()
} | {"_upsample_inter_area2d": decide_area}
