/* Runs the scheduler's batch for a few steps, with no word from the host in between. */
#ifndef GK_DECODE_H
#define GK_DECODE_H

#include "engine/batch.h"
#include "scheduler.h"

/* A graph serves a bucket of batch sizes. Finer buckets would cost more in capture than they save. */
static inline int64_t gk_row_bucket(int64_t rows) {
    return gk_round_up(rows, rows <= 64 ? 16 : rows <= 256 ? 32 : 128);
}

/* What a step's kernels take from the batch's sampling options. They read the rest on the device. */
typedef struct {
    bool plain;
    float inv_temperature; /* 0 if the rows differ */
} gk_step_sampling;

/* Where a decode step finds its batch. A captured step is good while none of this changes. */
typedef struct {
    int32_t rows, items; /* launched, padding included */
    int32_t busy_items;  /* these two as in gk_decode_attention_params */
    bool narrow;
    size_t pages_at, partials_at, bytes; /* in GK_PLAN, after the items */
    int64_t moves;
    bool past_window; /* a row may be */
    gk_step_sampling sampling;
} gk_step_shape;

typedef struct {
    gk_step_shape shape;
    void *graph;
} gk_step;

typedef struct {
    gk_sample *sample;
    int64_t place; /* among the running */
} gk_rider;

/* Starts zeroed but for `model` and `memory`. */
typedef struct {
    const gk_model *model;
    gk_memory *memory;
    gk_sample_params sample;       /* with its row state on the device */
    uint32_t *tickets;             /* attention's, on the device */
    int16_t *rings;                /* the routers', on the device */
    gk_delta_params delta;         /* with each row's state pages on the device */
    GK_ARRAY(int32_t) state_pages; /* and on the host */
    int64_t changes;               /* the scheduler's, when `riders` were listed */
    GK_ARRAY(gk_rider) riders;     /* for each row */
    GK_ARRAY(gk_sequence *) sequences;
    GK_ARRAY(gk_sampling) samplings;
    gk_step_sampling common;
    gk_batch batch;
    GK_ARRAY(gk_step) steps;   /* one for each bucket of rows and kind of sampling met so far */
    GK_ARRAY(uint32_t) seen;   /* one seat's line, on the host */
    GK_ARRAY(gk_draw) draws;   /* the last burst's: GK_BURST for each row of `batch` */
    GK_ARRAY(int16_t) choices; /* likewise, gk_choices for each of those */
} gk_decoder;

/* Takes the memory that any batch needs, unless it has it. */
gk_status gk_decoder_prepare(gk_context *ctx, gk_decoder *decoder, const gk_scheduler *s);
void gk_decoder_destroy(const gk_backend *backend, gk_decoder *decoder);

/* Tells the sampler which tokens a joining sample has seen. */
gk_status gk_decoder_seat(gk_context *ctx, gk_decoder *decoder, const gk_scheduler *s, const gk_sample *sample);
/* Leaves the row of each of `riders` in batch.rows, and its new tokens in `draws`. */
gk_status gk_decoder_burst(gk_context *ctx, gk_decoder *decoder, const gk_scheduler *s, int32_t steps);

#endif
