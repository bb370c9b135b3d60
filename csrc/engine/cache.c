#include "cache.h"

gk_status gk_cache_grow(gk_context *ctx, gk_cache *cache, int32_t page_count) {
    GK_RESERVE(ctx, cache->free_pages, page_count); /* so that releasing can't fail */
    for (int32_t page = page_count - 1; page >= cache->page_count; page--) gk_cache_give(cache, page);
    cache->page_count = page_count;
    return GK_OK;
}

void gk_cache_destroy(gk_cache *cache) {
    free(cache->free_pages.at);
    *cache = (gk_cache){0};
}

gk_status gk_sequence_open(gk_context *ctx, gk_sequence **sequence, gk_sequence *parent) {
    *sequence = malloc(sizeof **sequence);
    if (!*sequence) return gk_no_host_memory(ctx);
    **sequence = (gk_sequence){.parent = parent, .references = 1};
    if (parent) parent->references++;
    return GK_OK;
}

gk_status gk_sequence_reserve(gk_context *ctx, gk_cache *cache, gk_sequence *sequence, int64_t tokens) {
    int64_t missing = gk_pages_missing(sequence, tokens);
    if (missing > cache->free_pages.count) {
        return gk_fail(ctx, GK_NO_MEMORY, "the KV cache is full: %lld more pages are needed and %lld are free",
                       (long long)missing, (long long)cache->free_pages.count);
    }
    GK_RESERVE(ctx, sequence->pages, sequence->pages.count + missing);
    while (missing-- > 0) sequence->pages.at[sequence->pages.count++] = gk_cache_take(cache);
    return GK_OK;
}

void gk_sequence_release(gk_cache *cache, gk_sequence *sequence) {
    while (sequence && --sequence->references == 0) {
        gk_sequence *parent = sequence->parent;
        while (sequence->pages.count > 0) gk_cache_give(cache, sequence->pages.at[--sequence->pages.count]);
        free(sequence->pages.at);
        free(sequence);
        sequence = parent;
    }
}
