from libc.stdint cimport uint64_t

cdef struct SortEntry:
    uint64_t key
    Py_ssize_t index

cdef void stable_sort(SortEntry* entries, SortEntry* temp_buffer, Py_ssize_t count) noexcept nogil
