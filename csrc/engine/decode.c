#include "decode.h"

#include <string.h>

static int32_t bucket(const gk_context *ctx, int64_t rows) {
    return (int32_t)(ctx->backend->graph_begin ? gk_row_bucket(rows) : rows);
}

gk_status gk_decoder_init(gk_context *ctx, gk_decoder *d, const gk_model *m, gk_memory *memory, int32_t max_rows,
                          const gk_sampling *sampling, const int32_t *eos, int32_t eos_count) {
    int32_t padded = bucket(ctx, max_rows);
    d->model = m;
    d->memory = memory;
    d->seen.count = sampling->repetition_penalty != 1 ? gk_ceil_div(m->vocab, 32) : 0;
    if (d->seen.count > 0) GK_RESERVE(ctx, d->seen, d->seen.count);
    GK_RESERVE(ctx, d->draws, (int64_t)padded * GK_BURST);

    size_t bytes = 0, rows = (size_t)padded, eos_bytes = (size_t)eos_count * sizeof *eos;
    size_t rows_at = gk_carve(&bytes, rows * sizeof(gk_row));
    size_t draws_at = gk_carve(&bytes, rows * GK_BURST * sizeof(gk_draw));
    size_t tickets_at = gk_carve(&bytes, rows * (size_t)m->kv_heads * sizeof(uint32_t));
    size_t eos_at = gk_carve(&bytes, eos_bytes), seen_at = gk_carve(&bytes, rows * GK_BYTES(d->seen));
    GK_TRY(gk_memory_ensure(ctx, memory, GK_ROW_STATE, bytes));
    GK_TRY(gk_memory_ensure(ctx, memory, GK_WORKSPACE, gk_workspace_bytes(ctx, m, padded, true)));
    char *state = gk_memory_at(memory, GK_ROW_STATE);
    GK_TRY(ctx->backend->zero(ctx, state, eos_at));
    if (eos_count > 0) GK_TRY(ctx->backend->upload(ctx, state + eos_at, eos, eos_bytes));
    d->tickets = (uint32_t *)(state + tickets_at);
    d->sample = (gk_sample_params){.rows = (gk_row *)(state + rows_at),
                                   .draws = (gk_draw *)(state + draws_at),
                                   .seen = d->seen.count > 0 ? (uint32_t *)(state + seen_at) : NULL,
                                   .eos = (int32_t *)(state + eos_at),
                                   .vocab = m->vocab,
                                   .eos_count = eos_count,
                                   .sampling = *sampling};
    d->sample.sampling.logit_scale = m->logit_scale;
    return GK_OK;
}

void gk_decoder_destroy(gk_context *ctx, gk_decoder *d) {
    for (int64_t i = 0; i < d->steps.count; i++) {
        if (d->steps.at[i].graph) ctx->backend->graph_free(d->steps.at[i].graph);
    }
    gk_batch_destroy(&d->batch);
    free(d->sequences.at);
    free(d->steps.at);
    free(d->seen.at);
    free(d->draws.at);
}

gk_status gk_decoder_seat(gk_context *ctx, gk_decoder *d, const gk_sample *sample) {
    if (!d->sample.seen) return GK_OK;
    const gk_prompt *prompt = sample->prompt;
    memset(d->seen.at, 0, GK_BYTES(d->seen));
    for (int64_t i = -prompt->padding; i < prompt->length + sample->draws.count; i++) {
        int32_t token = i < prompt->length ? prompt->tokens[i] : sample->draws.at[i - prompt->length].token;
        d->seen.at[token / 32] |= 1U << (token % 32);
    }
    return ctx->backend->upload(ctx, d->sample.seen + sample->seat * d->seen.count, d->seen.at, GK_BYTES(d->seen));
}

static gk_status plan_batch(gk_context *ctx, gk_decoder *d, const gk_scheduler *s) {
    d->sequences.count = 0;
    /* NOLINTNEXTLINE(bugprone-sizeof-expression): the items are pointers */
    for (int64_t i = 0; i < s->running.count; i++) GK_PUSH(ctx, d->sequences, s->samples[s->running.at[i]].sequence);
    GK_TRY(gk_batch_plan(ctx, &d->batch, d->sequences.at, (int32_t)d->sequences.count, d->model->q_heads,
                         d->model->kv_heads));
    for (int64_t i = 0; i < s->running.count; i++) {
        const gk_sample *sample = &s->samples[s->running.at[i]];
        gk_row *row = &d->batch.rows.at[i];
        row->token = gk_sample_input(sample, row->own);
        row->id = (int32_t)((uint32_t)d->first_row + (uint32_t)s->running.at[i]);
        row->seat = sample->seat;
    }
    return GK_OK;
}

/* Finds this bucket's step, and lays it out again, with room to grow, if the batch no longer fits. */
static gk_status find_step(gk_context *ctx, gk_decoder *d, gk_step **found) {
    const gk_batch *batch = &d->batch;
    int32_t rows = bucket(ctx, batch->rows.count);
    int64_t index = 0;
    while (index < d->steps.count && d->steps.at[index].shape.rows != rows) index++;
    if (index == d->steps.count) GK_PUSH(ctx, d->steps, ((gk_step){.shape.rows = rows}));
    gk_step *step = *found = &d->steps.at[index];
    gk_step_shape *shape = &step->shape;

    size_t partial_bytes = gk_partial_bytes(batch, d->model->q_heads, d->model->head_dim);
    if (shape->moves == d->memory->moves && shape->items >= batch->items.count &&
        shape->partials_at - shape->pages_at >= GK_BYTES(batch->pages) &&
        shape->bytes - shape->partials_at >= partial_bytes) {
        return GK_OK;
    }
    if (step->graph) ctx->backend->graph_free(step->graph);
    step->graph = NULL;
    int64_t spare_items = batch->parts > 0 ? batch->items.count / 4 : 0;
    shape->items = (int32_t)gk_max(rows, batch->items.count + spare_items);
    shape->bytes = 0;
    (void)gk_carve(&shape->bytes, (size_t)shape->items * sizeof(gk_attention_item));
    shape->pages_at = gk_carve(&shape->bytes, 2 * GK_BYTES(batch->pages) + (size_t)rows * 256);
    shape->partials_at = gk_carve(&shape->bytes, partial_bytes + partial_bytes / 2);
    GK_TRY(gk_memory_ensure(ctx, d->memory, GK_PLAN, shape->bytes));
    shape->moves = d->memory->moves;
    return GK_OK;
}

static gk_status upload_batch(gk_context *ctx, gk_decoder *d, const gk_step_shape *shape) {
    gk_batch *batch = &d->batch;
    char *plan = gk_memory_at(d->memory, GK_PLAN);
    while (batch->rows.count < shape->rows) GK_PUSH(ctx, batch->rows, ((gk_row){.state = GK_ROW_IDLE}));
    while (batch->items.count < shape->items) GK_PUSH(ctx, batch->items, ((gk_attention_item){.rows = 0}));
    GK_TRY(ctx->backend->upload(ctx, d->sample.rows, batch->rows.at, GK_BYTES(batch->rows)));
    GK_TRY(ctx->backend->upload(ctx, plan, batch->items.at, GK_BYTES(batch->items)));
    return ctx->backend->upload(ctx, plan + shape->pages_at, batch->pages.at, GK_BYTES(batch->pages));
}

static gk_status issue_step(gk_context *ctx, const gk_decoder *d, const gk_step_shape *shape, int32_t page_count) {
    char *plan = gk_memory_at(d->memory, GK_PLAN);
    gk_pass pass = {.inputs = &d->sample.rows->token,
                    .input_stride = sizeof(gk_row) / sizeof(int32_t),
                    .tokens = shape->rows,
                    .workspace = gk_memory_at(d->memory, GK_WORKSPACE),
                    .arena = gk_memory_at(d->memory, GK_ARENA),
                    .page_count = page_count,
                    .prompt_keys = d->batch.prompt_keys};
    gk_decode_attention_params attention = {.rows = d->sample.rows,
                                            .items = (gk_attention_item *)plan,
                                            .pages = (int32_t *)(plan + shape->pages_at),
                                            .partials = (float *)(plan + shape->partials_at),
                                            .tickets = d->tickets,
                                            .row_count = shape->rows,
                                            .item_count = shape->items};
    return gk_model_decode(ctx, d->model, &pass, attention, d->sample);
}

static gk_status capture(gk_context *ctx, gk_decoder *d, gk_step *step, int32_t page_count) {
    GK_TRY(ctx->backend->graph_begin(ctx));
    gk_status status = issue_step(ctx, d, &step->shape, page_count);
    gk_context ending = *ctx; /* keeps the first error's message */
    gk_status ended = ctx->backend->graph_end(ctx, &step->graph);
    if (status != GK_OK) memcpy(ctx->error, ending.error, sizeof ctx->error);
    return status != GK_OK ? status : ended;
}

gk_status gk_decoder_burst(gk_context *ctx, gk_decoder *d, const gk_scheduler *s, int32_t steps) {
    gk_step *step = NULL;
    GK_TRY(plan_batch(ctx, d, s));
    GK_TRY(find_step(ctx, d, &step));
    if (ctx->backend->graph_begin && !step->graph) GK_TRY(capture(ctx, d, step, s->cache.page_count));
    GK_TRY(upload_batch(ctx, d, &step->shape));
    for (int32_t i = 0; i < steps; i++) {
        GK_TRY(step->graph ? ctx->backend->graph_launch(ctx, step->graph)
                           : issue_step(ctx, d, &step->shape, s->cache.page_count));
    }
    d->draws.count = s->running.count * GK_BURST;
    GK_TRY(ctx->backend->download(ctx, d->draws.at, d->sample.draws, GK_BYTES(d->draws)));
    return ctx->backend->download(ctx, d->batch.rows.at, d->sample.rows, GK_BYTES(d->batch.rows));
}
