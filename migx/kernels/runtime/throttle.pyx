"""Lowers the thread count while other processes or threads oversubscribe the cores.

A parallel region ends when its last thread does, so a descheduled thread stalls it for a time slice, in which the
others spin. A long wait at the barrier starts a period of sampling, which compares each region's wall time with the
CPU time of its work. If threads lose time overall, the limit drops to 1, and then doubles after each backoff period.

The state is shared without a lock: a lost update only delays a change of the limit, which no result depends on.
"""

from libc.limits cimport INT_MAX

cdef double MIN_STALL_SECONDS = 0.5e-3  # waking or creating threads takes less, and a time slice more
cdef double SAMPLING_SECONDS = 0.05
cdef double INITIAL_CREDIT_SECONDS = 8e-3, MAX_CREDIT_SECONDS = 20e-3  # a few isolated stalls change nothing
cdef double MIN_BACKOFF_SECONDS = 0.1, MAX_BACKOFF_SECONDS = 1.6

cdef int thread_limit = INT_MAX
cdef double limit_expiry = 0, backoff_seconds = MIN_BACKOFF_SECONDS, sampling_expiry = 0
cdef double credit_seconds = INITIAL_CREDIT_SECONDS  # the time that threads have saved, less the time lost


cdef int limit_threads(int thread_count) noexcept nogil:
    """Return how many of `thread_count` threads to use now."""
    global thread_limit, limit_expiry, sampling_expiry
    cdef double now
    if thread_count <= thread_limit:
        return thread_count
    now = get_wall_seconds()
    if now < limit_expiry:
        return thread_limit
    thread_limit = INT_MAX if now > limit_expiry + MAX_BACKOFF_SECONDS else 2 * thread_limit
    limit_expiry = now + MIN_BACKOFF_SECONDS
    sampling_expiry = now + SAMPLING_SECONDS
    return min(thread_count, thread_limit)


cdef bint is_sampling(double now) noexcept nogil:
    return now < sampling_expiry


cdef void record_barrier_wait(double seconds, double now) noexcept nogil:
    global sampling_expiry, credit_seconds
    if seconds > MIN_STALL_SECONDS:
        if now > sampling_expiry + SAMPLING_SECONDS:
            credit_seconds = max(credit_seconds, INITIAL_CREDIT_SECONDS)
        sampling_expiry = now + SAMPLING_SECONDS


cdef void record_sample(double cpu_seconds, double wall_seconds, double now) noexcept nogil:
    """One thread would have taken `cpu_seconds` for the region that took `wall_seconds`."""
    global thread_limit, limit_expiry, backoff_seconds, credit_seconds
    cdef double saved_seconds = cpu_seconds - wall_seconds
    if -MIN_STALL_SECONDS < saved_seconds < 0:
        return
    credit_seconds = min(credit_seconds + saved_seconds, MAX_CREDIT_SECONDS)
    if credit_seconds >= 0:
        return
    if now < limit_expiry + backoff_seconds:  # the previous backoff period was too short
        backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)
    else:
        backoff_seconds = MIN_BACKOFF_SECONDS
    thread_limit = 1
    limit_expiry = now + backoff_seconds
    credit_seconds = 0
