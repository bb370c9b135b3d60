/* The CPU's DualKV plan, and the walk over a query tile's keys that forward and backward share.
 *
 * For one KV head, a segment's queries are numbered token by token, with the heads of the GQA group
 * adjacent. A tile is up to GK_SIDE such queries, or up to GK_SIDE keys, of one segment. */
#ifndef GK_CPU_DUALKV_H
#define GK_CPU_DUALKV_H

#include "cpu/attention.h"

#include <math.h>

typedef struct {
    int64_t first; /* token * group + head in the group for a query tile; the token for a key tile */
    int32_t count, segment;
} gk_dualkv_tile;

/* The query tiles come first, then the key tiles (backward only), then a copy of the segments. */
typedef struct {
    int64_t query_tiles, key_tiles;
    int32_t segment_count, window;
    gk_dualkv_tile tiles[];
} gk_dualkv_schedule;

static inline const gk_segment *gk_dualkv_segments(const gk_dualkv_schedule *schedule) {
    return (const gk_segment *)(schedule->tiles + schedule->query_tiles + schedule->key_tiles);
}

/* A tile and a KV head. */
typedef struct {
    const gk_dualkv_params *p;
    const gk_segment *segments;
    gk_tile tile;
    int64_t first, kv_head, group;
    int64_t window; /* with none, longer than any path */
    int32_t segment;
} gk_dualkv_task;

static inline gk_dualkv_task gk_dualkv_task_at(const gk_simd *simd, const gk_dualkv_params *p, int64_t first_tile,
                                               int64_t index) {
    const gk_dualkv_schedule *schedule = p->host_plan;
    const gk_dualkv_tile *tile = &schedule->tiles[first_tile + index / p->kv_heads];
    return (gk_dualkv_task){
        .p = p,
        .segments = gk_dualkv_segments(schedule),
        .tile = gk_tile_of(simd, p->head_dim, tile->count),
        .first = tile->first,
        .kv_head = index % p->kv_heads,
        .group = p->q_heads / p->kv_heads,
        .window = schedule->window ? schedule->window : INT32_MAX,
        .segment = tile->segment,
    };
}

static inline int64_t gk_position(const gk_segment *segment, int64_t token) {
    return segment->position + token - segment->start;
}

/* Head `index` of a tensor that has `group` heads per KV head. */
static inline void *gk_dualkv_head(const gk_dualkv_task *task, const gk_strided *tensor, int64_t group, int64_t index) {
    int64_t token = index / group, head = task->kv_head * group + index % group;
    return gk_at(tensor->data, token * tensor->token_stride + head * tensor->head_stride, task->p->dtype);
}

/* A query's place in [q_heads, tokens]. */
static inline int64_t gk_dualkv_statistic(const gk_dualkv_task *task, int64_t query) {
    return (task->kv_head * task->group + query % task->group) * task->p->tokens + query / task->group;
}

static inline void gk_dualkv_read(const gk_dualkv_task *task, gk_head_rows *to, const gk_strided *from, int64_t group,
                                  int64_t first, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        task->tile.simd->widen(to->at[i], gk_dualkv_head(task, from, group, first + i), task->p->head_dim,
                               task->p->dtype);
}

/* Writes the task's own heads. */
static inline void gk_dualkv_write(const gk_dualkv_task *task, const gk_strided *to, int64_t group,
                                   const gk_head_rows *from) {
    for (int64_t i = 0; i < task->tile.held; i++)
        task->tile.simd->narrow(gk_dualkv_head(task, to, group, task->first + i), from->at[i], task->p->head_dim,
                                task->p->dtype);
}

/* A block of the keys that a query tile sees: its own segment's first, then each ancestor's. */
typedef struct {
    int64_t first, count;
    int64_t end;   /* of the visible keys in `segment` */
    int64_t floor; /* the first position that any of the queries sees */
    int32_t segment;
} gk_key_walk;

static inline int64_t gk_first_seen(const gk_segment *segment, int64_t floor) {
    return segment->start + gk_max(0, floor - segment->position);
}

static inline gk_key_walk gk_key_walk_begin(const gk_dualkv_task *task) {
    const gk_segment *own = &task->segments[task->segment];
    const int64_t last_token = (task->first + task->tile.held - 1) / task->group;
    const int64_t floor = gk_position(own, task->first / task->group) + 1 - task->window;
    return (gk_key_walk){
        .first = gk_first_seen(own, floor), .end = last_token + 1, .floor = floor, .segment = task->segment};
}

/* Moves to the next block, or returns false. */
static inline bool gk_key_walk_next(gk_key_walk *walk, const gk_dualkv_task *task) {
    walk->first += walk->count;
    while (walk->first == walk->end) {
        const gk_segment *done = &task->segments[walk->segment];
        if (done->parent < 0 || done->position <= walk->floor) return false;
        const gk_segment *next = &task->segments[walk->segment = done->parent];
        walk->first = gk_first_seen(next, walk->floor);
        walk->end = next->start + next->length;
    }
    walk->count = gk_min(GK_SIDE, walk->end - walk->first);
    return true;
}

/* Hides each key of the block from the held queries that come before it, or a window after it. */
static inline void gk_hide_keys(const gk_dualkv_task *task, gk_scores *scores, const gk_key_walk *walk) {
    for (int64_t key = 0; key < walk->count; key++) {
        int64_t earlier = (walk->first + key) * task->group - task->first;
        for (int64_t query = 0; query < earlier; query++) scores->at[key][query] = -INFINITY;
        const gk_segment *own = &task->segments[task->segment];
        const int64_t past = gk_position(&task->segments[walk->segment], walk->first + key) + task->window;
        for (int64_t query = (own->start + past - own->position) * task->group - task->first; query < task->tile.held;
             query++)
            scores->at[key][query] = -INFINITY;
    }
}

#endif
