from collections.abc import Sequence

from migx.geometry.axis_table import AxisTable
from migx.ops.resize.resize import ResizeBase
from migx.shape import Shape, Size

class AxisResize:
    def __init__(self, axis: int, output_size: int, scale: tuple[float, float]) -> None: ...
    axis: int
    output_size: int
    scale: tuple[int, int]
    roi: tuple[float, float]

def compute_axis_resizes(op: ResizeBase, input_shape: Sequence[Size]) -> list[AxisResize]: ...
def compute_resized_shape(op: ResizeBase, x: Shape) -> Shape: ...
def build_axis_tables(op: ResizeBase, shape: Sequence[int]) -> list[AxisTable | None]: ...
def compute_steps(op: ResizeBase, shape: Sequence[int]) -> list[float]: ...
