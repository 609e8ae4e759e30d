"""RoiAlign on Dask arrays. Each task samples boxes that overlap the same input chunks."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import dask
import numpy as np
from dask.array.core import Array as DaskArray
from dask.array.wrap import empty
from dask.base import tokenize
from dask.utils import parse_bytes

from migx.dask.source import InputArray, get_global_launch
from migx.dtypes import Array
from migx.ir import Instruction
from migx.ops import TiledOperation
from migx.shape import Shape


def sample_boxes(instruction: Instruction, array: DaskArray) -> DaskArray:
    """Return the lazy result of the RoiAlign `instruction`, whose boxes are literals, on `array`.

    Boxes are grouped by the chunks that they overlap. A task reads the bounding box of its group, and produces at most
    Dask's `array.chunk-size` bytes, or one box. The crops are then restored to the order of the boxes, in chunks with
    about as many elements as the largest input chunk, within the same limit.
    """
    op: Any = instruction.op
    source, input_shape, result_shape = InputArray(array), instruction.inputs[0].tensor_shape, instruction.tensor_shape
    boxes = [item.op.value for item in instruction.inputs[1:]]  # type: ignore[union-attr]
    placeholder, rois, batch_indices = op.ensure_layouts([np.empty((0,) * array.ndim, input_shape.dtype), *boxes])
    launch = get_global_launch(op, [input_shape, Shape.of(rois), Shape.of(batch_indices)])
    kernel_plan: Any = launch.get_plan_for_values([placeholder, rois, batch_indices])
    box_count, *crop_shape = result_shape.static_lens
    if not all(result_shape.lens):
        return empty(result_shape.lens, dtype=result_shape.dtype)
    input_boxes, rows_by_chunks = np.array(kernel_plan.get_input_regions()), defaultdict(list)
    for row, box in enumerate(input_boxes.tolist()):
        chunk_ranges = [source.get_overlapping_chunks(axis, span) for axis, span in enumerate(box)]
        rows_by_chunks[tuple(chunk_ranges) if all(chunk_ranges) else ()].append(row)
    max_chunk_bytes = parse_bytes(dask.config.get("array.chunk-size"))
    max_boxes_per_task = max(1, max_chunk_bytes // (math.prod(crop_shape) * result_shape.dtype.itemsize))
    batches = [
        rows[start : start + max_boxes_per_task]
        for rows in rows_by_chunks.values()
        for start in range(0, len(rows), max_boxes_per_task)
    ]
    name, tasks = f"{op.name}-{tokenize(repr(op), array.name, rois, batch_indices, max_boxes_per_task)}", {}
    for task_index, rows in enumerate(batches):
        key = (name, task_index, *[0] * len(crop_shape))
        bounding_box = zip(
            input_boxes[rows, :, 0].min(0).tolist(), input_boxes[rows, :, 1].max(0).tolist(), strict=True
        )
        kernel = functools.partial(_compute_crops, op, input_shape, rois[rows], batch_indices[rows])
        tasks[key] = source.create_task(key, kernel, tuple(bounding_box))
    grouped = DaskArray(
        source.create_graph(name, tasks), name, (tuple(map(len, batches)), *zip(crop_shape)), result_shape.dtype
    )
    inverse_permutation = np.argsort(np.concatenate(batches))
    ordered = grouped if (inverse_permutation == np.arange(box_count)).all() else grouped[inverse_permutation]
    boxes_per_chunk = min(max_boxes_per_task, max(1, math.prod(array.chunksize) // math.prod(crop_shape)))
    return ordered.rechunk({0: boxes_per_chunk}, method="tasks")


def _compute_crops(
    op: TiledOperation, input_shape: Shape, rois: Array, batch_indices: Array, region: Array, origin: Sequence[int]
) -> Any:
    """Sample `rois` from `region`, which starts at `origin` in the global input."""
    launch = get_global_launch(op, [input_shape, Shape.of(rois), Shape.of(batch_indices)])
    return launch.run_region(
        [region, *map(np.ascontiguousarray, (rois, batch_indices))], origin, launch.outputs[0].shape
    )
