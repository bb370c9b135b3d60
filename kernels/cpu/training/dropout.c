/* Dropout by a mask that is drawn again whenever it is needed. A task is a piece of the array. Bound by the draws. */
#include "noise.h"
#include "ops.h"

enum { PIECE = 2048 }; /* a multiple of a draw's eight elements */

static void drop_piece(const gk_worker *worker, const void *job, int64_t task) {
    const gk_dropout_params *p = job;
    const int64_t first = task * PIECE, count = gk_min(PIECE, p->count - first);
    float *in = worker->workspace, *before = in + PIECE;
    worker->simd->widen(in, gk_at(p->in, first, p->dtype), count, p->dtype);
    if (p->add) worker->simd->widen(before, gk_at(p->out, first, p->dtype), count, p->dtype);
    for (int64_t run = 0; run < count; run += 8) {
        const gk_bits mask = gk_mask_of(*p->seed, p->stream, (first + run) / 8);
        for (int i = 0; i < gk_min(8, count - run); i++)
            in[run + i] = in[run + i] * gk_kept(mask, i, p->rate) + (p->add ? before[run + i] : 0);
    }
    worker->simd->narrow(gk_at(p->out, first, p->dtype), in, count, p->dtype);
}

gk_status gk_cpu_dropout(gk_context *ctx, const gk_dropout_params *p) {
    return gk_parallel(ctx, drop_piece, p, gk_ceil_div(p->count, PIECE), 2 * sizeof(float) * PIECE);
}
