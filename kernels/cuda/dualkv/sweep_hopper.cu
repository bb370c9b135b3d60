// The main kernel of DualKV backward on wgmma; sweep.cu has the formulas.
//
// One thread draws sweeps from a counter, and streams their K and V and then each step's Q, dO and
// statistics into rings. Each math warpgroup keeps dK and dV of 64 keys in registers. dS^T crosses
// shared memory, and each warpgroup makes a 64 x 64 half of the step's dQ from it, which another thread
// has the copy engine add to the sums. One warpgroup's products run under the other's exponentials.
// Shared memory's bandwidth and the tensor cores bound it about equally: a product 64 wide reads its
// operands for as long as it computes.
#include "hopper.cuh"

#include <algorithm>

namespace gk::dualkv {
namespace {

constexpr int STAGES = 2; // of Q and dO: a third does not fit in shared memory

struct Maps {
    CUtensorMap q, k, v, d_out;
};

template <int D> struct Shared {
    static constexpr int QUERIES = step_queries(true, D);
    Panels<TILE_KEYS, D> k, v;
    Panels<QUERIES, D> q[STAGES], d_out[STAGES];
    Panels<TILE_KEYS, QUERIES> ds[2];
    float4 dq[QUERIES / 16][D / 8][WARP];
    float stats[STAGES][2 * QUERIES];
    Sweep sweep; // comes with k and v; no blocks means no more sweeps
    Ring<1> kv_ring, dq_ring;
    Ring<STAGES> q_ring;
    Barrier ds_full[2];
};

#if GK_HOPPER_CODE

template <int D>
__device__ __forceinline__ void load(Shared<D> &shared, const Maps &maps, const gk_dualkv_params &p,
                                     const BackwardPlan &plan) {
    constexpr int QUERIES = Shared<D>::QUERIES;
    for (uint32_t round = 0, step = 0;; round++) {
        // Even the first sweep is drawn: every earlier one is then sure to be on a running block.
        uint32_t ticket = atomicAdd(plan.ticket.data, 1U);
        bool more = ticket < plan.sweep_count;
        Sweep sweep = more ? plan.sweeps.data[ticket] : Sweep{};
        Barrier &kv_full = shared.kv_ring.claim(round);
        shared.sweep = sweep;
        kv_full.arrive_expecting(more ? 2 * sizeof shared.k : 0);
        if (!more) return;
        shared.k.fetch(maps.k, sweep.key_tile * TILE_KEYS, sweep.kv_head, kv_full);
        shared.v.fetch(maps.v, sweep.key_tile * TILE_KEYS, sweep.kv_head, kv_full);

        for (int block = sweep.end_block - 1; block >= sweep.first_block; block--) {
#pragma unroll 1
            for (int head = sweep.kv_head * plan.group; head < (sweep.kv_head + 1) * plan.group; head++, step++) {
                uint32_t stage = step % STAGES;
                int64_t index = static_cast<int64_t>(head) * plan.block_count + block;
                Barrier &full = shared.q_ring.claim(step);
                full.arrive_expecting(2 * sizeof shared.q[0] + sizeof shared.stats[0]);
                shared.q[stage].fetch(maps.q, block * QUERIES, head, full);
                shared.d_out[stage].fetch(maps.d_out, block * QUERIES, head, full);
                const float *stats = plan.stats.data + index * 2 * QUERIES;
                copy_bytes_async(shared.stats[stage], stats, sizeof shared.stats[0], full);
            }
        }
    }
}

template <int D>
__device__ __forceinline__ void add_query_gradients(Shared<D> &shared, const gk_dualkv_params &p,
                                                    const BackwardPlan &plan) {
    for (uint32_t round = 0, step = 0;; round++) {
        shared.kv_ring.wait(round);
        const Sweep sweep = shared.sweep;
        if (sweep.end_block == 0) return;
        shared.kv_ring.release(round);

        for (int block = sweep.end_block - 1; block >= sweep.first_block; block--) {
            uint32_t turn = plan.deterministic ? plan.turns.data[sweep.turns + block - sweep.first_block] : 0;
#pragma unroll 1
            for (int head = sweep.kv_head * plan.group; head < (sweep.kv_head + 1) * plan.group; head++, step++) {
                int64_t index = static_cast<int64_t>(head) * plan.block_count + block;
                uint32_t *added = plan.added.data + index;
                if (plan.deterministic) {
                    while (load_acquire(added) != turn) continue;
                    fence_async_global();
                }
                shared.dq_ring.wait(step);
                add_floats_async(plan.dq.data + index * Shared<D>::QUERIES * D, shared.dq, sizeof shared.dq);
                wait_additions_read();
                shared.dq_ring.release(step);
                if (plan.deterministic) {
                    wait_additions_done();
                    fence_async_global();
                    store_release(added, turn + 1);
                }
            }
        }
    }
}

template <typename T, int D>
__device__ __forceinline__ void differentiate(Shared<D> &shared, const gk_dualkv_params &p, const BackwardPlan &plan,
                                              int warp) {
    constexpr int QUERIES = Shared<D>::QUERIES;
    int side = warp / 4;
    int query_panel = D == PANEL ? side : 0, dim_panel = D == PANEL ? 0 : side; // this side's half of dQ
    uint32_t ds_lane = swizzled<PANEL>(16 * warp + lane_index() % 16, lane_index() / 16);

    for (uint32_t round = 0, step = 0;; round++) {
        shared.kv_ring.wait(round);
        if (shared.sweep.end_block == 0) return;
        Keys keys(plan, shared.sweep.key_tile, warp);
        float dk[D / 8][4] = {}, dv[D / 8][4] = {};

        for (int block = shared.sweep.end_block - 1; block >= shared.sweep.first_block; block--) {
#pragma unroll 1
            for (int left = plan.group; left > 0; left--, step++) {
                uint32_t stage = step % STAGES;
                float s[QUERIES / 8][4], ds[QUERIES / 8][4], dq[PANEL / 8][4];
                uint32_t prob[QUERIES / 16][4], grad[QUERIES / 16][4];
                shared.q_ring.wait(step);
                Columns<QUERIES / 8> lse(shared.stats[stage]); // before the products crowd shared memory
                start_product<T, false>(s, shared.k.rows(64 * side), shared.q[stage].rows());
                start_product<T, false>(ds, shared.v.rows(64 * side), shared.d_out[stage].rows());
                wait_products<1>();
                pin(s);
                keys.mask(s, block * QUERIES);
                to_probabilities(s, lse, p.scale * LOG2_E);
                Columns<QUERIES / 8> delta(shared.stats[stage] + QUERIES);
                wait_products<0>();
                pin(ds);
                to_score_gradient(ds, s, delta);
                to_operand<T>(prob, s);
                to_operand<T>(grad, ds);
                pin(prob);
                pin(grad);
                start_product<T, true>(dv, prob, shared.d_out[stage].columns());
                start_product<T, true>(dk, grad, shared.q[stage].columns());

                // This buffer is free: every thread finished reading it before it wrote the last step's dS.
                auto &ds_tile = shared.ds[step % 2];
#pragma unroll
                for (int i = 0; i < QUERIES / 16; i++) {
                    store_matrices(shared_address(ds_tile.data[i / 4]) + (ds_lane ^ (i % 4 * 32)), grad[i]);
                }
                fence_async_shared();
                shared.ds_full[step % 2].arrive();
                shared.ds_full[step % 2].wait(step / 2 & 1);
                start_product<T, false>(dq, ds_tile.columns(query_panel), shared.k.columns(dim_panel));
                wait_products<1>();
                shared.q_ring.release(step);
                wait_products<0>();
                pin(dq);
                pin(dk);
                pin(dv);

                Barrier &dq_full = shared.dq_ring.claim(step);
#pragma unroll
                for (int n = 0; n < PANEL / 8; n++) {
                    shared.dq[4 * query_panel + warp % 4][8 * dim_panel + n][lane_index()] =
                        make_float4(dq[n][0], dq[n][1], dq[n][2], dq[n][3]);
                }
                fence_async_shared();
                dq_full.arrive();
            }
        }
        const Sweep sweep = shared.sweep;
        shared.kv_ring.release(round);
        keys.store<T>(p, plan, sweep, dk, dv);
    }
}

#endif

template <typename T, int D>
__global__ void __launch_bounds__(HOPPER_THREADS, 1)
    sweep_hopper_kernel(const __grid_constant__ Maps maps, const gk_dualkv_params p, const BackwardPlan plan) {
#if GK_HOPPER_CODE
    auto &shared = *reinterpret_cast<Shared<D> *>(shared_memory());
    if (threadIdx.x == 0) {
        shared.kv_ring.init(1, MATH_THREADS + 1);
        shared.q_ring.init(1, MATH_THREADS);
        shared.dq_ring.init(MATH_THREADS, 1);
        for (Barrier &full : shared.ds_full) full.init(MATH_THREADS);
        fence_async_shared();
    }
    __syncthreads();
    int warp = warp_index();
    if (warp < 4) {
        shrink_registers<24>();
        if (threadIdx.x == 0) load(shared, maps, p, plan);
        if (threadIdx.x == WARP) add_query_gradients(shared, p, plan);
    } else {
        grow_registers<240>();
        differentiate<T>(shared, p, plan, warp - 4);
    }
#else
    __trap();
#endif
}

} // namespace

gk_status sweep_hopper(gk_context *ctx, const gk_dualkv_params &p, const BackwardPlan &plan) {
    Maps maps;
    GK_TRY(map_tensor(ctx, &maps.q, p, p.q, p.q_heads, plan.block_queries));
    GK_TRY(map_tensor(ctx, &maps.d_out, p, p.d_out, p.q_heads, plan.block_queries));
    GK_TRY(map_tensor(ctx, &maps.k, p, p.k, p.kv_heads, TILE_KEYS));
    GK_TRY(map_tensor(ctx, &maps.v, p, p.v, p.kv_heads, TILE_KEYS));
    return with_plain_head(p.dtype, p.head_dim, [&](auto element, auto head) {
        constexpr int D = decltype(head)::D;
        dim3 grid(std::min(plan.sweep_count, ctx->processors));
        Launch shape = {"dualkv_sweep", grid, HOPPER_THREADS, sizeof(Shared<D>)};
        return launch(ctx, sweep_hopper_kernel<decltype(element), D>, shape, maps, p, plan);
    });
}

} // namespace gk::dualkv
