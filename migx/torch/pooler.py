"""A drop-in replacement for torchvision's `MultiScaleRoIAlign`."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import ops
from torchvision.ops.poolers import _setup_scales

from migx.dtypes import Array
from migx.errors import Error
from migx.torch.fallback import FLOAT_DTYPES, FULL_PRECISION_DTYPES
from migx.torch.functional import multiscale_roi_align
from migx.torch.operators.calls import are_eager_cpu_tensors
from migx.torch.tensor_launch import CPU, view_as_numpy

LEVEL_EPSILON = 1e-6  # torchvision adds this to a level before rounding it down
LEVEL_TOLERANCE = 7e-7  # the float32 rounding error of that sum
OUT_OF_BOUNDS_COORDINATE = -1e18  # a box at this coordinate yields zeros and no gradient


class MultiScaleRoIAlign(ops.MultiScaleRoIAlign):  # type: ignore[misc]
    """torchvision's `MultiScaleRoIAlign`, with the same arguments and results, pooling all levels in one kernel call.

    It falls back to torchvision's implementation wherever the results could differ, such as for levels of mixed dtypes,
    and under `torch.compile` and `torch.export`.
    """

    scales: list[float] | None
    map_levels: Any

    def forward(self, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: list[tuple[int, int]]) -> Tensor:
        """Return the pooled features of all boxes, of shape `(box count, channels, *output_size)`.

        `x` holds the feature maps by name. For each image, `boxes` holds a tensor of `(x1, y1, x2, y2)` rows, and
        `image_shapes` its height and width, from which the first call infers the levels' scales.
        """
        levels = [level for name, level in x.items() if name in self.featmap_names]
        if self.scales is None or self.map_levels is None:
            self.scales, self.map_levels = _setup_scales(
                levels, image_shapes, self.canonical_scale, self.canonical_level
            )
        if are_eager_cpu_tensors([*levels, *boxes]) and _is_supported(levels, self.scales, boxes):
            with contextlib.suppress(Error):
                if (result := self._pool_levels(levels, self.scales, boxes)) is not None:
                    return result
        return super().forward(x, boxes, image_shapes)

    def _pool_levels(self, levels: Sequence[Tensor], scales: Sequence[float], boxes: Sequence[Tensor]) -> Tensor | None:
        """Return None for unsupported boxes, including any whose level depends on float32 rounding."""
        rois = torch.cat(list(boxes))
        if not rois.numel() or rois.shape[1] != 4 or not rois.is_contiguous():
            return None
        corners = view_as_numpy(rois)
        is_skipped = ~np.isfinite(corners).all(axis=1)
        if len(levels) > 1:
            box_levels = self._compute_levels(corners)
            with np.errstate(invalid="ignore"):
                if (abs(box_levels - np.rint(box_levels)) < LEVEL_TOLERANCE).any():
                    return None
            is_skipped |= np.isnan(box_levels)  # torchvision assigns no level to a box of negative area
        corners[is_skipped] = OUT_OF_BOUNDS_COORDINATE
        batch_indices = torch.cat(
            [torch.full((len(image_boxes),), batch_index, device=CPU) for batch_index, image_boxes in enumerate(boxes)]
        )
        options = {"canonical_scale": self.map_levels.s0, "canonical_level": self.map_levels.lvl0}
        is_contiguous = all(level.is_contiguous() and level.stride(1) != 1 for level in levels)
        maps = levels if is_contiguous else list(map(_request_contiguous_gradient, levels))
        result = multiscale_roi_align(
            maps, rois, batch_indices, self.output_size, scales, self.sampling_ratio, **options
        )
        return result.clone(memory_format=torch.contiguous_format) if result.stride(1) == 1 else result

    def _compute_levels(self, corners: Array) -> Array:
        """Return each box's level by equation 1 of the FPN paper, before rounding down."""
        with np.errstate(all="ignore"):
            box_sizes = np.sqrt((corners[:, 2] - corners[:, 0]) * (corners[:, 3] - corners[:, 1]))
            return self.map_levels.lvl0 + np.log2(box_sizes / self.map_levels.s0, dtype=np.float64) + LEVEL_EPSILON


def _is_supported(levels: Sequence[Tensor], scales: Sequence[float], boxes: Sequence[Tensor]) -> bool:
    # torchvision numbers the levels as the paper does only if each scale is half the previous one, or all are equal.
    scale_ratios = {finer / coarser for finer, coarser in itertools.pairwise(scales)}
    if scale_ratios not in (set(), {1}, {2}) or len(scales) != len(levels):
        return False
    if any(level.ndim != 4 for level in levels) or any(image_boxes.ndim != 2 for image_boxes in boxes):
        return False
    level_dtypes, box_dtypes = {level.dtype for level in levels}, {image_boxes.dtype for image_boxes in boxes}
    if torch.is_autocast_enabled("cpu"):  # torchvision then computes in float32
        return (
            box_dtypes == {torch.float32}
            and len(level_dtypes) == 1
            and level_dtypes <= {*FLOAT_DTYPES} - {torch.float64}
        )
    return len(level_dtypes) == 1 and level_dtypes == box_dtypes <= set(FULL_PRECISION_DTYPES)


def _request_contiguous_gradient(level: Tensor) -> Tensor:
    """Return a view of `level` whose gradient is contiguous, as torchvision's is for every memory format."""
    if not (level.requires_grad and torch.is_grad_enabled()):
        return level
    view = level.view_as(level)
    view.register_hook(lambda gradient: gradient.clone(memory_format=torch.contiguous_format))  # type: ignore[no-untyped-call]
    return view
