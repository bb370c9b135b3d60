/* The RMS norm, after the embedding at first, in fp32 with one rounding at the end. A task is a run of rows.
 * Bound by cache bandwidth. */
#include "cpu.h"

#include <math.h>

enum { TASK_ROWS = 8 }; /* a few microseconds: less is not worth waking a thread for */

static void norm_rows(const gk_worker *worker, const void *job, int64_t task) {
    const gk_norm_params *p = job;
    const gk_simd *simd = worker->simd;
    const int64_t width = p->width;
    float *gain = worker->workspace, *line = gain + width;
    if (p->gain.data) gk_read_values(simd, gain, p->gain, 0, width, p->dtype);

    for (int64_t row = task * TASK_ROWS; row < gk_min((task + 1) * TASK_ROWS, p->rows); row++) {
        float *residual = p->residual + row * width;
        if (p->tokens)
            gk_read_values(simd, residual, p->table, p->tokens[row * p->token_stride] * width, width, p->dtype);
        if (p->rescale != 1)
            for (int64_t i = 0; i < width; i++) residual[i] *= p->rescale;
        float inv_rms = 1 / sqrtf(simd->dot(residual, residual, width) / (float)width + p->eps);
        for (int64_t i = 0; i < width; i++) line[i] = p->gain.data ? residual[i] * inv_rms * gain[i] : residual[i];
        simd->narrow(gk_at(p->out, row * width, p->dtype), line, width, p->dtype);
    }
}

gk_status gk_cpu_norm(gk_context *ctx, const gk_norm_params *p) {
    return gk_parallel(ctx, norm_rows, p, gk_ceil_div(p->rows, TASK_ROWS), 2 * sizeof(float) * (size_t)p->width);
}

static void add_rows(const gk_worker *worker, const void *job, int64_t task) {
    const gk_add_norm_params *p = job;
    const gk_simd *simd = worker->simd;
    const int64_t width = p->then.width;
    float *gain = worker->workspace, *line = gain + width;
    gk_read_values(simd, gain, p->gain, 0, width, p->then.dtype);
    for (int64_t row = task * TASK_ROWS; row < gk_min((task + 1) * TASK_ROWS, p->then.rows); row++) {
        const int64_t first = row * width;
        simd->widen(line, gk_at(p->branch, first, p->then.dtype), width, p->then.dtype);
        const float inv_rms = 1 / sqrtf(simd->dot(line, line, width) / (float)width + p->eps);
        for (int64_t i = 0; i < width; i++)
            p->then.residual[first + i] = p->before[first + i] + line[i] * inv_rms * gain[i];
    }
    if (p->then.out) norm_rows(worker, &p->then, task);
}

gk_status gk_cpu_add_norm(gk_context *ctx, const gk_add_norm_params *p) {
    return gk_parallel(ctx, add_rows, p, gk_ceil_div(p->then.rows, TASK_ROWS),
                       2 * sizeof(float) * (size_t)p->then.width);
}
