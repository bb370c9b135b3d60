#include "forward.h"

double gk_flops_per_token(const gk_model *m) {
    double columns = 0;
    for (const gk_layer *l = m->layers; l < m->layers + m->layer_count; l++)
        columns += (double)gk_outputs(&l->mixer.in) + l->mixer.out.k +
                   3.0 * (l->mlp.out.k + l->experts.top_k * l->experts.width);
    return 2 * m->width * columns;
}

static gk_heads heads_of(const gk_forward *f, const gk_layer *layer) {
    const gk_model *m = f->model;
    const gk_attention *attention = &layer->attention;
    const gk_head_shape shape = m->heads[attention->slides];
    const int64_t stride = gk_outputs(&layer->mixer.in), q_width = layer->mixer.in.matrices[0].n;
    return (gk_heads){
        .q = gk_row_of(f, f->at.qkv, 0, 0),
        .k = attention->borrows ? NULL : gk_row_of(f, f->at.qkv, 1, q_width),
        .v = attention->borrows ? NULL : gk_row_of(f, f->at.qkv, 1, q_width + layer->mixer.in.matrices[1].n),
        .q_stride = stride,
        .k_stride = stride,
        .v_stride = stride,
        .cache = f->pass->arena + attention->cache_at * (size_t)f->pass->page_count,
        .q_gain = attention->q_gain,
        .k_gain = attention->k_gain,
        .inv_freq = attention->inv_freq,
        .eps = attention->head_eps,
        .rope_scale = attention->rope_scale,
        .q_heads = shape.q_heads,
        .kv_heads = shape.kv_heads,
        .head_dim = shape.head_dim,
        .q_step = shape.head_dim << attention->gated,
        .rotated = attention->rotated,
        .norms_v = attention->norms_v,
        .dtype = m->dtype,
    };
}

static gk_status gate_output(const gk_forward *f, const gk_heads *heads) {
    if (heads->q_step == heads->head_dim) return GK_OK;
    char *attended = f->pass->workspace + f->at.attended;
    return f->ctx->backend->output_gate(f->ctx,
                                        &(gk_output_gate_params){.out = attended,
                                                                 .attended = attended,
                                                                 .gates = gk_row_of(f, f->at.qkv, 1, heads->head_dim),
                                                                 .gate_stride = heads->q_stride,
                                                                 .tokens = f->pass->tokens,
                                                                 .heads = heads->q_heads,
                                                                 .head_dim = heads->head_dim,
                                                                 .dtype = heads->dtype});
}

/* Copies the lent keys and values to the rows before the chunk's own, and attends over both. */
static gk_status attend_chunk(const gk_forward *f, gk_heads heads, const gk_chunk_attention *kind, float scale) {
    const gk_model *m = f->model;
    gk_dualkv_params attention = kind->params;
    attention.scale = scale;
    const int32_t lent = f->pass->lent;
    const int64_t q_width = (int64_t)heads.q_heads * heads.head_dim;
    const size_t lent_bytes = (size_t)(lent * heads.q_stride) * gk_dtype_size(m->dtype);
    heads.q = (char *)heads.q - lent_bytes, heads.k = (char *)heads.k - lent_bytes,
    heads.v = (char *)heads.v - lent_bytes;
    if (lent > 0) GK_TRY(f->ctx->backend->gather(f->ctx, &(gk_gather_params){heads, kind->lent_slots, lent}));
    attention.q = (gk_strided){heads.q, heads.q_stride, heads.q_step};
    attention.k = (gk_strided){heads.k, heads.k_stride, heads.head_dim};
    attention.v = (gk_strided){heads.v, heads.v_stride, heads.head_dim};
    /* Lent tokens have no output, so theirs may lie over the end of qkv. */
    char *out = gk_row_of(f, f->at.attended, 0, 0) - (size_t)(lent * q_width) * gk_dtype_size(m->dtype);
    attention.out = (gk_strided){out, q_width, heads.head_dim};
    return f->ctx->backend->dualkv_forward(f->ctx, &attention);
}

/* `p` comes with its pages, and its runs or rows. */
static gk_status recur(const gk_forward *f, const gk_layer *layer, gk_delta_params p) {
    const gk_model *m = f->model;
    p.out = gk_row_of(f, f->at.attended, 0, 0), p.in = gk_row_of(f, f->at.qkv, 0, 0),
    p.stride = gk_outputs(&layer->mixer.in);
    p.weights = layer->delta, p.layer = layer->place, p.dtype = m->dtype;
    p.store = (gk_state_store){f->pass->arena, m->kv_layers, f->pass->page_count, (int32_t)gk_page_bytes(m, false)};
    p.key_heads = m->key_heads, p.value_heads = m->value_heads, p.dim = m->state_dim;
    return f->ctx->backend->delta(f->ctx, &p);
}

static gk_status recur_by_level(const gk_forward *f, const gk_layer *layer, const gk_chunk *chunk) {
    for (int32_t level = 0, first = 0; level < chunk->levels; first = chunk->level_ends[level++]) {
        const gk_delta_params p = {
            .pages = chunk->state_pages, .runs = chunk->runs + first, .count = chunk->level_ends[level] - first};
        GK_TRY(recur(f, layer, p));
    }
    return GK_OK;
}

static gk_status prefill_layer(gk_forward *f, const gk_layer *layer, const gk_chunk *chunk) {
    const bool is_last = layer + 1 == f->model->layers + f->model->storing_layers; /* only what it stores is needed */
    GK_TRY(gk_before_mixer(f, layer));
    if (layer->recurrent) {
        GK_TRY(recur_by_level(f, layer, chunk));
    } else {
        gk_rope_store_params store = chunk->store;
        store.heads = heads_of(f, layer);
        GK_TRY(f->ctx->backend->rope_store(f->ctx, &store));
        if (is_last) return GK_OK;
        GK_TRY(attend_chunk(f, store.heads, layer->attention.slides ? &chunk->sliding : &chunk->whole,
                            layer->attention.scale));
        GK_TRY(gate_output(f, &store.heads));
    }
    return is_last ? GK_OK : gk_after_mixer(f, layer);
}

gk_status gk_model_prefill(gk_context *ctx, const gk_model *m, const gk_pass *pass, const gk_chunk *chunk) {
    const double layer_flops = gk_flops_per_token(m) / m->layer_count * pass->tokens;
    double queued = 0;
    gk_forward f;
    GK_TRY(gk_forward_begin(&f, ctx, m, pass, false));
    for (const gk_layer *layer = m->layers; layer < m->layers + m->storing_layers; layer++) {
        if (pass->tokens > 0) {
            GK_TRY(prefill_layer(&f, layer, chunk));
        } else if (layer->recurrent) {
            GK_TRY(recur_by_level(&f, layer, chunk));
        }
        queued += layer_flops;
        if (queued > GK_FLOPS_PER_LOOK) {
            GK_TRY(ctx->backend->wait(ctx));
            queued = 0;
        }
        GK_TRY(gk_check_interrupt(ctx));
    }
    return GK_OK;
}

static gk_status attend_step(const gk_forward *f, const gk_layer *layer, gk_decode_attention_params p) {
    p.out = gk_row_of(f, f->at.attended, 0, 0), p.heads = heads_of(f, layer), p.scale = layer->attention.scale;
    if (!layer->attention.slides) p.window = 0;
    GK_TRY(f->ctx->backend->decode_attention(f->ctx, &p));
    return gate_output(f, &p.heads);
}

gk_status gk_model_decode(gk_context *ctx, const gk_model *m, const gk_pass *pass, const gk_step_plan *step) {
    gk_forward f;
    GK_TRY(gk_forward_begin(&f, ctx, m, pass, true));
    for (const gk_layer *layer = m->layers; layer < m->layers + m->layer_count; layer++) {
        GK_TRY(gk_before_mixer(&f, layer));
        gk_announce_op(&f, layer->recurrent ? "delta" : "attention");
        GK_TRY(layer->recurrent ? recur(&f, layer, step->delta) : attend_step(&f, layer, step->attention));
        GK_TRY(gk_after_mixer(&f, layer));
    }
    return gk_draw_tokens(&f, step->sample);
}
