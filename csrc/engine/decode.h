/* Runs the scheduler's batch for a few steps, with no word from the host in between. */
#ifndef GK_DECODE_H
#define GK_DECODE_H

#include "batch.h"
#include "buffers.h"
#include "scheduler.h"

/* A graph serves a bucket of batch sizes. Finer buckets would cost more in capture than they save. */
static inline int64_t gk_row_bucket(int64_t rows) {
    return gk_round_up(rows, rows <= 64 ? 16 : rows <= 256 ? 32 : 128);
}

/* Where a decode step finds its batch. A captured step is good while none of this changes. */
typedef struct {
    int32_t rows, items;                 /* launched, padding included */
    size_t pages_at, partials_at, bytes; /* in GK_PLAN, after the items */
    int64_t moves;
} gk_step_shape;

typedef struct {
    gk_step_shape shape;
    void *graph;
} gk_step;

typedef struct {
    const gk_model *model;
    gk_memory *memory;
    gk_sample_params sample; /* with its row state on the device */
    uint32_t *tickets;       /* attention's, on the device */
    int32_t first_row;       /* added to the number that keys a sample's noise */
    gk_batch batch;
    GK_ARRAY(gk_sequence *) sequences;
    GK_ARRAY(gk_step) steps; /* one for each bucket of rows met so far */
    GK_ARRAY(uint32_t) seen; /* one seat's line, on the host */
    GK_ARRAY(gk_draw) draws; /* the last burst's: GK_BURST for each row of `batch` */
} gk_decoder;

/* `decoder` starts zeroed, and is destroyed even if this fails. */
gk_status gk_decoder_init(gk_context *ctx, gk_decoder *decoder, const gk_model *m, gk_memory *memory, int32_t max_rows,
                          const gk_sampling *sampling, const int32_t *eos, int32_t eos_count);
void gk_decoder_destroy(gk_context *ctx, gk_decoder *decoder);

/* Tells the sampler which tokens a joining sample has seen. */
gk_status gk_decoder_seat(gk_context *ctx, gk_decoder *decoder, const gk_sample *sample);
/* Leaves each running sample's row in batch.rows, and its new tokens in `draws`. */
gk_status gk_decoder_burst(gk_context *ctx, gk_decoder *decoder, const gk_scheduler *s, int32_t steps);

#endif
