from collections.abc import Sequence
from typing import Any

from migx.arrays import Layout
from migx.dtypes import Array
from migx.kernels.image.taps import ImageFilter
from migx.kernels.runtime.executor import KernelPlan

class ImagePlan(KernelPlan): ...

class ResizeUint8Plan(ImagePlan):
    def __init__(
        self,
        image_filter: ImageFilter,
        first_axis: int,
        second_axis: int,
        output_shape: Sequence[int],
        axis_order: Sequence[int],
        device: Any,
        clips_intermediate: bool,
    ) -> None: ...
    def get_input_range(self, axis: int, begin: int, end: int) -> tuple[int, int]: ...

class PreprocessPlan(ImagePlan):
    def __init__(
        self,
        images: list[tuple[Array, ImageFilter, int, int, bool]],
        base: Array | None,
        output: Layout,
        coefficients: Array,
        swaps_channels: bool,
        device: Any,
    ) -> None: ...
    @property
    def has_relative_addresses(self) -> bool: ...
