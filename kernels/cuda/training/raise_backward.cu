// Both gradients of adapters' second matrices in one pass over d_y, which memory bounds. cuBLAS would take two.
//
// A block takes 512 columns of one adapter, 16 of its ranks, and every gridDim.y-th group of 32 tokens. A warp takes 64
// of the columns: it keeps their rows of the matrix, and their gradient, in registers. A sum doesn't care in which
// order a fragment holds k, so lanes load whole vectors of d_y and nothing is staged in shared memory. The blocks' sums
// go to scratch, and a second launch adds them up in a fixed order.
#include "ops.cuh"

#include <algorithm>

namespace gk {
namespace {

constexpr int THREADS = 256, WARPS = THREADS / WARP, RESIDENT_BLOCKS = 2;
constexpr int RANKS = 16, COLUMNS = WARPS * 64, STEPS = 2, TOKENS = STEPS * 16;
constexpr int MOST_RANK = 2 * RANKS; // of an adapter. Past it, the blocks' sums cost as much as the second pass
constexpr int MOST_JOBS = GK_MOST_ADAPTERS * MOST_RANK / RANKS;
constexpr int FEWEST_TOKENS = 128; // for a block, to pay for writing its sums

// A job is up to RANKS of an adapter's ranks, and a chunk is COLUMNS of a job's columns.
struct Plan {
    gk_span jobs[MOST_JOBS];
    int first_chunk[MOST_JOBS + 1];
    int job_count, chunks, splits;
    float *low_sums;     // [chunks, tokens, RANKS]
    float *raising_sums; // [splits, chunks, COLUMNS, RANKS]

    __device__ int job_of(int chunk) const {
        int job = 0;
        while (chunk >= first_chunk[job + 1]) job++;
        return job;
    }
};

template <typename T>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    raise_backward_kernel(const __grid_constant__ gk_raise_backward_params p, const __grid_constant__ Plan plan) {
    // Groups of tokens take turns with two copies, so one barrier a group is enough.
    __shared__ float2 per_warp[2][WARPS][STEPS * 4][WARP];
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, group = lane / 4, quad = lane % 4;
    const int index = plan.job_of(blockIdx.x);
    const gk_span job = plan.jobs[index];
    const int offset = (blockIdx.x - plan.first_chunk[index]) * COLUMNS + warp * 64 + quad * 8;
    const int first = job.first + offset, left = job.n - offset;

    uint32_t raising[2][2][4]; // by run of 32 columns, half of the ranks, and pair of the lane's columns
#pragma unroll
    for (int i = 0; i < 16; i++) {
        const int run = i / 8, half = i / 4 % 2, pair = i % 4;
        const uint16_t *at =
            element_at<uint16_t>(p.raising, first + run * 32 + pair * 2, p.rank, job.column + half * 8 + group);
        raising[run][half][pair] = run * 32 < left && half * 8 < job.rank ? at[0] | uint32_t{at[p.rank]} << 16 : 0;
    }

    uint4 d_y[2 * STEPS][2];    // by eight tokens, and run
    uint32_t low[2 * STEPS][2]; // by eight tokens, and half of the ranks
    auto load = [&](int begin) {
#pragma unroll
        for (int i = 0; i < 4 * STEPS; i++) {
            const int token = begin + i / 2 * 8 + group, j = i % 2;
            load_if(token < p.tokens && j * 32 < left, d_y[i / 2][j], element_at<T>(p.d_y, token, p.n, first + j * 32));
            const T *pair = element_at<T>(p.low, token, p.rank, job.column + j * 8 + quad * 2);
            low[i / 2][j] = token < p.tokens && j * 8 < job.rank ? *reinterpret_cast<const uint32_t *>(pair) : 0;
        }
    };

    float d_raising[2][4][4] = {}; // by run and pair
    load(blockIdx.y * TOKENS);
    for (int begin = blockIdx.y * TOKENS, turn = 0; begin < p.tokens; begin += gridDim.y * TOKENS, turn ^= 1) {
        float d_low[STEPS][2][4] = {};
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const uint32_t by_rank[4] = {transposed(low[2 * step][0]), transposed(low[2 * step][1]),
                                         transposed(low[2 * step + 1][0]), transposed(low[2 * step + 1][1])};
#pragma unroll
            for (int run = 0; run < 2; run++) {
                const uint4 u = d_y[2 * step][run], l = d_y[2 * step + 1][run];
                const uint32_t upper[4] = {u.x, u.y, u.z, u.w}, lower[4] = {l.x, l.y, l.z, l.w};
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const int half = i / 2, pair = i % 2 * 2;
                    mma_16x8x16<T>(d_low[step][half], {upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]},
                                   raising[run][half][pair], raising[run][half][pair + 1]);
                    mma_16x8x16<T>(d_raising[run][i], by_rank, transposed(upper[i]), transposed(lower[i]));
                }
            }
        }
        load(begin + gridDim.y * TOKENS);

#pragma unroll
        for (int i = 0; i < STEPS * 4; i++) {
            const float(&sums)[4] = d_low[i / 4][i / 2 % 2];
            per_warp[turn][warp][i][lane] = make_float2(sums[i % 2 * 2], sums[i % 2 * 2 + 1]);
        }
        __syncthreads();
        static_assert(WARPS == STEPS * 4); // each warp adds up one of those
        float2 total = {};
#pragma unroll
        for (int from = 0; from < WARPS; from++)
            total.x += per_warp[turn][from][warp][lane].x, total.y += per_warp[turn][from][warp][lane].y;
        const int token = begin + warp / 4 * 16 + warp % 2 * 8 + group;
        const int64_t row = int64_t{blockIdx.x} * p.tokens + token;
        store_if(token < p.tokens, element_at<float>(plan.low_sums, row, RANKS, warp / 2 % 2 * 8 + quad * 2), total);
    }

    const int64_t row = (int64_t{blockIdx.y} * gridDim.x + blockIdx.x) * COLUMNS + warp * 64 + quad * 8;
#pragma unroll
    for (int i = 0; i < 32; i++) {
        const int run = i / 16, pair = i / 4 % 4;
        if (run * 32 < left)
            *element_at<float>(plan.raising_sums, row + run * 32 + pair * 2 + i % 2, RANKS, i / 2 % 2 * 8 + group) =
                d_raising[run][pair][i % 4];
    }
}

__device__ __forceinline__ float4 add_parts(const float *first, int64_t apart, int count) {
    float4 total = {};
#pragma unroll 8
    for (int i = 0; i < count; i++) {
        const float4 x = __ldcg(reinterpret_cast<const float4 *>(first + i * apart));
        total.x += x.x, total.y += x.y, total.z += x.z, total.w += x.w;
    }
    return total;
}

// A thread takes four ranks: of a chunk's column in the first blocks, which have the most parts, and then of a job's
// token.
template <typename T>
__global__ void __launch_bounds__(THREADS)
    raise_sums_kernel(const __grid_constant__ gk_raise_backward_params p, const __grid_constant__ Plan plan) {
    const int64_t row = (int64_t{blockIdx.x} * THREADS + threadIdx.x) / (RANKS / 4), columns = plan.chunks * COLUMNS;
    const int rank = threadIdx.x % (RANKS / 4) * 4;
    if (row < columns) {
        const int index = plan.job_of(static_cast<int>(row) / COLUMNS);
        const gk_span job = plan.jobs[index];
        const int offset = static_cast<int>(row) - plan.first_chunk[index] * COLUMNS;
        if (offset >= job.n || rank >= job.rank) return;
        *reinterpret_cast<float4 *>(element_at<float>(p.d_raising, job.first + offset, p.rank, job.column + rank)) =
            add_parts(element_at<float>(plan.raising_sums, row, RANKS, rank), columns * RANKS, plan.splits);
    } else if (const int index = static_cast<int>((row - columns) / p.tokens); index < plan.job_count) {
        const gk_span job = plan.jobs[index];
        const int64_t token = (row - columns) % p.tokens, chunk = plan.first_chunk[index];
        if (rank >= job.rank) return;
        const float4 x = add_parts(element_at<float>(plan.low_sums, chunk * p.tokens + token, RANKS, rank),
                                   int64_t{p.tokens} * RANKS, plan.first_chunk[index + 1] - plan.first_chunk[index]);
        *reinterpret_cast<uint2 *>(element_at<T>(p.d_low, token, p.rank, job.column + rank)) =
            make_uint2(pack2<T>(x.x, x.y), pack2<T>(x.z, x.w));
    }
}

// Returns the floats of scratch that it takes, or 0 for ranks that are too high.
int64_t make_plan(Plan &plan, const gk_context *ctx, const gk_raise_backward_params &p) {
    plan = {};
    for (const gk_span *span = p.spans; span < p.spans + p.count; span++) {
        if (span->rank > MOST_RANK) return 0;
        for (int done = 0; done < span->rank; done += RANKS) {
            plan.jobs[plan.job_count++] = {span->first, span->n, span->column + done,
                                           std::min(RANKS, span->rank - done)};
            plan.first_chunk[plan.job_count] = plan.chunks += ceil_div(span->n, COLUMNS);
        }
    }
    plan.splits = std::max(1, std::min(RESIDENT_BLOCKS * ctx->processors / plan.chunks, p.tokens / FEWEST_TOKENS));
    return int64_t{plan.chunks} * RANKS * (p.tokens + plan.splits * COLUMNS);
}

} // namespace

size_t raise_backward_scratch(const gk_context *ctx, const gk_raise_backward_params *p) {
    Plan plan;
    return make_plan(plan, ctx, *p) * sizeof(float);
}

gk_status raise_backward(gk_context *ctx, const gk_raise_backward_params *p) {
    Plan plan;
    make_plan(plan, ctx, *p);
    plan.low_sums = static_cast<float *>(p->scratch);
    plan.raising_sums = plan.low_sums + int64_t{plan.chunks} * RANKS * p->tokens;
    const int64_t rows = int64_t{plan.chunks} * COLUMNS + int64_t{plan.job_count} * p->tokens;
    return with_dtype(p->dtype, [&](auto element) {
        using T = decltype(element);
        const Launch sums = {"raise_sums", dim3(ceil_div<int64_t>(rows * (RANKS / 4), THREADS)), THREADS};
        GK_TRY(launch(ctx, raise_backward_kernel<T>, {"raise_backward", dim3(plan.chunks, plan.splits), THREADS}, *p,
                      plan));
        return launch(ctx, raise_sums_kernel<T>, sums, *p, plan);
    });
}

} // namespace gk
