/* Conversions between fp32 and the storage dtype, and the activations. */
#ifndef GK_CPU_SIMD_ELEMENTWISE_H
#define GK_CPU_SIMD_ELEMENTWISE_H

#include "vector.h"

static TARGET void widen(float *to, const void *from, int64_t count, gk_dtype dtype) {
    if (dtype == GK_F32) {
        memcpy(to, from, (size_t)count * sizeof(float));
        return;
    }
    const uint16_t *halves = from;
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits = (uint32_t)halves[i] << 16;
        float value;
        memcpy(&value, &bits, sizeof value);
        to[i] = value;
    }
}

static TARGET void widen_unordered(float *to, const void *from, int64_t count, gk_dtype dtype) {
    const uint16_t *halves = from;
    int64_t i = 0;
    if (dtype == GK_F32) {
        widen(to, from, count, dtype);
        return;
    }
#pragma GCC unroll 2
    for (; i + PAIR <= count; i += PAIR) {
        vec_pair pair = load_pair((const char *)(halves + i), PAIR, GK_BF16);
        store(to + i, pair.first);
        store(to + i + LANES, pair.second);
    }
    if (i < count) widen(to + i, halves + i, count - i, dtype);
}

static TARGET void narrow(void *to, const float *from, int64_t count, gk_dtype dtype) {
    if (dtype == GK_F32) {
        memcpy(to, from, (size_t)count * sizeof(float));
        return;
    }
    const uint32_t magnitude = 0x7FFFFFFF, infinity = 0x7F800000, quiet_nan = 0x7FC00000;
    uint16_t *halves = to;
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, from + i, sizeof bits);
        uint32_t rounded = bits + 0x7FFF + (bits >> 16 & 1); /* would carry some NaNs over to zero */
        halves[i] = (uint16_t)(((bits & magnitude) > infinity ? quiet_nan : rounded) >> 16);
    }
}

static TARGET void blend(float *x, float keep, const float *y, float weight, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) x[i] = keep * x[i] + weight * y[i];
}

INLINE vec sigmoid_of(vec x) {
    vec small = exponential(choose(x < 0, x, -x)); /* of -|x|, which can't overflow */
    return choose(x < 0, small, splat(1)) / (small + 1);
}

static TARGET void sigmoids(float *x, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) store_some(x + i, count - i, sigmoid_of(load_some(x + i, count - i, 0)));
}

/* The activation is x times this. */
INLINE vec opening(vec x, gk_activation activation) {
    return sigmoid_of(activation == GK_GELU ? x * (GK_GELU_LINEAR + GK_GELU_CUBIC * x * x) : x);
}

static TARGET void swiglu(float *gate, const float *up, int64_t count, gk_activation activation) {
    for (int64_t i = 0; i < count; i += LANES) {
        vec x = load_some(gate + i, count - i, 0);
        store_some(gate + i, count - i, x * opening(x, activation) * load_some(up + i, count - i, 0));
    }
}

static TARGET void swiglu_gradient(float *gate, float *up, float *mixed, int64_t count, gk_activation activation) {
    for (int64_t i = 0; i < count; i += LANES) {
        const int64_t left = count - i;
        vec x = load_some(gate + i, left, 0), y = load_some(up + i, left, 0), d = load_some(mixed + i, left, 0);
        vec open = opening(x, activation), active = x * open, bend = active * (1 - open);
        if (activation == GK_GELU) bend *= GK_GELU_LINEAR + 3 * GK_GELU_CUBIC * x * x;
        store_some(gate + i, left, d * y * (open + bend));
        store_some(up + i, left, d * active);
        store_some(mixed + i, left, active * y);
    }
}

#endif
