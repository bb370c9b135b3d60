// The training pass's products on Hopper, for what cuBLAS would need several passes over memory for: separate weights
// read as one matrix, adapters as further steps of k, and a finish (tile.cuh) from the sums in registers.
//
// One block stays on each multiprocessor. Two blocks are a cluster: they take tiles of 128 rows, one above the other,
// and each fetches half of the weights for both. One thread feeds a ring of slabs by the copy engine. Two warpgroups
// multiply. They take turns, a tile each, so that one finishes while the other keeps the tensor cores busy; or, with
// the widest tile, they take 64 rows each of the same one. The tensor cores bound it, or rather the chip's power.
#include "cuda/linear/linear.cuh"
#include "cuda/ptx_hopper.cuh"
#include "cuda/tensor_map.cuh"
#include "tile.cuh"

#include <algorithm>

#if !GK_HOPPER_CODE
#pragma nv_diag_suppress declared_but_not_referenced // the kernel has no body here
#endif

namespace gk {
namespace {

constexpr int ROWS = 128, GROUP_ROWS = 64, PAIR = 2, THREADS = 3 * WARPGROUP;
constexpr int X_BYTES = ROWS * ROW_BYTES;
constexpr int HALF_SLAB = SLAB / PAIR;
constexpr int BAND = 8; // pairs of row tiles that go across together: what the chip reads at once then stays in L2
constexpr int TURN = 1; // the first of two named barriers

struct Maps {
    CUtensorMap x, low, adapter, weights[3];
};

template <int COLUMNS> struct Shape {
    static constexpr bool TAKES_TURNS = COLUMNS < 256;
    static constexpr int STRIPS = TAKES_TURNS ? 2 : 1; // of 64 rows, for a warpgroup
    static constexpr int STAGE_BYTES = X_BYTES + COLUMNS * ROW_BYTES, STAGES = MOST_SHARED_BYTES / STAGE_BYTES;
    static constexpr int READERS = PAIR * (TAKES_TURNS ? 4 : 8); // warps that must be done with a stage
};

// Output columns for each tile, and in all.
__host__ __device__ inline int step_of(gk_finish finish, int columns) {
    return finish == GK_FINISH_GATE ? columns / 2 : columns;
}
__host__ __device__ inline int width_of(const gk_product_params &p) {
    return p.finish == GK_FINISH_GATE ? p.gate.n : p.n;
}

// The block's tiles: every gridDim.x / 2-th pair.
struct Tiles {
    int down, across, step;

    __host__ __device__ Tiles(const gk_product_params &p, int tile_step)
        : down(ceil_div(p.rows, PAIR * ROWS)), across(ceil_div(width_of(p), tile_step)), step(tile_step) {}

    __host__ __device__ int pairs() const { return down * across; }
    __device__ int pair(int turn) const { return blockIdx.x / PAIR + turn * (gridDim.x / PAIR); }

    // The first column and row.
    __device__ int2 corner(int turn) const {
        const int band = pair(turn) / (BAND * across), within = pair(turn) % (BAND * across);
        const int height = min(BAND, down - band * BAND);
        return make_int2(within / height * step, ((band * BAND + within % height) * PAIR + blockIdx.x % PAIR) * ROWS);
    }
};

template <int COLUMNS> struct Ring {
    using S = Shape<COLUMNS>;
    uint32_t barriers; // [2 (full, empty), STAGES]
    uint32_t stage = 0, parity = 0;

    __device__ uint32_t place() const { return shared_address(shared_memory()) + stage * S::STAGE_BYTES; }
    __device__ uint32_t full() const { return barriers + stage * sizeof(Barrier); }
    __device__ uint32_t empty() const { return full() + S::STAGES * sizeof(Barrier); }

    __device__ void advance() {
        if (++stage == S::STAGES) stage = 0, parity ^= 1;
    }

    __device__ void skip(int slabs) { stage += slabs, parity ^= stage / S::STAGES & 1, stage %= S::STAGES; }
};

// Run by one thread, which must keep up with the tensor cores: a slab takes it two copies and no arithmetic. A block's
// half of the weights is forward half of the tile's columns, and backward half of the slab's k, in panels of 64
// columns.
template <int COLUMNS, gk_finish FINISH, bool BACKWARD>
__device__ __forceinline__ void feed(const Maps &maps, const gk_product_params &p, const Tiles &tiles,
                                     Ring<COLUMNS> ring) {
    const int own = blockIdx.x % PAIR, second = p.weights.rows[0], third = second + p.weights.rows[1];
    const uint32_t half = X_BYTES + own * COLUMNS / PAIR * ROW_BYTES;
    const uint64_t policy = evict_normally();
    for (int turn = 0; tiles.pair(turn) < tiles.pairs(); turn++) {
        const int2 corner = tiles.corner(turn);
        // From k = begin on, which is where `weights` starts.
        auto fetch = [&](const CUtensorMap &x, const CUtensorMap &weights, int begin, int depth, int first) {
#pragma unroll 1
            for (int k = 0; k < depth; k += SLAB, ring.advance()) {
                wait_phase(ring.empty(), ring.parity ^ 1);
                expect_at(ring.full(), Shape<COLUMNS>::STAGE_BYTES);
                if constexpr (BACKWARD) {
                    copy_box_to_pair(ring.place() + half, weights, 0, k + own * HALF_SLAB, first / SLAB, ring.full());
                } else {
                    copy_box_to_pair(ring.place() + half, weights, k, first, ring.full());
                }
                copy_box_async(ring.place(), x, begin + k, corner.y, ring.full(), policy);
            }
        };
        const int first = corner.x + (BACKWARD ? 0 : own * (FINISH == GK_FINISH_GATE ? p.gate.n : COLUMNS / PAIR));
        if constexpr (BACKWARD) {
            for (int i = 0, begin = 0; i < p.weights.count; begin += p.weights.rows[i++])
                fetch(maps.x, maps.weights[i], begin, p.weights.rows[i], first);
        } else {
            const int i = (p.weights.count > 1 && first >= second) + (p.weights.count > 2 && first >= third);
            fetch(maps.x, maps.weights[i], 0, p.k, first - (i == 2 ? third : i == 1 ? second : 0));
        }
        fetch(maps.low, maps.adapter, 0, p.rank, first);
    }
}

// Starts step `step` of 16 along k, from the slab at `place`. Descriptors count in units of 16 bytes.
template <typename T, bool BACKWARD, int STRIPS, int N>
__device__ __forceinline__ void start_step(float (&sums)[STRIPS][N][4], uint32_t place, int first_strip, int step) {
    constexpr uint32_t PANEL = HALF_SLAB * ROW_BYTES / 16, STRIP = GROUP_ROWS * ROW_BYTES / 16;
    const uint32_t x = (place & 0x3ffff) / 16, weights = x + X_BYTES / 16;
    const uint32_t down = step / 2 * (N / 8 * PANEL) + step % 2 * (PANEL / 2);
    const Operand<BACKWARD> b = {BACKWARD ? (PANEL << 16) + weights + down : weights + step * 2};
#pragma unroll
    for (int i = 0; i < STRIPS; i++)
        product_async<T, true>(sums[i], Operand<false>{x + (first_strip + i) * STRIP + step * 2}, b);
}

template <typename T, int COLUMNS, gk_finish FINISH, bool BACKWARD>
__device__ __forceinline__ void compute(const gk_product_params &p, const Tiles &tiles, Ring<COLUMNS> ring, int group) {
    using S = Shape<COLUMNS>;
    const int thread = threadIdx.x % WARPGROUP, lane = threadIdx.x % WARP, first_strip = S::TAKES_TURNS ? 0 : group;
    const int slabs = ceil_div(p.k, SLAB), all_slabs = slabs + ceil_div(p.rank, SLAB);
    auto release = [&](uint32_t empty) {
        if (lane < PAIR) arrive_in_cluster(in_block(empty, lane));
    };
    if (S::TAKES_TURNS && group == 1) ring.skip(all_slabs);

    for (int turn = S::TAKES_TURNS ? group : 0; tiles.pair(turn) < tiles.pairs(); turn += S::STRIPS) {
        const int2 corner = tiles.corner(turn);
        const int first_row = corner.y + first_strip * GROUP_ROWS;
        float sums[S::STRIPS][COLUMNS / 8][4] = {};
        auto pin_all = [&] { pin(sums[0]), pin(sums[S::STRIPS - 1]); };
        // A parity tells only two phases apart, so a warpgroup may not wait for a slab until the other has had its own.
        if (S::TAKES_TURNS && turn > 0) named_barrier_wait(TURN + group, 2 * WARPGROUP);

        uint32_t previous = 0;
        pin_all();
#pragma unroll 1
        for (int slab = 0; slab < slabs; slab++, previous = ring.empty(), ring.advance()) {
            wait_phase(ring.full(), ring.parity);
            begin_products();
#pragma unroll
            for (int step = 0; step < SLAB / 16; step++) start_step<T, BACKWARD>(sums, ring.place(), first_strip, step);
            commit_products();
            wait_products<1>();
            if (previous) release(previous);
        }
        // An adapter seldom fills a slab, so it goes a step at a time.
#pragma unroll 1
        for (int k = 0; k < p.rank; k += SLAB, previous = ring.empty(), ring.advance()) {
            wait_phase(ring.full(), ring.parity);
#pragma unroll 1
            for (int step = 0; step < SLAB / 16 && k + step * 16 < p.rank; step++) {
                begin_products();
                start_step<T, BACKWARD>(sums, ring.place(), first_strip, step);
                commit_products();
            }
            wait_products<1>();
            release(previous);
        }
        if constexpr (S::TAKES_TURNS) {
            if (tiles.pair(turn + 1) < tiles.pairs()) named_barrier_arrive(TURN + 1 - group, 2 * WARPGROUP);
            ring.skip(all_slabs);
        }
        wait_products<0>();
        pin_all();
        release(previous);

        Tile<T, S::STRIPS, COLUMNS>{sums, p, first_row + thread / WARP * 16 + lane / 4, corner.x}
            .template finish<FINISH>();
    }
}

template <typename T, int COLUMNS, gk_finish FINISH, bool BACKWARD>
__global__ void __launch_bounds__(THREADS, 1)
    product_kernel(const __grid_constant__ Maps maps, const __grid_constant__ gk_product_params p) {
#if GK_HOPPER_CODE
    using S = Shape<COLUMNS>;
    __shared__ Barrier barriers[2][S::STAGES];
    if (threadIdx.x < S::STAGES) barriers[0][threadIdx.x].init(1), barriers[1][threadIdx.x].init(S::READERS);
    publish_barriers();
    __syncthreads();
    cluster_barrier();
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    const Tiles tiles(p, step_of(FINISH, COLUMNS));
    const Ring<COLUMNS> ring = {shared_address(barriers)};
    // No block may end while the other can still arrive at its barriers.
    if (warp < 4) {
        shrink_registers<40>();
        if (warp == 0 && one_lane()) feed<COLUMNS, FINISH, BACKWARD>(maps, p, tiles, ring);
        __syncwarp();
        cluster_barrier();
    } else {
        grow_registers<232>();
        compute<T, COLUMNS, FINISH, BACKWARD>(p, tiles, ring, warp / 4 - 1);
        __syncwarp();
        cluster_barrier();
    }
#else
    __trap();
#endif
}

gk_status map_factors(gk_context *ctx, Maps &maps, const gk_product_params &p, cuuint32_t tile_columns) {
    auto map = [&](CUtensorMap &to, const void *data, cuuint64_t rows, cuuint64_t k, cuuint32_t box_rows) {
        return encode_map<2>(ctx, &to, data, {k, rows}, {2 * k}, {SLAB, box_rows});
    };
    auto map_weights = [&](CUtensorMap &to, const void *data, cuuint64_t n, cuuint64_t k) {
        if (!p.backward) return map(to, data, n, k, tile_columns / PAIR);
        return encode_map<3>(ctx, &to, data, {SLAB, k, n / SLAB}, {2 * n, ROW_BYTES},
                             {SLAB, HALF_SLAB, tile_columns / SLAB});
    };
    for (int i = 0; i < p.weights.count; i++) {
        const int rows = p.weights.rows[i];
        GK_TRY(map_weights(maps.weights[i], p.weights.parts[i], p.backward ? p.n : rows, p.backward ? rows : p.k));
    }
    if (p.rank > 0) {
        GK_TRY(map(maps.low, p.low, p.rows, p.rank, ROWS));
        GK_TRY(map_weights(maps.adapter, p.adapter, p.n, p.rank));
    }
    return map(maps.x, p.x, p.rows, p.k, ROWS);
}

// No copy may straddle two matrices. A gate's tile takes each of its halves from one anyway.
bool fits(const gk_product_params &p, int columns) {
    for (int i = 0; i + 1 < p.weights.count && p.finish != GK_FINISH_GATE; i++)
        if (p.weights.rows[i] % (p.backward ? SLAB : columns / PAIR) != 0) return false;
    return !p.backward || p.n % SLAB == 0;
}

// A tile's time for each column, as measured. The widest is faster only where its finish, which nothing hides, is a
// small part of it.
int columns_for(const gk_context *ctx, const gk_product_params &p) {
    auto cost = [&](int columns, float per_column) {
        const int waves = ceil_div(Tiles(p, columns).pairs(), ctx->processors / PAIR);
        return fits(p, columns) ? static_cast<float>(waves * columns) * per_column : INFINITY;
    };
    const float narrow = cost(128, 1.22F), middle = cost(192, 1);
    const float wide = cost(256, 0.96F + (p.finish == GK_FINISH_ADD ? 400.0F : 120.0F) / static_cast<float>(p.k));
    return wide < std::min(narrow, middle) ? 256 : narrow < middle ? 128 : 192;
}

template <int COLUMNS, gk_finish FINISH, bool BACKWARD> gk_status run(gk_context *ctx, const gk_product_params &p) {
    using S = Shape<COLUMNS>;
    Maps maps;
    GK_TRY(map_factors(ctx, maps, p, COLUMNS));
    const int clusters = std::min(ctx->processors / PAIR, Tiles(p, step_of(FINISH, COLUMNS)).pairs());
    const Launch shape = {"product", dim3(clusters * PAIR), THREADS, S::STAGES * S::STAGE_BYTES, false, PAIR};
    GK_TRY(with_dtype(p.dtype, [&](auto element) {
        return launch(ctx, product_kernel<decltype(element), COLUMNS, FINISH, BACKWARD>, shape, maps, p);
    }));
    return FINISH == GK_FINISH_LOGPROB ? merge_tiles(ctx, p, COLUMNS) : GK_OK;
}

// These have few columns, so the last wave of tiles decides.
template <gk_finish FINISH, bool BACKWARD> gk_status run_any_tile(gk_context *ctx, const gk_product_params &p) {
    const int columns = columns_for(ctx, p);
    if (columns == 128) return run<128, FINISH, BACKWARD>(ctx, p);
    return columns == 192 ? run<192, FINISH, BACKWARD>(ctx, p) : run<256, FINISH, BACKWARD>(ctx, p);
}

} // namespace

bool fuses(const gk_context *ctx, const gk_product_params *p) {
    // cuBLAS does a plain product in one pass too.
    const bool plain = p->finish == GK_FINISH_STORE && p->weights.count == 1 && p->rank == 0 && !p->bias;
    return on_hopper(ctx) && !plain && p->gate.activation == GK_SILU && p->n % 8 == 0 && p->k % 8 == 0 && fits(*p, 128);
}

gk_status product(gk_context *ctx, const gk_product_params *p) {
    switch (p->finish) {
    case GK_FINISH_ADD: return run_any_tile<GK_FINISH_ADD, false>(ctx, *p);
    case GK_FINISH_GATE: return run<192, GK_FINISH_GATE, false>(ctx, *p);
    case GK_FINISH_GATE_BACKWARD: return run<192, GK_FINISH_GATE_BACKWARD, true>(ctx, *p);
    case GK_FINISH_LOGPROB: return run<192, GK_FINISH_LOGPROB, false>(ctx, *p);
    case GK_FINISH_D_LOGITS: return run<192, GK_FINISH_D_LOGITS, false>(ctx, *p);
    default: return (p->backward ? run_any_tile<GK_FINISH_STORE, true> : run_any_tile<GK_FINISH_STORE, false>)(ctx, *p);
    }
}

} // namespace gk
