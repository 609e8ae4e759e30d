from collections.abc import Sequence
from typing import Any

from migx.arrays import Layout
from migx.device import Device
from migx.device.launch import Launch
from migx.dtypes import DType
from migx.geometry.axis_table import AxisTable
from migx.kernels.separable.plan import SeparablePlan
from migx.shape import Shape

type Tables = Sequence[AxisTable | None]

def select_compute_dtype(dtype: DType, use_float64: bool = False) -> DType: ...
def encode_element(value: float, dtype: DType) -> bytes: ...
def create_separable_launch(
    name: str,
    inputs: Sequence[Layout],
    output_shapes: Sequence[Shape],
    axis_order: Sequence[int],
    tables: Tables,
    reduction: str,
    device: Device,
    empty_value: bytes = b"",
    storage_dtype: DType | None = None,
    reduced_shape: Sequence[int] | None = None,
    *,
    compute_dtype: DType | None = None,
    index_strides: Sequence[int] | None = None,
    power: int = 0,
    plan_class: type[SeparablePlan] = ...,
    **plan_options: Any,
) -> Launch: ...
def transpose_tables(tables: Tables) -> Tables: ...
