/* Sequences are packed whole, with no padding, into chunks of about block_rows tokens. A chunk is a
 * DualKV layout: prompts are roots, and a preempted sample is a child of its prompt. */
#include "prefill.h"

#include "segments.h"

typedef struct {
    gk_context *ctx;
    const gk_model *model;
    gk_memory *memory;
    int32_t page_count;
    int64_t computed;

    GK_ARRAY(int32_t) inputs, positions, slots;
    GK_ARRAY(gk_segment) segments;
    const gk_prompt *last_prompt; /* in this chunk */
    int32_t last_root;
} chunk;

static gk_status run_planned(chunk *c, const gk_dualkv_plan *plan, int32_t tokens) {
    gk_context *ctx = c->ctx;
    const gk_model *m = c->model;
    size_t bytes = 0, column = GK_BYTES(c->inputs);
    size_t inputs = gk_carve(&bytes, column), positions = gk_carve(&bytes, column), slots = gk_carve(&bytes, column);
    size_t plan_at = gk_carve(&bytes, plan->bytes), scratch = gk_carve(&bytes, plan->scratch_bytes);
    GK_TRY(gk_memory_ensure(ctx, c->memory, GK_CHUNK_INPUT, bytes));
    GK_TRY(gk_memory_ensure(ctx, c->memory, GK_WORKSPACE, gk_workspace_bytes(ctx, m, tokens, false)));
    char *device = gk_memory_at(c->memory, GK_CHUNK_INPUT);
    GK_TRY(ctx->backend->upload(ctx, device + inputs, c->inputs.at, column));
    GK_TRY(ctx->backend->upload(ctx, device + positions, c->positions.at, column));
    GK_TRY(ctx->backend->upload(ctx, device + slots, c->slots.at, column));
    GK_TRY(ctx->backend->upload(ctx, device + plan_at, plan->data, plan->bytes));

    gk_pass pass = {.inputs = (int32_t *)(device + inputs),
                    .input_stride = 1,
                    .tokens = tokens,
                    .workspace = gk_memory_at(c->memory, GK_WORKSPACE),
                    .arena = gk_memory_at(c->memory, GK_ARENA),
                    .page_count = c->page_count};
    gk_rope_store_params store = {
        .positions = (int32_t *)(device + positions), .slots = (int32_t *)(device + slots), .tokens = tokens};
    gk_dualkv_params attention = {.plan = device + plan_at,
                                  .host_plan = plan->data,
                                  .scratch = device + scratch,
                                  .tokens = tokens,
                                  .q_heads = m->q_heads,
                                  .kv_heads = m->kv_heads,
                                  .head_dim = m->head_dim,
                                  .dtype = m->dtype};
    return gk_model_prefill(ctx, m, &pass, store, attention);
}

static gk_status flush(chunk *c) {
    gk_dualkv_shape shape = {.segments = c->segments.at,
                             .segment_count = (int32_t)c->segments.count,
                             .q_heads = c->model->q_heads,
                             .kv_heads = c->model->kv_heads,
                             .head_dim = c->model->head_dim};
    GK_TRY(gk_segments_link(c->ctx, c->segments.at, shape.segment_count, &shape.tokens));
    if (shape.tokens > 0) {
        gk_dualkv_plan plan = {0};
        GK_TRY(c->ctx->backend->dualkv_plan(c->ctx, &plan, &shape));
        gk_status status = run_planned(c, &plan, shape.tokens);
        free(plan.data);
        GK_TRY(status);
    }
    c->computed += shape.tokens;
    c->inputs.count = c->positions.count = c->slots.count = c->segments.count = 0;
    c->last_prompt = NULL;
    return GK_OK;
}

static gk_status add_token(chunk *c, int32_t input, int32_t position, int32_t slot) {
    GK_PUSH(c->ctx, c->inputs, input);
    GK_PUSH(c->ctx, c->positions, position);
    GK_PUSH(c->ctx, c->slots, slot);
    return GK_OK;
}

static gk_status add_sample(chunk *c, const gk_sample *sample) {
    gk_prompt *prompt = sample->prompt;
    int32_t shared = prompt->length - 1, own = sample->sequence->length;
    if (prompt->stored && own == 0) return GK_OK;

    /* A child needs its prompt in the same chunk, so a long prompt may bring as many tokens again. */
    bool beside_prompt = c->last_prompt == prompt;
    int64_t budget = gk_max(c->ctx->backend->block_rows, beside_prompt ? 2 * (int64_t)shared : 0);
    if (c->inputs.count > 0 && c->inputs.count + own + (beside_prompt ? 0 : shared) > budget) {
        GK_TRY(flush(c));
        GK_TRY(c->ctx->backend->wait(c->ctx)); /* a long queue would hold up Ctrl-C */
    }
    if (c->last_prompt != prompt) {
        c->last_prompt = prompt;
        c->last_root = (int32_t)c->segments.count;
        GK_PUSH(c->ctx, c->segments, ((gk_segment){.length = shared, .parent = -1}));
        for (int32_t i = 0; i < shared; i++) {
            GK_TRY(add_token(c, prompt->tokens[i], i, prompt->stored ? -1 : gk_slot(prompt->sequence, i)));
        }
        prompt->stored = true;
    }
    if (own > 0) GK_PUSH(c->ctx, c->segments, ((gk_segment){.length = own, .parent = c->last_root}));
    for (int32_t i = 0; i < own; i++) {
        GK_TRY(add_token(c, gk_sample_input(sample, i), shared + i, gk_slot(sample->sequence, i)));
    }
    return GK_OK;
}

gk_status gk_prefill(gk_context *ctx, const gk_model *m, gk_memory *memory, const gk_scheduler *s, int32_t first,
                     int64_t *tokens) {
    chunk c = {.ctx = ctx, .model = m, .memory = memory, .page_count = s->cache.page_count};
    gk_status status = GK_OK;
    for (int32_t i = first; status == GK_OK && i < s->running.count; i++) {
        status = add_sample(&c, &s->samples[s->running.at[i]]);
    }
    if (status == GK_OK) status = flush(&c);
    *tokens += c.computed;
    free(c.inputs.at);
    free(c.positions.at);
    free(c.slots.at);
    free(c.segments.at);
    return status;
}
