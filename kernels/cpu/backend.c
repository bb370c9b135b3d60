/* The CPU back end's table. Ops run as they are called, so there is no stream and no graph. */
#include "cpu.h"

#include <stdio.h>

const gk_simd *gk_cpu_simd(const gk_context *ctx) {
    if (ctx->portable) return &gk_simd_baseline;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
        return avx512 ? &gk_simd_avx512 : &gk_simd_avx2;
    }
#endif
    return &gk_simd_baseline;
}

static gk_status cpu_open(gk_context *ctx) {
    if (ctx->threads < 1) return gk_fail(ctx, GK_INVALID, "threads must be at least 1, not %d", ctx->threads);
    ctx->processors = ctx->threads;
    ctx->capability = 0;
    ctx->capturing = false;
    return GK_OK;
}

static void cpu_close(gk_context *ctx) { (void)ctx; }

static void cpu_describe(gk_context *ctx, char *text, size_t size) {
    snprintf(text, size, "CPU, %d thread%s, %s", ctx->threads, ctx->threads == 1 ? "" : "s", gk_cpu_simd(ctx)->name);
}

static gk_status cpu_supports(gk_context *ctx, gk_dtype dtype, int32_t head_dim) {
    if (dtype != GK_F32 && dtype != GK_BF16)
        return gk_fail(ctx, GK_UNSUPPORTED, "the CPU back end takes float32 and bfloat16, not float16");
    if (head_dim < 2 || head_dim > GK_MAX_HEAD_DIM || head_dim % 2 != 0)
        return gk_fail(ctx, GK_UNSUPPORTED, "the CPU back end takes an even head size up to %d, not %d",
                       GK_MAX_HEAD_DIM, head_dim);
    return GK_OK;
}

static gk_status cpu_copy(gk_context *ctx, void *to, const void *from, size_t bytes) {
    (void)ctx;
    if (bytes > 0) memmove(to, from, bytes);
    return GK_OK;
}

static gk_status cpu_zero(gk_context *ctx, void *to, size_t bytes) {
    (void)ctx;
    if (bytes > 0) memset(to, 0, bytes);
    return GK_OK;
}

static gk_status cpu_wait(gk_context *ctx) {
    (void)ctx;
    return GK_OK;
}

/* The sampler needs room per thread, not per row, and gk_parallel provides that. */
static size_t cpu_sample_scratch(int64_t rows, int64_t vocab) {
    (void)rows, (void)vocab;
    return 0;
}

const gk_backend *gk_cpu_backend(void) {
    static const gk_backend backend = {
        .name = "cpu",
        .max_rows = 256,
        .block_rows = 256,
        .items_per_processor = 2,
        .busy_percent = 200,
        .open = cpu_open,
        .close = cpu_close,
        .describe = cpu_describe,
        .supports = cpu_supports,
        .upload = cpu_copy,
        .download = cpu_copy,
        .copy = cpu_copy,
        .zero = cpu_zero,
        .wait = cpu_wait,
        .linear_scratch = gk_cpu_linear_scratch,
        .sample_scratch = cpu_sample_scratch,
        .expand = gk_cpu_expand,
        .norm = gk_cpu_norm,
        .add_norm = gk_cpu_add_norm,
        .token_gate = gk_cpu_token_gate,
        .cap = gk_cpu_cap,
        .linear = gk_cpu_linear,
        .rope_store = gk_cpu_rope_store,
        .gather = gk_cpu_gather,
        .shift = gk_cpu_shift,
        .decode_attention = gk_cpu_decode_attention,
        .output_gate = gk_cpu_output_gate,
        .delta = gk_cpu_delta,
        .route = gk_cpu_route,
        .grouped = gk_cpu_grouped,
        .combine = gk_cpu_combine,
        .sample = gk_cpu_sample,
        .dualkv_plan = gk_cpu_dualkv_plan,
        .dualkv_forward = gk_cpu_dualkv_forward,
        .dualkv_backward = gk_cpu_dualkv_backward,
        .logprob_forward = gk_cpu_logprob_forward,
        .logprob_backward = gk_cpu_logprob_backward,
        .fingerprint = gk_cpu_fingerprint,
        .training = &gk_cpu_training,
    };
    return &backend;
}
