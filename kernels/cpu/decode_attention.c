/* Decode attention: q/k norm, RoPE, the cache write and attention over a plan of items.
 *
 * A task is an item and a KV head. It holds the queries of all the item's rows, so a prompt's pages
 * are read once per group, and only filled slots are read. A second pass merges the parts of each row.
 * Shared spans are bound by the FMA units, a row's own keys by memory. */
#include "attention.h"
#include "cpu/rope/rope.h"

#include <math.h>

typedef struct {
    gk_attention attention;
    gk_rotation rotation;
    float lse[GK_SIDE];
    int64_t floors[GK_SIDE], floor; /* the first position that each query sees, and the least of them */
} decode_workspace;

static float *partial_of(const gk_decode_attention_params *p, const gk_row *row, int64_t part, int64_t head) {
    return p->partials + ((row->first_part + part) * p->heads.q_heads + head) * (p->heads.head_dim + GK_PARTIAL_TAIL);
}

static void *out_of(const gk_decode_attention_params *p, int64_t row, int64_t head) {
    return gk_at(p->out, (row * p->heads.q_heads + head) * p->heads.head_dim, p->heads.dtype);
}

/* Lists the item's live rows, and returns how many there are. */
static int64_t find_live_rows(int64_t *live, const gk_decode_attention_params *p, const gk_attention_item *item) {
    int64_t count = 0;
    for (int64_t row = item->row; row < item->row + item->rows; row++)
        if (p->rows[row].state == GK_ROW_LIVE) live[count++] = row;
    return count;
}

/* No other task reads this slot: only the item that covers the new token reaches it. */
static void cache_new_token(const gk_simd *simd, const gk_heads *heads, int64_t row, int64_t kv_head, int64_t page,
                            int64_t offset, const gk_rotation *rotation) {
    if (!heads->k) return;
    const int64_t dim = heads->head_dim;
    const void *k = gk_at(heads->k, row * heads->k_stride + kv_head * dim, heads->dtype);
    const void *v = gk_at(heads->v, row * heads->v_stride + kv_head * dim, heads->dtype);
    float key[GK_MAX_HEAD_DIM];
    gk_rotate_head(simd, key, k, heads->k_gain, heads, rotation);
    simd->narrow(gk_cached(heads, page, offset, kv_head, GK_KEYS), key, dim, heads->dtype);
    gk_store_value(simd, gk_cached(heads, page, offset, kv_head, GK_VALUES), v, heads);
}

/* The first key is at `position`. */
static void attend_to_pages(const gk_worker *worker, const gk_tile *tile, const gk_decode_attention_params *p,
                            int64_t kv_head, int64_t pages_at, int64_t keys, int64_t position) {
    const gk_heads *heads = &p->heads;
    decode_workspace *space = worker->workspace;
    gk_attention *state = &space->attention;
    for (int64_t first = gk_max(0, space->floor - position); first < keys && !gk_stopped(worker); first += GK_SIDE) {
        int64_t count = gk_min(GK_SIDE, keys - first);
        for (int64_t i = 0; i < count; i++) {
            int64_t page = p->pages[pages_at + (first + i) / GK_PAGE], offset = (first + i) % GK_PAGE;
            const void *key = gk_cached(heads, page, offset, kv_head, GK_KEYS);
            const void *value = gk_cached(heads, page, offset, kv_head, GK_VALUES);
            tile->simd->widen(state->keys.at[i], key, heads->head_dim, heads->dtype);
            tile->simd->widen(state->values.at[i], value, heads->head_dim, heads->dtype);
        }
        gk_dot_rows(tile, &state->scores, &state->keys, count, &state->queries, p->scale);
        for (int64_t query = 0; query < tile->held; query++) {
            for (int64_t i = 0; i < gk_min(count, space->floors[query] - position - first); i++)
                state->scores.at[i][query] = -INFINITY;
        }
        gk_attention_step(tile, state, count);
    }
}

static void attend_item(const gk_worker *worker, const void *job, int64_t task) {
    const gk_decode_attention_params *p = job;
    const gk_heads *heads = &p->heads;
    const gk_simd *simd = worker->simd;
    const gk_attention_item *item = &p->items[task / heads->kv_heads];
    const int64_t kv_head = task % heads->kv_heads, group = heads->q_heads / heads->kv_heads, dim = heads->head_dim;
    decode_workspace *space = worker->workspace;
    gk_head_rows *staged = &space->attention.keys; /* free before the first key and after the last */

    int64_t live[GK_TILE_QUERIES];
    const int64_t rows = find_live_rows(live, p, item);
    if (rows == 0) return;
    const gk_tile tile = gk_tile_of(simd, dim, rows * group);

    int64_t rotated_at = -1; /* a group's rows are mostly at one position */
    space->floor = INT32_MAX;
    for (int64_t i = 0; i < rows; i++) {
        int64_t position = (int64_t)p->rows[live[i]].shared + p->rows[live[i]].own;
        if (position != rotated_at) gk_rotation_at(&space->rotation, heads, position);
        rotated_at = position;
        const int64_t floor = p->window ? position + 1 - p->window : 0;
        space->floor = gk_min(space->floor, floor);
        for (int64_t g = 0; g < group; g++) {
            space->floors[i * group + g] = floor;
            const void *q =
                gk_at(heads->q, live[i] * heads->q_stride + (kv_head * group + g) * heads->q_step, heads->dtype);
            gk_rotate_head(simd, staged->at[i * group + g], q, heads->q_gain, heads, &space->rotation);
        }
    }
    gk_attention_begin(&tile, &space->attention, staged);

    attend_to_pages(worker, &tile, p, kv_head, item->shared_at, item->shared_keys, item->shared_first);
    if (item->rows == 1) {
        int64_t own = p->rows[item->row].own, newest = own - item->own_begin;
        if (newest >= 0 && own < item->own_end)
            cache_new_token(simd, heads, item->row, kv_head, p->pages[item->own_at + newest / GK_PAGE], own % GK_PAGE,
                            &space->rotation);
        attend_to_pages(worker, &tile, p, kv_head, item->own_at, gk_min(item->own_end, own + 1) - item->own_begin,
                        p->rows[item->row].shared + item->own_begin);
    }

    gk_attention_end(&tile, staged, space->lse, &space->attention);
    for (int64_t i = 0; i < rows; i++) {
        const gk_row *row = &p->rows[live[i]];
        for (int64_t g = 0; g < group; g++) {
            int64_t query = i * group + g, head = kv_head * group + g;
            if (row->parts == 1) {
                simd->narrow(out_of(p, live[i], head), staged->at[query], dim, heads->dtype);
            } else {
                float *partial = partial_of(p, row, item->part, head);
                memcpy(partial, staged->at[query], (size_t)dim * sizeof(float));
                partial[dim] = space->lse[query];
            }
        }
    }
}

static void merge_row(const gk_worker *worker, const void *job, int64_t index) {
    const gk_decode_attention_params *p = job;
    const gk_row *row = &p->rows[index];
    const int64_t dim = p->heads.head_dim;
    if (row->state != GK_ROW_LIVE || row->parts == 1) return;

    for (int64_t head = 0; head < p->heads.q_heads; head++) {
        float peak = -INFINITY, mass = 0, sum[GK_MAX_HEAD_DIM] = {0};
        for (int64_t part = 0; part < row->parts; part++) peak = fmaxf(peak, partial_of(p, row, part, head)[dim]);
        for (int64_t part = 0; part < row->parts; part++) {
            const float *partial = partial_of(p, row, part, head);
            if (partial[dim] == -INFINITY) continue; /* an empty span */
            float weight = expf(partial[dim] - peak);
            mass += weight;
            for (int64_t i = 0; i < dim; i++) sum[i] += weight * partial[i];
        }
        for (int64_t i = 0; i < dim; i++) sum[i] /= mass;
        worker->simd->narrow(out_of(p, index, head), sum, dim, p->heads.dtype);
    }
}

gk_status gk_cpu_decode_attention(gk_context *ctx, const gk_decode_attention_params *p) {
    GK_TRY(gk_parallel(ctx, attend_item, p, (int64_t)p->item_count * p->heads.kv_heads, sizeof(decode_workspace)));
    return gk_parallel(ctx, merge_row, p, p->row_count, 0);
}
