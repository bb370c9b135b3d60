// The gate on a token's own input to a layer. A block takes a token, and a thread eight elements. Launch latency bounds
// it in decode, and memory in prefill.
#include "linear/linear.cuh"
#include "ops.cuh"

namespace gk {
namespace {

constexpr int MOST_THREADS = 1024;

template <typename T> __global__ void __launch_bounds__(MOST_THREADS) token_gate_kernel(const gk_token_gate_params p) {
    const int64_t row = blockIdx.x;
    const int column = threadIdx.x * 8;
    T *gates = static_cast<T *>(p.gates) + row * p.width + column;
    float input[8] = {}, gain[8] = {}, line[8] = {}, x[8] = {}, squares = 0;
    release_next_kernel(), wait_previous_kernel();
    if (column < p.width) {
        load8(input, static_cast<const T *>(p.projected) + row * p.stride + p.first + column), load8(x, gates);
        load8<T>(line, p.table, static_cast<int64_t>(p.tokens[row * p.token_stride]) * p.stride + p.first + column);
        load_gains8<T>(gain, p.gain, column);
    }
#pragma unroll
    for (int i = 0; i < 8; i++) squares += input[i] * input[i];
    const float inv_rms = rsqrtf(block_reduce(squares, 0.0F, Sum{}) / static_cast<float>(p.width) + p.eps);
#pragma unroll
    for (int i = 0; i < 8; i++)
        x[i] = activate(x[i], p.activation) * p.scale * (input[i] * inv_rms * gain[i] + p.table_scale * line[i]);
    if (column < p.width) store8(gates, x);
}

} // namespace

gk_status token_gate(gk_context *ctx, const gk_token_gate_params *p) {
    if (p->width % 8 != 0 || p->width > 8 * MOST_THREADS) {
        return gk_fail(ctx, GK_UNSUPPORTED,
                       "model: on a GPU a layer's embedding takes a multiple of 8 up to %d, not %d", 8 * MOST_THREADS,
                       p->width);
    }
    const unsigned threads = ceil_div(p->width, 8 * WARP) * WARP;
    return with_dtype(p->dtype, [&](auto element) {
        return launch(ctx, token_gate_kernel<decltype(element)>,
                      {"token_gate", dim3(p->rows), threads, 0, ctx->capturing}, *p);
    });
}

} // namespace gk
