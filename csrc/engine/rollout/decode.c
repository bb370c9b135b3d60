#include "decode.h"

#include "sampling.h"

#include <string.h>

static int32_t bucket(const gk_context *ctx, int64_t rows) {
    return (int32_t)(ctx->backend->graph_begin ? gk_row_bucket(rows) : rows);
}

static size_t ticket_bytes(const gk_model *m, int64_t rows) {
    return (size_t)(rows * gk_max(m->heads[0].kv_heads, m->heads[1].kv_heads)) * sizeof(uint32_t);
}

static int32_t item_load(gk_head_shape h) { return h.q_heads / h.kv_heads * gk_head_slices(h.head_dim); }

gk_status gk_decoder_prepare(gk_context *ctx, gk_decoder *d, const gk_scheduler *s) {
    const int32_t max_rows = s->max_rows, padded = bucket(ctx, max_rows), row_pages = (int32_t)gk_sample_state_pages(s);
    GK_RESERVE(ctx, d->state_pages, (int64_t)max_rows * row_pages);
    GK_RESERVE(ctx, d->draws, (int64_t)padded * GK_BURST);
    GK_RESERVE(ctx, d->choices, (int64_t)padded * GK_BURST * gk_choices(d->model));
    GK_RESERVE(ctx, d->samplings, padded);
    GK_RESERVE(ctx, d->riders, max_rows);
    GK_RESERVE(ctx, d->sequences, max_rows); /* NOLINT(bugprone-sizeof-expression): the items are pointers */

    size_t bytes = 0, rows = (size_t)padded;
    size_t rows_at = gk_carve(&bytes, rows * sizeof(gk_row));
    size_t samplings_at = gk_carve(&bytes, rows * sizeof(gk_sampling));
    size_t draws_at = gk_carve(&bytes, rows * GK_BURST * sizeof(gk_draw));
    size_t tickets_at = gk_carve(&bytes, ticket_bytes(d->model, padded));
    size_t states_at = gk_carve(&bytes, rows * (size_t)row_pages * sizeof(int32_t));
    size_t rings_at = gk_carve(&bytes, rows * GK_BURST * (size_t)gk_choices(d->model) * sizeof(int16_t));
    if (!d->tickets) {
        GK_TRY(gk_memory_ensure(ctx, d->memory, GK_ROW_STATE, bytes));
        char *state = gk_memory_at(d->memory, GK_ROW_STATE);
        GK_TRY(ctx->backend->zero(ctx, state, bytes));
        d->tickets = (uint32_t *)(state + tickets_at), d->rings = (int16_t *)(state + rings_at);
        d->sample = (gk_sample_params){.rows = (gk_row *)(state + rows_at),
                                       .samplings = (gk_sampling *)(state + samplings_at),
                                       .draws = (gk_draw *)(state + draws_at),
                                       .vocab = d->model->vocab};
        d->delta = (gk_delta_params){.pages = (int32_t *)(state + states_at),
                                     .rows = d->sample.rows,
                                     .row_pages = row_pages,
                                     .mark_at = s->marks ? s->tree.state_pages : 0};
    }
    return gk_memory_ensure(ctx, d->memory, GK_WORKSPACE, gk_workspace_bytes(ctx, d->model, padded, 0, true));
}

void gk_decoder_destroy(const gk_backend *backend, gk_decoder *d) {
    for (int64_t i = 0; i < d->steps.count; i++) {
        if (d->steps.at[i].graph) backend->graph_free(d->steps.at[i].graph);
    }
    gk_batch_destroy(&d->batch);
    free(d->riders.at);
    free(d->sequences.at);
    free(d->samplings.at);
    free(d->steps.at);
    free(d->state_pages.at);
    free(d->seen.at);
    free(d->draws.at);
    free(d->choices.at);
}

/* On the device, or NULL for a sample with no penalty. */
static uint32_t *seen_by(const gk_decoder *d, const gk_sample *sample) {
    if (sample->request->sampling.repetition_penalty == 1) return NULL;
    return (uint32_t *)gk_memory_at(d->memory, GK_SEEN) + sample->seat * d->seen.count;
}

gk_status gk_decoder_seat(gk_context *ctx, gk_decoder *d, const gk_scheduler *s, const gk_sample *sample) {
    if (sample->request->sampling.repetition_penalty == 1) return GK_OK;
    const gk_prompt *prompt = sample->prompt;
    GK_RESERVE(ctx, d->seen, gk_ceil_div(d->model->vocab, 32));
    d->seen.count = gk_ceil_div(d->model->vocab, 32);
    GK_TRY(gk_memory_ensure(ctx, d->memory, GK_SEEN, (size_t)s->max_rows * GK_BYTES(d->seen)));
    memset(d->seen.at, 0, GK_BYTES(d->seen));
    for (int64_t i = -prompt->padding; i < prompt->length + sample->draws.count; i++) {
        int32_t token = gk_sample_token(sample, i);
        d->seen.at[token / 32] |= 1U << (token % 32);
    }
    return ctx->backend->upload(ctx, seen_by(d, sample), d->seen.at, GK_BYTES(d->seen));
}

static int by_path(const void *left, const void *right) {
    const gk_rider *x = left, *y = right;
    const gk_sequence *a = x->sample->own.parent, *b = y->sample->own.parent;
    const int64_t shorter = gk_min(a->pages.count, b->pages.count);
    int64_t same = 0; /* paths that have a page in common have all before it in common */
    for (int64_t end = shorter; same < end;) {
        const int64_t middle = (same + end) / 2;
        if (a->pages.at[middle] == b->pages.at[middle]) {
            same = middle + 1;
        } else {
            end = middle;
        }
    }
    int64_t order = same < shorter ? a->pages.at[same] - b->pages.at[same] : a->pages.count - b->pages.count;
    if (order == 0) order = x->place - y->place;
    return (order > 0) - (order < 0);
}

static gk_sampling sampling_of(const gk_decoder *d, const gk_sample *sample) {
    gk_sampling s = sample->request->sampling;
    s.seed = sample->seed, s.temperature = sample->temperature, s.max_new_tokens = sample->max_new_tokens;
    s.inv_temperature = d->model->logit_scale / (s.temperature > 0 ? s.temperature : 1.0F);
    s.seen = seen_by(d, sample);
    return s;
}

static gk_status upload_states(gk_context *ctx, gk_decoder *d, int32_t pages) {
    d->state_pages.count = d->riders.count * d->delta.row_pages;
    for (int64_t i = 0; i < d->riders.count; i++) {
        const gk_sample *sample = d->riders.at[i].sample;
        int32_t *to = d->state_pages.at + i * d->delta.row_pages;
        memcpy(to, sample->live_state, (size_t)pages * sizeof *to);
        if (sample->mark) memcpy(to + pages, sample->mark, (size_t)pages * sizeof *to);
    }
    return ctx->backend->upload(ctx, (void *)d->delta.pages, d->state_pages.at, GK_BYTES(d->state_pages));
}

/* Gives each running sample a row, next to those that share its pages, and tells the device how it draws. */
static gk_status list_riders(gk_context *ctx, gk_decoder *d, const gk_scheduler *s) {
    const int64_t count = d->riders.count = d->sequences.count = s->running.count;
    for (int64_t i = 0; i < count; i++) d->riders.at[i] = (gk_rider){s->running.at[i], i};
    if (s->running.at[0]->request != s->running.at[count - 1]->request) /* one request is in order already */
        qsort(d->riders.at, (size_t)count, sizeof *d->riders.at, by_path);

    d->samplings.count = bucket(ctx, count);
    memset(d->samplings.at, 0, GK_BYTES(d->samplings));
    d->common = (gk_step_sampling){true, sampling_of(d, d->riders.at[0].sample).inv_temperature};
    for (int64_t i = 0; i < count; i++) {
        d->sequences.at[i] = &d->riders.at[i].sample->own;
        d->samplings.at[i] = sampling_of(d, d->riders.at[i].sample);
        d->common.plain &= gk_is_plain(&d->samplings.at[i]);
        if (d->samplings.at[i].inv_temperature != d->common.inv_temperature) d->common.inv_temperature = 0;
    }
    GK_TRY(ctx->backend->upload(ctx, (void *)d->sample.samplings, d->samplings.at, GK_BYTES(d->samplings)));
    if (s->tree.state_pages > 0) GK_TRY(upload_states(ctx, d, s->tree.state_pages));
    /* A burst that was cut short may have left some taken. */
    GK_TRY(ctx->backend->zero(ctx, d->tickets, ticket_bytes(d->model, count)));
    d->changes = s->changes;
    return GK_OK;
}

static gk_status plan_batch(gk_context *ctx, gk_decoder *d, const gk_scheduler *s) {
    if (d->changes != s->changes) GK_TRY(list_riders(ctx, d, s));
    /* One plan serves both kinds of layer, so it is made for the one whose items hold fewer rows. */
    const gk_head_shape h = d->model->heads[item_load(d->model->heads[1]) > item_load(d->model->heads[0])];
    GK_TRY(
        gk_batch_plan(ctx, &d->batch, d->sequences.at, (int32_t)d->sequences.count, h.q_heads, h.kv_heads, h.head_dim));
    for (const gk_head_shape *kind = d->model->heads; kind < d->model->heads + 2; kind++)
        d->batch.narrow &= kind->q_heads / kind->kv_heads <= h.q_heads / h.kv_heads;
    for (int64_t i = 0; i < d->riders.count; i++) {
        gk_row *row = &d->batch.rows.at[i];
        row->token = gk_sample_input(d->riders.at[i].sample, row->own);
        row->id = d->riders.at[i].sample->id;
    }
    return GK_OK;
}

/* Temperatures are too many to keep a step for each, so one serves the latest. */
static bool serves(const gk_step_shape *shape, int32_t rows, gk_step_sampling sampling) {
    return shape->rows == rows && shape->sampling.plain == sampling.plain &&
           (shape->sampling.inv_temperature > 0) == (sampling.inv_temperature > 0);
}

/* Finds this bucket's step, and lays it out again, with room to grow, if the batch no longer fits. */
static gk_status find_step(gk_context *ctx, gk_decoder *d, gk_step **found) {
    const gk_batch *batch = &d->batch;
    int32_t rows = bucket(ctx, batch->rows.count);
    int64_t index = 0;
    while (index < d->steps.count && !serves(&d->steps.at[index].shape, rows, d->common)) index++;
    if (index == d->steps.count) GK_PUSH(ctx, d->steps, ((gk_step){.shape.rows = rows}));
    gk_step *step = *found = &d->steps.at[index];
    gk_step_shape *shape = &step->shape;

    const gk_head_shape *heads = d->model->heads;
    const size_t partial_bytes = gk_partial_bytes(batch, (int32_t)gk_max(heads[0].q_heads, heads[1].q_heads),
                                                  (int32_t)gk_max(heads[0].head_dim, heads[1].head_dim));
    const bool past_window = d->model->window > 0 && batch->longest > d->model->window;
    if (shape->moves == d->memory->moves && shape->past_window >= past_window && shape->narrow <= batch->narrow &&
        shape->sampling.inv_temperature == d->common.inv_temperature && shape->items >= batch->items.count &&
        shape->partials_at - shape->pages_at >= GK_BYTES(batch->pages) &&
        shape->bytes - shape->partials_at >= partial_bytes) {
        return GK_OK;
    }
    if (step->graph) ctx->backend->graph_free(step->graph);
    step->graph = NULL;
    shape->sampling = d->common, shape->past_window = past_window;
    shape->busy_items = (int32_t)batch->items.count, shape->narrow = batch->narrow;
    shape->moves = -1; /* until it has its memory */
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
                    .prompt_keys = d->batch.prompt_keys,
                    .inv_temperature = shape->sampling.inv_temperature,
                    .rows = d->sample.rows,
                    .rings = d->rings};
    gk_step_plan step = {.delta = d->delta, .sample = d->sample};
    step.delta.count = shape->rows, step.sample.plain = shape->sampling.plain;
    step.attention = (gk_decode_attention_params){.rows = d->sample.rows,
                                                  .items = (gk_attention_item *)plan,
                                                  .pages = (int32_t *)(plan + shape->pages_at),
                                                  .partials = (float *)(plan + shape->partials_at),
                                                  .tickets = d->tickets,
                                                  .row_count = shape->rows,
                                                  .item_count = shape->items,
                                                  .busy_items = shape->busy_items,
                                                  .narrow = shape->narrow,
                                                  .window = shape->past_window ? d->model->window : 0};
    return gk_model_decode(ctx, d->model, &pass, &step);
}

static gk_status capture(gk_context *ctx, gk_decoder *d, gk_step *step, int32_t page_count) {
    GK_TRY(ctx->backend->graph_begin(ctx));
    gk_status status = issue_step(ctx, d, &step->shape, page_count);
    gk_context ending = *ctx; /* keeps the first error's message */
    gk_status ended = ctx->backend->graph_end(ctx, &step->graph);
    if (status == GK_OK) return ended;
    memcpy(ctx->error, ending.error, sizeof ctx->error);
    step->shape.moves = -1; /* so that the half of a step is never launched */
    return status;
}

gk_status gk_decoder_burst(gk_context *ctx, gk_decoder *d, const gk_scheduler *s, int32_t steps) {
    gk_step *step = NULL;
    GK_TRY(plan_batch(ctx, d, s));
    GK_TRY(find_step(ctx, d, &step));
    if (ctx->backend->graph_begin && !step->graph) GK_TRY(capture(ctx, d, step, s->tree.cache.page_count));
    GK_TRY(upload_batch(ctx, d, &step->shape));
    for (int32_t i = 0; i < steps; i++) {
        GK_TRY(step->graph ? ctx->backend->graph_launch(ctx, step->graph)
                           : issue_step(ctx, d, &step->shape, s->tree.cache.page_count));
    }
    d->draws.count = s->running.count * GK_BURST;
    GK_TRY(ctx->backend->download(ctx, d->draws.at, d->sample.draws, GK_BYTES(d->draws)));
    d->choices.count = d->draws.count * gk_choices(d->model);
    if (d->choices.count > 0) GK_TRY(ctx->backend->download(ctx, d->choices.at, d->rings, GK_BYTES(d->choices)));
    return ctx->backend->download(ctx, d->batch.rows.at, d->sample.rows, GK_BYTES(d->batch.rows));
}
