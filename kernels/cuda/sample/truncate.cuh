// Top-k, top-p and min-p, by steps 2 and 4 of the rule in sampling.h. A tile whose best score is too deep isn't read.
#pragma once

#include "draw.cuh"

namespace gk::sampler {

constexpr int DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS; // three digits cover a depth, and the first is 1/32 nat
constexpr uint32_t DEEPEST = UINT32_MAX - 1;           // what lies past gk_depth's range is never drawn
constexpr float BELOW_ROUNDING = 0.999F;

struct Reach {
    uint32_t bin;           // BINS if the goal is past the total
    uint64_t needed, spare; // of that bin's weight
};

// In two halves, as 64-bit atomics on shared memory are slow.
template <int THREADS> struct Histogram {
    uint32_t low[BINS], high[BINS];

    __device__ __forceinline__ void clear() {
#pragma unroll 1
        for (int bin = threadIdx.x; bin < BINS; bin += THREADS) low[bin] = high[bin] = 0;
        __syncthreads();
    }

    __device__ __forceinline__ void add(uint32_t bin, uint64_t weight) {
        const auto part = static_cast<uint32_t>(weight);
        const uint32_t carried = static_cast<uint32_t>(weight >> 32) + (atomicAdd(&low[bin], part) > ~part);
        if (carried) atomicAdd(&high[bin], carried);
    }

    // Where the running sum reaches wanted(total).
    template <typename Wanted> __device__ __forceinline__ Reach reach(Wanted wanted) const {
        __shared__ Reach found;
        __syncthreads();
        auto weight = [&](int bin) { return static_cast<uint64_t>(high[bin]) << 32 | low[bin]; };
        const RunningSum<THREADS, decltype(weight)> sum(BINS, weight);
        const uint64_t goal = wanted(sum.total);
        sum.find(goal - 1, [&](uint32_t bin, uint64_t rest) { found = {bin, rest + 1, weight(bin) - rest - 1}; });
        if (goal > sum.total && threadIdx.x == 0) found.bin = BINS;
        __syncthreads();
        return found;
    }
};

// A depth that top-k's doesn't exceed: k tiles have their best score within it.
template <int THREADS>
__device__ __forceinline__ uint32_t bound_top_k(const Row<THREADS> &row, Histogram<THREADS> &histogram) {
    constexpr int SHIFT = 32 - DIGIT_BITS;
    histogram.clear();
#pragma unroll 1
    for (int tile = threadIdx.x; tile < row.tiles; tile += THREADS) {
        const uint32_t depth = row.depth(row.sums[tile].top);
        if (depth <= DEEPEST) atomicAdd(&histogram.low[depth >> SHIFT], 1U);
    }
    const uint32_t bin = histogram.reach([&](uint64_t) { return row.facts.sampling.top_k; }).bin;
    return bin >= BINS - 1 ? DEEPEST : ((bin + 1) << SHIFT) - 1;
}

// A depth that keeps the fewest listed tokens within `limit` that reach `rest` in number or in mass, or `limit` if they
// never do. A `rest` of 0 stands for top-p's share of their own mass.
template <int THREADS>
__device__ __forceinline__ uint32_t select_depth(const Row<THREADS> &row, Histogram<THREADS> &histogram, uint32_t limit,
                                                 bool by_mass, uint64_t rest) {
    uint32_t prefix = 0;
#pragma unroll 1
    for (int known = 0;; known += DIGIT_BITS) {
        const int shift = max(0, 32 - known - DIGIT_BITS);
        const uint32_t span = min(UINT32_MAX >> known, limit - prefix);
        histogram.clear();
        row.visit_listed([&](int, const TileValues<TILE_LANES> &values) {
#pragma unroll
            for (float score : values.x) {
                const uint32_t past = row.depth(score) - prefix; // wraps for a token above the prefix
                if (past <= span)
                    histogram.add(past >> shift, by_mass ? gk_mass(row.p.vocab, weight_at(row.nats(score))) : 1);
            }
        });
        const Reach found =
            histogram.reach([&](uint64_t total) { return rest ? rest : gk_nucleus(&row.facts.sampling, total); });
        if (found.bin == BINS) return limit;
        prefix |= found.bin << shift;
        rest = found.needed;

        // If no token of the bin is light enough to be spared, further digits would keep the same ones.
        const uint32_t edge = min(prefix | ((1U << shift) - 1), limit);
        const uint64_t lightest = by_mass ? gk_mass(row.p.vocab, BELOW_ROUNDING * weight_at(gk_nats_at(edge))) : 1;
        if (shift == 0 || found.spare < lightest) return edge;
    }
}

// The first proposal that top-p and min-p keep, or -1. One pass weighs what lies above each. In the second case
// `limit` becomes a depth that the cutoff doesn't exceed.
template <int THREADS>
__device__ __forceinline__ int first_kept(Row<THREADS> &row, const Draws<GK_PROPOSALS> &proposals, uint32_t &limit) {
    __shared__ uint64_t per_warp[GK_PROPOSALS][WARP];
    float edge[GK_PROPOSALS], deepest = 0;
#pragma unroll
    for (int i = 0; i < GK_PROPOSALS; i++) {
        const uint32_t depth = row.depth(proposals.scores[i]);
        edge[i] = depth <= limit ? gk_nats_at(depth) : 0;
        deepest = fmaxf(deepest, edge[i]);
    }
    row.list_tiles([&](int tile) { return row.nats(row.sums[tile].top) < deepest; });

    uint64_t above[GK_PROPOSALS] = {};
    row.visit_listed([&](int, const TileValues<TILE_LANES> &values) {
        float part[GK_PROPOSALS] = {};
#pragma unroll
        for (float score : values.x) {
            const float nats = row.nats(score), weight = weight_at(nats);
#pragma unroll
            for (int i = 0; i < GK_PROPOSALS; i++) {
                if (nats < edge[i]) part[i] += weight;
            }
        }
#pragma unroll
        for (int i = 0; i < GK_PROPOSALS; i++) above[i] += gk_mass(row.p.vocab, part[i]);
    });
    const unsigned lane = threadIdx.x % WARP;
#pragma unroll
    for (int i = 0; i < GK_PROPOSALS; i++) {
        above[i] = warp_reduce(above[i], Sum{});
        if (lane == 0) per_warp[i][threadIdx.x / WARP] = above[i];
    }
    __syncthreads();

    const uint64_t nucleus = gk_nucleus(&row.facts.sampling, proposals.total);
#pragma unroll 1
    for (int i = 0; i < GK_PROPOSALS; i++) {
        const uint32_t depth = row.depth(proposals.scores[i]);
        if (depth > limit) continue;
        if (warp_reduce(lane < THREADS / WARP ? per_warp[i][lane] : 0, Sum{}) < nucleus) return proposals.tokens[i];
        limit = depth - 1;
    }
    return -1;
}

template <int THREADS> __device__ __forceinline__ int draw_truncated(Row<THREADS> &row, Histogram<THREADS> &histogram) {
    const gk_sampling &s = row.facts.sampling;
    uint32_t limit = min(gk_min_p_depth(&s), DEEPEST);
    uint64_t wanted = s.top_k;
    if (gk_proposes(&s)) {
        const Draws<GK_PROPOSALS> &proposals = draw<GK_PROPOSALS>(row, 1);
        if (int token = first_kept(row, proposals, limit); token >= 0) return token;
        wanted = gk_nucleus(&s, proposals.total);
    } else if (s.top_k > 0) {
        limit = bound_top_k(row, histogram);
    }
    row.list_down_to(limit);
#pragma unroll 1
    for (int by_mass = s.top_k == 0; by_mass <= (s.top_p < 1); by_mass++, wanted = 0)
        limit = select_depth(row, histogram, limit, by_mass, wanted);
    row.cut(min(limit, gk_min_p_depth(&s)));
    return draw<1>(row, 0).tokens[0];
}

} // namespace gk::sampler
