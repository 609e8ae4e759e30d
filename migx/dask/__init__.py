"""Lazy sampling operators on Dask arrays. Requires the `dask` extra."""

# ruff: noqa: E402
from migx.extras import import_extra

import_extra("dask.array", "dask")

from migx.dask.functions import (
    adaptive_average_pool,
    adaptive_max_pool,
    average_pool,
    interpolate,
    lp_pool,
    max_pool,
    remap,
    roi_align,
    warp,
)

__all__ = [
    "adaptive_average_pool",
    "adaptive_max_pool",
    "average_pool",
    "interpolate",
    "lp_pool",
    "max_pool",
    "remap",
    "roi_align",
    "warp",
]
