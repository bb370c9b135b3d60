/* The part of the contract that reads logits: the sampler, whose rule is in sampling.h, and the training head. */
#ifndef GK_LOGITS_H
#define GK_LOGITS_H

#include "cache_attention.h"

/* What is added to a row's logits, for the tiles of GK_SUM_TILE tokens that have any. */
typedef struct {
    const int32_t *lines; /* [tiles]: a tile's line of `values`, or -1. NULL with no bias */
    const float *values;  /* [lines, GK_SUM_TILE], finite or -inf */
} gk_bias;

/* How one row draws. */
typedef struct {
    uint64_t seed;
    float temperature; /* 0 is greedy */
    /* The model's scale of the logits over the temperature, or over 1 if greedy. The penalty commutes with that scale.
     */
    float inv_temperature;
    float top_p, min_p, repetition_penalty;
    int32_t top_k; /* 0 is off */
    int32_t min_new_tokens, max_new_tokens;
    int32_t eos_count;
    const int32_t *eos;
    uint32_t *seen; /* [(vocab + 31) / 32]: a bit for each token that the row has seen. NULL with no penalty */
    gk_bias bias;
} gk_sampling;

typedef struct {
    int32_t token;
    float logprob;
} gk_draw;

/* Draws a token for each live row and advances the row with gk_advance_row. A row whose logits hold
 * NaN or +inf, or leave nothing to draw, only gets the state GK_ROW_NOT_FINITE. */
typedef struct {
    gk_row *rows;                 /* [row_count] */
    const gk_sampling *samplings; /* [row_count], which no kernel writes */
    gk_draw *draws;               /* [row_count, GK_BURST]: a ring indexed by `own` */
    const float *logits;          /* [row_count, vocab] */
    gk_tile_sum *tile_sums;       /* [row_count, ceil(vocab / GK_SUM_TILE)], which the sampler may overwrite */
    void *scratch;                /* sample_scratch(row_count, vocab) bytes, aligned to 256 */
    int32_t row_count, vocab;
    bool summed; /* the LM head has filled `tile_sums` */
    bool plain;  /* gk_is_plain holds for every row */
} gk_sample_params;

/* With p = softmax(logits * inv_temperature), forward writes lse, the log of p[target] and the entropy
 * of p. Backward reads lse and entropy, and writes the gradient with respect to the logits. A target
 * outside the vocabulary gives a NaN log-prob. */
typedef struct {
    float *logprob, *entropy, *lse;     /* [rows]; entropy may be NULL */
    void *d_logits;                     /* [rows, vocab] in `dtype`; in fp32 it may be `logits` */
    const float *d_logprob, *d_entropy; /* [rows]; d_entropy may be NULL */
    const float *logits;                /* [rows, vocab] */
    const int64_t *targets;             /* [rows] */
    int32_t rows, vocab;                /* any vocab: rows need not be aligned */
    float inv_temperature;
    gk_dtype dtype;
} gk_logprob_params;

#endif
