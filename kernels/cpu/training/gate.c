/* SwiGLU and its gradient. A task is a row. Bound by the exponential. */
#include "ops.h"

static void forward_row(const gk_worker *worker, const void *job, int64_t row) {
    const gk_gate_params *p = job;
    const int64_t n = p->n;
    float *both = worker->workspace;
    worker->simd->widen(both, gk_at(p->both, row * 2 * n, p->dtype), 2 * n, p->dtype);
    worker->simd->swiglu(both, both + n, n, p->activation);
    worker->simd->narrow(gk_at(p->mixed, row * n, p->dtype), both, n, p->dtype);
}

static void backward_row(const gk_worker *worker, const void *job, int64_t row) {
    const gk_gate_params *p = job;
    const gk_simd *simd = worker->simd;
    const int64_t n = p->n;
    float *both = worker->workspace, *mixed = both + 2 * n;
    simd->widen(both, gk_at(p->both, row * 2 * n, p->dtype), 2 * n, p->dtype);
    simd->widen(mixed, gk_at(p->d_mixed, row * n, p->dtype), n, p->dtype);
    simd->swiglu_gradient(both, both + n, mixed, n, p->activation);
    simd->narrow(gk_at(p->d_both, row * 2 * n, p->dtype), both, 2 * n, p->dtype);
    if (p->mixed) simd->narrow(gk_at(p->mixed, row * n, p->dtype), mixed, n, p->dtype);
}

gk_status gk_cpu_gate_forward(gk_context *ctx, const gk_gate_params *p) {
    return gk_parallel(ctx, forward_row, p, p->rows, 2 * sizeof(float) * (size_t)p->n);
}

gk_status gk_cpu_gate_backward(gk_context *ctx, const gk_gate_params *p) {
    return gk_parallel(ctx, backward_row, p, p->rows, 3 * sizeof(float) * (size_t)p->n);
}
