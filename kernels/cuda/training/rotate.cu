// The norms of q's and k's heads with RoPE, and their gradient. A warp takes a token, whose sines and cosines it works
// out once, and D / 16 lanes take a head. Memory bounds both.
#include "cuda/rope/rope.cuh"
#include "ops.cuh"

#include <algorithm>

namespace gk {
namespace {

constexpr int THREADS = 128, WARPS = THREADS / WARP;
constexpr int LINE = 64;           // elements in a line of the cache
constexpr int RESIDENT_BLOCKS = 4; // of the backward kernel, by its registers

template <typename H> __device__ __forceinline__ int column_of(const gk_heads &h, int head) {
    return H::GENERAL ? head * h.head_dim + min(head, h.q_heads) * (h.q_step - h.head_dim) : head * H::D;
}

// Without gains, the gradient is a turn the other way.
template <typename T, typename H>
__global__ void __launch_bounds__(THREADS) rotate_kernel(const gk_rotate_params p, int direction) {
    constexpr int LANES = H::D / 16;
    const gk_heads &h = p.heads;
    const int token = blockIdx.x * WARPS + threadIdx.x / WARP, heads = h.q_heads + h.kv_heads;
    if (token >= p.tokens) return;
    const HeadRotation<H> rotation(h, direction * static_cast<int>(p.positions[token]));
    for (int first = 0; first < heads; first += WARP / LANES) {
        const int head = first + threadIdx.x % WARP / LANES;
        HeadSlice<T, H> x(h);
        if (head < heads) x.load(row_at<T>(p.raw, token) + column_of<H>(h, head));
        if (h.q_gain.data) x.norm(h, head < h.q_heads ? h.q_gain : h.k_gain);
        if (h.inv_freq) rotation.apply(x);
        if (head < heads) x.store(row_at<T>(p.rotated, token) + column_of<H>(h, head));
    }
}

// Turns `d` into the gradient of `x`, the norm's input.
template <typename T, typename H>
__device__ __forceinline__ void norm_gradient(HeadSlice<T, H> &d, HeadSlice<T, H> &d_gain, HeadSlice<T, H> &x,
                                              const gk_heads &h, gk_values gains, float eps) {
    HeadSlice<T, H> gain(h);
    gain.load_gains(gains);
    float squares = 0, along = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) squares += x.low[i] * x.low[i] + x.high[i] * x.high[i];
    const float scale = rsqrtf(warp_reduce<H::D / 16>(squares, Sum{}) / x.size + eps);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        x.low[i] *= scale, x.high[i] *= scale;
        d_gain.low[i] += d.low[i] * x.low[i], d_gain.high[i] += d.high[i] * x.high[i];
        d.low[i] *= gain.low[i], d.high[i] *= gain.high[i];
        along += d.low[i] * x.low[i] + d.high[i] * x.high[i];
    }
    along = warp_reduce<H::D / 16>(along, Sum{}) / x.size;
#pragma unroll
    for (int i = 0; i < 8; i++)
        d.low[i] = (d.low[i] - x.low[i] * along) * scale, d.high[i] = (d.high[i] - x.high[i] * along) * scale;
}

// A warp takes every so many tokens: their q heads if blockIdx.y is 0, and else their k heads. Its sums for the gain
// are one row of the workspace, which is [warps, 2, head_dim].
template <typename T, typename H>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS - H::GENERAL)
    rotate_backward_kernel(const gk_rotate_params p) {
    constexpr int LANES = H::D / 16;
    const gk_heads &h = p.heads;
    const int warp = blockIdx.x * WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const int begin = blockIdx.y ? h.q_heads : 0, end = h.q_heads + (blockIdx.y ? h.kv_heads : 0);
    const gk_values gain = blockIdx.y ? h.k_gain : h.q_gain;
    HeadSlice<T, H> d_gain(h);
    for (int token = warp; token < p.tokens; token += gridDim.x * WARPS) {
        // A warp has only one group of heads in flight, so the next token's are asked for now.
        const int next = token + gridDim.x * WARPS;
        for (int line = column_of<H>(h, begin) + lane * LINE; next < p.tokens && line < column_of<H>(h, end);
             line += WARP * LINE) {
            prefetch_to_l2(row_at<T>(p.rotated, next) + line);
            prefetch_to_l2(row_at<T>(p.raw, next) + line);
        }
        const HeadRotation<H> rotation(h, -static_cast<int>(p.positions[token])); // the transpose turns the other way
        for (int first = begin; first < end; first += WARP / LANES) {
            const int head = first + lane / LANES;
            HeadSlice<T, H> d(h), x(h);
            if (head < end)
                d.load(row_at<T>(p.rotated, token) + column_of<H>(h, head)),
                    x.load(row_at<T>(p.raw, token) + column_of<H>(h, head));
            if (h.inv_freq) rotation.apply(d);
            norm_gradient(d, d_gain, x, h, gain, head < end ? h.eps : 1); // idle lanes add 0, not 0 / 0
            if (head < end) d.store(row_at<T>(p.rotated, token) + column_of<H>(h, head));
        }
    }
    if (!p.d_gains) return;
#pragma unroll
    for (int step = LANES; step < WARP; step *= 2) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            d_gain.low[i] += __shfl_xor_sync(ALL_LANES, d_gain.low[i], step);
            d_gain.high[i] += __shfl_xor_sync(ALL_LANES, d_gain.high[i], step);
        }
    }
    if (lane < LANES) d_gain.store(static_cast<float *>(p.workspace) + (warp * 2 + blockIdx.y) * d_gain.size);
}

gk_status turn(gk_context *ctx, const gk_rotate_params &p, int direction) {
    const Launch shape = {"rotate", dim3(ceil_div(p.tokens, WARPS)), THREADS};
    return with_heads(ctx, p.heads, false, [&](auto element, auto head) {
        return launch(ctx, rotate_kernel<decltype(element), decltype(head)>, shape, p, direction);
    });
}

} // namespace

gk_status rotate_forward(gk_context *ctx, const gk_rotate_params *p) { return turn(ctx, *p, 1); }

gk_status rotate_backward(gk_context *ctx, const gk_rotate_params *p) {
    if (!p->heads.q_gain.data) {
        gk_rotate_params in_place = *p;
        in_place.raw = p->rotated;
        return turn(ctx, in_place, -1);
    }
    const int blocks = std::min(ceil_div(p->tokens, WARPS), ctx->processors * RESIDENT_BLOCKS);
    const Launch shape = {"rotate_backward", dim3(blocks, 2), THREADS};
    GK_TRY(with_heads(ctx, p->heads, false, [&](auto element, auto head) {
        return launch(ctx, rotate_backward_kernel<decltype(element), decltype(head)>, shape, *p);
    }));
    if (!p->d_gains) return GK_OK;
    return sum_parts(ctx, p->d_gains, static_cast<float *>(p->workspace), blocks * WARPS, 2 * p->heads.head_dim);
}

} // namespace gk
