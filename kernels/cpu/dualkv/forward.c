/* DualKV forward: out = softmax(scale * q k^T) v over each token's ancestors and own prefix.
 * A task holds a query tile and streams its keys through the online softmax. Bound by the FMA units. */
#include "dualkv.h"

static void forward_tile(const gk_worker *worker, const void *job, int64_t index) {
    const gk_dualkv_params *p = job;
    const gk_dualkv_task task = gk_dualkv_task_at(worker->simd, p, 0, index);
    const gk_tile *tile = &task.tile;
    gk_attention *state = worker->workspace;
    gk_head_rows *staged = &state->keys; /* free before the first key and after the last */

    gk_dualkv_read(&task, staged, &p->q, task.group, task.first, tile->held);
    gk_attention_begin(tile, state, staged);
    for (gk_key_walk walk = gk_key_walk_begin(&task); gk_key_walk_next(&walk, &task) && !gk_stopped(worker);) {
        gk_dualkv_read(&task, &state->keys, &p->k, 1, walk.first, walk.count);
        gk_dualkv_read(&task, &state->values, &p->v, 1, walk.first, walk.count);
        gk_dot_rows(tile, &state->scores, &state->keys, walk.count, &state->queries, p->scale);
        gk_hide_keys(&task, &state->scores, &walk);
        gk_attention_step(tile, state, walk.count);
    }

    float lse[GK_SIDE];
    gk_attention_end(tile, staged, lse, state);
    gk_dualkv_write(&task, &p->out, task.group, staged);
    if (!p->lse) return;
    for (int64_t i = 0; i < tile->held; i++) p->lse[gk_dualkv_statistic(&task, task.first + i)] = lse[i];
}

gk_status gk_cpu_dualkv_forward(gk_context *ctx, const gk_dualkv_params *p) {
    const gk_dualkv_schedule *schedule = p->host_plan;
    return gk_parallel(ctx, forward_tile, p, schedule->query_tiles * p->kv_heads, sizeof(gk_attention));
}
