"""Detects the instruction sets that this CPU supports."""

cdef extern from *:
    """
    #if defined(__x86_64__)
    #define HAS(feature) __builtin_cpu_supports(feature)
    #else
    #define HAS(feature) 0
    #endif
    #define has_avx2() (HAS("avx2") && HAS("fma") && HAS("bmi2"))
    #define has_avx512() (HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))
    """
    bint has_avx2()
    bint has_avx512()


def detect_instruction_sets():
    return ("baseline",) + ("avx2",) * has_avx2() + ("avx512",) * (has_avx2() and has_avx512())
