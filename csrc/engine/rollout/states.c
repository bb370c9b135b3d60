#include "states.h"

static gk_node *node_at(const gk_tree *tree, const gk_sequence *path, int64_t page) {
    return &tree->nodes.at[path->pages.at[page]];
}

int64_t gk_resumable_pages(const gk_tree *tree, const gk_sequence *path) {
    int64_t pages = path->pages.count;
    while (pages > 0 && !node_at(tree, path, pages - 1)->snapshot) pages--;
    return pages;
}

/* Another running prompt leaves the path here, or an earlier one did. */
static bool is_fork(const gk_tree *tree, const gk_sequence *path, int64_t page) {
    const gk_node *node = node_at(tree, path, page);
    if (page + 1 == path->pages.count) return node->holders > 1;
    const gk_node *next = node_at(tree, path, page + 1);
    return node->holders > next->holders || (node->stored && !next->stored);
}

static bool wants_snapshot(const gk_scheduler *s, const gk_prompt *prompt, int64_t page) {
    const gk_sequence *path = &prompt->path;
    const bool has_siblings = prompt->running > 1 || (s->first && s->first->prompt == prompt);
    return (has_siblings && page + 1 == path->pages.count) || (s->marks && page + 1 == path->length / GK_PAGE) ||
           is_fork(&s->tree, path, page);
}

/* Lists a state's pages, and gives its name. */
static gk_status name_state(gk_context *ctx, gk_state_plan *plan, const int32_t *state, int32_t pages, int32_t *name) {
    *name = state ? (int32_t)plan->pages.count : -1;
    for (int32_t i = 0; state && i < pages; i++) GK_PUSH(ctx, plan->pages, state[i]);
    return GK_OK;
}

/* Ends the run before row `end` in the state `to`, and begins the next there. */
static gk_status end_run(gk_context *ctx, gk_state_plan *plan, gk_planned_run *open, int32_t end, const int32_t *to,
                         int32_t pages) {
    GK_TRY(name_state(ctx, plan, to, pages, &open->run.to));
    open->run.count = end - open->run.first;
    GK_PUSH(ctx, plan->planned, *open);
    *open = (gk_planned_run){{.first = end, .from = open->run.to}, open->level + 1};
    return GK_OK;
}

gk_status gk_plan_state(gk_context *ctx, gk_state_plan *plan, gk_scheduler *s, const gk_sample *sample, int32_t row) {
    gk_tree *tree = &s->tree;
    const gk_sequence *path = sample->own.parent;
    const int64_t known = gk_resumable_pages(tree, path);
    const int32_t offset = row - (int32_t)gk_min(path->length, known * GK_PAGE); /* from a position to its row */
    const gk_node *start = known > 0 ? node_at(tree, path, known - 1) : &(gk_node){0};
    gk_planned_run open = {.run.first = row, .level = start->level};
    GK_TRY(name_state(ctx, plan, start->snapshot, tree->state_pages, &open.run.from));
    for (int64_t page = known; page < path->pages.count; page++) {
        gk_node *node = node_at(tree, path, page);
        GK_RESERVE(ctx, plan->pending, plan->pending.count + 1);
        if (!wants_snapshot(s, sample->prompt, page) || !gk_tree_try_snapshot(tree, path->pages.at[page])) continue;
        plan->pending.at[plan->pending.count++] = path->pages.at[page];
        GK_TRY(end_run(ctx, plan, &open, offset + (int32_t)gk_min(path->length, (page + 1) * GK_PAGE), node->snapshot,
                       tree->state_pages));
        node->level = open.level;
        node->forks |= node->stored || is_fork(tree, path, page);
    }
    return end_run(ctx, plan, &open, offset + path->length + sample->own.length, sample->live_state, tree->state_pages);
}

static int by_level(const void *left, const void *right) {
    const gk_planned_run *a = left, *b = right;
    return a->level != b->level ? a->level - b->level : b->run.count - a->run.count; /* long runs start first */
}

gk_status gk_order_runs(gk_context *ctx, gk_state_plan *plan) {
    const int64_t count = plan->planned.count;
    if (count > 0) qsort(plan->planned.at, (size_t)count, sizeof *plan->planned.at, by_level);
    for (int64_t i = 0; i < count; i++) {
        GK_PUSH(ctx, plan->runs, plan->planned.at[i].run);
        if (i + 1 == count || plan->planned.at[i + 1].level != plan->planned.at[i].level)
            GK_PUSH(ctx, plan->level_ends, (int32_t)i + 1);
    }
    return GK_OK;
}

void gk_clear_states(gk_state_plan *plan, gk_tree *tree, bool computed) {
    while (plan->pending.count > 0) {
        const int32_t page = plan->pending.at[--plan->pending.count];
        tree->nodes.at[page].level = 0;
        if (!computed) gk_tree_drop_snapshot(tree, page);
    }
    plan->planned.count = plan->pages.count = plan->runs.count = plan->level_ends.count = 0;
}

void gk_drop_superseded(gk_tree *tree, const gk_sequence *path) {
    const int64_t last = path->length / GK_PAGE - 1;
    if (last < 0 || !node_at(tree, path, last)->snapshot) return;
    for (int64_t page = 0; page < last; page++) {
        const gk_node *node = node_at(tree, path, page);
        if (!node->forks && node->holders == node_at(tree, path, last)->holders)
            gk_tree_drop_snapshot(tree, path->pages.at[page]);
    }
}

void gk_state_plan_destroy(gk_state_plan *plan) {
    free(plan->planned.at);
    free(plan->pages.at);
    free(plan->pending.at);
    free(plan->runs.at);
    free(plan->level_ends.at);
}
