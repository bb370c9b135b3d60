/* Cuts the attention of a batch of decoding sequences into items of similar size. */
#ifndef GK_BATCH_H
#define GK_BATCH_H

#include "cache.h"

/* Adjacent rows with one parent. */
typedef struct {
    int32_t first, count;    /* rows */
    int32_t pages_at, depth; /* the pages of its ancestors */
    int32_t common;          /* of those, with the group before */
    int32_t unread;          /* the first of them that each row reads itself */
} gk_group;

/* Groups that have their pages before `from` read already. */
typedef struct {
    int32_t first, end, from;
} gk_branch;

/* Keys that follow each other in `pages`, and that these rows all attend to. */
typedef struct {
    int32_t first, count, pages_at, keys;
    int32_t position; /* of the first key */
} gk_stretch;

/* Host copies of what gk_decode_attention_params points to. Starts zeroed, and may be planned again. */
typedef struct {
    GK_ARRAY(gk_row) rows;
    GK_ARRAY(gk_attention_item) items;
    GK_ARRAY(int32_t) pages;
    int32_t parts;       /* of the rows that have more than one */
    int32_t longest;     /* keys that a row may have while the plan holds */
    bool narrow;         /* no item has over GK_NARROW_QUERIES queries */
    int64_t prompt_keys; /* that the items read, for each KV head */

    GK_ARRAY(int32_t) ends; /* for an ancestor's page in `pages`, the keys up to its end */
    GK_ARRAY(gk_group) groups;
    GK_ARRAY(gk_branch) branches;
    GK_ARRAY(gk_stretch) stretches;
} gk_batch;

/* The plan holds while the sequences grow within the pages that they have now. Adjacent rows whose ancestors begin with
 * the same pages read those together. Rows come out live, with `token` and `id` zero. */
gk_status gk_batch_plan(gk_context *ctx, gk_batch *batch, gk_sequence *const *sequences, int32_t count, int32_t q_heads,
                        int32_t kv_heads, int32_t head_dim);
void gk_batch_destroy(gk_batch *batch);

static inline size_t gk_partial_bytes(const gk_batch *batch, int32_t q_heads, int32_t head_dim) {
    return (size_t)batch->parts * (size_t)q_heads * (size_t)(head_dim + GK_PARTIAL_TAIL) * sizeof(float);
}

#endif
