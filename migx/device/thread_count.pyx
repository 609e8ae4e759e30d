"""The default thread count, which follows the environment as it changes."""

from libc.limits cimport INT_MAX
from libc.stdlib cimport getenv, strtol

from migx.kernels.runtime.throttle cimport get_wall_seconds

import os
import sys

from migx.machine import read_cpu_quota

cdef extern from * nogil:
    """
    #ifdef _OPENMP
    #include <omp.h>
    #else
    #define omp_get_max_threads() 1
    #define omp_get_num_procs() 1
    #define omp_get_num_places() 0
    #define omp_get_thread_limit() 1
    #endif
    """
    int omp_get_max_threads()
    int omp_get_num_places()
    int omp_get_thread_limit()
    # The size of the affinity mask; or its size before the runtime bound this thread, as OMP_PROC_BIND makes it do.
    int omp_get_num_procs()

# Reading the affinity takes up to 0.7 microseconds, and the cgroup files 100.
cdef double AFFINITY_TTL_SECONDS = 1e-4, QUOTA_TTL_SECONDS = 0.1

cdef double affinity_expiry = 0, quota_expiry = 0
cdef int core_count, quota_core_count, environment_limit
# The OpenMP limit that means "not set": its default, the core count. 0 if a limit was already set at import.
cdef int unset_limit = omp_get_max_threads() if omp_get_max_threads() == omp_get_num_procs() else 0
cdef object bound_affinity = os.sched_getaffinity(0) if omp_get_num_places() else None
cdef dict modules = sys.modules


def expire_affinity():
    """Make the next `get_default_thread_count` read the affinity and OMP_NUM_THREADS again."""
    global affinity_expiry
    affinity_expiry = 0


def expire_quota():
    """Make the next `get_default_thread_count` read the cgroup quota again."""
    global quota_expiry
    quota_expiry = 0


cdef int read_environment_limit() noexcept:
    """Return OMP_NUM_THREADS, or INT_MAX if it is unset or invalid. The OpenMP runtime reads it only when loaded."""
    cdef const char* text = getenv("OMP_NUM_THREADS")
    cdef long limit = strtol(text, NULL, 10) if text else 0
    return limit if 0 < limit < INT_MAX else INT_MAX


cdef int count_usable_cores() except -1:
    """Return the size of the affinity mask, ignoring the OpenMP runtime's own binding under OMP_PROC_BIND."""
    if bound_affinity is not None and (affinity := os.sched_getaffinity(0)) != bound_affinity:  # set by the process
        return len(affinity)
    return omp_get_num_procs()


def get_default_thread_count():
    """Return the minimum of the affinity, the cgroup quota and the calling thread's OpenMP and PyTorch limits."""
    global affinity_expiry, quota_expiry, core_count, quota_core_count, environment_limit
    cdef double now = get_wall_seconds()
    cdef int limit = omp_get_max_threads()
    if now >= quota_expiry:
        quota_core_count = read_cpu_quota() or INT_MAX
        quota_expiry = now + QUOTA_TTL_SECONDS
    if now >= affinity_expiry:
        core_count = min(count_usable_cores(), omp_get_thread_limit())
        environment_limit = read_environment_limit()
        affinity_expiry = now + AFFINITY_TTL_SECONDS
    if limit == unset_limit:
        limit = environment_limit
    # PyTorch passes `set_num_threads` on to the OpenMP runtime of another thread only when that thread queries it.
    get_torch_threads = getattr(modules.get("torch._C"), "get_num_threads", None) if "torch._C" in modules else None
    if get_torch_threads is not None:
        limit = min(limit, <int>get_torch_threads())
    return min(limit, core_count, quota_core_count)


os.register_at_fork(after_in_child=expire_affinity)
os.register_at_fork(after_in_child=expire_quota)
