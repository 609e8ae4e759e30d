from collections.abc import Mapping, Sequence
from typing import Any

from migx.arrays import Layout
from migx.kernels.runtime.executor import KernelPlan

class SamplingPlan(KernelPlan):
    def __init__(
        self,
        source: str,
        operands: Mapping[str, tuple[int, int, int, int, int, int]],
        layouts: Sequence[Layout],
        input_count: int,
        counts: tuple[int, int, int, int, int],
        sizes: Sequence[int],
        device: Any,
        *,
        mode: str = "linear",
        padding_mode: str = "zeros",
        align_corners: bool = False,
        fuses_offset: bool = True,
        is_planar: bool = False,
        levels: Sequence[tuple[int, int, int]] = (),
        convolution: Sequence[Any] = (),
    ) -> None: ...
