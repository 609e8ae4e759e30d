"""The order in which Dask's local schedulers run a graph that contains migx tasks.

`dask.order` traverses a graph from its outputs, regardless of the chunks that neighboring tasks share. It visits the
chunk grid in scattered blocks, and the border chunks of each block stay in memory. A scheduler callback replaces that
order with a sweep: a lexicographic traversal of the grid. Dependencies between tasks could also enforce one, but a
slice would then compute chunks that it does not need, and input chunks would accumulate behind a slow task.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from dask.callbacks import Callback
from dask.order import order
from dask.typing import Key

Priorities = dict[Key, float]  # the lowest value runs first
ChunkRanges = tuple[range, ...]  # for each axis, the indices of the chunks that a task reads
MAX_UNSORTED_DEPENDENTS = 32  # more than the 27 tasks that share a chunk of a volume


@dataclass(frozen=True)
class ChunkReader:
    """A task's `function`, whose arguments are the chunks `chunk_ranges` of the Dask array `array_name`."""

    function: Callable[..., Any]
    array_name: str
    chunk_ranges: ChunkRanges

    def __call__(self, *chunks: Any) -> Any:
        return self.function(*chunks)


@dataclass(frozen=True)
class HaloCopier:
    """A task's `function` that copies a small part of a chunk. It runs as soon as that chunk has been computed."""

    function: Callable[[Any], Any]

    def __call__(self, chunk: Any) -> Any:
        return self.function(chunk)


class _ReadyQueue(list[Key]):
    """Replaces the scheduler's stack of ready tasks. Keys of equal priority are still last in, first out."""

    def __init__(self, keys: Iterable[Key], priorities: Priorities) -> None:
        self._get_sort_key = lambda key: -priorities.get(key, 0.0)
        super().__init__(sorted(keys, key=self._get_sort_key))

    def append(self, key: Key) -> None:
        bisect.insort(self, key, key=self._get_sort_key)


class _TaskGraph:
    """The tasks that a scheduler with `state` has yet to run. `keys` is in Dask's order, which is topological."""

    def __init__(self, graph: Mapping[Key, Any], state: Mapping[str, Any]) -> None:
        self.ready_keys, self.dependents = state["ready"], state["dependents"]
        self.dependencies = dict.fromkeys(self.ready_keys, ()) | state["waiting"]
        # The scheduler sorts dependents by `order`, which is expensive, and matters only if a task has many of them.
        if any(len(self.dependents[key]) > MAX_UNSORTED_DEPENDENTS for key in self.dependencies):
            get_rank = order(graph).__getitem__
            self.dependents = {key: sorted(keys, key=get_rank, reverse=True) for key, keys in self.dependents.items()}
        self.keys = self.simulate_order({})

    def simulate_order(self, priorities: Priorities) -> list[Key]:
        """Return the keys in the order in which one worker runs them."""
        ready_keys, keys = _ReadyQueue(self.ready_keys, priorities), []
        waiting_counts = {key: len(dependencies) for key, dependencies in self.dependencies.items()}
        while ready_keys:
            keys.append(key := ready_keys.pop())
            for dependent in self.dependents[key]:
                waiting_counts[dependent] -= 1
                if not waiting_counts[dependent]:
                    ready_keys.append(dependent)
        return keys

    def propagate_priorities(self, reader_priorities: Priorities) -> Priorities:
        """Extend `reader_priorities`: inputs inherit from their first dependent, others from their last dependency."""
        priorities, previous_count = dict(reader_priorities), 0
        while len(priorities) > previous_count:
            previous_count = len(priorities)
            for key in reversed(self.keys):
                if values := [priorities[other] for other in (key, *self.dependents[key]) if other in priorities]:
                    priorities[key] = min(values)
            for key in self.keys:
                if key not in priorities and (
                    values := [priorities[other] for other in self.dependencies[key] if other in priorities]
                ):
                    priorities[key] = max(values)
        return priorities

    def estimate_memory(self, priorities: Priorities) -> int:
        """Return the number of live intermediate results, summed over the steps of one worker."""
        steps = dict(zip(self.simulate_order(priorities), itertools.count()))
        return sum(
            max(map(steps.__getitem__, self.dependents[key]), default=step) - step for key, step in steps.items()
        )


def _find_readers(task: Any) -> Iterator[ChunkReader]:
    """Yield the readers in `task`. The first argument of a fused task is a dict of the original tasks."""
    if isinstance(function := getattr(task, "func", None), ChunkReader):
        yield function
    elif (args := getattr(task, "args", None)) and type(args[0]) is dict:
        for subtask in args[0].values():
            yield from _find_readers(subtask)


def has_shared_chunks(ranges: set[range]) -> bool:
    return sum(map(len, ranges)) > _count_chunks(ranges)


def _count_chunks(ranges: set[range]) -> int:
    return len(set(itertools.chain(*ranges)))


def sort_sweep_axes(ranges_by_axis: Iterable[Iterable[range]]) -> list[int]:
    """Return the axes along which tasks read different ranges of chunks, outermost first.

    Axes along which tasks share no chunks come first, since they retain none. The others follow by decreasing length.
    """
    sort_keys = {
        axis: (has_shared_chunks(ranges), -_count_chunks(ranges))
        for axis, ranges in enumerate(map(set, ranges_by_axis))
        if len(ranges) > 1
    }
    return sorted(sort_keys, key=sort_keys.__getitem__)


def _generate_sweeps(arrays: list[dict[Key, ChunkRanges]]) -> Iterator[Priorities]:
    """Yield candidate priorities for the tasks that read each of `arrays`.

    Each axis is outermost in one candidate, as the other tasks of the graph may favor any of them. Several arrays are
    traversed both simultaneously and consecutively.
    """
    axis_orders = [sort_sweep_axes(zip(*tasks.values(), strict=True)) for tasks in arrays]
    for outer_index in range(max(map(len, axis_orders))):
        for array_stride in range(min(len(arrays), 2)):
            priorities: Priorities = {}
            for array_index, (tasks, axes) in enumerate(zip(arrays, axis_orders, strict=True)):
                sweep_axes = axes[outer_index : outer_index + 1] + axes
                positions = {
                    key: [(ranges[axis].start, ranges[axis].stop) for axis in sweep_axes]
                    for key, ranges in tasks.items()
                }
                for rank, key in enumerate(sorted(tasks, key=positions.__getitem__), 1):
                    priority = array_index * array_stride + rank / len(tasks)
                    priorities[key] = min(priority, priorities.get(key, math.inf))
            yield priorities


def _prioritize_tasks(graph: Mapping[Key, Any], state: dict[str, Any]) -> None:
    """Make the scheduler with `state` run the sweep that retains the fewest results, if Dask's order retains more."""
    readers = {key: found for key in state["dependencies"] if (found := list(_find_readers(graph.get(key))))}
    if len(readers) < 2:
        return
    task_graph = _TaskGraph(graph, state)
    arrays: dict[str, dict[Key, ChunkRanges]] = defaultdict(dict)  # an array precedes those that it is computed from
    for key in reversed(task_graph.keys):
        for reader in readers.get(key, ()):
            arrays[reader.array_name][key] = reader.chunk_ranges
    halos = {key: -math.inf for key in state["waiting"] if isinstance(getattr(graph[key], "func", None), HaloCopier)}
    sweeps = (task_graph.propagate_priorities(sweep) | halos for sweep in _generate_sweeps(list(arrays.values())))
    if priorities := min(itertools.chain([{}], sweeps), key=task_graph.estimate_memory):
        state["ready"] = _ReadyQueue(state["ready"], priorities)


def register_scheduler_callback() -> None:
    """Register the callback. Call this for each new graph: overlapping `compute` calls can clear Dask's callbacks."""
    Callback(start_state=_prioritize_tasks).register()
