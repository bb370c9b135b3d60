// How the sampler sees a row: a sum for each tile, and the scores of the few tiles that it asks for.
#pragma once

#include "cuda/common.cuh"
#include "sampling.h"

namespace gk::sampler {

constexpr int TILE_LANES = 8; // read a tile together: four 16-byte loads in flight for each, and three shuffles a sum

__host__ __device__ constexpr int tiles_of(int vocab) { return ceil_div<int>(vocab, GK_SUM_TILE); }

__device__ __forceinline__ float weight_at(float nats) { return exp2_approx(nats * -LOG2_E); }

// What a block knows of its row. In shared memory, as truncation has no register to spare.
struct RowFacts {
    gk_sampling sampling;
    gk_row state;
    int banned;        // EOS tokens: all or none
    bool rescored;     // some scores are not the logits
    gk_tile_sum whole; // of all its logits
};

// A lane's part of a tile that LANES adjacent lanes hold. Tokens past the vocabulary are -inf.
template <int LANES> struct TileValues {
    static constexpr int COUNT = GK_SUM_TILE / LANES, STRIDE = 4 * LANES;
    float x[COUNT];
    int first;

    __device__ __forceinline__ int token(int i) const { return first + i / 4 * STRIDE + i % 4; }

    __device__ __forceinline__ TileValues(const float *logits, int vocab, int tile)
        : first(tile * GK_SUM_TILE + threadIdx.x % LANES * 4) {
        if (vocab % 4 == 0 && token(COUNT - 1) < vocab) {
#pragma unroll
            for (int i = 0; i < COUNT; i += 4) {
                float4 quad = *reinterpret_cast<const float4 *>(logits + token(i));
                x[i] = quad.x, x[i + 1] = quad.y, x[i + 2] = quad.z, x[i + 3] = quad.w;
            }
            return;
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) x[i] = token(i) < vocab ? logits[token(i)] : -INFINITY;
    }

    // From logits to scores. Bit i of a mask stands for x[i].
    __device__ __forceinline__ void rescore(int vocab, const RowFacts &row) {
        const gk_sampling &s = row.sampling;
        uint32_t seen = 0, banned = 0;
#pragma unroll
        for (int i = 0; i < COUNT; i += 4) {
            if (s.seen && token(i) < vocab)
                seen |= (s.seen[(first >> 5) + i / 4 * STRIDE / 32] >> (first & 31) & 15) << i;
        }
#pragma unroll 1
        for (int e = row.banned; e-- > 0;) {
            uint32_t offset = s.eos[e] - first;
            if (offset < GK_SUM_TILE && offset % STRIDE < 4) banned |= 1U << (offset / STRIDE * 4 + offset % STRIDE);
        }
        if (first < vocab && gk_is_biased(&s.bias, first)) {
#pragma unroll
            for (int i = 0; i < COUNT; i++) x[i] += gk_bias_of(&s.bias, token(i));
        }
        // A lane seldom has two, so this divides once where a test for each value would make the warp divide for most.
#pragma unroll 1
        for (uint32_t left = seen | banned; left; left &= left - 1) {
            const uint32_t bit = left & -left;
            float value = 0;
#pragma unroll
            for (int i = 0; i < COUNT; i++) value = bit == 1U << i ? x[i] : value;
            value = banned & bit ? -INFINITY : seen & bit ? gk_penalized(&s, value) : value;
#pragma unroll
            for (int i = 0; i < COUNT; i++) x[i] = bit == 1U << i ? value : x[i];
        }
    }

    __device__ __forceinline__ float top() const {
        float most = x[0];
#pragma unroll
        for (float value : x) most = fmaxf(most, value);
        return warp_reduce<LANES>(most, Max{});
    }

    __device__ __forceinline__ gk_tile_sum sum(float inv_temperature) const {
        const float most = top(), base = most == -INFINITY ? 0 : most;
        float total = 0;
#pragma unroll
        for (float value : x) total += weight_at((base - value) * inv_temperature);
        return {most, warp_reduce<LANES>(total, Sum{})};
    }
};

// A block's row. Methods that aren't const, and visit_listed, are called by the whole block.
template <int THREADS> struct Row {
    const gk_sample_params &p;
    const RowFacts &facts;
    const float *logits;
    const int tiles;
    gk_tile_sum *sums; // [tiles]: of the logits at first, then of the scores, then of those kept
    int *list;         // [tiles]: in no fixed order, so only integers are added across it
    int listed = 0;
    float best = 0;               // score
    uint32_t cutoff = UINT32_MAX; // `sums` leaves out the tokens deeper than this

    __device__ __forceinline__ float inv_temperature() const { return facts.sampling.inv_temperature; }
    __device__ __forceinline__ float nats(float score) const { return (best - score) * inv_temperature(); }
    __device__ __forceinline__ uint32_t depth(float score) const { return gk_depth(nats(score)); }

    template <int LANES> __device__ __forceinline__ TileValues<LANES> scores(int tile) const {
        TileValues<LANES> values(logits, p.vocab, tile);
        // Read each time, or it would take a register.
        if (*static_cast<const volatile bool *>(&facts.rescored)) values.rescore(p.vocab, facts);
        if (cutoff == UINT32_MAX) return values;
#pragma unroll
        for (float &score : values.x) score = depth(score) > cutoff ? -INFINITY : score;
        return values;
    }

    // Tile t belongs to thread t % THREADS here and in find_best, so its own writes to `sums` need no barrier.
    template <typename Wanted> __device__ __forceinline__ void list_tiles(Wanted wanted) {
        __shared__ int count;
        __syncthreads(); // the last list's readers are done
        if (threadIdx.x == 0) count = 0;
        __syncthreads();
#pragma unroll 1
        for (int tile = threadIdx.x; tile < tiles; tile += THREADS) {
            if (wanted(tile)) list[atomicAdd(&count, 1)] = tile;
        }
        __syncthreads();
        listed = count;
    }

    __device__ __forceinline__ void list_down_to(uint32_t limit) {
        list_tiles([&](int tile) { return depth(sums[tile].top) <= limit; });
    }

    // Calls visit(tile, scores) in whole warps. Lanes past the list's end get tile number `tiles`, which is all -inf.
    template <typename Visit> __device__ __forceinline__ void visit_listed(Visit visit) const {
#pragma unroll 1
        for (int warp_at = threadIdx.x / WARP * (WARP / TILE_LANES); warp_at < listed;
             warp_at += THREADS / TILE_LANES) {
            const int at = warp_at + threadIdx.x % WARP / TILE_LANES, tile = at < listed ? list[at] : tiles;
            visit(tile, scores<TILE_LANES>(tile));
        }
    }

    __device__ __forceinline__ void sum_listed() {
        visit_listed([&](int tile, const TileValues<TILE_LANES> &values) {
            gk_tile_sum sum = values.sum(inv_temperature());
            if (tile < tiles && threadIdx.x % TILE_LANES == 0) sums[tile] = sum;
        });
        __syncthreads();
    }

    __device__ __forceinline__ void find_best() {
        best = -INFINITY;
#pragma unroll 1
        for (int tile = threadIdx.x; tile < tiles; tile += THREADS) best = fmaxf(best, sums[tile].top);
        best = block_reduce(best, -INFINITY, Max{});
    }

    // Sums again the tiles that hold a biased, seen or banned token.
    __device__ __forceinline__ void rescore() {
        const gk_sampling &s = facts.sampling;
        list_tiles([&](int tile) {
            uint32_t touched = gk_is_biased(&s.bias, tile * GK_SUM_TILE);
#pragma unroll
            for (int i = 0; i < GK_SUM_TILE / 32; i++) {
                const int word = tile * (GK_SUM_TILE / 32) + i;
                if (s.seen && 32 * word < p.vocab) touched |= s.seen[word];
            }
#pragma unroll 1
            for (int e = facts.banned; e-- > 0;) touched |= s.eos[e] / GK_SUM_TILE == tile;
            return touched != 0;
        });
        sum_listed();
        find_best();
    }

    // Drops the tokens deeper than `limit`.
    __device__ __forceinline__ void cut(uint32_t limit) {
        cutoff = limit;
        list_tiles([&](int tile) {
            const bool kept = depth(sums[tile].top) <= limit;
            if (!kept) sums[tile].total = 0;
            return kept;
        });
        sum_listed();
    }
};

} // namespace gk::sampler
