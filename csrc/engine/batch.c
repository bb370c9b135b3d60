#include "batch.h"

enum {
    /* Up to here each row reads its prompt itself, from L2 after the first: cheaper than a merge. */
    SHORT_PROMPT = 256,
    SHORTEST_SPAN = 512, /* keys; a shorter item costs more in set-up and merging than it balances */
    SPAN_STEP = 64,      /* keys in the kernel's tile */
    /* A prompt item of one MMA's queries runs and merges far sooner than a full one, but reads the prompt more often.
     */
    NARROW_QUERIES = 16,
    NARROW_SHORTEST = 256,
    NARROW_LONGEST = 1024,
};

typedef struct {
    int32_t first, count; /* rows */
    int32_t prompt_keys;
    int32_t tile_rows; /* rows that share one read of the prompt */
} group;

static group group_at(gk_sequence *const *sequences, int32_t first, int32_t count, int32_t most_rows) {
    const gk_sequence *prompt = sequences[first]->parent;
    group g = {.first = first, .count = 1, .prompt_keys = prompt ? prompt->length : 0, .tile_rows = 1};
    while (prompt && first + g.count < count && sequences[first + g.count]->parent == prompt) g.count++;
    if (g.prompt_keys > SHORT_PROMPT) g.tile_rows = (int32_t)gk_ceil_div(g.count, gk_ceil_div(g.count, most_rows));
    return g;
}

/* That the prompt items would read, for one KV head. */
static int64_t shared_keys(gk_sequence *const *sequences, int32_t count, int32_t most_rows) {
    int64_t keys = 0;
    for (int32_t first = 0; first < count;) {
        group g = group_at(sequences, first, count, most_rows);
        if (g.prompt_keys > SHORT_PROMPT) keys += g.prompt_keys * gk_ceil_div(g.count, g.tile_rows);
        first += g.count;
    }
    return keys;
}

static int32_t own_keys(const gk_sequence *sequence) { return (int32_t)sequence->pages.count * GK_PAGE; }

/* The length of the even pieces, each near `span`, that cover `keys`. */
static int32_t piece_length(int64_t keys, int64_t span) {
    return (int32_t)gk_round_up(gk_ceil_div(keys, gk_max(1, (keys + span / 2) / span)), SPAN_STEP);
}

static gk_status add_pages(gk_context *ctx, gk_batch *batch, const gk_sequence *sequence) {
    for (int64_t i = 0; sequence && i < sequence->pages.count; i++) GK_PUSH(ctx, batch->pages, sequence->pages.at[i]);
    return GK_OK;
}

static gk_status add_item(gk_context *ctx, gk_batch *batch, gk_attention_item item) {
    item.part = batch->rows.at[item.row].parts;
    for (int32_t row = item.row; row < item.row + item.rows; row++) batch->rows.at[row].parts++;
    batch->prompt_keys += item.shared_keys;
    GK_PUSH(ctx, batch->items, item);
    return GK_OK;
}

static gk_status add_prompt_items(gk_context *ctx, gk_batch *batch, group g, int32_t pages_at, int64_t span) {
    int32_t piece = piece_length(g.prompt_keys, span), end = g.first + g.count;
    for (int32_t key = 0; key < g.prompt_keys; key += piece) {
        for (int32_t row = g.first; row < end; row += g.tile_rows) {
            GK_TRY(add_item(ctx, batch,
                            (gk_attention_item){.row = row,
                                                .rows = (int32_t)gk_min(g.tile_rows, end - row),
                                                .shared_at = pages_at + key / GK_PAGE,
                                                .shared_keys = (int32_t)gk_min(piece, g.prompt_keys - key)}));
        }
    }
    return GK_OK;
}

/* The row's first item also takes `prompt_keys` keys of the prompt. */
static gk_status add_own_items(gk_context *ctx, gk_batch *batch, int32_t row, const gk_sequence *sequence,
                               int32_t prompt_at, int32_t prompt_keys, int64_t span) {
    int32_t keys = own_keys(sequence), piece = piece_length(keys, span), pages_at = (int32_t)batch->pages.count;
    GK_TRY(add_pages(ctx, batch, sequence));
    for (int32_t key = 0; key < keys; key += piece) {
        GK_TRY(add_item(ctx, batch,
                        (gk_attention_item){.row = row,
                                            .rows = 1,
                                            .shared_at = prompt_at,
                                            .shared_keys = key == 0 ? prompt_keys : 0,
                                            .own_at = pages_at + key / GK_PAGE,
                                            .own_begin = key,
                                            .own_end = (int32_t)gk_min(keys, key + piece)}));
    }
    return GK_OK;
}

gk_status gk_batch_plan(gk_context *ctx, gk_batch *batch, gk_sequence *const *sequences, int32_t count, int32_t q_heads,
                        int32_t kv_heads) {
    int32_t most_rows = GK_TILE_QUERIES / (q_heads / kv_heads);
    if (most_rows == 0) {
        return gk_fail(ctx, GK_UNSUPPORTED, "more than %d query heads to a KV head are not supported", GK_TILE_QUERIES);
    }
    batch->rows.count = batch->items.count = batch->pages.count = batch->prompt_keys = batch->parts = 0;

    const int32_t narrow_rows = (int32_t)gk_max(1, NARROW_QUERIES / (q_heads / kv_heads));
    const int64_t narrow_keys = shared_keys(sequences, count, narrow_rows) * kv_heads / ctx->processors;
    const bool narrow = narrow_keys < ctx->backend->narrow_keys;
    if (narrow) most_rows = narrow_rows;

    int64_t keys = 0;
    for (int32_t first = 0; first < count;) {
        group g = group_at(sequences, first, count, most_rows);
        keys += g.prompt_keys * gk_ceil_div(g.count, g.tile_rows);
        for (; first < g.first + g.count; first++) {
            keys += own_keys(sequences[first]);
            GK_PUSH(ctx, batch->rows,
                    ((gk_row){.shared = g.prompt_keys, .own = sequences[first]->length, .state = GK_ROW_LIVE}));
        }
    }
    int64_t span = gk_max(SHORTEST_SPAN, keys * kv_heads / ctx->processors / ctx->backend->items_per_processor);
    int64_t prompt_span = narrow ? gk_min(gk_max(narrow_keys / 2, NARROW_SHORTEST), NARROW_LONGEST) : span;

    /* Prompt items go first. They are the slowest, and a row's merge then falls to its own item. */
    for (int32_t first = 0; first < count;) {
        group g = group_at(sequences, first, count, most_rows);
        if (g.prompt_keys > SHORT_PROMPT) {
            GK_TRY(add_prompt_items(ctx, batch, g, (int32_t)batch->pages.count, prompt_span));
            GK_TRY(add_pages(ctx, batch, sequences[first]->parent));
        }
        first += g.count;
    }
    for (int32_t first = 0; first < count;) {
        group g = group_at(sequences, first, count, most_rows);
        int32_t prompt_at = (int32_t)batch->pages.count, prompt_keys = g.prompt_keys > SHORT_PROMPT ? 0 : g.prompt_keys;
        if (prompt_keys > 0) GK_TRY(add_pages(ctx, batch, sequences[first]->parent));
        for (; first < g.first + g.count; first++) {
            GK_TRY(add_own_items(ctx, batch, first, sequences[first], prompt_at, prompt_keys, span));
            gk_row *row = &batch->rows.at[first];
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
    *batch = (gk_batch){0};
}
