cdef extern from * nogil:
    """
    #include <sys/mman.h>
    #ifdef MADV_HUGEPAGE
    #define use_huge_pages(p, size) madvise(p, size, MADV_HUGEPAGE)
    #else
    #define use_huge_pages(p, size) 0
    #endif
    """
    int use_huge_pages(void*, size_t)

cdef enum:
    HUGE_PAGE = 2 << 20


cdef inline void advise_huge_pages(char* data, Py_ssize_t size) noexcept:
    """Request huge pages for a new allocation of another library, which makes its page faults 10x faster."""
    cdef Py_ssize_t alignment_bytes = -<Py_ssize_t>data & (HUGE_PAGE - 1)
    if size - alignment_bytes >= 2 * HUGE_PAGE:
        use_huge_pages(data + alignment_bytes, (size - alignment_bytes) & -HUGE_PAGE)
