/* Embedding: copies each token's line of the table to fp32. A task is a row. Bound by memory. */
#include "cpu.h"

static void embed_row(const gk_worker *worker, const void *job, int64_t row) {
    const gk_embed_params *p = job;
    int64_t token = p->tokens[row * p->token_stride];
    worker->simd->widen(p->out + row * p->width, gk_at(p->table, token * p->width, p->dtype), p->width, p->dtype);
}

gk_status gk_cpu_embed(gk_context *ctx, const gk_embed_params *p) { return gk_parallel(ctx, embed_row, p, p->rows, 0); }
