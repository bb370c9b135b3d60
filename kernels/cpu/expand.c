/* Expands a 4-bit matrix. A task is a run of blocks, and the table look-ups bound it. */
#include "cpu.h"

enum { TASK_BLOCKS = 256 };

static float scale_of(const gk_quantised *q, int64_t block) {
    block += q->first_block;
    if (!q->nested_table) return ((const float *)q->scales)[block];
    return q->nested_table[((const uint8_t *)q->scales)[block]] * q->nested_scales[block / GK_NESTED_BLOCKS] +
           *q->offset;
}

static void expand_blocks(const gk_worker *worker, const void *job, int64_t task) {
    const gk_expand_params *p = job;
    const int64_t blocks = (int64_t)p->n * p->k / GK_BLOCK_WEIGHTS;
    for (int64_t block = task * TASK_BLOCKS; block < gk_min((task + 1) * TASK_BLOCKS, blocks); block++) {
        const uint8_t *codes = (const uint8_t *)p->codes + block * (GK_BLOCK_WEIGHTS / 2);
        const float scale = scale_of(&p->quantised, block), *table = p->quantised.table;
        float x[GK_BLOCK_WEIGHTS];
        for (int64_t i = 0; i < GK_BLOCK_WEIGHTS / 2; i++)
            x[2 * i] = table[codes[i] >> 4] * scale, x[2 * i + 1] = table[codes[i] & 15] * scale;
        worker->simd->narrow(gk_at(p->out, block * GK_BLOCK_WEIGHTS, p->dtype), x, GK_BLOCK_WEIGHTS, p->dtype);
    }
}

gk_status gk_cpu_expand(gk_context *ctx, const gk_expand_params *p) {
    return gk_parallel(ctx, expand_blocks, p, gk_ceil_div((int64_t)p->n * p->k / GK_BLOCK_WEIGHTS, TASK_BLOCKS), 0);
}
