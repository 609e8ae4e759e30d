"""A stable sort by integer key, for ordering boxes."""

from libc.string cimport memcpy, memset


cdef void stable_sort(SortEntry* entries, SortEntry* temp_buffer, Py_ssize_t count) noexcept nogil:
    """Radix sort by key, skipping the bytes in which no keys differ. `temp_buffer` holds `count` entries."""
    cdef Py_ssize_t bucket_offsets[256]
    cdef Py_ssize_t i, j, total
    cdef uint64_t differing_bits = 0
    cdef SortEntry* input = entries
    cdef SortEntry entry
    cdef int shift
    if count <= 32:  # insertion sort
        for i in range(1, count):
            entry, j = entries[i], i
            while j and entries[j - 1].key > entry.key:
                entries[j] = entries[j - 1]
                j -= 1
            entries[j] = entry
        return
    for i in range(count):
        differing_bits |= entries[i].key ^ entries[0].key
    for shift in range(0, 64, 8):
        if not (differing_bits >> shift) & 255:
            continue
        memset(bucket_offsets, 0, sizeof(bucket_offsets))
        for i in range(count):
            bucket_offsets[(input[i].key >> shift) & 255] += 1
        total = 0
        for i in range(256):
            total, bucket_offsets[i] = total + bucket_offsets[i], total
        for i in range(count):
            j = (input[i].key >> shift) & 255
            temp_buffer[bucket_offsets[j]] = input[i]
            bucket_offsets[j] += 1
        input, temp_buffer = temp_buffer, input
    if input != entries:
        memcpy(entries, input, count * sizeof(SortEntry))
