// Matrix products for decode batches of small models: q, k and v, or gate and up with SwiGLU, in one
// launch, with biases, from the separate weights.
//
// A block computes ROWS x COLUMNS of the result over the whole of k, in slabs of 64. Four warps take a
// quarter of each slab, and their sums are added in a fixed order through shared memory. For SwiGLU
// half of a block's columns come from each matrix. Launch latency and one multiprocessor's reads from
// L2 bound it, so in a step graph the weights are fetched before the previous kernel has ended.
#include "linear.cuh"

namespace gk {
namespace {

constexpr int K_WARPS = SLAB / 16, CHUNKS = SLAB / 8;
constexpr int SHARED_BYTES = 96 << 10; // the most that sm_86 has room for; two blocks fit on Hopper

template <int ROWS_, int COLUMNS_> struct Tile {
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_;
    static constexpr int ROW_WARPS = ROWS > 16 ? 2 : 1, THREADS = ROW_WARPS * K_WARPS * WARP;
    static constexpr int STAGE_BYTES = (ROWS + COLUMNS) * SLAB * 2;
    static constexpr int STAGES = SHARED_BYTES / STAGE_BYTES < 12 ? SHARED_BYTES / STAGE_BYTES : 12;
    static constexpr int SUM_WIDTH = COLUMNS + 8; // floats; the padding keeps the stores free of bank conflicts
    static_assert(K_WARPS * ROWS * SUM_WIDTH * 4 <= STAGES * STAGE_BYTES);
};

// A row of either factor. An adapter continues it, from the next whole slab.
template <typename T> struct Line { const T *base, *adapter; };

// Copies slabs of LINES rows of a factor into the ring. Each thread keeps to its own rows and chunk.
template <typename T, int LINES, int THREADS> struct SlabCopier {
    static constexpr int STEP = THREADS / CHUNKS, EACH = ceil_div(LINES, STEP);
    Line<T> from[EACH];
    const int k, rank, line = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;

    template <typename LineAt>
    __device__ __forceinline__ SlabCopier(const gk_linear_params &p, LineAt line_at) : k(p.k), rank(p.rank) {
#pragma unroll
        for (int i = 0; i < EACH; i++) from[i] = line_at(min(line + i * STEP, LINES - 1));
    }

    __device__ __forceinline__ void copy(uint32_t to, int slab) const {
        const bool in_base = slab * SLAB < k;
        const int first = (in_base ? slab : slab - ceil_div(k, SLAB)) * SLAB, end = in_base ? k : rank;
        const int at = first + chunk * 8;
        if (first >= end) return;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            if (line + i * STEP >= LINES) break;
            copy16_async(to + swizzled<SLAB>(line + i * STEP, chunk),
                         (in_base ? from[i].base : from[i].adapter) + min(at, end - 8), at < end);
        }
    }
};

template <typename T, typename Shape>
__global__ void __launch_bounds__(Shape::THREADS) small_linear_kernel(const gk_linear_params p, int width) {
    constexpr int ROWS = Shape::ROWS, COLUMNS = Shape::COLUMNS, STAGES = Shape::STAGES, THREADS = Shape::THREADS;
    constexpr int ROW_TILES = ROWS / Shape::ROW_WARPS / 16, X_AT = COLUMNS * SLAB * 2;
    const uint32_t ring = shared_address(shared_memory());
    const int lane = threadIdx.x % WARP, k_warp = threadIdx.x / WARP % K_WARPS;
    const int warp_row = threadIdx.x / WARP / K_WARPS * ROW_TILES * 16;
    const bool gated = p.kind == GK_LINEAR_SWIGLU;
    const int outputs = gated ? COLUMNS / 2 : COLUMNS;
    const int first_row = blockIdx.x * ROWS, first_column = blockIdx.y * outputs;

    // Rows and columns past the edge repeat the last one, and are never stored.
    auto column_at = [&](int i) {
        return Column<T>(p, min(first_column + i % outputs, width - 1) + i / outputs * width);
    };
    const SlabCopier<T, COLUMNS, THREADS> weights(p, [&](int i) {
        return Line<T>{column_at(i).weights, column_at(i).adapter};
    });
    const SlabCopier<T, ROWS, THREADS> inputs(p, [&](int i) {
        int64_t row = min(first_row + i, p.rows - 1);
        return Line<T>{static_cast<const T *>(p.x) + row * p.k, static_cast<const T *>(p.low) + row * p.rank};
    });
    auto stage_of = [&](int slab) { return ring + slab % STAGES * Shape::STAGE_BYTES; };

    __shared__ float biases[COLUMNS];
#pragma unroll
    for (int slab = 0; slab < STAGES - 1; slab++) weights.copy(stage_of(slab), slab);
    if (threadIdx.x < COLUMNS) biases[threadIdx.x] = column_at(threadIdx.x).offset();
    release_next_kernel();
    wait_previous_kernel();
#pragma unroll
    for (int slab = 0; slab < STAGES - 1; slab++) {
        inputs.copy(stage_of(slab) + X_AT, slab);
        commit_copies();
    }

    float sums[ROW_TILES][COLUMNS / 8][4] = {};
    for (int slab = 0; slab < ceil_div(p.k, SLAB) + ceil_div(p.rank, SLAB); slab++) {
        wait_copies<STAGES - 2>();
        __syncthreads(); // this slab is whole, and no warp still reads the stage that is refilled next
        const int next = slab + STAGES - 1;
        weights.copy(stage_of(next), next);
        inputs.copy(stage_of(next) + X_AT, next);
        commit_copies();

        uint32_t a[ROW_TILES][4], b[4];
#pragma unroll
        for (int m = 0; m < ROW_TILES; m++) {
            load_matrices(a[m], stage_of(slab) + X_AT +
                                    swizzled<SLAB>(warp_row + m * 16 + lane % 16, 2 * k_warp + lane / 16));
        }
#pragma unroll
        for (int n = 0; n < COLUMNS / 8; n += 2) {
            load_matrices(b,
                          stage_of(slab) + swizzled<SLAB>(n * 8 + lane % 8 + lane / 16 * 8, 2 * k_warp + lane / 8 % 2));
#pragma unroll
            for (int m = 0; m < ROW_TILES; m++) {
                mma_16x8x16<T>(sums[m][n], a[m], b[0], b[1]);
                mma_16x8x16<T>(sums[m][n + 1], a[m], b[2], b[3]);
            }
        }
    }

    __syncthreads(); // the ring is free: every copy has been waited for and read
    auto *quarters = reinterpret_cast<float(*)[ROWS][Shape::SUM_WIDTH]>(shared_memory());
#pragma unroll
    for (int m = 0; m < ROW_TILES; m++) {
#pragma unroll
        for (int i = 0; i < COLUMNS / 4; i++) {
            float *to = &quarters[k_warp][warp_row + m * 16 + i % 2 * 8 + lane / 4][i / 2 * 8 + lane % 4 * 2];
            *reinterpret_cast<float2 *>(to) = make_float2(sums[m][i / 2][i % 2 * 2], sums[m][i / 2][i % 2 * 2 + 1]);
        }
    }
    __syncthreads();
    auto pair_at = [&](int row, int column) {
        float2 sum = make_float2(biases[column], biases[column + 1]);
#pragma unroll
        for (int q = 0; q < K_WARPS; q++) {
            float2 part = *reinterpret_cast<const float2 *>(&quarters[q][row][column]);
            sum.x += part.x, sum.y += part.y;
        }
        return sum;
    };
    for (int i = 2 * threadIdx.x; i < ROWS * outputs; i += 2 * THREADS) {
        const int row = gated ? i / (COLUMNS / 2) : i / COLUMNS, column = i - row * outputs;
        if (first_row + row >= p.rows || first_column + column >= width) continue;
        float2 y = pair_at(row, column);
        if (gated) {
            float2 up = pair_at(row, column + COLUMNS / 2);
            y = make_float2(swiglu<T>(y.x, up.x, p.activation), swiglu<T>(y.y, up.y, p.activation));
        }
        const int64_t at = static_cast<int64_t>(first_row + row) * width + first_column + column;
        if (p.kind == GK_LINEAR_RESIDUAL) {
            float2 &sum = *reinterpret_cast<float2 *>(static_cast<float *>(p.out) + at);
            sum = make_float2(sum.x + y.x, sum.y + y.y);
        } else {
            *reinterpret_cast<uint32_t *>(static_cast<T *>(p.out) + at) = pack2<T>(y.x, y.y);
        }
    }
}

} // namespace

gk_status small_linear(gk_context *ctx, const gk_linear_params &p) {
    auto chosen = [&](int i) {
        return SMALL_TILES[i].rows == p.tiling.rows && SMALL_TILES[i].columns == p.tiling.columns;
    };
    const dim3 grid(ceil_div(p.rows, p.tiling.rows), column_tiles(p, p.tiling));
    return with_dtype(p.dtype, [&](auto element) {
        return with_index<std::size(SMALL_TILES)>(chosen, [&](auto i) {
            using Shape = Tile<SMALL_TILES[i.value].rows, SMALL_TILES[i.value].columns>;
            return launch(ctx, small_linear_kernel<decltype(element), Shape>,
                          {"linear_small", grid, Shape::THREADS, Shape::STAGES * Shape::STAGE_BYTES, ctx->capturing}, p,
                          gk_output_width(&p));
        });
    });
}

} // namespace gk
