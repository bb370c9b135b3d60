/* What the ops of one call share. */
#ifndef GK_WORK_H
#define GK_WORK_H

#include "pass.h"

/* For each of four projections, three weights, three biases and the adapters' two matrices; and six gains. */
enum { GK_MOST_MOVES = 4 * (6 + 2 * GK_MOST_ADAPTERS) + 6 };

typedef struct {
    const gk_pass *pass;
    gk_context *ctx;
    const gk_training_ops *ops;
    void *workspace;
    void *dropped;  /* [tokens, k] of the widest projection that has dropout */
    void *expanded; /* [n, k] of the largest projection that is quantised */
    void *raise_scratch;
    /* Small copies wait here, so that a layer's take one launch. */
    gk_move moves[GK_MOST_MOVES];
    int32_t move_count;
} gk_work;

/* Tells a profiler which op's kernels follow. `values` counts what it must move, in units of the pass's dtype. */
void gk_announce(const gk_work *work, const char *op, const char *part, double flops, double values);

static inline gk_array gk_dense(const void *data, int64_t columns, bool wide) {
    return (gk_array){(void *)data, columns, wide};
}

static inline gk_move gk_whole_move(gk_array to, gk_array from, int32_t rows, int32_t columns, float scale) {
    return (gk_move){to, from, rows, columns, 0, rows, columns, scale, false};
}

static inline void gk_queue(gk_work *work, gk_move move) { work->moves[work->move_count++] = move; }

/* Queues a parameter's gradient, if it wants one, from fp32 sums. */
void gk_queue_gradient(gk_work *work, gk_parameter parameter, gk_array sums, int32_t rows, int32_t columns,
                       float scale);

/* Runs what is queued. */
gk_status gk_flush(gk_work *work, const char *op);

#endif
