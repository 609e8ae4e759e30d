from typing import Any

from migx.dtypes import Array
from migx.kernels.runtime.executor import KernelPlan

class GridNmsPlan(KernelPlan):
    def __init__(
        self,
        boxes: Array,
        scores: Array,
        iou_threshold: float,
        score_threshold: float | None,
        max_output: int,
        is_center_format: bool,
        device: Any,
    ) -> None: ...
    def select_boxes(self) -> Array: ...

class ListNmsPlan(KernelPlan):
    def __init__(
        self,
        boxes: Array,
        scores: Array,
        classes: Array | None,
        iou_threshold: float,
        score_threshold: float | None,
        max_output: int,
        device: Any,
    ) -> None: ...
    def select_boxes(self) -> Array: ...

def is_fast_path_input(boxes: Any, scores: Any) -> bool: ...
def has_flipped_box(boxes: Array) -> bool: ...
def are_values_valid(boxes: Array, scores: Array) -> bool: ...
