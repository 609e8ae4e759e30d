"""The one parallel loop: it runs the vertices of any plan."""

from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cython.parallel cimport prange, threadid
from posix.time cimport CLOCK_THREAD_CPUTIME_ID

from migx.arithmetic cimport round_up
from migx.constants cimport MAX_RANK
from migx.kernels.runtime.tensor cimport CACHE_LINE, Tensor
from migx.kernels.runtime.throttle cimport get_wall_seconds, is_sampling, read_clock, record_barrier_wait, record_sample

import os

import numpy as np

cdef extern from * nogil:
    """
    #ifdef _OPENMP
    #define HAS_OPENMP 1
    /* GNU's runtime ends its threads either way. After a hard pause, LLVM's aborts in a forked child. */
    #define release_threads() omp_pause_resource_all(omp_pause_soft)
    #else
    #define HAS_OPENMP 0
    #define release_threads() 0
    #endif
    """
    bint HAS_OPENMP
    int release_threads()
    Py_ssize_t atomic_load "__atomic_load_n"(Py_ssize_t*, int memory_order)
    Py_ssize_t atomic_fetch_add "__atomic_fetch_add"(Py_ssize_t*, Py_ssize_t, int memory_order)
    int RELAXED "__ATOMIC_RELAXED"

cdef enum:
    MAX_QUEUES = 64  # further threads share queues

# A range of vertices that no thread has started yet.
cdef struct Queue:
    Py_ssize_t next, end
    char padding[CACHE_LINE]  # against false sharing

has_openmp = HAS_OPENMP

_REGION = np.dtype([("begin", np.intp, (MAX_RANK,)), ("end", np.intp, (MAX_RANK,))])
VERTEX = np.dtype(
    [(name, np.intp) for name in ("tile", "scratch", "cost", "level", "cached_row_count")]
    + [("output", _REGION), ("input", _REGION)]
)


cdef class KernelPlan:
    """A kernel, its parameters, and the vertices to run it on."""

    def __dealloc__(self):
        PyMem_Free(self.vertices)

    cdef int add_vertex(self, const Vertex* vertex) except -1:
        cdef void* resized
        if self.vertex_count == self.capacity:
            resized = PyMem_Realloc(self.vertices, (2 * self.capacity + 1) * sizeof(Vertex))
            if not resized:
                raise MemoryError
            self.vertices, self.capacity = <Vertex*>resized, 2 * self.capacity + 1
        self.vertices[self.vertex_count] = vertex[0]
        self.vertex_count += 1
        self.peak_scratch_bytes = max(self.peak_scratch_bytes, round_up(vertex.scratch, CACHE_LINE))
        return 0

    cdef Py_ssize_t precompute_tables(self, const Tensor* tensors) except -1:
        """Build optional tables for the strides of `tensors`, and return the bytes that they add.

        A launch calls this once, before its second run. Other threads may be running the plan meanwhile.
        """
        return 0

    def count_table_bytes(self):
        """Return the bytes of the tables that the plan holds from its creation."""
        return 0

    cdef KernelPlan get_plan_for_values(self, const Tensor* tensors, int thread_count):
        """Return the plan for `tensors`. Overridden if the vertices depend on their values."""
        return self

    cdef int validate_values(self, const Tensor* tensors, int thread_count) except -1:
        """Raise now whatever `raise_deferred_errors` would raise after a run, without writing to the outputs."""
        return 0

    cdef int raise_deferred_errors(self) except -1:
        """After a run, raise for invalid values that were too expensive to check beforehand."""
        return 0

    cdef int count_used_threads(self, int thread_count) noexcept nogil:
        if not HAS_OPENMP or not self.vertex_count:
            return 1
        return min(thread_count, self.vertices[self.vertex_count - 1].tile + 1)

    cdef void execute(self, const Tensor* tensors, char* scratch, int thread_count) noexcept nogil:
        """Run every vertex. `scratch` holds an arena of `peak_scratch_bytes` bytes for each thread used."""
        cdef Queue queues[MAX_QUEUES]
        cdef Py_ssize_t i, used_count = self.count_used_threads(thread_count)
        if used_count == 1:
            for i in range(self.vertex_count):
                self.vertex_function(self.params, tensors, &self.vertices[i], scratch)
            return
        # A tile starts on the same thread in every call, and so mostly finds its data in that core's cache.
        cdef Py_ssize_t queue_count = min(used_count, <Py_ssize_t>MAX_QUEUES)
        cdef Py_ssize_t tile_count = self.vertices[self.vertex_count - 1].tile + 1
        for i in range(queue_count):
            queues[i].next = queues[i - 1].end if i else 0
            queues[i].end = find_first_vertex(self, tile_count * (i + 1) // queue_count)
        cdef double start = get_wall_seconds(), end, cpu_seconds = 0, thread_start
        cdef double[1] caller_end = [start]  # an array, which `prange` does not make private
        cdef char* arena
        cdef bint is_sampled = is_sampling(start)  # reading the CPU time is a system call, of up to a microsecond
        for i in prange(used_count, num_threads=used_count, schedule="static"):
            thread_start = read_clock(CLOCK_THREAD_CPUTIME_ID) if is_sampled else 0
            arena = scratch + threadid() * self.peak_scratch_bytes
            run_queues(self, queues, queue_count, i * queue_count // used_count, tensors, arena)
            if is_sampled:
                cpu_seconds += read_clock(CLOCK_THREAD_CPUTIME_ID) - thread_start
            if threadid() == 0:
                caller_end[0] = get_wall_seconds()
        end = get_wall_seconds()
        if is_sampled:
            record_sample(cpu_seconds, end - start, end)
        record_barrier_wait(end - caller_end[0], end)

    def restrict_to_region(self, box):
        """Return a plan that computes only `box`, if the kernel supports any region. It borrows `self.params`."""
        cdef KernelPlan plan = KernelPlan.restrict_to_vertex(self, 0)
        for axis, (begin, end) in enumerate(box):
            plan.vertices[0].output.begin[axis], plan.vertices[0].output.end[axis] = begin, end
        return plan

    def restrict_to_vertex(self, Py_ssize_t index):
        """Return a plan that runs only row `index` of `get_vertex_table`. It borrows `self.params`."""
        if not 0 <= index < self.vertex_count:
            raise IndexError(f"expected a vertex index in [0, {self.vertex_count}), got {index}")
        cdef KernelPlan plan = KernelPlan.__new__(KernelPlan)
        plan.vertex_function, plan.params = self.vertex_function, self.params
        plan.add_vertex(&self.vertices[index])
        return plan

    def get_row_order(self):
        return None

    def get_vertex_table(self):
        """Return a copy of the vertices, as a structured array."""
        return np.frombuffer((<char*>self.vertices)[:self.vertex_count * sizeof(Vertex)], VERTEX)


cdef Py_ssize_t find_first_vertex(KernelPlan plan, Py_ssize_t tile) noexcept nogil:
    cdef Py_ssize_t low = 0, high = plan.vertex_count, middle
    while low < high:
        middle = (low + high) // 2
        if plan.vertices[middle].tile < tile:
            low = middle + 1
        else:
            high = middle
    return low


cdef void run_queues(
    KernelPlan plan, Queue* queues, Py_ssize_t queue_count, Py_ssize_t own_index, const Tensor* tensors, char* arena,
) noexcept nogil:
    """Run queue `own_index`, then steal from the others: cores differ in speed and in load."""
    cdef Py_ssize_t i, vertex_index
    cdef Queue* queue
    for i in range(own_index, own_index + queue_count):
        queue = &queues[i % queue_count]
        while atomic_load(&queue.next, RELAXED) < queue.end:
            vertex_index = atomic_fetch_add(&queue.next, 1, RELAXED)
            if vertex_index < queue.end:
                plan.vertex_function(plan.params, tensors, &plan.vertices[vertex_index], arena)


def stop_thread_pool():
    """Stop this thread's pool, whose workers spin for a while after each call. The next call starts a new one."""
    release_threads()


# libgomp's child would wait forever on threads that it did not inherit.
os.register_at_fork(before=stop_thread_pool)
