#include "scheduler.h"

#include <string.h>

gk_status gk_scheduler_init(gk_context *ctx, gk_scheduler *s, int32_t max_rows) {
    /* NOLINTNEXTLINE(bugprone-sizeof-expression): the items are pointers */
    GK_RESERVE(ctx, s->running, max_rows);
    GK_RESERVE(ctx, s->free_seats, max_rows);
    for (; s->max_rows < max_rows; s->max_rows++) s->free_seats.at[s->free_seats.count++] = s->max_rows;
    return GK_OK;
}

void gk_scheduler_destroy(gk_scheduler *s) {
    gk_tree_destroy(&s->tree);
    free(s->running.at);
    free(s->free_seats.at);
}

void gk_scheduler_add(gk_scheduler *s, gk_sample *first) {
    *(s->first ? &s->last->next : &s->first) = first;
    for (; first; first = first->next, s->unfinished++) s->last = first;
}

static int64_t length_after(const gk_sample *sample, int32_t steps) {
    return gk_min(sample->draws.count + steps, sample->max_new_tokens);
}

static gk_match find(gk_scheduler *s, const gk_prompt *prompt) {
    const int32_t all = (int32_t)gk_prompt_pages(prompt);
    return prompt->running > 0 ? (gk_match){all, all} : gk_tree_find(&s->tree, prompt->tokens, prompt->length - 1);
}

/* The sample's first `kept` own pages have gone to the tree. */
static void leave(gk_scheduler *s, gk_sample *sample, int32_t kept) {
    gk_sequence *own = &sample->own;
    while (own->pages.count > kept) gk_cache_give(&s->tree.cache, own->pages.at[--own->pages.count]);
    free(own->pages.at);
    *own = (gk_sequence){0};
    gk_tree_give_state(&s->tree, &sample->live_state);
    gk_tree_give_state(&s->tree, &sample->mark);
    sample->ready = false, sample->marked = 0;
    s->free_seats.at[s->free_seats.count++] = sample->seat;
    s->changes++;
    gk_sequence *path = &sample->prompt->path;
    if (--sample->prompt->running > 0) return;
    /* The snapshot of the last full page serves nearly as well, and serves more. */
    if (s->marks && path->length % GK_PAGE > 0) gk_tree_drop_snapshot(&s->tree, path->pages.at[path->pages.count - 1]);
    gk_tree_release(&s->tree, path);
}

/* The caller takes it out of `running`. */
static void put_back(gk_scheduler *s, gk_sample *sample) {
    if (!s->first) s->last = sample;
    sample->next = s->first;
    s->first = sample;
    sample->state = GK_ROW_IDLE;
    leave(s, sample, 0);
}

/* Moves the earliest waiting sample into the batch. */
static gk_status join(gk_context *ctx, gk_scheduler *s, int32_t steps) {
    gk_sample *sample = s->first;
    gk_prompt *prompt = sample->prompt;
    if (prompt->running == 0) {
        int32_t found;
        GK_TRY(gk_tree_hold(ctx, &s->tree, &prompt->path, prompt->tokens, prompt->length - 1, &found));
        if (!prompt->counted) sample->request->stats.cached_tokens += found;
        prompt->counted = true;
    }
    prompt->running++;
    s->first = sample->next;
    s->running.at[s->running.count++] = sample;
    s->changes++;
    sample->seat = s->free_seats.at[--s->free_seats.count];
    sample->state = GK_ROW_LIVE;
    sample->own = (gk_sequence){.parent = &prompt->path, .length = (int32_t)sample->draws.count};
    s->most_running = (int32_t)gk_max(s->most_running, s->running.count);
    if (s->tree.state_pages > 0) {
        sample->live_state = gk_tree_take_state(&s->tree);
        sample->mark = s->marks ? gk_tree_take_state(&s->tree) : NULL;
        if (!sample->live_state || (s->marks && !sample->mark)) {
            put_back(s, s->running.at[--s->running.count]);
            return gk_no_host_memory(ctx);
        }
    }
    return gk_tree_reserve(ctx, &s->tree, &sample->own, length_after(sample, steps));
}

/* That prefill will want for a prompt: where it parts from the one before, at its end if it has several samples, and at
 * its last full page for later requests. */
static int64_t snapshots_wanted(const gk_scheduler *s, const gk_sample *first, bool forks) {
    return forks + (first->next && first->next->prompt == first->prompt) + s->marks;
}

int64_t gk_scheduler_pages_wanted(gk_scheduler *s, int32_t steps, bool keeps, int64_t enough) {
    int64_t pages = s->tree.cache.page_count - gk_tree_room(&s->tree) + (keeps ? s->tree.idle : 0);
    /* Snapshots are too large to keep them all. A conversation has two: its last prompt's, and its last answer's. */
    if (keeps) pages += gk_min(s->tree.snapshots, 2 * (int64_t)s->most_running) * s->tree.state_pages;
    for (int64_t i = 0; i < s->running.count; i++)
        pages += gk_pages_missing(&s->running.at[i]->own, length_after(s->running.at[i], steps));
    const gk_prompt *counted = NULL;
    int64_t seats = s->free_seats.count, fork = 0;
    for (const gk_sample *sample = s->first; sample && seats-- > 0 && pages <= enough; sample = sample->next) {
        const gk_prompt *prompt = sample->prompt;
        if (prompt != counted) {
            const gk_match match = find(s, prompt);
            const int64_t common = gk_pages_in_common(counted, prompt);
            pages += gk_prompt_pages(prompt) - gk_max(keeps ? match.pages : match.held, common);
            pages += snapshots_wanted(s, sample, common > 0 && common != fork) * s->tree.state_pages;
            fork = common;
        }
        counted = prompt;
        pages += gk_pages_for(length_after(sample, steps)) + gk_sample_state_pages(s);
    }
    return pages;
}

/* The tokens that the sample could draw in all if it had the cache to itself. */
static int64_t room_alone(const gk_scheduler *s, const gk_sample *sample) {
    return (s->tree.cache.page_count - gk_prompt_pages(sample->prompt) - gk_sample_state_pages(s)) * GK_PAGE;
}

static gk_status check_fits(gk_context *ctx, const gk_scheduler *s, const gk_sample *sample, gk_request **blamed) {
    if (room_alone(s, sample) > sample->draws.count) return GK_OK;
    *blamed = sample->request;
    return gk_fail(ctx, GK_NO_MEMORY,
                   "the KV cache holds %lld tokens, too few for one prompt of %d tokens and more than %lld new "
                   "ones%s: raise kv_cache_bytes or free some memory",
                   (long long)s->tree.cache.page_count * GK_PAGE, sample->prompt->length,
                   (long long)sample->draws.count, s->tree.state_pages > 0 ? " beside their recurrent state" : "");
}

static bool may_join(const gk_scheduler *s, const gk_request *request) {
    const gk_sample *latest = s->running.count > 0 ? s->running.at[s->running.count - 1] : NULL;
    return !latest || latest->ready || latest->request == request || !(latest->request->on_trial || request->on_trial);
}

gk_status gk_scheduler_fill(gk_context *ctx, gk_scheduler *s, int32_t *steps, gk_request **blamed) {
    gk_tree *tree = &s->tree;
    const gk_sample *earliest = s->running.count > 0 ? s->running.at[0] : s->first;
    GK_TRY(check_fits(ctx, s, earliest, blamed));
    if (length_after(earliest, *steps) > room_alone(s, earliest))
        *steps = (int32_t)(room_alone(s, earliest) - earliest->draws.count);

    const bool roomy = gk_scheduler_pages_wanted(s, *steps, false, tree->cache.page_count) <= tree->cache.page_count;

    for (int64_t i = 0; i < s->running.count;) {
        gk_sample *sample = s->running.at[i];
        if (gk_pages_missing(&sample->own, length_after(sample, *steps)) <= gk_tree_room(tree)) {
            GK_TRY(gk_tree_reserve(ctx, tree, &sample->own, length_after(sample, *steps)));
            i++;
        } else {
            put_back(s, s->running.at[--s->running.count]);
            s->first->request->stats.preemptions++;
        }
    }

    while (s->first && s->free_seats.count > 0 && may_join(s, s->first->request)) {
        const gk_prompt *prompt = s->first->prompt;
        GK_TRY(check_fits(ctx, s, s->first, blamed)); /* now, since it would hold up those behind it */
        /* In a tight cache, leave each running sample a page to grow into, or we'd recompute often. */
        int64_t pages = gk_prompt_pages(prompt) - find(s, prompt).held + gk_pages_for(length_after(s->first, *steps));
        if (pages + gk_sample_state_pages(s) + (roomy ? 0 : s->running.count) > gk_tree_room(tree)) break;
        GK_TRY(join(ctx, s, *steps));
    }

    int64_t longest = 0;
    for (int64_t i = 0; i < s->running.count; i++)
        longest = gk_max(longest, s->running.at[i]->max_new_tokens - s->running.at[i]->draws.count);
    *steps = (int32_t)gk_min(*steps, longest);
    return GK_OK;
}

void gk_note_mark(gk_sample *sample, int32_t before, int32_t after) {
    const int32_t shared = sample->own.parent->length, last = (shared + after) / GK_PAGE * GK_PAGE;
    if (last > shared + before) sample->marked = last;
}

/* Returns the own pages that the tree took. */
static int32_t graft_sample(gk_tree *tree, gk_sample *sample) {
    const gk_sequence *path = sample->own.parent;
    const int32_t full = path->length / GK_PAGE, anchor = full > 0 ? path->pages.at[full - 1] : GK_NO_PAGE;
    int32_t last = anchor, taken = 0;
    for (; taken < gk_pages_to_graft(sample); taken++) {
        int32_t tokens[GK_PAGE];
        for (int32_t i = 0; i < GK_PAGE; i++)
            tokens[i] = gk_sample_token(sample, (int64_t)(full + taken) * GK_PAGE + i);
        last = gk_tree_adopt(tree, last, tokens, sample->own.pages.at[taken]);
        for (int64_t i = 0; tree->choice_width > 0 && last == sample->own.pages.at[taken] && i < GK_PAGE; i++) {
            memcpy(gk_slot_choices(tree, (int64_t)last * GK_PAGE + i),
                   gk_sample_choices(sample, (int64_t)(full + taken) * GK_PAGE + i),
                   (size_t)tree->choice_width * sizeof(int16_t));
        }
        if (sample->marked == (full + taken + 1) * GK_PAGE) gk_tree_attach(tree, last, &sample->mark);
    }
    gk_tree_let_go(tree, last, anchor);
    return taken;
}

void gk_scheduler_retire(gk_scheduler *s, bool graft) {
    int64_t kept = 0;
    for (int64_t i = 0; i < s->running.count; i++) {
        gk_sample *sample = s->running.at[i];
        if (sample->state == GK_ROW_LIVE) {
            s->running.at[kept++] = sample;
        } else {
            leave(s, sample, graft ? graft_sample(&s->tree, sample) : 0);
            s->unfinished--;
        }
    }
    s->running.count = kept;
}

void gk_scheduler_retry(gk_scheduler *s) {
    int64_t kept = s->running.count;
    for (int64_t i = s->running.count; i-- > 0;) {
        gk_sample *sample = s->running.at[i];
        if (sample->request->on_trial && (sample->state == GK_ROW_LIVE || sample->state == GK_ROW_NOT_FINITE)) {
            put_back(s, sample);
        } else {
            s->running.at[--kept] = sample;
        }
    }
    s->running.count -= kept;
    for (int64_t i = 0; i < s->running.count; i++) s->running.at[i] = s->running.at[kept + i];
}

void gk_scheduler_drop(gk_scheduler *s, const gk_request *request) {
    for (int64_t i = 0; i < s->running.count; i++) {
        if (s->running.at[i]->request == request) s->running.at[i]->state = GK_ROW_IDLE;
    }
    gk_scheduler_retire(s, false);
    for (gk_sample **link = &s->first; *link;) {
        if ((*link)->request == request) {
            *link = (*link)->next;
            s->unfinished--;
        } else {
            s->last = *link;
            link = &(*link)->next;
        }
    }
}
