"""Reference NMS. IoU is computed in the precision of the boxes, which determines ties with the threshold."""

import cmath
import math

import numpy as np

from migx.dtypes import Array
from migx.ops import BoxIouRotated, Nms, NonMaxSuppression
from migx.ops.nms import validate_boxes
from migx.targets.ref.target import register_reference


def _compute_ious(box: Array, others: Array) -> Array:
    if len(box) == 5:
        return np.array([_compute_rotated_iou(box, other) for other in others])
    boxes = np.vstack([box, others])
    low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
    areas = (high - low).prod(axis=1)
    intersections = np.maximum(np.minimum(high[0], high[1:]) - np.maximum(low[0], low[1:]), 0).prod(axis=1)
    return intersections / (areas[0] + areas[1:] - intersections)


def _compute_rotated_iou(first: Array, second: Array) -> float:
    """Clip the polygon of `second` by each side of `first`. Points are complex numbers, in the frame of `first`."""
    (x, y, width, height, angle), (other_x, other_y, other_width, other_height, other_angle) = (
        first.tolist(),
        second.tolist(),
    )
    center = complex(other_x - x, other_y - y) * cmath.rect(1, math.radians(angle))
    rotation = cmath.rect(1, math.radians(angle - other_angle))
    signs = (-1, -1), (1, -1), (1, 1), (-1, 1)
    polygon = [center + complex(a * other_width, b * other_height) / 2 * rotation for a, b in signs]
    for normal, side in (1, width), (1j, height), (-1, width), (-1j, height):
        depths, clipped = [abs(side) / 2 - (point / normal).real for point in polygon], []
        for i, point in enumerate(polygon):
            if (depths[i - 1] < 0) != (depths[i] < 0):
                clipped.append(point + (polygon[i - 1] - point) * depths[i] / (depths[i] - depths[i - 1]))
            clipped += [point] * (depths[i] >= 0)
        polygon = clipped
    area = abs(sum((polygon[i - 1].conjugate() * point).imag for i, point in enumerate(polygon))) / 2
    areas = abs(width * height), abs(other_width * other_height)
    return area / (sum(areas) - area) if area > 1e-11 * min(areas) > 0 else 0.0


def _select_boxes(
    boxes: Array, scores: Array, classes: Array, iou_threshold: float, score_threshold: float | None,
    max_output: int | None,
) -> list[int]:  # fmt: skip
    """Return the indices of the boxes that are not suppressed, by descending score."""
    selected: list[int] = []
    for index in np.argsort(-scores, kind="stable").tolist():
        ious = _compute_ious(boxes[index], boxes[selected])
        is_suppressed = ((ious > iou_threshold) & (classes[selected] == classes[index])).any()
        if not is_suppressed and (score_threshold is None or scores[index] > score_threshold):
            selected.append(index)
    return selected[:max_output]


@register_reference(Nms)
def nms(op: Nms, boxes: Array, scores: Array, classes: Array | None = None) -> Array:
    classes = np.zeros(len(boxes)) if classes is None else classes
    boxes, scores = validate_boxes(op.name, boxes, scores)
    boxes = op.convert_boxes(boxes)
    return np.array(_select_boxes(boxes, scores, classes, op.iou_threshold, op.score_threshold, op.max_output), int)


@register_reference(NonMaxSuppression)
def non_max_suppression(op: NonMaxSuppression, *args: Array) -> Array:
    (boxes, scores), limits = validate_boxes(op.name, *args[:2]), op.read_limits(args)
    if op.center_point_box:
        boxes = np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], axis=2)
    rows = [
        (batch_index, class_index, box_index)
        for batch_index, class_index in np.ndindex(scores.shape[:2])
        for box_index in _select_boxes(
            boxes[batch_index], scores[batch_index, class_index], np.zeros(scores.shape[2]), *limits
        )
    ]
    return np.array(rows, int).reshape(-1, 3)


@register_reference(BoxIouRotated)
def box_iou_rotated(op: BoxIouRotated, *inputs: Array) -> Array:
    first, second = (boxes.astype(np.float64) * [1, 1, 1, 1, -1 if op.clockwise else 1] for boxes in inputs)
    return np.array([_compute_ious(box, second) for box in first]).reshape(len(first), len(second))
