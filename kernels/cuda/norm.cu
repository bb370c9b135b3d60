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
    float x[8], gain[8], squares = 0;
    release_next_kernel();
    if (first < p.width) load8<T>(gain, p.gain, first);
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
    float scale = rsqrtf(block_reduce(squares, 0.0F, Sum{}) / static_cast<float>(p.width) + p.eps);
    for (int i = first; i < p.width; i += step) {
        if (i != first) load8(x, p.residual + row + i), load8<T>(gain, p.gain, i);
#pragma unroll
        for (int j = 0; j < 8; j++) x[j] = x[j] * scale * gain[j];
        store8(static_cast<T *>(p.out) + row + i, x);
    }
}

} // namespace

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
