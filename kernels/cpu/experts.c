/* A mixture of experts. Each expert's pairs are gathered for one dense product, which bounds it. */
#include "experts.h"

#include "cpu.h"

#include <math.h>
#include <stdlib.h>

static void route_token(const gk_worker *worker, const void *job, int64_t token) {
    const gk_route_params *p = job;
    const gk_routes *r = &p->routes;
    int32_t *experts = r->experts + token * r->top_k;
    float *weights = r->weights + token * (r->top_k + 1), logits[GK_MOST_EXPERTS + 1] = {0}, total = 0;
    bool taken[GK_MOST_EXPERTS] = {0};
    const bool live = !p->rows || p->rows[token].state == GK_ROW_LIVE;
    worker->simd->widen(logits, gk_at(p->logits, token * p->stride, p->dtype), p->stride, p->dtype);
    float top = 0;
    for (int32_t choice = 0; choice < r->top_k; choice++) {
        int32_t best = 0;
        while (taken[best]) best++;
        for (int32_t i = best + 1; i < r->count; i++) best = !taken[i] && logits[i] > logits[best] ? i : best;
        if (choice == 0) top = logits[best];
        taken[best] = true, experts[choice] = live ? best : -1, weights[choice] = expf(logits[best] - top);
        if (p->rows && live) gk_ring_line(p, token)[choice] = (int16_t)best;
    }
    for (int32_t i = 0; i < r->count; i++) total += taken[i] || !p->normalises ? expf(logits[i] - top) : 0;
    for (int32_t choice = 0; choice < r->top_k; choice++) weights[choice] /= total;
    weights[r->top_k] = 1 / (1 + expf(-logits[r->count]));
}

gk_status gk_cpu_route(gk_context *ctx, const gk_route_params *p) {
    const gk_routes *r = &p->routes;
    const int32_t pairs = r->tokens * r->top_k;
    GK_TRY(gk_parallel(ctx, route_token, p, r->tokens, 0));
    int32_t next[GK_MOST_EXPERTS] = {0};
    for (int32_t pair = 0; pair < pairs; pair++) {
        if (r->experts[pair] >= 0) next[r->experts[pair]]++;
    }
    r->starts[0] = 0;
    for (int32_t i = 0; i < r->count; i++) r->starts[i + 1] = r->starts[i] + next[i], next[i] = r->starts[i];
    for (int32_t pair = 0; pair < pairs; pair++) {
        if (r->experts[pair] >= 0) r->order[next[r->experts[pair]]++] = pair;
    }
    return GK_OK;
}

static void copy_row(void *to, int64_t to_row, const void *from, int64_t from_row, int64_t width, gk_dtype dtype) {
    if (width > 0)
        memcpy(gk_at(to, to_row * width, dtype), gk_at(from, from_row * width, dtype),
               (size_t)width * gk_dtype_size(dtype));
}

/* `room` holds [tokens, k + rank + n]. */
static gk_status run_expert(gk_context *ctx, const gk_grouped_params *p, int64_t expert, void *room) {
    const gk_routes *r = &p->routes;
    const int32_t *pairs = r->order + r->starts[expert], rows = r->starts[expert + 1] - r->starts[expert];
    void *low = gk_at(room, (int64_t)rows * p->k, p->dtype), *out = gk_at(low, (int64_t)rows * p->rank, p->dtype);
    gk_linear_params dense = {.out = out,
                              .x = room,
                              .low = low,
                              .scratch = p->scratch,
                              .count = 1 + p->gated,
                              .rows = rows,
                              .k = p->k,
                              .rank = p->rank,
                              .kind = p->gated ? GK_LINEAR_SWIGLU : GK_LINEAR_CONCAT,
                              .activation = p->activation,
                              .dtype = p->dtype};
    for (int32_t i = 0; i < dense.count; i++) {
        const int64_t first = (expert * dense.count + i) * p->n;
        dense.matrices[i] = (gk_matrix){.weight = gk_at(p->weights, first * p->k, p->dtype),
                                        .adapter = p->rank ? gk_at(p->adapter, first * p->rank, p->dtype) : NULL,
                                        .n = p->n};
    }
    for (int32_t i = 0; i < rows; i++) {
        copy_row(room, i, p->x, p->by_token ? pairs[i] / r->top_k : pairs[i], p->k, p->dtype);
        copy_row(low, i, p->low, pairs[i], p->rank, p->dtype);
    }
    if (rows > 0) GK_TRY(gk_cpu_linear(ctx, &dense));
    for (int32_t i = 0; i < rows; i++) copy_row(p->out, pairs[i], out, i, p->n, p->dtype);
    return GK_OK;
}

gk_status gk_cpu_grouped(gk_context *ctx, const gk_grouped_params *p) {
    void *room = malloc((size_t)p->routes.tokens * (size_t)(p->k + p->rank + p->n) * gk_dtype_size(p->dtype));
    if (!room) return gk_fail(ctx, GK_NO_MEMORY, "out of host memory");
    gk_status status = GK_OK;
    for (int32_t i = 0; status == GK_OK && i < p->routes.count; i++) status = run_expert(ctx, p, i, room);
    free(room);
    return status;
}

static void combine_token(const gk_worker *worker, const void *job, int64_t token) {
    const gk_combine_params *p = job;
    const int64_t top_k = p->routes.top_k, width = p->width;
    float *line = worker->workspace;
    for (int64_t choice = 0; p->routes.experts[token * top_k] >= 0 && choice < top_k + !!p->shared; choice++) {
        const void *from = choice < top_k ? gk_at(p->outputs, (token * top_k + choice) * width, p->dtype)
                                          : gk_at(p->shared, token * width, p->dtype);
        worker->simd->widen(line, from, width, p->dtype);
        worker->simd->blend(p->residual + token * width, 1, line, p->routes.weights[token * (top_k + 1) + choice],
                            width);
    }
}

gk_status gk_cpu_combine(gk_context *ctx, const gk_combine_params *p) {
    return gk_parallel(ctx, combine_token, p, p->routes.tokens, sizeof(float) * (size_t)p->width);
}
