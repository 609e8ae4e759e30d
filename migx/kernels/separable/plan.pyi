from typing import Any

from migx.kernels.runtime.executor import KernelPlan

class SeparablePlan(KernelPlan):
    def __init__(self, **options: Any) -> None: ...
    def get_input_range(self, axis: int, begin: int, end: int) -> tuple[int, int]: ...
