#include "request.h"

#include <string.h>

static int64_t tokens_in_common(const gk_prompt *a, const gk_prompt *b, int64_t most) {
    int64_t at = 0;
    while (at + GK_PAGE <= most && memcmp(a->tokens + at, b->tokens + at, GK_PAGE * sizeof *a->tokens) == 0)
        at += GK_PAGE;
    while (at < most && a->tokens[at] == b->tokens[at]) at++;
    return at;
}

int64_t gk_pages_in_common(const gk_prompt *a, const gk_prompt *b) {
    return a ? tokens_in_common(a, b, gk_min(a->length, b->length) - 1) / GK_PAGE : 0;
}

static int by_tokens(const void *left, const void *right) {
    const gk_sample *x = *(gk_sample *const *)left, *y = *(gk_sample *const *)right;
    const gk_prompt *a = x->prompt, *b = y->prompt;
    if (a == b) return (x > y) - (x < y);
    const int64_t shorter = gk_min(a->length, b->length), at = tokens_in_common(a, b, shorter);
    if (at < shorter) return a->tokens[at] < b->tokens[at] ? -1 : 1;
    return (a->length != b->length ? a->length < b->length : a < b) ? -1 : 1;
}

gk_status gk_request_order(gk_context *ctx, gk_request *request, gk_sample **first) {
    gk_sample **order = calloc((size_t)request->sample_count, sizeof(gk_sample *));
    if (!order) return gk_no_host_memory(ctx);
    for (int32_t i = 0; i < request->sample_count; i++) order[i] = &request->samples[i];
    qsort(order, (size_t)request->sample_count, sizeof(gk_sample *), by_tokens);
    for (int32_t i = 1; i < request->sample_count; i++) order[i - 1]->next = order[i];
    *first = order[0];
    free(order);
    return GK_OK;
}

static gk_status check_tokens(gk_context *ctx, const char *name, const int32_t *tokens, int32_t count, int32_t vocab) {
    for (int32_t i = 0; i < count; i++) {
        if (tokens[i] < 0 || tokens[i] >= vocab)
            return gk_fail(ctx, GK_INVALID, "%s: token id %d is outside the vocabulary of %d", name, tokens[i], vocab);
    }
    return GK_OK;
}

/* The engine's logits are still to be multiplied by the model's scale, so the bias is divided by it. */
static void fill_bias(const gk_request *request, const gk_model *m, int32_t *lines, float *values) {
    memset(lines, 0xFF, (size_t)gk_ceil_div(m->vocab, GK_SUM_TILE) * sizeof *lines);
    for (int32_t i = 0, used = 0; i < request->bias_count; i++) {
        const int32_t token = request->biased[i];
        if (lines[token / GK_SUM_TILE] < 0) lines[token / GK_SUM_TILE] = used++;
        values[(int64_t)lines[token / GK_SUM_TILE] * GK_SUM_TILE + token % GK_SUM_TILE] =
            request->biases[i] / m->logit_scale;
    }
}

static gk_status upload_tables(gk_context *ctx, gk_request *request, const gk_model *m, gk_memory *memory) {
    gk_sampling *s = &request->sampling;
    const int64_t tiles = request->bias_count > 0 ? gk_ceil_div(m->vocab, GK_SUM_TILE) : 0;
    size_t bytes = 0, eos_bytes = (size_t)s->eos_count * sizeof *s->eos, eos_at = gk_carve(&bytes, eos_bytes);
    size_t lines_at = gk_carve(&bytes, (size_t)tiles * sizeof(int32_t));
    size_t values_at = gk_carve(&bytes, (size_t)gk_min(tiles, request->bias_count) * GK_SUM_TILE * sizeof(float));
    if (bytes == 0) return GK_OK;
    GK_TRY(gk_memory_take(ctx, memory, &request->tables, bytes));
    char *host = calloc(bytes, 1), *device = request->tables.data;
    if (!host) return gk_no_host_memory(ctx);
    if (eos_bytes > 0) memcpy(host + eos_at, request->eos, eos_bytes);
    s->eos = (int32_t *)(device + eos_at);
    if (tiles > 0) {
        fill_bias(request, m, (int32_t *)(host + lines_at), (float *)(host + values_at));
        s->bias = (gk_bias){(int32_t *)(device + lines_at), (float *)(device + values_at)};
    }
    gk_status status = ctx->backend->upload(ctx, device, host, bytes);
    free(host);
    return status;
}

gk_status gk_request_prepare(gk_context *ctx, gk_request *request, const gk_model *m, gk_memory *memory) {
    for (gk_prompt *p = request->prompts; p < request->prompts + request->prompt_count; p++) {
        GK_TRY(check_tokens(ctx, "prompts", p->tokens - p->padding, p->padding + p->length, m->vocab));
        GK_RESERVE(ctx, p->choices, (int64_t)(p->length - 1) * gk_choices(m));
    }
    GK_TRY(check_tokens(ctx, "logit_bias", request->biased, request->bias_count, m->vocab));
    if (request->sampling.top_k >= m->vocab) request->sampling.top_k = 0;
    return upload_tables(ctx, request, m, memory);
}

void gk_request_destroy(gk_request *request) {
    for (int32_t i = 0; i < request->sample_count; i++)
        free(request->samples[i].draws.at), free(request->samples[i].choices.at);
    for (int32_t i = 0; i < request->prompt_count; i++) free(request->prompts[i].choices.at);
    free(request->samples);
    free(request->prompts);
}
