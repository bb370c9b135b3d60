/* The part of the contract for the gated delta rule, which keeps a state for each sequence in place of keys.
 *
 * For each token and value head, with S the head's [key, value] state:
 *   q, k, v = silu(the causal convolution of their inputs); q and k get unit length, and q is divided by sqrt(dim)
 *   S *= exp(-exp(log_rate) * softplus(a + step_bias))
 *   S += k (sigmoid(b) * (v - S^T k))^T
 *   out = rms_norm(S^T q) * gain * silu(z) */
#ifndef GK_DELTA_H
#define GK_DELTA_H

#include "kernels.h"

enum {
    GK_TAPS = 4,                       /* of the convolution */
    GK_PAST_LINES = 3 * (GK_TAPS - 1), /* the last inputs of q, k and v, oldest first */
    GK_HELD_UPDATES = 7,               /* of S, that a back end may keep beside it rather than write S */
    GK_EXTRA_LINES = GK_PAST_LINES + 1 + 2 * GK_HELD_UPDATES,
    GK_GPU_DELTA_DIM = 128, /* the CPU takes any size up to GK_MAX_HEAD_DIM */
};

#define GK_LENGTH_EPS 1e-6F /* added to the squared lengths of q and k */

/* States lie in pages of the KV cache, so that the two share one budget. A state is a list of pages, cut into lines of
 * `dim` floats. A head has a line for each column of S, then GK_PAST_LINES, then the rest of GK_EXTRA_LINES, which are
 * the back end's own. */
typedef struct {
    void *arena; /* [layers, page_count, page_bytes] */
    int32_t layers, page_count, page_bytes;
} gk_state_store;

/* Tokens that follow each other in one sequence. A state is named by the place of its first page in `pages`. */
typedef struct {
    int32_t first, count; /* with no tokens, it copies the state */
    int32_t from, to;     /* `from` is -1 for zeros */
} gk_delta_run;

typedef struct {
    gk_values taps;                /* [(2 * key_heads + value_heads) * dim, GK_TAPS] */
    gk_values log_rate, step_bias; /* [value_heads] */
    gk_values gain;                /* [dim] */
    float eps;
} gk_delta_weights;

/* No run writes a state that another reads or writes. */
typedef struct gk_delta_params {
    void *out;      /* [tokens, value_heads, dim] */
    const void *in; /* [tokens, stride]: the heads of q, k, v and z, then b and a */
    gk_delta_weights weights;
    gk_state_store store;
    const int32_t *pages;
    const gk_delta_run *runs; /* [count] in prefill */
    /* [count] in decode. Each live row is a run of its own token, in the state at `row_pages` times its index. If that
     * token ends a page, the state `mark_at` further on gets a copy, unless mark_at is 0. */
    const gk_row *rows;
    int32_t count, row_pages, mark_at;
    int32_t stride, key_heads, value_heads, dim;
    int32_t layer; /* among those of this kind */
    gk_dtype dtype;
} gk_delta_params;

GK_RULE float *gk_state_line(const gk_delta_params *p, int32_t state, int32_t head, int32_t line) {
    const gk_state_store *s = &p->store;
    const uint32_t line_bytes = (uint32_t)p->dim * 4, per_piece = (uint32_t)s->page_bytes / line_bytes;
    const uint32_t index = (uint32_t)((p->layer * p->value_heads + head) * (p->dim + GK_EXTRA_LINES) + line);
    const uint32_t piece = index / per_piece, layers = (uint32_t)s->layers;
    const int64_t page = (int64_t)(piece % layers) * s->page_count + p->pages[(uint32_t)state + piece / layers];
    return (float *)((char *)s->arena + page * s->page_bytes + (size_t)(index % per_piece) * line_bytes);
}

/* Its `to` is -1 if there is nothing to do. `mark` gets the state for a second copy, or -1. */
GK_RULE gk_delta_run gk_run_at(const gk_delta_params *p, int32_t index, int32_t *mark) {
    *mark = -1;
    if (!p->rows) return p->runs[index];
    const gk_row *row = &p->rows[index];
    const int32_t state = index * p->row_pages;
    const gk_delta_run run = {index, 1, state, row->state == GK_ROW_LIVE ? state : -1};
    if (p->mark_at > 0 && (row->shared + row->own + 1) % GK_PAGE == 0) *mark = state + p->mark_at;
    return run;
}

/* The first column in `in` of a value head's q, k, v or z, for a `part` of 0 to 3. */
GK_RULE int32_t gk_delta_column(const gk_delta_params *p, int32_t head, int32_t part) {
    const int32_t shared = head / (p->value_heads / p->key_heads);
    return (part < 2 ? part * p->key_heads + shared : 2 * p->key_heads + (part - 2) * p->value_heads + head) * p->dim;
}

/* That of its b. Its a is value_heads further. */
GK_RULE int32_t gk_strength_column(const gk_delta_params *p, int32_t head) {
    return 2 * (p->key_heads + p->value_heads) * p->dim + head;
}

#endif
