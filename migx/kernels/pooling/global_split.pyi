from migx.arrays import Layout
from migx.kernels.runtime.executor import KernelPlan

class GlobalSplitPlan(KernelPlan):
    def __init__(self, first: KernelPlan, second: KernelPlan, layout: Layout) -> None: ...
