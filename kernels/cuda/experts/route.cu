// Before and after the experts' products: choosing, grouping and adding up. Launch latency bounds them in decode.
#include "cuda/common.cuh"
#include "cuda/ops.cuh"
#include "experts.h"

namespace gk {
namespace {

constexpr int THREADS = 128, GROUP_THREADS = 256;

// Orders as the logit does, and among equal ones the lower number is higher. It is never 0.
__device__ __forceinline__ uint64_t rank_of(float logit, int expert) {
    const uint32_t bits = __float_as_uint(logit);
    return static_cast<uint64_t>(bits >> 31 ? ~bits : bits | 1U << 31) << 32 | (GK_MOST_EXPERTS - expert);
}

// A warp takes a token, and a lane EACH experts. Lane i is left with choice i.
template <typename T, int EACH> __global__ void __launch_bounds__(THREADS) choose_kernel(const gk_route_params p) {
    static_assert(GK_MOST_CHOICES <= WARP);
    const gk_routes &r = p.routes;
    const int lane = threadIdx.x % WARP;
    const int64_t token = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
    release_next_kernel(), wait_previous_kernel();
    if (token >= r.tokens) return;
    const bool live = !p.rows || p.rows[token].state == GK_ROW_LIVE;
    const T *from = static_cast<const T *>(p.logits) + token * p.stride;
    float logits[EACH];
    uint64_t ranks[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const int expert = i * WARP + lane;
        logits[i] = expert < r.count ? static_cast<float>(from[expert]) : -INFINITY;
        ranks[i] = expert < r.count ? rank_of(logits[i], expert) : 0;
    }
    int chosen = 0;
    for (int choice = 0; choice < r.top_k; choice++) {
        uint64_t best = 0;
#pragma unroll
        for (int i = 0; i < EACH; i++) best = Max{}(best, ranks[i]);
        const uint32_t high = __reduce_max_sync(ALL_LANES, static_cast<uint32_t>(best >> 32));
        const uint32_t low = __reduce_max_sync(ALL_LANES, best >> 32 == high ? static_cast<uint32_t>(best) : 0);
#pragma unroll
        for (int i = 0; i < EACH; i++) ranks[i] = static_cast<uint32_t>(ranks[i]) == low ? 0 : ranks[i];
        if (lane == choice) chosen = GK_MOST_EXPERTS - low;
    }
    const float logit = static_cast<float>(from[chosen]), top = __shfl_sync(ALL_LANES, logit, 0);
    const float weight = lane < r.top_k ? expf(logit - top) : 0;
    float total = p.normalises ? weight : 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) total += p.normalises ? 0 : expf(logits[i] - top);
    total = warp_reduce(total, Sum{});
    float *weights = r.weights + token * (r.top_k + 1);
    if (lane == 0 && p.stride > r.count) weights[r.top_k] = 1 / (1 + expf(-static_cast<float>(from[r.count])));
    if (lane >= r.top_k) return;
    r.experts[token * r.top_k + lane] = live ? chosen : -1, weights[lane] = weight / total;
    if (p.rows && live) gk_ring_line(&p, token)[lane] = static_cast<int16_t>(chosen);
}

// A block takes an expert, and a warp an equal stretch of the pairs.
__global__ void __launch_bounds__(GROUP_THREADS) group_kernel(const gk_routes r) {
    constexpr int WARPS = GROUP_THREADS / WARP;
    __shared__ int lower[WARPS], own[WARPS];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, expert = blockIdx.x, pairs = r.tokens * r.top_k;
    const int stretch = ceil_div(pairs, GROUP_THREADS) * WARP, first = warp * stretch;
    auto expert_of = [&](int i) { return first + i < pairs ? r.experts[first + i] : -1; };
    release_next_kernel(), wait_previous_kernel();
    int below = 0, equal = 0;
#pragma unroll 4
    for (int i = lane; i < stretch; i += WARP) {
        const int other = expert_of(i);
        below += other >= 0 && other < expert, equal += other == expert;
    }
    below = __reduce_add_sync(ALL_LANES, below), equal = __reduce_add_sync(ALL_LANES, equal);
    if (lane == 0) lower[warp] = below, own[warp] = equal;
    __syncthreads();
    int at = 0;
#pragma unroll
    for (int i = 0; i < WARPS; i++) at += lower[i] + (i < warp ? own[i] : 0);
    if (threadIdx.x == 0) r.starts[expert] = at;
    if (threadIdx.x == GROUP_THREADS - 1 && expert + 1 == r.count) r.starts[r.count] = at + equal;
    for (int i = lane; equal > 0 && i < stretch; i += WARP) {
        const unsigned ours = __ballot_sync(ALL_LANES, expert_of(i) == expert);
        if (ours >> lane & 1) r.order[at + __popc(ours & ((1U << lane) - 1))] = first + i;
        at += __popc(ours);
    }
}

// A thread takes eight elements of a token.
template <typename T> __global__ void __launch_bounds__(THREADS, 1) combine_kernel(const gk_combine_params p) {
    const int top_k = p.routes.top_k, column = (blockIdx.y * THREADS + threadIdx.x) * 8;
    const int64_t token = blockIdx.x;
    release_next_kernel(), wait_previous_kernel();
    if (column >= p.width) return;
    float sums[8];
    load8(sums, p.residual + token * p.width + column);
    const bool live = p.routes.experts[token * top_k] >= 0;
    auto add = [&](const void *from, int64_t row, int choice) {
        float x[8];
        load8(x, static_cast<const T *>(from) + row * p.width + column);
        const float weight = p.routes.weights[token * (top_k + 1) + choice];
#pragma unroll
        for (int i = 0; i < 8; i++) sums[i] += weight * x[i];
    };
#pragma unroll 8
    for (int choice = 0; choice < top_k; choice++) add(p.outputs, token * top_k + choice, choice);
    if (p.shared) add(p.shared, token, top_k);
    if (live) store8(p.residual + token * p.width + column, sums);
}

} // namespace

gk_status route(gk_context *ctx, const gk_route_params *p) {
    const gk_routes &r = p->routes;
    const Launch shape = {"choose", dim3(ceil_div(r.tokens, THREADS / WARP)), THREADS, 0, ctx->capturing};
    GK_TRY(with_dtype(p->dtype, [&](auto element) {
        using T = decltype(element);
        return launch(ctx, r.count <= 4 * WARP ? choose_kernel<T, 4> : choose_kernel<T, GK_MOST_EXPERTS / WARP>, shape,
                      *p);
    }));
    return launch(ctx, group_kernel, {"group", dim3(r.count), GROUP_THREADS, 0, ctx->capturing}, r);
}

gk_status combine(gk_context *ctx, const gk_combine_params *p) {
    const Launch shape = {"combine", dim3(p->routes.tokens, ceil_div(p->width, 8 * THREADS)), THREADS, 0,
                          ctx->capturing};
    return with_dtype(p->dtype,
                      [&](auto element) { return launch(ctx, combine_kernel<decltype(element)>, shape, *p); });
}

} // namespace gk
