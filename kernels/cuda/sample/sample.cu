// The sampler of sampling.h, over fp32 logits [rows, vocab] and the sums of their tiles.
//
// `draw_kernel` has a block for each row. A plain draw reads the row's sums and one tile, so latency bounds it.
// The options read only the tiles that they change or may keep; at most, top-p reads a flat row once.
//
// If the LM head made no sums, `sum_kernel` runs first. One read of the logits bounds it.
#include "cuda/ops.cuh"
#include "truncate.cuh"

namespace gk {
namespace sampler {
namespace {

constexpr int SUM_THREADS = 256, SUM_TILES = SUM_THREADS / TILE_LANES;
// Threads of a draw. With options it takes 72 registers: two narrow blocks then fit a multiprocessor, but a wide one is
// faster if each row can have its own.
constexpr int PLAIN = 512, NARROW = 448, WIDE = 2 * NARROW;
// The sums and list of so many tiles fit the 99 KB of shared memory that every supported GPU has. More stay in global
// memory, whose longer addresses need the registers of a smaller block.
constexpr int SHARED_TILES = 6144, SMALL = 256;

__global__ void __launch_bounds__(SUM_THREADS) sum_kernel(const __grid_constant__ gk_sample_params p) {
    wait_previous_kernel();
    release_next_kernel();
    const int64_t index = blockIdx.y;
    if (p.rows[index].state != GK_ROW_LIVE) return;
    const int tiles = tiles_of(p.vocab), tile = blockIdx.x * SUM_TILES + threadIdx.x / TILE_LANES;
    const TileValues<TILE_LANES> values(p.logits + index * p.vocab, p.vocab, tile);
    const gk_tile_sum sum = values.sum(p.samplings[index].inv_temperature);
    if (tile < tiles && threadIdx.x % TILE_LANES == 0) p.tile_sums[index * tiles + tile] = sum;
}

template <bool OPTIONS, int THREADS, bool IN_SHARED>
__global__ void __launch_bounds__(THREADS, THREADS < WIDE ? 2 : 1)
    draw_kernel(const __grid_constant__ gk_sample_params p) {
    __shared__ RowFacts facts;
    const int64_t index = blockIdx.x;
    const int tiles = tiles_of(p.vocab);
    auto *histogram = reinterpret_cast<Histogram<THREADS> *>(shared_memory());
    auto *sums = IN_SHARED ? reinterpret_cast<gk_tile_sum *>(histogram + OPTIONS) : p.tile_sums + index * tiles;
    auto *list = IN_SHARED ? reinterpret_cast<int *>(sums + tiles) : static_cast<int *>(p.scratch) + index * tiles;
    const gk_sampling &given = p.samplings[index], &s = facts.sampling;
    if (threadIdx.x < given.eos_count) prefetch_to_l2(given.eos + threadIdx.x);
    if (threadIdx.x == 0) facts.sampling = given;
    wait_previous_kernel();
    const gk_row state = p.rows[index];
    Row<THREADS> row = {p, facts, p.logits + index * p.vocab, tiles, sums, list};

    // Before the row's state is looked at, so that the loads are in flight together.
    constexpr int IN_FLIGHT = ceil_div(1280, THREADS); // one round for 160,000 tokens
#pragma unroll 1
    for (int first = threadIdx.x; IN_SHARED && first < tiles; first += IN_FLIGHT * THREADS) {
        gk_tile_sum read[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) read[i] = p.tile_sums[index * tiles + min(first + i * THREADS, tiles - 1)];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            if (first + i * THREADS < tiles) sums[first + i * THREADS] = read[i];
        }
    }
    if (state.state != GK_ROW_LIVE) return;
    if (threadIdx.x == 0) {
        facts.state = state;
        facts.banned = gk_banned(&s, &state);
        facts.rescored = s.seen || s.bias.lines || facts.banned > 0;
    }

    row.find_best();
    float total = 0;
#pragma unroll 1
    for (int tile = threadIdx.x; tile < tiles; tile += THREADS)
        total += sums[tile].total * weight_at(row.nats(sums[tile].top));
    total = block_reduce(total, 0.0F, Sum{});
    if (threadIdx.x == 0) facts.whole = {row.best, total};
    if (facts.rescored) row.rescore();
    if (!isfinite(total) || !isfinite(row.best)) {
        if (threadIdx.x == 0) p.rows[index].state = GK_ROW_NOT_FINITE;
        return;
    }

    const int token = OPTIONS && gk_truncates(&s) ? draw_truncated(row, *histogram) : draw<1>(row, 0).tokens[0];
    if (threadIdx.x >= WARP) return;
    const float logprob = (row.logits[token] - facts.whole.top) * s.inv_temperature - logf(facts.whole.total);
    bool is_eos = false;
#pragma unroll 4
    for (int e = threadIdx.x; e < s.eos_count; e += WARP) is_eos |= s.eos[e] == token;
    is_eos = __any_sync(ALL_LANES, is_eos);
    if (threadIdx.x == 0) gk_advance_row(&p, &s, index, facts.state, {token, logprob}, is_eos);
}

template <bool OPTIONS, int THREADS, bool IN_SHARED = true>
gk_status launch_draw(gk_context *ctx, const gk_sample_params &p) {
    const size_t bytes =
        OPTIONS * sizeof(Histogram<THREADS>) + IN_SHARED * tiles_of(p.vocab) * (sizeof(gk_tile_sum) + sizeof(int));
    return launch(ctx, draw_kernel<OPTIONS, THREADS, IN_SHARED>,
                  {"draw", dim3(p.row_count), THREADS, bytes, ctx->capturing}, p);
}

} // namespace
} // namespace sampler

size_t sample_scratch(int64_t rows, int64_t vocab) {
    const int64_t tiles = ceil_div<int64_t>(vocab, GK_SUM_TILE);
    return tiles > sampler::SHARED_TILES ? rows * tiles * sizeof(int) : 0;
}

gk_status sample(gk_context *ctx, const gk_sample_params *given) {
    using namespace sampler;
    const gk_sample_params &p = *given;
    if (!p.summed) {
        dim3 grid(ceil_div(tiles_of(p.vocab), SUM_TILES), p.row_count);
        GK_TRY(launch(ctx, sum_kernel, {"tile_sums", grid, SUM_THREADS, 0, ctx->capturing}, p));
    }
    if (tiles_of(p.vocab) > SHARED_TILES) return launch_draw<true, SMALL, false>(ctx, p);
    if (p.plain) return launch_draw<false, PLAIN>(ctx, p);
    return p.row_count <= ctx->processors ? launch_draw<true, WIDE>(ctx, p) : launch_draw<true, NARROW>(ctx, p);
}

} // namespace gk
