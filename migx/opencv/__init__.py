"""Drop-in replacements for OpenCV's resizing and warps, with its flags. OpenCV need not be installed."""

from migx.opencv.flags import (
    ALGO_HINT_ACCURATE,
    ALGO_HINT_APPROX,
    ALGO_HINT_DEFAULT,
    BORDER_CONSTANT,
    BORDER_DEFAULT,
    BORDER_REFLECT,
    BORDER_REFLECT101,
    BORDER_REFLECT_101,
    BORDER_REPLICATE,
    BORDER_TRANSPARENT,
    BORDER_WRAP,
    INTER_AREA,
    INTER_CUBIC,
    INTER_LANCZOS4,
    INTER_LINEAR,
    INTER_LINEAR_EXACT,
    INTER_NEAREST,
    INTER_NEAREST_EXACT,
    WARP_FILL_OUTLIERS,
    WARP_INVERSE_MAP,
    WARP_RELATIVE_MAP,
)  # fmt: skip
from migx.opencv.resizing import resize
from migx.opencv.warps import getRotationMatrix2D, remap, warpAffine, warpPerspective

__all__ = [
    "ALGO_HINT_ACCURATE", "ALGO_HINT_APPROX", "ALGO_HINT_DEFAULT", "BORDER_CONSTANT", "BORDER_DEFAULT", "BORDER_REFLECT",
    "BORDER_REFLECT101", "BORDER_REFLECT_101", "BORDER_REPLICATE", "BORDER_TRANSPARENT", "BORDER_WRAP", "INTER_AREA",
    "INTER_CUBIC", "INTER_LANCZOS4", "INTER_LINEAR", "INTER_LINEAR_EXACT", "INTER_NEAREST", "INTER_NEAREST_EXACT",
    "WARP_FILL_OUTLIERS", "WARP_INVERSE_MAP", "WARP_RELATIVE_MAP", "getRotationMatrix2D", "remap", "resize", "warpAffine",
    "warpPerspective",
]  # fmt: skip
