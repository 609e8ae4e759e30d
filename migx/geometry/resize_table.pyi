from migx.geometry.axis_table import AxisTable

def build_resize_table(
    input_size: int,
    output_size: int,
    scale: tuple[float, float],
    coordinate_mode: str,
    filter: str,
    antialias: bool = False,
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    roi: tuple[float, float] = ...,
    is_float32: bool = False,
    rounds_before_offset: bool = False,
    *,
    first_output: int = 0,
    always_stores: bool = False,
) -> AxisTable | None: ...
def clear_resize_tables() -> None: ...
