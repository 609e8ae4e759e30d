from collections.abc import Sequence
from typing import Any

from migx.arrays import Layout
from migx.kernels.runtime.executor import KernelPlan

class RegionPlanFactory(KernelPlan):
    def __init__(
        self,
        name: str,
        kind: str,
        inputs: Sequence[Layout],
        bin_counts: Sequence[int],
        spatial_scale: float,
        device: Any,
        *,
        sampling_ratio: int = 0,
        aligned: bool = True,
        clockwise: bool = False,
        with_indices: bool = False,
        ignores_nan: bool = False,
    ) -> None: ...
