/* Cuts a DualKV layout into tiles. The plan does not depend on the number of threads: they take tiles
 * as they become free, and within a tree the tiles with the most work are listed first. */
#include "dualkv.h"

#include <stdlib.h>

static int64_t count_tiles(const gk_dualkv_shape *shape, int64_t per_token) {
    int64_t count = 0;
    for (int32_t s = shape->lenders; s < shape->segment_count; s++)
        count += gk_ceil_div(shape->segments[s].length * per_token, GK_SIDE);
    return count;
}

/* Writes the tiles in token order to tiles[at], tiles[at + step] and so on. */
static void list_tiles(gk_dualkv_tile *tiles, int64_t at, int64_t step, const gk_dualkv_shape *shape,
                       int64_t per_token) {
    for (int32_t s = shape->lenders; s < shape->segment_count; s++) {
        int64_t first = shape->segments[s].start * per_token, end = first + shape->segments[s].length * per_token;
        for (; first < end; first += GK_SIDE, at += step)
            tiles[at] = (gk_dualkv_tile){.first = first, .count = (int32_t)gk_min(GK_SIDE, end - first), .segment = s};
    }
}

/* Links each segment past its empty ancestors, or a deep tree of them would cost its depth for every tile. */
static void copy_segments(gk_segment *segments, const gk_dualkv_shape *shape) {
    for (int32_t s = 0; s < shape->segment_count; s++) {
        segments[s] = shape->segments[s];
        int32_t parent = segments[s].parent;
        if (parent >= 0 && parent < s && segments[parent].length == 0) segments[s].parent = segments[parent].parent;
    }
}

gk_status gk_cpu_dualkv_plan(gk_context *ctx, gk_dualkv_plan *plan, const gk_dualkv_shape *shape) {
    int64_t group = shape->q_heads / shape->kv_heads;
    int64_t query_tiles = count_tiles(shape, group), key_tiles = shape->backward ? count_tiles(shape, 1) : 0;
    size_t segment_bytes = (size_t)shape->segment_count * sizeof(gk_segment);
    size_t bytes =
        sizeof(gk_dualkv_schedule) + (size_t)(query_tiles + key_tiles) * sizeof(gk_dualkv_tile) + segment_bytes;
    gk_dualkv_schedule *schedule = malloc(bytes);
    if (!schedule) return gk_fail(ctx, GK_NO_MEMORY, "no memory for a DualKV plan of %zu bytes", bytes);

    schedule->query_tiles = query_tiles;
    schedule->key_tiles = key_tiles;
    schedule->segment_count = shape->segment_count, schedule->window = shape->window;
    /* Late queries see the most keys, and early keys the most queries. */
    list_tiles(schedule->tiles, query_tiles - 1, -1, shape, group);
    if (shape->backward) list_tiles(schedule->tiles, query_tiles, 1, shape, 1);
    copy_segments((gk_segment *)(schedule->tiles + query_tiles + key_tiles), shape);

    size_t delta_bytes = sizeof(float) * (size_t)shape->q_heads * (size_t)shape->tokens;
    *plan = (gk_dualkv_plan){.data = schedule, .bytes = bytes, .scratch_bytes = shape->backward ? delta_bytes : 0};
    return GK_OK;
}
