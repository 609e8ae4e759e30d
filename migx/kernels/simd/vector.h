/* SIMD primitives for one instruction set and one compute type, both selected by the build.
 *
 * A primitive that takes a `count` accesses only the first `count` elements in memory.
 * Each primitive has a portable implementation, and uses intrinsics where compilers generate slow code for that.
 */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#define X86(name) _mm512_##name
#define X86_INT __m512i
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#define X86(name) _mm256_##name
#define X86_INT __m256i
#else
#define VECTOR_BYTES 16
#endif
#if VECTOR_BYTES > 16
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(COMPUTE_float32)
typedef float compute_t;
typedef int32_t index_t;
typedef uint32_t unsigned_index_t;
#define LANES (VECTOR_BYTES / 4)
#define FLOAT_SUFFIX "ps"
#define X86_FLOAT(name) X86(name##_ps)
#define X86_FLOAT_MASK(name) X86(name##_ps_mask)
#elif defined(COMPUTE_float64)
typedef double compute_t;
typedef int64_t index_t;
typedef uint64_t unsigned_index_t;
#define LANES (VECTOR_BYTES / 8)
#define FLOAT_SUFFIX "pd"
#define X86_FLOAT(name) X86(name##_pd)
#define X86_FLOAT_MASK(name) X86(name##_pd_mask)
#else /* int64 lanes have only the portable build */
typedef int64_t compute_t;
typedef int64_t index_t;
typedef uint64_t unsigned_index_t;
#define LANES (VECTOR_BYTES / 8)
#endif

#define IS_INTEGER_BUILD ((compute_t)0.5 == 0)
#define AVX512 (VECTOR_BYTES == 64)
#define AVX2 (VECTOR_BYTES == 32)
#define X86_FLOAT32 (VECTOR_BYTES > 16 && LANES == VECTOR_BYTES / 4)

#define VECTOR_INLINE static inline __attribute__((always_inline, unused))
#define UNROLLED _Pragma("GCC unroll 16")
#define LANES_OF(type) type __attribute__((vector_size(LANES * sizeof(type))))
#define CONVERT __builtin_convertvector

typedef LANES_OF(compute_t) vec;
typedef LANES_OF(index_t) ivec;
typedef LANES_OF(unsigned_index_t) unsigned_ivec;
typedef LANES_OF(float) f32_vec;
typedef LANES_OF(int32_t) i32_vec;
typedef LANES_OF(uint32_t) u32_vec;
typedef LANES_OF(uint16_t) u16_vec;
typedef vec unaligned_vec __attribute__((aligned(1), may_alias));

/* ---- Arithmetic ---- */

VECTOR_INLINE vec v_splat(compute_t x) { return x - (vec){0}; }
VECTOR_INLINE ivec v_splat_int(index_t x) { return x + (ivec){0}; }
VECTOR_INLINE vec v_from_bits(ivec a) { return (vec)a; }
VECTOR_INLINE ivec v_to_bits(vec a) { return (ivec)a; }
VECTOR_INLINE vec v_sub(vec a, vec b) { return a - b; }
VECTOR_INLINE vec v_mul(vec a, vec b) { return a * b; }
VECTOR_INLINE vec v_divide(vec a, vec b) { return a / b; }
VECTOR_INLINE vec v_abs(vec a) { return (vec)((ivec)a & (index_t)(~0ull >> (65 - 8 * sizeof(compute_t)))); }
VECTOR_INLINE vec v_to_compute(ivec a) { return CONVERT(a, vec); }
VECTOR_INLINE ivec v_to_int(vec a) { return CONVERT(a, ivec); }
VECTOR_INLINE ivec v_or_int(ivec a, ivec b) { return a | b; }
VECTOR_INLINE ivec v_and_int(ivec a, ivec b) { return a & b; }
VECTOR_INLINE ivec v_shift_left(ivec a, ivec count) { return (ivec)((unsigned_ivec)a << (unsigned_ivec)count); }
VECTOR_INLINE ivec v_shift_right(ivec a, ivec count) { return a >> count; }
VECTOR_INLINE ivec v_shift_right_unsigned(ivec a, ivec bits) { return (ivec)((unsigned_ivec)a >> (unsigned_ivec)bits); }
VECTOR_INLINE ivec v_sub_int(ivec a, ivec b) { return (ivec)((unsigned_ivec)a - (unsigned_ivec)b); }
VECTOR_INLINE ivec v_add_int(ivec a, ivec b) { return (ivec)((unsigned_ivec)a + (unsigned_ivec)b); }
VECTOR_INLINE ivec v_mul_int(ivec a, ivec b) { return (ivec)((unsigned_ivec)a * (unsigned_ivec)b); }

/* Rounds down, or to the nearest integer with ties to even. */
VECTOR_INLINE vec v_round(vec a, int down) {
#if AVX512
    return down ? X86_FLOAT(roundscale)(a, 9) : X86_FLOAT(roundscale)(a, 8);
#elif AVX2
    return down ? X86_FLOAT(round)(a, 9) : X86_FLOAT(round)(a, 8);
#else
    UNROLLED for (int i = 0; i < LANES; i++) a[i] = down ? floor(a[i]) : rint(a[i]);
    return a;
#endif
}

/* Adding two NaNs returns the first. Assembly fixes the operand order, so that all loops return the same bits. */
VECTOR_INLINE vec v_add(vec a, vec b) {
#if AVX512 || AVX2
    __asm__("vadd" FLOAT_SUFFIX " %2, %1, %0" : "=v"(a) : "v"(a), "vm"(b));
#elif defined(__x86_64__) && defined(FLOAT_SUFFIX)
    __asm__("add" FLOAT_SUFFIX " %1, %0" : "+x"(a) : "x"(b));
#elif defined(__aarch64__) && defined(COMPUTE_float32)
    __asm__("fadd %0.4s, %0.4s, %1.4s" : "+w"(a) : "w"(b));
#elif defined(__aarch64__) && defined(COMPUTE_float64)
    __asm__("fadd %0.2d, %0.2d, %1.2d" : "+w"(a) : "w"(b));
#else
    a += b;
#endif
    return a;
}

VECTOR_INLINE ivec v_iota(void) {
    ivec out = {0};
    UNROLLED for (int i = 0; i < LANES; i++) out[i] = i;
    return out;
}

/* v_fma is a * b + c. The compiler may contract nothing else, so that loop tails round as loop bodies do.
 * v_max and v_min return b if either operand is NaN. */
#if AVX512 || AVX2
VECTOR_INLINE vec v_fma(vec a, vec b, vec c) { return X86_FLOAT(fmadd)(a, b, c); }
VECTOR_INLINE vec v_sqrt(vec a) { return X86_FLOAT(sqrt)(a); }
VECTOR_INLINE vec v_max(vec a, vec b) { return X86_FLOAT(max)(a, b); }
VECTOR_INLINE vec v_min(vec a, vec b) { return X86_FLOAT(min)(a, b); }
#else
VECTOR_INLINE vec v_fma(vec a, vec b, vec c) { return v_add(a * b, c); }
VECTOR_INLINE vec v_sqrt(vec a) {
    UNROLLED for (int i = 0; i < LANES; i++) a[i] = sqrt(a[i]);
    return a;
}
#endif

/* ---- Comparison ---- */

#if AVX512
typedef __mmask16 mask;
VECTOR_INLINE int v_any(mask m) { return m != 0; }
VECTOR_INLINE mask v_mask_first_lanes(intptr_t count) { return _bzhi_u32(~0u, count); }
VECTOR_INLINE mask v_greater(vec a, vec b) { return X86_FLOAT_MASK(cmp)(a, b, _CMP_GT_OQ); }
VECTOR_INLINE mask v_equal(ivec a, ivec b) {
    return sizeof(compute_t) == 4 ? _mm512_cmpeq_epi32_mask((__m512i)a, (__m512i)b)
                                  : _mm512_cmpeq_epi64_mask((__m512i)a, (__m512i)b);
}
VECTOR_INLINE mask v_is_negative(ivec a) {
    return sizeof(compute_t) == 4 ? _mm512_movepi32_mask((__m512i)a) : _mm512_movepi64_mask((__m512i)a);
}
VECTOR_INLINE mask v_greater_or_nan(vec a, vec b) {
    return X86_FLOAT_MASK(mask_cmp)(X86_FLOAT_MASK(cmp)(b, b, _CMP_ORD_Q), a, b, _CMP_NLE_UQ);
}
VECTOR_INLINE vec v_select(mask m, vec a, vec b) { return X86_FLOAT(mask_blend)(m, b, a); }
VECTOR_INLINE vec v_max_propagate_nan(vec maximum, vec x) {
    return X86_FLOAT(mask_max)(x, X86_FLOAT_MASK(cmp)(x, x, _CMP_ORD_Q), x, maximum);
}
#else
typedef ivec mask;
VECTOR_INLINE mask v_mask_first_lanes(intptr_t count) { return (mask)(v_iota() < (index_t)count); }
VECTOR_INLINE mask v_greater(vec a, vec b) { return (mask)(a > b); }
VECTOR_INLINE mask v_equal(ivec a, ivec b) { return (mask)(a == b); }
VECTOR_INLINE mask v_is_negative(ivec a) { return a >> (8 * sizeof(index_t) - 1); }
/* a > b, or a is NaN and b is not. */
VECTOR_INLINE mask v_greater_or_nan(vec a, vec b) { return (mask)(~(a <= b) & (b == b)); }
#if AVX2
VECTOR_INLINE int v_any(mask m) { return X86_FLOAT(movemask)((vec)m); }
VECTOR_INLINE vec v_select(mask m, vec a, vec b) { return X86_FLOAT(blendv)(b, a, (vec)m); }
#else
typedef uint64_t u64x2 __attribute__((vector_size(16)));
VECTOR_INLINE int v_any(mask m) { return (((u64x2)m)[0] | ((u64x2)m)[1]) != 0; }
VECTOR_INLINE vec v_select(mask m, vec a, vec b) { return (vec)(((ivec)a & m) | ((ivec)b & ~m)); }
VECTOR_INLINE vec v_max(vec a, vec b) { return v_select(v_greater(a, b), a, b); }
VECTOR_INLINE vec v_min(vec a, vec b) { return v_select(v_greater(b, a), a, b); }
#endif
/* Returns x if it is NaN, and `maximum` on a tie. */
VECTOR_INLINE vec v_max_propagate_nan(vec maximum, vec x) { return v_select((mask)(x != x), x, v_max(x, maximum)); }
#endif

/* Bit i is set if lane i is. */
VECTOR_INLINE unsigned v_mask_to_bits(mask m) {
#if AVX512
    return m;
#elif AVX2
    return X86_FLOAT(movemask)((vec)m);
#else
    unsigned bits = 0;
    UNROLLED for (int i = 0; i < LANES; i++) bits |= m[i] & 1 << i;
    return bits;
#endif
}

VECTOR_INLINE mask v_and_masks(mask a, mask b) { return a & b; }
VECTOR_INLINE int v_all(mask m) { return !v_any(m ^ v_mask_first_lanes(LANES)); }

/* Tests and clears this thread's invalid-operation flag, which v_max sets at no cost when an operand is NaN. */
#define HAS_INVALID_FLAG (AVX512 || AVX2)
VECTOR_INLINE int v_test_invalid_flag(void) {
#if HAS_INVALID_FLAG
    unsigned status;
    __asm__ volatile("vstmxcsr %0" : "=m"(status) : : "memory");
    if (!(status & _MM_EXCEPT_INVALID)) return 0;
    status &= ~_MM_EXCEPT_INVALID;
    __asm__ volatile("vldmxcsr %0" : : "m"(status) : "memory");
#endif
    return 1;
}

/* Clears the flag. Returns false where it is unsupported: in the portable build, and under some emulators. */
VECTOR_INLINE int v_clear_invalid_flag(void) {
    static int is_supported = -1;
    if (!HAS_INVALID_FLAG) return 0;
    v_test_invalid_flag();
    if (__atomic_load_n(&is_supported, __ATOMIC_RELAXED) < 0) {
        int can_clear = !v_test_invalid_flag();
        volatile compute_t nan = (compute_t)NAN, probe __attribute__((unused)) = v_max(v_splat(nan), v_splat(0))[0];
        __atomic_store_n(&is_supported, can_clear && v_test_invalid_flag(), __ATOMIC_RELAXED);
    }
    return __atomic_load_n(&is_supported, __ATOMIC_RELAXED);
}

/* ---- Memory ---- */

#if !AVX512
/* For fewer than VECTOR_BYTES bytes. Not inlined, since every loop would contain a copy for each dtype. */
static __attribute__((noinline, unused)) vec load_partial_noinline(const void *src, size_t bytes) {
#if AVX2 /* a vector load after memcpy's small stores would stall store forwarding */
    const uint8_t *tail = (const uint8_t *)src + (bytes & ~3);
    uint32_t tail_bits = bytes & 2 ? tail[0] | tail[1] << 8 : 0;
    if (bytes & 1) tail_bits |= tail[bytes & 2] << 8 * (bytes & 2);
    __m256i words = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), word_count = _mm256_set1_epi32(bytes / 4);
    return (vec)(_mm256_maskload_epi32(src, _mm256_cmpgt_epi32(word_count, words)) |
                 (_mm256_set1_epi32(tail_bits) & _mm256_cmpeq_epi32(word_count, words)));
#else
    vec part = {0};
    memcpy(&part, src, bytes % VECTOR_BYTES);
    return part;
#endif
}

static __attribute__((noinline, unused)) void store_partial_noinline(void *dst, vec part, size_t bytes) {
    memcpy(dst, &part, bytes % VECTOR_BYTES);
}

/* So that registers are spilled only on the path to those calls. */
#define LIKELY(test) __builtin_expect(test, 1)
#else
#define LIKELY(test) (test)
#endif

/* These two copy min(bytes, size) bytes between memory and a vector of `size` bytes. A load zeroes the remainder. */
VECTOR_INLINE void load_masked(void *dst, size_t size, const void *src, size_t bytes) {
    if (LIKELY(bytes >= size)) {
        memcpy(dst, src, size);
        return;
    }
#if AVX512
    uint64_t byte_mask = _bzhi_u64(~0ull, bytes);
    if (size <= 16) {
        __m128i part = _mm_maskz_loadu_epi8(byte_mask, src);
        memcpy(dst, &part, size);
    } else if (size == 32) {
        __m256i part = _mm256_maskz_loadu_epi8(byte_mask, src);
        memcpy(dst, &part, 32);
    } else {
        __m512i part = _mm512_maskz_loadu_epi8(byte_mask, src);
        memcpy(dst, &part, 64);
    }
#else
    vec part = load_partial_noinline(src, bytes);
    memcpy(dst, &part, size);
#endif
}

VECTOR_INLINE void store_masked(void *dst, const void *src, size_t size, size_t bytes) {
    if (LIKELY(bytes >= size)) {
        memcpy(dst, src, size);
        return;
    }
#if AVX512
    uint64_t byte_mask = _bzhi_u64(~0ull, bytes);
    if (size <= 16) {
        __m128i part = {0};
        memcpy(&part, src, size);
        _mm_mask_storeu_epi8(dst, byte_mask, part);
    } else if (size == 32) {
        _mm256_mask_storeu_epi8(dst, byte_mask, _mm256_loadu_si256(src));
    } else {
        _mm512_mask_storeu_epi8(dst, byte_mask, _mm512_loadu_si512(src));
    }
#else
    vec part = {0};
    memcpy(&part, src, size);
    store_partial_noinline(dst, part, bytes);
#endif
}

#define LOAD(type, p, count) ({ LANES_OF(type) x; load_masked(&x, sizeof x, p, (count) * sizeof(type)); x; })
#define STORE(type, p, a, count) ({ LANES_OF(type) x = a; store_masked(p, &x, sizeof x, (count) * sizeof(type)); })

VECTOR_INLINE vec v_load(const void *p) { return *(const unaligned_vec *)p; }
VECTOR_INLINE void v_store(void *p, vec a) { *(unaligned_vec *)p = a; }

/* Keeps a loaded vector in its register. GCC would reload it, even if it straddles two cache lines. */
VECTOR_INLINE vec v_force_register(vec a) {
#if AVX512 || AVX2
    __asm__("" : "+v"(a));
#endif
    return a;
}

/* Hides how `count` was computed. GCC would branch on that inside a loop, where one mask handles all cases. */
VECTOR_INLINE intptr_t v_optimization_barrier(intptr_t count) {
    __asm__("" : "+r"(count));
    return count;
}

/* The lanes from `count` on are zero. */
VECTOR_INLINE vec v_load_partial(const void *p, intptr_t count) {
#if AVX512
    return __builtin_constant_p(count) && count == LANES ? v_load(p)
                                                         : (vec)X86_FLOAT(maskz_loadu)(_bzhi_u32(~0u, count), p);
#elif AVX2
    return count >= LANES ? v_load(p) : (vec)X86_FLOAT(maskload)(p, (__m256i)v_mask_first_lanes(count));
#else
    if (count >= LANES) return v_load(p);
    vec out = {0};
    UNROLLED for (int i = 0; i < LANES - 1; i++) if (i < count) out[i] = ((const compute_t *)p)[i];
    return out;
#endif
}

VECTOR_INLINE void v_store_partial(void *p, vec a, intptr_t count) {
#if AVX512
    if (__builtin_constant_p(count) && count == LANES) v_store(p, a);
    else X86_FLOAT(mask_storeu)(p, _bzhi_u32(~0u, count), a);
#elif AVX2
    if (count >= LANES) v_store(p, a);
    /* vmaskmov stores are microcoded on Zen 2 and 3. In assembly, these branches add no compile time. */
    else if (count > 0) __asm__(
        "test $16, %b3; jz 1f; vmovups %x1, (%0); vextractf128 $1, %t1, %x1; add $16, %0\n"
        "1: test $8, %b3; jz 2f; vmovlps %x1, (%0); vunpckhpd %x1, %x1, %x1; add $8, %0\n"
        "2: test $4, %b3; jz 3f; vmovss %x1, (%0)\n3:"
        : "+&r"(p), "+x"(a), "+m"(*(char (*)[VECTOR_BYTES])p) : "r"(count * sizeof(compute_t)) : "cc");
#else
    if (count >= LANES) v_store(p, a);
    else UNROLLED for (int i = 0; i < LANES - 1; i++) if (i < count) ((compute_t *)p)[i] = a[i];
#endif
}

/* A non-temporal store. `p` must be aligned to VECTOR_BYTES, and v_fence() must follow the last one. */
#if AVX512 || AVX2
VECTOR_INLINE void v_stream(void *p, vec a) { X86_FLOAT(stream)(p, a); }
VECTOR_INLINE void v_fence(void) { _mm_sfence(); }
#else
VECTOR_INLINE void v_stream(void *p, vec a) { v_store(p, a); }
VECTOR_INLINE void v_fence(void) {}
#endif

/* Prefetches into L2. Measured on memory-bound kernels: 1.1 to 1.5 times as fast as prefetching into L1. */
VECTOR_INLINE void v_prefetch(const void *p) {
    __builtin_prefetch(p, 0, 2);
    __asm__ volatile(""); /* otherwise GCC removes a function that only prefetches */
}

/* ---- Floating-point conversions ---- */

VECTOR_INLINE u32_vec select32(i32_vec m, u32_vec a, u32_vec b) { return (a & (u32_vec)m) | (b & ~(u32_vec)m); }

VECTOR_INLINE vec v_load_float32(const void *p, intptr_t count) {
#if defined(COMPUTE_float64) && VECTOR_BYTES > 16 /* GCC would convert each half by itself */
    return X86(cvtps_pd)(LOAD(float, p, count));
#else
    return CONVERT(LOAD(float, p, count), vec);
#endif
}
VECTOR_INLINE void v_store_float32(void *p, vec a, intptr_t count) { STORE(float, p, CONVERT(a, f32_vec), count); }

#if X86_FLOAT32
VECTOR_INLINE __m128i load_low_bytes(const void *p, size_t size) {
    return size == 8 ? _mm_loadl_epi64(p) : _mm_loadu_si128(p);
}
#if AVX512
#define X86_HALF_INT __m256i
#define NARROW16(a) ((u16_vec)_mm512_cvtepi32_epi16((__m512i)(a)))
#define NARROW8(a) _mm512_cvtepi32_epi8((__m512i)(a))
#else
#define X86_HALF_INT __m128i
VECTOR_INLINE __m128i narrow16(__m256i a) {
    a &= _mm256_set1_epi32(0xffff);
    return _mm_packus_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256(a, 1));
}
#define NARROW16(a) ((u16_vec)narrow16((__m256i)(a)))
#define NARROW8(a) _mm_shuffle_epi8(narrow16((__m256i)(a)), _mm_set1_epi64x(0x0e0c0a0806040200))
#endif
#define WIDEN16(sign, a) ((i32_vec)X86(cvtep##sign##16_epi32)((X86_HALF_INT)(a)))
#define WIDEN8(sign, a) ({ __auto_type bytes = a; (i32_vec)X86(cvtep##sign##8_epi32)(load_low_bytes(&bytes, LANES)); })
#define STORE8(p, a, count) ({ __m128i x = NARROW8(a); __asm__("" : "+v"(x)); store_masked(p, &x, LANES, count); })
#else
#define WIDEN16(sign, a) CONVERT(a, i32_vec)
#define WIDEN8(sign, a) CONVERT(a, i32_vec)
#define NARROW16(a) CONVERT(a, u16_vec)
#define STORE8(p, a, count) STORE(uint8_t, p, CONVERT(a, LANES_OF(uint8_t)), count)
#endif

VECTOR_INLINE vec v_load_float16(const void *p, intptr_t count) {
    u16_vec half = LOAD(uint16_t, p, count);
#if X86_FLOAT32
    return X86(cvtph_ps)((X86_HALF_INT)half);
#else
    u32_vec bits = CONVERT(half, u32_vec), magnitude = (bits & 0x7fff) << 13;
    u32_vec scaled = (u32_vec)((f32_vec)magnitude * 0x1p112f);
    magnitude = select32(magnitude >= 0x0f800000, magnitude | 0x7f800000, scaled);
    return CONVERT((f32_vec)(magnitude | (bits >> 15 << 31)), vec);
#endif
}

VECTOR_INLINE void v_store_float16(void *p, vec a, intptr_t count) {
#if X86_FLOAT32
    STORE(uint16_t, p, (u16_vec)X86(cvtps_ph)(a, _MM_FROUND_TO_NEAREST_INT), count);
#else
    u32_vec bits = (u32_vec)CONVERT(a, f32_vec), magnitude = bits & 0x7fffffff, zero = {0};
    /* Adding 0.5 rounds a subnormal half into the lowest bits of the sum. */
    u32_vec subnormal = (u32_vec)((f32_vec)magnitude + 0.5f) - 0x3f000000;
    u32_vec normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    u32_vec non_finite = select32(magnitude > 0x7f800000, zero + 0x7e00, zero + 0x7c00);
    u32_vec half = select32(magnitude >= 0x47800000, non_finite, select32(magnitude < 0x38800000, subnormal, normal));
    STORE(uint16_t, p, NARROW16(half | (bits >> 31 << 15)), count);
#endif
}

VECTOR_INLINE vec v_load_bfloat16(const void *p, intptr_t count) {
    return CONVERT((f32_vec)((u32_vec)WIDEN16(u, LOAD(uint16_t, p, count)) << 16), vec);
}

VECTOR_INLINE void v_store_bfloat16(void *p, vec a, intptr_t count) {
    f32_vec value = CONVERT(a, f32_vec);
    u32_vec bits = (u32_vec)value, rounded = bits + 0x7fff + (bits >> 16 & 1);
    STORE(uint16_t, p, NARROW16(select32(value != value, bits | 0x400000, rounded) >> 16), count);
}

/* ---- Permutations ---- */

/* Lane i of the result is lane index[i] of the concatenation of a and b. */
VECTOR_INLINE vec shuffle(vec a, vec b, ivec index) {
#if defined(__clang__)
    vec out;
    UNROLLED for (int i = 0; i < LANES; i++) out[i] = (index[i] & LANES ? b : a)[index[i] & (LANES - 1)];
    return out;
#else
    return __builtin_shuffle(a, b, index);
#endif
}

/* Each returns every second or third lane of the concatenation of its operands. */
#if AVX2 && X86_FLOAT32
#define DEINTERLEAVE(a, b, odd) (vec)_mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps(a, b, odd ? 0xdd : 0x88), 0xd8)
#else
#define DEINTERLEAVE(a, b, odd) shuffle(a, b, 2 * v_iota() + odd)
#endif
VECTOR_INLINE vec v_deinterleave_even(vec a, vec b) { return DEINTERLEAVE(a, b, 0); }
VECTOR_INLINE vec v_deinterleave_odd(vec a, vec b) { return DEINTERLEAVE(a, b, 1); }
VECTOR_INLINE vec v_deinterleave_thirds(vec a, vec b, vec c) { /* no two selected elements share a lane */
    const ivec lane = v_iota();
    a = shuffle(a, b, lane + ((ivec)((lane + LANES) % 3 == 0) & LANES));
    a = shuffle(a, c, lane + ((ivec)((lane + 2 * LANES) % 3 == 0) & LANES));
    return shuffle(a, a, 3 * lane % LANES);
}

/* Selects lanes of a (v_permute), or of a and b (v_permute2). A negative index selects zero. */
#if AVX512
VECTOR_INLINE mask is_valid(ivec index) {
    return sizeof(compute_t) == 4 ? _mm512_cmpge_epi32_mask((__m512i)index, (__m512i){0})
                                  : _mm512_cmpge_epi64_mask((__m512i)index, (__m512i){0});
}
VECTOR_INLINE vec v_permute(vec a, ivec index) {
    return X86_FLOAT(maskz_permutexvar)(is_valid(index), (__m512i)index, a);
}
VECTOR_INLINE vec v_permute2(vec a, vec b, ivec index) {
    return X86_FLOAT(maskz_permutex2var)(is_valid(index), a, (__m512i)index, b);
}
#elif X86_FLOAT32 /* GCC's version of the portable code has slower blends */
VECTOR_INLINE vec v_permute(vec a, ivec index) { return _mm256_andnot_ps((vec)(index >> 31), shuffle(a, a, index)); }
VECTOR_INLINE vec v_permute2(vec a, vec b, ivec index) {
    vec selected = _mm256_blendv_ps(shuffle(a, a, index), shuffle(b, b, index), (vec)((u32_vec)index << 28));
    return _mm256_andnot_ps((vec)(index >> 31), selected);
}
#else
VECTOR_INLINE vec v_permute(vec a, ivec index) { return (vec)((ivec)shuffle(a, a, index) & ~(index < 0)); }
VECTOR_INLINE vec v_permute2(vec a, vec b, ivec index) { return (vec)((ivec)shuffle(a, b, index) & ~(index < 0)); }
#endif

/* Byte i of the result is byte index[i] of the same 128-bit block of a. */
VECTOR_INLINE vec v_shuffle_bytes(vec a, ivec index) {
#if AVX512 || AVX2
    return (vec)X86(shuffle_epi8)((X86_INT)a, (X86_INT)index);
#else
    typedef uint8_t u8x16 __attribute__((vector_size(16)));
    u8x16 out = {0};
    UNROLLED for (int i = 0; i < 16; i++) out[i] = ((u8x16)a)[((u8x16)index)[i] & 15];
    return (vec)out;
#endif
}

/* Selects uint8 elements of a, or of a and b, by the indices in pair[k], and converts them.
 * With AVX-512, the calls for both members of `pair` share one permutation of 16-bit words. */
VECTOR_INLINE vec v_permute_bytes(vec a, vec b, int uses_b, const ivec *pair, int k) {
    ivec index = pair[k];
#if AVX512 && X86_FLOAT32
    __m512i word_index = (__m512i)((pair[0] >> 1 & 0xffff) | (pair[1] >> 1) * 0x10000);
    __m512i words = uses_b ? _mm512_permutex2var_epi16((__m512i)a, word_index, (__m512i)b)
                           : _mm512_permutexvar_epi16(word_index, (__m512i)a);
    return CONVERT((ivec)_mm512_shuffle_epi8(
        words, (__m512i)(((index & 1) + 2 * k + v_iota() % 4 * 4 - 256) | index >> 31)), vec);
#else
    ivec lane = index >> (sizeof(compute_t) == 4 ? 2 : 3);
    ivec word = (ivec)(uses_b ? v_permute2(a, b, lane) : v_permute(a, lane));
#if X86_FLOAT32
    return CONVERT((ivec)v_shuffle_bytes((vec)word, (index & 3) + v_iota() % 4 * 4 - 256), vec);
#else
    return CONVERT(word >> (index & (sizeof(compute_t) - 1)) * 8 & 255, vec);
#endif
#endif
}

enum { BLOCK = 16 / sizeof(compute_t), BLOCKS = LANES / BLOCK };

/* Transposes each BLOCK of the `count` vectors in place, within 128-bit blocks, which is cheap. */
VECTOR_INLINE void transpose_blocks(vec *rows, int count) {
    const ivec lane = v_iota(), zip = lane / BLOCK * BLOCK + lane % BLOCK / 2 + lane % BLOCK % 2 * LANES;
    vec next[LANES];
    UNROLLED for (int round = 1; round < BLOCK; round *= 2) {
        UNROLLED for (int i = 0; i < count; i++) {
            int row = i / BLOCK * BLOCK + i % BLOCK / 2;
            next[i] = shuffle(rows[row], rows[row + BLOCK / 2], zip + i % 2 * (BLOCK / 2));
        }
        UNROLLED for (int i = 0; i < count; i++) rows[i] = next[i];
    }
}

VECTOR_INLINE void v_transpose(vec *rows) {
    const ivec unzip = v_iota() / BLOCK * 2 * BLOCK + v_iota() % BLOCK;
    vec next[LANES];
    transpose_blocks(rows, LANES);
    UNROLLED for (int round = 1; round < BLOCKS; round *= 2) {
        UNROLLED for (int i = 0; i < LANES; i++) {
            int row = i / BLOCK * 2 % BLOCKS * BLOCK + i % BLOCK;
            next[i] = shuffle(rows[row], rows[row + BLOCK], unzip + i * 2 / LANES * BLOCK);
        }
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
}

/* Lane i of the result is the sum of the lanes of rows[i]. The rows are overwritten. */
VECTOR_INLINE vec v_sum_lanes(vec *rows) {
    const ivec unzip = v_iota() / BLOCK * 2 * BLOCK + v_iota() % BLOCK;
    transpose_blocks(rows, LANES);
    UNROLLED for (int i = 0; i < BLOCKS; i++) {
        vec sum = rows[i * BLOCK];
        UNROLLED for (int j = 1; j < BLOCK; j++) sum += rows[i * BLOCK + j];
        rows[i] = sum;
    }
    UNROLLED for (int count = BLOCKS / 2; count; count /= 2)
        UNROLLED for (int i = 0; i < count; i++)
            rows[i] = shuffle(rows[2 * i], rows[2 * i + 1], unzip) +
                      shuffle(rows[2 * i], rows[2 * i + 1], unzip + BLOCK);
    return rows[0];
}

/* Converts `count` vectors, at most 3, from tuples of `count` elements to one vector for each member, or back. */
VECTOR_INLINE void v_transpose_tuples(vec *rows, int count, int interleaves) {
    vec out[3];
#if AVX2 && X86_FLOAT32 /* half the cost of the general shuffles, which cross blocks lane by lane */
    if (count == 2 && interleaves) {
        vec low = _mm256_unpacklo_ps(rows[0], rows[1]), high = _mm256_unpackhi_ps(rows[0], rows[1]);
        rows[0] = _mm256_permute2f128_ps(low, high, 0x20), rows[1] = _mm256_permute2f128_ps(low, high, 0x31);
        return;
    } else if (count == 2) {
        vec low = _mm256_permute2f128_ps(rows[0], rows[1], 0x20), high = _mm256_permute2f128_ps(rows[0], rows[1], 0x31);
        rows[0] = _mm256_shuffle_ps(low, high, 0x88), rows[1] = _mm256_shuffle_ps(low, high, 0xdd);
        return;
    }
#endif
    UNROLLED for (int i = 0; i < count; i++) {
        ivec flat = v_iota() + i * LANES;
        ivec source = interleaves ? flat % count * LANES + flat / count : v_iota() * count + i;
        out[i] = shuffle(rows[0], rows[count > 1], source & (2 * LANES - 1));
        if (count == 3) out[i] = shuffle(out[i], rows[2], ((source >= 2 * LANES) & (source - LANES)) |
                                                           ((source < 2 * LANES) & v_iota()));
    }
    UNROLLED for (int i = 0; i < count; i++) rows[i] = out[i];
}

#if defined(COMPUTE_float32)
/* Loads a slot of 8 bytes from each of the `addresses`. Broadcasts take no shuffle port, and beat hardware gathers. */
VECTOR_INLINE vec load_slots(const char *const *addresses) {
    typedef double unaligned_slot __attribute__((aligned(1), may_alias, unused));
#define BROADCAST_SLOT(i) X86(set1_pd)(*(const unaligned_slot *)addresses[i])
#if AVX512
    __m512d slots = BROADCAST_SLOT(0);
    UNROLLED for (int i = 1; i < 8; i++) slots = _mm512_mask_mov_pd(slots, 1 << i, BROADCAST_SLOT(i));
    return (vec)slots;
#elif AVX2
    return (vec)_mm256_blend_pd(_mm256_blend_pd(BROADCAST_SLOT(0), BROADCAST_SLOT(1), 10),
                                _mm256_blend_pd(BROADCAST_SLOT(2), BROADCAST_SLOT(3), 10), 12);
#else
    u64x2 slots;
    UNROLLED for (int i = 0; i < 2; i++) memcpy((char *)&slots + 8 * i, addresses[i], 8);
    return (vec)slots;
#endif
}
#endif

/* Like v_transpose_tuples for pairs, but within 128-bit blocks: each takes half its lanes from either row. */
VECTOR_INLINE void v_deinterleave_blocks(vec *rows) {
    const ivec even = v_iota() / BLOCK * BLOCK + v_iota() * 2 % BLOCK + v_iota() % BLOCK * 2 / BLOCK * LANES;
    vec odd = shuffle(rows[0], rows[1], even + 1);
    rows[0] = shuffle(rows[0], rows[1], even), rows[1] = odd;
}

/* Lane i of pair[k] becomes element k at addresses[i]. With float32, `order` may first shuffle each block's bytes. */
VECTOR_INLINE void load_pairs(const char *const *addresses, const ivec *order, vec *pair) {
#if defined(COMPUTE_float32)
    UNROLLED for (int j = 0; j < 2; j++) { /* each block takes two of its four lanes from either half */
        const char *slots[LANES / 2];
        UNROLLED for (int i = 0; i < LANES / 2; i++) slots[i] = addresses[i / 2 * 4 + i % 2 + 2 * j];
        pair[j] = order ? v_shuffle_bytes(load_slots(slots), *order) : load_slots(slots);
    }
    v_deinterleave_blocks(pair);
#else
    UNROLLED for (int k = 0; k < 2; k++) {
        vec elements = {0};
        UNROLLED for (int i = 0; i < LANES; i++) elements[i] = ((const compute_t *)addresses[i])[k];
        pair[k] = elements;
    }
#endif
}

/* These two take the addresses as indices of elements, or as offsets in bytes. */
VECTOR_INLINE void v_gather_pairs(const compute_t *p, const index_t *indices, vec *pair) {
    const char *addresses[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) addresses[i] = (const char *)(p + indices[i]);
    load_pairs(addresses, NULL, pair);
}

#define v_gather_pairs_at(p, offsets, order, pair) ({ /* offsets of any integer type */ \
    const char *slots_[LANES]; \
    UNROLLED for (int i_ = 0; i_ < LANES; i_++) slots_[i_] = (p) + (offsets)[i_]; \
    load_pairs(slots_, order, pair); \
})

/* Lane i of taps[k] becomes element i * stride + k at p, for each k below BLOCK. */
VECTOR_INLINE void v_load_strided(const void *p, intptr_t stride, vec *taps) {
    UNROLLED for (int i = 0; i < BLOCK; i++) {
        const compute_t *row = (const compute_t *)p + i * stride;
#if AVX2
        taps[i] = (vec)_mm256_loadu2_m128((const float *)(row + BLOCK * stride), (const float *)row);
#else
        UNROLLED for (int j = 0; j < LANES; j++) taps[i][j] = row[j / BLOCK * BLOCK * stride + j % BLOCK];
#endif
    }
    transpose_blocks(taps, BLOCK);
}

/* ---- Integer conversions: stores round half to even and saturate ---- */

VECTOR_INLINE vec round_saturate(vec a, double low, double high) {
#if !defined(COMPUTE_int64)
    const compute_t magic = sizeof(compute_t) == 4 ? 0x1.8p23 : 0x1.8p52; /* adding it leaves no fraction bits */
    a = v_min(v_max(a, v_splat(low)), v_splat(high));
    if (!X86_FLOAT32) a = a + magic - magic;
#endif
    return a;
}
#if X86_FLOAT32
#define TO_INT32(a, low, high) ((i32_vec)X86(cvtps_epi32)(round_saturate(a, low, high)))
#else
#define TO_INT32(a, low, high) CONVERT(round_saturate(a, low, high), i32_vec)
#endif

VECTOR_INLINE vec v_load_bytes(const void *p, intptr_t count) { vec x; load_masked(&x, sizeof x, p, count); return x; }
VECTOR_INLINE void v_store_bytes(void *p, vec a, intptr_t count) { store_masked(p, &a, sizeof a, count); }

#define DEFINE_LOAD(dtype, lanes) \
    VECTOR_INLINE vec v_load_##dtype(const void *p, intptr_t count) { return CONVERT(lanes, vec); }
DEFINE_LOAD(uint8, WIDEN8(u, LOAD(uint8_t, p, count)))
DEFINE_LOAD(int8, WIDEN8(i, LOAD(int8_t, p, count)))
DEFINE_LOAD(uint16, WIDEN16(u, LOAD(uint16_t, p, count)))
DEFINE_LOAD(int16, WIDEN16(i, LOAD(int16_t, p, count)))
DEFINE_LOAD(uint32, LOAD(uint32_t, p, count))
DEFINE_LOAD(int32, LOAD(int32_t, p, count))

VECTOR_INLINE void v_store_uint8(void *p, vec a, intptr_t count) {
#if AVX512 && X86_FLOAT32
    __m128i bytes = _mm512_cvtusepi32_epi8(_mm512_cvtps_epi32(v_max(a, v_splat(0))));
    __asm__("" : "+v"(bytes));
    store_masked(p, &bytes, LANES, count);
#else
    STORE8(p, TO_INT32(a, 0, UINT8_MAX), count);
#endif
}

#define DEFINE_STORE(dtype, statement) VECTOR_INLINE void v_store_##dtype(void *p, vec a, intptr_t count) { statement; }
DEFINE_STORE(int8, STORE8(p, TO_INT32(a, INT8_MIN, INT8_MAX), count))
DEFINE_STORE(uint16, STORE(uint16_t, p, NARROW16(TO_INT32(a, 0, UINT16_MAX)), count))
DEFINE_STORE(int16, STORE(uint16_t, p, NARROW16(TO_INT32(a, INT16_MIN, INT16_MAX)), count))
DEFINE_STORE(uint32, STORE(uint32_t, p, CONVERT(round_saturate(a, 0, UINT32_MAX), u32_vec), count))
DEFINE_STORE(int32, STORE(int32_t, p, TO_INT32(a, INT32_MIN, INT32_MAX), count))

/* Stores a[i] + offset + i * stride as int64. */
VECTOR_INLINE void v_store_widened(void *p, ivec a, int64_t offset, int64_t stride, intptr_t count) {
    enum { INT64_LANES = VECTOR_BYTES / 8 };
    typedef int64_t i64_vec __attribute__((vector_size(VECTOR_BYTES)));
    UNROLLED for (int j = 0; j < LANES; j += INT64_LANES) {
        i64_vec part, lane;
        UNROLLED for (int i = 0; i < INT64_LANES; i++) part[i] = a[j + i], lane[i] = j + i;
#if X86_FLOAT32 && AVX512
        part = (i64_vec)_mm512_cvtepi32_epi64(j ? _mm512_extracti64x4_epi64((__m512i)a, 1)
                                              : _mm512_castsi512_si256((__m512i)a));
#elif X86_FLOAT32
        part = (i64_vec)_mm256_cvtepi32_epi64(j ? _mm256_extracti128_si256((__m256i)a, 1)
                                              : _mm256_castsi256_si128((__m256i)a));
#endif
        part += lane * stride + offset;
        store_masked((int64_t *)p + j, &part, VECTOR_BYTES, count > j ? 8 * (count - j) : 0);
    }
}

/* ---- Fixed point: each lane of an ivec holds a pair of int16 ---- */

#if defined(COMPUTE_float32)
typedef int16_t i16_vec __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t u16_pairs __attribute__((vector_size(VECTOR_BYTES)));

/* Returns the even or the odd bytes, as int16. */
VECTOR_INLINE ivec v_widen_alternate_bytes(ivec a, int odd) {
    typedef uint16_t words __attribute__((vector_size(VECTOR_BYTES)));
    return (ivec)(odd ? (words)a >> 8 : (words)a & 255);
}

/* Interleaves the first or the second halves of each 128-bit block of a and b. */
VECTOR_INLINE ivec v_interleave_int16(ivec a, ivec b, int second) {
#if X86_FLOAT32
    return (ivec)(second ? X86(unpackhi_epi16)((X86_INT)a, (X86_INT)b) : X86(unpacklo_epi16)((X86_INT)a, (X86_INT)b));
#else
    return (ivec)(second ? __builtin_shufflevector((i16_vec)a, (i16_vec)b, 4, 12, 5, 13, 6, 14, 7, 15)
                         : __builtin_shufflevector((i16_vec)a, (i16_vec)b, 0, 8, 1, 9, 2, 10, 3, 11));
#endif
}

VECTOR_INLINE ivec v_add_int16(ivec a, ivec b) { return (ivec)((u16_pairs)a + (u16_pairs)b); }
VECTOR_INLINE ivec v_sub_int16(ivec a, ivec b) { return (ivec)((u16_pairs)a - (u16_pairs)b); }

VECTOR_INLINE ivec v_clamp_int16(ivec a, int16_t high) {
    i16_vec x = (i16_vec)a & ((i16_vec)a > 0), exceeds = x > high;
    return (ivec)((x & ~exceeds) | (high & exceeds));
}

/* Returns a * b / 2**15, with halves rounded up. */
VECTOR_INLINE ivec v_multiply_q15(ivec a, ivec b) {
#if X86_FLOAT32
    return (ivec)X86(mulhrs_epi16)((X86_INT)a, (X86_INT)b);
#elif defined(__aarch64__)
    return (ivec)vqrdmulhq_s16((int16x8_t)a, (int16x8_t)b);
#else
    typedef int32_t wide __attribute__((vector_size(32)));
    return (ivec)CONVERT((CONVERT((i16_vec)a, wide) * CONVERT((i16_vec)b, wide) + 0x4000) >> 15, i16_vec);
#endif
}

/* Returns a * a_weight + b * b_weight as int16, for the bytes in the first or the second half of each block. */
VECTOR_INLINE ivec v_weigh_bytes(ivec a, ivec b, int second, int8_t a_weight, int8_t b_weight) {
#if X86_FLOAT32
    X86_INT pairs = second ? X86(unpackhi_epi8)((X86_INT)a, (X86_INT)b) : X86(unpacklo_epi8)((X86_INT)a, (X86_INT)b);
    return (ivec)X86(maddubs_epi16)(pairs, X86(set1_epi16)((uint8_t)a_weight | b_weight * 256));
#else
    typedef uint8_t u8x8 __attribute__((vector_size(8)));
    return (ivec)(CONVERT((u8x8)((u64x2)a)[second], i16_vec) * a_weight +
                  CONVERT((u8x8)((u64x2)b)[second], i16_vec) * b_weight);
#endif
}

/* Adds to `sum` the dot product of the pairs in each lane. Like all integer sums here it wraps, as unused lanes may. */
VECTOR_INLINE ivec v_add_pair_products(ivec sum, ivec a, ivec b) {
#if X86_FLOAT32
    return (ivec)((u32_vec)sum + (u32_vec)X86(madd_epi16)((X86_INT)a, (X86_INT)b));
#elif defined(__aarch64__)
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    int32x4_t products = vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
    return (ivec)((u32_vec)sum + (u32_vec)products);
#elif defined(__SSE2__)
    return (ivec)((u32_vec)sum + (u32_vec)_mm_madd_epi16((__m128i)a, (__m128i)b));
#else
    ivec low = ((ivec)((u32_vec)a << 16) >> 16) * ((ivec)((u32_vec)b << 16) >> 16);
    return (ivec)((u32_vec)sum + (u32_vec)low + (u32_vec)((a >> 16) * (b >> 16)));
#endif
}

/* Both shift int32 right into the range of int16. This one pairs the lanes of `even` and `odd`, for shifts up to 16. */
VECTOR_INLINE ivec v_narrow_alternate(ivec even, ivec odd, ivec shift) {
    even >>= shift, odd = (ivec)((u32_vec)odd << (u32_vec)(16 - shift));
#if AVX2
    return (ivec)_mm256_blend_epi16((__m256i)even, (__m256i)odd, 0xaa);
#else
    return (even & 0xffff) | (odd & ~0xffff);
#endif
}

/* This one concatenates each 128-bit block of a and b, which reverses v_interleave_int16. */
VECTOR_INLINE ivec v_narrow_blocks(ivec a, ivec b, ivec shift) {
#if X86_FLOAT32
    return (ivec)X86(packs_epi32)((X86_INT)(a >> shift), (X86_INT)(b >> shift));
#else
    return (ivec)__builtin_shufflevector((i16_vec)(a >> shift), (i16_vec)(b >> shift), 0, 2, 4, 6, 8, 10, 12, 14);
#endif
}

/* Saturates the int16 of a, then of b, to uint8. */
VECTOR_INLINE ivec v_narrow_to_uint8(ivec a, ivec b) {
#if AVX512
    return (ivec)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7),
                                          _mm512_packus_epi16((__m512i)a, (__m512i)b));
#elif AVX2
    return (ivec)_mm256_permute4x64_epi64(_mm256_packus_epi16((__m256i)a, (__m256i)b), 0xd8);
#elif defined(__aarch64__)
    return (ivec)vqmovun_high_s16(vqmovun_s16((int16x8_t)a), (int16x8_t)b);
#else
    typedef uint8_t u8x16 __attribute__((vector_size(16)));
    i16_vec x = (i16_vec)a, y = (i16_vec)b;
    return (ivec)__builtin_shufflevector((u8x16)((x & (x > 0)) | (x > 255)), (u8x16)((y & (y > 0)) | (y > 255)),
                                         0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
#endif
}

/* Transposes the 8 x 8 int16 in each 128-bit block of 8 vectors. */
VECTOR_INLINE void v_transpose_int16(ivec *rows) {
    ivec next[8];
    UNROLLED for (int round = 0; round < 3; round++) {
        UNROLLED for (int i = 0; i < 8; i++) next[i] = v_interleave_int16(rows[i / 2], rows[i / 2 + 4], i % 2);
        UNROLLED for (int i = 0; i < 8; i++) rows[i] = next[i];
    }
}

/* Loads 8 bytes from each of the `offsets` after p. */
VECTOR_INLINE ivec v_gather_slots(const char *p, const int *offsets) {
    const char *addresses[LANES / 2];
    UNROLLED for (int i = 0; i < LANES / 2; i++) addresses[i] = p + offsets[i];
    return (ivec)load_slots(addresses);
}

VECTOR_INLINE ivec load_blocks(const char *const *addresses) {
#define LOAD_BLOCKS(i) _mm256_loadu2_m128i((const __m128i *)addresses[i + 1], (const __m128i *)addresses[i])
#if AVX512
    return (ivec)_mm512_inserti64x4(_mm512_castsi256_si512(LOAD_BLOCKS(0)), LOAD_BLOCKS(2), 1);
#elif AVX2
    return (ivec)LOAD_BLOCKS(0);
#else
    return (ivec)v_load(addresses[0]);
#endif
}

/* These two load 128-bit blocks that are `stride` bytes apart, or at `offsets` after p. */
VECTOR_INLINE ivec v_gather_blocks(const char *p, intptr_t stride) {
    const char *addresses[BLOCKS];
    UNROLLED for (int i = 0; i < BLOCKS; i++) addresses[i] = p + i * stride;
    return load_blocks(addresses);
}

VECTOR_INLINE ivec v_gather_blocks_at(const char *p, const int *offsets) {
    const char *addresses[BLOCKS];
    UNROLLED for (int i = 0; i < BLOCKS; i++) addresses[i] = p + offsets[i];
    return load_blocks(addresses);
}

/* Stores the 128-bit blocks of a, `stride` bytes apart. */
VECTOR_INLINE void v_scatter_blocks(char *p, intptr_t stride, ivec a) {
#if AVX512
#define STORE_BLOCK(i) _mm_storeu_si128((__m128i *)(p + i * stride), _mm512_extracti32x4_epi32((__m512i)a, i))
    STORE_BLOCK(0), STORE_BLOCK(1), STORE_BLOCK(2), STORE_BLOCK(3);
#elif AVX2
    _mm256_storeu2_m128i((__m128i *)(p + stride), (__m128i *)p, (__m256i)a);
#else
    v_store(p, (vec)a);
#endif
}
#endif

/* ---- Arithmetic in float64 on the bits of a vector, in any build ---- */

typedef double f64_vec __attribute__((vector_size(VECTOR_BYTES)));
VECTOR_INLINE vec v_splat_float64(double x) { return (vec)(x - (f64_vec){0}); }
VECTOR_INLINE vec v_add_float64(vec a, vec b) { return (vec)((f64_vec)a + (f64_vec)b); }
VECTOR_INLINE vec v_divide_float64(vec a, vec b) { return (vec)((f64_vec)a / (f64_vec)b); }
VECTOR_INLINE vec v_fma_float64(vec a, vec b, vec c) {
#if AVX512 || AVX2
    return (vec)X86(fmadd_pd)((f64_vec)a, (f64_vec)b, (f64_vec)c);
#else
    return (vec)((f64_vec)a * (f64_vec)b + (f64_vec)c);
#endif
}

/* Maps unsigned integers to signed ones of the same order, and back. */
VECTOR_INLINE vec v_flip_top_bit(vec a) { return (vec)((ivec)a ^ (index_t)(1ull << (8 * sizeof(compute_t) - 1))); }
