#include "sizing.h"

enum { FIRST_GUESS = 64 }; /* new tokens a row, where rows may end early */

/* The most pages that max_rows of the waiting samples could hold at once, or a little more. */
static int64_t worst_case_pages(const gk_scheduler *s) {
    int64_t all_prompts = 0, longest_prompt = 0, all_own = 0, longest_own = 0;
    const int64_t snapshots = 2 * (int64_t)s->tree.state_pages; /* at a prompt's end, and at a fork */
    const gk_prompt *last = NULL;
    for (const gk_sample *sample = s->first; sample; last = sample->prompt, sample = sample->next) {
        const int64_t prompt = gk_prompt_pages(sample->prompt) + snapshots,
                      own = gk_pages_for(sample->max_new_tokens) + gk_sample_state_pages(s);
        if (sample->prompt != last) all_prompts += prompt - gk_pages_in_common(last, sample->prompt);
        all_own += own;
        longest_prompt = gk_max(longest_prompt, prompt), longest_own = gk_max(longest_own, own);
    }
    return gk_min(all_prompts, longest_prompt * s->max_rows) + gk_min(all_own, longest_own * s->max_rows);
}

void gk_sizing_begin(gk_sizing *z, const gk_model *m, const gk_scheduler *s) {
    const gk_request *request = s->first->request;
    const bool may_end_early = request->sampling.eos_count > 0 || request->stops.count > 0;
    z->page_limit = gk_min((int64_t)(z->bytes / m->page_bytes), GK_MAX_PAGES);
    z->worst_pages = z->keeps ? z->page_limit : worst_case_pages(s);
    z->first_steps = may_end_early ? (int32_t)gk_max(FIRST_GUESS, request->sampling.min_new_tokens) : INT32_MAX;
}

static gk_status allocate(gk_context *ctx, const gk_sizing *z, const gk_model *m, gk_memory *memory, gk_scheduler *s) {
    int64_t pages = z->worst_pages;
    if (!z->fixed && (z->keeps || z->first_steps < INT32_MAX)) {
        pages = gk_scheduler_pages_wanted(s, z->first_steps, z->keeps, z->page_limit);
        if (pages > z->page_limit / 2) pages = z->worst_pages; /* it could never move to a larger one */
    }
    for (pages = gk_min(pages, z->page_limit); pages > 0; pages /= 2) {
        gk_status status = gk_memory_grow_arena(ctx, memory, m, &s->tree, (int32_t)pages);
        if (status != GK_NO_MEMORY || z->fixed) return status;
    }
    return GK_OK; /* the scheduler says what doesn't fit */
}

gk_status gk_sizing_update(gk_context *ctx, gk_sizing *z, const gk_model *m, gk_memory *memory, gk_scheduler *s,
                           int32_t steps) {
    const int64_t now = s->tree.cache.page_count;
    if (now == 0) return allocate(ctx, z, m, memory, s);
    while (!z->fixed && gk_min(z->page_limit - now, z->worst_pages) > now) {
        const int64_t wanted = gk_scheduler_pages_wanted(s, steps, z->keeps, z->page_limit);
        if (wanted <= now) break;
        int64_t pages = gk_max(wanted, 2 * now);
        if (pages > z->page_limit / 4)
            pages = z->page_limit - now; /* a later move would find no room beside this one */
        pages = gk_min(pages, z->worst_pages);
        gk_status status = gk_memory_grow_arena(ctx, memory, m, &s->tree, (int32_t)pages);
        if (status != GK_NO_MEMORY) return status;
        z->page_limit = gk_min(z->page_limit, now + pages / 2); /* ask for less */
    }
    return GK_OK;
}
