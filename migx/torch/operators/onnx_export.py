"""The ONNX nodes of the operators, for `torch.onnx.export`.

Each function takes a validated migx operator, whose attributes follow ONNX's, the tensors and the options.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from migx.errors import ArgumentError
from migx.ops.attributes import MAX_INTEGER
from migx.torch.operators.result_sizes import infer_pooled_sizes, infer_resized_sizes, infer_roi_sizes

_POOL_TYPES = {"average": "AveragePool", "max": "MaxPool", "lpnorm": "LpPool"}
_RESIZE_ATTRIBUTES = (
    "mode", "nearest_mode", "coordinate_transformation_mode", "cubic_coeff_a", "antialias", "exclude_outside",
    "extrapolation_value", "keep_aspect_ratio_policy",
)  # fmt: skip


def require_onnx_support(condition: object, name: str, feature: str) -> None:
    if not condition:
        raise ArgumentError(f"{name}: ONNX has no equivalent of {feature}")


def _add_node(op_type: str, inputs: Sequence[Any], sizes: Sequence[Any], **attributes: Any) -> Tensor:
    return torch.onnx.ops.symbolic(op_type, inputs, attributes, dtype=inputs[0].dtype, shape=sizes)


def export_roi_align(operation: Any, tensors: Sequence[Tensor], options: dict[str, Any]) -> Tensor:
    t, rois, batch_index = tensors
    require_onnx_support(t.ndim == 4, "roi_align", "volumes")
    require_onnx_support(operation.mode != "max_interpolated", "roi_align", "mode='max_interpolated'")
    attributes = operation.reflect() | {"sampling_ratio": max(operation.sampling_ratio, 0)}
    sizes = infer_roi_sizes(operation, tensors, options)
    return _add_node("RoiAlign", [t, rois.to(t), batch_index.long()], sizes, **attributes)


def export_pool(operation: Any, tensors: Sequence[Tensor], options: dict[str, Any]) -> Any:
    require_onnx_support(not any(operation.out_pads), operation.name, f"out_pads={operation.out_pads}")
    require_onnx_support({*operation.in_dilations} <= {1}, operation.name, f"in_dilations={operation.in_dilations}")
    pads = operation.padding * (2 if len(operation.padding) == len(operation.lengths) else 1)
    attributes = {  # those that are empty or 0 are omitted
        "kernel_shape": operation.lengths,
        "strides": operation.stride,
        "dilations": operation.dilations,
        "pads": any(pads) and pads,
        "auto_pad": operation.padding_mode != "not_set" and operation.padding_mode.upper(),
        "ceil_mode": operation.ceil_mode,
        "count_include_pad": operation.count_include_pad,
        "p": operation.mode == "lpnorm" and operation.lp_order,
        "storage_order": operation.storage_order == "column",
    }
    attributes = {name: value for name, value in attributes.items() if value}
    sizes = infer_pooled_sizes(operation, tensors, options)
    if not operation.with_indices:
        return _add_node(_POOL_TYPES[operation.mode], tensors, sizes, **attributes)
    dtypes = tensors[0].dtype, torch.int64
    return tuple(torch.onnx.ops.symbolic_multi_out("MaxPool", tensors, attributes, dtypes=dtypes, shapes=[sizes] * 2))


def export_global_pool(operation: Any, tensors: Sequence[Tensor], options: dict[str, Any]) -> Tensor:
    sizes = [*tensors[0].shape[:2], *options["output_size"]]
    is_global = all(isinstance(size, int) and size == 1 for size in sizes[2:])
    require_onnx_support(is_global, operation.name, f"output_size={sizes[2:]}, only of 1")
    require_onnx_support(not operation.with_indices, operation.name, "return_indices=True")
    return _add_node(f"Global{_POOL_TYPES[operation.mode]}", tensors, sizes)


def export_resize(operation: Any, tensors: Sequence[Tensor], options: dict[str, Any]) -> Tensor:
    attributes = {name: getattr(operation, name) for name in _RESIZE_ATTRIBUTES}
    for name, is_supported in (
        ("mode", operation.mode in ("nearest", "linear", "cubic")),
        ("nearest_mode", operation.nearest_mode != "simple"),
        ("coordinate_transformation_mode", operation.coordinate_transformation_mode != "tf_half_pixel_for_nn"),
    ):
        require_onnx_support(is_supported, operation.name, f"{name}={attributes[name]!r}")
    roi, scales = (
        torch.tensor(values, dtype=torch.float32) if values else None for values in (operation.roi, operation.scales)
    )
    inputs = [*tensors, roi, scales]
    if operation.sizes:  # `torch.tensor` would specialize symbolic sizes
        inputs.append(torch.cat([torch.full((1,), size, dtype=torch.int64) for size in options["size"]]))
    sizes = infer_resized_sizes(operation, tensors, options)
    return _add_node("Resize", inputs, sizes, axes=operation.get_resized_axes(len(sizes)), **attributes)


def export_resize_argmax(operation: Any, tensors: Sequence[Tensor], options: dict[str, Any]) -> Tensor:
    return export_resize(operation, tensors, options).argmax(operation.axis)


def export_nms(operation: Any, tensors: Sequence[Tensor], options: dict[str, Any]) -> Tensor:
    """ONNX takes a score for every class and box, so a box gets -inf, which no threshold admits, in other classes."""
    boxes, scores, classes = tensors
    scores = scores.float()
    class_scores = torch.where(classes == classes.unique()[:, None], scores, -math.inf)  # type: ignore[no-untyped-call]
    score_threshold = -math.inf if operation.score_threshold is None else operation.score_threshold
    thresholds = [torch.tensor([value], dtype=torch.float32) for value in (operation.iou_threshold, score_threshold)]
    inputs = [boxes.float()[None], class_scores[None], torch.tensor([MAX_INTEGER]), *thresholds]
    row_count = classes.nonzero().shape[0]  # a new symbol for a data-dependent size; the node itself is unused
    rows = torch.onnx.ops.symbolic("NonMaxSuppression", inputs, dtype=torch.int64, shape=[row_count, 3])
    indices = rows[:, 2].sort().values  # the next sort exports as TopK, which is stable
    return indices[scores[indices].sort(descending=True).indices][: operation.max_output]
