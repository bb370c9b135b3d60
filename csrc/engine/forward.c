#include "forward.h"

#include "sparse.h"

#include <assert.h>
#include <string.h>

enum {
    /* A pass starts out rounding as the trainer's does: its first products sum in order, and its first norms run whole.
     * After that the two have drifted apart by more than a rounding, and rounding less keeps their log-probs closer. */
    ORDERED_NORMS = 3,
    WHOLE_NORMS = 5,
};

static gk_workspace lay_out(const gk_context *ctx, const gk_model *m, int32_t tokens, int32_t lent, bool decode) {
    size_t element = gk_dtype_size(m->dtype), rows = (size_t)tokens;
    int64_t block = gk_min(tokens, ctx->backend->block_rows), head_rows = decode ? gk_min(tokens, GK_HEAD_ROWS) : 0;
    const int64_t gated = gk_max(m->max_mlp_width, m->max_expert_width),
                  widest = gk_max(gk_max(m->width, gated), m->max_mixed);
    gk_workspace w = {0};
    w.residual = gk_carve(&w.bytes, rows * (size_t)m->width * sizeof(float));
    w.hidden = gk_carve(&w.bytes, rows * (size_t)m->width * element);
    w.projected = gk_carve(&w.bytes, rows * (size_t)gk_outputs(&m->layer_inputs.projection) * element);
    w.squares = gk_carve(&w.bytes, decode ? rows * (size_t)(m->width / GK_NARROWEST_TILE + 4) * sizeof(float) : 0);
    w.linear = gk_carve(&w.bytes, ctx->backend->linear_scratch(block, widest + m->max_rank, gated));
    w.low = gk_carve(&w.bytes, (size_t)(block * m->max_rank) * element);
    w.expanded = gk_carve(&w.bytes, (size_t)m->max_expanded * element);

    size_t attention_end = w.bytes, mlp_end = w.bytes, head_end = w.bytes;
    (void)gk_carve(&attention_end, (size_t)lent * (size_t)m->max_mixer_width * element); /* counted back from qkv */
    w.qkv = gk_carve(&attention_end, rows * (size_t)m->max_mixer_width * element);
    w.attended = gk_carve(&attention_end, rows * (size_t)m->max_mixed * element);
    w.mlp = gk_carve(&mlp_end, (size_t)(block * m->max_mlp_width) * element);
    w.experts = gk_carve(&mlp_end, gk_sparse_bytes(m, block));
    w.logits = gk_carve(&head_end, (size_t)(head_rows * m->vocab) * sizeof(float));
    w.tile_sums = gk_carve(&head_end, (size_t)(head_rows * gk_ceil_div(m->vocab, GK_SUM_TILE)) * sizeof(gk_tile_sum));
    w.sampler = gk_carve(&head_end, decode ? ctx->backend->sample_scratch(head_rows, m->vocab) : 0);
    w.bytes = (size_t)gk_max((int64_t)attention_end, gk_max((int64_t)mlp_end, (int64_t)head_end));
    return w;
}

size_t gk_workspace_bytes(const gk_context *ctx, const gk_model *m, int32_t tokens, int32_t lent, bool decode) {
    return lay_out(ctx, m, tokens, lent, decode).bytes;
}

void gk_announce_op(const gk_forward *f, const char *op) {
    if (f->decode && f->ctx->observe)
        f->ctx->observe(f->ctx->user, &(gk_event){.op = op, .prompt_keys = f->pass->prompt_keys});
}

static int32_t block_at(const gk_forward *f, int32_t row) {
    return (int32_t)gk_min(f->ctx->backend->block_rows, f->pass->tokens - row);
}

static const gk_tiling *look_up(const gk_tuned *table, int32_t count, const gk_tuned *shape) {
    for (int32_t i = 0; i < count; i++) {
        if (memcmp(&table[i], shape, offsetof(gk_tuned, tiling)) == 0) return &table[i].tiling;
    }
    return NULL;
}

/* A product in order or in 4 bits is remembered apart from its like, and is never tuned. */
static gk_tiling tiling_for(gk_forward *f, const gk_linear_params *p) {
    const gk_backend *backend = f->ctx->backend;
    gk_tuned entry = {.kind = (int32_t)p->kind | p->in_order << 8 | gk_any_quantised(p->matrices) << 9,
                      .rows = p->rows,
                      .k = p->k,
                      .n = gk_output_width(p)};
    if (!backend->default_tiling) return entry.tiling;
    const gk_tiling *known = look_up(f->model->tuned, f->decode ? f->model->tuned_count : 0, &entry);
    if (!known) known = look_up(f->chosen, f->chosen_count, &entry);
    if (known && backend->can_tile(f->ctx, p, known)) return *known;
    entry.tiling = backend->default_tiling(f->ctx, p);
    if (f->chosen_count < GK_REMEMBERED) f->chosen[f->chosen_count++] = entry;
    return entry.tiling;
}

/* All but the tensors `out` and `x`, for at most block_rows rows. */
static gk_linear_params product_of(gk_forward *f, const gk_projection *projection, int32_t rows, gk_linear_kind kind) {
    gk_linear_params p = {.low = f->pass->workspace + f->at.low,
                          .scratch = f->pass->workspace + f->at.linear,
                          .count = projection->count,
                          .rows = rows,
                          .k = projection->k,
                          .rank = projection->lowering.n,
                          .kind = kind,
                          .dtype = f->model->dtype,
                          .in_order =
                              f->norms <= ORDERED_NORMS && (kind == GK_LINEAR_CONCAT || kind == GK_LINEAR_RESIDUAL),
                          .fusion = {.x_squares = f->squares, .eps = f->eps}};
    memcpy(p.matrices, projection->matrices, sizeof p.matrices);
    p.tiling = tiling_for(f, &p);
    return p;
}

static bool is_fused(gk_linear_params p) { return gk_is_fused(p.tiling); }

static gk_status expand_if_needed(const gk_forward *f, gk_linear_params *p) {
    const gk_backend *backend = f->ctx->backend;
    if (backend->takes_quantised && backend->takes_quantised(p)) return GK_OK;
    for (int32_t i = 0, first = 0; i < p->count; first += p->matrices[i++].n) {
        gk_matrix *m = &p->matrices[i];
        if (!m->quantised.table) continue;
        void *out = gk_row_of(f, f->at.expanded, first, p->k);
        GK_TRY(backend->expand(f->ctx, &(gk_expand_params){out, m->weight, m->quantised, m->n, p->k, p->dtype}));
        m->weight = out, m->quantised = (gk_quantised){0};
    }
    return GK_OK;
}

static gk_status multiply(gk_forward *f, void *out, const gk_projection *projection, const void *x,
                          gk_linear_params p) {
    if (p.rank > 0) {
        const gk_projection lowering = {.matrices = {projection->lowering}, .count = 1, .k = p.k};
        gk_linear_params first = product_of(f, &lowering, p.rows, GK_LINEAR_CONCAT);
        first.out = f->pass->workspace + f->at.low, first.x = x;
        first.fusion = (gk_fusion){0}; /* the second product divides both of its terms */
        GK_TRY(f->ctx->backend->linear(f->ctx, &first));
    }
    p.out = out, p.x = x;
    if (gk_is_quantised(projection)) GK_TRY(expand_if_needed(f, &p));
    return f->ctx->backend->linear(f->ctx, &p);
}

gk_status gk_project_rows(gk_forward *f, void *out, const gk_projection *projection, const void *x, int32_t rows,
                          gk_linear_kind kind, gk_activation activation) {
    gk_linear_params p = product_of(f, projection, rows, kind);
    p.activation = activation;
    return multiply(f, out, projection, x, p);
}

/* A norm, the product that takes its output (or NULL if several do), and the unit of the residual from there on. */
typedef struct {
    gk_norm norm;
    const gk_projection *projection;
    gk_linear_kind kind;
    float unit;
    float scale; /* of the true residual, before the norm */
} consumer;

static consumer start_of(const gk_block *block, gk_linear_kind kind) {
    return (consumer){block->norm, &block->in, kind, block->residual_scale, 1};
}

static float eps_of(consumer next) { return next.norm.eps / (next.unit * next.unit); }

/* Norms the residual into `hidden`. A pass's first starts the residual from the embedding. `ended` may be NULL. */
static gk_status norm(gk_forward *f, const gk_block *ended, consumer next) {
    const bool first = f->norms++ == 0;
    const float rescale = (first ? f->model->embedding_scale : f->unit) * next.scale / next.unit;
    f->unit = next.unit;
    gk_announce_op(f, first ? "embed" : "norm");
    const gk_norm_params p = {
        .out = f->pass->workspace + f->at.hidden,
        .residual = (float *)(f->pass->workspace + f->at.residual),
        .table = f->model->embedding,
        .tokens = first ? f->pass->inputs : NULL,
        .token_stride = f->pass->input_stride,
        .gain = next.norm.gain,
        .eps = eps_of(next),
        .rescale = rescale,
        .rows = f->pass->tokens,
        .width = f->model->width,
        .dtype = f->model->dtype,
    };
    if (!ended || !ended->after.gain.data) return f->ctx->backend->norm(f->ctx, &p);
    return f->ctx->backend->add_norm(f->ctx,
                                     &(gk_add_norm_params){p.residual, p.out, ended->after.gain, ended->after.eps, p});
}

/* Whether the products on both sides of a norm can do its work. float16 might overflow before the division. */
static bool can_share_norm(gk_forward *f, const gk_block *ending, consumer next) {
    const int32_t rows = f->pass->tokens;
    return f->decode && !ending->after.gain.data && f->norms >= WHOLE_NORMS && f->model->dtype == GK_BF16 &&
           next.projection && next.norm.gain.data && next.scale == 1 && next.unit == f->unit &&
           rows <= (next.kind == GK_LINEAR_LOGITS ? GK_HEAD_ROWS : f->ctx->backend->block_rows) &&
           is_fused(product_of(f, &ending->out, rows, GK_LINEAR_RESIDUAL)) &&
           is_fused(product_of(f, next.projection, rows, next.kind));
}

/* Rows of the product that ends a block. With `shared`, it also does the next norm, but for the division.
 * What a norm follows goes to `hidden`, whose rows have been read by now. */
static gk_status end_block(gk_forward *f, const gk_block *block, const void *x, int32_t row, consumer next,
                           bool shared) {
    const gk_projection *projection = &block->out;
    f->squares = (gk_squares){0};
    if (block->after.gain.data) {
        return multiply(f, gk_row_of(f, f->at.hidden, row, f->model->width), projection, x,
                        product_of(f, projection, block_at(f, row), GK_LINEAR_CONCAT));
    }
    gk_linear_params p = product_of(f, projection, block_at(f, row), GK_LINEAR_RESIDUAL);
    if (shared) {
        assert(p.tiling.columns > 0); /* only a fused product shares */
        p.fusion.gained = f->pass->workspace + f->at.hidden;
        p.fusion.gain = next.norm.gain;
        f->eps = eps_of(next);
        p.fusion.squares = f->squares = (gk_squares){(float *)(f->pass->workspace + f->at.squares),
                                                     (int32_t)gk_ceil_div(f->model->width, p.tiling.columns)};
    }
    float *residual = (float *)(f->pass->workspace + f->at.residual);
    return multiply(f, residual + (int64_t)row * f->model->width, projection, x, p);
}

static gk_status project_hidden(gk_forward *f, size_t to, const gk_projection *projection, const char *op) {
    gk_announce_op(f, op);
    for (int32_t row = 0; row < f->pass->tokens; row += block_at(f, row)) {
        GK_TRY(multiply(f, gk_row_of(f, to, row, gk_outputs(projection)), projection,
                        gk_row_of(f, f->at.hidden, row, f->model->width),
                        product_of(f, projection, block_at(f, row), GK_LINEAR_CONCAT)));
    }
    return GK_OK;
}

gk_status gk_forward_begin(gk_forward *f, gk_context *ctx, const gk_model *m, const gk_pass *pass, bool decode) {
    *f = (gk_forward){.ctx = ctx,
                      .model = m,
                      .pass = pass,
                      .at = lay_out(ctx, m, pass->tokens, pass->lent, decode),
                      .decode = decode};
    if (pass->tokens == 0) return GK_OK;
    if (m->layer_inputs.projection.count > 0) {
        GK_TRY(norm(f, NULL, (consumer){.unit = 1, .scale = 1}));
        GK_TRY(project_hidden(f, f->at.projected, &m->layer_inputs.projection, "token_gate"));
    }
    return norm(f, NULL, start_of(&m->layers[0].mixer, GK_LINEAR_CONCAT));
}

gk_status gk_before_mixer(gk_forward *f, const gk_layer *layer) {
    return project_hidden(f, f->at.qkv, &layer->mixer.in, "qkv");
}

static gk_status run_mlp(gk_forward *f, const gk_layer *layer, consumer next) {
    if (layer->experts.count > 0) {
        for (int32_t row = 0; row < f->pass->tokens; row += block_at(f, row))
            GK_TRY(gk_run_experts(f, layer, row, block_at(f, row)));
        return norm(f, &layer->mlp, next);
    }
    const bool shared = can_share_norm(f, &layer->mlp, next);
    for (int32_t row = 0; row < f->pass->tokens; row += block_at(f, row)) {
        char *mlp = f->pass->workspace + f->at.mlp;
        gk_announce_op(f, "gate_up");
        GK_TRY(gk_project_rows(f, mlp, &layer->mlp.in, gk_row_of(f, f->at.hidden, row, f->model->width),
                               block_at(f, row), GK_LINEAR_SWIGLU, layer->activation));
        gk_announce_op(f, "down");
        GK_TRY(end_block(f, &layer->mlp, mlp, row, next, shared));
    }
    return shared ? GK_OK : norm(f, &layer->mlp, next);
}

/* From the rows at `from` to the next product's input. */
static gk_status finish_block(gk_forward *f, const gk_block *block, size_t from, consumer next) {
    const bool shared = can_share_norm(f, block, next);
    for (int32_t row = 0; row < f->pass->tokens; row += block_at(f, row))
        GK_TRY(end_block(f, block, gk_row_of(f, from, row, block->out.k), row, next, shared));
    return shared ? GK_OK : norm(f, block, next);
}

static gk_status run_token_gate(gk_forward *f, const gk_layer *layer, consumer next) {
    const gk_layer_inputs *inputs = &f->model->layer_inputs;
    const gk_token_gate_params p = {.gates = gk_row_of(f, f->at.attended, 0, 0),
                                    .projected = gk_row_of(f, f->at.projected, 0, 0),
                                    .table = inputs->table,
                                    .tokens = f->pass->inputs,
                                    .token_stride = f->pass->input_stride,
                                    .gain = inputs->norm.gain,
                                    .eps = inputs->norm.eps,
                                    .scale = inputs->scale,
                                    .table_scale = inputs->table_scale,
                                    .rows = f->pass->tokens,
                                    .width = layer->token_gate.out.k,
                                    .first = (int32_t)(layer - f->model->layers) * layer->token_gate.out.k,
                                    .stride = gk_outputs(&inputs->projection),
                                    .activation = layer->activation,
                                    .dtype = f->model->dtype};
    GK_TRY(project_hidden(f, f->at.attended, &layer->token_gate.in, "token_gate"));
    GK_TRY(f->ctx->backend->token_gate(f->ctx, &p));
    return finish_block(f, &layer->token_gate, f->at.attended, next);
}

gk_status gk_after_mixer(gk_forward *f, const gk_layer *layer) {
    const gk_model *m = f->model;
    gk_announce_op(f, "o");
    consumer mlp = start_of(&layer->mlp, GK_LINEAR_SWIGLU);
    if (layer->experts.count > 0) mlp.projection = NULL;
    GK_TRY(finish_block(f, &layer->mixer, f->at.attended, mlp));
    consumer next = layer + 1 < m->layers + m->layer_count
                        ? start_of(&layer[1].mixer, GK_LINEAR_CONCAT)
                        : (consumer){m->final_norm, &m->head, GK_LINEAR_LOGITS, f->unit, 1};
    next.scale = layer->output_scale;
    if (layer->token_gate.in.count == 0) return run_mlp(f, layer, next);
    GK_TRY(run_mlp(f, layer, start_of(&layer->token_gate, GK_LINEAR_CONCAT)));
    return run_token_gate(f, layer, next);
}

gk_status gk_draw_tokens(gk_forward *f, gk_sample_params sample) {
    gk_context *ctx = f->ctx;
    const gk_model *m = f->model;
    const gk_pass *pass = f->pass;
    sample.logits = (float *)(pass->workspace + f->at.logits);
    sample.tile_sums = (gk_tile_sum *)(pass->workspace + f->at.tile_sums);
    sample.scratch = pass->workspace + f->at.sampler;
    for (int32_t row = 0; row < pass->tokens; row += sample.row_count) {
        sample.row_count = (int32_t)gk_min(GK_HEAD_ROWS, block_at(f, row));
        gk_linear_params head = product_of(f, &m->head, sample.row_count, GK_LINEAR_LOGITS);
        sample.summed = is_fused(head) && m->logit_cap == 0 && pass->inv_temperature > 0;
        head.fusion.tile_sums = sample.summed ? sample.tile_sums : NULL;
        head.fusion.inv_temperature = pass->inv_temperature;
        gk_announce_op(f, "head");
        GK_TRY(multiply(f, pass->workspace + f->at.logits, &m->head, gk_row_of(f, f->at.hidden, row, m->width), head));
        const gk_cap_params cap = {(float *)sample.logits, (int64_t)sample.row_count * m->vocab, m->logit_cap};
        if (cap.cap > 0) GK_TRY(ctx->backend->cap(ctx, &cap));
        gk_announce_op(f, "sample");
        GK_TRY(ctx->backend->sample(ctx, &sample));
        sample.rows += sample.row_count;
        sample.samplings += sample.row_count;
        sample.draws += (int64_t)sample.row_count * GK_BURST;
    }
    gk_announce_op(f, "end");
    return GK_OK;
}
