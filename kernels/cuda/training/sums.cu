// Sums over rows, with no atomics. A block takes a strip of columns and every gridDim.y-th group of rows, and a second
// launch adds up what the blocks of a strip found. Memory bounds the first, and latency the second.
#include "cuda/linear/cublas.cuh"
#include "ops.cuh"

#include <algorithm>

namespace gk {
namespace {

constexpr int THREADS = 256, WARPS = THREADS / WARP;
constexpr int WIDE_STRIP = 8; // threads along a row, which read one 128-byte line

template <typename T, int ACROSS>
__global__ void __launch_bounds__(THREADS) sum_kernel(float *out, const gk_array in, int rows, int columns) {
    constexpr int DOWN = THREADS / ACROSS;
    __shared__ float per_warp[WARPS][ACROSS * 8];
    const int first = blockIdx.x * ACROSS * 8, column = first + threadIdx.x % ACROSS * 8;
    float sums[8] = {};
#pragma unroll 4
    for (int row = blockIdx.y * DOWN + threadIdx.x / ACROSS; column < columns && row < rows; row += gridDim.y * DOWN) {
        float x[8];
        load8(x, static_cast<const T *>(row_at<T>(in, row)) + column);
#pragma unroll
        for (int i = 0; i < 8; i++) sums[i] += x[i];
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
#pragma unroll
        for (int step = ACROSS; step < WARP; step *= 2) sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], step);
        if (threadIdx.x % WARP < ACROSS) per_warp[threadIdx.x / WARP][threadIdx.x % ACROSS * 8 + i] = sums[i];
    }
    __syncthreads();
    if (threadIdx.x >= ACROSS * 8 || first + threadIdx.x >= columns) return;
    float total = 0;
    for (int warp = 0; warp < WARPS; warp++) total += per_warp[warp][threadIdx.x];
    out[int64_t{blockIdx.y} * columns + first + threadIdx.x] = total;
}

} // namespace

gk_status sum_parts(gk_context *ctx, float *out, const float *parts, int rows, int columns) {
    const gk_array in = {const_cast<float *>(parts), columns, true};
    return launch(ctx, sum_kernel<float, 1>, {"sum_parts", dim3(columns / 8), THREADS}, out, in, rows, columns);
}

gk_status sum_rows(gk_context *ctx, const gk_sum_rows_params *p) {
    const int strips = ceil_div(p->columns, WIDE_STRIP * 8);
    const int room = static_cast<int>(CUBLAS_WORKSPACE_BYTES / sizeof(float) / p->columns);
    const int splits = std::min({ceil_div(8 * ctx->processors, strips), ceil_div(p->rows, THREADS), room});
    float *parts = static_cast<float *>(p->workspace);
    GK_TRY(with_dtype(p->dtype, [&](auto element) {
        auto *kernel = p->in.wide ? sum_kernel<float, WIDE_STRIP> : sum_kernel<decltype(element), WIDE_STRIP>;
        return launch(ctx, kernel, {"sum_rows", dim3(strips, splits), THREADS}, parts, p->in, p->rows, p->columns);
    }));
    return sum_parts(ctx, p->out, parts, splits, p->columns);
}

} // namespace gk
