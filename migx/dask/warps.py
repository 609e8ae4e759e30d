"""Warps on Dask arrays. Each task reads the bounding box of its chunk's positions, and runs the global call on it."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.core import Array as DaskArray
from dask.array.core import normalize_chunks
from dask.array.wrap import empty
from dask.base import compute, tokenize
from dask.delayed import delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from dask.utils import parse_bytes

from migx.dask.query_planning import as_graph_array
from migx.dask.source import Box, InputArray, get_box_shape, get_global_launch
from migx.dtypes import FLOAT64, Array
from migx.ir import Instruction
from migx.ops import PadBorders, SplineFilter
from migx.shape import Shape

Stage = tuple[Any, list[Shape]]  # an operator, and the shapes of its inputs
MAX_WHOLE_CHANNELS = 4  # up to this many channels have a loop of their own, so tasks do not split them
MIN_TASK_LENGTH = 16


def warp_array(instruction: Instruction, array: DaskArray) -> DaskArray:
    """Return the lazy result of the warp `instruction`, whose matrix is a literal, on `array`.

    Chunks follow the input's, with twice its lengths for a Zarr array, whose chunks each task reads by itself.
    The longest length is then halved while that shrinks an input box that exceeds Dask's `array.chunk-size`.
    """
    matrix = np.ascontiguousarray(instruction.inputs[1].op.value, FLOAT64)  # type: ignore[union-attr]
    plan = _WarpTasks(instruction, array, Shape.of(matrix))
    if not all(plan.shape.lens):
        return empty(plan.shape.lens, dtype=plan.shape.dtype)
    get_global_launch(*plan.stages[-1]).get_plan_for_values([np.empty(()), matrix])  # validates the matrix
    lengths = plan.select_chunk_lengths(1 if plan.source.store is None else 2)
    sizes = [math.inf] * len(lengths)  # of the largest box in bytes, after each step
    while True:
        chunks = plan.make_chunks([(length,) for length in lengths])
        boxes = {
            index: plan.trace_boxes(box, _bound_positions(matrix, box, plan.axes)) for index, box in _list_boxes(chunks)
        }
        sizes.append(array.itemsize * max(math.prod(get_box_shape(stages[0])) for stages in boxes.values()))
        is_shrinking = sizes[-1] <= 0.75 * sizes[-1 - len(lengths)]
        if sizes[-1] <= plan.max_bytes or not is_shrinking or max(lengths) <= MIN_TASK_LENGTH:
            break
        lengths[lengths.index(max(lengths))] = (max(lengths) + 1) // 2
    name = f"warp-{tokenize(repr(plan.stages), array.name, matrix, chunks)}"
    tasks = {}
    for index, stage_boxes in boxes.items():
        kernel = functools.partial(_run_stages, plan.stages, stage_boxes, matrix)
        tasks[name, *index] = plan.source.create_task((name, *index), kernel, stage_boxes[0])
    return DaskArray(plan.source.create_graph(name, tasks), name, chunks, plan.shape.dtype)


def remap_array(instruction: Instruction, array: DaskArray, coordinates: Any) -> DaskArray:
    """Return the lazy result of the remap `instruction`. Its chunks are those of lazy `coordinates`."""
    plan = _WarpTasks(instruction, array, instruction.inputs[1].tensor_shape)
    if not all(plan.shape.lens):
        return empty(plan.shape.lens, dtype=plan.shape.dtype)
    if not isinstance(coordinates, da.Array):
        coordinates = da.from_array(coordinates, (-1, *plan.select_chunk_lengths(1)))
    coordinates = as_graph_array(
        coordinates.rechunk((-1, *[tuple(filter(None, lengths)) for lengths in coordinates.chunks[1:]]))
    )
    chunk_bounds = compute(*map(delayed(_bound_coordinates), coordinates.to_delayed().flat))
    bounds = dict(zip(np.ndindex(coordinates.numblocks[1:]), chunk_bounds, strict=True))
    name, tasks = f"remap-{tokenize(repr(plan.stages), array.name, coordinates.name)}", {}
    chunks = plan.make_chunks(coordinates.chunks[1:])
    for index, box in _list_boxes(chunks):
        map_index = tuple(index[axis] for axis in plan.axes)
        *boxes, _ = plan.trace_boxes(box, bounds[map_index])
        # The positions are absolute, so the chunk is a whole result along the spatial axes.
        boxes.append(
            tuple((0, end - begin) if axis in plan.axes else (begin, end) for axis, (begin, end) in enumerate(box))
        )
        read = plan.source.create_task(None, _pair_with_origin, boxes[0])
        kernel = functools.partial(_remap_region, plan.stages, boxes)
        tasks[name, *index] = Task((name, *index), kernel, read, TaskRef((coordinates.name, 0, *map_index)))
    graph = HighLevelGraph.merge(plan.source.create_graph(name, tasks), coordinates.dask)
    graph.dependencies[name] = {*graph.dependencies[name], coordinates.name}  # type: ignore[index]
    return DaskArray(graph, name, chunks, plan.shape.dtype)


class _WarpTasks:
    """The stages of a warp: for a B-spline its padding and its prefilter, and then the sampling."""

    def __init__(self, instruction: Any, array: DaskArray, positions: Shape) -> None:
        self.source, self.shape = InputArray(array), instruction.tensor_shape
        self.max_bytes = parse_bytes(dask.config.get("array.chunk-size"))
        self.axes: list[int] = instruction.op.normalize_axes(instruction.op.axes, array.ndim)
        self.stages: list[Stage] = [(instruction.op, [instruction.inputs[0].tensor_shape, positions])]
        while (instruction := instruction.inputs[0]).inputs:
            is_converted = isinstance(instruction.op, SplineFilter)
            self.stages.insert(
                0, (instruction.op, [(instruction if is_converted else instruction.inputs[0]).tensor_shape])
            )

    def select_chunk_lengths(self, factor: int) -> list[int]:
        """Return `factor` times the input's chunk lengths along `axes`.

        Where the result is longer than the input, they grow in proportion, while a chunk fits in `max_bytes`.
        """
        array: Any = self.source.array
        sizes: Any = self.shape.lens
        lengths = [min(array.chunksize[axis] * factor, sizes[axis]) for axis in self.axes]
        limits = [
            min(length * sizes[axis] // array.shape[axis], sizes[axis])
            for axis, length in zip(self.axes, lengths, strict=True)
        ]
        chunks = self.make_chunks([(length,) for length in lengths])
        pixel_bytes = array.itemsize * math.prod(max(chunks[i]) for i in range(array.ndim) if i not in self.axes)
        while growing := [i for i, limit in enumerate(limits) if lengths[i] < limit]:
            if 2 * pixel_bytes * math.prod(lengths) > self.max_bytes:
                break
            index = min(growing, key=lengths.__getitem__)
            lengths[index] = min(2 * lengths[index], limits[index])
        return lengths

    def make_chunks(self, spatial_chunks: Sequence[tuple[int, ...]]) -> Any:
        """An entry of `spatial_chunks` with one length is repeated along its axis."""
        array: Any = self.source.array
        chunks: list[Any] = [tuple(filter(None, lengths)) for lengths in array.chunks]
        if array.shape[-1] <= MAX_WHOLE_CHANNELS:
            chunks[-1] = -1
        for axis, lengths in zip(self.axes, spatial_chunks, strict=True):
            chunks[axis] = lengths if len(lengths) > 1 else lengths[0]
        return normalize_chunks(tuple(chunks), self.shape.lens)

    def trace_boxes(self, output_box: Box, bounds: Sequence[Sequence[float]]) -> list[Box]:
        """Return each stage's input box, then `output_box`, whose positions lie within `bounds`."""
        boxes = [output_box]
        channel_count = 1 if len(output_box) - 1 in self.axes else get_box_shape(output_box)[-1]
        for op, shapes in reversed(self.stages):
            kernel_plan: Any = get_global_launch(op, shapes).kernel_plan
            box = list(boxes[0])
            for axis, (low, high) in zip(self.axes, bounds, strict=True):
                begin, end = box[axis]
                if isinstance(op, PadBorders):
                    low, high = begin - op.width, end - 1 - op.width
                if begin < end and isinstance(op, SplineFilter):
                    box[axis] = kernel_plan.get_input_range(axis, begin, end)
                elif begin < end:
                    box[axis] = kernel_plan.get_input_range(axis, low, high, channel_count)
            boxes.insert(0, tuple(box) if all(get_box_shape(box)) else ((0, 0),) * len(box))
        return boxes


def _list_boxes(chunks: Sequence[Sequence[int]]) -> list[tuple[tuple[int, ...], Box]]:
    spans = [list(itertools.pairwise(itertools.accumulate(lengths, initial=0))) for lengths in chunks]
    return list(zip(np.ndindex(*map(len, chunks)), itertools.product(*spans), strict=True))


def _bound_positions(matrix: Array, box: Box, axes: Sequence[int]) -> list[list[float]]:
    """The corners of `box` bound its positions, unless a denominator changes its sign. A margin covers rounding."""
    corners = np.array([(*corner, 1) for corner in itertools.product(*[(box[i][0], box[i][1] - 1) for i in axes])])
    matrices = matrix[None] if matrix.ndim == 2 else matrix[slice(*box[0])]
    with np.errstate(all="ignore"):
        positions, errors = (
            matrices @ corners.T,
            1e-14 * (np.abs(matrices) * (matrices % 1).any(2, keepdims=True) @ corners.T),
        )
        if matrices.shape[1] > len(axes):
            scales, scale_errors = positions[:, -1:], 1e-14 * (np.abs(matrices[:, -1:]) @ corners.T)
            is_bounded = (scales > 1e6 * scale_errors).all(2, keepdims=True) | (scales < -1e6 * scale_errors).all(
                2, keepdims=True
            )
            positions = positions[:, :-1] / np.where(is_bounded, scales, np.nan)
            errors = 1e-6 * np.abs(positions) + 1e-14 * (np.abs(matrices[:, :-1]) @ corners.T) / np.abs(scales)
        low, high = (positions - errors).min((0, 2)), (positions + errors).max((0, 2))
    return np.column_stack([np.where(low <= high, low, -np.inf), np.where(low <= high, high, np.inf)]).tolist()


def _bound_coordinates(coordinates: Array) -> list[list[float]]:
    return [[float(extreme.reduce(part, None)) for extreme in (np.fmin, np.fmax)] for part in np.asarray(coordinates)]


def _pair_with_origin(region: Array, origin: Sequence[int]) -> tuple[Array, Sequence[int]]:
    return region, origin


def _remap_region(
    stages: Sequence[Stage], boxes: Sequence[Box], source: tuple[Array, Sequence[int]], maps: Any
) -> Array:
    op, (shape, _) = stages[-1]
    maps = op.ensure_layouts([np.empty(0), np.ascontiguousarray(maps)])[1]
    return _run_stages([*stages[:-1], (op, [shape, Shape.of(maps)])], boxes, maps, *source)


def _run_stages(
    stages: Sequence[Stage], boxes: Sequence[Box], positions: Array, region: Array, origin: Sequence[int]
) -> Array:
    """Compute the last of `boxes` from `region`, which starts at `origin` in the global input."""
    for (op, shapes), box in zip(stages, boxes[1:], strict=True):
        if all(shape := get_box_shape(box)):
            inputs = [region.astype(shapes[0].dtype, copy=False), positions][: len(shapes)]
            result: Any = get_global_launch(op, shapes).run_region(inputs, origin, shape, box)
            region, origin = result, [begin for begin, _ in box]
    return region
