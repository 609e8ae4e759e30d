from typing import Any

from migx.kernels.runtime.executor import KernelPlan

class IouPlan(KernelPlan):
    def __init__(self, row_count: int, column_count: int, clockwise: bool, device: Any) -> None: ...
