#include "engine.h"

#include "prefill.h"
#include "shift.h"
#include "stop.h"

#include <string.h>
#include <time.h>

enum {
    STREAMED_ROWS = 256, /* below this a step costs its weights' bytes, not its arithmetic */
    STEADY_ROWS = 8,
};

gk_status gk_engine_load(gk_context *ctx, gk_engine *e, const gk_model *m) {
    const gk_model *old = &e->model;
    for (int kind = 0; kind < 2; kind++) GK_TRY(ctx->backend->supports(ctx, m->dtype, m->heads[kind].head_dim));
    if (old->layers &&
        (m->page_bytes != old->page_bytes || gk_state_pages(m) != gk_state_pages(old) || m->vocab != old->vocab ||
         memcmp(m->heads, old->heads, sizeof m->heads) != 0 || m->dtype != old->dtype ||
         gk_choices(m) != gk_choices(old) || m->logit_scale != old->logit_scale)) {
        return gk_fail(ctx, GK_INVALID, "model: it is not the one that the engine's cache was made for");
    }
    GK_TRY(gk_scheduler_init(ctx, &e->scheduler, (int32_t)gk_min(e->most_rows, ctx->backend->max_rows)));
    e->scheduler.tree.state_pages = gk_state_pages(m), e->scheduler.tree.choice_width = gk_choices(m);
    e->scheduler.marks = e->sizing.keeps && gk_state_pages(m) > 0;
    e->model = *m;
    e->decoder.model = &e->model, e->decoder.memory = &e->memory;
    e->memory.moves++;
    return GK_OK;
}

gk_status gk_engine_submit(gk_context *ctx, gk_engine *e, gk_request *request) {
    gk_sample *first = NULL;
    request->sparse_layers = e->model.sparse_layers, request->top_k = e->model.top_k;
    gk_status status = gk_request_prepare(ctx, request, &e->model, &e->memory);
    if (status == GK_OK) status = gk_request_order(ctx, request, &first);
    if (status != GK_OK) {
        gk_memory_give(&e->memory, &request->tables);
        return status;
    }
    const bool idle = e->scheduler.unfinished == 0;
    gk_scheduler_add(&e->scheduler, first);
    if (idle) gk_sizing_begin(&e->sizing, &e->model, &e->scheduler);
    return GK_OK;
}

void gk_engine_cancel(gk_engine *e, gk_request *request) {
    if (request->ended) return;
    if (request->stats.finished < request->sample_count) gk_scheduler_drop(&e->scheduler, request);
    gk_memory_give(&e->memory, &request->tables);
    request->stats.cache_bytes = (int64_t)e->memory.buffers[GK_ARENA].bytes;
    request->ended = true;
    e->ended++;
}

static void blame(const gk_context *ctx, gk_request *request, gk_status status) {
    if (request->status != GK_OK) return;
    request->status = status;
    memcpy(request->error, ctx->error, sizeof request->error);
}

static int32_t burst_length(const gk_context *ctx, const gk_engine *e) {
    if (!ctx->backend->graph_begin) return 1; /* ops run in the call, so a look costs nothing */
    const int64_t rows = gk_min(e->scheduler.max_rows, e->scheduler.unfinished);
    double step_flops = gk_flops_per_token(&e->model) * (double)gk_max(rows, STREAMED_ROWS);
    /* Steps after the last row's end are wasted, so only a large batch that has stayed the same takes the most. Those
     * past a stop string may also cost a recurrent row its mark. */
    const bool steady =
        rows >= STEADY_ROWS && !e->scheduler.marks && !e->scheduler.first && e->decoder.changes == e->scheduler.changes;
    const int32_t most = steady ? GK_BURST : GK_BURST / 2;
    return step_flops * most <= GK_FLOPS_PER_LOOK ? most : (int32_t)(GK_FLOPS_PER_LOOK / step_flops) + 1;
}

/* Leaves a batch that is ready for `*steps` steps, and that nothing but the device can then fail to collect. */
static gk_status get_ready(gk_context *ctx, gk_engine *e, int32_t *steps, gk_request **blamed) {
    gk_scheduler *s = &e->scheduler;
    GK_TRY(gk_decoder_prepare(ctx, &e->decoder, s)); /* first, since the cache may take all that is left */
    GK_TRY(gk_sizing_update(ctx, &e->sizing, &e->model, &e->memory, s, *steps));
    GK_TRY(gk_scheduler_fill(ctx, s, steps, blamed));
    for (int64_t i = 0; i < s->running.count; i++) {
        gk_sample *sample = s->running.at[i];
        GK_RESERVE(ctx, sample->draws, sample->draws.count + *steps);
        GK_RESERVE(ctx, sample->choices, (sample->draws.count + *steps) * gk_choices(&e->model));
        if (!sample->ready) GK_TRY(gk_decoder_seat(ctx, &e->decoder, s, sample));
    }
    GK_TRY(gk_prefill(ctx, &e->model, &e->memory, s, blamed));
    return gk_decoder_prepare(ctx, &e->decoder, s); /* prefill may have had to settle for less */
}

static gk_status timed_burst(gk_context *ctx, gk_engine *e, int32_t steps) {
    const gk_scheduler *s = &e->scheduler;
    struct timespec start, end;
    (void)timespec_get(&start, TIME_UTC);
    const gk_status status = gk_decoder_burst(ctx, &e->decoder, s, steps);
    /* Keys can be written twice. A state that may have taken a token must be computed again. */
    for (int64_t i = 0; status != GK_OK && s->tree.state_pages > 0 && i < s->running.count; i++)
        s->running.at[i]->ready = false, s->running.at[i]->marked = 0;
    GK_TRY(status);
    (void)timespec_get(&end, TIME_UTC);
    int64_t ns = ((end.tv_sec - start.tv_sec) * INT64_C(1000000000) + end.tv_nsec - start.tv_nsec) / steps;
    for (int64_t i = 0; i < s->running.count; i++) {
        if (i > 0 && s->running.at[i]->request == s->running.at[i - 1]->request) continue;
        gk_rollout_stats *stats = &s->running.at[i]->request->stats;
        if (stats->steps == 0 || ns < stats->step_ns) stats->step_ns = ns;
        stats->steps += steps;
    }
    return GK_OK;
}

static void collect(gk_context *ctx, const gk_engine *e, int64_t index) {
    const gk_decoder *d = &e->decoder;
    const gk_row *row = &d->batch.rows.at[index];
    const int64_t choices = gk_choices(&e->model);
    gk_sample *sample = d->riders.at[index].sample;
    gk_request *request = sample->request;
    gk_note_mark(sample, sample->own.length, row->own);
    while (sample->draws.count < row->own && sample->state == GK_ROW_LIVE) {
        const int64_t line = index * GK_BURST + sample->draws.count % GK_BURST;
        sample->draws.at[sample->draws.count++] = d->draws.at[line];
        for (int64_t i = 0; i < choices; i++)
            sample->choices.at[sample->choices.count++] = d->choices.at[line * choices + i];
        request->stats.tokens++;
        if (gk_stop_reached(&request->stops, &request->spellings, sample)) sample->state = GK_ROW_EOS;
    }
    sample->own.length = (int32_t)sample->draws.count;
    if (sample->state == GK_ROW_LIVE) sample->state = (gk_row_state)row->state;
    if (sample->state == GK_ROW_NOT_FINITE) {
        request->spoiled = true;
        if (e->sizing.keeps && !request->on_trial) return;
        blame(ctx, request,
              gk_fail(ctx, GK_NOT_FINITE,
                      "model: the logits for new token %d are not finite, or leave no token to draw. The weights hold "
                      "NaN or inf%s%s",
                      row->own, e->model.dtype == GK_F16 ? ", or float16 overflowed: try bfloat16" : "",
                      request->bias_count > 0 ? ", or logit_bias bans every token" : ""));
    } else if (sample->state != GK_ROW_LIVE) {
        request->stats.finished++;
        request->stats.unused += sample->max_new_tokens - sample->draws.count;
    }
}

/* Prefill's attention multiplies masked values by 0, so one that is not finite can spoil the keys of earlier tokens,
 * and of other requests. A request therefore fails only if it does so again, prefilled alone in a cache without those
 * keys. Returns whether there are any. */
static bool collect_all(gk_context *ctx, gk_engine *e) {
    const gk_decoder *d = &e->decoder;
    const gk_rider *riders = d->riders.at;
    bool spoiled = false;
    for (int64_t i = 0; i < d->riders.count; i++) riders[i].sample->request->spoiled = false;
    for (int64_t i = 0; i < d->riders.count; i++) collect(ctx, e, i);
    for (int64_t i = 0; i < d->riders.count; i++) {
        gk_request *request = riders[i].sample->request;
        request->on_trial = request->spoiled;
        if (request->spoiled) riders[i].sample->prompt->choices.count = 0; /* so that the trial's replace them */
        spoiled |= request->spoiled;
    }
    if (spoiled) gk_scheduler_retry(&e->scheduler);
    return spoiled;
}

static gk_status after_burst(gk_context *ctx, gk_engine *e) {
    const gk_decoder *d = &e->decoder;
    const bool spoiled = collect_all(ctx, e);
    const gk_status shifted = e->sizing.keeps ? gk_shift_ended(ctx, &e->model, &e->memory, &e->scheduler) : GK_OK;
    gk_scheduler_retire(&e->scheduler, e->sizing.keeps && shifted == GK_OK);
    for (int64_t i = 0; i < d->riders.count; i++) {
        gk_request *request = d->riders.at[i].sample->request;
        if (request->status != GK_OK || request->stats.finished == request->sample_count) gk_engine_cancel(e, request);
    }
    if (spoiled) gk_tree_evict_all(&e->scheduler.tree);
    if (shifted != GK_OK && shifted != GK_NO_MEMORY) return shifted; /* without memory, the keys are only not kept */
    /* The next request may come on another stream. */
    return e->sizing.keeps && e->scheduler.unfinished == 0 ? ctx->backend->wait(ctx) : GK_OK;
}

gk_status gk_engine_turn(gk_context *ctx, gk_engine *e) {
    const gk_scheduler *s = &e->scheduler;
    gk_request *blamed = NULL;
    int32_t steps = burst_length(ctx, e);
    gk_status status = get_ready(ctx, e, &steps, &blamed);
    if (status == GK_OK) status = timed_burst(ctx, e, steps);
    if (status == GK_OK) return after_burst(ctx, e);
    if (status != GK_NO_MEMORY) return status;
    /* The earlier requests had what they needed before the latest came. */
    if (!blamed) blamed = (s->running.count > 0 ? s->running.at[s->running.count - 1] : s->first)->request;
    blame(ctx, blamed, status);
    gk_engine_cancel(e, blamed);
    return GK_OK;
}

void gk_engine_destroy(const gk_backend *backend, gk_engine *e) {
    gk_decoder_destroy(backend, &e->decoder);
    gk_scheduler_destroy(&e->scheduler);
    gk_memory_release(&e->memory);
}
