// DualKV forward on mma.sync: out = softmax(scale * q k^T) v over the keys that each query sees.
//
// q and out are [tokens, q_heads, D], k and v [tokens, kv_heads, D], and lse [q_heads, tokens].
// A block takes one item of the plan: 128 rows, which are adjacent tokens of a segment times a pack of
// heads with one KV head. Each of its four warps keeps 32 rows, and walks the tile's chain of key spans
// 64 keys a step. V arrives during the scores and their softmax, and the next K during the values.
// The general kernel has eight warps of 16 rows. With the widest heads, two warps find the same scores, and keep half
// of the output each.
// The rate of mma.sync bounds it, with the softmax hidden only by the processor's other block.
#include "cuda/ops.cuh"
#include "mma.cuh"

namespace gk::dualkv {
namespace {

template <typename H> struct Shape {
    static constexpr int GROUPS = H::GENERAL ? 1 : 2; // of 16 rows in a warp: each load of K or V feeds them all
    static constexpr int THREADS = TILE_ROWS / (16 * GROUPS) * WARP;
    static constexpr int ROWS = general_tiles(H::D).rows, COLUMNS = H::D * ROWS / TILE_ROWS; // of a warp's output
    static constexpr int KEYS = H::GENERAL ? general_tiles(H::D).step_keys : step_keys(false);
    static constexpr int TILE_BYTES = (ROWS + 2 * KEYS) * H::D * 2;
};

template <typename T, int THREADS, int D>
__device__ __forceinline__ void fetch_queries(Tile<D> q, const gk_dualkv_params &p, const ForwardPlan &plan,
                                              const Item &item, int size) {
    for (int i = static_cast<int>(threadIdx.x); i < general_tiles(D).rows * D / 8; i += THREADS) {
        int row = i / (D / 8), chunk = i % (D / 8), token = item.tile.first + token_of_row(plan, row);
        const T *from =
            row_of<T>(p.q, token, item.head + row - token_of_row(plan, row) * plan.packed_heads) + 8 * chunk;
        copy16_async(q.address + swizzled<D>(row, chunk), from, token < item.tile.keys.end && 8 * chunk < size);
    }
}

template <typename T, typename H>
__global__ void __launch_bounds__(Shape<H>::THREADS, H::GENERAL ? 1 : 2)
    forward_kernel(const gk_dualkv_params p, const ForwardPlan plan) {
    constexpr int D = H::D, GROUPS = Shape<H>::GROUPS, THREADS = Shape<H>::THREADS, KEYS = Shape<H>::KEYS;
    constexpr int ROWS = Shape<H>::ROWS, COLUMNS = Shape<H>::COLUMNS;
    const int size = H::size(p.head_dim);
    Tile<D> q = {shared_address(shared_memory())}, k = q.from_row(ROWS), v = k.from_row(KEYS);
    // Kept in shared memory, as the loop has no register to spare.
    Item &item = *reinterpret_cast<Item *>(shared_memory() + Shape<H>::TILE_BYTES);
    if (threadIdx.x == 0) item = find_item(p, plan, static_cast<int>(blockIdx.x));
    __syncthreads();
    Span keys = item.tile.keys;
    fetch_queries<T, THREADS>(q, p, plan, item, size);
    k.template fetch<T, KEYS, THREADS>(p.k, item.kv_head, keys.begin, keys.end, size);
    commit_copies();

    int warp_row = static_cast<int>(threadIdx.x / WARP) * 16 * GROUPS;
    const int first_column = COLUMNS < D ? warp_row / ROWS * COLUMNS : 0;
    if (COLUMNS < D) warp_row %= ROWS;
    Softmax softmax[GROUPS];
    float out[GROUPS][COLUMNS / 8][4] = {};
    if constexpr (H::GENERAL) softmax[0].top[0] = softmax[0].top[1] = -1e30F;
    // Along the path, from the tile's first token back to the first key of this span, and to that of this step.
    int span_distance = item.tile.first - keys.begin, distance = span_distance;

    for (int step = 1; step <= item.tile.steps; step++) {
        wait_copies<0>();
        __syncthreads(); // K has arrived, and every warp is done with V
        v.template fetch<T, KEYS, THREADS>(p.v, item.kv_head, keys.begin, keys.end, size);
        commit_copies();

        float s[GROUPS][KEYS / 8][4] = {};
#pragma unroll
        for (int inner = 0; inner < D / 16; inner++) {
            uint32_t a[GROUPS][4];
#pragma unroll
            for (int m = 0; m < GROUPS; m++) load_matrices(a[m], q.from_row(warp_row).down(m, inner));
            add_times_transposed<T, GROUPS>(s, a, k, inner);
        }
        if (min(keys.end, item.tile.first + 1) - keys.begin < KEYS) {
#pragma unroll
            for (int m = 0; m < GROUPS; m++) mask(s[m], plan, item.tile.first, warp_row + 16 * m, keys.begin, keys.end);
        }
        if (H::GENERAL && plan.window && distance - plan.window + plan.tile_tokens > 0)
            mask_behind(s[0], plan, warp_row, distance - plan.window);
        uint32_t weights[GROUPS][KEYS / 16][4];
#pragma unroll
        for (int m = 0; m < GROUPS; m++) {
            float factor[2];
            softmax[m].weigh(s[m], factor, p.scale * LOG2_E);
            rescale(out[m], factor);
            to_operand<T>(weights[m], s[m]);
        }
        const bool ends_span = keys.begin + KEYS >= keys.end;
        advance<KEYS>(keys, plan.spans.data);
        distance = ends_span ? span_distance += keys.end - keys.begin : distance - KEYS;

        wait_copies<0>();
        __syncthreads(); // V has arrived, and every warp is done with K
        if (step < item.tile.steps) k.template fetch<T, KEYS, THREADS>(p.k, item.kv_head, keys.begin, keys.end, size);
        commit_copies();

#pragma unroll
        for (int inner = 0; inner < KEYS / 16; inner++) {
            uint32_t a[GROUPS][4];
#pragma unroll
            for (int i = 0; i < 4 * GROUPS; i++) a[i / 4][i % 4] = weights[i / 4][inner][i % 4];
            add_times<T, GROUPS>(out, a, v.from_column(first_column), inner);
        }
    }
#pragma unroll
    for (int m = 0; m < GROUPS; m++)
        softmax[m].template store<T>(p, plan, item, warp_row + 16 * m, out[m], size, first_column);
}

} // namespace
} // namespace gk::dualkv

gk_status gk::dualkv_forward(gk_context *ctx, const gk_dualkv_params *p) {
    using namespace dualkv;
    // Masks and maxima are applied to the scores before the scale is.
    if (!(p->scale > 0)) return gk_fail(ctx, GK_INVALID, "scale must be positive, not %g", p->scale);
    auto plan = *static_cast<const ForwardPlan *>(p->host_plan);
    plan.tiles.bind(p->plan), plan.spans.bind(p->plan);
    if (plan.hopper) return forward_hopper(ctx, *p, plan);
    return with_head(p->dtype, p->head_dim, plan.general, [&](auto element, auto head) {
        using H = decltype(head);
        Launch shape = {"dualkv_forward", dim3(plan.item_count), Shape<H>::THREADS,
                        Shape<H>::TILE_BYTES + sizeof(Item)};
        return launch(ctx, forward_kernel<decltype(element), H>, shape, *p, plan);
    });
}
