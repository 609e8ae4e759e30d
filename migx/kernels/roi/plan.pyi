from collections.abc import Sequence
from typing import Any

from migx.arrays import Layout
from migx.dtypes import DType
from migx.kernels.runtime.executor import KernelPlan

class RoiForwardPlanFactory(KernelPlan):
    def __init__(
        self,
        name: str,
        attributes: tuple[Any, ...],
        maps: Sequence[Layout],
        rois: Layout,
        compute_dtype: DType,
        device: Any,
        streams_output: bool,
    ) -> None: ...

class RoiBackwardPlanFactory(KernelPlan):
    def __init__(
        self,
        name: str,
        attributes: tuple[Any, ...],
        maps: Sequence[Layout],
        rois: Layout,
        compute_dtype: DType,
        device: Any,
        dy_channels_last: bool,
    ) -> None: ...
