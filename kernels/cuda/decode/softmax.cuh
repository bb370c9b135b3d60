// Decode attention's inner step: 16 queries against one page, on tensor cores.
#pragma once

#include "cuda/common.cuh"

namespace gk {

constexpr int TILE_ROWS = GK_NARROW_QUERIES; // queries in one MMA
static_assert(GK_PAGE == 16);

// Floats in one query's result: the weighted sums, then the base of the weights and their total.
template <int D> constexpr int RESULT_WIDTH = D + GK_PARTIAL_TAIL;

// A wide head would not fit one warp's registers, so a team of adjacent warps takes a slice of its columns each.
template <typename H> constexpr int SLICES = H::D > GK_NARROW_HEAD ? H::D / GK_NARROW_HEAD : 1;

// One warp's online softmax, in base 2. A lane has rows lane / 4 and lane / 4 + 8.
template <typename T, typename H, int WARPS> struct WarpAttention {
    static constexpr int D = H::D / SLICES<H>;
    // With a window, a row may meet a page of which it sees nothing before it has seen any key.
    static constexpr float FIRST_BASE = H::GENERAL ? -1e30F : -INFINITY;
    // The base follows the best score only when that gets this far ahead, so most pages rescale nothing.
    // Weights then stay below 2^8, which fp16 holds. The base is a whole number: see rounding_of().
    static constexpr float SLACK = 8;
    uint32_t q[D / 16][4];
    float sums[D / 8][4] = {}, base[2] = {FIRST_BASE, FIRST_BASE}, best[2] = {-INFINITY, -INFINITY}, total[2] = {};
    int floors[2] = {}; // the first position that each row sees
    const int lane = threadIdx.x % WARP, slice = threadIdx.x / WARP % SLICES<H>;
    int turn = 0;

    // Here and below, XOR with 32 * k moves a swizzled address on by k pairs of chunks.
    __device__ __forceinline__ void load_queries(uint32_t tile, int first) {
        const uint32_t at = tile + swizzled<H::D>(first + lane % 16, lane / 16) + slice * D * 2;
#pragma unroll
        for (int k = 0; k < D / 16; k++) load_matrices(q[k], at ^ 32 * k);
    }

    __device__ __forceinline__ void meet_team() const {
        static_assert(SLICES<H> == 1 || WARPS <= 2 * SLICES<H>);
        constexpr int THREADS = SLICES<H> * WARP;
        threadIdx.x < THREADS ? named_barrier_wait(1, THREADS) : named_barrier_wait(2, THREADS);
    }

    // Every warp of the team adds in the same order. With two buffers, one barrier is enough.
    __device__ __forceinline__ void add_slices(float (&s)[2][4]) {
        __shared__ float4 parts[2][WARPS / SLICES<H>][SLICES<H>][2][WARP];
        const int team = threadIdx.x / WARP / SLICES<H>;
        auto &ours = parts[turn ^= 1][team];
#pragma unroll
        for (int n = 0; n < 2; n++) ours[slice][n][lane] = make_float4(s[n][0], s[n][1], s[n][2], s[n][3]);
        meet_team();
#pragma unroll
        for (int n = 0; n < 2; n++) {
            s[n][0] = s[n][1] = s[n][2] = s[n][3] = 0;
#pragma unroll
            for (int i = 0; i < SLICES<H>; i++) {
                const float4 x = ours[i][n][lane];
                s[n][0] += x.x, s[n][1] += x.y, s[n][2] += x.z, s[n][3] += x.w;
            }
        }
    }

    // `page` is the warp's slice of one, whose first key is at `position`.
    __device__ __forceinline__ void attend(uint32_t page, int keys, int position, float scale) {
        const uint32_t keys_at = page + swizzled<D>(lane % 8 + lane / 16 * 8, lane / 8 % 2);
        const uint32_t values_at = page + swizzled<D>(GK_PAGE + lane % 16, lane / 16);
        float s[2][4] = {};
#pragma unroll
        for (int k = 0; k < D / 16; k++) {
            uint32_t b[4];
            load_matrices(b, keys_at ^ 32 * k);
            mma_16x8x16<T>(s[0], q[k], b[0], b[1]);
            mma_16x8x16<T>(s[1], q[k], b[2], b[3]);
        }
        if constexpr (SLICES<H> != 1) add_slices(s);
        float x[2][4];
        keys -= lane % 4 * 2, position += lane % 4 * 2;
#pragma unroll
        for (int r = 0; r < 2; r++) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int key = i / 2 * 8 + i % 2;
                const bool seen = key < keys && (!H::GENERAL || key >= floors[r] - position);
                x[r][i] = seen ? s[i / 2][2 * r + i % 2] * scale : -INFINITY;
            }
            best[r] = fmaxf(fmaxf(fmaxf(x[r][0], x[r][1]), best[r]), fmaxf(x[r][2], x[r][3]));
        }
        if (__any_sync(ALL_LANES, best[0] > base[0] + SLACK || best[1] > base[1] + SLACK)) rebase();

        uint32_t weights[4];
#pragma unroll
        for (int r = 0; r < 2; r++) {
#pragma unroll
            for (int i = 0; i < 4; i++) x[r][i] = exp2_approx(x[r][i] - base[r]);
            total[r] += (x[r][0] + x[r][1]) + (x[r][2] + x[r][3]);
            weights[r] = pack2<T>(x[r][0], x[r][1]), weights[r + 2] = pack2<T>(x[r][2], x[r][3]);
        }
#pragma unroll
        for (int n = 0; n < D / 16; n++) {
            uint32_t b[4];
            load_matrices_transposed(b, values_at ^ 32 * n);
            mma_16x8x16<T>(sums[2 * n], weights, b[0], b[1]);
            mma_16x8x16<T>(sums[2 * n + 1], weights, b[2], b[3]);
        }
    }

    __device__ __forceinline__ void rebase() {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const float top = warp_reduce<4>(best[r], Max{});
            const float next = ceilf(H::GENERAL ? fmaxf(top, FIRST_BASE) : top), decay = exp2_approx(base[r] - next);
            base[r] = next;
            total[r] *= decay;
#pragma unroll
            for (int n = 0; n < D / 8; n++) sums[n][2 * r] *= decay, sums[n][2 * r + 1] *= decay;
        }
    }

    // To [TILE_ROWS, RESULT_WIDTH], against the best score as the base.
    __device__ __forceinline__ void store(float *results) const {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float *row = results + (lane / 4 + 8 * r) * RESULT_WIDTH<H::D>, sum = warp_reduce<4>(total[r], Sum{});
            const float top = warp_reduce<4>(best[r], Max{}), scale = top == -INFINITY ? 1 : exp2_approx(base[r] - top);
#pragma unroll
            for (int n = 0; n < D / 8; n++) {
                *reinterpret_cast<float2 *>(row + slice * D + n * 8 + lane % 4 * 2) =
                    make_float2(sums[n][2 * r] * scale, sums[n][2 * r + 1] * scale);
            }
            if (lane % 4 == 0 && slice == 0) *reinterpret_cast<float2 *>(row + H::D) = make_float2(top, sum * scale);
        }
    }
};

} // namespace gk
