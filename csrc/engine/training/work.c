#include "work.h"

#include <stdio.h>

void gk_announce(const gk_work *work, const char *op, const char *part, double flops, double values) {
    if (!work->ctx->observe) return;
    char name[48];
    (void)snprintf(name, sizeof name, "%s%s%s", op, *part ? " " : "", part);
    const double bytes = values * (double)gk_dtype_size(work->pass->dtype);
    work->ctx->observe(work->ctx->user, &(gk_event){.op = name, .flops = flops, .bytes = bytes});
}

void gk_queue_gradient(gk_work *work, gk_parameter parameter, gk_array sums, int32_t rows, int32_t columns,
                       float scale) {
    if (!parameter.gradient) return;
    gk_queue(work,
             gk_whole_move(gk_dense(parameter.gradient, columns, parameter.values.wide), sums, rows, columns, scale));
}

gk_status gk_flush(gk_work *work, const char *op) {
    const int32_t count = work->move_count;
    const gk_dtype dtype = work->pass->dtype;
    if (count == 0) return GK_OK;
    double bytes = 0;
    for (const gk_move *m = work->moves; m < work->moves + count; m++) {
        bytes += (double)m->rows * m->columns * (double)gk_element_bytes(m->to.wide, dtype);
        bytes += (double)m->from_rows * m->from_columns * (double)gk_element_bytes(m->from.wide, dtype);
    }
    gk_announce(work, op, "", 0, bytes / (double)gk_dtype_size(dtype));
    work->move_count = 0;
    return work->ops->convert(work->ctx, work->moves, count, dtype);
}
