// The RMS norm of the fp32 residual stream [rows, width], which starts from the embedding. A block takes a row,
// and a thread eight elements at a time. Launch latency bounds it in decode, and memory in prefill.
#include "common.cuh"
#include "ops.cuh"

namespace gk {
namespace {

constexpr int MOST_THREADS = 1024;

template <typename T> __global__ void __launch_bounds__(MOST_THREADS) norm_kernel(const gk_norm_params p) {
    const int64_t row = static_cast<int64_t>(blockIdx.x) * p.width;
    const int first = threadIdx.x * 8, step = blockDim.x * 8;
    const bool norms = p.gain.data;
    float x[8], gain[8] = {1, 1, 1, 1, 1, 1, 1, 1}, squares = 0;
    release_next_kernel();
    if (first < p.width && norms) load_gains8<T>(gain, p.gain, first);
    wait_previous_kernel();
    const int64_t token = p.tokens ? p.tokens[blockIdx.x * p.token_stride] : 0;

    // Backwards, so that the first eight, which are usually all, stay in registers.
    for (int i = first + (p.width - 1) / step * step; i >= 0; i -= step) {
        if (i >= p.width) continue;
        if (p.tokens) {
            load8<T>(x, p.table, token * p.width + i);
        } else {
            load8(x, p.residual + row + i);
        }
#pragma unroll
        for (int j = 0; j < 8; j++) x[j] *= p.rescale, squares += x[j] * x[j];
        if (p.tokens || p.rescale != 1) store8(p.residual + row + i, x);
    }
    const float scale = norms ? rsqrtf(block_reduce(squares, 0.0F, Sum{}) / static_cast<float>(p.width) + p.eps) : 1;
    for (int i = first; i < p.width; i += step) {
        if (i != first) load8(x, p.residual + row + i);
        if (i != first && norms) load_gains8<T>(gain, p.gain, i);
#pragma unroll
        for (int j = 0; j < 8; j++) x[j] = x[j] * scale * gain[j];
        store8(static_cast<T *>(p.out) + row + i, x);
    }
}

// A thread has eight elements of the row, no more.
template <typename T> __global__ void __launch_bounds__(MOST_THREADS) add_norm_kernel(const gk_add_norm_params p) {
    const gk_norm_params &then = p.then;
    const int column = threadIdx.x * 8;
    const int64_t at = static_cast<int64_t>(blockIdx.x) * then.width + column;
    const bool inside = column < then.width;
    float x[8] = {}, branch[8] = {}, gain[8] = {}, next_gain[8] = {};
    auto inverse_rms = [&](const float(&values)[8], float eps) {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) squares += values[i] * values[i];
        return rsqrtf(block_reduce(squares, 0.0F, Sum{}) / static_cast<float>(then.width) + eps);
    };
    release_next_kernel();
    if (inside) load_gains8<T>(gain, p.gain, column);
    if (inside && then.gain.data) load_gains8<T>(next_gain, then.gain, column);
    wait_previous_kernel();
    if (inside) load8(x, p.before + at), load8(branch, static_cast<const T *>(p.branch) + at);
    float scale = inverse_rms(branch, p.eps);
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] = inside ? (x[i] + branch[i] * scale * gain[i]) * then.rescale : 0;
    if (inside) store8(then.residual + at, x);
    if (!then.out) return;
    if (then.gain.data) {
        scale = inverse_rms(x, then.eps);
#pragma unroll
        for (int i = 0; i < 8; i++) x[i] = x[i] * scale * next_gain[i];
    }
    if (inside) store8(static_cast<T *>(then.out) + at, x);
}

} // namespace

gk_status add_norm(gk_context *ctx, const gk_add_norm_params *p) {
    const int width = p->then.width;
    if (width % 8 != 0 || width > 8 * MOST_THREADS) {
        return gk_fail(ctx, GK_UNSUPPORTED,
                       "model: on a GPU a norm after a block takes a multiple of 8 up to %d, not %d", 8 * MOST_THREADS,
                       width);
    }
    const Launch shape = {"add_norm", dim3(p->then.rows), static_cast<unsigned>(ceil_div(width, 8 * WARP) * WARP), 0,
                          ctx->capturing};
    return with_dtype(p->then.dtype,
                      [&](auto element) { return launch(ctx, add_norm_kernel<decltype(element)>, shape, *p); });
}

gk_status norm(gk_context *ctx, const gk_norm_params *p) {
    if (p->width % 8 != 0) {
        return gk_fail(ctx, GK_UNSUPPORTED, "model: on a GPU the hidden size must be a multiple of 8, and it is %d",
                       p->width);
    }
    const unsigned threads = min(MOST_THREADS, ceil_div(p->width, 8 * WARP) * WARP);
    const bool early = ctx->capturing && !p->tokens; // a step's first kernel has none before it
    return with_dtype(p->dtype, [&](auto element) {
        return launch(ctx, norm_kernel<decltype(element)>, {"norm", dim3(p->rows), threads, 0, early}, *p);
    });
}

} // namespace gk
