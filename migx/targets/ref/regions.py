"""Reference RoiPool, rotated and position-sensitive RoiAlign, and pasting: one bin at a time."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from migx.dtypes import Array
from migx.ops import (
    PasteMasks,
    PsRoiAlign,
    PsRoiAlignGrad,
    RoiAlignRotated,
    RoiAlignRotatedGrad,
    RoiPool,
    RoiPoolGrad,
)
from migx.targets.ref.target import register_reference


def _scale_boxes(op: Any, rois: Array) -> Array:
    """Sizes, which decide bins and sample counts, are computed in the precision of the boxes."""
    dtype = np.float32 if rois.dtype == np.float32 or rois.itemsize < 4 else np.float64
    return rois.astype(dtype) * np.array([*[op.spatial_scale] * 4, 1][: rois.shape[1]], dtype)


def _list_linear_taps(positions: Array, size: int) -> list[tuple[Array, Array]]:
    positions = np.clip(positions, 0, size - 1)
    return [(np.floor(positions).astype(int), 1 - positions % 1), (np.ceil(positions).astype(int), positions % 1)]


def _list_bins(op: Any, x: Array, rois: Array, batch_indices: Array) -> Iterator[tuple[Any, Any, Array]]:
    """Yield each bin's index in the result, that of its taps in `x`, and their weights."""
    height, width = x.shape[2:]
    for row, (box, image) in enumerate(zip(_scale_boxes(op, rois), batch_indices.tolist(), strict=True)):
        if op.kind == "rotated":
            sizes = box[2:4] if op.aligned else np.maximum(box[2:4], 1)
            rotation = np.exp(1j * np.radians(float(box[4])) * (1 if op.clockwise else -1))
            origin = complex(*box[:2]) - op.aligned * (0.5 + 0.5j) - complex(*sizes) / 2 * rotation
        else:
            sizes, rotation, origin = (box[2:] - 0.5) - (box[:2] - 0.5), 1, complex(*(box[:2] - 0.5))
        bin_width, bin_height = (sizes / np.array(op.bins[::-1], sizes.dtype)).tolist()
        counts = [
            op.sampling_ratio if op.sampling_ratio > 0 else max(math.ceil(side), 0) for side in (bin_height, bin_width)
        ]
        samples = np.indices(counts).reshape(2, -1) + 0.5
        ys, xs = samples / np.maximum(counts, 1)[:, None]
        for index, (i, j) in enumerate(np.ndindex(op.bins)):
            points = origin + ((j + xs) * bin_width + 1j * (i + ys) * bin_height) * rotation
            positions = np.array([points.imag, points.real])
            if op.kind != "rotated":  # whole boxes put samples on the limit, where torchvision's rounding decides
                values = [(i, j), (bin_height, bin_width), (origin.imag, origin.real), np.maximum(counts, 1)]
                bin_index, size, start, count = np.array(values, box.dtype)[..., None]
                positions = (bin_index * size + start) + samples.astype(box.dtype) * size / count
            points = points[((positions >= -1) & (positions <= [[height], [width]])).all(0)]
            taps = [
                (rows, columns, a * b / max(len(xs), 1))
                for rows, a in _list_linear_taps(points.imag, height)
                for columns, b in _list_linear_taps(points.real, width)
            ]
            rows, columns, weights = map(np.concatenate, zip(*taps, strict=True))
            channels = slice(None) if op.kind == "rotated" else slice(index, None, math.prod(op.bins))
            yield (row, slice(None), i, j), (image, channels, rows, columns), weights


@register_reference(RoiAlignRotated, PsRoiAlign)
def average_bins(op: Any, x: Array, rois: Array, batch_indices: Array) -> Array:
    y = np.zeros((len(rois), x.shape[1] // (1 if op.kind == "rotated" else math.prod(op.bins)), *op.bins))
    for output_index, taps, weights in _list_bins(op, x, rois, batch_indices):
        y[output_index] = (weights[:, None] * x[taps].astype(np.float64)).sum(0)
    return y


@register_reference(RoiAlignRotatedGrad, PsRoiAlignGrad)
def average_bins_grad(op: Any, dy: Array, rois: Array, batch_indices: Array, x: Array) -> Array:
    dx = np.zeros(x.shape)
    for output_index, taps, weights in _list_bins(op, x, rois, batch_indices):
        np.add.at(dx, taps, weights[:, None] * dy[output_index].astype(np.float64))
    return dx


def _find_maxima(op: Any, x: Array, rois: Array, batch_indices: Array) -> tuple[Array, Array]:
    shape, lowest = (len(rois), x.shape[1], *op.bins), np.finfo(np.float32).min
    y, indices, flat_indices = (
        np.zeros(shape),
        np.full(shape, -1),
        np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:]),
    )
    for row, (box, image) in enumerate(zip(_scale_boxes(op, rois), batch_indices.tolist(), strict=True)):
        left, top, right, bottom = (int(math.copysign(abs(value) + 0.5, value)) for value in box.tolist())
        spans = []
        for start, end, count in (top, bottom, op.bins[0]), (left, right, op.bins[1]):
            edges = np.arange(count + 1, dtype=box.dtype) * (box.dtype.type(max(end - start + 1, 1)) / count)
            spans.append(
                [
                    slice(max(start + math.floor(a), 0), max(start + math.ceil(b), 0))
                    for a, b in itertools.pairwise(edges)
                ]
            )
        for i, j in np.ndindex(op.bins):
            if (window := flat_indices[spans[0][i], spans[1][j]].ravel()).size:
                values = x[image, :, spans[0][i], spans[1][j]].reshape(x.shape[1], window.size).astype(np.float64)
                values = np.fmax(values, lowest) if op.ignores_nan else values
                y[row, :, i, j] = values.max(1)
                is_selected = values.max(1) != lowest if op.ignores_nan else True
                indices[row, :, i, j] = np.where(is_selected, window[values.argmax(1)], -1)
    return y, indices


@register_reference(RoiPool)
def roi_pool(op: RoiPool, *inputs: Array) -> Any:
    results = _find_maxima(op, *inputs)
    return results if op.with_indices else results[0]


@register_reference(RoiPoolGrad)
def roi_pool_grad(op: RoiPoolGrad, dy: Array, rois: Array, batch_indices: Array, x: Array, *given: Array) -> Array:
    indices, dx = (
        given[0] if given else _find_maxima(op, x, rois, batch_indices)[1],
        np.zeros((*x.shape[:2], math.prod(x.shape[2:]))),
    )
    is_valid = (indices >= 0) & (indices < dx.shape[2])
    rows, channels, *_ = np.nonzero(is_valid)
    np.add.at(dx, (batch_indices[rows], channels, indices[is_valid]), dy[is_valid].astype(np.float64))
    return dx.reshape(x.shape)


@register_reference(PasteMasks)
def paste_masks(op: PasteMasks, masks: Array, boxes: Array) -> Array:
    y = np.zeros((len(masks), op.height, op.width))
    for plane, mask, (left, top, right, bottom) in zip(
        y, masks.astype(np.float64), boxes.astype(np.float64), strict=True
    ):
        covered = []
        for start, end, size in (top, bottom, op.height), (left, right, op.width):
            centers = np.arange(size) + 0.5
            covered.append(np.flatnonzero((centers >= start) & (centers < end)))
            taps = _list_linear_taps((centers[covered[-1]] - start) / (end - start) * len(mask) - 0.5, len(mask))
            mask = np.sum([weights * mask[indices].T for indices, weights in taps], 0)
        plane[np.ix_(*covered)] = mask if op.threshold is None else mask > op.threshold
    return y
