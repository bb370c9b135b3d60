/* The blocks that decode and DualKV attention are built from, all in fp32.
 *
 * A task holds up to GK_SIDE heads as the columns of a matrix, across vector lanes, and streams the
 * other side past them as rows, GK_SIDE at a time. Only the held side is transposed, once, and with
 * queries held the softmax runs down the columns with no sum across lanes. */
#ifndef GK_CPU_ATTENTION_H
#define GK_CPU_ATTENTION_H

#include "cpu.h"

enum {
    GK_SIDE = GK_TILE_QUERIES,
    GK_PITCH_PAD = GK_CACHE_LINE / sizeof(float), /* a power-of-two pitch would use few of the L1 sets */
    GK_ROW_PITCH = GK_MAX_HEAD_DIM + GK_PITCH_PAD,
    GK_COLUMN_PITCH = GK_SIDE + GK_PITCH_PAD,
};

typedef struct {
    float at[GK_SIDE][GK_ROW_PITCH];
} gk_head_rows;

typedef struct {
    float at[GK_MAX_HEAD_DIM][GK_COLUMN_PITCH];
} gk_head_columns;

typedef struct {
    float at[GK_SIDE][GK_COLUMN_PITCH];
} gk_scores;

typedef struct {
    const gk_simd *simd;
    int64_t head_dim;
    int64_t held;    /* heads held */
    int64_t columns; /* that, rounded up to whole vectors */
} gk_tile;

static inline gk_tile gk_tile_of(const gk_simd *simd, int64_t head_dim, int64_t held) {
    return (gk_tile){.simd = simd, .head_dim = head_dim, .held = held, .columns = gk_round_up(held, simd->lanes)};
}

/* Turns the held heads from rows into columns, padded with zeros, and back. */
void gk_hold(const gk_tile *tile, gk_head_columns *to, gk_head_rows *from);
void gk_release(const gk_tile *tile, gk_head_rows *to, const gk_head_columns *from);
void gk_clear(const gk_tile *tile, gk_head_columns *sums);

/* scores = scale * rows held, for `count` rows. */
void gk_dot_rows(const gk_tile *tile, gk_scores *scores, const gk_head_rows *rows, int64_t count,
                 const gk_head_columns *held, float scale);
/* sums += scale * rows^T weights, for `count` rows. */
void gk_sum_rows(const gk_tile *tile, gk_head_columns *sums, const gk_head_rows *rows, int64_t count,
                 const gk_scores *weights, float scale);

static inline gk_block gk_score_block(const gk_tile *tile, gk_scores *scores, int64_t count) {
    return (gk_block){.data = (float *)scores, .rows = count, .columns = tile->columns, .stride = GK_COLUMN_PITCH};
}

/* The forward pass of the held queries, by online softmax. */
typedef struct {
    gk_head_rows keys, values;
    gk_head_columns queries, sums;
    gk_scores scores;
    float peak[GK_SIDE], mass[GK_SIDE];
} gk_attention;

/* `queries` may be the state's `keys` or `values`. */
void gk_attention_begin(const gk_tile *tile, gk_attention *state, gk_head_rows *queries);
/* Takes in `count` of the state's scores and values. */
void gk_attention_step(const gk_tile *tile, gk_attention *state, int64_t count);
/* Writes a row of `out`, which may be the state's `keys` or `values`, and an `lse` for each query.
 * A query with no key gets NaN and -inf. */
void gk_attention_end(const gk_tile *tile, gk_head_rows *out, float *lse, const gk_attention *state);

#endif
