/* What the training pass is given: a layer's parameters where their owner keeps them, and the packed batch. */
#ifndef GK_PASS_H
#define GK_PASS_H

#include "engine/base.h"
#include "engine/segments.h"
#include "training.h"

typedef struct {
    gk_values values; /* NULL where a layer has no such parameter */
    void *gradient;   /* of the same type, which backward overwrites; NULL if none is wanted */
} gk_parameter;

typedef struct {
    gk_parameter weight, bias; /* [n, k] and [n] */
    int32_t n;
    gk_quantised quantised; /* then no matrix of its projection is wide, and it has no gradient */
} gk_trained_matrix;

/* Adds scale * dropout(x) a^T b^T to the n outputs from `first` on. */
typedef struct {
    gk_parameter a, b; /* [rank, k] and [n, rank] */
    int32_t first, n, rank;
    int32_t column; /* where it starts among the projection's ranks, each padded to GK_WIDTH_STEP */
    float scale, dropout;
} gk_adapter;

/* Matrices that take the same input, and whose outputs lie side by side. */
typedef struct {
    const char *name;
    gk_trained_matrix matrices[3];
    gk_adapter adapters[GK_MOST_ADAPTERS];
    int32_t count, adapter_count;
    int32_t n, k, rank; /* of them all */
    uint32_t stream;    /* of its first adapter's dropout; the others follow */
} gk_trained_projection;

/* As gk_block. */
typedef struct {
    gk_parameter gain, after; /* with the second, residual_scale is 1 */
    gk_trained_projection in, out;
    float eps, after_eps, residual_scale;
} gk_trained_block;

typedef struct {
    gk_trained_block attention, mlp; /* one is all zeros where the caller runs that block */
    gk_activation activation;
    gk_heads heads; /* without its arrays */
    gk_parameter q_gain, k_gain;
    float scale;
    bool keeps_mixed; /* the gate's output, which backward otherwise makes again */
} gk_trained_layer;

static inline bool gk_attends(const gk_trained_layer *layer) { return layer->attention.in.count > 0; }
static inline bool gk_has_mlp(const gk_trained_layer *layer) { return layer->mlp.in.count > 0; }
static inline bool gk_gates_output(const gk_trained_layer *layer) {
    return layer->heads.q_step > layer->heads.head_dim;
}

typedef struct {
    gk_context *ctx;
    const int64_t *positions; /* [tokens] */
    const int64_t *seed;      /* [1], or NULL with no dropout */
    gk_placed_plan forward_plan, backward_plan;
    int32_t tokens, width;
    gk_dtype dtype;
} gk_pass;

/* A block of memory that is handed out in order. With a base of 0 it only measures. */
typedef struct {
    uintptr_t base;
    size_t bytes;
} gk_room;

static inline void *gk_take(gk_room *room, int64_t elements, size_t element_bytes) {
    const size_t offset = gk_carve(&room->bytes, (size_t)elements * element_bytes);
    return (void *)(room->base + offset); /* NOLINT(performance-no-int-to-ptr) */
}

/* Room for `columns` values of the pass's dtype for each token. */
static inline void *gk_take_rows(gk_room *room, const gk_pass *pass, int64_t columns) {
    return gk_take(room, pass->tokens * columns, gk_dtype_size(pass->dtype));
}

#endif
