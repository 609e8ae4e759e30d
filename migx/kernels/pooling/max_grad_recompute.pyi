from collections.abc import Sequence
from typing import Any

from migx.dtypes import DType
from migx.geometry.axis_table import AxisTable
from migx.kernels.separable.plan import SeparablePlan

class RecomputedGradientPlan(SeparablePlan):
    def __init__(
        self,
        input_shape: Sequence[int],
        output_shape: Sequence[int],
        axis_order: Sequence[int],
        tables: Sequence[AxisTable | None],
        input_dtype: DType,
        compute_dtype: DType,
        device: Any,
    ) -> None: ...
