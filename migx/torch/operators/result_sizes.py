"""The sizes of the operators' results, as expressions of PyTorch's symbolic sizes, which `compute_shape` cannot build.

Each function takes a validated migx operator, the tensors and the options. In the operator, a placeholder replaces each
symbolic option.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# For a scale n / d with n * d**2 below this, no fraction with a denominator under d**2 rounds to the same float32, so
# an output size is exactly size * n // d. See `apply_scale`.
MAX_EXACT_SCALE_PRODUCT = 1 << 22


def infer_roi_sizes(operation: Any, tensors: Sequence[Tensor], options: dict[str, Any]) -> Sequence[Any]:
    return tensors[-2].shape[0], tensors[0].shape[1], *operation.bins


def infer_pooled_sizes(operation: Any, tensors: Sequence[Tensor], options: dict[str, Any]) -> Sequence[Any]:
    sizes: list[Any] = list(tensors[0].shape)
    for axis, size in enumerate(sizes[2:]):
        window = operation.compute_window(axis, size if isinstance(size, int) else 1)
        window_count = window.window_count if isinstance(size, int) else _count_windows(operation, window, size)
        sizes[axis + 2] = window_count + sum(window.out_pads)
    return sizes


def _count_windows(operation: Any, window: Any, size: Any) -> Any:
    """Return the number of windows along an axis of a symbolic `size`, without a guard on it."""
    input_span, kernel_span = (size - 1) * window.in_dilation + 1, (window.kernel_size - 1) * window.dilation + 1
    if operation.padding_mode.startswith("same"):
        return (input_span - 1) // window.stride + 1
    last_start = input_span + sum(window.padding) - kernel_span
    if not operation.ceil_mode:
        return last_start // window.stride + 1
    count = (last_start + window.stride - 1) // window.stride + 1
    count_before_end_padding = (window.padding[0] + input_span - 1) // window.stride + 1
    return torch.sym_max(count - 1, torch.sym_min(count, count_before_end_padding))


def infer_adaptive_sizes(operation: Any, tensors: Sequence[Tensor], options: dict[str, Any]) -> Sequence[Any]:
    return *tensors[0].shape[:2], *options["output_size"]


def infer_resized_sizes(operation: Any, tensors: Sequence[Tensor], options: dict[str, Any]) -> list[Any]:
    sizes: list[Any] = list(tensors[0].shape)
    axes = operation.get_resized_axes(len(sizes))
    if operation.sizes and operation.keep_aspect_ratio_policy == "stretch":
        for axis, size in zip(axes, options["size"], strict=True):
            sizes[axis] = size
        return sizes
    if operation.sizes:
        operation = dataclasses.replace(operation, sizes=list(map(int, options["size"])))
    else:
        scales = {resize.axis: resize.scale for resize in operation.compute_axis_resizes([1] * len(sizes))}
        if all(numerator * denominator**2 < MAX_EXACT_SCALE_PRODUCT for numerator, denominator in scales.values()):
            for axis, (numerator, denominator) in scales.items():
                sizes[axis] = sizes[axis] * numerator // denominator
            return sizes
    # The rounding depends on the input sizes, so the graph is specialized to them.
    for resize in operation.compute_axis_resizes([int(size) if i in axes else None for i, size in enumerate(sizes)]):
        sizes[resize.axis] = resize.output_size
    return sizes


def infer_argmax_sizes(operation: Any, tensors: Sequence[Tensor], options: dict[str, Any]) -> Sequence[Any]:
    sizes = infer_resized_sizes(operation, tensors, options)
    del sizes[operation.axis]
    return sizes


def infer_sampled_sizes(operation: Any, tensors: Sequence[Tensor], options: dict[str, Any]) -> Sequence[Any]:
    t, grid = tensors
    return *t.shape[:2], *grid.shape[1:-1]


def infer_attended_sizes(operation: Any, tensors: Sequence[Tensor], options: dict[str, Any]) -> Sequence[Any]:
    value, locations, _ = tensors
    return value.shape[0], locations.shape[1], value.shape[2] * value.shape[3]


def infer_nms_sizes(operation: Any, tensors: Sequence[Tensor], options: dict[str, Any]) -> Sequence[Any]:
    return [torch.library.get_ctx().new_dynamic_size()]
