from collections.abc import Sequence

from migx.arrays import Layout
from migx.device.device import Device
from migx.dtypes import Array, DType
from migx.kernels.runtime.executor import KernelPlan

class Launch:
    kernel_plan: KernelPlan
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    table_bytes: int
    def __init__(
        self,
        name: str,
        kernel_plan: KernelPlan,
        inputs: Sequence[Layout],
        outputs: Sequence[Layout],
        device: Device,
        storage_dtypes: Sequence[DType] | None = None,
    ) -> None: ...
    def with_output_layouts(self, outputs: Sequence[Layout]) -> Launch: ...
    def run(
        self, arrays: Sequence[Array], results: Sequence[Array] | None = None, allows_partial_write: bool = False
    ) -> Array | tuple[Array, ...]: ...
    def can_write_to(self, arrays: Sequence[Array], results: tuple[object, ...]) -> bool: ...
    def run_into(self, arrays: Sequence[Array], result: Array) -> Array: ...
    def run_on_pointers(self, addresses: list[int | None]) -> bool: ...
    def get_plan_for_values(self, arrays: Sequence[Array]) -> KernelPlan: ...
    def run_region(
        self,
        arrays: Sequence[Array],
        origin: Sequence[int],
        output_shape: Sequence[int],
        output_box: Sequence[tuple[int, int]] | None = None,
    ) -> Array | tuple[Array, ...]: ...
    def run_vertex(
        self,
        kernel_plan: KernelPlan,
        index: int,
        arrays: Sequence[Array],
        origins: Sequence[Sequence[int]],
        scratch: Array,
    ) -> None: ...
