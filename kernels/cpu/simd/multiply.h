/* The one matrix product, behind linear layers and attention alike.
 *
 * A tile of C stays in registers while elements of A are broadcast against rows of B. So A, the large
 * operand, is read where it lies with any strides, and lanes never mix: a column of C depends on its
 * own column of B alone. Bound by the FMA units: a full tile makes 12 FMAs from 8 loads. */
#ifndef GK_CPU_SIMD_MULTIPLY_H
#define GK_CPU_SIMD_MULTIPLY_H

#include "vector.h"

enum {
    FETCH_STEPS = GK_CACHE_LINE / sizeof(float), /* steps of k that use up a cache line of each row */
    L1_WAY_FLOATS = 1024,                        /* rows this far apart compete for the 8 ways of one L1 set */
};

/* One step of k. `rows` and `vectors` are constants wherever this is inlined, so the sums live in registers. */
INLINE void multiply_step(vec *sums, const float *a, int64_t a_stride, const float *b, int64_t rows, int64_t vectors) {
    for (int64_t i = 0; i < rows; i++) {
        vec element = splat(a[i * a_stride]);
        for (int64_t v = 0; v < vectors; v++) sums[i * vectors + v] += element * load(b + v * LANES);
    }
}

INLINE void multiply_tile(const gk_product *p, int64_t row, int64_t column, int64_t rows, int64_t vectors) {
    const int64_t a_stride = p->a_stride, a_step = p->a_step, b_stride = p->b_stride;
    const float *a = p->a + row * a_stride, *b = p->b + column;
    vec sums[GK_TALL_ROWS];
    for (int64_t i = 0; i < rows * vectors; i++) sums[i] = splat(0);

    int64_t j = 0;
    if (a_step == 1) { /* then the steps share their address arithmetic */
        for (; j + FETCH_STEPS <= p->k; j += FETCH_STEPS) {
            if (p->ahead) {
                const char *ahead = p->ahead + row * p->ahead_stride + j * p->ahead_step;
                for (int64_t i = 0; i < rows; i++) __builtin_prefetch(ahead + i * p->ahead_stride, 0, 2);
            }
#pragma GCC unroll 4
            for (int64_t u = 0; u < FETCH_STEPS; u++)
                multiply_step(sums, a + j + u, a_stride, b + (j + u) * b_stride, rows, vectors);
        }
    }
    for (; j < p->k; j++) multiply_step(sums, a + j * a_step, a_stride, b + j * b_stride, rows, vectors);

    const int64_t c_stride = p->c_stride;
    const float scale = p->scale;
    const bool add = p->add;
    float *c = p->c + row * c_stride + column;
    for (int64_t i = 0; i < rows * vectors; i++) {
        float *to = c + i / vectors * c_stride + i % vectors * LANES;
        store(to, sums[i] * scale + (add ? load(to) : splat(0)));
    }
}

INLINE void multiply_columns(const gk_product *p, int64_t row, int64_t column, int64_t vectors) {
    for (; row + GK_TILE_ROWS <= p->m; row += GK_TILE_ROWS) multiply_tile(p, row, column, GK_TILE_ROWS, vectors);
    if (row + 4 <= p->m) {
        multiply_tile(p, row, column, 4, vectors);
        row += 4;
    }
    if (row + 2 <= p->m) {
        multiply_tile(p, row, column, 2, vectors);
        row += 2;
    }
    if (row < p->m) multiply_tile(p, row, column, 1, vectors);
}

static TARGET void multiply(const gk_product *p) {
    const int64_t width = (int64_t)GK_TILE_VECTORS * LANES;
    int64_t column = 0;
    for (; column + width <= p->n; column += width) multiply_columns(p, 0, column, GK_TILE_VECTORS);
    if (column == p->n) return;

    /* One vector is left, and six sums would not cover the FMA latency. */
    int64_t row = 0;
    if (p->a_stride % L1_WAY_FLOATS != 0)
        for (; row + GK_TALL_ROWS <= p->m; row += GK_TALL_ROWS) multiply_tile(p, row, column, GK_TALL_ROWS, 1);
    multiply_columns(p, row, column, 1);
}

#endif
