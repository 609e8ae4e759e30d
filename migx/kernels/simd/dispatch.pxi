# Calls that specialize an inline function for the value of its first argument.

cdef extern from *:
    """
    #define COUNT_CASE(n, function, count, min_count, max_count, ...) \
        if (n == (max_count) || ((min_count) <= n && n < (max_count) && (count) == n)) function(n, __VA_ARGS__); else
    #define DISPATCH_COUNT(...) \
        COUNT_CASE(1, __VA_ARGS__) COUNT_CASE(2, __VA_ARGS__) COUNT_CASE(3, __VA_ARGS__) COUNT_CASE(4, __VA_ARGS__) \
        COUNT_CASE(5, __VA_ARGS__) COUNT_CASE(6, __VA_ARGS__) COUNT_CASE(7, __VA_ARGS__) __builtin_trap()
    #define DISPATCH_BOOL(function, flag, ...) if (flag) function(1, __VA_ARGS__); else function(0, __VA_ARGS__)
    """
    # DISPATCH_COUNT(function, count, min_count, max_count, *args) calls `function(count, *args)` with a literal count,
    # which specializes the inline `function`. The bounds are constants, at most 7. A larger count becomes `max_count`.
    void DISPATCH_COUNT(...) noexcept nogil
    void DISPATCH_BOOL(...) noexcept nogil  # (function, flag, *args) calls `function(flag, *args)` with a literal flag
