/* What each sample lacks is packed whole, with no padding, into chunks of about block_rows tokens. A chunk is a DualKV
 * layout. Its first tokens are lent: copies of the stored keys that it attends to, each of them once. A sample's
 * ancestors, lent or computed in the chunk, are a chain of lender segments.
 *
 * How many are lent is known only at the end. Until then a place is r + 1 for computed row r, and -r - 1 for lent row
 * r.
 */
#include "prefill.h"

#include "choices.h"
#include "engine/segments.h"
#include "states.h"

#include <string.h>

enum { MOST_LENT_BYTES = 256 << 20, MOST_HALVINGS = 12 };

typedef struct {
    gk_sample *sample;
    int32_t tokens, lent;
} piece;

typedef struct {
    gk_context *ctx;
    const gk_model *model;
    gk_memory *memory;
    gk_scheduler *scheduler;
    gk_tree *tree;
    int shrunk;   /* times that the budgets were halved for want of memory */
    bool follows; /* another chunk, which may still be running */

    GK_ARRAY(piece) pieces;
    GK_ARRAY(int32_t) inputs, positions, slots, lent_slots;
    GK_ARRAY(int32_t) window_slots;        /* lent_slots, with -1 for those behind every sample's window */
    GK_ARRAY(int32_t) placed;              /* pages */
    GK_ARRAY(gk_segment) lenders, queries; /* `start` is a place, and `parent` a lender */
    gk_state_plan states;
} chunk;

/* The bytes of GK_CHUNK_INPUT that are taken. Until the buffer is there, they are only counted. */
typedef struct {
    const chunk *of;
    char *device;
    size_t bytes;
    gk_status status;
} input;

/* With no `host`, it only takes the room. */
static void *put(input *in, const void *host, size_t bytes) {
    const size_t offset = gk_carve(&in->bytes, bytes);
    gk_context *ctx = in->of->ctx;
    if (!in->device) return NULL;
    if (host && bytes > 0 && in->status == GK_OK)
        in->status = ctx->backend->upload(ctx, in->device + offset, host, bytes);
    return in->device + offset;
}

#define PUT(in, array) put(in, (array).at, GK_BYTES(array))

static gk_chunk_attention put_attention(input *in, const gk_dualkv_plan *plan, gk_head_shape heads,
                                        const int32_t *lent_slots) {
    const chunk *c = in->of;
    gk_chunk_attention a = {.params = {.host_plan = plan->data,
                                       .tokens = (int32_t)(c->lent_slots.count + c->inputs.count),
                                       .q_heads = heads.q_heads,
                                       .kv_heads = heads.kv_heads,
                                       .head_dim = heads.head_dim,
                                       .dtype = c->model->dtype}};
    a.lent_slots = put(in, lent_slots, GK_BYTES(c->lent_slots));
    a.params.plan = put(in, plan->data, plan->bytes);
    a.params.scratch = put(in, NULL, plan->scratch_bytes);
    return a;
}

/* `sliding` is empty if `whole` serves: no sample has reached the end of the window, and the heads are alike. */
typedef struct {
    gk_dualkv_plan whole, sliding;
} plans;

static gk_chunk put_chunk(input *in, gk_pass *pass, const plans *p) {
    const chunk *c = in->of;
    gk_chunk placed = {.store.tokens = pass->tokens};
    pass->inputs = PUT(in, c->inputs);
    pass->choices = put(in, NULL, (size_t)pass->tokens * (size_t)gk_choices(c->model) * sizeof(int32_t));
    placed.store.positions = PUT(in, c->positions);
    placed.store.slots = PUT(in, c->slots);
    placed.whole = put_attention(in, &p->whole, c->model->heads[0], c->lent_slots.at);
    placed.sliding =
        p->sliding.data ? put_attention(in, &p->sliding, c->model->heads[1], c->window_slots.at) : placed.whole;
    placed.runs = PUT(in, c->states.runs), placed.state_pages = PUT(in, c->states.pages);
    placed.level_ends = c->states.level_ends.at, placed.levels = (int32_t)c->states.level_ends.count;
    return placed;
}

static int64_t most_lent(const chunk *c) {
    return (MOST_LENT_BYTES >> c->shrunk) / (c->model->max_mixer_width * (int64_t)gk_dtype_size(c->model->dtype));
}

/* Histories grow with every turn, and each move of the workspace costs the step graphs. */
static int32_t lent_room(const chunk *c) {
    const int64_t lent = c->lent_slots.count, step = c->ctx->backend->block_rows;
    if (c->shrunk || lent == 0) return (int32_t)lent;
    int64_t room = step;
    while (room < lent) room *= 2;
    return (int32_t)gk_min(gk_max(gk_min(room, most_lent(c)), gk_round_up(lent, step)), INT32_MAX);
}

static gk_status run_planned(chunk *c, const plans *p) {
    gk_context *ctx = c->ctx;
    gk_pass pass = {.input_stride = 1,
                    .tokens = (int32_t)c->inputs.count,
                    .lent = (int32_t)c->lent_slots.count,
                    .arena = gk_memory_at(c->memory, GK_ARENA),
                    .page_count = c->tree->cache.page_count};
    input in = {.of = c};
    (void)put_chunk(&in, &pass, p);
    GK_TRY(gk_memory_ensure(ctx, c->memory, GK_CHUNK_INPUT, in.bytes));
    GK_TRY(gk_memory_ensure(ctx, c->memory, GK_WORKSPACE,
                            gk_workspace_bytes(ctx, c->model, pass.tokens, lent_room(c), false)));
    pass.workspace = gk_memory_at(c->memory, GK_WORKSPACE);
    in = (input){.of = c, .device = gk_memory_at(c->memory, GK_CHUNK_INPUT)};
    const gk_chunk placed = put_chunk(&in, &pass, p);
    GK_TRY(in.status);
    if (c->follows) GK_TRY(ctx->backend->wait(ctx)); /* a long queue would hold up Ctrl-C */
    GK_TRY(gk_model_prefill(ctx, c->model, &pass, &placed));
    return gk_store_choices(ctx, c->tree, c->model, &pass, c->slots.at);
}

static gk_status plan_for(const chunk *c, gk_dualkv_plan *plan, gk_dualkv_shape shape, gk_head_shape heads) {
    shape.q_heads = heads.q_heads, shape.kv_heads = heads.kv_heads, shape.head_dim = heads.head_dim;
    return c->ctx->backend->dualkv_plan(c->ctx, plan, &shape);
}

static gk_status run(chunk *c) {
    const int32_t lent = (int32_t)c->lent_slots.count, lenders = (int32_t)c->lenders.count;
    for (int64_t i = 0; i < c->queries.count; i++) GK_PUSH(c->ctx, c->lenders, c->queries.at[i]);
    for (int64_t i = 0; i < c->lenders.count; i++) {
        int32_t *start = &c->lenders.at[i].start;
        *start = *start > 0 ? lent + *start - 1 : -*start - 1;
    }
    gk_dualkv_shape shape = {.segments = c->lenders.at,
                             .segment_count = (int32_t)c->lenders.count,
                             .tokens = lent + (int32_t)c->inputs.count,
                             .lenders = lenders};
    plans p = {0};
    GK_TRY(gk_order_runs(c->ctx, &c->states));
    if (c->inputs.count == 0) return run_planned(c, &p);
    gk_status status = plan_for(c, &p.whole, shape, c->model->heads[0]);
    shape.window = gk_window_in_effect(shape.segments, shape.segment_count, c->model->window);
    if (status == GK_OK && (shape.window || gk_heads_differ(c->model)))
        status = plan_for(c, &p.sliding, shape, c->model->heads[1]);
    if (status == GK_OK) status = run_planned(c, &p);
    free(p.whole.data);
    free(p.sliding.data);
    return status;
}

static void clear(chunk *c, bool computed) {
    while (c->placed.count > 0) {
        gk_node *node = &c->tree->nodes.at[c->placed.at[--c->placed.count]];
        node->place = 0;
        node->stored |= computed;
    }
    gk_clear_states(&c->states, c->tree, computed);
    c->inputs.count = c->positions.count = c->slots.count = c->lent_slots.count = c->window_slots.count = 0;
    c->pieces.count = c->lenders.count = c->queries.count = 0;
}

static gk_status flush(chunk *c) {
    if (c->inputs.count > 0 || c->states.planned.count > 0) GK_TRY(run(c));
    for (int64_t i = 0; i < c->pieces.count; i++) {
        c->pieces.at[i].sample->ready = true;
        gk_note_prompt_choices(c->tree, c->pieces.at[i].sample->prompt);
        c->pieces.at[i].sample->request->stats.prefill_tokens += c->pieces.at[i].tokens;
        if (c->scheduler->marks) gk_drop_superseded(c->tree, c->pieces.at[i].sample->own.parent);
    }
    clear(c, true);
    return GK_OK;
}

static gk_node *node_at(const chunk *c, const gk_sequence *path, int64_t page) {
    return &c->tree->nodes.at[path->pages.at[page]];
}

static int32_t keys_before(const gk_sequence *path, int64_t page) {
    return (int32_t)gk_min(path->length, page * GK_PAGE);
}

/* The first pages of the path, which the sample need not compute. They are stored or in this chunk. */
static int64_t known_pages(const chunk *c, const gk_sequence *path) {
    if (c->tree->state_pages > 0) return gk_resumable_pages(c->tree, path);
    int64_t pages = path->pages.count;
    while (pages > 0 && !node_at(c, path, pages - 1)->stored && !node_at(c, path, pages - 1)->place) pages--;
    return pages;
}

/* What the sample would add to the chunk. */
static piece measure(const chunk *c, gk_sample *sample) {
    const gk_sequence *path = sample->own.parent;
    const int64_t known = known_pages(c, path);
    piece p = {sample, path->length - keys_before(path, known) + sample->own.length, 0};
    for (int64_t page = 0; p.tokens > 0 && page < known; page++) {
        if (!node_at(c, path, page)->place) p.lent += keys_before(path, page + 1) - keys_before(path, page);
    }
    return p;
}

static gk_status place(chunk *c, int32_t page, int64_t at) {
    GK_PUSH(c->ctx, c->placed, page);
    c->tree->nodes.at[page].place = (int32_t)at;
    return GK_OK;
}

/* Makes a chain of lenders for the first `pages` of the path, and gives its last. */
static gk_status lend(chunk *c, const gk_sequence *path, int64_t pages, int32_t *last) {
    for (int64_t page = 0; page < pages; page++) {
        const int32_t first = keys_before(path, page), keys = keys_before(path, page + 1) - first;
        if (!node_at(c, path, page)->place) {
            GK_TRY(place(c, path->pages.at[page], -c->lent_slots.count - 1));
            for (int32_t i = 0; i < keys; i++) {
                GK_PUSH(c->ctx, c->lent_slots, gk_slot(path, first + i));
                GK_PUSH(c->ctx, c->window_slots, -1);
            }
        }
        const int32_t at = node_at(c, path, page)->place;
        if (at < 0 && c->model->window > keys_before(path, pages) - first - keys) {
            /* NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): a lent page has its slots in both */
            memcpy(c->window_slots.at - at - 1, c->lent_slots.at - at - 1, (size_t)keys * sizeof(int32_t));
        }
        gk_segment *before = page > 0 ? &c->lenders.at[*last] : NULL;
        if (before && at == before->start + (before->start > 0 ? before->length : -before->length)) {
            before->length += keys;
        } else {
            GK_PUSH(c->ctx, c->lenders,
                    ((gk_segment){.start = at, .length = keys, .parent = *last, .position = first}));
            *last = (int32_t)c->lenders.count - 1;
        }
    }
    return GK_OK;
}

static gk_status add_piece(chunk *c, piece p) {
    GK_PUSH(c->ctx, c->pieces, p);
    const gk_sequence *own = &p.sample->own, *path = own->parent;
    const int64_t known = known_pages(c, path);
    if (c->tree->state_pages > 0)
        GK_TRY(gk_plan_state(c->ctx, &c->states, c->scheduler, p.sample, (int32_t)c->inputs.count));
    if (p.tokens == 0) return GK_OK;
    bool is_new = true; /* a page that is computed again for the sake of a state keeps the keys that it has */
    gk_segment segment = {
        .start = (int32_t)c->inputs.count + 1, .length = p.tokens, .parent = -1, .position = keys_before(path, known)};
    GK_TRY(lend(c, path, known, &segment.parent));
    GK_PUSH(c->ctx, c->queries, segment);
    for (int32_t i = keys_before(path, known); i < path->length + own->length; i++) {
        if (i < path->length && i % GK_PAGE == 0) {
            const gk_node *node = node_at(c, path, i / GK_PAGE);
            is_new = !node->stored && !node->place;
            if (is_new) GK_TRY(place(c, path->pages.at[i / GK_PAGE], c->inputs.count + 1));
        }
        GK_PUSH(c->ctx, c->inputs, gk_sample_token(p.sample, i));
        GK_PUSH(c->ctx, c->positions, i);
        GK_PUSH(c->ctx, c->slots, i >= path->length ? gk_slot(own, i - path->length) : is_new ? gk_slot(path, i) : -1);
    }
    return GK_OK;
}

static bool overflows(const chunk *c, piece p) {
    return c->inputs.count + p.tokens > c->ctx->backend->block_rows >> c->shrunk ||
           c->lent_slots.count + p.lent > most_lent(c);
}

static gk_status add_all(chunk *c, const gk_scheduler *s) {
    for (int64_t i = 0; i < s->running.count; i++) {
        if (s->running.at[i]->ready) continue;
        piece p = measure(c, s->running.at[i]);
        if (p.tokens > 0 && c->inputs.count > 0 && overflows(c, p)) {
            GK_TRY(flush(c));
            c->follows = true;
            p = measure(c, p.sample);
        }
        GK_TRY(add_piece(c, p));
    }
    return flush(c);
}

static gk_request *first_with_work(const chunk *c) {
    for (int64_t i = 0; i < c->pieces.count; i++) {
        if (c->pieces.at[i].tokens > 0) return c->pieces.at[i].sample->request;
    }
    return NULL;
}

gk_status gk_prefill(gk_context *ctx, const gk_model *m, gk_memory *memory, gk_scheduler *s, gk_request **blamed) {
    chunk c = {.ctx = ctx, .model = m, .memory = memory, .scheduler = s, .tree = &s->tree};
    gk_status status = add_all(&c, s);
    while (status == GK_NO_MEMORY && c.shrunk++ < MOST_HALVINGS) {
        clear(&c, false);
        status = add_all(&c, s);
    }
    if (status == GK_NO_MEMORY) *blamed = first_with_work(&c);
    clear(&c, false);
    gk_state_plan_destroy(&c.states);
    free(c.pieces.at);
    free(c.inputs.at);
    free(c.positions.at);
    free(c.slots.at);
    free(c.lent_slots.at);
    free(c.window_slots.at);
    free(c.placed.at);
    free(c.lenders.at);
    free(c.queries.at);
    return status;
}
