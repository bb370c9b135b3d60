/* Fills the cache for samples that have just joined. */
#ifndef GK_PREFILL_H
#define GK_PREFILL_H

#include "scheduler.h"

/* Makes every running sample ready: computes each node that isn't stored yet, once, and what a preempted sample had
 * drawn. Short of memory it takes smaller chunks, down to one sample, whose request is then `*blamed`. After a failure
 * it may be called again. */
gk_status gk_prefill(gk_context *ctx, const gk_model *m, gk_memory *memory, gk_scheduler *s, gk_request **blamed);

#endif
