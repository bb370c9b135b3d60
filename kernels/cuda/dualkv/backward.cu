// DualKV backward: dq [tokens, q_heads, D], and dk and dv [tokens, kv_heads, D], in three launches.
//
// 1. prepare: each query's lse in base 2 and delta = sum(out * d_out), up to a warp a query. It also clears
//    dQ's fp32 sums and the counters.
// 2. sweep (sweep.cu, sweep_hopper.cu or sweep_general.cu): all the products.
// 3. finish: rounds dQ's sums, and adds up the slots of each split key tile in a fixed order and rounds
//    them. A warp takes 16 rows by 64 columns.
// Memory bandwidth bounds the first and the last.
#include "cuda/ops.cuh"
#include "math.cuh"

namespace gk::dualkv {
namespace {

constexpr int THREADS = 256;
constexpr int PIECE = 8; // fragments for a finishing warp: a 128-byte line of each row

template <int D> constexpr int QUERY_LANES = D / 8 < WARP ? D / 8 : WARP;

template <typename T, typename H>
__global__ void __launch_bounds__(THREADS) prepare_kernel(const gk_dualkv_params p, const BackwardPlan plan) {
    constexpr int D = H::D, LANES = QUERY_LANES<D>, ROWS = THREADS / LANES;
    int head = static_cast<int>(blockIdx.x % p.q_heads), first = static_cast<int>(blockIdx.x / p.q_heads) * ROWS;
    int token = first + static_cast<int>(threadIdx.x) / LANES, column = static_cast<int>(threadIdx.x) % LANES * 8;
    float delta = 0, lse = 0;
#pragma unroll
    for (int round = 0; round < D / 8 / LANES; round++) {
        const int at = column + round * 8 * LANES;
        if (token >= p.tokens || at >= H::size(p.head_dim)) break;
        float out[8], d_out[8];
        load8(out, row_of<T>(p.out, token, head) + at);
        load8(d_out, row_of<T>(p.d_out, token, head) + at);
        lse = p.lse[static_cast<int64_t>(head) * p.tokens + token];
#pragma unroll
        for (int i = 0; i < 8; i++) delta += out[i] * d_out[i];
    }
    int64_t head_blocks = static_cast<int64_t>(head) * plan.block_count;
    auto *sums = reinterpret_cast<float4 *>(plan.dq.data + (head_blocks * plan.block_queries + first) * D);
#pragma unroll
    for (int i = 0; i < ROWS * D / 4; i += THREADS) sums[i + threadIdx.x] = make_float4(0, 0, 0, 0);

    delta = warp_reduce<LANES>(delta, Sum{});
    if (column != 0) return;
    int64_t block = head_blocks + token / plan.block_queries;
    int query = token % plan.block_queries;
    float *stats = plan.stats.data + block * 2 * plan.block_queries + query;
    stats[0] = lse * LOG2_E;
    stats[plan.block_queries] = delta;
    if (query == 0) plan.added.data[block] = 0;
    if (head == 0 && token == 0) *plan.ticket.data = 0;
}

// Adds a piece whose fragments are stored lane by lane, or else element by element.
__device__ __forceinline__ void add_piece(float (&x)[PIECE][4], const float *from, bool by_lane) {
    if (by_lane) {
#pragma unroll
        for (int n = 0; n < PIECE; n++) {
            float4 y = reinterpret_cast<const float4 *>(from)[n * WARP + lane_index()];
            x[n][0] += y.x, x[n][1] += y.y, x[n][2] += y.z, x[n][3] += y.w;
        }
    } else {
#pragma unroll
        for (int i = 0; i < 4 * PIECE; i++) x[i / 4][i % 4] += from[i * WARP + lane_index()];
    }
}

template <typename T, typename H>
__global__ void __launch_bounds__(THREADS) finish_kernel(const gk_dualkv_params p, const BackwardPlan plan) {
    constexpr int D = H::D, PER_ROW = D / (8 * PIECE), PER_MATRIX = tile_keys<H> / 16 * PER_ROW;
    int64_t piece = static_cast<int64_t>(blockIdx.x) * (THREADS / WARP) + threadIdx.x / WARP;
    int64_t split_pieces = int64_t{2} * PER_MATRIX * plan.split_count; // these take longest, so they go first
    int column = static_cast<int>(piece % PER_ROW) * 8 * PIECE, first, head;
    float x[PIECE][4] = {}, scale = p.scale;
    gk_strided to = p.dq;
    if (piece < split_pieces) {
        Split split = plan.splits.data[piece / (2 * PER_MATRIX)];
        int within = static_cast<int>(piece % (2 * PER_MATRIX));
        for (int64_t slot = split.first_partial; slot < split.first_partial + split.partials; slot++) {
            add_piece(x, plan.partials.data + (slot * 2 * PER_MATRIX + within) * PIECE * FRAGMENT, true);
        }
        first = split.key_tile * tile_keys<H> + within % PER_MATRIX / PER_ROW * 16, head = split.kv_head;
        to = within < PER_MATRIX ? p.dk : p.dv;
        if (within >= PER_MATRIX) scale = 1;
    } else {
        int64_t group = (piece - split_pieces) / PER_ROW;
        first = static_cast<int>(group / p.q_heads) * 16, head = static_cast<int>(group % p.q_heads);
        if (first >= p.tokens) return;
        int64_t row = static_cast<int64_t>(head) * plan.block_count * plan.block_queries + first;
        add_piece(x, plan.dq.data + row * D + 16 * column, plan.hopper);
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int token = first + lane_row(half);
        store_row(row_of<T>(to, token, head) + column, token < p.tokens, x, half, scale,
                  H::GENERAL ? p.head_dim - column : 8 * PIECE);
    }
}

} // namespace
} // namespace gk::dualkv

gk_status gk::dualkv_backward(gk_context *ctx, const gk_dualkv_params *p) {
    using namespace dualkv;
    auto plan = *static_cast<const BackwardPlan *>(p->host_plan);
    plan.sweeps.bind(p->plan), plan.splits.bind(p->plan), plan.reach.bind(p->plan), plan.turns.bind(p->plan);
    plan.positions.bind(p->plan);
    plan.ticket.bind(p->scratch), plan.added.bind(p->scratch);
    plan.stats.bind(p->scratch), plan.dq.bind(p->scratch), plan.partials.bind(p->scratch);
    return with_head(p->dtype, p->head_dim, plan.general, [&](auto element, auto head) {
        using T = decltype(element);
        using H = decltype(head);
        constexpr int D = H::D;
        int64_t sums = int64_t{D} * p->q_heads * plan.block_count * plan.block_queries;
        int64_t pieces = (sums + int64_t{2} * tile_keys<H> * D * plan.split_count) / (PIECE * FRAGMENT);
        Launch prepare = {"dualkv_prepare", dim3(sums / D / (THREADS / QUERY_LANES<D>)), THREADS};
        Launch finish = {"dualkv_finish", dim3(ceil_div<int64_t>(pieces, THREADS / WARP)), THREADS};
        GK_TRY(launch(ctx, prepare_kernel<T, H>, prepare, *p, plan));
        GK_TRY((plan.general ? sweep_general : plan.hopper ? sweep_hopper : sweep_portable)(ctx, *p, plan));
        return launch(ctx, finish_kernel<T, H>, finish, *p, plan);
    });
}
