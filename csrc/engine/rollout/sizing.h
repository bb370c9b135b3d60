/* How large the KV cache is, and when it grows. */
#ifndef GK_SIZING_H
#define GK_SIZING_H

#include "scheduler.h"

typedef struct {
    size_t bytes; /* the most that the cache may take */
    bool fixed;   /* allocate it once, rather than as the responses grow */
    bool keeps;   /* it outlives a request, and keeps the samples that have ended */

    int64_t page_limit; /* for the old and the new arena together */
    int64_t worst_pages;
    int32_t first_steps; /* that a growing cache starts out with room for */
} gk_sizing;

/* For a request that finds the scheduler idle, once it is queued. */
void gk_sizing_begin(gk_sizing *z, const gk_model *m, const gk_scheduler *s);
/* Allocates the cache, or doubles it if the batch has outgrown it. If that fails, the scheduler makes do. */
gk_status gk_sizing_update(gk_context *ctx, gk_sizing *z, const gk_model *m, gk_memory *memory, gk_scheduler *s,
                           int32_t steps);

#endif
