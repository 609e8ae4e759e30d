"""Non-maximum suppression, and the IoU of rotated boxes."""

import functools
import importlib
from typing import Any

import numpy as np

from migx.device.cache_key import get_or_create_operator
from migx.dtypes import INT64
from migx.functional import dispatch
from migx.ir import Instruction
from migx.ops import BoxIouRotated, Nms, NmsRotated


@functools.lru_cache(maxsize=16)
def _get_cached_operator(iou_threshold: float) -> Nms:
    """Return a cached operator, because validating its attributes takes as long as suppressing 50 boxes."""
    return Nms(iou_threshold=iou_threshold)


def nms(
    boxes: Any, scores: Any, iou_threshold: float,
    *, classes: Any = None, score_threshold: float | None = None, max_output: int | None = None,
) -> Any:  # fmt: skip
    """Apply greedy non-maximum suppression, and return the int64 indices of the kept boxes by descending score.

    `boxes` is `(N, 4)`, as opposite corners. `scores` and the optional integer `classes` are `(N,)`.
    A box is suppressed if its IoU with a kept box of the same class is strictly above `iou_threshold`. Among equal
    scores, the lower index comes first. Only boxes with scores above `score_threshold` are considered, and at most
    `max_output` are kept.
    """
    if classes is None and type(boxes) is type(scores) is np.ndarray and boxes.ndim == 2:
        return _get_operator(iou_threshold, score_threshold, max_output).run((boxes, scores))
    return _dispatch_nms(_build_nms, boxes, scores, classes, (iou_threshold, score_threshold, max_output))


def nms_rotated(
    boxes: Any, scores: Any, iou_threshold: float, *, clockwise: bool = False, classes: Any = None,
    score_threshold: float | None = None, max_output: int | None = None,
) -> Any:  # fmt: skip
    """Apply `nms` to rotated boxes, `(N, 5)`, as `box_iou_rotated` takes them."""
    options = iou_threshold, score_threshold, max_output, clockwise
    return _dispatch_nms(_build_rotated_nms, boxes, scores, classes, options)


def box_iou_rotated(boxes1: Any, boxes2: Any, *, clockwise: bool = False, out: Any = None) -> Any:
    """Return the IoU of each pair of `boxes1`, `(N, 5)`, and `boxes2`, `(M, 5)`.

    A box is its center's x and y, its width, its height, and degrees counter-clockwise, or `clockwise`. The
    result is float32 if both inputs are float32 or narrower, and otherwise float64.
    """
    return dispatch.dispatch_call(_build_iou, (boxes1, boxes2), (clockwise,), out)


def _get_operator(iou_threshold: Any, score_threshold: Any, max_output: Any) -> Nms:
    if type(iou_threshold) is float and score_threshold is None and max_output is None:
        return _get_cached_operator(iou_threshold)
    return Nms(iou_threshold=iou_threshold, score_threshold=score_threshold, max_output=max_output)


def _create_rotated_operator(iou_threshold: Any, score_threshold: Any, max_output: Any, clockwise: Any) -> NmsRotated:
    return NmsRotated(
        iou_threshold=iou_threshold, score_threshold=score_threshold, max_output=max_output, clockwise=clockwise
    )


def _dispatch_nms(build: Any, boxes: Any, scores: Any, classes: Any, options: tuple[Any, ...]) -> Any:
    tensors = (boxes, scores) if classes is None else (boxes, scores, classes)
    if any(map(dispatch.is_gpu_tensor, tensors)):
        return importlib.import_module("migx.gpu").call_function(build, tensors, options, None)
    op, inputs = build(*tensors, *options)
    return dispatch.add_to_module(op, inputs) if Instruction in map(type, inputs) else op.run(inputs)


def _build_nms(*arguments: Any) -> tuple[Nms, list[Any]]:
    return _parse_inputs(_get_operator(*arguments[-3:]), *arguments[:-3])


def _build_rotated_nms(*arguments: Any) -> tuple[Nms, list[Any]]:
    return _parse_inputs(get_or_create_operator(_create_rotated_operator, *arguments[-4:]), *arguments[:-4])


def _parse_inputs(op: Nms, boxes: Any, scores: Any, *classes: Any) -> tuple[Nms, list[Any]]:
    inputs = [
        as_boxes(boxes, f"{op.name}: boxes", op.coordinate_count),
        dispatch.as_operand(scores, f"{op.name}: scores"),
    ]
    inputs += [dispatch.as_operand(value, f"{op.name}: classes") for value in classes]
    if classes and isinstance(inputs[2], np.ndarray) and not inputs[2].size:
        inputs[2] = inputs[2].astype(INT64)
    return op, inputs


def _build_iou(boxes1: Any, boxes2: Any, clockwise: Any) -> dispatch.OperatorCall:
    inputs = [as_boxes(boxes1, "box_iou_rotated: boxes1", 5), as_boxes(boxes2, "box_iou_rotated: boxes2", 5)]
    return BoxIouRotated(clockwise=clockwise), inputs


def as_boxes(value: Any, label: str, coordinate_count: int) -> Any:
    """An empty list has no boxes."""
    boxes = dispatch.as_operand(value, label)
    return boxes.reshape(0, coordinate_count) if isinstance(boxes, np.ndarray) and boxes.shape == (0,) else boxes
