/* The part of the contract that the training pass adds to kernels.h, whose conventions hold here.
 *
 * Every sum is taken in an order that depends on the shapes and the device alone. On a GPU, widths, ranks and strides
 * are multiples of GK_WIDTH_STEP unless an op says otherwise. */
#ifndef GK_TRAINING_H
#define GK_TRAINING_H

#include "kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    GK_WIDTH_STEP = 8,
    GK_MAX_WIDTH = 8192,   /* of the residual on a GPU, where one block holds a row */
    GK_MOST_ADAPTERS = 16, /* on the matrices that share an input */
};

/* A matrix whose rows are dense. */
typedef struct {
    void *data;
    int64_t stride; /* between rows */
    bool wide;      /* it is fp32, whatever the op's dtype */
} gk_array;

static inline size_t gk_element_bytes(bool wide, gk_dtype dtype) { return wide ? 4 : gk_dtype_size(dtype); }

/* What is left of the array from this element on. */
static inline gk_array gk_corner(gk_array array, int64_t row, int64_t column, gk_dtype dtype) {
    array.data = (char *)array.data + (row * array.stride + column) * (int64_t)gk_element_bytes(array.wide, dtype);
    return array;
}

/* to = scale * from, or += that. Rows `first_row` onwards of `to` get `from`, and what that doesn't cover gets 0.
 * Any widths and strides; from.stride may be 0. */
typedef struct {
    gk_array to, from;
    int32_t rows, columns; /* of `to` */
    int32_t first_row, from_rows, from_columns;
    float scale;
    bool add;
} gk_move;

/* out = alpha a b^T + beta out. With a beta of 0, `out` is not read. */
typedef struct {
    gk_array out;  /* [m, n] */
    gk_array a, b; /* [m, k] and [n, k], or [k, m] and [k, n] if transposed; never wide */
    void *workspace;
    int32_t m, n, k;
    float alpha, beta;
    bool a_transposed, b_transposed;
    gk_dtype dtype;
} gk_multiply_params;

/* out = the sum of the rows of `in`. */
typedef struct {
    float *out; /* [columns] */
    gk_array in;
    void *workspace;
    int32_t rows, columns;
    gk_dtype dtype;
} gk_sum_rows_params;

/* The gradient of residual + f(norm(residual)), from that of the sum and that of the norm's output. */
typedef struct {
    float *d_residual;    /* [rows, width] */
    float *d_gain;        /* [width], or NULL */
    void *rounded;        /* [rows, width]: rounded_scale * d_residual, or NULL */
    void *normed;         /* [rows, width]: the norm's output again, or NULL. It may be d_normed */
    const void *d_normed; /* [rows, width] */
    const float *d_sum;   /* [rows, width]. It may be d_residual */
    const float *residual;
    gk_values gain;
    void *workspace;
    int32_t rows, width;
    float eps, rounded_scale;
    gk_dtype dtype;
} gk_norm_backward_params;

/* The gradient of gk_add_norm_params' branch. */
typedef struct {
    void *d_branch;     /* [rows, width] */
    float *d_gain;      /* [width], or NULL */
    const float *d_sum; /* [rows, width] */
    const void *branch;
    gk_values gain;
    void *workspace;
    int32_t rows, width;
    float eps;
    gk_dtype dtype;
} gk_branch_backward_params;

/* The head norms and RoPE of gk_heads, whose arrays are not used. A row holds the heads of q and then those of k.
 * Forward reads `raw` and writes `rotated`, which may be the same. Backward turns the gradient in `rotated` into that
 * of `raw`, and reads `raw` only if there are gains. Both heads have a gain, or neither. */
typedef struct {
    gk_heads heads;
    gk_array raw, rotated;    /* [tokens, q_heads * q_step + kv_heads * head_dim]; never wide */
    const int64_t *positions; /* [tokens] */
    float *d_gains;           /* [2 (q, k), head_dim], or NULL */
    void *workspace;
    int32_t tokens;
} gk_rotate_params;

/* mixed = activation(gate) * up. Backward also writes that, unless `mixed` is NULL. */
typedef struct {
    void *both;          /* [rows, 2 (gate, up), n] */
    void *mixed;         /* [rows, n] */
    void *d_both;        /* as `both`, and it may be that */
    const void *d_mixed; /* as `mixed`, and it may be that */
    int32_t rows, n;
    gk_activation activation;
    gk_dtype dtype;
} gk_gate_params;

/* out = in / (1 - rate) where gk_kept says so and else 0, or += that. */
typedef struct {
    void *out;
    const void *in;
    const int64_t *seed; /* [1] */
    int64_t count;
    uint32_t stream; /* tells apart the masks of one seed */
    float rate;
    bool add;
    gk_dtype dtype;
} gk_dropout_params;

/* An adapter's block of a matrix [n, rank]. */
typedef struct {
    int32_t first, n, column, rank;
} gk_span;

/* The gradients of y = low raising^T, where `raising` is 0 but for the spans, which have each column once. */
typedef struct {
    void *d_low;      /* [tokens, rank] */
    float *d_raising; /* [n, rank]: only the spans are written */
    const void *d_y;  /* [tokens, n] */
    const void *low, *raising;
    void *scratch; /* raise_backward_scratch bytes */
    gk_span spans[GK_MOST_ADAPTERS];
    int32_t count, tokens, n, rank;
    gk_dtype dtype;
} gk_raise_backward_params;

/* ---- Products that finish their own output ---- */

/* Up to three matrices of one width, taken as the rows of one. */
typedef struct {
    const void *parts[3];
    int32_t rows[3], count;
} gk_stack;

typedef enum {
    GK_FINISH_STORE,         /* out = y */
    GK_FINISH_ADD,           /* out = residual + scale * y, in fp32 */
    GK_FINISH_GATE,          /* y is gate.both, which is written unless it is NULL; then the gate's forward */
    GK_FINISH_GATE_BACKWARD, /* y is gate.d_mixed, which is never written; then the gate's backward */
    GK_FINISH_LOGPROB,       /* y is head.logits, which are never written; then logprob_forward */
    GK_FINISH_D_LOGITS,      /* the same for logprob_backward, over the words from first_word on */
} gk_finish;

/* y = x W^T + low adapter^T + bias, or for a backward product, x W + low adapter. */
typedef struct {
    void *out;           /* [rows, n] */
    const void *x;       /* [rows, k] */
    gk_stack weights;    /* [n, k], or backward [k, n] */
    const void *low;     /* [rows, rank] */
    const void *adapter; /* [n, rank], or backward [rank, n] */
    const void *bias;    /* [n], or NULL */
    int32_t rows, n, k, rank;
    bool backward;
    gk_finish finish;
    gk_dtype dtype;

    const float *residual; /* [rows, n] */
    float scale;
    gk_gate_params gate;
    /* With LOGPROB, head.d_logits may be set. Each of its rows, times its factor, then gets scale * (1 at the target -
     * the probabilities). */
    gk_logprob_params head;
    float *factors; /* [rows] */
    int32_t first_word;
    void *scratch; /* LOGPROB: gk_logprob_scratch(rows, n) bytes */
} gk_product_params;

/* Three sums for each GK_SUM_TILE logits. */
static inline size_t gk_logprob_scratch(int64_t rows, int64_t n) {
    return (size_t)rows * (size_t)((n + GK_SUM_TILE - 1) / GK_SUM_TILE) * 3 * sizeof(float);
}

typedef struct gk_training_ops {
    size_t workspace_bytes; /* of an op's `workspace`, which is aligned to 256 and holds nothing between ops */

    /* No move writes what another reads or writes. */
    gk_status (*convert)(gk_context *ctx, const gk_move *host_moves, int32_t count, gk_dtype dtype);
    gk_status (*multiply)(gk_context *ctx, const gk_multiply_params *p);
    gk_status (*sum_rows)(gk_context *ctx, const gk_sum_rows_params *p);
    gk_status (*norm_backward)(gk_context *ctx, const gk_norm_backward_params *p);
    gk_status (*branch_backward)(gk_context *ctx, const gk_branch_backward_params *p);
    gk_status (*rotate_forward)(gk_context *ctx, const gk_rotate_params *p);
    gk_status (*rotate_backward)(gk_context *ctx, const gk_rotate_params *p);
    gk_status (*gate_forward)(gk_context *ctx, const gk_gate_params *p);
    gk_status (*gate_backward)(gk_context *ctx, const gk_gate_params *p);
    gk_status (*dropout)(gk_context *ctx, const gk_dropout_params *p);

    /* NULL in a back end that has no such kernel. The first of each pair may decline, with false or 0, and the caller
     * then puts the op together from those above. */
    size_t (*raise_backward_scratch)(const gk_context *ctx, const gk_raise_backward_params *p);
    gk_status (*raise_backward)(gk_context *ctx, const gk_raise_backward_params *p);
    bool (*fuses)(const gk_context *ctx, const gk_product_params *p);
    gk_status (*product)(gk_context *ctx, const gk_product_params *p);
} gk_training_ops;

#ifdef __cplusplus
}
#endif
#endif
