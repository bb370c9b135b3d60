/* A decoder's description: its weights, where their owner keeps them, and each layer's own values.
 * python/grpokern/_models/description.py is the same over live modules. */
#ifndef GK_DESCRIPTION_H
#define GK_DESCRIPTION_H

#include "base.h"
#include "delta.h"
#include "experts.h"

#include <string.h>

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

static inline bool gk_is_quantised(const gk_projection *p) { return gk_any_quantised(p->matrices); }

/* What mixers and feed-forwards share: residual += residual_scale * after(out(f(in(norm(residual))))). */
typedef struct {
    gk_norm norm, after; /* the second may have no gain, and is then left out */
    gk_projection in, out;
    float residual_scale;
} gk_block;

typedef struct {
    int32_t q_heads, kv_heads, head_dim;
} gk_head_shape;

typedef struct {
    gk_values q_gain, k_gain; /* or NULL */
    const float *inv_freq;    /* or NULL, in a layer without RoPE */
    float head_eps, rope_scale, scale;
    int32_t rotated; /* elements of a head */
    bool gated;      /* each head of q is followed by the gate on its output */
    bool slides;     /* it has the model's window */
    bool norms_v;
    bool borrows;    /* it has only queries, for the keys of the last layer before it that slides as it does */
    size_t cache_at; /* the bytes of a page in all the layers before the one that holds its keys */
} gk_attention;

/* A matrix for each expert, as gk_grouped_params has them. */
typedef struct {
    const void *weights, *adapter;
    const void *lowering; /* [experts, rank, k] */
    int32_t rank;
} gk_stacked;

typedef struct {
    gk_projection router; /* a second matrix gives the shared expert's logit */
    gk_stacked in, out;
    int32_t count, top_k, width; /* a count of 0 in a dense layer */
    int32_t first_choice;        /* among those of all layers */
    bool normalises;
} gk_experts;

typedef struct {
    gk_block mixer; /* `in` gives q, k and v, or what gk_delta_params takes */
    bool recurrent; /* the mixer is the gated delta rule */
    int32_t place;  /* among the recurrent ones */
    gk_attention attention;
    gk_delta_weights delta;
    gk_block mlp;       /* SwiGLU: `in` gives the gate, then what it gates */
    gk_experts experts; /* with them, the projections of `mlp` are the shared expert, if it has any */
    gk_activation activation;
    gk_block token_gate; /* if the model has layer inputs. It has no first norm, and f is gk_token_gate_params' */
    float output_scale;  /* of the whole residual, at the end */
} gk_layer;

/* What gk_token_gate_params takes, for all layers. */
typedef struct {
    gk_projection projection; /* of the scaled embedding. Its count is 0 in a model with none of this */
    gk_values table;
    gk_norm norm;
    float scale, table_scale;
} gk_layer_inputs;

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
    gk_layer_inputs layer_inputs;
    float embedding_scale, logit_scale;
    float logit_cap; /* or 0. It comes before their scale */
    int32_t layer_count, vocab, width;
    gk_head_shape heads[2]; /* of attention without the window, and with it. Alike if the model has only one kind */
    size_t page_bytes;      /* of a cache page in all layers */
    int32_t kv_layers;      /* that hold keys */
    int32_t storing_layers; /* those that hold keys or states, which come first */
    int32_t key_heads, value_heads, state_dim;                   /* of the recurrent layers */
    int32_t window;                                              /* of the layers that have one, or 0 */
    int32_t max_mixer_width, max_mixed, max_mlp_width, max_rank; /* over the layers */
    int32_t max_experts, max_expert_width, top_k, sparse_layers;
    int64_t max_expanded; /* weights of a projection that has quantised ones */
    gk_dtype dtype;
    const gk_tuned *tuned; /* host: what was measured to beat the default */
    int32_t tuned_count;
} gk_model;

/* That a token makes in all layers. */
static inline int32_t gk_choices(const gk_model *m) { return m->sparse_layers * m->top_k; }

static inline bool gk_holds_keys(const gk_layer *layer) { return !layer->recurrent && !layer->attention.borrows; }

static inline bool gk_heads_differ(const gk_model *m) { return memcmp(m->heads, m->heads + 1, sizeof *m->heads) != 0; }

/* Bytes that one cache page takes in one layer. */
static inline size_t gk_page_bytes(const gk_model *m, bool slides) {
    return (size_t)m->heads[slides].kv_heads * 2 * GK_PAGE * (size_t)m->heads[slides].head_dim *
           gk_dtype_size(m->dtype);
}

/* The pages that hold one sequence's recurrent state, or 0 if there is none. With one, all heads are alike. */
static inline int32_t gk_state_pages(const gk_model *m) {
    const int64_t lines =
        (int64_t)(m->storing_layers - m->kv_layers) * m->value_heads * (m->state_dim + GK_EXTRA_LINES);
    if (lines == 0) return 0;
    return (int32_t)gk_ceil_div(lines,
                                (int64_t)(gk_page_bytes(m, false) / sizeof(float)) / m->state_dim * m->kv_layers);
}

#endif
