"""Assigns vertices to tiles in planning order, so that each gets an equal cost."""

from migx.kernels.runtime.executor cimport Region

cdef enum:
    MIN_CYCLES_PER_TILE = 14000  # much less work takes less time than waking a thread
    MAX_TASKS_PER_TILE = 12

cdef struct Partitioner:
    Py_ssize_t tile_count
    double cycles_per_tile, assigned_cycles


cdef inline Partitioner create_partitioner(double cycles, Py_ssize_t tile_count) noexcept nogil:
    """Use up to `tile_count` tiles: one more for each MIN_CYCLES_PER_TILE, rounding up from 30% of it."""
    tile_count = <Py_ssize_t>max(1.0, min(<double>tile_count, cycles / MIN_CYCLES_PER_TILE + 0.7))
    return Partitioner(tile_count, max(cycles, 1.0) / tile_count, 0)


cdef inline Py_ssize_t select_tile(const Partitioner* partitioner, double cycles) noexcept nogil:
    """Return the tile that contains the midpoint of the next task, which takes `cycles`."""
    cdef double midpoint = partitioner.assigned_cycles + cycles / 2
    return min(partitioner.tile_count - 1, <Py_ssize_t>(midpoint / partitioner.cycles_per_tile))


cdef inline double compute_task_cycles(double cycles, Py_ssize_t tile_count) noexcept nogil:
    """Return the target cost of a vertex, small enough that a thread that finishes early can steal some."""
    return cycles if tile_count == 1 else max(<double>MIN_CYCLES_PER_TILE, cycles / tile_count / MAX_TASKS_PER_TILE)


cdef inline void set_part(
    Region* region, int axis, Py_ssize_t size, Py_ssize_t part, Py_ssize_t part_count,
) noexcept nogil:
    """Set `axis` of `region` to one of `part_count` equal parts of `size`."""
    region.begin[axis], region.end[axis] = size * part // part_count, size * (part + 1) // part_count
