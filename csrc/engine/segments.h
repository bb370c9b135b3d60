/* DualKV layouts. */
#ifndef GK_SEGMENTS_H
#define GK_SEGMENTS_H

#include "kernels.h"

enum { GK_MAX_TOKENS = 1 << 30 }; /* leaves int32 room to round up to tiles */

/* A gk_dualkv_plan that has been copied to its device. */
typedef struct {
    const void *on_device, *on_host;
    size_t scratch_bytes;
} gk_placed_plan;

/* Checks each segment's `length` and `parent`, and fills in the rest and the total. */
gk_status gk_segments_link(gk_context *ctx, gk_segment *segments, int32_t count, int32_t *tokens);
/* 0 if no path outgrows the window, so that the faster kernels run. */
int32_t gk_window_in_effect(const gk_segment *segments, int32_t count, int32_t window);

#endif
