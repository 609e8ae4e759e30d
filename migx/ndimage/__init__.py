"""Drop-in replacements for the interpolation functions of `scipy.ndimage`. SciPy need not be installed."""

from migx.ndimage.functions import (
    affine_transform,
    map_coordinates,
    rotate,
    shift,
    spline_filter,
    spline_filter1d,
    zoom,
)

__all__ = ["affine_transform", "map_coordinates", "rotate", "shift", "spline_filter", "spline_filter1d", "zoom"]
