from collections.abc import Sequence
from typing import Any

from migx.dtypes import DType
from migx.geometry.axis_table import AxisTable
from migx.kernels.runtime.executor import KernelPlan

class ResizeLabelsPlan(KernelPlan):
    def __init__(
        self,
        *,
        output_shape: Sequence[int],
        axis_order: Sequence[int],
        tables: Sequence[AxisTable | None],
        dtype: DType,
        empty_label: bytes,
        tie_tolerance: float,
        device: Any,
    ) -> None: ...
