"""Non-maximum suppression: ONNX's batched operator, and an operator on a flat list of boxes."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from migx.device import Device, Plan, get_active_device
from migx.dtypes import FLOAT_DTYPES, INT64, INTEGER_DTYPES, Array, get_coordinate_dtype
from migx.errors import ArgumentError
from migx.kernels.nms.plan import GridNmsPlan, ListNmsPlan, are_values_valid, is_fast_path_input
from migx.kernels.nms.plan import has_flipped_box as has_flipped_box
from migx.ops.attributes import MAX_INTEGER, attribute, flag, integer, number, optional
from migx.ops.operation import Operation, ResultShape
from migx.ops.tiled import resolve_device
from migx.shape import Shape, check_shapes


def check_iou_threshold(label: str, value: Any) -> float:
    threshold = number()(label, value)
    if not 0 <= threshold <= 1:
        raise ArgumentError(f"{label}: expected a number in [0, 1], got {threshold}")
    return threshold


def check_score_threshold(label: str, value: Any) -> float:
    threshold = number(finite=False)(label, value)
    if math.isnan(threshold):
        raise ArgumentError(f"{label}: expected a number, got nan")
    return threshold


def _as_contiguous_floats(array: Array) -> Array:
    return np.ascontiguousarray(array, get_coordinate_dtype(array.dtype))


def validate_boxes(name: str, boxes: Array, scores: Array) -> tuple[Array, Array]:
    """Check that `boxes` are finite and `scores` are not NaN, and return both as contiguous floats.

    Each becomes float32, or float64 if float32 cannot represent every value of its dtype.
    """
    boxes, scores = _as_contiguous_floats(boxes), _as_contiguous_floats(scores)
    if not are_values_valid(boxes, scores):
        checks = (
            ("boxes", boxes, ~np.isfinite(boxes).all(axis=-1), "finite values"),
            ("scores", scores, scores != scores, "a number"),
        )
        for label, array, is_invalid, expected in checks:
            for index in np.argwhere(is_invalid)[:1].tolist():
                row = f"{index[-1]}{f' of {index[:-1]}' if index[1:] else ''}"
                raise ArgumentError(
                    f"{name}: {label}, row {row}: expected {expected}, got {array[tuple(index)].tolist()}"
                )
    return boxes, scores


class NmsBase(Operation):
    """Base class of the NMS operators, whose output length depends on the input values."""

    def compute(self, shape: ResultShape, args: Sequence[Any]) -> Array:
        return self.run(args)

    def run(self, args: Sequence[Any]) -> Array:
        return self.create_kernel_plan(self.as_arrays(args), get_active_device()).select_boxes()

    def plan(self, inputs: Sequence[Any], device: Device | None = None) -> Plan:
        """Return the plan for the arrays `inputs`. A vertex's boxes are ranges of lists, one per image and class."""
        device = resolve_device(self.name, device)
        return Plan.from_kernel_plan(self.name, device, self.create_kernel_plan(self.as_arrays(inputs), device), 1, 1)

    @abstractmethod
    def create_kernel_plan(self, args: Sequence[Array], device: Device) -> GridNmsPlan | ListNmsPlan:
        """Validate the inputs, and partition their lists of boxes."""


@dataclass(frozen=True, kw_only=True)
class NonMaxSuppression(NmsBase):
    """ONNX's NonMaxSuppression. Returns a row (batch index, class index, box index) for each selected box.

    Inputs: boxes, `(B, N, 4)`; scores, `(B, classes, N)`; and optionally the scalars max_output_boxes_per_class,
    iou_threshold and score_threshold. With `center_point_box`, a box is a center and a size, not opposite corners.
    """

    name: ClassVar[str] = "nonmaxsuppression"

    center_point_box: bool = attribute(False, flag)

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        limit_dtypes = {
            "max_output_boxes_per_class": INTEGER_DTYPES,
            "iou_threshold": FLOAT_DTYPES,
            "score_threshold": FLOAT_DTYPES,
        }
        check = check_shapes(self, inputs).has("boxes", "scores", *limit_dtypes, optional=3)
        check.lens("boxes", "B", "N", 4).lens("scores", "B", None, "N").dtype("boxes", FLOAT_DTYPES).dtype(
            "scores", FLOAT_DTYPES
        )
        for name in list(limit_dtypes)[: len(inputs) - 2]:
            check.dtype(name, limit_dtypes[name])
            if check[name].ndim > 1 or any(isinstance(size, int) and size > 1 for size in check[name].lens):
                check.fail(name, "at most one value", check[name])
        return Shape(INT64, (None, 3))

    def read_limits(self, args: Sequence[Array]) -> tuple[float, float | None, int]:
        """Return the IoU threshold, the score threshold and the maximum box count per class from the scalar inputs."""
        values = [limit.item() if limit.size else None for limit in args[2:]]
        max_output, iou_threshold, score_threshold = (values + [None] * 3)[:3]
        return (
            check_iou_threshold(f"{self.name}: iou_threshold", iou_threshold or 0),
            optional(check_score_threshold)(f"{self.name}: score_threshold", score_threshold),
            min(max(max_output or 0, 0), MAX_INTEGER),
        )

    def create_kernel_plan(self, args: Sequence[Array], device: Device) -> GridNmsPlan:
        self.compute_shape([Shape.of(arg) for arg in args])
        boxes, scores = validate_boxes(self.name, args[0], args[1])
        return GridNmsPlan(boxes, scores, *self.read_limits(args), self.center_point_box, device)


@dataclass(frozen=True, kw_only=True)
class Nms(NmsBase):
    """Greedy NMS on one list of boxes. Returns the indices of the selected boxes, by descending score.

    Inputs: boxes, `(N, 4)`; scores, `(N,)`; and optionally classes, `(N,)`. See `migx.nms` for the attributes.
    """

    name: ClassVar[str] = "nms"
    coordinate_count: ClassVar[int] = 4

    iou_threshold: float = attribute(0.5, check_iou_threshold)
    score_threshold: float | None = attribute(None, optional(check_score_threshold))
    max_output: int | None = attribute(None, optional(integer(0)))

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        check = check_shapes(self, inputs).has("boxes", "scores", "classes", optional=1)
        check.lens("boxes", "N", self.coordinate_count).dtype("boxes", FLOAT_DTYPES + INTEGER_DTYPES)
        check.lens("scores", "N").dtype("scores", FLOAT_DTYPES + INTEGER_DTYPES)
        if len(inputs) == 3:
            check.lens("classes", "N").dtype("classes", INTEGER_DTYPES)
        return Shape(INT64, (None,))

    def run(self, args: Sequence[Any]) -> Array:
        # The fast path skips the full validation, which takes as long as suppressing a few hundred boxes.
        if len(args) == 2 and self.coordinate_count == 4 and is_fast_path_input(*args):
            return self._create_list_plan(*args, None, get_active_device()).select_boxes()  # type: ignore[call-arg]
        return super().run(args)

    def convert_boxes(self, boxes: Array) -> Array:
        """Return validated `boxes` as the kernel takes them."""
        return boxes

    def create_kernel_plan(self, args: Sequence[Array], device: Device) -> ListNmsPlan:
        self.compute_shape([Shape.of(arg) for arg in args])
        classes = np.ascontiguousarray(args[2], INT64) if len(args) == 3 else None
        boxes, scores = validate_boxes(self.name, args[0], args[1])
        return self._create_list_plan(self.convert_boxes(boxes), scores, classes, device)

    def _create_list_plan(self, boxes: Array, scores: Array, classes: Array | None, device: Device) -> ListNmsPlan:
        max_output = MAX_INTEGER if self.max_output is None else self.max_output
        return ListNmsPlan(boxes, scores, classes, self.iou_threshold, self.score_threshold, max_output, device)
