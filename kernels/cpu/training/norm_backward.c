/* The gradients of the RMS norms before and after a block, a row at a time. Bound by cache bandwidth. */
#include "ops.h"

#include <math.h>

void gk_norm_gradient(const gk_simd *simd, float *d, float *d_gain, float *x, const float *gain, int64_t width,
                      float eps) {
    const float inv_rms = 1 / sqrtf(simd->dot(x, x, width) / (float)width + eps);
    for (int64_t i = 0; i < width; i++) {
        x[i] *= inv_rms;
        d_gain[i] += d[i] * x[i];
        d[i] *= gain[i];
    }
    const float along = simd->dot(d, x, width) / (float)width;
    for (int64_t i = 0; i < width; i++) d[i] = (d[i] - x[i] * along) * inv_rms;
}

static void backward_row(const gk_worker *worker, const void *job, int64_t row, float *d_gain) {
    const gk_norm_backward_params *p = job;
    const gk_simd *simd = worker->simd;
    const int64_t width = p->width, first = row * width;
    float *gain = worker->workspace, *x = gain + width, *d = x + width;
    gk_read_values(simd, gain, p->gain, 0, width, p->dtype);
    simd->widen(x, p->residual + first, width, GK_F32);
    simd->widen(d, gk_at(p->d_normed, first, p->dtype), width, p->dtype);
    gk_norm_gradient(simd, d, d_gain, x, gain, width, p->eps);
    for (int64_t i = 0; i < width; i++) {
        p->d_residual[first + i] = d[i] += p->d_sum[first + i];
        d[i] *= p->rounded_scale;
        x[i] *= gain[i];
    }
    if (p->rounded) simd->narrow(gk_at(p->rounded, first, p->dtype), d, width, p->dtype);
    if (p->normed) simd->narrow(gk_at(p->normed, first, p->dtype), x, width, p->dtype);
}

gk_status gk_cpu_norm_backward(gk_context *ctx, const gk_norm_backward_params *p) {
    return gk_sum_over_rows(ctx, backward_row, p, p->rows, 3 * sizeof(float) * (size_t)p->width, p->d_gain, p->width);
}

static void branch_row(const gk_worker *worker, const void *job, int64_t row, float *d_gain) {
    const gk_branch_backward_params *p = job;
    const gk_simd *simd = worker->simd;
    const int64_t width = p->width, first = row * width;
    float *gain = worker->workspace, *x = gain + width, *d = x + width;
    gk_read_values(simd, gain, p->gain, 0, width, p->dtype);
    simd->widen(x, gk_at(p->branch, first, p->dtype), width, p->dtype);
    simd->widen(d, p->d_sum + first, width, GK_F32);
    gk_norm_gradient(simd, d, d_gain, x, gain, width, p->eps);
    simd->narrow(gk_at(p->d_branch, first, p->dtype), d, width, p->dtype);
}

gk_status gk_cpu_branch_backward(gk_context *ctx, const gk_branch_backward_params *p) {
    return gk_sum_over_rows(ctx, branch_row, p, p->rows, 3 * sizeof(float) * (size_t)p->width, p->d_gain, p->width);
}
