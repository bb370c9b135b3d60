/* A sample's own keys start on a page of their own, and the tree's pages start at multiples of GK_PAGE tokens. */
#ifndef GK_SHIFT_H
#define GK_SHIFT_H

#include "scheduler.h"

/* Lines up the own pages of the running samples that have ended with the tree's. */
gk_status gk_shift_ended(gk_context *ctx, const gk_model *m, gk_memory *memory, const gk_scheduler *s);

#endif
