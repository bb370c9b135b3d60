/* Decides which samples decode next. It knows pages and lengths, and no tensors.
 *
 * Samples run in order: the earliest waiting one joins when there is room, and the latest running one
 * is preempted when there is none. So every running sample precedes every waiting one, and a prompt's
 * samples are adjacent. No decision depends on timing.
 *
 * The cache holds a prompt without its last token. That token is each sample's first decode input, so
 * a sample can join a cached prompt at any time, and prefill needs no LM head. */
#ifndef GK_SCHEDULER_H
#define GK_SCHEDULER_H

#include "cache.h"

typedef struct {
    const int32_t *tokens;
    int32_t length;        /* 1 or more */
    int32_t padding;       /* tokens before `tokens`, which only the repetition penalty sees */
    gk_sequence *sequence; /* while it is in the cache */
    bool stored;           /* whether prefill has filled that sequence */
} gk_prompt;

typedef struct {
    gk_prompt *prompt;
    GK_ARRAY(gk_draw) draws;
    gk_row_state state;    /* idle while it waits */
    gk_sequence *sequence; /* while it runs */
    int32_t seat;          /* below max_rows, and its own while it runs */
} gk_sample;

typedef struct {
    gk_cache cache;
    gk_sample *samples;
    int32_t sample_count, max_rows, max_new_tokens;
    int32_t next;                /* the first sample that has never run */
    GK_ARRAY(int32_t) running;   /* ascending */
    GK_ARRAY(int32_t) preempted; /* descending */
    GK_ARRAY(int32_t) free_seats;
    gk_prompt *spare; /* in the cache with no running sample, kept for the next waiting one */
    int64_t preemptions;
} gk_scheduler;

/* The sample's token at `index` of its own cache: the prompt's last token, then its draws. */
static inline int32_t gk_sample_input(const gk_sample *sample, int64_t index) {
    return index > 0 ? sample->draws.at[index - 1].token : sample->prompt->tokens[sample->prompt->length - 1];
}

/* The cache starts with no pages. `samples` stay the caller's. */
gk_status gk_scheduler_init(gk_context *ctx, gk_scheduler *s, gk_sample *samples, int32_t sample_count,
                            int32_t max_rows, int32_t max_new_tokens);
void gk_scheduler_destroy(gk_scheduler *s);

/* The size of cache in which a full batch could take `steps` more steps. */
int64_t gk_scheduler_pages_wanted(const gk_scheduler *s, int32_t steps);
/* Leaves at least one sample running, each with pages for `*steps` steps, which it may lower. Those
 * from running.at[*joined] on are new and need prefill. */
gk_status gk_scheduler_fill(gk_context *ctx, gk_scheduler *s, int32_t *steps, int32_t *joined);
/* Drops the running samples that are no longer live. */
void gk_scheduler_retire(gk_scheduler *s);

#endif
