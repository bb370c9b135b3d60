/* The gate on attention's output, and its gradient. A task is a token. Bound by the exponential. */
#include "cpu.h"

static void gate_token(const gk_worker *worker, const void *job, int64_t token) {
    const gk_output_gate_params *p = job;
    const gk_simd *simd = worker->simd;
    const int64_t dim = p->head_dim;
    for (int64_t head = 0; head < p->heads; head++) {
        const int64_t at = (token * p->heads + head) * dim, gate_at = token * p->gate_stride + 2 * head * dim;
        float x[GK_MAX_HEAD_DIM], gate[GK_MAX_HEAD_DIM], d[GK_MAX_HEAD_DIM];
        simd->widen(x, gk_at(p->attended, at, p->dtype), dim, p->dtype);
        simd->widen(gate, gk_at(p->gates, gate_at, p->dtype), dim, p->dtype);
        simd->sigmoid(gate, dim);
        if (p->d_gates) {
            simd->widen(d, gk_at(p->out, at, p->dtype), dim, p->dtype);
            for (int64_t i = 0; i < dim; i++) x[i] *= d[i] * gate[i] * (1 - gate[i]);
            simd->narrow(gk_at(p->d_gates, gate_at, p->dtype), x, dim, p->dtype);
        }
        float *passed = p->d_gates ? d : x;
        for (int64_t i = 0; i < dim; i++) passed[i] *= gate[i];
        simd->narrow(gk_at(p->out, at, p->dtype), passed, dim, p->dtype);
    }
}

gk_status gk_cpu_output_gate(gk_context *ctx, const gk_output_gate_params *p) {
    return gk_parallel(ctx, gate_token, p, p->tokens, 0);
}
