/* Fills the cache for samples that have just joined. */
#ifndef GK_PREFILL_H
#define GK_PREFILL_H

#include "buffers.h"
#include "scheduler.h"

/* Covers running.at[first] on: each prompt that isn't stored yet, once, and what a preempted sample
 * had drawn. Adds the tokens computed to `*tokens`. */
gk_status gk_prefill(gk_context *ctx, const gk_model *m, gk_memory *memory, const gk_scheduler *s, int32_t first,
                     int64_t *tokens);

#endif
