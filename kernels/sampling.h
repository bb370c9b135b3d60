/* The sampling rule, shared by the back ends so that a seed means the same on each.
 *
 * 1. A token's score is its logit after the bias, the repetition penalty and the ban on an early EOS.
 * 2. Top-k, top-p and min-p each keep the tokens up to some depth below the best score (gk_depth).
 *    Ties stay. Top-p weighs only what top-k kept.
 * 3. A draw inverts two running sums of exp(score / temperature), in token order: one finds a tile of
 *    GK_SUM_TILE tokens, and one a token in it. Greedy takes the first best score.
 * 4. Top-p without top-k first makes GK_PROPOSALS draws among all tokens, and takes the first that is kept.
 *    Only if none is does it draw among the kept. This is exact, and a GPU then seldom needs the depth. */
#ifndef GK_SAMPLING_H
#define GK_SAMPLING_H

#include "kernels.h"
#include "noise.h"

#include <math.h>

enum { GK_PROPOSALS = 4 }; /* at top-p 0.95, all of them fail once in 160,000 tokens */

/* Two uniform fractions of 2^64. */
typedef struct {
    uint64_t tile, token;
} gk_noise;

/* Draw 0 is among the kept tokens, and the proposals count from 1. */
GK_RULE gk_noise gk_noise_of(uint64_t seed, const gk_row *row, uint32_t draw) {
    const gk_bits bits = gk_philox(seed, draw, 0, (uint32_t)row->own, (uint32_t)row->id);
    gk_noise noise = {bits.first, bits.second};
    return noise;
}

/* A draw takes the first index at which the running sum is above this. */
GK_RULE uint64_t gk_share(uint64_t total, uint64_t fraction) { return (uint64_t)((__uint128_t)total * fraction >> 64); }

GK_RULE bool gk_truncates(const gk_sampling *s) {
    return s->temperature > 0 && (s->top_k > 0 || s->top_p < 1 || s->min_p > 0);
}

GK_RULE bool gk_proposes(const gk_sampling *s) { return s->temperature > 0 && s->top_k == 0 && s->top_p < 1; }

GK_RULE bool gk_is_plain(const gk_sampling *s) { return !gk_truncates(s) && !s->seen; }

/* How many of the EOS tokens the row may not draw yet: all or none. */
GK_RULE int32_t gk_banned(const gk_sampling *s, const gk_row *row) {
    return row->own < s->min_new_tokens ? s->eos_count : 0;
}

/* Whether the tile of this token has a bias. */
GK_RULE bool gk_is_biased(const gk_bias *bias, uint32_t token) {
    return bias->lines && bias->lines[token / GK_SUM_TILE] >= 0;
}

GK_RULE float gk_bias_of(const gk_bias *bias, uint32_t token) {
    return bias->values[(uint32_t)bias->lines[token / GK_SUM_TILE] * GK_SUM_TILE + token % GK_SUM_TILE];
}

/* The score of a token that the row has seen. */
GK_RULE float gk_penalized(const gk_sampling *s, float logit) {
    return logit < 0 ? logit * s->repetition_penalty : logit / s->repetition_penalty;
}

/* `nats` below the best score, in fixed point. Past 64 nats a token has no mass anyway. */
GK_RULE uint32_t gk_depth(float nats) { return nats < 64.0F ? (uint32_t)(nats * 0x1p26F) : UINT32_MAX; }

/* The least nats of a depth that gk_depth gave. */
GK_RULE float gk_nats_at(uint32_t depth) { return (float)depth * 0x1p-26F; }

GK_RULE uint32_t gk_min_p_depth(const gk_sampling *s) { return s->min_p > 0 ? gk_depth(-logf(s->min_p)) : UINT32_MAX; }

/* A sum of exp(-nats) in fixed point, where the order of further sums doesn't matter and a long tail isn't lost.
 * That of a whole vocabulary stays below 2^64. */
GK_RULE uint64_t gk_mass(int32_t vocab, float weight) {
    return (uint64_t)(weight * (vocab < 1 << 24 ? 0x1p40F : 0x1p33F));
}

/* Top-p keeps a token if those above it weigh less than this. */
GK_RULE uint64_t gk_nucleus(const gk_sampling *s, uint64_t total) {
    return (uint64_t)fmax(ceil((double)total * s->top_p), 1.0);
}

/* `row` is the caller's copy of row `index`. */
GK_RULE void gk_advance_row(const gk_sample_params *p, const gk_sampling *s, int32_t index, gk_row row, gk_draw draw,
                            bool is_eos) {
    p->draws[(int64_t)index * GK_BURST + row.own % GK_BURST] = draw;
    if (s->seen) s->seen[draw.token / 32] |= 1U << (draw.token % 32);
    row.token = draw.token;
    row.own++;
    if (is_eos) {
        row.state = GK_ROW_EOS;
    } else if (row.own >= s->max_new_tokens) {
        row.state = GK_ROW_FULL;
    }
    p->rows[index] = row;
}

#endif
