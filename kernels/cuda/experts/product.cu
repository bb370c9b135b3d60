// The experts' products, on mma.sync.
//
// A block takes some rows of one expert's matrix, which are the tall side, and that expert's pairs, a tile at a time.
// An expert with no pair costs only its blocks' launch. With a gate, rows i and i + 8 of a warp's 16 are the gate and
// the up projection of one output, so that one lane has both. Memory bounds decode, and shared memory prefill.
#include "cuda/linear/linear.cuh"
#include "cuda/ops.cuh"
#include "experts.h"

#include <algorithm>

namespace gk {
namespace {

constexpr int THREADS = 128, WARPS = THREADS / WARP;
constexpr int FEW_PAIRS = 12; // for an expert on average, up to which the small tiles serve

template <int PAIRS_, int STRIPS_, int DEPTH_, int STAGES_> struct Shape {
    static constexpr int PAIRS = PAIRS_, STRIPS = STRIPS_, DEPTH = DEPTH_, STAGES = STAGES_;
    static constexpr int LINES = WARPS * STRIPS * 16, STAGE_BYTES = (LINES + PAIRS) * DEPTH * 2;
    static constexpr int CHUNKS = DEPTH / 8, STEP = THREADS / CHUNKS; // lines that the block copies at once
};

// Of the expert's matrix, for a line of the tile. It may be past the edge.
template <typename S> __device__ __forceinline__ int output_of(const gk_grouped_params &p, int line) {
    return p.gated ? blockIdx.x * (S::LINES / 2) + line / 16 * 8 + line % 8 : blockIdx.x * S::LINES + line;
}

template <typename T, typename S>
__device__ __forceinline__ void multiply(float (&sums)[S::STRIPS][S::PAIRS / 8][4], uint32_t stage) {
    const int lane = threadIdx.x % WARP, first_line = threadIdx.x / WARP * S::STRIPS * 16;
#pragma unroll
    for (int k = 0; k < S::DEPTH / 16; k++) {
        uint32_t a[S::STRIPS][4], b[4];
#pragma unroll
        for (int m = 0; m < S::STRIPS; m++)
            load_matrices(a[m], stage + swizzled<S::DEPTH>(first_line + m * 16 + lane % 16, 2 * k + lane / 16));
#pragma unroll
        for (int n = 0; n < S::PAIRS / 8; n += 2) {
            load_matrices(b, stage +
                                 swizzled<S::DEPTH>(S::LINES + n * 8 + lane % 8 + lane / 16 * 8, 2 * k + lane / 8 % 2));
#pragma unroll
            for (int m = 0; m < S::STRIPS; m++)
                mma_16x8x16<T>(sums[m][n], a[m], b[0], b[1]), mma_16x8x16<T>(sums[m][n + 1], a[m], b[2], b[3]);
        }
    }
}

template <typename T, typename S>
__device__ __forceinline__ void store(const float (&sums)[S::STRIPS][S::PAIRS / 8][4], const gk_grouped_params &p,
                                      int first, int end) {
    const int lane = threadIdx.x % WARP, first_line = threadIdx.x / WARP * S::STRIPS * 16 + lane / 4;
#pragma unroll
    for (int i = 0; i < S::PAIRS / 4; i++) {
        const int at = first + i / 2 * 8 + lane % 4 * 2 + i % 2;
        if (at >= end) continue;
        T *row = static_cast<T *>(p.out) + static_cast<int64_t>(p.routes.order[at]) * p.n;
#pragma unroll
        for (int m = 0; m < S::STRIPS; m++) {
            const float upper = sums[m][i / 2][i % 2], lower = sums[m][i / 2][2 + i % 2];
            const int output = output_of<S>(p, first_line + m * 16);
            if (output < p.n) row[output] = static_cast<T>(p.gated ? swiglu<T>(upper, lower, p.activation) : upper);
            if (output + 8 < p.n && !p.gated) row[output + 8] = static_cast<T>(lower);
        }
    }
}

// The grid is [tiles of lines, experts, shares of an expert's tiles of pairs].
template <typename T, typename S>
__global__ void __launch_bounds__(THREADS, 3) grouped_kernel(const gk_grouped_params p) {
    const uint32_t ring = shared_address(shared_memory());
    const int line = threadIdx.x / S::CHUNKS, chunk = threadIdx.x % S::CHUNKS, expert = blockIdx.y;
    const int base_slabs = ceil_div(p.k, S::DEPTH), slabs = base_slabs + ceil_div(p.rank, S::DEPTH);
    int lines[S::LINES / S::STEP]; // in all experts' matrices. Those past the edge repeat the last one
#pragma unroll
    for (int i = 0; i < S::LINES / S::STEP; i++) {
        const int own = line + i * S::STEP;
        lines[i] = (p.gated ? 2 * expert + own / 8 % 2 : expert) * p.n + min(output_of<S>(p, own), p.n - 1);
    }
    wait_previous_kernel(), release_next_kernel();
    const int begin = p.routes.starts[expert], end = p.routes.starts[expert + 1];

    for (int first = begin + blockIdx.z * S::PAIRS; first < end; first += gridDim.z * S::PAIRS) {
        int pairs[S::PAIRS / S::STEP], inputs[S::PAIRS / S::STEP];
#pragma unroll
        for (int i = 0; i < S::PAIRS / S::STEP; i++) {
            pairs[i] = p.routes.order[min(first + line + i * S::STEP, end - 1)];
            inputs[i] = p.by_token ? pairs[i] / p.routes.top_k : pairs[i];
        }
        // The adapter continues both factors, from the next whole slab.
        auto fetch = [&](int slab) {
            const bool in_base = slab < base_slabs;
            const int width = in_base ? p.k : p.rank, at = (in_base ? slab : slab - base_slabs) * S::DEPTH + chunk * 8;
            auto copy = [&](int to, const void *from, int64_t row, bool wanted) {
                copy16_async(ring + slab % S::STAGES * S::STAGE_BYTES + swizzled<S::DEPTH>(to, chunk),
                             static_cast<const T *>(from) + row * width + min(at, width - 8), wanted && at < width);
            };
            if (slab < slabs) {
#pragma unroll
                for (int i = 0; i < S::LINES / S::STEP; i++)
                    copy(line + i * S::STEP, in_base ? p.weights : p.adapter, lines[i], true);
#pragma unroll
                for (int i = 0; i < S::PAIRS / S::STEP; i++) {
                    const int own = line + i * S::STEP;
                    copy(S::LINES + own, in_base ? p.x : p.low, in_base ? inputs[i] : pairs[i], first + own < end);
                }
            }
            commit_copies();
        };
#pragma unroll 1
        for (int slab = 0; slab < S::STAGES; slab++) fetch(slab);
        float sums[S::STRIPS][S::PAIRS / 8][4] = {};
#pragma unroll 1
        for (int slab = 0; slab < slabs; slab++) {
            wait_copies<S::STAGES - 1>();
            __syncthreads();
            multiply<T, S>(sums, ring + slab % S::STAGES * S::STAGE_BYTES);
            __syncthreads();
            fetch(slab + S::STAGES);
        }
        store<T, S>(sums, p, first, end);
    }
}

// A router may favour a few experts, whose tiles then go to several blocks.
template <typename S> gk_status run(gk_context *ctx, const gk_grouped_params &p, int shares) {
    const dim3 grid(ceil_div(p.n, p.gated ? S::LINES / 2 : S::LINES), p.routes.count,
                    std::min(shares, ceil_div(p.routes.tokens, S::PAIRS)));
    const Launch shape = {"grouped", grid, THREADS, S::STAGES * S::STAGE_BYTES, ctx->capturing};
    return with_dtype(p.dtype,
                      [&](auto element) { return launch(ctx, grouped_kernel<decltype(element), S>, shape, p); });
}

} // namespace

gk_status grouped(gk_context *ctx, const gk_grouped_params *p) {
    if (p->k % 8 != 0) {
        return gk_fail(ctx, GK_UNSUPPORTED, "model: on a GPU an expert's width must be a multiple of 8, and it is %d",
                       p->k);
    }
    const gk_routes &r = p->routes;
    if (r.tokens * r.top_k > FEW_PAIRS * r.count) return run<Shape<64, 2, 64, 3>>(ctx, *p, r.tokens > 1024 ? 4 : 1);
    return r.tokens > 16 ? run<Shape<32, 1, 128, 3>>(ctx, *p, 1) : run<Shape<16, 1, 128, 3>>(ctx, *p, 1);
}

} // namespace gk
