/* The training head: a target's log-prob and the entropy from a row of logits, and their gradient.
 * A task is a row. Bound by the exponential, once the first pass has brought the row into cache. */
#include "cpu.h"

#include <math.h>

enum { PIECE = 2048 }; /* gradients held in fp32 before rounding: 8 KB, which stays in L1 */

static bool in_vocabulary(const gk_logprob_params *p, int64_t target) { return target >= 0 && target < p->vocab; }

static void forward_row(const gk_worker *worker, const void *job, int64_t row) {
    const gk_logprob_params *p = job;
    const float *logits = p->logits + row * p->vocab;
    const int64_t target = p->targets[row];
    float peak = worker->simd->peak(logits, p->vocab);
    gk_exp_sums sums = worker->simd->exp_sums(logits, p->vocab, peak, p->inv_temperature);
    double log_mass = log(sums.mass), scale = p->inv_temperature;

    p->lse[row] = (float)(peak * scale + log_mass);
    p->logprob[row] = in_vocabulary(p, target) ? (float)(((double)logits[target] - peak) * scale - log_mass) : NAN;
    if (p->entropy) p->entropy[row] = (float)(log_mass - sums.moment / sums.mass);
}

/* d_logits = inv_temperature * (d_logprob * (is target - p) - d_entropy * p * (log p + entropy)). */
static void backward_row(const gk_worker *worker, const void *job, int64_t row) {
    const gk_logprob_params *p = job;
    const int64_t target = p->targets[row];
    float at_target = in_vocabulary(p, target) ? p->inv_temperature * p->d_logprob[row] : NAN;
    float slope = p->d_entropy ? -p->inv_temperature * p->d_entropy[row] : 0;
    float offset = (p->d_entropy ? slope * p->entropy[row] : 0) - at_target;

    float *piece = worker->workspace;
    for (int64_t first = 0; first < p->vocab; first += PIECE) {
        int64_t count = gk_min(PIECE, p->vocab - first), at = row * p->vocab + first;
        worker->simd->softmax_gradient(piece, p->logits + at, count, p->inv_temperature, p->lse[row], offset, slope);
        if (target >= first && target < first + count) piece[target - first] += at_target;
        worker->simd->narrow(gk_at(p->d_logits, at, p->dtype), piece, count, p->dtype);
    }
}

gk_status gk_cpu_logprob_forward(gk_context *ctx, const gk_logprob_params *p) {
    return gk_parallel(ctx, forward_row, p, p->rows, 0);
}

gk_status gk_cpu_logprob_backward(gk_context *ctx, const gk_logprob_params *p) {
    return gk_parallel(ctx, backward_row, p, p->rows, PIECE * sizeof(float));
}
