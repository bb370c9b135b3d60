/* The KV cache manager: which sequence owns which page. It never touches the pages' memory. */
#ifndef GK_CACHE_H
#define GK_CACHE_H

#include "base.h"

/* Tokens that continue their parent's, if they have one. They start on a page of their own, so shared pages are never
 * written again. */
typedef struct gk_sequence {
    struct gk_sequence *parent;
    int32_t references; /* its owner and its children */
    int32_t length;     /* tokens in its own pages */
    GK_ARRAY(int32_t) pages;
} gk_sequence;

/* Starts zeroed, with no pages. */
typedef struct {
    int32_t page_count;
    GK_ARRAY(int32_t) free_pages;
} gk_cache;

enum { GK_MAX_PAGES = INT32_MAX / GK_PAGE };

static inline int64_t gk_pages_for(int64_t tokens) { return gk_ceil_div(tokens, GK_PAGE); }

static inline int32_t gk_slot(const gk_sequence *sequence, int32_t token) {
    return sequence->pages.at[token / GK_PAGE] * GK_PAGE + token % GK_PAGE;
}

/* Pages that the sequence still needs in order to hold `tokens`. */
static inline int64_t gk_pages_missing(const gk_sequence *sequence, int64_t tokens) {
    return gk_max(0, gk_pages_for(tokens) - sequence->pages.count);
}

/* There must be a free page. */
static inline int32_t gk_cache_take(gk_cache *cache) { return cache->free_pages.at[--cache->free_pages.count]; }
static inline void gk_cache_give(gk_cache *cache, int32_t page) {
    cache->free_pages.at[cache->free_pages.count++] = page;
}

gk_status gk_cache_grow(gk_context *ctx, gk_cache *cache, int32_t page_count);
void gk_cache_destroy(gk_cache *cache);

/* An empty sequence. `parent` may be NULL. */
gk_status gk_sequence_open(gk_context *ctx, gk_sequence **sequence, gk_sequence *parent);
/* Takes all the pages missing for `tokens`, or none. */
gk_status gk_sequence_reserve(gk_context *ctx, gk_cache *cache, gk_sequence *sequence, int64_t tokens);
/* Drops the owner's reference. A parent's pages stay until its last child goes. Accepts NULL. */
void gk_sequence_release(gk_cache *cache, gk_sequence *sequence);

#endif
