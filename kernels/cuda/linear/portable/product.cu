// Matrix products for decode batches on mma.sync: q, k and v; gate and up with SwiGLU; o or down with the residual; or
// the LM head with its log-sum-exp. Each is one launch that reads the separate weights, with their adapters.
//
// The grid is [row tiles, column tiles]. A block streams the whole of k through a ring in shared memory.
// Each warp takes 32 of a stage's k, so a small tile has deep stages, and as few barriers for its bytes as a large one.
// Large matrices are bound by memory, and small ones by the launch and one multiprocessor's reads from L2.
#include "finish.cuh"

namespace gk::portable {
namespace {

// Copies LINES rows of one factor into a stage. A thread keeps to its own chunk of its own rows. The copies have no L2
// policy: with one, and a stage's place in a uniform register, CUDA 13.0 emits an operand that it never sets.
template <typename T, int LINES, int DEPTH> struct Copier {
    static constexpr int CHUNKS = DEPTH / 8, STEP = THREADS / CHUNKS, EACH = ceil_div(LINES, STEP);
    const T *from[EACH];

    // At rows `first`, `first + step` and so on. Those past the edge repeat the last one, and are never stored.
    __device__ __forceinline__ void aim(const void *factor, int rows, int k, int column, int first, int step) {
#pragma unroll
        for (int i = 0; i < EACH; i++)
            from[i] =
                static_cast<const T *>(factor) + column + static_cast<int64_t>(min(first + i * step, rows - 1)) * k;
    }

    __device__ __forceinline__ void copy(uint32_t to, bool valid) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            if ((i + 1) * STEP <= LINES || threadIdx.x / CHUNKS + i * STEP < LINES)
                copy16_async(to + i * STEP * DEPTH * 2, from[i], valid);
            from[i] += DEPTH;
        }
    }
};

// `x` and `weights` are the lane's addresses for ldmatrix.
template <typename T, int DEPTH, int M, int N>
__device__ __forceinline__ void multiply(float (&sums)[M][N][4], uint32_t x, uint32_t weights) {
#pragma unroll
    for (int half = 0; half < 2; half++, x ^= 32, weights ^= 32) {
        uint32_t a[M][4], b[4];
#pragma unroll
        for (int m = 0; m < M; m++) load_matrices(a[m], x + m * 16 * DEPTH * 2);
#pragma unroll
        for (int n = 0; n < N; n++) {
            if (n % 2 == 0) load_matrices(b, weights + n * 8 * DEPTH * 2);
#pragma unroll
            for (int m = 0; m < M; m++) mma_16x8x16<T>(sums[m][n], a[m], b[n % 2 * 2], b[n % 2 * 2 + 1]);
        }
    }
}

// Two warps share a scheduler, so each hundred instructions before the first copy cost a fifth of a microsecond.
template <typename T, typename Shape>
__global__ void __launch_bounds__(THREADS, 2)
    small_linear_kernel(const __grid_constant__ gk_linear_params p, const __grid_constant__ Plan plan) {
    constexpr int DEPTH = Shape::DEPTH, STAGES = Shape::STAGES, STAGE_BYTES = Shape::STAGE_BYTES;
    constexpr int X_AT = Shape::COLUMNS * DEPTH * 2, CHUNKS = DEPTH / 8, STEP = THREADS / CHUNKS;
    const Place<Shape> at(p, plan);
    const uint32_t ring = shared_address(shared_memory());
    const uint32_t copy_at = ring + swizzled<DEPTH>(threadIdx.x / CHUNKS, threadIdx.x % CHUNKS);
    auto advance = [](int &stage) { stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES; };

    Copier<T, Shape::COLUMNS, DEPTH> weights;
    Copier<T, Shape::ROWS, DEPTH> inputs;
    int next = 0, filled = 0, left; // of the factors' k, from this thread's next chunk on
    auto aim = [&](bool adapter) {
        unsigned thread = threadIdx.x;
        keep(thread); // or the adapter's offsets would wait in registers throughout
        const int line = thread / CHUNKS;
        const gk_matrix &matrix = p.matrices[at.matrix_of(line)];
        const int k = adapter ? p.rank : p.k, column = thread % CHUNKS * 8;
        weights.aim(adapter ? matrix.adapter : matrix.weight, at.n, k, column, at.column_of(line), STEP >> at.gated);
        inputs.aim(adapter ? p.low : p.x, p.rows, k, column, at.first_row + line, STEP);
        left = k - column;
    };
    auto fetch = [&] {
        if (next < plan.steps) {
            if (next == plan.plain_steps) aim(true);
            weights.copy(copy_at + filled, left > 0), inputs.copy(copy_at + filled + X_AT, left > 0);
            next++, left -= DEPTH, advance(filled);
        }
        commit_copies();
    };
    aim(false);
    release_next_kernel(), wait_previous_kernel(); // a stored tiling may put it among Hopper's kernels
#pragma unroll 1
    for (int i = 0; i < STAGES; i++) fetch();

    constexpr bool SPARES_REGISTERS = Shape::ROWS * Shape::COLUMNS < 64 * 96;
    Finisher<T, Shape> finisher(p, at);
    if (SPARES_REGISTERS) finisher.read();
    const int lane = threadIdx.x % WARP;
    const uint32_t x_at = ring + X_AT + swizzled<DEPTH>(at.warp_row + lane % 16, 4 * at.k_warp + lane / 16);
    const uint32_t weights_at =
        ring + swizzled<DEPTH>(at.warp_column + lane % 8 + lane / 16 * 8, 4 * at.k_warp + lane / 8 % 2);
    float sums[Shape::WARP_ROWS / 16][Shape::WARP_COLUMNS / 8][4] = {};
#pragma unroll 1
    for (int step = 0, stage = 0; step < plan.steps; step++, advance(stage)) {
        wait_copies<STAGES - 2>();
        __syncthreads(); // this stage is whole, and no warp still reads the one before it
        if (step > 0) fetch();
        multiply<T, DEPTH>(sums, x_at + stage, weights_at + stage);
    }
    if (!SPARES_REGISTERS) finisher.read();
    __syncthreads(); // the ring is free: every copy has been waited for and read
    finisher.share(sums);
    __syncthreads();
    finisher.store();
}

} // namespace

Plan::Plan(const gk_linear_params &p, const gk_tiling &t) : width(gk_output_width(&p)) {
    const int depth = TileShape{t.rows, t.columns}.depth();
    plain_steps = ceil_div(p.k, depth), steps = plain_steps + ceil_div(p.rank, depth);
    for (int i = 1; i < 3; i++) {
        const bool follows = p.kind == GK_LINEAR_CONCAT && i < p.count;
        first_tiles[i] = follows ? first_tiles[i - 1] + ceil_div(p.matrices[i - 1].n, t.columns) : INT32_MAX;
        first_outputs[i] = first_outputs[i - 1] + p.matrices[i - 1].n;
    }
}

gk_status linear(gk_context *ctx, const gk_linear_params &p) {
    auto chosen = [&](int i) { return TILES[i].rows == p.tiling.rows && TILES[i].columns == p.tiling.columns; };
    const Plan plan(p, p.tiling);
    const dim3 grid(ceil_div(p.rows, p.tiling.rows), column_tiles(p, p.tiling));
    return with_dtype(p.dtype, [&](auto element) {
        return with_index<std::size(TILES)>(chosen, [&](auto i) {
            using Shape = Tile<TILES[i.value].rows, TILES[i.value].columns>;
            const Launch shape = {"linear_small", grid, THREADS, Shape::STAGES * Shape::STAGE_BYTES, ctx->capturing};
            return launch(ctx, small_linear_kernel<decltype(element), Shape>, shape, p, plan);
        });
    });
}

} // namespace gk::portable
