// The main kernel of DualKV backward for windows, and for head sizes other than 64 and 128. sweep.cu has the maths.
//
// A block takes 64 keys of one KV head, against 32 queries of one head a step. Two warps share 16 keys, since their dK
// and dV may not fit one's registers. Each works out P^T and dS^T for half of the queries. Both cross shared memory,
// and each warp then adds to half of the columns of dK and dV, and to an eighth of those of dQ.
// Shared memory's bandwidth and the atomics of dQ bound it.
#include "sweep.cuh"

namespace gk::dualkv {
namespace {

constexpr int KEYS = GENERAL_TILE_KEYS, QUERIES = GENERAL_STEP_QUERIES;
constexpr int KEY_WARPS = KEYS / 16, WARPS = 2 * KEY_WARPS, THREADS = WARPS * WARP;
static_assert(QUERIES == 2 * 16);

template <int D> struct Shared {
    uint16_t k[KEYS * D], q[2][QUERIES * D], d_out[QUERIES * D];
    uint16_t weights[KEYS * 2 * QUERIES]; // a key's dS, then its P
    float stats[2][2 * QUERIES];
    Sweep sweep;
};

using Weights = Tile<2 * QUERIES>;

template <typename T, int D>
__device__ __forceinline__ void fetch_queries(Shared<D> &shared, int stage, const gk_dualkv_params &p,
                                              const BackwardPlan &plan, Step step) {
    Tile<D>{shared_address(shared.q[stage])}.template fetch<T, QUERIES, THREADS>(p.q, step.head, step.block * QUERIES,
                                                                                 p.tokens, p.head_dim);
    if (threadIdx.x < 2 * QUERIES / 4) {
        const float *stats = plan.stats.data + step.index(plan) * 2 * QUERIES;
        copy16_async(shared_address(shared.stats[stage] + 4 * threadIdx.x), stats + 4 * threadIdx.x);
    }
}

// Hides a lane's two keys from the queries whose windows have passed them. Column 0 is query `begin`.
__device__ __forceinline__ void mask_passed(float (&s)[2][4], const BackwardPlan &plan, int first_key, int begin) {
    const int32_t *positions = plan.positions.data;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const int query = begin + lane_column() + i / 4 * 8 + i % 2, key = first_key + i % 4 / 2 * 8;
        if (positions[query] - positions[key] >= plan.window) s[i / 4][i % 4] = -INFINITY;
    }
}

// To the 16 x 16 square (row, column) of `weights`.
template <typename T>
__device__ __forceinline__ void share(uint16_t *weights, int row, int column, const float (&x)[2][4]) {
    uint32_t a[1][4];
    to_operand<T>(a, x);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint32_t at = swizzled<2 * QUERIES>(16 * row + lane_row(i % 2), 2 * column + i / 2) + 2 * lane_column();
        *reinterpret_cast<uint32_t *>(reinterpret_cast<char *>(weights) + at) = a[0][i];
    }
}

// Adds this warp's columns of dS K to the block's sums, whose fragments are stored element by element.
template <typename T, int D>
__device__ __forceinline__ void add_query_gradient(float *sums, Weights ds, Tile<D> k, int warp) {
    constexpr int N = D / WARPS / 8;
#pragma unroll 1
    for (int group = 0; group < QUERIES / 16; group++) {
        float dq[N][4] = {};
#pragma unroll
        for (int inner = 0; inner < KEYS / 16; inner++) {
            uint32_t a[4];
            load_matrices_transposed(a, ds.across(inner, group));
            add_times<T, 1>(&dq, &a, k, inner, warp * N / 2);
        }
        float *to = sums + (group * D / 8 + warp * N) * FRAGMENT + lane_index();
#pragma unroll
        for (int i = 0; i < 4 * N; i++) atomicAdd(to + i * WARP, dq[i / 4][i % 4]);
    }
}

template <typename T, int D, bool DETERMINISTIC>
__global__ void __launch_bounds__(THREADS, 1) sweep_kernel(const gk_dualkv_params p, const BackwardPlan plan) {
    auto &shared = *reinterpret_cast<Shared<D> *>(shared_memory());
    const Tile<D> k = {shared_address(shared.k)}, d_out = {shared_address(shared.d_out)};
    const Weights weights = {shared_address(shared.weights)};
    const int warp = static_cast<int>(threadIdx.x / WARP), row = warp % KEY_WARPS, half = warp / KEY_WARPS;

    // A ticket rather than the block's index: every earlier sweep is then sure to have started.
    if (threadIdx.x == 0) shared.sweep = plan.sweeps.data[atomicAdd(plan.ticket.data, 1U)];
    __syncthreads();
    const Sweep &sweep = shared.sweep;
    Step step = {sweep.end_block - 1, sweep.kv_head * plan.group};
    k.template fetch<T, KEYS, THREADS>(p.k, sweep.kv_head, sweep.key_tile * KEYS, p.tokens, p.head_dim);
    fetch_queries<T>(shared, 0, p, plan, step);
    d_out.template fetch<T, QUERIES, THREADS>(p.d_out, step.head, step.block * QUERIES, p.tokens, p.head_dim);
    commit_copies();

    const Keys keys(plan, sweep.key_tile, row, KEYS);
    uint32_t v[D / 16][4];
    load_values<T, D>(v, p, keys.first, sweep.kv_head, p.head_dim);
    float dk[D / 16][4] = {}, dv[D / 16][4] = {};
    wait_copies<0>();
    __syncthreads();

    for (int stage = 0; step.block >= sweep.first_block; stage ^= 1) {
        Step next = {step.block, step.head + 1};
        if (next.head == (sweep.kv_head + 1) * plan.group) next = {step.block - 1, next.head - plan.group};
        const bool more = next.block >= sweep.first_block;
        if (more) fetch_queries<T>(shared, stage ^ 1, p, plan, next);

        const Tile<D> q = {shared_address(shared.q[stage])};
        const int first = 16 * half;
        float s[2][4] = {}, ds[2][4] = {};
#pragma unroll
        for (int inner = 0; inner < D / 16; inner++) {
            uint32_t a[4];
            load_matrices(a, k.from_row(16 * row).down(0, inner));
            add_times_transposed<T, 1>(&s, &a, q.from_row(first), inner);
            add_times_transposed<T, 1>(&ds, &v[inner], d_out.from_row(first), inner);
        }
        keys.mask(s, step.block * QUERIES + first);
        if (plan.window) mask_passed(s, plan, keys.first, step.block * QUERIES + first);
        to_probabilities(s, Columns<2>(shared.stats[stage] + first), p.scale * LOG2_E);
        to_score_gradient(ds, s, Columns<2>(shared.stats[stage] + QUERIES + first));
        share<T>(shared.weights, row, half, ds), share<T>(shared.weights, row, 2 + half, s);
        __syncthreads();

#pragma unroll
        for (int inner = 0; inner < QUERIES / 16; inner++) {
            uint32_t a[4];
            load_matrices(a, weights.down(row, 2 + inner));
            add_times<T, 1>(&dv, &a, d_out.from_column(half * D / 2), inner);
            load_matrices(a, weights.down(row, inner));
            add_times<T, 1>(&dk, &a, q.from_column(half * D / 2), inner);
        }

        const uint32_t added = step.index(plan);
        if (DETERMINISTIC && threadIdx.x == 0) await_turn(plan, sweep, step.block, added);
        __syncthreads(); // every warp is done with dO
        if (more)
            d_out.template fetch<T, QUERIES, THREADS>(p.d_out, next.head, next.block * QUERIES, p.tokens, p.head_dim);
        commit_copies();
        add_query_gradient<T>(plan.dq.data + step.index(plan) * QUERIES * D, weights, k, warp);
        wait_copies<0>();
        __syncthreads(); // the next step's tiles have arrived, and every warp is done with the weights
        if (DETERMINISTIC && threadIdx.x == 0) end_turn(plan, added);
        step = next;
    }
    Keys(plan, sweep.key_tile, row, KEYS)
        .store<T, D / 16, KEYS, D / 8>(p, plan, sweep, dk, dv, half * D / 16, p.head_dim);
}

} // namespace

gk_status sweep_general(gk_context *ctx, const gk_dualkv_params &p, const BackwardPlan &plan) {
    return with_general_head(p.dtype, p.head_dim, [&](auto element, auto head) {
        using T = decltype(element);
        constexpr int D = decltype(head)::D;
        static_assert(sizeof(Shared<D>) <= 99 << 10, "the limit of sm_86 and sm_89");
        const Launch shape = {"dualkv_sweep", dim3(plan.sweep_count), THREADS, sizeof(Shared<D>)};
        return launch(ctx, plan.deterministic ? sweep_kernel<T, D, true> : sweep_kernel<T, D, false>, shape, p, plan);
    });
}

} // namespace gk::dualkv
