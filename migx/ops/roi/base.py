"""The base class of the RoiAlign operators, and the kernel parameters that `forward` and `backward` use."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from migx.arrays import Layout, ensure_dense_axes, get_axis_order
from migx.constants import RoiMode
from migx.dtypes import (
    FLOAT32,
    FLOAT_DTYPES,
    INT32_MAX,
    INTEGER_DTYPES,
    NUMERIC_DTYPES,
    Array,
)
from migx.machine import get_cache_bytes
from migx.ops.attributes import attribute, choice, integer
from migx.ops.tiled import TiledOperation
from migx.shape import Shape, ShapeChecks

MODES = {"avg": RoiMode.AVERAGE, "max": RoiMode.MAX_CORNER, "max_interpolated": RoiMode.MAX_SAMPLE}
MAX_SAMPLING_RATIO = 1024

check_bin_count = integer(1, 1 << 20)


@dataclass(frozen=True, kw_only=True)
class RoiAlignBase(TiledOperation):
    """The attributes and shape inference common to all RoiAlign operators."""

    has_data_dependent_plan: ClassVar[bool] = True

    # half_pixel shifts the scaled box by -0.5; output_half_pixel does not, but clamps each side to at least 1.
    coordinate_transformation_mode: str = attribute("half_pixel", choice("half_pixel", "output_half_pixel"))
    mode: str = attribute("avg", choice(*MODES))
    output_height: int = attribute(1, check_bin_count)
    output_width: int = attribute(1, check_bin_count)
    # Samples per bin and axis. With 0 or less, the count depends on the size of each box.
    sampling_ratio: int = attribute(0, integer(-INT32_MAX, MAX_SAMPLING_RATIO))

    @functools.cached_property
    def bins(self) -> tuple[int, ...]:
        """The bin count of a box along each spatial axis."""
        return self.output_height, self.output_width

    @property
    @abstractmethod
    def scales(self) -> tuple[float, ...]:
        """For each feature map, the factor from box coordinates to map coordinates."""

    @property
    def canonical_box(self) -> tuple[float, int]:
        """The side length and pyramid level of the reference box that determines the levels of all boxes."""
        return 1.0, 0

    @property
    def aligned(self) -> bool:
        """Whether the scaled boxes are shifted by half a pixel, as with torchvision's `aligned`."""
        return self.coordinate_transformation_mode == "half_pixel"

    @functools.cached_property
    def feature_map_names(self) -> list[str]:
        """The input names of the feature maps, for shape checks."""
        return ["x"] if len(self.scales) == 1 else [f"level{level}" for level in range(len(self.scales))]

    @functools.cached_property
    def _feature_map_patterns(self) -> list[tuple[str, ...]]:
        """The arguments of `ShapeChecks.lens` for each feature map: its name, then its symbolic sizes."""
        return [
            (name, "N", "C", *(f"{axis_name}{level or ''}" for axis_name in "DHW"[-len(self.bins) :]))
            for level, name in enumerate(self.feature_map_names)
        ]

    def compute_pooled_shape(self, check: ShapeChecks, dtypes: Sequence[str] = FLOAT_DTYPES) -> Shape:
        """Validate the feature maps, rois and batch_indices of `check`, and return the forward result's shape."""
        first_name, bins = self.feature_map_names[0], self.bins
        for pattern in self._feature_map_patterns:
            name = pattern[0]
            check.lens(*pattern).dtype(name, dtypes).same_dtype(name, first_name).plane_limit(name, INT32_MAX)
        check.lens("rois", "R", 2 * len(bins)).dtype("rois", NUMERIC_DTYPES)
        check.lens("batch_indices", "R").dtype("batch_indices", INTEGER_DTYPES)
        x = check[first_name]
        return Shape(x.dtype, (check["rois"].lens[0], x.lens[1], *bins))

    @functools.cached_property
    def plan_attributes(self) -> tuple[Any, ...]:
        """The attributes that `RoiPlanFactory` takes."""
        return self.bins, self.scales, *self.canonical_box, int(MODES[self.mode]), self.aligned, self.sampling_ratio


def should_stream_stores(output: Layout) -> bool:
    """Return whether to bypass the caches, because the consumer of `output` would not find it there anyway."""
    return 2 * output.nbytes > get_cache_bytes(3) and output.dtype.itemsize > 2


def ensure_feature_map_layouts(feature_maps: Sequence[Array]) -> list[Array]:
    """Return `feature_maps`, copying each that lacks dense rows in the axis order of the first."""
    axis_order = get_axis_order(feature_maps[0])
    return [ensure_dense_axes(array, axis_order, 2 if axis_order[-1] == 1 else 1) for array in feature_maps]


def ensure_roi_dtype(rois: Array) -> Array:
    """Return `rois`, with 16-bit floats converted to float32."""
    return rois.astype(FLOAT32) if rois.dtype.itemsize == 2 and rois.dtype.kind not in "iu" else rois
