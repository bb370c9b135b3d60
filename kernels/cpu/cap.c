/* The soft cap on logits, with tanh(x) as 2 sigmoid(2 x) - 1. Bound by the exponential. */
#include "cpu.h"

enum { TASK_LOGITS = 4096 };

static void cap_some(const gk_worker *worker, const void *job, int64_t task) {
    const gk_cap_params *p = job;
    float *x = p->logits + task * TASK_LOGITS;
    const int64_t count = gk_min(TASK_LOGITS, p->count - task * TASK_LOGITS);
    for (int64_t i = 0; i < count; i++) x[i] *= 2 / p->cap;
    worker->simd->sigmoid(x, count);
    for (int64_t i = 0; i < count; i++) x[i] = p->cap * (2 * x[i] - 1);
}

gk_status gk_cpu_cap(gk_context *ctx, const gk_cap_params *p) {
    return gk_parallel(ctx, cap_some, p, gk_ceil_div(p->count, TASK_LOGITS), 0);
}
