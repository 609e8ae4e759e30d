"""Reference RoiAlign and its gradient, computed one sample at a time."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from migx.dtypes import Array
from migx.errors import ArgumentError
from migx.ops import MultiScaleRoiAlign, MultiScaleRoiAlignGrad, RoiAlign, RoiAlign3d, RoiAlign3dGrad, RoiAlignGrad
from migx.ops.roi.base import RoiAlignBase
from migx.targets.ref.target import register_reference


class Sample(NamedTuple):
    """A sample position along one axis."""

    fraction: float  # of the bin's samples that are at this position
    corners: tuple[tuple[int, float], ...]  # (input index, weight)


class Bin(NamedTuple):
    """The samples of one bin. Each array has a row per sample, and a column per corner or a single column."""

    output_index: tuple[Any, ...]  # in the pooled tensor
    level: int
    batch_index: int
    input_indices: Array  # flat indices within a channel
    weights: Array
    fractions: Array


def _find_first(predicate: Callable[[int], bool], low: int, high: int) -> int:
    """Return the first index in [`low`, `high`) that satisfies `predicate`, or `high`. `bisect` has a size limit."""
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if predicate(middle) else (middle + 1, high)
    return low


def _compute_axis_samples(origin: Any, bin_size: Any, sample_count: int, size: int) -> list[Sample]:
    """Return the samples of a bin along an axis of `size` elements, merging samples at the same position."""
    float_type = type(origin)

    def compute_position(index: int) -> float:
        """Return the position of sample `index`. All positions beyond the same end of the map compare equal."""
        offset = (float_type(float(index)) + float_type(0.5)) * bin_size / float_type(float(sample_count))
        position = float(origin + offset)
        return -2 if position < -1 else position if position <= size else math.inf

    def find_next_position(index: int, position: float) -> int:
        return _find_first(lambda other: compute_position(other) != position, index + 1, sample_count)

    samples, index = [], 0
    while index < sample_count:
        position = compute_position(index)
        next_index = find_next_position(index, position)
        corners = ((0, 0.0), (0, 0.0))
        if -1 <= position <= size:
            position = min(max(position, 0), size - 1)
            low = int(position)
            corners = ((low, 1 - (position - low)), (min(low + 1, size - 1), position - low))
        samples.append(Sample((next_index - index) / sample_count, corners))
        index = next_index
    return samples


def _select_level(op: RoiAlignBase, box: Array) -> int:
    """Return the index of the coarsest level that the size of `box` reaches, by equation 1 of the FPN paper."""
    canonical_scale, canonical_level = op.canonical_box
    target_level = canonical_level + np.log2(np.sqrt((box[2] - box[0]) * (box[3] - box[1])) / canonical_scale) + 1e-6
    pyramid_levels = [round(-math.log2(scale)) for scale in op.scales]
    reached_levels = [level for level in pyramid_levels if level <= target_level]
    return pyramid_levels.index(max(reached_levels, default=pyramid_levels[0]))


def _iterate_bins(op: RoiAlignBase, feature_maps: Sequence[Array], rois: Array, batch_indices: Array) -> Iterator[Bin]:
    """Validate the boxes, and yield each bin that has samples."""
    rank, batch_size = len(op.bins), len(feature_maps[0])
    is_float64 = (feature_maps[0] if rois.dtype.kind in "iu" else rois).dtype.name == "float64"
    float_type = np.float64 if is_float64 else np.float32
    for row, (box, batch_index) in enumerate(zip(rois.astype(float_type), batch_indices.tolist(), strict=True)):
        if not 0 <= batch_index < batch_size:
            raise ArgumentError(
                f"{op.name}: batch_indices, row {row}: expected an index in [0, {batch_size}), got {batch_index}"
            )
        level = _select_level(op, box)
        scaled_box = box * float_type(op.scales[level]) - float_type(0.5 if op.aligned else 0)
        starts, extents = scaled_box[:rank][::-1], (scaled_box[rank:] - scaled_box[:rank])[::-1]
        if not np.isfinite(extents).all():
            raise ArgumentError(
                f"{op.name}: rois, row {row}: expected a box that is finite, once scaled too, got {box.tolist()}"
            )
        spatial_shape = feature_maps[level].shape[2:]
        if 0 in spatial_shape:
            continue
        axes = []
        for start, extent, bin_count, size in zip(starts, extents, op.bins, spatial_shape, strict=True):
            bin_size = (extent if op.aligned else max(extent, float_type(1))) / float_type(bin_count)
            sample_count = op.sampling_ratio if op.sampling_ratio > 0 else max(0, math.ceil(bin_size))
            origins = [start + float_type(index) * bin_size for index in range(bin_count)]
            axes.append([_compute_axis_samples(origin, bin_size, sample_count, size) for origin in origins])
        for bin_index in np.ndindex(*op.bins):
            axis_samples = [axis[index] for axis, index in zip(axes, bin_index, strict=True)]
            if all(axis_samples):
                grid = _build_sample_grid(axis_samples, spatial_shape)
                yield Bin((row, slice(None), *bin_index), level, batch_index, *grid)


def _build_sample_grid(axis_samples: list[list[Sample]], spatial_shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """Return the `input_indices`, `weights` and `fractions` of a `Bin`, from its samples along each axis."""
    strides = [math.prod(spatial_shape[axis + 1 :]) for axis in range(len(spatial_shape))]
    input_indices, weights, fractions = [], [], []
    for samples in itertools.product(*axis_samples):
        corners = list(itertools.product(*(sample.corners for sample in samples)))
        input_indices.append(
            [sum(index * strides[axis] for axis, (index, _) in enumerate(corner)) for corner in corners]
        )
        weights.append([math.prod(weight for _, weight in corner) for corner in corners])
        fractions.append([math.prod(sample.fraction for sample in samples)])
    return np.array(input_indices), np.array(weights), np.array(fractions)


def _compute_coefficients(mode: str, planes: Array, bin: Bin) -> Array:
    """Return the derivative of the bin's value with respect to each corner, as (channels, samples, corners)."""
    if mode == "avg":
        return np.broadcast_to(bin.weights * bin.fractions, (len(planes), *bin.weights.shape))
    terms = _multiply_weights(bin.weights, planes[:, bin.input_indices])
    if mode == "max":
        argmax = terms.reshape(len(planes), bin.weights.size).argmax(axis=1)
        is_selected = argmax[:, None, None] == np.arange(bin.weights.size).reshape(bin.weights.shape)
    else:
        is_selected = terms.sum(axis=2).argmax(axis=1)[:, None, None] == np.arange(len(bin.weights))[:, None]
    return bin.weights * is_selected


def _multiply_weights(weights: Array, values: Array) -> Array:
    """Return `weights * values`, with 0 wherever the weight is 0, even if the value is NaN."""
    return np.where(weights != 0, weights * values, 0)


def _flatten_planes(array: Array) -> Array:
    return array.astype(np.float64).reshape(*array.shape[:2], math.prod(array.shape[2:]))


@register_reference(RoiAlign, RoiAlign3d, MultiScaleRoiAlign)
def roi_align(op: RoiAlignBase, *args: Array) -> Array:
    *feature_maps, rois, batch_indices = args
    flat_maps = [_flatten_planes(x) for x in feature_maps]
    y = np.zeros((len(rois), feature_maps[0].shape[1], *op.bins))
    for bin in _iterate_bins(op, feature_maps, rois, batch_indices):
        planes = flat_maps[bin.level][bin.batch_index]
        coefficients = _compute_coefficients(op.mode, planes, bin)
        y[bin.output_index] = _multiply_weights(coefficients, planes[:, bin.input_indices]).sum(axis=(1, 2))
    return y


@register_reference(RoiAlignGrad, RoiAlign3dGrad, MultiScaleRoiAlignGrad)
def roi_align_grad(
    op: RoiAlignBase, dy: Array, rois: Array, batch_indices: Array, *feature_maps: Array
) -> tuple[Array, ...]:
    flat_maps = [_flatten_planes(x) for x in feature_maps]
    gradients = [np.zeros(x.shape) for x in flat_maps]
    for bin in _iterate_bins(op, feature_maps, rois, batch_indices):
        coefficients = _compute_coefficients(op.mode, flat_maps[bin.level][bin.batch_index], bin)
        terms = _multiply_weights(coefficients, dy[bin.output_index].astype(np.float64)[:, None, None])
        np.add.at(gradients[bin.level][bin.batch_index].T, bin.input_indices, terms.transpose(1, 2, 0))
    return tuple(dx.reshape(x.shape) for dx, x in zip(gradients, feature_maps, strict=True))
