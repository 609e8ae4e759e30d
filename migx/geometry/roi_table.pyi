from collections.abc import Sequence

from migx.constants import RoiMode
from migx.dtypes import Array

type _Taps = tuple[Array, Array, Array]

def build_roi_tables(
    corners: Sequence[float],
    shape: Sequence[int],
    bins: Sequence[int],
    scale: float,
    mode: RoiMode,
    aligned: bool,
    sampling_ratio: int,
    is_float32: bool,
) -> tuple[_Taps, _Taps]: ...
