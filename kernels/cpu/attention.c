/* Attention's block steps, as calls to the inner loops. attention.h describes the layout. */
#include "attention.h"

#include <float.h>
#include <math.h>

void gk_hold(const gk_tile *tile, gk_head_columns *to, gk_head_rows *from) {
    for (int64_t i = tile->held; i < tile->columns; i++) memset(from->at[i], 0, (size_t)tile->head_dim * sizeof(float));
    gk_transpose((float *)to, GK_COLUMN_PITCH, (const float *)from, GK_ROW_PITCH, tile->columns, tile->head_dim);
}

void gk_release(const gk_tile *tile, gk_head_rows *to, const gk_head_columns *from) {
    gk_transpose((float *)to, GK_ROW_PITCH, (const float *)from, GK_COLUMN_PITCH, tile->head_dim, tile->held);
}

void gk_clear(const gk_tile *tile, gk_head_columns *sums) {
    for (int64_t i = 0; i < tile->head_dim; i++) memset(sums->at[i], 0, (size_t)tile->columns * sizeof(float));
}

void gk_dot_rows(const gk_tile *tile, gk_scores *scores, const gk_head_rows *rows, int64_t count,
                 const gk_head_columns *held, float scale) {
    tile->simd->multiply(&(gk_product){
        .c = (float *)scores,
        .a = (const float *)rows,
        .b = (const float *)held,
        .c_stride = GK_COLUMN_PITCH,
        .a_stride = GK_ROW_PITCH,
        .a_step = 1,
        .b_stride = GK_COLUMN_PITCH,
        .m = count,
        .n = tile->columns,
        .k = tile->head_dim,
        .scale = scale,
    });
}

void gk_sum_rows(const gk_tile *tile, gk_head_columns *sums, const gk_head_rows *rows, int64_t count,
                 const gk_scores *weights, float scale) {
    tile->simd->multiply(&(gk_product){
        .c = (float *)sums,
        .a = (const float *)rows,
        .b = (const float *)weights,
        .c_stride = GK_COLUMN_PITCH,
        .a_stride = 1,
        .a_step = GK_ROW_PITCH,
        .b_stride = GK_COLUMN_PITCH,
        .m = tile->head_dim,
        .n = tile->columns,
        .k = count,
        .scale = scale,
        .add = true,
    });
}

void gk_attention_begin(const gk_tile *tile, gk_attention *state, gk_head_rows *queries) {
    gk_hold(tile, &state->queries, queries);
    gk_clear(tile, &state->sums);
    for (int64_t i = 0; i < tile->columns; i++) {
        state->peak[i] = -FLT_MAX; /* finite, so that a masked score minus it is not NaN */
        state->mass[i] = 0;
    }
}

void gk_attention_step(const gk_tile *tile, gk_attention *state, int64_t count) {
    gk_block scores = gk_score_block(tile, &state->scores, count);
    gk_block sums = {(float *)&state->sums, tile->head_dim, tile->columns, GK_COLUMN_PITCH};
    tile->simd->softmax_step(&scores, &sums, state->peak, state->mass);
    gk_sum_rows(tile, &state->sums, &state->values, count, &state->scores, 1);
}

void gk_attention_end(const gk_tile *tile, gk_head_rows *out, float *lse, const gk_attention *state) {
    gk_release(tile, out, &state->sums);
    for (int64_t query = 0; query < tile->held; query++) {
        float inv_mass = 1 / state->mass[query];
        for (int64_t i = 0; i < tile->head_dim; i++) out->at[query][i] *= inv_mass;
        lse[query] = state->peak[query] + logf(state->mass[query]);
    }
}
