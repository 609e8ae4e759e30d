"""The buffer pool. Faulting in a new page costs more than most kernels spend on it."""

cimport cython
from libc.stdlib cimport free
from libc.string cimport memmove
from posix.stdlib cimport posix_memalign

from migx.arithmetic cimport round_up
from migx.huge_pages cimport HUGE_PAGE_BYTES, use_huge_pages
from migx.kernels.runtime.tensor cimport CACHE_LINE

from migx.errors import LimitError
from migx.machine import check_memory, get_memory_bytes

cdef extern from * nogil:
    """
    #ifdef __SANITIZE_ADDRESS__
    #define SANITIZED 1
    #else
    #define SANITIZED 0
    #endif
    """
    bint SANITIZED  # then each buffer is new and of its exact size, so that an overrun is detected

cdef enum:
    MAX_FREE_BUFFERS = 64
    # A request that no free buffer fits shows that sizes have changed; the pool then shrinks to this.
    MAX_POOL_BYTES_AFTER_MISS = 256 << 20

cdef struct FreeBuffer:
    char* data
    Py_ssize_t size

# Guarded by the GIL. The oldest comes first.
cdef FreeBuffer free_buffers[MAX_FREE_BUFFERS]
cdef int free_count = 0
cdef Py_ssize_t free_bytes = 0
cdef Py_ssize_t max_free_bytes = 0 if SANITIZED else get_memory_bytes() // 16


@cython.final
@cython.freelist(8)
cdef class Buffer:
    """Memory that returns to the pool once nothing refers to it."""

    def __dealloc__(self):
        global free_count, free_bytes
        if not self.data or self.size > max_free_bytes:
            free(self.data)
            return
        shrink_pool(max_free_bytes - self.size, MAX_FREE_BUFFERS - 1)
        free_buffers[free_count] = FreeBuffer(self.data, self.size)
        free_count += 1
        free_bytes += self.size


cdef char* pop_free_buffer(int index) noexcept:
    global free_count, free_bytes
    cdef FreeBuffer removed = free_buffers[index]
    free_count -= 1
    free_bytes -= removed.size
    memmove(&free_buffers[index], &free_buffers[index + 1], (free_count - index) * sizeof(FreeBuffer))
    return removed.data


cdef void shrink_pool(Py_ssize_t max_bytes, int max_count) noexcept:
    while free_bytes > max_bytes or free_count > max_count:
        free(pop_free_buffer(0))


cdef Buffer acquire_buffer(Py_ssize_t size, str label):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    cdef int index
    cdef void* data
    size = max(size, CACHE_LINE)
    for index in reversed(range(free_count)):
        if size <= free_buffers[index].size <= size + size // 2:
            buffer.size = free_buffers[index].size
            buffer.data = pop_free_buffer(index)
            return buffer
    check_memory(label, size)
    shrink_pool(MAX_POOL_BYTES_AFTER_MISS, MAX_FREE_BUFFERS)
    if not SANITIZED:
        size = round_up(size + size // 16, CACHE_LINE)  # so that the next, slightly larger call fits too
    if posix_memalign(&data, HUGE_PAGE_BYTES if size >= HUGE_PAGE_BYTES else CACHE_LINE, size):
        raise LimitError(f"{label} needs {size:,} bytes, which the system refused")
    if size >= HUGE_PAGE_BYTES:
        use_huge_pages(data, size)
    buffer.data, buffer.size = <char*>data, size
    return buffer


def get_free_bytes():
    return free_bytes


def release_free_buffers():
    shrink_pool(0, 0)
