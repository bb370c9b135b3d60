/* The part of the contract for norms and matrix products. */
#ifndef GK_DENSE_H
#define GK_DENSE_H

#include "context.h"

/* Values that no tensor core reads, and that autocast therefore leaves in fp32, such as gains and the embedding. */
typedef struct {
    const void *data;
    bool wide;     /* they are fp32, whatever the op's dtype */
    bool from_one; /* of a gain: it is 1 + these */
} gk_values;

typedef enum { GK_SILU, GK_GELU /* by tanh */ } gk_activation;

/* Both are x * sigmoid(x * (linear + cubic * x^2)). SiLU has 1 and 0. */
#define GK_GELU_LINEAR 1.5957691216F
#define GK_GELU_CUBIC 0.0713548163F

/* out = residual / rms(residual) * gain. With `tokens`, the residual is first set to their lines of `table`.
 * Before the norm it is multiplied by `rescale`, in place. With no gain there is no norm: out = residual. */
typedef struct {
    void *out;             /* [rows, width] */
    float *residual;       /* [rows, width] */
    gk_values table;       /* [vocab, width] */
    const int32_t *tokens; /* [rows], or NULL */
    int64_t token_stride;
    gk_values gain; /* [width] */
    float eps, rescale;
    int32_t rows, width;
    gk_dtype dtype;
} gk_norm_params;

/* The end of a block that norms its output: then.residual = before + branch / rms(branch) * gain. The norm `then`
 * follows, unless its `out` is NULL. It has no tokens. */
typedef struct {
    const float *before; /* [rows, width]. It may be then.residual */
    const void *branch;  /* [rows, width]. It may be then.out */
    gk_values gain;
    float eps;
    gk_norm_params then;
} gk_add_norm_params;

/* A gate on each token's own input to one layer:
 * gates = activation(gates) * scale * (projected / rms(projected) * gain + table_scale * the token's line of `table`)
 */
typedef struct {
    void *gates;           /* [rows, width] */
    const void *projected; /* [rows, stride], of which the layer has `width` columns from `first` on */
    gk_values table;       /* [vocab, stride], likewise */
    const int32_t *tokens; /* [rows] */
    int64_t token_stride;
    gk_values gain; /* [width] */
    float eps, scale, table_scale;
    int32_t rows, width, first, stride;
    gk_activation activation;
    gk_dtype dtype;
} gk_token_gate_params;

/* logits = cap * tanh(logits / cap) */
typedef struct {
    float *logits;
    int64_t count;
    float cap;
} gk_cap_params;

enum { GK_BLOCK_WEIGHTS = 64, GK_NESTED_BLOCKS = 256 };

/* A matrix of 4-bit codes, two to a byte with the high half first. A weight is table[code] * its block's scale, rounded
 * to the op's dtype. k is a multiple of GK_BLOCK_WEIGHTS. */
typedef struct {
    const float *table; /* [16], or NULL in a matrix that is not quantised */
    const void *scales; /* for each block: a float, or if nested, a code of one byte */
    /* If nested, a scale is nested_table[code] * nested_scales[block / GK_NESTED_BLOCKS] + *offset. */
    const float *nested_table, *nested_scales, *offset;
    int32_t first_block; /* in `scales` */
} gk_quantised;

typedef struct {
    const void *weight;  /* [n, k] */
    const void *bias;    /* [n], or NULL */
    const void *adapter; /* [n, rank], if the product has a rank */
    int32_t n;
    gk_quantised quantised;
} gk_matrix;

/* out = a quantised matrix. */
typedef struct {
    void *out; /* [n, k] */
    const void *codes;
    gk_quantised quantised;
    int32_t n, k;
    gk_dtype dtype;
} gk_expand_params;

typedef enum {
    GK_LINEAR_CONCAT,   /* out [rows, sum of n]: the products side by side */
    GK_LINEAR_SWIGLU,   /* out [rows, n] = activation(first product) * second product */
    GK_LINEAR_LOGITS,   /* out [rows, n] in fp32, from one matrix */
    GK_LINEAR_RESIDUAL, /* the same, but added to what `out` holds */
} gk_linear_kind;

typedef enum {
    GK_ROUTE_LIBRARY,  /* cuBLAS, or the CPU's one way */
    GK_ROUTE_PORTABLE, /* our mma.sync kernel */
    GK_ROUTE_FUSED,    /* our Hopper kernel */
    GK_ROUTE_PAIRED,   /* the same, with each read of the weights serving two tiles of rows */
} gk_route;

/* How a product is run. What a route doesn't use is 0. */
typedef struct {
    int32_t route;
    int32_t rows, columns; /* of a block's tile; SwiGLU takes half of the columns from each matrix */
    int32_t splits;        /* blocks that share a tile's k */
    int32_t stages;        /* slabs of k in a block's shared memory */
} gk_tiling;

static inline bool gk_is_hoppers(gk_tiling t) { return t.route == GK_ROUTE_FUSED || t.route == GK_ROUTE_PAIRED; }

/* Whether it takes a gk_fusion. */
static inline bool gk_is_fused(gk_tiling t) { return t.route != GK_ROUTE_LIBRARY; }

enum {
    GK_MOST_TILINGS = 2048,
    GK_NARROWEST_TILE = 16,
    GK_TILING_EDITION = 1, /* raise it when a change to the kernels outdates the tilings that users have measured */
};

/* GK_SUM_TILE adjacent logits of a row, or those left at its end. NaN or +inf among them makes `total` NaN. */
typedef struct {
    float top;   /* the largest */
    float total; /* the sum of exp((logit - top) * inv_temperature); 0 if all are -inf */
} gk_tile_sum;

/* Sums of squares of rows, in parts. */
typedef struct {
    float *data; /* [rows, parts], with zeros up to a multiple of 4 parts */
    int32_t parts;
} gk_squares;

/* Work done inside a product. A pointer that is NULL leaves its part out. An RMS norm is shared between two
 * products: the first applies the gain, and the second divides its rows by the RMS. */
typedef struct {
    gk_squares x_squares; /* products, but not biases, are divided by sqrt(sum of the parts / k + eps) */
    float eps;

    /* RESIDUAL: gained = out * gain, and the squares of `out`, a part for each tile of columns. */
    void *gained;   /* [rows, n] */
    gk_values gain; /* [n] */
    gk_squares squares;

    gk_tile_sum *tile_sums; /* LOGITS: [rows, ceil(n / GK_SUM_TILE)] */
    float inv_temperature;
} gk_fusion;

/* Products x W^T + low adapter^T + bias with one to three matrices, each read where it lies. */
typedef struct {
    void *out;
    const void *x;   /* [rows, k] */
    const void *low; /* [rows, rank]: x through LoRA's first matrix */
    gk_matrix matrices[3];
    void *scratch; /* linear_scratch(rows, k + rank, n if SWIGLU else 0) bytes, aligned to 256 */
    int32_t count, rows, k;
    int32_t rank; /* a multiple of 8; 0 with no adapter */
    gk_linear_kind kind;
    gk_activation activation;
    gk_dtype dtype;
    bool in_order;    /* no cluster splits k, so that the product rounds as cuBLAS does for a trainer */
    gk_tiling tiling; /* which `can_tile` accepts */
    gk_fusion fusion;
} gk_linear_params;

static inline bool gk_any_quantised(const gk_matrix matrices[3]) {
    return matrices[0].quantised.table || matrices[1].quantised.table || matrices[2].quantised.table;
}

static inline gk_dtype gk_output_dtype(const gk_linear_params *p) {
    return p->kind == GK_LINEAR_LOGITS || p->kind == GK_LINEAR_RESIDUAL ? GK_F32 : p->dtype;
}

/* Columns of `out`. */
static inline int32_t gk_output_width(const gk_linear_params *p) {
    if (p->kind != GK_LINEAR_CONCAT) return p->matrices[0].n;
    return p->matrices[0].n + (p->count > 1 ? p->matrices[1].n : 0) + (p->count > 2 ? p->matrices[2].n : 0);
}

#endif
