/* The loops around an exponential: over a row of logits, and over a block of attention scores.
 * Bound by arithmetic, about 15 vector operations per exponential. */
#ifndef GK_CPU_SIMD_SOFTMAX_H
#define GK_CPU_SIMD_SOFTMAX_H

#include "vector.h"

/* Terms summed in fp32 before moving to fp64. Beside a term of 1, a long fp32 sum drops the whole tail. */
enum { SUM_RUN = 32 * LANES };

static TARGET float find_peak(const float *x, int64_t count) {
    vec best = splat(-INFINITY);
    vec_mask ordered = ~(vec_mask){0};
    for (int64_t i = 0; i < count; i += LANES) {
        vec value = load_some(x + i, count - i, -INFINITY);
        best = larger(best, value);
        ordered &= value >= -INFINITY;
    }
    float peak = -INFINITY;
    for (int lane = 0; lane < LANES; lane++) {
        if (!ordered[lane]) return NAN;
        if (best[lane] > peak) peak = best[lane];
    }
    return peak;
}

/* weight * x, where a weight of 0 wins over an infinite x. */
INLINE vec weigh(vec weight, vec x) { return weight * choose(weight == 0, splat(0), x); }

static TARGET gk_exp_sums exp_sums(const float *x, int64_t count, float peak, float scale) {
    gk_exp_sums sums = {0, 0};
    for (int64_t start = 0; start < count; start += SUM_RUN) {
        int64_t end = start + SUM_RUN < count ? start + SUM_RUN : count;
        vec mass = splat(0), moment = splat(0);
        for (int64_t i = start; i < end; i += LANES) {
            vec z = (load_some(x + i, end - i, -INFINITY) - peak) * scale;
            vec weight = exponential(z);
            mass += weight;
            moment += weigh(weight, z);
        }
        sums.mass += sum_lanes(mass);
        sums.moment += sum_lanes(moment);
    }
    return sums;
}

static TARGET void softmax_gradient(float *to, const float *x, int64_t count, float scale, float lse, float offset,
                                    float slope) {
    for (int64_t i = 0; i < count; i += LANES) {
        vec z = load_some(x + i, count - i, 0) * scale - lse;
        vec weight = exponential(z);
        store_some(to + i, count - i, weight * offset + weigh(weight, z) * slope);
    }
}

static TARGET void softmax_step(const gk_block *scores, const gk_block *sums, float *peak, float *mass) {
    const gk_block s = *scores, o = *sums;
    for (int64_t column = 0; column < s.columns; column += LANES) {
        vec before = load(peak + column), best = before, added = splat(0);
        for (int64_t row = 0; row < s.rows; row++) best = larger(best, load(s.data + row * s.stride + column));
        for (int64_t row = 0; row < s.rows; row++) {
            float *at = s.data + row * s.stride + column;
            vec weight = exponential(load(at) - best);
            store(at, weight);
            added += weight;
        }
        vec decay = exponential(before - best);
        store(peak + column, best);
        store(mass + column, load(mass + column) * decay + added);
        for (int64_t row = 0; row < o.rows; row++) {
            float *at = o.data + row * o.stride + column;
            store(at, load(at) * decay);
        }
    }
}

static TARGET void softmax_backward(const gk_block *scores, float *d_scores, const float *lse, const float *delta,
                                    bool by_row) {
    const gk_block s = *scores;
    for (int64_t row = 0; row < s.rows; row++) {
        for (int64_t column = 0; column < s.columns; column += LANES) {
            int64_t at = row * s.stride + column;
            vec weight = exponential(load(s.data + at) - (by_row ? splat(lse[row]) : load(lse + column)));
            store(s.data + at, weight);
            store(d_scores + at, weight * (load(d_scores + at) - (by_row ? splat(delta[row]) : load(delta + column))));
        }
    }
}

#endif
