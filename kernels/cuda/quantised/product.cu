// The portable products of a decode batch with 4-bit matrices, which become 16-bit operands only in registers.
//
// A block takes 128 rows of one matrix, up to 64 tokens and a share of k. The weights are mma.sync's tall side, 32 rows
// to a warp. The order of k is free, so a lane takes 32 adjacent weights of a row, which are 16 bytes with one scale,
// and the same 32 of x. Blocks leave fp32 sums, and a second launch adds up the shares and finishes them.
// The look-ups in shared memory bound it, and with many tokens so do the reads of x there.
#include "codes.cuh"
#include "cuda/linear/cublas.cuh"
#include "cuda/linear/linear.cuh"
#include "cuda/ops.cuh"

#include <algorithm>

namespace gk {
namespace {

constexpr int THREADS = 128, LINES = 128, LANE_LINES = 4, DEPTH = 128; // a stage has DEPTH of k
constexpr int CODE_BYTES = LINES * DEPTH / 2, MOST_ROWS = 256, FINISH_THREADS = 128;
constexpr int FEWEST_STAGES = 4; // of a share

template <int TOKENS> struct Shape {
    static constexpr int BLOCKS = TOKENS > 32 ? 2 : 3; // for each multiprocessor
    static constexpr int STAGES = 4, STAGE_BYTES = CODE_BYTES + TOKENS * DEPTH * 2;
};

__host__ __device__ inline int all_columns(const gk_linear_params &p) {
    return p.matrices[0].n + (p.count > 1 ? p.matrices[1].n : 0) + (p.count > 2 ? p.matrices[2].n : 0);
}

// Of a token's 16 chunks in a stage, lane t of a quad reads 4 t to 4 t + 3. This keeps two quads in different banks.
__device__ __forceinline__ int x_offset(int token, int chunk) {
    return token * DEPTH * 2 + ((chunk % 4 * 4 + chunk / 4) ^ token % 2 * 4) * 16;
}

// lines[2 m] and lines[2 m + 1] are the lane's two rows of sums[m].
template <typename T, int N>
__device__ __forceinline__ void add_adapter(float (&sums)[2][N][4], const gk_linear_params &p, const gk_matrix &matrix,
                                            const int (&lines)[LANE_LINES], int first_token) {
    const int lane = threadIdx.x % WARP;
    for (int first = 0; first < p.rank; first += 16) {
        const int column = first + lane % 4 * 4;
        auto four = [&](const void *from, int64_t row) {
            return column < p.rank
                       ? *reinterpret_cast<const uint2 *>(static_cast<const T *>(from) + row * p.rank + column)
                       : uint2{};
        };
        uint2 w[LANE_LINES];
#pragma unroll
        for (int i = 0; i < LANE_LINES; i++) w[i] = four(matrix.adapter, lines[i]);
#pragma unroll
        for (int n = 0; n < N; n++) {
            const uint2 x = four(p.low, min(first_token + 8 * n + lane / 4, p.rows - 1));
#pragma unroll
            for (int m = 0; m < 2; m++)
                mma_16x8x16<T>(sums[m][n], {w[2 * m].x, w[2 * m + 1].x, w[2 * m].y, w[2 * m + 1].y}, x.x, x.y);
        }
    }
}

// The grid is [tiles of lines, tiles of tokens, shares]. The scratch gets [shares, rows, all columns].
template <typename T, int TOKENS>
__global__ void __launch_bounds__(THREADS, Shape<TOKENS>::BLOCKS)
    quantised_kernel(const __grid_constant__ gk_linear_params p) {
    constexpr int STAGES = Shape<TOKENS>::STAGES, STAGE_BYTES = Shape<TOKENS>::STAGE_BYTES, N = TOKENS / 8;
    __shared__ CodeTables tables;
    int which = 0, first_line = blockIdx.x * LINES, first_column = 0;
    for (; first_line >= p.matrices[which].n; which++)
        first_line -= ceil_div(p.matrices[which].n, LINES) * LINES, first_column += p.matrices[which].n;
    const gk_matrix &matrix = p.matrices[which];
    const gk_quantised &q = matrix.quantised;
    const int lane = threadIdx.x % WARP, quad = lane % 4, first_token = blockIdx.y * TOKENS;
    const int all = ceil_div(p.k, DEPTH), begin = all * blockIdx.z / gridDim.z,
              end = all * (blockIdx.z + 1) / gridDim.z;
    first_line += threadIdx.x / WARP * 8 * LANE_LINES + lane / 4;
    int lines[LANE_LINES]; // those past the edge repeat the last one, and are never stored
#pragma unroll
    for (int i = 0; i < LANE_LINES; i++) lines[i] = min(first_line + 8 * i, matrix.n - 1);

    // Past the end of k, a lane reads its row's last weights again, against zeros of x.
    auto lane_k = [&](int step) { return min(step * DEPTH + quad * 32, p.k - 32); };
    auto stage_of = [&](int step) { return (step - begin) % STAGES * STAGE_BYTES; };
    const uint32_t ring = shared_address(shared_memory());
    auto fetch_codes = [&](int step) {
#pragma unroll
        for (int i = 0; step < end && i < LANE_LINES; i++) {
            copy16_async(ring + stage_of(step) + (i * THREADS + threadIdx.x) * 16,
                         static_cast<const char *>(matrix.weight) + static_cast<int64_t>(lines[i]) * (p.k / 2) +
                             lane_k(step) / 2);
        }
    };
    auto fetch_x = [&](int step) {
        const int chunk = threadIdx.x % 16, at = step * DEPTH + chunk * 8;
#pragma unroll
        for (int i = 0; step < end && i < N; i++) {
            const int token = 8 * i + threadIdx.x / 16;
            copy16_async(ring + stage_of(step) + CODE_BYTES + x_offset(token, chunk),
                         static_cast<const T *>(p.x) + min(first_token + token, p.rows - 1) * p.k + min(at, p.k - 8),
                         at < p.k);
        }
        commit_copies();
    };
    StoredScale stored[LANE_LINES];
    auto read_scales = [&](int step) {
#pragma unroll
        for (int i = 0; i < LANE_LINES; i++)
            stored[i].read(q, lines[i] * (p.k / GK_BLOCK_WEIGHTS) + lane_k(step) / GK_BLOCK_WEIGHTS);
    };

#pragma unroll 1
    for (int i = 0; i < STAGES - 1; i++) fetch_codes(begin + i);
    read_scales(begin);
    tables.fill(q, threadIdx.x, THREADS);
    wait_previous_kernel(), release_next_kernel();
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; i++) fetch_x(begin + i);

    float sums[2][N][4] = {};
    if (blockIdx.z == 0) add_adapter<T>(sums, p, matrix, lines, first_token);
#pragma unroll 1
    for (int step = begin; step < end; step++) {
        wait_copies<STAGES - 2>();
        __syncthreads(); // this stage is whole, and no warp still reads the one that is refilled next
        fetch_codes(step + STAGES - 1), fetch_x(step + STAGES - 1);
        const char *stage = shared_memory() + stage_of(step);
        float scales[LANE_LINES];
        uint32_t codes[LANE_LINES][4];
#pragma unroll
        for (int i = 0; i < LANE_LINES; i++) {
            const uint4 x = reinterpret_cast<const uint4 *>(stage)[i * THREADS + threadIdx.x];
            codes[i][0] = x.x, codes[i][1] = x.y, codes[i][2] = x.z, codes[i][3] = x.w;
            scales[i] = stored[i].value(q, tables);
        }
        read_scales(step + 1);
#pragma unroll
        for (int j = 0; j < 4; j++) {
            uint32_t w[LANE_LINES][4];
#pragma unroll
            for (int i = 0; i < LANE_LINES; i++) tables.expand<T>(w[i], codes[i][j], scales[i]);
#pragma unroll
            for (int n = 0; n < N; n++) {
                const uint4 x =
                    *reinterpret_cast<const uint4 *>(stage + CODE_BYTES + x_offset(8 * n + lane / 4, 4 * quad + j));
#pragma unroll
                for (int m = 0; m < 2; m++) {
                    const uint32_t(&upper)[4] = w[2 * m], (&lower)[4] = w[2 * m + 1];
                    mma_16x8x16<T>(sums[m][n], {upper[0], lower[0], upper[1], lower[1]}, x.x, x.y);
                    mma_16x8x16<T>(sums[m][n], {upper[2], lower[2], upper[3], lower[3]}, x.z, x.w);
                }
            }
        }
    }

    const int width = all_columns(p);
    float *out = static_cast<float *>(p.scratch) + blockIdx.z * p.rows * width + first_column + first_line;
#pragma unroll
    for (int i = 0; i < 2 * N * LANE_LINES; i++) {
        const int line = i % LANE_LINES, token = first_token + i / (2 * LANE_LINES) * 8 + 2 * quad + i / LANE_LINES % 2;
        const float sum = sums[line / 2][i / (2 * LANE_LINES)][line % 2 * 2 + i / LANE_LINES % 2];
        store_if(token < p.rows && first_line + 8 * line < matrix.n, out + token * width + 8 * line,
                 __float_as_uint(sum));
    }
}

// A thread takes two columns of one row of `out`.
template <typename T>
__global__ void __launch_bounds__(FINISH_THREADS) finish_kernel(const gk_linear_params p, int shares, int outputs) {
    const int row = blockIdx.y,
              column = min(2 * static_cast<int>(blockIdx.x * FINISH_THREADS + threadIdx.x), outputs - 2);
    const int width = all_columns(p), second = p.kind == GK_LINEAR_SWIGLU ? outputs : 0;
    auto biases = [&](int at) { return make_float2(Column<T>(p, at).offset(), Column<T>(p, at + 1).offset()); };
    float2 y = biases(column), up = biases(column + second);
    release_next_kernel(), wait_previous_kernel();
    if (2 * static_cast<int>(blockIdx.x * FINISH_THREADS + threadIdx.x) >= outputs) return;
    const int64_t at = static_cast<int64_t>(row) * outputs + column;
    auto add = [](float2 &sum, const float *from) {
        const float2 x = __ldcg(reinterpret_cast<const float2 *>(from));
        sum.x += x.x, sum.y += x.y;
    };
    if (p.kind == GK_LINEAR_RESIDUAL) add(y, static_cast<const float *>(p.out) + at);
#pragma unroll 8
    for (int share = 0; share < shares; share++) {
        const float *from = static_cast<const float *>(p.scratch) + (share * p.rows + row) * width + column;
        add(y, from);
        if (second) add(up, from + second);
    }
    if (second) y = make_float2(swiglu<T>(y.x, up.x, p.activation), swiglu<T>(y.y, up.y, p.activation));
    if (p.kind == GK_LINEAR_RESIDUAL || p.kind == GK_LINEAR_LOGITS) {
        *reinterpret_cast<float2 *>(static_cast<float *>(p.out) + at) = y;
    } else {
        *reinterpret_cast<uint32_t *>(static_cast<T *>(p.out) + at) = pack2<T>(y.x, y.y);
    }
}

// That the scratch has room for.
int most_shares(const gk_linear_params &p) {
    return static_cast<int>(CUBLAS_WORKSPACE_BYTES / sizeof(float) / p.rows / all_columns(p));
}

template <typename T, int TOKENS> gk_status run(gk_context *ctx, const gk_linear_params &p) {
    dim3 grid(0, ceil_div(p.rows, TOKENS));
    for (int i = 0; i < p.count; i++) grid.x += ceil_div(p.matrices[i].n, LINES);
    const int filling = ctx->processors * Shape<TOKENS>::BLOCKS / static_cast<int>(grid.x * grid.y);
    const int shares = std::max(1, std::min({filling, most_shares(p), p.k / DEPTH / FEWEST_STAGES})),
              outputs = gk_output_width(&p);
    grid.z = shares;
    const size_t ring = Shape<TOKENS>::STAGES * Shape<TOKENS>::STAGE_BYTES;
    GK_TRY(launch(ctx, quantised_kernel<T, TOKENS>, {"linear_4bit", grid, THREADS, ring, ctx->capturing}, p));
    const dim3 pairs(ceil_div(outputs, 2 * FINISH_THREADS), p.rows);
    return launch(ctx, finish_kernel<T>, {"finish_4bit", pairs, FINISH_THREADS, 0, ctx->capturing}, p, shares, outputs);
}

} // namespace

bool takes_quantised(const gk_linear_params *p) {
    auto fits = [](const gk_matrix &m) { return m.quantised.table && m.n % 2 == 0; };
    return p->rows <= MOST_ROWS && most_shares(*p) > 0 && std::all_of(p->matrices, p->matrices + p->count, fits);
}

gk_status quantised_linear(gk_context *ctx, const gk_linear_params &p) {
    return with_dtype(p.dtype, [&](auto element) {
        using T = decltype(element);
        return p.rows <= 16 ? run<T, 16>(ctx, p) : p.rows <= 32 ? run<T, 32>(ctx, p) : run<T, 64>(ctx, p);
    });
}

} // namespace gk
