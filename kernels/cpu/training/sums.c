/* Sums over rows. A task is a run of rows with sums of its own, and those are added up in order. */
#include "ops.h"

#include <stdlib.h>

enum { MOST_RUNS = 128, SHORTEST_RUN = 8 };

typedef struct {
    gk_row_task *task;
    const void *job;
    float *sums; /* [runs, columns] */
    int64_t rows, run, columns;
} runs_job;

static void run_task(const gk_worker *worker, const void *argument, int64_t task) {
    const runs_job *job = argument;
    for (int64_t row = task * job->run; row < gk_min((task + 1) * job->run, job->rows); row++)
        job->task(worker, job->job, row, job->sums + task * job->columns);
}

gk_status gk_sum_over_rows(gk_context *ctx, gk_row_task *task, const void *job, int64_t rows, size_t workspace_bytes,
                           float *out, int64_t columns) {
    const int64_t run = gk_max(SHORTEST_RUN, gk_ceil_div(rows, MOST_RUNS)), runs = gk_ceil_div(rows, run);
    const runs_job all = {task, job, calloc((size_t)(runs * columns), sizeof(float)), rows, run, columns};
    if (!all.sums) return gk_fail(ctx, GK_NO_MEMORY, "out of host memory");
    const gk_status status = gk_parallel(ctx, run_task, &all, runs, workspace_bytes);
    for (int64_t i = 0; out && i < columns; i++) {
        double total = 0;
        for (int64_t j = 0; j < runs; j++) total += all.sums[j * columns + i];
        out[i] = (float)total;
    }
    free(all.sums);
    return status;
}

static void add_row(const gk_worker *worker, const void *job, int64_t row, float *sums) {
    const gk_sum_rows_params *p = job;
    float *line = worker->workspace;
    gk_read_row(worker->simd, line, p->in, row, 0, p->columns, p->dtype);
    for (int64_t i = 0; i < p->columns; i++) sums[i] += line[i];
}

gk_status gk_cpu_sum_rows(gk_context *ctx, const gk_sum_rows_params *p) {
    return gk_sum_over_rows(ctx, add_row, p, p->rows, sizeof(float) * (size_t)p->columns, p->out, p->columns);
}
