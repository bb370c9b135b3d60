// Step 3 of the rule in sampling.h: the block finds a tile from the sums, and a warp finds a token in it.
#pragma once

#include "tiles.cuh"

namespace gk::sampler {

// The sum over this lane and those before it.
__device__ __forceinline__ uint64_t warp_scan(uint64_t value) {
#pragma unroll
    for (int step = 1; step < WARP; step *= 2) {
        uint64_t before = __shfl_up_sync(ALL_LANES, value, step);
        if (threadIdx.x % WARP >= step) value += before;
    }
    return value;
}

// The running sum of weight(0) ... weight(count - 1), made by the whole block. A barrier must stand between two.
template <int THREADS, typename Weight> struct RunningSum {
    Weight weight;
    int first; // of this thread's adjacent indices
    uint64_t before, own = 0, total;

    __device__ __forceinline__ RunningSum(int count, Weight weight_) : weight(weight_) {
        __shared__ uint64_t per_warp[WARP];
        const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, each = ceil_div(count, THREADS);
        first = threadIdx.x * each;
#pragma unroll 1
        for (int i = first; i < min(first + each, count); i++) own += weight(i);
        const uint64_t through = warp_scan(own);
        if (lane == WARP - 1) per_warp[warp] = through;
        __syncthreads();
        const uint64_t of_warp = lane < THREADS / WARP ? per_warp[lane] : 0, warps = warp_scan(of_warp);
        before = __shfl_sync(ALL_LANES, warps - of_warp, warp) + through - own;
        total = __shfl_sync(ALL_LANES, warps, WARP - 1);
    }

    // For a target below the total, one thread calls found(index, rest): the sum first exceeds the target at
    // `index`, and is `rest` short of it before.
    template <typename Found> __device__ __forceinline__ void find(uint64_t target, Found found) const {
        uint64_t rest = target - before; // wraps if the target comes earlier
        if (rest >= own) return;
        int index = first;
#pragma unroll 1
        for (uint64_t step; rest >= (step = weight(index)); index++) rest -= step;
        found(index, rest);
    }
};

template <int COUNT> struct Draws {
    int tokens[COUNT];
    float scores[COUNT];
    uint64_t total; // the mass that they were drawn from
};

// Greedy is a draw with no noise, in which only the best have mass.
template <int THREADS>
__device__ __forceinline__ uint64_t mass_of(const Row<THREADS> &row, float top, float score, float count = 1) {
    if (row.facts.sampling.temperature == 0) return score == top;
    return gk_mass(row.p.vocab, count * weight_at((top - score) * row.inv_temperature()));
}

// Makes the draws numbered from `first_draw` on, a warp for each. The result is in shared memory.
template <int COUNT, int THREADS>
__device__ __forceinline__ const Draws<COUNT> &draw(const Row<THREADS> &row, int first_draw) {
    __shared__ Draws<COUNT> draws;
    __shared__ uint64_t tile_noise[COUNT];
    __shared__ int tiles[COUNT];
    const int warp = threadIdx.x / WARP;
    gk_noise noise = {};
    if (warp < COUNT) {
        if (row.facts.sampling.temperature > 0)
            noise = gk_noise_of(row.facts.sampling.seed, &row.facts.state, first_draw + warp);
        if (threadIdx.x % WARP == 0) tile_noise[warp] = noise.tile;
    }
    auto mass = [&](int tile) { return mass_of(row, row.best, row.sums[tile].top, row.sums[tile].total); };
    const RunningSum<THREADS, decltype(mass)> sum(row.tiles, mass);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        sum.find(gk_share(sum.total, tile_noise[i]), [&](int tile, uint64_t) { tiles[i] = tile; });
    if (threadIdx.x == 0) draws.total = sum.total;
    __syncthreads();

    if (warp < COUNT) {
        constexpr int EACH = TileValues<WARP>::COUNT;
        const TileValues<WARP> values = row.template scores<WARP>(tiles[warp]);
        const float top = values.top();
        uint64_t masses[EACH], own = 0;
#pragma unroll
        for (int i = 0; i < EACH; i++) own += masses[i] = mass_of(row, top, values.x[i]);
        const uint64_t through = warp_scan(own);
        uint64_t rest = gk_share(__shfl_sync(ALL_LANES, through, WARP - 1), noise.token) - (through - own);
#pragma unroll
        for (int i = 0; i < EACH; rest -= masses[i++]) { // wraps past the token, as before it
            if (rest < masses[i]) draws.tokens[warp] = values.token(i), draws.scores[warp] = values.x[i];
        }
    }
    __syncthreads();
    return draws;
}

} // namespace gk::sampler
