/* Vectors of LANES floats, in the extension that GCC and Clang share. The file that includes this
 * picks the instruction set by defining LANES and TARGET first. */
#ifndef GK_CPU_SIMD_VECTOR_H
#define GK_CPU_SIMD_VECTOR_H

#include "simd.h"

#include <math.h>
#include <string.h>

#ifndef LANES
#define LANES 4 /* SSE2 and NEON */
#define TARGET
#endif

#define INLINE static inline __attribute__((always_inline)) TARGET

typedef float vec __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t vec_mask __attribute__((vector_size(LANES * sizeof(int32_t))));
typedef uint32_t vec_bits __attribute__((vector_size(LANES * sizeof(uint32_t))));

/* Subtracting zero changes no value, not even -0, so this compiles to a bare broadcast. */
INLINE vec splat(float x) { return x - (vec){0}; }

INLINE vec load(const float *from) {
    vec x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(float *to, vec x) { memcpy(to, &x, sizeof x); }

/* For the end of an array: only `left` elements exist, and further lanes read as `padding`. */
INLINE vec load_some(const float *from, int64_t left, float padding) {
    if (left >= LANES) return load(from);
    vec x = splat(padding);
    memcpy(&x, from, (size_t)left * sizeof(float));
    return x;
}

INLINE void store_some(float *to, int64_t left, vec x) {
    if (left >= LANES) {
        store(to, x);
    } else {
        memcpy(to, &x, (size_t)left * sizeof(float));
    }
}

enum { PAIR = 2 * LANES }; /* one vector of bf16, which widens to two */

typedef struct {
    vec first, second;
} vec_pair;

/* Up to PAIR elements, padded with zeros. bf16 comes as the even and the odd elements, which takes no
 * shuffle. */
INLINE vec_pair load_pair(const char *from, int64_t count, gk_dtype dtype) {
    if (dtype == GK_F32) {
        const float *floats = (const float *)from;
        return (vec_pair){load_some(floats, count, 0),
                          count > LANES ? load_some(floats + LANES, count - LANES, 0) : splat(0)};
    }
    vec_bits bits = {0};
    memcpy(&bits, from, (size_t)count * sizeof(uint16_t));
    return (vec_pair){(vec)(bits << 16), (vec)(bits & 0xFFFF0000U)};
}

INLINE vec choose(vec_mask mask, vec yes, vec no) { return (vec)((mask & (vec_mask)yes) | (~mask & (vec_mask)no)); }

/* Passes over a NaN in `x`. */
INLINE vec larger(vec best, vec x) { return choose(x > best, x, best); }

INLINE float sum_lanes(vec x) {
    typedef float quad __attribute__((vector_size(4 * sizeof(float))));
    quad sum = {x[0], x[1], x[2], x[3]};
    for (int lane = 4; lane < LANES; lane += 4) sum += (quad){x[lane], x[lane + 1], x[lane + 2], x[lane + 3]};
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* e^x for x < 88, within 2 ulp. NaN stays NaN, and what would be subnormal is 0.
 * It is 2^n e^r with |r| <= ln(2) / 2, where Taylor's series is exact to fp32 by the seventh power. */
INLINE vec exponential(vec x) {
    const float log2_e = 1.44269504F, lowest = -87.0F;
    const float ln2_high = 0x1.62e4p-1F, ln2_low = 0x1.7f7d1cp-20F; /* n * ln2_high is exact */
    const float rounder = 0x1.8p23F + 127; /* adding it leaves n + the exponent bias in the low bits */
    vec biased = x * log2_e + rounder;
    vec n = biased - rounder;
    vec r = x - n * ln2_high - n * ln2_low;
    vec series = r * (1.0F / 5040) + 1.0F / 720;
    series = series * r + 1.0F / 120;
    series = series * r + 1.0F / 24;
    series = series * r + 1.0F / 6;
    series = series * r + 1.0F / 2;
    series = series * r + 1.0F;
    series = series * r + 1.0F;
    return choose(x < lowest, splat(0), series * (vec)((vec_bits)biased << 23));
}

#endif
