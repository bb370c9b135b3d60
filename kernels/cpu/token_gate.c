/* The gate on a token's own input to a layer. A task is a token. Bound by the exponential. */
#include "cpu.h"

#include <math.h>

static void gate_token(const gk_worker *worker, const void *job, int64_t row) {
    const gk_token_gate_params *p = job;
    const gk_simd *simd = worker->simd;
    const int64_t width = p->width, token = p->tokens[row * p->token_stride];
    float *input = worker->workspace, *gain = input + width, *line = gain + width;
    simd->widen(input, gk_at(p->projected, row * p->stride + p->first, p->dtype), width, p->dtype);
    gk_read_values(simd, gain, p->gain, 0, width, p->dtype);
    gk_read_values(simd, line, p->table, token * p->stride + p->first, width, p->dtype);
    const float inv_rms = 1 / sqrtf(simd->dot(input, input, width) / (float)width + p->eps);
    for (int64_t i = 0; i < width; i++) input[i] = p->scale * (input[i] * inv_rms * gain[i] + p->table_scale * line[i]);
    void *gates = gk_at(p->gates, row * width, p->dtype);
    simd->widen(line, gates, width, p->dtype);
    simd->swiglu(line, input, width, p->activation);
    simd->narrow(gates, line, width, p->dtype);
}

gk_status gk_cpu_token_gate(gk_context *ctx, const gk_token_gate_params *p) {
    return gk_parallel(ctx, gate_token, p, p->rows, 3 * sizeof(float) * (size_t)p->width);
}
