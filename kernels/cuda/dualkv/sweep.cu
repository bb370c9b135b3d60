// The main kernel of DualKV backward on mma.sync; backward.cu has the whole pass.
//
// A block takes one sweep of the plan: 128 keys of one KV head, against 64 queries of one head a step.
// Each of its eight warps keeps 16 keys, with their V, dK and dV in registers, and computes
//     P^T = exp(K Q^T - lse),  dS^T = P^T * (V dO^T - delta),  dV += P^T dO,  dK += dS^T Q.
// dS^T then crosses shared memory, so that each warp can add a 32 x D/4 piece of dS K to dQ's sums.
// Shared memory's bandwidth bounds it: with 16 keys a warp, a load feeds only two mma.
#include "sweep.cuh"

namespace gk::dualkv {
namespace {

constexpr int WARPS = TILE_KEYS / 16;
constexpr int THREADS = WARPS * WARP;
constexpr int QUERIES = step_queries(false, 0);

// 97 KB at head size 128, which leaves no room for a second dO: the next one arrives during dQ's product.
template <int D> struct Shared {
    uint16_t k[TILE_KEYS * D], q[2][QUERIES * D], d_out[QUERIES * D], ds[TILE_KEYS * QUERIES];
    float stats[2][2 * QUERIES];
    Sweep sweep; // here, as the loop has no register to spare
};

template <typename T, int D>
__device__ __forceinline__ void fetch_queries(Shared<D> &shared, int stage, const gk_dualkv_params &p,
                                              const BackwardPlan &plan, Step step) {
    Tile<D>{shared_address(shared.q[stage])}.template fetch<T, QUERIES, THREADS>(p.q, step.head, step.block * QUERIES,
                                                                                 p.tokens);
    if (threadIdx.x < 2 * QUERIES / 4) {
        const float *stats = plan.stats.data + step.index(plan) * 2 * QUERIES;
        copy16_async(shared_address(shared.stats[stage] + 4 * threadIdx.x), stats + 4 * threadIdx.x);
    }
}

// Adds this warp's piece of dS K to the block's sums. A fragment is stored element by element, so that
// each atomic of the warp covers one line.
template <typename T, int D>
__device__ __forceinline__ void add_query_gradient(float *sums, Tile<QUERIES> ds, Tile<D> k, int warp) {
    constexpr int N = D / 4 / 8;
    int group = warp % 2 * 2, column = warp / 2 * N / 2;
    float dq[2][N][4] = {};
#pragma unroll
    for (int inner = 0; inner < TILE_KEYS / 16; inner++) {
        uint32_t a[2][4];
#pragma unroll
        for (int m = 0; m < 2; m++) load_matrices_transposed(a[m], ds.across(inner, group + m));
        add_times<T, 2>(dq, a, k, inner, column);
    }
    sums += (group * D / 8 + 2 * column) * FRAGMENT + lane_index();
#pragma unroll
    for (int m = 0; m < 2; m++) {
#pragma unroll
        for (int i = 0; i < 4 * N; i++) atomicAdd(sums + m * D / 8 * FRAGMENT + i * WARP, dq[m][i / 4][i % 4]);
    }
}

// A kernel with a fence gets slower atomics, ones that return a value, so DETERMINISTIC is a constant.
template <typename T, int D, bool DETERMINISTIC>
__global__ void __launch_bounds__(THREADS, 1) sweep_kernel(const gk_dualkv_params p, const BackwardPlan plan) {
    constexpr int PASS = 4096 / D; // queries whose scores fit in the registers that dK, dV and V leave
    auto &shared = *reinterpret_cast<Shared<D> *>(shared_memory());
    Tile<D> k = {shared_address(shared.k)}, d_out = {shared_address(shared.d_out)};
    int warp = static_cast<int>(threadIdx.x / WARP), group = plan.group;

    // A ticket rather than the block's index: every earlier sweep is then sure to have started.
    if (threadIdx.x == 0) shared.sweep = plan.sweeps.data[atomicAdd(plan.ticket.data, 1U)];
    __syncthreads();
    const Sweep &sweep = shared.sweep;
    Step step = {sweep.end_block - 1, sweep.kv_head * group};
    k.template fetch<T, TILE_KEYS, THREADS>(p.k, sweep.kv_head, sweep.key_tile * TILE_KEYS, p.tokens);
    fetch_queries<T>(shared, 0, p, plan, step);
    d_out.template fetch<T, QUERIES, THREADS>(p.d_out, step.head, step.block * QUERIES, p.tokens);
    commit_copies();

    Keys keys(plan, sweep.key_tile, warp);
    uint32_t v[D / 16][4];
    load_values<T, D>(v, p, keys.first, sweep.kv_head);
    float dk[D / 8][4] = {}, dv[D / 8][4] = {};
    wait_copies<0>();
    __syncthreads();

    for (int stage = 0; step.block >= sweep.first_block; stage ^= 1) {
        Step next = {step.block, step.head + 1};
        if (next.head == (sweep.kv_head + 1) * group) next = {step.block - 1, next.head - group};
        bool more = next.block >= sweep.first_block;
        if (more) fetch_queries<T>(shared, stage ^ 1, p, plan, next);

#pragma unroll
        for (int first = 0; first < QUERIES; first += PASS) {
            Tile<D> q = Tile<D>{shared_address(shared.q[stage])}.from_row(first), d_o = d_out.from_row(first);
            float s[PASS / 8][4] = {}, ds[PASS / 8][4] = {};
#pragma unroll
            for (int inner = 0; inner < D / 16; inner++) {
                uint32_t a[4];
                load_matrices(a, k.from_row(16 * warp).down(0, inner));
                add_times_transposed<T, 1>(&s, &a, q, inner);
            }
            keys.mask(s, step.block * QUERIES + first);
#pragma unroll
            for (int inner = 0; inner < D / 16; inner++) add_times_transposed<T, 1>(&ds, &v[inner], d_o, inner);
            to_probabilities(s, Columns<PASS / 8>(shared.stats[stage] + first), p.scale * LOG2_E);
            to_score_gradient(ds, s, Columns<PASS / 8>(shared.stats[stage] + QUERIES + first));

            uint32_t a[PASS / 16][4];
            to_operand<T>(a, s);
#pragma unroll
            for (int inner = 0; inner < PASS / 16; inner++) add_times<T, 1>(&dv, &a[inner], d_o, inner);
            to_operand<T>(a, ds);
            char *ds_row = reinterpret_cast<char *>(shared.ds) + 2 * lane_column();
#pragma unroll
            for (int i = 0; i < PASS / 4; i++) {
                uint32_t at = swizzled<QUERIES>(16 * warp + lane_row(0), first / 8 + i / 2) + i % 2 * 8 * 2 * QUERIES;
                *reinterpret_cast<uint32_t *>(ds_row + at) = a[i / 4][i % 4];
            }
#pragma unroll
            for (int inner = 0; inner < PASS / 16; inner++) add_times<T, 1>(&dk, &a[inner], q, inner);
        }

        const uint32_t added = step.index(plan); // a pointer would take a register more
        if (DETERMINISTIC && threadIdx.x == 0) await_turn(plan, sweep, step.block, added);
        __syncthreads(); // dS is whole, and every warp is done with dO
        if (more) d_out.template fetch<T, QUERIES, THREADS>(p.d_out, next.head, next.block * QUERIES, p.tokens);
        commit_copies();
        add_query_gradient<T>(plan.dq.data + step.index(plan) * QUERIES * D, {shared_address(shared.ds)}, k, warp);
        wait_copies<0>();
        __syncthreads(); // the next step's tiles have arrived, and every warp is done with dS
        if (DETERMINISTIC && threadIdx.x == 0) end_turn(plan, added);
        step = next;
    }
    // Found again, or the loop would have to carry the row offsets that load_values worked out.
    Keys(plan, sweep.key_tile, warp).store<T>(p, plan, sweep, dk, dv);
}

} // namespace

gk_status sweep_portable(gk_context *ctx, const gk_dualkv_params &p, const BackwardPlan &plan) {
    return with_plain_head(p.dtype, p.head_dim, [&](auto element, auto head) {
        constexpr int D = decltype(head)::D;
        static_assert(sizeof(Shared<D>) <= 99 << 10, "the limit of sm_86 and sm_89");
        Launch shape = {"dualkv_sweep", dim3(plan.sweep_count), THREADS, sizeof(Shared<D>)};
        using T = decltype(element);
        return launch(ctx, plan.deterministic ? sweep_kernel<T, D, true> : sweep_kernel<T, D, false>, shape, p, plan);
    });
}

} // namespace gk::dualkv
