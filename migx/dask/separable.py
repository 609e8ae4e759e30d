"""Pooling and resizing on Dask arrays. Each task is a vertex of the global call, and uses that call's tap tables."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import dask
from dask.array.core import Array as DaskArray
from dask.array.wrap import empty
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from dask.utils import parse_bytes

from migx.dask.source import Box, InputArray, get_box_shape, get_global_launch
from migx.dtypes import Array
from migx.ir import Instruction
from migx.ops import TiledOperation
from migx.ops.operation import as_tuple
from migx.shape import Shape

Chunks = tuple[tuple[int, ...], ...]
MAX_UPSAMPLED_TASK_ELEMENTS = 1 << 20


def resample_array(instruction: Instruction, array: DaskArray) -> Any:
    """Return the lazy result of the pooling or resize `instruction` on `array`: one array, or a tuple of them."""
    op: Any = instruction.op
    source, input_shape, results = InputArray(array), instruction.inputs[0].tensor_shape, as_tuple(instruction.shape)
    output_shape = results[0].static_lens
    if not all(output_shape):
        empty_results = tuple(empty(output_shape, dtype=result.dtype) for result in results)
        return empty_results if len(empty_results) > 1 else empty_results[0]
    kernel_plan: Any = get_global_launch(op, [input_shape]).kernel_plan
    task_chunks, output_chunks = _select_chunks(source, output_shape)
    output_spans = [list(itertools.pairwise(itertools.accumulate(lengths, initial=0))) for lengths in task_chunks]
    span_pairs = [
        [(span, kernel_plan.get_input_range(axis, *span)) for span in spans] for axis, spans in enumerate(output_spans)
    ]
    halo_axis = source.select_halo_axis([[input_span for _, input_span in pairs] for pairs in span_pairs])
    name = f"{op.name}-{tokenize(repr(op), array.name, task_chunks, halo_axis)}"
    tasks: dict[Any, Task] = {}
    indices = itertools.product(*(range(len(lengths)) for lengths in task_chunks))
    for index, pairs in zip(indices, itertools.product(*span_pairs), strict=True):
        output_box, input_box = zip(*pairs, strict=True)
        kernel = functools.partial(_compute_box, op, input_shape, output_box)
        tasks[name, *index] = source.create_task((name, *index), kernel, input_box, halo_axis)
    graph = source.create_graph(name, tasks)
    if len(results) == 1:
        return _create_array(graph, name, task_chunks, output_chunks, results[0])
    result_arrays = []
    for result_index, result in enumerate(results):
        result_name = f"result{result_index}-{name}"
        getitem_tasks: Any = {
            (result_name, *key[1:]): Task((result_name, *key[1:]), operator.getitem, TaskRef(key), result_index)
            for key in tasks
        }
        result_graph = HighLevelGraph(
            {**graph.layers, result_name: getitem_tasks}, {**graph.dependencies, result_name: {name}}
        )
        result_arrays.append(_create_array(result_graph, result_name, task_chunks, output_chunks, result))
    return tuple(result_arrays)


def _create_array(
    graph: HighLevelGraph, name: str, task_chunks: Chunks, output_chunks: Chunks, shape: Shape
) -> DaskArray:
    return DaskArray(graph, name, task_chunks, shape.dtype).rechunk(output_chunks, method="tasks")


def _compute_box(op: TiledOperation, input_shape: Shape, output_box: Box, region: Array, origin: Sequence[int]) -> Any:
    """Compute `output_box` of the results from `region`, which starts at `origin` in the global input."""
    launch = get_global_launch(op, [input_shape])
    return launch.run_region([region], origin, get_box_shape(output_box), output_box)


def _select_chunks(source: InputArray, output_shape: Sequence[int]) -> tuple[Chunks, Chunks]:
    """Return the chunks that the tasks compute, and the output chunks that those are concatenated into.

    An axis whose length is unchanged keeps the input's chunks. Along the other axes, chunks are regular:

    1. A task's length starts as the longest input chunk's, times the scale if the axis is downsampled. A task thus
       reads about one chunk at most, and only the small results move between workers.
    2. Along upsampled axes, small tasks double in length once per factor of 2 in the scale, up to
       `MAX_UPSAMPLED_TASK_ELEMENTS` (about a million).
    3. Tasks that read directly from Zarr double up to twice more, to four times the length per axis, so that fewer
       boundary chunks are read repeatedly. `_balance_chunk_length` then adjusts their lengths.
    4. An output chunk concatenates as many tasks as fit in the longest input chunk's length, and at least one.

    The limits count a task's input and output elements together. No doubling exceeds Dask's `array.chunk-size`.
    """
    array: Any = source.array
    scales = [length / max(input_length, 1) for input_length, length in zip(array.shape, output_shape, strict=True)]
    task_shape = [max(1, round(length * min(scale, 1))) for length, scale in zip(array.chunksize, scales, strict=True)]
    max_chunk_elements = parse_bytes(dask.config.get("array.chunk-size")) / array.itemsize

    def double_lengths(axes: Sequence[int], max_elements: float) -> None:
        for axis in axes:
            output_elements = math.prod(task_shape)
            input_elements = output_elements / math.prod(scales)
            can_double = output_shape[axis] != array.shape[axis] and task_shape[axis] < output_shape[axis]
            if can_double and 2 * (input_elements + output_elements) <= max_elements:
                task_shape[axis] *= 2

    reversed_axes = list(reversed(range(len(output_shape))))
    for exponent in range(1, 32):
        upsampled_axes = [axis for axis in reversed_axes if scales[axis] >= 2**exponent]
        double_lengths(upsampled_axes, min(max_chunk_elements, MAX_UPSAMPLED_TASK_ELEMENTS))
    if source.store is not None:
        double_lengths(reversed_axes * 2, max_chunk_elements)
        task_shape = list(map(_balance_chunk_length, task_shape, output_shape, array.shape, array.chunksize))
    chunk_shape = [
        task_length * max(1, input_chunk_length // task_length)
        for task_length, input_chunk_length in zip(task_shape, array.chunksize, strict=True)
    ]
    return _make_regular_chunks(array, output_shape, task_shape), _make_regular_chunks(array, output_shape, chunk_shape)


def _balance_chunk_length(task_length: int, output_length: int, input_length: int, input_chunk_length: int) -> int:
    """Return a task length that splits `output_length` evenly, and exceeds `task_length` by at most a tenth.

    Zarr stores the last chunk at full size, so a very short one wastes space. `task_length` is returned unchanged if it
    corresponds to a whole number of input chunks.
    """
    if task_length * input_length % (output_length * input_chunk_length) == 0:
        return task_length
    return math.ceil(output_length / max(1, math.ceil(output_length / task_length - 0.1)))


def _make_regular_chunks(array: DaskArray, output_shape: Sequence[int], chunk_shape: Sequence[int]) -> Chunks:
    """Split `output_shape` into chunks of `chunk_shape`. An unchanged axis keeps the non-empty chunks of `array`."""
    return tuple(
        tuple(filter(None, input_chunks))
        if sum(input_chunks) == length
        else (chunk_length,) * (length // chunk_length) + (length % chunk_length,) * (length % chunk_length > 0)
        for input_chunks, length, chunk_length in zip(array.chunks, output_shape, chunk_shape, strict=True)
    )
