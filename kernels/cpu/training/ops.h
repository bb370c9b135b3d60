/* The CPU's training ops, and what they share. */
#ifndef GK_CPU_TRAINING_OPS_H
#define GK_CPU_TRAINING_OPS_H

#include "cpu/cpu.h"
#include "training.h"

gk_status gk_cpu_convert(gk_context *ctx, const gk_move *moves, int32_t count, gk_dtype dtype);
gk_status gk_cpu_multiply(gk_context *ctx, const gk_multiply_params *p);
gk_status gk_cpu_sum_rows(gk_context *ctx, const gk_sum_rows_params *p);
gk_status gk_cpu_norm_backward(gk_context *ctx, const gk_norm_backward_params *p);
gk_status gk_cpu_branch_backward(gk_context *ctx, const gk_branch_backward_params *p);
gk_status gk_cpu_rotate_forward(gk_context *ctx, const gk_rotate_params *p);
gk_status gk_cpu_rotate_backward(gk_context *ctx, const gk_rotate_params *p);
gk_status gk_cpu_gate_forward(gk_context *ctx, const gk_gate_params *p);
gk_status gk_cpu_gate_backward(gk_context *ctx, const gk_gate_params *p);
gk_status gk_cpu_dropout(gk_context *ctx, const gk_dropout_params *p);

/* Does one row's work, and adds its terms to `sums`. */
typedef void gk_row_task(const gk_worker *worker, const void *job, int64_t row, float *sums);

/* Runs every row. `out` [columns], unless it is NULL, gets the total, whose order no number of threads changes. */
gk_status gk_sum_over_rows(gk_context *ctx, gk_row_task *task, const void *job, int64_t rows, size_t workspace_bytes,
                           float *out, int64_t columns);

static inline void gk_read_row(const gk_simd *simd, float *to, gk_array from, int64_t row, int64_t column,
                               int64_t count, gk_dtype dtype) {
    simd->widen(to, gk_corner(from, row, column, dtype).data, count, from.wide ? GK_F32 : dtype);
}

static inline void gk_write_row(const gk_simd *simd, gk_array to, int64_t row, int64_t column, const float *from,
                                int64_t count, gk_dtype dtype) {
    simd->narrow(gk_corner(to, row, column, dtype).data, from, count, to.wide ? GK_F32 : dtype);
}

/* Turns `d`, the gradient of an RMS norm's output, into that of its input `x`, and `x` into x / rms(x). */
void gk_norm_gradient(const gk_simd *simd, float *d, float *d_gain, float *x, const float *gain, int64_t width,
                      float eps);

#endif
