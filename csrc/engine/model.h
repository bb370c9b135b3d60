/* A decoder-only transformer's weights, where its owner keeps them, and its forward pass. */
#ifndef GK_MODEL_H
#define GK_MODEL_H

#include "base.h"

/* Matrices that take the same input. */
typedef struct {
    gk_matrix matrices[3];
    int32_t count, k;
    gk_matrix lowering; /* [rank, k]: the first matrices of all their adapters, stacked; n is 0 with none */
} gk_projection;

typedef struct {
    gk_projection qkv, o, gate_up, down;
    gk_values attention_gain, mlp_gain;
    gk_values q_gain, k_gain; /* or NULL */
    bool rope;
} gk_layer;

/* The tiling for products of one shape. `n` counts the columns of `out`. */
typedef struct {
    int32_t kind, rows, k, n;
    gk_tiling tiling;
} gk_tuned;

typedef struct {
    const gk_layer *layers;
    gk_values embedding, final_gain;
    gk_projection head;
    const float *inv_freq;
    const gk_tuned *tuned; /* host: what was measured to beat the default */
    int32_t tuned_count;
    float eps, rope_scale, attention_scale;
    int32_t layer_count, vocab, width, mlp_width, q_heads, kv_heads, head_dim;
    int32_t max_rank;
    gk_dtype dtype;
} gk_model;

/* Bytes that one cache page takes in one layer. */
static inline size_t gk_page_bytes(const gk_model *m) {
    return (size_t)m->kv_heads * 2 * GK_PAGE * (size_t)m->head_dim * gk_dtype_size(m->dtype);
}

/* One pass over `tokens` tokens: a prefill chunk, or a decode step. */
typedef struct {
    const int32_t *inputs;
    int64_t input_stride;
    int32_t tokens;
    char *workspace; /* gk_workspace_bytes for these tokens */
    char *arena;     /* [layers, page_count, page] */
    int32_t page_count;
} gk_pass;

size_t gk_workspace_bytes(const gk_context *ctx, const gk_model *m, int32_t tokens, bool decode);

/* The arithmetic in the layers' matrices, for one token. */
double gk_flops_per_token(const gk_model *m);

/* `store` and `attention` come with their indices and plan; the pass adds the tensors. */
gk_status gk_model_prefill(gk_context *ctx, const gk_model *m, const gk_pass *pass, gk_rope_store_params store,
                           gk_dualkv_params attention);
/* From each row's token to its next one. `attention` and `sample` come likewise. */
gk_status gk_model_decode(gk_context *ctx, const gk_model *m, const gk_pass *pass, gk_decode_attention_params attention,
                          gk_sample_params sample);

/* Work that may be queued between two checks for Ctrl-C: a third of a second on a slow GPU. */
#define GK_FLOPS_PER_LOOK 2e13

static inline gk_status gk_check_interrupt(gk_context *ctx) {
    return ctx->interrupted && ctx->interrupted(ctx->user) ? gk_fail(ctx, GK_INTERRUPTED, "interrupted") : GK_OK;
}

#endif
