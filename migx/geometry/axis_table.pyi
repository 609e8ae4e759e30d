class AxisTable:
    @property
    def nbytes(self) -> int: ...
    @property
    def width(self) -> int: ...
    def transposed(self) -> AxisTable: ...

def build_sliding_table(
    input_size: int,
    window_count: int,
    kernel: int,
    stride: int,
    dilation: int,
    input_dilation: int,
    padding: tuple[int, int],
    output_padding: tuple[int, int] = ...,
    divisor: str | None = None,
) -> AxisTable: ...
def build_adaptive_table(input_size: int, window_count: int, divisor: str | None = None) -> AxisTable: ...
def build_weighted_sum_table(weights: list[float]) -> AxisTable: ...
