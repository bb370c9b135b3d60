/* Dot products along the lanes, for a product with too few rows to fill them. Both operands are read
 * where they lie, in their own dtype. Bound by memory. */
#ifndef GK_CPU_SIMD_DOT_H
#define GK_CPU_SIMD_DOT_H

#include "vector.h"

INLINE void dot_step(vec_pair *sums, const gk_dots *p, int64_t first, int64_t count, gk_dtype dtype) {
    const int64_t offset = first * (int64_t)gk_dtype_size(dtype);
    vec_pair x = load_pair(p->x + offset, count, dtype);
    for (int i = 0; i < GK_DOT_ROWS; i++) {
        __builtin_prefetch(p->ahead[i] + offset, 0, 2);
        vec_pair row = load_pair(p->rows[i] + offset, count, dtype);
        sums[i].first += row.first * x.first;
        sums[i].second += row.second * x.second;
    }
}

/* `dtype` is a constant wherever this is inlined. */
INLINE void dot_rows_of(float *out, const gk_dots *p, gk_dtype dtype) {
    vec_pair sums[GK_DOT_ROWS] = {0};
    int64_t first = 0;
    for (; first + PAIR <= p->k; first += PAIR) dot_step(sums, p, first, PAIR, dtype);
    if (first < p->k) dot_step(sums, p, first, p->k - first, dtype);
    for (int i = 0; i < GK_DOT_ROWS; i++) out[i] = sum_lanes(sums[i].first + sums[i].second);
}

static TARGET void dot_rows(float *out, const gk_dots *p, gk_dtype dtype) {
    if (dtype == GK_F32) {
        dot_rows_of(out, p, GK_F32);
    } else {
        dot_rows_of(out, p, GK_BF16);
    }
}

static TARGET float dot(const float *a, const float *b, int64_t count) {
    vec sum = splat(0);
    for (int64_t i = 0; i < count; i += LANES) sum += load_some(a + i, count - i, 0) * load_some(b + i, count - i, 0);
    return sum_lanes(sum);
}

#endif
