/* The gated delta rule, a token at a time. A task is a run and a value head, whose state stays in cache meanwhile.
 * Memory bounds decode, and the chain of tokens prefill. */
#include "delta.h"

#include "cpu.h"

#include <math.h>

typedef struct {
    float *lines[GK_MAX_HEAD_DIM + GK_PAST_LINES];
    float taps[3][GK_MAX_HEAD_DIM * GK_TAPS], gain[GK_MAX_HEAD_DIM];
    float rate, step_bias;
} head_state;

/* out = the convolution at this input, after SiLU. `past` moves on by it. */
static void convolve(const gk_simd *simd, float *out, const float *in, float *const *past, const float *taps,
                     int64_t dim) {
    float open[GK_MAX_HEAD_DIM];
    for (int64_t i = 0; i < dim; i++) {
        float sum = taps[i * GK_TAPS + GK_TAPS - 1] * in[i];
        for (int tap = 0; tap < GK_TAPS - 1; tap++) {
            sum += taps[i * GK_TAPS + tap] * past[tap][i];
            past[tap][i] = tap < GK_TAPS - 2 ? past[tap + 1][i] : in[i];
        }
        out[i] = open[i] = sum;
    }
    simd->sigmoid(open, dim);
    for (int64_t i = 0; i < dim; i++) out[i] *= open[i];
}

static void take_token(const gk_simd *simd, const gk_delta_params *p, const head_state *s, int32_t head,
                       int64_t token) {
    const int64_t dim = p->dim;
    const void *row = gk_at(p->in, token * p->stride, p->dtype);
    float parts[3][GK_MAX_HEAD_DIM], in[GK_MAX_HEAD_DIM], out[GK_MAX_HEAD_DIM], b, a;
    for (int32_t part = 0; part < 3; part++) {
        simd->widen(in, gk_at(row, gk_delta_column(p, head, part), p->dtype), dim, p->dtype);
        convolve(simd, parts[part], in, s->lines + dim + (int64_t)part * (GK_TAPS - 1), s->taps[part], dim);
    }
    simd->widen(&b, gk_at(row, gk_strength_column(p, head), p->dtype), 1, p->dtype);
    simd->widen(&a, gk_at(row, gk_strength_column(p, head) + p->value_heads, p->dtype), 1, p->dtype);
    a += s->step_bias;
    const float decay = expf(-s->rate * (fmaxf(a, 0) + log1pf(expf(-fabsf(a))))), strength = 1 / (1 + expf(-b));

    const float *q = parts[0], *k = parts[1], *v = parts[2];
    const float q_scale = 1 / sqrtf((simd->dot(q, q, dim) + GK_LENGTH_EPS) * (float)dim);
    const float k_scale = 1 / sqrtf(simd->dot(k, k, dim) + GK_LENGTH_EPS);
    for (int64_t column = 0; column < dim; column++) {
        float *line = s->lines[column];
        simd->blend(line, decay, k, k_scale * strength * (v[column] - decay * k_scale * simd->dot(line, k, dim)), dim);
        out[column] = q_scale * simd->dot(line, q, dim);
    }

    const float inv_rms = 1 / sqrtf(simd->dot(out, out, dim) / (float)dim + p->weights.eps);
    for (int64_t i = 0; i < dim; i++) out[i] *= inv_rms * s->gain[i];
    simd->widen(in, gk_at(row, gk_delta_column(p, head, 3), p->dtype), dim, p->dtype);
    simd->swiglu(in, out, dim, GK_SILU);
    simd->narrow(gk_at(p->out, (token * p->value_heads + head) * dim, p->dtype), in, dim, p->dtype);
}

static void read_weights(const gk_simd *simd, head_state *s, const gk_delta_params *p, int32_t head) {
    const gk_delta_weights *w = &p->weights;
    for (int32_t part = 0; part < 3; part++) {
        gk_read_values(simd, s->taps[part], w->taps, (int64_t)gk_delta_column(p, head, part) * GK_TAPS,
                       (int64_t)p->dim * GK_TAPS, p->dtype);
    }
    gk_read_values(simd, s->gain, w->gain, 0, p->dim, p->dtype);
    gk_read_values(simd, &s->rate, w->log_rate, head, 1, p->dtype);
    gk_read_values(simd, &s->step_bias, w->step_bias, head, 1, p->dtype);
    s->rate = expf(s->rate);
}

static void run_head(const gk_worker *worker, const void *job, int64_t task) {
    const gk_delta_params *p = job;
    const int32_t head = (int32_t)(task % p->value_heads), lines = p->dim + GK_PAST_LINES;
    const size_t bytes = (size_t)p->dim * sizeof(float);
    int32_t mark;
    const gk_delta_run run = gk_run_at(p, (int32_t)(task / p->value_heads), &mark);
    if (run.to < 0) return;
    head_state *s = worker->workspace;
    for (int32_t line = 0; line < lines; line++) {
        s->lines[line] = gk_state_line(p, run.to, head, line);
        if (run.from < 0) {
            memset(s->lines[line], 0, bytes);
        } else if (run.from != run.to) {
            memcpy(s->lines[line], gk_state_line(p, run.from, head, line), bytes);
        }
    }
    read_weights(worker->simd, s, p, head);
    for (int64_t token = run.first; token < run.first + run.count && !gk_stopped(worker); token++)
        take_token(worker->simd, p, s, head, token);
    for (int32_t line = 0; mark >= 0 && line < lines; line++)
        memcpy(gk_state_line(p, mark, head, line), s->lines[line], bytes);
}

gk_status gk_cpu_delta(gk_context *ctx, const gk_delta_params *p) {
    return gk_parallel(ctx, run_head, p, (int64_t)p->count * p->value_heads, sizeof(head_state));
}
