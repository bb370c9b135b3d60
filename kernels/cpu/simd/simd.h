/* The inner loops, as a table per instruction set. They are written once, in simd_*.h, and compiled
 * by baseline.c, avx2.c and avx512.c. Pointers need only element alignment. */
#ifndef GK_CPU_SIMD_H
#define GK_CPU_SIMD_H

#include "kernels.h"

enum {
    GK_CACHE_LINE = 64, /* bytes */
    GK_MAX_LANES = 16,
    GK_PAIR_RUN = 2 * GK_MAX_LANES, /* bf16 elements in the widest vector */
    /* A product's register tile: 12 sums, 2 vectors of B and an element of A fit 16 registers. */
    GK_TILE_ROWS = 6,
    GK_TILE_VECTORS = 2,
    GK_TALL_ROWS = GK_TILE_ROWS * GK_TILE_VECTORS, /* the tile that is one vector wide */
    GK_DOT_ROWS = 4,                               /* two sums each: enough to cover the FMA latency */
};

/* C = scale * A B, or C += that. Each element is summed in the order of k, whatever m and n are. */
typedef struct {
    float *c;       /* [m, n] */
    const float *a; /* [m, k]: element (i, j) is a[i * a_stride + j * a_step] */
    const float *b; /* [k, n] */
    int64_t c_stride, a_stride, a_step, b_stride;
    int64_t m, n, k; /* n is a multiple of `lanes` */
    float scale;
    bool add;
    /* NULL, or an [m, k] matrix to fetch into the cache meanwhile if a_step is 1. Its strides count bytes. */
    const char *ahead;
    int64_t ahead_stride, ahead_step;
} gk_product;

/* out[i] = rows[i] . x. All are k elements of one dtype. */
typedef struct {
    const char *x, *rows[GK_DOT_ROWS];
    const char *ahead[GK_DOT_ROWS]; /* to fetch into the cache meanwhile */
    int64_t k;
} gk_dots;

/* The first `rows` x `columns` of a matrix. `columns` is a multiple of `lanes`. */
typedef struct {
    float *data;
    int64_t rows, columns, stride;
} gk_block;

/* Sums over z = (x - peak) * scale. */
typedef struct {
    double mass;   /* of exp(z) */
    double moment; /* of z exp(z), taken as 0 at z = -inf */
} gk_exp_sums;

typedef struct {
    const char *name;
    int64_t lanes;

    void (*multiply)(const gk_product *p);
    void (*dot_rows)(float *out, const gk_dots *p, gk_dtype dtype);
    float (*dot)(const float *a, const float *b, int64_t count);
    void (*widen)(float *to, const void *from, int64_t count, gk_dtype dtype);
    /* Faster, but may permute each run of GK_PAIR_RUN elements, always in the same way. That
     * suits the two operands of a sum over those elements. */
    void (*widen_unordered)(float *to, const void *from, int64_t count, gk_dtype dtype);
    /* Rounds to nearest even. */
    void (*narrow)(void *to, const float *from, int64_t count, gk_dtype dtype);
    /* gate = activation(gate) * up. */
    void (*swiglu)(float *gate, const float *up, int64_t count, gk_activation activation);
    /* `mixed` comes as the gradient of that, and leaves as its value. The other two become their gradients. */
    void (*swiglu_gradient)(float *gate, float *up, float *mixed, int64_t count, gk_activation activation);
    void (*sigmoid)(float *x, int64_t count);
    /* x = keep * x + weight * y. */
    void (*blend)(float *x, float keep, const float *y, float weight, int64_t count);

    /* The largest value, or NaN if there is one. */
    float (*peak)(const float *x, int64_t count);
    gk_exp_sums (*exp_sums)(const float *x, int64_t count, float peak, float scale);
    /* to = exp(z) * (offset + slope * z), where z = x * scale - lse; 0 at z = -inf. `to` may be `x`. */
    void (*softmax_gradient)(float *to, const float *x, int64_t count, float scale, float lse, float offset,
                             float slope);

    /* A step of the online softmax down each column: raises `peak`, turns scores into weights
     * exp(score - peak), adds them to `mass`, and rescales what `mass` and `sums` held before. */
    void (*softmax_step)(const gk_block *scores, const gk_block *sums, float *peak, float *mass);
    /* scores = exp(scores - lse); d_scores = scores * (d_scores - delta), in the same shape.
     * `lse` and `delta` have a value per row if `by_row`, else per column. */
    void (*softmax_backward)(const gk_block *scores, float *d_scores, const float *lse, const float *delta,
                             bool by_row);
} gk_simd;

extern const gk_simd gk_simd_baseline;
#ifdef __x86_64__
extern const gk_simd gk_simd_avx2, gk_simd_avx512;
#endif

#endif
