from posix.time cimport CLOCK_MONOTONIC, clock_gettime, clockid_t, timespec


cdef inline double read_clock(clockid_t clock) noexcept nogil:
    cdef timespec time
    clock_gettime(clock, &time)
    return time.tv_sec + 1e-9 * time.tv_nsec


cdef inline double get_wall_seconds() noexcept nogil:
    return read_clock(CLOCK_MONOTONIC)


cdef int limit_threads(int thread_count) noexcept nogil
cdef bint is_sampling(double now) noexcept nogil
cdef void record_barrier_wait(double seconds, double now) noexcept nogil
cdef void record_sample(double cpu_seconds, double wall_seconds, double now) noexcept nogil
