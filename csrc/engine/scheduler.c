#include "scheduler.h"

gk_status gk_scheduler_init(gk_context *ctx, gk_scheduler *s, gk_sample *samples, int32_t sample_count,
                            int32_t max_rows, int32_t max_new_tokens) {
    *s = (gk_scheduler){
        .samples = samples, .sample_count = sample_count, .max_rows = max_rows, .max_new_tokens = max_new_tokens};
    /* Running and preempted samples are never more than max_rows together, so these never grow. */
    GK_RESERVE(ctx, s->running, max_rows);
    GK_RESERVE(ctx, s->preempted, max_rows);
    for (int32_t seat = 0; seat < max_rows; seat++) GK_PUSH(ctx, s->free_seats, seat);
    return GK_OK;
}

/* The waiting sample at `place` in the queue, or NULL. */
static gk_sample *waiting(const gk_scheduler *s, int64_t place) {
    if (place < s->preempted.count) return &s->samples[s->preempted.at[s->preempted.count - 1 - place]];
    int64_t index = s->next + place - s->preempted.count;
    return index < s->sample_count ? &s->samples[index] : NULL;
}

static int64_t length_after(const gk_scheduler *s, const gk_sample *sample, int32_t steps) {
    return gk_min(sample->draws.count + steps, s->max_new_tokens);
}

static int64_t prompt_pages_missing(const gk_prompt *prompt) {
    return prompt->sequence ? 0 : gk_pages_for(prompt->length - 1);
}

static void evict(gk_scheduler *s, gk_prompt *prompt) {
    gk_sequence_release(&s->cache, prompt->sequence);
    prompt->sequence = NULL;
    prompt->stored = false;
    if (s->spare == prompt) s->spare = NULL;
}

static void leave(gk_scheduler *s, gk_sample *sample) {
    gk_sequence_release(&s->cache, sample->sequence);
    sample->sequence = NULL;
    s->free_seats.at[s->free_seats.count++] = sample->seat;
    if (sample->prompt->sequence->references > 1) return;
    const gk_sample *next = waiting(s, 0);
    if (next && next->prompt == sample->prompt) {
        s->spare = sample->prompt;
    } else {
        evict(s, sample->prompt);
    }
}

static void preempt_latest(gk_scheduler *s) {
    int32_t index = s->running.at[--s->running.count];
    s->preempted.at[s->preempted.count++] = index;
    s->samples[index].state = GK_ROW_IDLE;
    s->preemptions++;
    leave(s, &s->samples[index]);
}

static gk_status join(gk_context *ctx, gk_scheduler *s, gk_sample *sample, int32_t steps) {
    gk_prompt *prompt = sample->prompt;
    if (!prompt->sequence) {
        GK_TRY(gk_sequence_open(ctx, &prompt->sequence, NULL));
        s->spare = prompt; /* so that it is released if we fail below */
        GK_TRY(gk_sequence_reserve(ctx, &s->cache, prompt->sequence, prompt->length - 1));
        prompt->sequence->length = prompt->length - 1;
    }
    GK_TRY(gk_sequence_open(ctx, &sample->sequence, prompt->sequence));
    s->spare = NULL;
    if (s->preempted.count > 0) {
        s->preempted.count--;
    } else {
        s->next++;
    }
    s->running.at[s->running.count++] = (int32_t)(sample - s->samples);
    sample->seat = s->free_seats.at[--s->free_seats.count];
    sample->state = GK_ROW_LIVE;
    sample->sequence->length = (int32_t)sample->draws.count;
    return gk_sequence_reserve(ctx, &s->cache, sample->sequence, length_after(s, sample, steps));
}

int64_t gk_scheduler_pages_wanted(const gk_scheduler *s, int32_t steps) {
    int64_t pages = s->cache.page_count - s->cache.free_pages.count;
    for (int64_t i = 0; i < s->running.count; i++) {
        const gk_sample *sample = &s->samples[s->running.at[i]];
        pages += gk_pages_missing(sample->sequence, length_after(s, sample, steps));
    }
    const gk_prompt *counted = NULL;
    for (int64_t place = 0; place < s->max_rows - s->running.count; place++) {
        const gk_sample *sample = waiting(s, place);
        if (!sample) break;
        if (sample->prompt != counted) pages += prompt_pages_missing(sample->prompt);
        counted = sample->prompt;
        pages += gk_pages_for(length_after(s, sample, steps));
    }
    return pages;
}

/* Lowers `steps` to what the earliest sample could take if it had the cache to itself. */
static gk_status fit_earliest(gk_context *ctx, const gk_scheduler *s, int32_t *steps) {
    const gk_sample *sample = s->running.count > 0 ? &s->samples[s->running.at[0]] : waiting(s, 0);
    int64_t room = (s->cache.page_count - gk_pages_for(sample->prompt->length - 1)) * GK_PAGE;
    if (room <= sample->draws.count) {
        return gk_fail(ctx, GK_NO_MEMORY,
                       "the KV cache holds %lld tokens, too few for one prompt of %d tokens and more than %lld new "
                       "ones: raise kv_cache_bytes or free some memory",
                       (long long)s->cache.page_count * GK_PAGE, sample->prompt->length,
                       (long long)sample->draws.count);
    }
    if (length_after(s, sample, *steps) > room) *steps = (int32_t)(room - sample->draws.count);
    return GK_OK;
}

gk_status gk_scheduler_fill(gk_context *ctx, gk_scheduler *s, int32_t *steps, int32_t *joined) {
    GK_TRY(fit_earliest(ctx, s, steps));

    bool roomy = gk_scheduler_pages_wanted(s, *steps) <= s->cache.page_count;

    for (int64_t i = 0; i < s->running.count;) {
        gk_sample *sample = &s->samples[s->running.at[i]];
        int64_t length = length_after(s, sample, *steps);
        if (gk_pages_missing(sample->sequence, length) <= s->cache.free_pages.count) {
            GK_TRY(gk_sequence_reserve(ctx, &s->cache, sample->sequence, length));
            i++;
        } else if (s->spare) {
            evict(s, s->spare);
        } else {
            preempt_latest(s);
        }
    }

    *joined = (int32_t)s->running.count;
    for (gk_sample *sample; s->running.count < s->max_rows && (sample = waiting(s, 0));) {
        /* In a tight cache, leave each running sample a page to grow into, or we'd recompute often. */
        int64_t pages = prompt_pages_missing(sample->prompt) + gk_pages_for(length_after(s, sample, *steps));
        if (pages + (roomy ? 0 : s->running.count) > s->cache.free_pages.count) break;
        GK_TRY(join(ctx, s, sample, *steps));
    }

    int64_t longest = 0;
    for (int64_t i = 0; i < s->running.count; i++) {
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): waiting() giving NULL says nothing of `samples` */
        longest = gk_max(longest, s->max_new_tokens - s->samples[s->running.at[i]].draws.count);
    }
    *steps = (int32_t)gk_min(*steps, longest);
    return GK_OK;
}

void gk_scheduler_retire(gk_scheduler *s) {
    int64_t kept = 0;
    for (int64_t i = 0; i < s->running.count; i++) {
        gk_sample *sample = &s->samples[s->running.at[i]];
        if (sample->state == GK_ROW_LIVE) {
            s->running.at[kept++] = s->running.at[i];
        } else {
            leave(s, sample);
        }
    }
    s->running.count = kept;
}

void gk_scheduler_destroy(gk_scheduler *s) {
    if (s->spare) evict(s, s->spare);
    for (int64_t i = 0; i < s->running.count; i++) leave(s, &s->samples[s->running.at[i]]);
    if (s->spare) evict(s, s->spare);
    gk_cache_destroy(&s->cache);
    free(s->running.at);
    free(s->preempted.at);
    free(s->free_seats.at);
}
