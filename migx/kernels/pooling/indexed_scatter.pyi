from typing import Any

from migx.dtypes import DType
from migx.kernels.runtime.executor import KernelPlan

class IndexedGradientPlan(KernelPlan):
    def __init__(
        self,
        name: str,
        dy_shape: Any,
        dx_shape: Any,
        dtype: DType,
        compute_dtype: DType,
        channels_last: bool,
        within_planes: bool,
        tile_count: int,
    ) -> None: ...

class UnpoolPlan(KernelPlan):
    def __init__(
        self, name: str, input_shape: Any, shape: Any, channels_last: bool, tile_count: int, within_planes: bool = False
    ) -> None: ...
