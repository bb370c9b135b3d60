/* The part of the contract for a mixture of experts. A **pair** is a token and one of its choices, numbered
 * token * top_k + choice. */
#ifndef GK_EXPERTS_H
#define GK_EXPERTS_H

#include "kernels.h"

enum { GK_MOST_EXPERTS = 512, GK_MOST_CHOICES = 32 };

/* What the router leaves for the other ops. */
typedef struct {
    int32_t *experts; /* [pairs]: -1 for a row that is not live */
    float *weights;   /* [tokens, top_k + 1]: the last is the shared expert's */
    int32_t *order;   /* [pairs]: those that have an expert, by expert and then by number */
    int32_t *starts;  /* [count + 1]: of each expert's in `order` */
    int32_t tokens, top_k, count;
} gk_routes;

/* Each token takes the experts of its highest logits, the highest first and the lower number on a tie. Their weights
 * are the softmax over them alone, or over all. */
typedef struct gk_route_params {
    gk_routes routes;
    const void
        *logits; /* [tokens, stride]. A column past the experts' is the shared one's, whose weight is its sigmoid */
    int32_t stride;
    bool normalises;
    /* In decode, else NULL. The choices also go to the line `own` % GK_BURST of the row's ring. */
    const gk_row *rows;
    int16_t *rings; /* [tokens, GK_BURST, ring_width], from this layer's column on */
    int32_t ring_width;
    gk_dtype dtype;
} gk_route_params;

/* Each pair's x W^T + low adapter^T with its expert's matrices. Experts with no pair are not read. */
typedef struct gk_grouped_params {
    gk_routes routes;
    void *out;           /* [pairs, n] */
    const void *x;       /* [pairs, k], or [tokens, k] if by_token */
    const void *weights; /* [count, n, k], or if gated [count, 2 (gate, up), n, k] */
    const void *low;     /* [pairs, rank] */
    const void *adapter; /* as `weights`, with rank for k */
    void *scratch;       /* as that of a product of all the tokens */
    int32_t n, k, rank;
    bool by_token, gated;
    gk_activation activation;
    gk_dtype dtype;
} gk_grouped_params;

/* residual += each token's outputs, by their weights. */
typedef struct gk_combine_params {
    gk_routes routes;
    float *residual;     /* [tokens, width] */
    const void *outputs; /* [pairs, width] */
    const void *shared;  /* [tokens, width], or NULL */
    int32_t width;
    gk_dtype dtype;
} gk_combine_params;

GK_RULE int16_t *gk_ring_line(const gk_route_params *p, int64_t token) {
    return p->rings + (token * GK_BURST + p->rows[token].own % GK_BURST) * p->ring_width;
}

#endif
