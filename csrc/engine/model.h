/* The forward pass of a decoder, from its description. */
#ifndef GK_MODEL_H
#define GK_MODEL_H

#include "description.h"

enum { GK_HEAD_ROWS = 256 }; /* rows of logits held at once: 156 MB for a vocabulary of 152k */

/* One pass over `tokens` tokens: a prefill chunk, or a decode step. */
typedef struct {
    const int32_t *inputs;
    int64_t input_stride;
    int32_t tokens;
    int32_t lent;    /* cached tokens that a prefill chunk attends to. They come first in its layout */
    char *workspace; /* gk_workspace_bytes for these tokens */
    char *arena;     /* [page_count, page] for each layer that holds keys */
    int32_t page_count;
    int64_t prompt_keys;   /* that a decode step's plan reads for each KV head */
    float inv_temperature; /* of every row in a decode step, or 0 if they differ */
    int32_t *choices;      /* of a prefill chunk's experts: [sparse layers, tokens, top_k] */
    /* Of a decode step, as gk_route_params has them. */
    const gk_row *rows;
    int16_t *rings;
} gk_pass;

/* How a prefill chunk attends in one kind of layer. `params` comes with its plan, and the pass adds the tensors. */
typedef struct {
    gk_dualkv_params params;
    const int32_t *lent_slots; /* [lent] */
} gk_chunk_attention;

typedef struct {
    gk_rope_store_params store; /* likewise */
    gk_chunk_attention whole, sliding;
    /* For recurrent layers. A run may start from a state that an earlier level leaves. With no tokens they only copy.
     */
    const gk_delta_run *runs;
    const int32_t *state_pages;
    const int32_t *level_ends; /* host: [levels], in `runs` */
    int32_t levels;
} gk_chunk;

/* Likewise for a decode step. `attention` has the window of the layers that have one. */
typedef struct {
    gk_decode_attention_params attention;
    gk_delta_params delta;
    gk_sample_params sample;
} gk_step_plan;

size_t gk_workspace_bytes(const gk_context *ctx, const gk_model *m, int32_t tokens, int32_t lent, bool decode);

/* The arithmetic in the layers' matrices, for one token. */
double gk_flops_per_token(const gk_model *m);

gk_status gk_model_prefill(gk_context *ctx, const gk_model *m, const gk_pass *pass, const gk_chunk *chunk);
/* From each row's token to its next one. */
gk_status gk_model_decode(gk_context *ctx, const gk_model *m, const gk_pass *pass, const gk_step_plan *step);

/* Work that may be queued between two checks for Ctrl-C: a third of a second on a slow GPU. */
#define GK_FLOPS_PER_LOOK 2e13

static inline gk_status gk_check_interrupt(gk_context *ctx) {
    return ctx->interrupted && ctx->interrupted(ctx->user) ? gk_fail(ctx, GK_INTERRUPTED, "interrupted") : GK_OK;
}

#endif
