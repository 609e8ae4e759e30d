from typing import Any

from migx.arrays import Layout
from migx.kernels.runtime.executor import KernelPlan

class PastePlan(KernelPlan):
    def __init__(self, masks: Layout, output: Layout, threshold: float | None, device: Any) -> None: ...
