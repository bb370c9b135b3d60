// The tiles of the portable product, and how a block's warps divide one.
#pragma once

#include "cuda/linear/linear.cuh"

namespace gk::portable {

constexpr int THREADS = 256, WARP_DEPTH = 32;
constexpr int RING_BYTES = 96 << 10; // the most that sm_86 has room for; a longer ring is no faster

struct TileShape {
    int rows, columns;

    // Of k, in a stage. The ring has room for four or more.
    constexpr int depth() const { return rows + columns <= 48 ? 256 : rows + columns <= 96 ? 128 : 64; }
};

constexpr TileShape TILES[] = {{64, 128}, {64, 96}, {64, 80}, {64, 64},  {64, 32}, {32, 128}, {32, 96}, {32, 80},
                               {32, 64},  {32, 48}, {32, 32}, {16, 128}, {16, 80}, {16, 48},  {16, 32}, {16, 16}};

template <int ROWS_, int COLUMNS_> struct Tile {
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, DEPTH = TileShape{ROWS, COLUMNS}.depth();
    static constexpr int STAGE_BYTES = (ROWS + COLUMNS) * DEPTH * 2, STAGES = RING_BYTES / STAGE_BYTES;
    static constexpr int K_WARPS = DEPTH / WARP_DEPTH, OTHER_WARPS = THREADS / WARP / K_WARPS;
    static constexpr int ROW_WARPS = (OTHER_WARPS == 4 ? ROWS > 16 : ROWS > COLUMNS) ? 2 : 1;
    static constexpr int WARP_ROWS = ROWS / ROW_WARPS, WARP_COLUMNS = COLUMNS * ROW_WARPS / OTHER_WARPS;
    static_assert(STAGES >= 4 && WARP_COLUMNS % 8 == 0);
};

// What the host works out for all blocks. A step is one stage's k, and an adapter continues k from the next whole one.
struct Plan {
    int width; // of `out`
    int plain_steps, steps;
    int first_tiles[3] = {}, first_outputs[3] = {}; // of each matrix

    Plan(const gk_linear_params &p, const gk_tiling &t);
};

// A block's tile, and a warp's part of it. A tile lies within one matrix, or for SwiGLU its columns come from the two
// in turn.
template <typename Shape> struct Place {
    const Plan &plan;
    const int gated;
    const int matrix =
        (static_cast<int>(blockIdx.y) >= plan.first_tiles[1]) + (static_cast<int>(blockIdx.y) >= plan.first_tiles[2]);
    const int first_row = blockIdx.x * Shape::ROWS;
    const int first = (blockIdx.y - plan.first_tiles[matrix]) * Shape::COLUMNS >> gated, n; // in that matrix
    const int k_warp = threadIdx.x / WARP % Shape::K_WARPS,
              part = threadIdx.x / WARP / Shape::K_WARPS % Shape::OTHER_WARPS;
    const int warp_row = part % Shape::ROW_WARPS * Shape::WARP_ROWS;
    const int warp_column = part / Shape::ROW_WARPS * Shape::WARP_COLUMNS;

    __device__ __forceinline__ Place(const gk_linear_params &p, const Plan &plan_)
        : plan(plan_), gated(p.kind == GK_LINEAR_SWIGLU), n(p.matrices[matrix].n) {}

    // Where a column of the tile comes from.
    __device__ __forceinline__ int matrix_of(int column) const { return matrix + (column & gated); }
    __device__ __forceinline__ int column_of(int column) const { return first + (column >> gated); }
};

bool can_tile(const gk_linear_params &p, const gk_tiling &t);
// This may be cuBLAS.
gk_tiling default_tiling(const gk_context *ctx, const gk_linear_params &p);
// Writes them to `all`, the likeliest first, and returns how many.
int32_t tilings(const gk_context *ctx, const gk_linear_params &p, gk_tiling *all);
gk_status linear(gk_context *ctx, const gk_linear_params &p);

} // namespace gk::portable
