// Matrix products for decode batches on Hopper: q, k and v; gate and up with SwiGLU; o or down with the residual;
// or the LM head with its log-sum-exp. Each is one launch that reads the separate weights, with their adapters.
//
// A block computes a tile of up to 128 rows, 64 to a warpgroup. The weights are wgmma's wide side, whose size is free
// enough to cut any matrix into about one tile for each multiprocessor. One more warp feeds a ring of slabs by the copy
// engine (ring.cuh). The grid is [splits of k, row tiles, column tiles], and a tile's splits are a cluster
// (finish.cuh). With many rows L2 would bound it, so two tiles of rows may pair up in a cluster, and each fetch half of
// the weights.
//
// Large matrices are bound by memory. Small ones are bound by the chain from one kernel's last store to the next
// one's first, so in a step graph the ring fills with weights while earlier kernels still run.
#include "cuda/quantised/expander.cuh"
#include "cuda/tensor_map.cuh"
#include "finish.cuh"
#include "ring.cuh"

#include <algorithm>

#if !GK_HOPPER_CODE
#pragma nv_diag_suppress declared_but_not_referenced // the kernel has no body here
#endif

namespace gk {
namespace {

constexpr int GROUP_ROWS = 64;
constexpr size_t SMALL_INBOX_BYTES = 24 << 10;

template <gk_linear_kind KIND, int COLUMNS> __device__ __forceinline__ Place place_of(const gk_linear_params &p) {
    constexpr int OUTPUTS = KIND == GK_LINEAR_SWIGLU ? COLUMNS / 2 : COLUMNS;
    Place at = {};
    at.n = at.out_width = p.matrices[0].n, at.first = blockIdx.z * OUTPUTS;
    at.first_row = blockIdx.y * p.tiling.rows, at.rows = min(p.tiling.rows, p.rows - at.first_row);
#pragma unroll
    for (int i = 1; KIND == GK_LINEAR_CONCAT && i < 3; i++) {
        if (i >= p.count) break;
        if (at.first >= at.n) {
            at.first -= ceil_div(at.n, OUTPUTS) * OUTPUTS;
            at.matrix = i, at.n = p.matrices[i].n, at.first_out = at.out_width;
        }
        at.out_width += p.matrices[i].n;
    }
    at.first_out += at.first;
    at.row = threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4, at.quad = threadIdx.x % 4;
    return at;
}

template <typename T, Feed FEED, int N>
__device__ __forceinline__ void multiply(float (&sums)[N][4], Cursor stage, uint32_t x_at, uint32_t weights_at,
                                         int count, int stages) {
    // One instruction's sums must fit the registers that a thread starts with.
    constexpr int PARTS = FEED == Feed::EXPANDED && N > 16 ? 2 : 1;
    auto &parts = reinterpret_cast<float(&)[PARTS][N / PARTS][4]>(sums);
    uint32_t previous = 0;
#pragma unroll 1
    for (; count > 0; count--, previous = stage.full, stage.advance()) {
        wait_phase(stage.full, stage.parity);
        if (FEED == Feed::EXPANDED) fence_async_shared(); // here it waits for none of the expanders' loads
        pin(sums);
        begin_products();
#pragma unroll
        for (uint32_t i = 0; i < SLAB / 16 * PARTS; i++) {
            const uint32_t k = i / PARTS, part = i % PARTS;
            product_async<T, true>(
                parts[part], Operand<false>{stage.place + x_at + 2 * k},
                Operand<false>{stage.place + weights_at + part * (N / PARTS * 8 * ROW_BYTES / 16) + 2 * k});
        }
        commit_products();
        // Wide slabs of expanded weights come slowly, into a short ring.
        if constexpr (FEED == Feed::EXPANDED && N > 12) previous = stage.full, wait_products<0>();
        wait_products<1>();
        // Only a stage that is filled again is given back: the partner may otherwise have ended.
        if (previous && (FEED != Feed::PAIRED || count >= stages) && one_lane()) {
            arrive_at(previous + EMPTY);
            if (FEED == Feed::PAIRED) arrive_in_cluster(in_block(previous + EMPTY, partner()));
        }
    }
    wait_products<0>();
    pin(sums);
}

__host__ __device__ constexpr int other_warps(Feed feed) { return feed == Feed::EXPANDED ? 1 + EXPANDER_WARPS : 1; }

__host__ __device__ constexpr int threads_for(int rows, Feed feed) {
    return ceil_div(rows, GROUP_ROWS) * WARPGROUP + other_warps(feed) * WARP;
}

// CONCAT's kernel also serves RESIDUAL. The head has many tiles, and leaves registers for the next one's block.
template <typename T, gk_linear_kind KIND, int COLUMNS, Feed FEED>
__global__ void __launch_bounds__(threads_for(FEED == Feed::EXPANDED ? EXPANDED_ROWS : MOST_TILE_ROWS, FEED),
                                  KIND == GK_LINEAR_LOGITS ? 2 : 1)
    fused_linear_kernel(const __grid_constant__ Maps maps, const __grid_constant__ gk_linear_params p, int inbox_at) {
#if GK_HOPPER_CODE
    __shared__ Barriers barriers;
    __shared__ __align__(8) float biases[COLUMNS];
    const Place at = place_of<KIND, COLUMNS>(p);
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), math_warps = blockDim.x / WARP - other_warps(FEED);
    const int splits = KIND == GK_LINEAR_CONCAT ? p.tiling.splits : 1,
              slabs = ceil_div(p.k, SLAB) + ceil_div(p.rank, SLAB);
    const int first = slabs * blockIdx.x / splits, count = slabs * (blockIdx.x + 1) / splits - first;
    const int coded = FEED == Feed::EXPANDED ? max(0, min(count, p.k / SLAB - first)) : 0;
    const bool inbox_in_ring = KIND == GK_LINEAR_CONCAT && inbox_at == 0;
    auto math_barrier = [&] { named_barrier_wait(1, math_warps * WARP); };

    if (threadIdx.x < p.tiling.stages) {
        barriers.full[threadIdx.x].init(FEED == Feed::EXPANDED ? 1 + COLUMNS : 1);
        barriers.empty[threadIdx.x].init(FEED == Feed::PAIRED ? 2 * math_warps : math_warps);
    }
    if (FEED == Feed::EXPANDED && threadIdx.x < MOST_CHUNKS) barriers.codes[threadIdx.x].init(1);
    if (threadIdx.x == 0 && splits > 1) {
        barriers.inbox.init(1);
        barriers.inbox.arrive_expecting(ConcatFinisher<T, COLUMNS>::bytes_sent_here(at, splits));
    }
    publish_barriers();
    __syncthreads();
    if (FEED == Feed::PAIRED || (splits > 1 && !inbox_in_ring)) cluster_barrier();
    if (warp >= math_warps) {
        if (warp == math_warps + other_warps(FEED) - 1) {
            feed<KIND, COLUMNS, FEED>(maps, p, at, barriers, first, count, coded);
        } else if constexpr (FEED == Feed::EXPANDED) {
            shrink_registers<80>();
            Expander<T, KIND, COLUMNS>{p, at, first, coded}.run(threadIdx.x - WARPGROUP, shared_address(barriers.full),
                                                                shared_address(barriers.empty),
                                                                shared_address(barriers.codes));
        }
        __syncwarp();
        if (splits > 1 && inbox_in_ring) cluster_barrier();
        return;
    }

    if constexpr (FEED == Feed::EXPANDED) grow_registers<144>(); // of 96, by what the expanders give up
    for (int i = threadIdx.x; i < COLUMNS; i += math_warps * WARP) {
        const bool up = KIND == GK_LINEAR_SWIGLU && i >= COLUMNS / 2;
        const T *bias = static_cast<const T *>(p.matrices[at.matrix + up].bias);
        const int column = at.first + i - up * COLUMNS / 2;
        biases[i] = column >= at.n ? -INFINITY : bias ? static_cast<float>(bias[column]) : 0.0F;
    }
    math_barrier();
    RowScales scales(p, at);
    float sums[COLUMNS / 8][4] = {};
    const uint32_t ring = shared_address(shared_memory());
    const Cursor stage(p.tiling, barriers, (ring & 0x3ffff) / 16, 16);
    const uint32_t x_at = fixed(warp / 4 * GROUP_ROWS * ROW_BYTES / 16),
                   weights_at = fixed(p.tiling.rows * ROW_BYTES / 16);
    if constexpr (KIND == GK_LINEAR_CONCAT) {
        ConcatFinisher<T, COLUMNS> finisher(p, at, biases, ring + inbox_at, barriers.inbox, math_warps * WARP,
                                            FEED == Feed::PAIRED ? blockIdx.y % 2 * splits : 0);
        wait_previous_kernel();
        scales.read(), finisher.read(), scales.settle();
        multiply<T, FEED>(sums, stage, x_at, weights_at, count, p.tiling.stages);
        if (inbox_in_ring) splits > 1 ? cluster_barrier() : math_barrier(); // no warp still reads a ring
        finisher.send(sums, scales);
        splits > 1 ? barriers.inbox.wait(0) : math_barrier();
        finisher.store();
    } else {
        using Finisher = DirectFinisher<std::conditional_t<KIND == GK_LINEAR_SWIGLU, T, float>>;
        const Finisher finisher(p, at, biases);
        wait_previous_kernel();
        scales.read(), scales.settle();
        multiply<T, FEED>(sums, stage, x_at, weights_at, count, p.tiling.stages);
        if (warp * 16 >= at.rows) return;
        if constexpr (KIND == GK_LINEAR_LOGITS) {
            finisher.logits(p, at, sums, scales);
        } else {
            with_gate<T>(p, [&](auto combine) { finisher.gate(sums, scales, combine); });
        }
    }
#else
    __trap();
#endif
}

// With that of the codes, which follows it.
size_t ring_bytes(const gk_linear_params &p, const gk_tiling &t) {
    const int codes = feed_of(p, t) == Feed::EXPANDED ? code_chunks(t.columns) * t.columns : 0;
    const int past_the_end = std::max(0, ceil_div(t.rows, GROUP_ROWS) * GROUP_ROWS - t.rows - t.columns);
    return (t.stages * (t.rows + t.columns) + past_the_end + codes) * ROW_BYTES;
}

size_t inbox_bytes(const gk_linear_params &p, const gk_tiling &t) {
    return splits_k(p) ? t.splits * ceil_div(t.rows, t.splits) * inbox_width(t.columns) * sizeof(float) : 0;
}

// A small inbox has room of its own, which saves a barrier. A large one takes the ring's.
size_t inbox_offset(const gk_linear_params &p, const gk_tiling &t) {
    return inbox_bytes(p, t) <= SMALL_INBOX_BYTES ? ring_bytes(p, t) : 0;
}

// Four codes count as one element.
gk_status map_factors(gk_context *ctx, Maps &maps, const gk_linear_params &p) {
    auto map = [&](CUtensorMap(&pair)[2], const void *base, const void *adapter, cuuint64_t rows, cuuint64_t k,
                   cuuint32_t box_rows) {
        const cuuint64_t rank = p.rank;
        GK_TRY(encode_map<2>(ctx, &pair[0], base, {k, rows}, {2 * k}, {SLAB, box_rows}));
        return rank == 0 ? GK_OK : encode_map<2>(ctx, &pair[1], adapter, {rank, rows}, {2 * rank}, {SLAB, box_rows});
    };
    const Feed feed = feed_of(p, p.tiling);
    const int box_rows = p.tiling.columns / (p.kind == GK_LINEAR_SWIGLU || feed == Feed::PAIRED ? 2 : 1);
    for (int i = 0; i < p.count; i++) {
        const gk_matrix &m = p.matrices[i];
        GK_TRY(map(maps.weights[i], m.weight, m.adapter, m.n, feed == Feed::EXPANDED ? p.k / 4 : p.k, box_rows));
    }
    return map(maps.x, p.x, p.low, p.rows, p.k, p.tiling.rows);
}

template <gk_linear_kind KIND, Feed FEED> gk_status run(gk_context *ctx, const gk_linear_params &p) {
    static constexpr Widths COLUMNS = fused_columns(KIND, FEED);
    const gk_tiling &t = p.tiling;
    Maps maps;
    GK_TRY(map_factors(ctx, maps, p));
    const dim3 grid(t.splits, ceil_div(p.rows, t.rows), column_tiles(p, t));
    const dim3 cluster(t.splits, FEED == Feed::PAIRED ? 2 : 1);
    const unsigned threads = threads_for(t.rows, FEED);
    const Launch shape = {"linear_fused", grid, threads, fused_shared_bytes(p, t), ctx->capturing, cluster};
    return with_dtype(p.dtype, [&](auto element) {
        return with_index<COLUMNS.count>([&](int i) { return COLUMNS.at[i] == t.columns; },
                                         [&](auto i) {
                                             constexpr int WIDTH = COLUMNS.at[i.value];
                                             return launch(ctx,
                                                           fused_linear_kernel<decltype(element), KIND, WIDTH, FEED>,
                                                           shape, maps, p, static_cast<int>(inbox_offset(p, t)));
                                         });
    });
}

template <Feed FEED> gk_status run_any_kind(gk_context *ctx, const gk_linear_params &p) {
    if constexpr (FEED != Feed::EXPANDED) {
        if (p.kind == GK_LINEAR_LOGITS) return run<GK_LINEAR_LOGITS, FEED>(ctx, p);
    }
    return p.kind == GK_LINEAR_SWIGLU ? run<GK_LINEAR_SWIGLU, FEED>(ctx, p) : run<GK_LINEAR_CONCAT, FEED>(ctx, p);
}

} // namespace

size_t fused_shared_bytes(const gk_linear_params &p, const gk_tiling &t) {
    return std::max(ring_bytes(p, t), inbox_offset(p, t) + inbox_bytes(p, t));
}

gk_status fused_linear(gk_context *ctx, const gk_linear_params &p) {
    switch (feed_of(p, p.tiling)) {
    case Feed::ALONE: return run_any_kind<Feed::ALONE>(ctx, p);
    case Feed::PAIRED: return run_any_kind<Feed::PAIRED>(ctx, p);
    default: return run_any_kind<Feed::EXPANDED>(ctx, p);
    }
}

} // namespace gk
