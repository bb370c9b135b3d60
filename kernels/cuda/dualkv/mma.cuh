// Swizzled shared tiles and warp-wide products on them, for the portable DualKV kernels.
#pragma once

#include "math.cuh"

namespace gk::dualkv {

// A tile in shared memory, with rows of WIDTH elements.
template <int WIDTH> struct Tile {
    static constexpr int ROW_BYTES = 2 * WIDTH;
    uint32_t address;

    // `row` is a multiple of 8, which keeps the swizzle.
    __device__ __forceinline__ Tile from_row(int row) const { return {address + row * ROW_BYTES}; }

    // `column` is a multiple of 64, for the same reason.
    __device__ __forceinline__ Tile from_column(int column) const { return {address + 2 * column}; }

    // Starts copying ROWS tokens of one head. Tokens from `end` on and columns from `size` on are not read, and become
    // zeros.
    template <typename T, int ROWS, int THREADS>
    __device__ __forceinline__ void fetch(const gk_strided &x, int head, int begin, int end, int size = WIDTH) const {
        constexpr int CHUNKS = WIDTH / 8, PASS = THREADS / CHUNKS;
        int row = static_cast<int>(threadIdx.x / CHUNKS), chunk = static_cast<int>(threadIdx.x % CHUNKS);
        const T *from = row_of<T>(x, begin + row, head) + 8 * chunk;
        if (8 * chunk >= size) end = begin;
        uint32_t to = address + swizzled<WIDTH>(row, chunk);
#pragma unroll
        for (int i = 0; i < ROWS; i += PASS, from += PASS * x.token_stride) {
            copy16_async((to ^ (i % 8) << 4) + i * ROW_BYTES, from, i < end - begin - row);
        }
    }

    // A lane's ldmatrix address for the 16 x 16 square (row, column), counted in squares. Its four
    // quarters are taken downwards first, or across first.
    __device__ __forceinline__ uint32_t down(int row, int column) const {
        return square(swizzled<WIDTH>(lane_index() % 16, lane_index() / 16), row, column);
    }
    __device__ __forceinline__ uint32_t across(int row, int column) const {
        return square(swizzled<WIDTH>(lane_index() % 8 + lane_index() / 16 * 8, lane_index() / 8 % 2), row, column);
    }

  private:
    // Only four values of the XOR occur, so the rest of the address folds into the instruction.
    __device__ __forceinline__ uint32_t square(uint32_t lane, int row, int column) const {
        return address + (lane ^ (column % 4 * 32)) + column / 4 * 128 + row * 16 * ROW_BYTES;
    }
};

// c += a b^T over one square of the inner dimension, for M row groups; b's rows are c's columns.
template <typename T, int M, int N, int WIDTH>
__device__ __forceinline__ void add_times_transposed(float (*c)[N][4], const uint32_t (*a)[4], Tile<WIDTH> b,
                                                     int inner) {
#pragma unroll
    for (int n = 0; n < N / 2; n++) {
        uint32_t r[4];
        load_matrices(r, b.across(n, inner));
#pragma unroll
        for (int m = 0; m < M; m++) {
            mma_16x8x16<T>(c[m][2 * n], a[m], r[0], r[1]);
            mma_16x8x16<T>(c[m][2 * n + 1], a[m], r[2], r[3]);
        }
    }
}

// c += a b in the same way; c's columns are b's from square `column` on.
template <typename T, int M, int N, int WIDTH>
__device__ __forceinline__ void add_times(float (*c)[N][4], const uint32_t (*a)[4], Tile<WIDTH> b, int inner,
                                          int column = 0) {
#pragma unroll
    for (int n = 0; n < N / 2; n++) {
        uint32_t r[4];
        load_matrices_transposed(r, b.down(inner, column + n));
#pragma unroll
        for (int m = 0; m < M; m++) {
            mma_16x8x16<T>(c[m][2 * n], a[m], r[0], r[1]);
            mma_16x8x16<T>(c[m][2 * n + 1], a[m], r[2], r[3]);
        }
    }
}

} // namespace gk::dualkv
