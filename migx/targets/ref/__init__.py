"""Reference implementations: slow, simple NumPy in float64. They share no tables with the kernels that they test."""

from migx.targets.ref import labels, nms, pooling, preprocess, regions, resize, roialign, sampling, warp
from migx.targets.ref.target import RefTarget, register_reference

__all__ = [
    "RefTarget",
    "labels",
    "nms",
    "pooling",
    "preprocess",
    "regions",
    "register_reference",
    "resize",
    "roialign",
    "sampling",
    "warp",
]
