/* Head norm, rotation and cache addressing, the same for prefill and decode. */
#ifndef GK_CPU_ROPE_H
#define GK_CPU_ROPE_H

#include "cpu/cpu.h"

/* One position's angles, with rope_scale folded in. */
typedef struct {
    float cos[GK_MAX_HEAD_DIM / 2], sin[GK_MAX_HEAD_DIM / 2];
} gk_rotation;

void gk_rotation_at(gk_rotation *rotation, const gk_heads *heads, int64_t position);

/* out = one q or k head in fp32, normed if `gain` is not NULL, then rotated. */
void gk_rotate_head(const gk_simd *simd, float *out, const void *head, gk_values gain, const gk_heads *heads,
                    const gk_rotation *rotation);

/* to = one head of v, as the cache keeps it. The two may be the same. */
void gk_store_value(const gk_simd *simd, void *to, const void *head, const gk_heads *heads);

typedef enum { GK_KEYS, GK_VALUES } gk_cache_half;

/* A key or value in the cache. Those after it in its page follow densely. */
static inline void *gk_cached(const gk_heads *heads, int64_t page, int64_t offset, int64_t kv_head,
                              gk_cache_half half) {
    int64_t line = ((page * heads->kv_heads + kv_head) * 2 + half) * GK_PAGE + offset;
    return gk_at(heads->cache, line * heads->head_dim, heads->dtype);
}

#endif
