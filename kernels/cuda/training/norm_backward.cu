// The gradients of the RMS norms before and after a block. A block takes every gridDim.x-th row, and a
// thread eight columns, whose share of the gain's gradient it keeps in registers. Memory bounds it.
#include "ops.cuh"

#include <algorithm>

namespace gk {
namespace {

constexpr int MOST_THREADS = GK_MAX_WIDTH / 8;

template <typename T>
__global__ void __launch_bounds__(MOST_THREADS) norm_backward_kernel(const gk_norm_backward_params p) {
    // Rows take turns with two copies, so one barrier a row is enough: no warp can be two rows ahead of another.
    __shared__ float2 per_warp[2][WARP];
    const int column = threadIdx.x * 8, lane = threadIdx.x % WARP;
    const bool inside = column < p.width;
    float gain[8] = {}, d_gain[8] = {};
    if (inside) load_gains8<T>(gain, p.gain, column);

    for (int row = blockIdx.x, turn = 0; row < p.rows; row += gridDim.x, turn ^= 1) {
        const int64_t at = int64_t{row} * p.width + column;
        float x[8] = {}, d[8], d_sum[8], squares = 0, along = 0;
        uint4 bits = {}; // `d` crosses the barrier in half the registers
        if (inside) {
            load8(x, p.residual + at), load8(d_sum, p.d_sum + at);
            bits = *reinterpret_cast<const uint4 *>(static_cast<const T *>(p.d_normed) + at);
        }
        unpack8<T>(d, bits);
#pragma unroll
        for (int i = 0; i < 8; i++) squares += x[i] * x[i], along += d[i] * gain[i] * x[i];
        squares = warp_reduce(squares, Sum{}), along = warp_reduce(along, Sum{});
        if (lane == 0) per_warp[turn][threadIdx.x / WARP] = make_float2(squares, along);
        __syncthreads();
        const float2 part = lane < blockDim.x / WARP ? per_warp[turn][lane] : make_float2(0, 0);
        const float scale = rsqrtf(warp_reduce(part.x, Sum{}) / static_cast<float>(p.width) + p.eps);
        along = warp_reduce(part.y, Sum{}) * scale / static_cast<float>(p.width);
        if (!inside) continue;
        keep(bits.x, bits.y, bits.z, bits.w);
        unpack8<T>(d, bits);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            x[i] *= scale;
            d_gain[i] += d[i] * x[i];
            d_sum[i] += (d[i] * gain[i] - x[i] * along) * scale;
            x[i] *= gain[i], d[i] = d_sum[i] * p.rounded_scale;
        }
        store8(p.d_residual + at, d_sum);
        if (p.rounded) store8(static_cast<T *>(p.rounded) + at, d);
        if (p.normed) store8(static_cast<T *>(p.normed) + at, x);
    }
    if (p.d_gain && inside) store8(static_cast<float *>(p.workspace) + int64_t{blockIdx.x} * p.width + column, d_gain);
}

template <typename T>
__global__ void __launch_bounds__(MOST_THREADS) branch_backward_kernel(const gk_branch_backward_params p) {
    const int column = threadIdx.x * 8;
    const bool inside = column < p.width;
    float gain[8] = {}, d_gain[8] = {};
    if (inside) load_gains8<T>(gain, p.gain, column);
    for (int row = blockIdx.x; row < p.rows; row += gridDim.x) {
        const int64_t at = int64_t{row} * p.width + column;
        float x[8] = {}, d[8] = {}, squares = 0, along = 0;
        if (inside) load8(x, static_cast<const T *>(p.branch) + at), load8(d, p.d_sum + at);
#pragma unroll
        for (int i = 0; i < 8; i++) squares += x[i] * x[i], along += d[i] * gain[i] * x[i];
        const float scale = rsqrtf(block_reduce(squares, 0.0F, Sum{}) / static_cast<float>(p.width) + p.eps);
        along = block_reduce(along, 0.0F, Sum{}) * scale / static_cast<float>(p.width);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            x[i] *= scale;
            d_gain[i] += d[i] * x[i];
            d[i] = (d[i] * gain[i] - x[i] * along) * scale;
        }
        if (inside) store8(static_cast<T *>(p.d_branch) + at, d);
    }
    if (p.d_gain && inside) store8(static_cast<float *>(p.workspace) + int64_t{blockIdx.x} * p.width + column, d_gain);
}

template <typename Params> gk_status run(gk_context *ctx, void (*kernel)(Params), const char *name, const Params &p) {
    const unsigned threads = ceil_div(p.width, 8 * WARP) * WARP;
    const int blocks = std::min<int>(p.rows, ctx->processors * (MOST_THREADS / threads)); // as many as are resident
    GK_TRY(launch(ctx, kernel, {name, dim3(blocks), threads}, p));
    return p.d_gain ? sum_parts(ctx, p.d_gain, static_cast<float *>(p.workspace), blocks, p.width) : GK_OK;
}

} // namespace

gk_status norm_backward(gk_context *ctx, const gk_norm_backward_params *p) {
    return with_dtype(
        p->dtype, [&](auto element) { return run(ctx, norm_backward_kernel<decltype(element)>, "norm_backward", *p); });
}

gk_status branch_backward(gk_context *ctx, const gk_branch_backward_params *p) {
    return with_dtype(p->dtype, [&](auto element) {
        return run(ctx, branch_backward_kernel<decltype(element)>, "branch_backward", *p);
    });
}

} // namespace gk
