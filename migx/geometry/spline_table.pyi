from migx.dtypes import Array
from migx.geometry.axis_table import AxisTable

def build_spline_table(
    input_size: int,
    output_size: int,
    polynomials: Array,
    border: int,
    padding: int = 0,
    transform: tuple[float, float, float] = ...,
    max_position: float = ...,
) -> AxisTable: ...
