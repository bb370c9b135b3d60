/* A decoder's description: its weights, where their owner keeps them, and each layer's own values.
 * python/grpokern/_models/description.py is the same over live modules. */
#ifndef GK_DESCRIPTION_H
#define GK_DESCRIPTION_H

#include "base.h"
#include "delta.h"

typedef struct {
    gk_values gain;
    float eps;
} gk_norm;

/* Matrices that take the same input. */
typedef struct {
    gk_matrix matrices[3];
    int32_t count, k;
    gk_matrix lowering; /* [rank, k]: the first matrices of all their adapters, stacked; n is 0 with none */
} gk_projection;

static inline int32_t gk_outputs(const gk_projection *p) {
    return p->matrices[0].n + p->matrices[1].n + p->matrices[2].n;
}

/* What mixers and feed-forwards share: residual += residual_scale * after(out(f(in(norm(residual))))). */
typedef struct {
    gk_norm norm, after; /* the second may have no gain, and is then left out */
    gk_projection in, out;
    float residual_scale;
} gk_block;

typedef struct {
    gk_values q_gain, k_gain; /* or NULL */
    const float *inv_freq;    /* or NULL, in a layer without RoPE */
    float head_eps, rope_scale, scale;
    int32_t rotated; /* elements of a head */
    bool gated;      /* each head of q is followed by the gate on its output */
    bool slides;     /* it has the model's window */
} gk_attention;

typedef struct {
    gk_block mixer; /* `in` gives q, k and v, or what gk_delta_params takes */
    bool recurrent; /* the mixer is the gated delta rule */
    int32_t place;  /* among the layers of its kind */
    gk_attention attention;
    gk_delta_weights delta;
    gk_block mlp; /* SwiGLU: `in` gives the gate, then what it gates */
    gk_activation activation;
} gk_layer;

/* The tiling for products of one shape. `n` counts the columns of `out`. */
typedef struct {
    int32_t kind, rows, k, n;
    gk_tiling tiling;
} gk_tuned;

typedef struct {
    const gk_layer *layers;
    gk_values embedding;
    gk_norm final_norm;
    gk_projection head;
    float embedding_scale, logit_scale;
    int32_t layer_count, vocab, width;
    int32_t q_heads, kv_heads, head_dim; /* of all attention: the cache has one size of page, and a step one plan */
    int32_t kv_layers;                   /* that attend */
    int32_t key_heads, value_heads, state_dim;                   /* of all the others */
    int32_t window;                                              /* of the layers that have one, or 0 */
    int32_t max_mixer_width, max_mixed, max_mlp_width, max_rank; /* over the layers */
    gk_dtype dtype;
    const gk_tuned *tuned; /* host: what was measured to beat the default */
    int32_t tuned_count;
} gk_model;

/* Bytes that one cache page takes in one layer. */
static inline size_t gk_page_bytes(const gk_model *m) {
    return (size_t)m->kv_heads * 2 * GK_PAGE * (size_t)m->head_dim * gk_dtype_size(m->dtype);
}

/* The pages that hold one sequence's recurrent state, or 0 if there is none. */
static inline int32_t gk_state_pages(const gk_model *m) {
    const int64_t lines = (int64_t)(m->layer_count - m->kv_layers) * m->value_heads * (m->state_dim + GK_EXTRA_LINES);
    if (lines == 0) return 0;
    return (int32_t)gk_ceil_div(lines, (int64_t)(gk_page_bytes(m) / sizeof(float)) / m->state_dim * m->kv_layers);
}

#endif
