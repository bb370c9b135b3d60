#include "model.h"

#include <string.h>

enum { HEAD_ROWS = 256 }; /* rows of logits held at once: 156 MB for a vocabulary of 152k */

/* Offsets in the workspace. */
typedef struct {
    size_t residual; /* fp32, which costs little and keeps 16-bit rounding from adding up over layers */
    size_t hidden;   /* a norm's output, then the block's result */
    size_t linear, low;
    size_t qkv, attended, mlp, logits, sampler; /* three lifetimes that share memory */
    size_t bytes;
} workspace;

static int64_t qkv_width(const gk_model *m) { return (int64_t)(m->q_heads + 2 * m->kv_heads) * m->head_dim; }

static workspace lay_out(const gk_context *ctx, const gk_model *m, int32_t tokens, bool decode) {
    size_t element = gk_dtype_size(m->dtype), rows = (size_t)tokens;
    int64_t block = gk_min(tokens, ctx->backend->block_rows), head_rows = decode ? gk_min(tokens, HEAD_ROWS) : 0;
    int64_t q_width = (int64_t)m->q_heads * m->head_dim, widest = gk_max(gk_max(m->width, m->mlp_width), q_width);
    workspace w = {0};
    w.residual = gk_carve(&w.bytes, rows * (size_t)m->width * sizeof(float));
    w.hidden = gk_carve(&w.bytes, rows * (size_t)m->width * element);
    w.linear = gk_carve(&w.bytes, ctx->backend->linear_scratch(block, widest + m->max_rank, m->mlp_width));
    w.low = gk_carve(&w.bytes, (size_t)(block * m->max_rank) * element);

    size_t attention_end = w.bytes, mlp_end = w.bytes, head_end = w.bytes;
    w.qkv = gk_carve(&attention_end, rows * (size_t)qkv_width(m) * element);
    w.attended = gk_carve(&attention_end, rows * (size_t)q_width * element);
    w.mlp = gk_carve(&mlp_end, (size_t)(block * m->mlp_width) * element);
    w.logits = gk_carve(&head_end, (size_t)(head_rows * m->vocab) * sizeof(float));
    w.sampler = gk_carve(&head_end, decode ? ctx->backend->sample_scratch(head_rows, m->vocab) : 0);
    w.bytes = (size_t)gk_max((int64_t)attention_end, gk_max((int64_t)mlp_end, (int64_t)head_end));
    return w;
}

size_t gk_workspace_bytes(const gk_context *ctx, const gk_model *m, int32_t tokens, bool decode) {
    return lay_out(ctx, m, tokens, decode).bytes;
}

double gk_flops_per_token(const gk_model *m) {
    return 2.0 * m->layer_count * m->width *
           ((double)qkv_width(m) + (double)m->q_heads * m->head_dim + 3.0 * m->mlp_width);
}

typedef struct {
    gk_context *ctx;
    const gk_model *model;
    const gk_pass *pass;
    workspace at;
    bool decode;
} forward;

static void announce(const forward *f, const char *op) {
    if (f->decode && f->ctx->observe) f->ctx->observe(f->ctx->user, &(gk_event){.op = op});
}

static char *row_of(const forward *f, size_t offset, int64_t row, int64_t width) {
    return f->pass->workspace + offset + (size_t)(row * width) * gk_dtype_size(f->model->dtype);
}

/* At most block_rows rows. */
static gk_status multiply(const forward *f, void *out, const gk_projection *projection, const void *x, int32_t rows,
                          gk_linear_kind kind) {
    gk_linear_params p = {.out = f->pass->workspace + f->at.low,
                          .x = x,
                          .matrices = {projection->lowering},
                          .scratch = f->pass->workspace + f->at.linear,
                          .count = 1,
                          .rows = rows,
                          .k = projection->k,
                          .dtype = f->model->dtype};
    if (projection->lowering.n > 0) GK_TRY(f->ctx->backend->linear(f->ctx, &p));
    p.low = p.out, p.rank = projection->lowering.n;
    p.out = out, p.count = projection->count, p.kind = kind;
    memcpy(p.matrices, projection->matrices, sizeof p.matrices);
    return f->ctx->backend->linear(f->ctx, &p);
}

/* Adds the last block's result to the residual, if there is one, and norms into `hidden`. */
static gk_status add_norm(const forward *f, const void *gain, bool add) {
    char *hidden = f->pass->workspace + f->at.hidden;
    announce(f, "norm");
    return f->ctx->backend->add_norm(f->ctx, &(gk_add_norm_params){
                                                 .out = hidden,
                                                 .residual = (float *)(f->pass->workspace + f->at.residual),
                                                 .delta = add ? hidden : NULL,
                                                 .gain = gain,
                                                 .eps = f->model->eps,
                                                 .rows = f->pass->tokens,
                                                 .width = f->model->width,
                                                 .dtype = f->model->dtype,
                                             });
}

static gk_status embed(const forward *f) {
    announce(f, "embed");
    return f->ctx->backend->embed(f->ctx, &(gk_embed_params){
                                              .out = (float *)(f->pass->workspace + f->at.residual),
                                              .table = f->model->embedding,
                                              .tokens = f->pass->inputs,
                                              .token_stride = f->pass->input_stride,
                                              .rows = f->pass->tokens,
                                              .width = f->model->width,
                                              .dtype = f->model->dtype,
                                          });
}

static int32_t block_at(const forward *f, int32_t row) {
    return (int32_t)gk_min(f->ctx->backend->block_rows, f->pass->tokens - row);
}

static gk_status before_attention(const forward *f, int32_t index, gk_heads *heads) {
    const gk_model *m = f->model;
    const gk_layer *layer = &m->layers[index];
    int64_t stride = qkv_width(m);
    GK_TRY(add_norm(f, layer->attention_gain, index > 0));
    announce(f, "qkv");
    for (int32_t row = 0; row < f->pass->tokens; row += block_at(f, row)) {
        GK_TRY(multiply(f, row_of(f, f->at.qkv, row, stride), &layer->qkv, row_of(f, f->at.hidden, row, m->width),
                        block_at(f, row), GK_LINEAR_CONCAT));
    }
    *heads = (gk_heads){
        .q = row_of(f, f->at.qkv, 0, 0),
        .k = row_of(f, f->at.qkv, m->q_heads, m->head_dim),
        .v = row_of(f, f->at.qkv, m->q_heads + m->kv_heads, m->head_dim),
        .q_stride = stride,
        .k_stride = stride,
        .v_stride = stride,
        .cache = f->pass->arena + (size_t)index * (size_t)f->pass->page_count * gk_page_bytes(m),
        .q_gain = layer->q_gain,
        .k_gain = layer->k_gain,
        .inv_freq = layer->rope ? m->inv_freq : NULL,
        .eps = m->eps,
        .rope_scale = m->rope_scale,
        .q_heads = m->q_heads,
        .kv_heads = m->kv_heads,
        .head_dim = m->head_dim,
        .dtype = m->dtype,
    };
    return GK_OK;
}

static gk_status after_attention(const forward *f, int32_t index) {
    const gk_model *m = f->model;
    const gk_layer *layer = &m->layers[index];
    announce(f, "o");
    for (int32_t row = 0; row < f->pass->tokens; row += block_at(f, row)) {
        GK_TRY(multiply(f, row_of(f, f->at.hidden, row, m->width), &layer->o,
                        row_of(f, f->at.attended, row, layer->o.k), block_at(f, row), GK_LINEAR_CONCAT));
    }
    GK_TRY(add_norm(f, layer->mlp_gain, true));
    for (int32_t row = 0; row < f->pass->tokens; row += block_at(f, row)) {
        char *hidden = row_of(f, f->at.hidden, row, m->width), *mlp = f->pass->workspace + f->at.mlp;
        announce(f, "gate_up");
        GK_TRY(multiply(f, mlp, &layer->gate_up, hidden, block_at(f, row), GK_LINEAR_SWIGLU));
        announce(f, "down");
        GK_TRY(multiply(f, hidden, &layer->down, mlp, block_at(f, row), GK_LINEAR_CONCAT));
    }
    return GK_OK;
}

gk_status gk_model_prefill(gk_context *ctx, const gk_model *m, const gk_pass *pass, gk_rope_store_params store,
                           gk_dualkv_params attention) {
    const forward f = {ctx, m, pass, lay_out(ctx, m, pass->tokens, false), false};
    double queued = 0;
    GK_TRY(embed(&f));
    for (int32_t layer = 0; layer < m->layer_count; layer++) {
        GK_TRY(before_attention(&f, layer, &store.heads));
        GK_TRY(ctx->backend->rope_store(ctx, &store));
        if (layer == m->layer_count - 1) break; /* only its keys and values are needed */
        attention.q = (gk_strided){store.heads.q, store.heads.q_stride, m->head_dim};
        attention.k = (gk_strided){store.heads.k, store.heads.k_stride, m->head_dim};
        attention.v = (gk_strided){store.heads.v, store.heads.v_stride, m->head_dim};
        attention.out = (gk_strided){pass->workspace + f.at.attended, (int64_t)m->q_heads * m->head_dim, m->head_dim};
        GK_TRY(ctx->backend->dualkv_forward(ctx, &attention));
        GK_TRY(after_attention(&f, layer));

        queued += gk_flops_per_token(m) / m->layer_count * pass->tokens;
        if (queued > GK_FLOPS_PER_LOOK) {
            GK_TRY(ctx->backend->wait(ctx));
            queued = 0;
        }
        GK_TRY(gk_check_interrupt(ctx));
    }
    return GK_OK;
}

gk_status gk_model_decode(gk_context *ctx, const gk_model *m, const gk_pass *pass, gk_decode_attention_params attention,
                          gk_sample_params sample) {
    const forward f = {ctx, m, pass, lay_out(ctx, m, pass->tokens, true), true};
    attention.out = pass->workspace + f.at.attended;
    GK_TRY(embed(&f));
    for (int32_t layer = 0; layer < m->layer_count; layer++) {
        GK_TRY(before_attention(&f, layer, &attention.heads));
        announce(&f, "attention");
        GK_TRY(ctx->backend->decode_attention(ctx, &attention));
        GK_TRY(after_attention(&f, layer));
    }
    GK_TRY(add_norm(&f, m->final_gain, true));

    sample.logits = (float *)(pass->workspace + f.at.logits);
    sample.scratch = pass->workspace + f.at.sampler;
    for (int32_t row = 0; row < pass->tokens; row += sample.row_count) {
        sample.row_count = (int32_t)gk_min(HEAD_ROWS, block_at(&f, row));
        announce(&f, "head");
        GK_TRY(multiply(&f, pass->workspace + f.at.logits, &m->head, row_of(&f, f.at.hidden, row, m->width),
                        sample.row_count, GK_LINEAR_LOGITS));
        announce(&f, "sample");
        GK_TRY(ctx->backend->sample(ctx, &sample));
        sample.rows += sample.row_count;
        sample.draws += (int64_t)sample.row_count * GK_BURST;
    }
    announce(&f, "end");
    return GK_OK;
}
