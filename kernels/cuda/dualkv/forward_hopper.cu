// DualKV forward on wgmma; forward.cu has the shapes and the meaning of an item.
//
// One thread draws items from a counter and streams their Q, K and V into rings. Each math warpgroup
// keeps 64 of the tile's 128 rows, and takes 128 keys a step. It starts a step's scores together with
// the last step's values, so that its softmax runs under a product; and the two warpgroups take turns
// to start theirs, so that one's softmax runs under the other's products.
// The tensor cores bound it at head size 128. At 64 the exponentials take as long as the products.
#include "hopper.cuh"

#include <algorithm>

namespace gk::dualkv {
namespace {

constexpr int KEYS = step_keys(true);

struct Maps {
    CUtensorMap q, k, v;
};

template <int D> struct Shared {
    static constexpr int STAGES = 256 / D; // 128 KB of K and V
    Panels<TILE_ROWS, D> q[2];             // the next item's arrives during this one
    Panels<KEYS, D> k[STAGES], v[STAGES];
    Item item[2];       // comes with q; no steps means no more items
    int2 range[STAGES]; // comes with k: its first key, and the end of its span
    Ring<2> q_ring;
    Ring<STAGES> k_ring, v_ring;
};

#if GK_HOPPER_CODE

template <int D>
__device__ __forceinline__ void load(Shared<D> &shared, const Maps &maps, const gk_dualkv_params &p,
                                     const ForwardPlan &plan) {
    uint32_t step = 0;
    for (uint32_t round = 0, index = blockIdx.x;; round++) {
        bool more = index < plan.item_count;
        Item item = more ? find_item(p, plan, static_cast<int>(index)) : Item{};
        Barrier &q_full = shared.q_ring.claim(round);
        shared.item[round % 2] = item;
        q_full.arrive_expecting(more ? plan.tile_tokens * plan.packed_heads * D * 2 : 0);
        if (!more) return;
        // Rows that the box leaves out keep old bits. They affect no other row, and are never stored.
        shared.q[round % 2].fetch(maps.q, item.tile.first, item.head, q_full);

        Span keys = item.tile.keys;
#pragma unroll 1
        for (int left = item.tile.steps; left > 0; left--, step++) {
            uint32_t stage = step % Shared<D>::STAGES;
            Barrier &k_full = shared.k_ring.claim(step);
            shared.range[stage] = make_int2(keys.begin, keys.end);
            k_full.arrive_expecting(sizeof shared.k[0]);
            shared.k[stage].fetch(maps.k, keys.begin, item.kv_head, k_full);
            // As late as will hide its latency: an item drawn early could have gone to an idle block.
            if (left == 1) index = gridDim.x + atomicAdd(static_cast<uint32_t *>(p.scratch), 1U);
            Barrier &v_full = shared.v_ring.claim(step);
            v_full.arrive_expecting(sizeof shared.v[0]);
            shared.v[stage].fetch(maps.v, keys.begin, item.kv_head, v_full);
            advance<KEYS>(keys, plan.spans.data);
        }
    }
}

template <typename T, int D>
__device__ __forceinline__ void attend(Shared<D> &shared, const gk_dualkv_params &p, const ForwardPlan &plan,
                                       int warp) {
    constexpr int STAGES = Shared<D>::STAGES;
    int side = warp / 4, my_turn = 1 + side, other_turn = 2 - side; // named barriers
    if (side == 1) named_barrier_arrive(other_turn, MATH_THREADS);

    for (uint32_t round = 0, step = 0;; round++, step++) {
        shared.q_ring.wait(round);
        const Item item = shared.item[round % 2];
        if (item.tile.steps == 0) break;
        auto q = shared.q[round % 2].rows(64 * side);
        Softmax softmax;
        float out[D / 8][4] = {}, s[KEYS / 8][4], factor[2];
        uint32_t weights[KEYS / 16][4];

        auto start_scores = [&] {
            shared.k_ring.wait(step);
            named_barrier_wait(my_turn, MATH_THREADS);
            start_product<T, false>(s, q, shared.k[step % STAGES].rows());
        };
        auto weigh_scores = [&](int2 range) {
            pin(s);
            shared.k_ring.release(step);
            if (min(range.y, item.tile.first + 1) - range.x < KEYS)
                mask(s, plan, item.tile.first, 16 * warp, range.x, range.y);
            softmax.weigh(s, factor, p.scale * LOG2_E);
            pin(s);
            // Waiting for V here also ends the basic block, or ptxas would wait for the product before the softmax.
            shared.v_ring.wait(step);
        };
        auto start_values = [&](uint32_t of_step) {
            rescale(out, factor);
            start_product<T, true>(out, weights, shared.v[of_step % STAGES].columns());
        };
        auto finish_values = [&](uint32_t of_step) {
            wait_products<0>();
            pin(out);
            shared.v_ring.release(of_step);
        };

        start_scores();
        named_barrier_arrive(other_turn, MATH_THREADS);
        int2 range = shared.range[step % STAGES];
        wait_products<0>();
        weigh_scores(range);
        to_operand<T>(weights, s);
        pin(weights);
        for (int left = item.tile.steps - 1; left > 0; left--) {
            step++;
            start_scores();
            start_values(step - 1);
            named_barrier_arrive(other_turn, MATH_THREADS);
            range = shared.range[step % STAGES];
            wait_products<1>();
            weigh_scores(range);
            finish_values(step - 1);
            to_operand<T>(weights, s);
            pin(weights);
        }
        shared.q_ring.release(round);
        start_values(step);
        finish_values(step);
        softmax.store<T>(p, plan, item, 16 * warp, out);
    }
    if (side == 0) named_barrier_wait(my_turn, MATH_THREADS); // takes up the last arrival
}

#endif

template <typename T, int D>
__global__ void __launch_bounds__(HOPPER_THREADS, 1)
    forward_hopper_kernel(const __grid_constant__ Maps maps, const gk_dualkv_params p, const ForwardPlan plan) {
#if GK_HOPPER_CODE
    auto &shared = *reinterpret_cast<Shared<D> *>(shared_memory());
    if (threadIdx.x == 0) {
        shared.q_ring.init(1, MATH_THREADS);
        shared.k_ring.init(1, MATH_THREADS);
        shared.v_ring.init(1, MATH_THREADS);
        fence_async_shared();
    }
    __syncthreads();
    int warp = warp_index();
    if (warp < 4) {
        shrink_registers<40>();
        if (threadIdx.x == 0) load(shared, maps, p, plan);
    } else {
        grow_registers<232>();
        attend<T>(shared, p, plan, warp - 4);
    }
#else
    __trap();
#endif
}

} // namespace

gk_status forward_hopper(gk_context *ctx, const gk_dualkv_params &p, const ForwardPlan &plan) {
    GK_TRY(check(ctx, cudaMemsetAsync(p.scratch, 0, sizeof(uint32_t), stream_of(ctx)), "dualkv_forward"));
    Maps maps;
    GK_TRY(map_tensor(ctx, &maps.q, p, p.q, p.q_heads, plan.tile_tokens, plan.packed_heads));
    GK_TRY(map_tensor(ctx, &maps.k, p, p.k, p.kv_heads, KEYS));
    GK_TRY(map_tensor(ctx, &maps.v, p, p.v, p.kv_heads, KEYS));
    return with_plain_head(p.dtype, p.head_dim, [&](auto element, auto head) {
        constexpr int D = decltype(head)::D;
        dim3 grid(std::min(plan.item_count, ctx->processors));
        Launch shape = {"dualkv_forward", grid, HOPPER_THREADS, sizeof(Shared<D>)};
        return launch(ctx, forward_hopper_kernel<decltype(element), D>, shape, maps, p, plan);
    });
}

} // namespace gk::dualkv
