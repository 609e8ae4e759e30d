from collections.abc import Sequence
from typing import Any

from migx.arrays import Layout
from migx.dtypes import Array
from migx.kernels.runtime.executor import KernelPlan

class WarpPlan(KernelPlan):
    def __init__(
        self,
        name: str,
        source: str,
        inputs: Sequence[Layout],
        output: Layout,
        axes: Sequence[int],
        input_order: Sequence[int],
        output_order: Sequence[int],
        polynomials: Array,
        border: int,
        border_values: tuple[bytes, bytes],
        device: Any,
        padding: int,
        subpixel_count: int,
        rounds_like_scipy: bool,
    ) -> None: ...
    def get_input_range(self, axis: int, low: float, high: float, channel_count: int) -> tuple[int, int]: ...
