/* What the CPU ops share: their entry points, the thread loop and element access. */
#ifndef GK_CPU_H
#define GK_CPU_H

#include "cpu/simd/simd.h"
#include "integers.h"
#include "kernels.h"

#include <string.h>

size_t gk_cpu_linear_scratch(int64_t rows, int64_t k, int64_t swiglu_n);

gk_status gk_cpu_expand(gk_context *ctx, const gk_expand_params *p);
gk_status gk_cpu_norm(gk_context *ctx, const gk_norm_params *p);
gk_status gk_cpu_add_norm(gk_context *ctx, const gk_add_norm_params *p);
gk_status gk_cpu_token_gate(gk_context *ctx, const gk_token_gate_params *p);
gk_status gk_cpu_cap(gk_context *ctx, const gk_cap_params *p);
gk_status gk_cpu_output_gate(gk_context *ctx, const gk_output_gate_params *p);
gk_status gk_cpu_delta(gk_context *ctx, const struct gk_delta_params *p);
gk_status gk_cpu_route(gk_context *ctx, const struct gk_route_params *p);
gk_status gk_cpu_grouped(gk_context *ctx, const struct gk_grouped_params *p);
gk_status gk_cpu_combine(gk_context *ctx, const struct gk_combine_params *p);
gk_status gk_cpu_linear(gk_context *ctx, const gk_linear_params *p);
gk_status gk_cpu_rope_store(gk_context *ctx, const gk_rope_store_params *p);
gk_status gk_cpu_gather(gk_context *ctx, const gk_gather_params *p);
gk_status gk_cpu_shift(gk_context *ctx, const gk_shift_params *p);
gk_status gk_cpu_decode_attention(gk_context *ctx, const gk_decode_attention_params *p);
gk_status gk_cpu_sample(gk_context *ctx, const gk_sample_params *p);
gk_status gk_cpu_dualkv_plan(gk_context *ctx, gk_dualkv_plan *plan, const gk_dualkv_shape *shape);
gk_status gk_cpu_dualkv_forward(gk_context *ctx, const gk_dualkv_params *p);
gk_status gk_cpu_dualkv_backward(gk_context *ctx, const gk_dualkv_params *p);
gk_status gk_cpu_logprob_forward(gk_context *ctx, const gk_logprob_params *p);
gk_status gk_cpu_logprob_backward(gk_context *ctx, const gk_logprob_params *p);
gk_status gk_cpu_fingerprint(gk_context *ctx, const struct gk_fingerprint_params *p);

extern const struct gk_training_ops gk_cpu_training;

/* The widest inner loops that this processor runs, or the baseline ones if the context is portable. */
const gk_simd *gk_cpu_simd(const gk_context *ctx);

/* One thread of a gk_parallel call. */
typedef struct {
    const gk_simd *simd;
    void *workspace; /* its own, uninitialised, aligned to GK_CACHE_LINE */
    struct gk_team *team;
    bool is_caller;
} gk_worker;

typedef void gk_task(const gk_worker *worker, const void *job, int64_t index);

/* Runs tasks 0 ... count - 1, each on whichever thread is free. No two tasks may write the same
 * element: that is what keeps results independent of timing and of the number of threads. */
gk_status gk_parallel(gk_context *ctx, gk_task *task, const void *job, int64_t count, size_t workspace_bytes);

/* True once the call is interrupted. Asked between tasks; a task of unbounded length asks too. */
bool gk_stopped(const gk_worker *worker);

/* to[c][r] = from[r][c]. */
void gk_transpose(float *to, int64_t to_stride, const float *from, int64_t from_stride, int64_t rows, int64_t columns);

/* The address of an element. Like strchr, it leaves constness to the caller. */
static inline void *gk_at(const void *array, int64_t index, gk_dtype dtype) {
    return (char *)array + index * (int64_t)gk_dtype_size(dtype);
}

static inline void gk_read_values(const gk_simd *simd, float *to, gk_values from, int64_t first, int64_t count,
                                  gk_dtype dtype) {
    if (from.wide) dtype = GK_F32;
    simd->widen(to, gk_at(from.data, first, dtype), count, dtype);
    for (int64_t i = 0; from.from_one && i < count; i++) to[i] += 1;
}

#endif
