"""The CPU's assignment of boxes to pyramid levels, as thresholds on the area: a GPU's `log2` rounds differently."""

import bisect
import functools

import numpy as np

from migx.dtypes import Array, DType
from migx.ops import MultiScaleRoiAlign


@functools.lru_cache(maxsize=64)
def find_min_areas(scales: tuple[float, ...], canonical_box: tuple[float, int], dtype: DType) -> Array:
    """Return for each level the least area of `dtype` that selects it or a later one, or NaN if none does."""
    op = MultiScaleRoiAlign(
        spatial_scales=scales, canonical_scale=canonical_box[0], canonical_level=canonical_box[1], sampling_ratio=1
    )
    feature_maps, bits_dtype = [np.zeros((1, 1, 1, 1), dtype)] * len(scales), f"i{dtype.itemsize}"

    def select_level(area_bits: int) -> int:
        rois = np.array([[0, 0, 0, 1]], dtype)
        rois.view(bits_dtype)[0, 2] = area_bits
        return op.plan([*feature_maps, rois, np.zeros(1, int)]).vertices[0].level

    # Positive floats have the order of their bits. Below this limit, a box is finite once scaled too.
    all_bits = range(np.array(np.finfo(dtype).max / max(1, 2 * scales[0]), dtype).view(bits_dtype).item())
    bits = np.array([0, *(bisect.bisect_left(all_bits, level, key=select_level) for level in range(1, len(scales)))])
    return np.where(bits < len(all_bits), bits.astype(bits_dtype).view(dtype), np.nan)
