#include "rollout.h"

#include "decode.h"
#include "prefill.h"

#include <time.h>

enum {
    FIRST_GUESS = 64,   /* new tokens a row for which a growing cache starts out */
    STREAMED_ROWS = 256 /* below this a step costs its weights' bytes, not its arithmetic */
};

typedef struct {
    gk_context *ctx;
    const gk_model *model;
    const gk_request *request;
    gk_rollout_stats *stats;
    gk_memory memory;
    gk_scheduler scheduler;
    gk_decoder decoder;
    int64_t page_limit; /* for the old and the new arena together */
    int64_t worst_pages;
} rollout;

static gk_status check_request(gk_context *ctx, const gk_model *m, const gk_request *request) {
    GK_TRY(ctx->backend->supports(ctx, m->dtype, m->head_dim));
    for (int32_t i = 0; i < request->sample_count; i++) {
        const gk_prompt *prompt = request->samples[i].prompt;
        if (i > 0 && prompt == request->samples[i - 1].prompt) continue;
        for (int32_t t = -prompt->padding; t < prompt->length; t++) {
            if (prompt->tokens[t] < 0 || prompt->tokens[t] >= m->vocab) {
                return gk_fail(ctx, GK_INVALID, "prompts: token id %d is outside the vocabulary of %d",
                               prompt->tokens[t], m->vocab);
            }
        }
    }
    return GK_OK;
}

/* The most pages that max_rows samples could hold at once, or a little more. */
static int64_t worst_case_pages(const gk_request *request, int32_t max_rows) {
    int64_t all_prompts = 0, longest = 0;
    for (int32_t i = 0; i < request->sample_count; i++) {
        const gk_prompt *prompt = request->samples[i].prompt;
        if (i == 0 || prompt != request->samples[i - 1].prompt) all_prompts += gk_pages_for(prompt->length - 1);
        longest = gk_max(longest, gk_pages_for(prompt->length - 1));
    }
    return gk_min(all_prompts, longest * max_rows) + max_rows * gk_pages_for(request->sampling.max_new_tokens);
}

static size_t bytes_per_page(const gk_model *m) { return gk_page_bytes(m) * (size_t)m->layer_count; }

static gk_status allocate_cache(rollout *r) {
    const gk_request *request = r->request;
    bool may_end_early = request->eos_count > 0 || request->stops.count > 0;
    int64_t pages = r->worst_pages;
    if (may_end_early && !request->cache_fixed) {
        pages =
            gk_scheduler_pages_wanted(&r->scheduler, (int32_t)gk_max(FIRST_GUESS, request->sampling.min_new_tokens));
        if (pages > r->page_limit / 2) pages = r->worst_pages; /* it could never move to a larger one */
    }
    for (pages = gk_min(pages, r->page_limit); pages > 0; pages /= 2) {
        gk_status status = gk_memory_grow_arena(r->ctx, &r->memory, r->model, &r->scheduler.cache, (int32_t)pages);
        if (status != GK_NO_MEMORY || request->cache_fixed) return status;
    }
    return GK_OK; /* the scheduler says what doesn't fit */
}

/* Doubles the cache when the batch has outgrown it. If that fails, the scheduler makes do. */
static gk_status grow_cache(rollout *r, int32_t steps) {
    gk_cache *cache = &r->scheduler.cache;
    int64_t wanted = gk_scheduler_pages_wanted(&r->scheduler, steps), room = r->page_limit - cache->page_count;
    if (wanted <= cache->page_count || r->request->cache_fixed) return GK_OK;
    int64_t pages = gk_max(wanted, 2 * (int64_t)cache->page_count);
    if (pages > r->page_limit / 4) pages = room; /* a later move would find no room beside this arena */
    pages = gk_min(pages, r->worst_pages);
    if (pages <= cache->page_count) return GK_OK;
    gk_status status = gk_memory_grow_arena(r->ctx, &r->memory, r->model, cache, (int32_t)pages);
    if (status != GK_NO_MEMORY) return status;
    r->page_limit = gk_min(r->page_limit, cache->page_count + pages / 2); /* ask for less next time */
    return GK_OK;
}

static int32_t burst_length(const rollout *r) {
    if (!r->ctx->backend->graph_begin) return 1; /* ops run in the call, so a look costs nothing */
    double step_flops = gk_flops_per_token(r->model) * (double)gk_max(r->scheduler.max_rows, STREAMED_ROWS);
    return step_flops * GK_BURST <= GK_FLOPS_PER_LOOK ? GK_BURST : (int32_t)(GK_FLOPS_PER_LOOK / step_flops) + 1;
}

static gk_status timed_burst(rollout *r, int32_t steps) {
    struct timespec start, end;
    (void)timespec_get(&start, TIME_UTC);
    GK_TRY(gk_decoder_burst(r->ctx, &r->decoder, &r->scheduler, steps));
    (void)timespec_get(&end, TIME_UTC);
    int64_t ns = ((end.tv_sec - start.tv_sec) * INT64_C(1000000000) + end.tv_nsec - start.tv_nsec) / steps;
    if (r->stats->steps == 0 || ns < r->stats->step_ns) r->stats->step_ns = ns;
    return GK_OK;
}

static gk_status collect(rollout *r, gk_sample *sample, const gk_row *row, const gk_draw *ring) {
    while (sample->draws.count < row->own && sample->state == GK_ROW_LIVE) {
        gk_draw draw = ring[sample->draws.count % GK_BURST];
        GK_PUSH(r->ctx, sample->draws, draw);
        r->stats->tokens++;
        if (gk_stop_reached(&r->request->stops, &r->request->spellings, sample)) sample->state = GK_ROW_EOS;
    }
    sample->sequence->length = (int32_t)sample->draws.count;
    if (sample->state == GK_ROW_LIVE) sample->state = (gk_row_state)row->state;
    if (sample->state == GK_ROW_NOT_FINITE) {
        return gk_fail(r->ctx, GK_NOT_FINITE,
                       "model: the logits for new token %d are not finite, or leave no token to draw. The weights hold "
                       "NaN or inf%s",
                       row->own, r->model->dtype == GK_F16 ? ", or float16 overflowed: try bfloat16" : "");
    }
    if (sample->state != GK_ROW_LIVE) {
        r->stats->finished++;
        r->stats->unused += r->request->sampling.max_new_tokens - sample->draws.count;
    }
    return GK_OK;
}

static gk_status run(rollout *r) {
    gk_context *ctx = r->ctx;
    const gk_request *request = r->request;
    gk_scheduler *s = &r->scheduler;
    int32_t max_rows = (int32_t)gk_min(request->sample_count, ctx->backend->max_rows);
    r->page_limit = (int64_t)gk_min((int64_t)(request->cache_bytes / bytes_per_page(r->model)), GK_MAX_PAGES);
    r->worst_pages = worst_case_pages(request, max_rows);
    GK_TRY(
        gk_scheduler_init(ctx, s, request->samples, request->sample_count, max_rows, request->sampling.max_new_tokens));
    GK_TRY(gk_decoder_init(ctx, &r->decoder, r->model, &r->memory, max_rows, &request->sampling, request->eos,
                           request->eos_count));
    GK_TRY(allocate_cache(r));

    while (r->stats->finished < request->sample_count) {
        int32_t steps = burst_length(r), joined = 0;
        GK_TRY(grow_cache(r, steps));
        GK_TRY(gk_scheduler_fill(ctx, s, &steps, &joined));
        for (int32_t i = joined; i < s->running.count; i++) {
            GK_TRY(gk_decoder_seat(ctx, &r->decoder, &s->samples[s->running.at[i]]));
        }
        GK_TRY(gk_prefill(ctx, r->model, &r->memory, s, joined, &r->stats->prefill_tokens));
        GK_TRY(timed_burst(r, steps));
        for (int64_t i = 0; i < s->running.count; i++) {
            GK_TRY(collect(r, &s->samples[s->running.at[i]], &r->decoder.batch.rows.at[i],
                           r->decoder.draws.at + i * GK_BURST));
        }
        gk_scheduler_retire(s);
        r->stats->steps += steps;
        GK_TRY(gk_check_interrupt(ctx));
    }
    return GK_OK;
}

gk_status gk_rollout(gk_context *ctx, const gk_model *m, const gk_request *request, gk_allocator allocator,
                     gk_rollout_stats *stats) {
    GK_TRY(check_request(ctx, m, request));
    rollout r = {.ctx = ctx,
                 .model = m,
                 .request = request,
                 .stats = stats,
                 .memory.allocator = allocator,
                 .decoder.first_row = request->first_row};
    gk_status status = run(&r);
    stats->preemptions = r.scheduler.preemptions;
    stats->cache_bytes = (int64_t)r.memory.buffers[GK_ARENA].bytes;
    gk_decoder_destroy(ctx, &r.decoder);
    gk_scheduler_destroy(&r.scheduler);
    gk_memory_release(&r.memory);
    return status;
}
