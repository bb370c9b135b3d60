#include "batch.h"

enum {
    /* Up to here each row reads its prompt itself, from L2 after the first: cheaper than a merge. */
    SHORT_PROMPT = 256,
    SHORTEST_SPAN = 512, /* keys; a shorter item costs more in set-up and merging than it balances */
    /* But a row may have this many parts, which merge at once, if each has that many elements of keys. */
    CHEAP_PARTS = 8,
    FEWEST_ELEMENTS = 32 << 10,
    SPAN_STEP = 64, /* keys in the kernel's tile */
    /* A prompt item of one MMA's queries runs and merges far sooner than a full one, but reads the prompt more often.
     */
    NARROW_SHORTEST = 256,
    NARROW_LONGEST = 1024,
};

/* In the group's ancestors, before this page of theirs. */
static int32_t keys_before(const gk_batch *batch, const gk_group *g, int32_t page) {
    return page > 0 ? batch->ends.at[g->pages_at + page - 1] : 0;
}

/* Lists the pages of a group's ancestors, from the root down. */
static gk_status add_group(gk_context *ctx, gk_batch *batch, gk_group g, const gk_sequence *parent) {
    int32_t keys = 0;
    for (const gk_sequence *s = parent; s; s = s->parent)
        g.depth += (int32_t)gk_pages_for(s->length), keys += s->length;
    g.pages_at = (int32_t)batch->pages.count;
    int64_t at = batch->pages.count + g.depth;
    GK_RESERVE(ctx, batch->pages, gk_max(at, 1));
    GK_RESERVE(ctx, batch->ends, gk_max(at, 1));
    batch->pages.count = at;
    for (const gk_sequence *s = parent; s; s = s->parent) {
        keys -= s->length;
        for (int64_t page = gk_pages_for(s->length); page > 0; page--) {
            batch->pages.at[--at] = s->pages.at[page - 1];
            batch->ends.at[at] = keys + (int32_t)gk_min(s->length, page * GK_PAGE);
        }
    }
    if (batch->groups.count > 0) {
        const gk_group *before = &batch->groups.at[batch->groups.count - 1];
        const int64_t most = gk_min(g.depth, before->depth);
        while (g.common < most &&
               batch->pages.at[g.pages_at + g.common] == batch->pages.at[before->pages_at + g.common])
            g.common++;
    }
    GK_PUSH(ctx, batch->groups, g);
    return GK_OK;
}

/* Makes stretches of the branch's pages up to `to`. A page that is not full ends one. With `but_last`, the last is left
 * unread. */
static gk_status add_stretches(gk_context *ctx, gk_batch *batch, gk_branch *b, int32_t to, bool but_last) {
    const gk_group *g = &batch->groups.at[b->first], *last = &batch->groups.at[b->end - 1];
    for (int32_t end = b->from + 1; end <= to - but_last; end++) {
        const int32_t keys = keys_before(batch, g, end) - keys_before(batch, g, b->from);
        if (end < to && keys % GK_PAGE == 0) continue;
        GK_PUSH(ctx, batch->stretches,
                ((gk_stretch){g->first, last->first + last->count - g->first, g->pages_at + b->from, keys,
                              keys_before(batch, g, b->from)}));
        b->from = end;
    }
    return GK_OK;
}

/* Goes down the tree of the groups. A short stretch is left to each branch below it, and a lone row's last to that row.
 * Ancestors come first, so the rows of a stretch have all had the same ones before it. */
static gk_status find_stretches(gk_context *ctx, gk_batch *batch, int32_t short_keys) {
    gk_group *groups = batch->groups.at;
    GK_PUSH(ctx, batch->branches, ((gk_branch){.end = (int32_t)batch->groups.count}));
    for (int64_t i = 0; i < batch->branches.count; i++) {
        gk_branch b = batch->branches.at[i];
        gk_group *g = &groups[b.first];
        int32_t to = g->depth;
        for (int32_t other = b.first + 1; other < b.end; other++) to = (int32_t)gk_min(to, groups[other].common);
        const bool is_short = keys_before(batch, g, to) - keys_before(batch, g, b.from) <= short_keys;
        const bool is_leaf = b.end - b.first == 1;
        if (is_leaf || !is_short) GK_TRY(add_stretches(ctx, batch, &b, to, is_short || (is_leaf && g->count == 1)));
        g->unread = b.from;
        for (int32_t end = b.first + 1; !is_leaf && end <= b.end; end++) {
            if (end < b.end && groups[end].common > to) continue;
            GK_PUSH(ctx, batch->branches, ((gk_branch){b.first, end, b.from}));
            b.first = end;
        }
    }
    return GK_OK;
}

static int32_t unread_keys(const gk_batch *batch, const gk_group *g) {
    return keys_before(batch, g, g->depth) - keys_before(batch, g, g->unread);
}

/* That the stretches' items would read, for one KV head. */
static int64_t shared_keys(const gk_batch *batch, int32_t most_rows) {
    int64_t keys = 0;
    for (int64_t i = 0; i < batch->stretches.count; i++)
        keys += batch->stretches.at[i].keys * gk_ceil_div(batch->stretches.at[i].count, most_rows);
    return keys;
}

static int32_t own_keys(const gk_sequence *sequence) { return (int32_t)sequence->pages.count * GK_PAGE; }

/* The length of this many even pieces, or of one, that cover `keys`. */
static int32_t piece_length(int64_t keys, int64_t pieces) {
    return (int32_t)gk_round_up(gk_ceil_div(keys, gk_max(1, pieces)), SPAN_STEP);
}

static gk_status add_item(gk_context *ctx, gk_batch *batch, gk_attention_item item) {
    item.part = batch->rows.at[item.row].parts;
    for (int32_t row = item.row; row < item.row + item.rows; row++) batch->rows.at[row].parts++;
    batch->prompt_keys += item.shared_keys;
    GK_PUSH(ctx, batch->items, item);
    return GK_OK;
}

static gk_status add_shared_items(gk_context *ctx, gk_batch *batch, gk_stretch s, int32_t most_rows, int64_t span) {
    const int32_t piece = piece_length(s.keys, (s.keys + span / 2) / span), end = s.first + s.count;
    const int32_t tile_rows = (int32_t)gk_ceil_div(s.count, gk_ceil_div(s.count, most_rows));
    for (int32_t key = 0; key < s.keys; key += piece) {
        for (int32_t row = s.first; row < end; row += tile_rows) {
            GK_TRY(add_item(ctx, batch,
                            (gk_attention_item){.row = row,
                                                .rows = (int32_t)gk_min(tile_rows, end - row),
                                                .shared_at = s.pages_at + key / GK_PAGE,
                                                .shared_keys = (int32_t)gk_min(piece, s.keys - key),
                                                .shared_first = s.position + key}));
        }
    }
    return GK_OK;
}

/* What is unread of the row's prompt, and then its own keys. Rows come to a prompt that they share at different times,
 * so that memory is busy while L2 serves it. */
static gk_status add_own_items(gk_context *ctx, gk_batch *batch, const gk_group *g, int32_t row,
                               const gk_sequence *sequence, int64_t span) {
    const int32_t prompt_at = g->pages_at + g->unread, prompt_keys = unread_keys(batch, g);
    const int32_t before = (int32_t)gk_round_up(prompt_keys, GK_PAGE), keys = own_keys(sequence);
    const int32_t piece = piece_length((int64_t)before + keys, ((int64_t)before + keys) / span);
    const int32_t pages_at = (int32_t)batch->pages.count;
    for (int64_t i = 0; i < sequence->pages.count; i++) GK_PUSH(ctx, batch->pages, sequence->pages.at[i]);
    for (int32_t key = -before; key < keys; key += piece) {
        const int32_t read = (int32_t)gk_min(before + key, before), own = (int32_t)gk_max(0, key);
        const int32_t full = (int32_t)gk_max(0, gk_min(sequence->length, key + piece) - own) / GK_PAGE;
        GK_TRY(add_item(ctx, batch,
                        (gk_attention_item){.row = row,
                                            .rows = 1,
                                            .shared_at = prompt_at + read / GK_PAGE,
                                            .shared_keys = (int32_t)gk_max(0, gk_min(piece, prompt_keys - read)),
                                            .shared_first = batch->rows.at[row].shared - prompt_keys + read,
                                            .own_at = pages_at + own / GK_PAGE,
                                            .own_begin = own,
                                            .own_end = (int32_t)gk_max(0, gk_min(keys, key + piece)),
                                            .own_lead = full * (row % 8) / 8,
                                            .lone = g->count == 1 && prompt_keys > 2 * SHORT_PROMPT}));
    }
    return GK_OK;
}

/* As many as run at once: two to a processor, or three with the shared ones. Where rows need no merge otherwise, they
 * stay whole if there are enough to keep memory busy. */
static int64_t own_items(const gk_context *ctx, const gk_batch *batch, int32_t kv_heads) {
    const int64_t rows = batch->rows.count, two = 2 * ctx->processors / kv_heads;
    if (batch->items.count > 0) return gk_max(rows, gk_max(two * 3 / 4, two * 3 / 2 - batch->items.count));
    return 100 * rows * kv_heads >= (int64_t)ctx->backend->busy_percent * ctx->processors ? rows : two;
}

gk_status gk_batch_plan(gk_context *ctx, gk_batch *batch, gk_sequence *const *sequences, int32_t count, int32_t q_heads,
                        int32_t kv_heads, int32_t head_dim) {
    int32_t most_rows = GK_TILE_QUERIES / (q_heads / kv_heads);
    if (most_rows == 0) {
        return gk_fail(ctx, GK_UNSUPPORTED, "more than %d query heads to a KV head are not supported", GK_TILE_QUERIES);
    }
    const int32_t slices = gk_head_slices(head_dim); /* a key then costs as much as that many */
    most_rows = (int32_t)gk_max(1, most_rows / slices);
    batch->rows.count = batch->items.count = batch->pages.count = batch->prompt_keys = batch->parts = 0;
    batch->groups.count = batch->branches.count = batch->stretches.count = batch->longest = 0;
    for (int32_t first = 0, end = 1; end <= count; end++) {
        if (end < count && sequences[end]->parent == sequences[first]->parent) continue;
        GK_TRY(add_group(ctx, batch, (gk_group){.first = first, .count = end - first}, sequences[first]->parent));
        first = end;
    }
    GK_TRY(find_stretches(ctx, batch, SHORT_PROMPT / slices));

    const int32_t narrow_rows = (int32_t)gk_max(1, GK_NARROW_QUERIES / (q_heads / kv_heads));
    const int64_t narrow_keys = shared_keys(batch, narrow_rows) * kv_heads / ctx->processors;
    const bool narrow = narrow_keys * slices < ctx->backend->narrow_keys;
    if (narrow) most_rows = narrow_rows;
    batch->narrow = narrow && q_heads / kv_heads <= GK_NARROW_QUERIES;

    const gk_group *const groups_end = batch->groups.at + batch->groups.count;
    int64_t own = 0;
    for (const gk_group *g = batch->groups.at; g < groups_end; g++) {
        const int32_t shared = keys_before(batch, g, g->depth);
        for (int32_t row = g->first; row < g->first + g->count; row++) {
            own += unread_keys(batch, g) + own_keys(sequences[row]);
            batch->longest = (int32_t)gk_max(batch->longest, (int64_t)shared + own_keys(sequences[row]));
            GK_PUSH(ctx, batch->rows,
                    ((gk_row){.shared = shared, .own = sequences[row]->length, .state = GK_ROW_LIVE}));
        }
    }
    const int64_t fair = (shared_keys(batch, most_rows) + own) * kv_heads / ctx->processors; /* keys of a processor */
    const int64_t narrow_span = gk_max(narrow_keys / 2, gk_min(fair / 3, SHORTEST_SPAN / slices));
    const int64_t prompt_span = narrow ? gk_min(gk_max(narrow_span, NARROW_SHORTEST / slices), NARROW_LONGEST / slices)
                                       : gk_max(SHORTEST_SPAN / slices, fair / ctx->backend->items_per_processor);

    /* Shared items go first. They are the slowest, and a row's merge then falls to its own item. */
    for (int64_t i = 0; i < batch->stretches.count; i++)
        GK_TRY(add_shared_items(ctx, batch, batch->stretches.at[i], most_rows, prompt_span));
    const int64_t shortest =
        gk_min(SHORTEST_SPAN / slices, gk_max(FEWEST_ELEMENTS / head_dim, own / count / CHEAP_PARTS));
    const int64_t span = gk_max(shortest, own / gk_max(1, own_items(ctx, batch, kv_heads)));
    for (const gk_group *g = batch->groups.at; g < groups_end; g++) {
        for (int32_t i = g->first; i < g->first + g->count; i++) {
            GK_TRY(add_own_items(ctx, batch, g, i, sequences[i], span));
            gk_row *row = &batch->rows.at[i];
            row->first_part = batch->parts;
            if (row->parts > 1) batch->parts += row->parts;
        }
    }
    return GK_OK;
}

void gk_batch_destroy(gk_batch *batch) {
    free(batch->rows.at);
    free(batch->items.at);
    free(batch->pages.at);
    free(batch->ends.at);
    free(batch->groups.at);
    free(batch->branches.at);
    free(batch->stretches.at);
    *batch = (gk_batch){0};
}
