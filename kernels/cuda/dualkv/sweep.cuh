// What the two sweeps on mma.sync share.
#pragma once

#include "mma.cuh"

namespace gk::dualkv {

struct Step {
    int block, head;
    __device__ __forceinline__ int64_t index(const BackwardPlan &plan) const {
        return static_cast<int64_t>(head) * plan.block_count + block;
    }
};

template <typename T, int D>
__device__ __forceinline__ void load_values(uint32_t (&v)[D / 16][4], const gk_dualkv_params &p, int key, int head,
                                            int size = D, int first = 0) {
#pragma unroll
    for (int half = 0; half < 2; half++, key += 8) {
        const auto *row = reinterpret_cast<const uint32_t *>(row_of<T>(p.v, key, head) + first + lane_column());
#pragma unroll
        for (int n = 0; n < D / 8; n++)
            v[n / 2][n % 2 * 2 + half] = key < p.tokens && first + 8 * n < size ? row[4 * n] : 0;
    }
}

// Deterministic sweeps add to a block's dQ in turn. One thread calls each, on either side of the block's additions
// and their barriers.
__device__ __forceinline__ void await_turn(const BackwardPlan &plan, const Sweep &sweep, int block, uint32_t added) {
    uint32_t turn = plan.turns.data[sweep.turns + block - sweep.first_block];
    while (*static_cast<volatile uint32_t *>(&plan.added.data[added]) != turn) continue;
    __threadfence();
}

__device__ __forceinline__ void end_turn(const BackwardPlan &plan, uint32_t added) {
    __threadfence(); // after the barrier, this orders the whole block's additions
    atomicAdd(&plan.added.data[added], 1U);
}

} // namespace gk::dualkv
