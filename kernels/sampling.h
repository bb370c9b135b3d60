/* The sampling rule, shared by the back ends so that a seed means the same on each.
 *
 * 1. A token's score is its logit after the repetition penalty and the ban on an early EOS.
 * 2. Top-k, top-p and min-p each keep the tokens up to some depth below the best score (gk_depth).
 *    Ties stay. Top-p weighs only what top-k kept.
 * 3. A two-level Gumbel-max draw: a chunk of GK_CHUNK tokens wins by its kept mass,
 *    log(sum exp((score - best) / temperature)) + noise, then a token wins inside it by
 *    (score - best) / temperature + noise. This is exact, and needs noise for one chunk only.
 *    Greedy takes the first best score. */
#ifndef GK_SAMPLING_H
#define GK_SAMPLING_H

#include "kernels.h"

#include <math.h>

#ifdef __CUDACC__
#define GK_RULE static inline __host__ __device__
#else
#define GK_RULE static inline
#endif

enum { GK_CHUNK = 4096 };
typedef enum { GK_NOISE_CHUNK, GK_NOISE_TOKEN } gk_noise_level;

/* Philox-4x32-10 (Salmon et al., 2011): 32 bits for each of the indices 4 * quad ... 4 * quad + 3. */
GK_RULE void gk_noise(uint32_t bits[4], uint64_t seed, const gk_row *row, gk_noise_level level, uint32_t quad) {
    uint32_t a = quad, b = (uint32_t)level, c = (uint32_t)row->own, d = (uint32_t)row->id;
    uint32_t key0 = (uint32_t)seed, key1 = (uint32_t)(seed >> 32);
    for (int round = 0; round < 10; round++, key0 += 0x9E3779B9U, key1 += 0xBB67AE85U) {
        uint64_t left = (uint64_t)a * 0xD2511F53U, right = (uint64_t)c * 0xCD9E8D57U;
        a = (uint32_t)(right >> 32) ^ b ^ key0;
        b = (uint32_t)right;
        c = (uint32_t)(left >> 32) ^ d ^ key1;
        d = (uint32_t)left;
    }
    bits[0] = a, bits[1] = b, bits[2] = c, bits[3] = d;
}

/* Small `bits` give the large values, where fp32 is dense, so all 32 bits reach the tail. */
GK_RULE float gk_gumbel(uint32_t bits) {
    float uniform = fminf(((float)bits + 0.5F) * 0x1p-32F, 1.0F - 0x1p-24F);
    return -logf(-log1pf(-uniform));
}

GK_RULE float gk_inv_temperature(const gk_sampling *s) { return s->temperature > 0 ? 1.0F / s->temperature : 1.0F; }

GK_RULE bool gk_truncates(const gk_sampling *s) {
    return s->temperature > 0 && (s->top_k > 0 || s->top_p < 1 || s->min_p > 0);
}

GK_RULE bool gk_is_eos(const gk_sample_params *p, int32_t token) {
    bool found = false;
    for (int32_t i = 0; i < p->eos_count; i++) found |= p->eos[i] == token;
    return found;
}

GK_RULE uint32_t *gk_seen_word(const gk_sample_params *p, const gk_row *row, int32_t token) {
    return p->seen + (int64_t)row->seat * ((p->vocab + 31) / 32) + token / 32;
}

/* False when every score of this row is just its logit. */
GK_RULE bool gk_rescored(const gk_sample_params *p, const gk_row *row) {
    return p->seen || (row->own < p->sampling.min_new_tokens && p->eos_count > 0);
}

GK_RULE float gk_score(const gk_sample_params *p, const gk_row *row, int32_t token, float logit) {
    float penalty = p->sampling.repetition_penalty;
    if (row->own < p->sampling.min_new_tokens && gk_is_eos(p, token)) return -INFINITY;
    if (p->seen && (*gk_seen_word(p, row, token) >> (token % 32) & 1))
        return logit < 0 ? logit * penalty : logit / penalty;
    return logit;
}

/* `nats` below the best score, in fixed point. Past 64 nats the noise can't lift a token anyway. */
GK_RULE uint32_t gk_depth(float nats) { return nats < 64.0F ? (uint32_t)(nats * 0x1p26F) : UINT32_MAX; }

/* The weight that top-p adds up. Integers, so that the order of the sum doesn't matter. */
GK_RULE uint64_t gk_mass(float nats) { return (uint64_t)(expf(-nats) * 0x1p40F); }

GK_RULE void gk_advance_row(const gk_sample_params *p, int32_t index, int32_t token, float logprob) {
    gk_row *row = &p->rows[index];
    gk_draw *draw = &p->draws[(int64_t)index * GK_BURST + row->own % GK_BURST];
    draw->token = token;
    draw->logprob = logprob;
    if (p->seen) *gk_seen_word(p, row, token) |= 1U << (token % 32);
    row->token = token;
    row->own++;
    if (gk_is_eos(p, token)) {
        row->state = GK_ROW_EOS;
    } else if (row->own >= p->sampling.max_new_tokens) {
        row->state = GK_ROW_FULL;
    }
}

#endif
