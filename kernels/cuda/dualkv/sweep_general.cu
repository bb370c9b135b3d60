// The main kernel of DualKV backward for windows, and for head sizes other than 64 and 128. sweep.cu has the maths.
//
// A block takes 64 keys of one KV head, against 32 queries of one head a step. Two warps share 16 keys, since their dK
// and dV may not fit one's registers. Each works out P^T and dS^T for half of the queries. Both cross shared memory,
// and each warp then adds to half of the columns of dK and dV, and to an eighth of those of dQ.
// With the widest heads a block takes 32 keys against 16 queries, and four warps share 16 keys. Each sums P^T and dS^T
// over its quarter of the columns, and the first of them adds those up.
// Shared memory's bandwidth and the atomics of dQ bound it.
#include "sweep.cuh"

namespace gk::dualkv {
namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP;
template <int D> constexpr int KEYS = general_tiles(D).keys;
template <int D> constexpr int QUERIES = general_tiles(D).step_queries;
template <int D> constexpr int KEY_WARPS = KEYS<D> / 16;
template <int D> constexpr int PARTS = WARPS / KEY_WARPS<D>; // warps that share 16 keys
template <int D> constexpr bool CUTS_SUMS = QUERIES<D> == 16;

constexpr int WEIGHTS_WIDTH = 64;
using Weights = Tile<WEIGHTS_WIDTH>;

template <int D> struct Shared {
    uint16_t k[KEYS<D> * D], q[2][QUERIES<D> * D], d_out[QUERIES<D> * D];
    uint16_t weights[KEYS<D> * WEIGHTS_WIDTH]; // a key's dS, and from the middle on its P
    float stats[2][2 * QUERIES<D>];
    float4 partial[CUTS_SUMS<D> ? WARPS - KEY_WARPS<D> : 1][4][CUTS_SUMS<D> ? WARP : 1];
    Sweep sweep;
};

template <typename T, int D>
__device__ __forceinline__ void fetch_queries(Shared<D> &shared, int stage, const gk_dualkv_params &p,
                                              const BackwardPlan &plan, Step step) {
    Tile<D>{shared_address(shared.q[stage])}.template fetch<T, QUERIES<D>, THREADS>(
        p.q, step.head, step.block * QUERIES<D>, p.tokens, p.head_dim);
    if (threadIdx.x < 2 * QUERIES<D> / 4) {
        const float *stats = plan.stats.data + step.index(plan) * 2 * QUERIES<D>;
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
        const uint32_t at = swizzled<WEIGHTS_WIDTH>(16 * row + lane_row(i % 2), 2 * column + i / 2) + 2 * lane_column();
        *reinterpret_cast<uint32_t *>(reinterpret_cast<char *>(weights) + at) = a[0][i];
    }
}

// Leaves the sums over all columns with the first warp of each 16 keys.
template <int D>
__device__ __forceinline__ void add_parts(Shared<D> &shared, float (&s)[2][4], float (&ds)[2][4], int warp) {
    auto part = [&](int n) -> float(&)[4] { return n < 2 ? s[n] : ds[n - 2]; };
    if (warp >= KEY_WARPS<D>) {
#pragma unroll
        for (int n = 0; n < 4; n++)
            shared.partial[warp - KEY_WARPS<D>][n][lane_index()] =
                make_float4(part(n)[0], part(n)[1], part(n)[2], part(n)[3]);
    }
    __syncthreads();
    if (warp >= KEY_WARPS<D>) return;
#pragma unroll
    for (int i = 0; i < 4 * (PARTS<D> - 1); i++) {
        const float4 x = shared.partial[warp + i / 4 * KEY_WARPS<D>][i % 4][lane_index()];
        part(i % 4)[0] += x.x, part(i % 4)[1] += x.y, part(i % 4)[2] += x.z, part(i % 4)[3] += x.w;
    }
}

// Adds this warp's columns of dS K to the block's sums, whose fragments are stored element by element.
template <typename T, int D>
__device__ __forceinline__ void add_query_gradient(float *sums, Weights ds, Tile<D> k, int warp) {
    constexpr int N = D / WARPS / 8;
#pragma unroll 1
    for (int group = 0; group < QUERIES<D> / 16; group++) {
        float dq[N][4] = {};
#pragma unroll
        for (int inner = 0; inner < KEYS<D> / 16; inner++) {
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
    const int warp = static_cast<int>(threadIdx.x / WARP), row = warp % KEY_WARPS<D>, part = warp / KEY_WARPS<D>;
    constexpr int COLUMNS = D / PARTS<D>, SUMMED = CUTS_SUMS<D> ? COLUMNS : D;
    const int column = part * COLUMNS, summed_from = CUTS_SUMS<D> ? column : 0;

    // A ticket rather than the block's index: every earlier sweep is then sure to have started.
    if (threadIdx.x == 0) shared.sweep = plan.sweeps.data[atomicAdd(plan.ticket.data, 1U)];
    __syncthreads();
    const Sweep &sweep = shared.sweep;
    Step step = {sweep.end_block - 1, sweep.kv_head * plan.group};
    k.template fetch<T, KEYS<D>, THREADS>(p.k, sweep.kv_head, sweep.key_tile * KEYS<D>, p.tokens, p.head_dim);
    fetch_queries<T>(shared, 0, p, plan, step);
    d_out.template fetch<T, QUERIES<D>, THREADS>(p.d_out, step.head, step.block * QUERIES<D>, p.tokens, p.head_dim);
    commit_copies();

    const Keys keys(plan, sweep.key_tile, row, KEYS<D>);
    uint32_t v[SUMMED / 16][4];
    load_values<T, SUMMED>(v, p, keys.first, sweep.kv_head, p.head_dim, summed_from);
    float dk[COLUMNS / 8][4] = {}, dv[COLUMNS / 8][4] = {};
    wait_copies<0>();
    __syncthreads();

    for (int stage = 0; step.block >= sweep.first_block; stage ^= 1) {
        Step next = {step.block, step.head + 1};
        if (next.head == (sweep.kv_head + 1) * plan.group) next = {step.block - 1, next.head - plan.group};
        const bool more = next.block >= sweep.first_block;
        if (more) fetch_queries<T>(shared, stage ^ 1, p, plan, next);

        const Tile<D> q = {shared_address(shared.q[stage])};
        const int half = CUTS_SUMS<D> ? 0 : part, first = 16 * half;
        float s[2][4] = {}, ds[2][4] = {};
#pragma unroll
        for (int inner = 0; inner < SUMMED / 16; inner++) {
            uint32_t a[4];
            load_matrices(a, k.from_row(16 * row).from_column(summed_from).down(0, inner));
            add_times_transposed<T, 1>(&s, &a, q.from_row(first).from_column(summed_from), inner);
            add_times_transposed<T, 1>(&ds, &v[inner], d_out.from_row(first).from_column(summed_from), inner);
        }
        if constexpr (CUTS_SUMS<D>) add_parts(shared, s, ds, warp);
        if (!CUTS_SUMS<D> || part == 0) {
            keys.mask(s, step.block * QUERIES<D> + first);
            if (plan.window) mask_passed(s, plan, keys.first, step.block * QUERIES<D> + first);
            to_probabilities(s, Columns<2>(shared.stats[stage] + first), p.scale * LOG2_E);
            to_score_gradient(ds, s, Columns<2>(shared.stats[stage] + QUERIES<D> + first));
            share<T>(shared.weights, row, half, ds), share<T>(shared.weights, row, 2 + half, s);
        }
        __syncthreads();

#pragma unroll
        for (int inner = 0; inner < QUERIES<D> / 16; inner++) {
            uint32_t a[4];
            load_matrices(a, weights.down(row, 2 + inner));
            add_times<T, 1>(&dv, &a, d_out.from_column(column), inner);
            load_matrices(a, weights.down(row, inner));
            add_times<T, 1>(&dk, &a, q.from_column(column), inner);
        }

        const uint32_t added = step.index(plan);
        if (DETERMINISTIC && threadIdx.x == 0) await_turn(plan, sweep, step.block, added);
        __syncthreads(); // every warp is done with dO
        if (more)
            d_out.template fetch<T, QUERIES<D>, THREADS>(p.d_out, next.head, next.block * QUERIES<D>, p.tokens,
                                                         p.head_dim);
        commit_copies();
        add_query_gradient<T>(plan.dq.data + step.index(plan) * QUERIES<D> * D, weights, k, warp);
        wait_copies<0>();
        __syncthreads(); // the next step's tiles have arrived, and every warp is done with the weights
        if (DETERMINISTIC && threadIdx.x == 0) end_turn(plan, added);
        step = next;
    }
    Keys(plan, sweep.key_tile, row, KEYS<D>)
        .store<T, COLUMNS / 8, KEYS<D>, D / 8>(p, plan, sweep, dk, dv, column / 8, p.head_dim);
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
