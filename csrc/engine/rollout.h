/* The rollout loop: schedule, prefill, decode a burst, collect, until every sample has ended. */
#ifndef GK_ROLLOUT_H
#define GK_ROLLOUT_H

#include "buffers.h"
#include "stop.h"

typedef struct {
    gk_sample *samples; /* zeroed but for `prompt`, a prompt's samples adjacent; the caller frees `draws` */
    int32_t sample_count;
    int32_t first_row; /* the number that keys the first sample's noise */
    gk_sampling sampling;
    const int32_t *eos; /* host */
    int32_t eos_count;
    gk_strings stops, spellings;
    size_t cache_bytes; /* the most that the KV cache may take */
    bool cache_fixed;   /* allocate it once, rather than as the responses grow */
} gk_request;

/* Kept current, so that the context's `interrupted` hook can report progress. */
typedef struct {
    int64_t finished, tokens, prefill_tokens, steps, preemptions, cache_bytes;
    int64_t unused;  /* of max_new_tokens, by the finished samples */
    int64_t step_ns; /* of a step in the fastest burst */
} gk_rollout_stats;

/* Ends with each sample's state GK_ROW_EOS (also for a stop string) or GK_ROW_FULL. */
gk_status gk_rollout(gk_context *ctx, const gk_model *m, const gk_request *request, gk_allocator allocator,
                     gk_rollout_stats *stats);

#endif
