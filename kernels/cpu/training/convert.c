/* Copies between dtypes, with scaling and padding. A task is a run of one move's rows. Memory bounds it. */
#include "ops.h"

enum { TASK_ELEMENTS = 1 << 15 };

typedef struct {
    const gk_move *move;
    int64_t task_rows;
    gk_dtype dtype;
} convert_job;

static void convert_rows(const gk_worker *worker, const void *argument, int64_t task) {
    const convert_job *job = argument;
    const gk_move *m = job->move;
    float *line = worker->workspace, *before = line + m->columns;
    for (int64_t row = task * job->task_rows; row < gk_min((task + 1) * job->task_rows, m->rows); row++) {
        const int64_t from = row - m->first_row, count = from >= 0 && from < m->from_rows ? m->from_columns : 0;
        if (count > 0) gk_read_row(worker->simd, line, m->from, from, 0, count, job->dtype);
        for (int64_t i = 0; i < count; i++) line[i] *= m->scale;
        for (int64_t i = count; i < m->columns; i++) line[i] = 0;
        if (m->add) {
            gk_read_row(worker->simd, before, m->to, row, 0, m->columns, job->dtype);
            for (int64_t i = 0; i < m->columns; i++) line[i] += before[i];
        }
        gk_write_row(worker->simd, m->to, row, 0, line, m->columns, job->dtype);
    }
}

gk_status gk_cpu_convert(gk_context *ctx, const gk_move *moves, int32_t count, gk_dtype dtype) {
    for (const gk_move *m = moves; m < moves + count; m++) {
        const convert_job job = {m, gk_ceil_div(TASK_ELEMENTS, m->columns), dtype};
        const size_t bytes = 2 * sizeof(float) * (size_t)m->columns;
        GK_TRY(gk_parallel(ctx, convert_rows, &job, gk_ceil_div(m->rows, job.task_rows), bytes));
    }
    return GK_OK;
}
