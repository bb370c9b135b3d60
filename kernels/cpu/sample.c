/* The sampler, by the rule in sampling.h. A task is a row.
 *
 * Top-k and top-p find their depth by radix selection: three histograms, each of one digit of the
 * depths that share the digits found so far. Bound by passes over the row, which stays in cache. */
#include "cpu.h"
#include "sampling.h"

enum {
    DIGIT_BITS = 11, /* three digits cover a depth, and a histogram stays in L1 */
    DIGITS = 3,
    BINS = 1 << DIGIT_BITS,
};

/* A row's scores, as distances below the best. */
typedef struct {
    const float *scores;
    int32_t vocab;
    float best, inv_temperature;
} scored_row;

typedef struct {
    uint64_t *histogram; /* [BINS] */
    uint64_t *masses;    /* [tiles] */
    float *scores;       /* [vocab] */
    uint32_t *depths;    /* [vocab] */
} sample_workspace;

static float nats_of(const scored_row *row, int32_t token) {
    return (row->best - row->scores[token]) * row->inv_temperature;
}

static void rescore(float *scores, const float *logits, int32_t vocab, const gk_sampling *s, const gk_row *state) {
    memcpy(scores, logits, (size_t)vocab * sizeof *scores);
    for (int32_t token = 0; s->bias.lines && token < vocab; token++) {
        if (gk_is_biased(&s->bias, (uint32_t)token)) scores[token] += gk_bias_of(&s->bias, (uint32_t)token);
    }
    for (int32_t first = 0; s->seen && first < vocab; first += 32) {
        for (uint32_t bits = s->seen[first / 32]; bits; bits &= bits - 1) {
            int32_t token = first + __builtin_ctz(bits);
            scores[token] = gk_penalized(s, scores[token]);
        }
    }
    for (int32_t i = 0; i < gk_banned(s, state); i++) {
        if (s->eos[i] >= 0 && s->eos[i] < vocab) scores[s->eos[i]] = -INFINITY;
    }
}

typedef enum { TOP_K, TOP_P } truncation;

/* The first depth at which the tokens no deeper than `limit` are top-k's number, or top-p's share of their mass. */
static uint32_t select_depth(const sample_workspace *space, const scored_row *row, const gk_sampling *s, uint32_t limit,
                             truncation by) {
    uint64_t wanted = (uint64_t)s->top_k, prefix = 0, *histogram = space->histogram;
    for (int digit = DIGITS - 1; digit >= 0; digit--) {
        int shift = digit * DIGIT_BITS;
        uint64_t total = 0;
        memset(histogram, 0, BINS * sizeof *histogram);
        for (int32_t token = 0; token < row->vocab; token++) {
            uint64_t high = space->depths[token] >> shift;
            if (high >> DIGIT_BITS != prefix || space->depths[token] > limit) continue;
            uint64_t weight = by == TOP_P ? gk_mass(row->vocab, expf(-nats_of(row, token))) : 1;
            histogram[high % BINS] += weight;
            total += weight;
        }
        if (by == TOP_P && digit == DIGITS - 1) wanted = gk_nucleus(s, total);
        if (wanted > total) return limit;

        uint64_t bin = 0;
        for (; histogram[bin] < wanted; bin++) wanted -= histogram[bin];
        prefix = prefix << DIGIT_BITS | bin;
    }
    return (uint32_t)prefix;
}

/* The depth down to which top-k, top-p and min-p keep the tokens. Leaves each token's in the workspace. */
static uint32_t find_cutoff(const sample_workspace *space, const scored_row *row, const gk_sampling *s) {
    for (int32_t token = 0; token < row->vocab; token++) space->depths[token] = gk_depth(nats_of(row, token));
    uint32_t limit = UINT32_MAX;
    if (s->top_k > 0 && s->top_k < row->vocab) limit = select_depth(space, row, s, limit, TOP_K);
    if (s->top_p < 1) limit = select_depth(space, row, s, limit, TOP_P);
    return (uint32_t)gk_min(limit, gk_min_p_depth(s));
}

static void weigh_tiles(uint64_t *masses, const gk_simd *simd, const scored_row *row) {
    for (int64_t first = 0; first < row->vocab; first += GK_SUM_TILE) {
        int64_t count = gk_min(GK_SUM_TILE, row->vocab - first);
        *masses++ = gk_mass(row->vocab,
                            (float)simd->exp_sums(row->scores + first, count, row->best, row->inv_temperature).mass);
    }
}

static int32_t pick(const uint64_t *masses, int64_t count, uint64_t fraction) {
    uint64_t total = 0;
    for (int64_t i = 0; i < count; i++) total += masses[i];
    int32_t index = 0;
    for (uint64_t rest = gk_share(total, fraction); index < count - 1 && rest >= masses[index]; index++)
        rest -= masses[index];
    return index;
}

static int32_t draw(const gk_simd *simd, const uint64_t *tile_masses, const scored_row *row, gk_noise noise) {
    int32_t first = pick(tile_masses, gk_ceil_div(row->vocab, GK_SUM_TILE), noise.tile) * GK_SUM_TILE;
    int64_t count = gk_min(GK_SUM_TILE, row->vocab - first);
    const float *scores = row->scores + first, top = simd->peak(scores, count);
    uint64_t masses[GK_SUM_TILE];
    for (int64_t i = 0; i < count; i++) masses[i] = gk_mass(row->vocab, expf((scores[i] - top) * row->inv_temperature));
    return first + pick(masses, count, noise.token);
}

static int32_t draw_kept(const gk_simd *simd, const sample_workspace *space, const gk_sampling *s, const gk_row *state,
                         scored_row row) {
    if (gk_truncates(s)) {
        uint32_t cutoff = find_cutoff(space, &row, s);
        if (gk_proposes(s)) {
            weigh_tiles(space->masses, simd, &row);
            for (uint32_t proposal = 1; proposal <= GK_PROPOSALS; proposal++) {
                int32_t token = draw(simd, space->masses, &row, gk_noise_of(s->seed, state, proposal));
                if (space->depths[token] <= cutoff) return token;
            }
        }
        for (int32_t token = 0; token < row.vocab; token++)
            space->scores[token] = space->depths[token] <= cutoff ? row.scores[token] : -INFINITY;
        row.scores = space->scores;
    }
    weigh_tiles(space->masses, simd, &row);
    return draw(simd, space->masses, &row, gk_noise_of(s->seed, state, 0));
}

static int32_t first_best(const scored_row *row) {
    int32_t token = 0;
    while (row->scores[token] != row->best) token++;
    return token;
}

static bool is_eos(const gk_sampling *s, int32_t token) {
    bool found = false;
    for (int32_t i = 0; i < s->eos_count; i++) found |= s->eos[i] == token;
    return found;
}

static void sample_row(const gk_worker *worker, const void *job, int64_t index) {
    const gk_sample_params *p = job;
    const gk_sampling *s = &p->samplings[index];
    const gk_simd *simd = worker->simd;
    gk_row *state = &p->rows[index];
    if (state->state != GK_ROW_LIVE) return;

    sample_workspace space = {.histogram = worker->workspace};
    space.masses = space.histogram + BINS;
    space.scores = (float *)(space.masses + gk_ceil_div(p->vocab, GK_SUM_TILE));
    space.depths = (uint32_t *)(space.scores + p->vocab);

    const float *logits = p->logits + index * p->vocab;
    const float peak = simd->peak(logits, p->vocab), inv_temperature = s->inv_temperature;
    scored_row row = {.scores = logits, .vocab = p->vocab, .best = peak, .inv_temperature = inv_temperature};
    if (s->seen || s->bias.lines || gk_banned(s, state) > 0) {
        rescore(space.scores, logits, p->vocab, s, state);
        row.scores = space.scores;
        row.best = simd->peak(row.scores, p->vocab);
    }
    if (!isfinite(peak) || !isfinite(row.best)) {
        state->state = GK_ROW_NOT_FINITE;
        return;
    }

    int32_t token = s->temperature > 0 ? draw_kept(simd, &space, s, state, row) : first_best(&row);
    double mass = simd->exp_sums(logits, p->vocab, peak, inv_temperature).mass;
    float logprob = (logits[token] - peak) * inv_temperature - (float)log(mass);
    gk_advance_row(p, s, (int32_t)index, *state, (gk_draw){token, logprob}, is_eos(s, token));
}

gk_status gk_cpu_sample(gk_context *ctx, const gk_sample_params *p) {
    size_t bytes = (size_t)(BINS + gk_ceil_div(p->vocab, GK_SUM_TILE)) * sizeof(uint64_t) +
                   (size_t)p->vocab * (sizeof(float) + sizeof(uint32_t));
    return gk_parallel(ctx, sample_row, p, p->row_count, bytes);
}
