// The sampler of sampling.h, over fp32 logits [rows, vocab].
//
// `draw_kernel` has a block for each chunk of each row. It sums the chunk, and the row's last block to
// finish draws a chunk and then a token in it. One read of the logits bounds it.
//
// With top-k, top-p or min-p, `cutoff_kernel` runs first, a block to a row. It finds the deepest token
// kept by a radix select on gk_depth, three passes for each of top-k and top-p. One multiprocessor's
// reads from L2 bound it.
#include "common.cuh"
#include "ops.cuh"
#include "sampling.h"

namespace gk {
namespace {

constexpr int DRAW_THREADS = 256, QUADS = GK_CHUNK / 4 / DRAW_THREADS;
constexpr int CUTOFF_THREADS = 1024, DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS;
static_assert(BINS == 2 * CUTOFF_THREADS);

struct alignas(16) Cutoff {
    float best;
    uint32_t depth;
};

// A sum of exponentials, as total * exp(top / temperature).
struct Mass {
    float top, total;
};

struct alignas(16) ChunkSums {
    Mass logits, kept;
};

__host__ __device__ int64_t chunks_of(int64_t vocab) { return ceil_div<int64_t>(vocab, GK_CHUNK); }

// One row's logits and scores, four tokens at a time. Tokens past the vocabulary are -inf.
struct RowReader {
    const gk_sample_params &p;
    const gk_row row;
    const float *logits;

    __device__ RowReader(const gk_sample_params &p_, int index)
        : p(p_), row(p.rows[index]), logits(p.logits + static_cast<int64_t>(index) * p.vocab) {}

    __device__ __forceinline__ void load(float (&x)[4], int token) const {
        if (p.vocab % 4 == 0 && token < p.vocab) {
            float4 quad = *reinterpret_cast<const float4 *>(logits + token);
            x[0] = quad.x, x[1] = quad.y, x[2] = quad.z, x[3] = quad.w;
            return;
        }
#pragma unroll
        for (int i = 0; i < 4; i++) x[i] = token + i < p.vocab ? logits[token + i] : -INFINITY;
    }

    __device__ __forceinline__ void to_scores(float (&x)[4], int token) const {
        if (!gk_rescored(&p, &row)) return;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (token + i < p.vocab) x[i] = gk_score(&p, &row, token + i, x[i]);
        }
    }

    template <typename Visit> __device__ __forceinline__ void each_score(Visit visit) const {
        constexpr int STEP = 4 * CUTOFF_THREADS, IN_FLIGHT = 4;
        for (int first = 4 * threadIdx.x; first < p.vocab; first += IN_FLIGHT * STEP) {
            float x[IN_FLIGHT][4];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) load(x[i], first + i * STEP);
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                to_scores(x[i], first + i * STEP);
#pragma unroll
                for (float score : x[i]) visit(score);
            }
        }
    }
};

// The least depth at which the tokens no deeper than it weigh `wanted(total)`, among those within
// `limit`; or `limit` if they never do.
template <typename Weigh, typename Wanted>
__device__ uint32_t select_depth(const RowReader &reader, float best, uint32_t limit, Weigh weigh, Wanted wanted) {
    __shared__ uint32_t low[BINS], high[BINS], found_bin; // two halves, as 64-bit shared atomics are slow
    __shared__ uint64_t warp_totals[WARP], found_rest;
    const float inv_temperature = gk_inv_temperature(&reader.p.sampling);
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, bin = 2 * threadIdx.x;
    const uint32_t deepest = min(limit, UINT32_MAX - 1); // what lies past gk_depth's range is never drawn
    uint32_t prefix = 0;
    uint64_t rest = 0;
#pragma unroll 1
    for (int known = 0; known < 32; known += DIGIT_BITS) {
        const int shift = max(0, 32 - known - DIGIT_BITS);
        const uint32_t unknown = UINT32_MAX >> known;
        low[bin] = low[bin + 1] = high[bin] = high[bin + 1] = 0;
        __syncthreads();
        reader.each_score([&](float score) {
            float nats = (best - score) * inv_temperature;
            uint32_t depth = gk_depth(nats);
            if (depth > deepest || (depth & ~unknown) != prefix) return;
            uint64_t weight = weigh(nats);
            uint32_t digit = (depth & unknown) >> shift, part = static_cast<uint32_t>(weight);
            uint32_t carried = static_cast<uint32_t>(weight >> 32) + (atomicAdd(&low[digit], part) > ~part);
            if (carried) atomicAdd(&high[digit], carried);
        });
        __syncthreads();

        uint64_t first = static_cast<uint64_t>(high[bin]) << 32 | low[bin];
        uint64_t pair = first + (static_cast<uint64_t>(high[bin + 1]) << 32 | low[bin + 1]), through = pair;
#pragma unroll
        for (int step = 1; step < WARP; step *= 2) {
            uint64_t before = __shfl_up_sync(ALL_LANES, through, step);
            if (lane >= step) through += before;
        }
        if (lane == WARP - 1) warp_totals[warp] = through;
        __syncthreads();
        uint64_t total = warp_reduce(warp_totals[lane], Sum{});
        through += warp_reduce(lane < warp ? warp_totals[lane] : 0, Sum{});
        if (known == 0) rest = max(wanted(total), static_cast<uint64_t>(1));
        if (rest > total) return limit;
        if (through - pair < rest && rest <= through) { // true in exactly one thread
            rest -= through - pair;
            found_bin = bin + (rest > first);
            found_rest = rest > first ? rest - first : rest;
        }
        __syncthreads();
        prefix |= found_bin << shift;
        rest = found_rest;
    }
    return prefix;
}

__global__ void __launch_bounds__(CUTOFF_THREADS)
    cutoff_kernel(const __grid_constant__ gk_sample_params p, Cutoff *cutoffs) {
    wait_previous_kernel();
    const RowReader reader(p, blockIdx.x);
    if (reader.row.state != GK_ROW_LIVE) return;
    const gk_sampling &s = p.sampling;
    float best = -INFINITY;
    reader.each_score([&](float score) { best = fmaxf(best, score); });
    best = block_reduce(best, -INFINITY, Max{});

    uint32_t depth = UINT32_MAX;
    if (s.top_k > 0) {
        auto one = [](float) { return static_cast<uint64_t>(1); };
        depth = select_depth(reader, best, depth, one, [&](uint64_t) { return static_cast<uint64_t>(s.top_k); });
    }
    if (s.top_p < 1) {
        auto share = [&](uint64_t total) { return static_cast<uint64_t>(ceil(static_cast<double>(total) * s.top_p)); };
        depth = select_depth(
            reader, best, depth, [](float nats) { return gk_mass(nats); }, share);
    }
    if (s.min_p > 0) depth = min(depth, gk_depth(-logf(s.min_p)));
    if (threadIdx.x == 0) cutoffs[blockIdx.x] = {best, depth};
}

// A thread's part of one chunk.
struct ChunkValues {
    float x[QUADS][4];
    int first;

    __device__ int token(int quad) const { return first + 4 * DRAW_THREADS * quad; }

    __device__ __forceinline__ void load(const RowReader &reader, int chunk) {
        first = chunk * GK_CHUNK + 4 * threadIdx.x;
#pragma unroll
        for (int q = 0; q < QUADS; q++) reader.load(x[q], token(q));
    }

    // From logits to scores, with -inf for what is cut off.
    __device__ __forceinline__ void keep(const RowReader &reader, const Cutoff *cutoff, float inv_temperature) {
#pragma unroll
        for (int q = 0; q < QUADS; q++) {
            reader.to_scores(x[q], token(q));
#pragma unroll
            for (float &score : x[q]) {
                if (cutoff && gk_depth((cutoff->best - score) * inv_temperature) > cutoff->depth) score = -INFINITY;
            }
        }
    }

    // NaN or +inf makes the total NaN.
    __device__ __forceinline__ Mass sum(float inv_temperature) const {
        float top = -INFINITY, total = 0;
#pragma unroll
        for (int i = 0; i < 4 * QUADS; i++) top = fmaxf(top, x[i / 4][i % 4]);
        top = block_reduce(top, -INFINITY, Max{});
        float base = top == -INFINITY ? 0 : top;
#pragma unroll
        for (int i = 0; i < 4 * QUADS; i++) total += exp2_approx((x[i / 4][i % 4] - base) * (inv_temperature * LOG2_E));
        return {top, block_reduce(total, 0.0F, Sum{})};
    }
};

// Orders candidates by value, and equal ones by the lower index.
__device__ __forceinline__ uint64_t bid(float value, uint32_t index) {
    uint32_t bits = __float_as_uint(value + 0.0F);
    return static_cast<uint64_t>(bits >> 31 ? ~bits : bits | 1U << 31) << 32 | ~index;
}

__device__ __forceinline__ int winner(uint64_t own_bid) {
    return ~static_cast<uint32_t>(block_reduce<uint64_t>(own_bid, 0, Max{}));
}

// Run by a whole block, once the sums of all the row's chunks are there.
__device__ __forceinline__ void draw(const RowReader &reader, int index, const ChunkSums *sums, const Cutoff *cutoff) {
    const gk_sample_params &p = reader.p;
    const float inv_temperature = gk_inv_temperature(&p.sampling);
    const bool noisy = p.sampling.temperature > 0;
    const int chunks = gridDim.x;
    auto read = [&](int chunk) {
        float4 v = __ldcg(reinterpret_cast<const float4 *>(sums + chunk));
        return ChunkSums{{v.x, v.y}, {v.z, v.w}};
    };
    float top = -INFINITY, best = -INFINITY, total = 0;
    for (int c = threadIdx.x; c < chunks; c += DRAW_THREADS) {
        ChunkSums chunk = read(c);
        top = fmaxf(top, chunk.logits.top), best = fmaxf(best, chunk.kept.top);
    }
    top = block_reduce(top, -INFINITY, Max{}), best = block_reduce(best, -INFINITY, Max{});

    uint64_t offer = 0;
    uint32_t bits[4];
    for (int c = threadIdx.x; c < chunks; c += DRAW_THREADS) {
        ChunkSums chunk = read(c);
        total += chunk.logits.total * expf((chunk.logits.top - top) * inv_temperature);
        gk_noise(bits, p.sampling.seed, &reader.row, GK_NOISE_CHUNK, c / 4);
        uint32_t own_bits = c % 4 == 0 ? bits[0] : c % 4 == 1 ? bits[1] : c % 4 == 2 ? bits[2] : bits[3];
        float value = (chunk.kept.top - best) * inv_temperature;
        offer = max(offer, bid(noisy ? value + logf(chunk.kept.total) + gk_gumbel(own_bits) : value, c));
    }
    total = block_reduce(total, 0.0F, Sum{});
    if (!isfinite(total) || !isfinite(best)) {
        if (threadIdx.x == 0) p.rows[index].state = GK_ROW_NOT_FINITE;
        return;
    }

    ChunkValues values;
    values.load(reader, winner(offer));
    values.keep(reader, cutoff, inv_temperature);
    offer = 0;
#pragma unroll
    for (int q = 0; q < QUADS; q++) {
        gk_noise(bits, p.sampling.seed, &reader.row, GK_NOISE_TOKEN, values.token(q) / 4);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float value = (values.x[q][i] - best) * inv_temperature;
            offer = max(offer, bid(noisy ? value + gk_gumbel(bits[i]) : value, values.token(q) + i));
        }
    }
    int token = winner(offer);
    if (threadIdx.x == 0)
        gk_advance_row(&p, index, token, (reader.logits[token] - top) * inv_temperature - logf(total));
}

__global__ void __launch_bounds__(DRAW_THREADS)
    draw_kernel(const __grid_constant__ gk_sample_params p, ChunkSums *all_sums, const Cutoff *cutoffs) {
    __shared__ bool last;
    wait_previous_kernel();
    const int index = blockIdx.y;
    const RowReader reader(p, index); // the row changes only after every block has taken its ticket
    if (reader.row.state != GK_ROW_LIVE) return;
    const float inv_temperature = gk_inv_temperature(&p.sampling);
    const Cutoff *cutoff = cutoffs ? cutoffs + index : nullptr;
    ChunkSums *sums = all_sums + index * gridDim.x;

    ChunkValues values;
    values.load(reader, blockIdx.x);
    Mass logits = values.sum(inv_temperature), kept = logits;
    if (cutoff || gk_rescored(&p, &reader.row)) {
        values.keep(reader, cutoff, inv_temperature);
        kept = values.sum(inv_temperature);
    }
    if (threadIdx.x == 0) {
        sums[blockIdx.x] = {logits, kept};
        __threadfence();
        last = atomicInc(p.tickets + index, gridDim.x - 1) == gridDim.x - 1; // wraps to zero
        __threadfence();
    }
    __syncthreads();
    if (last) draw(reader, index, sums, cutoff);
}

} // namespace

size_t sample_scratch(int64_t rows, int64_t vocab) {
    return rows * (sizeof(Cutoff) + chunks_of(vocab) * sizeof(ChunkSums));
}

gk_status sample(gk_context *ctx, const gk_sample_params *p) {
    auto *cutoffs = static_cast<Cutoff *>(p->scratch);
    auto *sums = reinterpret_cast<ChunkSums *>(cutoffs + p->row_count);
    bool truncates = gk_truncates(&p->sampling);
    if (truncates)
        GK_TRY(
            launch(ctx, cutoff_kernel, {"cutoff", dim3(p->row_count), CUTOFF_THREADS, 0, ctx->capturing}, *p, cutoffs));
    dim3 grid(static_cast<unsigned>(chunks_of(p->vocab)), p->row_count);
    return launch(ctx, draw_kernel, {"draw", grid, DRAW_THREADS, 0, ctx->capturing}, *p, sums,
                  truncates ? cutoffs : nullptr);
}

} // namespace gk
