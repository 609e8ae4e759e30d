"""Reference point sampling: each tap is padded and checked by itself, with no windows."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from migx.dtypes import Array
from migx.ops import (
    DeformableAttention,
    DeformableAttentionGrad,
    DeformColumns,
    DeformColumnsGrad,
    GridSample,
    GridSampleGrad,
)
from migx.targets.ref.target import register_reference

CUBIC_COEFFICIENT = -0.75


def _apply_padding(x: Array, size: int, padding_mode: str, align_corners: bool) -> tuple[Array, Array]:
    """Return the padded positions and their derivatives."""
    slope = np.ones_like(x)
    if padding_mode == "zeros":
        return x, slope
    if padding_mode == "reflection":
        low, length = (0, max(size - 1, 0.5)) if align_corners else (-0.5, size)
        phase = np.abs(x - low) % (2 * length)
        slope = np.where((x < low) == (phase > length), 1.0, -1.0)
        x = low + np.minimum(phase, 2 * length - phase)
    return np.clip(x, 0, size - 1), np.where((x > 0) & (x < size - 1), slope, 0)


def evaluate_cubic(distance: Array) -> tuple[Array, Array]:
    a, x = CUBIC_COEFFICIENT, np.abs(distance)
    weight = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, a * (x - 1) * (x - 2) ** 2)
    return weight, np.sign(distance) * np.where(x <= 1, (3 * (a + 2) * x - 2 * (a + 3)) * x, a * (x - 2) * (3 * x - 4))


def _list_axis_taps(x: Array, size: int, mode: str, *padding: Any) -> list[tuple[Array, Array, Array]]:
    """Return each tap's indices, weights and slopes. A position that is not finite has NaN weights."""
    taps: list[Any] = []
    if mode == "cubic":
        for k in range(-1, 3):
            taps.append((_apply_padding(np.floor(x) + k, size, *padding)[0], *evaluate_cubic(x - np.floor(x) - k)))
    else:
        x, slope = _apply_padding(x, size, *padding)
        below = np.floor(x)
        taps = [(below, 1 - (x - below), -slope), (below + 1, x - below, slope)]
        taps = taps if mode == "linear" else [(np.rint(x), 1 + 0 * x, 0 * slope)]
    results = []
    for index, weight, slope in taps:
        is_inside = (index >= 0) & (index < size)
        weight = np.where(is_inside, weight, 0) + 0 * x
        results.append((np.where(is_inside, index, 0).astype(np.int64), weight, np.where(is_inside, slope, 0)))
    return results


def _multiply(weight: Array, x: Array) -> Array:
    return np.where(weight == 0, 0, weight * x)


def _list_corners(image: Array, positions: Sequence[Array], *rule: Any) -> Iterator[tuple[Any, Array, list[Array]]]:
    """Yield each corner's index into `image`, `(..., C)`, its weight, and that weight's derivative along each axis."""
    axes = [_list_axis_taps(x, size, *rule) for x, size in zip(positions, image.shape, strict=False)]
    for taps in itertools.product(*axes):
        indices, weights, slopes = zip(*taps, strict=True)
        derivatives = [np.prod([*weights[:axis], slope, *weights[axis + 1 :]], 0) for axis, slope in enumerate(slopes)]
        yield indices, np.prod(weights, 0), derivatives


def _sample(image: Array, positions: Sequence[Array], *rule: Any) -> Array:
    """Return `(..., C)` samples of `image`. `positions` has one array for each of its spatial axes, in their order."""
    corners = _list_corners(image, positions, *rule)
    return np.sum([_multiply(weight[..., None], image[index]) for index, weight, _ in corners], 0)


def _differentiate(dy: Array, image: Array, positions: Sequence[Array], *rule: Any) -> tuple[Array, Array]:
    """Return the gradient of `image`, and those of `positions` along a new last axis."""
    image_gradient, position_gradient = np.zeros(image.shape), np.zeros((*positions[0].shape, len(positions)))
    for index, weight, derivatives in _list_corners(image, positions, *rule):
        np.add.at(image_gradient, index, _multiply(weight[..., None], dy))
        position_gradient += _multiply(np.stack(derivatives, -1), (dy * image[index]).sum(-1, keepdims=True))
    return image_gradient, position_gradient


def _project_samples(dy: Array, image: Array, positions: Sequence[Array], *rule: Any) -> Array:
    """Return the product of each sample with its `dy`, summed over channels: the gradient of a factor of the sample."""
    corners = _list_corners(image, positions, *rule)
    return np.sum([_multiply(weight, (dy * image[index]).sum(-1)) for index, weight, _ in corners], 0)


def _convert_grid(op: GridSample | GridSampleGrad, x: Array, grid: Array) -> tuple[list[Array], Array]:
    """Return the positions of one image's `grid`, and the pixels per unit of each of its components."""
    scales = (np.array(x.shape[:1:-1]) - op.align_corners) / 2
    return list(np.moveaxis((grid + 1.0) * scales - (0 if op.align_corners else 0.5), -1, 0)[::-1]), scales


def _as_pixels(image: Array) -> Array:
    return np.moveaxis(image, 0, -1).astype(np.float64)


@register_reference(GridSample)
def grid_sample(op: GridSample, x: Array, grid: Array) -> Array:
    rule, grid = (op.mode, op.padding_mode, op.align_corners), grid.astype(np.float64)
    samples = [_sample(_as_pixels(x[n]), _convert_grid(op, x, grid[n])[0], *rule) for n in range(len(x))]
    return np.moveaxis(np.stack(samples), -1, 1)


@register_reference(GridSampleGrad)
def grid_sample_grad(op: GridSampleGrad, dy: Array, x: Array, grid: Array) -> Any:
    dx, dgrid = np.zeros(x.shape), np.zeros(grid.shape)
    for n in range(len(x)):
        positions, scales = _convert_grid(op, x, grid[n].astype(np.float64))
        rule = op.mode, op.padding_mode, op.align_corners
        image_gradient, position_gradient = _differentiate(_as_pixels(dy[n]), _as_pixels(x[n]), positions, *rule)
        dx[n], dgrid[n] = np.moveaxis(image_gradient, -1, 0), position_gradient[..., ::-1] * scales
    return {"both": (dx, dgrid), "t": dx, "grid": dgrid}[op.wrt]


LINEAR = "linear", "zeros", False


def _list_levels(op: Any, value: Array, locations: Array) -> Iterator[tuple[Any, Any, Array, list[Array]]]:
    """For each image, head and level, yield indices into the value and the flattened points, a map, and positions."""
    counts = op.point_counts or locations.shape[-2:-1] * len(op.level_sizes)
    points = locations.reshape(*locations.shape[:3], sum(counts), 2).astype(np.float64)
    for n, head in np.ndindex(len(value), value.shape[2]):
        first_pixel = first_point = 0
        for (height, width), count in zip(op.level_sizes, counts, strict=True):
            pixels = n, slice(first_pixel, first_pixel + height * width), head
            index = n, slice(None), head, slice(first_point, first_point + count)
            positions = [points[index][..., 1] * height - 0.5, points[index][..., 0] * width - 0.5]
            yield pixels, index, value[pixels].reshape(height, width, value.shape[3]).astype(np.float64), positions
            first_pixel, first_point = first_pixel + height * width, first_point + count


def _flatten_points(weights: Array) -> Array:
    return weights.reshape(*weights.shape[:3], np.prod(weights.shape[3:], dtype=int)).astype(np.float64)


@register_reference(DeformableAttention)
def deformable_attention(op: DeformableAttention, value: Array, locations: Array, weights: Array) -> Array:
    y, weights = np.zeros((*weights.shape[:3], value.shape[3])), _flatten_points(weights)
    for _, index, image, positions in _list_levels(op, value, locations):
        y[index[:3]] += _multiply(weights[index][..., None], _sample(image, positions, *LINEAR)).sum(1)
    return y.reshape(*y.shape[:2], -1)


@register_reference(DeformableAttentionGrad)
def deformable_attention_grad(
    op: DeformableAttentionGrad, dy: Array, value: Array, locations: Array, weights: Array
) -> Any:
    dy, scales = dy.reshape(*weights.shape[:3], 1, value.shape[3]).astype(np.float64), _flatten_points(weights)
    dvalue, dlocations, dweights = np.zeros(value.shape), np.zeros((*scales.shape, 2)), np.zeros(scales.shape)
    for pixels, index, image, positions in _list_levels(op, value, locations):
        gradient = dy[index[:3]]
        image_gradient, position_gradient = _differentiate(
            gradient * scales[index][..., None], image, positions, *LINEAR
        )
        dvalue[pixels] = image_gradient.reshape(dvalue[pixels].shape)
        dlocations[index] = position_gradient[..., ::-1] * image.shape[1::-1]
        dweights[index] = _project_samples(gradient, image, positions, *LINEAR)
    return dvalue, dlocations.reshape(locations.shape), dweights.reshape(weights.shape)


def _list_kernel_taps(op: Any, x: Array, offset: Array) -> Iterator[tuple[Any, Any, int, Array, list[Array]]]:
    """For each image, group and tap, yield indices into x and the columns, its mask channel, its map and positions."""
    group_size, tap_count = x.shape[1] // op.offset_groups, np.prod(op.kernel_shape)
    for n, group, tap in np.ndindex(len(x), op.offset_groups, tap_count):
        channels, slot = slice(group * group_size, (group + 1) * group_size), group * tap_count + tap
        positions = [
            op.origin[axis] + outputs * op.strides[axis] + k * op.dilations[axis] + offset[n, 2 * slot + axis]
            for axis, (outputs, k) in enumerate(
                zip(np.indices(offset.shape[2:], np.float64), divmod(tap, op.kernel_shape[1]), strict=True)
            )
        ]
        yield (n, channels), (n, slice(None), slice(None), tap, channels), slot, _as_pixels(x[n, channels]), positions


@register_reference(DeformColumns)
def deform_columns(op: DeformColumns, x: Array, offset: Array, mask: Array | None = None) -> Array:
    columns = np.zeros((len(x), *offset.shape[2:], np.prod(op.kernel_shape), x.shape[1]))
    for _, index, slot, image, positions in _list_kernel_taps(op, x, offset.astype(np.float64)):
        scale = np.ones(1) if mask is None else mask[index[0], slot, ..., None].astype(np.float64)
        columns[index] = _multiply(scale, _sample(image, positions, *LINEAR))
    return columns


@register_reference(DeformColumnsGrad)
def deform_columns_grad(
    op: DeformColumnsGrad, dy: Array, initial: Array, x: Array, offset: Array, *masks: Array
) -> Any:
    dx, doffset, dy = initial.astype(np.float64), np.zeros(offset.shape), dy.astype(np.float64)
    dmask = np.zeros(offset[:, ::2].shape)
    for planes, index, slot, image, positions in _list_kernel_taps(op, x, offset.astype(np.float64)):
        n = index[0]
        scale = masks[0][n, slot, ..., None].astype(np.float64) if masks else 1
        image_gradient, position_gradient = _differentiate(dy[index] * scale, image, positions, *LINEAR)
        dx[planes] += np.moveaxis(image_gradient, -1, 0)
        doffset[n, 2 * slot : 2 * slot + 2] = np.moveaxis(position_gradient, -1, 0)
        dmask[n, slot] = _project_samples(dy[index], image, positions, *LINEAR)
    return (dx, doffset, dmask)[: 2 + len(masks)]
