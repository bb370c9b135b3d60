#include "tree.h"

#include <string.h>

typedef struct {
    int32_t tokens[GK_PAGE];
} key;

static key key_at(const int32_t *tokens, int32_t length, int64_t page) {
    key k;
    memset(&k, 0xFF, sizeof k);
    memcpy(k.tokens, tokens + page * GK_PAGE, (size_t)gk_min(GK_PAGE, length - page * GK_PAGE) * sizeof *tokens);
    return k;
}

static int32_t *bucket_of(const gk_tree *tree, int32_t parent, const int32_t *tokens) {
    /* Each turn looks up a whole history, so the products don't wait for each other. */
    uint64_t hash = (uint32_t)parent;
    for (uint32_t i = 0; i < GK_PAGE; i += 2) {
        const uint32_t salt = (i + 1) * 0x9E3779B9U;
        hash += (uint64_t)((uint32_t)tokens[i] + salt) * ((uint32_t)tokens[i + 1] + salt * salt);
    }
    hash = (hash ^ hash >> 29) * 0x9E3779B97F4A7C15U;
    return &tree->buckets.at[(hash >> 32) & (uint64_t)(tree->buckets.count - 1)];
}

static int32_t child_of(const gk_tree *tree, int32_t parent, const int32_t *tokens) {
    int32_t page = tree->buckets.count > 0 ? *bucket_of(tree, parent, tokens) : GK_NO_PAGE;
    for (; page != GK_NO_PAGE; page = tree->nodes.at[page].next) {
        const gk_node *node = &tree->nodes.at[page];
        if (node->parent == parent && memcmp(node->tokens, tokens, sizeof node->tokens) == 0) break;
    }
    return page;
}

static void enter(gk_tree *tree, int32_t page) {
    gk_node *node = &tree->nodes.at[page];
    int32_t *bucket = bucket_of(tree, node->parent, node->tokens);
    node->next = *bucket;
    *bucket = page;
}

static void add_node(gk_tree *tree, int32_t parent, const int32_t *tokens, int32_t page, bool stored) {
    tree->nodes.at[page] = (gk_node){.parent = parent, .holders = 1, .stored = stored};
    memcpy(tree->nodes.at[page].tokens, tokens, sizeof(key));
    enter(tree, page);
}

void gk_tree_give_state(gk_tree *tree, int32_t **state) {
    for (int32_t i = tree->state_pages; *state && i-- > 0;) gk_cache_give(&tree->cache, (*state)[i]);
    free(*state);
    *state = NULL;
}

void gk_tree_drop_snapshot(gk_tree *tree, int32_t page) {
    tree->snapshots -= tree->nodes.at[page].snapshot != NULL;
    gk_tree_give_state(tree, &tree->nodes.at[page].snapshot);
}

static void remove_node(gk_tree *tree, int32_t page) {
    gk_tree_drop_snapshot(tree, page);
    gk_node *node = &tree->nodes.at[page];
    int32_t *link = bucket_of(tree, node->parent, node->tokens);
    while (*link != page) link = &tree->nodes.at[*link].next;
    *link = node->next;
    *node = (gk_node){0};
    gk_cache_give(&tree->cache, page);
}

static void begin_idling(gk_tree *tree, int32_t page) {
    gk_node *node = &tree->nodes.at[page];
    node->older = tree->idle > 0 ? tree->newest : GK_NO_PAGE;
    node->newer = GK_NO_PAGE;
    *(tree->idle++ > 0 ? &tree->nodes.at[tree->newest].newer : &tree->oldest) = page;
    tree->newest = page;
}

static void end_idling(gk_tree *tree, int32_t page) {
    const gk_node *node = &tree->nodes.at[page];
    *(node->older == GK_NO_PAGE ? &tree->oldest : &tree->nodes.at[node->older].newer) = node->newer;
    *(node->newer == GK_NO_PAGE ? &tree->newest : &tree->nodes.at[node->newer].older) = node->older;
    tree->idle--;
}

static void hold(gk_tree *tree, int32_t page) {
    if (tree->nodes.at[page].holders++ == 0) end_idling(tree, page);
}

static void evict_idle(gk_tree *tree, int64_t pages) {
    while (tree->cache.free_pages.count < pages && tree->idle > 0) {
        int32_t page = tree->oldest;
        end_idling(tree, page);
        remove_node(tree, page);
    }
}

static void evict_for(gk_tree *tree, int64_t pages) {
    evict_idle(tree, pages);
    for (int32_t page = 0; tree->cache.free_pages.count < pages && tree->snapshots > 0; page++)
        gk_tree_drop_snapshot(tree, page);
}

int32_t *gk_tree_take_state(gk_tree *tree) {
    int32_t *state = malloc((size_t)tree->state_pages * sizeof *state);
    if (!state) return NULL;
    evict_for(tree, tree->state_pages);
    for (int32_t i = 0; i < tree->state_pages; i++) state[i] = gk_cache_take(&tree->cache);
    return state;
}

void gk_tree_attach(gk_tree *tree, int32_t page, int32_t **state) {
    if (!*state || tree->nodes.at[page].snapshot) return;
    tree->nodes.at[page].snapshot = *state, *state = NULL;
    tree->snapshots++;
}

bool gk_tree_try_snapshot(gk_tree *tree, int32_t page) {
    evict_idle(tree, tree->state_pages);
    int32_t *state = tree->cache.free_pages.count >= tree->state_pages ? gk_tree_take_state(tree) : NULL;
    gk_tree_attach(tree, page, &state);
    gk_tree_give_state(tree, &state);
    return tree->nodes.at[page].snapshot != NULL;
}

gk_status gk_tree_grow(gk_context *ctx, gk_tree *tree, int32_t page_count) {
    int64_t buckets = 1;
    while (buckets < page_count) buckets *= 2;
    GK_RESERVE(ctx, tree->nodes, page_count);
    GK_RESERVE(ctx, tree->buckets, buckets);
    GK_RESERVE(ctx, tree->choices, (int64_t)page_count * GK_PAGE * tree->choice_width);
    GK_TRY(gk_cache_grow(ctx, &tree->cache, page_count));

    for (tree->buckets.count = 0; tree->buckets.count < buckets;) tree->buckets.at[tree->buckets.count++] = GK_NO_PAGE;
    for (int32_t page = 0; page < tree->nodes.count; page++) {
        if (tree->nodes.at[page].holders > 0 || tree->nodes.at[page].stored) enter(tree, page);
    }
    while (tree->nodes.count < page_count) tree->nodes.at[tree->nodes.count++] = (gk_node){0};
    return GK_OK;
}

void gk_tree_destroy(gk_tree *tree) {
    for (int64_t page = 0; page < tree->nodes.count; page++) free(tree->nodes.at[page].snapshot);
    gk_cache_destroy(&tree->cache);
    free(tree->nodes.at);
    free(tree->buckets.at);
    free(tree->choices.at);
    *tree = (gk_tree){0};
}

gk_match gk_tree_find(gk_tree *tree, const int32_t *tokens, int32_t length) {
    gk_match match = {0};
    int32_t last = GK_NO_PAGE;
    for (; match.pages < gk_pages_for(length); match.pages++) {
        int32_t page = child_of(tree, last, key_at(tokens, length, match.pages).tokens);
        if (page == GK_NO_PAGE) break;
        match.held += tree->nodes.at[page].holders > 0;
        last = page;
    }
    for (int32_t i = match.held; i < match.pages; i++, last = tree->nodes.at[last].parent) {
        end_idling(tree, last);
        begin_idling(tree, last);
    }
    return match;
}

gk_status gk_tree_hold(gk_context *ctx, gk_tree *tree, gk_sequence *path, const int32_t *tokens, int32_t length,
                       int32_t *found) {
    GK_RESERVE(ctx, path->pages, gk_pages_for(length));
    *found = 0;
    for (int32_t parent = GK_NO_PAGE; path->pages.count < gk_pages_for(length);) {
        const key k = key_at(tokens, length, path->pages.count);
        int32_t page = child_of(tree, parent, k.tokens);
        if (page != GK_NO_PAGE) {
            hold(tree, page);
            const gk_node *node = &tree->nodes.at[page];
            if (tree->state_pages == 0 || node->snapshot || !node->stored)
                *found = (int32_t)gk_min(length, (path->pages.count + 1) * GK_PAGE);
        } else {
            evict_for(tree, 1);
            add_node(tree, parent, k.tokens, page = gk_cache_take(&tree->cache), false);
        }
        parent = path->pages.at[path->pages.count++] = page;
    }
    path->length = length;
    return GK_OK;
}

void gk_tree_let_go(gk_tree *tree, int32_t page, int32_t until) {
    for (int32_t parent; page != until; page = parent) {
        gk_node *node = &tree->nodes.at[page];
        parent = node->parent;
        if (--node->holders > 0) continue;
        if (node->stored) {
            begin_idling(tree, page);
        } else {
            remove_node(tree, page);
        }
    }
}

void gk_tree_release(gk_tree *tree, gk_sequence *path) {
    if (path->pages.count > 0) gk_tree_let_go(tree, path->pages.at[path->pages.count - 1], GK_NO_PAGE);
    free(path->pages.at);
    *path = (gk_sequence){0};
}

void gk_tree_evict_all(gk_tree *tree) { evict_for(tree, tree->cache.page_count); }

gk_status gk_tree_reserve(gk_context *ctx, gk_tree *tree, gk_sequence *own, int64_t tokens) {
    evict_for(tree, gk_pages_missing(own, tokens));
    return gk_sequence_reserve(ctx, &tree->cache, own, tokens);
}

int32_t gk_tree_adopt(gk_tree *tree, int32_t parent, const int32_t tokens[GK_PAGE], int32_t page) {
    int32_t equal = child_of(tree, parent, tokens);
    if (equal == GK_NO_PAGE) {
        add_node(tree, parent, tokens, page, true);
        return page;
    }
    hold(tree, equal);
    gk_cache_give(&tree->cache, page);
    return equal;
}
