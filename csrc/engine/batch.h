/* Cuts the attention of a batch of decoding sequences into items of similar size. */
#ifndef GK_BATCH_H
#define GK_BATCH_H

#include "cache.h"

/* Host copies of what gk_decode_attention_params points to. Starts zeroed, and may be planned again. */
typedef struct {
    GK_ARRAY(gk_row) rows;
    GK_ARRAY(gk_attention_item) items;
    GK_ARRAY(int32_t) pages;
    int32_t parts;       /* of the rows that have more than one */
    int64_t prompt_keys; /* that the items read, for each KV head */
} gk_batch;

/* The plan holds while the sequences grow within the pages that they have now. Adjacent responses to
 * one prompt form a group. Rows come out live, with `token`, `id` and `seat` zero. */
gk_status gk_batch_plan(gk_context *ctx, gk_batch *batch, gk_sequence *const *sequences, int32_t count, int32_t q_heads,
                        int32_t kv_heads);
void gk_batch_destroy(gk_batch *batch);

static inline size_t gk_partial_bytes(const gk_batch *batch, int32_t q_heads, int32_t head_dim) {
    return (size_t)batch->parts * (size_t)q_heads * (size_t)(head_dim + GK_PARTIAL_TAIL) * sizeof(float);
}

#endif
