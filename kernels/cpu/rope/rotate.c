/* RoPE from tables, and its gradient, for `score`. A task is a token. Bound by cache bandwidth. */
#include "cpu/cpu.h"

static void rotate_side(const gk_simd *simd, const gk_rotate_params *p, const gk_rotated *side, int64_t token) {
    const int64_t dim = p->head_dim, half = dim / 2;
    const float *cosines = p->cosines + token * dim, *sines = p->sines + token * dim;
    const float *sin_low = p->transposed ? sines + half : sines, *sin_high = p->transposed ? sines : sines + half;
    float x[GK_MAX_HEAD_DIM];
    for (int64_t head = 0; head < side->heads; head++) {
        gk_read_values(simd, x, side->in, token * side->token_stride + head * side->head_stride, dim, p->dtype);
        for (int64_t i = 0; i < half; i++) {
            const float low = x[i], high = x[i + half];
            x[i] = low * cosines[i] + high * sin_low[i];
            x[i + half] = high * cosines[i + half] + low * sin_high[i];
        }
        simd->narrow(gk_at(side->out, (token * side->heads + head) * dim, p->dtype), x, dim, p->dtype);
    }
}

static void rotate_token(const gk_worker *worker, const void *job, int64_t token) {
    const gk_rotate_params *p = job;
    rotate_side(worker->simd, p, &p->q, token);
    rotate_side(worker->simd, p, &p->k, token);
}

gk_status gk_cpu_rotate(gk_context *ctx, const gk_rotate_params *p) {
    return gk_parallel(ctx, rotate_token, p, p->tokens, 0);
}
