/* The sampler, by the rule in sampling.h. A task is a row.
 *
 * Top-k and top-p find their depth by radix selection: three histograms, each of one digit of the
 * depths that share the digits found so far. Bound by passes over the row, which stays in cache. */
#include "cpu.h"
#include "sampling.h"

#include <float.h>

enum {
    DIGIT_BITS = 11, /* three digits cover a depth, and a histogram stays in L1 */
    DIGITS = 3,
    BINS = 1 << DIGIT_BITS,
    NOISE_QUAD = 4, /* indices that one gk_noise call serves */
};

/* A row's scores, as distances below the best. */
typedef struct {
    const float *scores;
    int32_t vocab;
    float best, inv_temperature;
} scored_row;

typedef struct {
    uint64_t histogram[BINS];
    float scores[]; /* [vocab], then as many depths */
} sample_workspace;

static float nats_of(const scored_row *row, int32_t token) {
    return (row->best - row->scores[token]) * row->inv_temperature;
}

typedef enum { BY_COUNT, BY_MASS } weighing;

/* The first depth at which the tokens no deeper than `limit` add up to `goal`: a number of tokens,
 * or a share of their whole mass. */
static uint32_t select_depth(uint64_t *histogram, const scored_row *row, const uint32_t *depths, uint32_t limit,
                             weighing by, double goal) {
    uint64_t wanted = (uint64_t)goal, prefix = 0;
    for (int digit = DIGITS - 1; digit >= 0; digit--) {
        int shift = digit * DIGIT_BITS;
        uint64_t total = 0;
        memset(histogram, 0, BINS * sizeof *histogram);
        for (int32_t token = 0; token < row->vocab; token++) {
            uint64_t high = depths[token] >> shift;
            if (high >> DIGIT_BITS != prefix || depths[token] > limit) continue;
            uint64_t weight = by == BY_MASS ? gk_mass(nats_of(row, token)) : 1;
            histogram[high % BINS] += weight;
            total += weight;
        }
        if (by == BY_MASS && digit == DIGITS - 1) wanted = (uint64_t)ceil(goal * (double)total);
        if (wanted > total) return limit;

        uint64_t bin = 0;
        for (; histogram[bin] < wanted; bin++) wanted -= histogram[bin];
        prefix = prefix << DIGIT_BITS | bin;
    }
    return (uint32_t)prefix;
}

/* Leaves the row's scores in the workspace, with -inf for what top-k, top-p or min-p drops. */
static void truncate_row(sample_workspace *space, scored_row *row, const gk_sampling *s) {
    uint32_t *depths = (uint32_t *)(space->scores + row->vocab);
    for (int32_t token = 0; token < row->vocab; token++) depths[token] = gk_depth(nats_of(row, token));

    uint32_t limit = UINT32_MAX;
    if (s->top_k > 0 && s->top_k < row->vocab)
        limit = select_depth(space->histogram, row, depths, limit, BY_COUNT, s->top_k);
    if (s->top_p < 1) limit = select_depth(space->histogram, row, depths, limit, BY_MASS, s->top_p);
    if (s->min_p > 0) limit = (uint32_t)gk_min(limit, gk_depth(-logf(s->min_p)));

    for (int32_t token = 0; token < row->vocab; token++)
        space->scores[token] = depths[token] <= limit ? row->scores[token] : -INFINITY;
    row->scores = space->scores;
}

/* A Gumbel-max draw over indices that arrive in rising order. */
typedef struct {
    const gk_row *row;
    uint64_t seed;
    gk_noise_level level;
    int32_t quad; /* whose noise is in `bits` */
    uint32_t bits[NOISE_QUAD];
    int32_t winner;
    float lead;
} race;

static race race_begin(const gk_sample_params *p, const gk_row *row, gk_noise_level level) {
    return (race){.row = row, .seed = p->sampling.seed, .level = level, .quad = -1, .lead = -INFINITY};
}

static void race_enter(race *r, int32_t index, float log_weight) {
    if (log_weight == -INFINITY) return;
    if (r->quad != index / NOISE_QUAD) {
        r->quad = index / NOISE_QUAD;
        gk_noise(r->bits, r->seed, r->row, r->level, (uint32_t)r->quad);
    }
    /* The noise is below -ln(uniform), which the leading zeros bound. That spares nearly every logarithm. */
    const float above_ln2 = 0.7F;
    uint32_t bits = r->bits[index % NOISE_QUAD];
    if (log_weight + above_ln2 * (float)(__builtin_clz(bits | 1) + 2) < r->lead) return;
    float value = log_weight + gk_gumbel(bits);
    if (value > r->lead) {
        r->lead = value;
        r->winner = index;
    }
}

static int32_t draw_token(const gk_simd *simd, const gk_sample_params *p, const gk_row *state, const scored_row *row) {
    race chunks = race_begin(p, state, GK_NOISE_CHUNK);
    for (int64_t first = 0; first < row->vocab; first += GK_CHUNK) {
        int64_t count = gk_min(GK_CHUNK, row->vocab - first);
        double mass = simd->exp_sums(row->scores + first, count, row->best, row->inv_temperature).mass;
        race_enter(&chunks, (int32_t)(first / GK_CHUNK), (float)log(mass));
    }
    race tokens = race_begin(p, state, GK_NOISE_TOKEN);
    int32_t first = chunks.winner * GK_CHUNK, end = first + (int32_t)gk_min(GK_CHUNK, row->vocab - first);
    for (int32_t token = first; token < end; token++) race_enter(&tokens, token, -nats_of(row, token));
    return tokens.winner;
}

static int32_t first_best(const scored_row *row) {
    int32_t token = 0;
    while (row->scores[token] != row->best) token++;
    return token;
}

static void sample_row(const gk_worker *worker, const void *job, int64_t index) {
    const gk_sample_params *p = job;
    const gk_sampling *s = &p->sampling;
    const gk_simd *simd = worker->simd;
    sample_workspace *space = worker->workspace;
    gk_row *state = &p->rows[index];
    if (state->state != GK_ROW_LIVE) return;

    const float *logits = p->logits + index * p->vocab;
    const float peak = simd->peak(logits, p->vocab);
    /* A subnormal temperature has an infinite inverse, which would make the best token's 0 nats NaN. */
    const float inv_temperature = fminf(gk_inv_temperature(s), FLT_MAX);
    scored_row row = {.scores = logits, .vocab = p->vocab, .best = peak, .inv_temperature = inv_temperature};
    if (gk_rescored(p, state)) {
        for (int32_t token = 0; token < p->vocab; token++)
            space->scores[token] = gk_score(p, state, token, logits[token]);
        row.scores = space->scores;
        row.best = simd->peak(row.scores, p->vocab);
    }
    if (!isfinite(peak) || !isfinite(row.best)) {
        state->state = GK_ROW_NOT_FINITE;
        return;
    }

    if (gk_truncates(s)) truncate_row(space, &row, s);
    int32_t token = s->temperature > 0 ? draw_token(simd, p, state, &row) : first_best(&row);
    double mass = simd->exp_sums(logits, p->vocab, peak, inv_temperature).mass;
    gk_advance_row(p, (int32_t)index, token, (logits[token] - peak) * inv_temperature - (float)log(mass));
}

gk_status gk_cpu_sample(gk_context *ctx, const gk_sample_params *p) {
    size_t bytes = sizeof(sample_workspace) + (size_t)p->vocab * (sizeof(float) + sizeof(uint32_t));
    return gk_parallel(ctx, sample_row, p, p->row_count, bytes);
}
