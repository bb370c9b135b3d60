/* Plans the recurrent layers of a prefill chunk: from which snapshot each sample's state is computed, and which new
 * snapshots are taken on the way. Where there is no room for one, its tokens are computed again by each that needs
 * them. */
#ifndef GK_STATES_H
#define GK_STATES_H

#include "scheduler.h"

typedef struct {
    gk_delta_run run;
    int32_t level;
} gk_planned_run;

/* Starts zeroed. */
typedef struct {
    GK_ARRAY(gk_planned_run) planned;
    GK_ARRAY(int32_t) pages;
    GK_ARRAY(int32_t) pending; /* nodes whose snapshots are still to be computed */
    GK_ARRAY(gk_delta_run) runs;
    GK_ARRAY(int32_t) level_ends;
} gk_state_plan;

/* The first pages of a path, up to the last that has a snapshot or will have one. */
int64_t gk_resumable_pages(const gk_tree *tree, const gk_sequence *path);
/* The sample's tokens after those pages are the chunk's from `row` on. */
gk_status gk_plan_state(gk_context *ctx, gk_state_plan *plan, gk_scheduler *s, const gk_sample *sample, int32_t row);
/* Fills in `runs` and `level_ends`. */
gk_status gk_order_runs(gk_context *ctx, gk_state_plan *plan);
/* Readies the plan for the next chunk. */
void gk_clear_states(gk_state_plan *plan, gk_tree *tree, bool computed);
/* Drops the snapshots of a conversation's earlier turns. */
void gk_drop_superseded(gk_tree *tree, const gk_sequence *path);
void gk_state_plan_destroy(gk_state_plan *plan);

#endif
