/* DualKV backward. With P = exp(scale * q k^T - lse), delta = d_out . out and
 * dS = P (d_out v^T - delta): dq = scale * dS k, dk = scale * dS^T q and dv = P^T d_out.
 *
 * The first pass holds a query tile and streams its keys, for dq; it leaves delta in the scratch.
 * The second holds a key tile and streams every query of its subtree, for dk and dv. Each gradient is
 * summed in fp32 by one task and rounded once, so it is deterministic, at the price of forming P and
 * dS twice: 7 products in place of 5. Bound by the FMA units. */
#include "dualkv.h"

typedef struct {
    gk_head_rows queries, d_outs, keys, values;
    gk_head_columns held_queries, held_d_outs, dq;
    gk_scores scores, d_scores;
    float lse[GK_SIDE], delta[GK_SIDE];
} query_workspace;

typedef struct {
    gk_head_rows queries, d_outs;
    gk_head_columns held_keys, held_values, dk, dv;
    gk_scores scores, d_scores;
    float lse[GK_SIDE], delta[GK_SIDE];
} key_workspace;

static void hold_queries(const gk_dualkv_task *task, query_workspace *space) {
    const gk_dualkv_params *p = task->p;
    const gk_tile *tile = &task->tile;
    gk_head_rows *outs = &space->values; /* free until the first key */
    gk_dualkv_read(task, &space->queries, &p->q, task->group, task->first, tile->held);
    gk_dualkv_read(task, &space->d_outs, &p->d_out, task->group, task->first, tile->held);
    gk_dualkv_read(task, outs, &p->out, task->group, task->first, tile->held);
    for (int64_t i = 0; i < tile->held; i++) {
        int64_t at = gk_dualkv_statistic(task, task->first + i);
        space->lse[i] = p->lse[at];
        space->delta[i] = tile->simd->dot(space->d_outs.at[i], outs->at[i], p->head_dim);
        ((float *)p->scratch)[at] = space->delta[i];
    }
    for (int64_t i = tile->held; i < tile->columns; i++) space->lse[i] = space->delta[i] = 0;
    gk_hold(tile, &space->held_queries, &space->queries);
    gk_hold(tile, &space->held_d_outs, &space->d_outs);
}

static void query_gradient(const gk_worker *worker, const void *job, int64_t index) {
    const gk_dualkv_params *p = job;
    const gk_dualkv_task task = gk_dualkv_task_at(worker->simd, p, 0, index);
    const gk_tile *tile = &task.tile;
    query_workspace *space = worker->workspace;

    hold_queries(&task, space);
    gk_clear(tile, &space->dq);
    for (gk_key_walk walk = gk_key_walk_begin(&task); gk_key_walk_next(&walk, &task) && !gk_stopped(worker);) {
        gk_dualkv_read(&task, &space->keys, &p->k, 1, walk.first, walk.count);
        gk_dualkv_read(&task, &space->values, &p->v, 1, walk.first, walk.count);
        gk_dot_rows(tile, &space->scores, &space->keys, walk.count, &space->held_queries, p->scale);
        gk_dot_rows(tile, &space->d_scores, &space->values, walk.count, &space->held_d_outs, 1);
        gk_hide_keys(&task, &space->scores, &walk);
        gk_block scores = gk_score_block(tile, &space->scores, walk.count);
        tile->simd->softmax_backward(&scores, (float *)&space->d_scores, space->lse, space->delta, false);
        gk_sum_rows(tile, &space->dq, &space->keys, walk.count, &space->d_scores, p->scale);
    }
    gk_release(tile, &space->queries, &space->dq);
    gk_dualkv_write(&task, &p->dq, task.group, &space->queries);
}

/* Adds to dk and dv what `count` queries from `first` on contribute. Token `past` is the first that has left the
 * first key behind. */
static void sweep_block(const gk_dualkv_task *task, key_workspace *space, int64_t first, int64_t count, int64_t past) {
    const gk_dualkv_params *p = task->p;
    const gk_tile *tile = &task->tile;
    gk_dualkv_read(task, &space->queries, &p->q, task->group, first, count);
    gk_dualkv_read(task, &space->d_outs, &p->d_out, task->group, first, count);
    gk_dot_rows(tile, &space->scores, &space->queries, count, &space->held_keys, p->scale);
    gk_dot_rows(tile, &space->d_scores, &space->d_outs, count, &space->held_values, 1);
    for (int64_t i = 0; i < count; i++) {
        int64_t at = gk_dualkv_statistic(task, first + i);
        space->lse[i] = p->lse[at];
        space->delta[i] = ((const float *)p->scratch)[at];
        int64_t seen = gk_min((first + i) / task->group - task->first + 1, tile->held);
        for (int64_t key = seen; key < tile->columns; key++) space->scores.at[i][key] = -INFINITY;
        for (int64_t key = 0; key <= (first + i) / task->group - past; key++) space->scores.at[i][key] = -INFINITY;
    }
    gk_block scores = gk_score_block(tile, &space->scores, count);
    tile->simd->softmax_backward(&scores, (float *)&space->d_scores, space->lse, space->delta, true);
    gk_sum_rows(tile, &space->dv, &space->d_outs, count, &space->scores, 1);
    gk_sum_rows(tile, &space->dk, &space->queries, count, &space->d_scores, p->scale);
}

/* The queries of the tokens from `first` to `end` that see any of the held keys. */
static void sweep_tokens(const gk_worker *worker, const gk_dualkv_task *task, int64_t first, int64_t end,
                         int64_t past) {
    end = gk_min(end, past + task->tile.held - 1) * task->group;
    for (first *= task->group; first < end && !gk_stopped(worker); first += GK_SIDE)
        sweep_block(task, worker->workspace, first, gk_min(GK_SIDE, end - first), past);
}

static void sweep_subtree(const gk_worker *worker, const gk_dualkv_task *task) {
    const gk_dualkv_schedule *schedule = task->p->host_plan;
    const gk_segment *own = &task->segments[task->segment], *end = task->segments + schedule->segment_count;
    if (!schedule->window) {
        sweep_tokens(worker, task, task->first, own->subtree_end, INT32_MAX);
        return;
    }
    const int64_t past = gk_position(own, task->first) + task->window;
    for (const gk_segment *s = own; s < end && s->start < own->subtree_end; s++)
        sweep_tokens(worker, task, gk_max(s->start, task->first), s->start + s->length, s->start + past - s->position);
}

static void key_gradients(const gk_worker *worker, const void *job, int64_t index) {
    const gk_dualkv_params *p = job;
    const gk_dualkv_schedule *schedule = p->host_plan;
    const gk_dualkv_task task = gk_dualkv_task_at(worker->simd, p, schedule->query_tiles, index);
    const gk_tile *tile = &task.tile;
    key_workspace *space = worker->workspace;
    gk_head_rows *staged = &space->queries; /* free before the first query and after the last */

    gk_dualkv_read(&task, staged, &p->k, 1, task.first, tile->held);
    gk_hold(tile, &space->held_keys, staged);
    gk_dualkv_read(&task, staged, &p->v, 1, task.first, tile->held);
    gk_hold(tile, &space->held_values, staged);
    gk_clear(tile, &space->dk);
    gk_clear(tile, &space->dv);

    sweep_subtree(worker, &task);

    gk_release(tile, staged, &space->dk);
    gk_dualkv_write(&task, &p->dk, 1, staged);
    gk_release(tile, staged, &space->dv);
    gk_dualkv_write(&task, &p->dv, 1, staged);
}

gk_status gk_cpu_dualkv_backward(gk_context *ctx, const gk_dualkv_params *p) {
    const gk_dualkv_schedule *schedule = p->host_plan;
    GK_TRY(gk_parallel(ctx, query_gradient, p, schedule->query_tiles * p->kv_heads, sizeof(query_workspace)));
    return gk_parallel(ctx, key_gradients, p, schedule->key_tiles * p->kv_heads, sizeof(key_workspace));
}
