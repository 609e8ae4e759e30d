"""Creation of tasks that read a box of a Dask array, from its chunks or directly from its Zarr array."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.array.core import Array as DaskArray
from dask.array.core import getter
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from migx.arrays import Layout, as_array
from migx.dask.scheduling import (
    ChunkReader,
    HaloCopier,
    has_shared_chunks,
    register_scheduler_callback,
    sort_sweep_axes,
)
from migx.device import Device
from migx.device.buffer_view import allocate_array
from migx.device.launch import Launch
from migx.device.launch_cache import get_cache_entry, put_cache_entry
from migx.dtypes import Array, DType, as_dtype
from migx.errors import ShapeError
from migx.machine import check_memory
from migx.ops import TiledOperation
from migx.shape import Shape

Span = tuple[int, int]  # a half-open index range
Box = tuple[Span, ...]  # one span per axis
# Computes an output chunk from an input region that contains the task's box, and that region's origin.
Kernel = Callable[[Array, Sequence[int]], Any]
MIN_HALO_LAYER_BYTES = 16 << 20  # releasing a smaller layer of the chunk grid is not worth one more task per chunk


def get_global_launch(op: TiledOperation, inputs: Sequence[Shape]) -> Launch:
    """Return the cached launch of `op` on the entire input, which need not fit in memory.

    Tasks run regions of it. It uses one thread, because Dask runs the tasks in parallel.
    """
    key = get_global_launch, op, *inputs
    launch = get_cache_entry(key)
    if launch is None:
        layouts = [Layout.create_dense(shape.dtype, shape.static_lens) for shape in inputs]
        put_cache_entry(key, launch := op.create_launch(layouts, op.compute_shape(inputs), Device(threads=1)))
    return launch


class InputArray:
    """The input `array` of an operator, and the tasks that read it.

    Dask holds chunks that several tasks need in memory, about one layer of the chunk grid at a time. To avoid that,
    if `array` comes directly from a Zarr array, `store` is that array and each task reads its own box from it. Memory
    use is then constant, but chunks on task boundaries are read more than once. Otherwise `store` is None.
    """

    def __init__(self, array: DaskArray) -> None:
        self.array, self.dtype = array, as_dtype(array.dtype)
        self.chunk_boundaries = [list(itertools.accumulate(lengths, initial=0)) for lengths in array.chunks]
        # Neighboring tasks share these objects, which keeps the graph small.
        self._chunk_spans = [list(itertools.pairwise(boundaries)) for boundaries in self.chunk_boundaries]
        self._get_chunk_reference = functools.cache(lambda index: TaskRef((array.name, *index)))
        self._get_halo_reference = functools.cache(self._add_halo_task)
        self._halo_tasks: dict[Any, Task] = {}
        self._store_key = f"original-{array.name}"
        store = dict(array.dask.layers.get(self._store_key, {})).get(self._store_key)
        self.store = store if type(store).__module__.startswith("zarr.") and _is_direct_zarr_read(array) else None

    def get_overlapping_chunks(self, axis: int, span: Span) -> range:
        """Return the indices of the chunks along `axis` that overlap `span`."""
        boundaries, (begin, end) = self.chunk_boundaries[axis], span
        return range(bisect.bisect_right(boundaries, begin) - 1, bisect.bisect_left(boundaries, end) * (begin < end))

    def select_halo_axis(self, spans_by_axis: Sequence[Sequence[Span]]) -> int | None:
        """Return the `halo_axis` for a grid of tasks that read `spans_by_axis`, or None if halos save little memory.

        Tasks that span three layers of chunks along the outermost axis with shared chunks would retain two of them.
        """
        ranges = [{self.get_overlapping_chunks(i, span) for span in spans} for i, spans in enumerate(spans_by_axis)]
        axis = next((axis for axis in sort_sweep_axes(ranges) if has_shared_chunks(ranges[axis])), None)
        if axis is None or max(map(len, ranges[axis])) < 3:
            return None
        return axis if self.array.nbytes >= MIN_HALO_LAYER_BYTES * len(self._chunk_spans[axis]) else None

    def create_task(self, key: Any, kernel: Kernel, box: Box, halo_axis: int | None = None) -> Task:
        """Return the task `key`, which reads `box` of the input and calls `kernel` on it.

        If `box` spans several layers of chunks along `halo_axis`, and at most a quarter of the first, the task reads
        copies of that halo, so that it does not retain the first layer.
        """
        if self.store is not None:
            return Task(key, _RegionReader(kernel, self.dtype, box).run_on_store, TaskRef(self._store_key))
        chunk_ranges = tuple(self.get_overlapping_chunks(axis, span) for axis, span in enumerate(box))
        chunk_spans = [
            spans[indices.start : indices.stop] for spans, indices in zip(self._chunk_spans, chunk_ranges, strict=True)
        ]
        indices = list(itertools.product(*chunk_ranges))
        chunks = list(map(self._get_chunk_reference, indices))
        if halo_axis is not None and len(chunk_ranges[halo_axis]) > 1:
            (layer_begin, layer_end), halo_begin = chunk_spans[halo_axis][0], box[halo_axis][0]
            if 4 * (layer_end - halo_begin) <= layer_end - layer_begin:
                chunk_spans[halo_axis][0] = halo_begin, layer_end
                for position, index in enumerate(indices):
                    if index[halo_axis] == chunk_ranges[halo_axis].start:
                        chunks[position] = self._get_halo_reference(key[0], index, halo_axis, halo_begin)
        function = _RegionReader(kernel, self.dtype, box, chunk_spans).run_on_chunks
        return Task(key, ChunkReader(function, self.array.name, chunk_ranges), *chunks)

    def _add_halo_task(self, name: str, index: tuple[int, ...], axis: int, begin: int) -> TaskRef:
        """Add a task for the layer `name` that copies chunk `index`, from the global index `begin` on along `axis`."""
        key: Any = f"halo-{name}", begin, *index
        chunk_box = tuple(spans[i] for spans, i in zip(self._chunk_spans, index, strict=True))
        halo_box = (*chunk_box[:axis], (begin, chunk_box[axis][1]), *chunk_box[axis + 1 :])
        function = HaloCopier(functools.partial(_copy_box, halo_box, chunk_box))
        self._halo_tasks[key] = Task(key, function, self._get_chunk_reference(index))
        return TaskRef(key)

    def create_graph(self, name: str, tasks: dict[Any, Task]) -> HighLevelGraph:
        """Return a graph with `tasks` as the layer `name`, and their dependencies."""
        if self.store is None:
            register_scheduler_callback()
            collection: Any = self.array
            return HighLevelGraph.from_collections(name, self._halo_tasks | tasks, [collection])
        return HighLevelGraph.from_collections(name, tasks | {self._store_key: DataNode(self._store_key, self.store)})


def _is_direct_zarr_read(array: DaskArray) -> bool:
    """Return whether each chunk is only a slice of the store, read by Dask's default getter without a lock."""
    task: Any = getattr(array.dask.layers[array.name], "task", None)
    return (
        len(array.dask.layers) == 2
        and getattr(task, "func", None) is getter
        and len(task.args) == 2
        and not task.kwargs
    )


@dataclass(frozen=True)
class _RegionReader:
    """Assembles `box` of the input inside a task, and calls `kernel` on it."""

    kernel: Kernel
    dtype: DType
    box: Box
    chunk_spans: Sequence[Sequence[Span]] = ()  # for each axis, the spans of the overlapping chunks

    def run_on_store(self, store: Any) -> Any:
        self._check_region_memory()
        if any(end > length for (_, end), length in zip(self.box, store.shape, strict=True)):
            raise ShapeError(f"expected a Zarr array that contains the box {self.box}, got shape {store.shape}")
        from migx.dask.zarr_files import read_region

        region = allocate_array(Layout.create_dense(self.dtype, get_box_shape(self.box)))
        read_region(region, store, _make_slices(self.box))
        return self.kernel(region, _get_origin(self.box))

    def run_on_chunks(self, *chunks: Any) -> Any:
        chunk_boxes = list(itertools.product(*self.chunk_spans))
        if len(chunks) == 1:
            return self.kernel(self._make_contiguous(chunks[0], chunk_boxes[0]), _get_origin(chunk_boxes[0]))
        self._check_region_memory()
        region = allocate_array(Layout.create_dense(self.dtype, get_box_shape(self.box)))
        for chunk, chunk_box in zip(chunks, chunk_boxes, strict=True):
            intersection = [(max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(chunk_box, self.box, strict=True)]
            values = _validate_chunk(chunk, chunk_box)[_make_slices(intersection, chunk_box)]
            region[_make_slices(intersection, self.box)] = values
        return self.kernel(region, _get_origin(self.box))

    def _check_region_memory(self) -> None:
        check_memory("the input of one task", Shape(self.dtype, get_box_shape(self.box)).nbytes)

    def _make_contiguous(self, chunk: Any, chunk_box: Box) -> Array:
        return np.ascontiguousarray(_validate_chunk(chunk, chunk_box), self.dtype)


def _validate_chunk(chunk: Any, chunk_box: Box) -> Array:
    array = as_array(chunk, "a chunk")
    if array.shape != (expected_shape := get_box_shape(chunk_box)):
        raise ShapeError(f"expected a chunk of shape {expected_shape}, as its Dask array declares, got {array.shape}")
    return array


def _copy_box(box: Box, chunk_box: Box, chunk: Any) -> Array:
    return _validate_chunk(chunk, chunk_box)[_make_slices(box, chunk_box)].copy()


def get_box_shape(box: Sequence[Span]) -> tuple[int, ...]:
    return tuple(end - begin for begin, end in box)


def _get_origin(box: Sequence[Span]) -> list[int]:
    return [begin for begin, _ in box]


def _make_slices(box: Sequence[Span], outer_box: Sequence[Span] | None = None) -> tuple[slice, ...]:
    """Return the slices that select `box` from an array that covers `outer_box`, by default the entire input."""
    origin = _get_origin(outer_box) if outer_box else [0] * len(box)
    return tuple(slice(begin - start, end - start) for (begin, end), start in zip(box, origin, strict=True))
