cdef enum ReduceOp:
    SUM  # of weight * element
    MAX
    ARGMAX  # the first maximum, with its index
    WEIGHTED_MAX  # of weight * element
    # Twice as fast, but they may drop a NaN. Kernels try them first, and retry if v.test_invalid_flag() reports one.
    MAX_IGNORE_NAN
    WEIGHTED_MAX_IGNORE_NAN
    ARGMAX_IGNORE_NAN
