/* The cache as a tree of pages, keyed by their tokens. It never touches the pages' memory.
 *
 * A page is free, or a sequence's own, or a node. A node is held by every path that goes through it, and with no holder
 * it is idle: kept until its page is needed. Children become idle before their parents, so the oldest is a leaf.
 *
 * A model with recurrent layers can go on from a node only if that has a snapshot of their state. Snapshots take pages
 * too, and give them up on demand. */
#ifndef GK_TREE_H
#define GK_TREE_H

#include "engine/cache.h"

enum { GK_NO_PAGE = -1 };

typedef struct {
    int32_t tokens[GK_PAGE]; /* -1 after the last. Such a node has no children */
    int32_t parent;
    int32_t next; /* in its bucket */
    int32_t holders;
    int32_t older, newer; /* while it is idle */
    int32_t place;        /* prefill's, and 0 outside it */
    int32_t *snapshot;    /* the pages of the state after its tokens, or NULL */
    int32_t level;        /* prefill's, and 0 outside it */
    bool forks;           /* several sequences have gone on from it, so a later snapshot does not replace its own */
    bool stored;          /* its keys have been computed. If not, it goes with its last holder */
} gk_node;

/* Starts zeroed, with no pages. */
typedef struct {
    gk_cache cache;
    GK_ARRAY(gk_node) nodes;   /* by page */
    GK_ARRAY(int32_t) buckets; /* a power of two */
    int32_t idle, oldest, newest;
    int32_t state_pages; /* of one state, or 0. Set before it is used */
    int32_t snapshots;
    int32_t choice_width;      /* the experts' choices behind one key, or 0. Set before it is used */
    GK_ARRAY(int16_t) choices; /* by slot, for nodes that are stored */
} gk_tree;

static inline int16_t *gk_slot_choices(const gk_tree *tree, int64_t slot) {
    return tree->choices.at + slot * tree->choice_width;
}

/* Pages that are free, or can be made so. */
static inline int64_t gk_tree_room(const gk_tree *tree) {
    return tree->cache.free_pages.count + tree->idle + (int64_t)tree->snapshots * tree->state_pages;
}

/* Changes nothing if it fails. */
gk_status gk_tree_grow(gk_context *ctx, gk_tree *tree, int32_t page_count);
void gk_tree_destroy(gk_tree *tree);

typedef struct {
    int32_t pages; /* of the tokens, that are nodes */
    int32_t held;  /* the first of those, which take no more room */
} gk_match;

/* The idle nodes that it finds will be evicted last. */
gk_match gk_tree_find(gk_tree *tree, const int32_t *tokens, int32_t length);
/* Makes the empty `path` hold nodes for these tokens, adding those that are missing, for which there must be room.
 * `found` gets the tokens that will not be computed for it. */
gk_status gk_tree_hold(gk_context *ctx, gk_tree *tree, gk_sequence *path, const int32_t *tokens, int32_t length,
                       int32_t *found);
void gk_tree_release(gk_tree *tree, gk_sequence *path);

void gk_tree_evict_all(gk_tree *tree);
/* gk_sequence_reserve, evicting what it must. */
gk_status gk_tree_reserve(gk_context *ctx, gk_tree *tree, gk_sequence *own, int64_t tokens);

/* The pages for a state, for which there must be room. NULL if the host is out of memory. */
int32_t *gk_tree_take_state(gk_tree *tree);
/* Sets `*state`, which may be NULL, to NULL. */
void gk_tree_give_state(gk_tree *tree, int32_t **state);
/* Makes `*state` the node's snapshot and sets it to NULL, unless the node has one. */
void gk_tree_attach(gk_tree *tree, int32_t page, int32_t **state);
/* Gives the node the pages for a snapshot, if that costs no held node its own. */
bool gk_tree_try_snapshot(gk_tree *tree, int32_t page);
void gk_tree_drop_snapshot(gk_tree *tree, int32_t page);

/* Takes an own page, full of the keys of `tokens`, below the held node `parent`. Every node must be stored. Returns one
 * that the caller then holds: that page, or an equal one. */
int32_t gk_tree_adopt(gk_tree *tree, int32_t parent, const int32_t tokens[GK_PAGE], int32_t page);
/* Drops a hold on `page` and on its ancestors below `until`. */
void gk_tree_let_go(gk_tree *tree, int32_t page, int32_t until);

#endif
